"""Timing models over a grid of accelerator designs."""

from __future__ import annotations

import hashlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from typing import Any

from pmlang.api.explore import workers
from pmlang.api.explore.accelerators import (
    MAPPER,
    Accelerator,
    Figures,
    Grid,
    Vary,
    accelerator_for,
    read_number,
    settings_at,
)
from pmlang.api.explore.results import Exploration, Ranking, Table, check_sweep_file
from pmlang.api.explore.workers import Model, Outcomes, Task
from pmlang.backends.architecture import load_energy_table
from pmlang.backends.mapper import Design, load_architecture
from pmlang.backends.mapper.hardware import Bits, field_paths, load_constraints
from pmlang.backends.mapper.network import check_options
from pmlang.backends.settings import Settings, as_settings, read_document, whole_number
from pmlang.errors import ConfigError, GraphError, UnknownNameError
from pmlang.files import PathLike
from pmlang.lang.node import Node
from pmlang.passes.lowering import as_ordinary
from pmlang.progress import counting, working

_SECONDS_BETWEEN_SAVES = 0.5


def explore(
    models: Node | Sequence[Node] | Mapping[str, Node],
    vary: Vary,
    config: Settings | PathLike | None = None,
    *,
    target: str | None = None,
    architecture: Any = None,
    mapping: Any = None,
    objective: str | None = None,
    bits: Sequence[int] | None = None,
    energy_table: Any = None,
    shapes: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    pareto: Sequence[str] | None = None,
    constraints: Sequence[str] = (),
    joint: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Exploration:
    """Compile and time each model for `config` with every combination of the values in `vary`.

    With an `architecture`, its fields are varied, and `mapping`, `objective` and `bits` go to the mapper.
    Only designs that meet `constraints`, such as "area_mm2<=10", can be on the front. With `joint` there is
    one front, over the totals of all the models.

    `output` is a CSV file that is kept up to date, and from which the same sweep resumes. Its other
    rows and columns are kept. The work runs in `jobs` processes, by default one a core, or on the Dask
    cluster at the address `scheduler`. `progress` is called with the number of rows that are done, and the
    total. Without it, a terminal shows a bar.
    """
    if output is not None:
        check_sweep_file(output)
    graphs, shared = _by_name(models), {"energy_table": load_energy_table(energy_table)}
    if architecture is None:
        if (mapping, objective, bits) != (None, None, None):
            raise ConfigError("mapping, objective and bits are for a sweep of an architecture")
        accelerator, base = _base_config(config, target, grid := Grid(vary))
    else:
        if (config, target) != (None, None):
            raise ConfigError("a sweep of an architecture takes no config and no target")
        shared |= (options := _mapper_options(architecture, mapping, objective, bits))
        accelerator, base, grid = MAPPER, {}, Grid(vary, list(field_paths(options["architecture"])))
    columns = (*Figures._fields, *grid.keys)
    names = _priced_columns(grid, base, accelerator, shared) if pareto is None else pareto
    ranking = Ranking.of(names, constraints, joint, columns)
    jobs = workers.core_count() if jobs is None else whole_number("the number of jobs", jobs)
    sizes = _shapes_of_each(list(graphs.values()), shapes or {})
    with working("Preparing the models"):
        # A fault in a model is an error now, and not a reason in each of its rows.
        prepared = [accelerator.prepare(graph, given) for graph, given in zip(graphs.values(), sizes)]
        packed = [Model.of(graph, accelerator.name, given) for graph, given in zip(graphs.values(), sizes)]

    designs = [settings_at(point, base, accelerator) for point in grid.points]
    tasks = [Task(model, settings, shared) for model in range(len(graphs)) for settings in designs]
    points = [{"model": name} | point for name in graphs for point in grid.points]
    common = hashlib.sha256(ascii(shared).encode()).hexdigest()
    table = Table(points, [_identity(packed[task.model], task.settings, common) for task in tasks], ranking)
    kept = 0 if output is None else table.resume(output)
    numbers = [number for number in range(len(tasks)) if number not in table.outcomes]
    todo = [tasks[number] for number in numbers]
    if scheduler is not None and todo:
        outcomes = workers.on_cluster(packed, todo, scheduler)
    elif min(jobs, len(todo)) > 1:
        outcomes = workers.on_cores(packed, todo, min(jobs, len(todo)))
    else:
        outcomes = workers.in_this_process(accelerator.name, prepared, todo)
    with counting("Exploring") if progress is None else nullcontext(progress) as report:
        _collect(outcomes, numbers, table, output, lambda: report(len(table.outcomes), len(tasks)))
    rows, totals = table.ranked()
    return Exploration(rows, tuple(grid.keys), ranking.objectives, len(tasks) - len(todo), kept, totals)


def _collect(
    outcomes: Outcomes,
    numbers: Sequence[int],
    table: Table,
    path: PathLike | None,
    report: Callable[[], None],
) -> None:
    next_save, is_unsaved = 0.0, not numbers
    report()
    try:
        with closing(outcomes):
            for position, outcome in outcomes:
                table.outcomes[numbers[position]], is_unsaved = outcome, True
                if path is not None and (start := time.monotonic()) >= next_save:
                    table.save(path)
                    # A large table is saved less often, so that saving stays a small part of the time.
                    next_save = start + max(_SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - start))
                    is_unsaved = False
                report()
    finally:
        if path is not None and is_unsaved:
            table.save(path)


def _by_name(models: Any) -> dict[str, Node]:
    listed = list(models.values()) if isinstance(models, Mapping) else models
    graphs = listed if isinstance(listed, list | tuple) else [listed]
    if not graphs or not all(isinstance(graph, Node) for graph in graphs):
        raise GraphError("explore takes a graph, a list of graphs, or a dict of them by name")
    names = list(map(str, models)) if isinstance(models, Mapping) else [graph.name for graph in graphs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise GraphError(f"two models are named '{repeated[0]}'; give them as a dict, under different names")
    return dict(zip(names, graphs))


def _base_config(
    config: Settings | PathLike | None, target: str | None, grid: Grid
) -> tuple[Accelerator, Settings]:
    def choose(settings: Settings) -> Accelerator:
        return accelerator_for(target, [*grid.keys, *settings])

    if config is not None:
        config = as_settings(config, lambda settings: choose(settings).complete(settings))
    accelerator = choose(config or {})
    grid.check_keys(accelerator)
    settings = accelerator.complete(accelerator.default if config is None else config)
    return accelerator, {
        key: read_number(key, settings[key], True) for key in settings if key in accelerator.keys
    }


def _mapper_options(architecture: Any, mapping: Any, objective: str | None, bits: Any) -> dict[str, Any]:
    """The files are read and checked here, so that their faults are errors and workers need no files."""
    if isinstance(architecture, Design):
        raise ConfigError("a sweep takes the architecture's file or dict, and not the loaded design")
    document = read_document(architecture, "the architecture")
    limits = None if mapping is None else read_document(mapping, "the mapping")
    if limits is not None:
        load_constraints(limits, load_architecture(document).units[0].axes)
    objective, bits = check_options(objective or "latency", Bits() if bits is None else bits)
    return {"architecture": document, "mapping": limits, "objective": objective, "bits": bits}


def _priced_columns(grid: Grid, base: Settings, accelerator: Accelerator, shared: Settings) -> list[str]:
    """Time, area and energy, and each varied key that area ignores, which would otherwise come for free."""

    def is_priced(key: str) -> bool:
        areas = set()
        for value in itertools.islice(dict.fromkeys(point[key] for point in grid.points), 8):
            with suppress(ConfigError):
                areas.add(accelerator.area(settings_at({key: value}, base, accelerator), shared))
        return len(areas) > 1 or len({point[key] for point in grid.points}) == 1

    duration = "seconds" if any(key.upper() == "CLOCK_MHZ" for key in grid.keys) else "cycles"
    # A plot shows the first two.
    first, last = ("energy_pj", duration) if shared.get("objective") == "energy" else (duration, "energy_pj")
    return [first, "area_mm2", last, *itertools.filterfalse(is_priced, grid.keys)]


def _shapes_of_each(graphs: Sequence[Node], shapes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each model takes the shapes whose names it has."""
    names = [as_ordinary(graph)[0].nodes if shapes else {} for graph in graphs]
    for name in shapes:
        if not any(name in known for known in names):
            raise UnknownNameError.among(name, names[0], "no model has a size or a variable")
    return [{name: size for name, size in shapes.items() if name in known} for known in names]


def _identity(model: Model, settings: Settings, shared: str) -> str:
    return hashlib.sha256(ascii((model.digest, sorted(settings.items()), shared)).encode()).hexdigest()
