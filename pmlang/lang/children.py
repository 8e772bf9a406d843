"""A graph's children, by name and in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from typing import TYPE_CHECKING

from pmlang.errors import GraphError, UnknownNameError

if TYPE_CHECKING:
    from pmlang.lang.node import Node


class Children(MutableMapping[str, "Node"]):
    """An ordered mapping in which renaming keeps a node's place.

    A name that the user chose for one of the graph's own nodes is never changed. Generated names
    give way to it, and so do guests: nodes that are listed here but belong to another graph.
    """

    is_view = False  # whether the children are worked out from something else, and not the node's own

    def __init__(self, owner: Node, entries: Iterable[tuple[str, Node]] = ()) -> None:
        self._owner = owner
        self._nodes = dict(entries)
        self._names = {node: name for name, node in self._nodes.items()}
        self._suffixes: dict[str, int] = {}

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            raise UnknownNameError.among(name, self._nodes, f"the graph '{self._owner.name}' has no node")
        return self._nodes[name]

    def __setitem__(self, name: str, node: Node) -> None:
        replaced = self._nodes.get(name)
        if node in self._names:
            del self._nodes[self._names[node]]
        if replaced is not None and replaced is not node:
            self._names.pop(node, None)
            self._names = {node if child is replaced else child: key for child, key in self._names.items()}
        self._names[node], self._nodes[name] = name, node

    def __delitem__(self, name: str) -> None:
        del self._names[self._nodes.pop(name)]

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._names.values()))

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self._names.values()))

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        return repr(dict(self))

    def get(self, name: str, default: Node | None = None) -> Node | None:  # type: ignore[override]
        return self[name] if name in self else default  # noqa: SIM401 (a miss would compose an error)

    def copy(self) -> dict[str, Node]:
        return dict(self)

    def name_of(self, node: Node) -> str | None:
        return self._names.get(node)

    def add(self, node: Node) -> None:
        """List a node under its name, or move it to its new one."""
        name = node.name
        holder = self._nodes.get(name)
        if holder is not None and holder is not node:
            if not self._has_claim(node):
                name = self._unused(name)
            elif self._has_claim(holder):
                raise GraphError(
                    f"the graph '{self._owner.name}' already has a node named '{name}'", node.source
                )
            else:
                self._list(holder, self._unused(name))
        self._list(node, name)

    def _has_claim(self, node: Node) -> bool:
        return node.is_named and node.graph is self._owner

    def _list(self, node: Node, name: str) -> None:
        self[name] = node
        if node.graph is self._owner:
            node._name = name

    def _unused(self, stem: str) -> str:
        suffix = self._suffixes.get(stem, 1)
        while f"{stem}_{suffix}" in self._nodes:
            suffix += 1
        self._suffixes[stem] = suffix
        return f"{stem}_{suffix}"
