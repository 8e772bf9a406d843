"""The derivative of each primitive. One that has no row here is constant almost everywhere."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pmlang.ir import build
from pmlang.ir.dtypes import DType
from pmlang.ir.expr import Const, Expr

_LEAST_NORMAL = 2.0**-126  # in float32


@dataclass(frozen=True)
class Value:
    """An expression with Python's operators. Numbers that it meets get the type `dtype`."""

    expr: Expr
    dtype: DType

    def _operand(self, other: Value | float) -> Expr:
        return other.expr if isinstance(other, Value) else build.constant(other, self.dtype)

    def apply(self, op: str, *others: Value | float) -> Value:
        return Value(build.apply(op, self.expr, *map(self._operand, others)), self.dtype)

    def choose(self, chosen: Value | float, other: Value | float) -> Value:
        return Value(build.where(self.expr, self._operand(chosen), self._operand(other)), self.dtype)

    def __add__(self, other: Value | float) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Value:
        return Value(self._operand(other), self.dtype) - self

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply("truediv", other)

    def __neg__(self) -> Value:
        return self.apply("neg")


def _extreme(beats: str) -> Callable[..., Sequence[Value]]:
    def rule(g: Value, y: Value, a: Value, b: Value) -> Sequence[Value]:
        # As in PyTorch: a tie with a constant gives 0, as ReLU's does, and other ties share.
        for limit in (a, b):
            if isinstance(limit.expr, Const):
                return (y.apply(beats, limit).choose(g, 0),) * 2
        tied = a.apply("eq", b).choose(g * 0.5, 0)
        return a.apply(beats, b).choose(g, tied), b.apply(beats, a).choose(g, tied)

    return rule


def _power(g: Value, y: Value, a: Value, b: Value) -> Sequence[Value]:
    if isinstance(b.expr, Const) and b.expr.value == 2:
        by_base = g * (a * 2)
    else:
        by_base = b.apply("eq", 0).choose(0, g * (b * a.apply("pow", b - 1)))
    return by_base, a.apply("eq", 0).choose(0, g * (y * a.apply("log")))


def _angle(g: Value, y: Value, a: Value, b: Value) -> Sequence[Value]:
    share = g / (a.apply("square") + b.apply("square"))
    return share * b, -share * a


def product_of_others(term: Value, folded: Callable[[str, Value], Value]) -> Value:
    """For each term of a product, the product of the rest. `folded(op, value)` folds a value over the terms.

    Zeros, infinities and NaNs are counted apart, so that none divides or meets a product that overflowed.
    """

    def among_others(holds: Value) -> Value:
        return folded("add", holds.choose(1, 0)) - holds.choose(1, 0)

    size = term.apply("abs")
    is_zero, is_finite, sign = (
        term.apply("eq", 0),
        size.apply("lt", math.inf),
        term.apply("lt", 0).choose(-1, 1),
    )
    regular = is_finite.choose(is_zero.choose(1, term), sign)
    whole, others_sign = folded("mul", regular), folded("mul", sign) * sign
    log = regular.apply("abs").apply("log")
    by_logs = (folded("add", log) - log).apply("exp") * others_sign
    is_normal = (
        whole.apply("abs").apply("lt", math.inf).choose(whole, 0).apply("abs").apply("gt", _LEAST_NORMAL)
    )
    others = is_normal.choose(whole / regular, by_logs)

    zeros, unbounded = among_others(is_zero), among_others(is_finite.apply("logical_not"))
    zero = is_zero.choose(term, 0)  # which has a derivative
    with_zeros = zeros.apply("eq", 1).choose(folded("add", zero) - zero, 0)
    with_zeros *= others.apply("abs").apply("lt", math.inf).choose(others, others_sign)
    is_undefined = (among_others(term.apply("isnan")) + zeros).apply("gt", 0)
    return unbounded.apply("gt", 0).choose(
        is_undefined.choose(math.nan, others_sign * math.inf), zeros.apply("gt", 0).choose(with_zeros, others)
    )


# (the result's gradient, the result, *operands) -> the gradient of each operand
DERIVATIVES: dict[str, Callable[..., Sequence[Value]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "truediv": lambda g, y, a, b: (g / b, -(g / b) * (a / b)),
    "mod": lambda g, y, a, b: (g, -g * a.apply("floordiv", b)),
    "fmod": lambda g, y, a, b: (g, -g * a.apply("truncdiv", b)),
    "pow": _power,
    "min": _extreme("lt"),
    "max": _extreme("gt"),
    "atan2": _angle,
    "neg": lambda g, y, a: (-g,),
    "square": lambda g, y, a: (g * (a * 2),),
    "abs": lambda g, y, a: (g * a.apply("sign"),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * a.apply("exp"),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "log2": lambda g, y, a: (g / (a * math.log(2)),),
    "log10": lambda g, y, a: (g / (a * math.log(10)),),
    "sqrt": lambda g, y, a: (g / (y * 2),),
    "rsqrt": lambda g, y, a: (g * (y / a * -0.5),),
    "tanh": lambda g, y, a: (g * (1 - y.apply("square")),),
    "sigmoid": lambda g, y, a: (g * (y * (1 - y)),),
    "erf": lambda g, y, a: (g * ((-a.apply("square")).apply("exp") * (2 / math.sqrt(math.pi))),),
    "sin": lambda g, y, a: (g * a.apply("cos"),),
    "cos": lambda g, y, a: (-g * a.apply("sin"),),
}
