"""Keeping the values of graphs from files of version 1, and PolyMath's, where some nodes meant otherwise."""

from __future__ import annotations

from collections.abc import Iterable

from pmlang.lang.expressions import func_op, index_op
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.template import Template
from pmlang.lang.variables import output, write


def keep_operator(node: Node) -> None:
    """`/` rounded down in any arithmetic on indices and integers, and nowhere else.

    On Python's numbers, `~True` was -2 and a negative number's root was complex.
    """
    if isinstance(node, func_op) and node.op in ("invert", "pow") and not node.dims:
        node.kwargs["as_python"] = True
    if isinstance(node, index_op) and node.op == "truediv":
        node.kwargs["rounds_down"] = True
    vars(node).pop("_divides", None)


def keep_zeros(nodes: Iterable[Node]) -> None:
    """A write could read unwritten elements of its own output, as zeros."""
    readers = [node for node in nodes if not isinstance(node, Template)]
    read = {
        operand
        for node in readers
        for operand in nodes_in(node.args[:2] if isinstance(node, write) else node.args)
    }
    for variable in (node for node in readers if isinstance(node, output)):
        if not read.isdisjoint([variable, *variable.writes][:-1]):
            for version in variable.writes:
                version.kwargs["reads_zeros"] = True
