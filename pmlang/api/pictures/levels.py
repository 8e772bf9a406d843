"""The diagram of each granularity."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.api.pictures.diagram import MAX_BOXES, VARIABLE_KINDS, Box, Diagram, by_group, tally
from pmlang.api.pictures.markup import counted, shortened
from pmlang.ir import Program, Role, Statement
from pmlang.ir.primitives import PRIMITIVES
from pmlang.ir.printer import format_statement
from pmlang.ir.scalar_names import array_of
from pmlang.ir.scalars import ARITIES, LEAVES, OPCODES, Scalars
from pmlang.lang.binding import default_outputs, descendants
from pmlang.lang.expressions import index, index_op
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.printer import format_line, has_line
from pmlang.lang.template import Template
from pmlang.lang.variables import placeholder, state, write
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.expand import estimate_rows

_ROLES = {Role.DATA: "input", Role.STATE: "state", Role.WEIGHT: "state", Role.SCALAR: "parameter"}


def _sizes(dims: Sequence[Any]) -> str:
    sizes = [shortened(size.name, 20) if isinstance(size, Node) else str(size) for size in dims]
    return f"[{', '.join(sizes)}]" if sizes else ""


def _variable_kind(kind: str) -> str:
    return kind if kind in VARIABLE_KINDS else "state" if kind == "temp" else "input"


def graph_diagram(graph: Node) -> Diagram:
    """As it was written: a box for each template, named step and write. Sizes and indices have none."""
    builder = _GraphBoxes()
    listed = [node for node in graph.nodes.values() if has_line(node, graph)]
    for node in listed:
        if not isinstance(node, placeholder | index | index_op):
            builder.add(node)
    results = [graph.nodes[name] for name in default_outputs(graph) if name in graph.nodes]
    for node in results:
        if isinstance(node, placeholder):
            details = [_sizes(node.dims)]
            builder.boxes.append(Box("output", node.name, details, builder.sources([node.latest])))
    variables = {
        at for node, at in builder.places.items() if isinstance(node, placeholder) and node.graph is graph
    }
    unused = (builder.scalars | variables) - {builder.places.get(node) for node in results}
    return Diagram(graph.name, _without_unread(builder.boxes, unused))


class _GraphBoxes:
    def __init__(self) -> None:
        self.boxes: list[Box] = []
        self.places: dict[Node, int] = {}
        self.scalars: set[int] = set()  # they may turn out to be sizes, which no box reads
        self._versions: dict[Node, Node] = {}  # the latest write to each variable so far

    def add(self, node: Node) -> None:
        made: Sequence[Node] = ()
        if isinstance(node, Template):
            box, made = self._template(node), node.results
        elif type(node) is Node:
            made = list(descendants(node))
            inside = set(made)
            read = (each for inner in made for each in nodes_in(inner.args) if each not in inside)
            details = [f"a graph of {counted(len(made), 'node')}"]
            box = Box("layer", node.name, details, self.sources(read), counts=Counter(graph=1))
        else:
            operands = nodes_in([node.args, node.kwargs])
            if isinstance(node, write) and isinstance(node.args[2], placeholder):
                operands = nodes_in(node.args[:2])
            box = Box(
                "operation",
                format_line(node),
                (),
                self.sources(operands),
                counts=Counter([node.op_name]),
                name=node.name,
            )
            if not node.dims and not isinstance(node, write):
                self.scalars.add(len(self.boxes))
        for each in (node, *made):
            self.places[each] = len(self.boxes)
            if isinstance(each, write):
                self._versions[each.variable] = each
        self.boxes.append(box)

    def _template(self, node: Template) -> Box:
        """Weights are named inside the box of the layer that reads them."""
        operands = dict.fromkeys(nodes_in([node.args, node.kwargs]))
        weights = [each for each in operands if isinstance(each, state) and not each.writes and each.dims]
        fresh = [each for each in node.outputs if each not in self._versions and not isinstance(each, state)]
        hidden = {*weights, *fresh}
        reads = self.sources(self._versions.get(each, each) for each in operands if each not in hidden)
        details = [f"{shortened(each.name, 40)} {_sizes(each.dims)}" for each in node.outputs[:3]]
        details += [f"weights {' '.join(_sizes(each.dims) for each in weights[:4])}"] if weights else []
        return Box("layer", node.op_name, details, reads, counts=Counter([node.op_name]), name=node.name)

    def sources(self, operands: Iterable[Node]) -> list[int]:
        """The boxes that some nodes come from. A variable gets its box when it is first read."""
        pending = list(dict.fromkeys(operands))
        seen, found = set(pending), set()
        for node in pending:
            if isinstance(node, placeholder) and node not in self.places:
                self.places[node] = len(self.boxes)
                self.boxes.append(Box(_variable_kind(node.kind), node.name, [_sizes(node.dims)]))
            if node in self.places:
                found.add(self.places[node])
            elif not isinstance(node, index):
                unseen = [each for each in dict.fromkeys(nodes_in(node.args)) if each not in seen]
                pending += unseen
                seen.update(unseen)
        return sorted(found)


def _without_unread(boxes: Sequence[Box], optional: set[int]) -> list[Box]:
    """Leave out each optional box that no remaining one reads."""
    needed: set[int] = set()
    for at, box in reversed(list(enumerate(boxes))):
        if at in needed or at not in optional:
            needed |= {at, *box.reads}
    places = {old: new for new, old in enumerate(sorted(needed))}
    return [replace(boxes[at], reads=[places[each] for each in boxes[at].reads]) for at in places]


def program_diagram(program: Program) -> Diagram:
    """A box for each statement. Weights appear only in the statements that read them."""
    inputs = {tensor: role for tensor, role in program.inputs.items() if role is not Role.WEIGHT}
    boxes = [Box(_ROLES[role], tensor.name, [_sizes(tensor.shape)]) for tensor, role in inputs.items()]
    places = {tensor: at for at, tensor in enumerate([*inputs, *program.producers])}
    for statement in program.statements:
        # The printer sets the ranges and the shared parts off with two spaces.
        title, *details = re.split(r"\s{2,}", format_statement(statement))[:4]
        reads = [places[tensor] for tensor in statement.reads if tensor in places]
        layer = statement.label.layer.name if statement.label.layer else ""
        counts = Counter([_operation(statement)])
        boxes.append(Box("operation", title, details, reads, layer, counts, statement.out.name))
    for name, tensor in program.outputs.items():
        boxes.append(
            Box("output", name, [_sizes(tensor.shape)], [places[tensor]] if tensor in places else [])
        )
    return Diagram(program.name, boxes)


def estimated_diagram(program: Program) -> Diagram:
    """For a graph that is too large to lower: a box for each layer, with about how many scalars it has."""
    counts = [estimate_rows(statement) for statement in program.statements]
    boxes = program_diagram(program).boxes
    for box, statement, count in zip((b for b in boxes if b.kind == "operation"), program.statements, counts):
        box.title, box.counts = statement.out.name, +Counter({_operation(statement): count})
        box.details = [tally(box.counts)]
    title = f"{program.name}: about {counted(sum(counts), 'operation')}"
    return Diagram(title, by_group(boxes), "Too large to lower: each box stands for a layer.")


def _operation(statement: Statement) -> str:
    return getattr(statement.body, "op", "copy")


def scalar_diagram(graph: LoweredGraph) -> Diagram:
    """A box for each scalar or, where there are too many, for each array."""
    table = graph.table
    title = f"{graph.name}: {counted(table.operation_count, 'operation')}"
    if len(table) <= MAX_BOXES and not graph.wholes:
        leaves = set(np.flatnonzero(table.opcodes < len(LEAVES)).tolist())
        diagram = Diagram(title, _without_unread(_row_boxes(graph), leaves))
        if diagram.is_drawable():
            return diagram
    return Diagram(title, _array_boxes(graph), "Too large to draw in full: each box stands for an array.")


def _row_boxes(graph: LoweredGraph) -> list[Box]:
    table, boxes = graph.table, []
    for name, code, operands in zip(graph.row_names, table.opcodes.tolist(), table.operands.T.tolist()):
        opcode, arity, op = OPCODES[code]
        stem, bracket, rest = name.rpartition("(")
        title = (array_of(stem) or stem) + bracket + rest.replace(",)", ")")
        references = operands[: 1 if op in ("write", "cast") else arity]
        reads = [each for each in references if each >= 0]
        if opcode in LEAVES:
            boxes.append(Box(_variable_kind(opcode), title))
            continue
        texts = ["·" if each >= 0 else f"{table.constant(each):.6g}" for each in references]
        if op == "write":
            boxes.append(Box("output", title, [] if reads else [f"= {texts[0]}"], reads))
            continue
        symbol = PRIMITIVES[op].symbol if op in PRIMITIVES and arity == 2 else ""
        spelled = f" {symbol} ".join(texts) if symbol else f"{op}({', '.join(texts)})"
        boxes.append(Box("operation", spelled if len(reads) < len(texts) else symbol or op, [title], reads))
    return boxes


def _array_boxes(graph: LoweredGraph) -> list[Box]:
    table = graph.table
    places: dict[tuple[str, bool], int] = {}
    owners = [
        places.setdefault((array_of(each.stem) or each.stem, each.suffix != ""), len(places))
        for each in table.segments
    ]
    owner = np.repeat(np.array(owners, np.int32), [len(each) for each in table.segments])
    counts: list[Counter[str]] = [Counter() for _ in places]
    for (at, code), count in _pairs(owner, table.opcodes).items():
        counts[at][OPCODES[code].op_name] += count
    boxes = []
    for (name, _), own, reads in zip(places, counts, _array_reads(table, owner, len(places))):
        first = next(iter(own), "write")
        if len(own) == 1 and first in LEAVES:
            boxes.append(Box(_variable_kind(first), name, [counted(own.total(), "value")]))
        else:
            boxes.append(Box("summary", name, [tally(own)], reads, name.partition("/")[0], own))
    for whole in graph.whole_nodes:
        read = [
            int(owner[each[0]])
            for *_, each in whole.operands
            if each is not None and len(each) and each[0] >= 0
        ]
        for *_, rows in whole.results:
            for row in rows[:1]:
                boxes[owner[row]].reads = [*boxes[owner[row]].reads, len(boxes)]
        boxes.append(Box("layer", whole.node.op_name, [f"{whole.name}, kept whole"], read))
    return _without_unread(boxes, {at for at, box in enumerate(boxes) if box.kind in VARIABLE_KINDS})


def _array_reads(table: Scalars, owner: Any, count: int) -> list[list[int]]:
    reads: list[set[int]] = [set() for _ in range(count)]
    # A write's second operand is the version that it replaces.
    arities = np.where([each.op_name == "write" for each in OPCODES], np.minimum(ARITIES, 1), ARITIES)
    for position, operands in enumerate(table.operands):
        is_read = (operands >= 0) & (arities[table.opcodes] > position)
        for reader, source in _pairs(owner[is_read], owner[operands[is_read]]):
            reads[reader].add(source)
    return [sorted(own - {at}) for at, own in enumerate(reads)]


def _pairs(first: Any, second: Any) -> Counter[tuple[int, int]]:
    """How often each pair occurs. Neighbours are mostly equal, so runs are counted before any sorting."""
    if not len(first):
        return Counter()
    starts = np.flatnonzero(np.append(True, (first[1:] != first[:-1]) | (second[1:] != second[:-1])))
    keys, groups = np.unique(first[starts].astype(np.int64) << 32 | second[starts], return_inverse=True)
    counts = np.bincount(groups, np.diff(starts, append=len(first))).astype(np.int64)
    return Counter({divmod(key, 1 << 32): count for key, count in zip(keys.tolist(), counts.tolist())})
