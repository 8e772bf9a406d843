"""The rewrites of a table, as passes from one lowered graph to another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pmlang.errors import UnknownNameError
from pmlang.ir.dtypes import Array
from pmlang.ir.scalars import as_array, compact
from pmlang.lang.node import Node
from pmlang.passes.base import Pass, register_pass
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.scalar import rewrites
from pmlang.passes.scalar.columns import Rewritten, looked_up
from pmlang.passes.scalar.statistics import require_lowered


def result_names(graph: LoweredGraph, outputs: Iterable[str | Node] | None = None) -> list[str]:
    """The outputs, by default the graph's own, and then the states that are written."""
    listed = [outputs] if isinstance(outputs, str | Node) else outputs
    names = [graph.name_of(key) for key in (graph.kwargs["outputs"] if listed is None else listed)]
    states = [
        name
        for name, variable in graph.table.variables.items()
        if variable.kind == "state" and variable.is_written
    ]
    return list(dict.fromkeys(names + states))


def references_of(graph: LoweredGraph, name: str) -> Array:
    """What fetching an array, an element or a row reads, in its shape."""
    table = graph.table
    if name in table.arrays:
        return as_array(table.arrays[name].references).reshape(table.arrays[name].shape)
    if (element := graph.element_of(name)) is not None:
        return np.array(table.arrays[element[0]].references[element[1]], np.int32)
    if (row := graph.row_names.row(name)) is None:
        raise UnknownNameError.among(name, table.arrays, f"the graph '{graph.name}' has no node")
    return np.array(row, np.int32)


class _TablePass(Pass):
    def __call__(self, graph: Node, ctx: Any = None) -> LoweredGraph:
        lowered = require_lowered(graph, type(self).__name__)
        table, kept, moved = self.rewrite(lowered)
        result = LoweredGraph(table, lowered.name, lowered.op_name, lowered.kwargs)
        result.origin = lowered.origin
        result.annotations = {
            int(moved[row]): annotation for row, annotation in lowered.annotations.items() if kept[row]
        }
        result.whole_nodes = [
            node.moved(int(kept[: node.position].sum()), lambda rows, _: compact(looked_up(moved, rows)))
            for node in lowered.whole_nodes
        ]
        return result

    def rewrite(self, graph: LoweredGraph) -> Rewritten:
        raise NotImplementedError


@register_pass
class FoldConstants(_TablePass):
    """Replaces the operations that no input, parameter or state reaches by their values."""

    def rewrite(self, graph: LoweredGraph) -> Rewritten:
        return rewrites.fold_constants(graph.table)


@register_pass
class ShareSubexpressions(_TablePass):
    """Computes each value once. The arrays that held a copy can still be fetched."""

    def rewrite(self, graph: LoweredGraph) -> Rewritten:
        return rewrites.share_subexpressions(graph.table)


@register_pass
class RemoveDeadOperations(_TablePass):
    """Drops what neither a written state nor `outputs`, by default the graph's own, needs."""

    def __init__(self, outputs: Sequence[str | Node] | None = None, debug: bool = False) -> None:
        super().__init__(debug=debug)
        self.outputs = outputs

    def __call__(self, graph: Node, ctx: Any = None) -> LoweredGraph:
        result = super().__call__(graph)
        if self.outputs is not None:
            result.kwargs["outputs"] = result_names(require_lowered(graph, type(self).__name__), self.outputs)
        return result

    def rewrite(self, graph: LoweredGraph) -> Rewritten:
        table, wholes = graph.table, graph.whole_nodes
        names = [name for name in result_names(graph, self.outputs) if name in table.arrays or not wholes]
        needed = [references_of(graph, name).reshape(-1) for name in names]
        needed += [as_array(rows) for whole in wholes for *_, rows in whole.operands if rows is not None]
        return rewrites.remove_dead(table, np.concatenate([np.zeros(0, np.int32), *needed]))
