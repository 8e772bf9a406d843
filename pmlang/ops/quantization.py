"""Between real numbers and the integers that stand for them: real = (integer - zero) * scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pmlang import lang as pm
from pmlang.lang.node import Shape
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import as_axis
from pmlang.ops.checks import at_least, same_shape
from pmlang.ops.defining import Operand, dims_of, replaced, result_indices, template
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
def dequantize_linear(
    x: Operand, scale: Operand, zero: Operand | None, out: Operand, axis: int = 1, block: int = 0
) -> None:
    """(x - zero) * scale. `zero` may be None."""
    at = result_indices(out, _checked_shape(x, (scale, zero), axis, block))
    steps: Operand = pm.cast("float32", x[at])
    steps = steps if zero is None else steps - pm.cast("float32", _setting(zero, at, axis, block))
    out[at] = steps * _setting(scale, at, axis, block)
