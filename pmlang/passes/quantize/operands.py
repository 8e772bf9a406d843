"""A form of Program in which each statement shows its operands, and the questions to ask of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from pmlang.ir import (
    Apply,
    Const,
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
from pmlang.ir.build import as_value, load
from pmlang.ir.dtypes import DType
from pmlang.ir.inline import inline
from pmlang.ir.traverse import loads, rewrite, substitute
from pmlang.passes.precompute import static_tensors

_ALWAYS_EXACT = {("f", "f"), ("b", "i")}


def uncast(expr: Expr) -> Expr:
    """Without the outer casts that keep an integer's value, or go from one float to another."""
    while isinstance(expr, Apply) and expr.op == "cast":
        source, target = expr.operands[0].dtype, expr.dtype
        widens = source.kind in "iu" and target.kind == "i" and target.itemsize > source.itemsize
        if not widens and (source.kind, target.kind) not in _ALWAYS_EXACT:
            break
        expr = expr.operands[0]
    return expr


def viewed(expr: Expr) -> tuple[Load, list[tuple[Expr, bool, Const]]] | None:
    """If `expr` only moves or pads a tensor: its load, and each (condition, outcome that loads, fill)."""
    guards: list[tuple[Expr, bool, Const]] = []
    while True:
        match expr := uncast(expr):
            case Load() if not expr.can_fail:
                return expr, guards
            case Apply("where", (condition, chosen, Const() as fill)) if not loads(condition):
                guards.append((condition, True, fill))
                expr = chosen
            case Apply("where", (condition, Const() as fill, other)) if not loads(condition):
                guards.append((condition, False, fill))
                expr = other
            case _:
                return None


def replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite(root, lambda part: new if part is old else None)


def is_view(statement: Statement) -> bool:
    return statement.write is None and viewed(statement.body) is not None


def product_of_views(body: Expr) -> tuple[Expr, Expr] | None:
    match uncast(body):
        case Apply("mul", (first, second)) if viewed(first) and viewed(second):
            return first, second
    return None


def exposed(program: Program) -> Program:
    """Views are written into their readers, and the terms of a reduction into the reduction."""

    def policy(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        is_term = uses == 1 and isinstance(reader.body, Reduce) and uncast(reader.body.body) is load
        return is_term and (product_of_views(producer.body) is not None or _expands(producer))

    flattened = inline(_aligned(program), lambda producer, reader, load, uses: is_view(producer))
    return _aligned(inline(flattened, policy))


def _aligned(program: Program) -> Program:
    """Give a result that is read once, and whole, the axes of its reader. A copy of it then is it."""
    statements = dict(program.producers)
    for out in reversed(list(statements)):
        if (reader := statements.get(out)) is None:
            continue
        while isinstance(reader.body, Load) and _can_align(reader.body, reader, program):
            reader = _on_axes(statements.pop(reader.body.tensor), reader.body, reader.axes, reader.out)
        for each in reader.loads:
            if not is_aligned(each, reader) and _can_align(each, reader, program):
                moved = Tensor(each.tensor.name, reader.out.shape, each.dtype)
                statements[each.tensor] = _on_axes(statements[each.tensor], each, reader.axes, moved)
                reader = reader.map(partial(replaced, old=each, new=load(moved, reader.axes)))
        statements[out] = reader
    return program.with_statements(statements.values())


def _can_align(element: Load, reader: Statement, program: Program) -> bool:
    producer = program.producers.get(element.tensor)
    if not producer or producer.write or reader.write or isinstance(reader.body, Reduce):
        return False
    most = 1 if is_view(reader) else len(reader.axes)  # a view that cuts an axis up would leave lanes idle
    if not all(each.is_linear and len(each.terms) <= most for each in element.subscripts):
        return False
    size = 1
    for atom, by in sorted(ravel(element.subscripts, element.tensor.shape).terms, key=lambda term: term[1]):
        size *= (atom.high + 1) * (by == size)
    is_inside = all(
        each.low == 0 and each.high == n - 1 for each, n in zip(element.subscripts, element.tensor.shape)
    )
    return (
        is_inside and size == reader.out.size == element.tensor.size and has_one_use(element.tensor, program)
    )


def _on_axes(producer: Statement, element: Load, axes: tuple[Index, ...], out: Tensor) -> Statement:
    body, values = producer.body, dict(zip(producer.axes, element.subscripts))
    if isinstance(body, Reduce):
        over = box([index.extent for index in body.over], len(axes))
        values |= zip(body.over, map(affine, over))
        body = Reduce(body.op, over, as_value(substitute(body.body, values)))
    else:
        body = as_value(substitute(body, values))
    names = dict(zip(producer.loops, producer.label.index_names))
    own = {each.terms[0][0]: names.get(index, "") for index, each in values.items() if len(each.terms) == 1}
    moved = Statement(out, axes, body)
    return replace(
        moved, label=replace(producer.label, index_names=tuple(own.get(each, "") for each in moved.loops))
    )


def _expands(statement: Statement) -> bool:
    return all(statement.out.size > tensor.size for tensor in statement.reads)


def is_aligned(load: Load, reader: Statement) -> bool:
    """Whether each point of the reader reads the element at the same place."""
    return (
        reader.write is None
        and load.tensor.shape == reader.out.shape
        and load.subscripts == tuple(map(affine, reader.axes))
    )


def has_one_use(tensor: Tensor, program: Program) -> bool:
    readers = program.consumers.get(tensor, [])
    uses = sum(each.tensor is tensor for reader in readers for each in reader.loads)
    return len(readers) == uses == 1 and tensor not in program.outputs.values()


class Static(set[Tensor]):
    """The tensors that follow from the weights alone."""

    @classmethod
    def of(cls, program: Program) -> Static:
        fixed = [tensor for tensor, role in program.inputs.items() if role in (Role.WEIGHT, Role.SCALAR)]
        return cls(static_tensors(program, fixed))

    def covers(self, expr: Expr) -> bool:
        return all(each.tensor in self for each in loads(expr))

    def varying(self, statement: Statement) -> list[Tensor]:
        return [tensor for tensor in statement.reads if tensor not in self]


class Names:
    """Makes tensors whose names a program doesn't have yet."""

    def __init__(self, program: Program) -> None:
        tensors = (*program.inputs, *program.constants, *program.producers)
        self.taken = {tensor.name for tensor in tensors} | set(program.outputs)

    def tensor(self, stem: str, shape: Iterable[int], dtype: DType) -> Tensor:
        name, number = stem, 1
        while name in self.taken:
            name = f"{stem}{(number := number + 1)}"
        self.taken.add(name)
        return Tensor(name, tuple(shape), dtype)

    def tabulate(
        self, stem: str, expr: Expr, indices: Sequence[Index], label: Label
    ) -> tuple[Statement, Load]:
        """A statement that stores `expr` at each value of `indices`, and the load that gives it back."""
        out = self.tensor(stem, (index.extent for index in indices), expr.dtype)
        axes = box(out.shape)
        body = substitute(expr, dict(zip(indices, map(affine, axes))))
        return Statement(out, axes, as_value(body), label=label), load(out, indices)
