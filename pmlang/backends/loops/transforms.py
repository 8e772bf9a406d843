"""The steps of a schedule. Each takes a nest and gives one with the same values, or raises ScheduleError.

A transform applies to every loop of the given name. Folds may be regrouped, so sums may round differently.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pmlang.backends.loops.nest import (
    IN_ORDER,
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
    as_load,
    assign,
    block,
    for_each,
    in_any_order,
    initial_state,
    relocated,
    stores,
    substituted,
    walk,
    when,
)
from pmlang.ir import Affine, Apply, Expr, Load, Remainder, Tensor, affine, build
from pmlang.ir.affine import ceil_div
from pmlang.ir.build import TRUE, as_affine, as_value
from pmlang.ir.expr import Clamped
from pmlang.ir.guards import is_in_range
from pmlang.ir.sizes import is_at_most, is_open
from pmlang.ir.traverse import loads, postorder, replace_parts, rewrite, substitution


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
    counter, axes = affine(loop.index), dict[Tensor, set[int]]()
    for access in accesses(loop.body):
        if access.tensor in loop.writes:
            sliced = {axis for axis, at in enumerate(access.subscripts) if at is counter}
            axes[access.tensor] = axes.get(access.tensor, sliced) & sliced
    return all(axes.values())


def ordered_tensors(loop: For) -> frozenset[Tensor]:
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


def whole_number(value: int) -> Expr:
    return as_value(affine(value))


def _is_multiple(bound: Expr, size: int) -> bool:
    if isinstance(bound, Apply) and bound.op in ("min", "max"):
        return all(_is_multiple(operand, size) for operand in bound.operands)
    position = as_affine(bound)
    return position is not None and position % size is affine(0)


def ranged(loop: For, start: Expr, stop: Expr | None) -> For:
    """The loop over only those of its iterations that lie in a range."""
    start = build.apply("max", loop.start, start)
    stop = build.apply("min", loop.stop, stop) if loop.stop and stop else loop.stop or stop
    is_beyond = stop and (bound := as_affine(stop)) and is_at_most(loop.index.extent, bound.low)
    return replace(loop, start=start, stop=None if is_beyond else stop and as_value(stop))


def require_plain(loop: For) -> None:
    if loop.binding is not Binding.SERIAL or loop.until:
        raise ScheduleError(f"{loop.index.name} is already bound, or may end early")


def split(nest: Node, name: str, size: int, inner: str, one_body: bool = False, piece: int = 0) -> Node:
    """for i: B(i)  ->  for i: for inner < size: B(i * size + inner), and then what is left over.

    What is left is a shorter loop named `inner` if its length is known, and else the loop as it was.
    But the last tile of an open extent overhangs it. With `one_body`, so may any, if it has no padding.
    With a `piece` that divides the size, the last is only as many tiles of that length as it needs.
    """

    def tile(loop: For, first: Affine, length: int) -> Node:
        index = LoopIndex(inner, length)
        body = substituted(loop.body, {loop.index: first + affine(index)})
        return For(index, body, loop.is_independent) if length > 1 else body

    def split_loop(loop: For) -> Node:
        require_plain(loop)
        whole, rest = divmod(loop.index.extent, size)
        outer, nodes = LoopIndex(name, whole), list[Node]()
        if not all(_is_multiple(bound, size) for bound in loop.bounds):
            return split_unaligned(loop, outer) if whole != 0 else loop
        if is_open(rest):
            return split_open(loop, outer)
        if whole != 0:
            tiles = over_tiles(loop, outer, tile(loop, affine(outer) * size, size))
            nodes.append(tiles.body if whole == 1 and tiles.is_whole else tiles)
        if rest:
            edge = whole_number(whole * size)
            tests = [build.apply(op, bound, edge) for op, bound in zip(("le", "gt"), loop.bounds)]
            nodes.append(when(build.all_of(tests), tile(loop, affine(whole * size), rest)))
        return block(*nodes)

    def over_tiles(loop: For, outer: LoopIndex, body: Node) -> For:
        start, *stop = (build.apply("floordiv", bound, whole_number(size)) for bound in loop.bounds)
        return ranged(For(outer, body, loop.is_independent), start, stop[0] if stop else None)

    def split_open(loop: For, outer: LoopIndex) -> Node:
        every, index = LoopIndex(name, ceil_div(loop.index.extent, size)), LoopIndex(inner, piece or size)
        pieces, first = LoopIndex(f"{name}_piece", size // index.extent), affine(every) * size
        body: Node = _overhanging(loop, first + affine(pieces) * index.extent + affine(index))
        body = For(index, body, loop.is_independent)
        if pieces.extent > 1:
            needed = (affine(loop.index.extent + index.high) - first) // index.extent
            body = For(pieces, body, loop.is_independent, stop=as_value(needed))
        last = over_tiles(loop, every, body)
        parts = postorder(*(expr for node in walk(loop.body) for expr in node.expressions))
        if one_body and not any(_is_guard(part) and loop.index in part.operands[0].indices for part in parts):
            return last
        whole = over_tiles(loop, outer, tile(loop, affine(outer) * size, size))
        return block(whole, ranged(last, whole_number(outer.extent), None))

    def split_unaligned(loop: For, outer: LoopIndex) -> Node:
        extent, named = whole_number(loop.index.extent), LoopIndex(f"{inner}_first", loop.index.extent + 1)
        first = as_affine(loop.start) or affine(named)
        length = build.apply("sub", build.apply("min", loop.stop or extent, extent), first)
        count = build.apply("floordiv", build.apply("max", length, ZERO), whole_number(size))
        tiles = For(outer, tile(loop, first + affine(outer) * size, size), loop.is_independent, stop=count)
        rest = replace(loop, start=build.apply("add", first, build.apply("mul", count, whole_number(size))))
        if named not in first.indices:
            return block(tiles, rest)
        return Let(named, build.apply("min", loop.start, extent), block(tiles, rest))

    return change_loops(nest, name, split_loop)


def _is_safe(expr: Expr) -> bool:
    return not expr.can_fail and all(map(is_in_range, loads(expr)))


def _is_guard(expr: Expr) -> bool:
    """Whether it is a choice that keeps a load in range."""
    return isinstance(expr, Apply) and expr.op == "where" and not _is_safe(expr)


def _overhanging(loop: For, position: Affine) -> Node:
    """A loop's body at a position that may be past its end.

    There it loads what the last iteration does, and stores only to its own allocations.
    """
    index = loop.index
    free, clamped = (
        substitution({index: value}) for value in (position, affine(Clamped(position, index.high)))
    )
    is_inside = build.apply("le", position, affine(index.high))

    def kept_in_range(expr: Expr) -> Expr | None:
        is_unsafe = _is_guard(expr) or (isinstance(expr, Load) and not _is_safe(free(expr)))
        wraps = isinstance(expr, Remainder) and is_open(
            expr.divisor
        )  # which is cheap if it does so only once
        return clamped(expr) if is_unsafe or wraps else None

    def change(root: Expr) -> Expr:
        return free(rewrite(root, kept_in_range))

    def visit(node: Node) -> Node:
        if not isinstance(node, Store):
            return node.rebuilt([visit(child) for child in node.children], clamped)
        store = node.rebuilt((), change)
        assert isinstance(store, Store)
        if loop.writes.isdisjoint(node.writes) and not any(part.can_fail for part in node.expressions):
            return store
        guard = is_inside if store.guard is TRUE else build.where(is_inside, store.guard, build.FALSE)
        targets = tuple(new if new.can_fail else free(old) for new, old in zip(store.targets, node.targets))
        return replace(store, targets=targets, guard=guard)  # type: ignore[arg-type]

    return visit(loop.body)


def strip_mine(nest: Node, name: str, size: int, outer: str) -> Node:
    """for i: B(i)  ->  for outer: for outer * size <= i < (outer + 1) * size: B(i). The body stays one."""

    def strip_loop(loop: For) -> Node:
        require_plain(loop)
        strip = LoopIndex(outer, ceil_div(loop.index.extent, size))
        first = build.apply("floordiv", loop.start, whole_number(size))
        stop = loop.stop and build.apply(
            "add", build.apply("floordiv", loop.stop, whole_number(size)), whole_number(1)
        )
        inside = ranged(loop, affine(strip) * size, affine(strip) * size + size)
        return ranged(For(strip, inside, loop.is_independent), first, stop)

    return change_loops(nest, name, strip_loop)


def restrict(nest: Node, name: str, start: Affine, count: int) -> Node:
    """With only `count` iterations from `start`. The caller puts it in a loop that covers them all."""
    return change_loops(nest, name, lambda loop: ranged(loop, start, start + count))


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
        is_free = not ordered_tensors(loop) if binding is Binding.VECTOR else independent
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
        if loop.until:
            raise ScheduleError(f"{loop.index.name} may end early")
        self.loop, self.below = replace(loop, is_independent=is_independent(loop)), below
        self.ordered, self.varying = ordered_tensors(self.loop), set(loop.writes)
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
        if isinstance(node, For) and node.until:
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
        if (
            not is_plain
            or None in folds.values()
            or any(not target.indices <= loop.indices for target in targets)
        ):
            raise ScheduleError(f"{name} does more than fold into accumulators")
        shape, slot = (count,) * (by is not None), LoopIndex(merge, count)
        partials = {
            target.tensor: Tensor(f"{target.tensor.name}_{merge}", shape, target.dtype) for target in targets
        }

        def redirected(node: Node, subscripts: tuple[Affine, ...]) -> Node:
            moves = {old: partial(_element, new, subscripts) for old, new in partials.items()}
            return relocated(node, moves)

        starts, merges = list[Node](), list[Node]()
        for state, fold in folds.items():
            assert fold is not None
            parts = tuple(Load(partials[part.tensor], (affine(slot),) * len(shape)) for part in state)
            starts.append(Store(parts, initial_state(fold, [part.dtype for part in state])))
            merges.append(Store(state, parts, in_any_order(fold)))
        if by is None:
            return allocate(list(partials.values()), Memory.REGISTER, *starts, redirected(loop, ()), *merges)
        terms = change_loops(loop, by, lambda inner: redirected(inner, (affine(inner.index) % count,)))
        if not terms.writes.isdisjoint(partials):
            raise ScheduleError(f"{name} has terms outside {by}")
        finish = [For(slot, merging) for merging in merges]
        return allocate(
            list(partials.values()), Memory.REGISTER, For(slot, block(*starts), True), terms, *finish
        )

    return change_loops(nest, name, factor)


def share_partials(nest: Node, name: str) -> Node:
    """Let all the iterations of a loop fold into the partial results of its first, which `rfactor` made."""

    def share(loop: For) -> Node:
        at_first = substitution({loop.index: affine(0)})
        return relocated(loop, dict.fromkeys(loop.writes, lambda access: as_load(at_first(access))))

    return change_loops(nest, name, share)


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
        reading = with_expressions(loop, partial(replace_parts, values={operand: element}))
        return allocate([element.tensor], memory, for_each(counters, filling), reading)

    return change_loops(nest, name, stage_loop)


def with_expressions(node: Node, change: Callable[[Expr], Expr]) -> Node:
    return node.rebuilt([with_expressions(child, change) for child in node.children], change)


def prefetch(nest: Node, ahead: Callable[[Load, Sequence[For]], Load | None]) -> Node:
    """Before each store, fetch what `ahead` gives for each of its loads and the loops around it."""

    def visit(node: Node, loops: tuple[For, ...]) -> Node:
        if isinstance(node, Store):
            wanted = (ahead(load, loops) for load in loads(*node.values))
            return block(*(Prefetch(load) for load in wanted if load is not None), node)
        inner = (*loops, node) if isinstance(node, For) else loops
        return node.rebuilt([visit(child, inner) for child in node.children])

    return visit(nest, ())
