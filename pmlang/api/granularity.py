"""A graph at the granularity that someone asks to see."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pmlang.errors import UnsupportedError
from pmlang.ir import Program
from pmlang.lang.binding import to_program
from pmlang.lang.node import Node
from pmlang.passes import Lower, NormalizeGraph
from pmlang.passes.lowering import LoweredGraph, as_ordinary


def as_graph(graph: Node, shapes: Mapping[str, Any], lower: bool) -> Node:
    """With its sizes bound, if any are given, and as scalar operations if `lower`."""
    if shapes or (lower and not isinstance(graph, LoweredGraph)):
        graph = NormalizeGraph({**shapes, "populate": False})(graph)
    return Lower()(graph) if lower and not isinstance(graph, LoweredGraph) else graph


def as_program(graph: Node, shapes: Mapping[str, Any]) -> Program:
    return to_program(*as_ordinary(graph), shapes=shapes).program


def at_level(graph: Node, level: str, shapes: Mapping[str, Any]) -> Node | Program:
    if level not in ("graph", "program", "scalar"):
        raise UnsupportedError(f"the levels are graph, program and scalar, not {level!r}")
    if level == "program":
        return as_program(graph, shapes)
    return as_graph(graph, shapes, lower=level == "scalar")
