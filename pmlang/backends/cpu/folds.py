"""Rendering reductions. Those over the same box share their loops, so a tile's results stay in registers."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from pmlang.backends.cpu import operations
from pmlang.backends.cpu.assembler import Value
from pmlang.backends.cpu.evaluator import Evaluator
from pmlang.backends.cpu.nests import is_long
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.tiles import Piece, is_bound, lanes_of, pieces, substitution, vectors, whole_lanes
from pmlang.backends.kernel.form import position_in
from pmlang.ir import Affine, Apply, Const, Expr, Index, Reduce, affine
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import TRUE, as_value
from pmlang.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64
from pmlang.ir.primitives import SEARCHES, identity
from pmlang.ir.traverse import to_affine

# A longer sum is taken in runs, each from zero, so that small terms aren't lost in a large total.
_LONG_SUM = 2048
_RUN = 1024


def evaluate_reductions(evaluator: Evaluator, schedule: Schedule, roots: Iterable[Expr]) -> bool:
    """Render each reduction whose free indices all have values, and say whether there were any."""
    known = evaluator.code.known
    heights: dict[Expr, int] = {}
    groups: dict[tuple[int, tuple[Index, ...], bool], list[Reduce]] = {}

    def height(expr: Expr) -> int:
        """The longest chain of such reductions, each inside the one before."""
        if expr not in heights:
            heights[expr] = 0 if expr in known else max(map(height, expr.operands), default=0)
            if isinstance(expr, Reduce) and expr not in known and is_bound(expr):
                heights[expr] += 1
                groups.setdefault((heights[expr], expr.over, lanes_of(expr) is None), []).append(expr)
        return heights[expr]

    for root in roots:
        height(root)
    for key in sorted(groups, key=lambda key: key[0]):
        _Fold(evaluator, schedule, groups[key]).render()
    return bool(groups)


class _Term(NamedTuple):
    slot: int
    body: Expr
    position: Affine  # in the box, if it is searched
    lanes: int = 1  # along the reduced index
    guard: Expr = TRUE


# For each slot, the total; or for a search, the extreme and its position.
State = list[tuple[Value, ...]]


class _Fold:
    """A reduction that has lanes of its own has several slots, to overlap the latency of its operation."""

    def __init__(self, evaluator: Evaluator, schedule: Schedule, reductions: Sequence[Reduce]) -> None:
        self.evaluator, self.code, self.schedule = evaluator, evaluator.code, schedule
        self.reductions, self.over = reductions, reductions[0].over
        self.is_ordered = any(each.op in SEARCHES for each in reductions)
        candidates = () if lanes_of(reductions[0]) else self.over[-1:] if self.is_ordered else self.over
        self.along = next((index for index in candidates if index.number in schedule.vectors), None)
        self.width = min(schedule.width, whole_lanes(self.along.extent)) if self.along else 1
        self.copies = (
            min(schedule.block(self.along), ceil_div(self.along.extent, self.width)) if self.along else 1
        )
        self.owners = [each for each in reductions for _ in range(self.copies)]
        self.is_sum = any(each.op == "add" and each.dtype.kind == "f" for each in reductions)

    def render(self) -> None:
        terms = [
            _Term(
                number * self.copies, each.body, position_in(self.over) if each.op in SEARCHES else affine(0)
            )
            for number, each in enumerate(self.reductions)
        ]
        order = sorted(self.over, key=lambda index: index is self.along)
        state = self._nest(order, terms, self._start())
        for number, reduction in enumerate(self.reductions):
            result = self._finish(reduction, state[number * self.copies : (number + 1) * self.copies])
            self.code.remember(reduction, operations.cast(result, reduction.dtype))

    def _start(self) -> State:
        state: State = []
        for each in self.owners:
            lane, dtype = lanes_of(each), FLOAT32 if each.body.dtype == FLOAT16 else each.body.dtype
            values = [self.code.constant(identity(SEARCHES.get(each.op, each.op), dtype), dtype)]
            if each.op in SEARCHES:
                values.append(self.code.constant(0, INT32 if points(self.over) < 2**31 else INT64))
            state.append(tuple(value.spread(lane.extent if lane else self.width) for value in values))
        return state

    def _tile_size(self, index: Index, is_last: bool) -> int:
        if self.along and is_last:
            return self.width * self.copies
        # Writing out an outer index takes the terms out of order, which would change who wins a tie.
        is_free = not self.along and not self.is_ordered
        is_unrolled = is_free and all(self.schedule.block(each) >= each.extent for each in self.over)
        return self.schedule.block(index) if is_last or is_unrolled else 1

    def _nest(self, order: Sequence[Index], terms: list[_Term], state: State) -> State:
        evaluate_reductions(self.evaluator, self.schedule, [each.body for each in terms])
        if not order:
            return self._accumulate(terms, state)
        if len(order) == 1 and self.along is None and all(map(self._is_gated, terms)):
            return self._gated_loop(order, terms, state)
        return self._loop(order, terms, state)

    def _is_gated(self, term: _Term) -> bool:
        """Whether it adds where(gate, ..., 0), with a gate that the innermost loop doesn't change."""
        match term.body:
            case Apply("where", (gate, Apply(), Const(0))) if self.owners[term.slot].op == "add":
                return is_bound(gate) and not lanes_of(gate) and term.guard is TRUE
        return False

    def _gated_loop(self, order: Sequence[Index], terms: list[_Term], state: State) -> State:
        """The loop runs if any gate is open, and the totals behind closed ones are put back."""
        if sorted(each.slot for each in terms) != list(range(len(state))):
            return self._loop(order, terms, state)
        with self.evaluator.checking(TRUE, *(each.body.operands[0] for each in terms)):
            gates = {each.slot: self.evaluator.value(each.body.operands[0]) for each in terms}
        opened = [each._replace(body=each.body.operands[1], guard=each.body.operands[0]) for each in terms]
        with self.code.when(reduce(operator.or_, dict.fromkeys(gates.values()))) as branch:
            totals = self._loop(order, opened, state)
            totals = [
                (gates[slot].select(new, old),) for slot, ((old,), (new,)) in enumerate(zip(state, totals))
            ]
        return [(self.code.merged(branch, old, new),) for (old,), (new,) in zip(state, totals)]

    def _loop(self, order: Sequence[Index], terms: list[_Term], state: State) -> State:
        index, *inner = order
        size = self._tile_size(index, not inner)
        steps_inside = points(inner) // (self.width * self.copies)
        in_runs = self.is_sum and index.extent // size * max(steps_inside, 1) > _LONG_SUM
        run = size * max(_RUN // max(steps_inside, 1), 1)
        in_runs &= index.extent > run
        for piece in pieces(index.extent, run if in_runs else size):
            if piece.tiles == 1:
                state = self._tile(order, terms, state, affine(piece.first), piece, in_runs)
                continue
            with self.code.loop(0, piece.tiles, [value for slot in state for value in slot]) as loop:
                start = affine(self.evaluator.counter(loop.counter, piece.tiles)) * piece.size
                state = self._tile(order, terms, _regrouped(loop.carried, state), start, piece, in_runs)
                loop.carried = [value for slot in state for value in slot]
            state = _regrouped(loop.carried, state)
        return state

    def _tile(
        self,
        order: Sequence[Index],
        terms: list[_Term],
        state: State,
        start: Affine,
        piece: Piece,
        is_run: bool,
    ) -> State:
        index, *inner = order
        if is_run:
            part = Index(index.number, piece.size)
            rest = [part, *inner] if piece.size > 1 or not inner else inner
            totals = self._nest(rest, _moved(terms, {index: start + affine(part)}), self._start())
            return [_merged(each.op, old, new) for each, old, new in zip(self.owners, state, totals)]
        has_lanes = self.along is not None and not inner
        moved = []
        for copy, (at, lanes) in enumerate(vectors(start, piece.size, self.width if has_lanes else 1)):
            moved.append(
                [
                    each._replace(slot=each.slot + copy, lanes=lanes) if has_lanes else each
                    for each in _moved(terms, {index: at})
                ]
            )
        return self._nest(inner, [each for group in moved for each in group], state)

    def _accumulate(self, terms: list[_Term], state: State) -> State:
        state = list(state)
        for term in terms:
            with self.evaluator.checking(term.guard, term.body):
                state[term.slot] = self._with_term(state[term.slot], term)
        return state

    def _with_term(self, slot: tuple[Value, ...], term: _Term) -> tuple[Value, ...]:
        evaluator, fold, (total, *found) = self.evaluator, self.owners[term.slot], slot
        is_partial = term.lanes < self.width
        if fold.op == "add" and not is_partial:
            evaluator.is_summing = is_long(fold)
            total = evaluator.added(total, term.body)
            evaluator.is_summing = False
            return (total,)
        values = [operations.cast(evaluator.value(term.body), total.dtype)]
        values += [evaluator.integer(term.position).to(each.dtype) for each in found]
        if is_partial:
            neutral = total.like(identity(SEARCHES.get(fold.op, fold.op), total.dtype))
            fillers = [neutral, *(each.like(0) for each in found)]
            values = [each.spread(term.lanes).padded(self.width, own) for each, own in zip(values, fillers)]
        return _merged(fold.op, slot, tuple(each.spread(total.lanes) for each in values))

    def _finish(self, reduction: Reduce, slots: State) -> Value:
        if not self.along:
            return slots[0][-1]
        result = _across(SEARCHES.get(reduction.op, reduction.op), [slot[0] for slot in slots])
        if reduction.op not in SEARCHES:
            return result
        beyond = points(self.over)
        return _across(
            "min", [(best.equals(result) | best.differs(best)).select(at, beyond) for best, at in slots]
        )


def _moved(terms: list[_Term], values: dict[Index, Affine]) -> list[_Term]:
    move = substitution(values)
    return [
        each._replace(body=as_value(move(each.body)), position=to_affine(move(each.position)))
        for each in terms
    ]


def _regrouped(values: Sequence[Value], like: State) -> State:
    remaining = iter(values)
    return [tuple(next(remaining) for _ in slot) for slot in like]


def _merged(op: str, old: tuple[Value, ...], new: tuple[Value, ...]) -> tuple[Value, ...]:
    """`new` comes from later terms than `old`."""
    if op not in SEARCHES:
        return (operations.apply(op, old[0], new[0]),)
    holds = old[0] >= new[0] if op == "argmax" else old[0] <= new[0]
    if old[0].dtype.kind == "f":
        holds = holds | old[0].differs(old[0])
    return tuple(holds.select(a, b) for a, b in zip(old, new))


def _across(op: str, values: Sequence[Value]) -> Value:
    """The fold of all the lanes of some vectors."""
    total = values[0]
    for each in values[1:]:
        total = operations.apply(op, total, each)
    while total.lanes > 1:
        half = total.lanes // 2
        total = operations.apply(op, total.shuffled(range(half)), total.shuffled(range(half, 2 * half)))
    return total
