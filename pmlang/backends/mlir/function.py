"""From a graph to the function `main`: its arguments, its constants, and its statements.

Those are first brought to the forms that readers of `linalg` know: whole folds, over plain windows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pmlang.backends.cpu.complex_numbers import has_complex, with_real_numbers
from pmlang.backends.mlir.steps import Array, Scope, is_reshape, listed, location
from pmlang.errors import MissingValueError, UnsupportedError, advice
from pmlang.ir import (
    Apply,
    Expr,
    Index,
    Load,
    Program,
    Reduce,
    Role,
    Statement,
    Tensor,
    affine,
    build,
    dtypes,
    ravel,
)
from pmlang.ir.definitions import Definitions, by_stretches
from pmlang.ir.dtypes import is_float
from pmlang.ir.inline import expands, inline
from pmlang.ir.mlir_syntax import element_type, literal, quoted, tensor_type
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.traverse import has_loads, postorder, replace_parts
from pmlang.lang import input
from pmlang.lang.binding import default_outputs, descendants, to_program
from pmlang.lang.feeds import find, on_host, resolve
from pmlang.lang.host import host_step
from pmlang.lang.node import Node, require_graph
from pmlang.lang.structure import uncollected
from pmlang.passes.lowering import as_ordinary
from pmlang.passes.simplify import simplify
from pmlang.reference import run_statements

_MAX_COUNTED_POINTS = 1 << 22  # which NumPy works out in a few hundredths of a second


@uncollected()
def to_mlir(graph: Node, shapes: Mapping[str, Any] | None = None) -> str:
    """MLIR text with one function, `main`, of the inputs in order, and with the weights as constants.

    `shapes` gives sizes, and the shapes of variables or arrays like them. A state that is written, and a
    state or parameter that has no value, is a further argument. Written states follow the outputs as results.
    """
    require_graph(graph, "to_mlir")
    program = _bound(graph, shapes or {})
    return format_function(structured(with_real_numbers(program) if has_complex(program) else program))


def _bound(graph: Node, shapes: Mapping[str, Any]) -> Program:
    """The graph's program, whose inputs are the arguments of `main`, in order."""
    graph, outputs = as_ordinary(graph)
    outputs = default_outputs(graph) if outputs is None else outputs
    # As results, inputs that nothing reads keep their places among the arguments.
    declared = [name for name, node in graph.nodes.items() if isinstance(node, input)]
    try:
        binding = to_program(graph, [*outputs, *declared] if outputs else None, shapes=shapes)
    except MissingValueError as error:
        step = next((node for node in descendants(graph) if isinstance(node, host_step)), None)
        if step is None:
            raise
        how = advice("as arrays in `shapes`", "with --input")
        message = (
            f"MLIR can't hold the host step '{step.op_name}'. To build in its result, give its inputs {how}"
        )
        raise UnsupportedError(f"{message}: {error.message}", step.source) from None
    program, given = binding.program, resolve(graph, shapes)
    order = {node: position for position, node in enumerate(descendants(graph))}
    constants, places = dict(program.constants), {}
    for tensor in program.inputs:
        node = find(graph, tensor.name)
        value = given.get(node)
        if value is None or isinstance(value, tuple | list):  # which is only a shape
            value = binding.defaults.get(tensor.name)
        is_fed = isinstance(node, input) or tensor.name in binding.states
        if tensor.name in binding.static or (value is not None and not is_fed):
            constants[tensor] = on_host(value, tensor)
        else:
            places[tensor] = not isinstance(node, input), order.get(node, len(order))
    return replace(
        program,
        inputs=dict.fromkeys(sorted(places, key=places.__getitem__), Role.DATA),
        outputs={name: program.outputs[name] for name in (*outputs, *binding.states)},
        constants=constants,
    )


def _elements(values: dtypes.Array) -> list[str]:
    """In parts, so that long digits are copied only once. Versions of MLIR disagree on a boolean's bits."""
    if values.size <= 1:
        return [literal(value, values.dtype) for value in values.flat]
    if values.dtype == dtypes.BOOL:
        return [str(values.tolist()).lower()]
    return ['"0x', np.ascontiguousarray(values).reshape(-1).view(np.uint8).data.hex(), '"']


def _edge_type(tensor: Tensor) -> str:
    """At the function's edges, unsigned integers say that they are."""
    return tensor_type(tensor.shape, "u" * (tensor.dtype.kind == "u") + element_type(tensor.dtype))


def format_function(program: Program) -> str:
    main, arguments, results, returned = Scope(), [], [], []
    for tensor in program.inputs:
        array = Array(main.new_name(), tensor.shape, tensor.dtype)
        arguments.append(f"{array.name}: {_edge_type(tensor)} {{pmlang.name = {quoted(tensor.name)}}}")
        if tensor.dtype.kind == "u":
            array = main.array(
                f"tensor.bitcast {array.name} : {_edge_type(tensor)} to", tensor.shape, tensor.dtype
            )
        main.arrays[tensor] = array
    main.arrays |= {
        tensor: Array(main.new_name(), tensor.shape, tensor.dtype) for tensor in program.constants
    }
    main.run(program.steps)
    main.location = ""
    for name, tensor in program.outputs.items():
        array = main.arrays[tensor]
        results.append(f"{_edge_type(tensor)} {{pmlang.name = {quoted(name)}}}")
        conversion = f"tensor.bitcast {listed([array])} to {_edge_type(tensor)}"
        returned.append(main.define(conversion) if tensor.dtype.kind == "u" else array.name)
    main.add(f"return {', '.join(returned)} : {', '.join(map(_edge_type, program.outputs.values()))}")
    parts = [f"func.func @main({', '.join(arguments)}) -> ({', '.join(results)}) {{\n"]
    for tensor, values in program.constants.items():
        array = main.arrays[tensor]
        parts += [
            f"  {array.name} = arith.constant dense<",
            *_elements(values),
            f"> : {array.type}{location(tensor.name)}\n",
        ]
    return "".join([*parts, "\n".join(main.lines), f"\n}}{location(program.name)}\n"])


def structured(program: Program) -> Program:
    """With the same inputs. Layers stay apart. A statement's axes may be out of their numbers' order."""
    inlined = inline(simplify(program), _is_part_of_reader)
    return replace(_in_readers_order(_with_plain_folds(inlined)), inputs=program.inputs)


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
        here = Counter(load.tensor for load in reader.loads)
        for load in () if reader.write or isinstance(reader.body, Reduce) else reader.loads:
            producer, size = statements.get(load.tensor), load.tensor.size
            if (
                not producer
                or producer.write
                or uses[load.tensor] + here[load.tensor] > 2
                or size != out.size
            ):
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
