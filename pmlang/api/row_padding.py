"""Rewriting a graph so that it gives the same results when its row counts are rounded up.

The rows past a true count repeat the last real one. So they are computed without faults, and only
reductions and scatters over them need a mask. A graph that could tell the difference is left alone.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from typing import Any

from pmlang import lang
from pmlang.lang.element_types import Conversion, lowest_of
from pmlang.lang.expressions import Operation, domain_of, func_op, index, var_index
from pmlang.lang.gradient import backward, gradient
from pmlang.lang.host_steps import host_size, host_step, real_rows
from pmlang.lang.node import Node, Size, nodes_in
from pmlang.lang.reductions import GroupNode
from pmlang.lang.scope import detached
from pmlang.lang.template import Template
from pmlang.lang.variables import parameter, placeholder, state, write

_FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_SEARCHES = ("argmax", "argmin")  # the first of equal values wins, and that is a real one


def operands(node: Node) -> list[Node]:
    """The nodes whose values this one's value or shape is made from."""
    if isinstance(node, Template):
        return [*node.results, *node.dependencies]
    return nodes_in([node.args, node.kwargs, node._shape, node.dependencies])


def in_order(roots: Iterable[Node], cut: Collection[Node] = ()) -> list[Node]:
    """The nodes that some need, each after its operands. Of those in `cut`, only the shapes count."""
    done: dict[Node, None] = {}
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done[node] = None
        elif node not in seen:
            seen.add(node)
            needed = nodes_in(node.dims) if node in cut else operands(node)
            stack += [(node, True), *((each, False) for each in reversed(needed))]
    return list(done)


def _is_equation(node: Node) -> bool:
    return isinstance(node, func_op) and not node.function and node.op_name in ("same_size", "broadcast_size")


class _Exact(Exception):
    """A node needs the true number of rows."""


class RowPadding:
    """Finds the row counts of a graph, and masks it in place.

    `groups` lists the sizes that are padded together, which must then be equal. There are new inputs:
    `true_values` maps some to the expressions, over true counts, that they stand for, and `masks` say which
    rows are real. `lookups` pairs each table with the count of the rows that it names. If `obstacle` is a
    node, there are no groups and nothing was changed.
    """

    def __init__(self, graph: Node, roots: Sequence[Node]) -> None:
        self.groups: list[list[Node]] = []
        self.true_values: dict[Node, Node] = {}
        self.masks: dict[Node, Node] = {}  # by row count
        self.lookups: dict[tuple[Node, Node], Node] = {}  # to a node that reads through the table
        self.obstacle: Node | None = None
        self._graph = graph
        self._leaders: dict[Node, Node] = {}
        self._sized: set[Node] = set()  # scalars that follow from row counts and settings
        self._masked: dict[Node, list[index]] = {}
        everything = in_order(roots)
        self._find_counts(everything)
        self.compiled = in_order(roots, {each for each in everything if isinstance(each, host_step)})
        formulas = [each for each in self.compiled if each not in self._sized]
        try:
            for self.obstacle in roots:
                self._require(self.obstacle not in self._sized and not self._is_row_index(self.obstacle))
            for self.obstacle in formulas:
                self._check(self.obstacle)
        except _Exact:
            self.lookups.clear()
            return
        self.obstacle = None
        with detached(), graph:
            for node in formulas:
                self._rewrite(node)
        members: dict[Node, list[Node]] = {}
        for count in self._leaders:
            members.setdefault(self._leader(count), []).append(count)
        self.groups = list(members.values())

    def _find_counts(self, nodes: Sequence[Node]) -> None:
        for step in (each for each in nodes if isinstance(each, host_step)):
            given = [each.dims[0] for each in nodes_in(step.args) if each.dims]
            for size in [step, *given]:
                if isinstance(size, host_size | parameter):
                    self._leaders.setdefault(size, size)
        pending = [each for each in nodes if _is_equation(each)]
        while joined := [each for each in pending if any(map(self._is_count, each.args[:2]))]:
            for equation in joined:
                for size in (equation, *equation.args[:2]):
                    if isinstance(size, host_size | parameter) or _is_equation(size):
                        self._leaders.setdefault(size, size)
                        self._join(equation, size)
            pending = [each for each in pending if each not in set(joined)]
        settings = {each for each in nodes if isinstance(each, parameter) or self._is_count(each)}
        self._sized.update(self._leaders)
        for node in nodes:
            is_scalar = isinstance(node, func_op | Operation) and not node.domain and not node.dims
            if is_scalar and settings.issuperset(used := operands(node)):
                settings.add(node)
                self._sized.update([] if self._sized.isdisjoint(used) else [node])

    def _leader(self, count: Node) -> Node:
        while self._leaders[count] is not count:
            self._leaders[count] = count = self._leaders[self._leaders[count]]
        return count

    def _join(self, a: Node, b: Node) -> None:
        self._leaders[self._leader(b)] = self._leader(a)

    def _is_count(self, size: Size) -> bool:
        return isinstance(size, Node) and size in self._leaders

    def _is_sized(self, operand: Any) -> bool:
        return isinstance(operand, Node) and operand in self._sized

    def _is_row_index(self, operand: Any) -> bool:
        return isinstance(operand, index) and not self._sized.isdisjoint(operands(operand))

    def _is_padded(self, node: Node) -> bool:
        return (
            any(map(self._is_row_index, node.domain)) if node.domain else any(map(self._is_count, node.dims))
        )

    @staticmethod
    def _require(condition: bool) -> None:
        if not condition:
            raise _Exact

    def _require_count(self, size: Size) -> None:
        """That a size is a row count, and isn't said to equal anything else."""
        self._require(self._is_count(size))
        for other in self._leaders:
            if _is_equation(other) and not all(map(self._is_count, other.args[:2])):
                self._require(self._leader(other) is not self._leader(size))

    def _check(self, node: Node) -> None:
        if isinstance(node, index):
            if self._is_row_index(node):
                self._require_count(node.extent)
            return
        for size in filter(self._is_sized, [*(node._shape or ()), *node.dependencies]):
            self._require_count(size)
        if isinstance(node, placeholder):
            self._require(not self._is_padded(node) or (node.default is None and not isinstance(node, state)))
        elif isinstance(node, var_index):
            self._check_subscripts(*node.args)
        elif isinstance(node, write):
            self._check_write(node)
        elif isinstance(node, GroupNode):
            rows = [each for each in node.args[0] if self._is_row_index(each)]
            self._require(not rows or node.op_name in (*_FOLDS, *_SEARCHES))
            self._require(not self._is_row_index(node.args[1]))
            self._masked[node] = rows if node.op_name in _FOLDS else []
        elif isinstance(node, Operation) or (isinstance(node, func_op) and node.is_operator):
            self._check_operation(node)
        elif isinstance(node, Conversion | lowest_of):
            self._require(
                not any(self._is_sized(each) or self._is_row_index(each) for each in nodes_in(node.args))
            )
        elif not isinstance(node, host_step | backward | gradient):
            self._require(not any(self._is_sized(each) or self._is_padded(each) for each in operands(node)))

    def _check_operation(self, node: Node) -> None:
        self._require(not any(map(self._is_row_index, node.args)))
        if any(map(self._is_padded, nodes_in(node.args))):
            self._require(node.has_shape)
            if node.op_name == "matmul":
                a, b = (each.dims if isinstance(each, Node) else () for each in node.args)
                self._require(not any(map(self._is_count, [*a[-1:], *b[-2:][:1]])))

    def _check_subscripts(self, array: Any, subscripts: Sequence[Any]) -> None:
        self._require(not self._is_row_index(array) and not self._is_sized(array))
        dims: Sequence[Any] = array.dims if isinstance(array, Node) else ()
        for size, at in itertools.zip_longest(dims[: len(subscripts)], subscripts):
            if self._is_count(size) and self._is_row_index(at):
                self._join(size, at.extent)
            elif self._is_count(size):  # the host can check a table against the true count
                self._require(isinstance(at, var_index) and isinstance(at.args[0], host_step))
                self.lookups[at.args[0], size] = at
            else:
                self._require(not self._is_row_index(at) and not self._is_sized(at))

    def _check_write(self, node: write) -> None:
        source, subscripts, _ = node.args
        self._check_subscripts(node.variable, subscripts)
        self._require(not self._is_row_index(source))
        combine, bare = node.kwargs.get("combine"), set(nodes_in(subscripts))
        loops = domain_of([*subscripts, *([source] if combine else [])])
        self._masked[node] = [each for each in loops if self._is_row_index(each) and each not in bare]
        self._require(not self._masked[node] or combine in _FOLDS.values())
        own = source.dims if isinstance(source, Node) else ()
        if subscripts and isinstance(source, Node) and source.domain:
            return
        shape = tuple(each.extent for each in loops) if subscripts else node.dims
        if any(map(self._is_count, [*own, *shape])):
            self._require(len(own) <= len(shape) and (isinstance(source, Node | int | float)))
            for mine, wanted in zip(own[::-1], shape[::-1]):
                if self._is_count(mine) and self._is_count(wanted):
                    self._join(mine, wanted)
                else:
                    self._require(not self._is_count(mine) and (mine == 1 or not self._is_count(wanted)))

    def _input(self, size: Node) -> Node:
        made = lang.input(shape=())
        self.true_values[made] = size
        return made

    def _is_real(self, row: index) -> Node:
        if row.extent not in self.masks:
            self.masks[row.extent] = lang.input(shape=(row.extent,), dtype="bool")
        return self.masks[row.extent][row]

    def _rewrite(self, node: Node) -> None:
        if not isinstance(node, write | GroupNode | Operation | func_op):
            return
        args = [self._input(each) if self._is_sized(each) else each for each in node.args]
        if rows := self._masked.get(node):
            is_real = reduce(operator.and_, map(self._is_real, rows))
            at, fold = (0, node.kwargs["combine"]) if isinstance(node, write) else (1, _FOLDS[node.op_name])
            args[at] = real_rows(is_real, args[at], fold)
            args[at].source = node.source
        node.args = tuple(args)
