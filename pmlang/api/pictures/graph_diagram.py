"""The diagram of a graph, as it was written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from pmlang.api.pictures.diagram import (
    Box,
    Diagram,
    format_shape,
    variable_kind,
    without_unread,
)
from pmlang.api.pictures.wording import counted, shortened
from pmlang.lang.binding import default_outputs, descendants
from pmlang.lang.expressions import index, index_op
from pmlang.lang.loops import loop_end
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.printer import format_line, has_line
from pmlang.lang.template import Template
from pmlang.lang.variables import placeholder, state, write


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
            details = [format_shape(node.dims)]
            builder.boxes.append(Box("output", node.name, details, builder.sources([node.latest])))
    variables = {
        at for node, at in builder.places.items() if isinstance(node, placeholder) and node.graph is graph
    }
    unused = (builder.scalars | variables) - {builder.places.get(node) for node in results}
    return Diagram(graph.name, without_unread(builder.boxes, unused))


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
            read = (node for inner in made for node in nodes_in(inner.args) if node not in inside)
            details = [f"a graph of {counted(len(made), 'node')}"]
            box = Box("layer", node.name, details, self.sources(read), counts=Counter(graph=1))
        else:
            operands = nodes_in([node.args, node.kwargs])
            if isinstance(node, write) and isinstance(node.args[2], placeholder):
                operands = nodes_in(node.args[:2])
            reads, counts = self.sources(operands), Counter([node.op_name])
            box = Box("operation", format_line(node), reads=reads, counts=counts, name=node.name)
            if not node.dims and not isinstance(node, write | loop_end):
                self.scalars.add(len(self.boxes))
        for member in (node, *made):
            self.places[member] = len(self.boxes)
            if isinstance(member, write):
                self._versions[member.variable] = member
        self.boxes.append(box)

    def _template(self, node: Template) -> Box:
        """Weights are named inside the box of the layer that reads them."""
        operands = dict.fromkeys(nodes_in([node.args, node.kwargs]))
        weights = [
            operand
            for operand in operands
            if isinstance(operand, state) and not operand.writes and operand.dims
        ]
        fresh = [
            output
            for output in node.outputs
            if output not in self._versions and not isinstance(output, state)
        ]
        hidden = {*weights, *fresh}
        reads = self.sources(
            self._versions.get(operand, operand) for operand in operands if operand not in hidden
        )
        details = [f"{shortened(output.name, 40)} {format_shape(output.dims)}" for output in node.outputs[:3]]
        details += (
            [f"weights {' '.join(format_shape(weight.dims) for weight in weights[:4])}"] if weights else []
        )
        return Box("layer", node.op_name, details, reads, counts=Counter([node.op_name]), name=node.name)

    def sources(self, operands: Iterable[Node]) -> list[int]:
        """The boxes that some nodes come from. A variable gets its box when it is first read."""
        pending = list(dict.fromkeys(operands))
        seen, found = set(pending), set()
        for node in pending:
            if isinstance(node, placeholder) and node not in self.places:
                self.places[node] = len(self.boxes)
                self.boxes.append(Box(variable_kind(node.kind), node.name, [format_shape(node.dims)]))
            if node in self.places:
                found.add(self.places[node])
            elif not isinstance(node, index):
                unseen = [operand for operand in dict.fromkeys(nodes_in(node.args)) if operand not in seen]
                pending += unseen
                seen.update(unseen)
        return sorted(found)
