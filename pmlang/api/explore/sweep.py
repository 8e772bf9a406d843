"""`pm.explore`."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

from pmlang.api.explore import workers
from pmlang.api.explore.accelerators import Accelerator, Figures, accelerator_for
from pmlang.api.explore.grid import Grid, Vary, settings_at
from pmlang.api.explore.results import Exploration, Table
from pmlang.api.explore.sheet import check_sweep_file
from pmlang.api.explore.workers import Model, Outcomes, Task
from pmlang.backends.settings import Settings, as_settings, whole_number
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
    shapes: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    pareto: Sequence[str] = ("cycles", "on_chip_bytes"),
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Exploration:
    """Compile and time each model for `config` with every combination of the values in `vary`.

    `output` is a CSV file that is kept up to date, and from which the same sweep resumes. Its other
    rows and columns are kept. The work runs in `jobs` processes, by default one a core, or on the Dask
    cluster at the address `scheduler`. `progress` is called with the number of rows that are done, and the
    total. Without it, a terminal shows a bar.
    """
    if output is not None:
        check_sweep_file(output)
    graphs, grid = _by_name(models), Grid(vary)
    accelerator, base = _base_config(config, target, grid)
    objectives = _objectives(pareto, grid)
    jobs = workers.core_count() if jobs is None else whole_number("the number of jobs", jobs)
    sizes = _shapes_of_each(list(graphs.values()), shapes or {})
    with working("Preparing the models"):
        # A fault in a model is an error now, and not a reason in each of its rows.
        prepared = [accelerator.prepare(graph, own) for graph, own in zip(graphs.values(), sizes)]
        packed = [Model.of(graph, accelerator.name, own) for graph, own in zip(graphs.values(), sizes)]

    designs = [settings_at(point, base, accelerator) for point in grid.points]
    tasks = [Task(model, settings) for model in range(len(graphs)) for settings in designs]
    points = [{"model": name} | point for name in graphs for point in grid.points]
    table = Table(points, [_identity(packed[model], settings) for model, settings in tasks], objectives)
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
    return Exploration(table.rows(), tuple(grid.keys), objectives, len(tasks) - len(todo), kept)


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
        key: whole_number(key, settings[key], 0) for key in settings if key in accelerator.keys
    }


def _objectives(names: Sequence[str], grid: Grid) -> tuple[str, ...]:
    columns = {column.upper(): column for column in (*Figures._fields, *grid.keys)}
    objectives = []
    for name in names.split(",") if isinstance(names, str) else names:
        if name.strip().upper() not in columns:
            listed = ", ".join(columns.values())
            raise ConfigError(f"the Pareto front can't be taken over '{name}'; the columns are {listed}")
        objectives.append(columns[name.strip().upper()])
    if len(set(objectives)) < 2:
        raise ConfigError("a Pareto front needs two columns or more, such as cycles and on_chip_bytes")
    return tuple(dict.fromkeys(objectives))


def _shapes_of_each(graphs: Sequence[Node], shapes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each model takes the shapes whose names it has."""
    names = [as_ordinary(graph)[0].nodes if shapes else {} for graph in graphs]
    for name in shapes:
        if not any(name in own for own in names):
            raise UnknownNameError.among(name, names[0], "no model has a size or a variable")
    return [{name: size for name, size in shapes.items() if name in own} for own in names]


def _identity(model: Model, settings: Settings) -> str:
    return hashlib.sha256(ascii((model.digest, sorted(settings.items()))).encode()).hexdigest()
