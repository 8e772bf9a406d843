"""From a Kernel to its plain loop nest.

Each reduction gets an accumulator and loops of its own, at the outermost place where its free indices have
values. Reductions over the same box that are ready together share their loops.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from pmlang.backends.kernel.form import Kernel, outer_reductions, position_in
from pmlang.backends.loops.nest import (
    For,
    LoopIndex,
    Memory,
    Node,
    Store,
    allocate,
    assign,
    block,
    initial_state,
)
from pmlang.ir import Affine, Expr, Index, Load, Reduce, Tensor, affine, build
from pmlang.ir.affine import points
from pmlang.ir.dtypes import FLOAT32, INT32, INT64, is_half
from pmlang.ir.expr import Symbol
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.sizes import common_divisor, is_at_most, most
from pmlang.ir.traverse import postorder, replace_parts


class ReductionLoops(NamedTuple):
    """Reductions that share their loops, and the name of the loop of each reduced index, outermost first."""

    reductions: list[Reduce]
    names: dict[Index, str]


class Lowered(NamedTuple):
    nest: Node
    reduction_loops: list[ReductionLoops]  # inner ones first


def axis_name(axis: Index) -> str:
    return f"i{axis.number}"


def lower(kernel: Kernel, order: Sequence[Index] | None = None, lanes: Collection[Index] = ()) -> Lowered:
    """`order` is that of the axes, outermost first. A LoopIndex in the kernel is left for the caller to bind.

    `lanes` are the indices that are meant for vectors. Such an index is a fold's innermost, and reductions
    that depend on one don't share loops with those that don't.
    """
    lowering = _Lowering(kernel, frozenset(lanes))

    def write(known: dict[Expr, Expr]) -> Node:
        results = [result.map(lambda expr: replace_parts(expr, known)) for result in kernel.stores]
        return block(*(assign(store.target, store.value, store.combine, store.guard) for store in results))

    loops = [
        (
            axis,
            axis_name(axis),
            all(keeps_apart(store.position, axis) for store in kernel.stores if store.collides),
        )
        for axis in (kernel.axes if order is None else order)
    ]
    outside = {index for root in kernel.expressions for index in root.indices if isinstance(index, LoopIndex)}
    known: dict[Expr, Expr] = {index: affine(index) for index in outside}
    return Lowered(lowering.nest(loops, kernel.expressions, known, write), lowering.reduction_loops)


def keeps_apart(position: Affine, axis: Index) -> bool:
    """Whether points that differ on an axis reach different elements."""
    by = position.coefficient(axis)  # the other terms may depend on the axis too: their ranges suffice
    moving = [(atom, step) for atom, step in position.varying if not isinstance(atom, LoopIndex | Symbol)]
    others = [(abs(step), atom.high - atom.low) for atom, step in moving if atom is not axis]
    below = sum(step * span for step, span in others if not is_at_most(abs(by), step))
    period = common_divisor(*(step for step, _ in others if is_at_most(abs(by), step)))
    return is_at_most(below + 1, abs(by)) and (period == 0 or is_at_most(abs(by) * axis.extent, period))


class _Lowering:
    """`known` maps the indices and the reductions that have values to what stands for them."""

    def __init__(self, kernel: Kernel, lanes: frozenset[Index]) -> None:
        self.lanes, self.has_reductions = lanes, bool(kernel.all_reductions)
        self.reduction_loops: list[ReductionLoops] = []
        self.loop_numbers, self.accumulator_numbers = itertools.count(), itertools.count()

    def nest(
        self,
        loops: Sequence[tuple[Index, str, bool]],
        roots: Sequence[Expr],
        known: dict[Expr, Expr],
        innermost: Callable[[dict[Expr, Expr]], Node],
    ) -> Node:
        """Each loop is an index, its name, and whether it is independent."""
        known, accumulators, nodes = dict(known), list[Tensor](), list[Node]()
        for reductions in self._ready(roots, known) if self.has_reductions else ():
            states = [self._accumulator(reduction) for reduction in reductions]
            accumulators += [part.tensor for state in states for part in state]
            nodes.append(self._reduce(reductions, states, known))
            known |= {
                reduction: build.cast(state[-1], reduction.dtype)
                for reduction, state in zip(reductions, states)
            }
        if not loops:
            return allocate(accumulators, Memory.REGISTER, *nodes, innermost(known))
        (index, name, is_independent), *inner = loops
        counter = LoopIndex(name, index.extent)
        known = {expr: value for expr, value in known.items() if index not in expr.indices}
        body = self.nest(inner, roots, known | {index: affine(counter)}, innermost)
        return allocate(accumulators, Memory.REGISTER, *nodes, For(counter, body, is_independent))

    def _ready(self, roots: Sequence[Expr], known: dict[Expr, Expr]) -> Iterator[list[Reduce]]:
        """The reductions that can be evaluated now, in groups that share loops, each after what it needs."""
        heights: dict[Expr, int] = {}
        groups: dict[tuple[int, tuple[Index, ...], bool], list[Reduce]] = {}
        for reduction in outer_reductions(roots, [expr for expr in known if isinstance(expr, Index)]):
            if reduction not in known:
                height = heights[reduction] = 1 + max(heights.get(part, 0) for part in postorder(reduction))
                key = height, reduction.over, self.lanes.isdisjoint(reduction.indices)
                groups.setdefault(key, []).append(reduction)
        return (groups[key] for key in sorted(groups, key=lambda key: key[0]))

    def _accumulator(self, reduction: Reduce) -> tuple[Load, ...]:
        number, dtype = next(self.accumulator_numbers), reduction.body.dtype
        tensors = [Tensor(f"acc{number}", (), FLOAT32 if is_half(dtype) else dtype)]
        if reduction.op in SEARCHES:
            tensors.append(
                Tensor(f"arg{number}", (), INT32 if most(points(reduction.over)) < 2**31 else INT64)
            )
        return tuple(Load(tensor, ()) for tensor in tensors)

    def _reduce(
        self, reductions: list[Reduce], states: list[tuple[Load, ...]], known: dict[Expr, Expr]
    ) -> Node:
        over = order = reductions[0].over
        folds = [
            f"{reduction.op}_in_order" if reduction.op in SEARCHES else reduction.op
            for reduction in reductions
        ]
        if all(reduction.op not in SEARCHES for reduction in reductions) and self.lanes.isdisjoint(
            reductions[0].indices
        ):
            order = tuple(sorted(over, key=lambda index: index in self.lanes))
        names = {index: f"k{next(self.loop_numbers)}" for index in order}

        def accumulate(inside: dict[Expr, Expr]) -> Node:
            steps = []
            for reduction, state, fold in zip(reductions, states, folds):
                terms = (reduction.body, position_in(over))
                values = [build.cast(replace_parts(term, inside), at.dtype) for term, at in zip(terms, state)]
                steps.append(Store(state, tuple(values), fold))
            return block(*steps)

        starts = [
            Store(state, initial_state(fold, [part.dtype for part in state]))
            for state, fold in zip(states, folds)
        ]
        loops = [(index, name, False) for index, name in names.items()]
        nest = self.nest(loops, [reduction.body for reduction in reductions], known, accumulate)
        self.reduction_loops.append(ReductionLoops(reductions, names))
        return block(*starts, nest)
