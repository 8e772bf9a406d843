"""Between real numbers and the integers that stand for them: real = (integer - zero) * scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.ir.dtypes import Array
from pmlang.lang.node import Shape
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import as_axis
from pmlang.ops.defining import (
    Operand,
    assign,
    at_least,
    dims_of,
    replaced,
    result_indices,
    same_shape,
    template,
)
from pmlang.ops.symbolic import is_number, least


def _is_single(setting: Operand) -> bool:
    return all(is_number(size, 1) for size in dims_of(setting))


def _checked_shape(x: Operand, settings: Sequence[Operand | None], axis: int, block: int) -> Shape:
    """The shape of `x`, which its scale and zero point must fit."""
    shape = x.dims
    for setting in (setting for setting in settings if setting is not None and not _is_single(setting)):
        axis = as_axis(axis, len(shape))
        if block:
            with unlisted():
                blocks = (shape[axis] + block - 1) // at_least(block, 1, "block")
                sizes = same_shape(setting, replaced(shape, axis, blocks), "the array of blocks")
                shape = replaced(sizes, axis, least(shape[axis], sizes[axis] * block))
        else:
            shape = replaced(shape, axis, *same_shape(setting, (shape[axis],), f"axis {axis} of '{x.name}'"))
    return shape


def _setting(values: Operand, at: Sequence[pm.index], axis: int, block: int) -> Operand:
    """A scale or a zero point: one in all, one for each position on `axis`, or one for each block of them."""
    if _is_single(values):
        return pm.var_index(values, [0] * len(values.dims)) if dims_of(values) else values
    axis = as_axis(axis, len(at))
    return values[replaced(at, axis, at[axis] // block) if block else at[axis]]


def pack_nibbles(codes: Array, axis: int, block: int) -> Array:
    """Numbers from 0 to 15, two to a byte: one from each half of a block along `axis`."""
    halves = codes.reshape(*codes.shape[:axis], -1, 2, block // 2, *codes.shape[axis + 1 :]).astype(np.uint8)
    low, high = np.moveaxis(halves, axis + 1, 0)
    return (low | high << 4).reshape(*codes.shape[:axis], -1, *codes.shape[axis + 1 :])


def nibble_at(packed: Operand, at: Sequence[Operand], axis: int, block: int) -> Operand:
    """The int32 that `pack_nibbles` took from a place."""
    place, half = at[axis], block // 2
    pair = pm.cast("int32", packed[replaced(at, axis, place // block * half + place % half)])
    return pair >> place // half % 2 * 4 & 15


@template
def unpack_nibbles(packed: Operand, out: Operand, axis: int = 0, block: int = 32, low: int = 0) -> None:
    """Numbers from `low` to `low` + 15, of which a byte holds one from each half of a block along `axis`."""
    axis = as_axis(axis, len(packed.dims))
    at = result_indices(out, replaced(packed.dims, axis, 2 * packed.dims[axis]))
    out[at] = nibble_at(packed, at, axis, at_least(block, 2, "block")) + low


@template
def quantize_linear(
    x: Operand,
    scale: Operand,
    zero: Operand | None,
    out: Operand,
    to: Any = "uint8",
    axis: int = 1,
    block: int = 0,
) -> None:
    """round(x / scale) + zero, limited to the range of the type `to`. `zero` may be None."""
    at = result_indices(out, _checked_shape(x, (scale, zero), axis, block))
    steps: Operand = pm.cast("float32", pm.round(x[at] / _setting(scale, at, axis, block)))
    steps = steps if zero is None else steps + pm.cast("float32", _setting(zero, at, axis, block))
    out[at] = pm.cast(to, steps)


@template
def dynamic_quantize_linear(x: Operand, out: Operand, scale: Operand, zero: Operand) -> None:
    """`quantize_linear` to uint8, by the `scale` and `zero` that just span 0 and every value of `x`."""
    at = pm.indices(*x.dims)
    low, high = pm.minimum(pm.min(at, x[at]), 0), pm.maximum(pm.max(at, x[at]), 0)
    assign(scale, pm.where(pm.equal(high, low), 1, (high - low) / 255))
    assign(zero, pm.cast("uint8", pm.round(-low / scale)))
    quantize_linear(x, scale, zero, out)


@template
def dequantize_linear(
    x: Operand, scale: Operand, zero: Operand | None, out: Operand, axis: int = 1, block: int = 0
) -> None:
    """(x - zero) * scale. `zero` may be None."""
    at = result_indices(out, _checked_shape(x, (scale, zero), axis, block))
    steps: Operand = pm.cast("float32", x[at])
    steps = steps if zero is None else steps - pm.cast("float32", _setting(zero, at, axis, block))
    out[at] = steps * _setting(scale, at, axis, block)
