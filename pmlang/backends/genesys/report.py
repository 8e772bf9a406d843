"""What a simulation found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pmlang.backends.genesys.codelet import Codelet
from pmlang.backends.genesys.compiled import Compiled
from pmlang.backends.genesys.host import HostStep
from pmlang.backends.genesys.timing import STAGES, BlockTiming, time_block
from pmlang.errors import FeedError
from pmlang.ir import Tensor
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array


@dataclass(frozen=True)
class HostWork:
    """Work on the host, which takes no cycles in the model, and the bytes that it then writes to DRAM."""

    name: str
    operation: str
    bytes: int


@dataclass(frozen=True)
class LayerReport:
    name: str
    operation: str
    unit: str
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
    host_steps: tuple[HostWork, ...]  # those that run just before it
    blocks: tuple[BlockTiming, ...] = field(repr=False)

    def timeline(self) -> dict[str, list[tuple[int, int]]]:
        """The first and the last cycle of each load, compute and store, from the start of the program."""
        spans: dict[str, list[tuple[int, int]]] = {stage: [] for stage in STAGES}
        start = self.start
        for block in self.blocks:
            for stage, ends, lengths in zip(STAGES, block.ends.T.tolist(), block.durations.T.tolist()):
                spans[stage] += [
                    (start + end - length, start + end) for end, length in zip(ends, lengths) if length
                ]
            start += block.cycles
        return spans

    def report(self, timeline: bool = False) -> dict[str, Any]:
        facts = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        facts["host_steps"] = [vars(step).copy() for step in self.host_steps]
        return facts | ({"timeline": self.timeline()} if timeline else {})


class Simulation:
    """A program's timing, and if it was given feeds, its outputs."""

    def __init__(self, compiled: Compiled, outputs: Mapping[str, Array] | None) -> None:
        self._compiled, self._outputs = compiled, outputs
        self.layers: list[LayerReport] = []
        self.host_steps: list[HostWork] = []
        self.conversions: list[HostWork] = []  # of the inputs and the outputs
        self.cycles = waiting = 0
        for each in compiled.work:
            if isinstance(each, HostStep):
                written = self._uploaded([statement.out for statement in each.statements])
                steps = self.host_steps if each.kind == "step" else self.conversions
                steps.append(HostWork(each.name, each.operation, written))
            else:
                self.layers.append(self._layer(each, tuple(self.host_steps[waiting:])))
                self.cycles, waiting = self.cycles + self.layers[-1].cycles, len(self.host_steps)
        self.dram_bytes, self.read_bytes, self.written_bytes, self.lower_bound, self.macs = (
            sum(getattr(layer, name) for layer in self.layers)
            for name in ("dram_bytes", "read_bytes", "written_bytes", "lower_bound", "macs")
        )
        busy = sum(layer.macs for layer in self.layers if layer.unit == "array")
        self.array_use = busy / (compiled.config.lanes**2 * max(self.cycles, 1))
        # What the inputs take in DRAM once they are rounded, padded or unrolled.
        self.input_bytes = self._uploaded(list(compiled.program.inputs)) + sum(
            each.bytes for each in self.conversions
        )

    @property
    def outputs(self) -> Mapping[str, Array]:
        if self._outputs is None:
            raise FeedError("this simulation gave timing alone; for values, pass feeds to simulate()")
        return self._outputs

    def _uploaded(self, tensors: list[Tensor]) -> int:
        compiled = self._compiled
        varying = (tensor for tensor in tensors if tensor not in compiled.placing.static)
        return sum(
            compiled.plan.size_of(item) for tensor in varying for item in compiled.uploads.get(tensor, ())
        )

    def _layer(self, codelet: Codelet, host_steps: tuple[HostWork, ...]) -> LayerReport:
        config = self._compiled.config
        blocks = tuple(time_block(block, config) for block in self._compiled.blocks[codelet])
        cycles, busy, steps, read, written, transfers = (
            sum(getattr(block, name) for block in blocks)
            for name in ("cycles", "busy", "array_steps", "read_bytes", "written_bytes", "transfers")
        )
        elements, weights = config.lanes**2, codelet.array.weight.tensor.size if codelet.array else 0
        return LayerReport(
            name=codelet.name,
            operation=codelet.operation,
            unit="array" if codelet.array else "simd",
            start=self.cycles,
            cycles=cycles,
            stalls=cycles - busy,
            array_use=codelet.macs / (elements * cycles) if codelet.array else 0.0,
            macs=codelet.macs,
            array_steps=steps,
            dram_bytes=read + written,
            read_bytes=read,
            written_bytes=written,
            transfers=transfers,
            lower_bound=max(ceil_div(codelet.macs, elements), ceil_div(weights, config.bus_bytes)),
            host_steps=host_steps,
            blocks=blocks,
        )

    def report(self, timeline: bool = False) -> dict[str, Any]:
        """Everything but the outputs, ready for `json.dump`."""
        config = self._compiled.config
        totals = (
            "cycles",
            "dram_bytes",
            "read_bytes",
            "written_bytes",
            "lower_bound",
            "macs",
            "array_use",
            "input_bytes",
        )
        return {
            "name": self._compiled.program.name,
            **{name: getattr(self, name) for name in totals},
            "words": len(self._compiled.words),
            "peak_macs_per_cycle": config.lanes**2,
            "bus_bytes_per_cycle": config.bus_bytes,
            "layers": [layer.report(timeline) for layer in self.layers],
            "host_steps": [vars(step).copy() for step in self.host_steps],
            "conversions": [vars(step).copy() for step in self.conversions],
        }
