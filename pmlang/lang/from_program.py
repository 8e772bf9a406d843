"""From a Program back to a Graph: every statement can be written in the language."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Program,
    Quotient,
    Reduce,
    Remainder,
    Role,
    Statement,
    Tensor,
    Write,
)
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import Array
from pmlang.ir.primitives import REDUCTION_NAMES
from pmlang.ir.program import Step
from pmlang.ir.traverse import postorder
from pmlang.lang import functions, variables
from pmlang.lang.expressions import OPERATORS, indices, operation, var_index
from pmlang.lang.loops import break_if, loop
from pmlang.lang.node import Node
from pmlang.lang.scope import detached
from pmlang.lang.transformations import reshape
from pmlang.lang.variables import Writable

_FUNCTIONS = {primitive: name for name, primitive in functions.NonLinear.PRIMITIVE_NAMES.items()}


def to_graph(program: Program, defaults: Mapping[str, Array] | None = None) -> Node:
    """A graph with the program's inputs and outputs. `defaults` become initial values."""
    defaults = defaults or {}
    with detached(), Node(name=program.name, outputs=list(program.outputs)) as graph:
        arrays: dict[Tensor, Any] = {}
        for tensor, role in program.inputs.items():
            arrays[tensor] = _declare(tensor, role, defaults.get(tensor.name))
        results = {
            name: graph.nodes.get(name) or _result(name, tensor) for name, tensor in program.outputs.items()
        }
        arrays |= {tensor: variables.variable(value) for tensor, value in program.constants.items()}
        _add_steps(program.steps, arrays, {})
        values = {name: arrays[tensor].latest for name, tensor in program.outputs.items()}
        for name, result in results.items():
            if values[name] is not result:
                variables.write(values[name], (), result)  # type: ignore[arg-type]
    return graph


def _add_steps(steps: Sequence[Step], arrays: dict[Tensor, Any], counters: Mapping[Expr, Any]) -> None:
    for step in steps:
        if isinstance(step, Statement):
            arrays[step.out] = _define(step, arrays, counters)
            continue
        for initial, current, _, final in step.carried:
            arrays[current] = arrays[final] = variables.temp(dtype=current.dtype)
            arrays[current].set_shape(current.shape)
            arrays[current].write(arrays[initial])
        trips = _spelled([step.trips], arrays, counters, ())[step.trips]
        trips = trips if isinstance(step.trips, Const) else functions.minimum(trips, step.counter.extent)
        with loop(0, trips - 1) as counter:
            _add_steps(step.body, arrays, {**counters, step.counter: counter})
            for carry in step.carried:
                arrays[carry.current].write(arrays[carry.updated])
            if step.exit is not None:
                break_if(arrays[step.exit])


def _spelled(
    roots: Sequence[Expr], arrays: Mapping[Tensor, Any], known: Mapping[Expr, Any], loops: tuple[Node, ...]
) -> dict[Expr, Any]:
    values = dict(known)
    for expr in postorder(*roots):
        if expr not in values:
            values[expr] = _spell(expr, [values[operand] for operand in expr.operands], arrays, loops)
    return values


def _result(name: str, tensor: Tensor) -> Node:
    result = variables.output(name, dtype=tensor.dtype)
    result.set_shape(tensor.shape)
    return result


def _declare(tensor: Tensor, role: Role, default: Array | None) -> Node:
    if role is Role.SCALAR:
        return variables.parameter(
            tensor.name, None if default is None else default.item(), dtype=tensor.dtype
        )
    if role is Role.DATA:
        return variables.input(tensor.name, tensor.shape, dtype=tensor.dtype, default=default)
    return variables.state(tensor.name, default, tensor.shape, dtype=tensor.dtype)


def _define(statement: Statement, arrays: Mapping[Tensor, Any], counters: Mapping[Expr, Any]) -> Node:
    out, write = statement.out, statement.write
    result = variables.temp(dtype=out.dtype)
    result.set_shape(out.shape)
    if write is not None:
        base = write.base
        result.write(arrays[base] if isinstance(base, Tensor) else out.dtype.type(base.value))
    if any(index.extent == 0 for index in statement.axes):  # its subscripts needn't be in range
        return result
    loops = indices(*(index.extent for index in statement.loops), names=statement.label.index_names)
    values = _spelled(statement.expressions, arrays, {**counters, **dict(zip(statement.loops, loops))}, loops)
    if write is not None:
        return _scatter(statement, write, result, values, loops)
    result[loops[: len(out.shape)]] = values[statement.body]
    return result


def _scatter(
    statement: Statement, write: Write, base: Writable, values: Mapping[Expr, Any], loops: tuple[Node, ...]
) -> Node:
    value, subscripts = values[statement.body], [values[subscript] for subscript in write.subscripts]
    # A term of zeros brings in the loops that neither the subscripts nor the value read.
    anchor: Any = reduce(operator.add, [index * 0 for index in loops[: len(statement.axes)]], 0)
    if subscripts and write.guard is TRUE:
        variables.write(value, [anchor + subscripts[0], *subscripts[1:]], base, write.combine)
        return base
    # A second copy takes the points that the guard refuses. It also gives a scalar an axis to write on.
    pair = variables.temp(shape=(2, *statement.out.shape), dtype=base.dtype)
    pair.write(base)
    if write.guard is not TRUE:
        guard = values[write.guard]
        value = functions.where(guard, value, statement.out.dtype.type(0))
        subscripts = [functions.where(guard, subscript, 0) for subscript in subscripts]
        anchor = anchor + functions.where(guard, 0, 1)
    variables.write(value, [anchor, *subscripts], pair, write.combine)
    return reshape(pair[0, *indices(*statement.out.shape)], statement.out.shape)


def _spell(expr: Expr, operands: list[Any], arrays: Mapping[Tensor, Any], loops: tuple[Node, ...]) -> Any:
    match expr:
        case Const(value, dtype):
            return dtype.type(value)
        case Affine(terms, offset):
            scaled = [part if by == 1 else part * by for part, (_, by) in zip(operands, terms)]
            return reduce(operator.add, [*scaled, offset] if offset or not scaled else scaled)
        case Quotient(_, divisor):
            return operands[0] // divisor
        case Remainder(_, divisor):
            return operands[0] % divisor
        case Checked():
            return operands[0]
        case Load(tensor):
            return var_index(arrays[tensor], operands) if operands else arrays[tensor].latest
        case Reduce(op, over, body):
            chosen = [loops[index.number] for index in over]
            return getattr(functions, REDUCTION_NAMES.get(op, op))(chosen, operands[0], dtype=body.dtype)
        case Apply("cast", _, dtype):
            return functions.cast(dtype, operands[0])
        case Apply(op) if op in OPERATORS:
            return operation(op, tuple(operands))
    assert isinstance(expr, Apply) and not isinstance(expr, Index)
    return getattr(functions, _FUNCTIONS.get(expr.op, expr.op))(*operands)
