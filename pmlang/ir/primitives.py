"""The scalar primitives and the reductions: one row each, which fixes its types and its meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from pmlang.errors import DTypeError
from pmlang.ir import special
from pmlang.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, Scalar, ValueType, kind_of, promote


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
        Primitive("truncdiv", 2, Typing.ARITHMETIC, special.truncdiv),
        Primitive("fmod", 2, Typing.ARITHMETIC, np.fmod),
        Primitive("pow", 2, Typing.ARITHMETIC, special.power, "**"),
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
        Primitive("rsqrt", 1, Typing.REAL, special.rsqrt),
        Primitive("tanh", 1, Typing.REAL, np.tanh),
        Primitive("sigmoid", 1, Typing.REAL, special.sigmoid),
        Primitive("erf", 1, Typing.REAL, special.erf),
        Primitive("sin", 1, Typing.REAL, np.sin),
        Primitive("cos", 1, Typing.REAL, np.cos),
        Primitive("atan2", 2, Typing.REAL, np.arctan2),
    )
}
# No Program has these, which the CPU's kernels make of sums of small integers' products.
DOT_PRODUCTS = {
    "dot_pairs": Primitive("dot_pairs", 2, Typing.SHIFT, special.dot_pairs),
    "dot_bytes": Primitive("dot_bytes", 2, Typing.SHIFT, special.dot_bytes),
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
        return int(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min)
    return np.inf if op == "min" else -np.inf


def accumulator_dtype(op: str, dtype: DType) -> DType:
    """The type in which values are reduced unless one is named: as in NumPy, sums and products widen."""
    if op not in ("add", "mul"):
        return dtype
    if dtype.kind in "biu":
        return UINT64 if dtype.kind == "u" else INT64
    return np.result_type(dtype, FLOAT32)
