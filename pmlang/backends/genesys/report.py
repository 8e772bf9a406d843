"""What a simulation found."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

import numpy as np

from pmlang.backends.genesys.codelet import Codelet
from pmlang.backends.genesys.compiled import Compiled
from pmlang.backends.genesys.host import HostStep, Kind
from pmlang.backends.genesys.timing import STAGES, BlockTiming, time_block
from pmlang.errors import FeedError
from pmlang.ir import Apply, Reduce, Statement, Tensor
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import Array
from pmlang.ir.traverse import has_loads, postorder

_TOTALS = ("cycles", "dram_bytes", "read_bytes", "written_bytes", "lower_bound", "macs", "array_use")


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
    unit: Literal["array", "simd"]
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
        facts = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        facts["host_steps"] = [asdict(step) for step in self.host_steps]
        return facts | ({"timeline": self.timeline()} if timeline else {})


def _operations(statement: Statement) -> int:
    """Those on data, each counted once for every value of the loops that it depends on."""
    count = statement.points if statement.write and statement.write.combine else 0
    for part in postorder(statement.body):
        if isinstance(part, Reduce):
            count += statement.points
        elif isinstance(part, Apply) and part.op != "cast" and has_loads(part):
            count += points(part.indices)
    return count


class Simulation:
    """A program's timing, and if it was given feeds, its outputs."""

    def __init__(
        self, compiled: Compiled, outputs: Mapping[str, Array] | None, measured: Iterable[BlockTiming] = ()
    ) -> None:
        self._measured = iter(measured)  # by the hardware, in place of the model's timings
        self._compiled, self._outputs = compiled, outputs
        self.layers: list[LayerReport] = []
        self.host_steps: list[HostWork] = []
        self.conversions: list[HostWork] = []  # of the inputs and the outputs
        self.cycles = waiting = 0
        for each in compiled.work:
            if isinstance(each, HostStep):
                written = self._uploaded([statement.out for statement in each.statements])
                steps = self.host_steps if each.kind is Kind.STEP else self.conversions
                steps.append(HostWork(each.name, each.operation, written))
            else:
                self.layers.append(self._layer(each, tuple(self.host_steps[waiting:])))
                self.cycles, waiting = self.cycles + self.layers[-1].cycles, len(self.host_steps)
        self.read_bytes = sum(layer.read_bytes for layer in self.layers)
        self.written_bytes = sum(layer.written_bytes for layer in self.layers)
        self.dram_bytes = self.read_bytes + self.written_bytes
        self.lower_bound = sum(layer.lower_bound for layer in self.layers)
        self.macs = sum(layer.macs for layer in self.layers)
        busy = sum(layer.macs for layer in self.layers if layer.unit == "array")
        self.array_use = busy / (compiled.config.lanes**2 * max(self.cycles, 1))
        # What the inputs take in DRAM once they are rounded, padded or unrolled.
        converted = sum(each.bytes for each in self.conversions)
        self.input_bytes = self._uploaded(compiled.program.inputs) + converted

    def __repr__(self) -> str:
        return f"Simulation({self.cycles:,} cycles, lower bound {self.lower_bound:,})"

    @property
    def host_share(self) -> float:
        """The share of the arithmetic that host steps do, and that the cycles therefore leave out."""
        steps = [
            each for each in self._compiled.work if isinstance(each, HostStep) and each.kind is Kind.STEP
        ]
        on_host = sum(_operations(statement) for each in steps for statement in each.statements)
        on_chip = sum(
            _operations(statement) for each in self._compiled.codelets for statement in each.statements
        )
        return on_host / max(on_host + on_chip, 1)

    @property
    def outputs(self) -> Mapping[str, Array]:
        if self._outputs is None:
            raise FeedError("this simulation gave timing alone; for values, pass feeds to simulate()")
        return self._outputs

    def _uploaded(self, tensors: Iterable[Tensor]) -> int:
        compiled = self._compiled
        varying = (tensor for tensor in tensors if tensor not in compiled.placing.static)
        return sum(
            compiled.plan.size_of(item) for tensor in varying for item in compiled.uploads.get(tensor, ())
        )

    def _layer(self, codelet: Codelet, host_steps: tuple[HostWork, ...]) -> LayerReport:
        config = self._compiled.config
        blocks = tuple(
            next(self._measured, None) or time_block(block, config)
            for block in self._compiled.blocks[codelet]
        )
        cycles = sum(block.cycles for block in blocks)
        read, written = sum(each.read_bytes for each in blocks), sum(each.written_bytes for each in blocks)
        elements, weights = config.lanes**2, codelet.array.weight.tensor.size if codelet.array else 0
        return LayerReport(
            name=codelet.name,
            operation=codelet.operation,
            unit="array" if codelet.array else "simd",
            start=self.cycles,
            cycles=cycles,
            stalls=cycles - sum(block.busy for block in blocks),
            array_use=codelet.macs / (elements * cycles) if codelet.array else 0.0,
            macs=codelet.macs,
            array_steps=sum(block.array_steps for block in blocks),
            dram_bytes=read + written,
            read_bytes=read,
            written_bytes=written,
            transfers=sum(block.transfers for block in blocks),
            lower_bound=max(ceil_div(codelet.macs, elements), ceil_div(weights, config.bus_bytes)),
            host_steps=host_steps,
            blocks=blocks,
        )

    def report(self, timeline: bool = False) -> dict[str, Any]:
        """Everything but the outputs, ready for `json.dump`."""
        config = self._compiled.config
        return {
            "name": self._compiled.program.name,
            **{name: getattr(self, name) for name in _TOTALS},
            "input_bytes": self.input_bytes,
            "host_share": self.host_share,
            "words": len(self._compiled.words),
            "peak_macs_per_cycle": config.lanes**2,
            "bus_bytes_per_cycle": config.bus_bytes,
            "layers": [layer.report(timeline) for layer in self.layers],
            "host_steps": [asdict(step) for step in self.host_steps],
            "conversions": [asdict(step) for step in self.conversions],
        }
