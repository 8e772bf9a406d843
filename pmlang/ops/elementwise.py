"""Operators that work element by element, with NumPy's broadcasting: arithmetic, functions, activations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from pmlang import lang as pm
from pmlang.errors import ShapeError
from pmlang.lang.node import Shape, show_shape
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import broadcast_shape
from pmlang.lang.template import give_shape
from pmlang.ops.defining import (
    Operand,
    assign,
    dims_of,
    named_template,
    one_of,
    result_indices,
    stretched,
    template,
)
from pmlang.ops.symbolic import is_number

Subscripts = tuple[Operand, ...]


def _broadcast(*operands: Operand) -> Shape:
    return broadcast_shape(*map(dims_of, operands))


def _get_elem_indices(a: Operand, b: Operand, out: Operand) -> tuple[Subscripts, Subscripts, Subscripts]:
    """Subscripts for `out[io] = a[ia] + b[ib]`. Shapes that don't broadcast are matched by equal sizes."""
    try:
        shape = _broadcast(a, b)
    except ShapeError:
        if not out.has_shape:
            raise
        at = pm.indices(*out.dims)
        return _matched(a, out, at), _matched(b, out, at, from_end=True), at
    shape = broadcast_shape(shape, out.dims)
    at = result_indices(out, shape)
    return stretched(at, shape, dims_of(a)), stretched(at, shape, dims_of(b)), at


def _matched(operand: Operand, out: Operand, at: Subscripts, from_end: bool = False) -> Subscripts:
    """For each of the operand's axes, the index of the next axis of `out` that has its size."""
    order = -1 if from_end else 1
    free = iter(list(zip(out.dims, at))[::order])
    found = [
        0 if is_number(size, 1) else next((k for extent, k in free if extent == size), None)
        for size in dims_of(operand)[::order]
    ]
    if any(subscript is None for subscript in found):
        shapes = show_shape(dims_of(operand)), show_shape(out.dims)
        raise ShapeError(
            f"the shape {shapes[0]} doesn't fit '{out.name}', of shape {shapes[1]}", user_source()
        )
    return tuple(found[::order])


def _combine(function: Callable[[Any, Any], Any], a: Operand, b: Operand, out: Operand) -> None:
    try:
        shape = _broadcast(a, b)
    except ShapeError:
        ia, ib, io = _get_elem_indices(a, b, out)
        out[io] = function(a[ia], b[ib])
    else:
        give_shape(out, shape)
        out[()] = function(a, b)


def _binary(name: str, function: Callable[[Any, Any], Any], meaning: str) -> type[pm.Template]:
    def formula(a: Operand, b: Operand, out: Operand) -> None:
        _combine(function, a, b, out)

    return named_template(formula, name, meaning)


_truth = partial(pm.cast, bool)

elem_add = _binary("elem_add", operator.add, "a + b.")
elem_sub = _binary("elem_sub", operator.sub, "a - b.")
elem_mul = _binary("elem_mul", operator.mul, "a * b.")
elem_div = _binary("elem_div", operator.truediv, "a / b.")
elem_truncdiv = _binary("elem_truncdiv", pm.truncdiv, "a / b, rounded towards zero.")
elem_mod = _binary("elem_mod", operator.mod, "The remainder that has the sign of `b`.")
elem_fmod = _binary("elem_fmod", pm.fmod, "The remainder that has the sign of `a`.")
elem_min = _binary("elem_min", pm.minimum, "The lesser.")
elem_max = _binary("elem_max", pm.maximum, "The greater.")
elem_greater = _binary("elem_greater", operator.gt, "a > b.")
elem_greater_equal = _binary("elem_greater_equal", operator.ge, "a >= b.")
elem_less = _binary("elem_less", operator.lt, "a < b.")
elem_less_equal = _binary("elem_less_equal", operator.le, "a <= b.")
elem_equal = _binary("elem_equal", pm.equal, "a == b.")
elem_and = _binary("elem_and", lambda a, b: _truth(a) & _truth(b), "Whether both are nonzero.")
elem_or = _binary("elem_or", lambda a, b: _truth(a) | _truth(b), "Whether either is nonzero.")
elem_bit_and = _binary("elem_bit_and", operator.and_, "a & b.")
elem_bit_or = _binary("elem_bit_or", operator.or_, "a | b.")
elem_xor = _binary("elem_xor", operator.xor, "a ^ b.")
elem_lshift = _binary("elem_lshift", operator.lshift, "a << b.")
elem_rshift = _binary("elem_rshift", operator.rshift, "a >> b.")


@template
def elem_pow(val: Operand, out: Operand, exp: Operand) -> None:
    """`val` to the power `exp`, which is a number or an array."""
    _combine(lambda x, y: pm.square(x) if not dims_of(y) and is_number(y, 2) else x**y, val, exp, out)


@template
def elem_where(condition: Operand, a: Operand, b: Operand, out: Operand) -> None:
    """`a` where the condition holds, else `b`."""
    give_shape(out, _broadcast(condition, a, b))
    out[()] = pm.where(condition, a, b)


@template
def elem_clip(x: Operand, out: Operand, minval: Operand = None, maxval: Operand = None) -> None:
    """`x` limited to a range. Either end may be None."""
    assign(out, pm.clip(minval, maxval, x))


@template
def elem_cast(x: Operand, out: Operand, to: Any) -> None:
    """`x` in the type `to`."""
    assign(out, pm.cast(to, x))


@template
def elem_is_inf(x: Operand, out: Operand, positive: bool = True, negative: bool = True) -> None:
    """Whether x is an infinity of one of the chosen signs."""
    assign(out, (pm.equal(x, math.inf) & bool(positive)) | (pm.equal(x, -math.inf) & bool(negative)))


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


def _unary(name: str, function: Callable[[Any], Any], meaning: str) -> type[pm.Template]:
    def formula(x: Operand, out: Operand) -> None:
        assign(out, function(x))

    return named_template(formula, name, meaning)


elem_sigmoid = _unary("elem_sigmoid", pm.sigmoid, "1 / (1 + exp(-x)).")
elem_tanh = _unary("elem_tanh", pm.tanh, "The hyperbolic tangent.")
elem_exp = _unary("elem_exp", pm.exp, "e to the power x.")
elem_expm1 = _unary("elem_expm1", pm.expm1, "exp(x) - 1, accurate near 0.")
elem_log = _unary("elem_log", pm.log, "The natural logarithm.")
elem_log1p = _unary("elem_log1p", pm.log1p, "log(1 + x), accurate near 0.")
elem_sqrt = _unary("elem_sqrt", pm.sqrt, "The square root.")
elem_floor = _unary("elem_floor", pm.floor, "Rounded down.")
elem_ceil = _unary("elem_ceil", pm.ceil, "Rounded up.")
elem_round = _unary("elem_round", pm.round, "Rounded to the nearest whole number, and ties to the even one.")
elem_not = _unary("elem_not", pm.logical_not, "Whether x is zero.")
elem_invert = _unary("elem_invert", operator.invert, "Every bit flipped.")
reciprocal = _unary("reciprocal", lambda x: 1 / x, "1 / x.")
elem_neg = _unary("elem_neg", operator.neg, "-x.")
elem_abs = _unary("elem_abs", pm.abs, "The magnitude.")
elem_sign = _unary("elem_sign", pm.sign, "-1, 0 or 1.")
elem_is_nan = _unary("elem_is_nan", pm.isnan, "Whether x is NaN.")
elem_erf = _unary("elem_erf", pm.erf, "The error function.")
elem_sin = _unary("elem_sin", pm.sin, "The sine.")
elem_cos = _unary("elem_cos", pm.cos, "The cosine.")
elem_tan = _unary("elem_tan", lambda x: pm.sin(x) / pm.cos(x), "The tangent.")
elem_asin = _unary("elem_asin", lambda x: pm.atan2(x, _other_leg(x)), "The inverse sine.")
elem_acos = _unary("elem_acos", lambda x: pm.atan2(_other_leg(x), x), "The inverse cosine.")
elem_atan = _unary("elem_atan", lambda x: pm.atan2(x, 1), "The inverse tangent.")
elem_cosh = _unary("elem_cosh", _cosh, "The hyperbolic cosine.")
elem_acosh = _unary(
    "elem_acosh", lambda x: 2 * _asinh(pm.sqrt((x - 1) / 2)), "The inverse hyperbolic cosine."
)
elem_atanh = _unary(
    "elem_atanh", lambda x: (pm.log1p(x) - pm.log1p(-x)) / 2, "The inverse hyperbolic tangent."
)
elem_square = _unary("elem_square", pm.square, "x * x.")


@template
def elem_sinh(x: Operand, out: Operand) -> None:
    """The hyperbolic sine."""
    # Where tanh has reached 1, its gradient of 0 must not meet an infinite cosh.
    is_far = pm.abs(x) > 20
    assign(out, pm.where(is_far, pm.sign(x), pm.tanh(x)) * _cosh(x))


@template
def elem_asinh(x: Operand, out: Operand) -> None:
    """The inverse hyperbolic sine."""
    size = _asinh(pm.where(x < 0, -x, x))  # with `abs` and `sign`, the gradient at 0 would be 0
    assign(out, pm.where(x < 0, -size, size))


@template
def relu(inp: Operand, out: Operand) -> None:
    """max(x, 0)."""
    assign(out, pm.maximum(inp, 0))


@template
def relu1d(inp: Operand, out: Operand) -> None:
    """`relu`, under the name that it has for vectors."""
    assign(out, pm.maximum(inp, 0))


@template
def leaky_relu(inp: Operand, out: Operand, alpha: Operand = 0.01) -> None:
    """x, times `alpha` where it is negative. `alpha` may be an array that broadcasts."""
    assign(out, pm.where(inp > 0, inp, inp * alpha))


@template
def gelu(inp: Operand, out: Operand, approximate: str = "none") -> None:
    """x times the normal distribution function at x. `approximate="tanh"` gives the tanh form."""
    if one_of(approximate, ("none", "tanh"), "gelu's approximate") == "tanh":
        odd: Operand = pm.tanh(math.sqrt(2 / math.pi) * (inp + 0.044715 * pm.square(inp) * inp))
    else:
        odd = pm.erf(inp * math.sqrt(0.5))
    assign(out, 0.5 * inp * (1 + odd))


def smooth_relu(x: Operand) -> Operand:
    return pm.where(x > 0, x, 0) + pm.log1p(pm.exp(pm.where(x > 0, -x, x)))


@template
def softplus(inp: Operand, out: Operand) -> None:
    """log(1 + exp(x)), without overflow."""
    assign(out, smooth_relu(inp))


@template
def silu(x: Operand, out: Operand) -> None:
    """x * sigmoid(x)."""
    assign(out, x * pm.sigmoid(x))


@template
def swiglu(gate: Operand, up: Operand, out: Operand) -> None:
    """silu(gate) * up."""
    assign(out, gate * pm.sigmoid(gate) * up)


@template
def dropout(x: Operand, y: Operand, ratio: float = 0.0) -> None:
    """Dropout at inference, which copies."""
    assign(y, x)
