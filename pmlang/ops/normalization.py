"""Normalizations and softmax. Variances are taken about the mean, so that large values don't cancel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pmlang import lang as pm
from pmlang.lang.functions import cast_like, widened
from pmlang.lang.node import Size
from pmlang.lang.sizes import as_axis, element_count
from pmlang.lang.template import give_shape
from pmlang.ops.convolution import IMAGE_AXES
from pmlang.ops.defining import (
    Operand,
    as_axes,
    at_least,
    broadcast_at,
    extents_of,
    per_channel,
    per_group,
    reduced_place,
    require_rank,
    result_indices,
    template,
)
from pmlang.ops.reducing import log_of_sum, mean_over, p_norm
from pmlang.ops.symbolic import greatest, is_number


def _moments(along: Sequence[pm.index], value: Operand) -> tuple[Operand, Operand, Operand]:
    """The mean, each value's distance from it, and the variance, in a type that can hold them."""
    value = widened(value)
    mean = mean_over(along, value)
    centred = value - mean
    return mean, centred, mean_over(along, pm.square(centred))


def _origin(x: Operand, at: Sequence[pm.index], along: Sequence[pm.index]) -> Operand:
    """The first element along some indices. Measured from it, a constant has exactly its own mean.

    A batch norm would magnify any error in that by 1 / sqrt(eps).
    """
    reduced = set(along)
    first = widened(pm.var_index(x, [0 if position in reduced else position for position in at]))
    return pm.where(pm.abs(first) < math.inf, first, 0)


def channel_indices(x: Operand, out: Operand, *vectors: Operand | None) -> tuple[pm.index, ...]:
    """The indices of a result shaped like `x`, whose channels each have one value in each vector."""
    batch, channels, *image = require_rank(x, 2, None, IMAGE_AXES)
    for vector in vectors:
        channels = per_channel(vector, channels)
    return result_indices(out, (batch, channels, *image), "nc")


@template
def batch_norm(
    x: Operand,
    scale: Operand,
    b: Operand,
    mean: Operand,
    var: Operand,
    out: Operand,
    eps: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> None:
    """(x - mean) / sqrt(var + eps) * scale + b, with one of each for each channel."""
    at = channel_indices(x, out, scale, b, mean, var)
    c = at[1]
    out[at] = (x[at] - mean[c]) * (scale[c] / pm.sqrt(var[c] + eps)) + b[c]


@template
def batch_norm_training(
    x: Operand,
    scale: Operand,
    b: Operand,
    mean: Operand,
    var: Operand,
    out: Operand,
    new_mean: Operand,
    new_var: Operand,
    eps: float = 1e-5,
    momentum: float = 0.9,
    unbiased: bool = False,
) -> None:
    """Normalizes by the batch's own statistics, and moves the running ones towards them."""
    at = channel_indices(x, out, scale, b, mean, var)
    n, c, *places = at
    origin = _origin(x, at, [n, *places])
    offset, centred, batch_var = _moments([n, *places], x[at] - origin)
    batch_mean = origin + offset
    out[at] = cast_like(centred * (scale[c] / pm.sqrt(batch_var + eps)) + b[c], x, scale, b)
    if unbiased:
        count = element_count(extents_of((n, *places)))
        batch_var = batch_var * count / (count - 1)
    for new, running, moment in ((new_mean, mean, batch_mean), (new_var, var, batch_var)):
        give_shape(new, running.dims)
        new[c] = cast_like(running[c] * momentum + moment * (1 - momentum), x, running)


def _affine(value: Operand, at: Sequence[pm.index], x: Operand, scale: Operand, bias: Operand) -> Operand:
    """A normalized `x`, scaled and shifted, and in its own type again."""
    value = value if scale is None else value * broadcast_at(scale, at, x.dims)
    value = value if bias is None else value + broadcast_at(bias, at, x.dims)
    return cast_like(value, x, scale, bias)


@template
def layer_norm(
    x: Operand, scale: Operand | None, bias: Operand | None, out: Operand, axis: int = -1, eps: float = 1e-5
) -> None:
    """Zero mean and unit variance over the axes from `axis` on. `scale` and `bias` may be None."""
    at = result_indices(out, x.dims)
    _, centred, variance = _moments(at[as_axis(axis, len(at)) :], x[at])
    out[at] = _affine(centred * pm.rsqrt(variance + eps), at, x, scale, bias)


@template
def rms_norm(x: Operand, scale: Operand | None, out: Operand, axis: int = -1, eps: float = 1e-5) -> None:
    """Unit mean square over the axes from `axis` on. `scale` may be None."""
    at = result_indices(out, x.dims)
    value = widened(x[at])
    power = mean_over(at[as_axis(axis, len(at)) :], pm.square(value))
    out[at] = _affine(value * pm.rsqrt(power + eps), at, x, scale, None)


@template
def moments(x: Operand, mean: Operand, inverse_std: Operand, axes: Any = (-1,), eps: float = 0.0) -> None:
    """The mean over `axes`, and 1 / sqrt(variance + eps). Those axes remain, with size 1."""
    at, reduced = pm.indices(*x.dims), as_axes(axes, len(x.dims))
    average, _, variance = _moments([at[k] for k in reduced], x[at])
    for out, value in ((mean, average), (inverse_std, pm.rsqrt(variance + eps))):
        out[reduced_place(out, at, reduced)] = cast_like(value, x)


@template
def mean_and_variance(
    x: Operand, mean: Operand, variance: Operand, axes: Any = (-1,), correction: float = 0
) -> None:
    """Over `axes`, which remain with size 1. The variance divides by the count less `correction`."""
    at, reduced = pm.indices(*x.dims), as_axes(axes, len(x.dims))
    along = [at[k] for k in reduced]
    count = element_count(extents_of(along))
    origin = 0 if is_number(count, 0) else _origin(x, at, along)
    average = origin + mean_over(along, widened(x[at]) - origin)
    squares = pm.sum(along, pm.square(x[at] - average))
    for out, value in ((mean, average), (variance, squares / greatest(count - correction, 0))):
        out[reduced_place(out, at, reduced)] = cast_like(value, x)


@template
def group_norm(
    x: Operand, scale: Operand, bias: Operand, out: Operand, groups: Size = 1, eps: float = 1e-5
) -> None:
    """Zero mean and unit variance in each group of channels, then each channel's scale and bias."""
    n, c, *places = at = channel_indices(x, out, scale, bias)
    width = per_group(c.extent, groups, "channels")
    group, member = pm.indices(groups, width, names="gm")
    mean, _, variance = _moments([member, *places], x[n, group * width + member, places])
    place = n, c // width
    value = (x[at] - mean[place]) * (pm.rsqrt(variance + eps)[place] * scale[c]) + bias[c]
    out[at] = cast_like(value, x, scale, bias)


@template
def lp_norm(x: Operand, out: Operand, axis: int = -1, p: float = 2) -> None:
    """x divided by its p-norm along `axis`. Zeros stay zeros."""
    at = result_indices(out, x.dims)
    norm = p_norm([at[as_axis(axis, len(at))]], x[at], p)
    out[at] = cast_like(x[at] / pm.where(pm.equal(norm, 0), 1, norm), x)


@template
def lrn(
    x: Operand, y: Operand, alpha: Operand, beta: Operand, bias: Operand, nsize: Size, before: Size = None
) -> None:
    """x / (bias + alpha / nsize * S) ** beta, where S sums x * x over channels within nsize // 2.

    `before` replaces that reach towards the lower channels.
    """
    n, c, *places = at = channel_indices(x, y)
    reach = at_least(nsize, 1, "nsize") // 2
    before = reach if before is None else before
    (k,) = pm.indices(before + reach + 1, names="k")
    near = c + k - before
    neighbour = pm.where((near >= 0) & (near < c.extent), x[n, near, places], 0)
    energy = pm.sum(k, pm.square(widened(neighbour)))
    y[at] = cast_like(x[at] / (bias + alpha / nsize * energy) ** beta, x, alpha, beta, bias)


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
