"""How a tensor lies in DRAM: its lane axis last, in whole rows, inside margins that hold its padding."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from pmlang.backends.genesys.isa import element_type, from_bytes, limits, to_bytes
from pmlang.backends.genesys.simulator.memories import Memory, Walk
from pmlang.errors import DTypeError, UnsupportedError
from pmlang.ir import Affine, Index, Tensor, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array
from pmlang.ir.expr import Counter
from pmlang.passes.quantize.loops import Trip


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
    is_overrun: bool = False  # whether its own layer stores into its margins
    feeds_array: bool = False
    address: int = 0
    twin: tuple[Counter, Layout] | None = None  # a carried array's old and new values take turns
    margins: list[tuple[int, int]] = field(init=False)

    def __post_init__(self) -> None:
        self.margins = [(0, 0)] * len(self.shape)

    def on(self, trip: Trip | None) -> Layout:
        """Where the tensor lies on a trip. The last one leaves it in its own place."""
        if self.twin and trip and trip.counter is self.twin[0]:
            return self if (trip.counter.extent - trip.number) % 2 else self.twin[1]
        return self

    def can_follow(self, old: Layout) -> bool:
        """Whether the readers of `old` could read this in its place."""
        is_alike = (self.axis, self.group, self.bits) == (old.axis, old.group, old.bits)
        return is_alike and not (self.twin or self.is_overrun) and len({self.fill, old.fill, None}) < 3

    def row(self, number: int) -> Layout:
        """One position along the first axis."""
        part = copy.copy(self)
        part.tensor = Tensor(self.tensor.name, (1, *self.tensor.shape[1:]), self.tensor.dtype)
        part.address += number * self.strides[0]
        return part

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = list(self.tensor.shape)
        if self.axis is not None:
            sizes[self.axis] //= self.group
        return (*sizes, self.group)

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

    def starts_at_bytes(self, place: Sequence[Affine], *lanes: Index) -> bool:
        """Whether each row that is read there does. Two 4-bit elements share a byte."""
        steps = [place[-1].offset, *(by for loop, by in place[-1].terms if loop not in lanes)]
        return not any(step * self.bits % 8 for step in steps)

    def can_pad(self, place: Sequence[Affine], fill: int) -> bool:
        """Whether the margins can give `fill` wherever `place` is outside. Unused lanes hold anything."""
        low, high = limits(self.bits)
        in_unused_lanes = place[-1].high >= self.group and self.group % self.lanes
        return self.fill in (None, fill) and low <= fill <= high and not (in_unused_lanes or self.is_overrun)

    def make_room(self, place: Sequence[Affine]) -> None:
        self.widen((-position.low, position.high + 1 - size) for position, size in zip(place, self.shape))

    def widen(self, margins: Iterable[tuple[int, int]]) -> None:
        self.margins = [(max(old[0], new[0]), max(old[1], new[1])) for old, new in zip(self.margins, margins)]

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return _padded(self.shape, tuple(self.margins), self.lanes, self.bits)[0]

    @property
    def strides(self) -> tuple[Any, ...]:
        """In bytes. The last is 0.5 for 4-bit elements."""
        return _padded(self.shape, tuple(self.margins), self.lanes, self.bits)[1]

    def whole_bytes(self, distance: float) -> int:
        if distance % 1:
            raise UnsupportedError(
                f"'{self.tensor.name}' is read at an odd place along its lanes, and a transfer of 4-bit "
                "elements starts at a whole byte: use a DATA_WIDTH of 8"
            )
        return int(distance)

    @property
    def size(self) -> int:
        """In bytes, with a spare row, since a load that starts within the last row runs past it."""
        return (math.prod(self.padded_shape) + self.lanes) * self.bits // 8

    @property
    def origin(self) -> int:
        margins = sum(before * stride for (before, _), stride in zip(self.margins, self.strides))
        return self.address + self.whole_bytes(margins)

    @property
    def geometry(self) -> Hashable:
        return self.shape, *self.margins, self.bits, self.fill, self.is_overrun

    @property
    def _interior(self) -> Walk:
        return Walk(
            self.origin, (*self.shape[:-1], ceil_div(self.group * self.bits, 8)), (*self.strides[:-1], 1)
        )

    def clear(self, memory: Memory) -> None:
        """Write the margins, and leave the rest unwritten."""
        filled = np.full(8 * self.size // self.bits, self.fill or 0, element_type(self.bits))
        memory.write(self.address, to_bytes(filled, self.bits))
        memory.forget(self._interior)

    def write(self, memory: Memory, values: Array) -> None:
        stored = narrowed(values, self.bits, self.tensor.name)
        if self.axis is not None:
            cut = (*self.shape[: self.axis + 1], self.group, *self.shape[self.axis + 1 : -1])
            stored = np.moveaxis(stored.reshape(cut), self.axis + 1, -1)
        if self.group * self.bits % 8:
            stored = np.pad(stored.reshape(-1, self.group), ((0, 0), (0, 1)))
        memory.scatter(self._interior, to_bytes(stored, self.bits))

    def read(self, memory: Memory) -> Array:
        stored = from_bytes(memory.gather(self._interior), self.bits).reshape(*self.shape[:-1], -1)
        stored = stored[..., : self.group]
        stored = stored if self.axis is None else np.moveaxis(stored, -1, self.axis + 1)
        return stored.reshape(self.tensor.shape).astype(self.tensor.dtype)


@lru_cache(1 << 10)
def _padded(
    shape: tuple[int, ...], margins: tuple[tuple[int, int], ...], lanes: int, bits: int
) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The shape with its margins and in whole rows, and its strides."""
    *sizes, row = (before + size + after for (before, after), size in zip(margins, shape))
    reach = margins[-1][0] + ceil_div(shape[-1], lanes) * lanes
    sizes.append(ceil_div(max(row, reach), lanes) * lanes)
    outer = (math.prod(sizes[axis:]) * bits // 8 for axis in range(1, len(sizes)))
    return tuple(sizes), (*outer, bits // 8 or 0.5)


def narrowed(values: Array, bits: int, name: str) -> Array:
    low, high = limits(bits)
    for extreme in (int(values.min()), int(values.max())):
        if not low <= extreme <= high:
            raise DTypeError(
                f"'{name}' holds {extreme}, but the unit that reads it takes {bits}-bit integers"
            )
    return values.astype(element_type(bits))
