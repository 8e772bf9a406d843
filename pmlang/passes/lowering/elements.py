"""The scalar children of a normalized graph's arrays: views of the graph's lowering."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from pmlang.errors import LimitError, UnknownNameError, UnsupportedError
from pmlang.ir.scalar_names import element_stem
from pmlang.lang.binding import descendants
from pmlang.lang.children import Children
from pmlang.lang.node import Node
from pmlang.lang.structure import copy_graph
from pmlang.lang.template import Template
from pmlang.lang.variables import write
from pmlang.passes.lowering.graph import LoweredGraph
from pmlang.passes.lowering.lower import lower

MAX_ELEMENT_NODES = 2_000_000


class SharedLowering:
    """The lowering that one normalized graph's arrays share, made on first use."""

    def __init__(self, graph: Node) -> None:
        self.graph = graph

    @cached_property
    def lowered(self) -> LoweredGraph:
        return lower(copy_graph(self.graph))

    @cached_property
    def exist(self) -> bool:
        """A graph that runs Python on data, or has complex numbers, has no scalar form."""
        try:
            return self.lowered is not None
        except UnsupportedError:
            return False

    def prepare(self) -> None:
        """Get ready for a walk over every element."""
        if self.exist and (count := len(self.lowered.table)) > MAX_ELEMENT_NODES:
            raise LimitError(
                f"'{self.graph.name}' has {count:,} scalar children, and a pass visits at most"
                f" {MAX_ELEMENT_NODES:,}; give NormalizeGraph 'populate': False to leave them out"
            )

    def edited(self) -> LoweredGraph | None:
        """The lowered graph, if someone has changed what its nodes compute."""
        if "lowered" not in vars(self):
            return None
        self.lowered.pack()
        return self.lowered if self.lowered.kwargs.get("edited") else None


class ElementNodes(Children):
    """One array's elements, by their short names."""

    is_view = True

    def __init__(self, owner: Node, elements: SharedLowering) -> None:
        self._owner, self._elements = owner, elements

    @cached_property
    def _path(self) -> str:
        names, node = [], self._owner
        while (listed := self._elements.graph.nodes.name_of(node)) is None and node.graph is not None:
            names.append(node.name)
            node = node.graph
        return "/".join([listed or node.name, *reversed(names)])

    @cached_property
    def _rows(self) -> range:
        if not self._elements.exist:
            return range(0)
        owner, names = self._owner, self._elements.lowered.row_names
        if isinstance(owner, write):
            return names.rows_of(
                element_stem(self._path, owner.variable.name), str(owner.variable.writes.index(owner))
            )
        return names.rows_of(element_stem(self._path, owner.name))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return (self._elements.lowered.row_names.name(row)[len(self._path) + 1 :] for row in self._rows)

    def __contains__(self, name: object) -> bool:
        return bool(self._rows) and self._elements.lowered.row_names.row(f"{self._path}/{name}") in self._rows

    def __getitem__(self, name: str) -> Node:
        if name not in self:
            raise UnknownNameError.among(name, self, f"'{self._owner.name}' has no element")
        return self._elements.lowered.nodes[f"{self._path}/{name}"]

    def __setitem__(self, name: str, node: Node) -> None:
        self._elements.lowered.nodes[f"{self._path}/{name}"] = node

    def __delitem__(self, name: str) -> None:
        del self._elements.lowered.nodes[f"{self._path}/{name}"]

    def name_of(self, node: Node) -> str | None:
        return self._elements.lowered.nodes.name_of(node) if self._elements.exist else None


def attach_elements(graph: Node) -> SharedLowering | None:
    """Give each array of a normalized graph its scalar children, unless it was made without."""
    if not graph.kwargs.get("populated"):
        return None
    elements = SharedLowering(graph)
    for node in descendants(graph):
        if type(node) is not Node and not isinstance(node, Template):
            node._children = ElementNodes(node, elements)
    return elements
