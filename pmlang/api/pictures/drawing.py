"""`pm.draw`: a diagram in Graphviz's language, and in the formats that Graphviz writes."""

from __future__ import annotations

import html
import shutil
import subprocess
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmlang.api.granularity import as_program, at_level
from pmlang.api.pictures.diagram import Box, Diagram, summarised
from pmlang.api.pictures.graph_diagram import graph_diagram
from pmlang.api.pictures.markup import printable
from pmlang.api.pictures.program_diagram import estimated_diagram, program_diagram
from pmlang.api.pictures.scalar_diagram import scalar_diagram
from pmlang.api.pictures.wording import shortened
from pmlang.errors import DeviceError, FileFormatError, GraphError, LimitError, PmlangError, UnsupportedError
from pmlang.files import PathLike, write_atomically
from pmlang.lang.node import Node
from pmlang.lang.printer import is_graph
from pmlang.passes.lowering import LoweredGraph
from pmlang.progress import working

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
