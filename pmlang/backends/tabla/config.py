"""The machine's sizes and wiring, and the config keys that set them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np

from pmlang.backends.settings import Settings, read_settings, unknown_key, whole_number
from pmlang.errors import ConfigError
from pmlang.files import PathLike
from pmlang.ir.dtypes import Array
from pmlang.ir.primitives import FUNCTIONS
from pmlang.ir.scalars import OPCODES

MAX_ELEMENTS = 4096
MAX_LATENCY = 1000

# By opcode: whether only the first element of a unit can run it.
IS_NONLINEAR = np.array([opcode.name in FUNCTIONS for opcode in OPCODES])


class Memory(IntEnum):
    DATA = 0  # inputs, parameters and constants
    MODEL = 1  # state
    INTERIM = 2  # what is computed or received


class Medium(IntEnum):
    LINK = 0
    UNIT_BUS = 1
    GLOBAL_BUS = 2


@dataclass(frozen=True)
class Config:
    """A config file has these keys in capitals. Depths are for each element, in words or instructions."""

    num_pus: int = 8
    pes_per_pu: int = 8
    unit_bus_latency: int = 1
    global_bus_latency: int = 2
    data_depth: int = 16384
    model_depth: int = 16384
    interim_depth: int = 8192
    instr_depth: int = 65536
    data_width: int = 32

    @property
    def settings(self) -> dict[str, int]:
        return dict(zip(KEYS, astuple(self)))

    @property
    def elements(self) -> int:
        return self.num_pus * self.pes_per_pu

    @property
    def latencies(self) -> tuple[int, int, int]:
        """By Medium: the cycles by which a value is later than on the element that computes it."""
        return 0, self.unit_bus_latency, self.global_bus_latency

    @property
    def depths(self) -> tuple[int, int, int, int]:
        """By Memory, and then the instructions'."""
        return self.data_depth, self.model_depth, self.interim_depth, self.instr_depth

    @property
    def channel_counts(self) -> tuple[int, int, int]:
        """By Medium."""
        return self.elements, self.num_pus, 1

    def first_of_unit(self, element: Any) -> Any:
        return element - element % self.pes_per_pu

    def medium(self, source: Any, target: Any) -> Any:
        """The quickest Medium between two different elements, or between arrays of them."""
        first = self.first_of_unit(source)
        is_far = first != self.first_of_unit(target)
        return 1 + is_far - (target == first + (source + 1) % self.pes_per_pu)

    def channel(self, source: Any, medium: Any) -> Any:
        """A number for the wires that an element drives. They follow the elements' own numbers."""
        link, unit_bus = self.elements + source, 2 * self.elements + source // self.pes_per_pu
        return (medium == 0) * link + (medium == 1) * unit_bus + (medium == 2) * 3 * self.elements

    def nearest_able(self, opcodes: Array, elements: Array) -> Array:
        """The nearest elements that can run these operations."""
        return np.where(IS_NONLINEAR[opcodes], self.first_of_unit(elements), elements)


KEYS = tuple(field.name.upper() for field in fields(Config))
DEFAULT_CONFIG: Mapping[str, int] = Config().settings


def check_config(settings: Settings) -> Config:
    """Fill in the defaults and apply the rules."""
    given = {}
    for key, value in settings.items():
        if key not in KEYS:
            raise unknown_key(key, KEYS, "TABLA")
        given[key.lower()] = whole_number(key, value, least=0 if key.endswith("LATENCY") else 1)
    config = Config(**given)
    if config.elements > MAX_ELEMENTS:
        raise ConfigError(f"NUM_PUS x PES_PER_PU is {config.elements:,}, and the limit is {MAX_ELEMENTS:,}")
    if max(config.latencies) > MAX_LATENCY:
        raise ConfigError(f"a bus's latency is {max(config.latencies):,}, and the limit is {MAX_LATENCY:,}")
    return config


def load_config(path: PathLike) -> dict[str, Any]:
    """The settings in a JSON file, checked against the rules."""
    return read_settings(path, check_config)
