"""How much room a call gives to each group of rows, and arrays that fill that room."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pmlang.api.executable import MAX_SPECIALISATIONS
from pmlang.api.reference_target import default_device
from pmlang.backends.planning.device import DeviceArray
from pmlang.backends.planning.dynamic_rows import BLOCK
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array
from pmlang.lang.node import Node

_SMALL_GRAIN = 16
_FIRST_SPARE, _LATER_SPARE = 1 + 1 / 32, 1.5  # once a count has outgrown its room, it is likely to again
_LEAST_BLOCKS = 12  # where those that are spare cost no time
_CHEAP_ROWS = 1 << 16  # room for this many costs a smaller cloud next to nothing

Shape = tuple[int, ...]


class Capacities:
    """Chooses the padded row counts of a call, each a multiple of its grain, among earlier ones if it can."""

    def __init__(self, groups: Sequence[Sequence[Node]], skips_spare_blocks: bool) -> None:
        self.grains = [
            _SMALL_GRAIN if any(n.kwargs.get("is_small") for n in group) else BLOCK for group in groups
        ]
        self.need_kernels = True  # whether new ones mean new kernels
        self._least = [
            grain * _LEAST_BLOCKS if skips_spare_blocks and grain == BLOCK else grain for grain in self.grains
        ]
        self._known: list[Shape] = []

    def choose(self, counts: Sequence[int]) -> Shape:
        fitting = [capacity for capacity in self._known if all(map(_holds, capacity, counts))]
        if not self.need_kernels:
            fitting = [capacity for capacity in fitting if sum(capacity) <= 4 * sum(counts) + _CHEAP_ROWS]
        if fitting:
            return min(fitting, key=sum)
        spare = _LATER_SPARE if self._known else _FIRST_SPARE
        wanted = [n and max(int(n * spare), least) for n, least in zip(counts, self._least)]
        self._known = [*self._known, tuple(map(_rounded, wanted, self.grains))][-MAX_SPECIALISATIONS:]
        return self._known[-1]


def _rounded(rows: int, grain: int) -> int:
    """The next of some capacities that are at most an eighth apart, so that processes share kernels."""
    step = grain << max((rows // grain).bit_length() - 4, 0)
    return ceil_div(rows, step) * step


def _holds(capacity: int, count: int) -> bool:
    """With no real row, there is none to repeat."""
    return count <= capacity and (count > 0 or capacity == 0)


def padded(values: Array, shape: Shape) -> Array:
    """An array whose last entries along each axis are repeated up to `shape`."""
    if values.shape == shape or not values.size:
        return values.reshape(shape)
    return np.pad(values, [(0, new - old) for old, new in zip(values.shape, shape)], mode="edge")


def cropped(values: Array, shape: Shape) -> Array:
    return np.ascontiguousarray(values[tuple(map(slice, shape))])


class CroppedArray(DeviceArray):
    """The real part of a padded result. Whatever it is fed to reads it through the host."""

    __slots__ = ("_whole",)

    def __init__(self, whole: DeviceArray, shape: Shape) -> None:
        super().__init__(default_device(), shape, whole.dtype)
        self._whole = whole

    def numpy(self) -> Array:
        return cropped(self._whole.numpy(), self.shape)
