"""A lowered graph in the JSON form that TABLA's tools read."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from pmlang.files import PathLike, write_atomically
from pmlang.ir.scalars import LEAVES, OPCODES, Scalars, as_array
from pmlang.lang.node import Node
from pmlang.passes import Lower, NormalizeGraph
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.calling import row_values

Entry = dict[str, Any]

SOURCE, SINK = 0, 1
SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "gt": ">", "lt": "<"}
_DATA_TYPES = {"parameter": "param", "placeholder": "input"}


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

    def result(self) -> tuple[list[Entry], dict[int, Entry]]:
        """The entries in order, and the entry of each row that has one."""
        table, sink = self._table, self._entries[SINK]
        kinds = {row: each.kind for each in table.variables.values() for row in as_array(each.rows).tolist()}
        own = {}
        for row, (name, code, operands) in enumerate(
            zip(self._graph.row_names, table.opcodes.tolist(), table.operands.T.tolist())
        ):
            opcode, arity, op = OPCODES[code]
            if op == "write":
                kinds[row] = kinds.get(operands[1], "temp")
                written = self._values[row] = self._operand(operands[0])
                if opcode == "write_as":
                    written = self._values[row] = self._cast(name, written, operands[2])
                if kinds[row] != "temp":
                    written["dataType"] = (
                        written["dataType"] if written["parents"] == [SOURCE] else kinds[row]
                    )
                    sink["parents"].append(written["id"])
            elif opcode == "cast":
                own[row] = self._values[row] = self._cast(name, self._operand(operands[0]), operands[1])
            elif opcode not in LEAVES:
                parents = [self._operand(each)["id"] for each in operands[:arity]]
                own[row] = self._values[row] = self._add(SYMBOLS.get(op, op), None, parents, name)
            elif opcode not in ("output", "temp"):
                short = name if name in table.variables else name.rpartition("/")[2]
                own[row] = self._values[row] = self._add(
                    short, _DATA_TYPES.get(opcode, opcode), [SOURCE], name
                )
        kept = self._linked()
        return kept, {
            row: entry for row, entry in own.items() if entry["children"] or entry["parents"] != [SOURCE]
        }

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
        used = [entry for entry in others if entry["children"] or entry["parents"] != [SOURCE]]
        source["children"] = [entry["id"] for entry in used if entry["parents"] == [SOURCE]]
        return [source, sink, *used]


def _add_samples(graph: LoweredGraph, entries: list[Entry], samples: Mapping[str, Any]) -> None:
    table = graph.table
    feeds = {name: value for name, value in samples.items() if name in graph.nodes or name in table.variables}
    values = [entry for entry in entries[2:] if entry["dataType"] != "constant"]
    for entry, value in zip(values, row_values(graph, [entry["dfg_node_name"] for entry in values], feeds)):
        entry["computed"] = _truncated(value)
