"""The nodes that others need, for their values or for their shapes."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from pmlang.lang.node import Node, nodes_in
from pmlang.lang.template import Template


def operands(node: Node) -> list[Node]:
    """The nodes whose values this one's value or shape is made from."""
    if isinstance(node, Template):
        return [*node.results, *node.dependencies]
    return nodes_in([node.args, node.kwargs, node._shape, node.dependencies])


def in_order(roots: Iterable[Node], cut: Collection[Node] = ()) -> list[Node]:
    """The nodes that some need, each after its operands. Of those in `cut`, only the shapes count."""
    done: dict[Node, None] = {}
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done[node] = None
        elif node not in seen:
            seen.add(node)
            needed = nodes_in(node.dims) if node in cut else operands(node)
            stack += [(node, True), *((node, False) for node in reversed(needed))]
    return list(done)
