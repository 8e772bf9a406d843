"""Where `/` rounds down: between integers, on the way to a subscript, a bound or a shape.

One node may serve both as a value and as a position, so the position gets a copy that has `//` instead.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pmlang.ir.dtypes import is_float
from pmlang.ir.primitives import COMPARISONS, FUNCTIONS
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.scope import SCOPE

# What these are given is a value, even on the way to a subscript: `ceil(n / 2)` must see the fraction.
_TAKE_VALUES = {"cast", "floor", "ceil", "round", *COMPARISONS, *FUNCTIONS} - {"pow"}


def _op(node: Node) -> str:
    return node.op if hasattr(type(node), "op") else ""  # type: ignore[attr-defined]


def note_division(node: Node) -> None:
    """Mark a new operation or read that holds a division, so that other subscripts need no search."""
    op = _op(node)
    if op == "truediv" or (op not in _TAKE_VALUES and any(map(_divides, node.args))):
        node._divides = True


def _divides(operand: Any) -> bool:
    return isinstance(operand, Node) and operand._divides


def rounded_down(root: Any) -> Any:
    """What stands for an expression as a subscript, a bound or a size."""
    if not _divides(root):
        return root
    pending = [root]
    while pending:
        node = pending[-1]
        waiting = [operand for operand in node.args if _divides(operand) and operand._rounded is None]
        if waiting:
            pending += waiting
        elif pending.pop()._rounded is None:
            node._rounded = _rounding_copy(node)
    return root._rounded


def _rounding_copy(node: Node) -> Node:
    copy = type(node).__new__(type(node))
    vars(copy).update(vars(node), kwargs=dict(node.kwargs), is_named=False, _divides=False)
    copy.args = tuple(operand._rounded if _divides(operand) else operand for operand in node.args)
    if _op(node) == "truediv" and not _is_real(copy):
        copy.op_name = node.op_name.replace("truediv", "floordiv")
    copy._name = copy._default_name()
    node._withdraw()
    for body in SCOPE.loops:
        if node in body.made:
            body.made[copy] = None
    if copy.graph is not None and SCOPE.listing:
        copy.graph.nodes.add(copy)
    return copy


def _is_real(division: Node) -> bool:
    """Whether an operand is written as a real number, as in `i / 2.0`. A parameter's value doesn't count."""
    pending, seen = [division], {division}
    while pending:
        node = pending.pop()
        if "dtype" in node.kwargs:
            if is_float(np.dtype(node.kwargs["dtype"])):
                return True
        elif _op(node) in FUNCTIONS - {"pow"} or any(isinstance(a, float | np.floating) for a in node.args):
            return True
        elif _op(node) and _op(node) not in COMPARISONS:
            fresh = [operand for operand in nodes_in(node.args) if operand not in seen]
            seen.update(fresh)
            pending += fresh
    return False
