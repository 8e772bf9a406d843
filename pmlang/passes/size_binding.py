"""Replacing a graph's symbolic sizes by numbers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from pmlang.errors import MissingValueError, ShapeError, advice
from pmlang.ir.dtypes import is_python_number
from pmlang.lang.binding import descendants, shape_feeds
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import OPERATORS, Operation, func_op, index, index_op, var_index
from pmlang.lang.feeds import ArraySpec, as_size
from pmlang.lang.loops import loop
from pmlang.lang.meaning.bounds import is_dependent
from pmlang.lang.node import Node, is_concrete, map_nodes, nodes_in
from pmlang.lang.structure import reachable
from pmlang.lang.transformations import Transformation
from pmlang.lang.variables import parameter, placeholder, write


@contextmanager
def needing_sizes() -> Iterator[None]:
    """Say why a value is needed, if one is missing."""
    try:
        yield
    except MissingValueError as error:
        how = advice("the shapes", "--shape NAME=N")
        message = f"{error.message}: a size depends on it, so give it with {how}"
        raise MissingValueError(message, error.at) from None


def bind_sizes(graph: Node, shapes: Mapping[str, Any]) -> None:
    """Replace every size in a graph by its number, in place."""
    given = {name: value for name, value in shapes.items() if isinstance(graph.nodes.get(name), placeholder)}
    given = {name: _as_described(graph.nodes[name], value) for name, value in given.items()}
    feeds = shape_feeds(graph, {name: value for name, value in given.items() if value is not None})
    sizes = Elaboration(graph, feeds)
    nodes = reachable(graph)
    for node, value in feeds.items():
        if isinstance(node, parameter):
            node.kwargs["default"] = value
        elif isinstance(value, ArraySpec) or np.ndim(value):
            node.set_shape(sizes.fed_shape(node, value), override=True)
    with needing_sizes():
        for node in nodes:
            for size in _sizes_of(node, sizes):
                sizes.size(size)
            for operand in [*_index_settings(node), *_bound_settings(node, sizes)]:
                sizes.whole_setting(operand)
    known = {node: sizes.actual(value) for node, value in list(sizes.values.items())}
    for node, value in known.items():
        if isinstance(node, placeholder) and not isinstance(node.latest, write):
            node.kwargs["fixed"] = value
    _substitute(nodes, known, _as_numbers(graph, known))


def _as_described(variable: Node, value: Any) -> Any:
    """A value from `shapes` as a number, an array or a shape, or None if it tells nothing."""
    is_sequence = isinstance(value, tuple | list)
    if isinstance(variable, parameter):
        return None if isinstance(value, tuple) and value in ((), (1,)) else value
    if is_sequence and not all(isinstance(item, int | np.integer) for item in value):
        return np.asarray(value)
    is_length = (
        len(variable.dims) == 1 and not is_concrete(variable.dims) and isinstance(value, int | np.integer)
    )
    return (value,) if is_length else value


def _sizes_of(node: Node, run: Elaboration) -> Iterator[Node]:
    settings = node.kwargs if isinstance(node, index | loop | Transformation) else ()
    sizes = nodes_in([settings, node.args if isinstance(node, index) else (), node._shape])
    return (size for size in sizes if not is_dependent(size, run))


def _bound_settings(node: Node, run: Elaboration) -> Iterator[Node]:
    """The scalars that a loop's or a dependent index's bounds are made from."""
    pending = nodes_in(node.args) if isinstance(node, index | loop) else []
    for part in pending:
        if not is_dependent(part, run):
            yield part
        elif isinstance(part, func_op | Operation):
            pending += nodes_in(part.args)


def _index_settings(node: Node) -> list[Node]:
    """The scalars in index arithmetic or among subscripts, such as a stride."""
    if not isinstance(node, index_op | var_index | write):
        return []
    operands = node.args if isinstance(node, index_op) else node.args[1]
    return [node for node in nodes_in(operands) if not node.domain]


def _as_numbers(graph: Node, known: dict[Node, Any]) -> dict[Node, Any]:
    """The sizes that may replace their nodes as operands, and unnamed arithmetic on them.

    Only Python's numbers may, since NumPy's have a type and a shape.
    """
    numbers = {node: value for node, value in known.items() if is_python_number(value)}
    for node in descendants(graph) if numbers else ():
        if isinstance(node, func_op) and node.is_operator and node not in numbers and not node.is_named:
            operands = map_nodes(lambda size: numbers.get(size, size), node.args)
            if nodes_in(node.args) and all(map(is_python_number, operands)):
                with suppress(ArithmeticError, TypeError, ValueError):  # it fails again if it is ever needed
                    numbers[node] = OPERATORS[node.op_name](*operands)
    return numbers


def _substitute(nodes: list[Node], known: dict[Node, Any], numbers: dict[Node, Any]) -> None:
    def number(node: Node) -> Any:
        return numbers.get(node, node)

    def size(node: Node) -> Any:
        return as_size(known[node], node.name) if node in known else node

    for node in nodes:
        if node._shape:
            node._shape = map_nodes(size, node._shape)
            if any(isinstance(extent, int) and extent < 0 for extent in node._shape):
                raise ShapeError(f"the shape of '{node.name}' comes out as {node._shape}", node.source)
        if known:
            node.args = map_nodes(size if isinstance(node, index) else number, node.args)
            node.kwargs = map_nodes(
                size if isinstance(node, index | loop | Transformation) else number, node.kwargs
            )
        if node._children is not None and not node._children.is_view:
            for name, child in list(node.nodes.items()):
                is_size = child in numbers and not isinstance(child, placeholder)
                if is_size or isinstance(child, index | index_op):
                    del node.nodes[name]
