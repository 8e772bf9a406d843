"""A graph's formulas as a Halide pipeline, one Func to a statement, under one of its autoschedulers."""

import operator
from functools import cache
from pathlib import Path

import halide as hl
import numpy as np

import pmlang as pm
from pmlang.ir import Affine, Apply, Checked, Const, Load, Quotient, Reduce, Remainder
from pmlang.ir.inline import inline
from pmlang.ir.primitives import COMPARISONS, identity

AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016")

_OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "and_", "or_")},
    **{name: getattr(operator, name) for name in COMPARISONS},
    **{name: getattr(hl, name) for name in ("abs", "min", "max", "exp", "log", "sqrt", "tanh", "pow")},
    "where": hl.select,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / hl.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + hl.exp(-x)),
}


@cache
def _load(autoscheduler):
    hl.load_plugin(str(next(Path(hl.__file__).parent.rglob(f"*autoschedule_{autoscheduler.lower()}.*"))))


def _type(dtype):
    """Indices are 32 bits wide in Halide."""
    return (
        hl.Bool() if dtype.kind == "b" else hl.Float(8 * dtype.itemsize) if dtype.kind == "f" else hl.Int(32)
    )


def _value(expr, known):
    if expr not in known:
        known[expr] = _translated(expr, [_value(operand, known) for operand in expr.operands], known)
    return known[expr]


def _translated(expr, operands, known):
    match expr:
        case Const(value, dtype):
            return hl.cast(_type(dtype), hl.f32(value) if dtype.kind == "f" else hl.Expr(int(value)))
        case Load(tensor):
            return known[tensor][tuple(operands[::-1]) or (0,)]
        case Affine(terms, offset):
            return sum((atom * by for atom, (_, by) in zip(operands, terms)), hl.Expr(offset))
        case Quotient(_, divisor):
            return operands[0] / divisor
        case Remainder(_, divisor):
            return operands[0] % divisor
        case Checked(_, extent):
            return hl.clamp(operands[0], 0, extent - 1)
        case Apply("cast", _, dtype):
            return hl.cast(_type(dtype), operands[0])
        case Apply("pow", (_, Const(-1.5))):
            return 1 / (operands[0] * hl.sqrt(operands[0]))
    return _OPERATIONS[expr.op](*operands)


def _define(statement, sources):
    func, body, write = hl.Func(), statement.body, statement.write
    known, axes = dict(sources), [hl.Var() for _ in statement.out.shape] or [hl.Var()]
    at = tuple(axes[::-1])
    swept = statement.axes if write else body.over if isinstance(body, Reduce) else ()
    domain = swept and hl.RDom([(0, index.extent) for index in swept[::-1]])
    known |= dict(zip(statement.axes, map(hl.Expr, axes)))
    known |= {index: hl.Expr(domain[place]) for place, index in enumerate(swept[::-1])}
    if write:
        func[at] = _value(write.base, known)
        target = tuple(_value(subscript, known) for subscript in write.subscripts[::-1])
        func[target] = _OPERATIONS[write.combine](func[target], _value(body, known))
    elif not isinstance(body, Reduce):
        func[at] = _value(body, known)
    elif body.op in ("argmin", "argmax"):
        func[at] = getattr(hl, body.op)(domain, _value(body.body, known))[0]
    else:
        func[at] = _value(Const(identity(body.op, body.dtype), body.dtype), known)
        func[at] = _OPERATIONS[body.op](func[at], _value(body.body, known))
    return func


def compiled(graph, feeds, autoscheduler, threads):
    """A function that gives the outputs, in arrays that it reuses."""
    _load(autoscheduler)
    program = inline(pm.to_program(graph, feeds=feeds).program)
    arrays = {**program.constants, **{tensor: feeds[tensor.name] for tensor in program.inputs}}
    sources, buffers = {}, [hl.Buffer(values) for values in arrays.values()]
    for tensor, buffer in zip(arrays, buffers):
        sources[tensor] = hl.ImageParam(buffer.type(), buffer.dimensions())
        sources[tensor].set_estimates([(0, extent) for extent in tensor.shape[::-1]])
        sources[tensor].set(buffer)
    for statement in program.statements:
        sources[statement.out] = _define(statement, sources)
    funcs, results = [], []
    for tensor in program.outputs.values():
        shape, axes = tensor.shape or (1,), tuple(hl.Var() for _ in tensor.shape or (1,))
        funcs.append(hl.Func())
        funcs[-1][axes] = sources[tensor][axes]
        funcs[-1].set_estimates([(0, extent) for extent in shape[::-1]])
        results.append(np.empty(shape, tensor.dtype if tensor.dtype.kind == "f" else np.int32))
    pipeline, target = hl.Pipeline(funcs), hl.get_host_target()
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(autoscheduler, {"parallelism": str(threads)}))
    pipeline.compile_jit(target)
    outputs = [hl.Buffer(result) for result in results]

    def run(alive=buffers):
        pipeline.realize(outputs)
        return results

    return run
