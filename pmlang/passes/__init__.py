"""Transformations of graphs, of Programs and of Scalars."""

from pmlang.passes.base import Pass, pass_registry, register_pass
from pmlang.passes.counting import CountNodes, CountOpTypes
from pmlang.passes.granularity import Lower, NormalizeGraph

__all__ = ["CountNodes", "CountOpTypes", "Lower", "NormalizeGraph", "Pass", "pass_registry", "register_pass"]
