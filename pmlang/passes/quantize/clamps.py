"""Recognising a ReLU or a leaky ReLU that is written with `where`."""

from __future__ import annotations

from dataclasses import replace

from pmlang.ir import Apply, Const, Program, Statement
from pmlang.ir.build import apply
from pmlang.ir.dtypes import is_float
from pmlang.passes.quantize.operands import opened
from pmlang.passes.quantize.placement import Placement


def with_clamps(program: Program) -> Program:
    """where(x < 0, a * x, x) -> max(x, a * x). They differ at NaN, so only where x will be an integer."""
    changed = {
        statement.out: clamp for statement in program.statements if (clamp := _as_clamp(statement, program))
    }
    if not changed:
        return program
    trial = program.with_statements(
        changed.get(statement.out, statement) for statement in program.statements
    ).pruned()
    chosen = Placement(trial).chosen
    kept = (
        changed.get(statement.out, statement) if statement.out in chosen else statement
        for statement in program.statements
    )
    return program.with_statements(kept).pruned()


def _as_clamp(statement: Statement, program: Program) -> Statement | None:
    match statement.body:
        case Apply("where", (condition, chosen, other)) if is_float(statement.out.dtype):
            test = opened(condition, program)
        case _:
            return None
    match test:
        case Apply("gt" | "ge", (x, Const(0))) | Apply("lt" | "le", (Const(0), x)):
            positive, negative = chosen, other
        case Apply("lt" | "le", (x, Const(0))) | Apply("gt" | "ge", (Const(0), x)):
            positive, negative = other, chosen
        case _:
            return None
    match opened(negative, program) if positive is x else None:
        case Const(0):
            return replace(statement, body=apply("max", x, negative))
        case (Apply("mul", (Const(slope), same)) | Apply("mul", (same, Const(slope)))) as scaled if same is x:
            return replace(statement, body=apply("max" if slope <= 1 else "min", x, scaled))
    return None
