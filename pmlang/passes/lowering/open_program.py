"""A graph as a Program whose types are left to the data, and which node each statement belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pmlang.ir import Load, Program, Tensor
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import OPEN
from pmlang.lang.binding import descendants
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import HostObject, func_op, index, index_op, var_index
from pmlang.lang.loops import break_if
from pmlang.lang.node import Node
from pmlang.lang.structure import reachable
from pmlang.lang.template import Template
from pmlang.lang.terms import Term
from pmlang.lang.variables import placeholder


def computes_an_array(node: Node) -> bool:
    if isinstance(node, func_op):
        return node.is_operator or node.op_name in ("identity", "getitem") or node.function is not None
    is_plumbing = isinstance(node, index | index_op | var_index | Template | break_if) or type(node) is Node
    return not is_plumbing and not (isinstance(node, HostObject) and not isinstance(node, placeholder))


def tensor_under(value: object) -> Tensor | None:
    """The tensor that a node's value is read from. A full reduction gives it one more axis."""
    return value.expr.tensor if isinstance(value, Term) and isinstance(value.expr, Load) else None


class OpenProgram:
    def __init__(self, graph: Node) -> None:
        self.graph = graph
        self.run = Elaboration(graph, {}, compiling=True, assumed=OPEN, watcher=self._watch)
        self.authors: dict[Tensor, Node] = {}  # the node whose elaboration made each statement
        self.holders: dict[Tensor, Node] = {}  # the node whose value each tensor is
        self.terms: dict[Node, Term] = {}
        arrays = dict.fromkeys(node for node in descendants(graph) if computes_an_array(node))
        # A pass may have removed a variable that is still used.
        unlisted = [
            member for member in reachable(graph) if isinstance(member, placeholder) and member not in arrays
        ]
        self.nodes = [*unlisted, *arrays]
        self.program = self._elaborate()

    @contextmanager
    def _watch(self, node: Node) -> Iterator[None]:
        statements = self.run.builder.statements
        before = len(statements)
        yield
        for tensor, _ in zip(reversed(statements), range(len(statements) - before)):
            self.authors.setdefault(tensor, node)

    def _elaborate(self) -> Program:
        run, builder = self.run, self.run.builder
        for node in self.nodes:
            if isinstance(value := run.value(node), Term):
                self.terms |= {node: value} if builder.inside(value) is TRUE else {}
            elif isinstance(node, placeholder) and isinstance(value, int | float | np.ndarray):
                self.terms[node] = builder.constant(value)
        for node, value in run.values.items():
            tensor = (
                tensor_under(value) if isinstance(value, Term) and builder.inside(value) is TRUE else None
            )
            if tensor is not None and self.authors.get(tensor, run.origins.get(tensor)) is node:
                self.holders[tensor], self.terms[node] = node, value
        roots = [holder for holder in self.holders if holder not in builder.guarded]
        return builder.program(self.graph.name, {tensor.name: tensor for tensor in roots})
