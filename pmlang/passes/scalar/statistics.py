"""Describing a lowered graph: its counts and levels, and its form in networkx."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pmlang.errors import GraphError, LimitError, UnsupportedError
from pmlang.ir.scalars import OPCODES
from pmlang.lang.node import Node
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.scalar.columns import heaviest_paths, is_operation

if TYPE_CHECKING:
    import networkx as nx

MAX_NETWORKX_NODES = 200_000


def require_lowered(graph: Node, user: str) -> LoweredGraph:
    if not isinstance(graph, LoweredGraph):
        raise GraphError(
            f"{user} takes a lowered graph: apply NormalizeGraph and Lower to '{graph.name}' first"
        )
    return graph


def require_scalars(graph: Node, user: str) -> LoweredGraph:
    lowered = require_lowered(graph, user)
    if lowered.wholes:
        raise UnsupportedError(
            f"{user} takes scalars only, and Lower kept '{lowered.whole_nodes[0].name}' whole"
        )
    return lowered


@dataclass(frozen=True)
class ScalarStatistics:
    """Variables and writes aren't operations, and take no level."""

    counts: dict[str, int]  # by op_name
    widths: tuple[int, ...]  # the operations at each level, if each runs as early as it can

    @property
    def operations(self) -> int:
        return sum(self.widths)

    @property
    def depth(self) -> int:
        return len(self.widths)


def scalar_statistics(graph: Node) -> ScalarStatistics:
    table = require_scalars(graph, "scalar_statistics").table
    computes = is_operation(table)
    counts: Counter[str] = Counter()
    for opcode, count in zip(OPCODES, np.bincount(table.opcodes[computes]).tolist()):
        counts[opcode.op_name] += count
    widths = np.bincount(heaviest_paths(table, computes)[computes])[1:]
    return ScalarStatistics(dict((+counts).most_common()), tuple(widths.tolist()))


def to_networkx(graph: Node) -> nx.MultiDiGraph[str]:
    """A node for each row, with `op_name`, `level` and `constants`. An edge's key says which operand."""
    import networkx as nx

    lowered = require_scalars(graph, "to_networkx")
    table = lowered.table
    if len(table) > MAX_NETWORKX_NODES:
        raise LimitError(
            f"'{graph.name}' has {len(table):,} scalar nodes, and to_networkx takes {MAX_NETWORKX_NODES:,};"
            " use smaller sizes, or scalar_statistics"
        )
    exported: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=graph.name)
    names, levels = list(lowered.row_names), heaviest_paths(table, is_operation(table)).tolist()
    for name, level, code, operands in zip(names, levels, table.opcodes.tolist(), table.operands.T.tolist()):
        used = list(enumerate(operands[: OPCODES[code].arity]))
        constants = {position: table.constant(operand) for position, operand in used if operand < 0}
        exported.add_node(name, op_name=OPCODES[code].op_name, level=level, constants=constants)
        for position, each in used:
            if each >= 0:
                exported.add_edge(names[each], name, position)
    return exported
