"""Transformations of graphs, of Programs and of Scalars."""

from pmlang.passes.base import CountNodes, CountOpTypes, Pass, pass_registry, register_pass
from pmlang.passes.layers import (
    CollectDNNShapes,
    FuseOps,
    RenameMultiDimOps,
    SplitOps,
    UpdateBatchSize,
    UpdateLayout,
)
from pmlang.passes.normalize_and_lower import Lower, NormalizeGraph
from pmlang.passes.scalar import (
    FoldConstants,
    RemoveDeadOperations,
    ShareSubexpressions,
    scalar_statistics,
    to_networkx,
)

__all__ = [
    "CollectDNNShapes",
    "CountNodes",
    "CountOpTypes",
    "FoldConstants",
    "FuseOps",
    "Lower",
    "NormalizeGraph",
    "Pass",
    "RemoveDeadOperations",
    "RenameMultiDimOps",
    "ShareSubexpressions",
    "SplitOps",
    "UpdateBatchSize",
    "UpdateLayout",
    "pass_registry",
    "register_pass",
    "scalar_statistics",
    "to_networkx",
]
