"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from pmlang import lang as pm
from pmlang.lang.element_types import cast_like, widened
from pmlang.ops.checks import one_of
from pmlang.ops.defining import Operand, as_axes, assign, result_indices, template
from pmlang.ops.reducing import log_of_sum


@template
def relu(inp: Operand, out: Operand) -> None:
    """max(x, 0)."""
    assign(out, pm.maximum(inp, 0))


@template
def relu1d(inp: Operand, out: Operand) -> None:
    """`relu`, under the name that it has for vectors."""
    assign(out, pm.maximum(inp, 0))


@template
def leaky_relu(inp: Operand, out: Operand, alpha: Operand = 0.01) -> None:
    """x, times `alpha` where it is negative. `alpha` may be an array that broadcasts."""
    assign(out, pm.where(inp > 0, inp, inp * alpha))


@template
def gelu(inp: Operand, out: Operand, approximate: str = "none") -> None:
    """x times the normal distribution function at x. `approximate="tanh"` gives the tanh form."""
    if one_of(approximate, ("none", "tanh"), "gelu's approximate") == "tanh":
        odd: Operand = pm.tanh(math.sqrt(2 / math.pi) * (inp + 0.044715 * pm.square(inp) * inp))
    else:
        odd = pm.erf(inp * math.sqrt(0.5))
    assign(out, 0.5 * inp * (1 + odd))


def smooth_relu(x: Operand) -> Operand:
    return pm.where(x > 0, x, 0) + pm.log1p(pm.exp(pm.where(x > 0, -x, x)))


@template
def softplus(inp: Operand, out: Operand) -> None:
    """log(1 + exp(x)), without overflow."""
    assign(out, smooth_relu(inp))


@template
def silu(x: Operand, out: Operand) -> None:
    """x * sigmoid(x)."""
    assign(out, x * pm.sigmoid(x))


@template
def swiglu(gate: Operand, up: Operand, out: Operand) -> None:
    """silu(gate) * up."""
    assign(out, gate * pm.sigmoid(gate) * up)


@template
def dropout(x: Operand, y: Operand, ratio: float = 0.0) -> None:
    """Dropout at inference, which copies."""
    assign(y, x)


def _below_peak(data: Operand, at: tuple[pm.index, ...], axis: Any) -> tuple[list[pm.index], Operand]:
    """The indices of `axis`, and each element less the largest along them, which `exp` can't overflow on."""
    along = [at[k] for k in as_axes(axis, len(at))]
    value = widened(data[at])
    return along, value - pm.max(along, value)


def log_probabilities(data: Operand, at: tuple[pm.index, ...], axis: Any) -> Operand:
    along, gap = _below_peak(data, at, axis)
    return cast_like(gap - log_of_sum(along, pm.exp(gap)), data)


@template
def softmax(data: Operand, out: Operand, axis: Any = 0) -> None:
    """exp(x), scaled to sum to 1 along `axis`, which is an int or a tuple."""
    at = result_indices(out, data.dims)
    along, gap = _below_peak(data, at, axis)
    weight = pm.exp(cast_like(gap, data))
    out[at] = weight / pm.sum(along, weight)


@template
def log_softmax(data: Operand, out: Operand, axis: Any = 0) -> None:
    """The logarithm of `softmax`."""
    at = result_indices(out, data.dims)
    out[at] = log_probabilities(data, at, axis)
