"""Passes that count a graph's nodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from pmlang.lang.node import Node
from pmlang.passes.base import Pass, register_pass, walk, walk_with_parents
from pmlang.passes.lowering import LoweredGraph


@register_pass
class CountNodes(Pass):
    """`ctx["count"]` is all nodes, `ctx["global"]` the roots, and `ctx[name]` the children of each parent."""

    def __init__(self, debug: bool = False) -> None:
        super().__init__(defaultdict(int), debug)

    def package_pass(self, node: Node, ctx: Any) -> Node:
        if isinstance(node, LoweredGraph):
            counts = Counter({"global": 1, node.name: len(node.nodes)})
        else:
            counts = Counter(
                "global" if parent is None else parent.name for parent, _ in walk_with_parents(node)
            )
        ctx.clear()
        ctx.update(counts, count=counts.total())
        return node


@register_pass
class CountOpTypes(Pass):
    """`op_types` maps each `op_name` to its number of nodes, leaving out those in `skip`."""

    def __init__(self, skip: Collection[str] | None = None, debug: bool = False) -> None:
        super().__init__(debug=debug)
        self.skip = {skip} if isinstance(skip, str) else set(skip or ())
        self.op_types: dict[str, int] = defaultdict(int)

    def package_pass(self, node: Node, ctx: Any) -> Node:
        if isinstance(node, LoweredGraph):
            counts = Counter([node.op_name]) + node.op_counts()
        else:
            counts = Counter(member.op_name for member in walk(node))
        self.op_types = defaultdict(int, {op: count for op, count in counts.items() if op not in self.skip})
        return node
