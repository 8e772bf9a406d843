"""Which sizes of a graph count rows, and which of those are equal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pmlang.api.stepped.dependencies import operands
from pmlang.lang.expressions import Operation, func_op, index
from pmlang.lang.host_steps import host_size, host_step
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.variables import parameter


def _is_equation(size: Any) -> bool:
    return isinstance(size, func_op) and not size.function and size.op_name in ("same_size", "broadcast_size")


class RowCounts:
    """The counts among `nodes`: sizes that steps yield or take as a first axis, and those said to equal one.

    `nodes` come after their operands.
    """

    def __init__(self, nodes: Sequence[Node], steps: Iterable[host_step]) -> None:
        sizes = [
            size for step in steps for size in (step, *(x.dims[0] for x in nodes_in(step.args) if x.dims))
        ]
        used = set(nodes)
        # A forest, each of whose trees holds counts that are equal.
        self._parents: dict[Node, Node] = {
            size: size for size in sizes if isinstance(size, host_size | parameter) and size in used
        }
        self._follow([node for node in nodes if _is_equation(node)])
        self._pins = [
            parent
            for parent in self._parents
            if _is_equation(parent) and not all(map(self.is_count, parent.args[:2]))
        ]
        self._derived = self._derived_among(nodes)

    def _follow(self, equations: list[Node]) -> None:
        while reached := [equation for equation in equations if any(map(self.is_count, equation.args[:2]))]:
            for equation in reached:
                for size in (equation, *equation.args[:2]):
                    if isinstance(size, host_size | parameter) or _is_equation(size):
                        self._parents.setdefault(size, size)
                        self.join(equation, size)
            followed = set(reached)
            equations = [equation for equation in equations if equation not in followed]

    def _derived_among(self, nodes: Sequence[Node]) -> set[Node]:
        derived = set(self._parents)
        settings = derived | {node for node in nodes if isinstance(node, parameter)}
        for node in nodes:
            is_scalar = isinstance(node, func_op | Operation) and not node.domain and not node.dims
            if is_scalar and settings.issuperset(used := operands(node)):
                settings.add(node)
                if not derived.isdisjoint(used):
                    derived.add(node)
        return derived

    def _root(self, count: Node) -> Node:
        while (parent := self._parents[count]) is not count:
            self._parents[count], count = self._parents[parent], parent
        return count

    def join(self, a: Node, b: Node) -> None:
        """Record that two counts are equal."""
        self._parents[self._root(b)] = self._root(a)

    def groups(self) -> list[list[Node]]:
        members: dict[Node, list[Node]] = {}
        for count in self._parents:
            members.setdefault(self._root(count), []).append(count)
        return list(members.values())

    def is_count(self, size: Any) -> bool:
        return isinstance(size, Node) and size in self._parents

    def may_grow(self, size: Any) -> bool:
        """Whether a size is a count, and isn't said to equal anything but counts."""
        return self.is_count(size) and all(self._root(pin) is not self._root(size) for pin in self._pins)

    def is_derived(self, operand: Any) -> bool:
        """Whether it is a count, or a scalar that follows from counts and settings."""
        return isinstance(operand, Node) and operand in self._derived

    def is_row_index(self, operand: Any) -> bool:
        return isinstance(operand, index) and not self._derived.isdisjoint(operands(operand))

    def has_rows(self, node: Node) -> bool:
        return any(map(self.is_row_index, node.domain)) if node.domain else any(map(self.is_count, node.dims))
