"""The commands that compile a model for GeneSys or TABLA."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pmlang as pm
from pmlang.cli.data import check_results_path, inputs_of, read_samples, report_results
from pmlang.cli.models import OpenedModel, open_model
from pmlang.cli.options import AcceleratorOptions, ModelOptions, image_files
from pmlang.cli.tables import format_genesys, format_tabla, nothing_runs
from pmlang.errors import FeedError, UnsupportedError
from pmlang.files import write_atomically
from pmlang.progress import working

_LISTINGS = {"genesys": "string_final", "tabla": "text"}


def write_program(
    model: ModelOptions, accelerator: AcceleratorOptions, kind: str | None, path: Path, image: Path | None
) -> None:
    target = accelerator.target
    if image is not None and target != "genesys":
        raise UnsupportedError("--image is for GeneSys; a TABLA program lists its own initial memory")
    with working(f"Compiling {model.name}"):
        program = _compile(open_model(model), accelerator)
        emitted = program.emit(kind or ("json" if path.suffix.lower() == ".json" else _LISTINGS[target]))
        files = {path: emitted if isinstance(emitted, str) else json.dumps(emitted, indent=2) + "\n"}
        if image is not None:
            address_map = json.dumps(program.address_map(), indent=2) + "\n"
            files.update(zip(image_files(image), (program.memory_image(), address_map)))
    for destination, contents in files.items():
        write_atomically(destination, contents)
        print(f"Wrote {destination}")
    if target == "genesys" and not program.codelets:
        print(nothing_runs(model.name))


def simulate(
    model: ModelOptions, accelerator: AcceleratorOptions, path: Path | None, as_json: bool, page: Path | None
) -> None:
    check_results_path(path)
    with working(f"Simulating {model.name}"):
        opened = open_model(model)
        if path is not None and not opened.feeds:
            raise FeedError(
                f"without data in --input there is only timing, and no results to write to {path}"
            )
        simulation = _compile(opened, accelerator).simulate(opened.feeds or None)
        report = simulation.report()
        if page is not None:
            pm.report_page(simulation, page)
    results = report_results(simulation.outputs, path) if opened.feeds else ""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        figures = format_genesys(report) if accelerator.target == "genesys" else format_tabla(report)
        print(*filter(None, [figures, results, page and f"Wrote {page}"]), sep="\n")


def _compile(model: OpenedModel, accelerator: AcceleratorOptions) -> Any:
    graph, (target, config, sample_options) = model.graph, accelerator
    shapes = model.sizes()
    if target == "genesys":
        from pmlang.backends import genesys

        samples = [
            {name: value for name, value in sample.items() if name not in model.built_in}
            for sample in read_samples(inputs_of(graph), sample_options or ())
        ]
        return genesys.compile_graph(graph, config and genesys.load_config(config), shapes, samples or None)
    if sample_options:
        raise UnsupportedError("--calibrate is for GeneSys; the TABLA model computes in the data's own types")
    from pmlang.backends import tabla

    return tabla.compile_graph(graph, config and tabla.load_config(config), shapes)
