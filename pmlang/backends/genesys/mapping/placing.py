"""Where each tensor lives, and what the host must do so that a layer can read it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.isa import limits
from pmlang.backends.genesys.mapping.codelet import Buffer, Codelet, Operand, spans_of, transposed_spans
from pmlang.backends.genesys.mapping.layout import Layout
from pmlang.ir import (
    Affine,
    Apply,
    Expr,
    Index,
    Label,
    Layer,
    Load,
    Program,
    Reduce,
    Statement,
    Tensor,
    affine,
)
from pmlang.ir.dtypes import Range
from pmlang.ir.padding import padded_load
from pmlang.ir.ranges import Ranges, contains
from pmlang.ir.traverse import loads, own_indices, postorder
from pmlang.passes.quantize.loops import Edge, is_stacking
from pmlang.passes.quantize.operands import Names, Static, is_linear


def runs_along(place: Sequence[Affine], lane: Index) -> bool:
    """Whether a place is linear, and the lane's loop walks through a row and nothing else."""
    *others, last = place
    is_in_one_row = last.coefficient(lane) == 1 and not any(lane in other.indices for other in others)
    return is_linear(place) and (lane.extent == 1 or is_in_one_row)


def _form(statement: Statement) -> Hashable:
    """Equal for statements that differ only in the names of their tensors."""
    reads, numbers, parts = statement.reads, dict[Expr, int](), list[Hashable]()
    for part in postorder(statement.body):
        if isinstance(part, Load):
            parts.append((reads.index(part.tensor), part.tensor.shape, part.dtype, part.subscripts))
        elif isinstance(part, Apply | Reduce):
            detail = part.over if isinstance(part, Reduce) else part.dtype
            parts.append((part.op, detail, *[numbers.get(operand, operand) for operand in part.operands]))
        else:
            continue
        numbers[part] = len(numbers)
    return statement.axes, statement.write, numbers.get(statement.body, statement.body), *parts


class Placing:
    def __init__(self, program: Program, config: Config) -> None:
        self.config = config
        self.static, self.names, self.ranges = Static.of(program), Names(program), Ranges()
        self.produced: dict[Tensor, Layout] = {}  # by the accelerator
        self.uploaded: dict[Tensor, list[Layout]] = {}  # by the host
        # Static, and so computed once. One that follows a precedent has its statement, and a renaming.
        self.tables: list[tuple[Statement, Mapping[Tensor, Tensor]]] = []
        self.requested: list[Statement] = []  # the table that answered each call for one
        self.tabulated: dict[Hashable, Tensor] = {}  # by form and operands
        self.work: list[Codelet | Statement] = []  # the layers and the host's statements so far, in order
        self.caches: dict[Tensor, Layout] = {}  # the states that layers write in place
        self.copies: dict[Tensor, dict[Hashable, Tensor]] = {}  # those that the SIMD unit makes of a tensor
        self._forms: dict[Hashable, int] = {}
        self.form = cache(lambda statement: self._forms.setdefault(_form(statement), len(self._forms)))
        self._find_ranges(program)

    def _find_ranges(self, program: Program) -> None:
        ranges, known = self.ranges, dict[Hashable, Range]()
        for statement in program.statements:
            if statement.out.dtype.kind not in "iu":
                continue
            if type(statement.write) is Edge:
                ranges.tensors[statement.out] = ranges.of_tensor(statement.reads[0])
            elif statement.write is None or is_stacking(statement):
                key = (self.form(statement), *map(ranges.tensors.get, statement.reads))
                ranges.tensors[statement.out] = known[key] = known.get(key) or ranges.of(statement.body)

    def layouts(self, tensor: Tensor) -> list[Layout]:
        return [self.produced[tensor]] if tensor in self.produced else self.uploaded.get(tensor, [])

    def bits_for(self, values: Range) -> int:
        widths = (self.config.data_bits, 8, 16)
        return next((bits for bits in widths if contains(limits(bits), values)), self.config.accumulator_bits)

    def tabulate(self, stem: str, expr: Expr, indices: Sequence[Index]) -> Load:
        """Have the host compute an expression at each value of `indices`."""
        statement, element = self.names.tabulate(stem, expr, indices, Label(stem, Layer(stem, "rearrange")))
        known = self.tabulated.setdefault((self.form(statement), *statement.reads), statement.out)
        self.requested.append(replace(statement, out=known))
        if known is not statement.out:
            return Load(known, element.subscripts)
        self.ranges.tensors[statement.out] = self.ranges.of(expr)
        if self.static.covers(expr) and not statement.counters:
            self.static.add(statement.out)
            self.tables.append((statement, {}))
        else:
            self.work.append(statement)
        return element

    def new_layout(self, tensor: Tensor, axis: int | None, group: int | None = None) -> Layout:
        whole = 1 if axis is None else tensor.shape[axis]
        bits = self.bits_for(self.ranges.of_tensor(tensor))
        return Layout(tensor, axis, group or whole, self.config.lanes, bits)

    def layout_for(self, expr: Expr, lane: Index, for_array: bool = False) -> Layout | None:
        """A layout from which a padded load can be read as it is, along `lane`. It claims nothing."""
        if (found := padded_load(expr)) is None:
            return None
        element, fill = found
        tensor = element.tensor
        if tensor in self.produced:
            options = [self.produced[tensor]]
        else:
            axis = next((axis for axis, at in enumerate(element.subscripts) if lane in at.indices), None)
            options = [*self.uploaded.get(tensor, ()), self.new_layout(tensor, axis)]
            if for_array:  # the host checks the values as it writes them
                options[-1].bits = self.config.data_bits
        for layout in options:
            place = layout.place(element.subscripts)
            is_narrow = not for_array or layout.bits == self.config.data_bits
            is_in_rows = is_narrow and layout.starts_at_bytes(place, lane) and runs_along(place, lane)
            if is_in_rows and (fill is None or layout.can_pad(place, int(fill.value))):
                return layout
        return None

    def operand(self, name: str, expr: Expr, lane: Index, memory: str) -> Operand:
        """Claim a layout for a view. If none can serve it, the host rearranges the values."""
        for_array = memory == "IBUF"
        if (layout := self.layout_for(expr, lane, for_array)) is None:
            indices = [*(index for index in own_indices(expr) if index is not lane), lane]
            expr = self.tabulate(f"{loads(expr)[0].tensor.name}.rearranged", expr, indices)
            layout = self.layout_for(expr, lane, for_array)
        found = padded_load(expr)
        assert layout and found
        element, fill = found
        layout.fill = layout.fill if fill is None else int(fill.value)
        layout.feeds_array |= for_array
        place = self.claim(layout).place(element.subscripts)
        return Operand(name, layout, place, Buffer(memory, spans_of(place, lane, self.config.lanes)), (lane,))

    def transposed(self, element: Load, lane: Index) -> Operand | None:
        """An operand that the SIMD unit turns after loading it, if its place is linear. It claims nothing."""
        tensor = element.tensor
        axis = max((axis for axis, size in enumerate(tensor.shape) if size > 1), default=None)
        layout = next(iter(self.layouts(tensor)), None) or self.new_layout(tensor, axis)
        place = layout.place(element.subscripts)
        if layout.bits < 8 or not is_linear(place):
            return None
        loaded, turned = (Buffer("", spans) for spans in transposed_spans(place, lane, self.config.lanes))
        return Operand("", layout, place, loaded, (lane,), turned)

    def claim(self, layout: Layout) -> Layout:
        """Has the host write a tensor in this layout, unless a layer stores it."""
        if layout.tensor not in self.produced and layout not in self.uploaded.setdefault(layout.tensor, []):
            self.uploaded[layout.tensor].append(layout)
        return layout

    def as_weights(self, element: Load, input_lane: Index, lane: Index) -> tuple[Operand, str] | None:
        """A layer's result as the array's weights, and their order, if they can be loaded as they lie.

        Past the end of the summed loop they must be zeros, since the data there is anything.
        """
        layout, lanes = self.produced[element.tensor], self.config.lanes
        place = layout.place(element.subscripts)
        ends = [size for position, size in zip(place[:-1], layout.shape) if position is affine(input_lane)]
        has_zeros = ends == [input_lane.extent] and layout.can_pad(place, 0)
        is_whole = input_lane.extent % lanes == 0
        if layout.bits != self.config.data_bits or not layout.starts_at_bytes(place, input_lane, lane):
            return None
        if input_lane.extent > 1 and runs_along(place, input_lane) and is_whole:
            order, lines, vectors = "WBUF_COLUMNS", lane, input_lane
        elif runs_along(place, lane) and (is_whole or has_zeros):
            order, lines, vectors = "WBUF_ROWS", input_lane, lane
            layout.fill = layout.fill if is_whole else 0
        else:
            return None
        layout.feeds_array = True
        outer = [loop for loop in own_indices(element) if loop not in (lines, vectors)]
        buffer = Buffer.dense("WBUF", [*outer, lines, vectors])
        return Operand("weight", layout, place, buffer, (lines, vectors)), order
