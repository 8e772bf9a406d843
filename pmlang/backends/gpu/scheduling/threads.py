"""What the GPU's recipes share: the nest of one thread, and loops that are shared among threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.codegen import library
from pmlang.backends.kernel import form
from pmlang.backends.kernel.form import SMALL_REDUCTION, Kernel, is_small, outer_reductions
from pmlang.backends.loops import transforms
from pmlang.backends.loops.guards import needed_part
from pmlang.backends.loops.lowering import axis_name, lower
from pmlang.backends.loops.nest import (
    Allocate,
    AllReduce,
    Binding,
    Block,
    For,
    Let,
    LoopIndex,
    Memory,
    Node,
    Store,
    allocate,
    block,
    for_each,
    in_any_order,
    initial_state,
    relocated,
    stores,
    substituted,
)
from pmlang.ir import Affine, Apply, Expr, Index, Load, Reduce, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import DType
from pmlang.ir.sizes import hint, is_at_most, is_open
from pmlang.ir.traverse import postorder, rewrite, substitute

MAX_TERMS = 2**31 - 1  # of a box, whose positions are held in an i32
# In operations: the most that a loop may have to be written out, and that its unrolled body aims at.
_WRITTEN_OUT = 1100
_LOOP_BODY = 160
_MAX_WRITTEN_OUT = 16  # iterations


class Team(NamedTuple):
    """The threads of a workgroup that share a loop: `size` of them, `stride` apart.

    If `parts` teams share it, this is team number `part`.
    """

    lane: Affine
    size: int
    stride: int = 1
    part: Affine = affine(0)
    parts: int = 1


ALONE = Team(affine(0), 1)


def power_of_two_above(number: int) -> int:
    return 1 << max(hint(number) - 1, 0).bit_length()


def group_length(box: Sequence[Index]) -> int:
    """How many consecutive terms a thread takes: a whole window, or a vector's worth."""
    for count in range(1, len(box) + 1):
        window = points(box[count - 1 :])
        if not is_open(window) and window <= SMALL_REDUCTION and (count > 1 or window % 4):
            return window
    return 4 if box and box[-1].extent % 4 == 0 else 1


def weight(roots: Iterable[Expr], box: Sequence[Index]) -> int:
    """Roughly how many operations one term takes."""
    parts = [
        part
        for part in postorder(*roots)
        if isinstance(part, Apply | Load | Reduce) and not part.indices.isdisjoint(box)
    ]
    inner = {index for part in parts if isinstance(part, Reduce) for index in part.over} - set(box)
    return 1 + sum(min(hint(points(part.indices & inner)), 32) for part in parts)


def trips(roots: Iterable[Expr], capabilities: Capabilities, ready: Collection[Expr] = ()) -> int:
    """How often a thread's loops go round to evaluate some expressions, where `ready` ones cost nothing."""
    total, seen, pending = 0, set(ready), list(roots)
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Reduce):
            rounds = 0 if is_small(expr) else points(expr.over) // group_length(expr.over) + 1
            total += rounds + is_open(rounds) + points(expr.over) * trips([expr.body], capabilities, ready)
            continue
        pending += expr.operands
        if isinstance(expr, Apply):
            name = f"{expr.op}_{capabilities.register(expr.operands[0].dtype)}"
            called = library.needed_by(f"{name}(") if name in library.functions() else []
            total += sum(library.LOOP_TRIPS.get(function, 0) for function in called)
    return total


def unravel(position: Affine, extents: Sequence[int]) -> list[Affine]:
    """Subscripts of a position that is in range, whose sum by strides is seen to be that position again."""
    subscripts = []
    for axis in range(1, len(extents)):
        stride = math.prod(extents[axis:])
        subscripts.append(position // stride)
        position %= stride
    return [*subscripts, position][: len(extents)]


def point_at(box: Sequence[Index], position: Affine) -> dict[Index, Affine]:
    return dict(zip(box, unravel(position, [index.extent for index in box])))


def below(position: Affine, extent: int) -> Expr:
    return build.apply("lt", position, affine(extent))


def unrolled(indices: Sequence[LoopIndex], *body: Node) -> Node:
    """Written-out loops, whose iterations may depend on each other."""
    node = block(*body)
    for index in reversed(indices):
        node = For(index, node, binding=Binding.UNROLLED) if index.extent > 1 else node
    return node


def guarded(nest: Node, condition: Expr, tensors: Collection[Tensor]) -> Node:
    """With its stores to some tensors made only where a condition holds."""
    if condition is TRUE or nest.writes.isdisjoint(tensors):
        return nest
    if isinstance(nest, Store):
        return replace(nest, guard=build.all_of([condition, nest.guard]))
    return nest.rebuilt([guarded(child, condition, tensors) for child in nest.children])


def cleared(tensors: Sequence[Tensor], fold: str) -> Node:
    """Give every element of a fold's registers its first value."""
    indices = [LoopIndex(f"clear{axis}", extent) for axis, extent in enumerate(tensors[0].shape)]
    state = tuple(build.load(tensor, indices) for tensor in tensors)
    start = Store(state, initial_state(fold, [tensor.dtype for tensor in tensors]))
    return for_each(indices, start, Binding.UNROLLED)


def all_reduce(states: Iterable[tuple[str, tuple[Tensor, ...]]], team: Team) -> Node:
    states = tuple(states)
    return AllReduce(states, team.size, team.stride) if states and team.size > 1 else Block(())


class Grid:
    """`groups` workgroups of `threads` threads, and the names that a recipe gives out for them."""

    def __init__(self, groups: int, threads: int) -> None:
        self._loops = LoopIndex("group", groups), LoopIndex("thread", threads)
        self.group, self.thread = map(affine, self._loops)
        self._lets: dict[tuple[Expr, int], LoopIndex] = {}
        self._shared: list[Tensor] = []
        self._numbers = itertools.count()

    def index(self, name: str, extent: int) -> LoopIndex:
        return LoopIndex(f"{name}{next(self._numbers)}", extent)

    def tensor(self, name: str, shape: Sequence[int], dtype: DType) -> Tensor:
        return Tensor(f"{name}{next(self._numbers)}", tuple(shape), dtype)

    def shared(self, name: str, shape: Sequence[int], dtype: DType) -> Tensor:
        """A tensor in workgroup memory."""
        self._shared.append(self.tensor(name, shape, dtype))
        return self._shared[-1]

    def let(self, value: Expr, extent: int) -> Affine:
        """An index for a value that always lies below `extent`. `nest` binds it."""
        if (value, extent) not in self._lets:
            self._lets[value, extent] = self.index("at", extent)
        return affine(self._lets[value, extent])

    def clamp(self, position: Affine, extent: int, unit: int = 1) -> Affine:
        """A position, or past the end the same place in the last run of `unit`."""
        run, runs = position // unit, ceil_div(extent, unit)
        if not is_at_most(run.high + 1, runs):
            run = self.let(build.apply("min", run, affine(runs - 1)), runs)
        return run * unit + position % unit

    def nest(self, *body: Node) -> Node:
        """The whole grid, each of whose threads runs `body`."""
        group, thread = self._loops
        threads = For(thread, self._with_lets(block(*body), {group, thread}), True, Binding.THREAD)
        return For(group, allocate(self._shared, Memory.WORKGROUP, threads), True, Binding.WORKGROUP)

    def _with_lets(self, node: Node, bound: set[Index]) -> Node:
        """Each index of `let` is bound as far out as it can be, but only around the nodes that use it."""
        if node.indices <= bound:
            return node
        wanted, ready = set(node.indices), []
        if not isinstance(node, Block | Allocate):
            for (value, _), index in reversed(self._lets.items()):
                wanted |= value.indices if index in wanted else set()
            for (value, _), index in self._lets.items():
                if index in wanted and index not in bound and value.indices <= bound:
                    ready.append((index, value))
                    bound = bound | {index}
        inner = bound | {node.index} if isinstance(node, For | Let) else bound
        node = node.rebuilt([self._with_lets(child, inner) for child in node.children])
        for index, value in reversed(ready):
            node = Let(index, build.as_value(value), node)
        return node

    def share(self, loop: For, team: Team, length: int, work: int, slotted: Collection[Tensor] = ()) -> Node:
        """One thread's part of a loop: runs of `length` iterations, of `work` operations each, dealt in turn.

        A thread that has run out repeats the last run, and stores nothing. A `slotted` register has an
        element for each of the thread's own iterations, which stands for any subscript. If the loop has
        bounds from data, its body must test them too.
        """
        runs, workers = loop.index.extent // length, team.size * team.parts
        whole, turns, cost = runs // workers, ceil_div(runs, workers), work * length
        within = self.index("within", length)

        def take(turn: Affine) -> Node:
            run = turn * workers + team.part * team.size + team.lane
            body = substituted(loop.body, {loop.index: self.clamp(run, runs) * length + affine(within)})
            slot = turn * length + affine(within)
            body = relocated(body, {tensor: partial(_in_slot, slot) for tensor in slotted})
            return unrolled([within], guarded(body, below(run, runs), loop.writes))

        if any(bound.can_fail for bound in loop.bounds):  # only the turns that reach its range are taken
            turn, unit, one = self.index("turn", turns), affine(workers * length), affine(1)
            last = build.apply(
                "floordiv", build.apply("sub", loop.stop or affine(loop.index.extent), one), unit
            )
            first = build.apply("floordiv", loop.start, unit)
            return For(turn, take(affine(turn)), start=first, stop=build.apply("add", last, one))
        nodes, done = list[Node](), 0
        if is_open(runs) or (
            whole > 1 and not slotted and (turns > _MAX_WRITTEN_OUT or turns * cost > _WRITTEN_OUT)
        ):
            count = next(
                (copies for copies in (4, 2) if copies * cost <= _LOOP_BODY and copies < hint(whole)), 1
            )
            outer, inner = self.index("round", whole // count), self.index("turn", count)
            nodes.append(For(outer, unrolled([inner], take(affine(outer) * count + affine(inner)))))
            done = whole - whole % count
        if is_open(turns - done):
            rest = self.index("turn", count)
            nodes.append(For(rest, take(affine(rest) + done), stop=affine(turns - done)))
        elif done < turns:
            rest = self.index("turn", turns - done)
            nodes.append(unrolled([rest], take(affine(rest) + done)))
        return block(*nodes)

    def compute(
        self,
        kernel: Kernel,
        team: Team = ALONE,
        tile: Sequence[Index] = (),
        slotted: Collection[Tensor] = (),
        length: int | None = None,
    ) -> Node:
        """A kernel by one team. Each thread has all the points of the `tile` axes in registers.

        The team shares the long reductions that depend on no other axis, and then the other axes, in
        runs of `length`.
        """
        swept = [axis for axis in kernel.axes if axis not in tile]
        kernel, lengths = _flattened(kernel, swept)
        swept = [axis for axis in kernel.axes if axis not in tile]
        nest, reduction_loops = lower(kernel, [*tile, *swept])
        free = frozenset[Index]().union(*(root.indices for root in kernel.expressions)).difference(swept)
        shared = [
            reduction for reduction in outer_reductions(kernel.expressions, free) if not is_small(reduction)
        ]
        long = [names for reductions, names in reduction_loops if not is_small(reductions[0])]
        # Points share a lone loop's loads, but finish a term one after another, to take fewer registers.
        inside = next(iter(long[0].values())) if len(long) == 1 else None
        for axis in tile:
            nest = transforms.bind(nest, axis_name(axis), Binding.UNROLLED)
            nest = transforms.reorder(nest, axis_name(axis), inside) if shared else nest
        for reductions, names in reduction_loops:
            first = reductions[0]
            if is_small(first):
                for name in names.values():
                    nest = transforms.bind(nest, name, Binding.UNROLLED)
                continue
            work = weight([reduction.body for reduction in reductions], first.over)
            work *= points(first.indices.intersection(tile))
            sharers = team if first in shared else ALONE
            reduce = partial(self._reduce, team=sharers, length=lengths[first.over[0]], work=work)
            nest = transforms.change_loops(nest, names[first.over[0]], reduce)
        for axis in swept:
            work, sharers = (
                weight(kernel.expressions, swept) * points(tile),
                team._replace(part=affine(0), parts=1),
            )
            share = partial(
                self.share, team=sharers, length=length or lengths[axis], work=work, slotted=slotted
            )
            nest = transforms.change_loops(nest, axis_name(axis), share)
        return nest

    def _reduce(self, loop: For, team: Team, length: int, work: int) -> Node:
        states = {
            tuple(target.tensor for target in store.targets): in_any_order(store.fold)
            for store in stores(loop)
            if store.fold and store.writes <= loop.writes
        }
        joining = all_reduce(((fold, state) for state, fold in states.items()), team)
        if any(expr.can_fail for store in stores(loop) for expr in store.expressions):
            loop = needed_part(loop)
        return block(self.share(loop, team, length, work), joining)

    def store(
        self, targets: Sequence[Load], values: Sequence[Expr], fold: str | None = None, guard: Expr = TRUE
    ) -> Node:
        """A store whose first value may hold reductions, which the thread computes by itself."""
        first, *others = map(build.as_value, values)
        if not any(isinstance(part, Reduce) for part in postorder(first)):
            return Store(tuple(targets), (first, *others), fold, guard)
        term = Load(self.tensor("term", (), first.dtype), ())
        computing = self.compute(Kernel((), (form.Store(term, first),)))
        return allocate(
            [term.tensor], Memory.REGISTER, computing, Store(tuple(targets), (term, *others), fold, guard)
        )


def _in_slot(slot: Affine, access: Load) -> Load:
    return Load(access.tensor, (slot,))


def at_point(kernel: Kernel, point: Mapping[Index, Affine]) -> Kernel:
    """With some of its axes given values. A reduction that binds one of them again keeps it."""
    axes = tuple(axis for axis in kernel.axes if axis not in point)
    return replace(kernel.map(partial(substitute, values=point)), axes=axes)


def _flattened(kernel: Kernel, swept: Sequence[Index]) -> tuple[Kernel, dict[Index, int]]:
    """With one index for the swept axes and one for each long reduction, and the length of their runs."""
    lengths: dict[Index, int] = {}
    unused = kernel.unused_number()

    def joined(box: Sequence[Index]) -> Index:
        index = box[0] if len(box) == 1 else Index(unused + box[0].number, points(box))
        lengths[index] = group_length(box)
        return index

    def flatten(expr: Expr) -> Expr | None:
        if not isinstance(expr, Reduce) or is_small(expr):
            return None
        index = joined(expr.over)
        return Reduce(
            expr.op, (index,), build.as_value(substitute(expr.body, point_at(expr.over, affine(index))))
        )

    if not all(map(is_small, kernel.all_reductions)):
        kernel = kernel.map(partial(rewrite, rule=flatten))
    if swept:
        axis = joined(swept)
        kernel = at_point(kernel, point_at(swept, affine(axis)))
        kernel = replace(kernel, axes=(*kernel.axes, axis))
    return kernel, lengths
