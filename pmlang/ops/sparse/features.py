"""Operators on each row of features. Given a sparse tensor they return one, and given an array, an array."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pmlang import lang as pm
from pmlang.errors import ShapeError
from pmlang.lang.node import Node
from pmlang.lang.scope import user_source
from pmlang.ops import activations, normalization
from pmlang.ops.checks import one_of, per_channel, require_rank
from pmlang.ops.defining import Operand, assign, result_indices
from pmlang.ops.linear import gemm
from pmlang.ops.sparse.calls import recorded
from pmlang.ops.sparse.tensors import SparseTensor, as_dense, result_of
from pmlang.ops.sparse.weights import PackedWeight

_FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    "relu": lambda x: result_of(activations.relu, x),
    "sigmoid": pm.sigmoid,
    "tanh": pm.tanh,
    "silu": lambda x: result_of(activations.silu, x),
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
            return result_of(activations.leaky_relu, x, alpha=alpha)
        case "softplus":
            value: Node = pm.where(beta * x > threshold, x, result_of(activations.softplus, beta * x) / beta)
        case "gelu" if (
            one_of(approximate, ("none", "precise", "tanh", "fast"), "the approximation") == "fast"
        ):
            value = x * pm.sigmoid(1.702 * x)
        case "gelu":
            return result_of(activations.gelu, x, approximate="tanh" if approximate == "tanh" else "none")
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
    return result_of(activations.softmax, x, axis=-1)


@recorded
def embedding_lookup(indices: Operand, weight: Operand) -> Node:
    """The rows of `weight` that an array of integers picks."""
    indices, weight, out = as_dense(indices), as_dense(weight), pm.temp()
    _, channels = require_rank(weight, 2, 2, "(rows, channels)")
    *places, c = at = result_indices(out, (*indices.dims, channels))
    out[at] = weight[indices[places], c]
    return out.latest
