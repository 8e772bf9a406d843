"""Between real numbers and the integers that stand for them: real = (integer - zero) * scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.lang.sizes import as_axis, same_size
from pmlang.ops.defining import Operand, replaced, result_indices, template


def _setting(values: Operand, at: Sequence[pm.index], axis: int, block: int) -> Operand:
    """A scale or a zero point: one in all, one for each position on `axis`, or one for each block of them."""
    if all(size == 1 for size in values.dims):
        return pm.var_index(values, [0] * len(values.dims)) if values.dims else values
    axis = as_axis(axis, len(at))
    if block:
        return values[replaced(at, axis, at[axis] // block)]
    same_size(at[axis].extent, values.dims[0], f"the size of axis {axis} and the length of '{values.name}'")
    return values[at[axis]]


@template
def quantize_linear(
    x: Operand, scale: Operand, zero: Operand, out: Operand, to: Any = "uint8", axis: int = 1, block: int = 0
) -> None:
    """round(x / scale) + zero, limited to the range of the type `to`. `zero` may be None."""
    at = result_indices(out, x.dims)
    steps: Operand = pm.cast("float32", pm.round(x[at] / _setting(scale, at, axis, block)))
    steps = steps if zero is None else steps + pm.cast("float32", _setting(zero, at, axis, block))
    out[at] = pm.cast(np.dtype(to), steps)


@template
def dequantize_linear(
    x: Operand, scale: Operand, zero: Operand, out: Operand, axis: int = 1, block: int = 0
) -> None:
    """(x - zero) * scale. `zero` may be None."""
    at = result_indices(out, x.dims)
    steps: Operand = pm.cast("float32", x[at])
    steps = steps if zero is None else steps - pm.cast("float32", _setting(zero, at, axis, block))
    out[at] = steps * _setting(scale, at, axis, block)
