"""The elementary functions in 32-bit fixed point, from adds, products, shifts and comparisons.

Each is a polynomial on a short interval, to which shifts or a clamp bring the argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from pmlang.ir import Apply, Expr
from pmlang.ir.build import apply, cast, constant
from pmlang.ir.dtypes import INT64, Array
from pmlang.ir.special import erf as real_erf
from pmlang.passes.quantize.forms import top_of, type_of

Scaled = tuple[Expr, float]  # integers, and what 1 stands for

_INT32 = type_of(32)
EXPONENT_FRACTION, LOGARITHM_FRACTION, ARGUMENT_FRACTION = 12, 20, 15
# What 1 stands for in the argument of `exp`, so that the bits above the fraction count halvings.
EXPONENT_UNIT = math.log(2) / 2**EXPONENT_FRACTION
# Past these arguments the function is taken to be 1. They give the least error at the degrees used below.
REACH = {"erf": 2.3, "tanh": 4.1}


_whole = lru_cache(1 << 10)(constant)  # every use of a function has the same ones


def with_number(op: str, value: Expr, number: float) -> Expr:
    return apply(op, value, _whole(round(number), value.dtype))


def shifted_product(a: Expr, b: Expr, shift: int) -> Expr:
    """a * b >> shift in the type of `a`, without losing the product's high bits."""
    return cast(with_number("rshift", apply("mul", cast(a, INT64), cast(b, INT64)), shift), a.dtype)


def saturated(value: Expr, bits: int) -> Expr:
    match value:
        case Apply("cast", (product,)) if product.dtype == INT64:
            value = product  # the lanes saturate it, where its type would wrap
    top = top_of(bits)
    return cast(with_number("min", with_number("max", value, -top - 1), top), type_of(bits))


@cache
def _fitted(function: Callable[[Array], Array], powers: range, reach: float = 0) -> tuple[float, ...]:
    """The coefficients with the least largest error on [0, 1], by Lawson's reweighted least squares.

    With a `reach`, they fit the function up to there, and give 1 at the end.
    """
    points = np.linspace(0, 1, 257)
    basis, wanted = points[:, None] ** np.array(powers), function(points * (reach or 1))
    importance, shares = np.ones_like(points), np.ones_like(points)
    if reach:
        wanted[-1], importance[-1] = 1, 1000
    for _ in range(30):
        weights = importance * np.sqrt(shares)
        coefficients = np.linalg.lstsq(basis * weights[:, None], wanted * weights)[0]
        shares *= np.abs(basis @ coefficients - wanted) * importance + 1e-9
        shares /= shares.sum()
    return tuple(coefficients.round(7).tolist())  # so that every machine's LAPACK gives the same words


def _horner(x: Expr, fraction: int, coefficients: Sequence[float]) -> Scaled:
    """A polynomial of x / 2 ** fraction in [0, 1]. Its leading coefficient goes into the scale for free."""
    *lower, leading = coefficients
    *rest, second = (coefficient / abs(leading) for coefficient in lower)
    working = min(29 - math.ceil(math.log2(sum(map(abs, coefficients)) / abs(leading))), 2 * fraction)
    value = apply("add" if leading > 0 else "sub", constant(round(second * 2**fraction), _INT32), x)
    bits = fraction
    for coefficient in reversed(rest):
        value = with_number(
            "add", shifted_product(value, x, bits + fraction - working), coefficient * 2**working
        )
        bits = working
    return value, abs(leading) / 2**bits


def _odd(x: Expr, even: Expr, coefficients: Sequence[float]) -> Scaled:
    """x times a polynomial of `even`, which is its square or its magnitude."""
    value, scale = _horner(even, ARGUMENT_FRACTION, coefficients)
    return shifted_product(value, x, ARGUMENT_FRACTION), scale


def erf(argument: Expr) -> Scaled:
    """Within 0.0012, of argument * REACH / 2 ** 15."""
    x = cast(saturated(argument, 16), _INT32)
    return _odd(x, shifted_product(x, x, ARGUMENT_FRACTION), _fitted(real_erf, range(1, 10, 2), REACH["erf"]))


def tanh(argument: Expr) -> Scaled:
    """Within 0.0007, of argument * REACH / 2 ** 15."""
    x = cast(saturated(argument, 16), _INT32)
    return _odd(x, apply("abs", x), _fitted(np.tanh, range(1, 8), REACH["tanh"]))


def _half_turn(x: Array) -> Array:
    return np.sin(np.pi * x)


def sine(argument: Expr) -> Scaled:
    """Within 0.0005, of argument / 2 ** 16 turns."""
    x = cast(cast(argument, type_of(16)), _INT32)
    return _odd(x, shifted_product(x, x, ARGUMENT_FRACTION), _fitted(_half_turn, range(1, 8, 2)))


def _halving(x: Array) -> Array:
    return np.exp2(-x)


def halved(times: Expr, bits: int, is_coarse: bool, is_positive: bool) -> Scaled:
    """2 ** (-times / 2 ** bits), and at most 1: within 0.03% of itself, or if coarse, within 0.3%."""
    times = with_number("min", times if is_positive else with_number("max", times, 0), 31 << bits)
    fraction = with_number("and_", times, 2**bits - 1)
    value, scale = _horner(fraction, bits, _fitted(_halving, range(3 if is_coarse else 4)))
    return apply("rshift", value, with_number("and_", with_number("rshift", times, bits), 31)), scale


def _log2_of_one_plus(x: Array) -> Array:
    return np.log2(1 + x)


def log2(x: Expr) -> Expr:
    """(log2(x) - 30) * 2 ** 20, within 0.0002. What is below 1 counts as 1."""
    x = with_number("max", x, 1)
    doublings: Expr | None = None
    for places in (16, 8, 4, 2, 1):  # a binary search for the leading bit, which ends up as bit 30
        shift = cast(with_number("lt", x, 2 ** (31 - places)), _INT32)
        shift = with_number("mul", shift, places) if places > 1 else shift
        x, doublings = apply("lshift", x, shift), apply("add", doublings, shift) if doublings else shift
    assert doublings
    excess = with_number("sub", with_number("rshift", x, 30 - ARGUMENT_FRACTION), 2**ARGUMENT_FRACTION)
    value, scale = _odd(excess, excess, _fitted(_log2_of_one_plus, range(1, 5)))
    part = shifted_product(value, constant(round(scale * 2 ** (LOGARITHM_FRACTION + 30)), _INT32), 30)
    return apply("sub", part, with_number("mul", doublings, 2**LOGARITHM_FRACTION))
