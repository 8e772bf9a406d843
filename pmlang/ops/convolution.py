"""Convolutions of any rank. Images are (batch, channels, *positions)."""

from __future__ import annotations

from typing import Any

from pmlang import lang as pm
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import checked_size, same_size
from pmlang.ops.defining import (
    Operand,
    all_of,
    guarded,
    is_number,
    per_channel,
    require_rank,
    result_indices,
    scaled,
    shifted,
    template,
)
from pmlang.ops.windows import IMAGE_AXES, per_axis, slides, spatial_names, window


def _per_group(count: Size, groups: Size, what: str) -> Size:
    if is_number(groups, 1):
        return count
    with unlisted():
        groups = checked_size(groups, groups >= 1, "groups must be at least 1")
        return checked_size(count // groups, count % groups < 1, f"groups must divide the number of {what}")


def _convolve(
    data: Operand, w: Operand, bias: Operand, out: Operand, stride: Any, pad: Any, dilation: Any, groups: Size
) -> None:
    batch, channels, *image = require_rank(data, 3, None, IMAGE_AXES)
    rank = len(data.dims)
    filters, depth, *kernel = require_rank(w, rank, rank, "(filters, channels, *taps)")
    what = f"the channels per group in '{data.name}' and in '{w.name}'"
    depth = same_size(depth, _per_group(channels, groups, "channels"), what)
    filters = filters if bias is None else per_channel(bias, filters)
    axes = slides(tuple(image), kernel, stride, pad, dilation)
    shape = (batch, filters, *(axis.steps for axis in axes))
    n, o, *steps = result_indices(out, shape, ["n", "oc", *spatial_names(rank - 2)])
    c, *taps = pm.indices(depth, *kernel, names=["ic", *spatial_names(rank - 2, "k")])
    channel = c if is_number(groups, 1) else o // _per_group(filters, groups, "filters") * depth + c
    at, inside = window(axes, steps, taps)
    total = pm.sum([c, *taps], guarded(inside, data[n, channel, at], 0) * w[o, c, taps])
    out[n, o, steps] = total if bias is None else total + bias[o]


@template
def conv(
    data: Operand,
    w: Operand,
    out: Operand,
    stride: Any = 1,
    pad: Any = 0,
    dilation: Any = 1,
    groups: Size = 1,
) -> None:
    """Cross-correlation with zero padding. `w` is (filters, channels / groups, *taps)."""
    _convolve(data, w, None, out, stride, pad, dilation, groups)


@template
def conv_bias(
    data: Operand,
    w: Operand,
    bias: Operand,
    out: Operand,
    stride: Any = 1,
    pad: Any = 0,
    dilation: Any = 1,
    groups: Size = 1,
) -> None:
    """`conv`, plus one bias for each filter."""
    _convolve(data, w, bias, out, stride, pad, dilation, groups)


@template
def depthwise_conv(
    data: Operand,
    w: Operand,
    out: Operand,
    stride: Any = 1,
    pad: Any = 0,
    groups: Size = 1,
    dilation: Any = 1,
) -> None:
    """`conv` with each channel in a group of its own, whatever `groups` says."""
    _convolve(data, w, None, out, stride, pad, dilation, require_rank(data, 3, None, IMAGE_AXES)[1])


@template
def depthwise_conv_bias(
    data: Operand,
    w: Operand,
    bias: Operand,
    out: Operand,
    stride: Any = 1,
    pad: Any = 0,
    groups: Size = 1,
    dilation: Any = 1,
) -> None:
    """`depthwise_conv`, plus one bias for each filter."""
    _convolve(data, w, bias, out, stride, pad, dilation, require_rank(data, 3, None, IMAGE_AXES)[1])


@template
def bias_add(data: Operand, bias: Operand, out: Operand) -> None:
    """Adds one value to each channel."""
    batch, channels, *image = require_rank(data, 2, None, IMAGE_AXES)
    at = result_indices(out, (batch, per_channel(bias, channels), *image), "nc")
    out[at] = data[at] + bias[at[1]]


def _convolve_transposed(
    data: Operand,
    w: Operand,
    bias: Operand,
    out: Operand,
    stride: Any,
    pad: Any,
    out_pad: Any,
    dilation: Any,
    groups: Size,
) -> None:
    batch, channels, *image = require_rank(data, 3, None, IMAGE_AXES)
    rank = len(data.dims)
    depth, width, *kernel = require_rank(w, rank, rank, "(channels, filters, *taps)")
    channels = same_size(channels, depth, f"the channels in '{data.name}' and in '{w.name}'")
    depth = _per_group(channels, groups, "channels")
    axes = slides(tuple(image), kernel, stride, pad, dilation)
    with unlisted():
        filters = scaled(width, groups) if bias is None else per_channel(bias, scaled(width, groups))
        sizes = [
            (axis.size - 1) * axis.stride + axis.span - axis.before - axis.after + extra
            for axis, extra in zip(axes, per_axis(out_pad, rank - 2, "out_pad"))
        ]
        sizes = [checked_size(size, size >= 0, "pad removes more than the whole result") for size in sizes]
    n, o, *places = result_indices(out, (batch, filters, *sizes), ["n", "oc", *spatial_names(rank - 2)])
    c, *taps = pm.indices(depth, *kernel, names=["ic", *spatial_names(rank - 2, "k")])
    channel, member = (c, o) if is_number(groups, 1) else (o // width * depth + c, o % width)
    at, conditions = [], []
    for axis, place, tap in zip(axes, places, taps):
        step = shifted(place - scaled(tap, axis.dilation), axis.before)
        if not is_number(axis.stride, 1):
            conditions.append(step % axis.stride < 1)
            step = step // axis.stride
        at.append(step)
        conditions += [step >= 0, step < axis.size]
    total = pm.sum(
        [c, *taps], pm.where(all_of(conditions), data[n, channel, at], 0) * w[channel, member, taps]
    )
    out[n, o, places] = total if bias is None else total + bias[o]


@template
def conv_transpose(
    data: Operand,
    wgt: Operand,
    out: Operand,
    stride: Any = 1,
    pad: Any = 0,
    out_pad: Any = 0,
    dilation: Any = 1,
    groups: Size = 1,
) -> None:
    """The transpose of `conv`. `wgt` is (channels, filters / groups, *taps)."""
    _convolve_transposed(data, wgt, None, out, stride, pad, out_pad, dilation, groups)


@template
def conv_transpose_bias(
    data: Operand,
    wgt: Operand,
    bias: Operand,
    out: Operand,
    stride: Any = 1,
    pad: Any = 0,
    out_pad: Any = 0,
    dilation: Any = 1,
    groups: Size = 1,
) -> None:
    """`conv_transpose`, plus one bias for each filter."""
    _convolve_transposed(data, wgt, bias, out, stride, pad, out_pad, dilation, groups)
