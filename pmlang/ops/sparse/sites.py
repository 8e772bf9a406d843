"""Sets of lattice sites, and searches in them. Sites are compared through one integer key each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmlang.errors import LimitError
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array
from pmlang.ops.sparse.geometry import Geometry

_INT32 = np.iinfo(np.int32)


class Box:
    """Numbers the sites of a box in (batch, x, y, z) order. Sites come as four rows of int64."""

    def __init__(self, *groups: Array, reach: Sequence[int] = (0, 0, 0, 0)) -> None:
        """The box around some groups of sites, with `reach` more on the high side."""
        filled = [group for group in groups if group.size] or [np.zeros((4, 1), np.int64)]
        self.low = np.min([coordinates.min(axis=1) for coordinates in filled], axis=0).tolist()
        high = np.max([coordinates.max(axis=1) for coordinates in filled], axis=0).tolist()
        spans = [top + more - bottom + 1 for bottom, top, more in zip(self.low, high, reach)]
        self.steps = [math.prod(spans[axis + 1 :]) for axis in range(4)]
        self.volume = math.prod(spans)
        # Python's integers serve the rare cloud that is too spread out for 64 bits.
        self.dtype = np.int32 if self.volume < 2**30 else np.int64 if self.volume < 2**62 else object

    def keys(self, columns: Array) -> Array:
        keys = (columns[3] - self.low[3]).astype(self.dtype)
        for column, low, step in zip(columns[:3], self.low, self.steps):
            keys += (column - low).astype(self.dtype) * step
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
            wanted = corners + sum(t * gap * step for t, gap, step in zip(tap, gaps, box.steps[1:]))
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
