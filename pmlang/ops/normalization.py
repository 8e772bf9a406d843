"""Normalizations. Variances are taken about the mean, so that large values don't cancel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from pmlang import lang as pm
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import as_axis, checked_size, element_count
from pmlang.lang.template import give_shape
from pmlang.ops.defining import (
    Operand,
    as_axes,
    per_channel,
    require_rank,
    result_indices,
    stretched,
    template,
)
from pmlang.ops.windows import IMAGE_AXES


def mean_over(along: Sequence[pm.index], value: Operand) -> Operand:
    return pm.sum(along, value) / element_count(tuple(k.extent for k in along))


def _moments(along: Sequence[pm.index], value: Operand) -> tuple[Operand, Operand, Operand]:
    """The mean, each value's distance from it, and the variance."""
    mean = mean_over(along, value)
    centred = value - mean
    return mean, centred, mean_over(along, pm.square(centred))


def channel_indices(x: Operand, out: Operand, *vectors: Operand) -> tuple[pm.index, ...]:
    """The indices of a result shaped like `x`, whose channels each have one value in each vector."""
    batch, channels, *image = require_rank(x, 2, None, IMAGE_AXES)
    channels = reduce(lambda count, vector: per_channel(vector, count), vectors, channels)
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
    # Measured from its first element, a constant channel has no error for 1 / sqrt(eps) to magnify.
    first = pm.var_index(x, [0, c, *[0] * len(places)])
    origin = pm.where(pm.abs(first) < float("inf"), first, 0)
    offset, centred, own_var = _moments([n, *places], x[at] - origin)
    own_mean = origin + offset
    out[at] = centred * (scale[c] / pm.sqrt(own_var + eps)) + b[c]
    if unbiased:
        count = element_count(tuple(k.extent for k in (n, *places)))
        own_var = own_var * count / (count - 1)
    for new, running, own in ((new_mean, mean, own_mean), (new_var, var, own_var)):
        give_shape(new, running.dims)
        new[c] = running[c] * momentum + own * (1 - momentum)


def _affine(value: Operand, at: Sequence[pm.index], x: Operand, scale: Operand, bias: Operand) -> Operand:
    value = value if scale is None else value * scale[stretched(at, x.dims, scale.dims)]
    return value if bias is None else value + bias[stretched(at, x.dims, bias.dims)]


@template
def layer_norm(
    x: Operand, scale: Operand, bias: Operand, out: Operand, axis: int = -1, eps: float = 1e-5
) -> None:
    """Zero mean and unit variance over the axes from `axis` on. `scale` and `bias` may be None."""
    at = result_indices(out, x.dims)
    _, centred, variance = _moments(at[as_axis(axis, len(at)) :], x[at])
    out[at] = _affine(centred * pm.rsqrt(variance + eps), at, x, scale, bias)


@template
def rms_norm(x: Operand, scale: Operand, out: Operand, axis: int = -1, eps: float = 1e-5) -> None:
    """Unit mean square over the axes from `axis` on. `scale` may be None."""
    at = result_indices(out, x.dims)
    power = mean_over(at[as_axis(axis, len(at)) :], pm.square(x[at]))
    out[at] = _affine(x[at] * pm.rsqrt(power + eps), at, x, scale, None)


@template
def moments(x: Operand, mean: Operand, inverse_std: Operand, axes: Any = (-1,), eps: float = 0.0) -> None:
    """The mean over `axes`, and 1 / sqrt(variance + eps). Those axes remain, with size 1."""
    at, reduced = pm.indices(*x.dims), as_axes(axes, len(x.dims))
    average, _, variance = _moments([at[k] for k in reduced], x[at])
    for out, value in ((mean, average), (inverse_std, pm.rsqrt(variance + eps))):
        give_shape(out, tuple(1 if k in reduced else size for k, size in enumerate(x.dims)))
        out[[0 if k in reduced else each for k, each in enumerate(at)]] = value


@template
def group_norm(
    x: Operand, scale: Operand, bias: Operand, out: Operand, groups: Size = 1, eps: float = 1e-5
) -> None:
    """Zero mean and unit variance in each group of channels, then each channel's scale and bias."""
    n, c, *places = at = channel_indices(x, out, scale, bias)
    with unlisted():
        width = checked_size(
            c.extent // groups, c.extent % groups < 1, "groups must divide the number of channels"
        )
    group, member = pm.indices(groups, width, names="gm")
    mean, _, variance = _moments([member, *places], x[n, group * width + member, places])
    own = n, c // width
    out[at] = (x[at] - mean[own]) * (pm.rsqrt(variance + eps)[own] * scale[c]) + bias[c]


@template
def lp_norm(x: Operand, out: Operand, axis: int = -1, p: int = 2) -> None:
    """x divided by its p-norm along `axis`. Zeros stay zeros."""
    at = result_indices(out, x.dims)
    along = at[as_axis(axis, len(at))]
    norm = (
        pm.sqrt(pm.sum(along, pm.square(x[at]))) if p == 2 else pm.sum(along, pm.abs(x[at]) ** p) ** (1 / p)
    )
    out[at] = x[at] / pm.where(pm.equal(norm, 0), 1, norm)


@template
def lrn(
    x: Operand, y: Operand, alpha: Operand, beta: Operand, bias: Operand, nsize: Size, before: Size = None
) -> None:
    """x / (bias + alpha / nsize * S) ** beta, where S sums x * x over channels within nsize // 2.

    `before` replaces that reach towards the lower channels.
    """
    n, c, *places = at = channel_indices(x, y)
    reach = nsize // 2
    before = reach if before is None else before
    (k,) = pm.indices(before + reach + 1, names="k")
    near = c + k - before
    energy = pm.sum(k, pm.square(pm.where((near >= 0) & (near < c.extent), x[n, near, places], 0)))
    y[at] = x[at] / (bias + alpha / nsize * energy) ** beta
