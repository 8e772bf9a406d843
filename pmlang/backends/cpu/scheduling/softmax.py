"""Fewer and shorter passes over the rows of a softmax, and of formulas like it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from pmlang.backends.cpu.scheduling.rewrites import is_spoiled
from pmlang.backends.cpu.scheduling.spaces import is_heavy, is_inside
from pmlang.backends.kernel.contraction import factors
from pmlang.backends.kernel.form import Kernel, Store, position_in, table_over
from pmlang.backends.kernel.grouping import in_order_of_need
from pmlang.backends.kernel.nesting import weighted_by_peak
from pmlang.ir import Affine, Apply, Const, Expr, Index, Load, Reduce, Tensor, affine, build, unravel
from pmlang.ir.affine import points
from pmlang.ir.dtypes import INT64
from pmlang.ir.expr import Symbol
from pmlang.ir.guards import facts
from pmlang.ir.sizes import heuristic, hint, least
from pmlang.ir.traverse import loads, postorder, substitute, substitution, to_affine

_WORTH_A_PASS = 1 << 14  # points
_WORTH_SKIPPING = 128  # masked terms in a row


# For each kernel that reads a table, its sums along a row of that, each with its load of the table.
Sums = dict[Kernel, dict[Reduce, Load]]
Instead = dict[Kernel, list[Kernel]]


def with_short_softmaxes(kernels: Sequence[Kernel], results: Collection[Tensor]) -> list[Kernel]:
    kept = {*results, *(store.base for kernel in kernels for store in kernel.stores)}
    for rule in (_divided_late, _masked):
        instead: Instead = {}
        for kernel in filter(_fills_a_table, kernels):
            if kernel.writes[0] not in kept and instead.keys().isdisjoint(changes := rule(kernel, kernels)):
                instead |= changes
        if instead:
            kernels = in_order_of_need([new for kernel in kernels for new in instead.get(kernel, [kernel])])
    return [part for kernel in kernels for part in _in_two_passes(kernel)]


def _fills_a_table(kernel: Kernel) -> bool:
    store = kernel.stores[0]
    whole = Store(Load(store.target.tensor, (position_in(kernel.axes),)), store.value)
    return type(kernel) is Kernel and bool(kernel.axes) and kernel.stores == (whole,)


def _row_sums(source: Kernel, kernels: Sequence[Kernel]) -> Sums:
    """None unless all that reads a kernel's table is sums of one of its rows times other values."""
    (table,), length, found = source.writes, source.axes[-1].extent, Sums()
    for kernel in (kernel for kernel in kernels if table in kernel.reads):
        found[kernel] = {}
        for fold in kernel.reductions if type(kernel) is Kernel else ():
            weight, *others = sorted(
                factors(fold.body), key=lambda factor: getattr(factor, "tensor", None) is not table
            )
            if (
                fold.op == "add"
                and fold.dtype == table.dtype
                and isinstance(weight, Load)
                and not weight.can_fail
            ):
                is_linear = weight.tensor is table and all(
                    load.tensor is not table for load in loads(*others)
                )
                if (
                    is_linear
                    and is_inside(weight)
                    and (weight.subscripts[0] // length).indices.isdisjoint(fold.over)
                ):
                    found[kernel][fold] = weight
        if table in kernel.replaced({fold: build.constant(0, fold.dtype) for fold in found[kernel]}).reads:
            return {}
    return found


def _with_sums(sums: Sums, change: Callable[[Reduce, Load], Expr]) -> Instead:
    return {
        kernel: [kernel.replaced({fold: change(fold, weight) for fold, weight in weights.items()})]
        for kernel, weights in sums.items()
    }


def _at_each_point(fold: Expr, along: Index) -> Expr | None:
    """The term of a fold over a whole row, at a kernel's last axis."""
    is_along = isinstance(fold, Reduce) and [index.extent for index in fold.over] == [along.extent]
    return (
        substitute(fold.body, {fold.over[0]: affine(along)})
        if isinstance(fold, Reduce) and is_along
        else None
    )


def _divided_late(kernel: Kernel, kernels: Sequence[Kernel]) -> Instead:
    """sum(softmax(s) * v) -> sum(exp(s - max s) * v) / total, which saves a pass over the table.

    The total is at least 1, so it is safe to divide by it afterwards.
    """
    (*rows, along), (store,), (table,) = kernel.axes, kernel.stores, kernel.writes
    match store.value:
        case Apply("truediv", (Apply("exp") as raised, Reduce() as total)) if (
            _at_each_point(total, along) is raised
            and weighted_by_peak(total)
            and (sums := _row_sums(kernel, kernels))
        ):
            totals = table_over(rows, f"{table.name}\0totals", table.dtype)
        case _:
            return {}

    def divided(fold: Reduce, weight: Load) -> Expr:
        return build.apply("truediv", fold, Load(totals.tensor, (weight.subscripts[0] // along.extent,)))

    summed = Reduce("add", total.over, Load(table, (position_in((*rows, *total.over)),)))
    adding = Kernel(tuple(rows), (Store(totals, summed),), kernel.label)
    return {kernel: [kernel.replaced({store.value: raised}), adding]} | _with_sums(sums, divided)


def _mask(kernel: Kernel) -> list[Affine]:
    """If it stores exp(s - max s), the margins beyond which s is minus infinity, and so no sum's concern."""
    *rows, along = kernel.axes
    match kernel.stores[0].value:
        case Apply("exp", (Apply("sub", (Apply("where", (test, _, Const(fill))) as score, peak)),)) if (
            fill == -math.inf
        ):
            margins = facts([(test, True)])
        case _:
            return []
    if not all(margin.is_linear and along in margin.indices for margin in margins):
        return []
    margins = [margin for margin in margins if hint(margin.low) <= -_WORTH_SKIPPING]
    match peak:
        case Apply("where", (Apply("gt", (top, Const(lowest))), chosen, Const(0))) if (
            chosen is top and lowest == fill
        ):
            peak = top
        case _:  # a row that is all minus infinity gives NaN, so each must keep a term
            places = [
                affine(0),
                affine(along.high),
                *(affine(row) for row in rows if row.extent == along.extent),
            ]
            if not any(
                all(least(to_affine(substitute(margin, {along: at})).low) >= 0 for margin in margins)
                for at in places
            ):
                return []
    is_peak = isinstance(peak, Reduce) and peak.op == "max" and _at_each_point(peak, along) is score
    return margins if is_peak else []


def _masked(kernel: Kernel, kernels: Sequence[Kernel]) -> Instead:
    """Weights beyond a mask are neither computed nor added, unless a value that they weight isn't finite."""
    (store,), (table,) = kernel.stores, kernel.writes
    if not (margins := _mask(kernel)) or not (sums := _row_sums(kernel, kernels)):
        return {}
    terms = [pair for weights in sums.values() for pair in weights.items()]
    values = [factor for fold, weight in terms for factor in factors(fold.body) if factor is not weight]
    later = {table}
    for other in kernels:
        later.update(() if later.isdisjoint(other.reads) else other.writes)
    match values:
        case [Load(tensor) as value] if not value.can_fail and tensor not in later:
            reach = build.load(Tensor(f"{table.name}\0reach", (1,), INT64), [0])
        case _:
            return {}

    furthest = sum(abs(margin.low) for margin in margins)  # by which any mask lets all through

    def is_needed(weight: Load) -> Expr:
        point = dict(zip(kernel.axes, unravel(weight.subscripts[0], [axis.extent for axis in kernel.axes])))
        widened = [
            to_affine(substitute(margin, point)) + affine(Symbol(reach, furthest + 1)) for margin in margins
        ]
        return build.all_of([build.apply("ge", margin, affine(0)) for margin in widened])

    def masked(fold: Reduce, weight: Load) -> Expr:
        return Reduce(
            "add", fold.over, build.where(is_needed(weight), fold.body, build.constant(0, fold.dtype))
        )

    scan = Kernel(
        (), (Store(reach, build.where(is_spoiled(tensor), affine(furthest), affine(0))),), kernel.label
    )
    raising = replace(kernel, stores=(replace(store, guard=is_needed(store.target)),))
    return {kernel: [scan, raising]} | _with_sums(sums, masked)


@heuristic
def _in_two_passes(kernel: Kernel) -> list[Kernel]:
    """If a slow formula is both summed along a row and used at each of its points, a first pass stores it."""
    if points(kernel.axes) < _WORTH_A_PASS or len(kernel.axes) < 2:
        return [kernel]
    along, parts = kernel.axes[-1], set(kernel.parts)
    for fold in (own for own in kernel.reductions if [index.extent for index in own.over] == [along.extent]):
        moved = substitution({fold.over[0]: affine(along)})
        for term in reversed(postorder(fold.body)):
            if term.indices != {*kernel.axes[:-1], *fold.over} or term.can_fail or moved(term) not in parts:
                continue
            if any(map(is_heavy, postorder(term))) and all(map(is_inside, kernel.loads)):
                stored = table_over(kernel.axes, f"{kernel.writes[0].name}\0terms", term.dtype)
                first = Kernel(kernel.axes, (Store(stored, moved(term)),), kernel.label)
                summed = Load(stored.tensor, (position_in((*kernel.axes[:-1], *fold.over)),))
                return [first, kernel.replaced({moved(term): stored, term: summed})]
    return [kernel]
