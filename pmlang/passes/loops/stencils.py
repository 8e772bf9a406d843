"""Stencils: swapping buffers between sweeps, and taking each row through several while it is in cache.

For that the rows are cut into bands. Over a few trips, what a band can compute by itself shrinks to a
trapezoid. Those are independent, and so are the gaps between them, which come next (split tiling).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from pmlang.ir import Affine, Expr, Index, Loop, Reduce, Statement, Tensor, affine, build
from pmlang.ir.affine import ceil_div
from pmlang.ir.definitions import copy_of, renamed
from pmlang.ir.program import Step
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import loads, substitute
from pmlang.passes.loops.arrays import (
    Arrays,
    assignment,
    at_counters,
    boxed,
    carrying,
    depth_of,
    guard_of,
    in_blocks,
    only_where,
    statements_in,
    target_of,
    written,
)

_CACHE_BYTES = 3 << 17  # of a core's second cache, which the rows in hand may fill
_FAR_BYTES = 1 << 20  # of arrays that a sweep no longer finds in that cache
_SHORTEST_ROW = 64  # elements
_MOST_STAGES = 16  # sweeps over a row while it is in hand
_FEW = 6  # statements, which are worth compiling three times
_WORTH_SWAPPING = 1 << 8  # points
_BANDS = 8  # enough to share among threads
_LEAST_BAND = 8  # the rows in all, for each by which the last sweep trails the first


def with_swapped_buffers(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for t: a = f(a)  ->  for t / 2: b = f(a); a = f(b), if f reads other elements than it writes."""
    statements = statements_in(loop.body)
    if len(statements) > _FEW or depth_of(loop.body):
        return None
    swapped = {}
    for statement in statements:
        target, is_alone = target_of(statement), sum(own.out is statement.out for own in statements) == 1
        others = [load for load in statement.loads if load.tensor is statement.out and load is not target]
        is_fixed = (target.indices | guard_of(statement).indices) <= {*statement.axes} and not loads(
            guard_of(statement), *target.subscripts
        )
        is_whole = (
            any(load.indices >= target.indices for load in others)
            and hint(statement.points) >= _WORTH_SWAPPING
        )
        if (
            statement.out in loop.results
            and is_alone
            and is_fixed
            and is_whole
            and not (statement.write and statement.write.combine)
        ):
            swapped[statement.out] = arrays.like(statement.out)
    if not swapped or not (blocks := in_blocks(loop, 2, arrays, are_whole=True)):
        return None
    body, latest = [], {array: array for array in swapped}
    for trip in range(2):
        for statement in statements_in(at_counters(blocks.inner.body, {blocks.inner.counter: affine(trip)})):
            out = swapped[statement.out] if statement.out in swapped and not trip else statement.out
            moved = renamed(statement, latest)
            body.append(replace(moved, out=out, write=moved.write and replace(moved.write, base=out)))
            latest |= {statement.out: out} if statement.out in swapped else {}
    copies = [copy_of(array, other, loop.label) for array, other in swapped.items()]
    return [*copies, carrying(replace(blocks.outer, body=tuple(body)), swapped.values()), *blocks.rest]


def in_time_tiles(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    changing = written(loop)
    if not all(isinstance(step, Statement) and _reach(step, changing) is not None for step in loop.body):
        return None
    sweeps = [own for step in loop.body for own in _apart_from_its_result(step, arrays)]  # type: ignore[arg-type]
    changing = written(*sweeps)
    reach = max(max(_reach(sweep, changing) or 0 for sweep in sweeps), 1)
    size, all_rows = (
        sum(hint(own.size) * own.dtype.itemsize for own in changing),
        max(own.shape[0] for own in changing),
    )
    rows = hint(all_rows)
    stages = min(
        _MOST_STAGES,
        max(_CACHE_BYTES * rows // size // reach, 2 * len(sweeps)),
        rows // (_LEAST_BAND * reach),
    )
    if (
        size < _FAR_BYTES
        or stages < len(sweeps)
        or max(hint(own.size) for own in changing) < _SHORTEST_ROW * rows
    ):
        return None
    if not (blocks := in_blocks(replace(loop, body=tuple(sweeps)), stages // len(sweeps), arrays)):
        return None
    lag = reach * len(sweeps) * blocks.inner.counter.extent
    height = max(ceil_div(rows, _BANDS), 2 * lag + reach)
    own = [array for array in changing if array not in loop.results]
    inner = carrying(blocks.inner, own)

    def phase(bands: int, is_gap: bool) -> Loop:
        band, front = arrays.counter(bands), arrays.counter(2 * lag if is_gap else height)
        body = []
        for place, sweep in enumerate(inner.body):
            behind = (affine(inner.counter) * len(sweeps) + place) * reach
            row = affine(front) - behind  # from the band's first
            inside = [behind - 1 - row] if is_gap else [row - behind]
            body.append(_on_row(sweep, affine(band) * height + row, inside, inner, arrays))  # type: ignore[arg-type]
        rows = replace(
            inner, counter=front, trips=affine(front.extent), body=(replace(inner, body=tuple(body)),)
        )
        return replace(inner, counter=band, trips=affine(bands), body=(rows,))

    bands = ceil_div(all_rows, height)
    starts = [arrays.zeros(array, loop) for array in own]
    return [*starts, replace(blocks.outer, body=(phase(bands, False), phase(bands + 1, True)))]


def _reach(statement: Statement, changing: Sequence[Tensor]) -> int | None:
    """How many rows from the one that it writes it reads the arrays that change, if that is a number."""
    target = target_of(statement)
    if (
        not target.subscripts
        or isinstance(statement.body, Reduce)
        or target.subscripts[0].indices - {*statement.axes}
    ):
        return None
    row = target.subscripts[0]
    gaps = [
        load.subscripts[0] - row if load.subscripts else row
        for load in statement.loads
        if load.tensor in changing
    ]
    is_plain = not row.terms or (
        len(row.terms) == 1 and isinstance(row.terms[0][0], Index) and row.terms[0][1] == 1
    )
    return (
        max((abs(gap.offset) for gap in gaps), default=0)
        if is_plain and not any(gap.terms for gap in gaps)
        else None
    )


def _apart_from_its_result(statement: Statement, arrays: Arrays) -> Iterator[Statement]:
    """A statement that reads other rows of its own array first puts its values in another."""
    if not _reach(statement, [statement.out]):
        yield statement
        return
    target = target_of(statement)
    values = build.load(arrays.like(statement.out), target.subscripts)
    yield assignment(statement, values, statement.axes, statement.body, guard_of(statement))
    yield replace(statement, body=values)


def _on_row(statement: Statement, row: Affine, inside: list[Affine], like: Loop, arrays: Arrays) -> Loop:
    """The statement on one row, in a loop with a trip only if some margins hold and it writes that row."""
    at = target_of(statement).subscripts[0]
    axis, value = next(iter(at.indices), Index(0, 1)), row - at.offset
    statement = only_where(build.TRUE, statement)
    if at.terms:
        moved = statement.map(partial(substitute, values={axis: value}))
        statement = boxed(replace(moved, axes=tuple(own for own in statement.axes if own is not axis)))
    limits: list[Expr] = [margin + 1 for margin in (affine(0), *inside, value, axis.extent - 1 - value)]
    trips = build.as_value(reduce(partial(build.apply, "min"), limits))
    return replace(like, counter=arrays.counter(1), trips=trips, body=(statement,))
