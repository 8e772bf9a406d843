"""Joining kernels over the same points, so that they share a pass over their data."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from pmlang.backends.kernel.contraction import reuses_both_ways
from pmlang.backends.kernel.form import Kernel, stride
from pmlang.ir import Expr, Tensor
from pmlang.ir.affine import points
from pmlang.ir.inline import MAX_DEPTH
from pmlang.ir.sizes import heuristic
from pmlang.ir.traverse import loads

_MAX_PARTS = 400
_CANDIDATES = 3  # of the kernels that touched a tensor, the last few


@heuristic
def merge(kernels: Sequence[Kernel], results: Collection[Tensor], max_buffers: int) -> list[Kernel]:
    """Each kernel joins an earlier one that touches the same data, if all it needs is ready by then."""
    merged: list[Kernel] = []
    written_at: dict[Tensor, int] = {}
    touched_at: dict[Tensor, list[int]] = {}
    for kernel in kernels:
        ready = max((written_at.get(tensor, -1) for tensor in kernel.reads), default=-1)
        large = [tensor for tensor in kernel.reads if 2 * tensor.size >= points(kernel.axes)]
        nearby = {place for tensor in large for place in touched_at.get(tensor, [])[-_CANDIDATES:]}
        for place in sorted(neighbour for neighbour in nearby if neighbour >= ready):
            joined = _joined(merged[place], kernel)
            if joined is not None and len(joined.tensors) < max_buffers and len(joined.parts) <= _MAX_PARTS:
                merged[place] = joined
                break
        else:
            place = len(merged)
            merged.append(kernel)
        written_at |= dict.fromkeys(kernel.writes, place)
        for tensor in kernel.tensors:
            touched_at.setdefault(tensor, []).append(place)
    needed = {*results, *(tensor for kernel in merged for tensor in kernel.reads)}
    needed.update(store.base for kernel in merged for store in kernel.stores if store.base)
    live = [tuple(store for store in kernel.stores if store.target.tensor in needed) for kernel in merged]
    return [
        kernel if own == kernel.stores else replace(kernel, stores=own)
        for kernel, own in zip(merged, live)
        if own
    ]


def _joined(first: Kernel, second: Kernel) -> Kernel | None:
    if first.axes != second.axes or any(store.base for store in (*first.stores, *second.stores)):
        return None
    shared = [load for load in second.loads if load.tensor in first.writes]
    values: dict[Expr, Expr] = {store.target: store.value for store in first.stores}
    if any(load not in values for load in shared) or (shared and second.reductions):
        return None
    if second.reductions and (_passes(first) != _passes(second) or _reads_crosswise(first, second)):
        return None
    if any(map(reuses_both_ways, second.reductions)):
        return None
    if not second.reductions and first.reductions and not shared:
        return None
    stores = second.replaced(values).stores if shared else second.stores
    if any(store.value.depth > MAX_DEPTH for store in stores):
        return None
    return Kernel(first.axes, first.stores + stores, first.label)


def _reads_crosswise(first: Kernel, second: Kernel) -> bool:
    """Whether one folds along rows and the other along columns, so that no vector would suit both."""

    def folds_along_rows(kernel: Kernel) -> set[bool]:
        return {
            stride(load, fold.over[-1]) == 1
            for fold in kernel.reductions
            for load in loads(fold.body)
            if fold.over[-1] in load.indices and load.indices >= fold.indices
        }

    along, across = map(folds_along_rows, (first, second))
    return bool(along and across) and along.isdisjoint(across)


def _passes(kernel: Kernel) -> set[object]:
    return {
        (reduction.indices, reduction.over, reuses_both_ways(reduction)) for reduction in kernel.reductions
    }
