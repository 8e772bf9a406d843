"""Pooling and upsampling, over the sites that are present."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.element_types import cast_like, lowest_of, widened
from pmlang.lang.host_steps import host_size, host_step
from pmlang.lang.node import Node
from pmlang.lang.scope import user_source
from pmlang.ops.checks import one_of
from pmlang.ops.defining import result_indices
from pmlang.ops.sparse import steps
from pmlang.ops.sparse.calls import recorded
from pmlang.ops.sparse.geometry import Geometry, as_triple
from pmlang.ops.sparse.tensors import SparseTensor, present, result_of, support_of

_MODES = ("sum", "avg", "max")


def _divided(total: Node, count: Node) -> Node:
    """`total / count`, and 0 for a count of 0."""
    return total / pm.where(count > 0, count, 1)


class sparse_pool(pm.Template):
    """Combines the rows that each row of a table lists."""

    def define_graph(self, x: Node, table: Node, out: Any, mode: str = "sum") -> None:
        r, c = result_indices(out, (table.dims[0], x.dims[1]), "rc")
        (t,) = pm.indices(table.dims[1], names="t")
        row = table[r, t]
        value = present(row, x[row, c], lowest_of(x) if mode == "max" else 0)
        if mode == "avg":
            mean = _divided(pm.sum(t, widened(value)), pm.sum(t, pm.cast("float32", row >= 0)))
            out[r, c] = cast_like(mean, x)
        else:
            out[r, c] = pm.max(t, value) if mode == "max" else pm.sum(t, value)


class sparse_batch_pool(pm.Template):
    """The sum or the maximum of the rows that each column of a table lists."""

    def define_graph(self, x: Node, table: Node, out: Any, mode: str = "sum") -> None:
        b, c = result_indices(out, (table.dims[1], x.dims[1]), "bc")
        (j,) = pm.indices(table.dims[0], names="j")
        value = present(table[j, b], x[table[j, b], c], -math.inf if mode == "max" else 0)
        if mode != "max":
            out[b, c] = pm.sum(j, value)
            return
        # The gradient flows through differences that are 0. Finding the winner would need a row's number.
        peak = pm.stop_gradient(pm.max(j, value))
        gap = value - peak
        is_peak = pm.equal(gap, 0)
        zero = _divided(pm.sum(j, pm.where(is_peak, gap, 0)), pm.sum(j, pm.cast("float32", is_peak)))
        out[b, c] = cast_like(peak + zero, x)


class sparse_mean(pm.Template):
    """Each row of sums of the features `x`, divided by its count."""

    def define_graph(self, sums: Node, counts: Node, x: Node, out: Any) -> None:
        r, c = result_indices(out, sums.dims, "rc")
        out[r, c] = cast_like(_divided(sums[r, c], pm.cast("float32", counts[r])), x)


class sparse_upsample(pm.Template):
    """The mean of the coarse rows that reach each fine one, weighted by tap if `shares` is given."""

    def define_graph(self, x: Node, tables: Any, shares: Any, out: Any) -> None:
        table, taps = tables
        r, c = result_indices(out, (table.dims[0], x.dims[1]), "rc")
        (m,) = pm.indices(table.dims[1], names="m")
        row = table[r, m]
        share = pm.cast("float32", row >= 0) if shares is None else present(row, shares[taps[r, m]])
        out[r, c] = cast_like(_divided(pm.sum(m, present(row, x[row, c]) * share), pm.sum(m, share)), x)


@recorded
def pool3d(
    x: SparseTensor,
    mode: str = "max",
    *,
    kernel_size: Any = 2,
    stride: Any = 2,
    padding: Any = 0,
    dilation: Any = 1,
) -> SparseTensor:
    """The "sum", "avg" or "max" of the inputs in each window, at the sites that `conv3d` would give."""
    geometry, source = Geometry.of(kernel_size, stride, padding, dilation), support_of(x)
    support = source.coarser(geometry)
    table = source.windows(support, geometry)
    return SparseTensor(
        support, result_of(sparse_pool, x.features, table, mode=one_of(mode, _MODES, "the mode"))
    )


@recorded
def global_pool(x: SparseTensor, mode: str = "avg", batch_size: int | None = None) -> Node:
    """The "sum", "avg" or "max" of each batch's rows, as a matrix (batches, channels).

    Without `batch_size`, it is the declared one, or else one more than the greatest batch number.
    """
    support, mode = support_of(x), one_of(mode, _MODES, "the mode")
    if batch_size is None or batch_size == -1:
        batch_size = support.extent[0] if support.extent else None
    elif not isinstance(batch_size, int | np.integer) or batch_size < 0:
        raise GraphError(f"the batch size must be a whole number or None, not {batch_size!r}", user_source())
    batches = host_size(steps.batch_count, support.sites) if batch_size is None else batch_size
    sizes = host_step(steps.batch_sizes, support.sites, batches, mode != "max", shape=(batches,))
    # In two stages, so that one long batch among many short ones costs no more than its rows.
    count, longest = host_size(steps.chunk_count, sizes), host_size(steps.most_chunks, sizes)
    chunks = host_step(steps.chunk_table, support.sites, sizes, shape=(count, steps.CHUNK))
    lists = host_step(steps.batch_table, sizes, shape=(longest, batches))
    fold = "max" if mode == "max" else "sum"
    partial = result_of(sparse_pool, widened(x.features) if mode == "avg" else x.features, chunks, mode=fold)
    pooled = result_of(sparse_batch_pool, partial, lists, mode=fold)
    return result_of(sparse_mean, pooled, sizes, x.features) if mode == "avg" else pooled


def _upsampled(x: SparseTensor, target: SparseTensor | None, geometry: Geometry, shares: Any) -> SparseTensor:
    source = support_of(x)
    support = source.finer(geometry) if target is None else support_of(target, source.finer_stride(geometry))
    tables = support.spread(source, geometry)
    return SparseTensor(support, result_of(sparse_upsample, x.features, tables, shares))


@recorded
def pool_transpose3d(
    x: SparseTensor,
    target: SparseTensor | None = None,
    *,
    kernel_size: Any = 2,
    stride: Any = 2,
    padding: Any = 0,
    dilation: Any = 1,
) -> SparseTensor:
    """The mean of the inputs whose windows cover each site of `target`, or else each covered site."""
    return _upsampled(x, target, Geometry.of(kernel_size, stride, padding, dilation), None)


@recorded
def trilinear_upsample3d(
    x: SparseTensor, target: SparseTensor | None = None, *, stride: Any = 2
) -> SparseTensor:
    """Linear interpolation among the inputs that are present, at the sites of `target` or all in reach."""
    strides = as_triple(stride, "stride")
    geometry = Geometry.of([2 * s - 1 for s in strides], strides, [s - 1 for s in strides])
    a, b, c = (s - np.abs(np.arange(1 - s, s)) for s in strides)  # whole numbers: only their ratios count
    shares = (a[:, None, None] * b[:, None] * c).astype(np.float32).reshape(-1)
    return _upsampled(x, target, geometry, pm.variable(shares) if shares.size > 1 else None)
