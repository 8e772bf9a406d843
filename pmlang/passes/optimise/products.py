"""Keeping a product in range, in whatever order a target multiplies its terms."""

from __future__ import annotations

from dataclasses import replace

from pmlang.ir import Expr, Program, Reduce, Statement, build
from pmlang.ir.affine import points
from pmlang.ir.definitions import Definitions, by_stretches
from pmlang.ir.derivatives import Value
from pmlang.ir.dtypes import is_float
from pmlang.ir.guards import split_guard
from pmlang.ir.primitives import identity
from pmlang.ir.sizes import most
from pmlang.passes.optimise.folding import is_normal


@by_stretches
def with_checked_products(program: Program) -> Program:
    """prod(x) -> prod(x) if that is a normal number, else prod(sign(x)) * exp(sum(log(abs(x)))).

    The part of [0, 2, 2, ...] that lacks the 0 can overflow, and would then make the whole NaN.
    """
    definitions = Definitions.rewriting(program)
    for statement in program.statements:
        match statement.body, statement.write:
            case Reduce("mul", over) as product, None if is_float(product.dtype) and most(points(over)) > 2:
                statement = replace(statement, body=_checked(statement, product, definitions))
        definitions.add(statement)
    return program.with_statements(definitions)


def _checked(statement: Statement, product: Reduce, definitions: Definitions) -> Expr:
    def folded(op: str, value: Value) -> Value:
        neutral = build.constant(identity(op, product.dtype), product.dtype)
        body = Reduce(op, product.over, build.where(guard, value.expr, neutral))
        total = definitions.define(statement.out.shape, statement.axes, body, note=".part")
        return Value(build.load(total, statement.axes), product.dtype)

    definitions.serve(statement)
    guard, factor, other = split_guard(statement)
    if other is not build.constant(1, product.dtype):
        guard, factor = build.TRUE, product.body
    term = Value(factor, product.dtype)
    plain, sign = folded("mul", term), folded("mul", term.apply("lt", 0).choose(-1, 1))
    by_logs = folded("add", term.apply("abs").apply("log")).apply("exp") * sign
    return build.where(is_normal(plain.expr), plain.expr, by_logs.expr)
