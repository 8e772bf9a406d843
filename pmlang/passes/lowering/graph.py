"""A lowered graph: a table of scalars that looks and is called like any other graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pmlang.errors import FeedError
from pmlang.ir.scalar_names import RowNames, array_of, position_in, split_name
from pmlang.ir.scalars import OPCODES, Scalars
from pmlang.lang.arrays import as_array, is_foreign_array
from pmlang.lang.feeds import ForeignNodeError
from pmlang.lang.node import Node
from pmlang.lang.scope import detached
from pmlang.lang.variables import placeholder
from pmlang.passes import lowering
from pmlang.passes.lowering.whole_nodes import WholeNode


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
    def nodes(self) -> lowering.nodes.ScalarNodes:
        if self._children is None:
            self._children = lowering.nodes.ScalarNodes(self)
        assert isinstance(self._children, lowering.nodes.ScalarNodes)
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
        return {
            name: lowering.nodes.variable_node(name, variable, None, self)
            for name, variable in variables.items()
        }

    def op_counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for code, count in enumerate(np.bincount(self.table.opcodes).tolist()):
            counts[OPCODES[code].op_name] += count
        return counts + Counter(node.op_name for node in self.nodes.whole.values())

    def _run(self, fetches: Any, context: Any, callback: Any, values: Mapping[str, Any]) -> Any:
        """Nodes go by their lowered names. A whole array may be fed or fetched by its own name too."""
        if callback is not None:  # it wants a node for each step
            return lowering.unpacking.call_as_nodes(self, fetches, context, callback, values)
        return lowering.calling.run(self, fetches, context, values)

    def __getitem__(self, key: Any) -> Node:
        return self.nodes[key]

    def __getstate__(self) -> dict[str, Any]:
        self.pack()
        return {key: value for key, value in vars(self).items() if key not in ("_children", "row_names")}

    def __repr__(self) -> str:
        return lowering.nodes.format_lowered(self, limit=40)
