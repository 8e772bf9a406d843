"""The plot of a sweep: a panel for each model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pmlang.api.pictures.charts import CHART_STYLE, Axis, Chart
from pmlang.api.pictures.markup import Markup, tag
from pmlang.api.pictures.wording import brief_bytes, counted, shortened

Rows = Sequence[Mapping[str, Any]]

_WIDTH, _HEIGHT = 860, 480
_MAX_LABELS = 200


def pareto_plot(rows: Rows, keys: Sequence[str], objectives: Sequence[str]) -> str:
    by_model: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        by_model.setdefault(row["model"], []).append(row)
    panels = [
        _panel(name, own, keys, objectives).svg(name, y=at * _HEIGHT, width=_WIDTH, height=_HEIGHT)
        for at, (name, own) in enumerate(by_model.items())
    ]
    height = _HEIGHT * len(panels) + 8
    return tag(
        "svg",
        tag("style", Markup(CHART_STYLE)),
        tag("rect", width="100%", height="100%", kind="paper"),
        panels,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {height}",
        width=_WIDTH,
        height=height,
        kind="chart",
    )


def _axis(column: str, rows: Rows) -> Axis:
    values = [row[column] for row in rows] or [0, 1]
    title = column.replace("on_chip", "on-chip").replace("_", " ") if column.islower() else column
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
    chart.text(f"Labels: {' / '.join(keys)}", 84, 43, "start")

    def tip(row: Mapping[str, Any]) -> str:
        return ", ".join(f"{column} = {row[column]:,}" for column in dict.fromkeys([*keys, *objectives]))

    # Points in one pixel are drawn once, which bounds the file's size.
    beaten = {(int(chart.x(row[x])), int(chart.y(row[y]))): row for row in feasible if not row["pareto"]}
    for row in beaten.values():
        chart.dot((row[x], row[y]), 3.5, "grey", tip(row))
    if len(objectives) == 2 and front:
        steps = [(row[x], each[y]) for before, row in zip(front[:1] + front, front) for each in (before, row)]
        chart.line(steps, "dashed")
    best = {(row[x], row[y]): row for row in reversed(front)}
    for point, row in best.items():
        chart.dot(point, 5, "blue", tip(row))
        chart.keep_clear(point, 5)
    for point, row in list(best.items())[:_MAX_LABELS]:
        chart.label(point, " / ".join(str(row[key]) for key in keys), 6)
    return chart
