"""Rebuilding a graph as it was written, with indices and templates."""

from __future__ import annotations

import inspect
from collections import ChainMap
from typing import Any

from pmlang import lang, ops
from pmlang.errors import FileFormatError
from pmlang.frontends.polymath.messages import (
    VARIABLES,
    class_of,
    lookup_in,
    operation_of,
    settings_of,
    value_of,
)
from pmlang.lang import functions, reductions, transformations, variables
from pmlang.lang.binding import descendants
from pmlang.lang.expressions import OPERATORS, operation
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.template import Template
from pmlang.proto import polymath_pb2 as pb
from pmlang.proto.migration import keep_operator, keep_zeros

Scope = ChainMap[str, Node]
_MOST_LISTED = 12
_EXTREMES = {"max": "maximum", "min": "minimum"}


def read_indexed(root: pb.Node) -> Node:
    with Node(name=root.name, op_name=root.op_name) as graph:
        _read_children(root, ChainMap())
    read = {
        operand
        for node in descendants(graph)
        if not isinstance(node, Template)
        for operand in _operands(node)
    }
    written = [node for node in graph.nodes.values() if isinstance(node, variables.output) and node.writes]
    if unread := [node.name for node in written if node.latest not in read]:
        graph.kwargs["outputs"] = unread
    _explain_missing_weights(graph)
    keep_zeros(descendants(graph))
    return graph


def _explain_missing_weights(graph: Node) -> None:
    states = [node for node in graph.nodes.values() if isinstance(node, variables.state)]
    empty = [node for node in states if node.default is None]
    names = ", ".join(node.name for node in empty[:_MOST_LISTED]) + ", ..." * (len(empty) > _MOST_LISTED)
    for node in empty:
        node.kwargs["unavailable"] = f"the file holds no values for {len(empty)} of its states ({names})"


def _operands(node: Node) -> list[Node]:
    return nodes_in(node.args[:2] if isinstance(node, variables.write) else node.args)


def _read_children(parent: pb.Node, scope: Scope, given: frozenset[str] = frozenset()) -> None:
    """`given` has the names that a template lists, but that belong to the graph around it."""
    previous = None
    for message in parent.children:
        # A template's last writes are listed again after it.
        is_repeat = previous is not None and message.op_name == "write" and message.name in previous
        if is_repeat:
            scope[message.name] = lookup_in(scope)(message.kwargs["alias"].text.decode()).latest
        elif message.name not in given:
            scope[message.name] = _read_node(message, scope)
            previous = {child.name for child in message.children} if message.children else None


def _read_node(message: pb.Node, scope: Scope) -> Node:
    lookup = lookup_in(scope)
    module, kind = class_of(message)
    name, args = message.name, [value_of(argument, lookup) for argument in message.args]
    settings = settings_of(message, lookup)
    match module, kind:
        case "nodes", _ if kind in VARIABLES:
            shape = [
                size.number if size.WhichOneof("kind") != "node" else lookup(size.node)
                for size in message.shape
            ]
            return read_variable(kind, name, None if shape == [1] else shape, settings)
        case "nodes", "write":
            return variables.write(args[0], args[1], getattr(args[2], "variable", args[2]))
        case "index", "index":
            return lang.index(args[0], args[1], settings.get("stride", 1), name)
        case "base", "var_index":
            return lang.var_index(args[0], args[1], name=None if "(" in name else name)
        case ("index", "index_op") | ("base", "slice_op" | "func_op"):
            node = read_operator(operation_of(message), args, name)
            keep_operator(node)  # now, before it can serve as a subscript
            return node
        case "group_nodes", _ if _is_class(reductions, kind, lang.GroupNode):
            return getattr(reductions, kind)(args[0], args[1], name=name)
        case "nonlinear", _:
            return read_function(kind, args, name, settings)
        case "transformations", _ if _is_class(transformations, kind, lang.Transformation):
            return _call_known(getattr(transformations, kind), args, settings, name)
        case _ if module.startswith("templates") and kind in ops.TEMPLATES:
            return _read_library_template(kind, args, settings, name)
    if not message.children:
        raise FileFormatError(f"its node '{name[:80]}' is of the unknown kind {message.python_class[:80]!r}")
    return _read_body(message, args, settings, scope)


def _is_class(module: Any, name: str, base: type) -> bool:
    found = vars(module).get(name)
    return isinstance(found, type) and issubclass(found, base) and found is not base


def read_variable(kind: str, name: str, shape: Any, settings: dict[str, Any]) -> Node:
    settings = {key: value for key, value in settings.items() if key in ("default", "init_value", "dtype")}
    if kind == "state" and "init_value" in settings:
        shape = None
    return getattr(variables, kind)(name, shape=shape, **settings)


def read_operator(op: str, args: list[Any], name: str) -> Node:
    if op in OPERATORS:
        return operation(op, tuple(args), name=name)
    return read_function(_EXTREMES.get(op, op), args, name, {})


def read_function(op: str, args: list[Any], name: str, settings: dict[str, Any]) -> Node:
    if not _is_class(functions, op, lang.NonLinear):
        raise FileFormatError(f"its node '{name[:80]}' has the unknown operation {op[:40]!r}")
    if op == "clip":
        limits = [settings.get(key) for key in ("minval", "maxval")] if len(args) == 1 else args[:2]
        return functions.clip(limits[0], limits[1], args[-1], name=name)
    if op == "cast":
        return functions.cast(settings.get("np_dtype", settings.get("dtype", args[0])), args[-1], name=name)
    return getattr(functions, op)(*args, name=name)


def _call_known(kind: type[Node], args: list[Any], settings: dict[str, Any], name: str) -> Node:
    parameters = list(inspect.signature(kind).parameters)
    return kind(
        *args, name=name, **{key: value for key, value in settings.items() if key in parameters[len(args) :]}
    )


def _read_library_template(kind: str, args: list[Any], settings: dict[str, Any], name: str) -> Node:
    if kind in ("max_pool", "avg_pool") and len(args) == 4:  # the older form: data, out, kh, kw
        args, settings = args[:2], settings | {"kernel_size": tuple(args[2:])}
    if kind == "gemm" and "beta" in settings and not settings["beta"]:
        settings["beta"] = 1.0  # PolyMath adds its third operand whatever beta is
    return ops.TEMPLATES[kind](*args, name=name, **settings)


def _read_body(message: pb.Node, args: list[Any], settings: dict[str, Any], scope: Scope) -> Node:
    """A nested graph, or a template whose class we don't have: the file holds what it did."""
    own = {child.name for child in message.children if child.id and child.parent_id == message.id}
    given = frozenset(
        child.name for child in message.children if child.name in scope and child.name not in own
    )
    if class_of(message) == ("base", "Node"):
        with Node(name=message.name, op_name=message.op_name) as graph:
            _read_children(message, scope, given)
        return graph

    class Stored(Template):
        def define_graph(self, *operands: Any, **attributes: Any) -> None:
            _read_children(message, scope.new_child(), given)

    template = Stored(*args, name=message.name, **settings)
    template.__class__ = Template  # type: ignore[assignment]  # so that it pickles, and holds no message
    template.op_name = message.op_name
    return template
