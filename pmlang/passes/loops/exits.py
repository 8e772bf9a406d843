"""Running a few independent iterations that each end by their own test, such as Newton's, as one vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pmlang.ir import Affine, Loop, Reduce, Statement, build
from pmlang.ir.program import Step
from pmlang.passes.loops.arrays import (
    Arrays,
    carrying,
    depth_of,
    in_blocks,
    only_where,
    statements_in,
    target_of,
)
from pmlang.passes.loops.vectorising import vectorised

_LANES = 8  # few, since all go on until the last has ended


def with_masked_exits(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for i: for t until c(i): S(i)  ->  for a few i: for t until c for all: S where c hasn't held."""
    inner = [step for step in loop.body if isinstance(step, Loop)]
    if len(inner) != 1 or not inner[0].exit or depth_of(loop.body) > 1:
        return None
    if any(own.points != 1 or any(expr.can_fail for expr in own.expressions) for own in statements_in(inner)):
        return None
    if not (blocks := in_blocks(loop, _LANES, arrays, are_whole=True)):
        return None
    body = [
        new
        for step in blocks.inner.body
        for new in (_without_exit(step, arrays) if isinstance(step, Loop) else [step])
    ]
    steps = vectorised(replace(blocks.inner, body=tuple(body)), known, arrays, only_if=[Affine((), 0)])
    if steps is None:
        return None
    steps = [_with_exit(step, arrays) if isinstance(step, Loop) else step for step in steps]
    return [replace(blocks.outer, body=tuple(steps)), *blocks.rest]


def _without_exit(loop: Loop, arrays: Arrays) -> list[Step]:
    """Its trips have no effect after the exit. Its last statement notes that."""
    assert loop.exit is not None
    statements = statements_in(loop.body)
    start, has_ended = arrays.table(statements[0], (), build.FALSE)
    body = [
        only_where(build.negate(has_ended), own) if own.out in loop.results else own for own in statements
    ]
    noting = replace(start, body=build.apply("or_", has_ended, build.load(loop.exit, ())))
    return [start, carrying(replace(loop, body=(*body, noting), exit=None), [start.out])]


def _with_exit(loop: Loop, arrays: Arrays) -> Loop:
    noting = loop.body[-1]
    assert isinstance(noting, Statement)
    test, _ = arrays.table(noting, (), Reduce("min", noting.axes, target_of(noting)))
    return replace(loop, body=(*loop.body, test), exit=test.out)
