"""Where each tensor lives, and what the host must do so that a layer can read it."""

from __future__ import annotations

from collections.abc import Sequence

from pmlang.backends.genesys.codelet import Buffer, Operand, spans_of
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.conventions import limits
from pmlang.backends.genesys.layout import Layout
from pmlang.backends.genesys.nest import padded_load
from pmlang.ir import Affine, Expr, Index, Label, Layer, Load, Program, Statement, Tensor
from pmlang.ir.ranges import Range, Ranges, contains
from pmlang.ir.traverse import in_order, loads
from pmlang.passes.quantize.operands import Names, Static


def runs_along(place: Sequence[Affine], lane: Index) -> bool:
    """Whether a place is linear, and the lane's loop walks through a row and nothing else."""
    *others, last = place
    return all(each.is_linear for each in place) and (
        lane.extent == 1 or (last.coefficient(lane) == 1 and not any(lane in each.indices for each in others))
    )


class Placing:
    def __init__(self, program: Program, config: Config) -> None:
        self.config = config
        self.static, self.names, self.ranges = Static.of(program), Names(program), Ranges(program.statements)
        self.produced: dict[Tensor, Layout] = {}  # by the accelerator
        self.uploaded: dict[Tensor, list[Layout]] = {}  # by the host
        self.tables: list[Statement] = []  # static, and so computed once
        self.host: list[Statement] = []  # to be run before the next layer

    def bits_for(self, values: Range) -> int:
        widths = (self.config.data_bits, 8, 16)
        return next((bits for bits in widths if contains(limits(bits), values)), self.config.accumulator_bits)

    def tabulate(self, stem: str, expr: Expr, indices: Sequence[Index]) -> Load:
        """Have the host compute an expression at each value of `indices`."""
        statement, element = self.names.tabulate(stem, expr, indices, Label(stem, Layer(stem, "rearrange")))
        self.ranges.tensors[statement.out] = self.ranges.of(expr)
        if self.static.covers(expr):
            self.static.add(statement.out)
            self.tables.append(statement)
        else:
            self.host.append(statement)
        return element

    def new_layout(self, tensor: Tensor, axis: int | None, group: int | None = None) -> Layout:
        whole = 1 if axis is None else tensor.shape[axis]
        return Layout(
            tensor, axis, group or whole, self.config.lanes, self.bits_for(self.ranges.of_tensor(tensor))
        )

    def layout_for(self, expr: Expr, lane: Index, for_array: bool = False) -> Layout | None:
        """A layout from which a padded load can be read as it is, along `lane`. It claims nothing."""
        if (found := padded_load(expr)) is None:
            return None
        element, fill = found
        tensor = element.tensor
        if tensor in self.produced:
            options = [self.produced[tensor]]
        else:
            axis = next((axis for axis, each in enumerate(element.subscripts) if lane in each.indices), None)
            options = [*self.uploaded.get(tensor, ()), self.new_layout(tensor, axis)]
            if for_array:  # the host checks the values as it writes them
                options[-1].bits = self.config.data_bits
        for layout in options:
            place = layout.place(element.subscripts)
            is_narrow = not for_array or layout.bits == self.config.data_bits
            if is_narrow and runs_along(place, lane) and (fill is None or layout.can_pad(place, fill)):
                return layout
        return None

    def operand(self, name: str, expr: Expr, lane: Index, memory: str) -> Operand:
        """Claim a layout for a view. If none can serve it, the host rearranges the values."""
        for_array = memory == "IBUF"
        if (layout := self.layout_for(expr, lane, for_array)) is None:
            indices = [*in_order(expr.indices - {lane}), lane]
            expr = self.tabulate(f"{loads(expr)[0].tensor.name}.rearranged", expr, indices)
            layout = self.layout_for(expr, lane, for_array)
        found = padded_load(expr)
        assert layout and found
        element, fill = found
        if element.tensor not in self.produced and layout not in self.uploaded.setdefault(element.tensor, []):
            self.uploaded[element.tensor].append(layout)
        layout.fill = layout.fill if fill is None else fill
        layout.feeds_array |= for_array
        place = layout.place(element.subscripts)
        return Operand(name, layout, place, Buffer(memory, spans_of(place, lane, self.config.lanes)))
