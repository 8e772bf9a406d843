"""Bringing statements to the forms that readers of `linalg` know: whole folds, over plain windows."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from pmlang.ir import Apply, Expr, Index, Load, Program, Reduce, Statement, Tensor, affine, build, ravel
from pmlang.ir.definitions import Definitions, by_stretches
from pmlang.ir.dtypes import is_float
from pmlang.ir.inline import expands, inline
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.traverse import has_loads, postorder, replace_parts
from pmlang.passes.simplify import simplify
from pmlang.reference import run_statements

_MAX_COUNTED_POINTS = 1 << 22  # which NumPy works out in a few hundredths of a second


def structured(program: Program) -> Program:
    """With the same inputs. Layers stay apart. A statement's axes may be out of their numbers' order."""
    inlined = inline(simplify(program), _is_part_of_reader)
    return replace(_in_readers_order(_with_plain_folds(inlined)), inputs=program.inputs)


def is_reshape(statement: Statement) -> bool:
    """Whether it only copies all of a tensor's elements, in their order."""
    body, out = statement.body, statement.out
    if statement.write or not isinstance(body, Load) or body.tensor.size != out.size:
        return False
    return ravel(body.subscripts, body.tensor.shape) is ravel(list(map(affine, statement.axes)), out.shape)


def _is_part_of_reader(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
    """Inline what is computed once anyway, and what a reduction can read as an operand."""
    is_own = producer.label.layer is reader.label.layer
    if uses == 1 and reader.points <= producer.out.size and not is_reshape(producer):
        return is_own or expands(producer)
    return (is_own or expands(producer)) and all(map(_keeps_windows, postorder(producer.body)))


def _keeps_windows(expr: Expr) -> bool:
    if isinstance(expr, Load):
        return all(subscript.is_linear for subscript in expr.subscripts)
    return not isinstance(expr, Apply) or expr.op in ("where", "cast") or not has_loads(expr)


@by_stretches
def _in_readers_order(program: Program) -> Program:
    """t[h, w, c] = ...; y[c, h, w] = f(t[h, w, c]) -> t[c, h, w] = ...; y[c, h, w] = f(t[c, h, w])"""
    uses = Counter(tensor for statement in program.statements for tensor in statement.reads)
    uses.update(program.outputs.values())
    statements = {statement.out: statement for statement in program.statements}
    for out in reversed(list(statements)):
        reader, moved = statements[out], dict[Expr, Expr]()
        own = Counter(load.tensor for load in reader.loads)
        for load in () if reader.write or isinstance(reader.body, Reduce) else reader.loads:
            producer, size = statements.get(load.tensor), load.tensor.size
            if not producer or producer.write or uses[load.tensor] + own[load.tensor] > 2 or size != out.size:
                continue
            wide = {at: axis for at, axis in zip(load.subscripts, producer.axes) if axis.extent > 1}
            wanted = {affine(axis): axis.extent for axis in reader.axes if axis.extent > 1}
            if not size or wanted != {at: axis.extent for at, axis in wide.items()}:
                continue
            spare = len(producer.loops) + max((axis.number for axis in producer.loops), default=0)
            axes = tuple(wide.get(affine(axis), Index(spare + k, 1)) for k, axis in enumerate(reader.axes))
            turned = Tensor(load.tensor.name, reader.out.shape, load.dtype)
            statements[load.tensor] = replace(producer, out=turned, axes=axes)
            moved[load] = build.load(turned, reader.axes)
        if moved:
            statements[out] = reader.map(partial(replace_parts, values=moved))
    return program.with_statements(statements.values())


@by_stretches
def _with_plain_folds(program: Program) -> Program:
    """Leaves only reductions that are folds, that read something, and that define a whole tensor."""
    definitions, constants = Definitions.rewriting(program), dict(program.constants)
    for statement in program.statements:
        definitions.serve(statement)
        body, axes = statement.body, statement.axes
        reads_nothing = not (statement.reads or statement.counters or statement.write or body.can_fail)
        if isinstance(body, Reduce) and reads_nothing and statement.points <= _MAX_COUNTED_POINTS:
            alone = Program(
                "", {}, (statement,), {"value": statement.out}
            )  # such as the sizes of a pool's windows
            constants[statement.out] = run_statements(alone, {})["value"]
            continue
        define = partial(definitions.define, tuple(axis.extent for axis in axes), axes)
        if isinstance(body, Reduce) and body.op in SEARCHES:  # in a form that may be folded in any order
            extreme = define(Reduce(SEARCHES[body.op], body.over, body.body), note=".extreme")
            is_found = build.apply("eq", body.body, build.load(extreme, axes))
            if is_float(body.body.dtype):
                is_found = build.apply("or_", is_found, build.apply("isnan", body.body))
            position = ravel(list(map(affine, body.over)), [index.extent for index in body.over])
            body = Reduce("min", body.over, build.where(is_found, position, affine(position.high)))
        if isinstance(body, Reduce) and statement.write:
            body = build.load(define(body, note=".values"), axes)
        definitions.add(replace(statement, body=body))
    return replace(program.with_statements(definitions), constants=constants)
