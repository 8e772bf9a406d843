"""Lowering a graph with bound sizes to scalar dataflow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from pmlang.errors import FeedError, LimitError, ShapeError, UnsupportedError
from pmlang.ir import Load, Program, Statement, Tensor
from pmlang.ir.dtypes import OPEN, Array, ValueType
from pmlang.ir.scalar_names import element_stem
from pmlang.ir.scalars import Elements, Variable, compact
from pmlang.lang.binding import default_outputs, descendants
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import HostObject, func_op, index, index_op, var_index
from pmlang.lang.node import Node
from pmlang.lang.reductions import GroupNode
from pmlang.lang.structure import reachable, uncollected
from pmlang.lang.template import Template
from pmlang.lang.terms import Term
from pmlang.lang.variables import Writable, placeholder, write
from pmlang.passes.lowering.expand import Expansion, Naming, estimate_rows
from pmlang.passes.lowering.graph import LoweredGraph, WholeNode
from pmlang.passes.lowering.known_types import known_type, without_idle_cast
from pmlang.passes.lowering.rows import Operand, RowBuilder
from pmlang.reference.scalars import Values

MAX_OPERATIONS = 100_000_000


@uncollected()
def lower(graph: Node, whole_ops: Collection[str] = ()) -> LoweredGraph:
    """The lowered form of a normalized graph, which it keeps and which must not change afterwards."""
    return _Lowering(graph, whole_ops).result()


def _computes_an_array(node: Node) -> bool:
    if isinstance(node, func_op):
        return node.is_operator or node.op_name in ("identity", "getitem") or node.function is not None
    is_plumbing = isinstance(node, index | index_op | var_index | Template) or type(node) is Node
    return not is_plumbing and not (isinstance(node, HostObject) and not isinstance(node, placeholder))


def _tensor_under(value: object) -> Tensor | None:
    """The tensor that a node's value is read from. A full reduction gives it one more axis."""
    return value.expr.tensor if isinstance(value, Term) and isinstance(value.expr, Load) else None


class _Lowering:
    def __init__(self, graph: Node, whole_ops: Collection[str]) -> None:
        self.graph, self.whole_ops = graph, whole_ops
        self.run = Elaboration(graph, {}, compiling=True, assumed=OPEN, watcher=self._watch)
        self.authors: dict[Tensor, Node] = {}  # the node whose elaboration made each statement
        self.holders: dict[Tensor, Node] = {}  # the node whose value each tensor is
        self.terms: dict[Node, Term] = {}
        self.numbers: dict[Node, int] = {}  # which of its variable's writes each is
        self.rows = RowBuilder()
        self.tensors: dict[Tensor, Operand] = {}
        self.types: dict[Tensor, ValueType | None] = {}
        self.leaves: dict[Node, Array] = {}
        self.versions: dict[Node, Array] = {}
        self._wholes: dict[Node | None, Node | None] = {None: None, graph: None}

    @contextmanager
    def _watch(self, node: Node) -> Iterator[None]:
        statements = self.run.builder.statements
        before = len(statements)
        yield
        for tensor, _ in zip(reversed(statements), range(len(statements) - before)):
            self.authors.setdefault(tensor, node)

    def whole_around(self, node: Node | None) -> Node | None:
        """The outermost node that is to stay whole, of those that hold this one or are it."""
        if node not in self._wholes:
            assert node is not None
            is_kept = node.op_name in self.whole_ops and (
                isinstance(node, Template) or _computes_an_array(node)
            )
            is_kept &= not isinstance(node, placeholder | write)
            self._wholes[node] = self.whole_around(node.graph) or (node if is_kept else None)
        return self._wholes[node]

    def result(self) -> LoweredGraph:
        nodes = [node for node in descendants(self.graph) if _computes_an_array(node)]
        listed = set(nodes)  # a pass may have removed a variable that is still used
        nodes[:0] = [
            each for each in reachable(self.graph) if isinstance(each, placeholder) and each not in listed
        ]
        program = self._program(nodes)
        for node in nodes:
            self.numbers |= {
                each: k for k, each in enumerate(node.writes if isinstance(node, Writable) else ())
            }
        groups: dict[Node, list[Statement]] = {node: [] for node in nodes if isinstance(node, placeholder)}
        for statement in program.statements:
            author = self.authors[statement.out]
            groups.setdefault(self.whole_around(author) or author, []).append(statement)
        expanded = [s for s in program.statements if self.whole_around(self.authors[s.out]) is None]
        self._check_size(expanded)
        scalarized = {tensor for statement in expanded for tensor in statement.reads}
        scalarized |= {self.terms[self.holders[s.out].args[2]].tensor for s in expanded if self._is_write(s)}  # type: ignore[misc]
        kept_uses = self._used_by_whole_nodes(nodes, program)
        self.tensors |= {tensor: Values(value) for tensor, value in program.constants.items()}
        wholes: list[WholeNode] = []
        for node in self._in_order(groups):
            if isinstance(node, placeholder):
                if self.whole_around(node) is None:
                    self._declare(node, node not in kept_uses or self.terms[node].tensor in scalarized)
            elif self.whole_around(node) is node:
                wholes.append(self._keep(node, groups[node], program, scalarized))
            else:
                for statement in groups[node]:
                    self._expand(statement)
        table = self.rows.table(self._variables(), self._arrays())
        outputs = default_outputs(self.graph)
        lowered = LoweredGraph(
            table, self.graph.name, self.graph.op_name, {**self.graph.kwargs, "outputs": outputs}
        )
        lowered.kwargs.pop("populated", None)
        lowered.origin, lowered.wholes = self.graph, [tuple(each) for each in wholes]
        return lowered

    def _in_order(self, groups: dict[Node, list[Statement]]) -> list[Node]:
        """Variables where they were declared, and statements where they were made."""
        made = {node: position for position, node in enumerate(self.run.values)}
        return sorted(
            groups, key=lambda node: made[self.authors[groups[node][-1].out] if groups[node] else node]
        )

    def _program(self, nodes: list[Node]) -> Program:
        builder = self.run.builder
        try:
            for node in nodes:
                if isinstance(value := self.run.value(node), Term):
                    self.terms[node] = value
                elif isinstance(node, placeholder) and isinstance(value, int | float | np.ndarray):
                    self.terms[node] = builder.constant(value)
        except FeedError as error:
            hint = "sizes must be bound before lowering: give it to NormalizeGraph"
            raise ShapeError(f"{error.message}; {hint}", error.at) from None
        for node, value in self.run.values.items():
            tensor = _tensor_under(value)
            if tensor is not None and self.authors.get(tensor, self.run.origins.get(tensor)) is node:
                self.holders[tensor], self.terms[node] = node, value
        roots = [each for each in self.holders if each not in builder.guarded]
        return builder.program(self.graph.name, {tensor.name: tensor for tensor in roots})

    def _is_write(self, statement: Statement) -> bool:
        return isinstance(self.holders.get(statement.out), write)

    def _used_by_whole_nodes(self, nodes: list[Node], program: Program) -> set[Node]:
        """The variables that whole nodes use and that no expanded write replaces."""
        kept = [s for s in program.statements if self.whole_around(self.authors[s.out])]
        used = {self.holders.get(tensor) for statement in kept for tensor in statement.reads}
        writes = [node for node in nodes if isinstance(node, write)]
        used |= {node.variable for node in writes if self.whole_around(node)}
        used -= {
            node.variable for node in writes if not self.whole_around(node) and node.args[2] is node.variable
        }
        return {node for node in used if node is not None}

    def _check_size(self, statements: list[Statement]) -> None:
        counts: Counter[str] = Counter()
        for statement in statements:
            counts[statement.label.layer.op_name if statement.label.layer else ""] += estimate_rows(statement)
        elements = sum(term.size for node, term in self.terms.items() if isinstance(node, placeholder))
        if counts.total() + (0 if self.whole_ops else elements) > MAX_OPERATIONS:
            largest = [op for op, _ in counts.most_common(3) if op] or ["sum"]
            raise LimitError(
                f"lowering '{self.graph.name}' gives about {counts.total():,} operations on {elements:,}"
                f" elements, and the limit is {MAX_OPERATIONS:,} in all; use smaller sizes, or keep some"
                f" templates whole by naming them, as in Lower({largest})"
            )

    def _naming(self, node: Node) -> Naming:
        path = self.run.path(node)
        if isinstance(node, write):
            return Naming(path, element_stem(path, node.variable.name), str(self.numbers[node]))
        return Naming(path, element_stem(path, node.name))

    def _shape(self, variable: Node) -> tuple[int, ...]:
        """An output that was declared without a shape has that of what is written to it."""
        term = self.terms.get(variable.latest if variable.op_name in ("output", "temp") else variable)
        return () if term is None else term.shape

    def _declare(self, node: placeholder, has_rows: bool) -> None:
        term, shape = self.terms.get(node), self._shape(node)
        name = replace(self._naming(node).own(shape), firsts=range(math.prod(shape) if has_rows else 0))
        self.leaves[node] = self.rows.append(node.kind, [], name)
        if has_rows:
            self.versions[node] = self.leaves[node].reshape(shape)
            if term is not None and term.tensor is not None:
                self.tensors[term.tensor] = self.versions[node]
                self.types[term.tensor] = None if node.dtype is None else ValueType(node.dtype)

    def _expand(self, statement: Statement) -> None:
        node = self.holders.get(statement.out)
        name = statement.out.name
        naming = (
            Naming(name, element_stem(name, name.rpartition("/")[2])) if node is None else self._naming(node)
        )
        self.types[statement.out] = None if statement.write else known_type(statement.body, self.types)
        if isinstance(node, write):
            statement = without_idle_cast(statement, self.types)
        expansion = Expansion(statement, naming, self.tensors, self.rows)
        if not isinstance(node, write):
            self.tensors[statement.out] = expansion.result()
            return
        previous = self.versions.get(node.args[2])
        if previous is None or previous.size != statement.out.size:
            previous = np.full(statement.out.shape, -1, np.int32)
        self.tensors[statement.out] = self.versions[node] = self.rows.references(expansion.result(previous))

    def _keep(
        self, node: Node, statements: list[Statement], program: Program, scalarized: set[Tensor]
    ) -> WholeNode:
        own = {statement.out for statement in statements}
        read = dict.fromkeys(
            t for s in statements for t in s.reads if t not in own and t not in program.constants
        )
        shared = [
            statement.out
            for statement in statements
            if any(reader.out not in own for reader in program.consumers.get(statement.out, ()))
            or self.holders.get(statement.out) in {node, *getattr(node, "results", ())}
        ]
        if hidden := [tensor for tensor in (*read, *shared) if tensor not in self.holders]:
            raise UnsupportedError(
                f"'{node.name}' can't stay whole: it shares the step '{hidden[0].name}'", node.source
            )
        position, results = self.rows.count, []
        for tensor in shared:
            holder, rows = self.holders[tensor], np.zeros(0, np.int32)
            if tensor in scalarized:
                name = replace(self._naming(holder).own(tensor.shape), firsts=range(tensor.size))
                rows = self.rows.append("result", [], name)
                self.tensors[tensor] = self.versions[holder] = rows.reshape(tensor.shape)
            results.append((holder, self.run.path(holder), compact(rows)))
        operands = []
        for tensor in read:
            holder = self.holders[tensor]
            value = self.tensors.get(tensor)
            references = None if value is None else compact(self.rows.references(value))
            operands.append((holder, self.run.path(holder), tensor.shape, references))
        return WholeNode(node, self.run.path(node), position, operands, results)

    def _variables(self) -> dict[str, Variable]:
        built_in = self.run.caller.values
        return {
            self.run.path(node): Variable(
                node.kind,
                self._shape(node),
                compact(rows),
                node.dtype,
                node.default,
                node.default if node.fixed is None and node in built_in else node.fixed,
                isinstance(node, Writable) and bool(node.writes),
            )
            for node, rows in self.leaves.items()
            if isinstance(node, placeholder)
        }

    def _arrays(self) -> dict[str, Elements]:
        arrays = {}
        for node in self.terms:
            last = node.latest
            tensor = _tensor_under(self.terms[last])
            value = self.versions.get(last, None if tensor is None else self.tensors.get(tensor))
            if value is not None and (self.whole_around(node) in (None, node) or node in self.versions):
                references = self.rows.references(value)
                shape = self.terms[last].shape
                if shape == (1,) and isinstance(node, func_op) and not node.dims:
                    shape = ()  # a scalar operation on a full reduction
                if references.size == math.prod(shape):
                    arrays[self.run.path(node)] = Elements(
                        shape, compact(references), not isinstance(node, GroupNode)
                    )
        return arrays
