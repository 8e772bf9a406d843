"""A lowered graph: a table of scalars that looks like any other graph, with nodes made on request."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pmlang.errors import FeedError, UnknownNameError
from pmlang.ir.primitives import PRIMITIVES
from pmlang.ir.scalars import (
    ARITIES,
    CODES,
    LEAVES,
    OPCODES,
    REDUCTION_STEPS,
    References,
    RowNames,
    Scalars,
    Variable,
    array_of,
    position_in,
    split_name,
)
from pmlang.lang import functions, variables
from pmlang.lang.expressions import OPERATORS, Operation, func_op
from pmlang.lang.feeds import ForeignNodeError, as_array, is_foreign_array
from pmlang.lang.node import Children, Node, map_nodes
from pmlang.lang.scope import detached
from pmlang.lang.structure import canonical_text
from pmlang.lang.variables import placeholder
from pmlang.passes import lowering


def named_element(name: str) -> tuple[str, tuple[int, ...]] | None:
    """The array and the coordinates that a name such as "s/s(1,)" spells."""
    parts = split_name(name)
    path = array_of(parts[0]) if parts and not parts[2] else None
    return (path, parts[1]) if parts and path else None


class LoweredGraph(Node):
    """Its nodes are made from the table on request. Edits to them are packed into a new table.

    Until it is edited it keeps `origin`, the graph that it came from: nodes that stayed whole run
    there, and it is what gets compiled for a CPU or a GPU.
    """

    _holds_python = False
    origin: Node | None = None
    wholes: Sequence[tuple[Any, ...]] = ()  # `whole_nodes`, as they are stored
    annotations: Mapping[int, Mapping[str, Any]] = {}  # extra kwargs of some rows' nodes

    def __init__(self, table: Scalars, name: str, op_name: str, kwargs: Mapping[str, Any]) -> None:
        with detached():
            super().__init__(name=name, op_name=op_name)
        self.kwargs = dict(kwargs)
        self._table = table

    @property
    def table(self) -> Scalars:
        self.pack()
        return self._table

    @cached_property
    def row_names(self) -> RowNames:
        return RowNames(self._table.segments)

    @property
    def whole_nodes(self) -> list[WholeNode]:
        return list(map(WholeNode.from_plain, self.wholes))

    @whole_nodes.setter
    def whole_nodes(self, nodes: list[WholeNode]) -> None:
        self.wholes = [node.as_plain() for node in nodes]

    @property
    def nodes(self) -> ScalarNodes:
        if self._children is None:
            self._children = ScalarNodes(self)
        assert isinstance(self._children, ScalarNodes)
        return self._children

    def pack(self) -> None:
        """Bring the table up to date with any edits to the nodes."""
        if self._children is not None and self.nodes.is_edited():
            lowering.packing.repack(self)

    def name_of(self, key: object) -> str:
        """The name of a fetch or a feed, which may be given as its node."""
        if isinstance(key, str):
            return key
        if not isinstance(key, Node):
            raise FeedError(f"expected a node or its name, not {key!r}")
        if key.graph is not self:
            raise ForeignNodeError(f"the node '{key.name}' doesn't belong to the graph '{self.name}'")
        return key.name

    def feeds_by_name(self, *contexts: Mapping[Any, Any]) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for context in contexts:
            for key, value in context.items():
                if (name := self.name_of(key)) in given:
                    raise FeedError(f"'{name}' is given a value twice")
                given[name] = as_array(value, name) if is_foreign_array(value) else value
        return given

    def element_of(self, name: str) -> tuple[str, int] | None:
        """The array and the position in it that a name such as "s/s(1,)" stands for."""
        path, coordinates = named_element(name) or ("", ())
        array = self._table.arrays.get(path)
        if not coordinates or array is None or not array.has_coordinates:
            return None
        position = position_in(array.shape, coordinates)
        return None if position is None else (path, position)

    def whole_variables(self) -> dict[str, placeholder]:
        """The variables as arrays. They describe what can be fed, and are not among the nodes."""
        variables = self.table.variables
        return {name: variable_node(name, variable, None, self) for name, variable in variables.items()}

    def op_counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for code, count in enumerate(np.bincount(self.table.opcodes).tolist()):
            counts[OPCODES[code].op_name] += count
        return counts + Counter(node.op_name for node in self.nodes.whole.values())

    def _run(self, fetches: Any, context: Any, callback: Any, values: Mapping[str, Any]) -> Any:
        """Nodes go by their lowered names. A whole array may be fed or fetched by its own name too."""
        if callback is not None:  # it wants a node for each step
            return lowering.calling.call_as_nodes(self, fetches, context, callback, values)
        return lowering.calling.run(self, fetches, context, values)

    def __getitem__(self, key: Any) -> Node:
        return self.nodes[key]

    def __getstate__(self) -> dict[str, Any]:
        self.pack()
        return {key: value for key, value in vars(self).items() if key not in ("_children", "row_names")}

    def __repr__(self) -> str:
        return format_lowered(self, limit=40)


class WholeOperand(NamedTuple):
    holder: Node  # in the origin
    path: str
    shape: tuple[int, ...]
    references: References | None  # None if it is held whole too


class WholeResult(NamedTuple):
    holder: Node
    path: str
    rows: References  # empty unless scalars read it


class WholeNode(NamedTuple):
    """A node of the origin that wasn't expanded. It runs once the rows before `position` have."""

    node: Node
    name: str
    position: int
    operands: list[WholeOperand]
    results: list[WholeResult]

    @staticmethod
    def from_plain(fields: tuple[Any, ...]) -> WholeNode:
        node, name, position, operands, results = fields
        return WholeNode(
            node,
            name,
            position,
            list(map(WholeOperand._make, operands)),
            list(map(WholeResult._make, results)),
        )

    def as_plain(self) -> tuple[Any, ...]:
        """In the plain tuples and lists that copying and storing a graph look into."""
        operands, results = list(map(tuple, self.operands)), list(map(tuple, self.results))
        return self.node, self.name, self.position, operands, results

    def moved(self, position: int, move: Callable[[References, str], References]) -> WholeNode:
        """For another table. `move` takes the references of an array in this one, and its path."""
        operands = [
            operand
            if operand.references is None
            else operand._replace(references=move(operand.references, operand.path))
            for operand in self.operands
        ]
        results = [result._replace(rows=move(result.rows, result.path)) for result in self.results]
        return WholeNode(self.node, self.name, position, operands, results)


# The kwargs that follow from a row. Any others are annotations.
OWN_KWARGS = frozenset(
    [
        "alias",
        "default",
        "dtype",
        "fixed",
        "init_value",
        "layout",
        "root_name",
        "type_modifier",
        "uid",
        "widens",
        "write_count",
    ]
)


def bare_node(
    kind: type[Node], name: str, op_name: str, args: tuple[Any, ...], graph: Node | None, **kwargs: Any
) -> Any:
    """A scalar node whose operands are taken as they are, and that no graph lists yet."""
    node = kind.__new__(kind)
    node.args, node.kwargs, node.dependencies, node.graph = args, kwargs, [], graph
    node._name, node.op_name, node.is_named, node._shape = name, op_name, True, ()
    return node


def operation_node(name: str, opcode: str, operands: list[Any], graph: Node) -> Node:
    op = OPCODES[CODES[opcode]].op_name if opcode in REDUCTION_STEPS else opcode
    if op == "cast":
        return bare_node(functions.cast, name, op, (operands[0],), graph, dtype=operands[1].dtype.name)
    kind = func_op if op in OPERATORS else functions.ELEMENTWISE.get(op, Operation)
    settings = {} if op == opcode else {"widens": "float16" if opcode == "dot" else True}
    return bare_node(kind, name, op, tuple(operands), graph, **settings)


def write_node(name: str, source: Any, previous: Any, graph: Node | None) -> variables.write:
    target = previous.variable if isinstance(previous, variables.write) else previous
    node = bare_node(variables.write, name, "write", (source, [], previous), graph, alias=target.name)
    node.variable = target
    return node


def variable_node(name: str, variable: Variable, position: int | None, graph: Node) -> variables.placeholder:
    """A whole variable, or its element at `position`."""
    kind = getattr(variables, variable.kind)
    settings = {"root_name": name, "uid": name, "layout": "nchw", "type_modifier": kind.modifier}
    for key, value in (("default", variable.default), ("fixed", variable.fixed)):
        is_element = position is not None and isinstance(value, np.ndarray)
        settings[key] = value.reshape(-1)[position] if is_element else value
    settings |= {} if variable.dtype is None else {"dtype": variable.dtype.name}
    node = bare_node(kind, name, variable.kind, (), graph, **settings)
    if position is None:
        node._shape = variable.shape
    if issubclass(kind, variables.Writable):
        node.writes = []
    return node


class ScalarNodes(Children):
    """A lowered graph's children. Changing the mapping makes every node, and then it is a plain one."""

    def __init__(self, owner: LoweredGraph) -> None:
        super().__init__(owner)
        self._graph, self._table = owner, owner._table
        self.made: dict[int, Node] = {}
        self._snapshots: dict[Node, _Snapshot] = {}
        self.is_plain = False
        self.whole: dict[str, Node] = {}
        self._whole_places: dict[str, int] = {}
        self._add_whole_nodes()

    def _add_whole_nodes(self) -> None:
        for name, variable in self._table.variables.items():
            if not len(variable.rows) and self._graph.wholes:
                self.whole[name], self._whole_places[name] = (
                    variable_node(name, variable, None, self._graph),
                    0,
                )
        for node, name, position, _, _ in self._graph.whole_nodes:
            args = map_nodes(lambda operand: self.whole.get(operand.name, operand), node.args)
            self.whole[name] = bare_node(type(node), name, node.op_name, args, self._graph, **node.kwargs)
            self.whole[name].results = getattr(node, "results", [])  # type: ignore[attr-defined]
            self._whole_places[name] = position
        self._snapshots |= {node: _snapshot(node) for node in self.whole.values()}

    def __len__(self) -> int:
        return super().__len__() if self.is_plain else len(self._table) + len(self.whole)

    def __contains__(self, name: object) -> bool:
        if self.is_plain or not isinstance(name, str):
            return super().__contains__(name)
        return name in self.whole or self._graph.row_names.row(name) is not None

    def __iter__(self) -> Iterator[str]:
        if self.is_plain:
            yield from super().__iter__()
            return
        names, done = iter(self._graph.row_names), 0
        for name, place in self._whole_places.items():
            yield from itertools.islice(names, place - done)
            yield name
            done = place
        yield from names

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __getitem__(self, name: str) -> Node:
        if self.is_plain:
            return super().__getitem__(name)
        if name in self.whole:
            return self.whole[name]
        if (row := self._graph.row_names.row(name)) is None:
            raise UnknownNameError.among(name, self, f"the graph '{self._graph.name}' has no node")
        return self.node(row)

    def values(self) -> list[Node]:  # type: ignore[override]
        self.make_all()
        return [self[name] for name in self]

    def name_of(self, node: Node) -> str | None:
        if self.is_plain:
            return super().name_of(node)
        return self._snapshots[node].name if node in self._snapshots else None

    def __setitem__(self, name: str, node: Node) -> None:
        self.become_plain()
        super().__setitem__(name, node)

    def __delitem__(self, name: str) -> None:
        self.become_plain()
        super().__delitem__(name)

    def add(self, node: Node) -> None:
        self.become_plain()
        super().add(node)

    def become_plain(self) -> None:
        if not self.is_plain:
            self.make_all()
            listed = [(name, self[name]) for name in self]
            self.is_plain = True
            for name, node in listed:
                super().__setitem__(name, node)

    def is_edited(self) -> bool:
        return self.is_plain or any(not _same(_snapshot(node), old) for node, old in self._snapshots.items())

    def is_unchanged(self, node: Node) -> bool:
        """Whether a node is as it was made, but for its annotations."""
        old = self._snapshots.get(node)
        return old is not None and _same(_snapshot(node)._replace(annotations=old.annotations), old)

    def make_all(self) -> None:
        if len(self.made) < len(self._table):
            columns = self._table.operands.T.tolist()
            for row, (name, code) in enumerate(zip(self._graph.row_names, self._table.opcodes.tolist())):
                if row not in self.made:
                    self._make(row, name, code, columns[row])

    def node(self, row: int) -> Node:
        """The node of a row. Those that it reads are made too."""
        needed, pending = set(), [row]
        while pending:
            if (read := pending.pop()) >= 0 and read not in self.made and read not in needed:
                needed.add(read)
                pending += self._table.operands[:, read].tolist()
        for earlier in sorted(needed):
            code, operands = int(self._table.opcodes[earlier]), self._table.operands[:, earlier].tolist()
            self._make(earlier, self._graph.row_names.name(earlier), code, operands)
        return self.made[row]

    def _make(self, row: int, name: str, code: int, references: list[int]) -> None:
        opcode = OPCODES[code].name
        operands = [
            self.made[reference] if reference >= 0 else self._table.constant(reference)
            for reference in references[: ARITIES[code]]
        ]
        if opcode in LEAVES:
            node: Node = self._leaf(name, opcode)
        elif opcode in ("write", "write_as"):
            node = self._write(name, operands[0], operands[1], operands[2:])
        else:
            node = operation_node(name, opcode, operands, self._graph)
        node.kwargs |= self._graph.annotations.get(row, {})
        self.made[row], self._snapshots[node] = node, _snapshot(node)

    def _leaf(self, name: str, opcode: str) -> Node:
        if opcode == "result":
            return variable_node(name, Variable("output", (), range(0)), 0, self._graph)
        path, position = (
            (name, 0) if name in self._table.variables else self._graph.element_of(name) or (name, 0)
        )
        variable = self._table.variables.get(path, Variable(opcode, (), range(0)))
        return variable_node(name, variable, position, self._graph)

    def _write(self, name: str, source: Any, previous: Any, declared: list[Any]) -> Node:
        if not isinstance(previous, variables.Writable | variables.write):  # a whole node made that version
            previous = variable_node(name, Variable("temp", (), range(0)), 0, self._graph)
        node = write_node(name, source, previous, self._graph)
        node.kwargs |= {"dtype": declared[0].dtype.name} if declared else {}
        node.variable.writes.append(node)
        return node


class _Snapshot(NamedTuple):
    name: str
    op_name: str
    args: list[Any]
    own_kwargs: list[tuple[str, Any]]
    annotations: list[tuple[str, Any]]


def _snapshot(node: Node) -> _Snapshot:
    own = [(key, value) for key, value in node.kwargs.items() if key in OWN_KWARGS]
    others = [(key, value) for key, value in node.kwargs.items() if key not in OWN_KWARGS]
    return _Snapshot(node.name, node.op_name, list(node.args), own, others)


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return not isinstance(a, Node) and type(a) is type(b) and canonical_text(a) == canonical_text(b)


def format_lowered(graph: LoweredGraph, limit: int | None = None) -> str:
    """The operations and writes, one a line."""
    table, names = graph.table, graph.row_names
    rows = np.flatnonzero(table.opcodes >= len(LEAVES))
    lines = [f"lowered graph {graph.name} ({len(graph.nodes):,} nodes, {table.operation_count:,} operations)"]
    lines += [
        f"  {variable.kind} {name}{list(variable.shape) if variable.shape else ''}"
        for name, variable in table.variables.items()
    ]
    lines += [f"  {node.name} = {node.node.op_name}(...)" for node in graph.whole_nodes]
    for row in rows[:limit].tolist():
        _, arity, op = OPCODES[table.opcodes[row]]
        references = table.operands[: 1 if op == "write" else arity, row].tolist()
        operands = [
            names.name(reference) if reference >= 0 else str(table.constant(reference))
            for reference in references
        ]
        symbol = PRIMITIVES[op].symbol if op in PRIMITIVES and arity == 2 else ""
        text = f" {symbol} ".join(operands) if symbol or op == "write" else f"{op}({', '.join(operands)})"
        lines.append(f"  {names.name(row)} = {text}")
    is_cut = limit is not None and (len(rows) > limit or len(lines) > 2 * limit)
    return "\n".join([*lines[: 2 * limit], "  ..."] if is_cut and limit else lines)
