"""A graph's sizes as open ones: which a call gives, and the arithmetic on them that stays symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pmlang.ir.sizes import OpenSize, is_equal, is_open
from pmlang.lang import sizes
from pmlang.lang.expressions import Operation, func_op
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.template import Template
from pmlang.lang.variables import placeholder, write

# A size parameter, or an axis of an array that has no declared shape.
SizeSource = Node | tuple[Node, int]
UNKNOWN: Any = object()
_EXACT = 2**24  # up to which float32 has every whole number


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# What Python's integers and NumPy's int64 agree on. Each comparison leaves a guard.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod", "neg", "pos", "abs")},
    **{op: getattr(operator, op) for op in ("lt", "le", "gt", "ge", "and_", "or_")},
    "eq": is_equal,
    "ne": lambda a, b: not is_equal(a, b),
    "min": min,
    "max": max,
    "truncdiv": _truncated,
    "where": lambda condition, chosen, other: chosen if condition else other,
    "logical_not": operator.not_,
    "identity": lambda value: value,
    "int": operator.pos,
    **{rule.__name__: rule for rule in (sizes.same_size, sizes.checked_size, sizes.broadcast_size)},
}


def on_sizes(node: Node, operands: list[Any]) -> Any:
    """A node's value from its operands', if they are whole numbers or sizes and it has a rule for them."""
    op = node.op if isinstance(node, Operation) else node.op_name
    is_plain = isinstance(node, Operation) or (isinstance(node, func_op) and node.function is None)
    if not is_plain or node.dims or not all(isinstance(own, int | OpenSize | str) for own in operands):
        return UNKNOWN
    if op in ("and_", "or_") and is_open(*operands):
        return UNKNOWN
    if op in ("floordiv", "mod", "truncdiv") and not operands[1]:
        return UNKNOWN

    return _OPERATIONS[op](*operands) if op in _OPERATIONS else UNKNOWN


def _as_setting(node: Node, operands: list[Any]) -> Any:
    """As `on_sizes`, where types don't matter. A size stays open in any type that holds it exactly."""
    first = operands[0] if operands else None
    if isinstance(first, OpenSize):
        dtype = node.variable.dtype if isinstance(node, write) else node.kwargs.get("dtype")
        is_copy = node.op_name == "cast" or (isinstance(node, write) and "combine" not in node.kwargs)
        is_same = (
            is_copy or node.op_name in ("floor", "ceil") or (node.op_name == "truediv" and operands[1] == 1)
        )
        is_wide = dtype is None or (np.dtype(dtype).kind in "if" and np.dtype(dtype).itemsize >= 4)
        if is_same and is_wide and 0 <= first <= _EXACT:
            return first
    return on_sizes(node, [int(own) if isinstance(own, np.integer) else own for own in operands])


class OpenSettings:
    """The values of the nodes that depend on open sizes. `actual` gives that of any other node."""

    def __init__(
        self, sources: Mapping[SizeSource, OpenSize], fed: Collection[Node], actual: Callable[[Node], Any]
    ) -> None:
        self.sources, self._fed, self._actual = sources, fed, actual
        self._values: dict[Node, Any] = {
            node: size for node, size in sources.items() if isinstance(node, Node)
        }
        self._behind: dict[Node, frozenset[OpenSize]] = {}

    def behind(self, root: Node) -> frozenset[OpenSize]:
        """The open sizes on which a node's value depends."""
        pending = [root]
        while pending:
            if (node := pending[-1]) in self._behind:
                pending.pop()
                continue
            operands = nodes_in(
                [node.args, node.kwargs, node._shape if isinstance(node, placeholder) else ()]
            )
            operands += node.results[-1:] if isinstance(node, Template) else []
            operands = nodes_in(node._shape) if node in self._fed else operands
            if waiting := [operand for operand in operands if operand not in self._behind]:
                pending += waiting
                continue
            own = [
                size
                for source, size in (
                    self.sources.items() if node in self._fed or isinstance(node, placeholder) else ()
                )
                if node is (source if isinstance(source, Node) else source[0])
            ]
            self._behind[node] = frozenset(own).union(*map(self._behind.__getitem__, operands))
        return self._behind[root]

    def value(self, root: Node) -> Any:
        """Where an operation has no rule for sizes, it is given their actual values."""
        pending = [root]
        while pending:
            if (node := pending[-1]) in self._values:
                pending.pop()
                continue
            result, arguments = UNKNOWN, node.args[:1] if isinstance(node, write) else node.args
            is_arithmetic = isinstance(node, Operation | func_op | write) and not node.dims
            if is_arithmetic and node not in self._fed and self.behind(node):
                if waiting := [own for own in arguments if isinstance(own, Node) and own not in self._values]:
                    pending += waiting
                    continue
                result = _as_setting(
                    node, [self._values[own] if isinstance(own, Node) else own for own in arguments]
                )
            self._values[node] = self._actual(node) if result is UNKNOWN else result
        return self._values[root]
