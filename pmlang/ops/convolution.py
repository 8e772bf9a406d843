"""Convolutions of any rank. Images are (batch, channels, *positions)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from pmlang import lang as pm
from pmlang.lang.node import Shape, Size
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import as_sizes, element_count, same_size
from pmlang.ops.checks import per_channel, per_group, require_rank
from pmlang.ops.defining import Operand, biased, result_indices, template
from pmlang.ops.symbolic import all_of, guarded, is_number, scaled
from pmlang.ops.windows import IMAGE_AXES, Slide, per_axis, slides, spatial_names, window


def _indices(out: Operand, shape: Shape, depth: Size, kernel: Sequence[Size]) -> tuple[Any, ...]:
    """The sample, the filter and the positions of the result; then a filter's channel and taps."""
    n, o, *places = result_indices(out, shape, ["n", "oc", *spatial_names(len(kernel))])
    c, *taps = pm.indices(depth, *kernel, names=["ic", *spatial_names(len(kernel), "k")])
    return n, o, places, c, taps


def _convolve(
    data: Operand, w: Operand, bias: Operand, out: Operand, stride: Any, pad: Any, dilation: Any, groups: Size
) -> None:
    batch, channels, *image = require_rank(data, 3, None, IMAGE_AXES)
    filters, depth, *kernel = require_rank(w, len(data.dims), len(data.dims), "(filters, channels, *taps)")
    what = f"the channels per group in '{data.name}' and in '{w.name}'"
    depth = same_size(depth, per_group(channels, groups, "channels"), what)
    filters, axes = per_channel(bias, filters), slides(image, kernel, stride, pad, dilation)
    n, o, steps, c, taps = _indices(out, (batch, filters, *(axis.steps for axis in axes)), depth, kernel)
    channel = c if is_number(groups, 1) else o // per_group(filters, groups, "filters") * depth + c
    at, inside = window(axes, steps, taps)
    total = pm.sum([c, *taps], guarded(inside, data[n, channel, at], 0) * w[o, c, taps])
    out[n, o, steps] = biased(total, bias, o)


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
    depth, width, *kernel = require_rank(w, len(data.dims), len(data.dims), "(channels, filters, *taps)")
    channels = same_size(channels, depth, f"the channels in '{data.name}' and in '{w.name}'")
    depth, axes = per_group(channels, groups, "channels"), slides(image, kernel, stride, pad, dilation)
    with unlisted():
        filters = per_channel(bias, scaled(width, groups))
    sizes = map(Slide.covered, axes, per_axis(out_pad, len(image), "out_pad"))
    n, o, places, c, taps = _indices(out, (batch, filters, *sizes), depth, kernel)
    channel, member = (c, o) if is_number(groups, 1) else (o // width * depth + c, o % width)
    at, conditions = zip(*map(Slide.step_reaching, axes, places, taps))
    term = pm.where(all_of(chain(*conditions)), data[n, channel, at] * w[channel, member, taps], 0)
    out[n, o, places] = biased(pm.sum([c, *taps], term), bias, o)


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


@template
def col2im(
    columns: Operand,
    out: Operand,
    image: Any,
    kernel_size: Any,
    stride: Any = 1,
    pad: Any = 0,
    dilation: Any = 1,
) -> None:
    """Adds each window to its place in an image. `columns` is (batch, channels × taps, windows)."""
    batch, rows, count = require_rank(columns, 3, 3, "(batch, channels × taps, windows)")
    axes = slides(image := as_sizes(image), kernel_size, stride, pad, dilation)
    widths, steps = tuple(axis.width for axis in axes), tuple(axis.steps for axis in axes)
    with unlisted():
        channels = per_group(rows, element_count(widths), "rows", "the number of taps")
        same_size(count, element_count(steps), f"the windows in '{columns.name}' and in the image")
    windows = pm.reshape(columns, (batch, channels, *widths, *steps))
    n, c, *places = result_indices(out, (batch, channels, *image), ["n", "c", *spatial_names(len(axes))])
    taps = pm.indices(*widths, names=spatial_names(len(axes), "k"))
    moves = [axis._replace(size=extent) for axis, extent in zip(axes, steps)]
    at, conditions = zip(*map(Slide.step_reaching, moves, places, taps))
    out[n, c, places] = pm.sum(
        taps, pm.where(all_of(chain(*conditions)), pm.var_index(windows, [n, c, *taps, *at]), 0)
    )
