"""What a model costs on a design."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from pmlang.backends.energy import Prices, summed
from pmlang.backends.mapper.hardware import Design
from pmlang.backends.mapper.model import Bits
from pmlang.errors import FeedError
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array

_TOTALS = (
    *("cycles", "host_cycles", "seconds", "energy_pj", "area_mm2", "macs", "array_use", "lower_bound"),
    *("dram_bytes", "on_chip_bytes", "energy_by_component", "area_by_component"),
)


@dataclass(frozen=True)
class LayerReport:
    name: str
    operation: str
    unit: Literal["array", "vector", "host", "memory"]
    macs: int
    cycles: int
    compute_cycles: int
    dram_bytes: int
    energy_by_component: Mapping[str, float]
    accesses: Sequence[Mapping[str, Any]] = field(default=(), repr=False)  # of each operand in each memory
    loop_nest: str = field(default="", repr=False)
    is_executed: bool = False  # whether the interpreter ran its mapping
    is_conversion: bool = False  # of an input or an output
    trips: int = 1  # of the loops around it, all of which its figures include

    @property
    def energy_pj(self) -> float:
        return sum(self.energy_by_component.values())

    def report(self) -> dict[str, Any]:
        return asdict(self) | {"energy_pj": self.energy_pj}


class Simulation:
    """The layers run one after another, so their figures add up to the totals."""

    def __init__(
        self,
        name: str,
        design: Design,
        objective: str,
        bits: Bits,
        layers: Sequence[LayerReport],
        outputs: Mapping[str, Array] | None,
    ) -> None:
        self.name, self.design, self.objective, self.bits = name, design, objective, bits
        self.layers, self._outputs = layers, outputs
        self.conversions = [layer for layer in layers if layer.is_conversion]
        self.host_steps = [layer for layer in layers if layer.unit == "host" and not layer.is_conversion]
        self.cycles = sum(layer.cycles for layer in layers)
        self.host_cycles = sum(layer.cycles for layer in layers if layer.unit == "host")
        self.seconds = self.cycles / (design.clock_mhz * 1e6)
        self.macs = sum(layer.macs for layer in layers)
        self.dram_bytes = sum(layer.dram_bytes for layer in layers)
        self.elements, self.on_chip_bytes = math.prod(design.units[0].dimensions), design.on_chip_bytes
        self.lower_bound = sum(ceil_div(layer.macs, self.elements) for layer in layers)
        self.array_use = self.macs / (self.elements * max(self.cycles, 1))
        self.energy_by_component = summed(layer.energy_by_component for layer in layers)
        self.area_by_component = areas(design, bits)
        self.energy_pj, self.area_mm2 = (
            sum(self.energy_by_component.values()),
            sum(self.area_by_component.values()),
        )

    def __repr__(self) -> str:
        return f"Simulation({self.cycles:,} cycles, {self.energy_pj:.4g} pJ)"

    @property
    def outputs(self) -> Mapping[str, Array]:
        if self._outputs is None:
            raise FeedError("this simulation gave figures alone; for values, pass feeds to simulate()")
        return self._outputs

    def report(self) -> dict[str, Any]:
        """Everything but the outputs, ready for `json.dump`."""
        return {
            "name": self.name,
            "architecture": self.design.name,
            "objective": self.objective,
            "bits": self.bits._asdict(),
            "energy_table": self.design.energy_table.name,
            **{name: getattr(self, name) for name in _TOTALS},
            "executed_layers": None if self._outputs is None else sum(row.is_executed for row in self.layers),
            "layers": [layer.report() for layer in self.layers],
            **{
                kind: [{"name": row.name, "operation": row.operation, "cycles": row.cycles} for row in rows]
                for kind, rows in (("host_steps", self.host_steps), ("conversions", self.conversions))
            },
        }


def areas(design: Design, bits: Bits) -> dict[str, float]:
    """Of each unit and each memory, with all of its instances."""
    default = design.energy_table.multiply_add(*bits).mm2
    parts = (replace(part, area=default) if part.area is None else part for part in design.graph_parts)
    return Prices(parts, design.energy_table).areas
