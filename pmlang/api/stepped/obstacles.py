"""Finding a formula that could tell spare rows from real ones.

Spare rows repeat the last real one. So they are computed without faults, and a formula that treats each
row alike gives the same real rows. One that combines rows does too, if it is masked.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from pmlang.api.stepped.dependencies import operands
from pmlang.api.stepped.row_counts import RowCounts
from pmlang.lang.element_types import Conversion, lowest_of
from pmlang.lang.expressions import Operation, domain_of, func_op, index, var_index
from pmlang.lang.gradient import backward, gradient
from pmlang.lang.host_steps import host_step
from pmlang.lang.node import Node, Shape, nodes_in
from pmlang.lang.reductions import GroupNode
from pmlang.lang.variables import placeholder, state, write
from pmlang.ops.symbolic import is_number

# The fold whose identity each reduction ignores. In a search the first of equals wins, which is a real row.
FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "argmax": "max", "argmin": "min"}


class Survey:
    """Judges nodes one by one. It notes what those that it allows need, and the counts that they equate."""

    def __init__(self, counts: RowCounts) -> None:
        self._counts = counts
        self.masked: dict[Node, list[index]] = {}  # the row indices that a reduction or a scatter combines
        self.lookups: dict[tuple[Node, Node], Node] = {}  # from a table and a count to a read through it

    def is_row_number(self, operand: Any) -> bool:
        """Whether padding changes its value."""
        return self._counts.is_row_index(operand) or self._counts.is_derived(operand)

    def allows(self, node: Node) -> bool:
        counts = self._counts
        if isinstance(node, index):
            return not counts.is_row_index(node) or counts.may_grow(node.extent)
        sizes = filter(counts.is_derived, [*(node._shape or ()), *node.dependencies])
        return all(map(counts.may_grow, sizes)) and self._allows_operands(node)

    def _allows_operands(self, node: Node) -> bool:
        match node:
            case placeholder():
                return not self._counts.has_rows(node) or (
                    node.default is None and not isinstance(node, state)
                )
            case var_index():
                return self._allows_subscripts(*node.args)
            case write():
                return self._allows_write(node)
            case GroupNode():
                return self._allows_reduction(node)
            case Operation() | func_op(is_operator=True):
                return self._allows_operation(node)
            case Conversion() | lowest_of():
                return not any(map(self.is_row_number, nodes_in(node.args)))
            case host_step() | backward() | gradient():
                return True
        return not any(
            self._counts.is_derived(operand) or self._counts.has_rows(operand) for operand in operands(node)
        )

    def _allows_reduction(self, node: GroupNode) -> bool:
        over, operand = node.args
        self.masked[node] = list(filter(self._counts.is_row_index, over))
        return (node.op_name in FOLDS or not self.masked[node]) and not self._counts.is_row_index(operand)

    def _allows_operation(self, node: Node) -> bool:
        if any(map(self._counts.is_row_index, node.args)):
            return False
        if not any(map(self._counts.has_rows, nodes_in(node.args))):
            return True
        if node.op_name != "matmul":
            return node.has_shape
        a, b = (argument.dims if isinstance(argument, Node) else () for argument in node.args)
        return node.has_shape and not any(map(self._counts.is_count, [*a[-1:], *b[-2:][:1]]))

    def _allows_subscripts(self, array: Any, subscripts: Sequence[Any]) -> bool:
        dims: Sequence[Any] = array.dims if isinstance(array, Node) else ()
        axes = itertools.zip_longest(dims[: len(subscripts)], subscripts)
        return not self.is_row_number(array) and all(itertools.starmap(self._allows_subscript, axes))

    def _allows_subscript(self, size: Any, at: Any) -> bool:
        if not self._counts.is_count(size):
            return not self.is_row_number(at)
        if self._counts.is_row_index(at):
            self._counts.join(size, at.extent)
        elif isinstance(at, var_index) and isinstance(at.args[0], host_step):
            self.lookups[at.args[0], size] = at  # the host can check a table against the true count
        else:
            return is_number(at, 0)  # without a real row, there is no spare one either
        return True

    def _allows_write(self, node: write) -> bool:
        source, subscripts, _ = node.args
        if self._counts.is_row_index(source) or not self._allows_subscripts(node.variable, subscripts):
            return False
        combine, bare = node.kwargs.get("combine"), set(nodes_in(subscripts))
        loops = domain_of([*subscripts, *([source] if combine else [])])
        self.masked[node] = [
            index for index in loops if self._counts.is_row_index(index) and index not in bare
        ]
        if self.masked[node] and combine not in FOLDS.values():
            return False
        if subscripts and domain_of([source]):
            return True
        return self._allows_broadcast(
            source, tuple(index.extent for index in loops) if subscripts else node.dims
        )

    def _allows_broadcast(self, source: Any, shape: Shape) -> bool:
        """Whether a whole array can be written to a place of some shape."""
        is_count, own = self._counts.is_count, source.dims if isinstance(source, Node) else ()
        if not any(map(is_count, [*own, *shape])):
            return True
        if len(own) > len(shape) or not isinstance(source, Node | int | float):
            return False
        for mine, wanted in zip(own[::-1], shape[::-1]):
            if is_count(mine) and is_count(wanted):
                self._counts.join(mine, wanted)
            elif is_count(mine) or (is_count(wanted) and not is_number(mine, 1)):
                return False
        return True
