"""Choosing the order of an intermediate tensor's axes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pmlang.ir import Affine, Index, Load, Program, Reduce, Statement, Tensor, affine, box
from pmlang.ir.traverse import replace_parts, substitute


def follow_readers(program: Program) -> Program:
    """Lay out each value that has one elementwise reader in the order in which that reader goes through it.

    An expression's axes are in the order that its indices happen to be mentioned. This gives it the layout
    of the variable that it ends up in, so that a value which is stored on the way needs no transposing.
    """
    statements = {each.out: each for each in program.statements}
    results = set(program.outputs.values())
    for original in reversed(program.statements):
        reader = statements[original.out]
        if reader.write or isinstance(reader.body, Reduce):
            continue
        for load in reader.loads:
            producer = statements.get(load.tensor)
            if producer is None or producer.write or load.tensor in results:
                continue
            uses = sum(each.tensor is load.tensor for each in reader.loads)
            order = _reading_order(load)
            if uses == 1 and len(program.consumers[load.tensor]) == 1 and order != sorted(order):
                turned = statements[load.tensor] = permuted(producer, order)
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


def permuted(statement: Statement, order: list[int]) -> Statement:
    """A dense statement whose result has its axes in another order."""
    out = statement.out
    shape = tuple(out.shape[axis] for axis in order)
    values = {statement.axes[axis]: affine(index) for axis, index in zip(order, box(shape))}
    moved = statement.map(partial(substitute, values=values))
    return replace(moved, out=Tensor(out.name, shape, out.dtype), axes=box(shape))
