"""The coordinate work of the sparse operators: kernels' geometry, sets of sites, and the host steps on them.

Sites are compared through one integer key each. In a table, -1 stands for an absent row.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pmlang.errors import DTypeError, FeedError, GraphError, LimitError, ShapeError
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import INT32, Array, kind_of
from pmlang.lang.feeds import as_size, conform
from pmlang.lang.host import step
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_tuple

MAX_TAPS = 32**3
_MAX_SETTING = 2**24

Triple = tuple[int, ...]


def as_triple(value: Any, what: str, least: int = 1) -> Triple:
    """One whole number for each of x, y and z."""
    values = as_tuple(value)
    is_valid = all(isinstance(value, int | np.integer) and least <= value <= _MAX_SETTING for value in values)
    if len(values) not in (1, 3) or not is_valid:
        message = f"the {what} must be one or three whole numbers from {least} to {_MAX_SETTING}"
        raise GraphError(f"{message}, not {value!r}", user_source())
    return tuple(map(int, values)) * (3 // len(values))


class Geometry(NamedTuple):
    """Tap `t` links the coarse site `c` with the fine site `c * stride + t * dilation - padding`."""

    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @classmethod
    def of(cls, size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Geometry:
        made = cls(
            as_triple(size, "kernel size"),
            as_triple(stride, "stride"),
            as_triple(padding, "padding", 0),
            as_triple(dilation, "dilation"),
        )
        if made.taps > MAX_TAPS:
            raise LimitError(f"a kernel of size {made.size} has more than {MAX_TAPS} taps", user_source())
        return made

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def is_identity(self) -> bool:
        return self == POINTWISE

    @property
    def axes(self) -> list[tuple[int, int, int, int]]:
        """The size, stride, padding and dilation along each of x, y and z."""
        return list(zip(self.size, self.stride, self.padding, self.dilation))

    @property
    def periods(self) -> Triple:
        """How far apart, along each axis, the taps are that can reach one fine site."""
        return tuple(s // math.gcd(s, d) for _, s, _, d in self.axes)

    @property
    def overlap(self) -> Triple:
        """How many taps, along each axis, can reach one fine site."""
        return tuple(ceil_div(k, period) for k, period in zip(self.size, self.periods))


POINTWISE = Geometry.of(1)


_INT32 = np.iinfo(np.int32)


class Box:
    """Numbers the sites of a box in (batch, x, y, z) order. Sites come as four rows of int64."""

    def __init__(self, *groups: Array, reach: Sequence[int] = (0, 0, 0, 0)) -> None:
        """The box around some groups of sites, with `reach` more on the high side."""
        filled = [group for group in groups if group.size] or [np.zeros((4, 1), np.int64)]
        self.low = np.min([coordinates.min(axis=1) for coordinates in filled], axis=0).tolist()
        high = np.max([coordinates.max(axis=1) for coordinates in filled], axis=0).tolist()
        spans = [top + more - bottom + 1 for bottom, top, more in zip(self.low, high, reach)]
        self.strides = [math.prod(spans[axis + 1 :]) for axis in range(4)]
        self.volume = math.prod(spans)
        # Python's integers serve the rare cloud that is too spread out for 64 bits.
        self.dtype = np.int32 if self.volume < 2**30 else np.int64 if self.volume < 2**62 else object

    def keys(self, columns: Array) -> Array:
        keys = (columns[3] - self.low[3]).astype(self.dtype)
        for column, low, stride in zip(columns[:3], self.low, self.strides):
            keys += (column - low).astype(self.dtype) * stride
        return keys


@dataclass(frozen=True, eq=False)
class Sites:
    """Distinct sites, sorted. `rows` has the row of each in its tensor, or is None if that is sorted too."""

    columns: Array
    rows: Array | None = None

    @classmethod
    def distinct(cls, columns: Array) -> Sites:
        """The sites that occur among some, as a new support."""
        if columns.size and (columns.min() < _INT32.min or columns.max() > _INT32.max):
            raise LimitError("the result would have a coordinate that doesn't fit in 32 bits")
        order, keys = sorted_keys(columns)
        is_first = np.ones(len(keys), bool)
        is_first[1:] = keys[1:] != keys[:-1]
        return cls(columns.take(order[is_first], axis=1))

    def __len__(self) -> int:
        return self.columns.shape[1]

    @cached_property
    def _ranks(self) -> Array:
        ranks = np.empty(len(self), np.intp)
        ranks[self.rows] = np.arange(len(self))
        return ranks

    def by_row(self, values: Array) -> Array:
        """An array with one entry for each sorted site, in the order of the tensor's rows."""
        return np.ascontiguousarray(values) if self.rows is None else values.take(self._ranks, axis=0)

    def find(
        self,
        columns: Array,
        size: Sequence[int] = (1, 1, 1),
        gaps: Sequence[int] = (1, 1, 1),
        is_mutual: bool = False,
    ) -> Array:
        """table[t, n]: the row at tap `t` of a window that starts at site `n` of `columns`, or -1.

        Those must be sorted. If the windows are centred on these very sites, neighbours are mutual,
        and half of them need no search.
        """
        taps, count = math.prod(size), columns.shape[1]
        if taps * count > _INT32.max:
            raise LimitError(f"{count} sites with {taps} taps each are too many")
        box = Box(self.columns, columns, reach=[0, *((k - 1) * gap for k, gap in zip(size, gaps))])
        keys, corners = box.keys(self.columns), box.keys(columns)
        ended = np.append(keys, np.array([box.volume], box.dtype))
        rows_from_one = np.zeros(len(ended), np.int32)
        rows_from_one[:-1] = 1 + (np.arange(len(self)) if self.rows is None else self.rows)
        table = np.zeros((taps, count + 1), np.int32)  # the first column takes the writes of absent pairs
        first = taps // 2 if is_mutual else 0
        for number, tap in list(enumerate(itertools.product(*map(range, size))))[first:]:
            wanted = corners + sum(t * gap * stride for t, gap, stride in zip(tap, gaps, box.strides[1:]))
            if is_mutual and number == first:
                at = np.arange(count)
            elif tap[2] == 0 or gaps[2] > 1:
                at = _merged_places(keys, wanted)
            is_present = ended.take(at, mode="clip") == wanted
            np.multiply(rows_from_one.take(at, mode="clip"), is_present, out=table[number, 1:])
            at += is_present  # where the next site along z would be
            if is_mutual and number > first:
                table[taps - 1 - number][at * is_present] = rows_from_one[:-1]
        table -= 1
        return table[:, 1:]

    def windows(self, coarse: Sites, geometry: Geometry) -> Array:
        """table[t, c]: the row that tap `t` links with the sorted site `c` of `coarse`, or -1."""
        stride, padding = np.array([[1, *geometry.stride], [0, *geometry.padding]])[:, :, None]
        is_mutual = coarse.columns is self.columns and all(
            s == 1 and 2 * p == d * (k - 1) and k % 2 for k, s, p, d in geometry.axes
        )
        return self.find(coarse.columns * stride - padding, geometry.size, geometry.dilation, is_mutual)

    def coarser(self, geometry: Geometry, ends: Sequence[int] | None) -> Sites:
        """The coarse sites, from 0 and below `ends`, that some tap links with one of these."""
        columns = self.columns
        for axis, (size, stride, padding, dilation) in enumerate(geometry.axes, 1):
            reached = columns[axis] + padding
            if dilation == 1:
                places = reached // stride - np.arange(ceil_div(size, stride))[:, None]
                is_linked = reached - places * stride < size
            else:
                starts = reached - np.arange(size)[:, None] * dilation
                places = starts // stride
                is_linked = places * stride == starts
            is_linked &= places >= 0
            if ends is not None:
                is_linked &= places < ends[axis - 1]
            columns = _moved(columns, axis, places, is_linked)
        return Sites.distinct(columns)

    def finer(self, geometry: Geometry) -> Sites:
        """The fine sites that some tap links with one of these."""
        columns = self.columns
        for axis, (size, stride, padding, dilation) in enumerate(geometry.axes, 1):
            places = columns[axis] * stride - padding + np.arange(size)[:, None] * dilation
            columns = _moved(columns, axis, places, np.ones(places.shape, bool))
        return Sites.distinct(columns)


def _merged_places(keys: Array, wanted: Array) -> Array:
    """`searchsorted` for sorted queries, in linear time: a stable sort merges two sorted runs."""
    merged = np.concatenate([wanted * 2, keys * 2 + 1])
    merged.sort(kind="stable")
    return np.flatnonzero(merged & 1 == 0) - np.arange(len(wanted))


def sorted_keys(columns: Array) -> tuple[Array, Array]:
    """The stable order that sorts some sites, and their keys in that order."""
    box = Box(columns)
    keys, bits = box.keys(columns), columns.shape[1].bit_length()
    if box.volume << bits >= 2**63:
        order = np.argsort(keys, kind="stable")
        return order, keys[order]
    tagged = np.sort((keys.astype(np.int64) << bits) + np.arange(len(keys)))  # twice as fast as argsort
    return tagged & ((1 << bits) - 1), tagged >> bits


def _moved(columns: Array, axis: int, places: Array, is_kept: Array) -> Array:
    """Each site at each of its places along one axis. Repeats are dropped before they multiply."""
    moved = np.concatenate([columns] * len(places), axis=1)
    moved[axis] = places.reshape(-1)
    moved = moved if is_kept.all() else moved.compress(is_kept.reshape(-1), axis=1)
    return Sites.distinct(moved).columns if axis < 3 and moved.size > columns.size else moved


MAX_BATCHES = 2**24
_NEARBY = 1 << 13  # the sites that are regrouped among themselves
CHUNK = 64  # the rows that global pooling combines first

Settings = Sequence[Sequence[int]]  # a Geometry, as plain data


def _active_count(active: Any, rows: int) -> int:
    count = rows if active is None else as_size(active, "the number of active rows")
    if not 0 <= count <= rows:
        raise FeedError(f"the number of active rows is {count}, but there are {rows} rows")
    return count


def _refuse_negative(batches: Array, name: str) -> None:
    if batches.min(initial=0) < 0:
        row = int(np.argmin(batches))
        raise FeedError(f"row {row} of '{name}' has the batch number {batches[row]}, which is negative")


@step
def given_sites(coords: Array, active: Any, rows: int, extent: Sequence[int] | None, name: str) -> Sites:
    if np.shape(coords) != (rows, 4):
        raise ShapeError(f"'{name}' must have shape ({rows}, 4), not {np.shape(coords)}")
    coords = conform(coords[: _active_count(active, rows)], INT32, name)
    columns = np.ascontiguousarray(coords.T, np.int64)
    _refuse_negative(columns[0], name)
    if extent is not None and (outside := ((coords < 0) | (coords >= extent)).any(axis=1)).any():
        row = int(np.argmax(outside))
        site = tuple(coords[row].tolist())
        raise FeedError(f"row {row} of '{name}' is {site}, outside the spatial range {tuple(extent)}")
    order, keys = sorted_keys(columns)
    if (repeats := np.flatnonzero(keys[1:] == keys[:-1])).size:
        first, second = order[repeats[0] :][:2]
        site = tuple(coords[first].tolist())
        raise FeedError(f"'{name}' has duplicate coordinates: rows {first} and {second} are both {site}")
    return Sites(columns) if (order[1:] > order[:-1]).all() else Sites(columns.take(order, axis=1), order)


@step
def site_count(sites: Sites) -> int:
    return len(sites)


@step
def site_coordinates(sites: Sites) -> Array:
    return sites.by_row(sites.columns.T.astype(INT32))


@step
def site_rows(sites: Sites) -> Array:
    return np.arange(len(sites), dtype=INT32)


@step
def sorted_sites(sites: Sites) -> Sites:
    return Sites(sites.columns)


@step
def sorted_rows(sites: Sites) -> Array:
    return site_rows(sites) if sites.rows is None else sites.rows.astype(INT32)


@step
def coarser_sites(sites: Sites, geometry: Settings, ends: Sequence[int] | None) -> Sites:
    return sites.coarser(Geometry.of(*geometry), ends)


@step
def finer_sites(sites: Sites, geometry: Settings) -> Sites:
    return sites.finer(Geometry.of(*geometry))


@step
def joined_sites(left: Sites, right: Sites, join: str) -> Sites:
    if join == "inner":
        return Sites(left.columns.compress(right.find(left.columns)[0] >= 0, axis=1))
    return Sites.distinct(np.concatenate([left.columns, right.columns], axis=1))


@step
def window_table(fine: Sites, coarse: Sites, geometry: Settings) -> Array:
    return coarse.by_row(fine.windows(coarse, Geometry.of(*geometry)).T)


@step
def grouped_windows(fine: Sites, coarse: Sites, geometry: Settings) -> tuple[Array, Array]:
    """A table of windows in which those with the same taps come together, and each row's place in it.

    Kernels can then skip a tap for a whole tile. Only nearby sites are regrouped, so that the rows which
    they read stay in the cache.
    """
    table, count = fine.windows(coarse, Geometry.of(*geometry)), len(coarse)
    patterns = np.zeros(count, np.uint32)
    for found in table[:32]:
        patterns <<= 1
        patterns |= found >= 0
    keys = (patterns.astype(np.int64) << 32) + np.arange(count)
    grouped, places = np.empty(table.shape[::-1], INT32), np.empty(count, INT32)
    for start in range(0, count, _NEARBY):
        part = slice(start, start + _NEARBY)
        order = np.sort(keys[part]) & (2**32 - 1)
        places[order] = np.arange(start, start + len(order))
        np.ascontiguousarray(table[:, part].T).take(order - start, axis=0, out=grouped[part], mode="clip")
    return grouped, coarse.by_row(places)


@step
def part_of(parts: Sequence[Array], position: int) -> Array:
    return parts[position]


@step
def spread_tables(windows: Array, fine: Sites, geometry: Settings) -> Array:
    """rows[f, m] and taps[f, m]: each coarse row whose window covers the fine row `f`, and with which tap."""
    kernel = Geometry.of(*geometry)
    taps = np.indices(kernel.size).reshape(3, -1)
    slots = np.ravel_multi_index(tuple(taps // np.array(kernel.periods)[:, None]), kernel.overlap)
    width = math.prod(kernel.overlap)
    pairs = np.flatnonzero(windows >= 0)
    rows = pairs // kernel.taps
    tap = pairs - rows * kernel.taps
    places = windows.take(pairs) * np.int64(width) + slots.take(tap)
    tables = np.full((2, len(fine) * width), -1, INT32)
    tables[0][places], tables[1][places] = rows, tap
    return tables.reshape(2, len(fine), width)


@step
def batch_count(sites: Sites) -> int:
    return int(sites.columns[0, -1]) + 1 if len(sites) else 0


@step
def batch_sizes(sites: Sites, count: int, may_be_empty: bool) -> Array:
    numbers, needed = sites.columns[0], batch_count(sites)
    if needed > count:
        raise FeedError(f"a row has the batch number {needed - 1}, but the batch size is {count}")
    if count > MAX_BATCHES:
        raise LimitError(f"there are {count} batches, and the limit is {MAX_BATCHES}")
    sizes = np.diff(np.searchsorted(numbers, np.arange(count + 1))).astype(INT32)
    if not may_be_empty and not sizes.all():
        raise FeedError(f"batch {np.argmin(sizes)} has no rows, so it has no maximum")
    return sizes


@step
def chunk_count(sizes: Array) -> int:
    return int(np.sum(ceil_div(sizes, CHUNK)))


@step
def most_chunks(sizes: Array) -> int:
    return ceil_div(int(sizes.max(initial=1)), CHUNK)


@step
def chunk_table(sites: Sites, sizes: Array) -> Array:
    """table[k, j]: the rows, in chunks that each lie within one batch."""
    chunks = ceil_div(sizes, CHUNK)
    shifts = (np.cumsum(chunks) - chunks) * CHUNK - (np.cumsum(sizes) - sizes)
    table = np.full(chunk_count(sizes) * CHUNK, -1, INT32)
    ranks = np.arange(len(sites))
    table[ranks + np.repeat(shifts, sizes)] = ranks if sites.rows is None else sites.rows
    return table.reshape(-1, CHUNK)


@step
def batch_table(sizes: Array) -> Array:
    """table[j, b]: the chunks of each batch."""
    chunks, places = ceil_div(sizes, CHUNK), np.arange(most_chunks(sizes))[:, None]
    return np.where(places < chunks, np.cumsum(chunks) - chunks + places, -1).astype(INT32)


class Points:
    """The active points among `rows`: the batch of each, and its position in voxels."""

    def __init__(self, batches: Array, positions: Array, rows: int) -> None:
        self.batches, self.positions, self.rows = batches, positions, rows

    def cells(self, shift: float = 0.0) -> Array:
        return np.vstack([self.batches, np.floor(self.positions + np.float32(shift)).astype(np.int64).T])

    def filled(self, values: Array, fill: int) -> Array:
        """With a row of `fill` for each point that isn't active."""
        spare = np.full((self.rows - len(values), *values.shape[1:]), fill, values.dtype)
        return np.concatenate([values, spare])


@step
def given_points(
    points: Array, batches: Array | None, active: Any, rows: int, grid: Sequence[Sequence[float]], name: str
) -> Points:
    if np.shape(points) != (rows, 3):
        raise ShapeError(f"'{name}' must have shape ({rows}, 3), not {np.shape(points)}")
    if kind_of(points.dtype) not in "iuf":
        raise DTypeError(f"'{name}' must hold real numbers, not {points.dtype} values")
    count = _active_count(active, rows)
    size, origin = np.array(grid, np.float32)
    with np.errstate(all="ignore"):
        positions = (points[:count].astype(np.float32) - origin) / size
    if not (is_placed := np.abs(positions) < 2**31).all():
        row = int(np.argmin(is_placed.all(axis=1)))
        raise FeedError(f"row {row} of '{name}' is {tuple(points[row].tolist())}, which lies in no voxel")
    numbers = np.zeros(count, INT32) if batches is None else conform(batches[:count], INT32, "batch_indices")
    _refuse_negative(numbers, name)
    return Points(numbers, positions, rows)


@step
def point_count(points: Points) -> int:
    return len(points.batches)


@step
def voxel_sites(points: Points) -> Sites:
    return Sites.distinct(points.cells())


@step
def voxel_table(points: Points, voxels: Sites, shift: float, size: int) -> Array:
    """table[p, t]: the rows of the cube of `size` voxels a side that starts at each shifted point."""
    cells = points.cells(shift)
    order, _ = sorted_keys(cells)
    table = voxels.find(cells.take(order, axis=1), (size,) * 3)
    return points.filled(Sites(cells, order).by_row(table.T), -1)


@step
def voxel_members(points: Points, voxels: Sites) -> tuple[Array, Array]:
    """The row of each active point, and that of its voxel."""
    count = point_count(points)
    return np.arange(count, dtype=INT32), voxel_table(points, voxels, 0.0, 1)[:count, 0]


@step
def voxel_counts(homes: Array, voxels: Sites) -> Array:
    return np.bincount(homes, minlength=len(voxels)).astype(INT32)


@step
def corner_weights(points: Points) -> Array:
    """weights[p, t]: the share of each of the eight voxels around a point."""
    above = points.positions - np.floor(points.positions)
    x, y, z = np.stack([1 - above.T, above.T], axis=-1)
    return points.filled((x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).reshape(-1, 8), 0)
