"""Loops over a box of indices, shared among workers, and the reductions that they compute."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from pmlang.backends.gpu import folds
from pmlang.backends.gpu.emitter import Emitter, Point
from pmlang.backends.gpu.folds import State, Team
from pmlang.backends.gpu.shader import Value, Variables
from pmlang.backends.kernel.form import SMALL_REDUCTION, is_small, outer_reductions
from pmlang.ir import Affine, Apply, Expr, Index, Load, Reduce, affine
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.traverse import postorder

MAX_TERMS = 2**31 - 1  # of a box, whose positions are held in an i32
# In operations: the most that a loop may have to be written out, and that its unrolled body aims at.
_WRITTEN_OUT = 1100
_LOOP_BODY = 160
_MAX_WRITTEN_OUT = 16  # iterations


class Share(NamedTuple):
    """Worker number `worker` takes every `workers`-th group of consecutive terms."""

    worker: Affine
    workers: int
    team: Team | None = None  # the workers that can join their results
    inner: Share | None = None  # if a worker is itself a team: how it shares the reductions within one term


ALONE = Share(affine(0), 1)


class Term(NamedTuple):
    position: Affine
    point: Point  # of the box's own indices
    counts: Value | None  # false where a worker has run out, and is repeating the last group


def group_length(box: Sequence[Index]) -> int:
    """How many consecutive terms a worker takes: a whole window, or a vector's worth."""
    for count in range(1, len(box) + 1):
        if (window := points(box[count - 1 :])) <= SMALL_REDUCTION and (count > 1 or window % 4):
            return window
    return 4 if box[-1].extent % 4 == 0 else 1


def weight(roots: Iterable[Expr], box: Sequence[Index]) -> int:
    """Roughly how many operations one term takes."""
    parts = [
        each
        for each in postorder(*roots)
        if isinstance(each, Apply | Load | Reduce) and not each.indices.isdisjoint(box)
    ]
    inner = {index for each in parts if isinstance(each, Reduce) for index in each.over} - set(box)
    return 1 + sum(min(points(each.indices & inner), 32) for each in parts)


def terms_of(emitter: Emitter, box: Sequence[Index], share: Share, turns: Iterable[Affine]) -> list[Term]:
    length, found = 1 if share.inner else group_length(box), []
    for turn in turns:
        group, groups = turn * share.workers + share.worker, points(box) // length
        first, counts = emitter.bounded(group, groups) * length, emitter.below(group, groups)
        found += [Term(first + at, emitter.point(box, first + at), counts) for at in range(length)]
    return found


def sweep(
    emitter: Emitter,
    box: Sequence[Index],
    share: Share,
    work: int,
    visit: Callable[[list[Term], list[Value]], list[Value]],
    carried: Sequence[Value] = (),
) -> list[Value]:
    """Call `visit` on all of a worker's terms, a few at a time, each of which takes `work` operations."""
    length, carried = 1 if share.inner else group_length(box), list(carried)
    groups, cost, terms = points(box) // length, work * length, partial(terms_of, emitter, box, share)
    whole, turns, done = groups // share.workers, ceil_div(groups, share.workers), 0
    if whole > 1 and (turns > _MAX_WRITTEN_OUT or turns * cost > _WRITTEN_OUT):
        unroll = next(each for each in (4, 2, 1) if each == 1 or (each * cost <= _LOOP_BODY and each < whole))
        variables = Variables(emitter.shader, carried)
        with emitter.shader.loop(0, whole // unroll) as counter:
            first = emitter.variable(counter, whole // unroll) * unroll
            variables.assign(visit(terms(first + at for at in range(unroll)), variables.read()))
        carried, done = variables.read(), whole - whole % unroll
    return visit(terms(map(affine, range(done, turns))), carried) if done < turns else carried


def compute_reductions(
    emitter: Emitter, roots: Sequence[Expr], block: Sequence[Point], share: Share = ALONE
) -> None:
    """Compute the long reductions in `roots` at each point. Those that are ready together share a loop."""
    known = emitter.shader.known
    pending = [
        each
        for each in outer_reductions(roots, block[0])
        if not is_small(each) and any(emitter.key(each, point) not in known for point in block)
    ]
    while pending:
        ready = [
            each for each in pending if set(outer_reductions([each.body], each.indices)).isdisjoint(pending)
        ]
        group = [each for each in ready if each.over == ready[0].over]
        searched = {(SEARCHES[each.op], each.body) for each in group if each.op in SEARCHES}
        _reduce(emitter, [each for each in group if (each.op, each.body) not in searched], block, share)
        pending = [each for each in pending if each not in group]


def serial(emitter: Emitter, reduction: Reduce, point: Point) -> Value:
    """A reduction at one point, by one thread."""
    if not is_small(reduction):
        compute_reductions(emitter, [reduction], [point])
        return emitter.value(reduction, point)
    state = None
    for position, subscripts in enumerate(
        itertools.product(*(range(index.extent) for index in reduction.over))
    ):
        inner = {**point, **dict(zip(reduction.over, map(affine, subscripts)))}
        if state is None:
            state = (emitter.value(reduction.body, inner), *folds.start(emitter, reduction)[1:])
        else:
            state = folds.step(emitter, reduction, state, reduction.body, inner, affine(position))
    assert state is not None
    return state[-1]


def flatten(states: Iterable[State]) -> list[Value]:
    return [value for state in states for value in state]


def regroup(values: Iterable[Value], like: Iterable[State]) -> list[State]:
    remaining = iter(values)
    return [tuple(itertools.islice(remaining, len(state))) for state in like]


def _reduce(emitter: Emitter, group: Sequence[Reduce], block: Sequence[Point], share: Share) -> None:
    jobs = list({emitter.key(each, point): (each, point) for each in group for point in block}.values())
    starts = [folds.start(emitter, each) for each, _ in jobs]
    bodies, box = [each.body for each in group], group[0].over
    is_nested = any(isinstance(each, Reduce) and not is_small(each) for each in postorder(*bodies))

    def visit(terms: list[Term], carried: list[Value]) -> list[Value]:
        if is_nested:
            inner = [{**point, **term.point} for term in terms for point in block]
            compute_reductions(emitter, bodies, inner, share.inner or ALONE)
        states = regroup(carried, starts)
        for term, (number, (reduction, point)) in itertools.product(terms, enumerate(jobs)):
            state = states[number]
            stepped = folds.step(
                emitter, reduction, state, reduction.body, {**point, **term.point}, term.position
            )
            states[number] = folds.choose(emitter, term.counts, stepped, state)
        return flatten(states)

    work = weight(bodies, box) * len(jobs) // len(group)
    states = regroup(sweep(emitter, box, share, work, visit, flatten(starts)), starts)
    if share.team is not None:
        states = folds.join_team(emitter, share.team, [each for each, _ in jobs], states)
    for (reduction, point), state in zip(jobs, states):
        folds.give(emitter, reduction, point, state)
