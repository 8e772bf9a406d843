"""The commands that compile a model for GeneSys or TABLA."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pmlang as pm
from pmlang.cli.data import check_results_path, read_feeds, read_samples, report_results
from pmlang.cli.models import open_model
from pmlang.cli.tables import format_table
from pmlang.errors import FeedError, UnsupportedError
from pmlang.files import write_atomically
from pmlang.lang.node import Node
from pmlang.progress import working

_LISTINGS = {"genesys": "string_final", "tabla": "text"}


def write_program(
    model: str,
    target: str,
    config: Path | None,
    shape_options: Sequence[str],
    inputs: Sequence[str],
    sample_options: Sequence[str],
    kind: str | None,
    path: Path,
    image: Path | None,
) -> None:
    if image is not None and target != "genesys":
        raise UnsupportedError("--image is for GeneSys; a TABLA program lists its own initial memory")
    with working(f"Compiling {model}"):
        graph, shapes = open_model(model, shape_options)
        shapes = _shapes_of(read_feeds(graph, inputs)) | shapes
        program = _compile(graph, target, config, shapes, sample_options)
        emitted = program.emit(kind or ("json" if path.suffix.lower() == ".json" else _LISTINGS[target]))
        files = {path: emitted if isinstance(emitted, str) else json.dumps(emitted, indent=2) + "\n"}
        if image is not None:
            files[image] = program.memory_image()
            files[image.with_name(f"{image.name}.json")] = json.dumps(program.address_map(), indent=2) + "\n"
    for destination, contents in files.items():
        write_atomically(destination, contents)
        print(f"Wrote {destination}")


def simulate(
    model: str,
    target: str,
    config: Path | None,
    shape_options: Sequence[str],
    sample_options: Sequence[str],
    inputs: Sequence[str],
    path: Path | None,
    as_json: bool,
    page: Path | None,
) -> None:
    check_results_path(path)
    if path is not None and not inputs:
        raise FeedError(f"without --input there is only timing, and no results to write to {path}")
    with working(f"Simulating {model}"):
        graph, shapes = open_model(model, shape_options)
        feeds = read_feeds(graph, inputs)
        shapes = _shapes_of(feeds) | shapes
        simulation = _compile(graph, target, config, shapes, sample_options).simulate(feeds or None)
        report = simulation.report()
        if page is not None:
            pm.report_page(simulation, page)
    results = report_results(simulation.outputs, path) if inputs else ""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        figures = format_genesys(report) if target == "genesys" else _format_tabla(report)
        print(*filter(None, [figures, results, page and f"Wrote {page}"]), sep="\n")


def _shapes_of(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.shape for name, value in feeds.items() if getattr(value, "shape", ())}


def _compile(
    graph: Node, target: str, config: Path | None, shapes: Mapping[str, Any], sample_options: Sequence[str]
) -> Any:
    if target == "genesys":
        from pmlang.backends import genesys

        samples = read_samples(graph, sample_options) or None
        return genesys.compile_graph(graph, config and genesys.load_config(config), shapes, samples)
    if sample_options:
        raise UnsupportedError("--calibrate is for GeneSys; the TABLA model computes in the data's own types")
    from pmlang.backends import tabla

    return tabla.compile_graph(graph, config and tabla.load_config(config), shapes)


def format_genesys(report: Mapping[str, Any]) -> str:
    def row(name: str, operation: str, unit: str, facts: Mapping[str, Any], stalls: int) -> list[Any]:
        use = f"{facts['array_use']:.0%}" if facts["array_use"] else ""
        return [
            name,
            operation,
            unit,
            facts["cycles"],
            facts["lower_bound"],
            stalls,
            use,
            facts["dram_bytes"],
        ]

    layers = report["layers"]
    rows = [row(each["name"], each["operation"], each["unit"], each, each["stalls"]) for each in layers]
    rows.append(row("total", "", "", report, sum(each["stalls"] for each in layers)))
    lines = [
        format_table(
            ["layer", "operation", "unit", "cycles", "bound", "stalls", "array use", "DRAM bytes"], rows
        )
    ]
    lines += [
        f"Host step: {each['name']} ({each['operation']}), {each['bytes']:,} bytes"
        for each in report["host_steps"]
    ]
    return "\n".join(
        [*lines, f"{report['words']:,} instructions. The inputs take {report['input_bytes']:,} bytes."]
    )


def _format_tabla(report: Mapping[str, Any]) -> str:
    rows = [
        [key.replace("_", " "), report[key]] for key in ("operations", "cycles", "lower_bound", "load_cycles")
    ]
    rows.append(["element use", f"{report['utilisation']:.0%}"])
    rows += [
        [f"{name.replace('_', ' ')} use", f"{use:.0%}"] for name, use in report["bus_utilisation"].items()
    ]
    return format_table(["TABLA", ""], rows)
