"""The command that sweeps an accelerator's design."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pmlang.api.explore import Exploration, explore
from pmlang.api.explore.results import check_plot_path
from pmlang.api.explore.sheet import check_sweep_file
from pmlang.api.pictures.wording import counted
from pmlang.cli.models import open_models
from pmlang.cli.tables import format_table
from pmlang.errors import ConfigError, FileFormatError
from pmlang.progress import working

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
    if path.suffix.lower() != ".csv":
        raise FileFormatError(f"explore writes a .csv file, and {path} isn't named as one")
    check_plot_path(plot)
    check_sweep_file(path)
    vary = _read_vary(vary_options)
    with working(f"Reading {', '.join(models)}"):
        opened = open_models(models, shape_options, input_options)
        shapes = {name: size for model in opened.values() for name, size in model.sizes().items()}
    found = explore(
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
