"""Choosing the order of an intermediate tensor's axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pmlang.backends.kernel.form import flat_position
from pmlang.ir import Affine, Expr, Index, Load, Program, Reduce, Statement, Tensor, affine, box
from pmlang.ir.sizes import heuristic
from pmlang.ir.traverse import replace_parts, rewrite, substitute


@heuristic
def follow_operands(
    program: Program, last_axis: Callable[[Statement], Index | None] = lambda _: None
) -> Program:
    """Lay out each intermediate value as its largest operand lies, but for the axis that is to be last."""
    pinned = {*program.outputs.values(), *(own.write.base for own in program.statements if own.write)}
    moved: dict[Tensor, tuple[Tensor, list[int]]] = {}

    def redirect(expr: Expr) -> Expr | None:
        if not isinstance(expr, Load) or expr.tensor not in moved:
            return None
        tensor, order = moved[expr.tensor]
        return Load(tensor, tuple(expr.subscripts[axis] for axis in order))

    statements = []
    for statement in program.statements:
        if not moved.keys().isdisjoint(statement.reads):
            statement = statement.map(partial(rewrite, rule=redirect))
        out, axes = statement.out, statement.axes
        if not statement.write and out not in pinned:
            last, strides = last_axis(statement), _strides(statement)
            order = sorted(range(len(axes)), key=lambda k: (axes[k] is last, -strides[k]))
            if order != sorted(order):
                statement = _permuted(statement, order)
                moved[out] = statement.out, order
        statements.append(statement)
    return program.with_statements(statements)


def _strides(statement: Statement) -> list[float]:
    """Those of its axes in its largest operand. They are equal if that settles nothing."""
    main = max(statement.loads, key=lambda load: load.tensor.size, default=None)
    if main and not main.can_fail:
        position = flat_position(main)
        strides = [
            abs(position.coefficient(axis)) if axis.extent > 1 else math.inf for axis in statement.axes
        ]
        if all(strides):
            return strides
    return [0] * len(statement.axes)


def follow_readers(program: Program) -> Program:
    """Lay out each value that has one elementwise reader in the order in which that reader goes through it.

    An expression's axes are in the order that its indices happen to be mentioned. This gives it the layout
    of the variable that it ends up in, so that a value which is stored on the way needs no transposing.
    """
    statements = {statement.out: statement for statement in program.statements}
    results = set(program.outputs.values())
    for original in reversed(program.statements):
        reader = statements[original.out]
        is_term = any(isinstance(own.body, Reduce) for own in program.consumers.get(original.out, ()))
        if reader.write or isinstance(reader.body, Reduce) or (is_term and original.out not in results):
            continue
        for load in reader.loads:
            producer = statements.get(load.tensor)
            if producer is None or producer.write or load.tensor in results:
                continue
            uses = sum(access.tensor is load.tensor for access in reader.loads)
            order = _reading_order(load)
            if uses == 1 and len(program.consumers[load.tensor]) == 1 and order != sorted(order):
                turned = statements[load.tensor] = _permuted(producer, order)
                moved = Load(turned.out, tuple(load.subscripts[axis] for axis in order))
                reader = statements[original.out] = reader.map(partial(replace_parts, values={load: moved}))
    return program.with_statements(statements.values())


def _reading_order(load: Load) -> list[int]:
    """The tensor's axes, with those that one index each runs along put in the order of the indices."""
    numbers = {}
    for axis, subscript in enumerate(load.subscripts):
        match subscript:
            case Affine(((Index(number), 1),), 0):
                numbers[axis] = number
            case Affine(terms) if terms:
                return list(range(len(load.subscripts)))
    moved = iter(sorted(numbers, key=numbers.__getitem__))
    return [next(moved) if axis in numbers else axis for axis in range(len(load.subscripts))]


def _permuted(statement: Statement, order: list[int]) -> Statement:
    """A dense statement whose result has its axes in another order."""
    out = statement.out
    shape = tuple(out.shape[axis] for axis in order)
    values = {statement.axes[axis]: affine(index) for axis, index in zip(order, box(shape))}
    moved = statement.map(partial(substitute, values=values))
    return replace(moved, out=Tensor(out.name, shape, out.dtype), axes=box(shape))
