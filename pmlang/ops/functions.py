"""Functions of one array, element by element."""

from __future__ import annotations

import math

from pmlang import lang as pm
from pmlang.ops.defining import Operand, assign, template


def _cosh(x: Operand) -> Operand:
    """exp(x) overflows a little before the result does, and near 0 the two halves' gradients cancel."""
    is_small = pm.abs(x) < 1
    excess = pm.expm1(pm.where(is_small, x, 0))
    half = pm.exp(pm.abs(x) - 1) * (math.e / 2)
    return pm.where(is_small, 1 + pm.square(excess) / (2 + 2 * excess), half + 0.25 / half)


def _other_leg(x: Operand) -> Operand:
    """sqrt(1 - x * x). Under one root, the gradient at 1 would be an infinity times the factor 0."""
    return pm.sqrt(1 - x) * pm.sqrt(1 + x)


def _asinh(size: Operand) -> Operand:
    """For sizes from 0 up, without squaring a large one."""
    is_small = size < 1
    small, large = pm.where(is_small, size, 0), pm.where(is_small, 1, size)
    near_zero = pm.log1p(small + pm.square(small) / (1 + pm.sqrt(1 + pm.square(small))))
    return pm.where(is_small, near_zero, pm.log(large) + pm.log1p(pm.sqrt(1 + pm.square(1 / large))))


@template
def elem_sigmoid(x: Operand, out: Operand) -> None:
    """1 / (1 + exp(-x))."""
    assign(out, pm.sigmoid(x))


@template
def elem_tanh(x: Operand, out: Operand) -> None:
    """The hyperbolic tangent."""
    assign(out, pm.tanh(x))


@template
def elem_exp(x: Operand, out: Operand) -> None:
    """e to the power x."""
    assign(out, pm.exp(x))


@template
def elem_expm1(x: Operand, out: Operand) -> None:
    """exp(x) - 1, accurate near 0."""
    assign(out, pm.expm1(x))


@template
def elem_log(x: Operand, out: Operand) -> None:
    """The natural logarithm."""
    assign(out, pm.log(x))


@template
def elem_log1p(x: Operand, out: Operand) -> None:
    """log(1 + x), accurate near 0."""
    assign(out, pm.log1p(x))


@template
def elem_sqrt(x: Operand, out: Operand) -> None:
    """The square root."""
    assign(out, pm.sqrt(x))


@template
def elem_floor(x: Operand, out: Operand) -> None:
    """Rounded down."""
    assign(out, pm.floor(x))


@template
def elem_ceil(x: Operand, out: Operand) -> None:
    """Rounded up."""
    assign(out, pm.ceil(x))


@template
def elem_round(x: Operand, out: Operand) -> None:
    """Rounded to the nearest whole number, and ties to the even one."""
    assign(out, pm.round(x))


@template
def elem_not(x: Operand, out: Operand) -> None:
    """Whether x is zero."""
    assign(out, pm.logical_not(x))


@template
def elem_invert(x: Operand, out: Operand) -> None:
    """Every bit flipped."""
    assign(out, ~x)


@template
def reciprocal(x: Operand, out: Operand) -> None:
    """1 / x."""
    assign(out, 1 / x)


@template
def elem_neg(x: Operand, out: Operand) -> None:
    """-x."""
    assign(out, -x)


@template
def elem_abs(x: Operand, out: Operand) -> None:
    """The magnitude."""
    assign(out, pm.abs(x))


@template
def elem_sign(x: Operand, out: Operand) -> None:
    """-1, 0 or 1."""
    assign(out, pm.sign(x))


@template
def elem_is_nan(x: Operand, out: Operand) -> None:
    """Whether x is NaN."""
    assign(out, pm.isnan(x))


@template
def elem_erf(x: Operand, out: Operand) -> None:
    """The error function."""
    assign(out, pm.erf(x))


@template
def elem_sin(x: Operand, out: Operand) -> None:
    """The sine."""
    assign(out, pm.sin(x))


@template
def elem_cos(x: Operand, out: Operand) -> None:
    """The cosine."""
    assign(out, pm.cos(x))


@template
def elem_tan(x: Operand, out: Operand) -> None:
    """The tangent."""
    assign(out, pm.sin(x) / pm.cos(x))


@template
def elem_asin(x: Operand, out: Operand) -> None:
    """The inverse sine."""
    assign(out, pm.atan2(x, _other_leg(x)))


@template
def elem_acos(x: Operand, out: Operand) -> None:
    """The inverse cosine."""
    assign(out, pm.atan2(_other_leg(x), x))


@template
def elem_atan(x: Operand, out: Operand) -> None:
    """The inverse tangent."""
    assign(out, pm.atan2(x, 1))


@template
def elem_sinh(x: Operand, out: Operand) -> None:
    """The hyperbolic sine."""
    # Where tanh has reached 1, its gradient of 0 must not meet an infinite cosh.
    is_far = pm.abs(x) > 20
    assign(out, pm.where(is_far, pm.sign(x), pm.tanh(x)) * _cosh(x))


@template
def elem_cosh(x: Operand, out: Operand) -> None:
    """The hyperbolic cosine."""
    assign(out, _cosh(x))


@template
def elem_asinh(x: Operand, out: Operand) -> None:
    """The inverse hyperbolic sine."""
    size = _asinh(pm.where(x < 0, -x, x))  # with `abs` and `sign`, the gradient at 0 would be 0
    assign(out, pm.where(x < 0, -size, size))


@template
def elem_acosh(x: Operand, out: Operand) -> None:
    """The inverse hyperbolic cosine."""
    assign(out, 2 * _asinh(pm.sqrt((x - 1) / 2)))


@template
def elem_atanh(x: Operand, out: Operand) -> None:
    """The inverse hyperbolic tangent."""
    assign(out, (pm.log1p(x) - pm.log1p(-x)) / 2)


@template
def elem_square(x: Operand, out: Operand) -> None:
    """x * x."""
    assign(out, pm.square(x))
