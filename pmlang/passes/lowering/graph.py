"""A lowered graph: a table of scalars that looks and is called like any other graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pmlang.ir.scalar_names import RowNames
from pmlang.ir.scalars import OPCODES, References, Scalars
from pmlang.lang.node import Node
from pmlang.lang.scope import detached
from pmlang.lang.variables import placeholder
from pmlang.passes import lowering


class WholeNode(NamedTuple):
    """A node of the origin that wasn't expanded. It runs once the rows before `position` have."""

    node: Node
    name: str
    position: int
    operands: list[tuple[Node, str, tuple[int, ...], References | None]]  # no references: held whole
    results: list[tuple[Node, str, References]]


class LoweredGraph(Node):
    """Its nodes are made from the table on request. Edits to them are packed into a new table.

    Until it is edited it keeps `origin`, the graph that it came from: nodes that stayed whole run
    there, and it is what gets compiled for a CPU or a GPU.
    """

    origin: Node | None = None
    wholes: Sequence[tuple[Any, ...]] = ()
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
        return [WholeNode(*fields) for fields in self.wholes]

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

    def whole_variables(self) -> dict[str, placeholder]:
        """The variables as arrays. They describe what can be fed, and are not among the nodes."""
        variables = self.table.variables
        return {
            name: lowering.nodes.variable_node(name, each, None, self) for name, each in variables.items()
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
