"""A lowered graph as an ordinary one, for whatever needs nodes or statements rather than a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pmlang.errors import FeedError, LimitError, UnsupportedError
from pmlang.ir.scalars import ARITIES, LEAVES, OPCODES, Scalars, as_array
from pmlang.lang import variables
from pmlang.lang.calling import as_request
from pmlang.lang.expressions import var_index
from pmlang.lang.node import Node
from pmlang.lang.scope import detached, unlisted
from pmlang.passes.lowering.graph import LoweredGraph
from pmlang.passes.lowering.nodes import operation_node, variable_node

MAX_ROWS_AS_NODES = 200_000


def as_ordinary(graph: Node, outputs: Sequence[str | Node] | None = None) -> tuple[Node, list[Any] | None]:
    """A graph that `to_program` takes, with the same values, and the same outputs as it knows them.

    For a lowered graph that is its origin, if the outputs are all there. Feed it by `whole_feeds`.
    """
    if not isinstance(graph, LoweredGraph):
        return graph, None if outputs is None else list(outputs)
    graph.pack()
    names = [graph.name_of(key) for key in (graph.kwargs["outputs"] if outputs is None else outputs)]
    origin = None if graph.kwargs.get("edited") else graph.origin
    if origin is not None and all(name in origin.nodes for name in names):
        return origin, names
    return _unpack(graph, names), names


def whole_feeds(graph: LoweredGraph, *contexts: Mapping[Any, Any]) -> dict[str, Any]:
    """Feeds by name, with the elements of each variable put together as its array."""
    feeds, variables_of = graph.feeds_by_name(*contexts), graph.table.variables
    elements: dict[str, dict[int, Any]] = {}
    for name in list(feeds):
        if (element := graph.element_of(name)) is not None and element[0] in variables_of:
            elements.setdefault(element[0], {})[element[1]] = feeds.pop(name)
    for name, values in elements.items():
        shape = variables_of[name].shape
        if name in feeds or len(values) < math.prod(shape):
            raise FeedError(
                f"'{name}' must be given either whole, or as all of its {math.prod(shape)} elements"
            )
        feeds[name] = np.reshape([values[position] for position in range(len(values))], shape)
    return feeds


def call_as_nodes(
    graph: LoweredGraph,
    fetches: Any,
    context: Mapping[Any, Any] | None,
    callback: Callable[..., Any],
    named: Mapping[str, Any],
) -> Any:
    keys, is_bare = as_request(fetches, context)
    names = [graph.name_of(key) for key in keys]
    results = _unpack(graph, names).run(names, whole_feeds(graph, context or {}, named), callback=callback)
    return results[0] if is_bare else results


def _unpack(graph: LoweredGraph, fetched: Sequence[str]) -> Node:
    """Whole variables, and a node for each row. The arrays in `fetched` are put together again."""
    table = graph.table
    if graph.wholes:
        raise UnsupportedError(f"'{graph.name}' has nodes that Lower kept whole, so it can only be called")
    if len(table) > MAX_ROWS_AS_NODES:
        raise LimitError(
            f"'{graph.name}' has {len(table):,} scalar nodes, and at most {MAX_ROWS_AS_NODES:,} can be"
            " compiled or watched one by one; call it instead, or use the graph as it was before lowering"
        )
    with detached(), Node(name=graph.name, outputs=list(fetched)) as ordinary:
        made = _declare_variables(table, ordinary)

        def value(reference: int) -> Any:
            return made[reference] if reference >= 0 else table.constant(reference)

        for row, name in enumerate(graph.row_names):
            code = table.opcodes[row]
            if code >= len(LEAVES):
                operands = [value(reference) for reference in table.operands[: ARITIES[code], row].tolist()]
                made[row] = _operation(name, OPCODES[code].name, operands, ordinary)
                ordinary.nodes[name] = made[row]
        for name in fetched:
            if (element := graph.element_of(name)) is not None and name not in ordinary.nodes:
                last = value(table.arrays[element[0]].references[element[1]])
                ordinary.nodes[name] = operation_node(name, "pos", [last], ordinary)
        for name, array in table.arrays.items():
            is_written = name in table.variables and table.variables[name].is_written
            if is_written or (name in fetched and name not in ordinary.nodes):
                elements = [value(reference) for reference in as_array(array.references).tolist()]
                _assemble(ordinary.nodes.get(name) or variables.output(name), array.shape, elements)
    return ordinary


def _declare_variables(table: Scalars, graph: Node) -> dict[int, Node]:
    """Add whole variables to the open graph, and give the element that each of their rows stands for."""
    elements: dict[int, Node] = {}
    for name, variable in table.variables.items():
        whole = graph.nodes[name] = variable_node(name, variable, None, graph)
        with unlisted():
            for position, row in enumerate(as_array(variable.rows).tolist()):
                elements[row] = (
                    var_index(whole, np.unravel_index(position, whole.dims)) if whole.dims else whole
                )
    return elements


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
