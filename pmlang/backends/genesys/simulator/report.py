"""What a simulation found."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from pmlang.backends.architecture import RUN_TOTALS, load_energy_table, summed
from pmlang.backends.genesys.codegen import Compiled
from pmlang.backends.genesys.mapping.codelet import Codelet
from pmlang.backends.genesys.mapping.host import HostStep, Kind, host_cycles
from pmlang.backends.genesys.simulator.timing import (
    STAGES,
    BlockTiming,
    Counts,
    count_block,
    prices_of,
    time_block,
)
from pmlang.errors import FeedError
from pmlang.ir import Tensor
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.counting import count_operations
from pmlang.ir.dtypes import Array
from pmlang.passes.quantize.loops import Trip

# A table of more layers than this lists their groups.
MOST_LISTED = 64
# As in "layers.3.fc", or in "node_MatMul_54", where only a layer's size tells it from the block's others.
_BLOCK_NUMBER, _SERIAL_NUMBER = re.compile(r"(?<=[./])\d+(?=[./]|$)"), re.compile(r"^([^./]+_)\d+$")
_TOTALS = (*RUN_TOTALS, "read_bytes", "written_bytes", "input_bytes", "host_share")
_ACCURACY = ("error", "errors", "widened", "balanced")


@dataclass(frozen=True)
class HostWork:
    """Work on the host, during which the accelerator waits."""

    name: str
    operation: str
    bytes: int  # that it writes for the accelerator
    start: int
    cycles: int
    operations: int
    dram_bytes: int  # all that it reads and writes
    energy_pj: float


@dataclass(frozen=True)
class LayerReport:
    name: str
    operation: str
    unit: Literal["array", "simd"]
    beside: str | None  # a layer of the SIMD unit that runs meanwhile, and is counted here
    trip: int | None  # of its loop, from 0
    start: int
    cycles: int
    stalls: int  # the cycles in which its unit isn't computing
    array_use: float  # useful multiplies over those that the array could have done
    macs: int
    array_steps: int
    dram_bytes: int
    read_bytes: int
    written_bytes: int
    transfers: int
    lower_bound: int
    energy_pj: float
    energy_by_component: Mapping[str, float]
    counts: Mapping[str, int]  # of each part's events; reads and writes are in bits
    error: float | None  # of its result on the samples, relative to floating point
    host_steps: tuple[HostWork, ...]  # those that run just before it
    blocks: tuple[BlockTiming, ...] = field(repr=False)

    def spans(self) -> dict[str, Array]:
        """When each load, compute and store starts and ends, as rows, from the start of the program."""
        starts = np.cumsum([self.start, *(block.cycles for block in self.blocks)])
        ends = np.concatenate([start + block.ends for start, block in zip(starts, self.blocks)]).T
        lengths = np.concatenate([block.durations for block in self.blocks]).T
        return {
            stage: np.stack([end - length, end], 1)[length > 0]
            for stage, end, length in zip(STAGES, ends, lengths)
        }

    def timeline(self) -> dict[str, list[tuple[int, int]]]:
        """`spans`, as lists of pairs."""
        return {stage: list(zip(*spans.T.tolist())) for stage, spans in self.spans().items()}

    def report(self, timeline: bool = False) -> dict[str, Any]:
        facts = {field.name: getattr(self, field.name) for field in fields(self) if field.repr}
        facts["host_steps"] = [asdict(step) for step in self.host_steps]
        return facts | ({"timeline": self.timeline()} if timeline else {})


@dataclass(frozen=True)
class LayerGroup:
    """The layers of one module, in every block of the network and every trip of a loop that repeats it."""

    name: str  # with * for the block's number
    operation: str
    unit: Literal["array", "simd"]
    repeats: int
    cycles: int
    stalls: int
    lower_bound: int
    macs: int
    dram_bytes: int
    array_use: float
    error: float | None  # the largest


def _grouped(layers: Sequence[LayerReport], elements: int) -> list[LayerGroup]:
    members: dict[tuple[str, Any, int], list[LayerReport]] = {}
    for layer in layers:
        pattern, is_serial = _SERIAL_NUMBER.subn(r"\1*", _BLOCK_NUMBER.sub("*", layer.name))
        members.setdefault((pattern, layer.unit, layer.macs * is_serial), []).append(layer)
    groups = []
    for (pattern, unit, _), alike in members.items():
        repeats = len({(layer.name, layer.trip) for layer in alike})
        sums = [
            sum(getattr(layer, name) for layer in alike)
            for name in ("cycles", "stalls", "lower_bound", "macs", "dram_bytes")
        ]
        use = sums[3] / (elements * sums[0]) if unit == "array" else 0.0
        error = max((layer.error for layer in alike if layer.error is not None), default=None)
        name = pattern if any(layer.name != alike[0].name for layer in alike) else alike[0].name
        operation = min((layer.operation for layer in alike), key=len)
        groups.append(LayerGroup(name, operation, unit, repeats, *sums, use, error))  # type: ignore[call-arg]
    return groups


class Simulation:
    """A program's timing, and if it was given feeds, its outputs."""

    def __init__(
        self,
        compiled: Compiled,
        outputs: Mapping[str, Array] | None,
        measured: Iterable[BlockTiming] = (),
        energy_table: Any = None,
    ) -> None:
        self._prices = prices_of(compiled.config, load_energy_table(energy_table))
        self._measured = iter(measured)  # by the hardware, in place of the model's timings
        self._compiled, self._outputs = compiled, outputs
        self.layers: list[LayerReport] = []
        self.host_steps: list[HostWork] = []
        self.conversions: list[HostWork] = []  # of the inputs and the outputs
        self.cycles = self.host_cycles = waiting = 0
        self._timed = cache(partial(time_block, config=compiled.config))
        self._counted: dict[tuple[int, ...], Counts] = {}  # by the timings, which `layers` keeps alive
        for item, trip in compiled.turns:
            if isinstance(item, Codelet):
                self.layers.append(self._layer(item, trip, tuple(self.host_steps[waiting:])))
                self.cycles, waiting = self.cycles + self.layers[-1].cycles, len(self.host_steps)
            elif item.kind is not Kind.STATE:
                work = self._host_work(item, trip)
                (self.host_steps if item.kind is Kind.STEP else self.conversions).append(work)
                self.cycles, self.host_cycles = self.cycles + work.cycles, self.host_cycles + work.cycles
        self.seconds = self.cycles / (compiled.config.clock_mhz * 1e6)
        self.area_by_component = self._prices.areas
        self.area_mm2 = sum(self.area_by_component.values())
        on_host = (*self.host_steps, *self.conversions)
        self.energy_by_component = summed(
            [
                *(layer.energy_by_component for layer in self.layers),
                *(self._prices.of_host(work.operations, work.dram_bytes) for work in on_host),
                {"leakage": self._prices.table.leakage_pj(self.area_mm2, self.seconds)},
            ]
        )
        self.energy_pj = sum(self.energy_by_component.values())
        # Of each output on the samples, and the tensors that were given twice the bits to get there.
        self.errors = dict(compiled.quantized.errors)
        self.error = max(self.errors.values(), default=None)
        self.widened = sorted(tensor.name for tensor in compiled.quantized.widened)
        self.balanced = sorted(tensor.name for tensor in compiled.quantized.balanced)
        self.read_bytes = sum(layer.read_bytes for layer in self.layers)
        self.written_bytes = sum(layer.written_bytes for layer in self.layers)
        self.dram_bytes = self.read_bytes + self.written_bytes
        self.lower_bound = sum(layer.lower_bound for layer in self.layers)
        self.macs = sum(layer.macs for layer in self.layers)
        busy = sum(codelet.macs * codelet.trips for codelet in compiled.codelets if codelet.array)
        self.array_use = busy / (compiled.config.lanes**2 * max(self.cycles, 1))
        # What the inputs take in DRAM once they are rounded, padded or unrolled.
        self.input_bytes = sum(conversion.bytes for conversion in self.conversions)

    def priced(self, energy_table: Any) -> Simulation:
        """The same run, with energy and area from another table: a YAML file, or a dict."""
        timings = [block for layer in self.layers for block in layer.blocks]
        return Simulation(self._compiled, self._outputs, timings, energy_table)

    @property
    def groups(self) -> list[LayerGroup]:
        return _grouped(self.layers, self._compiled.config.lanes**2)

    def __repr__(self) -> str:
        return f"Simulation({self.cycles:,} cycles, lower bound {self.lower_bound:,})"

    @property
    def host_share(self) -> float:
        """The share of the arithmetic that host steps do."""
        on_host = sum(step.operations for step in self.host_steps)
        on_chip = sum(
            codelet.trips * sum(map(count_operations, codelet.statements))
            for codelet in self._compiled.codelets
        )
        return on_host / max(on_host + on_chip, 1)

    @property
    def outputs(self) -> Mapping[str, Array]:
        if self._outputs is None:
            raise FeedError("this simulation gave timing alone; for values, pass feeds to simulate()")
        return self._outputs

    def _host_work(self, step: HostStep, trip: Trip | None) -> HostWork:
        compiled, produced = self._compiled, self._compiled.placing.produced
        read = sum(
            step.elements_read(tensor)
            * (produced[tensor].bits if tensor in produced else 8 * tensor.dtype.itemsize)
            // 8
            for tensor in step.sources
        )
        is_kept = step.kind is Kind.OUTPUT or not step.moved
        kept = sum(
            tensor.size * tensor.dtype.itemsize
            for tensor in step.finished(trip)
            if is_kept and tensor in compiled.host_reads
        )
        uploaded = self._uploaded(step.finished(trip))
        patched = sum(4 * len(compiled.patches.get(tensor, ())) for tensor in step.results)
        count, traffic = sum(map(count_operations, step.statements)), read + kept + uploaded + patched
        cycles = host_cycles(count, traffic, compiled.config)
        energy = sum(self._prices.of_host(count, traffic).values())
        return HostWork(step.name, step.operation, uploaded, self.cycles, cycles, count, traffic, energy)

    def _uploaded(self, tensors: Iterable[Tensor]) -> int:
        compiled = self._compiled
        varying = (tensor for tensor in tensors if tensor not in compiled.placing.static)
        return sum(
            compiled.plan.size_of(item) for tensor in varying for item in compiled.uploads.get(tensor, ())
        )

    def _layer(self, codelet: Codelet, trip: Trip | None, host_steps: tuple[HostWork, ...]) -> LayerReport:
        config = self._compiled.config
        decoded = self._compiled.blocks(codelet, trip)
        blocks = tuple(next(self._measured, None) or self._timed(block) for block in decoded)
        cycles = sum(block.cycles for block in blocks)
        read = sum(block.read_bytes for block in blocks)
        written = sum(block.written_bytes for block in blocks)
        array, elements, weights = codelet.array, config.lanes**2, 0
        if array and not codelet.has_weights(trip):
            # Each is used once at each point of the loops that don't choose it.
            unused = set(codelet.kept).difference(
                array.weight.buffer.loops, array.sums.loops[array.sums.loops.index(codelet.lane) :]
            )
            weights = codelet.macs // points(unused)
        if (counts := self._counted.get(key := tuple(map(id, blocks)))) is None:
            by_block = (count_block(block, timing, config) for block, timing in zip(decoded, blocks))
            counts = self._counted[key] = sum(by_block, Counts())
        energies = self._prices.energies(counts)
        return LayerReport(
            name=codelet.name,
            operation=codelet.operation,
            unit="array" if codelet.array else "simd",
            beside=codelet.rider.name if codelet.rider else None,
            trip=trip.number if trip else None,
            start=self.cycles,
            cycles=cycles,
            stalls=cycles - sum(block.busy for block in blocks),
            array_use=codelet.macs / (elements * cycles) if codelet.array else 0.0,
            macs=sum(part.macs for part in codelet.parts),
            array_steps=sum(block.array_steps for block in blocks),
            dram_bytes=read + written,
            read_bytes=read,
            written_bytes=written,
            transfers=sum(block.transfers for block in blocks),
            lower_bound=max(
                ceil_div(codelet.macs, elements),
                ceil_div(weights * config.data_bits, min(config.dram_bits, 8 * config.bus_bytes)),
            ),
            energy_pj=sum(energies.values()),
            energy_by_component=energies,
            counts={f"{part}.{event}": int(count) for (part, event), count in counts.items()},
            error=self._compiled.quantized.tensor_errors.get(codelet.result.tensor),
            host_steps=host_steps,
            blocks=blocks,
        )

    def report(self, timeline: bool = False) -> dict[str, Any]:
        """Everything but the outputs, ready for `json.dump`."""
        config = self._compiled.config
        return {
            "name": self._compiled.program.name,
            **{name: getattr(self, name) for name in (*_TOTALS, *_ACCURACY)},
            "energy_table": self._prices.table.name,
            "words": len(self._compiled.words),
            "peak_macs_per_cycle": config.lanes**2,
            "bus_bytes_per_cycle": config.bus_bytes,
            "dram_bytes_per_cycle": config.dram_bits / 8,
            "layers": [layer.report(timeline) for layer in self.layers],
            "groups": [asdict(group) for group in self.groups],
            "host_steps": [asdict(step) for step in self.host_steps],
            "conversions": [asdict(step) for step in self.conversions],
        }
