"""A lowered graph in the JSON form that TABLA's tools read."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from pmlang.files import PathLike, write_atomically
from pmlang.ir.scalars import CONVERSIONS, LEAVES, OPCODES, Opcode, Scalars, as_array
from pmlang.lang.node import Node
from pmlang.passes import Lower, NormalizeGraph
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.calling import row_values
from pmlang.progress import working

Entry = dict[str, Any]

SOURCE, SINK = 0, 1
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "gt": ">", "lt": "<"}
_DATA_TYPES = {"parameter": "param", "placeholder": "input"}


@working("Writing the TABLA graph")
def generate_tabla(
    graph: Node,
    input_dict: Mapping[str, Any],
    filepath: PathLike,
    context_dict: Mapping[str, Any] | None = None,
    add_kwargs: bool = False,
    debug: bool = True,
) -> tuple[list[Entry], LoweredGraph]:
    """Normalize with `input_dict`, lower, and write the graph's nodes as JSON. Returns them and the graph.

    With `add_kwargs`, the graph's nodes get their entries' fields, and `context_dict` gives sample values.
    """
    lowered = Lower({})(NormalizeGraph(input_dict)(graph))
    entries, rows = _Listing(lowered).result()
    if add_kwargs:
        if context_dict:
            _add_samples(lowered, entries, context_dict)
        fields = {"tabla_id": "id", "tabla_op": "operation", "tabla_dtype": "dataType"}
        fields |= {key: key for key in ("parents", "children", "computed")}
        lowered.annotations = {
            row: {key: entry[field] for key, field in fields.items() if field in entry}
            for row, entry in rows.items()
        }
    write_atomically(filepath, "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")
    return entries, lowered


def _entry(number: int, operation: str, data_type: str | None, parents: list[int], name: Any) -> Entry:
    fields = {"id": number, "parents": parents, "dataType": data_type, "children": []}
    return fields | {"dfg_node_name": name, "operation": operation}


def _is_used(entry: Entry) -> bool:
    return bool(entry["children"]) or entry["parents"] != [SOURCE]


def _truncated(value: Any) -> int | None:
    return int(value) if math.isfinite(value) else None


class _Listing:
    def __init__(self, graph: LoweredGraph) -> None:
        self._graph = graph
        self._table: Scalars = graph.table
        self._entries = [
            _entry(SOURCE, "source", None, [], "source"),
            _entry(SINK, "sink", None, [], "source"),
        ]
        self._values: dict[int, Entry] = {}  # by row: the entry that holds its value
        self._constants: dict[str, Entry] = {}
        variables = graph.table.variables.values()
        self._kinds = {
            row: variable.kind for variable in variables for row in as_array(variable.rows).tolist()
        }

    def result(self) -> tuple[list[Entry], dict[int, Entry]]:
        """The entries in order, and the entry of each row that has one."""
        table, entries = self._table, {}
        rows = zip(self._graph.row_names, table.opcodes.tolist(), table.operands.T.tolist())
        for row, (name, code, operands) in enumerate(rows):
            opcode = OPCODES[code]
            if opcode.op_name == "write":
                self._write(row, name, operands[: opcode.arity])
            elif opcode.name in CONVERSIONS:  # the format has no types
                self._values[row] = self._operand(operands[0])
            elif opcode.name not in ("output", "temp"):
                entries[row] = self._values[row] = self._value(name, opcode, operands[: opcode.arity])
        return self._linked(), {row: entry for row, entry in entries.items() if _is_used(entry)}

    def _value(self, name: str, opcode: Opcode, operands: list[int]) -> Entry:
        if opcode.name in LEAVES:
            short = name if name in self._table.variables else name.rpartition("/")[2]
            return self._add(short, _DATA_TYPES.get(opcode.name, opcode.name), [SOURCE], name)
        if opcode.name == "cast":
            return self._cast(name, self._operand(operands[0]), operands[1])
        parents = [self._operand(operand)["id"] for operand in operands]
        return self._add(_SYMBOLS.get(opcode.op_name, opcode.op_name), None, parents, name)

    def _write(self, row: int, name: str, operands: list[int]) -> None:
        """A write has no entry. Its value goes to the sink, marked with the kind of the variable."""
        source, before, *declared = operands
        written = self._operand(source)
        written = self._values[row] = self._cast(name, written, *declared) if declared else written
        kind = self._kinds[row] = self._kinds.get(before, "temp")
        if kind != "temp":
            if written["parents"] != [SOURCE]:
                written["dataType"] = kind
            self._entries[SINK]["parents"].append(written["id"])

    def _add(self, operation: str, data_type: str | None, parents: list[int], name: Any) -> Entry:
        self._entries.append(_entry(len(self._entries), operation, data_type, parents, name))
        return self._entries[-1]

    def _cast(self, name: str, value: Entry, type_reference: int) -> Entry:
        entry = self._add("cast", None, [value["id"]], name)
        entry["to"] = self._table.constant(type_reference).dtype.name
        return entry

    def _operand(self, reference: int) -> Entry:
        if reference in self._values:
            return self._values[reference]
        value = self._table.constant(reference) if reference < 0 else 0  # an output that is still unwritten
        value = value.item() if hasattr(value, "item") else value
        text = str(int(value) if isinstance(value, bool) else value)
        if text not in self._constants:
            self._constants[text] = self._add(
                text, "constant", [SOURCE], value if math.isfinite(value) else text
            )
            self._constants[text]["computed"] = _truncated(value)
        return self._constants[text]

    def _linked(self) -> list[Entry]:
        """The entries with their children, less the leaves that nothing uses."""
        source, sink, *others = self._entries
        for entry in [*others, sink]:
            for parent in dict.fromkeys(entry["parents"]):
                self._entries[parent]["children"].append(entry["id"])
        used = [entry for entry in others if _is_used(entry)]
        source["children"] = [entry["id"] for entry in used if entry["parents"] == [SOURCE]]
        return [source, sink, *used]


def _add_samples(graph: LoweredGraph, entries: list[Entry], samples: Mapping[str, Any]) -> None:
    table = graph.table
    feeds = {name: value for name, value in samples.items() if name in graph.nodes or name in table.variables}
    values = [entry for entry in entries[2:] if entry["dataType"] != "constant"]
    for entry, value in zip(values, row_values(graph, [entry["dfg_node_name"] for entry in values], feeds)):
        entry["computed"] = _truncated(value)
