"""Reading a graph from a file. Nothing that the file names is imported or called."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pmlang.errors import FileFormatError
from pmlang.files import PathLike
from pmlang.lang.node import MAX_RANK, Node, nodes_in
from pmlang.lang.structure import uncollected
from pmlang.lang.template import MAX_NESTING, Template
from pmlang.lang.variables import Writable, write
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.elements import attach_elements
from pmlang.proto import srdfg_pb2 as pb
from pmlang.proto.container import read_file
from pmlang.proto.kinds import is_well_formed, kind_named
from pmlang.proto.migration import keep_operator, keep_zeros
from pmlang.proto.tables import read_table, require_references
from pmlang.proto.values import ValueReader


@uncollected()
def load(path: PathLike) -> Node:
    """Raises FileFormatError with the cause alone: the caller knows the file's name."""
    version, message, arrays = read_file(path)
    if not message.nodes:
        raise FileFormatError("it holds no graph")
    nodes = []
    for stored in message.nodes:
        if (kind := kind_named(stored.kind, stored.op_name)) is None:
            raise FileFormatError(
                f"its node '{stored.name[:80]}' is of the unknown kind {stored.kind[:40]!r}"
            )
        nodes.append(kind.__new__(kind))
        nodes[-1]._name = stored.name
    values = ValueReader(nodes, arrays)
    for node, each in zip(nodes, message.nodes):
        _read_node(node, each, values)
    for node in nodes:
        if not is_well_formed(node) or len(node._shape or ()) > MAX_RANK:
            raise FileFormatError(f"its node '{node.name[:80]}' is not a valid {node.op_name[:40]}")
    _require_no_cycles(nodes)
    if version == 1:
        keep_zeros(nodes)
        for node in nodes:
            keep_operator(node)
    attach_elements(nodes[0])
    return nodes[0]


def _read_node(node: Node, message: pb.Node, values: ValueReader) -> None:
    node.op_name, node.is_named = message.op_name, message.is_named
    node.args = tuple(map(values.read, message.args))
    node.kwargs = {entry.key: values.read(entry.value) for entry in message.kwargs}
    node.graph = values.node(message.parent) if message.HasField("parent") else None
    node.dependencies = list(map(values.node, message.dependencies))
    if message.domain:
        node.domain = tuple(map(values.node, message.domain))
    if message.HasField("shape"):
        node._shape = tuple(values.read_all(message.shape))
    if isinstance(node, Writable):
        node.writes = list(map(values.node, message.writes))
    elif isinstance(node, Template):
        node.results = list(map(values.node, message.writes))
    elif isinstance(node, write) and message.HasField("variable"):
        node.variable = values.node(message.variable)
    if isinstance(node, LoweredGraph):
        _read_lowering(node, message.lowering, values)
    elif message.children:
        aliases = {alias.node: alias.name for alias in message.aliases}
        for position in message.children:
            child = values.node(position)
            if (name := aliases.get(position, child.name)) in node.nodes:
                raise FileFormatError(f"its graph '{node.name[:80]}' has two nodes named '{name[:80]}'")
            node.nodes[name] = child


def _read_lowering(graph: LoweredGraph, message: pb.Lowering, values: ValueReader) -> None:
    graph._table = table = read_table(message, values)
    graph.origin = values.node(message.origin) if message.HasField("origin") else None
    graph.wholes, graph.annotations = values.read(message.wholes), values.read(message.annotations)
    is_valid = isinstance(graph.annotations, dict) and all(
        isinstance(annotation, dict) for annotation in graph.annotations.values()
    )
    is_valid &= (
        isinstance(graph.wholes, list)
        and "outputs" in graph.kwargs
        and not isinstance(graph.origin, LoweredGraph)
    )
    if not is_valid or (graph.wholes and graph.origin is None):
        raise FileFormatError("its lowered graph is malformed")
    position = 0
    for whole in graph.wholes:
        match whole:
            case (Node(), str(), int(at), list(operands), list(results)) if position <= at <= len(table):
                position = at
                for references in [*map(_operand_references, operands), *map(_result_references, results)]:
                    require_references(references, len(table), len(table.constant_words))
            case _:
                raise FileFormatError("a node that was kept whole is malformed")


def _operand_references(entry: Any) -> Any:
    match entry:
        case (Node(), str(), tuple(), references):
            return range(0) if references is None else references
    return None


def _result_references(entry: Any) -> Any:
    match entry:
        case (Node(), str(), references):
            return references
    return None


def _needs(node: Node) -> list[Node]:
    results = node.results if isinstance(node, Template) else ()
    return nodes_in((node.args, node.kwargs, node._shape, node.dependencies, results))


def _holds(node: Node) -> Iterable[Node]:
    return () if node._children is None else node.nodes.values()


def _require_no_cycles(nodes: Sequence[Node]) -> None:
    """No node may need itself, and graphs must nest as a tree of bounded depth."""
    for problem, parts_of in (("depends on", _needs), ("contains", _holds)):
        is_done: dict[int, bool] = {}  # False while its parts are being walked
        stack = [(0, iter(nodes))]
        while stack:
            for node in stack[-1][1]:
                if id(node) not in is_done:
                    is_done[id(node)] = False
                    stack.append((id(node), iter(parts_of(node))))
                    break
                if not is_done[id(node)]:
                    raise FileFormatError(f"its node '{node.name[:80]}' {problem} itself")
            else:
                is_done[stack.pop()[0]] = True
    for outer in {node.graph for node in nodes}:
        for _ in range(MAX_NESTING + 1):
            outer = None if outer is None else outer.graph
        if outer is not None:
            raise FileFormatError(f"its graphs nest more than {MAX_NESTING} deep")
