"""Nesting a large table, such as attention's scores, in the folds that read it, so that it is never stored.

The kernels that use the table are written in its own indices, with its formula in place of each load. Their
reductions are then dealt to passes, each of which computes the table afresh. A sum that needs an earlier
fold's result waits for a later pass, with one exception, which lets a softmax take only one:

    sum(j, exp(s - max(j, s)) * v)      can be rescaled as the maximum grows
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, TypeGuard

from pmlang.backends.kernel.contraction import factors, find_nested, online_weight, reuses_both_ways
from pmlang.backends.kernel.form import Kernel, Store, is_small, position_in, table_over
from pmlang.backends.kernel.grouping import in_order_of_need
from pmlang.backends.kernel.indices import tidy
from pmlang.ir import Affine, Apply, Const, Expr, Index, Load, Reduce, Tensor, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.dtypes import FLOAT32, fits_float32
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import in_order, loads, postorder, replace_parts, rewrite, substitute

_MOST_MEMBERS = 12
_MOST_PASSES = 6
_VAST = 1 << 18  # elements, below which a table stays in cache, and only an online softmax nests it
# Times its operands' size: a table without a softmax is considered, and any is nested whatever that costs.
_WORTH_A_LOOK, _OUTWEIGHS = 2, 4
_OPERATIONS_PER_BYTE = 15  # an H100 does 41 T a second in a tiled product, and copies 2.7 TB
# Indices other than the table's own are numbered by their role, so that equal formulas are equal expressions.
_WIDTH, _BOUND, _PER_HEIGHT = 100, 200, 32


class _UnnestableError(Exception):
    pass


class _Pass(NamedTuple):
    key: object  # equal for stores whose last folds are ready together, and run the same way
    width: set[Index]
    stores: list[Store]


def with_nested_tables(
    kernels: Sequence[Kernel], results: Collection[Tensor], can_run: Callable[[Kernel], bool]
) -> list[Kernel]:
    """`can_run` says whether the target has a good schedule for a kernel with nested folds."""
    kernels = list(kernels)
    kept = {*results, *(store.base for kernel in kernels for store in kernel.stores)}
    readers: dict[Tensor, list[Kernel]] = {}
    for seed in [kernel for kernel in kernels if len(kernel.axes) > 1 and kernel.all_reductions]:
        if not readers:
            for kernel in kernels:
                for tensor in kernel.reads:
                    readers.setdefault(tensor, []).append(kernel)
        near = [seed, *readers.get(seed.writes[0], ())]
        has_peak = any(
            fold.op == "max" and not is_small(fold) for kernel in near for fold in kernel.all_reductions
        )
        if not (has_peak or _is_vast(seed, _WORTH_A_LOOK)) or seed not in kernels:
            continue
        try:
            region = _Region(seed, kernels, kept)
            choices = (region.passes(shares_width) for shares_width in (True, False))
            if passes := next((choice for choice in choices if _pays(region, choice, can_run)), None):
                others = [kernel for kernel in kernels if kernel not in region.members]
                place = kernels.index(seed)
                kernels, readers = _ordered([*others[:place], *passes, *others[place:]]), {}
        except (_UnnestableError, CycleError):
            continue
    return kernels


def _pays(region: _Region, passes: Sequence[Kernel], can_run: Callable[[Kernel], bool]) -> bool:
    """Whether the passes can run, and are better than storing the table."""
    seed = region.members[0]
    nesting = [kernel for kernel in passes if not all(map(is_small, kernel.all_reductions))]
    is_online = len(nesting) == 1 and (found := find_nested(nesting[0])) and found.peak
    is_cheaper = _is_vast(seed, 1) and _cost(passes) <= _cost(region.members)
    is_worth_it = is_online or is_cheaper or _is_vast(seed, _OUTWEIGHS)
    return bool(is_worth_it) and len(nesting) <= _MOST_PASSES and all(map(can_run, nesting))


@heuristic
def _cost(kernels: Sequence[Kernel]) -> int:
    """In operations, with the traffic counted as those that would take as long."""
    moved = sum(tensor.size * tensor.dtype.itemsize for kernel in kernels for tensor in kernel.tensors)
    return hint(sum(kernel.operations for kernel in kernels) + _OPERATIONS_PER_BYTE * moved)


@heuristic
def _is_vast(seed: Kernel, factor: int) -> bool:
    """Whether it makes a large table by a contraction, with `factor` times its operands' elements."""
    size, products = points(seed.axes), [fold for fold in seed.all_reductions if reuses_both_ways(fold)]
    return bool(products) and size >= max(
        _VAST, factor * sum(load.tensor.size for load in loads(products[0]))
    )


def _ordered(kernels: list[Kernel]) -> list[Kernel]:
    TopologicalSorter({tensor: kernel.reads for kernel in kernels for tensor in kernel.writes}).prepare()
    return in_order_of_need(kernels)


class _Region:
    """A seed, and the kernels that read a table of all its points, directly or by way of another."""

    def __init__(self, seed: Kernel, kernels: Sequence[Kernel], kept: Collection[Tensor | None]) -> None:
        self._axes = seed.axes
        self.members: list[Kernel] = []
        self._values: dict[Expr, Expr] = {}  # of the members' stores, by their targets
        self._tables: dict[Tensor, Affine] = {}  # the position of a point in each
        self._passes_of: dict[Tensor, int] = {}  # how many passes come before a tensor is ready
        self._levels: dict[Expr, int] = {}
        stores: list[Store] = []
        for kernel in kernels[kernels.index(seed) :]:
            if kernel is seed or not self._tables.keys().isdisjoint(kernel.reads):
                stores += self._take(
                    kernel, self._own_indices(seed) if kernel is seed else self._indices(kernel)
                )
            elif level := max((self._passes_of.get(tensor, 0) for tensor in kernel.reads), default=0):
                self._passes_of |= dict.fromkeys(kernel.writes, level)
        if not self._tables.keys().isdisjoint(kept) or len(self.members) < 2:
            raise _UnnestableError
        needed = {
            *kept,
            *(tensor for kernel in kernels if kernel not in self.members for tensor in kernel.reads),
        }
        needed |= {load.tensor for store in stores for load in loads(store.value)}
        self._stores = [store for store in stores if store.target.tensor in needed]

    def _own_indices(self, seed: Kernel) -> dict[Index, Affine]:
        """A seed may already fold along one of its axes, by an index of the same extent."""
        point = {axis: affine(axis) for axis in seed.axes}
        for fold in seed.reductions:
            missing = [axis for axis in seed.axes if axis not in fold.indices]
            if len(fold.over) == 1 and [axis.extent for axis in missing] == [fold.over[0].extent]:
                point[fold.over[0]] = affine(missing[0])
        return point

    def _indices(self, kernel: Kernel) -> dict[Index, Affine]:
        """Those of a reader's indices that go through a table, in terms of the seed's axes."""
        point: dict[Index, Affine] = {}
        for load in (load for load in kernel.loads if load.tensor in self._tables):
            (position,) = load.subscripts
            if not position.is_linear or points(load.indices) != load.tensor.size:
                raise _UnnestableError
            for index in load.indices:
                point[index] = self._tables[load.tensor] // position.coefficient(index) % index.extent
        return point

    def _take(self, kernel: Kernel, point: dict[Index, Affine]) -> Iterator[Store]:
        """Make a kernel a member. Gives its stores, but for those of tables."""
        self.members.append(kernel)
        if len(self.members) > _MOST_MEMBERS or any(store.base for store in kernel.stores):
            raise _UnnestableError
        others = [axis for axis in kernel.axes if axis not in point]
        point |= zip(others, map(affine, box([axis.extent for axis in others], _WIDTH)))
        for store in kernel.stores:
            store = store.map(partial(_moved, point=point))
            store = replace(store, value=rewrite(replace_parts(store.value, self._values), _normalised))
            if any(load.tensor in self._tables for load in loads(store.value)):
                raise _UnnestableError
            tensor, indices = store.target.tensor, store.target.indices
            self._values[store.target] = store.value
            if indices == set(self._axes):
                self._tables[tensor] = store.position
            else:
                self._passes_of[tensor] = self._level(store.value)
                yield store

    def _is_along(self, expr: Expr) -> TypeGuard[Reduce]:
        """Whether it is a fold along the table."""
        return isinstance(expr, Reduce) and expr.over[0] in self._axes

    def _level(self, root: Expr) -> int:
        """How many passes it takes."""
        levels = self._levels
        for expr in postorder(root):
            levels[expr] = max((levels[operand] for operand in expr.operands), default=0)
            if isinstance(expr, Load):
                levels[expr] = max(levels[expr], self._passes_of.get(expr.tensor, 0))
            elif self._is_along(expr):
                peak, rest = weighted_by_peak(expr) or (None, ())
                levels[expr] += not (peak and all(levels[factor] < levels[peak] for factor in rest))
        return levels[root]

    def passes(self, shares_width: bool) -> list[Kernel]:
        """Stores share a kernel if their last folds are ready together, and at most one has a width.

        With `shares_width` several may, if it is the same.
        """
        pending = list(self._stores)
        tables: dict[Expr, Load] = {store.value: store.target for store in pending}
        found: list[_Pass] = []
        for store in pending:
            level = self._level(store.value)
            earlier = {
                part for part in postorder(store.value) if self._is_along(part) and self._levels[part] < level
            }
            for fold in (part for part in postorder(store.value) if part in earlier and part not in tables):
                name = f"{self.members[0].writes[0].name}\0fold{len(tables)}"
                tables[fold] = target = table_over(in_order(fold.indices), name, fold.dtype)
                pending.append(Store(target, fold))
            folds = [part for part in postorder(store.value) if self._is_along(part) and part not in earlier]
            store = replace(store, value=replace_parts(store.value, {fold: tables[fold] for fold in earlier}))
            key = level, {fold.over for fold in folds}, store.target.indices.intersection(self._axes)
            width = {index for part in (*folds, store.target) for index in part.indices} - set(self._axes)
            reads = {load.tensor for load in loads(store.value)}
            fitting = (
                other
                for other in found
                if other.key == key and reads.isdisjoint(written.target.tensor for written in other.stores)
                if not width or not other.width or (shares_width and other.width == width)
            )
            if (chosen := next(fitting, None)) is None:
                found.append(chosen := _Pass(key, set(), []))
            chosen.width.update(width)
            chosen.stores.append(store)
        kernels = [self._kernel(stores) for _, _, stores in found]
        read = {tensor for kernel in kernels for tensor in kernel.reads} | {
            own.target.tensor for own in self._stores
        }
        return [tidied for kernel in kernels if not read.isdisjoint(kernel.writes) for tidied in tidy(kernel)]

    def _kernel(self, stores: Sequence[Store]) -> Kernel:
        """Its axes are in the order of its largest target. A smaller one is written alike along the width."""
        widest = max(stores, key=lambda store: len(store.target.indices))
        steps = {index: by for atom, by in widest.position.terms for index in atom.indices}
        axes = sorted(in_order(widest.target.indices), key=lambda axis: -hint(steps[axis]))
        if any(not store.value.indices <= set(axes) for store in stores):
            raise _UnnestableError
        return Kernel(tuple(axes), tuple(stores), self.members[-1].label)


def _moved(expr: Expr, point: dict[Index, Affine]) -> Expr:
    """In the seed's indices, bound ones too. A reduction that doesn't go through a table keeps its own."""

    def rebind(fold: Reduce) -> Reduce:
        inner = [part for part in postorder(fold.body) if isinstance(part, Reduce)]
        if point.keys().isdisjoint(fold.over):
            over = box([index.extent for index in fold.over], _BOUND + _PER_HEIGHT * len(inner))
            return Reduce(fold.op, over, _moved(fold.body, point | dict(zip(fold.over, map(affine, over)))))
        if not point.keys() >= set(fold.over):
            raise _UnnestableError
        position = substitute(position_in(fold.over), point)
        assert isinstance(position, Affine)
        over = tuple(sorted(position.indices, key=lambda index: -hint(position.coefficient(index))))
        if position is not position_in(over) or any(
            point[index].indices & set(over) for index in fold.indices
        ):
            raise _UnnestableError
        return Reduce(fold.op, over, _moved(fold.body, point))

    folds = _outermost(expr)
    stand_ins = [Load(Tensor(f"\0fold{number}", (), fold.dtype), ()) for number, fold in enumerate(folds)]
    moved = substitute(replace_parts(expr, dict(zip(folds, stand_ins))), point)
    return build.as_value(replace_parts(moved, dict(zip(stand_ins, map(rebind, folds)))))


def _outermost(root: Expr) -> list[Reduce]:
    pending, found = [root], dict[Expr, None]()
    while pending:
        if (expr := pending.pop()) not in found:
            found[expr] = None
            pending += () if isinstance(expr, Reduce) else expr.operands
    return [expr for expr in found if isinstance(expr, Reduce)]


def weighted_by_peak(total: Reduce) -> tuple[Reduce, list[Expr]] | None:
    """The peak and the other factors, if it is a sum of exp(s - max(s)) times those."""
    own = factors(total.body) if total.op == "add" and total.dtype == FLOAT32 else []
    for factor in own:
        match _uncast(factor):
            case Apply("exp", (Apply("sub", (score, top)),)):
                peak = _uncast(top)
                is_peak = isinstance(peak, Reduce) and (peak.op, peak.over) == ("max", total.over)
                if is_peak and _uncast(peak.operands[0]) is _uncast(score) and own.count(factor) == 1:
                    assert isinstance(peak, Reduce)
                    return peak, [other for other in own if other is not factor]
    return None


def _uncast(expr: Expr) -> Expr:
    while isinstance(expr, Apply) and expr.op == "cast" and fits_float32(expr.operands[0].dtype):
        expr = expr.operands[0]
    return expr


def _normalised(expr: Expr) -> Expr | None:
    """sum(exp(s - max s) / total * v) -> sum(exp(s - max s) * v) / total, with the terms in float32.

    The total of the exponentials is at least 1, so it is safe to divide by it afterwards.
    """
    if not isinstance(expr, Reduce) or (found := weighted_by_peak(expr)) is None:
        return None
    peak, rest = found
    raised = online_weight(peak)
    total = Reduce("add", expr.over, raised)

    def is_share(factor: Expr) -> bool:
        match factor:
            case Apply("truediv", (Const(1), divisor)):
                return _uncast(divisor) is total
        return False

    terms = [raised, *(build.cast(factor, FLOAT32) for factor in rest if not is_share(factor))]
    weighted: Expr = Reduce("add", expr.over, reduce(partial(build.apply, "mul"), terms))
    return reduce(partial(build.apply, "truediv"), [total] * sum(map(is_share, rest)), weighted)
