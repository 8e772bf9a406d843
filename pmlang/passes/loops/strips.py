"""Taking independent lines through a whole loop a strip at a time, so that each strip is a thread's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pmlang.ir import Affine, Expr, Index, Load, Loop, Reduce, Statement, Tensor, Write, affine
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.program import Step, walk
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import loads, rewrite, substitute
from pmlang.passes.loops.arrays import (
    Arrays,
    boxed,
    guard_of,
    mapped,
    statements_in,
    target_of,
    work_of,
    written,
)

_STRIPS = 8  # enough to share, and few enough that a strip of each row is long
_LINES = 8  # that lie far apart, which fill a vector and are few enough for the cache's ways
_VECTORS = 16  # elements, of which a strip of neighbouring lines has a multiple
_WIDEST = 512  # neighbouring lines, whose carried values then stay in the first cache
_SHARED_TRIP = 1 << 18  # points of a product, which is then better shared among threads on each trip
_FEWEST_TRIPS = 4
_WORTH_THREADS = 1 << 16  # points


def in_strips(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for t: y[i, t] = f(y[i, t - 1])  ->  for each strip of i: for t: the same, on that strip."""
    statements, changing = statements_in([loop]), set(written(loop))
    inner = [step for step in walk([loop]) if isinstance(step, Loop)]
    if any(own.exit or not changing.isdisjoint(load.tensor for load in loads(own.trips)) for own in inner):
        return None
    has_products = any(isinstance(statement.body, Reduce) for statement in statements)
    if hint(loop.counter.extent) < _FEWEST_TRIPS or hint(work_of([loop])) < _WORTH_THREADS:
        return None
    if has_products and hint(work_of(loop.body)) > _SHARED_TRIP:
        return None
    lines = next(
        filter(None, (independent_lines(statements, axis, changing) for axis in statements[0].axes)), None
    )
    if lines is None or any(
        lines[own] in guard_of(own).indices and guard_of(own).indices - {*own.axes} for own in statements
    ):
        return None
    count = lines[statements[0]].extent
    width = _width(lines, count, has_products)
    if count < 2 * width:
        return None
    strip = arrays.counter(count // width)
    whole = on_lines(loop, lines, affine(strip) * width, width, arrays)
    rest = (
        on_lines(loop, lines, affine(count - count % width), count % width, arrays) if count % width else []
    )
    return [replace(loop, counter=strip, trips=affine(strip.extent), body=tuple(whole)), *rest]


def independent_lines(
    statements: Sequence[Statement], first: Index, changing: set[Tensor]
) -> dict[Statement, Index] | None:
    """An axis of each statement, such that all accesses to an array that changes have it in one place."""
    places: dict[Tensor, tuple[int, int]] = {}  # an axis of the array, and the subscript's offset
    lines: dict[Statement, Index] = {}
    for statement in statements:
        touched = [load for load in (target_of(statement), *statement.loads) if load.tensor in changing]
        for line in statement.axes if lines else [first]:
            found = dict(places)
            for load in touched:
                own = [
                    (axis, at.offset) for axis, at in enumerate(load.subscripts) if at.terms == ((line, 1),)
                ]
                if not own or found.setdefault(load.tensor, own[0]) not in own:
                    break
            else:
                if line.extent == first.extent:
                    places, lines[statement] = found, line
                    break
        else:
            return None
    return lines


def _width(lines: dict[Statement, Index], count: int, has_products: bool) -> int:
    apart = [
        points(load.indices.intersection(statement.loops) - {line})
        for statement, line in lines.items()
        for load in (target_of(statement), *statement.loads)
        if any(line in at.indices for at in load.subscripts[:-1])
    ]
    if not apart:
        return min(ceil_div(count, _STRIPS * _VECTORS) * _VECTORS, _WIDEST)
    return 1 if max(apart) >= _VECTORS * _LINES and not has_products else _LINES


def on_lines(
    loop: Loop, lines: dict[Statement, Index], first: Affine, width: int, arrays: Arrays
) -> list[Step]:
    """The loop on some of its lines. A trip's own arrays shrink to those."""
    own = set(written(loop)).difference(loop.results)
    narrow: dict[Tensor, tuple[Tensor, int]] = {}
    for statement, line in lines.items():
        if (array := statement.out) in own and array not in narrow:
            axis = statement.axes.index(line)
            narrow[array] = arrays.like(array, (*array.shape[:axis], width, *array.shape[axis + 1 :])), axis

    def moved(expr: Expr) -> Expr | None:
        if not isinstance(expr, Load) or expr.tensor not in narrow:
            return None
        array, axis = narrow[expr.tensor]
        return Load(
            array, tuple(at - first if place == axis else at for place, at in enumerate(expr.subscripts))
        )

    def on_strip(statement: Statement) -> list[Statement]:
        line, across = lines[statement], arrays.counter(width)
        axes = tuple(across if axis is line else axis for axis in statement.axes)
        change = partial(substitute, values={line: first + affine(across)})
        target = rewrite(change(target_of(statement)), moved)
        assert isinstance(target, Load)
        new = statement.map(lambda expr: rewrite(change(expr), moved))
        write = new.write and replace(new.write, subscripts=target.subscripts, base=target.tensor)
        if not write and statement.out not in own:
            write = Write(target.subscripts, target.tensor)
        return [boxed(replace(new, out=target.tensor, axes=axes, write=write))]

    return mapped(loop, on_strip)
