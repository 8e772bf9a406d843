"""How a lowered graph records a node that it kept whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from pmlang.ir.scalars import References
from pmlang.lang.node import Node


class WholeOperand(NamedTuple):
    holder: Node  # in the origin
    path: str
    shape: tuple[int, ...]
    references: References | None  # None if it is held whole too


class WholeResult(NamedTuple):
    holder: Node
    path: str
    rows: References  # empty unless scalars read it


class WholeNode(NamedTuple):
    """A node of the origin that wasn't expanded. It runs once the rows before `position` have."""

    node: Node
    name: str
    position: int
    operands: list[WholeOperand]
    results: list[WholeResult]

    @staticmethod
    def from_plain(fields: tuple[Any, ...]) -> WholeNode:
        node, name, position, operands, results = fields
        return WholeNode(
            node,
            name,
            position,
            list(map(WholeOperand._make, operands)),
            list(map(WholeResult._make, results)),
        )

    def as_plain(self) -> tuple[Any, ...]:
        """In the plain tuples and lists that copying and storing a graph look into."""
        operands, results = list(map(tuple, self.operands)), list(map(tuple, self.results))
        return self.node, self.name, self.position, operands, results

    def moved(self, position: int, move: Callable[[References, str], References]) -> WholeNode:
        """For another table. `move` takes the references of an array in this one, and its path."""
        operands = [
            operand
            if operand.references is None
            else operand._replace(references=move(operand.references, operand.path))
            for operand in self.operands
        ]
        results = [result._replace(rows=move(result.rows, result.path)) for result in self.results]
        return WholeNode(self.node, self.name, position, operands, results)
