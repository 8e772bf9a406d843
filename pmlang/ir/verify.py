"""The rules that every typed Program keeps. A failure here is a fault in a pass, not in a user's graph."""

from __future__ import annotations

from collections.abc import Iterator

from pmlang.ir.affine import Affine, box
from pmlang.ir.dtypes import BOOL, ValueType
from pmlang.ir.expr import Apply, Atom, Checked, Expr, Load, Reduce, Tensor
from pmlang.ir.primitives import FOLDS, PRIMITIVES
from pmlang.ir.printer import format_statement
from pmlang.ir.program import Program, Statement
from pmlang.ir.traverse import postorder


def verify(program: Program) -> Program:
    """Return the program, or raise AssertionError with the first statement that breaks a rule."""
    defined: dict[str, Tensor] = {tensor.name: tensor for tensor in [*program.inputs, *program.constants]}
    for tensor, value in program.constants.items():
        assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype), f"{tensor} has another value"
    for statement in program.statements:
        faults = list(_faults(statement))
        faults += [
            f"{each.name} is undefined" for each in statement.reads if defined.get(each.name) is not each
        ]
        faults += ["its name is taken"] if statement.out.name in defined else []
        assert not faults, f"{faults[0]}, in\n{format_statement(statement)}"
        defined[statement.out.name] = statement.out
    for name, tensor in program.outputs.items():
        assert defined.get(tensor.name) is tensor, f"the output {name} is undefined"
    return program


def _faults(statement: Statement) -> Iterator[str]:
    out, body, write = statement.out, statement.body, statement.write
    if statement.loops != box([index.extent for index in statement.loops]):
        yield "indices are not numbered in order"
    if any(not root.indices <= set(statement.axes) for root in statement.expressions):
        yield "an index has no loop"
    if body.dtype != out.dtype:
        yield f"a {body.dtype} body defines a {out.dtype} tensor"
    if write is None:
        if statement.axes != box(out.shape):
            yield f"the axes are not those of {out.shape}"
    elif (
        len(write.subscripts) != len(out.shape)
        or write.base.dtype != out.dtype
        or write.guard.dtype != BOOL
        or write.combine not in (None, *FOLDS)
        or (isinstance(write.base, Tensor) and write.base.shape != out.shape)
    ):
        yield "the write doesn't fit its tensor"
    for expr in postorder(*statement.expressions):
        if isinstance(expr, Reduce) and expr is not body:
            yield "a reduction is not the whole body"
        if not _is_well_typed(expr):
            yield f"{expr} is ill-typed"


def _is_well_typed(expr: Expr) -> bool:
    if not isinstance(expr, Affine) and any(isinstance(operand, Atom) for operand in expr.operands):
        return False
    match expr:
        case Load(tensor, subscripts):
            return len(subscripts) == len(tensor.shape) and all(isinstance(s, Affine) for s in subscripts)
        case Checked(value):
            return value.dtype.kind in "iu"
        case Apply("where", (condition, chosen, other), dtype):
            return condition.dtype == BOOL and chosen.dtype == other.dtype == dtype
        case Apply(op, operands, dtype) if op != "cast":
            primitive = PRIMITIVES[op]
            common = primitive.operand_type([ValueType(operand.dtype) for operand in operands]).dtype
            uniform = all(operand.dtype == common for operand in operands)
            return uniform and len(operands) == primitive.arity and dtype == primitive.result_dtype(common)
    return True
