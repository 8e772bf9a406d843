"""Axes and marks in SVG. Colours come from the style sheet, so that they follow the reader's theme."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pmlang.api.pictures.markup import Markup, tag
from pmlang.api.pictures.wording import brief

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

Point = tuple[float, float]
_LETTER_WIDTH = 6.6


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
