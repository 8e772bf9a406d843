"""The commands that run, time, store or print a model."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pmlang as pm
from pmlang import proto
from pmlang.api.granularity import as_graph, as_program, at_level
from pmlang.api.pictures.drawing import PICTURE_SUFFIXES, draw
from pmlang.backends.planning.plan import format_nests
from pmlang.cli.arrays import check_results_path, report_results
from pmlang.cli.models import open_model, random_feeds
from pmlang.cli.options import ModelOptions
from pmlang.cli.tables import format_counts
from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.files import write_atomically
from pmlang.ir.printer import format_program
from pmlang.lang.node import Node
from pmlang.lang.printer import format_graph
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.graph import format_lowered
from pmlang.progress import working

_SECONDS_TO_TIME = 1.0


def run(
    model: ModelOptions, fetches: Sequence[str] | None, target: str, dtype: str | None, path: Path | None
) -> None:
    check_results_path(path)
    with working(f"Running {model.name}"):
        graph, shapes, feeds, _ = open_model(model)
        results = pm.compile(graph, fetches or None, target, shapes, dtype)(feeds)
    print(report_results(results, path))


def write_kernels(model: ModelOptions, target: str, path: Path) -> None:
    with working(f"Compiling {model.name}"):
        graph, shapes, feeds, _ = open_model(model)
        executable = pm.compile(graph, target=target, shapes=shapes)
        if feeds:
            executable(feeds | random_feeds(graph, feeds, shapes))
        # The slices of a long kernel are one object, and have one source.
        kernels = {id(kernel): kernel for kernel in executable.kernels}.values()
    comment = ";" if target == "cpu" else "//"
    sources = [
        f"{comment} {json.dumps(kernel.name)}: {kernel.schedule}\n{kernel.source}\n" for kernel in kernels
    ]
    write_atomically(path, "\n".join(sources))
    print(f"Wrote {path}: {len(kernels)} kernels")


def bench(model: ModelOptions, target: str, dtype: str | None, tune: bool, trace: Path | None) -> None:
    with working(f"Timing {model.name}"):
        graph, shapes, feeds, _ = open_model(model)
        feeds |= random_feeds(graph, feeds, shapes)
        start = time.perf_counter()
        executable = pm.compile(graph, target=target, shapes=shapes, dtype=dtype, tune=tune)
        executable(feeds)
        first = time.perf_counter() - start
        feeds = {name: value for name, value in feeds.items() if name not in executable.state}
        warm: list[float] = []
        deadline = time.perf_counter() + _SECONDS_TO_TIME
        while len(warm) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            executable(feeds)
            warm.append(time.perf_counter() - start)
        profile = executable.profile(feeds)
    print(profile)
    median = f"{statistics.median(warm) * 1e3:.3f} ms, the median of {len(warm)}"
    print(f"First call: {first:.3f} s. Warm call: {median}.")
    if trace is not None:
        write_atomically(trace, json.dumps(profile.trace()))
        print(f"Wrote {trace}")


_SCALARS_ON_SCREEN = 1000


def convert(model: ModelOptions, lower: bool, path: Path) -> None:
    if (suffix := path.suffix.lower()) not in (".srdfg", ".mlir"):
        raise FileFormatError(
            f"convert writes an .srdfg file or an .mlir file, and {path} isn't named as one"
        )
    if lower and suffix == ".mlir":
        raise UnsupportedError("--lower is for .srdfg files; MLIR holds whole tensors")
    with working(f"Converting {model.name}"):
        opened = open_model(model)
        if suffix == ".mlir":
            write_atomically(path, text := pm.to_mlir(opened.graph, opened.feeds | opened.shapes))
            contents = f"{text.count(chr(10)):,} lines"
        else:
            proto.store(graph := as_graph(opened.graph, opened.sizes(), lower), path)
            contents = f"{len(graph.nodes):,} nodes"
    print(f"Wrote {path}: {contents}, {path.stat().st_size:,} bytes")


def show(model: ModelOptions, level: str, as_json: bool, path: Path | None) -> None:
    if as_json and level not in ("graph", "ops"):
        raise UnsupportedError("--json prints the counts of --level ops")
    is_counts, suffix = as_json or level == "ops", path.suffix.lower() if path else ""
    suffixes = (".json",) if as_json else () if is_counts or level == "loops" else PICTURE_SUFFIXES
    if suffix and suffix not in (*suffixes, ".txt"):
        raise FileFormatError(f"{path} should end in {' or '.join([*suffixes, '.txt'])}")
    with working(f"Reading {model.name}"):
        graph, shapes, feeds, _ = open_model(model)
        if path is not None and suffix in PICTURE_SUFFIXES:
            (drawing := draw(graph, level, feeds | shapes)).save(path)
            text = f"{drawing.note}\nWrote {path}".strip()
        elif is_counts:
            counts = pm.op_report(graph, feeds | shapes)
            text = json.dumps(counts, indent=2) if as_json else format_counts(counts)
        else:
            text = _listing(graph, feeds | shapes, level, None if path else _SCALARS_ON_SCREEN)
    if path is not None and suffix not in PICTURE_SUFFIXES:
        write_atomically(path, text + "\n")
        text = f"Wrote {path}"
    print(text)


def _listing(graph: Node, shapes: Mapping[str, Any], level: str, scalars: int | None) -> str:
    if level == "loops":
        from pmlang.backends import cpu  # loads LLVM

        return format_nests(as_program(graph, shapes), cpu.default_device().backend)
    shown = at_level(graph, level, shapes)
    if isinstance(shown, LoweredGraph):
        return format_lowered(shown, scalars)
    return format_graph(shown) if isinstance(shown, Node) else format_program(shown)
