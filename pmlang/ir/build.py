"""Constructors for expressions. They fold constants and index arithmetic, and never change a value."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pmlang.ir.affine import Affine, affine, positions
from pmlang.ir.dtypes import BOOL, INT64, OPEN, DType, Scalar, convert, holds, is_float
from pmlang.ir.expr import Apply, Checked, Const, Expr, Index, Load, Reduce, Site, Tensor
from pmlang.ir.primitives import COMPARISONS, FOLDS, KERNEL_PRIMITIVES, PRIMITIVES, identity
from pmlang.ir.sizes import is_below, least, most

TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
_MAX_DIVISOR_BITS = 60  # an Affine may add a divisor to its dividend, which must still fit


def constant(value: Scalar, dtype: DType) -> Const:
    return _whole_constant(value, dtype) if type(value) is int else _constant(value, dtype)


def _constant(value: Scalar, dtype: DType) -> Const:
    return Const((np.asarray(value) if dtype == OPEN else convert(np.asarray(value), dtype)).item(), dtype)


_whole_constant = lru_cache(256)(_constant)  # floats can't be keys, since 0.0 equals -0.0


def count(size: int, dtype: DType) -> Expr:
    """A whole number, or an open size."""
    return cast(affine(size), dtype)


def load(tensor: Tensor, subscripts: Sequence[Affine | Index | int]) -> Load:
    return Load(
        tensor,
        tuple(subscript if isinstance(subscript, Affine) else affine(subscript) for subscript in subscripts),
    )


def whole(tensor: Tensor) -> Load:
    """A tensor's element at `box(tensor.shape)`."""
    return Load(tensor, positions(tensor.shape))


def as_affine(expr: Expr) -> Affine | None:
    if isinstance(expr, Const) and expr.dtype == INT64:
        return affine(expr.value)
    return expr if isinstance(expr, Affine) else None


def as_value(expr: Expr) -> Expr:
    """An expression as an operand or a body, where a whole number is a Const and not an Affine."""
    return Const(expr.offset, INT64) if isinstance(expr, Affine) and not expr.terms else expr


def subscript(value: Expr, extent: int, site: Site) -> Affine:
    """An integer expression as a subscript, checked at run time unless its bounds show it in range."""
    position = as_affine(value)
    if position is not None and is_below(-1, position.low) and is_below(position.high, extent):
        return position
    return affine(Checked(value if position is None else position, extent, site))


def apply(op: str, *operands: Expr) -> Expr:
    """A primitive on operands of one type."""
    operands = tuple(map(as_value, operands))
    primitive, dtype = KERNEL_PRIMITIVES[op], operands[0].dtype
    if OPEN in [operand.dtype for operand in operands]:
        return Apply(op, operands, OPEN)
    constants = [operand for operand in operands if isinstance(operand, Const)]
    if len(constants) == len(operands):
        values = [np.asarray(operand.value, operand.dtype) for operand in constants]
        with np.errstate(all="ignore"):
            return Const(np.asarray(primitive.compute(*values)).item(), primitive.result_dtype(dtype))
    if (folded := index_arithmetic(op, operands)) is not None:
        return folded
    if dtype == BOOL and op in ("and_", "or_"):
        neutral = TRUE if op == "and_" else FALSE
        for one, other in (operands, operands[::-1]):
            if isinstance(one, Const):
                return other if one is neutral else one
    if op in ("eq", "ne") and operands[0] is operands[1] and is_float(dtype):
        unordered = apply("isnan", operands[0])  # shader compilers fold x != x away
        return unordered if op == "ne" else negate(unordered)
    return Apply(op, operands, primitive.result_dtype(dtype))


def index_arithmetic(op: str, operands: Sequence[Expr]) -> Expr | None:
    """The result as an Affine or a constant, if the operands are Affine and their bounds allow it."""
    a, b = as_affine(operands[0]), as_affine(operands[-1])
    if a is None or b is None:
        return None
    # Later guards may settle more about open sizes, so those answers aren't kept.
    return (_on_affines.__wrapped__ if a.scope or b.scope else _on_affines)(op, a, b)


@lru_cache(1 << 12)
def _on_affines(op: str, a: Affine, b: Affine) -> Expr | None:
    if op in COMPARISONS:
        return _decide(op, a - b)
    result = _combine(op, a, b)
    return as_value(result) if result is not None and holds(INT64, result.low, result.high) else None


def _combine(op: str, a: Affine, b: Affine) -> Affine | None:
    if op in ("mul", "and_") and b.varying:
        a, b = b, a
    number = None if b.varying else b.constant
    match op, number:
        case "add", _:
            return a + b
        case "sub", _:
            return a - b
        case "neg", _:
            return -a
        case "min" | "max", _ if most((a - b).high) <= 0 or least((a - b).low) >= 0:
            return a if (most((a - b).high) <= 0) == (op == "min") else b
        case "mul", _ if number is not None:
            return a * number
        case "floordiv" | "mod", _ if number is not None and _is_divisor(number):
            return a // number if op == "floordiv" else a % number
        case "lshift" | "rshift", int(bits) if 0 <= bits < _MAX_DIVISOR_BITS:
            return a * 2**bits if op == "lshift" else a // 2**bits
        case "and_", int(mask) if 0 <= mask < 2**_MAX_DIVISOR_BITS and mask & (mask + 1) == 0:
            return a % (mask + 1)
    return None


def _is_divisor(size: int) -> bool:
    low, high = least(size), most(size)
    return low * high > 0 and max(-low, high) < 2**_MAX_DIVISOR_BITS


def _decide(op: str, difference: Affine) -> Const | None:
    compare = PRIMITIVES[op].compute
    signs = {(bound > 0) - (bound < 0) for bound in (least(difference.low), most(difference.high))}
    outcomes = {bool(compare(sign, 0)) for sign in range(min(signs), max(signs) + 1)}
    return Const(outcomes.pop(), BOOL) if len(outcomes) == 1 else None


def cast(operand: Expr, dtype: DType) -> Expr:
    operand = as_value(operand)
    match operand:
        case _ if operand.dtype == dtype:
            return operand
        case Const(value, source):
            return constant(value if source == OPEN else source.type(value), dtype)
        case Apply("where", (condition, Const() as chosen, Const() as other)):
            return where(condition, cast(chosen, dtype), cast(other, dtype))
    return Apply("cast", (operand,), dtype)


def where(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    chosen, other = as_value(chosen), as_value(other)
    if isinstance(condition, Const):
        return chosen if condition.value else other
    is_open = condition.dtype == OPEN or chosen.dtype != other.dtype
    return Apply("where", (condition, chosen, other), OPEN if is_open else chosen.dtype)


def negate(condition: Expr) -> Expr:
    return apply("logical_not", condition)


def all_of(conditions: Sequence[Expr]) -> Expr:
    """The conjunction of conditions that are each safe to evaluate."""
    result: Expr = TRUE
    for condition in conditions:
        result = condition if result is TRUE else apply("and_", result, condition)
    return result


def within(position: Affine, extent: int) -> Expr:
    """0 <= position < extent, without the tests that the bounds already settle."""
    return all_of([apply("ge", position, affine(0)), apply("lt", position, affine(extent))])


def reduce(op: str, over: Sequence[Index], body: Expr) -> Expr:
    if op in FOLDS and any(index.extent == 0 for index in over):
        return constant(identity(op, body.dtype), body.dtype)
    return Reduce(op, tuple(over), as_value(body))
