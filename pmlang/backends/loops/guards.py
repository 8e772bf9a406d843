"""The transforms that take tests out of loops: into their bounds, out of an interior, or ahead of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeGuard

from pmlang.backends.kernel.form import unclamped
from pmlang.backends.loops.nest import (
    ZERO,
    Binding,
    Block,
    For,
    Let,
    LoopIndex,
    Memory,
    Node,
    Store,
    allocate,
    assign,
    block,
    initial_state,
    stores,
    substituted,
    walk,
    when,
)
from pmlang.backends.loops.transforms import (
    change_loops,
    find_loops,
    ordered_tensors,
    ranged,
    require_plain,
    whole_number,
    with_expressions,
)
from pmlang.ir import Affine, Apply, Const, Expr, Load, Quotient, Remainder, Tensor, affine, build
from pmlang.ir.build import FALSE, TRUE, as_affine
from pmlang.ir.dtypes import BOOL
from pmlang.ir.guards import bounds, conjuncts, facts, is_in_range
from pmlang.ir.primitives import FOLDS, ORDERINGS, identity
from pmlang.ir.sizes import hint, is_at_most, is_open, least
from pmlang.ir.traverse import loads, postorder, replace_parts, rewrite

_SHORTEST = 8  # iterations or vectors, below which a loop's tests cost less than its bounds would


def narrow(nest: Node) -> Node:
    """for i: if i > k: S  ->  for i > k: S, wherever a guard on indices keeps a loop's iterations idle.

    A loop over tiles runs those that the guard covers without it, and those that it cuts with it.
    """
    if isinstance(nest, Block):
        return block(*(_unless_idle(node) if _is_vector(node) else narrow(node) for node in nest.children))
    if not isinstance(nest, For) or nest.binding is not Binding.SERIAL or _is_short(nest):
        return nest.rebuilt([narrow(child) for child in nest.children])
    needed, enough = _guard_margins(nest)
    loop = _where(nest, needed)
    if enough == needed or not enough or ordered_tensors(loop):
        return loop.rebuilt([narrow(_settled(loop.body, needed))])
    inside = _where(loop, enough)
    end = build.apply("max", inside.start, inside.stop or whole_number(loop.index.extent))
    edges = _edges(loop.rebuilt([narrow(_settled(loop.body, needed))]), inside.start, end)
    return block(inside.rebuilt([narrow(_settled(loop.body, [*needed, *enough]))]), edges)


def needed_part(loop: For) -> For:
    """With the same body, but without iterations that its guard keeps idle."""
    return _where(loop, _guard_margins(loop)[0])


def _is_vector(node: Node) -> TypeGuard[For]:
    return isinstance(node, For) and node.binding is Binding.VECTOR


def _is_short(loop: For) -> bool:
    vectors = loop.body.index.extent // loop.body.width if _is_vector(loop.body) else 1
    return hint(loop.index.extent) * max(vectors, 1) < _SHORTEST


def _unless_idle(tile: For) -> Node:
    """A last, partial tile, which is skipped if its guard holds in none of its lanes."""
    if not isinstance(tile.body, Store):
        return tile
    margins = [margin for margin in facts([(guard_of(tile.body), True)]) if margin.is_linear]
    lanes = [affine(tile.index) * margin.coefficient(tile.index) for margin in margins]
    widest = [margin - part + part.high for margin, part in zip(margins, lanes)]
    return when(build.all_of([build.apply("ge", margin, ZERO) for margin in widest]), tile)


def guard_of(store: Store) -> Expr:
    """Where it has any effect."""
    match store:
        case Store(_, (Apply("where", (condition, _, Const(other, dtype))),), fold, guard) if guard is TRUE:
            return condition if fold in FOLDS and other == identity(fold, dtype) else guard
        case Store(_, (Apply("where", (condition, _, Const(other, dtype))), _), str(fold), guard) if (
            guard is TRUE
        ):
            return condition if build.constant(other, dtype) is initial_state(fold, [dtype])[0] else guard
        case Store(guard=Apply("where", (first, second, never)) as guard) if (
            never is FALSE and not guard.can_fail
        ):
            return build.all_of([first, second])
    return store.guard


def _guard_margins(loop: For) -> tuple[list[Affine], list[Affine]]:
    """Margins on its index that are at least 0 if an iteration has any effect; and if all of a tile has."""
    tiles = {
        node.index for node in walk(loop.body) if isinstance(node, For) and node.binding is not Binding.SERIAL
    }
    found: list[dict[Affine, tuple[int, int | None]]] = []
    for store in (store for store in stores(loop) if not loop.writes.isdisjoint(store.writes)):
        found.append({})
        for margin in facts([(guard_of(store), True)]):
            outer = Affine(tuple(term for term in margin.terms if term[0].indices <= loop.body.indices), 0)
            inner, rest = margin - outer, outer - affine(loop.index) * outer.coefficient(loop.index)
            is_fixed = all(load.tensor in loop.reads - loop.writes for load in loads(outer))
            if (
                loop.index in outer.indices
                and loop.index not in rest.indices
                and inner.is_linear
                and is_fixed
            ):
                found[-1][outer] = inner.high, inner.low if inner.indices <= tiles else None
    needed, enough = [], []
    for outer in found[0] if found else ():
        if all(outer in margins for margins in found):
            highs, lows = zip(*(margins[outer] for margins in found))
            needed.append(outer + max(highs))
            enough.append(needed[-1] if None in lows else outer + min(lows))
    return needed, enough


def _where(loop: For, margins: Sequence[Affine]) -> For:
    for margin in margins:
        by = margin.coefficient(loop.index)
        rest = margin - affine(loop.index) * by
        loop = ranged(loop, (by - 1 - rest) // by, None) if by > 0 else ranged(loop, ZERO, rest // -by + 1)
    return loop


def _settled(node: Node, known: Sequence[Affine]) -> Node:
    """Without the comparisons that some facts decide."""

    def decide(expr: Expr) -> Expr | None:
        for outcome in (True, False) if isinstance(expr, Apply) and expr.op in (*ORDERINGS, "eq") else ():
            if (margins := facts([(expr, outcome)])) and all(
                least(bounds(margin, known)[0]) >= 0 for margin in margins
            ):
                return TRUE if outcome else FALSE
        return None

    return with_expressions(node, partial(rewrite, rule=decide)) if known else node


def _edges(loop: Node, low: Expr, high: Expr) -> For:
    """A loop's iterations below `low` and from `high`, as one loop, so that their code is written once."""
    assert isinstance(loop, For)
    side = LoopIndex(f"{loop.index.name}_side", 2)
    is_low, end = build.apply("eq", affine(side), ZERO), whole_number(loop.index.extent)
    return For(
        side,
        ranged(loop, build.where(is_low, ZERO, high), build.where(is_low, low, end)),
        loop.is_independent,
    )


def peel(nest: Node, name: str, least_share: float = 0) -> Node:
    """Give the first loop of this name an interior, in which tests of indices are settled and so vanish.

    The tests may be on the loops around it too. Nothing is done unless the interior has `least_share` of
    their iterations.
    """
    first = next(iter(find_loops(nest, name)), None)

    def peel_loop(loop: For) -> Node:
        require_plain(loop)
        spans = _interior(loop.body) if loop is first else {}
        share = math.prod(hint(span.length) / max(hint(index.extent), 1) for index, span in spans.items())
        if loop.index not in spans or share <= least_share or not loop.is_independent:
            return loop
        narrow = {index: LoopIndex(f"{index.name}'", span.length) for index, span in spans.items()}
        body = substituted(loop.body, {old: affine(new) + spans[old].start for old, new in narrow.items()})
        middle = spans.pop(loop.index)
        start, *stop = (build.apply("sub", bound, whole_number(middle.start)) for bound in loop.bounds)
        interior: Node = ranged(For(narrow[loop.index], body, True), start, stop[0] if stop else None)
        for index, span in spans.items():
            interior = Let(narrow[index], affine(index) - span.start, interior)
        is_inside = build.all_of(
            [build.within(affine(at) - span.start, span.length) for at, span in spans.items()]
        )
        end = whole_number(loop.index.extent)
        low, high = (build.where(is_inside, whole_number(bound), end) for bound in middle)
        high = build.apply("max", low, high) if is_open(*middle) else high
        return block(when(is_inside, interior), _edges(loop, low, high))

    return change_loops(nest, name, peel_loop)


class _Span(NamedTuple):
    """With open sizes, it may end before it starts."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start if is_open(*self) else max(self.stop - self.start, 0)


def _interior(body: Node) -> dict[LoopIndex, _Span]:
    """For some free indices, the middle values, at which tests of indices all come out the same."""
    spans: dict[LoopIndex, _Span] = {}
    parts = postorder(*(expr for node in walk(body) for expr in node.expressions))
    for margin in (margin for part in parts for margin in _margins(part)):
        free = margin.indices & body.indices
        if len(free) != 1 or not margin.is_linear:
            continue
        (index,) = free
        assert isinstance(index, LoopIndex)
        by = margin.coefficient(index)
        rest, middle = margin - affine(index) * by, hint(index.extent) // 2
        if hint(rest.high + by * middle) < 0:
            rest, by = -rest - 1, -by
        if hint(rest.low + by * middle) >= 0 and not is_open(by):
            old = spans.get(index, _Span(0, index.extent))
            start, stop = (-(rest.low // by), old.stop) if by > 0 else (0, rest.low // -by + 1)
            spans[index] = _Span(
                start if is_at_most(old.start, start) else old.start,
                stop if is_at_most(stop, old.stop) else old.stop,
            )
    return {index: span for index, span in spans.items() if hint(span.length) < hint(index.extent)}


# Where the outcome of an operation on two integers changes, in terms of their difference.
_THRESHOLDS = {"lt": [0], "ge": [0], "le": [1], "gt": [1], "eq": [0, 1], "ne": [0, 1], "min": [0], "max": [0]}


def _margins(expr: Expr) -> list[Affine]:
    """Expressions whose signs settle `expr`."""
    if isinstance(expr, Quotient | Remainder):
        dividend, period = expr.dividend, expr.divisor
        wraps = range(hint(dividend.low // period) + 1, hint(dividend.high // period) + 1)
        return [dividend - wrap * period for wrap in wraps] if len(wraps) <= 2 else []
    if isinstance(expr, Apply) and expr.op in _THRESHOLDS:
        first, second = (as_affine(operand) or unclamped(operand) for operand in expr.operands)
        if first is not None and second is not None:
            return [first - second - threshold for threshold in _THRESHOLDS[expr.op]]
    return []


def unswitch(nest: Node, name: str) -> Node:
    """Take the gates out of a loop that only adds where(gate, term, 0), if it doesn't change them.

    It runs only if some gate is open. It then adds every term, and totals behind closed gates are put back.
    """

    def unswitch_loop(loop: For) -> Node:
        *tile, store = walk(loop.body)
        match store:
            case Store((total,), (Apply("where", (gate, Apply() as term, zero)),), "add", guard) if (
                guard is TRUE and zero is build.constant(0, term.dtype) and loop.reads.isdisjoint(loop.writes)
            ):
                pass
            case _:
                return loop
        around = [node for node in tile if isinstance(node, For) and node.is_whole]
        if around != tile or loop.index in gate.indices | total.indices:
            return loop
        is_open = Load(Tensor(f"{name}_open", (), BOOL), ())
        saved = Load(Tensor(f"{total.tensor.name}_{name}", total.tensor.shape, total.dtype), total.subscripts)

        def for_tile(node: Node, is_fold: bool = False) -> Node:
            for outer in reversed(around):
                if outer.index in node.indices:
                    node = replace(outer, body=node, is_independent=outer.is_independent and not is_fold)
            return node

        adding = with_expressions(loop, partial(replace_parts, values={store.values[0]: _behind(gate, term)}))
        restoring = for_tile(assign(total, build.where(gate, total, saved)))
        run = allocate([saved.tensor], Memory.REGISTER, for_tile(assign(saved, total)), adding, restoring)
        margins = facts([(gate, True)])
        if len(margins) == len(conjuncts(gate)) and all(margin.is_linear for margin in margins):
            lanes = frozenset(outer.index for outer in around)
            inner = [
                Affine(tuple(term for term in margin.terms if term[0] in lanes), 0) for margin in margins
            ]
            widest = [margin - part + part.high for margin, part in zip(margins, inner)]
            return when(build.all_of([build.apply("ge", margin, ZERO) for margin in widest]), run)
        tests = assign(is_open, FALSE), for_tile(assign(is_open, gate, "max"), is_fold=True)
        return allocate([is_open.tensor], Memory.REGISTER, *tests, when(is_open, run))

    return change_loops(nest, name, unswitch_loop)


def unswitch_nan_tests(nest: Node, name: str, may_be_nan: Expr) -> Node:
    """Give a loop that folds a minimum or a maximum a version for terms that are all numbers."""

    def of_numbers(node: Node) -> Node:
        if isinstance(node, Store):
            return replace(node, fold=f"{node.fold}_of_numbers")
        return node.rebuilt([*map(of_numbers, node.children)])

    return change_loops(
        nest,
        name,
        lambda loop: block(when(may_be_nan, loop), when(build.negate(may_be_nan), of_numbers(loop))),
    )


def _behind(gate: Expr, term: Expr) -> Expr:
    """The term, with the gate moved in to those of its operands that may be out of range or fail."""
    if not term.can_fail and all(map(is_in_range, loads(term))):
        return term
    zero = build.constant(0, term.dtype)
    match term:
        case Apply("where", (condition, Load() as load, other)) if other is zero:
            return build.where(build.all_of([gate, _behind(gate, condition)]), load, zero)
        case Apply("mul", factors):
            return build.apply("mul", *(_behind(gate, factor) for factor in factors))
    return build.where(gate, term, zero)
