"""Transformations of graphs, of Programs and of Scalars."""

from pmlang.passes.base import Pass, pass_registry, register_pass
from pmlang.passes.counting import CountNodes, CountOpTypes
from pmlang.passes.granularity import Lower, NormalizeGraph
from pmlang.passes.scalar import (
    FoldConstants,
    RemoveDeadOperations,
    ShareSubexpressions,
    scalar_statistics,
    to_networkx,
)

__all__ = [
    "CountNodes",
    "CountOpTypes",
    "FoldConstants",
    "Lower",
    "NormalizeGraph",
    "Pass",
    "RemoveDeadOperations",
    "ShareSubexpressions",
    "pass_registry",
    "register_pass",
    "scalar_statistics",
    "to_networkx",
]
