"""`pm.draw`: the boxes and arrows of a graph, a Program or scalars, summarised if need be, for Graphviz."""

from __future__ import annotations

import html
import re
import shutil
import subprocess
import textwrap
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pmlang.api.granularity import as_program, at_level
from pmlang.api.pictures.wording import counted, printable, shortened
from pmlang.errors import DeviceError, FileFormatError, GraphError, LimitError, PmlangError, UnsupportedError
from pmlang.files import PathLike, write_atomically
from pmlang.ir import Program, Role, Statement, Tensor
from pmlang.ir.counting import count_points, executions
from pmlang.ir.dtypes import Array
from pmlang.ir.primitives import PRIMITIVES
from pmlang.ir.printer import format_step
from pmlang.ir.program import Step
from pmlang.ir.scalars import ARITIES, LEAVES, OPCODES, Scalars, array_of
from pmlang.ir.traverse import loads
from pmlang.lang.binding import default_outputs, descendants
from pmlang.lang.expressions import index, index_op
from pmlang.lang.loops import loop_end
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.printer import format_line, has_line, is_graph
from pmlang.lang.template import Template
from pmlang.lang.variables import placeholder, state, write
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.expand import estimate_rows
from pmlang.progress import working

MAX_BOXES = 300
# Graphviz takes time by the levels that arrows cross, so a few long ones cost as much as many short ones.
_MAX_CROSSED_LEVELS = 4000
_MAX_PARTS = 48
VARIABLE_KINDS = ("input", "state", "parameter", "output")

_ROLES = {Role.DATA: "input", Role.STATE: "state", Role.WEIGHT: "state", Role.SCALAR: "parameter"}

PICTURE_SUFFIXES = (".svg", ".png", ".pdf", ".dot")
_LAYOUT_SECONDS = 60
_LINE, _MAX_TEXT = 64, 250
_FONT = "Helvetica"
_COLOURS = {  # the fill and the outline
    "input": ("#e3f5ef", "#1d9a7c"),
    "state": ("#fdf1dc", "#e09422"),
    "parameter": ("#f4f6f9", "#b4bdca"),
    "output": ("#efe8fb", "#8b5cd6"),
    "operation": ("#ffffff", "#8793a3"),
    "layer": ("#e6effd", "#2f6fdb"),
    "summary": ("#e6effd", "#2f6fdb"),
}


@dataclass
class Box:
    kind: str  # one of VARIABLE_KINDS, "operation", "layer" or "summary"
    title: str
    details: Sequence[str] = ()
    reads: Iterable[int] = ()  # positions of boxes
    group: str = ""  # boxes of one group are the first to be merged
    counts: Counter[str] = field(default_factory=Counter)  # of what it stands for
    name: str = ""  # for a summary, if not the title


@dataclass
class Diagram:
    """Its boxes mostly come after those that they read."""

    title: str
    boxes: list[Box]
    note: str = ""

    def is_drawable(self) -> bool:
        if len(self.boxes) > MAX_BOXES:
            return False
        levels = [0] * len(self.boxes)
        for at, box in enumerate(self.boxes):
            levels[at] = 1 + max((levels[tensor] for tensor in box.reads), default=0)
        arrows = [(source, at) for at, box in enumerate(self.boxes) for source in box.reads]
        for source, at in sorted(arrows, key=lambda arrow: -levels[arrow[1]]):
            if not self.boxes[source].reads:  # it is drawn just above its first reader
                levels[source] = levels[at] - 1
        return sum(abs(levels[at] - levels[source]) for source, at in arrows) <= _MAX_CROSSED_LEVELS


def format_shape(dims: Sequence[Any]) -> str:
    sizes = [shortened(size.name, 20) if isinstance(size, Node) else str(size) for size in dims]
    return f"[{', '.join(sizes)}]" if sizes else ""


def variable_kind(kind: str) -> str:
    return kind if kind in VARIABLE_KINDS else "state" if kind == "temp" else "input"


def without_unread(boxes: Sequence[Box], optional: set[int]) -> list[Box]:
    """Leave out each optional box that no remaining one reads."""
    needed: set[int] = set()
    for at, box in reversed(list(enumerate(boxes))):
        if at in needed or at not in optional:
            needed |= {at, *box.reads}
    places = {old: new for new, old in enumerate(sorted(needed))}
    return [replace(boxes[at], reads=[places[tensor] for tensor in boxes[at].reads]) for at in places]


def summarised(diagram: Diagram) -> Diagram:
    """As it is if it can be drawn; else with a box for each group; else for each run of neighbours."""
    if diagram.is_drawable():
        return diagram
    boxes, note = diagram.boxes, "Too large to draw in full: each box stands for "
    if any(box.group for box in boxes):
        diagram = replace(diagram, boxes=by_group(boxes), note=note + "a layer or a variable.")
    boxes, parts = diagram.boxes, _MAX_PARTS
    while not diagram.is_drawable():
        computing = [at for at, box in enumerate(boxes) if box.kind not in VARIABLE_KINDS]
        keys: list[Hashable] = [box.kind for box in boxes]
        for position, at in enumerate(computing):
            keys[at] = position * parts // len(computing)
        diagram = replace(diagram, boxes=_merged(boxes, keys), note=note + "a run of steps.")
        parts //= 2
    return diagram


def by_group(boxes: Sequence[Box]) -> list[Box]:
    return _merged(boxes, [box.group or at for at, box in enumerate(boxes)])


def tally(counts: Counter[str], most: int = 4) -> str:
    listed = [f"{count:,} {name}" for name, count in counts.most_common(most)]
    return ", ".join(listed + ["…"] * (len(counts) > most))


def _merged(boxes: Sequence[Box], keys: Sequence[Hashable]) -> list[Box]:
    members: dict[Hashable, list[Box]] = {}
    for box, key in zip(boxes, keys):
        members.setdefault(key, []).append(box)
    places = {key: at for at, key in enumerate(members)}
    merged = []
    for at, group in enumerate(members.values()):
        reads = sorted({places[keys[source]] for box in group for source in box.reads} - {at})
        merged.append(replace(group[0] if len(group) == 1 else _summary(group), reads=reads))
    return merged


def _name(box: Box) -> str:
    return box.group or box.name or box.title


def _summary(boxes: Sequence[Box]) -> Box:
    first, last = boxes[0], boxes[-1]
    counts: Counter[str] = Counter()
    for box in boxes:
        counts.update(box.counts)
    if first.kind in VARIABLE_KINDS and not first.group:
        return Box(first.kind, counted(len(boxes), first.kind), [f"{first.title} … {last.title}"])
    is_one_group = first.group and first.group == last.group
    title = first.group if is_one_group else f"{_name(first)} … {_name(last)}"
    return Box("summary", title, [tally(counts)], group=first.group if is_one_group else "", counts=counts)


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


def program_diagram(program: Program) -> Diagram:
    """A box for each statement, and for each Loop's start and end. Weights have none."""
    inputs = {tensor: role for tensor, role in program.inputs.items() if role is not Role.WEIGHT}
    boxes = [Box(_ROLES[role], tensor.name, [format_shape(tensor.shape)]) for tensor, role in inputs.items()]
    places = {tensor: at for at, tensor in enumerate(inputs)}

    def add(
        step: Step, text: str, operation: str, reads: Iterable[Tensor], results: Iterable[Tensor]
    ) -> None:
        # The printer sets the ranges and the shared parts off with two spaces.
        title, *details = re.split(r"\s{2,}", text)[:4]
        sources = [places[tensor] for tensor in reads if tensor in places]
        layer = step.label.layer.name if step.label.layer else ""
        places.update(dict.fromkeys(results, len(boxes)))
        boxes.append(
            Box("operation", title, details, sources, layer, Counter([operation]), step.results[0].name)
        )

    def add_all(steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Statement):
                add(step, format_step(step), _operation(step), step.reads, step.results)
                continue
            initials, currents, _, _ = zip(*step.carried)
            head = format_step(replace(step, carried=(), body=(), exit=None))
            add(step, head, "loop", [*(load.tensor for load in loads(step.trips)), *initials], currents)
            add_all(step.body)
            add(step, f"end {head.split()[1]}", "loop_end", step.trip_results, step.results)

    add_all(program.steps)
    for name, tensor in program.outputs.items():
        boxes.append(
            Box("output", name, [format_shape(tensor.shape)], [places[tensor]] if tensor in places else [])
        )
    return Diagram(program.name, boxes)


def estimated_diagram(program: Program) -> Diagram:
    """For a graph that is too large to lower: a box for each layer, with about how many scalars it has."""
    statements = list(executions(program.steps))
    counts = [estimate_rows(statement) * count_points(loops) for statement, loops in statements]
    boxes = program_diagram(program).boxes
    plain = (box for box in boxes if box.kind == "operation" and not {"loop", "loop_end"} & box.counts.keys())
    for box, (statement, _), count in zip(plain, statements, counts):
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
        diagram = Diagram(title, without_unread(_row_boxes(graph), leaves))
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
        reads = [reference for reference in references if reference >= 0]
        if opcode in LEAVES:
            boxes.append(Box(variable_kind(opcode), title))
            continue
        texts = ["·" if reference >= 0 else f"{table.constant(reference):.6g}" for reference in references]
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
        places.setdefault((array_of(segment.stem) or segment.stem, segment.suffix != ""), len(places))
        for segment in table.segments
    ]
    owner = np.repeat(np.array(owners, np.int32), [len(segment) for segment in table.segments])
    counts: list[Counter[str]] = [Counter() for _ in places]
    for (at, code), count in _pairs(owner, table.opcodes).items():
        counts[at][OPCODES[code].op_name] += count
    boxes = []
    for (name, _), opcodes, reads in zip(places, counts, _array_reads(table, owner, len(places))):
        first = next(iter(opcodes), "write")
        if len(opcodes) == 1 and first in LEAVES:
            boxes.append(Box(variable_kind(first), name, [counted(opcodes.total(), "value")]))
        else:
            boxes.append(Box("summary", name, [tally(opcodes)], reads, name.partition("/")[0], opcodes))
    for whole in graph.whole_nodes:
        read = [
            int(owner[operand[0]])
            for *_, operand in whole.operands
            if operand is not None and len(operand) and operand[0] >= 0
        ]
        for *_, rows in whole.results:
            for row in rows[:1]:
                boxes[owner[row]].reads = [*boxes[owner[row]].reads, len(boxes)]
        boxes.append(Box("layer", whole.node.op_name, [f"{whole.name}, kept whole"], read))
    return without_unread(boxes, {at for at, box in enumerate(boxes) if box.kind in VARIABLE_KINDS})


def _array_reads(table: Scalars, owner: Array, count: int) -> list[list[int]]:
    reads: list[set[int]] = [set() for _ in range(count)]
    # A write's second operand is the version that it replaces.
    arities = np.where([opcode.op_name == "write" for opcode in OPCODES], np.minimum(ARITIES, 1), ARITIES)
    for position, operands in enumerate(table.operands):
        is_read = (operands >= 0) & (arities[table.opcodes] > position)
        for reader, source in _pairs(owner[is_read], owner[operands[is_read]]):
            reads[reader].add(source)
    return [sorted(sources - {at}) for at, sources in enumerate(reads)]


def _pairs(first: Array, second: Array) -> Counter[tuple[int, int]]:
    """How often each pair occurs. Neighbours are mostly equal, so runs are counted before any sorting."""
    if not len(first):
        return Counter()
    starts = np.flatnonzero(np.append(True, (first[1:] != first[:-1]) | (second[1:] != second[:-1])))
    keys, groups = np.unique(first[starts].astype(np.int64) << 32 | second[starts], return_inverse=True)
    counts = np.bincount(groups, np.diff(starts, append=len(first))).astype(np.int64)
    return Counter({divmod(key, 1 << 32): count for key, count in zip(keys.tolist(), counts.tolist())})


@dataclass(frozen=True, repr=False)
class Drawing:
    dot: str
    note: str  # how it is summarised, if it is

    def __repr__(self) -> str:
        return self.dot

    def save(self, path: PathLike) -> None:
        suffix = Path(path).suffix.lower()
        if suffix not in PICTURE_SUFFIXES:
            raise FileFormatError(f"a picture is one of {', '.join(PICTURE_SUFFIXES)}, and {path} is none")
        write_atomically(path, self.dot if suffix == ".dot" else self._render(suffix[1:]))

    @working("Laying the drawing out")
    def _render(self, kind: str) -> bytes:
        if (program := shutil.which("dot")) is None:
            raise UnsupportedError(
                f"drawing an .{kind} file needs Graphviz's `dot`, which isn't on the PATH. Install Graphviz"
                " (apt install graphviz, or brew install graphviz), or write a .dot file"
            )
        try:
            ended = subprocess.run(
                [program, f"-T{kind}"], input=self.dot.encode(), capture_output=True, timeout=_LAYOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise DeviceError(f"Graphviz didn't finish in {_LAYOUT_SECONDS} s; write a .dot file") from None
        if ended.returncode:
            raise DeviceError(f"Graphviz failed: {ended.stderr.decode(errors='replace').strip()}")
        return ended.stdout

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        try:
            return {"image/svg+xml": self._render("svg").decode()}
        except PmlangError:
            return {}


@working("Drawing")
def draw(graph: Node, level: str = "graph", shapes: Mapping[str, Any] | None = None) -> Drawing:
    """A graph as it was written, as a "program" of statements, or as "scalar" operations."""
    if not isinstance(graph, Node):
        raise GraphError(f"draw takes a graph, not {type(graph).__name__}")
    diagram = summarised(_diagram(graph, level, shapes or {}))
    return Drawing(_as_dot(diagram), diagram.note)


def _diagram(graph: Node, level: str, shapes: Mapping[str, Any]) -> Diagram:
    try:
        shown = at_level(graph, level, shapes)
    except LimitError:
        if level != "scalar":
            raise
        return estimated_diagram(as_program(graph, shapes))
    if isinstance(shown, LoweredGraph):
        return scalar_diagram(shown)
    return graph_diagram(shown) if isinstance(shown, Node) else program_diagram(shown)


def notebook_picture(node: Node) -> dict[str, str]:
    """What a notebook shows for a graph. For any other node, or without Graphviz, there is nothing."""
    is_drawn = isinstance(node, LoweredGraph) or (is_graph(node) and node.graph is None)
    return draw(node)._repr_mimebundle_() if is_drawn and len(node.nodes) else {}


def _as_dot(diagram: Diagram) -> str:
    lines = [
        "digraph {",
        f'graph [label=<{_label(diagram.title, [diagram.note], 15)}> labelloc=t fontname="{_FONT}"'
        ' fontsize=15 pad=0.2 nodesep=0.22 ranksep=0.3 tooltip=" "]',
        f'node [shape=box style="rounded,filled" fontname="{_FONT}" fontsize=11 fontcolor="#1b2430"'
        ' height=0.3 width=0.4 margin="0.12,0.05"]',
        'edge [color="#8793a3" arrowsize=0.6]',
    ]
    lines += [_box(at, box) for at, box in enumerate(diagram.boxes)]
    lines += [f"{source} -> {at}" for at, box in enumerate(diagram.boxes) for source in box.reads]
    return "\n  ".join(lines) + "\n}\n"


def _box(number: int, box: Box) -> str:
    fill, outline = _COLOURS[box.kind]
    border = " peripheries=2" if box.kind == "summary" else ""
    label = _label(box.title, box.details, 11)
    return f'{number} [label=<{label}> fillcolor="{fill}" color="{outline}"{border}]'


def _label(title: str, details: Sequence[str], size: int) -> str:
    small = [
        f'<font point-size="{size - 2}" color="#5d6877">{_text(detail)}</font>'
        for detail in details
        if detail.strip()
    ]
    return "<br/>".join([_text(title), *small])


def _text(text: str) -> str:
    """Graphviz reads its own escapes, such as \\N, even in a label that is markup."""
    lines = textwrap.wrap(printable(shortened(text, _MAX_TEXT)), _LINE) or [" "]
    return "<br/>".join(html.escape(line, quote=False).replace("\\", "\\\\") for line in lines)
