"""Rewriting a graph so that it gives the same results when its row counts are rounded up."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from pmlang import lang
from pmlang.api.stepped.dependencies import in_order
from pmlang.api.stepped.obstacles import FOLDS, Survey
from pmlang.api.stepped.row_counts import RowCounts
from pmlang.lang.binding import descendants
from pmlang.lang.expressions import Operation, func_op, index
from pmlang.lang.host_steps import host_step, real_rows
from pmlang.lang.node import Node
from pmlang.lang.reductions import GroupNode
from pmlang.lang.scope import detached
from pmlang.lang.variables import write
from pmlang.ops.symbolic import all_of


class RowPadding:
    """Masks a graph in place, unless there is an `obstacle`: a node that needs the true number of rows.

    `groups` lists the sizes that are padded together, which must then be equal. A padded call feeds the
    `true_values`, which stand for counts that formulas compute with, and the `masks`, which say which rows
    are real. Unfed, both suit a graph that isn't padded, so a host step may read a masked formula.
    """

    def __init__(self, graph: Node, roots: Sequence[Node]) -> None:
        self.groups: list[list[Node]] = []
        self.lookups: dict[tuple[Node, Node], Node] = {}  # as a Survey has them
        self.true_values: list[Node] = []
        self.masks: dict[Node, Node] = {}  # by row count
        needed = in_order(roots)
        steps = [member for member in (*needed, *descendants(graph)) if isinstance(member, host_step)]
        self._counts = counts = RowCounts(needed, steps)
        self.compiled = in_order(roots, set(steps))  # the nodes that aren't left to the host
        formulas, survey = (
            [member for member in self.compiled if not counts.is_derived(member)],
            Survey(counts),
        )
        refused = (node for node in formulas if not survey.allows(node))
        self.obstacle = next(chain(filter(survey.is_row_number, roots), refused), None)
        if self.obstacle is None:
            self.groups, self.lookups = counts.groups(), survey.lookups
            with detached(), graph:
                for node in formulas:
                    self._rewrite(node, survey.masked.get(node, ()))

    def _rewrite(self, node: Node, rows: Sequence[index]) -> None:
        if not isinstance(node, write | GroupNode | Operation | func_op):
            return
        args = [
            self._true_value(argument) if self._counts.is_derived(argument) else argument
            for argument in node.args
        ]
        if rows:
            at, fold = (0, node.kwargs["combine"]) if isinstance(node, write) else (1, FOLDS[node.op_name])
            args[at] = real_rows(all_of(map(self._is_real, rows)), args[at], fold)
            args[at].source = node.source
        node.args = tuple(args)

    def _true_value(self, size: Node) -> Node:
        self.true_values.append(lang.identity(size))
        return self.true_values[-1]

    def _is_real(self, row: index) -> Node:
        if row.extent not in self.masks:
            mask = lang.temp(shape=(row.extent,), dtype="bool")
            self.masks[row.extent] = write(True, (), mask)
        return self.masks[row.extent][row]
