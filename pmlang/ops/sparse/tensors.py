"""Sparse tensors as a graph holds them: a support, which host steps work out, and a matrix of features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError, ShapeError
from pmlang.lang.host_steps import host_size, host_step
from pmlang.lang.node import Node, Size
from pmlang.lang.printer import mention
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_tuple, same_size
from pmlang.ops.checks import require_rank
from pmlang.ops.defining import Operand, as_node, assign, result_indices
from pmlang.ops.sparse import steps
from pmlang.ops.sparse.calls import recorded
from pmlang.ops.sparse.geometry import Triple, as_triple
from pmlang.ops.sparse.supports import Support


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """`features[r]` belongs to the site `coords[r]`, which is (batch, x, y, z). Every row is a real one."""

    support: Support
    features: Node

    def __repr__(self) -> str:
        return f"<sparse tensor of stride {self.stride}, whose .features is {mention(self.features)}>"

    @property
    def coords(self) -> Node:
        return self.support.coords

    @property
    def rows(self) -> Size:
        return self.support.rows

    @property
    def channels(self) -> Size:
        return self.features.dims[1]

    @property
    def stride(self) -> Triple:
        return self.support.stride

    @property
    def description(self) -> dict[str, Any]:
        return {"sites": self.support.sites, "extent": self.support.extent, "features": self.features}

    @recorded
    def with_features(self, features: Operand) -> SparseTensor:
        """Other features on the same support: a matrix, or an expression over (row, channel)."""
        features = as_matrix(features)
        if features.domain and features.dims[1] is self.rows and features.dims[0] is not self.rows:
            raise ShapeError("the row's index must come first in an expression for features", user_source())
        rows = same_size(self.rows, features.dims[0], "the numbers of sites and of rows of features")
        if rows is not self.rows or features.domain:
            out = pm.temp(shape=(self.rows, features.dims[1]))
            r, c = pm.indices(rows, features.dims[1], names="rc")
            out[r, c] = features[r, c]
            features = out.latest
        return SparseTensor(self.support, features)


def as_dense(operand: Operand) -> Node:
    if isinstance(operand, SparseTensor):
        raise GraphError("expected an array, not a sparse tensor: take its .features", user_source())
    return as_node(operand)


def as_matrix(operand: Operand) -> Node:
    node = as_dense(operand)
    require_rank(node, 2, 2, "(rows, channels)")
    return node


def support_of(x: SparseTensor, stride: Triple | None = None) -> Support:
    """A tensor's support, which must have `stride` if that is given."""
    if not isinstance(x, SparseTensor):
        message = f"expected a sparse tensor, from pm.sparse.tensor or pm.sparse.input, not {x!r}"
        raise GraphError(message, user_source())
    if stride is not None and x.stride != stride:
        raise ShapeError(f"expected a sparse tensor of stride {stride}, not {x.stride}", user_source())
    return x.support


def result_of(layer: Callable[..., Any], *operands: Any, **settings: Any) -> Node:
    """What a template writes to its last operand."""
    out = pm.temp()
    layer(*operands, out, **settings)
    return out.latest


def present(row: Node, value: Operand, otherwise: Operand = 0) -> Node:
    """`value`, which may be read at `row`, unless a table has -1 there."""
    return pm.where(row >= 0, value, otherwise)


@recorded
def tensor(
    coords: Operand, features: Operand, active: Operand = None, stride: Any = 1, spatial_range: Any = None
) -> SparseTensor:
    """A sparse tensor from integer coordinates (rows, 4) and features (rows, channels).

    With `active`, only that many rows are real. `spatial_range` declares (batches, X, Y, Z).
    """
    coords, features = as_dense(coords), as_matrix(features)
    rows, _ = require_rank(coords, 2, 2, "(rows, 4)")
    rows = same_size(rows, features.dims[0], f"the rows of '{coords.name}' and of '{features.name}'")
    extent = None if spatial_range is None else as_tuple(spatial_range)
    if extent is not None:
        if len(extent) != 4 or not all(isinstance(n, int | np.integer) and n >= 0 for n in extent):
            message = f"the spatial range must be four whole numbers, (batches, X, Y, Z), not {extent}"
            raise GraphError(message, user_source())
        extent = tuple(map(int, extent))
    sites = host_step(steps.given_sites, coords, active, rows, extent, coords.name)
    count = rows if active is None else host_size(steps.site_count, sites)
    support = Support(sites, count, as_triple(stride, "stride"), extent, is_sorted=False)
    if active is None:
        return SparseTensor(support, features).with_features(features)
    return first_rows(support, features)


def gathered(features: Node, rows: Node) -> Node:
    """The rows that a vector lists."""
    out = pm.temp()
    r, c = result_indices(out, (rows.dims[0], features.dims[1]), "rc")
    out[r, c] = features[rows[r], c]
    return out.latest


def first_rows(support: Support, features: Node) -> SparseTensor:
    """As many rows as there are sites. They are gathered, so padding never exposes any other row."""
    rows = host_step(steps.site_rows, support.sites, shape=(support.rows,))
    return SparseTensor(support, gathered(features, rows))


def input(
    name: str,
    channels: Size,
    stride: Any = 1,
    spatial_range: Any = None,
    dtype: Any = None,
    spare_rows: bool = False,
) -> SparseTensor:
    """Declare the inputs NAME.coords and NAME.features and, with `spare_rows`, NAME.active."""
    rows = pm.parameter(f"{name}.rows")
    coords = pm.input(f"{name}.coords", (rows, 4), dtype="int32")
    features = pm.input(f"{name}.features", (rows, channels), dtype=dtype)
    active = pm.input(f"{name}.active", (1,), dtype="int32") if spare_rows else None
    return tensor(coords, features, active, stride, spatial_range)


@recorded
def output(name: str, x: SparseTensor) -> tuple[Node, ...]:
    """Declare the outputs NAME.coords, NAME.features and NAME.active."""
    assign(coords := pm.output(f"{name}.coords", dtype="int32"), support_of(x).coords)
    assign(features := pm.output(f"{name}.features"), x.features)
    (active := pm.output(f"{name}.active", (1,), dtype="int32")).write(x.rows)
    return coords.latest, features.latest, active.latest
