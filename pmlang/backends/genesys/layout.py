"""How a tensor lies in DRAM: its lane axis last, in whole rows, inside margins that hold its padding."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pmlang.backends.genesys.conventions import element_type, limits
from pmlang.backends.genesys.memories import Memory, Walk
from pmlang.errors import DTypeError
from pmlang.ir import Affine, Tensor, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array, DType


@dataclass(eq=False)
class Layout:
    """`axis` is cut into groups of `group` elements, and the place in a group becomes a new last axis.

    Without an axis, each element has a row to itself.
    """

    tensor: Tensor
    axis: int | None
    group: int
    lanes: int
    bits: int
    fill: int | None = None  # None while no reader cares
    feeds_array: bool = False
    address: int = 0
    margins: list[list[int]] = field(init=False)

    def __post_init__(self) -> None:
        self.margins = [[0, 0] for _ in self.shape]

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = (
            size // self.group if axis == self.axis else size for axis, size in enumerate(self.tensor.shape)
        )
        return (*sizes, self.group)

    @property
    def dtype(self) -> DType:
        return element_type(self.bits)

    @property
    def is_grouped(self) -> bool:
        return self.axis is not None and self.group < self.tensor.shape[self.axis]

    def place(self, subscripts: Sequence[Affine]) -> tuple[Affine, ...]:
        """Where an element is, as a subscript for each axis of `shape`."""
        if self.axis is None:
            return (*subscripts, affine(0))
        along = subscripts[self.axis]
        outer, inner = (along // self.group, along % self.group) if self.is_grouped else (affine(0), along)
        return (*subscripts[: self.axis], outer, *subscripts[self.axis + 1 :], inner)

    def can_pad(self, place: Sequence[Affine], fill: int) -> bool:
        """Whether the margins can give `fill` wherever `place` is outside. Unused lanes hold anything."""
        low, high = limits(self.bits)
        in_unused_lanes = place[-1].high >= self.group and self.group % self.lanes
        return self.fill in (None, fill) and low <= fill <= high and not in_unused_lanes

    def make_room(self, place: Sequence[Affine]) -> None:
        for margin, position, size in zip(self.margins, place, self.shape):
            margin[:] = max(margin[0], -position.low), max(margin[1], position.high + 1 - size)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        *sizes, row = (before + size + after for (before, after), size in zip(self.margins, self.shape))
        reach = self.margins[-1][0] + ceil_div(self.group, self.lanes) * self.lanes
        return (*sizes, ceil_div(max(row, reach), self.lanes) * self.lanes)

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        shape = self.padded_shape
        return tuple(math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape)))

    @property
    def size(self) -> int:
        """In bytes, with a spare row, since a load that starts within the last row runs past it."""
        return (math.prod(self.padded_shape) + self.lanes) * self.dtype.itemsize

    @property
    def origin(self) -> int:
        return self.address + sum(before * stride for (before, _), stride in zip(self.margins, self.strides))

    @property
    def geometry(self) -> Hashable:
        return self.shape, *map(tuple, self.margins), self.bits, self.fill

    @property
    def _interior(self) -> Walk:
        return Walk(
            self.origin, (*self.shape[:-1], self.group * self.dtype.itemsize), (*self.strides[:-1], 1)
        )

    def clear(self, memory: Memory) -> None:
        """Write the margins, and leave the rest unwritten."""
        memory.write(self.address, np.full(self.size // self.dtype.itemsize, self.fill or 0, self.dtype))
        memory.forget(self._interior)

    def write(self, memory: Memory, values: Array) -> None:
        stored = narrowed(values, self.bits, self.tensor.name)
        if self.axis is not None:
            cut = (*self.shape[: self.axis + 1], self.group, *self.shape[self.axis + 1 : -1])
            stored = np.moveaxis(stored.reshape(cut), self.axis + 1, -1)
        memory.scatter(self._interior, stored.ravel().view(np.uint8))

    def read(self, memory: Memory) -> Array:
        stored = memory.gather(self._interior).view(self.dtype).reshape(self.shape)
        stored = stored if self.axis is None else np.moveaxis(stored, -1, self.axis + 1)
        return stored.reshape(self.tensor.shape).astype(self.tensor.dtype)


def narrowed(values: Array, bits: int, name: str) -> Array:
    low, high = limits(bits)
    for extreme in (int(values.min()), int(values.max())):
        if not low <= extreme <= high:
            raise DTypeError(
                f"'{name}' holds {extreme}, but the unit that reads it takes {bits}-bit integers"
            )
    return values.astype(element_type(bits))
