"""Lowering: from statements to a table of scalar operations, and that table as a graph."""

# These are reached as `lowering.NAME` by the modules that they themselves import.
from pmlang.passes.lowering import calling, packing  # noqa: F401
from pmlang.passes.lowering.calling import as_ordinary, whole_feeds
from pmlang.passes.lowering.graph import LoweredGraph

__all__ = ["LoweredGraph", "as_ordinary", "whole_feeds"]
