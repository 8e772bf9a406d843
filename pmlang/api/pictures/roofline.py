"""Work done each cycle against work done for each byte moved, under the machine's limits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pmlang.api.pictures.charts import Axis, Chart
from pmlang.api.pictures.markup import Markup
from pmlang.api.pictures.wording import brief

_MAX_LABELS = 12  # for those that lose the most cycles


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
