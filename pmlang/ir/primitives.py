"""The scalar primitives and the reductions: one row each, which fixes its types and its meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from pmlang.errors import DTypeError
from pmlang.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    Array,
    DType,
    Scalar,
    ValueType,
    is_float,
    kind_of,
    promote,
    range_of_type,
)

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


class Typing(Enum):
    """How a primitive's operands are converted before it runs. All get one type."""

    SAME = "the promoted type"
    ARITHMETIC = "the promoted type, with booleans counted as integers"
    REAL = "the promoted type, with integers converted to float64"
    BITS = "an integer or boolean type"
    SHIFT = "an integer type"
    TEST = "the promoted type; the result is boolean"


@dataclass(frozen=True)
class Primitive:
    name: str
    arity: int
    typing: Typing
    compute: Callable[..., Any]
    symbol: str = ""

    def operand_type(self, operands: Sequence[ValueType]) -> ValueType:
        dtype, weak = promote(operands)
        if self.typing in (Typing.BITS, Typing.SHIFT) and dtype.kind not in "biu":
            raise DTypeError(f"{self.symbol} takes integers, not {dtype}")
        if self.typing is Typing.REAL and dtype.kind in "biu":
            return ValueType(FLOAT64, weak)
        if self.typing in (Typing.ARITHMETIC, Typing.SHIFT) and dtype == BOOL:
            return ValueType(INT64, weak)
        return ValueType(dtype, weak)

    def result_dtype(self, operand: DType) -> DType:
        return BOOL if self.typing is Typing.TEST else operand


def _magnitude(x: Any) -> Any:
    return np.abs(x).astype(x.dtype, copy=False)


def _sign(x: Any) -> Any:
    return np.sign(x) + 0  # or bfloat16 alone would keep the sign of a zero


def _nearest(x: Any) -> Any:
    return np.rint(x) if kind_of(x.dtype) in "fc" else x


# `where` and `cast` are not rows: one is lazy in its operands, and the other is told its type.
PRIMITIVES = {
    row.name: row
    for row in (
        Primitive("add", 2, Typing.ARITHMETIC, np.add, "+"),
        Primitive("sub", 2, Typing.ARITHMETIC, np.subtract, "-"),
        Primitive("mul", 2, Typing.ARITHMETIC, np.multiply, "*"),
        Primitive("truediv", 2, Typing.REAL, np.true_divide, "/"),
        Primitive("floordiv", 2, Typing.ARITHMETIC, np.floor_divide, "//"),
        Primitive("mod", 2, Typing.ARITHMETIC, np.mod, "%"),
        Primitive("truncdiv", 2, Typing.ARITHMETIC, truncdiv),
        Primitive("fmod", 2, Typing.ARITHMETIC, np.fmod),
        Primitive("pow", 2, Typing.ARITHMETIC, power, "**"),
        Primitive("neg", 1, Typing.ARITHMETIC, np.negative, "-"),
        Primitive("square", 1, Typing.ARITHMETIC, np.square),
        Primitive("sign", 1, Typing.ARITHMETIC, _sign),
        Primitive("abs", 1, Typing.SAME, _magnitude),
        Primitive("min", 2, Typing.SAME, np.minimum),
        Primitive("max", 2, Typing.SAME, np.maximum),
        Primitive("floor", 1, Typing.SAME, np.floor),
        Primitive("ceil", 1, Typing.SAME, np.ceil),
        Primitive("round", 1, Typing.SAME, _nearest),
        Primitive("and_", 2, Typing.BITS, np.bitwise_and, "&"),
        Primitive("or_", 2, Typing.BITS, np.bitwise_or, "|"),
        Primitive("xor", 2, Typing.BITS, np.bitwise_xor, "^"),
        Primitive("invert", 1, Typing.BITS, np.invert, "~"),
        Primitive("lshift", 2, Typing.SHIFT, np.left_shift, "<<"),
        Primitive("rshift", 2, Typing.SHIFT, np.right_shift, ">>"),
        Primitive("lt", 2, Typing.TEST, np.less, "<"),
        Primitive("le", 2, Typing.TEST, np.less_equal, "<="),
        Primitive("gt", 2, Typing.TEST, np.greater, ">"),
        Primitive("ge", 2, Typing.TEST, np.greater_equal, ">="),
        Primitive("eq", 2, Typing.TEST, np.equal, "=="),
        Primitive("ne", 2, Typing.TEST, np.not_equal, "!="),
        Primitive("isnan", 1, Typing.TEST, np.isnan),
        Primitive("logical_not", 1, Typing.TEST, np.logical_not),
        Primitive("exp", 1, Typing.REAL, np.exp),
        Primitive("expm1", 1, Typing.REAL, np.expm1),
        Primitive("log", 1, Typing.REAL, np.log),
        Primitive("log1p", 1, Typing.REAL, np.log1p),
        Primitive("log2", 1, Typing.REAL, np.log2),
        Primitive("log10", 1, Typing.REAL, np.log10),
        Primitive("sqrt", 1, Typing.REAL, np.sqrt),
        Primitive("rsqrt", 1, Typing.REAL, rsqrt),
        Primitive("tanh", 1, Typing.REAL, np.tanh),
        Primitive("sigmoid", 1, Typing.REAL, sigmoid),
        Primitive("erf", 1, Typing.REAL, erf),
        Primitive("sin", 1, Typing.REAL, np.sin),
        Primitive("cos", 1, Typing.REAL, np.cos),
        Primitive("atan2", 2, Typing.REAL, np.arctan2),
    )
}
# No Program has these, which the CPU's kernels make of sums of small integers' products.
DOT_PRODUCTS = {
    "dot_pairs": Primitive("dot_pairs", 2, Typing.SHIFT, dot_pairs),
    "dot_bytes": Primitive("dot_bytes", 2, Typing.SHIFT, dot_bytes),
}
KERNEL_PRIMITIVES = PRIMITIVES | DOT_PRODUCTS

ORDERINGS = ("lt", "le", "gt", "ge")
COMPARISONS = (*ORDERINGS, "eq", "ne")
# What takes a long chain of instructions, or a unit of its own.
FUNCTIONS = {name for name, row in PRIMITIVES.items() if row.typing is Typing.REAL} - {"truediv"} | {"pow"}

# Reductions that fold with the primitive of the same name.
FOLDS = ("add", "mul", "max", "min")
# Reductions that give the row-major position of the first extreme, or of the first NaN.
SEARCHES = {"argmax": "max", "argmin": "min"}
# What the language calls a reduction, where that is not its name here.
REDUCTION_NAMES = {"add": "sum", "mul": "prod"}


def identity(op: str, dtype: DType) -> Scalar:
    """What a fold of no values gives."""
    if op in ("add", "mul"):
        return int(op == "mul")
    if dtype == BOOL:
        return op == "min"
    if dtype.kind in "iu":
        return range_of_type(dtype)[op == "min"]
    return np.inf if op == "min" else -np.inf


def meeting_type(types: Sequence[ValueType], op: str | None = None) -> ValueType:
    """The type in which values meet, for a primitive or for a choice between them."""
    return PRIMITIVES[op].operand_type(types) if op else promote(types)


def accumulator_dtype(op: str, dtype: DType) -> DType:
    """The type in which values are reduced unless one is named: as in NumPy, sums and products widen."""
    if op not in ("add", "mul"):
        return dtype
    if dtype.kind in "biu":
        return UINT64 if dtype.kind == "u" else INT64
    return np.result_type(dtype, FLOAT32)
