"""Passes over graphs of layers: templates side by side, as an import gives them."""

from pmlang.passes.layers.describing import CollectDNNShapes, RenameMultiDimOps
from pmlang.passes.layers.regrouping import FuseOps, SplitOps
from pmlang.passes.layers.reshaping import UpdateBatchSize, UpdateLayout

__all__ = ["CollectDNNShapes", "FuseOps", "RenameMultiDimOps", "SplitOps", "UpdateBatchSize", "UpdateLayout"]
