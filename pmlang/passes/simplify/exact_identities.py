"""Algebraic identities that keep every bit of a result, NaN, infinity and the sign of zero included."""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from pmlang.ir import Apply, Const, Expr, Reduce, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.dtypes import BOOL, is_float, kind_of
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.traverse import substitute

# The expression that an operand stands for, which may be in another statement.
Peek = Callable[[Expr], Expr]

_IDEMPOTENT = ("abs", "floor", "ceil", "round", "sign")
_COMMUTATIVE = ("add", "mul", "max", "min", "or_", "xor")


def exact_identity(expr: Expr, peek: Peek, may_fail: Callable[[Expr], bool]) -> Expr | None:
    """An operand that `may_fail` a range check is never dropped."""
    match expr:
        case Reduce(op, over, body) if op in SEARCHES and may_fail(expr):
            first = build.constant(0, expr.dtype)  # a lone term is still read, for its subscripts' sake
            return build.where(build.cast(body, BOOL), first, first) if points(over) == 1 else None
        case Reduce():
            return _without_single_points(expr)
        case Apply("mul", (Const(0), x) | (x, Const(0))) if may_fail(x):
            return None
        case Apply("where", (condition, chosen, other)):
            return chosen if chosen is other and not may_fail(condition) else None
        case Apply(op, (operand,)):
            return _unary(expr, op, operand, peek)
        case Apply(op, (a, Const() as b)) if kind_of(expr.dtype) in "iuf":
            return _with_constant(op, a, b, peek)
        case Apply(op, (Const() as a, b)) if op in _COMMUTATIVE and kind_of(expr.dtype) in "iuf":
            return _with_constant(op, b, a, peek)
        case Apply("max" | "min", (a, b)) if a is b:
            return a
    return None


def _without_single_points(reduction: Reduce) -> Expr | None:
    kept = [index for index in reduction.over if index.extent != 1]
    if not kept and reduction.op in SEARCHES:
        return build.constant(0, reduction.dtype)
    if not kept:
        return reduction.body
    if len(kept) == len(reduction.over):
        return None
    over = box([index.extent for index in kept], reduction.over[0].number)
    return build.reduce(reduction.op, over, substitute(reduction.body, dict(zip(kept, map(affine, over)))))


def _unary(expr: Expr, op: str, operand: Expr, peek: Peek) -> Expr | None:
    if op in ("floor", "ceil", "round") and operand.dtype.kind in "biu":
        return operand
    if op not in ("neg", "invert", "cast", *_IDEMPOTENT):
        return None
    match peek(operand):
        case Apply("cast", (source,)) if op == "cast" and source.dtype == expr.dtype:
            # NumPy calls int64 to float64 safe, though it rounds.
            widens = operand.dtype.itemsize > source.dtype.itemsize
            return source if widens and np.can_cast(source.dtype, operand.dtype) else None
        case Apply(inner, (source,)) if inner == op != "cast":
            return operand if op in _IDEMPOTENT else source
    return None


def _with_constant(op: str, x: Expr, constant: Const, peek: Peek) -> Expr | None:
    is_integer = not is_float(x.dtype)
    match op, constant.value:
        case "mul" | "truediv" | "pow", 1:
            return x
        case "floordiv" | "truncdiv", 1 if is_integer:
            return x
        case "add" | "sub", 0 if is_integer or (math.copysign(1, constant.value) < 0) == (op == "add"):
            return x
        case "or_" | "xor" | "lshift" | "rshift", 0:
            return x
        case "mul", 0 if is_integer:
            return constant
        case "pow", 2:
            return build.apply("square", x)
        case "truediv", divisor if abs(math.frexp(divisor)[0]) == 0.5:
            inverse = build.constant(1 / divisor, x.dtype)
            is_normal = ml_dtypes.finfo(x.dtype).tiny <= abs(inverse.value) < math.inf
            return build.apply("mul", x, inverse) if is_normal else None
        case "max" | "min", _:
            inner = peek(x)
            return x if isinstance(inner, Apply) and inner.op == op and constant in inner.operands else None
    return None
