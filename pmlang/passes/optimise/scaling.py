"""The arithmetic that keeps a reordered sum within the range of the formula as written.

`count` is a power of two that bounds the number of terms.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from pmlang.ir import Expr, build
from pmlang.ir.build import apply, where

# A GPU divides accurately only by numbers whose reciprocal is normal: up to a quarter of the greatest.
_MARGIN = 4

_positive = lru_cache(maxsize=256)(build.constant)  # the cache would confuse the two zeros


def least_normal(like: Expr) -> Expr:
    return _positive(float(np.finfo(like.dtype).tiny), like.dtype)


def is_infinite(magnitude: Expr) -> Expr:
    return apply("eq", magnitude, _positive(math.inf, magnitude.dtype))


def times(factor: float, value: Expr) -> Expr:
    return apply("mul", value, _positive(factor, value.dtype))


def unit(greatest: Expr) -> Expr:
    """The divisor for values of this greatest magnitude."""
    return apply("max", times(1 / _MARGIN, greatest), least_normal(greatest))


def levelled(count: int, value: Expr, unit: Expr) -> Expr:
    """The value at a magnitude of at most 1 / count.

    If any of the values is infinite so is the result, and only its sign is left to find. The infinite ones
    decide that, and the others just stay clear of zero, in case they meet an infinity themselves.
    """
    share = where(is_infinite(apply("abs", value)), _positive(1 / count, value.dtype), least_normal(value))
    plain = times(1 / (_MARGIN * count), apply("truediv", value, unit))
    return where(is_infinite(unit), apply("mul", apply("sign", value), share), plain)


def restored(count: int, total: Expr, unit: Expr) -> Expr:
    """Undo `levelled`, in two steps of which the first neither underflows nor overflows by itself."""
    one = _positive(1, unit.dtype)
    grown = apply("mul", total, apply("max", unit, one))
    return apply("mul", grown, times(_MARGIN * count, apply("min", unit, one)))
