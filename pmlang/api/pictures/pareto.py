"""The plot of a sweep: a panel for each model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pmlang.api.pictures.charts import PRINT_STYLE, Axis, Chart
from pmlang.api.pictures.markup import Markup, tag
from pmlang.api.pictures.wording import brief, brief_bytes, brief_energy, brief_time, counted, shortened

Rows = Sequence[Mapping[str, Any]]

_WIDTH, _HEIGHT = 640, 480
_ROW_HEIGHT, _LETTER_WIDTH = 17, 8.8
_MAX_LABELS = 20  # the rows of the legend that fit beside the chart
_TITLES = {"area_mm2": "area (mm²)", "energy_pj": "energy", "seconds": "time"}
_SPELLINGS = {"energy_pj": brief_energy, "seconds": brief_time}


def pareto_plot(rows: Rows, keys: Sequence[str], objectives: Sequence[str]) -> str:
    by_model: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        by_model.setdefault(row["model"], []).append(row)
    charts = [_panel(name, group, keys, objectives) for name, group in by_model.items()]
    width = max((chart.width for chart in charts), default=_WIDTH)
    panels = [
        chart.svg(name, y=at * _HEIGHT, width=chart.width, height=_HEIGHT)
        for at, (name, chart) in enumerate(zip(by_model, charts))
    ]
    height = _HEIGHT * len(panels) + 8
    return tag(
        "svg",
        tag("style", Markup(PRINT_STYLE)),
        tag("rect", width="100%", height="100%", kind="paper"),
        panels,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        kind="chart",
    )


def _axis(column: str, rows: Rows) -> Axis:
    values = [row[column] for row in rows] or [0, 1]
    title = column.replace("on_chip", "on-chip").replace("_", " ") if column.islower() else column
    if column in _TITLES:
        return Axis.around(_TITLES[column], values, _SPELLINGS.get(column, brief))
    if column.endswith("bytes"):
        return Axis.around(title.replace("dram", "DRAM"), values, brief_bytes, 2)
    if column.isupper():  # a key of the config, whose values tend to double
        return Axis.around(title, values, "{:g}".format, 2)
    return Axis.around(title, values)


def _panel(name: str, rows: Rows, keys: Sequence[str], objectives: Sequence[str]) -> Chart:
    y, x = objectives[:2]
    feasible = [row for row in rows if row["cycles"] is not None]
    chart = Chart(_axis(x, feasible), _axis(y, feasible), _WIDTH, _HEIGHT, left=84, top=58)
    front = sorted((row for row in feasible if row["pareto"]), key=lambda row: row[x])
    counts = f"{len(front):,} on the Pareto front, {len(rows) - len(feasible):,} infeasible"
    chart.text(f"{shortened(name, 60)}: {counted(len(rows), 'design')}, {counts}", 84, 24, "start", "strong")
    measures = ", ".join(_TITLES.get(objective, objective) for objective in objectives)
    chart.text(f"Blue designs are unbeaten in {shortened(measures, 60)}", 84, 43, "start")

    def tip(row: Mapping[str, Any]) -> str:
        return ", ".join(f"{column} = {row[column]:,}" for column in dict.fromkeys([*keys, *objectives]))

    # Points in one pixel are drawn once, which bounds the file's size.
    beaten = {(int(chart.x(row[x])), int(chart.y(row[y]))): row for row in feasible if not row["pareto"]}
    for row in beaten.values():
        chart.dot((row[x], row[y]), 3.5, "grey", tip(row))
    if len(objectives) == 2 and front:
        steps = [
            (row[x], point[y]) for before, row in zip(front[:1] + front, front) for point in (before, row)
        ]
        chart.line(steps, "dashed")
    best = {(row[x], row[y]): row for row in reversed(front)}
    for point, row in best.items():
        chart.dot(point, 5, "blue", tip(row))
        chart.keep_clear(point, 5)
    # A long front is labelled evenly along its length.
    count = min(len(best), _MAX_LABELS)
    ordered = sorted(best)
    chosen = [ordered[at * (len(best) - 1) // max(count - 1, 1)] for at in range(count)]
    labelled: list[Mapping[str, Any]] = []
    for point in chosen:
        if chart.label(point, str(len(labelled) + 1), 6):
            labelled.append(best[point])
    _legend(chart, labelled, [*keys, *(name for name in objectives[2:] if name not in keys)])
    return chart


def _legend(chart: Chart, rows: Rows, columns: Sequence[str]) -> None:
    """A table beside the chart, which says what each numbered design is."""
    texts = [["", *map(str, range(1, len(rows) + 1))]]
    for name in columns:
        spell = _SPELLINGS.get(name, lambda value: f"{value:,}" if isinstance(value, int) else f"{value:.4g}")
        texts.append([_TITLES.get(name, shortened(name, 28)), *(spell(row[name]) for row in rows)])
    for column in texts if rows else ():
        chart.width += round(max(map(len, column)) * _LETTER_WIDTH) + 16
        for line, text in enumerate(column):
            kind = "strong" if column is texts[0] or not line else ""
            chart.text(text, chart.width - 16, chart.top + 10 + line * _ROW_HEIGHT, "end", kind)
