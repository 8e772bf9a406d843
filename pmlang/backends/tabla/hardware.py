"""The machine: the config keys that set its sizes, its wiring, and its architecture graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np

from pmlang.backends.architecture import Architecture, Circuit, Compute, Storage
from pmlang.backends.settings import Settings, as_settings, read_settings, unknown_key, whole_number
from pmlang.errors import ConfigError
from pmlang.files import PathLike
from pmlang.ir.dtypes import Array
from pmlang.ir.primitives import FUNCTIONS
from pmlang.ir.scalars import OPCODES

MAX_ELEMENTS = 4096
MAX_LATENCY = 1000

_INSTRUCTION_BITS = 64
_DRAM_WORDS = 2**32  # more than the largest design can load
# An estimate: a quotient or an elementary function is a short polynomial, or a few Newton steps.
_SLOW_MULTIPLY_ADDS = 4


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


MEMORIES = (*(memory.name.lower() for memory in Memory), "instructions")


class Tabla(Architecture):
    """Units of processing elements, joined by buses, and the DRAM that loads them over the global one."""

    def __init__(self, config: Config) -> None:
        width = config.data_width
        units = [_unit(config, number) for number in range(config.num_pus)]
        dram = Storage("DRAM", _DRAM_WORDS, width, on_chip=False)
        super().__init__("Tabla", _bus("global_bus", width), *units, dram)
        self.connect("DRAM", "global_bus", width, both=True)
        for element in range(config.elements):
            _join(self, element, "global_bus", config.global_bus_latency, width)

    @property
    def config(self) -> Config:
        """The facts that the graph has now. It may have been edited, into any design that a config gives."""
        memories = [self.get_subgraph_node(f"pe0.{name}") for name in MEMORIES]
        latencies = [self.link("pe0.alu", bus)["latency"] for bus in ("pu0.bus", "global_bus")]
        counts = sum(name.endswith(".bus") for name in self.graph), len(self.graph["pu0.bus"])
        values = *counts, *latencies, *(memory.depth for memory in memories), memories[0].width
        config = check_config(dict(zip(KEYS, values)))
        self.check_edits(Tabla(config).graph)
        return config


def _bus(name: str, width: int) -> Compute:
    return Compute(name, (1,), events={"send": (Circuit("register", width),)}, component="buses")


def _unit(config: Config, number: int) -> Architecture:
    elements = range(number * config.pes_per_pu, (number + 1) * config.pes_per_pu)
    bus = _bus(f"pu{number}.bus", config.data_width)
    unit = Architecture(f"pu{number}", bus, *(_element(config, element) for element in elements))
    for element, following in zip(elements, [*elements[1:], elements[0]]):
        _join(unit, element, bus.name, config.unit_bus_latency, config.data_width)
        if following != element:
            unit.connect(f"pe{element}.alu", f"pe{following}.alu", config.data_width)
    return unit


def _element(config: Config, number: int) -> Architecture:
    """The first of each unit has a second multiply-adder, for elementary functions."""
    name, width = f"pe{number}", config.data_width
    memories = [
        Storage(f"{name}.{kind}", depth, bits, component=kind)
        for kind, depth, bits in zip(MEMORIES, config.depths, (width, width, width, _INSTRUCTION_BITS))
    ]
    both = Circuit("multiplier", width), Circuit("adder", width)
    alu = Compute(
        f"{name}.alu",
        (1,),
        circuits=both * (1 + (number == config.first_of_unit(number))),
        events={"multiply": both[:1], "add": both[1:], "slow": both * _SLOW_MULTIPLY_ADDS},
        component="alu",
    )
    element = Architecture(name, alu, *memories)
    for memory in memories:
        element.connect(memory.name, alu.name, memory.width, both=memory.component == "interim")
    return element


def _join(group: Architecture, element: int, bus: str, latency: int, width: int) -> None:
    group.connect(f"pe{element}.alu", bus, width, latency)
    group.connect(bus, f"pe{element}.alu", width)


Design = Tabla | Settings | PathLike | None


def as_config(design: Design) -> Config:
    if isinstance(design, Tabla):
        return design.config
    return Config() if design is None else check_config(as_settings(design, check_config))


def define_tabla(config: Design = None) -> Tabla:
    """The architecture graph for a config, or for a JSON file that holds one."""
    return Tabla(as_config(config))
