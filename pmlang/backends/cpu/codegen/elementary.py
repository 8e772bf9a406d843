"""Elementary functions on vectors of float32 or float64, within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from pmlang.backends.cpu.codegen.assembler import Value
from pmlang.ir.dtypes import FLOAT32, FLOAT64, INT32, DType

# Sums whose leading terms are short enough for their products with a whole number to be exact.
_LN2 = {
    FLOAT32: (0.693359375, math.log(2) - 0.693359375),
    FLOAT64: (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")),
}
_PI = tuple(map(float.fromhex, ("0x1.921fb544p+1", "0x1.0b4611a6p-33", "0x1.3198a2e037073p-68")))
_LARGEST_ANGLE = 1e6
_AVX_LANES = 8
_LONGEST_CHAIN = 8  # coefficients for Horner's rule
_LONGEST_PRODUCT = 64  # as an exponent
_MOST_ROUNDINGS = 4  # that a power may take as they come
_CURRENT_ROUNDING = 4  # _MM_FROUND_CUR_DIRECTION
# (exp(r) - 1 - r) / r**2 for |r| < 0.35: through Chebyshev's points, and by Taylor's series.
_EXP = {
    FLOAT32: [0.5, 0.166665734, 0.0416665502, 0.00836376702, 0.00139269181],
    FLOAT64: [1 / math.factorial(n) for n in range(2, 14)],
}
# erf(x) / x as a ratio of polynomials in x**2, fitted for the least greatest relative error.
_ERF_ABOVE = (1.12837923, 0.192424685, 0.0555687957, 0.00419193739, 0.000405290572, 6.57202963e-06)
_ERF_BELOW = (1, 0.503865361, 0.117201112, 0.0162064917, 0.00140642317, 7.09927335e-05, 2.48055244e-07)
_ERF_SATURATES = 3.92


def library(name: str, *operands: Value) -> Value:
    """The C library's function, lane by lane."""
    code, dtype = operands[0].code, operands[0].dtype
    name += "f" * (dtype == FLOAT32)
    lanes = range(max(operand.lanes for operand in operands))
    return code.vector_of(
        [code.call(name, dtype, 1, *(operand.lane(lane) for operand in operands)) for lane in lanes]
    )


def at_least(x: Value, low: Value | float) -> Value:
    """One instruction, which keeps a NaN in `x`."""
    return (x < low).select(low, x)


def at_most(x: Value, high: Value | float) -> Value:
    return (x > high).select(high, x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """A long one is split by Estrin's scheme, since in a recurrence each step would wait for the last."""
    if len(coefficients) > _LONGEST_CHAIN:
        parts = coefficients[:4], coefficients[4:8], coefficients[8:]
        first, second, third = (_polynomial(x, part) for part in parts)
        fourth_power = (x * x) * (x * x)
        return third.muladd(fourth_power, second).muladd(fourth_power, first)
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.muladd(x, coefficient)
    return total


def _integers(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def _rounder(dtype: DType) -> float:
    """Adding it rounds to a whole number, which is then the sum's low bits."""
    return 1.5 * 2.0 ** np.finfo(dtype).nmant


def _reduced(x: Value) -> tuple[Value, Value, Value]:
    """(n, r, p) such that exp(x) = 2**n * (1 + r + r * r * p). n is shifted to an exponent's place."""
    r = x
    for part in _LN2[x.dtype]:
        r = _doublings(x).muladd(-part, r)
    rounded = x.muladd(1 / math.log(2), _rounder(x.dtype))
    return rounded.bits_as(_integers(x.dtype)) << np.finfo(x.dtype).nmant, r, _polynomial(r, _EXP[x.dtype])


def _doublings(x: Value) -> Value:
    """The whole number nearest to x / log(2)."""
    return x.muladd(1 / math.log(2), _rounder(x.dtype)) - _rounder(x.dtype)


def _fills_avx512(x: Value) -> bool:
    return x.code.isa.has("avx512f") and x.lanes * x.dtype.itemsize > 32


def _avx512(name: str, *operands: Value, rounds: bool = False) -> Value:
    """An instruction on all lanes of one register."""
    code, first = operands[0].code, operands[0]
    settings = [code.constant(-1, np.dtype(f"i{first.lanes // 8}"))]
    settings += [code.constant(_CURRENT_ROUNDING, INT32)] * rounds
    name = f"llvm.x86.avx512.{name}.{'ps' if first.dtype == FLOAT32 else 'pd'}.512"
    return code.call(name, first.dtype, first.lanes, *operands, first, *settings)


def _scaled(x: Value, exponent: Value) -> Value:
    return _avx512("mask.scalef", x, exponent, rounds=True)


def _power_of_two(exponent: Value, dtype: DType, bias: int = 0) -> Value:
    limits = np.finfo(dtype)
    return (exponent + ((limits.maxexp - 1 + bias) << limits.nmant)).bits_as(dtype)


def exp(x: Value) -> Value:
    limits = np.finfo(x.dtype)
    lowest, highest = (limits.minexp - limits.nmant - 2) * math.log(2), (limits.maxexp + 1) * math.log(2)
    x = at_most(at_least(x, lowest), highest)
    n, r, p = _reduced(x)
    if _fills_avx512(x):
        return x.code.by_registers(
            _scaled, 64 // x.dtype.itemsize, p.muladd(r, 1).muladd(r, 1), _doublings(x)
        )
    half = (n >> 1) & -(1 << limits.nmant)  # two factors reach both subnormal numbers and infinity
    return p.muladd(r, 1).muladd(r, 1) * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)


def expm1(x: Value) -> Value:
    n, r, p = _reduced(at_most(at_least(x, -40), (np.finfo(x.dtype).maxexp + 0.25) * math.log(2)))
    small, half = (r * r).muladd(p, r), _power_of_two(n, x.dtype, -1)
    return n.equals(0).select(small, half.muladd(small, half - 0.5) * 2).intrinsic("copysign", x)


def tanh(x: Value) -> Value:
    n, r, p = _reduced(at_most(abs(x), 20) * 2)
    scale = _power_of_two(n, x.dtype)
    grown = scale.muladd((r * r).muladd(p, r), scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    decayed = exp(-abs(x))
    return (x >= 0).select(1, decayed) / (decayed + 1)


def _logarithm(x: Value, join: Callable[[Value, Value], Value]) -> Value:
    """join(n, log(m)), where x = 2**n * m and m is near 1."""
    limits, integers = np.finfo(x.dtype), _integers(x.dtype)
    is_tiny = x < float(limits.smallest_normal)
    bits = is_tiny.select(x * 2.0**limits.nmant, x).bits_as(integers)
    exponent = (bits - int(x.dtype.type(math.sqrt(0.5)).view(integers))) & -(1 << limits.nmant)
    n = (exponent >> limits.nmant).to(np.dtype("int32")).to(x.dtype) - is_tiny.select(x.like(limits.nmant), 0)
    f = (bits - exponent).bits_as(x.dtype) - 1
    s = f / (f + 2)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if x.dtype == FLOAT32 else 10)])
    usual = join(n, s.muladd((s * s).muladd(series, -f), f))
    odd = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(usual, odd)


def log(x: Value) -> Value:
    high, low = _LN2[x.dtype]
    return _logarithm(x, lambda n, rest: n.muladd(high, n.muladd(low, rest)))


def log2(x: Value) -> Value:
    return _logarithm(x, lambda n, rest: rest.muladd(1 / math.log(2), n))


def log10(x: Value) -> Value:
    """Powers of ten must give whole numbers, which takes more precision than `x` has."""
    return (
        (log(x.to(FLOAT64)) * (1 / math.log(10))).to(FLOAT32) if x.dtype == FLOAT32 else library("log10", x)
    )


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = ((rounded > 0) & (rounded < math.inf)).select((x - (rounded - 1)) / rounded, 0)
    return rounded.equals(1).select(x, log(rounded) + lost)


def erf(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return library("erf", x)
    size, square = abs(x), x * x
    ratio = _polynomial(square, _ERF_ABOVE) * size / _polynomial(square, _ERF_BELOW)
    return (size >= _ERF_SATURATES).select(1, at_most(ratio, 1)).intrinsic("copysign", x)


def _wave(name: str, phase: float, x: Value) -> Value:
    """sin(x + phase * pi). The angle is reduced in float64."""
    r, integers = x.to(FLOAT64), _integers(x.dtype)
    rounded = r.muladd(1 / math.pi, phase) + _rounder(FLOAT64)
    turns = rounded - _rounder(FLOAT64) - phase
    for part in _PI:
        r = turns.muladd(-part, r)
    r = r.to(x.dtype)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7 if x.dtype == FLOAT32 else 11)]
    size = _polynomial(r * r, series).muladd(r * r * r, r)
    sign = rounded.bits_as(_integers(FLOAT64)).to(integers) << (8 * x.dtype.itemsize - 1)
    usual = (size.bits_as(integers) ^ sign).bits_as(x.dtype)
    usual = usual if phase else x.equals(0).select(x, usual)
    return x.code.patched(usual, abs(x) > _LARGEST_ANGLE, lambda: library(name, x.code.pinned(x)))


def sin(x: Value) -> Value:
    return _wave("sin", 0, x)


def cos(x: Value) -> Value:
    return _wave("cos", 0.5, x)


def atan2(y: Value, x: Value) -> Value:
    """The angle is folded into the first octant, and from there to within pi / 8 of 0."""
    code, is_steep = y.code, abs(y) > abs(x)
    rise, run = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    is_high = rise > run * math.tan(math.pi / 8)
    slope = is_high.select(rise - run, rise) / is_high.select(rise + run, run.equals(0).select(1, run))
    series = [(-1) ** k / (2 * k + 1) for k in range(1, 9 if x.dtype == FLOAT32 else 20)]
    angle = _polynomial(slope * slope, series).muladd(slope * slope * slope, slope)
    angle = is_high.select(angle + math.pi / 4, angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    angle = (x.bits_as(_integers(x.dtype)) < 0).select(math.pi - angle, angle)
    is_tiny = (run > 0) & (run < float(np.finfo(x.dtype).smallest_normal))
    is_odd = is_tiny | ~(rise + run < math.inf)
    return code.patched(
        angle.intrinsic("copysign", y), is_odd, lambda: library("atan2", code.pinned(y), code.pinned(x))
    )


def fmod(a: Value, b: Value) -> Value:
    """It is exact while the quotient is a whole number that the type holds, or that rounded up to one."""
    code, size, divisor = a.code, abs(a), abs(b)
    quotient = (size / divisor).intrinsic("floor")
    rest = (-quotient).intrinsic("fma", divisor, size)
    usual = (rest < 0).select(rest + divisor, rest).intrinsic("copysign", a)
    is_odd = ~((quotient < 2.0 ** np.finfo(a.dtype).nmant) & (divisor < math.inf))
    return code.patched(usual, is_odd, lambda: code.pinned(a) % b)


def power(base: Value, exponent: Value) -> Value:
    if base.dtype != FLOAT32:
        return library("pow", base, exponent)
    code = base.code
    usual = exp(log(base.to(FLOAT64)) * exponent.to(FLOAT64)).to(FLOAT32)
    is_odd = ~((base > 0) & (base < math.inf) & (abs(exponent) < math.inf))
    return code.patched(usual, is_odd, lambda: library("pow", code.pinned(base), exponent))


def is_simple_exponent(exponent: float) -> bool:
    return 0 < abs(exponent) <= _LONGEST_PRODUCT and (2.0 * exponent).is_integer()


def simple_power(base: Value, exponent: float) -> Value:
    """A multiple of a half as the exponent, by squaring."""
    whole, half = divmod(abs(exponent), 1)
    if half:  # unlike a root, pow ignores the sign of an infinity or a zero
        base = base.equals(-math.inf).select(math.inf, base if whole % 2 else base + 0)

    def times(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        """Each is a value. In a long product, what its roundings lost may follow."""
        product = a[0] * b[0]
        if abs(exponent) <= _MOST_ROUNDINGS:
            return [product]
        lost = a[0].intrinsic("fma", b[0], -product)
        for rest, other in [*zip(a[1:], b), *zip(b[1:], a)]:
            lost = rest.muladd(other, lost)
        return [product, lost]

    factors, square = [[base.intrinsic("sqrt")]] if half else [], [base]
    for bit in range(int(whole).bit_length()):
        square = times(square, square) if bit else square
        factors += [square] * (int(whole) >> bit & 1)
    product, *lost = reduce(times, factors)
    if lost:  # which is NaN after an overflow, and would drop a zero's sign
        product = (abs(lost[0]) < abs(product)).select(product + lost[0], product)
    return product if exponent > 0 else 1 / product


def can_guess_root(base: Value) -> bool:
    return base.code.isa.has("avx") and base.lanes >= _AVX_LANES


def inverse_root(base: Value, exponent: float) -> Value:
    """The power -0.5 or -1.5 of a vector of float32, from the processor's guess at the former.

    The base must not be negative. A subnormal one may count as zero.
    """
    code, series = base.code, [1, exponent, exponent * (exponent - 1) / 2]
    if _fills_avx512(base):  # its guess has 14 bits, and not 12
        guess, series = code.by_registers(partial(_avx512, "rsqrt14"), 16, base), series[:2]
    else:
        instruction = partial(code.call, "llvm.x86.avx.rsqrt.ps.256", FLOAT32, _AVX_LANES)
        guess = code.by_registers(instruction, _AVX_LANES, base)
    if exponent == -0.5:
        rough, excess = guess, (base * guess).muladd(guess, -1)
    else:
        rough, excess = guess * guess * guess, (guess * guess).muladd(base, -1)
    # At zero and at infinity the rough value is right, and the excess is NaN.
    return rough * _polynomial((excess < 0.01).select(excess, 0.01), series)
