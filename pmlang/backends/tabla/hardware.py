"""The architecture graph of a TABLA design."""

from __future__ import annotations

from pmlang.backends.architecture import Architecture, Compute, Storage
from pmlang.backends.settings import Settings, as_settings
from pmlang.backends.tabla.config import Config, Memory, check_config
from pmlang.files import PathLike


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


Design = Tabla | Settings | PathLike | None


def as_config(design: Design) -> Config:
    if isinstance(design, Tabla):
        return design.config
    return Config() if design is None else check_config(as_settings(design, check_config))


def define_tabla(config: Design = None) -> Tabla:
    """The architecture graph for a config, or for a JSON file that holds one."""
    return Tabla(as_config(config))
