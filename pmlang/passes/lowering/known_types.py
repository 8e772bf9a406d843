"""The types that a graph's declarations settle, although the rest follow the data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pmlang.ir import Apply, Const, Expr, Load, Reduce, Statement, Tensor
from pmlang.ir.dtypes import OPEN, ValueType, promote, python_dtype
from pmlang.ir.primitives import FOLDS, PRIMITIVES, accumulator_dtype

Types = Mapping[Tensor, ValueType | None]


def known_type(expr: Expr, tensors: Types) -> ValueType | None:
    if expr.dtype != OPEN:
        return ValueType(expr.dtype)
    match expr:
        case Const(value):
            return ValueType(python_dtype(value), weak=True)
        case Load(tensor):
            return tensors.get(tensor)
    operands = expr.operands[1:] if isinstance(expr, Apply) and expr.op == "where" else expr.operands
    types = [each for operand in operands if (each := known_type(operand, tensors)) is not None]
    if len(types) < len(operands):
        return None
    match expr:
        case Reduce(op) if op in FOLDS and types[0].dtype == accumulator_dtype(op, types[0].dtype):
            return types[0]
        case Apply("where") if types[0] == types[1]:  # where the indices choose, each element keeps its type
            return types[0]
        case Apply(op) if op in PRIMITIVES and promote(types).dtype.kind == "f":  # integers may yet widen
            dtype, weak = PRIMITIVES[op].operand_type(types)
            return ValueType(PRIMITIVES[op].result_dtype(dtype), weak)
    return None


def without_idle_cast(statement: Statement, tensors: Types) -> Statement:
    """A write to a variable of a declared type needn't convert what has that type already."""
    body = statement.body
    is_cast = isinstance(body, Apply) and body.op == "cast" and statement.write is None
    is_idle = is_cast and known_type(body.operands[0], tensors) == ValueType(body.dtype)
    return replace(statement, body=body.operands[0]) if is_idle else statement
