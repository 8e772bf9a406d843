"""The machine: its config, and its architecture graph."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np

from pmlang.backends.architecture import Architecture, Compute, Storage
from pmlang.backends.settings import read_settings, whole_number
from pmlang.errors import ConfigError
from pmlang.files import PathLike
from pmlang.ir.dtypes import Array
from pmlang.ir.primitives import PRIMITIVES, Typing
from pmlang.ir.scalars import OPCODES

MAX_ELEMENTS = 4096
MAX_LATENCY = 1000

_FUNCTIONS = {name for name, row in PRIMITIVES.items() if row.typing is Typing.REAL} - {"truediv"} | {"pow"}
# By opcode: whether only the first element of a unit can run it.
IS_NONLINEAR = np.array([opcode.name in _FUNCTIONS for opcode in OPCODES])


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
    def depths(self) -> tuple[int, int, int]:
        return self.data_depth, self.model_depth, self.interim_depth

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

    def able(self, opcodes: Array, elements: Array) -> Array:
        """The nearest elements that can run these operations."""
        return np.where(IS_NONLINEAR[opcodes], self.first_of_unit(elements), elements)


KEYS = tuple(field.name.upper() for field in fields(Config))
DEFAULT_CONFIG: Mapping[str, int] = Config().settings


def check_config(settings: Mapping[str, Any]) -> Config:
    """Fill in the defaults and apply the rules."""
    given = {}
    for key, value in settings.items():
        if key not in KEYS:
            near = difflib.get_close_matches(str(key).strip().upper(), KEYS, 1, 0.75)
            hint = f"did you mean {near[0]}?" if near else f"TABLA's keys are {', '.join(KEYS)}"
            raise ConfigError(f"the config has the unknown key {key!r}; {hint}")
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


class Tabla(Architecture):
    """Units of processing elements. A bus is a node that holds one word."""

    def __init__(self, config: Config) -> None:
        self.config, width = config, config.data_width
        units = [self._unit(number) for number in range(config.num_pus)]
        super().__init__("Tabla", Storage("global_bus", 1, width, on_chip=False), *units)
        for element in range(config.elements):
            _join(self, element, "global_bus", config.global_bus_latency, width)

    def _unit(self, number: int) -> Architecture:
        config, width = self.config, self.config.data_width
        elements = range(number * config.pes_per_pu, (number + 1) * config.pes_per_pu)
        bus = Storage(f"pu{number}.bus", 1, width, on_chip=False)
        unit = Architecture(f"pu{number}", bus, *map(self._element, elements))
        for element, following in zip(elements, [*elements[1:], elements[0]]):
            _join(unit, element, bus.name, config.unit_bus_latency, width)
            if following != element:
                unit.connect(f"pe{element}.alu", f"pe{following}.alu", width)
        return unit

    def _element(self, number: int) -> Architecture:
        config, name = self.config, f"pe{number}"
        memories = [
            Storage(f"{name}.{memory.name.lower()}", depth, config.data_width)
            for memory, depth in zip(Memory, config.depths)
        ]
        memories.append(Storage(f"{name}.instructions", config.instr_depth, 64))
        element = Architecture(name, Compute(f"{name}.alu", (1,)), *memories)
        for memory in memories:
            element.connect(memory.name, f"{name}.alu", memory.width, both=memory.name.endswith("interim"))
        return element


def _join(group: Architecture, element: int, bus: str, latency: int, width: int) -> None:
    group.connect(f"pe{element}.alu", bus, width, latency)
    group.connect(bus, f"pe{element}.alu", width)


Design = Tabla | Config | Mapping[str, Any] | PathLike | None


def as_config(design: Design) -> Config:
    if isinstance(design, Tabla | Config):
        return design.config if isinstance(design, Tabla) else design
    return check_config(
        {} if design is None else design if isinstance(design, Mapping) else load_config(design)
    )


def define_tabla(config: Design = None) -> Tabla:
    """The architecture graph for a config, or for a JSON file that holds one."""
    return Tabla(as_config(config))
