"""Which nodes `Lower` keeps whole, and what passes between them and the scalars."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pmlang.errors import UnsupportedError
from pmlang.ir import Statement, Tensor
from pmlang.lang.node import Node
from pmlang.lang.template import Template
from pmlang.lang.variables import placeholder, write
from pmlang.passes.lowering.open_program import OpenProgram, computes_an_array


class Partition:
    """A program's statements, divided into those that become rows and those of nodes that stay whole."""

    def __init__(self, source: OpenProgram, whole_ops: Collection[str]) -> None:
        self._source, self._whole_ops = source, whole_ops
        self._around: dict[Node | None, Node | None] = {None: None, source.graph: None}
        self.expanded: list[Statement] = []
        kept: list[Statement] = []
        for statement in source.program.statements:
            (kept if self.whole_around(source.authors[statement.out]) else self.expanded).append(statement)
        self.read_by_rows = self._tensors_that_rows_read()
        self._held_whole = self._variables_that_whole_nodes_use(kept)

    def whole_around(self, node: Node | None) -> Node | None:
        """The outermost node that is to stay whole, of those that hold this one or are it."""
        if node not in self._around:
            assert node is not None
            self._around[node] = self.whole_around(node.graph) or (node if self._is_supported(node) else None)
        return self._around[node]

    def has_rows(self, variable: placeholder) -> bool:
        """Whether it needs a row for each element. One that only whole nodes use doesn't."""
        return variable not in self._held_whole or self._source.terms[variable].tensor in self.read_by_rows

    def boundary(self, node: Node, statements: Sequence[Statement]) -> tuple[list[Tensor], list[Tensor]]:
        """The operands and the results of a whole node that has these statements."""
        program, holders = self._source.program, self._source.holders
        own = {statement.out for statement in statements}
        read = dict.fromkeys(tensor for statement in statements for tensor in statement.reads)
        operands = [tensor for tensor in read if tensor not in own and tensor not in program.constants]
        declared = {node, *getattr(node, "results", ())}
        results = [
            statement.out
            for statement in statements
            if any(reader.out not in own for reader in program.consumers.get(statement.out, ()))
            or holders.get(statement.out) in declared
        ]
        if hidden := [tensor for tensor in (*operands, *results) if tensor not in holders]:
            message = f"'{node.name}' can't stay whole: it shares the step '{hidden[0].name}'"
            raise UnsupportedError(message, node.source)
        return operands, results

    def _is_supported(self, node: Node) -> bool:
        if node.op_name not in self._whole_ops or isinstance(node, placeholder | write):
            return False
        return isinstance(node, Template) or computes_an_array(node)

    def _tensors_that_rows_read(self) -> set[Tensor | None]:
        """A write's row also refers to the version that it replaces."""
        holders = [self._source.holders.get(statement.out) for statement in self.expanded]
        replaced = [
            self._source.terms[holder.args[2]].tensor for holder in holders if isinstance(holder, write)
        ]
        return {*(tensor for statement in self.expanded for tensor in statement.reads), *replaced}

    def _variables_that_whole_nodes_use(self, kept: Sequence[Statement]) -> set[Node | None]:
        """But for those that an expanded write replaces."""
        used = {self._source.holders.get(tensor) for statement in kept for tensor in statement.reads}
        writes = [node for node in self._source.nodes if isinstance(node, write)]
        used |= {node.variable for node in writes if self.whole_around(node)}
        first_writes = [node for node in writes if node.args[2] is node.variable]
        return used - {node.variable for node in first_writes if not self.whole_around(node)}
