"""Sharing each reduction of a kernel among several workers that can't talk to each other."""

from __future__ import annotations

from typing import NamedTuple

from pmlang.backends.kernel.form import Kernel, Store, outer_reductions, table_over
from pmlang.ir import Expr, Index, Load, Reduce, build
from pmlang.ir.dtypes import INT32, INT64
from pmlang.ir.primitives import SEARCHES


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
    inner = {other for each in reductions for other in outer_reductions([each.body], each.indices)}
    return (
        bool(reductions) and inner.isdisjoint(reductions) and len({each.indices for each in reductions}) == 1
    )


def split_reductions(kernel: Kernel, parts: int) -> Split:
    part = Index(kernel.unused_number(), parts)
    axes = (part, *(axis for axis in kernel.axes if axis in kernel.reductions[0].indices))
    stores: dict[Expr, Store] = {}

    def stored(value: Expr) -> Load:
        if value not in stores:
            stores[value] = Store(table_over(axes, f"\0part{len(stores)}", value.dtype), value)
        return stores[value].target

    def combined(reduction: Reduce) -> Expr:
        if reduction.op not in SEARCHES:
            return Reduce(reduction.op, (part,), stored(reduction))
        extreme = SEARCHES[reduction.op]
        own = stored(Reduce(extreme, reduction.over, reduction.body))
        wins = build.apply("eq", own, Reduce(extreme, (part,), own))
        if own.dtype.kind == "f":
            wins = build.apply("or_", wins, build.apply("isnan", own))
        position = build.where(wins, stored(build.cast(reduction, INT32)), build.constant(2**31 - 1, INT32))
        return build.cast(Reduce("min", (part,), position), INT64)

    finish = kernel.replaced({each: combined(each) for each in kernel.reductions})
    return Split(part, Kernel(axes, tuple(stores.values()), kernel.label), finish)
