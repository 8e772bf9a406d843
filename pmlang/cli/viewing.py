"""The commands that store or print a model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pmlang as pm
from pmlang import proto
from pmlang.api.granularity import as_graph, at_level
from pmlang.api.pictures.drawing import PICTURE_SUFFIXES, draw
from pmlang.cli.data import read_feeds
from pmlang.cli.models import open_model
from pmlang.cli.tables import format_table
from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.files import write_atomically
from pmlang.ir.printer import format_program
from pmlang.lang.node import Node
from pmlang.lang.printer import format_graph
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.nodes import format_lowered
from pmlang.progress import working

_SCALARS_ON_SCREEN = 1000


def convert(model: str, shape_options: Sequence[str], lower: bool, path: Path) -> None:
    if path.suffix.lower() != ".srdfg":
        raise FileFormatError(f"convert writes an .srdfg file, and {path} isn't named as one")
    with working(f"Converting {model}"):
        graph, shapes = open_model(model, shape_options)
        graph = as_graph(graph, shapes, lower)
        proto.store(graph, path)
    print(f"Wrote {path}: {len(graph.nodes):,} nodes, {path.stat().st_size:,} bytes")


def show(
    model: str,
    shape_options: Sequence[str],
    inputs: Sequence[str],
    level: str,
    as_json: bool,
    path: Path | None,
) -> None:
    if as_json and level not in ("graph", "ops"):
        raise UnsupportedError("--json prints the counts of --level ops")
    is_counts, suffix = as_json or level == "ops", path.suffix.lower() if path else ""
    suffixes = (".json",) if as_json else () if is_counts else PICTURE_SUFFIXES
    if suffix and suffix not in (*suffixes, ".txt"):
        raise FileFormatError(f"{path} should end in {' or '.join([*suffixes, '.txt'])}")
    with working(f"Reading {model}"):
        graph, shapes = open_model(model, shape_options)
        shapes = read_feeds(graph, inputs) | shapes
        if path is not None and suffix in PICTURE_SUFFIXES:
            (drawing := draw(graph, level, shapes)).save(path)
            text = f"{drawing.note}\nWrote {path}".strip()
        else:
            limit = None if path else _SCALARS_ON_SCREEN
            text = (
                _counts(pm.op_report(graph, shapes), as_json)
                if is_counts
                else _listing(graph, shapes, level, limit)
            )
            if path is not None:
                write_atomically(path, text + "\n")
                text = f"Wrote {path}"
    print(text)


def _listing(graph: Node, shapes: Mapping[str, Any], level: str, scalars: int | None) -> str:
    shown = at_level(graph, level, shapes)
    if isinstance(shown, LoweredGraph):
        return format_lowered(shown, scalars)
    return format_graph(shown) if isinstance(shown, Node) else format_program(shown)


def _counts(report: Mapping[str, Mapping[str, int]], as_json: bool) -> str:
    if as_json:
        return json.dumps(report, indent=2)
    keys = list(dict.fromkeys(key for counts in report.values() for key in counts))
    rows = [[name, *(counts.get(key, "") for key in keys)] for name, counts in report.items()]
    totals = ["total", *(sum(counts.get(key, 0) for counts in report.values()) for key in keys)]
    return format_table(["layer", *keys], [*rows, totals])
