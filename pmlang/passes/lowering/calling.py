"""Calling a lowered graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pmlang.errors import (
    DTypeError,
    FeedError,
    MissingValueError,
    ShapeError,
    SubscriptError,
    UnknownNameError,
)
from pmlang.ir.dtypes import Array, is_float, is_numeric, is_python_number
from pmlang.ir.scalars import CODES, LEAVES, Variable, as_array
from pmlang.lang import arrays, feeds
from pmlang.lang.calling import as_request
from pmlang.passes.lowering.graph import LoweredGraph
from pmlang.passes.lowering.rows import known
from pmlang.passes.lowering.whole_nodes import WholeNode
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
    array = arrays.as_array(value, name)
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
