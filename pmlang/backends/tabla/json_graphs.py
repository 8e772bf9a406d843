"""Writing the JSON graphs of TABLA's tools, and reading them, in that dialect and in the older one."""

from __future__ import annotations

import graphlib
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pmlang.backends.tabla.dataflow import MAX_OPERATIONS
from pmlang.errors import FileFormatError
from pmlang.files import PathLike, write_atomically
from pmlang.ir.dtypes import dtype_named
from pmlang.ir.primitives import PRIMITIVES
from pmlang.ir.scalars import (
    CODES,
    CONVERSIONS,
    LEAVES,
    OPCODES,
    TYPES,
    Elements,
    Opcode,
    Scalars,
    Segment,
    Variable,
    array_of,
    as_array,
    compact,
    element_stem,
    split_name,
)
from pmlang.lang.node import Node
from pmlang.passes import Lower, NormalizeGraph
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.calling import row_values
from pmlang.passes.lowering.rows import RowBuilder, known
from pmlang.progress import working

Entry = dict[str, Any]

SOURCE, SINK = 0, 1
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "gt": ">", "lt": "<"}
_DATA_TYPES = {"parameter": "param", "placeholder": "input"}

_KINDS = {
    **dict.fromkeys(["input", "model_input", "model_output"], "input"),
    **dict.fromkeys(["state", "model"], "state"),
    **dict.fromkeys(["param", "constant"], "parameter"),
}
_BRACKETED = re.compile(r"([^\[]+)((?:\[\d{1,9}\])+)")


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


_BY_SYMBOL = {row.symbol: name for name, row in PRIMITIVES.items() if row.symbol and row.arity == 2}
_TYPE_NAMES = [name for name, _ in TYPES]


@working("Reading the TABLA graph")
def read_graph(path: PathLike) -> LoweredGraph:
    """The lowered graph in a file. Its variables are whole arrays, named as their elements are."""
    try:
        entries = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise FileFormatError(f"can't read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} isn't valid JSON: {error}") from None
    try:
        return _Reader(_by_id(entries)).graph(Path(path).stem)
    except FileFormatError as error:
        raise FileFormatError(f"{path} isn't a TABLA graph: {error}") from None


def _by_id(entries: Any) -> dict[int, Entry]:
    if not isinstance(entries, list):
        raise FileFormatError("it should be a list of nodes")
    found: dict[int, Entry] = {}
    for position, entry in enumerate(entries):
        match entry:
            case {"id": int(number), "operation": str(), "parents": list(parents)} if all(
                isinstance(parent, int) for parent in parents
            ):
                if found.setdefault(number, entry) is not entry:
                    raise FileFormatError(f"two nodes have the id {number}")
            case _:
                raise FileFormatError(f"entry {position} lacks an id, an operation or a list of parents' ids")
    for number, entry in found.items():
        if missing := [parent for parent in entry["parents"] if parent not in found]:
            raise FileFormatError(f"node {number} has the parent {missing[0]}, which isn't there")
    if [found.get(number, {}).get("operation") for number in (SOURCE, SINK)] != ["source", "sink"]:
        raise FileFormatError("node 0 must be the source, and node 1 the sink")
    return found


def _literal(entry: Entry) -> int | float | None:
    """A constant's value. In the older dialect one may have a name instead, and is then a parameter."""
    for kind in (int, float) if entry.get("dataType") == "constant" else ():
        with suppress(ValueError):
            value = kind(entry["operation"])
            return value if -(2**63) <= value < 2**64 else float(entry["operation"])
    return None


def _element(entry: Entry) -> tuple[str, tuple[int, ...]]:
    """The variable and the coordinates of a leaf: `w[1][0]`, or `w/w(1, 0)`."""
    name = str(entry.get("dfg_node_name", entry["operation"]))
    if (parts := split_name(name)) is not None:
        return array_of(parts[0]) or parts[0], parts[1]
    if "dfg_node_name" not in entry and (match := _BRACKETED.fullmatch(name)):
        return match[1], tuple(map(int, match[2][1:-1].split("][")))
    return name, ()


class _Reader:
    def __init__(self, entries: dict[int, Entry]) -> None:
        self._entries = entries
        self._rows = RowBuilder()
        self._references: dict[int, int] = {}  # by id
        self._variables: dict[str, Variable] = {}
        self._states: dict[int, tuple[str, int]] = {}  # by id: the variable, and the position in it

    def graph(self, name: str) -> LoweredGraph:
        self._declare()
        parents = {number: entry["parents"] for number, entry in self._entries.items()}
        try:
            order = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            raise FileFormatError(f"node {error.args[1][0]} depends on itself") from None
        for number in order:
            if number > SINK and number not in self._references:
                self._references[number] = self._operation(self._entries[number])
        arrays = {key: Elements(variable.shape, variable.rows) for key, variable in self._variables.items()}
        results = self._results()
        return LoweredGraph(
            self._rows.table(self._variables, arrays | results), name, name, {"outputs": [*results]}
        )

    def _declare(self) -> None:
        leaves: dict[str, list[tuple[tuple[int, ...], Entry]]] = {}
        for number, entry in self._entries.items():
            if entry["parents"] != [SOURCE] or number == SINK:
                continue
            if (value := _literal(entry)) is not None:
                self._references[number] = self._constant(value)
            else:
                name, coordinates = _element(entry)
                leaves.setdefault(name, []).append((coordinates, entry))
        for name, elements in leaves.items():
            self._declare_variable(name, elements)

    def _declare_variable(self, name: str, elements: list[tuple[tuple[int, ...], Entry]]) -> None:
        forms = {(len(at), _KINDS.get(str(entry.get("dataType")))) for at, entry in elements}
        (_, kind), *others = forms
        if others or kind is None:
            raise FileFormatError(f"the elements of '{name}' need one rank, and one dataType of {[*_KINDS]}")
        shape = tuple(1 + max(axis) for axis in zip(*(at for at, _ in elements)))
        if self._rows.count + math.prod(shape) > len(self._entries) + MAX_OPERATIONS:
            raise FileFormatError(f"'{name}' has shape {shape}, but only {len(elements)} of its elements")
        segment = (
            Segment(element_stem(name, name), shape, range(math.prod(shape))) if shape else Segment(name)
        )
        rows = self._rows.append(kind, [], segment)
        self._variables[name] = Variable(kind, shape, compact(rows))
        for at, entry in elements:
            position = int(np.ravel_multi_index(at, shape)) if shape else 0
            self._references[entry["id"]] = int(rows[position])
            if kind == "state":
                self._states[entry["id"]] = name, position

    def _constant(self, value: Any) -> int:
        return self._rows.references(known(value)).item()

    def _operands(self, entry: Entry) -> list[int]:
        if any(parent not in self._references for parent in entry["parents"]):
            raise FileFormatError(f"node {entry['id']} reads the source or the sink as a value")
        return [self._references[parent] for parent in entry["parents"]]

    def _operation(self, entry: Entry) -> int:
        number, op = entry["id"], str(_BY_SYMBOL.get(entry["operation"], entry["operation"]))
        operands = self._operands(entry)
        if op == "cast":
            if entry.get("to") not in _TYPE_NAMES:
                raise FileFormatError(f"the cast at node {number} needs a type under 'to'")
            operands.append(self._constant(np.zeros((), dtype_named(entry["to"]))))
        if CODES.get(op, 0) <= CODES["write_as"]:
            raise FileFormatError(f"node {number} has the unknown operation {op!r}")
        if (arity := OPCODES[CODES[op]].arity) != len(operands):
            raise FileFormatError(f"node {number} has {len(operands)} operands, and {op} takes {arity}")
        columns = [np.array([operand], np.int32) for operand in operands]
        return self._rows.append(op, columns, Segment(f"node {number}")).item()

    def _results(self) -> dict[str, Elements]:
        """The files don't say what a value is written to, so only a plain update of a whole state is named.

        That is one whose first operand is each element in turn. The rest, in the sink's order, are "output".
        """
        written = [self._entries[number] for number in self._entries[SINK]["parents"]]
        references = self._operands(self._entries[SINK])
        updates: dict[str, list[tuple[int, int]]] = {}
        for place, entry in enumerate(written):
            if entry.get("dataType") in ("state", "model") and entry["parents"][0] in self._states:
                name, position = self._states[entry["parents"][0]]
                updates.setdefault(name, []).append((position, place))
        results, named = {}, set()
        for name, pairs in updates.items():
            variable = self._variables[name]
            if "dfg_node_name" not in self._entries[SINK]:  # the older dialect's sink has no order
                pairs.sort()
            if [position for position, _ in pairs] == list(range(len(variable.rows))):
                results[name] = Elements(
                    variable.shape, np.array([references[at] for _, at in pairs], np.int32)
                )
                named |= {at for _, at in pairs}
        if rest := [reference for at, reference in enumerate(references) if at not in named]:
            name = "output"
            while name in self._variables:
                name += "_"
            results[name] = Elements((len(rest),), np.array(rest, np.int32))
        return results
