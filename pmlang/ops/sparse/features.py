"""Operators on rows of features: on each row alone, and on two tensors' rows matched by coordinates.

The former return a sparse tensor if given one, and an array if given an array.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from pmlang import lang as pm
from pmlang.errors import ShapeError
from pmlang.lang.host import host_step
from pmlang.lang.node import Node
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.ops import elementwise, normalization
from pmlang.ops.defining import Operand, assign, one_of, per_channel, require_rank, result_indices
from pmlang.ops.linear import gemm
from pmlang.ops.rearranging import concat
from pmlang.ops.sparse import coordinates
from pmlang.ops.sparse.convolution import PackedWeight
from pmlang.ops.sparse.coordinates import POINTWISE
from pmlang.ops.sparse.tensors import (
    SparseTensor,
    Support,
    as_dense,
    as_matrix,
    gathered,
    present,
    recorded,
    result_of,
    support_of,
)

_APPROXIMATIONS = ("none", "precise", "tanh", "fast")
_FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    "relu": lambda x: result_of(elementwise.relu, x),
    "sigmoid": pm.sigmoid,
    "tanh": pm.tanh,
    "silu": lambda x: result_of(elementwise.silu, x),
    "exp": pm.exp,
    "round": pm.round,
}


def _on_features(formula: Callable[..., Node]) -> Callable[..., Any]:
    formula = recorded(formula)

    @functools.wraps(formula)
    def apply(x: Operand, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, SparseTensor):
            return x.with_features(formula(x.features, *args, **kwargs))
        return formula(as_dense(x), *args, **kwargs)

    return apply


def _vector(operand: Operand, x: Node) -> Node | None:
    """One value for each channel of `x`, or None."""
    if operand is None:
        return None
    vector = as_dense(operand)
    per_channel(vector, require_rank(x, 1, None, "(..., channels)")[-1])
    return vector


@_on_features
def linear(x: Node, weight: Operand, bias: Operand = None) -> Node:
    """x @ weight.T + bias."""
    channels = require_rank(x, 1, None, "(..., channels)")[-1]
    if isinstance(weight, PackedWeight):
        if weight.size != (1, 1, 1):
            raise ShapeError(f"linear takes a matrix, not a kernel of size {weight.size}", user_source())
        weight = weight.decoded(channels, is_matrix=True)
    weight, bias = as_dense(weight), None if bias is None else as_dense(bias)
    per_channel(bias, require_rank(weight, 2, 2, "(out, in)")[0])
    return result_of(gemm, x, weight, bias, transB=True)


@_on_features
def activation(
    x: Node,
    kind: str,
    *,
    approximate: str = "none",
    alpha: float = 0.01,
    beta: float = 1.0,
    threshold: float = 20.0,
) -> Node:
    """One of relu, sigmoid, tanh, silu, exp, round, leaky_relu (`alpha`), softplus and gelu."""
    match one_of(kind, [*_FUNCTIONS, "leaky_relu", "softplus", "gelu"], "the activation"):
        case "leaky_relu":
            return result_of(elementwise.leaky_relu, x, alpha=alpha)
        case "softplus":
            value: Node = pm.where(beta * x > threshold, x, result_of(elementwise.softplus, beta * x) / beta)
        case "gelu" if one_of(approximate, _APPROXIMATIONS, "the approximation") == "fast":
            value = x * pm.sigmoid(1.702 * x)
        case "gelu":
            return result_of(elementwise.gelu, x, approximate="tanh" if approximate == "tanh" else "none")
        case _:
            value = _FUNCTIONS[kind](x)
    assign(out := pm.temp(), value)
    return out.latest


@_on_features
def layer_norm(x: Node, scale: Operand = None, bias: Operand = None, *, eps: float = 1e-5) -> Node:
    """Zero mean and unit variance over the channels."""
    return result_of(normalization.layer_norm, x, _vector(scale, x), _vector(bias, x), eps=eps)


@_on_features
def rms_norm(x: Node, scale: Operand = None, *, eps: float = 1e-6) -> Node:
    """Unit mean square over the channels."""
    return result_of(normalization.rms_norm, x, _vector(scale, x), eps=eps)


@_on_features
def batch_norm(
    x: Node, scale: Operand, bias: Operand, mean: Operand, var: Operand, *, eps: float = 1e-5
) -> Node:
    """Normalization by stored statistics."""
    require_rank(x, 2, 2, "(rows, channels)")
    return result_of(normalization.batch_norm, x, *map(as_dense, (scale, bias, mean, var)), eps=eps)


@_on_features
def softmax(x: Node) -> Node:
    """Softmax over the channels."""
    return result_of(normalization.softmax, x, axis=-1)


@recorded
def embedding_lookup(indices: Operand, weight: Operand) -> Node:
    """The rows of `weight` that an array of integers picks."""
    return gathered(as_matrix(weight), as_dense(indices))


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
        return Support.of(
            host_step(coordinates.joined_sites, left.sites, right.sites, join), left.stride, extent
        )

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
