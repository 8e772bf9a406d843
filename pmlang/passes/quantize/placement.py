"""Which floating-point statements become integer ones.

Those that are linear up to clamps can. One that only serves statements that can't, such as the mean
in a layer norm, stays as it is: rounding it would lose accuracy and save nothing.
"""

from __future__ import annotations

import math

from pmlang.ir import Apply, Const, Expr, Load, Program, Reduce, Statement, Tensor
from pmlang.ir.primitives import identity
from pmlang.ir.traverse import postorder
from pmlang.passes.quantize.operands import (
    Static,
    has_one_use,
    is_aligned,
    is_view,
    product_of_views,
    uncast,
    viewed,
)

# The terms of a sum that can't overflow 32 bits: 8-bit values, or their products with 7-bit magnitudes.
_MAX_SUMMANDS, _MAX_PRODUCTS = 1 << 23, 1 << 16


def integer_statements(program: Program, static: Static) -> set[Tensor]:
    varying = [statement for statement in program.statements if statement.out not in static]
    chosen: set[Tensor] = set()
    # Those that finish a contraction at no cost of their own, and whether it has weights.
    cheap: dict[Tensor, bool] = {}
    for statement in varying:
        if not _is_quantizable(statement, static):
            continue
        sources = [tensor in chosen or tensor in program.inputs for tensor in static.varying(statement)]
        is_fold = isinstance(statement.body, Reduce)
        if _is_contraction(statement, static):
            cheap[statement.out] = not static.isdisjoint(statement.reads)
        elif not (all(sources) if _multiplies_data(statement, static) else is_fold or any(sources)):
            continue
        elif _finishes(statement, cheap, chosen, program, static):
            cheap[statement.out] = any(map(cheap.get, statement.reads))
        chosen.add(statement.out)
    wanted = set(program.outputs.values())
    for statement in reversed(varying):
        if statement.out not in wanted and statement.out not in cheap:
            chosen.discard(statement.out)
        if statement.out in chosen or (statement.out in wanted and is_view(statement)):
            wanted.update(statement.reads)
    return chosen


def _is_contraction(statement: Statement, static: Static) -> bool:
    """Whether it sums products in which weights, or both operands, are used more than once."""
    factors = product_of_views(statement.body.body) if isinstance(statement.body, Reduce) else None
    if factors is None:
        return False
    first, second = (each.indices for each in factors)
    return any(map(static.covers, factors)) or bool(first - second and second - first)


def _multiplies_data(statement: Statement, static: Static) -> bool:
    return any(
        isinstance(part, Apply) and part.op == "mul" and not any(map(static.covers, part.operands))
        for part in postorder(statement.body)
    )


def _finishes(
    statement: Statement, cheap: dict[Tensor, bool], chosen: set[Tensor], program: Program, static: Static
) -> bool:
    """Whether it adds a bias, a scale, a clamp or a residual. A mask would swamp the range."""

    def is_mild(operand: Load) -> bool:
        if operand.tensor in static:
            return len(operand.indices) <= (1 if any(map(cheap.get, statement.reads)) else 0)
        readers = program.consumers[operand.tensor]
        is_rounded = operand.tensor in chosen or any(_is_contraction(each, static) for each in readers)
        return is_rounded and is_aligned(operand, statement)

    follows = any(each.tensor in cheap and has_one_use(each.tensor, program) for each in statement.loads)
    return follows and not isinstance(statement.body, Reduce) and all(map(is_mild, statement.loads))


def _is_quantizable(statement: Statement, static: Static) -> bool:
    body = statement.body
    if statement.write or statement.out.dtype.kind != "f" or not statement.points or body.can_fail:
        return False
    if not isinstance(body, Reduce):
        return not is_view(statement) and _is_linear(body, static)
    if body.op == "add":
        factors = product_of_views(body.body) or [body.body]
        fits = statement.points // statement.out.size <= (_MAX_PRODUCTS if factors[1:] else _MAX_SUMMANDS)
        return fits and all(_is_padded_with(each, 0) for each in factors)
    return body.op in ("max", "min") and _is_padded_with(body.body, 0, identity(body.op, body.dtype))


def _is_padded_with(expr: Expr, *allowed: complex) -> bool:
    view = viewed(expr)
    return view is not None and all(each.fill.value in allowed for each in view.paddings)


def _is_linear(expr: Expr, static: Static, may_clamp: bool = True) -> bool:
    match expr := uncast(expr):
        case Const(value):
            return math.isfinite(value)
        case _ if static.covers(expr) or _is_padded_with(expr, 0):
            return expr.dtype.kind == "f"
        case Apply("max" | "min", operands) if may_clamp:
            first, second = sorted(operands, key=static.covers)
            return _is_linear(first, static) and (static.covers(second) or _is_linear(second, static, False))
        case Apply("abs", (operand,)) if may_clamp:
            return _is_padded_with(operand, 0)
        case Apply("mul" | "square", operands) if not any(map(static.covers, operands)):
            return all(_is_padded_with(each, 0) for each in operands)
        case Apply("add" | "sub" | "neg" | "mul", operands):
            return all(_is_linear(each, static, False) for each in operands)
        case Apply("truediv", operands) if static.covers(operands[1]):
            return all(_is_linear(each, static, False) for each in operands)
        case Apply("where", (condition, *branches)) if static.covers(condition):
            return all(_is_linear(each, static, False) for each in branches)
    return False
