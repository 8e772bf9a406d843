"""Calling a lowered graph, and making an ordinary one of it for whatever needs nodes or statements."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pmlang.errors import (
    DTypeError,
    FeedError,
    LimitError,
    MissingValueError,
    ShapeError,
    SubscriptError,
    UnknownNameError,
    UnsupportedError,
)
from pmlang.ir.dtypes import Array, is_float, is_numeric, is_python_number
from pmlang.ir.scalars import ARITIES, CODES, LEAVES, OPCODES, Scalars, Variable, as_array
from pmlang.lang import feeds, variables
from pmlang.lang.binding import as_request
from pmlang.lang.expressions import var_index
from pmlang.lang.node import Node
from pmlang.lang.scope import detached, unlisted
from pmlang.passes.lowering.graph import LoweredGraph, WholeNode, operation_node, variable_node
from pmlang.passes.lowering.rows import known
from pmlang.reference.scalars import ScalarRun, Values

_ROUNDING = 1e-4  # what a result in float32 may differ by


def run(
    graph: LoweredGraph, fetches: Any, context: Mapping[Any, Any] | None, named: Mapping[str, Any]
) -> Any:
    keys, is_bare = as_request(fetches, context)
    names = [graph.name_of(key) for key in keys]
    given = graph.feeds_by_name(context or {}, named)
    call = _Call(graph, given)
    results = call.fetch(names)
    if (widenings := call.scalars.mixed_parts()) is not None:
        _require_alike(names, results, _Call(graph, given, widenings).fetch(names))
    return results[0] if is_bare else tuple(results)


def require_one_meaning(graph: LoweredGraph, names: list[str], given: Mapping[str, Any]) -> None:
    """Raise what a call would for parts of different types. What it can't compute, it can't judge."""
    with suppress(FeedError, UnknownNameError):
        run(graph, names, given, {})


def _require_alike(names: list[str], results: list[Any], widened: list[Any]) -> None:
    """A row can't tell which array it reads a value through, so if the two differ, neither is sure."""
    for name, own, other in zip(names, results, widened):
        tolerance = _ROUNDING if is_float(np.result_type(own, other)) else 0
        if not np.allclose(own, other, rtol=tolerance, atol=0, equal_nan=True):
            raise DTypeError(
                f"'{name}' comes from an array whose parts have different types, which a lowered graph"
                " combines only if they are known; declare the variables' dtype, or feed them one wide type"
            )


def row_values(graph: LoweredGraph, names: Sequence[str], given: Mapping[str, Any]) -> list[np.generic]:
    """The values of rows. Unlike a fetch, a variable's element gives what was fed, not what was written."""
    call = _Call(graph, given)
    return call.read_each(np.array([graph.row_names.row(name) for name in names], np.int32))


def _as_values(value: Any, name: str, variable: Variable | None) -> Values:
    if variable is not None and variable.dtype is not None:
        return Values(feeds.conform(value, variable.dtype, name))
    if is_python_number(value):
        return known(value)
    array = feeds.as_array(value, name)
    if not is_numeric(array.dtype):
        raise FeedError(f"'{name}' takes numbers, and is given {array.dtype} values")
    return Values(array)


def _missing(name: str) -> MissingValueError:
    return MissingValueError(f"'{name}' needs a value, and none is given")


class _Call:
    def __init__(self, graph: LoweredGraph, given: Mapping[str, Any], widenings: Array | None = None) -> None:
        self.graph, self.table, self.given = graph, graph.table, given
        self.scalars = ScalarRun(self.table, widenings)
        self.whole: dict[str, Any] = {}  # arrays that only whole nodes use or make
        self.waiting = graph.whole_nodes[::-1]
        self.failures: dict[str, FeedError] = {}
        for name, variable in self.table.variables.items():
            value = given.get(name, variable.default if variable.fixed is None else variable.fixed)
            if name in given and variable.fixed is not None:
                feeds.require_fixed(name, value, variable.fixed)
            if name in given or is_python_number(value) or isinstance(value, np.ndarray | np.generic):
                self._give_variable(name, variable, value)
        self._give_others([name for name in given if name not in self.table.variables])

    def _give_variable(self, name: str, variable: Variable, value: Any) -> None:
        if variable.kind in ("output", "temp") and name in self.table.arrays:
            self._give_array(name, variable.shape, as_array(self.table.arrays[name].references), value)
        else:
            self._give_array(name, variable.shape, as_array(variable.rows), value)

    def _give_array(self, name: str, shape: tuple[int, ...], rows: Array, value: Any) -> None:
        values = _as_values(value, name, self.table.variables.get(name))
        if values.array.shape != shape and not (values.array.size == 1 == math.prod(shape)):
            raise ShapeError(
                f"'{name}' has shape {shape}, and is given an array of shape {values.array.shape}"
            )
        self.whole[name] = value
        if len(rows):
            flat = values.array.reshape(-1)
            kept = slice(None) if rows.min() >= 0 else rows >= 0
            self.scalars.give(rows[kept], Values(flat[kept], values.weak))

    def _give_others(self, names: list[str]) -> None:
        """Elements and operations. Those of one variable are converted together."""
        groups: dict[tuple[str | None, Any], tuple[list[int], list[Any]]] = {}
        for name in names:
            row, value = self.graph.row_names.row(name), self.given[name]
            if row is None:
                array = self.table.arrays.get(name)
                if array is None:
                    raise self._unknown(name)
                self._give_array(name, array.shape, as_array(array.references), value)
                continue
            if np.size(value) != 1:
                raise ShapeError(f"'{name}' is one number, and is given an array of shape {np.shape(value)}")
            element = self.graph.element_of(name) if self.table.opcodes[row] < len(LEAVES) else None
            if element is not None and element[0] in self.given:
                raise FeedError(f"'{name}' is given a value twice: by itself, and in '{element[0]}'")
            rows, values = groups.setdefault(
                (element and element[0], getattr(value, "dtype", type(value))), ([], [])
            )
            rows.append(row)
            values.append(value if is_python_number(value) else np.reshape(value, ())[()])
        for (path, _), (rows, values) in groups.items():
            column, _ = _as_values(values, path or names[0], self.table.variables.get(path or ""))
            self.scalars.give(
                np.array(rows), Values(column, weak=path is None and is_python_number(values[0]))
            )

    def _unknown(self, name: str) -> UnknownNameError:
        return UnknownNameError.among(name, self.graph.nodes, f"the graph '{self.graph.name}' has no node")

    def fetch(self, names: list[str]) -> list[Any]:
        results: list[Any] = [None] * len(names)
        singles: dict[int, int] = {}
        for place, name in enumerate(names):
            if (reference := self._reference(name)) is not None:
                singles[place] = reference
            elif name in self.table.arrays:
                array = self.table.arrays[name]
                results[place] = self._read(as_array(array.references)).array.reshape(array.shape)[()]
            else:
                results[place] = self._whole(name)
        for place, value in zip(singles, self.read_each(np.array(list(singles.values()), np.int32))):
            results[place] = value
        return results

    def read_each(self, references: Array) -> list[np.generic]:
        self._require(references)
        return self.scalars.read_each(references)

    def _reference(self, name: str) -> int | None:
        """The row or constant that fetching a single value by this name reads."""
        row = self.graph.row_names.row(name)
        if name in self.table.arrays or name in self.table.variables:
            return None
        element = self.graph.element_of(name)
        if element is None or (row is not None and self.table.opcodes[row] >= CODES["result"]):
            return row
        return int(self.table.arrays[element[0]].references[element[1]])

    def _require(self, references: Array) -> None:
        stop = int(references.max(initial=-1)) + 1
        while self.waiting and self.waiting[-1].position < stop:
            self._run_whole(self.waiting.pop())
        self.scalars.advance(stop)
        if (row := self.scalars.cause(references)) is None:
            return
        name = self.graph.row_names.name(row)
        if self.table.opcodes[row] == CODES["result"]:
            raise next(iter(self.failures.values()))
        if self.table.opcodes[row] != CODES["check"]:
            raise _missing(name)
        position, extent = self.scalars.read_each(self.table.operands[:2, row])
        raise SubscriptError(
            f"the subscript at '{name}' reaches position {position} on an axis of size {extent}"
        )

    def _read(self, references: Array) -> Values:
        self._require(references)
        return self.scalars.read(references)

    def _whole(self, name: str) -> Any:
        origin = self.graph.origin
        paths = {result.holder: result.path for node in self.graph.whole_nodes for result in node.results}
        if origin is not None and name in origin.nodes:  # a variable stands for its last version
            name = paths.get(origin.nodes[name].latest, name)
        if name in paths.values():
            while self.waiting and name not in self.whole and name not in self.failures:
                self._run_whole(self.waiting.pop())
        elif name not in self.table.variables:
            raise self._unknown(name)
        if name not in self.whole:
            raise self.failures.get(name, _missing(name))
        return self.whole[name]

    def _run_whole(self, node: WholeNode) -> None:
        assert self.graph.origin is not None
        try:
            operands = {}
            for holder, path, shape, references in node.operands:
                if references is None and path not in self.whole:
                    raise self.failures.get(path, _missing(path))
                if references is None:
                    operands[holder] = self.whole[path]
                else:
                    array, weak = self._read(as_array(references))
                    operands[holder] = array.item() if weak and not shape else array.reshape(shape)
            results = self.graph.origin.run([result.holder for result in node.results], operands)
        except FeedError as error:  # it matters only if something needs this node
            self.failures |= {result.path: error for result in node.results}
            return
        for (_, path, rows), value in zip(node.results, results):
            self.whole[path] = value
            if len(rows):
                self.scalars.give(as_array(rows), Values(np.asarray(value).reshape(-1)))


MAX_ROWS_AS_NODES = 200_000


def as_ordinary(graph: Node, outputs: Sequence[str | Node] | None = None) -> tuple[Node, list[Any] | None]:
    """A graph that `to_program` takes, with the same values, and the same outputs as it knows them.

    For a lowered graph that is its origin, if the outputs are all there. Feed it by `whole_feeds`.
    """
    if not isinstance(graph, LoweredGraph):
        return graph, None if outputs is None else list(outputs)
    graph.pack()
    names = [graph.name_of(key) for key in (graph.kwargs["outputs"] if outputs is None else outputs)]
    origin = None if graph.kwargs.get("edited") else graph.origin
    if origin is not None and all(name in origin.nodes for name in names):
        return origin, names
    return _unpack(graph, names), names


def whole_feeds(graph: LoweredGraph, *contexts: Mapping[Any, Any]) -> dict[str, Any]:
    """Feeds by name, with the elements of each variable put together as its array."""
    feeds, variables_of = graph.feeds_by_name(*contexts), graph.table.variables
    elements: dict[str, dict[int, Any]] = {}
    for name in list(feeds):
        if (element := graph.element_of(name)) is not None and element[0] in variables_of:
            elements.setdefault(element[0], {})[element[1]] = feeds.pop(name)
    for name, values in elements.items():
        shape = variables_of[name].shape
        if name in feeds or len(values) < math.prod(shape):
            raise FeedError(
                f"'{name}' must be given either whole, or as all of its {math.prod(shape)} elements"
            )
        feeds[name] = np.reshape([values[position] for position in range(len(values))], shape)
    return feeds


def call_as_nodes(
    graph: LoweredGraph,
    fetches: Any,
    context: Mapping[Any, Any] | None,
    callback: Callable[..., Any],
    named: Mapping[str, Any],
) -> Any:
    keys, is_bare = as_request(fetches, context)
    names = [graph.name_of(key) for key in keys]
    results = _unpack(graph, names).run(names, whole_feeds(graph, context or {}, named), callback=callback)
    return results[0] if is_bare else results


def _unpack(graph: LoweredGraph, fetched: Sequence[str]) -> Node:
    """Whole variables, and a node for each row. The arrays in `fetched` are put together again."""
    table = graph.table
    if graph.wholes:
        raise UnsupportedError(f"'{graph.name}' has nodes that Lower kept whole, so it can only be called")
    if len(table) > MAX_ROWS_AS_NODES:
        raise LimitError(
            f"'{graph.name}' has {len(table):,} scalar nodes, and at most {MAX_ROWS_AS_NODES:,} can be"
            " compiled or watched one by one; call it instead, or use the graph as it was before lowering"
        )
    with detached(), Node(name=graph.name, outputs=list(fetched)) as ordinary:
        made = _declare_variables(table, ordinary)

        def value(reference: int) -> Any:
            return made[reference] if reference >= 0 else table.constant(reference)

        for row, name in enumerate(graph.row_names):
            code = table.opcodes[row]
            if code >= len(LEAVES):
                operands = [value(reference) for reference in table.operands[: ARITIES[code], row].tolist()]
                made[row] = _operation(name, OPCODES[code].name, operands, ordinary)
                ordinary.nodes[name] = made[row]
        for name in fetched:
            if (element := graph.element_of(name)) is not None and name not in ordinary.nodes:
                last = value(table.arrays[element[0]].references[element[1]])
                ordinary.nodes[name] = operation_node(name, "pos", [last], ordinary)
        for name, array in table.arrays.items():
            is_written = name in table.variables and table.variables[name].is_written
            if is_written or (name in fetched and name not in ordinary.nodes):
                elements = [value(reference) for reference in as_array(array.references).tolist()]
                _assemble(ordinary.nodes.get(name) or variables.output(name), array.shape, elements)
    return ordinary


def _declare_variables(table: Scalars, graph: Node) -> dict[int, Node]:
    """Add whole variables to the open graph, and give the element that each of their rows stands for."""
    elements: dict[int, Node] = {}
    for name, variable in table.variables.items():
        whole = graph.nodes[name] = variable_node(name, variable, None, graph)
        with unlisted():
            for position, row in enumerate(as_array(variable.rows).tolist()):
                elements[row] = (
                    var_index(whole, np.unravel_index(position, whole.dims)) if whole.dims else whole
                )
    return elements


def _operation(name: str, opcode: str, operands: list[Any], graph: Node) -> Node:
    with unlisted():
        if opcode == "check":
            return var_index(variables.variable(np.arange(max(operands[1], 2))[: operands[1]]), operands[:1])
    if opcode in ("write", "write_as"):
        opcode, operands = ("pos", operands[:1]) if opcode == "write" else ("cast", operands[::2])
    return operation_node(name, opcode, operands, graph)


def _assemble(target: Any, shape: tuple[int, ...], elements: list[Any]) -> None:
    target.set_shape(shape, override=True)
    for position, element in zip(range(math.prod(shape)), elements):
        target[np.unravel_index(position, shape) if shape else ()] = element
