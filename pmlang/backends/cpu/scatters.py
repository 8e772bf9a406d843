"""Sharing a scatter among threads: each share of its points gets its own copy of the target."""

from __future__ import annotations

from dataclasses import replace

from pmlang.backends.cpu.nests import is_inside
from pmlang.backends.cpu.tasks import keeps_apart
from pmlang.backends.kernel.form import Kernel, Store
from pmlang.ir import Index, Load, Reduce, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.primitives import identity

_SHARES = 32
_POINTS_PER_COPY = 16  # for each element of the target, so that the copies cost little
_FEWEST_POINTS = 1 << 16
_LINE = 256  # elements, so that no thread writes to a cache line that another has fetched ahead


def privatised(kernel: Kernel) -> list[Kernel] | None:
    """Kernels that do the same, if this one has many points that collide in a small target."""
    store, total = kernel.stores[0], points(kernel.axes)
    if len(kernel.stores) > 1 or kernel.reductions or total < _FEWEST_POINTS:
        return None
    if keeps_apart(store, kernel.axes[0]) or not is_inside(store.target):
        return None
    target, cut = store.target.tensor, kernel.axes[0]
    shares = min(_SHARES, total // (_POINTS_PER_COPY * target.size), cut.extent)
    if shares < 2:
        return None
    assert store.combine is not None
    size = ceil_div(target.size, _LINE) * _LINE
    copies = Tensor("\0shares", (shares * size,), target.dtype)
    every, element = Index(0, copies.size), Index(0, target.size)
    share = Index(kernel.unused_number(), shares)
    neutral = build.constant(identity(store.combine, target.dtype), target.dtype)
    clear = Kernel((every,), (Store(build.load(copies, [every]), neutral),))

    own, rest = (Index(cut.number, extent) for extent in divmod(cut.extent, shares))
    private = replace(store, target=Load(copies, (store.position + affine(share) * size,)))
    spread = Kernel(kernel.axes, (private,)).reindexed(
        {cut: affine(share) * own.extent + affine(own)}, {cut: (share, own)}
    )
    left_over = kernel.reindexed({cut: affine(rest) + shares * own.extent}, {cut: (rest,)})

    folded = Reduce(store.combine, (share,), Load(copies, (affine(share) * size + affine(element),)))
    gather = Kernel(
        (element,), (Store(build.load(target, [element]), folded, combine=store.combine, base=store.base),)
    )
    return [clear, spread, *[left_over] * bool(rest.extent), gather]
