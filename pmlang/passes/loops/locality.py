"""Arranging a loop's arrays and trips for caches and threads: turned layouts, strips and time tiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from typing import NamedTuple

from pmlang.ir import Affine, Expr, Index, Load, Loop, Reduce, Statement, Tensor, Write, affine, box, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.definitions import copy_of, renamed
from pmlang.ir.guards import conjuncts, facts, is_in_range
from pmlang.ir.program import Step, walk
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import loads, own_indices, replace_parts, rewrite, substitute
from pmlang.passes.loops.arrays import (
    Arrays,
    all_hold,
    assignment,
    both,
    boxed,
    carrying,
    depth_of,
    guard_of,
    in_blocks,
    mapped,
    only_where,
    statements_in,
    target_of,
    work_of,
    written,
)

_TURNING = 2  # strided accesses that it is worth to turn one element, since that reads and writes it
_MOST_GROWTH = 4  # of a skewed array
_SHORTEST = 8  # values of an index that may run along a vector
# A tile that folds down the columns of a large matrix reads strips, which nothing fetches ahead.
_FAR, _IN_STRIPS = 1 << 14, 0.125  # elements, and what one counts for beside a strided one

_STRIPS = 8  # enough to share, and few enough that a strip of each row is long
_LINES = 8  # that lie far apart, which fill a vector and are few enough for the cache's ways
_VECTORS = 16  # elements, of which a strip of neighbouring lines has a multiple
_WIDEST = 512  # neighbouring lines, whose carried values then stay in the first cache
_SHARED_TRIP = 1 << 18  # points of a product, which is then better shared among threads on each trip
_FEWEST_TRIPS = 4
_WORTH_THREADS = 1 << 16  # points

_CACHE_BYTES = 3 << 17  # of a core's second cache, which the rows in hand may fill
_FAR_BYTES = 1 << 20  # of arrays that a sweep no longer finds in that cache
_SHORTEST_ROW = 64  # elements
_MOST_STAGES = 16  # sweeps over a row while it is in hand
_FEW = 6  # statements, which are worth compiling three times
_WORTH_SWAPPING = 1 << 8  # points
_BANDS = 8  # enough to share among threads
_LEAST_BAND = 8  # the rows in all, for each by which the last sweep trails the first


class _Layout(NamedTuple):
    """[..., i, j] lies at [..., j - slope * i, i], so that a line of that slope is a row."""

    slope: int
    is_second: bool  # whether the array is also kept as it was

    def shape(self, array: Tensor) -> tuple[int, ...]:
        *outer, rows, columns = array.shape
        return *outer, columns + abs(self.slope) * (rows - 1), rows

    def subscripts(self, load: Load) -> tuple[Affine, ...]:
        *outer, row, column = load.subscripts
        return *outer, column - row * self.slope + max(self.slope, 0) * (load.tensor.shape[-2] - 1), row


Layouts = Mapping[Tensor, _Layout]


def turned(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """Arrays that it goes through by columns or diagonals are copied, so that those lie along rows.

    One that is gone through both ways, and written seldom, is kept both ways.
    """
    visits = list(_visits([loop], 1))
    layouts: dict[Tensor, _Layout] = {}
    options = list(dict.fromkeys(option for statement, _ in visits for option in _options(statement)))
    fixed = set(written(loop)).difference(loop.results)
    fixed |= {  # a second write would go by what the first had changed
        statement.out
        for statement, _ in visits
        if any(
            load.tensor is statement.out
            for load in loads(guard_of(statement), *target_of(statement).subscripts)
        )
    }
    options = [option for option in options if option[0] not in fixed]

    @cache
    def strided(statement: Statement, own_layouts: frozenset[tuple[Tensor, _Layout]]) -> float:
        return _best_lanes(statement, dict(own_layouts))[0]

    @heuristic
    def cost(layouts: Layouts) -> float:
        total = 0.0
        for array, layout in layouts.items():
            total += _TURNING * hint(array.size) * (1 + (array in loop.results and not layout.is_second))
        for statement, times in visits:
            touched = layouts.keys() & {statement.out, *statement.reads}
            total += hint(times) * strided(statement, frozenset((array, layouts[array]) for array in touched))
        return total

    while options:
        best = min((layouts | {array: layout} for array, layout in options), key=cost)
        if cost(best) >= cost(layouts):
            break
        layouts = best
    if not layouts:
        return None
    copies = {array: arrays.like(array, layout.shape(array)) for array, layout in layouts.items()}

    def in_copy(load: Load) -> Load:
        return Load(copies[load.tensor], layouts[load.tensor].subscripts(load))

    def redirected(statement: Statement) -> Iterator[Statement]:
        lanes, target = _best_lanes(statement, layouts)[1], target_of(statement)
        moved: dict[Expr, Expr] = {
            load: in_copy(load)
            for load in statement.loads
            if load.tensor in layouts
            and not (layouts[load.tensor].is_second and _is_along(load.subscripts, lanes))
        }
        new = statement.map(lambda expr: replace_parts(expr, moved, again=True))
        write = new.write or Write(target.subscripts, statement.out)
        along = replace(new, axes=tuple(sorted(new.axes, key=lambda axis: axis is lanes)), write=write)
        if statement.out not in layouts or layouts[statement.out].is_second:
            yield new
            along, write = replace(along, body=target), replace(write, combine=None)
        if statement.out in layouts:
            copy = in_copy(Load(statement.out, write.subscripts))
            write = replace(write, subscripts=copy.subscripts, base=copy.tensor)
            yield boxed(replace(along, out=copy.tensor, write=write))

    before = [_turning(array, copies[array], layout, loop) for array, layout in layouts.items()]
    after = [
        Statement(array, box(array.shape), in_copy(build.load(array, box(array.shape))), None, loop.label)
        for array, layout in layouts.items()
        if array in loop.results and not layout.is_second
    ]
    return [*before, *mapped(loop, redirected), *after]


def _turning(array: Tensor, copy: Tensor, layout: _Layout, loop: Loop) -> Statement:
    *outer, line, row = map(affine, axes := box(copy.shape))
    column = line + row * layout.slope - max(layout.slope, 0) * (array.shape[-2] - 1)
    element = build.load(array, (*outer, row, column))
    body = build.where(build.within(column, array.shape[-1]), element, build.constant(0, array.dtype))
    return Statement(copy, axes, body, None, replace(loop.label, index_names=()))


def _visits(steps: Sequence[Step], times: int) -> Iterator[tuple[Statement, int]]:
    for step in steps:
        yield from (
            _visits(step.body, times * step.counter.extent) if isinstance(step, Loop) else [(step, times)]
        )


def _options(statement: Statement) -> Iterator[tuple[Tensor, _Layout]]:
    for load in (target_of(statement), *statement.loads):
        for index in statement.loops if len(load.subscripts) > 1 and not load.can_fail else ():
            down, across = (at.coefficient(index) for at in load.subscripts[-2:])
            layout = _Layout(across * down, False)
            if abs(down) == 1 and layout.shape(load.tensor)[-2] <= _MOST_GROWTH * load.tensor.shape[-1]:
                yield from ((load.tensor, layout), (load.tensor, layout._replace(is_second=True)))


def _is_along(subscripts: Sequence[Affine], lanes: Index | None) -> bool:
    """Whether the lanes of a vector reach one element, or neighbours."""
    return not any(lanes in at.indices for at in subscripts[:-1])


@heuristic
def _best_lanes(statement: Statement, layouts: Layouts) -> tuple[float, Index | None]:
    """The fewest strided accesses that it can make, and the index along whose vectors it makes them."""
    target, over = target_of(statement), statement.loops[len(statement.axes) :]

    def strided(lanes: Index) -> float:
        count = 0.0
        for load, writes in [(target, True), *((load, False) for load in statement.loads)]:
            layout, visits = layouts.get(load.tensor), points(own_indices(load))
            forms = [load.subscripts] if not layout or layout.is_second else []
            forms += [layout.subscripts(load)] if layout else []
            is_across = lanes in load.indices.intersection(statement.axes)
            is_strip = is_across and visits > _FAR and not load.indices.isdisjoint(over)
            misses = [_IN_STRIPS * is_strip if _is_along(form, lanes) else 1 for form in forms]
            count += (sum(misses) if writes else min(misses)) * (visits if over else statement.points)
        return count

    options = [(strided(index), index) for index in statement.loops if index.extent >= _SHORTEST]
    return min(options, key=lambda option: option[0], default=(0, None))


def in_strips(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for t: y[i, t] = f(y[i, t - 1])  ->  for each strip of i: for t: the same, on that strip."""
    statements, changing = statements_in([loop]), set(written(loop))
    inner = [step for step in walk([loop]) if isinstance(step, Loop)]
    if any(
        nested.exit or not changing.isdisjoint(load.tensor for load in loads(nested.trips))
        for nested in inner
    ):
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
        lines[statement] in guard_of(statement).indices and guard_of(statement).indices - {*statement.axes}
        for statement in statements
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
                places_here = [
                    (axis, at.offset) for axis, at in enumerate(load.subscripts) if at.terms == ((line, 1),)
                ]
                if not places_here or found.setdefault(load.tensor, places_here[0]) not in places_here:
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
    local = set(written(loop)).difference(loop.results)
    narrow: dict[Tensor, tuple[Tensor, int]] = {}
    for statement, line in lines.items():
        if (array := statement.out) in local and array not in narrow:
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
        if not write and statement.out not in local:
            write = Write(target.subscripts, target.tensor)
        return [boxed(replace(new, out=target.tensor, axes=axes, write=write))]

    return mapped(loop, on_strip)


def with_swapped_buffers(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for t: a = f(a)  ->  for t / 2: b = f(a); a = f(b), if f reads other elements than it writes."""
    statements = statements_in(loop.body)
    if len(statements) > _FEW or depth_of(loop.body):
        return None
    sweeps = [statement for statement in statements if _is_sweep(statement, loop)]
    swapped = {sweep.out: arrays.like(sweep.out) for sweep in sweeps}
    if not swapped or not (blocks := in_blocks(loop, 2, arrays, are_whole=True)):
        return None
    body, latest = list[Statement](), {array: array for array in swapped}
    for trip in range(2):
        counter: dict[Index, Affine] = {loop.counter: blocks.first + trip}
        for statement in statements:
            out = swapped[statement.out] if statement.out in swapped and not trip else statement.out
            for part in [statement, *(_left_behind(statement, loop.counter) if statement in sweeps else ())]:
                moved = renamed(part, latest, counter)
                body.append(replace(moved, out=out, write=moved.write and replace(moved.write, base=out)))
            latest |= {statement.out: out} if statement.out in swapped else {}
    copies = [copy_of(array, other, loop.label) for array, other in swapped.items()]
    return [*copies, carrying(replace(blocks.outer, body=tuple(body)), swapped.values()), *blocks.rest]


def _is_sweep(statement: Statement, loop: Loop) -> bool:
    """Whether it alone writes a carried array from its neighbours, in a region that may move steadily."""
    target, guard = target_of(statement), guard_of(statement)
    others = [load for load in statement.loads if load.tensor is statement.out and load is not target]
    moving = [facts([(test, True)]) for test in conjuncts(guard) if loop.counter in test.indices]
    return (
        statement.out in loop.results
        and sum(other.out is statement.out for other in statements_in(loop.body)) == 1
        and not (statement.write and statement.write.combine)
        and hint(statement.points) >= _WORTH_SWAPPING
        and any(load.indices >= target.indices for load in others)
        and target.indices | (guard.indices - {loop.counter}) <= {*statement.axes}
        and not loads(guard, *target.subscripts)
        and all(len(margins) == 1 and margins[0].is_linear for margins in moving)
        and (not moving or (is_in_range(target) and not guard.can_fail))
    )


def _left_behind(sweep: Statement, counter: Index) -> Iterator[Statement]:
    """Copies of the elements that the trip before wrote and this one doesn't, which one buffer lacks."""
    tests = conjuncts(guard_of(sweep))
    moving = [facts([(test, True)])[0] for test in tests if counter in test.indices]
    fixed = build.all_of([test for test in tests if counter not in test.indices])
    for margin in moving:
        if (by := margin.coefficient(counter)) < 0:
            guard = both(fixed, all_hold([margin - by, -margin - 1]))
            yield assignment(sweep, target_of(sweep), sweep.axes, target_of(sweep), guard)


def in_time_tiles(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """Each row of a stencil goes through several sweeps while it is in cache (split tiling).

    The rows are cut into bands. Over a few trips, what a band can compute by itself shrinks to a
    trapezoid. Those are independent, and so are the gaps between them, which come next.
    """
    changing = written(loop)
    if not all(isinstance(step, Statement) and _reach(step, changing) is not None for step in loop.body):
        return None
    sweeps = [sweep for step in loop.body for sweep in _apart_from_its_result(step, arrays)]  # type: ignore[arg-type]
    changing = written(*sweeps)
    reach = max(max(_reach(sweep, changing) or 0 for sweep in sweeps), 1)
    size, all_rows = (
        sum(hint(array.size) * array.dtype.itemsize for array in changing),
        max(array.shape[0] for array in changing),
    )
    rows = hint(all_rows)
    if size < _FAR_BYTES or max(hint(array.size) for array in changing) < _SHORTEST_ROW * rows:
        return None
    stages = min(
        _MOST_STAGES,
        max(_CACHE_BYTES * rows // size // reach, 2 * len(sweeps)),
        rows // (_LEAST_BAND * reach),
    )
    if stages < len(sweeps):
        return None
    if not (blocks := in_blocks(replace(loop, body=tuple(sweeps)), stages // len(sweeps), arrays)):
        return None
    lag = reach * len(sweeps) * blocks.inner.counter.extent
    height = max(ceil_div(rows, _BANDS), 2 * lag + reach)
    local = [array for array in changing if array not in loop.results]
    inner = carrying(blocks.inner, local)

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
    starts = [arrays.zeros(array, loop) for array in local]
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
        statement = boxed(replace(moved, axes=tuple(other for other in statement.axes if other is not axis)))
    limits: list[Expr] = [margin + 1 for margin in (affine(0), *inside, value, axis.extent - 1 - value)]
    trips = build.as_value(reduce(partial(build.apply, "min"), limits))
    return replace(like, counter=arrays.counter(1), trips=trips, body=(statement,))
