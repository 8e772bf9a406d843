"""Elementwise functions that NumPy lacks, or leaves undefined at the edges."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from pmlang.ir.dtypes import Array, is_float

_ERF_KNOTS_PER_UNIT = 64
_ERF_SATURATES = 6


@cache
def _erf_series() -> Array:
    """Row n holds the n-th Taylor coefficient of erf at each knot."""
    knots = np.arange(_ERF_SATURATES * _ERF_KNOTS_PER_UNIT + 1) / _ERF_KNOTS_PER_UNIT
    rows = [np.array([math.erf(knot) for knot in knots]), 2 / math.sqrt(math.pi) * np.exp(-(knots**2))]
    for n in range(6):  # from y'' = -2xy'
        rows.append(-2 * (knots * (n + 1) * rows[n + 1] + n * rows[n]) / ((n + 1) * (n + 2)))
    return np.array(rows)


def erf(x: Array) -> Array:
    wide = np.result_type(x.dtype, np.float32)
    series = _erf_series()[: 8 if wide == np.float64 else 5].astype(wide)
    size = np.minimum(np.abs(x, dtype=wide), _ERF_SATURATES)
    knot = np.rint(np.fmin(size, _ERF_SATURATES) * _ERF_KNOTS_PER_UNIT)
    step, position = size - knot / _ERF_KNOTS_PER_UNIT, knot.astype(np.intp)
    total = series[-1].take(position)
    for row in series[-2::-1]:
        total = total * step + row.take(position)
    return np.copysign(total, x).astype(x.dtype, copy=False)


def sigmoid(x: Array) -> Array:
    decayed = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, decayed) / (1 + decayed)


def rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


def dot_pairs(a: Array, b: Array) -> Array:
    """Each operand holds two signed integers of half its width. The result is an int32."""
    return (_fields(a, f"i{a.itemsize // 2}") * _fields(b, f"i{b.itemsize // 2}")).sum(-1, np.int32)


def dot_bytes(a: Array, b: Array) -> Array:
    """Each is an int32 of four bytes: unsigned in `a`, and signed in `b`."""
    return (_fields(a, "u1") * _fields(b, "i1")).sum(-1, np.int32)


def _fields(word: Array, dtype: str) -> Array:
    return word[..., None].copy().view(dtype).astype(np.int32)


def truncdiv(a: Array, b: Array) -> Array:
    return np.trunc(a / b) if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def power(base: Array, exponent: Array) -> Array:
    """An integer to a negative power is the exact result, truncated: 0 unless the base is 1 or -1."""
    if is_float(exponent.dtype) and (is_root := np.abs(exponent) == 0.5).any():
        # NumPy may take a square root here. Unlike that, pow ignores the sign of an infinity or a zero.
        base = np.where(is_root & (np.isinf(base) | (base == 0)), np.abs(base), base)
    if exponent.dtype.kind != "i":
        return np.power(base, exponent)
    negative = exponent < 0
    raised = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, raised)
