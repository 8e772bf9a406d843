"""Sharing each reduction of a kernel among several workers that can't talk to each other."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from pmlang.backends.kernel.contraction import Nested, online_weight
from pmlang.backends.kernel.form import Kernel, Store, outer_reductions, table_over
from pmlang.ir import Expr, Index, Load, Reduce, Tensor, affine, box, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import INT32, INT64, is_float
from pmlang.ir.primitives import SEARCHES, identity
from pmlang.ir.sizes import most

_SEPARATION = 256  # elements, so that no thread writes to a cache line that another has fetched ahead


class Split(NamedTuple):
    """`first` has the axis `part` before the kernel's own, and `finish` combines what it stores.

    Whoever renders `first` must give each value of `part` its own share of every reduction's terms, in
    any way. A search still gives a position in the whole box.
    """

    part: Index
    first: Kernel
    finish: Kernel


def can_split(kernel: Kernel) -> bool:
    """Whether no reduction needs another's result, and there is one result for each point."""
    reductions = kernel.reductions
    inner = {
        other for reduction in reductions for other in outer_reductions([reduction.body], reduction.indices)
    }
    return (
        bool(reductions)
        and inner.isdisjoint(reductions)
        and len({reduction.indices for reduction in reductions}) == 1
    )


def split_reductions(kernel: Kernel, parts: int, name: str = "\0part", nested: Nested | None = None) -> Split:
    """In a `nested` kernel each part has a peak of its own, so its sums are rescaled as they are joined."""
    part = Index(kernel.unused_number(), parts)
    axes = (part, *(axis for axis in kernel.axes if any(axis in own.indices for own in kernel.reductions)))
    stores: dict[Expr, Store] = {}

    def stored(value: Expr) -> Load:
        if value not in stores:
            own = [axis for axis in axes if axis is part or axis in value.indices]
            stores[value] = Store(table_over(own, f"{name}{len(stores)}", value.dtype), value)
        return stores[value].target

    def combined(reduction: Reduce) -> Expr:
        if nested and nested.peak and reduction in nested.rescaled:
            scale = online_weight(Reduce("max", (part,), stored(nested.peak)))
            return Reduce("add", (part,), build.apply("mul", stored(reduction), scale))
        if reduction.op not in SEARCHES:
            return Reduce(reduction.op, (part,), stored(reduction))
        extreme = SEARCHES[reduction.op]
        own = stored(Reduce(extreme, reduction.over, reduction.body))
        wins = build.apply("eq", own, Reduce(extreme, (part,), own))
        if is_float(own.dtype):
            wins = build.apply("or_", wins, build.apply("isnan", own))
        dtype = INT32 if most(points(reduction.over)) < 2**31 else INT64
        beyond = build.count(points(reduction.over), dtype)
        position = build.where(wins, stored(build.cast(reduction, dtype)), beyond)
        return build.cast(Reduce("min", (part,), position), INT64)

    finish = kernel.replaced({reduction: combined(reduction) for reduction in kernel.reductions})
    return Split(part, Kernel(axes, tuple(stores.values()), kernel.label), finish)


def accumulated(kernel: Kernel, part: Index, name: str) -> tuple[Kernel, Kernel, list[Kernel]]:
    """Kernels that clear the results of one `part`, that fold terms into them, and that merge all parts'.

    `part` is free in the first two. The kernel is a scatter that collides, or else its reductions are folds.
    """
    if not kernel.stores[0].collides:
        axis, first, finish = split_reductions(kernel, part.extent, f"{name}.")
        first, merging = first.reindexed({axis: affine(part)}, {axis: ()}), [finish]
        is_bare = [store.value for store in kernel.stores] == kernel.reductions and first.axes == kernel.axes
        if part.extent == 1 and is_bare and all(store.guard is build.TRUE for store in kernel.stores):
            first, merging = kernel, []
        steps = [replace(store, combine=fold.op) for store, fold in zip(first.stores, kernel.reductions)]
        return (
            replace(first, stores=tuple(map(_cleared, steps))),
            replace(first, stores=tuple(steps)),
            merging,
        )
    (store,), target = kernel.stores, kernel.writes[0]
    assert store.combine is not None
    size = ceil_div(target.size, _SEPARATION) * _SEPARATION
    copies, (element, other) = (
        Tensor(name, (part.extent * size,), target.dtype),
        box((target.size, part.extent)),
    )
    step = replace(store, target=Load(copies, (store.position + affine(part) * size,)), base=None)
    start = _cleared(replace(step, target=Load(copies, (affine(element) + affine(part) * size,))))
    total = Reduce(store.combine, (other,), Load(copies, (affine(element) + affine(other) * size,)))
    merge = Store(build.load(target, [element]), total, combine=store.combine, base=store.base)
    return Kernel((element,), (start,)), replace(kernel, stores=(step,)), [Kernel((element,), (merge,))]


def _cleared(store: Store) -> Store:
    assert store.combine is not None
    return Store(
        store.target, build.constant(identity(store.combine, store.target.dtype), store.target.dtype)
    )
