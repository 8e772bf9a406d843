"""A lowered graph as an ordinary one, for whatever needs nodes or statements rather than a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pmlang import lang
from pmlang.errors import LimitError, UnsupportedError
from pmlang.ir.dtypes import FLOAT32, DType
from pmlang.ir.scalars import ARITIES, LEAVES, OPCODES, as_array
from pmlang.lang import variables
from pmlang.lang.binding import Binding
from pmlang.lang.calling import as_request
from pmlang.lang.expressions import var_index
from pmlang.lang.node import Node
from pmlang.lang.scope import detached, unlisted
from pmlang.passes.lowering.calling import by_name, element_of, name_of
from pmlang.passes.lowering.graph import LoweredGraph
from pmlang.passes.lowering.nodes import operation_node, variable_node

MAX_ROWS_AS_NODES = 200_000


def to_program(
    graph: Node,
    outputs: Sequence[str | Node] | None = None,
    feeds: Mapping[Any, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    dtype: Any = None,
    assumed: DType | None = FLOAT32,
) -> Binding:
    """`lang.to_program`, for lowered graphs too."""
    if isinstance(graph, LoweredGraph):
        names = [name_of(graph, each) for each in (graph.kwargs["outputs"] if outputs is None else outputs)]
        feeds = by_name(graph, feeds or {})
        graph, outputs = as_ordinary(graph, [*names, *feeds], fetched=names), names
    return lang.to_program(graph, outputs, feeds, shapes, dtype, assumed)


def call_as_nodes(
    graph: LoweredGraph,
    fetches: Any,
    context: Mapping[Any, Any] | None,
    callback: Callable[..., Any],
    named: Mapping[str, Any],
) -> Any:
    keys, is_bare = as_request(fetches, context)
    names = [name_of(graph, key) for key in keys]
    results = _unpack(graph, names).run(names, by_name(graph, context or {}, named), callback=callback)
    return results[0] if is_bare else results


def as_ordinary(graph: LoweredGraph, names: Sequence[str] = (), fetched: Sequence[str] = ()) -> Node:
    """An ordinary graph with the same values, that has these names: the origin, if that will do."""
    graph.pack()
    origin = None if graph.kwargs.get("edited") else graph.origin
    if origin is not None and all(name in origin.nodes for name in names):
        return origin
    return _unpack(graph, fetched or graph.kwargs["outputs"])


def _unpack(graph: LoweredGraph, fetched: Sequence[str]) -> Node:
    """Whole variables, and a node for each row. The arrays in `fetched` are put together again."""
    table = graph.table
    if graph.wholes:
        raise UnsupportedError(f"'{graph.name}' has nodes that Lower kept whole, so it can only be called")
    if len(table) > MAX_ROWS_AS_NODES:
        raise LimitError(
            f"'{graph.name}' has {len(table):,} scalar nodes, and at most {MAX_ROWS_AS_NODES:,} can be compiled"
            " or watched one by one; call it instead, or use the graph as it was before lowering"
        )
    with detached(), Node(name=graph.name, outputs=list(fetched)) as ordinary:
        made: dict[int, Any] = {}
        for name, variable in table.variables.items():
            whole = ordinary.nodes[name] = variable_node(name, variable, None, ordinary)
            for position, row in enumerate(as_array(variable.rows).tolist()):
                with unlisted():
                    made[row] = (
                        var_index(whole, np.unravel_index(position, whole.dims)) if whole.dims else whole
                    )

        def value(reference: int) -> Any:
            return made[reference] if reference >= 0 else table.constant(reference)

        for row, name in enumerate(graph.row_names):
            code = table.opcodes[row]
            if code >= len(LEAVES):
                operands = [value(each) for each in table.operands[: ARITIES[code], row].tolist()]
                made[row] = _operation(name, OPCODES[code].name, operands, ordinary)
            if name not in ordinary.nodes:
                made[row]._name = name
                ordinary.nodes[name] = made[row]
        for name in fetched:
            if (element := element_of(graph, name)) is not None:
                last = value(table.arrays[element[0]].references[element[1]])
                if last is not ordinary.nodes.get(name):
                    raise UnsupportedError(
                        f"'{name}' was written; ask for the whole of '{element[0]}' instead"
                    )
        for name, array in table.arrays.items():
            is_written = name in table.variables and table.variables[name].is_written
            if is_written or (name in fetched and name not in ordinary.nodes):
                elements = [value(each) for each in as_array(array.references).tolist()]
                _assemble(ordinary.nodes.get(name) or variables.output(name), array.shape, elements)
    return ordinary


def _operation(name: str, opcode: str, operands: list[Any], graph: Node) -> Node:
    with unlisted():
        if opcode == "check":
            return var_index(variables.variable(np.arange(max(operands[1], 2))[: operands[1]]), operands[:1])
    if opcode in ("write", "write_as"):
        opcode, operands = ("pos", operands[:1]) if opcode == "write" else ("cast", operands[::2])
    return operation_node(name, opcode, operands, graph)


def _assemble(target: Any, shape: tuple[int, ...], elements: list[Any]) -> None:
    target.set_shape(shape, override=True)
    for position, element in zip(range(math.prod(shape)), elements):
        target[np.unravel_index(position, shape) if shape else ()] = element
