"""Rooflines, timelines and the plots of sweeps, in SVG.

Colours come from the style sheet, so that they follow the reader's theme.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pmlang.api.pictures.wording import (
    Markup,
    brief,
    brief_bytes,
    brief_energy,
    brief_time,
    counted,
    shortened,
    tag,
)
from pmlang.ir.dtypes import Array

Point = tuple[float, float]
_LETTER_WIDTH = 6.6

_MAX_LABELS = 12  # for those that lose the most cycles

_WIDTH, _LANE, _GAP, _STRIP = 1000, 30, 8, 24
_MAX_BARS = 250
_COLUMNS = 440

Rows = Sequence[Mapping[str, Any]]

_PANEL_WIDTH, _PANEL_HEIGHT = 640, 480
_ROW_HEIGHT, _LEGEND_LETTER = 17, 8.8
_LEGEND_ROWS = 20  # the rows of the legend that fit beside the chart
_TITLES = {"area_mm2": "area (mm²)", "energy_pj": "energy", "seconds": "time"}
_SPELLINGS = {"energy_pj": brief_energy, "seconds": brief_time}


CHART_STYLE = """
:root { color-scheme: light dark; --paper: #fff; --ink: #1b2430; --faint: #5d6877; --rule: #e2e6ec;
  --wash: #f4f6f9; --blue: #2f6fdb; --amber: #e09422; --green: #1d9a7c; --violet: #8b5cd6; --grey: #b4bdca }
@media (prefers-color-scheme: dark) { :root { --paper: #14181f; --ink: #e6eaf0; --faint: #9aa5b4;
  --rule: #2b323d; --wash: #1c222b; --blue: #5b94f2; --amber: #eeab48; --green: #3dbf9f; --violet: #ad88ea;
  --grey: #566172 } }
.chart { font: 12px Inter, system-ui, sans-serif; fill: var(--faint) }
.chart .strong { fill: var(--ink); font-weight: 600 }
.chart .rule { stroke: var(--rule) }
.chart .line { fill: none; stroke: var(--ink); stroke-width: 1.5 }
.chart .dashed { stroke: var(--faint); stroke-width: 1; stroke-dasharray: 4 4 }
.chart .halo { stroke: var(--paper); stroke-width: 3; paint-order: stroke }
.chart circle { stroke: var(--paper); fill-opacity: .85 }
""" + "".join(
    f".chart .{name} {{ fill: var(--{name}) }}\n"
    for name in ("paper", "wash", "blue", "amber", "green", "violet", "grey")
)

# The light theme in plain colours, since the converters that put a figure in a paper ignore variables.
_LIGHT = dict(reversed(re.findall(r"(--\w+): (#\w+)", CHART_STYLE)))
PRINT_STYLE = re.sub(
    r"var\((--\w+)\)", lambda use: _LIGHT[use[1]], CHART_STYLE[CHART_STYLE.index(".chart") :]
)


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    is_log: bool = False
    spell: Callable[[float], str] = brief
    base: int = 10

    @classmethod
    def around(
        cls, title: str, values: Sequence[float], spell: Callable[[float], str] = brief, base: int = 10
    ) -> Axis:
        """With a margin, and logarithmic if the values are far apart."""
        low, high = min(values), max(values)
        if low > 0 and high > (10 if base == 10 else 4) * low:  # a shorter scale would have few ticks
            margin = (high / low) ** 0.07
            return cls(title, low / margin, high * margin, True, spell, base)
        margin = 0.08 * (high - low or high or 1)
        return cls(title, max(low - margin, 0), high + margin, False, spell, base)

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        multiples = (1, 2, 5) if self.base == 10 else (1,)
        if self.is_log:
            first, last = (math.floor(math.log(end, self.base)) for end in (self.low, self.high))
            is_wide = last - first > 3
            powers = range(first, last + 1, 1 + (last - first) // 10)
            ticks = [by * self.base**power for power in powers for by in ((1,) if is_wide else multiples)]
        else:
            least = max((self.high - self.low) / 8, 1 if self.high - self.low >= 2 else 0)
            unit = self.base ** math.floor(math.log(least, self.base))
            step = next(unit * by for by in (*multiples, self.base) if unit * by >= least)
            ticks = [step * at for at in range(int(self.low / step), int(self.high / step) + 1)]
        return [tick for tick in ticks if self.low <= tick <= self.high]


class Chart:
    """Marks are placed in the axes' units."""

    def __init__(
        self, x: Axis, y: Axis | None, width: int, height: int, left: int = 70, top: int = 14
    ) -> None:
        self._x, self._y, self.width, self.height = x, y, width, height
        self.left, self.right, self.top, self.bottom = left, width - 24, top, height - 44
        self.marks: list[Markup] = []
        self._taken: list[tuple[float, float, float, float]] = []
        for tick in x.ticks():
            at = self.x(tick)
            self.add("line", x1=at, x2=at, y1=self.top, y2=self.bottom + 4, kind="rule")
            self.text(x.spell(tick), at, self.bottom + 18)
        self.text(x.title, (self.left + self.right) / 2, height - 6)
        if y is not None:
            for tick in y.ticks():
                at = self.y(tick)
                self.add("line", x1=self.left - 4, x2=self.right, y1=at, y2=at, kind="rule")
                self.text(y.spell(tick), self.left - 8, at + 4, "end")
            middle = -(self.top + self.bottom) / 2
            self.add("text", y.title, x=middle, y=14, text_anchor="middle", transform="rotate(-90)")

    def x(self, value: float) -> float:
        return self.left + self._x.share(value) * (self.right - self.left)

    def y(self, value: float) -> float:
        assert self._y is not None
        return self.bottom - self._y.share(value) * (self.bottom - self.top)

    def add(self, name: str, *children: str, **attributes: object) -> None:
        self.marks.append(tag(name, *children, **attributes))

    def text(self, words: str, x: float, y: float, anchor: str = "middle", kind: str = "") -> None:
        """Placed in pixels."""
        self.add("text", words, x=x, y=y, text_anchor=anchor, kind=kind)

    def line(self, points: Iterable[Point], kind: str = "") -> None:
        path = " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in points)
        self.add("polyline", points=path, kind=f"line {kind}")

    def dot(self, point: Point, radius: float, colour: str, tip: str) -> None:
        self.add("circle", tag("title", tip), cx=self.x(point[0]), cy=self.y(point[1]), r=radius, kind=colour)

    def keep_clear(self, point: Point, radius: float) -> None:
        x, y = self.x(point[0]), self.y(point[1])
        self._taken.append((x - radius, y - radius, x + radius, y + radius))

    def label(self, point: Point, words: str, gap: float, below: bool = False) -> bool:
        """Beside a point, if there is room. Gives whether there was."""
        x, y, width = self.x(point[0]), self.y(point[1]), len(words) * _LETTER_WIDTH
        for top in (y + gap,) if below else (y - gap - 13, y + gap):
            for anchor, at, left in (
                ("start", x + gap / 2, x + gap / 2),
                ("end", x - gap / 2, x - gap / 2 - width),
            ):
                box = left, top, left + width, top + 13
                is_inside = self.left <= left <= self.width - width and 0 <= top <= self.bottom - 13
                if is_inside and not any(_overlap(box, other) for other in self._taken):
                    self._taken.append(box)
                    self.text(words, at, top + 11, anchor, "halo")
                    return True
        return False

    def svg(self, description: str, **attributes: object) -> Markup:
        box = f"0 0 {self.width} {self.height}"
        return tag(
            "svg", self.marks, viewBox=box, kind="chart", role="img", aria_label=description, **attributes
        )


def _overlap(a: Sequence[float], b: Sequence[float]) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


class Work(NamedTuple):
    label: str
    name: str
    colour: str
    operations: int
    bytes: int
    cycles: int

    @property
    def point(self) -> tuple[float, float]:
        return self.operations / self.bytes, self.operations / self.cycles


def roofline(works: Sequence[Work], noun: str, peak: int, bandwidths: Mapping[str, float]) -> Markup:
    """The first of the named bandwidths, in bytes a cycle, is the roof. The others are dashed."""
    works = [work for work in works if work.operations and work.bytes and work.cycles]
    works.sort(key=lambda work: -work.cycles)
    intensities = [work.point[0] for work in works] + [peak / bandwidth for bandwidth in bandwidths.values()]
    low, high = min(intensities) / 4, max(intensities) * 2
    floor = min([work.point[1] for work in works] + [low * min(bandwidths.values())]) / 2
    x, y = Axis(f"{noun} per DRAM byte", low, high, True), Axis(f"{noun} per cycle", floor, peak * 2, True)
    chart = Chart(x, y, 1000, 380, left=78)
    for number, (name, bandwidth) in enumerate(bandwidths.items()):
        slope = [(low, low * bandwidth), (peak / bandwidth, peak)]
        chart.line(slope if number else [*slope, (high, peak)], "dashed" if number else "")
        (x0, y0), (x1, y1) = ((chart.x(a), chart.y(b)) for a, b in slope)
        turn = f"translate({x0:.1f} {y0:.1f}) rotate({math.degrees(math.atan2(y1 - y0, x1 - x0)):.1f})"
        chart.add("text", f"{name}: {bandwidth:g} B/cycle", x=8, y=-6, transform=turn, kind="halo")
    chart.text(f"peak: {peak:,}", chart.right, chart.y(peak) - 11, "end", "halo")
    radii = [3.5 + 5 * math.sqrt(work.cycles / works[0].cycles) for work in works]
    for bubble, radius in zip(works, radii):
        rates = f"{brief(bubble.point[1])} {noun} a cycle, {brief(bubble.point[0])} a byte"
        chart.dot(bubble.point, radius, bubble.colour, f"{bubble.name}: {rates}")
        chart.keep_clear(bubble.point, 0.7 * radius)
    by_loss = sorted(zip(works, radii), key=lambda pair: pair[0].operations / peak - pair[0].cycles)
    for bubble, radius in by_loss[:_MAX_LABELS]:
        chart.label(bubble.point, bubble.label, 0.7 * radius + 2, below=True)
    return chart.svg("Roofline")


class Lane(NamedTuple):
    name: str
    colour: str
    spans: Array  # of shape (count, 2): where each begins and ends
    capacity: int = 1  # how many can be under way at once


def busy_shares(spans: Array, edges: Array) -> Array:
    """Between each edge and the next, the mean number of spans that are under way."""

    def time_since(moments: Array) -> Array:
        ordered = np.sort(moments).astype(np.float64)
        passed = np.searchsorted(ordered, edges)
        return passed * edges - np.append(0, ordered.cumsum())[passed]

    return np.diff(time_since(spans[:, 0]) - time_since(spans[:, 1])) / np.diff(edges)


def timeline(
    lanes: Sequence[Lane], start: int, end: int, parts: Sequence[tuple[str, int, int]] = ()
) -> Markup:
    """A bar for each span or, where there are too many, the share of the time that a lane is busy.

    `parts` names stretches of time.
    """
    top, length = (_STRIP + _GAP if parts else 0) + 4, max(end - start, 1)
    axis = Axis("cycle" if not start else f"cycles after {start:,}", 0, length)
    chart = Chart(axis, None, _WIDTH, top + len(lanes) * (_LANE + _GAP) + 44, left=78, top=top)
    for number, (name, first, last) in enumerate(parts):
        left, width = chart.x(first - start), chart.x(last - start) - chart.x(first - start)
        if len(parts) > _MAX_BARS and width < 2:
            continue
        tip = tag("title", f"{number + 1}. {name}: {last - first:,} cycles")
        chart.add("rect", tip, x=left, y=4, width=max(width - 1, 0.5), height=_STRIP, rx=3, kind="wash")
        words = name if len(name) * 7 < width else str(number + 1)
        if len(words) * 7 < width:
            chart.add("text", tip, shortened(words, 80), x=left + width / 2, y=20, text_anchor="middle")
    if parts:
        chart.text("layer", chart.left - 10, 20, "end")
    for number, lane in enumerate(lanes):
        y = top + number * (_LANE + _GAP)
        chart.text(lane.name, chart.left - 10, y + _LANE / 2 + 4, "end", "strong")
        chart.add("rect", x=chart.left, y=y, width=chart.right - chart.left, height=_LANE, kind="wash")
        spans = (lane.spans.reshape(-1, 2) - start).clip(0, length)
        spans = spans[spans[:, 0] < spans[:, 1]]
        if len(spans) <= _MAX_BARS and lane.capacity == 1:
            _add_bars(chart, lane, spans, y)
        else:
            _add_area(chart, lane, spans, y, length)
    return chart.svg(f"When {', '.join(lane.name for lane in lanes)} are busy")


def _add_bars(chart: Chart, lane: Lane, spans: Array, y: int) -> None:
    for first, last in spans.tolist():
        width = chart.x(last) - chart.x(first)
        tip = tag("title", f"{lane.name}: {last - first:,} cycles from {first:,}")
        width = width - 1 if width > 6 else max(width, 0.4)  # a gap shows where the next begins
        chart.add("rect", tip, x=chart.x(first), y=y, width=width, height=_LANE, kind=lane.colour)


def _add_area(chart: Chart, lane: Lane, spans: Array, y: int, length: int) -> None:
    edges = np.unique(np.linspace(0, length, _COLUMNS + 1).round())
    heights = (busy_shares(spans, edges) / lane.capacity).clip(0, 1) * _LANE
    steps = "".join(
        f"V{y + _LANE - height:.1f}H{chart.x(edge):.1f}" for height, edge in zip(heights, edges[1:])
    )
    chart.add("path", d=f"M{chart.left} {y + _LANE}{steps}V{y + _LANE}Z", kind=lane.colour)


def pareto_plot(rows: Rows, keys: Sequence[str], objectives: Sequence[str]) -> str:
    by_model: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        by_model.setdefault(row["model"], []).append(row)
    charts = [_panel(name, group, keys, objectives) for name, group in by_model.items()]
    width = max((chart.width for chart in charts), default=_PANEL_WIDTH)
    panels = [
        chart.svg(name, y=at * _PANEL_HEIGHT, width=chart.width, height=_PANEL_HEIGHT)
        for at, (name, chart) in enumerate(zip(by_model, charts))
    ]
    height = _PANEL_HEIGHT * len(panels) + 8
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
    chart = Chart(_axis(x, feasible), _axis(y, feasible), _PANEL_WIDTH, _PANEL_HEIGHT, left=84, top=58)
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
    count = min(len(best), _LEGEND_ROWS)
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
        chart.width += round(max(map(len, column)) * _LEGEND_LETTER) + 16
        for line, text in enumerate(column):
            kind = "strong" if column is texts[0] or not line else ""
            chart.text(text, chart.width - 16, chart.top + 10 + line * _ROW_HEIGHT, "end", kind)
