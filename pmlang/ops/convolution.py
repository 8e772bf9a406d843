"""Sliding windows and convolutions of any rank. Images are (batch, channels, *positions)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from pmlang import lang as pm
from pmlang.errors import ShapeError
from pmlang.lang.node import Node, Shape, Size, nodes_in
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_sizes, as_tuple, checked_size, element_count, same_size
from pmlang.ops.defining import (
    Operand,
    at_least,
    biased,
    per_channel,
    per_group,
    require_rank,
    result_indices,
    template,
)
from pmlang.ops.symbolic import all_of, choose, guarded, is_number, scaled, shifted

IMAGE_AXES = "(batch, channels, *positions)"
_SPATIAL_NAMES = {1: "x", 2: "yx", 3: "zyx"}


class Slide(NamedTuple):
    """A window's movement along one axis of `size` elements."""

    size: Size
    width: Size
    stride: Size
    dilation: Size
    before: Size
    after: Size
    rounds_up: bool = False

    @property
    def span(self) -> Size:
        with unlisted():
            return (self.width - 1) * self.dilation + 1

    @property
    def steps(self) -> Size:
        with unlisted():
            is_symbolic = isinstance(self.size, Node) and is_number(self.stride, 1)
            if is_symbolic and is_number(self.before + self.after + 1 - self.span, 0):
                return self.size  # the same node, which needs no check where it meets its like
            room = self.size + self.before + self.after - self.span
            room = room + self.stride - 1 if self.rounds_up else room
            steps = checked_size(room, room >= 0, "the window is larger than the padded image") // self.stride
            if self.rounds_up:  # a last window may not start in the padding
                steps = choose(steps * self.stride >= self.size + self.before, steps - 1, steps)
            return steps + 1

    def position(self, step: Operand, tap: Operand) -> Operand:
        with unlisted():
            start = -self.before
        return shifted(scaled(step, self.stride) + scaled(tap, self.dilation), start)

    def limits(self, position: Operand) -> list[Operand]:
        """The conditions under which a position is in the image, leaving out those that always hold."""
        low = [] if is_number(self.before, 0) else [position >= 0]
        return low + ([] if is_number(self.after, 0) and not self.rounds_up else [position < self.size])

    def covered(self, extra: Size) -> Size:
        """For a transposed window: the length that `size` steps cover, less the padding, plus `extra`."""
        with unlisted():
            length = (self.size - 1) * self.stride + self.span - self.before - self.after + extra
            return checked_size(length, length >= 0, "pad removes more than the whole result")

    def step_reaching(self, position: Operand, tap: Operand) -> tuple[Operand, list[Operand]]:
        """For a transposed window: the step at which a tap is over a position, if the conditions hold."""
        step, conditions = shifted(position - scaled(tap, self.dilation), self.before), []
        if not is_number(self.stride, 1):
            conditions.append(step % self.stride < 1)
            step = step // self.stride
        return step, [*conditions, step >= 0, step < self.size]


def per_axis(setting: Any, rank: int, what: str, minimum: int | None = None) -> tuple[Size, ...]:
    """One value for each axis, from a scalar or a sequence. The defaults (0, 0) and (1, 1) suit any rank."""
    try:
        values = as_sizes(setting)
    except ShapeError:
        raise ShapeError(f"{what} must hold whole numbers, not {setting!r}", user_source()) from None
    if len(values) == 1 or (not nodes_in(values) and values in ((0, 0), (1, 1))):
        values = values[:1] * rank
    if len(values) != rank:
        raise ShapeError(f"{what} has {len(values)} values, but the image has {rank} axes", user_source())
    return values if minimum is None else tuple(at_least(value, minimum, what) for value in values)


def slides(
    image: Sequence[Size], kernel: Any, stride: Any, pad: Any, dilation: Any, rounds_up: bool = False
) -> list[Slide]:
    """`pad` is a scalar, one value for each axis, or every start followed by every end."""
    rank = len(image)
    has_ends = len(as_tuple(pad)) == 2 * rank
    pads = per_axis(pad, 2 * rank, "pad") if has_ends else per_axis(pad, rank, "pad") * 2
    settings = {"the kernel size": kernel, "stride": stride, "dilation": dilation}
    widths, strides, dilations = (per_axis(setting, rank, what, 1) for what, setting in settings.items())
    return list(map(Slide, image, widths, strides, dilations, pads, pads[rank:], [bool(rounds_up)] * rank))


def window(
    axes: Sequence[Slide], steps: Sequence[Operand], taps: Sequence[Operand]
) -> tuple[list[Operand], Operand]:
    """The image position under a tap, and the condition that it isn't padding, or None if it never is."""
    at = [axis.position(step, tap) for axis, step, tap in zip(axes, steps, taps)]
    return at, all_of(limit for axis, position in zip(axes, at) for limit in axis.limits(position))


def spatial_names(rank: int, prefix: str = "") -> list[str]:
    return [prefix + letter for letter in _SPATIAL_NAMES.get(rank, "")]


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


def convolution_for(
    x: Operand, groups: int, has_bias: bool, is_transposed: bool = False
) -> type[pm.Template]:
    """The template whose name suits a layer on the images `x`."""
    if is_transposed:
        return conv_transpose_bias if has_bias else conv_transpose
    if groups > 1 and x.dims[1:2] == (groups,):
        return depthwise_conv_bias if has_bias else depthwise_conv
    return conv_bias if has_bias else conv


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
