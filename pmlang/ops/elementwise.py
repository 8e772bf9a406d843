"""Operators that work element by element, with NumPy's broadcasting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from pmlang import lang as pm
from pmlang.errors import ShapeError
from pmlang.lang.node import Shape, show_shape
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import broadcast_shape
from pmlang.lang.template import give_shape
from pmlang.ops.defining import Operand, assign, dims_of, result_indices, stretched, template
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
        0 if is_number(size, 1) else next((k for own, k in free if own == size), None)
        for size in dims_of(operand)[::order]
    ]
    if any(each is None for each in found):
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


@template
def elem_add(a: Operand, b: Operand, out: Operand) -> None:
    """a + b."""
    _combine(operator.add, a, b, out)


@template
def elem_sub(a: Operand, b: Operand, out: Operand) -> None:
    """a - b."""
    _combine(operator.sub, a, b, out)


@template
def elem_mul(a: Operand, b: Operand, out: Operand) -> None:
    """a * b."""
    _combine(operator.mul, a, b, out)


@template
def elem_div(a: Operand, b: Operand, out: Operand) -> None:
    """a / b."""
    _combine(operator.truediv, a, b, out)


@template
def elem_truncdiv(a: Operand, b: Operand, out: Operand) -> None:
    """a / b, rounded towards zero."""
    _combine(pm.truncdiv, a, b, out)


@template
def elem_mod(a: Operand, b: Operand, out: Operand) -> None:
    """The remainder that has the sign of `b`."""
    _combine(operator.mod, a, b, out)


@template
def elem_fmod(a: Operand, b: Operand, out: Operand) -> None:
    """The remainder that has the sign of `a`."""
    _combine(pm.fmod, a, b, out)


@template
def elem_min(a: Operand, b: Operand, out: Operand) -> None:
    """The lesser."""
    _combine(pm.minimum, a, b, out)


@template
def elem_max(a: Operand, b: Operand, out: Operand) -> None:
    """The greater."""
    _combine(pm.maximum, a, b, out)


@template
def elem_greater(a: Operand, b: Operand, out: Operand) -> None:
    """a > b."""
    _combine(operator.gt, a, b, out)


@template
def elem_greater_equal(a: Operand, b: Operand, out: Operand) -> None:
    """a >= b."""
    _combine(operator.ge, a, b, out)


@template
def elem_less(a: Operand, b: Operand, out: Operand) -> None:
    """a < b."""
    _combine(operator.lt, a, b, out)


@template
def elem_less_equal(a: Operand, b: Operand, out: Operand) -> None:
    """a <= b."""
    _combine(operator.le, a, b, out)


@template
def elem_equal(a: Operand, b: Operand, out: Operand) -> None:
    """a == b."""
    _combine(pm.equal, a, b, out)


@template
def elem_and(a: Operand, b: Operand, out: Operand) -> None:
    """Whether both are nonzero."""
    _combine(lambda x, y: pm.cast(bool, x) & pm.cast(bool, y), a, b, out)


@template
def elem_or(a: Operand, b: Operand, out: Operand) -> None:
    """Whether either is nonzero."""
    _combine(lambda x, y: pm.cast(bool, x) | pm.cast(bool, y), a, b, out)


@template
def elem_bit_and(a: Operand, b: Operand, out: Operand) -> None:
    """a & b."""
    _combine(operator.and_, a, b, out)


@template
def elem_bit_or(a: Operand, b: Operand, out: Operand) -> None:
    """a | b."""
    _combine(operator.or_, a, b, out)


@template
def elem_xor(a: Operand, b: Operand, out: Operand) -> None:
    """a ^ b."""
    _combine(operator.xor, a, b, out)


@template
def elem_lshift(a: Operand, b: Operand, out: Operand) -> None:
    """a << b."""
    _combine(operator.lshift, a, b, out)


@template
def elem_rshift(a: Operand, b: Operand, out: Operand) -> None:
    """a >> b."""
    _combine(operator.rshift, a, b, out)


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
