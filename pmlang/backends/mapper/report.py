"""What a model costs on a design: a row for each mapped layer, host step, conversion and load."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal

from pmlang.backends.architecture import RUN_TOTALS, Prices, summed
from pmlang.backends.mapper.hardware import (
    ACTIVATIONS,
    ARRAY,
    FROM_HIGH,
    FROM_LOW,
    HOST,
    RESULTS,
    TO_LOW,
    WEIGHTS,
    Bits,
    Design,
    Memory,
)
from pmlang.backends.mapper.layers import shown, titles
from pmlang.backends.mapper.schedule import Schedule
from pmlang.backends.mapper.search import Traffic
from pmlang.backends.mapper.workload import Workload
from pmlang.errors import FeedError
from pmlang.ir import Statement, Tensor
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.counting import count_operations, count_points
from pmlang.ir.dtypes import Array, is_float
from pmlang.ir.traverse import own_indices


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
        self.energy_pj = sum(self.energy_by_component.values())
        self.area_mm2 = sum(self.area_by_component.values())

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
            **{name: getattr(self, name) for name in (*RUN_TOTALS, "on_chip_bytes")},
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


class Ledger:
    def __init__(self, workload: Workload, design: Design, bits: Bits) -> None:
        self._workload, self._design, self._width = workload, design, partial(workload.width, bits=bits)
        self.rows: list[LayerReport] = []

    def add_mapped(self, statement: Statement, schedules: Sequence[Schedule], is_executed: bool) -> None:
        loops, unit = self._workload.loops[statement], schedules[0].problem.unit
        trips, mappings = self._workload.trips[loops], [schedule.mapping for schedule in schedules]
        products = [
            schedule.layer for schedule in schedules if unit.name == ARRAY and schedule.layer.is_product
        ]
        energies = [{unit.name: sum(schedule.problem.arithmetic_pj for schedule in schedules) * trips}]
        accesses, dram_bits = dict[tuple[str, str, str], dict[str, Any]](), 0
        for memory, role, tensor, width, traffic in itertools.chain(*map(_traffic, schedules)):
            names = {"memory": memory.name, "operand": role, "tensor": shown(tensor)}
            entry = accesses.setdefault((memory.name, role, tensor.name), names)
            entry |= {key: entry.get(key, 0) + count * trips for key, count in traffic._asdict().items()}
            energies.append({memory.name: traffic.energy_pj * trips})
            dram_bits += 0 if memory.on_chip else (traffic.reads + traffic.writes) * width
        wait = sum(mapping.port_wait for mapping in mappings) * trips
        row = LayerReport(
            *titles(statement),
            unit="array" if unit.name == ARRAY else "vector",
            macs=sum(count_points(loops, layer.indices, layer.mask) for layer in products),
            cycles=sum(mapping.cycles for mapping in mappings) * trips + (0 if products else wait),
            compute_cycles=sum(mapping.compute_cycles for mapping in mappings) * trips,
            dram_bytes=ceil_div(dram_bits, 8) * trips,
            energy_by_component=summed(energies),
            accesses=list(accesses.values()),
            loop_nest="\nthen\n".join(map(str, schedules)),
            is_executed=is_executed,
            trips=trips,
        )
        self.rows.append(row)
        if wait and products:  # apart, so that the product's row compares with ZigZag's
            self.rows.append(LayerReport(f"{row.name}:wait", "port_wait", "memory", 0, wait, 0, 0, {}))

    def add_load(self, tensor: Tensor, path: Sequence[Memory]) -> None:
        """From the last memory of a path to its first, at the pace of the narrowest port."""
        bits = tensor.size * self._width(tensor)
        role = WEIGHTS if all(WEIGHTS in memory.operands for memory in path) else ACTIVATIONS
        writes = [(memory, role, FROM_HIGH, bits) for memory in path[:-1]]
        cycles, dram_bytes, energy = _transfers(
            writes + [(memory, role, TO_LOW, bits) for memory in path[1:]]
        )
        self.rows.append(LayerReport(shown(tensor), "load", "memory", 0, cycles, 0, dram_bytes, energy))

    def add_host_step(self, statement: Statement) -> None:
        picked, written = dict.fromkeys(statement.reads, 0), statement.out.size
        for load in statement.loads:
            picked[load.tensor] += points(own_indices(load))
        if statement.write and isinstance(base := statement.write.base, Tensor):
            is_in_place = self._workload.is_in_place(statement)
            written = min(written, points(statement.axes)) if is_in_place else written
            picked[base] += written if statement.write.combine or not is_in_place else 0
        read_bits = sum(min(count, tensor.size) * self._width(tensor) for tensor, count in picked.items())
        bits = [read_bits, written * self._width(statement.out)]
        trips = self._workload.trips[self._workload.loops[statement]]
        self.rows.append(self._on_host(*titles(statement), count_operations(statement), bits, trips))

    def add_conversions(self, tensors: Mapping[str, Tensor], is_inward: bool) -> None:
        """The host converts between the caller's floating point and the design's width."""
        for name, tensor in tensors.items():
            bits = [tensor.size * 8 * tensor.dtype.itemsize, tensor.size * self._width(tensor)]
            if is_float(tensor.dtype) and bits[0] != bits[1]:
                row = self._on_host(name, "convert", tensor.size, bits if is_inward else bits[::-1])
                self.rows.append(replace(row, is_conversion=True))

    def _on_host(self, name: str, operation: str, count: int, bits: list[int], trips: int = 1) -> LayerReport:
        """For each trip, `count` operations, and the bits that are read and written."""
        host, (read, written) = self._design.host, bits
        home = self._design.hierarchy(self._design.units[0], RESULTS)[-1]
        moves = [(home, ACTIVATIONS, TO_LOW, read * trips), (home, RESULTS, FROM_LOW, written * trips)]
        busy, dram_bytes, energy = _transfers(moves)
        computing = math.ceil(count / host.ops_per_cycle) * trips
        cycles = host.latency * trips + max(computing, busy)
        energy = {HOST: count * trips * host.energy_pj} | energy
        return LayerReport(name, operation, "host", 0, cycles, computing, dram_bytes, energy, trips=trips)


def _traffic(schedule: Schedule) -> Iterator[tuple[Memory, str, Tensor, int, Traffic]]:
    """In each memory of each operand, with the operand's role and the width of its elements there."""
    problem = schedule.problem
    for at, (operand, access) in enumerate(zip(problem.operands, schedule.layer.accesses)):
        levels = zip(problem.hierarchies[at], schedule.mapping.traffic[at])
        for level, (memory, traffic) in enumerate(levels, 1):
            yield memory, operand.role, access.tensor, schedule.width(at, level), traffic


def _transfers(moves: Iterable[tuple[Memory, str, str, int]]) -> tuple[int, int, dict[str, float]]:
    """The cycles, DRAM bytes and energy of moving so many bits of operands in some directions at once."""
    energy, busy, dram_bits = defaultdict[str, float](float), defaultdict[Any, float](float), 0
    for memory, role, direction, bits in moves:
        port = memory.port(role, direction)
        energy[memory.name] += bits / port.bandwidth_max * memory.price(direction)
        busy[memory.name, port] += bits / port.bandwidth_max
        dram_bits += 0 if memory.on_chip else bits
    return math.ceil(max(busy.values())), ceil_div(dram_bits, 8), dict(energy)
