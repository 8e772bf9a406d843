"""The two passes between a graph's granularities: NormalizeGraph and Lower."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pmlang.errors import DTypeError, FeedError, ShapeError
from pmlang.ir.dtypes import is_python_number
from pmlang.lang.binding import descendants, shape_feeds
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import OPERATORS, func_op, index, index_op, var_index
from pmlang.lang.feeds import ArraySpec, as_size, require_fixed
from pmlang.lang.node import Node, is_numeric, map_nodes, nodes_in, require_graph
from pmlang.lang.scope import user_source
from pmlang.lang.structure import copy_graph, reachable, uncollected
from pmlang.lang.template import Template
from pmlang.lang.transformations import Transformation
from pmlang.lang.variables import parameter, placeholder, write
from pmlang.passes.base import Pass, register_pass
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.elements import attach_elements
from pmlang.passes.lowering.lower import lower


@register_pass
class NormalizeGraph(Pass):
    """Binds every size, and removes indices and size arithmetic from a graph's children.

    `shapes` maps parameters to numbers, and variables to shapes or arrays. Other keys are ignored.
    Each array gets its elements as children, unless `shapes["populate"]` is false.
    """

    def __init__(self, shapes: Mapping[str, Any] | None = None, debug: bool = False) -> None:
        super().__init__(debug=debug)
        _refuse_graph(shapes, 'NormalizeGraph({"n": 3})')
        self.shapes = {getattr(key, "name", key): value for key, value in dict(shapes or {}).items()}

    def package_pass(self, node: Node, ctx: Any) -> Node:
        if isinstance(node, LoweredGraph):
            _require_same_sizes(node, self.shapes)
        else:
            bind_sizes(node, self.shapes)
            node.kwargs["populated"] = bool(self.shapes.get("populate", True))
            attach_elements(node)
        return node


@register_pass
class Lower(Pass):
    """Flattens a graph to scalar operations. Nodes whose `op_name` is in `supported_ops` stay whole."""

    def __init__(self, supported_ops: Collection[str] | None = None, debug: bool = False) -> None:
        super().__init__(debug=debug)
        _refuse_graph(supported_ops, "Lower({})")
        self.supported_ops = frozenset(
            [supported_ops] if isinstance(supported_ops, str) else supported_ops or ()
        )

    @uncollected()
    def __call__(self, graph: Node, ctx: Any = None) -> Any:
        require_graph(graph, "Lower")
        copy = copy_graph(graph)
        if isinstance(copy, LoweredGraph):
            return copy
        copy.kwargs.pop("populated", None)
        computing = [node for node in copy.nodes.values() if not isinstance(node, placeholder | write)]
        in_templates = all(node.graph is not copy for node in copy.nodes.values() if isinstance(node, write))
        if computing and in_templates and all(self._stays_whole(node) for node in computing):
            for template in computing:
                template._children = None  # its writes still reach the body
            return copy
        bind_sizes(copy, {})
        return lower(copy, self.supported_ops)

    def _stays_whole(self, node: Node) -> bool:
        return isinstance(node, Template) and node.op_name in self.supported_ops


def _refuse_graph(settings: object, example: str) -> None:
    if isinstance(settings, Node):
        raise DTypeError(f"make the pass first, then call it: {example}(graph)", user_source())


def _as_described(variable: Node, value: Any) -> Any:
    """A value from `shapes` as a number, an array or a shape, or None if it tells nothing."""
    is_sequence = isinstance(value, tuple | list)
    if isinstance(variable, parameter):
        return None if isinstance(value, tuple) and value in ((), (1,)) else value
    if is_sequence and not all(isinstance(each, int | np.integer) for each in value):
        return np.asarray(value)
    is_length = (
        len(variable.dims) == 1 and not is_numeric(variable.dims) and isinstance(value, int | np.integer)
    )
    return (value,) if is_length else value


def _require_same_sizes(graph: LoweredGraph, shapes: Mapping[str, Any]) -> None:
    for name, variable in graph.table.variables.items():
        if name in shapes and variable.fixed is not None:
            require_fixed(name, shapes[name], variable.fixed)
        elif name in shapes and variable.shape not in ((), (1,)):
            given = tuple(shapes[name]) if isinstance(shapes[name], tuple | list) else np.shape(shapes[name])
            if given != variable.shape:
                raise ShapeError(f"'{name}' was lowered with shape {variable.shape}, not {given}")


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
    try:
        for node in nodes:
            for size in _sizes_of(node):
                sizes.size(size)
            for operand in _index_settings(node):
                sizes.whole_setting(operand)
    except FeedError as error:
        raise ShapeError(
            f"{error.message}: a size depends on it, so give it to NormalizeGraph", error.at
        ) from None
    known = {node: sizes.actual(value) for node, value in list(sizes.values.items())}
    for node, value in known.items():
        if isinstance(node, placeholder) and not isinstance(node.latest, write):
            node.kwargs["fixed"] = value
    _substitute(graph, nodes, known)


def _sizes_of(node: Node) -> Iterator[Node]:
    if isinstance(node, index | Transformation):
        yield from nodes_in([node.kwargs, node.args if isinstance(node, index) else ()])
    yield from nodes_in(node._shape)


def _index_settings(node: Node) -> list[Node]:
    operands = (
        node.args
        if isinstance(node, index_op)
        else node.args[1]
        if isinstance(node, var_index | write)
        else ()
    )
    return [each for each in nodes_in(operands) if not each.domain]


def _substitute(graph: Node, nodes: list[Node], known: dict[Node, Any]) -> None:
    """Sizes become ints. As operands only Python numbers do, since NumPy's have a type and a shape."""
    numbers = {node: value for node, value in known.items() if is_python_number(value)}

    def number(node: Node) -> Any:
        return numbers.get(node, node)

    def size(node: Node) -> int:
        return as_size(known[node], node.name)

    for node in descendants(graph):  # arithmetic on sizes that only serves as a value
        if isinstance(node, func_op) and node.is_operator and node not in numbers and not node.is_named:
            operands = map_nodes(number, node.args)
            if nodes_in(node.args) and all(map(is_python_number, operands)):
                with suppress(ArithmeticError, TypeError, ValueError):  # it fails again if it is ever needed
                    numbers[node] = OPERATORS[node.op_name](*operands)
    for node in nodes:
        is_sized = isinstance(node, index | Transformation)
        if node._shape:
            node._shape = map_nodes(size, node._shape)
            if any(each < 0 for each in node._shape):
                raise ShapeError(f"the shape of '{node.name}' comes out as {node._shape}", node.source)
        node.args = map_nodes(size if isinstance(node, index) else number, node.args)
        node.kwargs = map_nodes(size if is_sized else number, node.kwargs)
        if node._children is not None and not node._children.is_view:
            for name, child in list(node.nodes.items()):
                if isinstance(child, index | index_op) or (
                    child in numbers and not isinstance(child, placeholder)
                ):
                    del node.nodes[name]
