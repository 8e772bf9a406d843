"""Reverse-mode differentiation within one expression: from its gradient to that of each load."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from pmlang.ir import build
from pmlang.ir.derivatives import DERIVATIVES, Value
from pmlang.ir.dtypes import BOOL, OPEN, kind_of
from pmlang.ir.expr import Apply, Expr, Load, Reduce, Tensor
from pmlang.ir.guards import is_in_range
from pmlang.ir.primitives import FOLDS
from pmlang.ir.traverse import loads, postorder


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
        guards, own = flow = reduce(_joined, arriving[expr])
        onward: list[tuple[Expr, Flow]] = []
        match expr:
            case Load():
                yield expr, flow
            case Apply("where", (build.TRUE, chosen, _)):  # the other only lends its type, for lowering
                onward.append((chosen, flow))
            case Apply("where", (condition, chosen, other)):
                onward.append((chosen, Flow((*guards, condition), own)))
                onward.append((other, Flow((*guards, build.negate(condition)), own)))
            case Apply("cast", (operand,)):
                onward.append(
                    (operand, Flow(guards, own if own.dtype == OPEN else build.cast(own, operand.dtype)))
                )
            case Apply(op, operands):
                values = (
                    Value(value, own.dtype) for value in (own, stored if expr is root else expr, *operands)
                )
                onward += zip(
                    operands, (Flow(guards, derivative.expr) for derivative in DERIVATIVES[op](*values))
                )
        for operand, flow in onward:
            if operand in arriving:
                arriving[operand].append(flow)
