"""The commands that compile a model for an accelerator, simulate it, or sweep its design."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pmlang as pm
from pmlang.api.pictures.wording import counted
from pmlang.backends.architecture import EnergyTable, load_energy_table
from pmlang.cli.arrays import check_results_path, read_samples, report_results
from pmlang.cli.models import OpenedModel, inputs_of, open_model, open_models, random_feeds
from pmlang.cli.options import AcceleratorOptions, ModelOptions, image_files
from pmlang.cli.tables import (
    format_costs,
    format_genesys,
    format_mapped,
    format_tabla,
    format_table,
    nothing_runs,
)
from pmlang.errors import ConfigError, FeedError, FileFormatError, UnsupportedError
from pmlang.files import write_atomically
from pmlang.progress import working

if TYPE_CHECKING:
    from pmlang.api.explore.results import Exploration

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


_NUMBER = r"\s*(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?\s*"
_STEP = re.compile(f"{_NUMBER}(:{_NUMBER})*")
_ROWS_ON_SCREEN = 40


def sweep(
    models: Sequence[str],
    vary_options: Sequence[str],
    shape_options: Sequence[str],
    input_options: Sequence[str],
    path: Path,
    plot: Path,
    options: Mapping[str, Any],
) -> None:
    """`options` are the other arguments of `explore`."""
    from pmlang.api.explore.results import check_plot_path, check_sweep_file

    if path.suffix.lower() != ".csv":
        raise FileFormatError(f"explore writes a .csv file, and {path} isn't named as one")
    check_plot_path(plot)
    check_sweep_file(path)
    vary = _read_vary(vary_options)
    with working(f"Reading {', '.join(models)}"):
        opened = open_models(models, shape_options, input_options)
        shapes = {name: size for model in opened.values() for name, size in model.sizes().items()}
    found = pm.explore(
        {name: model.graph for name, model in opened.items()}, vary, shapes=shapes, output=path, **options
    )
    found.plot(plot)
    print(_summary(found))
    print(f"Wrote {path} and {plot}")


def _read_vary(options: Sequence[str]) -> dict[tuple[str, ...], list[tuple[float, ...]]]:
    vary = {}
    for option in options:
        names, equals, values = option.partition("=")
        keys = tuple(name.strip() for name in re.split("[:,]", names))
        steps = values.strip(" []{}()").removesuffix(",").split(",")
        if not equals or not all(keys) or not all(map(_STEP.fullmatch, steps)):
            raise ConfigError(
                f"--vary takes numbers, as in ARRAY_N=8,16 or IBUF_DEPTH:OBUF_DEPTH=512:256,1024:512,"
                f" not '{option}'"
            )
        if keys in vary:
            raise ConfigError(f"{names} is varied twice; list all of its values in one --vary")
        vary[keys] = [tuple(map(float, step.split(":"))) for step in steps]
    return vary


def _cell(column: str, value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return f"{value:.0%}" if column == "utilisation" else round(value) if value >= 1000 else f"{value:.4g}"


def _summary(found: Exploration) -> str:
    columns = list(dict.fromkeys(["model", *found.keys, *found.objectives, "dram_bytes", "utilisation"]))
    front = sorted(found.front, key=lambda row: (row["model"], row[found.objectives[0]]))
    rows = [[_cell(name, row[name]) for name in columns] for row in front[:_ROWS_ON_SCREEN]]
    lines = [format_table(columns, rows)] if rows else []
    lines += [f"... and {len(front) - len(rows):,} more"] if len(front) > len(rows) else []
    reasons = [row["reason"] for row in found.rows if row["cycles"] is None]
    counts = f"The Pareto front has {len(front):,} of {counted(len(found.totals or found.rows), 'row')}."
    lines.append(counts + f" Resumed with {found.resumed:,} already in the file." * bool(found.resumed))
    if found.kept:
        lines.append(
            f"The file also keeps {counted(found.kept, 'row')} from other sweeps or versions of pmlang."
        )
    if excluded := sum(row.get("meets_constraints") is False for row in found.totals or found.rows):
        lines.append(f"{excluded:,} outside the constraints.")
    lines += [f"{len(reasons):,} infeasible. The first: {reasons[0]}"] if reasons else []
    return "\n".join(lines)
