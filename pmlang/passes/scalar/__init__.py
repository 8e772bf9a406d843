"""Passes over a lowered graph's table. They work on whole columns, and make no node."""

from pmlang.passes.scalar.graph_passes import FoldConstants, RemoveDeadOperations, ShareSubexpressions
from pmlang.passes.scalar.statistics import ScalarStatistics, scalar_statistics, to_networkx

__all__ = [
    "FoldConstants",
    "RemoveDeadOperations",
    "ScalarStatistics",
    "ShareSubexpressions",
    "scalar_statistics",
    "to_networkx",
]
