"""From tiled Codelets to a compiled program: its memory plan, words, work for the host, and JSON."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any

from pmlang.backends.genesys.codegen.memory_plan import MemoryPlan
from pmlang.backends.genesys.codegen.words import Assembly
from pmlang.backends.genesys.config import Genesys
from pmlang.backends.genesys.mapping.codelet import Codelet, Operand, Packed, Span
from pmlang.backends.genesys.mapping.host import HostStep, Kind, Stretch
from pmlang.backends.genesys.mapping.layout import Layout
from pmlang.backends.genesys.mapping.placing import Placing
from pmlang.backends.genesys.simulator.blocks import Block, read_block
from pmlang.errors import LimitError
from pmlang.ir import Index, Program, Tensor
from pmlang.ir.affine import ceil_div
from pmlang.ir.definitions import renamed
from pmlang.ir.dtypes import Array
from pmlang.ir.printer import format_statement
from pmlang.lang.sizes import as_tuple
from pmlang.passes.quantize import Network, compute
from pmlang.passes.quantize.loops import Trip, in_turns, is_stacking, results_of
from pmlang.passes.quantize.operands import Static

# Each takes about 2 kB of DRAM for its words, and has a row in the report.
MAX_LAYER_RUNS = 200_000


class Compiled:
    def __init__(self, network: Network, placing: Placing, stretches: list[Stretch]) -> None:
        self.network, self.placing, self.stretches, self.config = network, placing, stretches, placing.config
        self.quantized = network.quantized(self.config.data_bits)
        self.program = self.quantized.program
        self.work = [item for _, items in stretches for item in items]
        carriers = [item for item in self.work if isinstance(item, Codelet)]
        self.codelets = [part for carrier in carriers for part in carrier.parts]
        for number, codelet in enumerate(self.codelets, 1):
            codelet.instance_id = number
        runs = sum(len(items) * (loop.extent if loop else 1) for loop, items in stretches)
        if runs > MAX_LAYER_RUNS:
            message = f"the loops run {runs:,} layers and host steps, and the limit is {MAX_LAYER_RUNS:,}"
            raise LimitError(f"{message}: use fewer trips")
        self.turns = [
            (item, trip)
            for item, trip in in_turns(stretches)
            if not (isinstance(item, HostStep) and item.is_carry and trip and trip.is_last)
        ]
        self.results = results_of(self.program)
        sources = (tensor for item in self.work if isinstance(item, HostStep) for tensor in item.sources)
        # What outlives the step or the layer that makes it, apart from what layers read.
        self.host_reads = dict.fromkeys([*sources, *self.results.values()])
        self.plan = MemoryPlan(carriers, placing.static, self._transient(), self.config)
        self.assembly = Assembly(
            [(item, trip) for item, trip in self.turns if isinstance(item, Codelet)], self.plan
        )
        self.words, self.entry, self.patches = self.assembly.words, self.assembly.entry, self.assembly.patches
        self._blocks: dict[Hashable, Block] = {}

    def _transient(self) -> set[Tensor]:
        """The results that are dead once the last layer in the list has read them."""
        produced = self.placing.produced
        lasting = [produced[tensor] for tensor in self.host_reads if tensor in produced]
        lasting += self.placing.caches.values()
        loops = {codelet.result.tensor: codelet.counter for codelet in self.codelets}
        for codelet in (codelet for codelet in self.codelets if codelet.counter):
            lasting += [
                produced[tensor]
                for tensor in codelet.needs
                if loops.get(tensor, codelet.counter) is not codelet.counter
            ]
            if codelet.result.layout.twin or is_stacking(codelet.statements[-1]):
                lasting.append(codelet.result.layout)
        return loops.keys() - {layout.tensor for layout in lasting}

    def blocks(self, codelet: Codelet, trip: Trip | None) -> list[Block]:
        """As the machine reads them from the words. One stands for all that take the same time."""
        places = self.assembly.places[codelet, trip]
        for start, stop, kind in places:
            if kind not in self._blocks:
                self._blocks[kind] = read_block(self.words[start:stop], self.config, is_entry=not start)
        return [self._blocks[place.kind] for place in places]

    @cached_property
    def uploads(self) -> dict[Tensor, list[Layout | Packed]]:
        """Where the host writes each tensor that it provides."""
        uploads: dict[Tensor, list[Layout | Packed]] = {
            state: [layout] for state, layout in self.placing.caches.items()
        }
        items = (
            operand.layout if isinstance(operand, Operand) else operand
            for codelet in self.codelets
            for operand in codelet.inputs
        )
        for item in dict.fromkeys(items):
            if item.tensor not in self.placing.produced and (
                isinstance(item, Layout) or item in self.plan.pieces
            ):
                twins = [item.twin[1]] if isinstance(item, Layout) and item.twin else []
                uploads.setdefault(item.tensor, []).extend([item, *twins])
        return uploads

    def host_work(self) -> dict[str, list[dict[str, Any]]]:
        """The loops, and all that someone would need to implement the host's part."""
        described: dict[str, list[dict[str, Any]]] = {}
        done, used = 0, {*self.uploads, *self.host_reads, *self.patches}
        loops = [(loop, items) for loop, items in self.stretches if loop]
        numbers = {item: number for number, (_, items) in enumerate(loops) for item in items}
        for loop, items in loops:
            layers = [part.instance_id for item in items if isinstance(item, Codelet) for part in item.parts]
            described.setdefault("loops", []).append({"trips": loop.extent, "instance_ids": layers})
        for item in self.work:
            if isinstance(item, Codelet):
                done += len(item.parts)
                continue
            results = [tensor for tensor in item.results if tensor in used]
            described.setdefault("host_steps" if item.kind is Kind.STEP else "conversions", []).append(
                {
                    "name": item.name,
                    "operation": item.operation,
                    "after_instance_id": done,
                    **({"once": True} if item.kind is Kind.STATE else {}),
                    **({"loop": numbers[item]} if item in numbers else {}),
                    "inputs": [self._operand(tensor, is_result=False) for tensor in item.sources],
                    "outputs": [self._operand(tensor, is_result=True) for tensor in results],
                    "statements": [format_statement(statement) for statement in item.statements],
                }
            )
        return described

    def _operand(self, tensor: Tensor, is_result: bool) -> dict[str, Any]:
        """Without `places`, it is in the host's own memory."""
        produced = self.placing.produced
        items = (
            self.uploads.get(tensor, []) if is_result else [produced[tensor]] if tensor in produced else []
        )
        facts = {"name": tensor.name, "dtype": tensor.dtype.name, "shape": list(tensor.shape)}
        patches = [
            {"word_address": self.entry + 4 * word, "half": half, "base": base, "stride": stride}
            for word, half, base, stride in (self.patches.get(tensor, ()) if is_result else ())
        ]
        places = [self.plan.entry_of[item] for item in items]
        return facts | {"places": places} | ({"patches": patches} if patches else {})

    @cached_property
    def weights(self) -> dict[Tensor, Array]:
        """The static values that a run starts from."""
        return self.static_values([*self.uploads, *self.host_reads])

    def static_values(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        """Of those among `tensors` that follow from the weights."""
        wanted = [tensor for tensor in tensors if tensor in self.placing.static]
        return compute(self._with_tables, wanted, self.quantized.weights)

    @cached_property
    def _with_tables(self) -> Program:
        tables = (renamed(table, renaming) for table, renaming in self.placing.tables)
        return self.program.with_statements([*self.program.statements, *tables])


Json = dict[str, Any]
Operation = tuple[str, Json]  # its op_type, and its other keys

_LINES = {
    "loop": "for {loop_name} in range({start}, {end}, {stride}):",
    "transfer": "move {operand} ({transfer_path})",
    "compute": "{destinations} = {operation_name}({sources}) on {target}",
}


def _spans_on(operand: Operand, axis: int) -> list[Span]:
    return [span for span in operand.buffer.spans if span.axis == axis]


class Description:
    """A layer as JSON, in the shape that the Codelets compiler gives it, and as a listing of its loops."""

    def __init__(self, codelet: Codelet, hag: Genesys, static: Static) -> None:
        self.codelet, self.hag, self.lanes = codelet, hag, hag.config.lanes
        self.constants = [load for load in codelet.loads if load.tensor in static]

    def _elements(self, loop: Index, count: int) -> int:
        return count * self.lanes if loop in self.codelet.lane_loops else count

    def as_json(self, with_operations: bool) -> Json:
        codelet, names = self.codelet, self.codelet.names
        layer = {
            "operation": codelet.operation,
            "instance_id": codelet.instance_id,
            "name": codelet.name,
            "iterable_dimensions": {
                names[loop]: self._elements(loop, codelet.extents[loop]) for loop in names
            },
            "tile_splits": {
                names[loop]: ceil_div(codelet.extents[loop], codelet.tile[loop]) for loop in codelet.order
            },
            "operation_parameters": self._parameters(),
            "inputs": [self._operand(tensor) for tensor in codelet.inputs if tensor not in self.constants],
            "intermediate": [self._operand(tensor) for tensor in self.constants],
            "outputs": [self._operand(codelet.result)],
        }
        if codelet.rider:
            layer["beside"] = codelet.rider.instance_id
        if with_operations:
            layer["operation_sequence"] = [
                {"op_type": kind, "op_id": number, **facts}
                for number, (kind, facts) in enumerate(self._operations())
            ]
        return layer

    def _parameters(self) -> Json:
        layer = self.codelet.label.layer
        stride = layer.attributes.get("stride") if layer else None
        steps = as_tuple(stride)
        if not all(isinstance(step, numbers.Integral) for step in steps):
            return {}
        return {"stride": int(steps[0]) if len(set(steps)) == 1 else list(map(int, steps))}

    def _path(self, operand: Operand | Packed) -> list[str]:
        memory = operand.buffer.memory
        if operand is not self.codelet.result:
            return self.hag.route("DRAM", memory, "SIMD" if memory.startswith("VMEM") else "pe_array")
        return self.hag.route(*(["pe_array"] if self.codelet.array else []), "SIMD", memory, "DRAM")

    def _follows_layout(self, operand: Operand) -> bool:
        """Whether its tile has the axes of its layout. The others' have an axis for each loop."""
        return not (operand is self.codelet.result or operand.transposed or operand.buffer.memory == "WBUF")

    def _dimensions(self, operand: Operand | Packed) -> dict[str, list[Span]]:
        """The operand's axes in storage order, each with the spans of its tile."""
        codelet, names = self.codelet, self.codelet.names
        if isinstance(operand, Packed) or not self._follows_layout(operand):
            stored = codelet.kept[: codelet.kept.index(codelet.lane) + 1]
            loops = stored if operand is codelet.result else operand.buffer.loops
            return {names[loop]: [Span(((loop, 1),))] for loop in loops}
        return {name: _spans_on(operand, axis) for axis, name in self._axes(operand).items()}

    def _axes(self, operand: Operand) -> dict[int, str]:
        """A name for each axis of a load's layout."""
        layout = operand.layout
        axes: dict[int, str] = {}
        for axis in range(len(layout.shape)):
            if axis != layout.axis or layout.is_grouped:
                name = self._axis_name(operand, axis)
                axes[axis] = name if name not in axes.values() else f"{name}{axis}"
        return axes

    def _axis_name(self, operand: Operand, axis: int) -> str:
        names = self.codelet.names
        loops = [names[loop] for span in _spans_on(operand, axis) for loop, _ in span.terms]
        if sliding := [loop for loop in loops if loop in ("OH", "OW", "KH", "KW")]:
            return f"I{sliding[0][1]}"
        return "_".join(loops) or ("N" if axis == 0 and "C" in "".join(names.values()) else f"D{axis}")

    def _operand(self, operand: Operand | Packed) -> Json:
        codelet, dimensions, path = self.codelet, self._dimensions(operand), self._path(operand)

        def sizes(tile: dict[Index, int]) -> dict[str, int]:
            return {
                name: math.prod(
                    self._elements(span.terms[0][0], span.length(tile)) if span.terms else span.least
                    for span in spans
                )
                for name, spans in dimensions.items()
            }

        shape = sizes(codelet.extents)
        if isinstance(operand, Operand) and self._follows_layout(operand):
            shape = {name: operand.layout.padded_shape[axis] for axis, name in self._axes(operand).items()}
        tiles = {"DRAM": codelet.extents, "SIMD": dict.fromkeys(codelet.loops, 1)}
        tiles["pe_array"] = tiles["SIMD"]
        return {
            "name": operand.name,
            "unique_name": operand.tensor.name,
            "dtype": f"FXP{operand.bits}",
            "shape_symbols": shape,
            "data_path": path,
            "tiling": {node: sizes(tiles.get(node, codelet.tile)) for node in path},
        }

    def _transfer(self, operand: Operand | Packed) -> Operation:
        facts, order = self._operand(operand), self.codelet.order
        path = facts["data_path"]
        offsets = [
            f"DIM:{axis},LOOPID:{order.index(loop)},OFFSET:0"
            for axis, spans in enumerate(self._dimensions(operand).values())
            for span in spans
            for loop, _ in span.terms
        ]
        hops = {
            f"{source}->{target}": {"size": math.prod(facts["tiling"][source].values()), "offset": offsets}
            for source, target in itertools.pairwise(path)
        }
        ends = path[-2:] if operand is self.codelet.result else path[:2]
        return "transfer", {"operand": operand.name, "transfer_path": ends, "transfers": hops}

    def _depth(self, operand: Operand | Packed) -> int:
        """How many loops over tiles enclose its load. The SIMD unit loads afresh for every tile."""
        codelet = self.codelet
        if not codelet.is_hoisted or operand in codelet.loads:
            return len(codelet.order)
        moving = [loop for loop in operand.buffer.loops if codelet.tile[loop] < codelet.extents[loop]]
        return max((codelet.order.index(loop) + 1 for loop in moving), default=0)

    def _loop(self, loop: Index, end: int, stride: int) -> Operation:
        name = self.codelet.names[loop]
        return "loop", {"loop_name": name, "start": 0, "end": end, "offset": 0, "stride": stride}

    def _operations(self) -> Iterator[Operation]:
        codelet = self.codelet
        units = ["systolic_array", "SIMD"] if codelet.array else ["SIMD"]
        endings = [("loop_end", {"loop_name": codelet.names[loop]}) for loop in reversed(codelet.order)]
        yield from (("config", {"start_or_finish": "start", "target": unit}) for unit in units)
        for depth, loop in enumerate([*codelet.order, None]):
            yield from (self._transfer(tensor) for tensor in codelet.inputs if self._depth(tensor) == depth)
            if loop:
                end, stride = (self._elements(loop, sizes[loop]) for sizes in (codelet.extents, codelet.tile))
                yield self._loop(loop, end, stride)
        yield from (self._loop(loop, self._elements(loop, codelet.tile[loop]), 1) for loop in codelet.order)
        for name, unit, sources, result in self._computations():
            facts = {"operation_name": name, "target": unit, "sources": sources, "destinations": [result]}
            yield "compute", facts
        yield from (*endings, self._transfer(codelet.result), *endings)
        yield from (("config", {"start_or_finish": "end", "target": unit}) for unit in units)

    def _computations(self) -> Iterator[tuple[str, str, list[str], str]]:
        """Each one's mnemonic, unit, sources and result."""
        codelet = self.codelet
        held = {load.buffer: load.name for load in codelet.loads}
        if codelet.array:
            yield "MVMUL", "pe_array", [operand.name for operand in codelet.array.operands], "sums"
        for number, instruction in enumerate(codelet.instructions, 1):
            sources = [
                str(source) if isinstance(source, int) else held.get(source.buffer, "sums")
                for source in instruction.sources
            ]
            held[instruction.target.buffer] = "out" if number == len(codelet.instructions) else f"t{number}"
            yield instruction.mnemonic, "SIMD", sources, held[instruction.target.buffer]

    def as_listing(self) -> str:
        lines, depth = [f"{self.codelet.instance_id}: {self.codelet.operation} {self.codelet.name!r}"], 1
        for kind, facts in self._operations():
            depth -= kind == "loop_end"
            if template := _LINES.get(kind):
                shown = {
                    key: ", ".join(value) if isinstance(value, list) else value
                    for key, value in facts.items()
                }
                lines.append("  " * depth + template.format(**shown))
            depth += kind == "loop"
        return "\n".join(lines) + "\n"
