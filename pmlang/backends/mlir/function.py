"""From a graph to the function `main`: its arguments, its constants, and the statements that it keeps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.backends.cpu.complex_numbers import has_complex, with_real_numbers
from pmlang.backends.mlir.steps import Array, Scope, listed, location
from pmlang.backends.mlir.structuring import structured
from pmlang.errors import MissingValueError, UnsupportedError, advice
from pmlang.ir import Program, Role, Tensor, dtypes
from pmlang.ir.mlir_syntax import element_type, literal, quoted, tensor_type
from pmlang.lang import input
from pmlang.lang.binding import default_outputs, descendants, to_program
from pmlang.lang.feeds import find, on_host, resolve
from pmlang.lang.host import host_step
from pmlang.lang.node import Node, require_graph
from pmlang.lang.structure import uncollected
from pmlang.passes.lowering import as_ordinary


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
