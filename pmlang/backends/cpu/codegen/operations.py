"""The spelling of each primitive, and of casts, with NumPy's values at the edges."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from pmlang.backends.cpu.codegen import elementary
from pmlang.backends.cpu.codegen.assembler import Value, type_name
from pmlang.backends.cpu.codegen.vectors import whole_lanes
from pmlang.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
    dtype_named,
    is_bfloat16,
    is_half,
)

_INT16: DType = np.dtype("int16")
_PAIR_PRODUCTS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


def apply(op: str, *operands: Value) -> Value:
    if is_half(dtype := operands[0].dtype):
        if op == "truncdiv":  # the quotient is rounded first
            operands = apply("truediv", *operands), operands[0].like(1)
        result = apply(op, *(cast(operand, FLOAT32) for operand in operands))
        return result if result.dtype == BOOL else cast(result, dtype)
    if operands[0].dtype == BOOL and op == "add":  # which only a scatter asks for
        op = "or_"
    return (_ON_FLOATS if operands[0].dtype.kind == "f" else _ON_INTEGERS)[op](*operands)


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype == FLOAT16:
        return cast(x.to(FLOAT32), dtype)
    if is_bfloat16(x.dtype):  # the upper half of a float32
        return cast((x.to(INT32) << 16).bits_as(FLOAT32), dtype)
    if dtype == BOOL:
        return x.differs(0)
    if is_bfloat16(dtype):
        is_exact = np.can_cast(x.dtype, FLOAT32)
        return _nearest_bfloat16(x.to(FLOAT32) if is_exact else _rounded_to_odd(x.to(FLOAT64)))
    if dtype == FLOAT16:
        return (_rounded_to_odd(x) if x.dtype == FLOAT64 else x.to(FLOAT32)).to(FLOAT16)
    return _saturated(x, dtype) if x.dtype.kind == "f" and dtype.kind != "f" else x.to(dtype)


def dot_product(op: str, total: Value, a: Value, b: Value) -> Value:
    """total + dot_pairs(a, b), which LLVM makes one instruction where there is one, or + dot_bytes(a, b)."""
    code = total.code
    widest = code.isa.pair_lanes if op == "dot_pairs" else code.isa.byte_lanes
    lanes = min(max(whole_lanes(max(total.lanes, a.lanes, b.lanes)), 4 if op == "dot_pairs" else 8), widest)

    def fields(word: Value, count: int) -> Value:
        dtype = np.dtype(f"i{word.dtype.itemsize // count}")
        return code.pure(f"bitcast {word} to {type_name(dtype, count * lanes)}", dtype, count * lanes, word)

    def add_pairs(total: Value, *words: Value) -> Value:
        halves = [fields(word, 2).to(_INT16) for word in words]
        return total + code.call(_PAIR_PRODUCTS[lanes], INT32, lanes, *halves)

    def add_bytes(total: Value, *words: Value) -> Value:
        quarters = [fields(word, 4) for word in words]
        return code.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", INT32, lanes, total, *quarters)

    return code.by_registers(add_pairs if op == "dot_pairs" else add_bytes, lanes, total, a, b)


def _nearest_bfloat16(x: Value) -> Value:
    """Ties go to even. A NaN is made quiet instead, since a carry could turn it into a number."""
    bits = x.bits_as(INT32)
    rounded = x.differs(x).select(bits | 0x400000, bits + ((bits >> 16) & 1) + 0x7FFF)
    return (rounded >> 16).converted("trunc", dtype_named("bfloat16"))


def _rounded_to_odd(x: Value) -> Value:
    """A float32 whose last bit records any loss, so that rounding it again equals rounding once."""
    near = x.to(FLOAT32)
    toward_zero = near.bits_as(INT32) - (abs(near.to(FLOAT64)) > abs(x)).to(INT32)
    return (toward_zero | near.to(FLOAT64).differs(x).to(INT32)).bits_as(FLOAT32)


def clamped(x: Value, dtype: DType) -> Value:
    """A float within the limits of a short integer type, with 0 for NaN."""
    limits, number = np.iinfo(dtype), x if dtype.kind == "u" else x.differs(x).select(0, x)
    raised = (number > limits.min).select(number, limits.min)
    return (raised < limits.max).select(raised, limits.max)


def _saturated(x: Value, dtype: DType) -> Value:
    limits = np.iinfo(dtype)
    if dtype.itemsize < INT32.itemsize:
        return clamped(x, dtype).to(dtype)
    is_above = x >= float(limits.max + 1)
    inside = (is_above | x.differs(x)).select(0, elementary.at_least(x, limits.min))
    return is_above.select(limits.max, inside.to(dtype))


def _extreme(beats: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    if a.is_constant:
        a, b = b, a
    if a.dtype.kind != "f" and a.lanes == b.lanes == 1 and a.code.prefers_branches and not b.is_constant:
        return beats(b, a).select_without_branch(b, a)
    best = beats(b, a).select(b, a)  # which keeps a NaN in `a`
    if a.dtype.kind != "f":
        return best
    if best.lanes == 1 and a.code.prefers_branches and not b.is_constant:
        return a.code.patched(best, b.differs(b), lambda: b)
    # A scalar's bits would go through an integer register, and AVX-512 makes the choice with a mask.
    if best.lanes == 1 or a.code.isa.has("avx512f"):
        return b.differs(b).select(b, best)
    # A NaN in `b` sets every bit, which is cheaper than a second choice.
    integers = np.dtype(f"i{a.dtype.itemsize}")
    return (best.bits_as(integers) | b.differs(b).converted("sext", integers)).bits_as(a.dtype)


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, x.equals(0).select(0, x)))


def _needs_flooring(remainder: Value, divisor: Value) -> Value:
    return remainder.differs(0) & ((remainder < 0) ^ (divisor < 0))


def _float_mod(a: Value, b: Value) -> Value:
    remainder = elementary.fmod(a, b)
    floored = _needs_flooring(remainder, b).select(remainder + b, remainder)
    return remainder.equals(0).select(a.like(0).intrinsic("copysign", b), floored)


def _float_floordiv(a: Value, b: Value) -> Value:
    """From the exact remainder, since a / b may round up to a whole number."""
    remainder = elementary.fmod(a, b)
    quotient = (a - remainder) / b
    quotient = _needs_flooring(remainder, b).select(quotient - 1, quotient)
    whole = quotient.intrinsic("floor")
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    return b.equals(0).select(a / b, quotient.equals(0).select(a.like(0).intrinsic("copysign", a / b), whole))


def _safe_divisor(b: Value) -> Value:
    """1 in place of those that trap."""
    return (b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0)).select(1, b)


def _known_divisor(b: Value) -> int:
    """Its value if that is a positive constant, for which LLVM needs no division; else 0."""
    return int(b.text) if b.text.isdigit() else 0


def _fmod(a: Value, b: Value) -> Value:
    return a % (b if _known_divisor(b) else _safe_divisor(b))


def _truncdiv(a: Value, b: Value) -> Value:
    if _known_divisor(b):
        return a / b
    quotient = b.equals(0).select(0, a / _safe_divisor(b))
    return b.equals(-1).select(-a, quotient) if b.dtype.kind == "i" else quotient


def _floordiv(a: Value, b: Value) -> Value:
    if _known_divisor(b).bit_count() == 1:
        return a >> (_known_divisor(b).bit_length() - 1)
    return _truncdiv(a, b) - _needs_flooring(_fmod(a, b), b).to(a.dtype)


def _mod(a: Value, b: Value) -> Value:
    def remainder(a: Value) -> Value:
        return _fmod(a, b) + _needs_flooring(_fmod(a, b), b).select(b, 0)

    if (divisor := _known_divisor(b)).bit_count() == 1:
        return a & (divisor - 1)
    if not divisor or a.lanes == 1 or a.dtype != INT64:
        return remainder(a)
    # Vectors lack the upper half of a 64-bit product, and a sum of two residues needs none.
    reduced = (a >= b).select(a - b, a)
    return a.code.patched(reduced, reduced.to(UINT64) >= divisor, lambda: remainder(a.code.pinned(a)))


def _integer_power(base: Value, exponent: Value) -> Value:
    code, is_negative = base.code, exponent < 0
    start = code.alike(1, base, is_negative.select(exponent & 1, exponent))
    with code.loop(0, 8 * base.dtype.itemsize, start) as loop:
        total, square, bits = loop.carried
        loop.carried = [(bits & 1).equals(0).select(total, total * square), square * square, bits >> 1]
    return (is_negative & abs(base).differs(1)).select(0, loop.carried[0])


def _shift(op: str, a: Value, count: Value) -> Value:
    width = 8 * a.dtype.itemsize
    fits = (count >= 0) & (count < width)
    shifted = a.binary(op, fits.select(count, width - 1))
    return shifted if op == "shr" and a.dtype.kind == "i" else fits.select(shifted, 0)


_ON_ANY: dict[str, Callable[..., Value]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge")},
    "eq": lambda a, b: a.equals(b),
    "ne": lambda a, b: a.differs(b),
    "isnan": lambda x: x.differs(x),
    "logical_not": lambda x: x.equals(0),
    "square": lambda x: x * x,
    "sign": _sign,
    "min": partial(_extreme, operator.lt),
    "max": partial(_extreme, operator.gt),
    "min_of_numbers": lambda a, b: (b < a).select(b, a),
    "max_of_numbers": lambda a, b: (b > a).select(b, a),
}
_ON_INTEGERS: dict[str, Callable[..., Value]] = {
    **_ON_ANY,
    **{op: getattr(operator, op) for op in ("and_", "or_", "xor", "invert")},
    **dict.fromkeys(("floor", "ceil", "round"), lambda x: x),
    "floordiv": _floordiv,
    "mod": _mod,
    "truncdiv": _truncdiv,
    "fmod": _fmod,
    "pow": _integer_power,
    "lshift": partial(_shift, "shl"),
    "rshift": partial(_shift, "shr"),
}
_ON_FLOATS: dict[str, Callable[..., Value]] = {
    **_ON_ANY,
    **{op: getattr(elementary, op) for op in ("exp", "expm1", "log", "log1p", "log2", "log10")},
    **{op: getattr(elementary, op) for op in ("tanh", "sigmoid", "erf", "sin", "cos", "atan2", "fmod")},
    **{op: operator.methodcaller("intrinsic", op) for op in ("floor", "ceil", "sqrt")},
    "round": lambda x: x.intrinsic("rint"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "truediv": operator.truediv,
    "floordiv": _float_floordiv,
    "mod": _float_mod,
    "truncdiv": lambda a, b: (a / b).intrinsic("trunc"),
    "pow": elementary.power,
}
