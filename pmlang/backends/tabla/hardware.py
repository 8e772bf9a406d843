"""The architecture graph of a TABLA design."""

from __future__ import annotations

from pmlang.backends.architecture import Architecture, Circuit, Compute, Storage
from pmlang.backends.settings import Settings, as_settings
from pmlang.backends.tabla.config import KEYS, Config, Memory, check_config
from pmlang.files import PathLike

MEMORIES = (*(memory.name.lower() for memory in Memory), "instructions")
_INSTRUCTION_BITS = 64
_DRAM_WORDS = 2**32  # more than the largest design can load
# An estimate: a quotient or an elementary function is a short polynomial, or a few Newton steps.
_SLOW_MULTIPLY_ADDS = 4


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
