"""Writing a graph to a file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pmlang.errors import GraphError, UnsupportedError
from pmlang.files import PathLike
from pmlang.lang.node import Node, require_graph
from pmlang.lang.structure import Record, Ref, flatten, uncollected
from pmlang.lang.template import Template
from pmlang.passes.lowering import LoweredGraph
from pmlang.proto import srdfg_pb2 as pb
from pmlang.proto.container import write_file
from pmlang.proto.kinds import kind_name
from pmlang.proto.tables import write_table
from pmlang.proto.values import ValueWriter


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
    message.kind, message.name, message.op_name = kind_name(kind), fields["_name"], fields["op_name"]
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
