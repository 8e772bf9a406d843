"""Blocks of operations, and the primitives in `arith` and `math`, with NumPy's values at the edges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pmlang.ir.dtypes import BOOL, FLOAT32, DType, Scalar, is_float, is_half, kind_of
from pmlang.ir.mlir_syntax import element_type, literal
from pmlang.ir.primitives import COMPARISONS


class Value(NamedTuple):
    name: str
    dtype: DType
    number: Any = None  # if it is a constant

    @property
    def type(self) -> str:
        return element_type(self.dtype)


class Block:
    """Operations in order, each written once. Call it with a primitive's name and operands to add one."""

    def __init__(self, outer: Block | None = None) -> None:
        self.lines: list[str] = []
        self.location = ""  # which follows each operation
        self.indent: str = outer.indent + "  " if outer else "  "
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()
        self._names: dict[str, str] = {}

    def new_name(self) -> str:
        return f"%{next(self._numbers)}"

    def add(self, text: str) -> None:
        self.lines.append(f"{self.indent}{text}{self.location}")

    def define(self, operation: str) -> str:
        """The name of an operation's one result."""
        if operation not in self._names:
            self._names[operation] = self.new_name()
            self.add(f"{self._names[operation]} = {operation}")
        return self._names[operation]

    def region(self, ending: str, *arguments: str) -> str:
        """The block in braces, after its last operation."""
        self.add(ending)
        margin = self.indent[2:]
        label = [f"{margin}^bb0({', '.join(arguments)}):"] if arguments else []
        return "\n".join(["{", *label, *self.lines, margin + "}"])

    def constant(self, number: Scalar, dtype: DType) -> Value:
        typed = literal(number, dtype) + f" : {element_type(dtype)}" * (dtype != BOOL)
        return Value(self.define(f"arith.constant {typed}"), dtype, number)

    def _alike(self, operands: tuple[Value | Scalar, ...]) -> list[Value]:
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
        return [
            operand if isinstance(operand, Value) else self.constant(operand, dtype) for operand in operands
        ]

    def native(self, operation: str, *operands: Value | Scalar) -> Value:
        values = self._alike(operands)
        name = self.define(f"{operation} {', '.join(value.name for value in values)} : {values[0].type}")
        return Value(name, BOOL if operation.startswith("arith.cmp") else values[0].dtype)

    def select(self, condition: Value, *branches: Value | Scalar) -> Value:
        chosen, other = self._alike(branches)
        name = self.define(f"arith.select {condition.name}, {chosen.name}, {other.name} : {chosen.type}")
        return Value(name, chosen.dtype)

    def __call__(self, op: str, *operands: Value | Scalar) -> Value:
        values = self._alike(operands)
        dtype = values[0].dtype
        if dtype == BOOL and op == "add":  # which only a scatter asks for
            op = "or_"
        spelling = {"f": _ON_FLOATS, "i": _ON_SIGNED}.get(kind_of(dtype), _ON_UNSIGNED)[op]
        # Of half floats, what is made of several steps is computed in float32, and rounded once.
        if is_half(dtype) and op != "truncdiv" and not str(spelling).startswith("arith"):
            result = self(op, *(self.cast(value, FLOAT32) for value in values))
            return result if result.dtype == BOOL else self.cast(result, dtype)
        return self.native(spelling, *values) if isinstance(spelling, str) else spelling(self, *values)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.type == element_type(dtype):
            return Value(x.name, dtype)
        if dtype == BOOL:
            return self("ne", x, 0)
        if is_half(x.dtype):
            return self.cast(self._converted("extf", x, FLOAT32), dtype)
        widens = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
        if not is_float(x.dtype):
            sign = "s" if x.dtype.kind == "i" else "u"
            operation = f"{sign}itofp" if is_float(dtype) else f"ext{sign}i" if widens else "trunci"
            return self._converted(operation, x, dtype)
        if is_float(dtype):
            return self._converted("extf" if widens else "truncf", x, dtype)
        # MLIR leaves NaN, and a float that is out of range, undefined.
        limits = np.iinfo(dtype)
        is_above = self("ge", x, float(limits.max + 1))
        inside = self.select(self("or_", is_above, self("isnan", x)), 0, self("max", x, float(limits.min)))
        whole = self._converted("fptosi" if dtype.kind == "i" else "fptoui", inside, dtype)
        return self.select(is_above, limits.max, whole)

    def _converted(self, operation: str, x: Value, dtype: DType) -> Value:
        return Value(self.define(f"arith.{operation} {x.name} : {x.type} to {element_type(dtype)}"), dtype)


def _sign(b: Block, x: Value) -> Value:
    return b.select(b("gt", x, 0), 1, b.select(b("lt", x, 0), -1, b.select(b("eq", x, 0), 0, x)))


def _needs_flooring(b: Block, remainder: Value, divisor: Value) -> Value:
    return b("and_", b("ne", remainder, 0), b("xor", b("lt", remainder, 0), b("lt", divisor, 0)))


def _mod(b: Block, x: Value, y: Value) -> Value:
    remainder = b("fmod", x, y)
    return b.select(_needs_flooring(b, remainder, y), b("add", remainder, y), remainder)


def _float_floordiv(b: Block, x: Value, y: Value) -> Value:
    """From the exact remainder, since x / y may round up to a whole number."""
    remainder, ratio = b("fmod", x, y), b("truediv", x, y)
    quotient = b("truediv", b("sub", x, remainder), y)
    quotient = b.select(_needs_flooring(b, remainder, y), b("sub", quotient, 1), quotient)
    whole = b("floor", quotient)
    whole = b.select(b("gt", b("sub", quotient, whole), 0.5), b("add", whole, 1), whole)
    return b.select(b("eq", y, 0), ratio, b.native("math.copysign", whole, ratio))


def _signed_floordiv(b: Block, x: Value, y: Value) -> Value:
    return b("sub", b("truncdiv", x, y), b.cast(_needs_flooring(b, b("fmod", x, y), y), x.dtype))


def _safe_divisor(b: Block, y: Value) -> Value:
    """1 in place of those that may trap."""
    traps = b("or_", b("eq", y, 0), b("eq", y, -1)) if y.dtype.kind == "i" else b("eq", y, 0)
    return b.select(traps, 1, y)


def _truncdiv(operation: str, b: Block, x: Value, y: Value) -> Value:
    quotient = b.select(b("eq", y, 0), 0, b.native(operation, x, _safe_divisor(b, y)))
    return b.select(b("eq", y, -1), b("neg", x), quotient) if y.dtype.kind == "i" else quotient


def _integer_power(b: Block, base: Value, exponent: Value) -> Value:
    """By squaring. `math.ipowi` has no unsigned form, and divides by zero for 0 ** -1."""
    is_negative = b("lt", exponent, 0)
    bits, total, square = (
        b.select(is_negative, b("and_", exponent, 1), exponent),
        b.constant(1, base.dtype),
        base,
    )
    for bit in range(8 * base.dtype.itemsize if exponent.number is None else exponent.number.bit_length()):
        total = b.select(b("eq", b("and_", bits, 1 << bit), 0), total, b("mul", total, square))
        square = b("square", square)
    return b.select(b("and_", is_negative, b("ne", b("abs", base), 1)), 0, total)


def _shift(operation: str, b: Block, x: Value, count: Value) -> Value:
    width = 8 * x.dtype.itemsize
    fits = b.native("arith.cmpi ult,", count, width)
    shifted = b.native(operation, x, b.select(fits, count, width - 1))
    return shifted if operation == "arith.shrsi" else b.select(fits, shifted, 0)


def _sigmoid(b: Block, x: Value) -> Value:
    decayed = b("exp", b("neg", b("abs", x)))
    return b("truediv", b.select(b("ge", x, 0), 1, decayed), b("add", decayed, 1))


def _on_integers(sign: str) -> dict[str, Spelling]:
    return {
        **_ON_ANY,
        **{op: f"arith.{op.rstrip('_')}i" for op in ("add", "sub", "mul", "and_", "or_", "xor")},
        **{op: f"arith.cmpi {'' if op in ('eq', 'ne') else sign}{op}," for op in COMPARISONS},
        **{op: f"arith.{op}{sign}i" for op in ("min", "max")},
        **dict.fromkeys(("floor", "ceil", "round"), lambda b, x: x),
        "neg": lambda b, x: b("sub", 0, x),
        "invert": lambda b, x: b("xor", x, -1),
        "truncdiv": partial(_truncdiv, f"arith.div{sign}i"),
        "fmod": lambda b, x, y: b.native(f"arith.rem{sign}i", x, _safe_divisor(b, y)),
        "pow": _integer_power,
        "lshift": partial(_shift, "arith.shli"),
        "rshift": partial(_shift, f"arith.shr{sign}i"),
    }


# An operation's name, or what builds the primitive from others.
Spelling = str | Callable[..., Value]

_ON_ANY: dict[str, Spelling] = {
    "isnan": lambda b, x: b("ne", x, x),
    "logical_not": lambda b, x: b("eq", x, 0),
    "square": lambda b, x: b("mul", x, x),
    "sign": _sign,
}
_ON_SIGNED: dict[str, Spelling] = {
    **_on_integers("s"),
    "abs": "math.absi",
    "floordiv": _signed_floordiv,
    "mod": _mod,
}
_ON_UNSIGNED: dict[str, Spelling] = {
    **_on_integers("u"),
    "abs": lambda b, x: x,
    "floordiv": lambda b, x, y: b("truncdiv", x, y),
    "mod": lambda b, x, y: b("fmod", x, y),
}
_ON_FLOATS: dict[str, Spelling] = {
    **_ON_ANY,
    **{op: f"arith.{op}f" for op in ("add", "sub", "mul", "neg")},
    **{op: f"arith.cmpf {'u' if op == 'ne' else 'o'}{op}," for op in COMPARISONS},
    **{op: f"math.{op}" for op in ("exp", "expm1", "log", "log1p", "log2", "sqrt", "rsqrt")},
    **{op: f"math.{op}" for op in ("tanh", "erf", "sin", "cos", "atan2", "floor", "ceil")},
    "min": "arith.minimumf",
    "max": "arith.maximumf",
    "abs": "math.absf",
    "round": "math.roundeven",
    "pow": "math.powf",
    "truediv": "arith.divf",
    "fmod": "arith.remf",
    "mod": lambda b, x, y: b.native("math.copysign", _mod(b, x, y), y),
    "floordiv": _float_floordiv,
    "truncdiv": lambda b, x, y: b.native("math.trunc", b("truediv", x, y)),
    "sigmoid": _sigmoid,
    "log10": lambda b, x: b("mul", b("log2", x), math.log10(2)),  # few compilers lower `math.log10`
}
