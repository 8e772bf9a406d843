"""Pooling and upsampling over the sites that are present, and going between points and voxels."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.functions import cast_like, lowest_of, widened
from pmlang.lang.host import host_size, host_step
from pmlang.lang.node import Node, Size
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_tuple, same_size
from pmlang.ops.defining import Operand, one_of, require_rank, result_indices
from pmlang.ops.sparse import coordinates
from pmlang.ops.sparse.coordinates import Geometry, as_triple
from pmlang.ops.sparse.features import sparse_reindex
from pmlang.ops.sparse.tensors import (
    SparseTensor,
    Support,
    as_dense,
    as_matrix,
    first_rows,
    parts_of,
    present,
    recorded,
    result_of,
    support_of,
)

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
    batches = host_size(coordinates.batch_count, support.sites) if batch_size is None else batch_size
    sizes = host_step(coordinates.batch_sizes, support.sites, batches, mode != "max", shape=(batches,))
    # In two stages, so that one long batch among many short ones costs no more than its rows.
    count, longest = host_size(coordinates.chunk_count, sizes), host_size(coordinates.most_chunks, sizes)
    chunks = host_step(coordinates.chunk_table, support.sites, sizes, shape=(count, coordinates.CHUNK))
    lists = host_step(coordinates.batch_table, sizes, shape=(longest, batches))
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


_LARGEST = float(np.finfo(np.float32).max)


class sparse_voxelize(pm.Template):
    """Adds the features of some points to their voxels."""

    def define_graph(self, x: Node, members: Node, homes: Node, out: Any, voxels: Size = 0) -> None:
        out.set_shape((voxels, x.dims[1]))
        p, c = pm.indices(members.dims[0], x.dims[1], names="pc")
        pm.scatter_add(out, [homes[p], c], x[members[p], c])


class sparse_blend(pm.Template):
    """The weighted sum of the rows that each row of a table lists."""

    def define_graph(self, x: Node, table: Node, weights: Node, out: Any) -> None:
        p, c = result_indices(out, (table.dims[0], x.dims[1]), "pc")
        (t,) = pm.indices(table.dims[1], names="t")
        out[p, c] = cast_like(pm.sum(t, present(table[p, t], x[table[p, t], c]) * weights[p, t]), x)


def _as_lengths(value: Any, what: str, above: float) -> tuple[float, ...]:
    values = as_tuple(value)
    if len(values) not in (1, 3) or not all(
        isinstance(value, numbers.Real) and above < float(value) < _LARGEST for value in values
    ):
        kind = "positive" if above == 0 else "finite"
        raise GraphError(f"the {what} must be one or three {kind} numbers, not {value!r}", user_source())
    return tuple(map(float, values)) * (3 // len(values))


def _located(
    points: Operand, batches: Operand, active: Operand, size: Any, origin: Any, features: Node | None = None
) -> tuple[Node, Size]:
    """The step that places some points on a grid, and their number."""
    points, batches = as_dense(points), None if batches is None else as_dense(batches)
    rows, _ = require_rank(points, 2, 2, "(rows, 3)")
    if batches is not None:
        require_rank(batches, 1, 1, "(rows,)")
    for other in filter(None, (batches, features)):
        rows = same_size(rows, other.dims[0], f"the rows of '{points.name}' and of '{other.name}'")
    grid = _as_lengths(size, "voxel size", 0), _as_lengths(origin, "origin", -_LARGEST)
    return host_step(coordinates.given_points, points, batches, active, rows, grid, points.name), rows


@recorded
def voxelize(
    points: Operand,
    features: Operand,
    batch_indices: Operand = None,
    active_rows: Operand = None,
    *,
    voxel_size: Any = 1.0,
    origin: Any = 0.0,
    reduction: str = "mean",
    stride: Any = 1,
) -> SparseTensor:
    """The "sum" or "mean" of the features of the points in each voxel. `stride` only labels the result."""
    features = as_matrix(features)
    located, _ = _located(points, batch_indices, active_rows, voxel_size, origin, features)
    support = Support.of(host_step(coordinates.voxel_sites, located), as_triple(stride, "stride"))
    shape = (host_size(coordinates.point_count, located),)
    members, homes = parts_of(host_step(coordinates.voxel_members, located, support.sites), shape, shape)
    is_sum = one_of(reduction, ("sum", "mean"), "the reduction") == "sum"
    terms = features if is_sum else widened(features)
    sums = first_rows(support, result_of(sparse_voxelize, terms, members, homes, voxels=support.rows))
    if is_sum:
        return sums
    counts = host_step(coordinates.voxel_counts, homes, support.sites, shape=(support.rows,))
    return SparseTensor(support, result_of(sparse_mean, sums.features, counts, features))


@recorded
def devoxelize(
    points: Operand,
    voxels: SparseTensor,
    batch_indices: Operand = None,
    active_rows: Operand = None,
    *,
    voxel_size: Any = 1.0,
    origin: Any = 0.0,
    interpolation: str = "nearest",
) -> Node:
    """For each point, the "nearest" voxel's features or a "linear" blend of eight. Absent ones are zero."""
    sites = support_of(voxels).sites
    located, rows = _located(points, batch_indices, active_rows, voxel_size, origin)
    if one_of(interpolation, ("nearest", "linear"), "the interpolation") == "nearest":
        table = host_step(coordinates.voxel_table, located, sites, 0.5, 1, shape=(rows, 1))
        return result_of(sparse_reindex, voxels.features, table)
    table = host_step(coordinates.voxel_table, located, sites, 0.0, 2, shape=(rows, 8))
    weights = host_step(coordinates.corner_weights, located, shape=(rows, 8))
    return result_of(sparse_blend, voxels.features, table, weights)
