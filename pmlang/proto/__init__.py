"""Storing a graph in a .srdfg file, and loading it. Nothing that a file names is imported or called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

from pmlang import lang, ops
from pmlang.errors import FileFormatError, GraphError, UnsupportedError
from pmlang.files import PathLike
from pmlang.ir.dtypes import DTYPE_NAMES
from pmlang.ir.primitives import PRIMITIVES
from pmlang.lang import expressions, functions, gradient, host, loops, variables
from pmlang.lang.expressions import func_op, index_op
from pmlang.lang.functions import GroupNode
from pmlang.lang.node import MAX_RANK, Node, bottom_up, nodes_in, require_graph
from pmlang.lang.structure import Record, Ref, flatten, uncollected
from pmlang.lang.template import MAX_NESTING, Template
from pmlang.lang.transformations import Transformation
from pmlang.lang.variables import Writable, output, write
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.lower import attach_elements
from pmlang.proto import srdfg_pb2 as pb
from pmlang.proto.container import (
    ValueReader,
    ValueWriter,
    is_pmlang_file,
    read_file,
    write_file,
)
from pmlang.proto.tables import read_table, require_references, write_table

__all__ = ["is_pmlang_file", "load", "pb_store", "store"]


LIBRARY_TEMPLATE = "library"


def _subclasses(base: type[Node]) -> Iterator[type[Node]]:
    yield base
    for subclass in base.__subclasses__():
        yield from _subclasses(subclass)


@cache
def _node_kinds() -> dict[str, type[Node]]:
    """The language's own classes. Their names are part of the file format."""
    kinds = [
        kind
        for kind in _subclasses(Node)
        if kind.__module__.startswith(lang.__name__) and kind.__name__[0] != "_"
    ]
    runs_python = (host.try_, host.lazy_constant)
    return {subclass.__name__: subclass for subclass in [*kinds, LoweredGraph] if subclass not in runs_python}


def _kind_name(kind: type[Node]) -> str:
    """A user's subclass is stored as the class that it extends."""
    if issubclass(kind, Template) and ops.TEMPLATES.get(kind.__name__) is kind:
        return LIBRARY_TEMPLATE
    if issubclass(kind, host.try_ | host.lazy_constant):
        raise UnsupportedError("Python code")
    return next(base.__name__ for base in kind.__mro__ if _node_kinds().get(base.__name__) is base)


def _kind_named(name: str, op_name: str) -> type[Node] | None:
    name = "slice_op" if name == "_Equality" else name  # as version 1 stored `a[i] == b[i]`
    return ops.TEMPLATES.get(op_name, Template) if name == LIBRARY_TEMPLATE else _node_kinds().get(name)


def _is_well_formed(node: Node) -> bool:
    """Whether a node that was read has the operands and attributes that its kind relies on."""
    args, kwargs = node.args, node.kwargs
    if not isinstance(node, Template) and not _is_dtype(kwargs.get("dtype", "bool")):
        return False
    if not _all(node.domain, expressions.index) or not _all(node._shape or (), int | Node):
        return False
    if type(node) in (Node, LoweredGraph) and not _all(kwargs.get("outputs", []), str):
        return False
    match node:
        case expressions.func_op():
            return node.op_name in expressions.OPERATORS or node.op_name in host.BUILT_IN
        case expressions.index() | loops.loop():
            return len(args) == 2 and _all([*args, kwargs.get("stride")], int | Node)
        case loops.break_if():
            return len(args) == 1
        case loops.loop_end():
            return _is_whole_loop(args)
        case loops.trip_start() if not (args and isinstance(args[0], loops.loop)):
            return False
        case loops.after_loop() if not (
            args
            and isinstance(args[0], loops.loop_end)
            and _is_whole_loop(args[0].args)
            and kwargs.get("position") in range(len(args[0].args[1]))
        ):
            return False
        case expressions.var_index():
            return len(args) == 2 and _all(args[1], int | Node)
        case variables.write():
            is_version = len(args) == 3 and isinstance(args[2], variables.Writable | variables.write)
            is_bound = isinstance(vars(node).get("variable"), variables.Writable)
            return (
                is_version
                and is_bound
                and _all(args[1], int | Node)
                and kwargs.get("combine", "add") in PRIMITIVES
                and kwargs.get("augmented", "add") in expressions.OPERATORS
            )
        case variables.placeholder():
            has_writes = _all(vars(node).get("writes", ()), variables.write)
            return has_writes and not args and isinstance(kwargs.get("type_modifier"), str)
        case GroupNode():
            is_known = node.op_name == type(node).__name__
            return is_known and len(args) == 2 and _all(args[0], expressions.index)
        case expressions.Operation():
            arity = PRIMITIVES[node.op].arity if node.op in PRIMITIVES else _OTHER_ARITIES.get(node.op)
            return len(args) == arity and (node.op != "cast" or "dtype" in kwargs)
        case Transformation():
            return type(node) is not Transformation and len(args) in (1, 2)
        case variables.variable():
            return len(args) == 1 and not nodes_in(kwargs)
        case gradient.backward():
            return len(args) > 1 and _all(args, Node)
        case gradient.gradient():
            is_bound = len(args) == 1 and isinstance(args[0], gradient.backward)
            return is_bound and kwargs.get("position") in range(len(args[0].args) - 1)
        case functions.widened() | functions.widened_if_real() | functions.lowest_of():
            return len(args) == 1
        case functions.Conversion():
            return type(node) is functions.cast_like and len(args) == 2 and isinstance(args[1], list | tuple)
        case host.predicate():
            return len(args) == 3
        case Template():
            return _all(node.results, variables.write)
    return True


_OTHER_ARITIES = {"pos": 1, "cast": 1, "where": 3, "clip": 3, "check": 2}


def _is_whole_loop(args: tuple[Any, ...]) -> bool:
    match args:
        case (loops.loop() as head, list(starts), list(lasts), list(steps)) if len(starts) == len(lasts):
            are_its = _all(starts, loops.trip_start) and all(
                start.args[:1] and start.args[0] is head for start in starts
            )
            return are_its and _all(lasts, variables.write) and _all(steps, Node)
    return False


def _is_dtype(name: Any) -> bool:
    return isinstance(name, str) and name in DTYPE_NAMES


def _all(values: Any, kind: Any) -> bool:
    return isinstance(values, (list, tuple)) and all(map(isinstance, values, repeat(kind)))


def pb_store(graph: Node, directory: PathLike, outname: str | None = None) -> Path:
    """Write `directory/NAME.srdfg`, where NAME is the graph's, or `directory/outname`. Returns the path.

    Without an `outname`, a path that ends in .srdfg is the file itself.
    """
    require_graph(graph, "pb_store")
    if outname is None and Path(directory).suffix.lower() == ".srdfg" and not Path(directory).is_dir():
        directory, outname = Path(directory).parent, Path(directory).name
    if outname is None and (Path(graph.name).name != graph.name or "\0" in graph.name):
        raise GraphError(f"the graph's name '{graph.name}' can't be a file's; give pb_store an outname")
    path = Path(directory) / (outname or f"{graph.name}.srdfg")
    store(graph, path)
    return path


@uncollected()
def store(graph: Node, path: PathLike) -> None:
    records = flatten(graph, detach=True)
    message = pb.Graph()
    values = ValueWriter(message)
    for record in records:
        try:
            _write_node(message.nodes.add(), record, records, values)
        except UnsupportedError as error:
            name, source = record.fields["_name"], record.fields.get("source")
            raise UnsupportedError(
                f"'{name}' can't be stored, because it holds {error.message}", source
            ) from None
    write_file(path, message, values.arrays)


def _numbers(refs: Sequence[Ref | None]) -> list[int]:
    return [ref.number for ref in refs if ref is not None]


def _write_node(message: pb.Node, record: Record, records: Sequence[Record], values: ValueWriter) -> None:
    kind, fields = record
    if fields.get("function") is not None:
        raise UnsupportedError(
            f"the Python function {getattr(fields['function'], '__name__', fields['op_name'])}"
        )
    message.kind, message.name, message.op_name = _kind_name(kind), fields["_name"], fields["op_name"]
    message.is_named = fields["is_named"]
    lenient = issubclass(kind, Template)
    for value in fields["args"]:
        values.write(message.args.add(), value, lenient)
    for key in sorted(fields["kwargs"]):
        values.write(message.kwargs.add(key=key).value, fields["kwargs"][key], lenient)
    if fields.get("_shape") is not None:
        values.write_all(message.shape, fields["_shape"])
    for field, key in (("parent", "graph"), ("variable", "variable")):
        if isinstance(ref := fields.get(key), Ref):
            setattr(message, field, ref.number)
    for column, key in ((message.dependencies, "dependencies"), (message.domain, "domain")):
        if fields.get(key):
            column.extend(_numbers(fields[key]))
    if writes := fields.get("results" if lenient else "writes"):
        message.writes.extend(_numbers(writes))
    for name, ref in fields.get("_children", ()):
        message.children.append(ref.number)
        if name != records[ref.number].fields["_name"]:
            message.aliases.add(node=ref.number, name=name)
    if issubclass(kind, LoweredGraph):
        _write_lowering(message.lowering, fields, values)


def _write_lowering(message: pb.Lowering, fields: dict[str, Any], values: ValueWriter) -> None:
    write_table(message, fields["_table"], values)
    if fields.get("origin") is not None:
        message.origin = fields["origin"].number
    values.write(message.wholes, list(fields.get("wholes", ())))
    values.write(message.annotations, dict(fields.get("annotations", {})))


@uncollected()
def load(path: PathLike) -> Node:
    """Raises FileFormatError with the cause alone: the caller knows the file's name."""
    version, message, arrays = read_file(path)
    if not message.nodes:
        raise FileFormatError("it holds no graph")
    nodes = []
    for stored in message.nodes:
        if (kind := _kind_named(stored.kind, stored.op_name)) is None:
            raise FileFormatError(
                f"its node '{stored.name[:80]}' is of the unknown kind {stored.kind[:40]!r}"
            )
        nodes.append(kind.__new__(kind))
        nodes[-1]._name = stored.name
    values = ValueReader(nodes, arrays)
    for node, stored in zip(nodes, message.nodes):
        _read_node(node, stored, values)
    for node in nodes:
        if not _is_well_formed(node) or len(node._shape or ()) > MAX_RANK:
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
    node.args = tuple(values.read_all(message.args))
    node.kwargs = {entry.key: values.read(entry.value) for entry in message.kwargs[:]}
    node.graph = values.node(message.parent) if message.HasField("parent") else None
    node.dependencies = values.nodes(message.dependencies)
    if message.domain:
        node.domain = tuple(values.nodes(message.domain))
    if message.HasField("shape"):
        node._shape = tuple(values.read_all(message.shape.items))
    if isinstance(node, Writable):
        node.writes = values.nodes(message.writes)
    elif isinstance(node, Template):
        node.results = values.nodes(message.writes)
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


def _is_filled(node: Node) -> bool:
    return node._children is not None


def _require_no_cycles(nodes: Sequence[Node]) -> None:
    """No node may need itself, and graphs must nest as a tree of bounded depth."""
    _walk_once(nodes, _needs, "depends on")
    _walk_once(filter(_is_filled, nodes), lambda graph: filter(_is_filled, graph.nodes.values()), "contains")
    for outer in {id(node.graph): node.graph for node in nodes}.values():
        for _ in range(MAX_NESTING + 1):
            outer = None if outer is None else outer.graph
        if outer is not None:
            raise FileFormatError(f"its graphs nest more than {MAX_NESTING} deep")


def _walk_once(roots: Iterable[Node], parts_of: Callable[[Node], Iterable[Node]], relation: str) -> None:
    done: set[int] = set()
    try:
        for node in bottom_up(roots, parts_of, lambda node: id(node) in done, relation):
            done.add(id(node))
    except GraphError as error:
        raise FileFormatError(f"its node {error.message}") from None


def keep_operator(node: Node) -> None:
    """`/` rounded down in any arithmetic on indices and integers, and nowhere else.

    On Python's numbers, `~True` was -2 and a negative number's root was complex.
    """
    if isinstance(node, func_op) and node.op in ("invert", "pow") and not node.dims:
        node.kwargs["as_python"] = True
    if isinstance(node, index_op) and node.op == "truediv":
        node.kwargs["rounds_down"] = True
    vars(node).pop("_divides", None)


def keep_zeros(nodes: Iterable[Node]) -> None:
    """A write could read unwritten elements of its own output, as zeros."""
    readers = [node for node in nodes if not isinstance(node, Template)]
    read = {
        operand
        for node in readers
        for operand in nodes_in(node.args[:2] if isinstance(node, write) else node.args)
    }
    for variable in (node for node in readers if isinstance(node, output)):
        if not read.isdisjoint([variable, *variable.writes][:-1]):
            for version in variable.writes:
                version.kwargs["reads_zeros"] = True
