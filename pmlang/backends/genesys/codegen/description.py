"""A layer as JSON, in the shape that the Codelets compiler gives it, and as a listing of its loops."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any

from pmlang.backends.genesys.architecture.hardware import Genesys
from pmlang.backends.genesys.mapping.codelet import Codelet, Operand, Packed, Span
from pmlang.ir import Index
from pmlang.ir.affine import ceil_div
from pmlang.lang.sizes import as_tuple
from pmlang.passes.quantize.operands import Static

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
        return "loop", {
            "loop_name": self.codelet.names[loop],
            "start": 0,
            "end": end,
            "offset": 0,
            "stride": stride,
        }

    def _operations(self) -> Iterator[Operation]:
        codelet = self.codelet
        units = ["systolic_array", "SIMD"] if codelet.array else ["SIMD"]
        endings = [("loop_end", {"loop_name": codelet.names[loop]}) for loop in reversed(codelet.order)]
        yield from (("config", {"start_or_finish": "start", "target": unit}) for unit in units)
        for depth, loop in enumerate([*codelet.order, None]):
            yield from (self._transfer(tensor) for tensor in codelet.inputs if self._depth(tensor) == depth)
            if loop:
                yield self._loop(
                    loop, *(self._elements(loop, sizes[loop]) for sizes in (codelet.extents, codelet.tile))
                )
        yield from (self._loop(loop, self._elements(loop, codelet.tile[loop]), 1) for loop in codelet.order)
        yield from (("compute", facts) for facts in self._computations())
        yield from (*endings, self._transfer(codelet.result), *endings)
        yield from (("config", {"start_or_finish": "end", "target": unit}) for unit in units)

    def _computations(self) -> Iterator[Json]:
        codelet = self.codelet
        held = {load.buffer: load.name for load in codelet.loads}
        if codelet.array:
            sources = [operand.name for operand in codelet.array.operands]
            yield {
                "operation_name": "MVMUL",
                "target": "pe_array",
                "sources": sources,
                "destinations": ["sums"],
            }
        for number, instruction in enumerate(codelet.instructions, 1):
            sources = [
                str(source) if isinstance(source, int) else held.get(source.buffer, "sums")
                for source in instruction.sources
            ]
            held[instruction.target.buffer] = name = (
                "out" if number == len(codelet.instructions) else f"t{number}"
            )
            yield {
                "operation_name": instruction.mnemonic,
                "target": "SIMD",
                "sources": sources,
                "destinations": [name],
            }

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
