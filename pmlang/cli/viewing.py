"""The commands that store or print a model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pmlang as pm
from pmlang import proto
from pmlang.cli.models import open_model
from pmlang.cli.progress import working
from pmlang.cli.tables import format_table
from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.files import write_atomically
from pmlang.ir.printer import format_program
from pmlang.lang.node import Node
from pmlang.lang.printer import format_graph
from pmlang.passes.lowering import LoweredGraph, as_ordinary
from pmlang.passes.lowering.nodes import format_lowered

_SCALARS_ON_SCREEN = 1000


def convert(model: str, shape_options: Sequence[str], lower: bool, path: Path) -> None:
    if path.suffix.lower() != ".srdfg":
        raise FileFormatError(f"convert writes an .srdfg file, and {path} isn't named as one")
    with working(f"Converting {model}"):
        graph, shapes = open_model(model, shape_options)
        if lower:
            graph = _lowered(graph, shapes)
        elif shapes:
            graph = pm.NormalizeGraph(shapes | {"populate": False})(graph)
        proto.store(graph, path)
    print(f"Wrote {path}: {len(graph.nodes):,} nodes, {path.stat().st_size:,} bytes")


def show(model: str, shape_options: Sequence[str], level: str, as_json: bool, path: Path | None) -> None:
    if as_json and level not in ("graph", "ops"):
        raise UnsupportedError("--json prints the counts of --level ops")
    with working(f"Reading {model}"):
        graph, shapes = open_model(model, shape_options)
        if as_json or level == "ops":
            text = _counts(pm.op_report(graph, shapes), as_json)
        elif level == "program":
            ordinary, outputs = as_ordinary(graph)
            text = format_program(pm.to_program(ordinary, outputs, shapes=shapes).program)
        elif level == "scalar" or isinstance(graph, LoweredGraph):
            text = format_lowered(_lowered(graph, shapes), None if path else _SCALARS_ON_SCREEN)
        else:
            text = format_graph(pm.NormalizeGraph(shapes | {"populate": False})(graph) if shapes else graph)
    if path is None:
        print(text)
    else:
        write_atomically(path, text + "\n")
        print(f"Wrote {path}")


def _lowered(graph: Node, shapes: Mapping[str, Any]) -> LoweredGraph:
    return pm.Lower({})(pm.NormalizeGraph(shapes)(graph))


def _counts(report: Mapping[str, Mapping[str, int]], as_json: bool) -> str:
    if as_json:
        return json.dumps(report, indent=2)
    keys = list(dict.fromkeys(key for counts in report.values() for key in counts))
    rows = [[name, *(counts.get(key, "") for key in keys)] for name, counts in report.items()]
    totals = ["total", *(sum(counts.get(key, 0) for counts in report.values()) for key in keys)]
    return format_table(["layer", *keys], [*rows, totals])
