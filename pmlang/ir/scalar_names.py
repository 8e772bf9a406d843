"""The names of scalar rows. They are computed and parsed, never stored one by one."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pmlang.ir.dtypes import Array

_ELEMENT = re.compile(
    r"(.*)\(((?:0|[1-9]\d{0,17})(?:,|(?:, (?:0|[1-9]\d{0,17}))+))\)(\d*)", re.DOTALL | re.ASCII
)
ONE = range(1)


@dataclass(frozen=True, eq=False, slots=True)
class Segment:
    """Names consecutive rows `stem(coordinates)suffix`, or one row `stem` if `shape` is empty.

    Rows come in runs of `run`, with consecutive positions in `shape`. `firsts` has each run's first
    position, in increasing order.
    """

    stem: str
    shape: tuple[int, ...] = ()
    firsts: Array | range = ONE
    run: int = 1
    suffix: str = ""

    def __len__(self) -> int:
        return len(self.firsts) * self.run

    def name(self, offset: int) -> str:
        if not self.shape:
            return self.stem
        position, coordinates = int(self.firsts[offset // self.run]) + offset % self.run, []
        for extent in reversed(self.shape):
            position, coordinate = divmod(position, extent)
            coordinates.append(coordinate)
        return f"{self.stem}{tuple(reversed(coordinates))}{self.suffix}"

    def offset(self, coordinates: Sequence[int]) -> int | None:
        position = position_in(self.shape, coordinates)
        if position is None:
            return None
        if isinstance(self.firsts, range):
            group = min((position - self.firsts.start) // self.firsts.step, len(self.firsts) - 1)
        else:
            group = int(np.searchsorted(self.firsts, position, side="right")) - 1
        within = position - int(self.firsts[group]) if group >= 0 else self.run
        return group * self.run + within if within < self.run else None


def element_stem(path: str, name: str) -> str:
    """What stands before the coordinates in the name of an element: its array is its parent."""
    return f"{path}/{name}"


def split_name(name: str) -> tuple[str, tuple[int, ...], str] | None:
    """The stem, coordinates and suffix of an element's name."""
    match = _ELEMENT.fullmatch(name)
    return match and (match[1], tuple(int(number) for number in match[2].rstrip(",").split(",")), match[3])


def array_of(stem: str) -> str | None:
    """The path of the array whose elements have this stem: "layer/t" for "layer/t/t"."""
    for cut in (at for at, letter in enumerate(stem) if letter == "/"):
        if stem[:cut] == stem[cut + 1 :] or stem[:cut].endswith(stem[cut:]):
            return stem[:cut]
    return None


def position_in(shape: Sequence[int], coordinates: Sequence[int]) -> int | None:
    if len(shape) != len(coordinates) or any(at >= extent for at, extent in zip(coordinates, shape)):
        return None
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(coordinates))


class RowNames:
    """Both directions between rows and their names."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._starts = [0, *itertools.accumulate(map(len, segments))]
        self._numbers = {
            (segment.stem, segment.suffix, bool(segment.shape)): k for k, segment in enumerate(segments)
        }

    def __iter__(self) -> Iterator[str]:
        return (segment.name(offset) for segment in self._segments for offset in range(len(segment)))

    def name(self, row: int) -> str:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._segments[number].name(row - self._starts[number])

    def row(self, name: str) -> int | None:
        if (number := self._numbers.get((name, "", False))) is not None:
            return self._starts[number]
        parts = split_name(name)
        if parts is None or (number := self._numbers.get((parts[0], parts[2], True))) is None:
            return None
        offset = self._segments[number].offset(parts[1])
        return None if offset is None else self._starts[number] + offset

    def rows_of(self, stem: str, suffix: str = "") -> range:
        """The rows of the segment with this stem, or the one row with this name."""
        number = self._numbers.get((stem, suffix, True), self._numbers.get((stem, suffix, False)))
        return range(0) if number is None else range(self._starts[number], self._starts[number + 1])
