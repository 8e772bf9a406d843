"""Packing ordinary scalar nodes into a table."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.errors import GraphError, LimitError, UnsupportedError
from pmlang.ir.dtypes import Array, dtype_named, is_python_number, kind_of
from pmlang.ir.scalars import (
    ARITIES,
    CODES,
    NOTHING,
    Elements,
    References,
    Scalars,
    Segment,
    Variable,
    as_array,
    compact,
    position_in,
)
from pmlang.lang.expressions import Operation, func_op
from pmlang.lang.node import Node, bottom_up, nodes_in
from pmlang.lang.variables import placeholder, write
from pmlang.passes.lowering.graph import OWN_KWARGS, LoweredGraph, WholeNode, named_element
from pmlang.passes.lowering.rows import RowBuilder, known

_MAX_ABSENT_ELEMENTS = 1 << 20


class Packing:
    """A row for each of some scalar nodes and for whatever they read, operands first."""

    def __init__(self, nodes: Iterable[Node], results: Iterable[Node] = ()) -> None:
        self.builder = RowBuilder()
        self.rows: dict[Node, int] = {}
        self.last_writes: dict[Node, int] = {}
        self._results = set(results)
        for node in bottom_up(nodes, lambda node: nodes_in(node.args), self.rows.__contains__):
            opcode, operands = self._row(node)
            columns = [np.array([self.reference(operand, node)], np.int32) for operand in operands]
            self.rows[node] = self.builder.count
            self.builder.append(opcode, columns, Segment(node.name))
            if isinstance(node, write):
                self.last_writes[node.variable] = self.rows[node]

    def reference(self, operand: Any, reader: Node | None = None) -> int:
        if isinstance(operand, Node):
            return self.rows[operand]
        is_real = np.size(operand) == 1 and kind_of(np.asarray(operand).dtype) in "biuf"
        if not is_real and not is_python_number(operand):
            raise UnsupportedError(
                f"'{reader and reader.name}' has the operand {operand!r}, which isn't a number"
            )
        return int(self.builder.references(known(operand)).item())

    def _row(self, node: Node) -> tuple[str, Sequence[Any]]:
        typed = [np.zeros((), dtype_named(node.kwargs["dtype"]))] if "dtype" in node.kwargs else []
        if isinstance(node, placeholder) and node.shape == (1,):
            return "result" if node in self._results else node.kind, ()
        if isinstance(node, write) and not node.args[1]:
            return "write_as" if typed else "write", [node.args[0], node.args[2], *typed]
        op = node.op if isinstance(node, Operation) else node.op_name
        if widens := node.kwargs.get("widens"):
            op = {"add": "dot" if widens == "float16" else "sum", "mul": "prod"}.get(op, op)
        operands = [*node.args, *typed]
        is_operation = isinstance(node, Operation) or (isinstance(node, func_op) and node.function is None)
        if not is_operation or op not in CODES or ARITIES[CODES[op]] != len(operands) or not operands:
            raise UnsupportedError(f"'{node.name}' ({node.op_name}) isn't a scalar operation", node.source)
        return op, operands

    @property
    def annotations(self) -> dict[int, dict[str, Any]]:
        extra = {
            row: {k: v for k, v in node.kwargs.items() if k not in OWN_KWARGS}
            for node, row in self.rows.items()
        }
        return {row: kwargs for row, kwargs in extra.items() if kwargs}

    def table(self, shapes: Mapping[str, tuple[int, ...]], arrays: Mapping[str, Elements]) -> Scalars:
        """Variables are gathered from the names of their elements. `shapes` has those that are known."""
        groups: dict[str, list[tuple[tuple[int, ...], placeholder]]] = {}
        for node in self.rows:
            if isinstance(node, placeholder) and node not in self._results:
                path, coordinates = named_element(node.name) or (node.name, ())
                groups.setdefault(path, []).append((coordinates, node))
        variables, values = {}, dict(arrays)
        for path, elements in groups.items():
            variables[path], values[path] = self._variable(path, elements, shapes.get(path))
        return self.builder.table(variables, values)

    def _variable(
        self, path: str, elements: list[tuple[tuple[int, ...], placeholder]], shape: tuple[int, ...] | None
    ) -> tuple[Variable, Elements]:
        first = elements[0][1]
        if shape is None:
            shape = tuple(1 + max(axis) for axis in zip(*(coordinates for coordinates, _ in elements)))
        if math.prod(shape) > len(elements) + _MAX_ABSENT_ELEMENTS:
            raise LimitError(
                f"'{path}' has shape {shape}, but only {len(elements)} of its elements are there"
            )
        rows, final = np.full((2, math.prod(shape)), NOTHING, np.int32)
        for coordinates, node in elements:
            position = position_in(shape, coordinates) if coordinates else 0
            if position is None or position >= len(rows) or node.kind != first.kind:
                raise GraphError(f"'{node.name}' doesn't fit the other elements of '{path}'")
            rows[position], final[position] = self.rows[node], self.last_writes.get(node, self.rows[node])
        by_row = {self.rows[node]: node for _, node in elements}
        ordered = [by_row.get(row, first) for row in rows.tolist()]
        default, fixed = (
            _gathered([getattr(member, key) for member in ordered], shape) for key in ("default", "fixed")
        )
        variable = Variable(
            first.kind, shape, compact(rows), first.dtype, default, fixed, bool((rows != final).any())
        )
        return variable, Elements(shape, compact(final))


def _gathered(values: list[Any], shape: tuple[int, ...]) -> Any:
    if not values or any(value is None for value in values):
        return None
    return np.array(values).reshape(shape) if shape else values[0]


def _kept_whole(name: str) -> UnsupportedError:
    return UnsupportedError(f"'{name}' was kept whole by Lower; edit it before lowering")


def repack(graph: LoweredGraph) -> None:
    """Give a lowered graph the table of its nodes as they are now."""
    view, old = graph.nodes, graph._table
    view.make_all()
    listed = list(view.values())
    for name, node in view.whole.items():
        if view.name_of(node) is None or not view.is_unchanged(node):
            raise _kept_whole(name)
    for kept_whole in graph.whole_nodes:
        if any(
            view.whole[kept_whole.name].kwargs.get(key) is not value
            for key, value in kept_whole.node.kwargs.items()
        ):
            raise _kept_whole(kept_whole.name)
    whole = set(view.whole.values())
    scalars = [node for node in listed if node not in whole]
    is_same_graph = len(scalars) == len(old) and all(
        view.made[row] is node and view.is_unchanged(node) for row, node in enumerate(scalars)
    )
    results = [view.made[row] for row in np.flatnonzero(old.opcodes == CODES["result"]).tolist()]
    packing = Packing(scalars, results)
    graph.annotations = packing.annotations
    if not is_same_graph:
        moves = _Moves(packing, graph)
        arrays = {
            name: replace(array, references=moved)
            for name, array in old.arrays.items()
            if name not in old.variables and (moved := moves.of(array.references)) is not None
        }
        graph.whole_nodes = list(map(moves.whole, graph.whole_nodes))
        table = packing.table({name: variable.shape for name, variable in old.variables.items()}, arrays)
        unexpanded = {name: variable for name, variable in old.variables.items() if not len(variable.rows)}
        graph._table = replace(table, variables=unexpanded | dict(table.variables))
        graph.kwargs["edited"] = True
        graph.origin = graph.origin if graph.wholes else None
        vars(graph).pop("row_names", None)
    graph._children = None


class _Moves:
    """Where the rows of the table before are now. A node that was replaced is found by its name."""

    def __init__(self, packing: Packing, graph: LoweredGraph) -> None:
        self._packing, self._old = packing, graph._table
        by_name = {node.name: row for node, row in packing.rows.items()}
        names = list(graph.row_names)
        moved = [
            packing.rows.get(graph.nodes.made[row], by_name.get(name, NOTHING))
            for row, name in enumerate(names)
        ]
        self._rows = np.array(moved, np.int32)

    def of(self, references: References) -> References | None:
        before: Array = as_array(references)
        after = (
            np.where(before >= 0, self._rows[np.maximum(before, 0)], 0) if len(self._rows) else before.copy()
        )
        if (after[before >= 0] == NOTHING).any():
            return None
        for position in np.flatnonzero(before < 0):
            after[position] = self._packing.reference(self._old.constant(int(before[position])))
        return compact(after)

    def whole(self, whole: WholeNode) -> WholeNode:
        def move(references: References, path: str) -> References:
            if (after := self.of(references)) is None:
                raise GraphError(f"'{whole.name}' uses '{path}', whose nodes were removed")
            return after

        return whole.moved(int(self._rows[: whole.position].max(initial=-1)) + 1, move)
