"""Reverse-mode differentiation within one expression: from its gradient to that of each load.

A primitive that has no row in `DERIVATIVES` is constant almost everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from pmlang.ir import build
from pmlang.ir.dtypes import BOOL, OPEN, DType, kind_of
from pmlang.ir.expr import Apply, Const, Expr, Load, Reduce, Tensor
from pmlang.ir.guards import is_in_range
from pmlang.ir.primitives import FOLDS
from pmlang.ir.traverse import loads, postorder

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

    @property
    def is_finite(self) -> Value:
        return self.apply("abs").apply("lt", math.inf)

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

    is_zero, is_finite, sign = term.apply("eq", 0), term.is_finite, term.apply("lt", 0).choose(-1, 1)
    regular = is_finite.choose(is_zero.choose(1, term), sign)
    whole, others_sign = folded("mul", regular), folded("mul", sign) * sign
    log = regular.apply("abs").apply("log")
    by_logs = (folded("add", log) - log).apply("exp") * others_sign
    is_normal = whole.is_finite.choose(whole, 0).apply("abs").apply("gt", _LEAST_NORMAL)
    others = is_normal.choose(whole / regular, by_logs)

    zeros, unbounded = among_others(is_zero), among_others(is_finite.apply("logical_not"))
    zero = is_zero.choose(term, 0)  # which has a derivative
    with_zeros = zeros.apply("eq", 1).choose(folded("add", zero) - zero, 0)
    with_zeros *= others.is_finite.choose(others, others_sign)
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


class Flow(NamedTuple):
    """A gradient that exists only where its guards hold. Each guard is evaluated under those before it."""

    guards: tuple[Expr, ...]
    gradient: Expr


def varying_parts(root: Expr, tensors: Container[Tensor]) -> list[Expr]:
    """The parts that have a derivative with respect to some tensors, operands first."""
    found: dict[Expr, None] = {}
    for expr in postorder(root):
        if kind_of(expr.dtype) not in "fcO":
            continue
        match expr:
            case Load(tensor):
                varies = tensor in tensors
            case Apply("where", (_, *operands)):
                varies = any(operand in found for operand in operands)
            case Apply(op) | Reduce(op):
                is_smooth = op in DERIVATIVES or op in FOLDS or op == "cast"
                varies = is_smooth and any(operand in found for operand in expr.operands)
            case _:
                varies = False
        if varies:
            found[expr] = None
    return list(found) if root in found else []


def all_hold(guards: Sequence[Expr]) -> Expr:
    """The conjunction of guards, in which one is evaluated early only if that is safe."""
    result: Expr = build.TRUE
    for guard in guards:
        is_eager = result.dtype == guard.dtype == BOOL and all(map(is_in_range, loads(guard)))
        if result is build.TRUE or is_eager:
            result = build.all_of([result, guard])
        else:
            result = build.where(result, guard, build.FALSE)
    return result


def _either(a: Expr, b: Expr) -> Expr:
    if a is build.negate(b) or b is build.negate(a):
        return build.TRUE
    return build.where(a, build.TRUE, b) if OPEN in (a.dtype, b.dtype) else build.apply("or_", a, b)


def _joined(a: Flow, b: Flow) -> Flow:
    """The sum of two gradients of one part."""
    shared = 0
    while shared < min(len(a.guards), len(b.guards)) and a.guards[shared] is b.guards[shared]:
        shared += 1
    first, second = (all_hold(side.guards[shared:]) for side in (a, b))
    zero = build.constant(0, a.gradient.dtype)
    total = build.apply("add", build.where(first, a.gradient, zero), build.where(second, b.gradient, zero))
    reached = build.TRUE if build.TRUE in (first, second) else _either(first, second)
    return Flow(a.guards[:shared] + (() if reached is build.TRUE else (reached,)), total)


def pull_back(
    root: Expr, gradient: Expr, stored: Expr, tensors: Container[Tensor]
) -> Iterator[tuple[Load, Flow]]:
    """The gradient of each load of some tensors. `stored` has the root's value, and is cheap to read."""
    parts = varying_parts(root, tensors)
    arriving: dict[Expr, list[Flow]] = {part: [] for part in parts} | {root: [Flow((), gradient)]}
    for expr in reversed(parts):
        if not arriving[expr]:  # only a condition or a subscript reads it
            continue
        guards, total = flow = reduce(_joined, arriving[expr])
        onward: list[tuple[Expr, Flow]] = []
        match expr:
            case Load():
                yield expr, flow
            case Apply("where", (build.TRUE, chosen, _)):  # the other only lends its type, for lowering
                onward.append((chosen, flow))
            case Apply("where", (condition, chosen, other)):
                onward.append((chosen, Flow((*guards, condition), total)))
                onward.append((other, Flow((*guards, build.negate(condition)), total)))
            case Apply("cast", (operand,)):
                converted = total if total.dtype == OPEN else build.cast(total, operand.dtype)
                onward.append((operand, Flow(guards, converted)))
            case Apply(op, operands):
                result = stored if expr is root else expr
                shares = DERIVATIVES[op](*[Value(part, total.dtype) for part in (total, result, *operands)])
                onward += [(operand, Flow(guards, share.expr)) for operand, share in zip(operands, shares)]
        for operand, flow in onward:
            if operand in arriving:
                arriving[operand].append(flow)
