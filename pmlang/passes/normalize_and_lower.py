"""The two passes between a graph's granularities: NormalizeGraph and Lower."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pmlang.errors import ShapeError
from pmlang.lang.feeds import require_fixed
from pmlang.lang.node import Node, require_graph
from pmlang.lang.structure import copy_graph, uncollected
from pmlang.lang.template import Template
from pmlang.lang.variables import placeholder, write
from pmlang.passes.base import Pass, refuse_graph, register_pass
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.lower import attach_elements, lower
from pmlang.passes.size_binding import bind_sizes
from pmlang.progress import working


@register_pass
class NormalizeGraph(Pass):
    """Binds every size, and removes indices and size arithmetic from a graph's children.

    `shapes` maps parameters to numbers, and variables to shapes or arrays. Other keys are ignored.
    Each array gets its elements as children, unless `shapes["populate"]` is false.
    """

    def __init__(self, shapes: Mapping[str, Any] | None = None, debug: bool = False) -> None:
        super().__init__(debug=debug)
        refuse_graph(shapes, 'NormalizeGraph({"n": 3})')
        self.shapes = {getattr(key, "name", key): value for key, value in dict(shapes or {}).items()}

    def package_pass(self, node: Node, ctx: Any) -> Node:
        if isinstance(node, LoweredGraph):
            _require_same_sizes(node, self.shapes)
        else:
            bind_sizes(node, self.shapes)
            node.kwargs["populated"] = bool(self.shapes.get("populate", True))
            attach_elements(node)
        return node


@register_pass
class Lower(Pass):
    """Flattens a graph to scalar operations. Nodes whose `op_name` is in `supported_ops` stay whole."""

    def __init__(self, supported_ops: Collection[str] | None = None, debug: bool = False) -> None:
        super().__init__(debug=debug)
        refuse_graph(supported_ops, "Lower({})")
        self.supported_ops = frozenset(
            [supported_ops] if isinstance(supported_ops, str) else supported_ops or ()
        )

    @uncollected()
    @working("Lowering")
    def __call__(self, graph: Node, ctx: Any = None) -> Any:
        require_graph(graph, "Lower")
        copy = copy_graph(graph)
        if isinstance(copy, LoweredGraph):
            return copy
        copy.kwargs.pop("populated", None)
        computing = [node for node in copy.nodes.values() if not isinstance(node, placeholder | write)]
        in_templates = all(node.graph is not copy for node in copy.nodes.values() if isinstance(node, write))
        if computing and in_templates and all(self._stays_whole(node) for node in computing):
            for template in computing:
                template._children = None  # its writes still reach the body
            return copy
        bind_sizes(copy, {})
        return lower(copy, self.supported_ops)

    def _stays_whole(self, node: Node) -> bool:
        return isinstance(node, Template) and node.op_name in self.supported_ops


def _require_same_sizes(graph: LoweredGraph, shapes: Mapping[str, Any]) -> None:
    for name, variable in graph.table.variables.items():
        if name in shapes and variable.fixed is not None:
            require_fixed(name, shapes[name], variable.fixed)
        elif name in shapes and variable.shape not in ((), (1,)):
            given = tuple(shapes[name]) if isinstance(shapes[name], tuple | list) else np.shape(shapes[name])
            if given != variable.shape:
                raise ShapeError(f"'{name}' was lowered with shape {variable.shape}, not {given}")
