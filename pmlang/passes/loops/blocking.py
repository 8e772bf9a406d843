"""Taking a loop's trips in blocks, so that most of a block's work is one product, which reuses its operands.

Factorisations, substitutions, closures and dynamic programs are written in one of two ways. Each trip
either updates everything that is still to come, or sums over everything that came before.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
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
    Reduce,
    Statement,
    Tensor,
    affine,
    build,
)
from pmlang.ir.affine import points
from pmlang.ir.guards import conjuncts, facts, is_in_range, split_guard
from pmlang.ir.primitives import FOLDS
from pmlang.ir.program import Step
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import loads, own_indices, replace_parts, substitute, to_affine
from pmlang.passes.loops.arrays import (
    Arrays,
    Blocks,
    all_hold,
    assignment,
    both,
    boxed,
    carrying,
    guard_of,
    guarded,
    in_blocks,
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
from pmlang.passes.loops.locality import independent_lines, on_lines
from pmlang.passes.loops.vectorising import vectorised, zero_unless

_UPDATES = 32  # trips in a block: terms enough for a register tile to pay for loading and storing it
_SUMS = 16  # trips in a block: rows enough for a register tile, and few terms left over
# Each update becomes several kernels. More than a few are worth compiling only for this many points in all.
_FEW_UPDATES, _WORTH_MANY = 2, 1 << 31
_LARGE = 1 << 12  # points of an update, below which it stays in the first cache anyway


def with_earlier_terms_hoisted(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for t: s = sum(k < t, f)  ->  for each block: all its sums of k < first; for t: add the rest."""
    if not (blocks := in_blocks(loop, _SUMS, arrays, are_whole=True)):
        return None
    known = [*known, *margins(blocks.outer), to_affine(loop.trips) - blocks.first - _SUMS]
    body: list[Step] = []
    for step in blocks.inner.body:
        parts = _split_terms(step, loop, blocks, arrays) if isinstance(step, Statement) else None
        trial = replace(blocks.inner, body=(*blocks.inner.body, *parts[:1])) if parts else None
        body += parts if parts and trial and _is_settled(trial, known) else [step]
    if len(body) == len(loop.body):
        return None
    steps = vectorised(replace(blocks.inner, body=tuple(body)), known, arrays)
    return steps and [replace(blocks.outer, body=tuple(steps)), *blocks.rest]


def with_bounded_sums(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """A table of sums whose terms have a guard on its axes is written under that guard, which bounds loops.

    One that is fused into its only reader has that reader's guard.
    """
    body: list[Step] = []
    for step in loop.body:
        readers = [
            other
            for other in loop.body
            if other is not step and not set(step.results).isdisjoint(other.reads)
        ]
        match step, readers:
            case Statement(axes=axes), [Statement() as reader] if points(reader.loops) == points(axes):
                pass
            case Statement(out, axes, Reduce(op, over) as fold, None), _ if op in FOLDS and axes:
                guard, _, other = split_guard(step)
                tests = [
                    test for test in conjuncts(guard) if test.indices.isdisjoint(over) and not loads(test)
                ]
                if tests and other is neutral(op, fold):
                    sums, element = arrays.table(step, axes, fold)
                    body += [sums, replace(step, body=other)]
                    step = assignment(step, build.load(out, axes), axes, element, build.all_of(tests))
        body.append(step)
    return [replace(loop, body=tuple(body))] if len(body) > len(loop.body) else None


def _is_settled(loop: Loop, known: Sequence[Affine]) -> bool:
    """Whether no trip writes what its last step reads on that trip or a later one."""
    *others, last = loop.body
    if not set(written(*others)).difference(loop.results).isdisjoint(last.reads):
        return False
    dependences, same_or_later = Dependences(loop, known), affine(loop.counter)
    pairs = (pair for other in others for pair in dependences.conflicts(other, last, folds_commute=False))
    return not any(dependences.meet(*pair, same_or_later) for pair in pairs)


def _split_terms(statement: Statement, loop: Loop, blocks: Blocks, arrays: Arrays) -> list[Step] | None:
    """The fold of the terms that a block's first trip has too, that of the others, and the two together."""
    counter, fold, (guard, term, other) = blocks.inner.counter, statement.body, split_guard(statement)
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
    if all(_is_safe(load, loop, blocks) for load in loads(term)):  # a rectangle is faster than a staircase
        tests = [
            substitute(test, {counter: affine(0)}) if _shrinks(test, counter) else test for test in tests
        ]
    earlier = Reduce(fold.op, fold.over, guarded(both(all_hold([early]), build.all_of(tests)), term, zero))
    window = arrays.counter(counter.extent)
    position = (affine(index) * sign - early - 1 - affine(window)) * sign  # where early is -1 - window
    inside = both(build.within(position, index.extent), substitute(guard, {index: position}))
    later, (first, early_total) = (
        guarded(inside, substitute(term, {index: position}), zero),
        arrays.table(statement, statement.axes, earlier),
    )
    if statement.axes:
        second, late_total = arrays.table(statement, statement.axes, Reduce(fold.op, (window,), later))
        return [first, second, replace(statement, body=build.apply(fold.op, early_total, late_total))]
    # A vector would have to wait for the last trip's store, and then be folded across its lanes.
    adding = replace(statement, body=build.apply(fold.op, target_of(statement), later))
    terms = carrying(Loop(window, affine(counter), (), (adding,), None, loop.label), [statement.out])
    return [first, replace(statement, body=early_total), terms]


def _shrinks(test: Expr, counter: Counter) -> bool:
    """Whether it holds on the first trip if it does on any."""
    found = facts([(test, True)])
    return len(found) == 1 and found[0].is_linear and found[0].coefficient(counter) < 0


def with_updates_delayed(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for k: a[i, j] -= x[i] * y[j], where a trip reads only rows and columns near k of `a`.

    Within a block only those panels are updated, and each trip's x and y are kept. The rest of `a` then
    takes all the block's terms as one reduction.
    """
    if not (blocks := in_blocks(loop, _UPDATES, arrays)):
        return None
    inner, operands = blocks.inner, _Operands(blocks.inner, arrays)
    updates = [step for step in inner.body if _is_update(step, loop, blocks)]
    if len(updates) > _FEW_UPDATES and hint(work_of([loop])) < _WORTH_MANY:
        return None
    panels = {array: _panels(array, inner, updates) for array in written(*updates)}
    known, body, after = [*known, *margins(inner)], list[Step](), list[Step]()
    for step in inner.body:
        if step not in updates or (step_panels := panels[step.results[0]]) is None:
            body.append(step)
            continue
        assert isinstance(step, Statement)
        step = operands.kept(step, [load for load in step.loads if load is not target_of(step)], body)
        body += [
            _on_panel(step, panel, step_panels[:place], known, arrays)
            for place, panel in enumerate(step_panels)
        ]
        after += _off_panels(step, step_panels, inner, known, arrays)
    return [replace(blocks.outer, body=(*operands.with_loop(body), *after))] if after else None


def with_lines_delayed(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for k: line j > k of `a` = f(line j, x), where nothing else reads lines of `a` far beyond k.

    Each line beyond a block is taken through all the block's trips at once, with each trip's x kept.
    """
    if not (blocks := in_blocks(loop, _SUMS, arrays)) or hint(work_of(loop.body)) < _LARGE:
        return None
    inner, operands = blocks.inner, _Operands(blocks.inner, arrays)
    if not (found := _moving_lines(inner)) or found[1].low + _SUMS < 0:
        return None
    (lines, first), changing = found, set(written(*found[0]))
    beyond, body, far = first + _SUMS, list[Step](), dict[Statement, Index]()
    for step in inner.body:
        if isinstance(step, Statement) and (line := lines.get(step)):
            others = [load for load in step.loads if load.tensor not in changing]
            if not all(line not in load.indices and _is_safe(load, loop, blocks) for load in others):
                return None
            far[step := operands.kept(step, others, body)] = line
            is_near = all_hold([beyond - 1 - affine(line)])
            step = (
                only_where(is_near, step)
                if step.write
                else replace(step, body=zero_unless(is_near, step.body))
            )
        elif not changing.difference(loop.results).isdisjoint(step.reads):
            return None
        body.append(step)
    count = next(iter(lines.values())).extent
    by_lines = replace(inner, counter=arrays.counter(count), trips=count - beyond)
    (line_loop,) = on_lines(
        replace(inner, body=tuple(far)), far, beyond + affine(by_lines.counter), 1, arrays
    )
    rest = replace(by_lines, body=tuple(statements_in([line_loop])))  # as one trip makes it
    dependences = Dependences(replace(inner, body=(*body, rest)), known)
    if any(dependences.meet(*pair) for step in body for pair in dependences.conflicts(step, rest, False)):
        return None
    return [replace(blocks.outer, body=(*operands.with_loop(body), replace(by_lines, body=(line_loop,))))]


def _moving_lines(loop: Loop) -> tuple[dict[Statement, Index], Affine] | None:
    """Statements that treat lines apart, from one that is one later on each trip; and that on the first."""
    statements = [step for step in loop.body if isinstance(step, Statement)]
    statements = list(itertools.dropwhile(lambda statement: len(statement.loops) < 2, statements))
    starts = {statement: _moving_starts(statement, loop.counter) for statement in statements}
    for line, first in starts[statements[0]].items() if statements else ():
        lines: dict[Statement, Index] = {}
        for statement in statements:
            more = independent_lines([*lines, statement], line, set(written(*lines, statement)))
            if more and all(starts[statement].get(axis) is first for statement, axis in more.items()):
                lines = more
            elif not lines:
                break
        else:
            return lines, first
    return None


def _moving_starts(statement: Statement, counter: Counter) -> dict[Index, Affine]:
    return {
        axis: affine(axis) - affine(counter) - margin
        for margin in facts([(split_guard(statement)[0], True)])
        for axis in statement.axes
        if margin.is_linear and own_indices(margin) == [axis]
        if (margin.coefficient(axis), margin.coefficient(counter)) == (1, -1)
    }


class _Operands:
    """Tables of what each trip of a block loads, for work that is put off until the block ends."""

    def __init__(self, inner: Loop, arrays: Arrays) -> None:
        self._inner, self._arrays, self._starts = inner, arrays, list[Statement]()

    def kept(self, statement: Statement, operands: Sequence[Load], body: list[Step]) -> Statement:
        """The statement reading tables of the operands that change. The body gains what fills them."""
        tables: dict[Expr, Expr] = {}
        for load in (load for load in operands if load.tensor in written(self._inner)):
            axes = own_indices(load)
            start, element = self._arrays.table(
                statement, [self._inner.counter, *axes], build.constant(0, load.dtype)
            )
            tests = [
                test
                for test in conjuncts(guard_of(statement))
                if set(own_indices(test)) <= load.indices and not loads(test)
            ]
            self._starts.append(start)
            body.append(boxed(assignment(statement, element, axes, load, build.all_of(tests))))
            tables[load] = element
        return statement.map(partial(replace_parts, values=tables))

    def with_loop(self, body: Sequence[Step]) -> list[Step]:
        return [*self._starts, carrying(replace(self._inner, body=tuple(body)), written(*self._starts))]


def _is_update(step: Step, loop: Loop, blocks: Blocks) -> bool:
    """Whether it folds a function of a few rows and columns into a large array, at places that don't move."""
    if isinstance(step, Loop) or step.out not in loop.results or isinstance(step.body, Reduce):
        return False
    if len(step.axes) < 2 or hint(step.points) < _LARGE or not accumulation(step) or not is_one_to_one(step):
        return False
    target, guard = target_of(step), guard_of(step)
    if (step.write and step.write.combine) or loads(guard) or any(expr.can_fail for expr in step.expressions):
        return False
    is_plain = all(
        len(at.terms) == 1 and at.terms[0] in [(axis, 1) for axis in step.axes] for at in target.subscripts
    )
    operands = [load for load in step.loads if load is not target]
    return is_plain and all(
        2 * _UPDATES * points(own_indices(load)) <= step.points and _is_safe(load, loop, blocks)
        for load in operands
    )


def _is_safe(load: Load, loop: Loop, blocks: Blocks) -> bool:
    """Whether it is in range on every trip, whatever its guard."""
    back = {blocks.outer.counter: affine(0), blocks.inner.counter: affine(loop.counter)}
    return is_in_range(substitute(load, back))  # type: ignore[arg-type]


class _Panel(NamedTuple):
    """The elements of an array whose subscript on one axis is from `first`, and less than `first + width`."""

    axis: int
    first: Affine
    width: int
    may_repeat: bool = False  # whether an element may be updated with the same term twice


def _panels(array: Tensor, inner: Loop, updates: Sequence[Step]) -> list[_Panel] | None:
    """Some that hold every element that a block touches, other than to update it."""
    panels: dict[tuple[int, object], _Panel] = {}
    counter = affine(inner.counter)
    writes = [
        (step, access)
        for step in inner.body
        for access in accesses(step)
        if access.writes and access.element.tensor is array
    ]
    if len({access.fold for step, access in writes if step in updates}) > 1:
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
    may_repeat = {access.fold for _, access in writes} in ({"min"}, {"max"})
    return (
        [
            panel._replace(may_repeat=may_repeat)
            for panel in sorted(panels.values(), key=lambda panel: panel.axis)
        ]
        if is_narrow
        else None
    )


def _outside(update: Statement, panels: Sequence[_Panel], known: Sequence[Affine]) -> Expr:
    """Whether a point of an update is in none of some panels, or else may be updated twice."""
    known, tests = [*known, *facts([(guard_of(update), True)])], []
    for panel in panels:
        place = target_of(update).subscripts[panel.axis] - panel.first
        sides = [side for side in (-place - 1, place - panel.width) if can_hold([*known, side])]
        if len(sides) < 2:
            tests.append(all_hold(sides or [affine(-1)]))
        elif not panel.may_repeat:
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
    axes = tuple(across if other is axis else other for other in update.axes)
    return boxed(replace(only_where(build.within(value, axis.extent), moved), axes=axes))


def _off_panels(
    update: Statement, panels: Sequence[_Panel], inner: Loop, known: Sequence[Affine], arrays: Arrays
) -> Iterator[Statement]:
    (fold, terms), tests = accumulation(update), conjuncts(guard_of(update))  # type: ignore[misc]
    guard = both(
        build.all_of([test for test in tests if inner.counter not in test.indices]),
        _outside(update, panels, known),
    )
    places = [(target_of(update).subscripts[panel.axis] - panel.first, panel) for panel in panels]
    sides = [(-place - 1, place - panel.width) for place, panel in places if not panel.may_repeat]
    cases = [[*known, *facts([(guard, True)]), *side] for side in itertools.product(*sides)]

    def unsettled(condition: Expr) -> list[Expr]:
        return [
            test
            for test in conjuncts(condition)
            if any(can_hold([*case, *facts([(test, False)])]) for case in cases)
        ]

    # A guard that cuts off only a few terms would be taken for padding, and be tested at each.
    is_made = all_hold(margin * _UPDATES for margin in margins(inner))
    reached = [all_hold(facts([(guard, True)])), is_made, *unsettled(guard_of(update))]
    total: Expr = target_of(update)
    for op, term in terms:
        test, value, other = split_guard(Statement(update.out, update.axes, term))
        term = value if other is neutral(fold, term) and not unsettled(test) else term
        folded = Reduce(fold, (inner.counter,), guarded(build.all_of(reached), term, neutral(fold, term)))
        table, element = arrays.table(update, update.axes, folded)
        total = build.apply(op, total, element)
        yield table
    yield assignment(update, target_of(update), update.axes, total, guard)
