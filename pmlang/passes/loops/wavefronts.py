"""Skewing a nest of two loops with short dependences, so that the points of a wavefront are an index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pmlang.ir import Affine, Const, Expr, Loop, Statement, affine, build
from pmlang.ir.program import Step
from pmlang.ir.sizes import hint
from pmlang.passes.loops.arrays import Arrays, at_counters, is_regular, margins
from pmlang.passes.loops.dependence import Dependences
from pmlang.passes.loops.vectorising import vectorised

_MOST_SKEW = 3
_SHORTEST = 16  # trips of either loop, below which wavefronts are mostly edges
_SMALL = 16  # points of a statement, beyond which it has vectors of its own
_MANY_SWEEPS = 8  # which pay for laying the arrays out by wavefronts
_ROWS = 4  # whose chains of dependent instructions overlap
_TILE_ROWS, _TILE_COLUMNS = 32, 128  # at least: a few microseconds of work


class _Nest:
    """for i: for j: S(i, j), in which each point may be made at the time j + skew * i."""

    def __init__(self, outer: Loop, inner: Loop, known: Sequence[Affine], arrays: Arrays) -> None:
        self.outer, self.inner, self._known, self._arrays = outer, inner, known, arrays
        self._dependences = Dependences(outer, known)
        self._pairs = list(self._dependences.conflicts(inner, inner, folds_commute=True))
        i, j = affine(outer.counter), affine(inner.counter)
        is_short = all(
            not (a - b).terms
            for one, other in self._pairs
            for a, b in zip(one.element.subscripts, other.element.subscripts)
        )
        skews = (skew for skew in range(_MOST_SKEW + 1) if is_short and not self._may_depend(-j - i * skew))
        self.skew = next(skews, None)

    @staticmethod
    def of(outer: Loop, known: Sequence[Affine], arrays: Arrays) -> _Nest | None:
        inner, *others = outer.body
        if others or not isinstance(inner, Loop) or not is_regular(outer) or not is_regular(inner):
            return None
        is_scalar = all(isinstance(step, Statement) and hint(step.points) <= _SMALL for step in inner.body)
        is_long = min(hint(outer.counter.extent), hint(inner.counter.extent)) >= _SHORTEST
        is_whole = set(inner.results) == set(outer.results)
        return _Nest(outer, inner, known, arrays) if is_scalar and is_long and is_whole else None

    def _may_depend(self, gap: Affine) -> bool:
        """Whether a point may depend on one in an earlier row, with a gap between them of at least 0."""
        later = affine(self.outer.counter) - 1
        return any(self._dependences.meet(*pair, later, gap) for pair in self._pairs)

    def _loop(self, extent: int, trips: Expr | None = None) -> tuple[Loop, Affine]:
        """A loop that is yet to be given its body, and its counter."""
        counter = self._arrays.counter(extent)
        return replace(self.outer, counter=counter, trips=build.as_value(trips or affine(extent))), affine(
            counter
        )

    def _at(self, i: Affine, j: Affine) -> tuple[Step, ...]:
        return at_counters(self.inner.body, {self.outer.counter: i, self.inner.counter: j})

    def by_wavefronts(self, skew: int) -> list[Step] | None:
        i, j = affine(self.outer.counter), affine(self.inner.counter)
        waves, wave = self._loop((j + i * skew).high + 1)
        place = wave - i * skew
        within = [place, *(margin + j - place for margin in margins(self.inner))]
        body = vectorised(replace(self.outer, body=self._at(i, place)), self._known, self._arrays, within)
        return body and [replace(waves, body=tuple(body))]

    def by_tiles(self, skew: int, height: int, length: int) -> list[Step] | None:
        """The tiles on a diagonal are independent. What whole tiles leave over is made as it was written."""
        is_forward = not self._may_depend(-affine(self.inner.counter) - 1)
        across = max(length // _TILE_COLUMNS, 1) if is_forward and height >= 4 * _TILE_ROWS else 1
        rows = _TILE_ROWS if across > 1 else height - height % _ROWS
        down, columns = height // rows, length // across
        (diagonals, diagonal), (tiles, tile) = self._loop(down + across - 1), self._loop(across)
        band, count = diagonal - tile, rows // _ROWS
        is_inside = build.apply("min", (band + 1) * count, (down - band) * count)
        strips, strip = self._loop(count, build.apply("min", affine(count), is_inside))
        body = self._strip(skew, band * rows + strip * _ROWS, tile * columns, columns)
        whole = replace(diagonals, body=(replace(tiles, body=(replace(strips, body=body),)),))
        top, left = down * rows, across * columns
        edges = [(0, top, left, length - left), (top, height - top, 0, length)]
        return [whole, *(self._as_written(*edge) for edge in edges if edge[1] and edge[3])]

    def _as_written(self, top: int, height: int, left: int, length: int) -> Loop:
        (rows, row), (columns, column) = self._loop(height), self._loop(length)
        return replace(rows, body=(replace(columns, body=self._at(row + top, column + left)),))

    def _strip(self, skew: int, top: Affine, left: Affine, length: int) -> tuple[Step, ...]:
        """A few rows, each some columns behind the one above it, between two corners that set them so."""
        lag = skew * (_ROWS - 1)
        (rows, row), (waves, wave) = self._loop(_ROWS), self._loop(length - lag)
        front = [step for at in range(_ROWS) for step in self._at(top + at, left + wave + lag - at * skew)]
        if not lag:
            return (replace(waves, body=tuple(front)),)
        corners = []
        for first, count in [(left, lag - row * skew), (left + length - row * skew, row * skew)]:
            columns, column = self._loop(lag, count)
            corners.append(replace(rows, body=(replace(columns, body=self._at(top + row, first + column)),)))
        return corners[0], replace(waves, body=tuple(front)), corners[1]


def skewed(outer: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """for i: for j: S(i, j)  ->  for w: S(i, w - skew * i) for every i at once."""
    nest = _Nest.of(outer, known, arrays)
    return None if nest is None or nest.skew is None else nest.by_wavefronts(nest.skew)


def skewed_in_cache(outer: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    """A long wavefront lies across an array's rows, so it suits only arrays that are worth turning."""
    nest = _Nest.of(outer, known, arrays)
    if nest is None or nest.skew is None:
        return None
    if any(margin.high >= _MANY_SWEEPS - 1 and not margin.indices <= {*outer.counters} for margin in known):
        return nest.by_wavefronts(nest.skew)
    match outer.trips, nest.inner.trips:
        case Const(height), Const(length):
            return nest.by_tiles(nest.skew, height, length)
    return None
