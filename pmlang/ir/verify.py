"""The rules that every typed Program keeps. A failure here is a fault in a pass, not in a user's graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pmlang.ir.affine import Affine, box, box_shape
from pmlang.ir.dtypes import BOOL, INT64, ValueType
from pmlang.ir.expr import Apply, Atom, Checked, Counter, Expr, Load, Reduce, Tensor
from pmlang.ir.primitives import FOLDS, PRIMITIVES
from pmlang.ir.printer import format_step
from pmlang.ir.program import Loop, Program, Statement, Step
from pmlang.ir.traverse import postorder


def verify(program: Program) -> Program:
    """Return the program, or raise AssertionError with the first statement that breaks a rule."""
    defined: dict[str, Tensor] = {tensor.name: tensor for tensor in [*program.inputs, *program.constants]}
    for tensor, value in program.constants.items():
        assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype), f"{tensor} has another value"
    _verify_block(program.steps, defined, set(defined), frozenset())
    for name, tensor in program.outputs.items():
        assert defined.get(tensor.name) is tensor, f"the output {name} is undefined"
    return program


def _verify_block(
    steps: Sequence[Step], defined: dict[str, Tensor], taken: set[str], counters: frozenset[Counter]
) -> None:
    def define(tensor: Tensor, scope: dict[str, Tensor]) -> None:
        assert tensor.name not in taken, f"the name {tensor.name} is taken"
        taken.add(tensor.name)
        scope[tensor.name] = tensor

    for step in steps:
        faults = list(_loop_faults(step, counters) if isinstance(step, Loop) else _faults(step, counters))
        faults += [f"{read.name} is undefined" for read in step.reads if defined.get(read.name) is not read]
        assert not faults, f"{faults[0]}, in\n{format_step(step)}"
        if isinstance(step, Loop):
            inner = dict(defined)
            for carry in step.carried:
                define(carry.current, inner)
            _verify_block(step.body, inner, taken, counters | {step.counter})
        for tensor in step.results:
            define(tensor, defined)


def _loop_faults(loop: Loop, counters: frozenset[Counter]) -> Iterator[str]:
    if any(loop.counter.number >= outer.number for outer in counters) or loop.counter.number >= 0:
        yield "the counter's number is not below those around it"
    if loop.trips.dtype != INT64 or not loop.trips.indices <= counters:
        yield "the trips are not an integer that is known before the loop"
    if any(len({(tensor.shape, tensor.dtype) for tensor in carry}) > 1 for carry in loop.carried):
        yield "a carried tensor changes its shape or type"
    results = loop.trip_results
    if len({tensor for step in loop.body for tensor in step.results}.intersection(results)) < len(results):
        yield "the body doesn't define each of its results apart"
    if loop.exit is not None and (loop.exit.shape, loop.exit.dtype) != ((), BOOL):
        yield "the exit is not a boolean scalar"


def _faults(statement: Statement, counters: frozenset[Counter]) -> Iterator[str]:
    out, body, write = statement.out, statement.body, statement.write
    if statement.loops != box(box_shape(statement.loops)):
        yield "indices are not numbered in order"
    if any(not root.indices <= counters.union(statement.axes) for root in statement.expressions):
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
