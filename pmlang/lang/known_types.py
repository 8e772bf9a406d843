"""In a Program whose types are left to the data, those that the graph's declarations settle anyway."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pmlang.ir import Apply, Const, Expr, Load, Reduce, Statement, Tensor
from pmlang.ir.dtypes import BOOL, INT64, OPEN, ValueType, holds, is_float, promote, python_dtype
from pmlang.ir.primitives import PRIMITIVES, SEARCHES, accumulator_dtype

# A tensor whose type isn't known has None, or no entry.
Types = Mapping[Tensor, ValueType | None]


def known_type(expr: Expr, tensors: Types) -> ValueType | None:
    if expr.dtype != OPEN:
        return ValueType(expr.dtype)
    match expr:
        case Const(value):
            return ValueType(python_dtype(value), weak=True)
        case Load(tensor):
            return tensors.get(tensor)
        case Apply("cast", (operand,)):  # of index arithmetic
            return ValueType(operand.dtype, weak=True)
        case Apply("where", (_, *branches)):
            return _common_type(branches, tensors)
        case Apply(op, operands):
            if (common := _common_type(operands, tensors, op)) is not None:
                return ValueType(PRIMITIVES[op].result_dtype(common.dtype), common.weak)
        case Reduce(op, _, body) if op not in SEARCHES and (own := known_type(body, tensors)) is not None:
            is_kept = is_float(own.dtype) or (isinstance(body, Apply) and body.dtype != OPEN)
            return own if is_kept else ValueType(accumulator_dtype(op, own.dtype), own.weak)
    return None


def result_type(statement: Statement, tensors: Types) -> ValueType | None:
    """After a write to part of an array, it is known only if the new elements and the old agree."""
    own = known_type(statement.body, tensors)
    if statement.write is None or own is None:
        return own
    base = statement.write.base
    old = tensors.get(base) if isinstance(base, Tensor) else known_type(base, tensors)
    if old is None or (statement.write.combine and own.dtype == BOOL):
        return None
    common = promote([own, old])
    return common if all(part.weak or part == common for part in (own, old)) else None


def _common_type(operands: Sequence[Expr], tensors: Types, op: str | None = None) -> ValueType | None:
    types = [found for operand in operands if (found := known_type(operand, tensors)) is not None]
    if len(types) < len(operands):
        return None
    common = PRIMITIVES[op].operand_type(types) if op else promote(types)
    if common.dtype.kind not in "iu":
        return common
    if op == "pow" and types[1].weak and not isinstance(operands[1], Const):
        return None  # a negative exponent gives a float
    integers = [operand for operand, own in zip(operands, types) if own == (INT64, True)]
    if common.dtype != INT64 and not all(isinstance(operand, Const) for operand in integers):
        return None  # one that doesn't fit widens the operation
    values = [operand.value for operand in integers if isinstance(operand, Const)]
    return common if all(holds(common.dtype, value, value) for value in values) else ValueType(INT64)
