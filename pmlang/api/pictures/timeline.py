"""When each part of a machine is busy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pmlang.api.pictures.charts import Axis, Chart
from pmlang.api.pictures.markup import Markup, tag
from pmlang.api.pictures.wording import shortened
from pmlang.ir.dtypes import Array

_WIDTH, _LANE, _GAP, _STRIP = 1000, 30, 8, 24
_MAX_BARS = 250
_COLUMNS = 440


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
