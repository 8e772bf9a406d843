"""Loops whose trips don't depend on each other become indices, and those that accumulate become reductions.

It is Allen and Kennedy's algorithm: a loop is distributed over its body, in the order of the dependences.
Splitting a loop, masking its exits or skewing it into wavefronts may first make its trips independent.
"""

from __future__ import annotations

import itertools
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pmlang.ir import (
    Affine,
    Counter,
    Expr,
    Index,
    Load,
    Loop,
    Program,
    Reduce,
    Statement,
    Tensor,
    Write,
    affine,
    box,
    build,
)
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.guards import axis_margins, bounds, conjuncts, facts, split_guard
from pmlang.ir.inline import MAX_DEPTH, is_elementwise
from pmlang.ir.primitives import FOLDS, SEARCHES
from pmlang.ir.program import Step, walk
from pmlang.ir.sizes import hint, is_below, is_open, most
from pmlang.ir.traverse import loads, postorder, rewrite, substitute, to_affine
from pmlang.passes.loops.arrays import (
    Arrays,
    all_hold,
    assignment,
    at_counters,
    both,
    boxed,
    carrying,
    depth_of,
    guard_of,
    guarded,
    in_blocks,
    is_regular,
    mapped,
    margins,
    only_where,
    statements_in,
    target_of,
    work_of,
    written,
)
from pmlang.passes.loops.dependence import (
    Dependences,
    accesses,
    accumulation,
    can_hold,
    is_one_to_one,
    neutral,
)
from pmlang.passes.simplify import without_dead_code

# A trip's own array, once it has an axis for the trips, may have this many elements, or be this many times
# the largest array that the loop touches.
_ROOM = 1 << 23
_GROWTH = 4
_SHORT_BODY = 300  # expressions, which one kernel has room for
_MOST_TRIPS = 2**31 - 1  # that a GPU can index
_FEW = 4  # statements, which are worth writing three times

_TINY = 6  # trips
_LANES = 8  # few, since all go on until the last has ended

_MOST_SKEW = 3
_SHORTEST = 16  # trips of either loop, below which wavefronts are mostly edges
_SMALL = 16  # points of a statement, beyond which it has vectors of its own
_MANY_SWEEPS = 8  # which pay for laying the arrays out by wavefronts
_ROWS = 4  # whose chains of dependent instructions overlap
_TILE_ROWS, _TILE_COLUMNS = 32, 128  # at least: a few microseconds of work


def vectorised(
    loop: Loop, known: Sequence[Affine], arrays: Arrays, only_if: Sequence[Affine] = ()
) -> list[Step] | None:
    """Steps with an index for the counter, before and after a loop of whatever must stay in order.

    A trip has an effect `only_if` some expressions are at least 0, and then no loop may stay.
    """
    if not is_regular(loop) or loop.counter.extent > _MOST_TRIPS:
        return None
    before, staying, after = _distributed(Dependences(loop, [*known, *only_if]))
    if not (before or after) or (staying and only_if):
        return None
    widening = _Widening(loop, known, only_if, arrays, written(*before, *after))
    rest = [new for step in staying for new in mapped(step, widening.reading_tables)]
    first, last = ([new for step in steps for new in widening.step(step)] for steps in (before, after))
    return [*first, *([replace(loop, body=tuple(rest))] if rest else []), *last]


def is_tiny_triangle(loop: Loop) -> bool:
    """Whether it has a few trips of a few points, and as short a loop around it decides how many."""
    counters = [loop.counter, *loop.trips.indices]
    is_short = all(most(counter.extent) <= _TINY for counter in counters)
    return len(counters) > 1 and is_short and hint(work_of(loop.body)) <= _SMALL


def split_at_a_crossing(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for j: a[j] = f(a[j], a[k])  ->  every j < k at once, then k, and then every j > k at once."""
    counter, outer = affine(loop.counter), frozenset(loop.counters)
    if (
        not is_regular(loop)
        or len(statements_in(loop.body)) > _FEW
        or set(written(loop)) != set(loop.results)
    ):
        return None
    dependences = Dependences(loop, known)
    gaps = [
        moving - fixed
        for first, second in itertools.product(loop.body, repeat=2)
        for one, other in dependences.conflicts(first, second, folds_commute=False)
        for moving, fixed in zip(one.element.subscripts, other.element.subscripts)
        if one.writes
        and abs(moving.coefficient(loop.counter)) == 1
        and fixed.terms
        and fixed.indices <= outer
    ]
    gaps = [gap for gap in gaps if gap.is_linear and gap.indices <= outer | {loop.counter}]
    if not gaps or any(isinstance(step, Loop) for step in loop.body):
        return None
    past = gaps[0] * gaps[0].coefficient(loop.counter)
    before, after = (vectorised(loop, known, arrays, [side - 1]) for side in (-past, past))
    if not before or not after:
        return None
    crossing: dict[Index, Affine] = {loop.counter: counter - past}
    tests = [to_affine(substitute(margin, crossing)) for margin in (counter, *margins(loop))]
    guard = all_hold([test for test in tests if can_hold([*known, -test - 1])])
    at_crossing = [
        only_where(guard, statement) for statement in statements_in(at_counters(loop.body, crossing))
    ]
    return [*before, *at_crossing, *after]


class _Order(NamedTuple):
    """For each step of a loop's body, those that some of its trips must follow."""

    needs: dict[Step, set[Step]]
    shares: dict[Step, set[Step]]  # the earlier ones with which it shares one of a trip's own arrays


def _order(dependences: Dependences, local: Mapping[Step, set[Tensor]]) -> _Order:
    body, same_or_later = dependences.loop.body, affine(dependences.loop.counter)
    order = _Order({step: set() for step in body}, {step: set() for step in body})
    touched = {step: {*written(step), *step.reads} for step in body}
    for first, second in itertools.combinations(body, 2):
        if touched[first].isdisjoint(touched[second]):
            continue
        if local[first] & touched[second] or local[second] & touched[first]:
            order.shares[second].add(first)
        pairs = dependences.conflicts(first, second, folds_commute=True)
        if first in order.shares[second] or any(dependences.meet(*pair, same_or_later) for pair in pairs):
            order.needs[second].add(first)
        if dependences.is_carried(second, first, folds_commute=True):
            order.needs[first].add(second)
    return order


def _distributed(dependences: Dependences) -> tuple[list[Step], list[Step], list[Step]]:
    """The steps that can run for all trips before the loop, those that stay in it, and those for after it."""
    loop = dependences.loop
    local = {step: set(written(step)).difference(loop.results) for step in loop.body}
    needs, shares = _order(dependences, local)
    free = [step for step in loop.body if _takes_an_axis(step, dependences)]
    room = max(
        _ROOM,
        _GROWTH * max(hint(array.size) for step in loop.body for array in (*step.reads, *written(step))),
    )
    vast = [
        step for step in free if any(hint(array.size * loop.counter.extent) > room for array in local[step])
    ]
    before = _peeled(loop.body, free, lambda step, other: other in needs[step])
    if len(before) == len(loop.body) and (not vast or _is_fused(vast, loop.body)):
        return before, [], []
    free = [step for step in free if step not in vast]
    before = _peeled(loop.body, free, lambda step, other: other in needs[step])
    for step in reversed(list(before)):  # a table of cheap values would cost more than it saves
        is_cheap = local[step] and isinstance(step, Statement) and is_elementwise(step)
        if is_cheap and not any(step in needs[other] for other in before):
            before.remove(step)
    rest = [step for step in loop.body if step not in before]
    while True:
        after = _peeled(rest[::-1], free, lambda step, other: step in needs[other])[::-1]
        staying = [step for step in rest if step not in after]
        if not (bound := [step for step in after if not shares[step].isdisjoint(staying)]):
            break
        free = [step for step in free if step not in bound]
    is_rewritten = not set(written(*before)).isdisjoint(array for step in staying for array in local[step])
    return ([], list(loop.body), []) if is_rewritten else (before, staying, after)


def _is_fused(tables: Sequence[Step], body: Sequence[Step]) -> bool:
    """Whether some of a body's values, once they have an axis for the trips, will never be stored."""
    statements = statements_in(body)
    is_short = sum(len(postorder(statement.body)) for statement in statements) <= _SHORT_BODY
    is_shallow = sum(statement.body.depth for statement in statements) <= MAX_DEPTH
    return not depth_of(body) and is_short and is_shallow and all(map(is_elementwise, statements_in(tables)))


def _peeled(steps: Sequence[Step], free: list[Step], waits_for: Callable[[Step, Step], bool]) -> list[Step]:
    """Those of the free steps that can be taken one by one, each waiting for none that is left."""
    left, taken = list(steps), []
    while ready := next(
        (step for step in left if step in free and not any(waits_for(step, to) for to in left)), None
    ):
        left.remove(ready)
        taken.append(ready)
    return taken


def _takes_an_axis(step: Step, dependences: Dependences) -> bool:
    """Whether it can make all the trips at once, if nothing else is in the way."""
    loop = dependences.loop
    if isinstance(step, Loop):
        inner = [nested for nested in walk([step]) if isinstance(nested, Loop)]
        is_same = all(is_regular(nested) and loop.counter not in nested.trips.indices for nested in inner)
        return is_same and not dependences.is_carried(step, step)
    later = affine(loop.counter) - 1
    pairs = [
        pair
        for pair in dependences.conflicts(step, step, False)
        if pair[0].writes and dependences.meet(*pair, later)
    ]
    if not pairs:
        return True
    if not all(one.fold and other.fold for one, other in pairs):
        return False
    # To add the same thing many times is to step through time, and is left as it was written.
    tensors = set(written(loop))
    parts = [*(term for _, term in accumulation(step).terms), *target_of(step).subscripts, guard_of(step)]  # type: ignore[union-attr]
    return any(loop.counter in part.indices for part in parts) or any(
        load.tensor in tensors for load in loads(*parts)
    )


class _Axis(NamedTuple):
    stand_in: Counter  # it stands for the axis until a statement is `boxed`
    counter: Affine  # the counter's value


def _axis_for(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> _Axis:
    """An axis that runs forwards along the arrays, and that is itself the subscript if the range moves."""
    counter, outer = affine(loop.counter), frozenset(loop.counters)
    is_moving = any(margin.indices & outer for margin in known if loop.counter in margin.indices)
    positions = Tally(
        at if is_moving else counter * at.coefficient(loop.counter)
        for access in accesses(loop)
        for at in access.element.subscripts * (1 + access.writes)
        if at.is_linear and abs(at.coefficient(loop.counter)) == 1 and at.indices <= outer | {loop.counter}
    )
    positions = Tally(at - at.offset for at in positions.elements())
    position = positions.most_common(1)[0][0] if positions else counter
    low, high = bounds(position, known)
    if hint(high - low) > 1.5 * hint(loop.counter.extent):  # a window that slides
        position = counter * position.coefficient(loop.counter)
        low, high = position.low, position.high
    index, sign = arrays.counter(max(high - low + 1, 1)), position.coefficient(loop.counter) or 1
    return _Axis(index, (affine(index) + low - (position - counter * sign)) * sign)


class _Widening:
    """Gives steps one more axis. Each of a trip's own arrays that they write gains it too."""

    def __init__(
        self,
        loop: Loop,
        known: Sequence[Affine],
        only_if: Sequence[Affine],
        arrays: Arrays,
        moved: list[Tensor],
    ) -> None:
        self._loop, self._arrays, self._known = loop, arrays, list(known)
        inside = [*margins(loop), *only_if]
        self._axis = axis = _axis_for(loop, [*known, *inside], arrays)
        self._dependences = Dependences(loop, [*known, *only_if])
        self._values: dict[Index, Affine] = {loop.counter: axis.counter}
        tests = [to_affine(substitute(margin, self._values)) for margin in (affine(loop.counter), *inside)]
        self._guard = all_hold(tests)
        self._tables = {
            array: arrays.like(array, (axis.stand_in.extent, *array.shape))
            for array in moved
            if array not in loop.results
        }
        # The axis in terms of the counter: the inverse of `axis.counter`.
        sign = axis.counter.coefficient(axis.stand_in) or 1
        self._place = (affine(loop.counter) - (axis.counter - affine(axis.stand_in) * sign)) * sign

    def _in_table(self, expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.tensor in self._tables:
            return Load(self._tables[expr.tensor], (self._place, *expr.subscripts))
        return None

    def reading_tables(self, statement: Statement) -> list[Statement]:
        return [statement.map(partial(rewrite, rule=self._in_table))]

    def step(self, step: Step) -> list[Step]:
        if isinstance(step, Statement) and self._dependences.is_carried(step, step) and accumulation(step):
            later = affine(self._loop.counter) - 1
            target = next(access for access in self._dependences.accesses[step] if access.writes)
            if self._dependences.meet(target, target, later):
                return list(self._accumulating(step))
        return mapped(step, self._statement)

    def _moved(self, statement: Statement) -> Statement:
        return self.reading_tables(statement)[0].map(partial(substitute, values=self._values))

    def _statement(self, statement: Statement) -> list[Statement]:
        table, index, statement = self._tables.get(statement.out), self._axis.stand_in, self._moved(statement)
        axes, body, write = (index, *statement.axes), statement.body, statement.write
        if table and not write:
            return [boxed(Statement(table, axes, zero_unless(self._guard, body), None, statement.label))]
        target = target_of(statement)
        subscripts = (affine(index), *target.subscripts) if table else target.subscripts
        out, guard = table or statement.out, both(self._guard, guard_of(statement))
        write = Write(subscripts, out, write.combine if write else None, guard)
        return [boxed(Statement(out, axes, body, write, statement.label))]

    def _accumulating(self, statement: Statement) -> Iterator[Statement]:
        """It is a reduction if the trips all have one target, and else a scatter."""
        index, moved = self._axis.stand_in, self._moved(statement)
        fold, found = accumulation(statement)  # type: ignore[misc]
        terms = [(op, self._moved(replace(statement, body=term)).body) for op, term in found]
        target, guard, first = target_of(moved), both(self._guard, guard_of(moved)), terms[0][1]
        is_fixed = index not in target.indices and not (target.can_fail and guard is not build.TRUE)
        if is_fixed and is_one_to_one(statement) and not (isinstance(first, Reduce) and first.op != fold):
            total: Expr = target
            for op, term in terms:
                over, term = (term.over, term.body) if isinstance(term, Reduce) else ((), term)
                folded = Reduce(fold, (index, *over), guarded(guard, term, neutral(fold, term)))
                table, part = self._arrays.table(statement, statement.axes, folded)
                total = build.apply(op, total, part)
                yield table
            yield boxed(assignment(statement, target, statement.axes, total, self._reaching(target, guard)))
            return
        value = build.apply("neg", first) if terms[0][0] == "sub" else first
        for op, term in terms[1:]:
            value = build.apply(op, value, term)
        write = Write(target.subscripts, statement.out, fold, guard)
        yield boxed(Statement(statement.out, (index, *statement.axes), value, write, statement.label))

    def _reaching(self, target: Load, guard: Expr) -> Expr:
        """A guard that holds if the other does for any value of the axis, and keeps the target in range."""
        tests = [
            test for test in conjuncts(guard) if self._axis.stand_in not in test.indices and not loads(test)
        ]
        known = [*self._known, *facts([(test, True) for test in tests])]
        for at, extent in zip(target.subscripts, target.tensor.shape):
            for margin in (margin for margin in (at, extent - 1 - at) if margin.low < 0):
                if can_hold([*known, -margin - 1]):
                    tests.append(build.apply("ge", margin, affine(0)))
        return build.all_of(tests)


def zero_unless(guard: Expr, body: Expr) -> Expr:
    """A dense statement's body, with some number where the guard fails."""
    if not isinstance(body, Reduce):
        return build.where(guard, body, build.constant(0, body.dtype))
    return Reduce(
        body.op, body.over, guarded(guard, body.body, neutral(SEARCHES.get(body.op, body.op), body.body))
    )


def with_joined_reductions(program: Program) -> Program:
    """t[i] = sum(j, f); s = sum(i, t[i]) -> s = sum([i, j], f), if nothing else reads t."""
    statements, results = dict(program.producers), set(program.outputs.values())
    for outer in program.statements:
        guard, load, other = split_guard(outer)
        if not isinstance(fold := outer.body, Reduce) or fold.op not in FOLDS or not isinstance(load, Load):
            continue
        inner, zero = statements.get(load.tensor), neutral(fold.op, load)
        if not inner or inner.write or not isinstance(inner.body, Reduce) or inner.body.op != fold.op:
            continue
        is_only_use = (
            len(program.consumers[inner.out]) == 1 and inner.out not in results and not load.can_fail
        )
        if (
            is_only_use
            and other in (None, zero)
            and points(load.indices - set(outer.counters)) <= inner.out.size
        ):
            over = box([index.extent for index in inner.body.over], len(outer.loops))
            values = dict(zip(inner.loops, (*load.subscripts, *map(affine, over))))
            term = guarded(guard, build.as_value(substitute(inner.body.body, values)), zero)
            statements[outer.out] = replace(outer, body=Reduce(fold.op, fold.over + over, term))
    return without_dead_code(program.with_statements(statements.values()))


def with_masked_exits(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for i: for t until c(i): S(i)  ->  for a few i: for t until c for all: S where c hasn't held."""
    inner = [step for step in loop.body if isinstance(step, Loop)]
    if len(inner) != 1 or not inner[0].exit or depth_of(loop.body) > 1:
        return None
    if any(statement.points != 1 for statement in statements_in(inner)):
        return None
    if not (blocks := in_blocks(loop, _LANES, arrays, are_whole=True)):
        return None
    inside = [*known, *margins(blocks.outer)]
    body = [
        new
        for step in blocks.inner.body
        for new in (_without_exit(step, inside, arrays) if isinstance(step, Loop) else [step])
    ]
    steps = vectorised(replace(blocks.inner, body=tuple(body)), known, arrays, only_if=[Affine((), 0)])
    if steps is None:
        return None
    steps = [_with_exit(step, arrays) if isinstance(step, Loop) else step for step in steps]
    return [replace(blocks.outer, body=tuple(steps)), *blocks.rest]


def _without_exit(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step]:
    """Its trips have no effect after the exit. Its last statement notes that."""
    assert loop.exit is not None
    statements = statements_in(loop.body)
    start, has_ended = arrays.table(statements[0], (), build.FALSE)

    def masked(statement: Statement) -> Statement:
        can_fail = any(expr.can_fail for expr in statement.expressions)
        if statement.out in loop.results or (can_fail and statement.write):
            return _as_a_choice(only_where(build.negate(has_ended), statement), known)
        body = zero_unless(build.negate(has_ended), statement.body) if can_fail else statement.body
        return replace(statement, body=body)

    body = list(map(masked, statements))
    noting = replace(start, body=build.apply("or_", has_ended, build.load(loop.exit, ())))
    return [start, carrying(replace(loop, body=(*body, noting), exit=None), [start.out])]


def _as_a_choice(statement: Statement, known: Sequence[Affine]) -> Statement:
    """a[i] = f if c  ->  a[i] = where(c, f, a[i]), since a load must wait long for a masked store."""
    write, target, body = statement.write, target_of(statement), statement.body
    if not write or write.combine or target.can_fail or isinstance(body, Reduce):
        return statement
    if any(
        can_hold([*known, -margin - 1]) for margin in axis_margins(target.subscripts, target.tensor.shape)
    ):
        return statement
    unguarded = replace(write, guard=build.TRUE)
    return replace(statement, body=build.where(write.guard, body, target), write=unguarded)


def _with_exit(loop: Loop, arrays: Arrays) -> Loop:
    noting = loop.body[-1]
    assert isinstance(noting, Statement)
    test, _ = arrays.table(noting, (), Reduce("min", noting.axes, target_of(noting)))
    return replace(loop, body=(*loop.body, test), exit=test.out)


class _Nest:
    """for i: for j: S(i, j), in which each point may be made at the time j + skew * i."""

    def __init__(self, outer: Loop, inner: Loop, known: Sequence[Affine], arrays: Arrays) -> None:
        self.outer, self.inner, self._known, self._arrays = outer, inner, known, arrays
        self._dependences = Dependences(outer, known)
        self._pairs = list(self._dependences.conflicts(inner, inner, folds_commute=True))
        i, j = affine(outer.counter), affine(inner.counter)
        is_short = all(
            not (a - b).terms
            for one, other in self._pairs
            for a, b in zip(one.element.subscripts, other.element.subscripts)
        )
        skews = (skew for skew in range(_MOST_SKEW + 1) if is_short and not self._may_depend(-j - i * skew))
        self.skew = next(skews, None)

    @staticmethod
    def of(outer: Loop, known: Sequence[Affine], arrays: Arrays) -> _Nest | None:
        inner, *others = outer.body
        if others or not isinstance(inner, Loop) or not is_regular(outer) or not is_regular(inner):
            return None
        is_scalar = all(isinstance(step, Statement) and hint(step.points) <= _SMALL for step in inner.body)
        is_long = min(hint(outer.counter.extent), hint(inner.counter.extent)) >= _SHORTEST
        is_whole = set(inner.results) == set(outer.results)
        return _Nest(outer, inner, known, arrays) if is_scalar and is_long and is_whole else None

    def _may_depend(self, gap: Affine) -> bool:
        """Whether a point may depend on one in an earlier row, with a gap between them of at least 0."""
        later = affine(self.outer.counter) - 1
        return any(self._dependences.meet(*pair, later, gap) for pair in self._pairs)

    def _loop(self, extent: int, trips: Expr | None = None) -> tuple[Loop, Affine]:
        """A loop that is yet to be given its body, and its counter."""
        counter = self._arrays.counter(extent)
        return replace(self.outer, counter=counter, trips=build.as_value(trips or affine(extent))), affine(
            counter
        )

    def _at(self, i: Affine, j: Affine) -> tuple[Step, ...]:
        return at_counters(self.inner.body, {self.outer.counter: i, self.inner.counter: j})

    def by_wavefronts(self, skew: int) -> list[Step] | None:
        i, j = affine(self.outer.counter), affine(self.inner.counter)
        waves, wave = self._loop((j + i * skew).high + 1)
        place = wave - i * skew
        within = [place, *(margin + j - place for margin in margins(self.inner))]
        body = vectorised(replace(self.outer, body=self._at(i, place)), self._known, self._arrays, within)
        return body and [replace(waves, body=tuple(body))]

    def by_tiles(self, skew: int, height: int, length: int) -> list[Step] | None:
        """The tiles on a diagonal are independent. What whole tiles leave over is made as it was written."""
        is_forward = not self._may_depend(-affine(self.inner.counter) - 1)
        across = max(length // _TILE_COLUMNS, 1) if is_forward and height >= 4 * _TILE_ROWS else 1
        rows = _TILE_ROWS if across > 1 else height - height % _ROWS
        down, columns = height // rows, length // across
        (diagonals, diagonal), (tiles, tile) = self._loop(down + across - 1), self._loop(across)
        band, count = diagonal - tile, rows // _ROWS
        is_inside = build.apply("min", (band + 1) * count, (down - band) * count)
        strips, strip = self._loop(count, build.apply("min", affine(count), is_inside))
        body = self._strip(skew, band * rows + strip * _ROWS, tile * columns, columns)
        whole = replace(diagonals, body=(replace(tiles, body=(replace(strips, body=body),)),))
        top, left = down * rows, across * columns
        edges = [(0, top, left, length - left), (top, height - top, 0, length)]
        return [whole, *(self._as_written(*edge) for edge in edges if edge[1] and edge[3])]

    def by_strips(self, skew: int, height: int, length: int) -> list[Step] | None:
        """For open sizes, with which tiles can't be shown to be independent."""
        if not is_below(skew * (_ROWS - 1), length):
            return None
        (strips, strip), top = (
            self._loop(ceil_div(height, _ROWS), affine(height // _ROWS)),
            height // _ROWS * _ROWS,
        )
        whole = replace(strips, body=self._strip(skew, strip * _ROWS, affine(0), length))
        return [whole, *([self._as_written(top, height - top, 0, length)] if most(height - top) else [])]

    def _as_written(self, top: int, height: int, left: int, length: int) -> Loop:
        rows, row = self._loop(_ROWS - 1 if is_open(height) else height, affine(height))
        columns, column = self._loop(length)
        return replace(rows, body=(replace(columns, body=self._at(row + top, column + left)),))

    def _strip(self, skew: int, top: Affine, left: Affine, length: int) -> tuple[Step, ...]:
        """A few rows, each some columns behind the one above it, between two corners that set them so."""
        lag = skew * (_ROWS - 1)
        (rows, row), (waves, wave) = self._loop(_ROWS), self._loop(length - lag)
        front = [step for at in range(_ROWS) for step in self._at(top + at, left + wave + lag - at * skew)]
        if not lag:
            return (replace(waves, body=tuple(front)),)
        corners = []
        for first, count in [(left, lag - row * skew), (left + length - row * skew, row * skew)]:
            columns, column = self._loop(lag, count)
            corners.append(replace(rows, body=(replace(columns, body=self._at(top + row, first + column)),)))
        return corners[0], replace(waves, body=tuple(front)), corners[1]


def skewed(outer: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for i: for j: S(i, j)  ->  for w: S(i, w - skew * i) for every i at once."""
    nest = _Nest.of(outer, known, arrays)
    return None if nest is None or nest.skew is None else nest.by_wavefronts(nest.skew)


def skewed_in_cache(outer: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """A long wavefront lies across an array's rows, so it suits only arrays that are worth turning."""
    nest = _Nest.of(outer, known, arrays)
    if nest is None or nest.skew is None:
        return None
    if any(margin.high >= _MANY_SWEEPS - 1 and not margin.indices <= {*outer.counters} for margin in known):
        return nest.by_wavefronts(nest.skew)
    height, length = map(build.as_affine, (outer.trips, nest.inner.trips))
    if height is None or length is None or height.varying or length.varying:
        return None
    sizes = height.constant, length.constant
    return nest.by_strips(nest.skew, *sizes) if is_open(*sizes) else nest.by_tiles(nest.skew, *sizes)
