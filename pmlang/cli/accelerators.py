"""The commands that compile a model for GeneSys or TABLA."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pmlang as pm
from pmlang.backends.energy import EnergyTable, load_energy_table
from pmlang.cli.data import check_results_path, inputs_of, read_samples, report_results
from pmlang.cli.models import OpenedModel, open_model
from pmlang.cli.options import AcceleratorOptions, ModelOptions, image_files
from pmlang.cli.tables import format_costs, format_genesys, format_mapped, format_tabla, nothing_runs
from pmlang.errors import FeedError, UnsupportedError
from pmlang.files import write_atomically
from pmlang.progress import working

_LISTINGS = {"genesys": "string_final", "tabla": "text"}
_FORMATS = {"genesys": format_genesys, "tabla": format_tabla, "mapper": format_mapped}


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
    model: ModelOptions,
    accelerator: AcceleratorOptions,
    mapper_options: Mapping[str, Any],
    energy_table: Path | None,
    path: Path | None,
    as_json: bool,
    page: Path | None,
    on_rtl: bool,
    waveform: Path | None,
) -> None:
    check_results_path(path)
    if on_rtl and accelerator.target != "genesys":
        raise UnsupportedError("--rtl is for GeneSys; there is no generated hardware for TABLA")
    if waveform is not None and not on_rtl:
        raise UnsupportedError("--waveform records the generated hardware, so it needs --rtl")
    table = load_energy_table(energy_table)
    with working(f"Simulating {model.name}"):
        opened = open_model(model)
        if path is not None and not opened.feeds:
            raise FeedError(
                f"without data in --input there is only timing, and no results to write to {path}"
            )
        program = _map(opened, mapper_options, table) if mapper_options else _compile(opened, accelerator)
        simulation = None if on_rtl else program.simulate(opened.feeds or None)
    if simulation is None:  # outside the spinner, since the hardware's run shows a bar
        from pmlang.backends.genesys import Rtl

        simulation = program.simulate(opened.feeds or None, rtl=Rtl(waveform))
    if energy_table and not mapper_options:
        simulation = simulation.priced(table)
    report = simulation.report()
    if page is not None:
        pm.report_page(simulation, page)
    results = report_results(simulation.outputs, path) if opened.feeds else ""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        figures = _FORMATS[accelerator.target](report)
        source = "The layers' cycles were counted by the generated hardware." * on_rtl
        written = [f"Wrote {file}" for file in (page, waveform) if file]
        print(*filter(None, [figures, format_costs(report), source, results, *written]), sep="\n")


def write_hardware(model: ModelOptions | None, accelerator: AcceleratorOptions, folder: Path) -> None:
    """A test bench needs only values that agree, so missing inputs are random, and serve as the samples."""
    from pmlang.backends import genesys
    from pmlang.cli.running import random_feeds

    if model is None:
        files = genesys.save_rtl(folder, accelerator.config)
    else:
        with working(f"Generating the hardware and a test bench for {model.name}"):
            opened = open_model(model)
            feeds = opened.feeds | random_feeds(opened.graph, opened.feeds, opened.shapes)
            files = _compile(opened, accelerator, [feeds]).save_rtl(folder, feeds)
    count = sum(file.suffix == ".v" for file in files)
    print(f"Wrote {count} Verilog files to {folder}; the top module is genesys_top")
    if model is not None:
        print(f"Wrote a test bench; run it with: sh {shlex.quote(str(folder / 'bench' / 'run.sh'))}")


def _map(model: OpenedModel, options: Mapping[str, Any], table: EnergyTable) -> Any:
    from pmlang.backends import mapper

    workload = mapper.Workload(model.graph, model.shapes, model.feeds or None)
    return mapper.compile_graph(workload, **options, energy_table=table)


def _compile(model: OpenedModel, accelerator: AcceleratorOptions, default_samples: Sequence[Any] = ()) -> Any:
    graph, (target, config, sample_options, tolerance) = model.graph, accelerator
    shapes = model.sizes()
    if tolerance is not None and not (sample_options or default_samples):
        raise FeedError("--tolerance bounds the error on the samples, so it needs --calibrate")
    if target == "genesys":
        from pmlang.backends import genesys

        samples = [
            {name: value for name, value in sample.items() if name not in model.built_in}
            for sample in read_samples(inputs_of(graph), sample_options or ()) or default_samples
        ]
        options = {} if tolerance is None else {"tolerance": tolerance}
        return genesys.compile_graph(
            graph, config and genesys.load_config(config), shapes, samples or None, **options
        )
    if sample_options:
        raise UnsupportedError("--calibrate is for GeneSys; the TABLA model computes in the data's own types")
    from pmlang.backends import tabla

    return tabla.compile_graph(graph, config and tabla.load_config(config), shapes)
