"""The steps of a schedule. Each takes a nest and gives one with the same values, or raises ScheduleError.

A transform applies to every loop of the given name. Folds may be regrouped, so sums may round differently.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pmlang.backends.kernel.form import unclamped
from pmlang.backends.loops.folds import IN_ORDER, in_any_order, initial_state
from pmlang.backends.loops.nest import (
    ZERO,
    Allocate,
    Binding,
    Block,
    For,
    Let,
    LoopIndex,
    Memory,
    Node,
    Prefetch,
    Store,
    accesses,
    allocate,
    assign,
    block,
    for_each,
    relocated,
    stores,
    substituted,
    walk,
    when,
)
from pmlang.ir import Affine, Apply, Expr, Load, Quotient, Remainder, Tensor, affine, build
from pmlang.ir.affine import ceil_div
from pmlang.ir.build import FALSE, TRUE, as_affine, as_value
from pmlang.ir.dtypes import BOOL
from pmlang.ir.guards import is_in_range
from pmlang.ir.traverse import loads, postorder, replace_parts


class ScheduleError(Exception):
    """A transform that would change a nest's values. It is a fault of the recipe, never of the user."""


def change_loops(nest: Node, name: str, change: Callable[[For], Node]) -> Node:
    if isinstance(nest, For) and nest.index.name == name:
        return change(nest)
    children = tuple([change_loops(child, name, change) for child in nest.children])
    return nest if children == nest.children else nest.rebuilt(children)


def find_loops(nest: Node, name: str) -> list[For]:
    return [node for node in walk(nest) if isinstance(node, For) and node.index.name == name]


def is_independent(loop: For) -> bool:
    """Whether it is marked so, or each tensor that it writes is only touched in one iteration's own slice."""
    if loop.is_independent or loop.index.extent == 1:
        return True
    own, axes = affine(loop.index), dict[Tensor, set[int]]()
    for access in accesses(loop.body):
        if access.tensor in loop.writes:
            sliced = {axis for axis, at in enumerate(access.subscripts) if at is own}
            axes[access.tensor] = axes.get(access.tensor, sliced) & sliced
    return all(axes.values())


def _ordered_tensors(loop: For) -> frozenset[Tensor]:
    """Those whose values depend on the order of a loop's iterations."""
    if is_independent(loop):
        return frozenset()
    folds: dict[Tensor, str | None] = {}
    ordered = set(loop.reads)
    for store in stores(loop):
        for tensor in store.writes:
            if store.fold in (None, *IN_ORDER) or folds.setdefault(tensor, store.fold) != store.fold:
                ordered.add(tensor)
    return loop.writes & ordered


def _number(value: int) -> Expr:
    return as_value(affine(value))


def _is_multiple(bound: Expr, size: int) -> bool:
    if isinstance(bound, Apply) and bound.op in ("min", "max"):
        return all(_is_multiple(operand, size) for operand in bound.operands)
    position = as_affine(bound)
    return position is not None and position % size is affine(0)


def _ranged(loop: For, start: Expr, stop: Expr | None) -> For:
    """The loop over only those of its iterations that lie in a range."""
    start = build.apply("max", loop.start, start)
    stop = build.apply("min", loop.stop, stop) if loop.stop and stop else loop.stop or stop
    is_beyond = stop and (bound := as_affine(stop)) and bound.low >= loop.index.extent
    return replace(loop, start=start, stop=None if is_beyond else stop and as_value(stop))


def _require_plain(loop: For) -> None:
    if loop.binding is not Binding.SERIAL:
        raise ScheduleError(f"{loop.index.name} is already bound")


def split(nest: Node, name: str, size: int, inner: str) -> Node:
    """for i: B(i)  ->  for i: for inner < size: B(i * size + inner), and then what is left over.

    What is left is a shorter loop named `inner` if its length is known, and else the loop as it was.
    """

    def tile(loop: For, first: Affine, length: int) -> Node:
        index = LoopIndex(inner, length)
        body = substituted(loop.body, {loop.index: first + affine(index)})
        return For(index, body, loop.is_independent) if length > 1 else body

    def split_loop(loop: For) -> Node:
        _require_plain(loop)
        whole, rest = divmod(loop.index.extent, size)
        outer, nodes = LoopIndex(name, whole), list[Node]()
        if not all(_is_multiple(bound, size) for bound in loop.expressions):
            return split_unaligned(loop, outer) if whole else loop
        if whole:
            start, *stop = (build.apply("floordiv", bound, _number(size)) for bound in loop.expressions)
            tiles = For(outer, tile(loop, affine(outer) * size, size), loop.is_independent)
            tiles = _ranged(tiles, start, stop[0] if stop else None)
            nodes.append(tiles.body if whole == 1 and tiles.is_whole else tiles)
        if rest:
            edge = _number(whole * size)
            tests = [build.apply(op, bound, edge) for op, bound in zip(("le", "gt"), loop.expressions)]
            nodes.append(when(build.all_of(tests), tile(loop, affine(whole * size), rest)))
        return block(*nodes)

    def split_unaligned(loop: For, outer: LoopIndex) -> Node:
        extent, named = _number(loop.index.extent), LoopIndex(f"{inner}_first", loop.index.extent + 1)
        first = as_affine(loop.start) or affine(named)
        length = build.apply("sub", build.apply("min", loop.stop or extent, extent), first)
        count = build.apply("floordiv", build.apply("max", length, ZERO), _number(size))
        tiles = For(outer, tile(loop, first + affine(outer) * size, size), loop.is_independent, stop=count)
        rest = replace(loop, start=build.apply("add", first, build.apply("mul", count, _number(size))))
        if named not in first.indices:
            return block(tiles, rest)
        return Let(named, build.apply("min", loop.start, extent), block(tiles, rest))

    return change_loops(nest, name, split_loop)


def strip_mine(nest: Node, name: str, size: int, outer: str) -> Node:
    """for i: B(i)  ->  for outer: for outer * size <= i < (outer + 1) * size: B(i). The body stays one."""

    def strip_loop(loop: For) -> Node:
        _require_plain(loop)
        strip = LoopIndex(outer, ceil_div(loop.index.extent, size))
        first = build.apply("floordiv", loop.start, _number(size))
        stop = loop.stop and build.apply("add", build.apply("floordiv", loop.stop, _number(size)), _number(1))
        inside = _ranged(loop, affine(strip) * size, affine(strip) * size + size)
        return _ranged(For(strip, inside, loop.is_independent), first, stop)

    return change_loops(nest, name, strip_loop)


def restrict(nest: Node, name: str, start: Affine, count: int) -> Node:
    """With only `count` iterations from `start`. The caller puts it in a loop that covers them all."""
    return change_loops(nest, name, lambda loop: _ranged(loop, start, start + count))


def distribute(nest: Node, name: str, size: int, outer: str, binding: Binding) -> Node:
    """Strip-mine a loop, with the strips outside the whole nest. Each repeats the work around the loop."""
    loops, around = find_loops(nest, name), change_loops(nest, name, lambda loop: Block(()))
    is_private = all(loop.is_independent and loop.writes <= nest.writes for loop in loops)
    if len(loops) != 1 or not is_private or around.writes or not nest.reads.isdisjoint(nest.writes):
        raise ScheduleError(f"the strips of {name} wouldn't be independent")
    strip = LoopIndex(outer, ceil_div(loops[0].index.extent, size))
    return for_each([strip], restrict(nest, name, affine(strip) * size, size), binding)


def bind(nest: Node, name: str, binding: Binding, width: int = 1) -> Node:
    """A vector loop may also fold its lanes into one element."""

    def bind_loop(loop: For) -> Node:
        if binding in (Binding.UNROLLED, Binding.VECTOR) and not loop.is_whole:
            raise ScheduleError(f"{name} can't be written out, since its length isn't known")
        independent = is_independent(loop)
        is_free = not _ordered_tensors(loop) if binding is Binding.VECTOR else independent
        if binding not in (Binding.SERIAL, Binding.UNROLLED) and not is_free:
            raise ScheduleError(f"the iterations of {name} depend on each other")
        return replace(loop, is_independent=independent, binding=binding, width=width)

    return change_loops(nest, name, bind_loop)


def reorder(nest: Node, name: str, below: str | None = None) -> Node:
    """Move a loop inwards: just inside the loop `below`, or else as near to its stores as it may go.

    It is distributed over the blocks on its way, and an allocation whose values differ between its
    iterations gains an axis. Work that is the same in all of them is then done once.
    """
    return change_loops(nest, name, lambda loop: _Sinking(loop, below).into(loop.body))


class _Sinking:
    """`varying` are the tensors that are written once for each iteration."""

    def __init__(self, loop: For, below: str | None) -> None:
        self.loop, self.below = replace(loop, is_independent=is_independent(loop)), below
        self.ordered, self.varying = _ordered_tensors(self.loop), set(loop.writes)
        while not (found := self._repeated_writes(loop.body)) <= self.varying:
            self.varying |= found

    def _is_invariant(self, node: Node) -> bool:
        is_unused = self.loop.is_whole and self.loop.index not in node.indices
        return is_unused and self.varying.isdisjoint(node.writes) and self.varying.isdisjoint(node.reads)

    def _is_ordered(self, node: Node) -> bool:
        return not (self.ordered.isdisjoint(node.writes) and self.ordered.isdisjoint(node.reads))

    def _stops_at(self, node: Node) -> bool:
        if not node.children or any(self.loop.index in expr.indices for expr in node.expressions):
            return True
        if self.below and not find_loops(node, self.below):
            return True
        if isinstance(node, Block):
            return sum(map(self._is_ordered, node.nodes)) > 1
        tested = [load.tensor for load in loads(*node.expressions)]
        is_unsettled = not self.varying.isdisjoint(tested) or (bool(tested) and not self.loop.is_whole)
        return is_unsettled or (isinstance(node, For) and self._is_ordered(node))

    def _repeated_writes(self, node: Node) -> frozenset[Tensor]:
        if self._is_invariant(node):
            return frozenset()
        if self._stops_at(node):
            return node.writes
        return frozenset[Tensor]().union(*map(self._repeated_writes, node.children))

    def into(self, node: Node) -> Node:
        if self._is_invariant(node):
            return node
        if self._stops_at(node):
            return self.loop.rebuilt([node])
        if isinstance(node, Allocate) and node.tensor in self.varying:
            wider, body = self._with_axis(node.tensor, node.body)
            self.varying.add(wider)
            return Allocate(wider, node.memory, self.into(body))
        # Neighbours that it stops at share one loop, and with it what they have in common.
        moved: list[Node] = []
        for stops, run in itertools.groupby(
            node.children, lambda child: not self._is_invariant(child) and self._stops_at(child)
        ):
            nodes = list(run)
            moved += [self.loop.rebuilt([block(*nodes)])] if stops else map(self.into, nodes)
        return node.rebuilt(moved)

    def _with_axis(self, tensor: Tensor, body: Node) -> tuple[Tensor, Node]:
        """The lanes of a vector lie side by side, so theirs is the last axis."""
        index, shape = self.loop.index, tensor.shape
        at = len(shape) if self.loop.binding is Binding.VECTOR else 0
        wider = Tensor(tensor.name, (*shape[:at], index.extent, *shape[at:]), tensor.dtype)

        def widen(access: Load) -> Load:
            return Load(wider, (*access.subscripts[:at], affine(index), *access.subscripts[at:]))

        return wider, relocated(body, {tensor: widen})


def rfactor(nest: Node, name: str, merge: str, by: str | None = None, count: int = 1) -> Node:
    """Let a loop fold into partial results, which a loop named `merge` then folds into its accumulators.

    A term goes to the partial result `by % count`, where `by` is this loop or one inside it. Once `by` is
    split by `count`, its inner loop is independent. With one partial result, a run of terms starts afresh.
    """

    def factor(loop: For) -> Node:
        folds = {store.targets: store.fold for store in stores(loop) if store.writes & loop.writes}
        targets = [target for state in folds for target in state]
        is_plain = len(targets) == len(loop.writes) and loop.reads.isdisjoint(loop.writes)
        is_plain &= all(
            folds[store.targets] == store.fold for store in stores(loop) if store.targets in folds
        )
        if not is_plain or None in folds.values() or any(not own.indices <= loop.indices for own in targets):
            raise ScheduleError(f"{name} does more than fold into accumulators")
        shape, slot = (count,) * (by is not None), LoopIndex(merge, count)
        partials = {own.tensor: Tensor(f"{own.tensor.name}_{merge}", shape, own.dtype) for own in targets}

        def redirected(node: Node, subscripts: tuple[Affine, ...]) -> Node:
            moves = {old: partial(_element, new, subscripts) for old, new in partials.items()}
            return relocated(node, moves)

        starts, merges = list[Node](), list[Node]()
        for state, fold in folds.items():
            assert fold is not None
            parts = tuple(Load(partials[own.tensor], (affine(slot),) * len(shape)) for own in state)
            starts.append(Store(parts, initial_state(fold, [own.dtype for own in state])))
            merges.append(Store(state, parts, in_any_order(fold)))
        if by is None:
            return allocate(list(partials.values()), Memory.REGISTER, *starts, redirected(loop, ()), *merges)
        terms = change_loops(loop, by, lambda own: redirected(own, (affine(own.index) % count,)))
        if not terms.writes.isdisjoint(partials):
            raise ScheduleError(f"{name} has terms outside {by}")
        finish = [For(slot, merging) for merging in merges]
        return allocate(
            list(partials.values()), Memory.REGISTER, For(slot, block(*starts), True), terms, *finish
        )

    return change_loops(nest, name, factor)


def _element(tensor: Tensor, subscripts: tuple[Affine, ...], _: Load) -> Load:
    return Load(tensor, subscripts)


def stage(nest: Node, name: str, operand: Expr, table: str, memory: Memory) -> Node:
    """Compute an operand into a table ahead of a loop, with an axis for each of that loop's indices it uses.

    The loops that fill the table have the names of those indices, after the table's and a dot.
    """

    def stage_loop(loop: For) -> Node:
        inner = [node for node in walk(loop) if isinstance(node, For) and node.index in operand.indices]
        indices = list(dict.fromkeys(node.index for node in inner))
        if all(operand not in postorder(*node.expressions) for node in walk(loop)):
            return loop
        is_fixed = all(load.tensor in loop.reads - loop.writes for load in loads(operand))
        is_safe = not operand.can_fail and all(map(is_in_range, loads(operand)))
        if not (is_fixed and is_safe and operand.indices <= loop.indices.union(indices)):
            raise ScheduleError(f"{operand} can't be computed ahead of {name}")
        element = build.load(Tensor(table, tuple(index.extent for index in indices), operand.dtype), indices)
        counters = [LoopIndex(f"{table}.{index.name}", index.extent) for index in indices]
        filling = substituted(assign(element, operand), dict(zip(indices, map(affine, counters))))
        reading = _with_expressions(loop, partial(replace_parts, values={operand: element}))
        return allocate([element.tensor], memory, for_each(counters, filling), reading)

    return change_loops(nest, name, stage_loop)


def _with_expressions(node: Node, change: Callable[[Expr], Expr]) -> Node:
    return node.rebuilt([_with_expressions(child, change) for child in node.children], change)


def peel(nest: Node, name: str, least_share: float = 0) -> Node:
    """Give the first loop of this name an interior, in which tests of indices are settled and so vanish.

    The tests may be on the loops around it too. Nothing is done unless the interior has `least_share` of
    their iterations.
    """
    first = next(iter(find_loops(nest, name)), None)

    def peel_loop(loop: For) -> Node:
        _require_plain(loop)
        spans = _interior(loop.body) if loop is first else {}
        share = math.prod(len(span) / index.extent for index, span in spans.items())
        if loop.index not in spans or share <= least_share or not loop.is_independent:
            return loop
        narrow = {index: LoopIndex(f"{index.name}'", len(span)) for index, span in spans.items()}
        body = substituted(loop.body, {old: affine(new) + spans[old].start for old, new in narrow.items()})
        own = spans.pop(loop.index)
        start, *stop = (build.apply("sub", bound, _number(own.start)) for bound in loop.expressions)
        interior: Node = _ranged(For(narrow[loop.index], body, True), start, stop[0] if stop else None)
        for index, span in spans.items():
            interior = Let(narrow[index], affine(index) - span.start, interior)
        is_inside = build.all_of(
            [build.within(affine(at) - span.start, len(span)) for at, span in spans.items()]
        )
        # Both edges are one loop, so that their code is written once.
        side, end = LoopIndex(f"{name}_side", 2), _number(loop.index.extent)
        low, high = (build.where(is_inside, _number(bound), end) for bound in (own.start, own.stop))
        is_low = build.apply("eq", affine(side), ZERO)
        edges = _ranged(loop, build.where(is_low, ZERO, high), build.where(is_low, low, end))
        return block(when(is_inside, interior), For(side, edges, True))

    return change_loops(nest, name, peel_loop)


def _interior(body: Node) -> dict[LoopIndex, range]:
    """For some free indices, the middle values, at which tests of indices all come out the same."""
    spans: dict[LoopIndex, range] = {}
    parts = postorder(*(expr for node in walk(body) for expr in node.expressions))
    for margin in (margin for part in parts for margin in _margins(part)):
        free = margin.indices & body.indices
        if len(free) != 1 or not margin.is_linear:
            continue
        (index,) = free
        assert isinstance(index, LoopIndex)
        by = margin.coefficient(index)
        rest, middle = margin - affine(index) * by, index.extent // 2
        if rest.high + by * middle < 0:
            rest, by = -rest - 1, -by
        if rest.low + by * middle >= 0:
            old = spans.get(index, range(index.extent))
            start, stop = (-(rest.low // by), old.stop) if by > 0 else (0, rest.low // -by + 1)
            spans[index] = range(max(old.start, start), min(old.stop, stop))
    return {index: span for index, span in spans.items() if len(span) < index.extent}


# Where the outcome of an operation on two integers changes, in terms of their difference.
_THRESHOLDS = {"lt": [0], "ge": [0], "le": [1], "gt": [1], "eq": [0, 1], "ne": [0, 1], "min": [0], "max": [0]}


def _margins(expr: Expr) -> list[Affine]:
    """Expressions whose signs settle `expr`."""
    if isinstance(expr, Quotient | Remainder):
        dividend, period = expr.dividend, expr.divisor
        wraps = range(dividend.low // period + 1, dividend.high // period + 1)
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
            for own in reversed(around):
                if own.index in node.indices:
                    node = replace(own, body=node, is_independent=own.is_independent and not is_fold)
            return node

        adding = _with_expressions(
            loop, partial(replace_parts, values={store.values[0]: _behind(gate, term)})
        )
        restoring = for_tile(assign(total, build.where(gate, total, saved)))
        run = allocate([saved.tensor], Memory.REGISTER, for_tile(assign(saved, total)), adding, restoring)
        tests = assign(is_open, FALSE), for_tile(assign(is_open, gate, "max"), is_fold=True)
        return allocate([is_open.tensor], Memory.REGISTER, *tests, when(is_open, run))

    return change_loops(nest, name, unswitch_loop)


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


def prefetch(nest: Node, ahead: Callable[[Load, Sequence[For]], Load | None]) -> Node:
    """Before each store, fetch what `ahead` gives for each of its loads and the loops around it."""

    def visit(node: Node, loops: tuple[For, ...]) -> Node:
        if isinstance(node, Store):
            wanted = (ahead(load, loops) for load in loads(*node.values))
            return block(*(Prefetch(load) for load in wanted if load is not None), node)
        inner = (*loops, node) if isinstance(node, For) else loops
        return node.rebuilt([visit(child, inner) for child in node.children])

    return visit(nest, ())
