"""Lowering: from statements to a table of scalar operations, and that table as a graph."""

# These are reached as `lowering.NAME` by the modules that they themselves import.
from pmlang.passes.lowering import calling, nodes, packing, unpacking  # noqa: F401
from pmlang.passes.lowering.graph import LoweredGraph
from pmlang.passes.lowering.unpacking import as_ordinary, whole_feeds

__all__ = ["LoweredGraph", "as_ordinary", "whole_feeds"]
