"""Operators that match the rows of two tensors by their coordinates."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from pmlang import lang as pm
from pmlang.lang.host_steps import host_step
from pmlang.lang.node import Node
from pmlang.lang.sizes import same_size
from pmlang.ops.checks import one_of
from pmlang.ops.defining import result_indices
from pmlang.ops.rearranging import concat
from pmlang.ops.sparse import steps
from pmlang.ops.sparse.calls import recorded
from pmlang.ops.sparse.geometry import POINTWISE
from pmlang.ops.sparse.supports import Support
from pmlang.ops.sparse.tensors import SparseTensor, present, result_of, support_of

_OPERATORS: dict[str, Callable[[Any, Any], Node]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": pm.maximum,
    "minimum": pm.minimum,
}


class sparse_reindex(pm.Template):
    """The rows that a table of one column lists."""

    def define_graph(self, x: Node, table: Node, out: Any, fill: Any = 0) -> None:
        r, c = result_indices(out, (table.dims[0], x.dims[1]), "rc")
        out[r, c] = present(table[r, 0], x[table[r, 0], c], fill)


class sparse_binary(pm.Template):
    """An operator on two matrices whose rows match."""

    def define_graph(self, a: Node, b: Node, out: Any, op: str = "add") -> None:
        channels = same_size(a.dims[1], b.dims[1], f"the channels of the two operands of '{op}'")
        r, c = result_indices(out, (a.dims[0], channels), "rc")
        out[r, c] = _OPERATORS[op](a[r, c], b[r, c])


def _joined(a: SparseTensor, b: SparseTensor, join: str) -> Support:
    left, right = support_of(a), support_of(b, a.stride)
    if one_of(join, ("inner", "outer", "left", "right"), "the join") == "right":
        return right
    if join == "left" or left is right:
        return left

    def make() -> Support:
        extent = tuple(map(max, left.extent, right.extent)) if left.extent and right.extent else None
        return Support.of(host_step(steps.joined_sites, left.sites, right.sites, join), left.stride, extent)

    return left.derived((join, right), make)


def _on(support: Support, x: SparseTensor, fill: float) -> Node:
    if x.support is support:
        return x.features
    return result_of(sparse_reindex, x.features, x.support.windows(support, POINTWISE), fill=fill)


@recorded
def reindex(x: SparseTensor, target: SparseTensor, fill: float = 0) -> SparseTensor:
    """The features of `x` at the sites of `target`, and `fill` where it has none."""
    support = support_of(target, support_of(x).stride)
    return SparseTensor(support, _on(support, x, fill))


@recorded
def binary(
    a: SparseTensor,
    b: SparseTensor,
    op: str,
    join: str | None = None,
    lhs_fill: float = 0,
    rhs_fill: float = 0,
) -> SparseTensor:
    """Add, sub, mul, maximum or minimum. The join is "outer" for the first two, and else "inner"."""
    op = one_of(op, _OPERATORS, "the operator")
    support = _joined(a, b, join or ("outer" if op in ("add", "sub") else "inner"))
    operands = _on(support, a, lhs_fill), _on(support, b, rhs_fill)
    return SparseTensor(support, result_of(sparse_binary, *operands, op=op))


@recorded
def cat(a: SparseTensor, b: SparseTensor, join: str = "inner") -> SparseTensor:
    """The channels of `a`, then those of `b`, with zeros for a side that lacks a site."""
    support = _joined(a, b, join)
    return SparseTensor(support, result_of(concat, _on(support, a, 0), _on(support, b, 0), axis=1))
