"""Pools of any rank. Images are (batch, channels, *positions)."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.ir.dtypes import FLOAT32
from pmlang.ir.primitives import identity
from pmlang.lang.node import Size
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import element_count
from pmlang.ops.defining import (
    Operand,
    all_of,
    declared_dtype,
    guarded,
    require_rank,
    result_indices,
    template,
)
from pmlang.ops.windows import IMAGE_AXES, Slide, slides, spatial_names, window


class _Pool(NamedTuple):
    axes: list[Slide]
    result: tuple[pm.index, ...]
    taps: tuple[pm.index, ...]
    positions: list[Operand]
    inside: Operand
    element: Operand


def _pool(
    data: Operand, out: Operand, kernel: Any, stride: Any, pad: Any, dilation: Any, ceil_mode: bool
) -> _Pool:
    if kernel is None:
        raise GraphError("a pool needs a kernel_size", user_source())
    batch, channels, *image = require_rank(data, 3, None, IMAGE_AXES)
    axes = slides(tuple(image), kernel, stride, pad, dilation, ceil_mode)
    shape = (batch, channels, *(axis.steps for axis in axes))
    result = result_indices(out, shape, ["n", "c", *spatial_names(len(axes))])
    taps = pm.indices(*(axis.width for axis in axes), names=spatial_names(len(axes), "k"))
    at, inside = window(axes, result[2:], taps)
    return _Pool(axes, result, taps, at, inside, data[result[:2], at])


def _largest(data: Operand, pool: _Pool) -> Operand:
    lowest = identity("max", declared_dtype(data) or FLOAT32)
    return pm.max(pool.taps, guarded(pool.inside, pool.element, lowest))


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
    pool = _pool(data, out, kernel_size, stride, pad, dilation, ceil_mode)
    out[pool.result] = _largest(data, pool)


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
    pool = _pool(data, out, kernel_size, stride, pad, dilation, ceil_mode)
    image = list(zip(pool.positions, data.dims[2:]))
    flat = pool.result[0] * data.dims[1] + pool.result[1]
    for position, size in reversed(image) if column_major else image:
        flat = flat * size + position
    wins = pm.equal(pool.element, _largest(data, pool)) | pm.isnan(pool.element)
    out[pool.result] = pm.min(
        pool.taps, pm.where(guarded(pool.inside, wins, False), flat, np.iinfo("int32").max)
    )


def _average(pool: _Pool, count_pad: bool) -> Operand:
    total = pm.sum(pool.taps, guarded(pool.inside, pool.element, 0))
    counted = pool.inside
    if count_pad:  # only what overhangs the padding is left out
        overhung = [(axis, at) for axis, at in zip(pool.axes, pool.positions) if axis.rounds_up]
        counted = all_of(at < axis.size + axis.after for axis, at in overhung)
    if counted is None:
        return total / element_count(tuple(axis.width for axis in pool.axes))
    return total / pm.sum(pool.taps, pm.cast(FLOAT32, counted))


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
) -> None:
    """The mean of each window. Padding counts as zeros, unless `count_pad` is false."""
    pool = _pool(data, out, kernel_size, stride, pad, dilation, ceil_mode)
    out[pool.result] = _average(pool, count_pad)


@template
def avg_pool2d(inp: Operand, out: Operand, kh: Size, kw: Size, stride: Any = 1, pad: Any = 0) -> None:
    """`avg_pool` over windows of `kh` by `kw`."""
    pool = _pool(inp, out, (kh, kw), stride, pad, 1, False)
    out[pool.result] = _average(pool, True)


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
    pool = _pool(data, out, kernel_size, stride, pad, dilation, ceil_mode)
    out[pool.result] = pm.sum(pool.taps, pm.abs(guarded(pool.inside, pool.element, 0)) ** p) ** (1 / p)


@template
def global_avg_pool(x: Operand, out: Operand) -> None:
    """The mean of each channel. The positions remain, as axes of size 1."""
    batch, channels, *image = require_rank(x, 3, None, IMAGE_AXES)
    at = result_indices(out, (batch, channels, *[1] * len(image)), ["n", "c", *spatial_names(len(image))])
    places = pm.indices(*image, names=spatial_names(len(image), "k"))
    out[at] = pm.sum(places, x[at[:2], places]) / element_count(tuple(image))
