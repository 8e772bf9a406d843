"""From points to voxels, and back."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.element_types import cast_like, widened
from pmlang.lang.host_steps import host_size, host_step
from pmlang.lang.node import Node, Size
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_tuple, same_size
from pmlang.ops.checks import one_of, require_rank
from pmlang.ops.defining import Operand, result_indices
from pmlang.ops.sparse import steps
from pmlang.ops.sparse.calls import recorded
from pmlang.ops.sparse.geometry import as_triple
from pmlang.ops.sparse.joins import sparse_reindex
from pmlang.ops.sparse.pooling import sparse_mean
from pmlang.ops.sparse.supports import Support, parts_of
from pmlang.ops.sparse.tensors import (
    SparseTensor,
    as_dense,
    as_matrix,
    first_rows,
    present,
    result_of,
    support_of,
)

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
    return host_step(steps.given_points, points, batches, active, rows, grid, points.name), rows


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
    support = Support.of(host_step(steps.voxel_sites, located), as_triple(stride, "stride"))
    shape = (host_size(steps.point_count, located),)
    members, homes = parts_of(host_step(steps.voxel_members, located, support.sites), shape, shape)
    is_sum = one_of(reduction, ("sum", "mean"), "the reduction") == "sum"
    terms = features if is_sum else widened(features)
    sums = first_rows(support, result_of(sparse_voxelize, terms, members, homes, voxels=support.rows))
    if is_sum:
        return sums
    counts = host_step(steps.voxel_counts, homes, support.sites, shape=(support.rows,))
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
        table = host_step(steps.voxel_table, located, sites, 0.5, 1, shape=(rows, 1))
        return result_of(sparse_reindex, voxels.features, table)
    table = host_step(steps.voxel_table, located, sites, 0.0, 2, shape=(rows, 8))
    weights = host_step(steps.corner_weights, located, shape=(rows, 8))
    return result_of(sparse_blend, voxels.features, table, weights)
