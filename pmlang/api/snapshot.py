"""Holding an executable to its graph as it was compiled, though each new set of shapes reads it again."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pmlang.errors import GraphError
from pmlang.ir.dtypes import is_float
from pmlang.lang.binding import descendants
from pmlang.lang.node import Node, map_nodes
from pmlang.lang.variables import placeholder, state

_DEFAULTS = ("default", "init_value")


class Snapshot:
    """It has its own copy of each variable's default. Other edits can't be undone, only noticed."""

    def __init__(self, graph: Node) -> None:
        self.graph = graph
        self._parts = {node: _parts(node) for node in descendants(graph)}
        self.defaults: dict[Node, Any] = {
            node: _unchanging(node.default)
            for node in self._parts
            if isinstance(node, placeholder) and node.default is not None
        }
        self._constants = [
            (node, array, _unchanging(array))
            for node, parts in self._parts.items()
            for array in _arrays(parts)
        ]

    @property
    def nodes(self) -> list[Node]:
        return list(self._parts)

    def require_unedited(self) -> None:
        """Nodes may have been added, so long as they change nothing that was there and write no state."""
        present = dict.fromkeys(descendants(self.graph))
        edited = [node for node in self._parts if node not in present or not self._is_same(node)]
        edited += [
            node for node in present if node not in self._parts and isinstance(node, state) and node.writes
        ]
        edited += [
            node for node, now, then in self._constants if now is not then and now.tobytes() != then.tobytes()
        ]
        if edited:
            raise GraphError(
                f"'{edited[0].name}' has changed since '{self.graph.name}' was compiled; compile it again",
                edited[0].latest.source,
            )

    def _is_same(self, node: Node) -> bool:
        if isinstance(node, placeholder) and _outline(node.default) != _outline(self.defaults.get(node)):
            return False
        now, then = _parts(node), self._parts[node]
        return len(now) == len(then) and all(map(operator.is_, now, then))


def _parts(node: Node) -> list[Any]:
    settings = [value for key, value in node.kwargs.items() if key not in _DEFAULTS]
    return [node._name, node._shape, node.latest, *node.args, *settings]


def _arrays(parts: list[Any]) -> list[Any]:
    found: list[Any] = []
    map_nodes(found.append, parts, np.ndarray)
    return found


def _outline(value: Any) -> Any:
    """What binding reads of a default: of an array its type, and of a number, which may be a size, all."""
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else repr(value)


def _unchanging(value: Any) -> Any:
    """A copy of an array, unless it is a view of bytes, as those read from a model's file are."""
    owner = value
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(value, np.ndarray) or isinstance(owner, bytes):
        return value
    # Fresh zeros, such as an optimiser's state, take no memory until they are written.
    is_blank = is_float(value.dtype) and not value.any() and not np.signbit(value).any()
    return np.zeros(value.shape, value.dtype) if is_blank else value.copy()
