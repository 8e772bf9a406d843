"""Rebuilding a normalized or lowered graph from its scalar nodes.

A normalized file has lost its indices, so it too opens as a lowered graph.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from pmlang.errors import FileFormatError
from pmlang.frontends.polymath.indexed import read_function, read_operator, read_variable
from pmlang.frontends.polymath.messages import (
    ARRAYS,
    VARIABLES,
    Lookup,
    class_of,
    lookup_in,
    operation_of,
    settings_of,
    type_of,
    value_of,
)
from pmlang.ir.scalar_names import array_of, split_name
from pmlang.ir.scalars import Elements, Scalars, compact
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.scope import unlisted
from pmlang.lang.variables import placeholder, write
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.nodes import OWN_KWARGS, write_node
from pmlang.passes.lowering.packing import Packing
from pmlang.proto import polymath_pb2 as pb


def _is_array(message: pb.Node) -> bool:
    """Whether a node's children are its elements, and not a template's body."""
    module, kind = class_of(message)
    return module in ("nodes", "group_nodes", "nonlinear") or kind in ("var_index", "slice_op", "func_op")


def is_scalar_level(root: pb.Node) -> bool:
    for message in root.children:
        parts = split_name(message.name)
        is_element = parts is not None and array_of(parts[0]) is not None
        if is_element or (message.children and _is_array(message)):
            return True
        if any(type_of(argument) == ARRAYS for argument in message.args):
            raise FileFormatError("it was normalized without scalar children, so its subscripts are lost")
    return False


def _scalar_nodes(
    parent: pb.Node, prefix: str, shapes: dict[str, tuple[int, ...]]
) -> Iterator[tuple[str, pb.Node]]:
    """Each scalar node with its lowered name. `shapes` gains that of each array on the way."""
    for message in parent.children:
        is_guest = message.id and message.parent_id != parent.id
        if class_of(message)[1] == "var_index" or (is_guest and (prefix or message.op_name != "write")):
            continue
        # A template's last writes go by the name that they have outside it.
        path = (
            message.name
            if message.op_name == "write" and not _is_array(parent) and _is_result(parent, message)
            else prefix + message.name
        )
        if not message.children:
            yield path, message
            continue
        if _is_array(message):
            shapes[path] = tuple(size.number for size in message.shape)
        yield from _scalar_nodes(message, path + "/", shapes)


def _is_result(template: pb.Node, message: pb.Node) -> bool:
    return message.kwargs["alias"].text in {argument.text for argument in template.args}


def read_scalars(root: pb.Node) -> LoweredGraph:
    shapes: dict[str, tuple[int, ...]] = {}
    nodes: dict[str, Node] = {}
    latest: dict[str, Node] = {}  # by the name that the file uses: a short one, if it is normalized
    with unlisted():
        for path, message in _scalar_nodes(root, "", shapes):
            if path not in nodes:  # graphs from generate_tabla repeat a node in place of each write
                nodes[path] = _read_scalar(path, message, lookup_in(latest))
            latest[message.name] = nodes[path]
    packing = Packing(nodes.values())
    table = packing.table(shapes, _arrays(packing, shapes))
    graph = LoweredGraph(table, root.name, root.op_name, {"outputs": _results(packing, table)})
    graph.annotations = packing.annotations
    return graph


def _results(packing: Packing, table: Scalars) -> list[str]:
    """The outputs that nothing reads; or else the written states; or else any array that nothing reads."""
    is_read = np.zeros(len(table) + 1, bool)  # the spare row stands for constants
    for node in packing.rows:
        operands = nodes_in(node.args[:1] if isinstance(node, write) else node.args)
        is_read[[packing.rows[operand] for operand in operands]] = True
    written = {name: variable.kind for name, variable in table.variables.items() if variable.is_written}
    unread = [
        name
        for name, array in table.arrays.items()
        if (name in written or name not in table.variables)
        and not is_read[np.maximum(array.references, -1)].any()
    ]
    outputs = [name for name in unread if written.get(name) == "output"]
    return outputs or [name for name, kind in written.items() if kind == "state"] or unread


def _read_scalar(path: str, message: pb.Node, lookup: Lookup) -> Node:
    module, kind = class_of(message)
    settings = settings_of(message, lookup)
    if module == "nodes" and kind in VARIABLES:
        if math.prod(size.number for size in message.shape) != 1:
            raise FileFormatError(f"it mixes scalars with the whole array '{path[:80]}'")
        node = read_variable(kind, path, None, settings)
    elif (module, kind) == ("nodes", "write"):
        source, previous = value_of(message.args[0], lookup), value_of(message.args[2], lookup)
        node = write_node(path, source, previous, None)
    else:
        args = [value_of(argument, lookup) for argument in message.args]
        is_function = module == "nonlinear"
        node = (
            read_function(kind, args, path, settings)
            if is_function
            else read_operator(operation_of(message), args, path)
        )
    node.kwargs |= {key: value for key, value in settings.items() if key not in OWN_KWARGS}
    return node


def _arrays(packing: Packing, shapes: dict[str, tuple[int, ...]]) -> dict[str, Elements]:
    """The arrays that operations make, found from the names of their elements."""
    groups: dict[str, list[tuple[tuple[int, ...], Node]]] = {}
    arrays = {}
    for node, row in packing.rows.items():
        parts = split_name(node.name)
        if isinstance(node, placeholder | write):
            continue
        if parts is not None and (path := array_of(parts[0])) is not None:
            groups.setdefault(path, []).append((parts[1], node))
        elif parts is None:
            arrays[node.name] = Elements((), range(row, row + 1))
    for path, elements in groups.items():
        members = [node for _, node in elements]
        shape = tuple(1 + max(axis) for axis in zip(*(coordinates for coordinates, _ in elements)))
        is_reduction = math.prod(shape) != len(members)
        if is_reduction:  # its answers are the nodes that no other node of it reads
            inner = {operand for node in members for operand in nodes_in(node.args)}
            members = [node for node in members if node not in inner]
            shape = shapes[path] if math.prod(shapes.get(path, (0,))) == len(members) else (len(members),)
        else:
            members = [node for _, node in sorted(elements, key=lambda element: element[0])]
        arrays[path] = Elements(
            shape, compact(np.array([packing.rows[member] for member in members])), not is_reduction
        )
    return arrays
