"""Taking a loop's trips in blocks, so that most of a block's work is one product, which reuses its operands.

Factorisations, substitutions, closures and dynamic programs are written in one of two ways. Each trip
either updates everything that is still to come, or sums over everything that came before.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pmlang.ir import (
    Affine,
    Carry,
    Counter,
    Expr,
    Load,
    Loop,
    Reduce,
    Statement,
    Tensor,
    affine,
    build,
)
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.guards import conjuncts, facts, is_in_range, split_guard
from pmlang.ir.primitives import FOLDS
from pmlang.ir.program import Step
from pmlang.ir.traverse import loads, own_indices, replace_parts, substitute, to_affine
from pmlang.passes.loops.arrays import (
    Arrays,
    all_hold,
    assignment,
    at_counters,
    both,
    boxed,
    guard_of,
    guarded,
    is_regular,
    limits,
    margins,
    only_where,
    target_of,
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
from pmlang.passes.loops.vectorising import vectorised

_UPDATES = 32  # trips in a block: terms enough for a register tile to pay for loading and storing it
_SUMS = 16  # trips in a block: rows enough for a register tile, and few terms left over
_FEWEST_BLOCKS = 4
_LARGE = 1 << 12  # points of an update, below which it stays in the first cache anyway


class _Blocks(NamedTuple):
    """A loop as one over blocks and one within a block, both still with its own body."""

    outer: Loop
    inner: Loop
    first: Affine  # the trip with which the block starts


def _in_blocks(loop: Loop, size: int, arrays: Arrays) -> _Blocks | None:
    if not is_regular(loop) or len(limits(loop)) > 1 or loop.counter.extent < _FEWEST_BLOCKS * size:
        return None
    block, within = arrays.counter(ceil_div(loop.counter.extent, size)), arrays.counter(size)
    trips, first = to_affine(loop.trips), affine(block) * size
    body = at_counters(loop.body, {loop.counter: first + affine(within)})
    inner = replace(loop, counter=within, trips=build.apply("min", trips - first, affine(size)), body=body)
    return _Blocks(
        replace(loop, counter=block, trips=build.as_value((trips + size - 1) // size)), inner, first
    )


def with_earlier_terms_hoisted(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for t: s = sum(k < t, f)  ->  for each block: all its sums of k < first; for t: add the rest."""
    if not (blocks := _in_blocks(loop, _SUMS, arrays)):
        return None
    known = [*known, to_affine(loop.trips) - blocks.first - 1]
    body: list[Step] = []
    for step in blocks.inner.body:
        parts = _split_terms(step, blocks.inner.counter, arrays) if isinstance(step, Statement) else None
        trial = replace(blocks.inner, body=(*blocks.inner.body, *parts[:1])) if parts else None
        body += parts if parts and trial and _is_settled(trial, known) else [step]
    if len(body) == len(loop.body):
        return None
    steps = vectorised(replace(blocks.inner, body=tuple(body)), known, arrays)
    return steps and [replace(blocks.outer, body=tuple(steps))]


def _is_settled(loop: Loop, known: Sequence[Affine]) -> bool:
    """Whether no trip writes what its last step reads on that trip or a later one."""
    *others, last = loop.body
    if not set(written(*others)).difference(loop.results).isdisjoint(last.reads):
        return False
    dependences, same_or_later = Dependences(loop, known), affine(loop.counter)
    pairs = (pair for other in others for pair in dependences.conflicts(other, last, folds_commute=False))
    return not any(dependences.meet(*pair, same_or_later) for pair in pairs)


def _split_terms(statement: Statement, counter: Counter, arrays: Arrays) -> list[Statement] | None:
    """The fold of the terms that a block's first trip has too, that of the others, and the two together."""
    fold, (guard, term, other) = statement.body, split_guard(statement)
    if statement.write or not isinstance(fold, Reduce) or fold.op not in FOLDS or len(fold.over) != 1:
        return None
    (index,), zero = fold.over, neutral(fold.op, fold)
    growing = [
        margin
        for margin in facts([(guard, True)])
        if margin.is_linear and margin.coefficient(counter) == 1 and own_indices(margin) == [index]
    ]
    if other is not zero or len(growing) != 1 or abs(sign := growing[0].coefficient(index)) != 1:
        return None
    early = growing[0] - affine(counter)
    tests = [test for test in conjuncts(guard) if facts([(test, True)]) != growing]
    earlier = Reduce(fold.op, fold.over, guarded(both(all_hold([early]), build.all_of(tests)), term, zero))
    window = arrays.counter(counter.extent)
    position = (affine(index) * sign - early - 1 - affine(window)) * sign  # where early is -1 - window
    inside = both(build.within(position, index.extent), substitute(guard, {index: position}))
    later = Reduce(fold.op, (window,), guarded(inside, substitute(term, {index: position}), zero))
    (first, a), (second, b) = (arrays.table(statement, statement.axes, own) for own in (earlier, later))
    return [first, second, replace(statement, body=build.apply(fold.op, a, b))]


def with_updates_delayed(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for k: a[i, j] -= x[i] * y[j], where a trip reads only rows and columns near k of `a`.

    Within a block only those panels are updated, and each trip's x and y are kept. The rest of `a` then
    takes all the block's terms as one reduction.
    """
    if not (blocks := _in_blocks(loop, _UPDATES, arrays)):
        return None
    inner, changing = blocks.inner, set(written(loop))
    updates = [step for step in inner.body if _is_update(step, loop, blocks)]
    panels = {array: _panels(array, inner, updates) for array in written(*updates)}
    known = [*known, *margins(inner)]
    before, body, after = list[Step](), list[Step](), list[Step]()
    for step in inner.body:
        if step not in updates or (own := panels[step.results[0]]) is None:
            body.append(step)
            continue
        assert isinstance(step, Statement)
        kept: dict[Expr, Expr] = {}
        for load in (load for load in step.loads if load.tensor in changing and load is not target_of(step)):
            axes = [inner.counter, *own_indices(load)]
            start, kept[load] = arrays.table(step, axes, build.constant(0, load.dtype))
            tests = [test for test in conjuncts(guard_of(step)) if set(own_indices(test)) <= load.indices]
            before.append(start)
            body.append(boxed(assignment(step, kept[load], axes[1:], load, build.all_of(tests))))  # type: ignore[arg-type]
        step = step.map(partial(replace_parts, values=kept))
        body += [_on_panel(step, panel, own[:place], known, arrays) for place, panel in enumerate(own)]
        after += _off_panels(step, own, inner, known, arrays)
    if not after:
        return None
    carried = (*inner.carried, *(Carry(*[array] * 4) for array in written(*before)))
    return [replace(blocks.outer, body=(*before, replace(inner, body=tuple(body), carried=carried), *after))]


def _is_update(step: Step, loop: Loop, blocks: _Blocks) -> bool:
    """Whether it folds a function of a few rows and columns into a large array, at places that don't move."""
    if isinstance(step, Loop) or step.out not in loop.results or isinstance(step.body, Reduce):
        return False
    if len(step.axes) < 2 or step.points < _LARGE or not accumulation(step) or not is_one_to_one(step):
        return False
    target, guard = target_of(step), guard_of(step)
    if (step.write and step.write.combine) or loads(guard) or any(own.can_fail for own in step.expressions):
        return False
    is_plain = all(
        len(at.terms) == 1 and at.terms[0] in [(axis, 1) for axis in step.axes] for at in target.subscripts
    )
    operands = [load for load in step.loads if load is not target]
    return is_plain and all(
        2 * _UPDATES * points(own_indices(load)) <= step.points and _is_safe(load, loop, blocks)
        for load in operands
    )


def _is_safe(load: Load, loop: Loop, blocks: _Blocks) -> bool:
    """Whether it is in range on every trip, whatever its guard."""
    back = {blocks.outer.counter: affine(0), blocks.inner.counter: affine(loop.counter)}
    return is_in_range(substitute(load, back))  # type: ignore[arg-type]


class _Panel(NamedTuple):
    """The elements of an array whose subscript on one axis is from `first`, and less than `first + width`."""

    axis: int
    first: Affine
    width: int


def _panels(array: Tensor, inner: Loop, updates: Sequence[Step]) -> list[_Panel] | None:
    """Some that hold every element that a block touches, other than to update it."""
    panels: dict[tuple[int, object], _Panel] = {}
    counter = affine(inner.counter)
    if len({accumulation(step).fold for step in updates if array in step.results}) > 1:  # type: ignore[arg-type, union-attr]
        return None
    for step in inner.body:
        for access in accesses(step):
            if access.element.tensor is not array or (access.writes and step in updates):
                continue
            near = [
                (axis, at - counter * by + min(by, 0) * (inner.counter.extent - 1))
                for axis, at in enumerate(access.element.subscripts)
                if at.is_linear
                and at.indices <= {inner.counter, *inner.counters}
                and abs(by := at.coefficient(inner.counter)) == 1
            ]
            if not near:
                return None
            axis, first = max(near, key=lambda place: (place[0], place[1].terms) in panels)
            old = panels.get((axis, first.terms), _Panel(axis, first, inner.counter.extent))
            low = min(old.first.offset, first.offset)
            high = max(old.first.offset + old.width, first.offset + inner.counter.extent)
            panels[axis, first.terms] = _Panel(axis, Affine(first.terms, low), high - low)
    is_narrow = all(panel.width <= 2 * inner.counter.extent for panel in panels.values())
    return sorted(panels.values(), key=lambda panel: panel.axis) if is_narrow else None


def _outside(update: Statement, panels: Sequence[_Panel], known: Sequence[Affine]) -> Expr:
    """Whether a point of an update is in none of some panels, or else may be updated twice."""
    known, tests = [*known, *facts([(guard_of(update), True)])], []
    for panel in panels:
        place = target_of(update).subscripts[panel.axis] - panel.first
        sides = [side for side in (-place - 1, place - panel.width) if can_hold([*known, side])]
        if len(sides) < 2:
            tests.append(all_hold(sides or [affine(-1)]))
        elif accumulation(update).fold not in ("min", "max"):  # type: ignore[union-attr]
            tests.append(build.apply("or_", *(all_hold([side]) for side in sides)))
    return build.all_of(tests)


def _on_panel(
    update: Statement, panel: _Panel, earlier: Sequence[_Panel], known: Sequence[Affine], arrays: Arrays
) -> Statement:
    at, across = target_of(update).subscripts[panel.axis], arrays.counter(panel.width)
    (axis,), value = at.indices, panel.first + affine(across) - at.offset
    moved = only_where(_outside(update, earlier, known), update).map(
        partial(substitute, values={axis: value})
    )
    axes = tuple(across if own is axis else own for own in update.axes)
    return boxed(replace(only_where(build.within(value, axis.extent), moved), axes=axes))


def _off_panels(
    update: Statement, panels: Sequence[_Panel], inner: Loop, known: Sequence[Affine], arrays: Arrays
) -> Iterator[Statement]:
    (fold, terms), tests = accumulation(update), conjuncts(guard_of(update))  # type: ignore[misc]
    guard = both(
        build.all_of([test for test in tests if inner.counter not in test.indices]),
        _outside(update, panels, known),
    )
    settled = [*known, *facts([(guard, True)])]
    moving = [
        test
        for test in tests
        if inner.counter in test.indices and can_hold([*settled, *facts([(test, False)])])
    ]
    reached = build.all_of([all_hold(facts([(guard, True)])), all_hold(margins(inner)), *moving])
    total: Expr = target_of(update)
    for op, term in terms:
        folded = Reduce(fold, (inner.counter,), guarded(reached, term, neutral(fold, term)))
        table, value = arrays.table(update, update.axes, folded)
        total = build.apply(op, total, value)
        yield table
    yield assignment(update, target_of(update), update.axes, total, guard)
