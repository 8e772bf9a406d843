"""Pools of any rank. Images are (batch, channels, *positions)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.functions import cast_like, lowest_of, widened
from pmlang.lang.node import Size
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_sizes
from pmlang.lang.template import give_shape
from pmlang.ops.convolution import IMAGE_AXES, slides, spatial_names, window
from pmlang.ops.defining import Operand, at_least, require_rank, result_indices, template
from pmlang.ops.reducing import mean_over, p_norm
from pmlang.ops.symbolic import all_of, guarded, raveled


class _Windows:
    """The windows of a pool over `data`, which gives `out` its shape."""

    def __init__(
        self, data: Operand, out: Operand, kernel: Any, stride: Any, pad: Any, dilation: Any, ceil_mode: bool
    ) -> None:
        if kernel is None:
            raise GraphError("a pool needs a kernel_size", user_source())
        batch, channels, *image = require_rank(data, 3, None, IMAGE_AXES)
        self.data, self.axes = data, slides(image, kernel, stride, pad, dilation, ceil_mode)
        shape = (batch, channels, *(axis.steps for axis in self.axes))
        self.at = result_indices(out, shape, ["n", "c", *spatial_names(len(image))])
        self.taps = pm.indices(*(axis.width for axis in self.axes), names=spatial_names(len(image), "k"))
        self.positions, self.inside = window(self.axes, self.at[2:], self.taps)
        self.element = data[self.at[:2], self.positions]

    def largest(self) -> Operand:
        padding = None if self.inside is None else lowest_of(self.data)
        return pm.max(self.taps, guarded(self.inside, self.element, padding))

    def average(self, count_pad: bool, divisor: Operand = None) -> Operand:
        value, counted = guarded(self.inside, self.element, 0), self.inside
        if divisor is not None:
            return cast_like(pm.sum(self.taps, widened(value)) / divisor, value)
        if count_pad:  # only what overhangs the padding is left out
            overhung = [(axis, at) for axis, at in zip(self.axes, self.positions) if axis.rounds_up]
            counted = all_of(at < axis.size + axis.after for axis, at in overhung)
        if counted is None:
            return mean_over(self.taps, value)
        total = pm.sum(self.taps, widened(value))
        return cast_like(total / pm.sum(self.taps, pm.cast("float32", counted)), value)


@template
def max_pool(
    data: Operand,
    out: Operand,
    kernel_size: Any = None,
    stride: Any = (1, 1),
    pad: Any = (0, 0),
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> None:
    """The largest value in each window. Padding never wins."""
    pool = _Windows(data, out, kernel_size, stride, pad, dilation, ceil_mode)
    out[pool.at] = pool.largest()


@template
def max_pool_positions(
    data: Operand,
    out: Operand,
    kernel_size: Any = None,
    stride: Any = 1,
    pad: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    column_major: bool = False,
) -> None:
    """Where in the flattened `data` each window's first largest value is."""
    pool = _Windows(data, out, kernel_size, stride, pad, dilation, ceil_mode)
    order = -1 if column_major else 1
    flat = raveled(pool.positions[::order], data.dims[2:][::order], pool.at[0] * data.dims[1] + pool.at[1])
    out[pool.at] = _first_winner(pool, pool.largest(), flat)


def _first_winner(pool: _Windows | _AdaptiveWindows, largest: Operand, position: Operand) -> Operand:
    wins = pm.equal(pool.element, largest) | pm.isnan(pool.element)
    return pm.min(pool.taps, pm.where(guarded(pool.inside, wins, False), position, np.iinfo("int32").max))


@template
def avg_pool(
    data: Operand,
    out: Operand,
    kernel_size: Any = None,
    stride: Any = (1, 1),
    pad: Any = (0, 0),
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_pad: bool = True,
    divisor: Operand = None,
) -> None:
    """The mean of each window, or its sum over `divisor`. Padding counts as zeros if `count_pad` holds."""
    pool = _Windows(data, out, kernel_size, stride, pad, dilation, ceil_mode)
    out[pool.at] = pool.average(count_pad, divisor)


@template
def avg_pool2d(inp: Operand, out: Operand, kh: Size, kw: Size, stride: Any = 1, pad: Any = 0) -> None:
    """`avg_pool` over windows of `kh` by `kw`."""
    pool = _Windows(inp, out, (kh, kw), stride, pad, 1, False)
    out[pool.at] = pool.average(count_pad=True)


@template
def lp_pool(
    data: Operand,
    out: Operand,
    kernel_size: Any = None,
    stride: Any = 1,
    pad: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    p: float = 2,
) -> None:
    """The p-norm of each window."""
    pool = _Windows(data, out, kernel_size, stride, pad, dilation, ceil_mode)
    out[pool.at] = cast_like(p_norm(pool.taps, guarded(pool.inside, pool.element, 0), p), data)


@template
def global_avg_pool(x: Operand, out: Operand) -> None:
    """The mean of each channel. The positions remain, as axes of size 1."""
    batch, channels, *image = require_rank(x, 3, None, IMAGE_AXES)
    at = result_indices(out, (batch, channels, *[1] * len(image)), ["n", "c", *spatial_names(len(image))])
    places = pm.indices(*image, names=spatial_names(len(image), "k"))
    out[at] = mean_over(places, x[at[:2], places])


class _AdaptiveWindows:
    """Window i of m spans floor(i * n / m) up to ceil((i + 1) * n / m). They give `out` its shape."""

    def __init__(self, data: Operand, out: Operand, sizes: Sequence[int]) -> None:
        sizes = [at_least(size, 1, "an output size") for size in as_sizes(sizes)]
        outer = len(require_rank(data, len(sizes), None, f"(..., {len(sizes)} positions)")) - len(sizes)
        self.at = result_indices(out, (*data.dims[:outer], *sizes))
        self.taps: list[pm.index] = []
        self.count: Operand = 1
        places, limits = [], []
        for i, n, m in zip(self.at[outer:], data.dims[outer:], sizes):
            start, end = i * n // m, (i * n + (n + m - 1)) // m
            self.taps += pm.indices((n + 2 * m - 2) // m, names="k")  # as many as the widest window can hold
            places.append(start + self.taps[-1])
            limits.append(places[-1] < end)
            self.count = self.count * (end - start)
        self.flat = raveled(places, data.dims[outer:])
        self.inside, self.element = all_of(limits), data[self.at[:outer], places]


@template
def adaptive_avg_pool(data: Operand, out: Operand, sizes: Sequence[int]) -> None:
    """Means that resize the last axes. Window i of m spans floor(i * n / m) up to ceil((i + 1) * n / m)."""
    pool = _AdaptiveWindows(data, out, sizes)
    total = pm.sum(pool.taps, widened(guarded(pool.inside, pool.element, 0)))
    out[pool.at] = cast_like(total / pool.count, data)


@template
def adaptive_max_pool(data: Operand, out: Operand, positions: Operand, sizes: Sequence[int]) -> None:
    """The largest value in each of `adaptive_avg_pool`'s windows, and its place in the flattened axes."""
    pool = _AdaptiveWindows(data, out, sizes)
    out[pool.at] = largest = pm.max(pool.taps, guarded(pool.inside, pool.element, lowest_of(data)))
    give_shape(positions, out.dims)
    positions[pool.at] = _first_winner(pool, largest, pool.flat)
