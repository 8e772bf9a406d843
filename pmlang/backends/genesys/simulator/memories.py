"""The simulated DRAM and scratchpads, and the strided walks that address them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pmlang.backends.genesys.isa import ProgramError
from pmlang.ir.dtypes import Array


class Walk(NamedTuple):
    """base + the sum of index * stride, at each point of a loop nest, outermost loop first."""

    base: int
    counts: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def points(self) -> int:
        return math.prod(self.counts)

    @property
    def bounds(self) -> tuple[int, int]:
        reaches = [(count - 1) * stride for count, stride in zip(self.counts, self.strides)]
        backwards = sum(reach for reach in reaches if reach < 0)
        return self.base + backwards, self.base + sum(reaches) - backwards

    def along(self, loops: Sequence[int]) -> Walk:
        """Only the loops at these positions, in that order, from 0."""
        return Walk(0, tuple(self.counts[at] for at in loops), tuple(self.strides[at] for at in loops))

    def is_one_to_one(self) -> bool:
        """Whether each loop strides past all that the shorter ones reach, so that no position comes twice."""
        reach = 0
        for stride, count in sorted(zip(map(abs, self.strides), self.counts)):
            if count > 1 and stride <= reach:
                return False
            reach += stride * (count - 1)
        return True

    def first_shared(self, other: Walk) -> int | None:
        """The lowest position that both walks visit."""
        (low, high), (other_low, other_high) = self.bounds, other.bounds
        if high < other_low or other_high < low:
            return None
        start, end = min(low, other_low), max(high, other_high)
        marks = np.zeros((2, end + 1 - start), bool)
        for walk, visited in zip((self, other), marks):
            counts = [count if stride else 1 for count, stride in zip(walk.counts, walk.strides)]
            np.ndarray(counts, bool, visited, walk.base - start, walk.strides)[...] = True
        shared = marks[0] & marks[1]
        return start + int(shared.argmax()) if shared.any() else None

    def positions(self) -> Array:
        """An array with one axis for each loop."""
        result = np.array(self.base)
        for count, stride in zip(self.counts, self.strides):
            result = result[..., None] + np.arange(count) * stride
        return result


class Memory:
    """DRAM, which knows which of its bytes have been written."""

    def __init__(self, size: int) -> None:
        self.bytes = np.zeros(size, np.uint8)
        self.written = np.zeros(size, bool)

    def write(self, address: int, values: Array) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self.scatter(Walk(address, (data.size,), (1,)), data)

    def read(self, address: int, count: int, dtype: np.typing.DTypeLike) -> Array:
        return self.gather(Walk(address, (count * np.dtype(dtype).itemsize,), (1,))).view(dtype)

    def gather(self, walk: Walk) -> Array:
        written = self._view(self.written, walk)
        if not written.all():
            first = np.unravel_index(written.argmin(), written.shape)
            raise ProgramError(
                f"reads byte {walk.base + np.dot(first, walk.strides)} of DRAM, which was never written"
            )
        return self._view(self.bytes, walk).flatten()

    def scatter(self, walk: Walk, data: Array) -> None:
        self._view(self.bytes, walk)[...] = data.reshape(walk.counts)
        self._view(self.written, walk)[...] = True

    def forget(self, walk: Walk) -> None:
        self._view(self.written, walk)[...] = False

    def _view(self, array: Array, walk: Walk) -> Array:
        low, high = walk.bounds
        if walk.points and (low < 0 or high >= array.size):
            raise ProgramError(f"overruns DRAM: it reaches byte {low if low < 0 else high} of {array.size}")
        return np.ndarray(walk.counts, array.dtype, array, walk.base, walk.strides)


class Scratchpad:
    """Rows of accumulators. Nothing is kept from one block to the next."""

    def __init__(self, name: str, rows: int, lanes: int) -> None:
        self.name = name
        self.values = np.zeros((rows, lanes), np.int64)
        self.written = np.zeros(rows, bool)

    def __getitem__(self, rows: Array | slice) -> Array:
        if not self.written[rows].all():
            row = np.arange(self.written.size)[rows][~self.written[rows]].flat[0]
            raise ProgramError(f"reads row {row} of {self.name}, which was never written")
        return self.values[rows]

    def __setitem__(self, rows: Array | slice, values: Array) -> None:
        self.values[rows] = values
        self.written[rows] = True
