"""The coordinate work of the sparse operators, as host steps. In a table, -1 stands for an absent row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang.errors import DTypeError, FeedError, LimitError, ShapeError
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import INT32, Array, kind_of
from pmlang.lang.feeds import as_size, conform
from pmlang.lang.host_steps import step
from pmlang.ops.sparse.geometry import Geometry
from pmlang.ops.sparse.sites import Sites, sorted_keys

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
