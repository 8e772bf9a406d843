"""Questions about the operands of a statement, once `exposed` has written them into it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pmlang.ir import (
    Affine,
    Checked,
    Expr,
    Index,
    Label,
    Load,
    Program,
    Reduce,
    Role,
    Statement,
    Tensor,
    affine,
    box,
    ravel,
)
from pmlang.ir.build import TRUE, as_value, load
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import DType
from pmlang.ir.inline import is_elementwise, value_at
from pmlang.ir.padding import uncast, viewed
from pmlang.ir.traverse import substitute


def is_view(statement: Statement) -> bool:
    return statement.write is None and viewed(statement.body) is not None


def is_aligned(load: Load, reader: Statement) -> bool:
    """Whether each point of the reader reads the element at the same place."""
    return (
        reader.write is None
        and load.tensor.shape == reader.out.shape
        and load.subscripts == tuple(map(affine, reader.axes))
    )


def is_linear(subscripts: Iterable[Affine]) -> bool:
    return all(position.is_linear for position in subscripts)


def is_one_to_one(subscripts: Sequence[Affine], shape: Sequence[int], reader: Statement) -> bool:
    """Whether the reader's points are the elements, in any order."""
    position, size = ravel(subscripts, shape), 1
    for atom, by in sorted(position.terms, key=lambda term: term[1]):
        size *= (atom.high + 1) * (by == size)
    return not position.offset and size == reader.points == math.prod(shape)


def on_axes(body: Expr, values: Mapping[Index, Affine], rank: int) -> Expr:
    """A body with `values` for its indices, as a statement of `rank` axes has it: reduced indices follow."""
    if not isinstance(body, Reduce):
        return as_value(substitute(body, values))
    over = box([index.extent for index in body.over], rank)
    term = substitute(body.body, {**values, **dict(zip(body.over, map(affine, over)))})
    return Reduce(body.op, over, as_value(term))


def element_of(tensor: Tensor) -> Load:
    return load(tensor, box(tensor.shape))


def has_one_use(tensor: Tensor, program: Program) -> bool:
    readers = program.consumers.get(tensor, [])
    uses = sum(load.tensor is tensor for reader in readers for load in reader.loads)
    return len(readers) == uses == 1 and tensor not in program.outputs.values()


def opened(expr: Expr, program: Program) -> Expr:
    """What a load of an elementwise result stands for."""
    if not isinstance(expr, Load) or expr.can_fail:
        return expr
    producer = program.producers.get(expr.tensor)
    return value_at(producer, expr) if producer and is_elementwise(producer) else expr


class RowWrite(NamedTuple):
    """A write of whole rows into a state, from a position on `axis` that is data."""

    state: Tensor
    axis: int
    check: Checked
    counter: Index | None  # the loop that steps along that axis, if several rows are written


def row_write(statement: Statement, program: Program) -> RowWrite | None:
    """If the statement adds rows to a cache whose old value nothing else reads."""
    write = statement.write
    if not write or write.combine or write.guard is not TRUE or not isinstance(write.base, Tensor):
        return None
    moved = [axis for axis, position in enumerate(write.subscripts) if position.can_fail]
    is_private = program.consumers[write.base] == [statement] and write.base not in program.outputs.values()
    if len(moved) != 1 or not is_private or any(element.tensor is write.base for element in statement.loads):
        return None
    (axis,) = moved
    rest = [pair for at, pair in enumerate(zip(write.subscripts, write.base.shape)) if at != axis]
    across = (index for index in statement.axes if index not in write.subscripts[axis].indices)
    whole = Counter(position for position in map(affine, across) if position.terms)
    if Counter(position for position, _ in rest if position.terms) != whole:
        return None
    if any(position.high + 1 != size for position, size in rest) or all(size == 1 for _, size in rest):
        return None
    match write.subscripts[axis]:
        case Affine(((Checked(value) as check, 1),), 0) if not value.indices:
            return RowWrite(write.base, axis, check, None)
        case Affine(((Checked(value) as check, 1),), 0) if len(value.indices) == 1:
            (counter,) = value.indices
            parts = getattr(step := opened(value, program), "operands", ())
            varying = [uncast(part) for part in parts if part.indices]
            if getattr(step, "op", "") == "add" and varying == [affine(counter)]:
                return RowWrite(write.base, axis, check, counter)
    return None


def fixed_inputs(program: Program) -> list[Tensor]:
    """The weights, and the Python numbers, which count as weights here."""
    return [tensor for tensor, role in program.inputs.items() if role in (Role.WEIGHT, Role.SCALAR)]


class Static(set[Tensor]):
    """The tensors that follow from the weights alone."""

    @classmethod
    def of(cls, program: Program) -> Static:
        static = cls([*fixed_inputs(program), *program.constants])
        for statement in program.statements:
            is_in_loop = statement.counters or hasattr(statement.write, "counter")
            if static.issuperset(statement.reads) and not is_in_loop:
                static.add(statement.out)
        return static

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        super().__init__(tensors)
        self._covered: dict[Expr, bool] = {}

    def covers(self, expr: Expr) -> bool:
        if (known := self._covered.get(expr)) is None:
            is_fixed = not isinstance(expr, Load) or expr.tensor in self
            known = self._covered[expr] = is_fixed and all(map(self.covers, expr.operands))
        return known

    def varying(self, statement: Statement) -> list[Tensor]:
        return [tensor for tensor in statement.reads if tensor not in self]


class Names:
    """Makes tensors whose names a program doesn't have yet."""

    def __init__(self, program: Program, definitions: Definitions | None = None) -> None:
        taken = [*(tensor.name for tensor in program.tensors), *program.outputs]
        self._unused = (definitions or Definitions(taken)).unused_name

    def tensor(self, stem: str, shape: Iterable[int], dtype: DType) -> Tensor:
        return Tensor(self._unused(stem), tuple(shape), dtype)

    def tabulate(
        self, stem: str, expr: Expr, indices: Sequence[Index], label: Label
    ) -> tuple[Statement, Load]:
        """A statement that stores `expr` at each value of `indices`, and the load that gives it back."""
        out = self.tensor(stem, (index.extent for index in indices), expr.dtype)
        axes = box(out.shape)
        body = on_axes(expr, dict(zip(indices, map(affine, axes))), len(axes))
        return Statement(out, axes, body, label=label), load(out, indices)
