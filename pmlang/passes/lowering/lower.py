"""Lowering a graph with bound sizes to scalar dataflow, and showing that as a normalized graph's elements."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pmlang.errors import LimitError, UnknownNameError, UnsupportedError, advice
from pmlang.ir import Load, Program, Statement, Tensor
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import OPEN, Array
from pmlang.ir.guards import has_data_bounds, split_guard
from pmlang.ir.scalars import Elements, Variable, compact, element_stem
from pmlang.lang.binding import default_outputs, descendants
from pmlang.lang.expressions import HostObject, func_op, index, index_op, var_index
from pmlang.lang.functions import GroupNode
from pmlang.lang.loops import Variation, break_if
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.meaning.terms import Term
from pmlang.lang.node import Children, Node, path_in
from pmlang.lang.printer import is_graph
from pmlang.lang.structure import copy_graph, reachable, uncollected
from pmlang.lang.template import Template
from pmlang.lang.variables import Writable, placeholder, write
from pmlang.passes.lowering.expand import Expansion, Naming, estimate_rows
from pmlang.passes.lowering.graph import LoweredGraph, WholeNode, WholeOperand, WholeResult
from pmlang.passes.lowering.rows import Operand, RowBuilder
from pmlang.passes.size_binding import needing_sizes, unroll
from pmlang.reference.scalars import Values


def computes_an_array(node: Node) -> bool:
    if isinstance(node, func_op):
        return node.is_operator or node.op_name in ("identity", "getitem") or node.function is not None
    is_plumbing = isinstance(node, index | index_op | var_index | Template | break_if) or type(node) is Node
    return not is_plumbing and not (isinstance(node, HostObject) and not isinstance(node, placeholder))


def tensor_under(value: object) -> Tensor | None:
    """The tensor that a node's value is read from. A full reduction gives it one more axis."""
    return value.expr.tensor if isinstance(value, Term) and isinstance(value.expr, Load) else None


class OpenProgram:
    def __init__(self, graph: Node, members: Sequence[Node]) -> None:
        """`members` are all the nodes that the graph reaches."""
        self.graph, self.run = graph, Elaboration(graph, {}, compiling=True, assumed=OPEN)
        self.authors = self.run.builder.authors  # the node whose elaboration made each statement
        self.holders: dict[Tensor, Node] = {}  # the node whose value each tensor is
        self.terms: dict[Node, Term] = {}
        arrays = list(filter(computes_an_array, descendants(graph)))
        listed = set(map(id, arrays))
        # A pass may have removed a variable that is still used.
        self.nodes = [
            *(node for node in members if isinstance(node, placeholder) and id(node) not in listed),
            *arrays,
        ]
        self.program = self._elaborate()

    def _elaborate(self) -> Program:
        run, builder = self.run, self.run.builder
        for node in self.nodes:
            if isinstance(value := run.value(node), Term):
                if builder.inside(value) is TRUE:
                    self.terms[node] = value
            elif isinstance(node, placeholder) and isinstance(value, int | float | np.ndarray):
                self.terms[node] = builder.constant(value)
        for node, value in run.values.items():
            if (tensor := tensor_under(value)) is None or builder.inside(value) is not TRUE:
                continue
            if self.authors.get(tensor, run.origins.get(tensor)) is node:
                self.holders[tensor], self.terms[node] = node, value
        roots = {tensor.name: tensor for tensor in self.holders if tensor not in builder.guarded}
        return builder.program(self.graph.name, roots)


class Partition:
    """A program's statements, divided into those that become rows and those of nodes that stay whole."""

    def __init__(self, source: OpenProgram, whole_ops: Collection[str]) -> None:
        self._source, self._whole_ops = source, whole_ops
        self._around: dict[Node | None, Node | None] = {None: None, source.graph: None}
        self.expanded: list[Statement] = []
        kept: list[Statement] = []
        for statement in source.program.statements:
            (kept if self.whole_around(source.authors[statement.out]) else self.expanded).append(statement)
        self._held_whole = self._variables_that_whole_nodes_use(kept) if whole_ops else set()

    def whole_around(self, node: Node | None) -> Node | None:
        """The outermost node that is to stay whole, of those that hold this one or are it."""
        if not self._whole_ops:
            return None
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

    @cached_property
    def read_by_rows(self) -> set[Tensor | None]:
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


MAX_OPERATIONS = 100_000_000
# The elements of all a variable's versions, past which only the last and the named are kept as arrays.
# Otherwise n writes of one element each would take n² references.
MAX_VERSION_ELEMENTS = 1 << 22
_FEW_VERSIONS = 16  # which don't count, whatever their size


@uncollected()
def lower(graph: Node, whole_ops: Collection[str] = ()) -> LoweredGraph:
    """The lowered form of a normalized graph, which it unrolls and keeps. That must not change again."""
    with needing_sizes():
        _refuse_whole_in_loops(graph, whole_ops)
        members = reachable(graph)
        source = OpenProgram(graph, reachable(graph) if unroll(graph, members) else members)
    for statement in source.program.statements:
        if (statement.write or statement.body.can_fail) and has_data_bounds(split_guard(statement)[0]):
            message = "a bound that comes from data, or isn't affine, can't be lowered to scalars"
            raise UnsupportedError(message, statement.label.source)
    partition = Partition(source, whole_ops)
    _check_size(source, partition.expanded, counts_elements=not whole_ops)
    return _Lowering(source, partition).result()


def _refuse_whole_in_loops(graph: Node, whole_ops: Collection[str]) -> None:
    variation = Variation()
    for node in descendants(graph) if whole_ops else ():
        if isinstance(node, Template) and node.op_name in whole_ops and variation.of(node):
            raise UnsupportedError(f"'{node.name}' can't stay whole, since it is in a loop", node.source)


def _check_size(source: OpenProgram, statements: list[Statement], counts_elements: bool) -> None:
    counts: Counter[str] = Counter()
    for statement in statements:
        counts[statement.label.layer.op_name if statement.label.layer else ""] += estimate_rows(statement)
    elements = sum(term.size for node, term in source.terms.items() if isinstance(node, placeholder))
    if counts.total() + (elements if counts_elements else 0) > MAX_OPERATIONS:
        largest = [op for op, _ in counts.most_common(3) if op] or ["sum"]
        raise LimitError(
            f"lowering '{source.graph.name}' gives about {counts.total():,} operations on {elements:,}"
            f" elements, and the limit is {MAX_OPERATIONS:,} in all; use smaller sizes"
            + advice(f", or keep some templates whole by naming them, as in Lower({largest})", "")
        )


class _Lowering:
    def __init__(self, source: OpenProgram, partition: Partition) -> None:
        self.source, self.partition, self.path = source, partition, source.run.path
        self.rows = RowBuilder()
        self.tensors: dict[Tensor, Operand] = {
            t: Values(array) for t, array in source.program.constants.items()
        }
        self.leaves: dict[placeholder, Array] = {}
        self.versions: dict[Node, Array] = {}
        variables = [node for node in source.nodes if isinstance(node, Writable)]
        self.write_numbers = {
            version: k for variable in variables for k, version in enumerate(variable.writes)
        }

    @np.errstate(all="ignore")
    def result(self) -> LoweredGraph:
        graph, wholes = self.source.graph, []
        groups = self._statements_by_node()
        expiring = self._expiring(groups)
        for node, statements in groups:
            whole = self.partition.whole_around(node)
            if isinstance(node, placeholder):
                if whole is None:
                    self._declare(node)
            elif whole is node:
                wholes.append(self._keep(node, statements))
            else:
                for statement in statements:
                    self._expand(statement)
            for version in expiring.get(node, ()) if expiring else ():
                self.versions.pop(version, None)
                self.tensors.pop(self.source.terms[version].tensor, None)  # type: ignore[arg-type]
        table = self.rows.table(self._variables(), self._arrays())
        kwargs = {key: value for key, value in graph.kwargs.items() if key != "populated"}
        lowered = LoweredGraph(table, graph.name, graph.op_name, kwargs | {"outputs": default_outputs(graph)})
        lowered.origin, lowered.whole_nodes = graph, wholes
        return lowered

    def _statements_by_node(self) -> list[tuple[Node, list[Statement]]]:
        """Variables come where they were declared, and statements where they were made."""
        source = self.source
        groups: dict[int, tuple[Node, list[Statement]]]
        groups = {id(node): (node, []) for node in source.nodes if isinstance(node, placeholder)}
        made = dict(zip(map(id, source.run.values), itertools.count()))
        places = {key: made[key] for key in groups}
        for statement in source.program.statements:
            author = source.authors[statement.out]
            node = self.partition.whole_around(author) or author
            groups.setdefault(id(node), (node, []))[1].append(statement)
            places[id(node)] = made[id(author)]
        return [groups[key] for key in sorted(groups, key=places.__getitem__)]

    def _expiring(self, groups: list[tuple[Node, list[Statement]]]) -> dict[Node, list[Node]]:
        """The versions that won't be kept, by the last node that reads or replaces each."""
        terms, holders = self.source.terms, self.source.holders
        wasteful = {
            version
            for version in self.write_numbers
            if version in terms and not version.is_named and version is not version.variable.latest
            if terms[version].size * (version.variable.write_count - _FEW_VERSIONS) > MAX_VERSION_ELEMENTS
            if holders.get(terms[version].tensor) is version and not self.partition.whole_around(version)  # type: ignore[arg-type]
        }
        last_users: dict[Any, Node] = {}
        for node, statements in groups if wasteful else ():
            used = [holders.get(tensor) for statement in statements for tensor in statement.reads]
            replaced = node.args[2:] if isinstance(node, write) else ()
            last_users |= {version: node for version in (*used, *replaced) if version in wasteful}
        for node, term in terms.items() if wasteful else ():  # some node may have the same value
            if (holder := holders.get(tensor_under(term))) is not node:  # type: ignore[arg-type]
                last_users.pop(holder, None)
        expiring: dict[Node, list[Node]] = {}
        for version, node in last_users.items():
            expiring.setdefault(node, []).append(version)
        return expiring

    def _naming(self, node: Node) -> Naming:
        path = self.path(node)
        if isinstance(node, write):
            return Naming(path, element_stem(path, node.variable.name), str(self.write_numbers[node]))
        return Naming(path, element_stem(path, node.name))

    def _shape(self, variable: Node) -> tuple[int, ...]:
        """An output that was declared without a shape has that of what is written to it."""
        term = self.source.terms.get(variable.latest if variable.op_name in ("output", "temp") else variable)
        return () if term is None else term.shape

    def _declare(self, node: placeholder) -> None:
        term, shape, has_rows = self.source.terms.get(node), self._shape(node), self.partition.has_rows(node)
        name = replace(self._naming(node).segment(shape), firsts=range(math.prod(shape) if has_rows else 0))
        self.leaves[node] = self.rows.append(node.kind, [], name)
        if has_rows:
            self.versions[node] = self.leaves[node].reshape(shape)
            if term is not None and term.tensor is not None:
                self.tensors[term.tensor] = self.versions[node]

    def _expand(self, statement: Statement) -> None:
        out = statement.out
        node = self.source.holders.get(out)
        if node is None:
            naming = Naming(out.name, element_stem(out.name, out.name.rpartition("/")[2]))
        else:
            naming = self._naming(node)
        builder = self.source.run.builder
        expansion = Expansion(
            statement, naming, self.tensors, builder.known_types, self.rows, out in builder.ragged
        )
        if not isinstance(node, write):
            self.tensors[out] = expansion.result(builder.opcodes.get(out))
            return
        previous = self.versions.get(node.args[2])
        if previous is None or previous.size != out.size:
            previous = np.full(out.shape, -1, np.int32)
        self.tensors[out] = self.versions[node] = expansion.new_version(previous)

    def _keep(self, node: Node, statements: list[Statement]) -> WholeNode:
        read, made = self.partition.boundary(node, statements)
        position, results = self.rows.count, list(map(self._whole_result, made))
        return WholeNode(node, self.path(node), position, list(map(self._whole_operand, read)), results)

    def _whole_result(self, tensor: Tensor) -> WholeResult:
        holder, rows = self.source.holders[tensor], np.zeros(0, np.int32)
        if tensor in self.partition.read_by_rows:
            name = replace(self._naming(holder).segment(tensor.shape), firsts=range(tensor.size))
            rows = self.rows.append("result", [], name)
            self.tensors[tensor] = self.versions[holder] = rows.reshape(tensor.shape)
        return WholeResult(holder, self.path(holder), compact(rows))

    def _whole_operand(self, tensor: Tensor) -> WholeOperand:
        holder, value = self.source.holders[tensor], self.tensors.get(tensor)
        references = None if value is None else compact(self.rows.references(value))
        return WholeOperand(holder, self.path(holder), tensor.shape, references)

    def _variables(self) -> dict[str, Variable]:
        built_in = self.source.run.caller.values
        return {
            self.path(node): Variable(
                node.kind,
                self._shape(node),
                compact(rows),
                node.dtype,
                node.default,
                node.default if node.fixed is None and node in built_in else node.fixed,
                isinstance(node, Writable) and bool(node.writes),
            )
            for node, rows in self.leaves.items()
        }

    def _arrays(self) -> dict[str, Elements]:
        found = ((node, self._elements(node, term)) for node, term in self.source.terms.items())
        return {self.path(node): elements for node, elements in found if elements is not None}

    def _elements(self, node: Node, term: Term) -> Elements | None:
        """What fetching a node reads, unless it is held whole or hidden in a node that is."""
        term = term if (latest := node.latest) is node else self.source.terms[latest]
        tensor = tensor_under(term)
        value = self.versions.get(latest, None if tensor is None else self.tensors.get(tensor))
        if value is None or not (self.partition.whole_around(node) in (None, node) or node in self.versions):
            return None
        references, shape = self.rows.references(value), term.shape
        if shape == (1,) and isinstance(node, func_op) and not node.dims:
            shape = ()  # a scalar operation on a full reduction
        if references.size != math.prod(shape):
            return None
        return Elements(shape, compact(references), not isinstance(node, GroupNode))


MAX_ELEMENT_NODES = 2_000_000


class SharedLowering:
    """The lowering that one normalized graph's arrays share, made on first use."""

    def __init__(self, graph: Node) -> None:
        self.graph = graph

    @cached_property
    def lowered(self) -> LoweredGraph:
        return lower(copy_graph(self.graph))

    @cached_property
    def exist(self) -> bool:
        """A graph that runs Python on data, or has complex numbers, has no scalar form."""
        try:
            return self.lowered is not None
        except UnsupportedError:
            return False

    def prepare(self) -> None:
        """Get ready for a walk over every element."""
        if self.exist and (count := len(self.lowered.table)) > MAX_ELEMENT_NODES:
            raise LimitError(
                f"'{self.graph.name}' has {count:,} scalar children, and a pass visits at most"
                f" {MAX_ELEMENT_NODES:,}; give NormalizeGraph 'populate': False to leave them out"
            )

    def edited(self) -> LoweredGraph | None:
        """The lowered graph, if someone has changed what its nodes compute."""
        if "lowered" not in vars(self):
            return None
        self.lowered.pack()
        return self.lowered if self.lowered.kwargs.get("edited") else None


class ElementNodes(Children):
    """One array's elements, by their short names."""

    is_view = True

    def __init__(self, owner: Node, elements: SharedLowering) -> None:
        self._owner, self._elements = owner, elements

    @cached_property
    def _path(self) -> str:
        return path_in(self._elements.graph, self._owner)

    @cached_property
    def _rows(self) -> range:
        if not self._elements.exist:
            return range(0)
        owner, names = self._owner, self._elements.lowered.row_names
        if isinstance(owner, write):
            return names.rows_of(
                element_stem(self._path, owner.variable.name), str(owner.variable.writes.index(owner))
            )
        return names.rows_of(element_stem(self._path, owner.name))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return (self._elements.lowered.row_names.name(row)[len(self._path) + 1 :] for row in self._rows)

    def __contains__(self, name: object) -> bool:
        return bool(self._rows) and self._elements.lowered.row_names.row(f"{self._path}/{name}") in self._rows

    def __getitem__(self, name: str) -> Node:
        if name not in self:
            raise UnknownNameError.among(name, self, f"'{self._owner.name}' has no element")
        return self._elements.lowered.nodes[f"{self._path}/{name}"]

    def __setitem__(self, name: str, node: Node) -> None:
        self._elements.lowered.nodes[f"{self._path}/{name}"] = node

    def __delitem__(self, name: str) -> None:
        del self._elements.lowered.nodes[f"{self._path}/{name}"]

    def name_of(self, node: Node) -> str | None:
        return self._elements.lowered.nodes.name_of(node) if self._elements.exist else None


def attach_elements(graph: Node) -> SharedLowering | None:
    """Give each array of a normalized graph its scalar children, unless it was made without."""
    if not graph.kwargs.get("populated"):
        return None
    elements = SharedLowering(graph)
    for node in descendants(graph):
        if not is_graph(node):
            node._children = ElementNodes(node, elements)
    return elements
