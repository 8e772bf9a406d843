"""One address for everything in DRAM, and the host's writes to them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.isa import pack_weights, to_bytes
from pmlang.backends.genesys.mapping.codelet import (
    Codelet,
    Cut,
    Operand,
    Packed,
    Region,
    bytes_of,
    bytes_of_sums,
    rows_of,
)
from pmlang.backends.genesys.mapping.layout import Layout, narrowed
from pmlang.backends.genesys.simulator.memories import Memory
from pmlang.errors import ConfigError
from pmlang.ir import Index, Tensor
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array
from pmlang.passes.quantize.operands import Static

_ALIGNMENT = 4096


class Piece(NamedTuple):
    """The tiles of a packed table that one block uses. Blocks that cut its loops alike share them."""

    table: Packed
    cuts: tuple[Cut, ...]

    @classmethod
    def of(cls, table: Packed, region: Region) -> Piece:
        return cls(table, tuple(region[loop] for loop in table.loops))

    @property
    def tile(self) -> dict[Index, int]:
        return {loop: cut.length for loop, cut in zip(self.table.loops, self.cuts)}

    @property
    def tiles(self) -> int:
        return math.prod(cut.trips for cut in self.cuts)

    def size(self, config: Config) -> int:
        return bytes_of(self.table, self.tile, config) * self.tiles


class MemoryPlan:
    """A result takes the place of a dead one of the same geometry, whose margins then serve it too.

    `transient` tensors are written and read by layers alone.
    """

    def __init__(
        self, codelets: Sequence[Codelet], static: Static, transient: set[Tensor], config: Config
    ) -> None:
        self.config, self.size = config, 0
        self.entries: list[dict[str, Any]] = []
        self.entry_of: dict[Layout | Packed, dict[str, Any]] = {}
        self.layouts: dict[Layout, None] = {}
        self.pieces: dict[Packed, dict[Piece, int]] = {}
        self.partial_sums: dict[Codelet, int] = {}
        self._free: dict[Hashable, list[int]] = defaultdict(list)
        inputs = {
            codelet: [operand for part in codelet.parts for operand in part.inputs] for codelet in codelets
        }
        last_reader = {operand.tensor: codelet for codelet in codelets for operand in inputs[codelet]}
        for codelet in codelets:
            for operand in (*inputs[codelet], *(part.result for part in codelet.parts)):
                kind = "weights" if operand.tensor in static else "activations"
                if isinstance(operand, Packed):
                    if not (codelet.array and codelet.array.is_loaded and operand is codelet.array.weight):
                        self._place_table(operand, codelet, kind)
                elif operand.layout not in self.layouts:
                    self._place_layout(operand.layout, kind, operand.tensor in transient)
            for layout in dict.fromkeys(
                operand.layout for operand in inputs[codelet] if isinstance(operand, Operand)
            ):
                if layout.tensor in transient and last_reader[layout.tensor] is codelet:
                    self._free[layout.geometry].append(layout.address)
            if codelet.array and any(codelet.tile[loop] < codelet.extents[loop] for loop in codelet.reduced):
                size = bytes_of_sums(codelet.array, codelet.extents, config)
                self.partial_sums[codelet] = self.allocate(codelet.name, "partial sums", size)

    def allocate(self, name: str, kind: str, size: int, **details: Any) -> int:
        address = ceil_div(self.size, _ALIGNMENT) * _ALIGNMENT
        self.size = address + size
        if self.size > self.config.dram_bytes:
            raise ConfigError(
                f"DRAM has {self.config.dram_bytes:,} bytes within reach, and '{name}' would end at byte"
                f" {self.size:,}: raise DRAM_DEPTH, or use a smaller batch"
            )
        self.entries.append({"name": name, "kind": kind, "address": address, "bytes": size, **details})
        return address

    def _place_layout(self, layout: Layout, kind: str, may_share: bool) -> None:
        self.layouts[layout], name = None, layout.tensor.name
        if layout.twin:
            layout.widen((twin := layout.twin[1]).margins)
            twin.widen(layout.margins)
            layout.fill = twin.fill = twin.fill if layout.fill is None else layout.fill
        if may_share and (free := self._free[layout.geometry]):
            layout.address = free.pop()
            self.entries.append({"name": name, "kind": kind, "address": layout.address, "bytes": layout.size})
        else:
            layout.address = self.allocate(name, kind, layout.size)
        self.entry_of[layout] = self.entries[-1]
        self.entries[-1] |= {
            "bits": layout.bits,
            "tensor_shape": list(layout.tensor.shape),
            "lane_axis": layout.axis,
            "shape": list(layout.shape),
            "strides": list(layout.strides),
            "origin": layout.origin,
            **({"alternates_with": layout.twin[1].tensor.name} if layout.twin else {}),
        }

    def _place_table(self, table: Packed, codelet: Codelet, kind: str) -> None:
        pieces = list(dict.fromkeys(Piece.of(table, region) for region in codelet.regions()))
        sizes = [piece.size(self.config) for piece in pieces]
        address = self.allocate(table.tensor.name, kind, sum(sizes), bits=table.bits)
        self.entry_of[table] = self.entries[-1]
        self.pieces[table] = {piece: address + sum(sizes[:at]) for at, piece in enumerate(pieces)}

    def write(self, memory: Memory, item: Layout | Packed, values: Array) -> None:
        if isinstance(item, Layout):
            item.write(memory, values)
            return
        for address, data in self._packed(item, narrowed(values, item.bits, item.tensor.name)):
            memory.write(address, to_bytes(data, item.bits))

    def size_of(self, item: Layout | Packed) -> int:
        """The bytes that the host writes for it."""
        if isinstance(item, Layout):
            return math.prod(item.padded_shape) * item.bits // 8
        return sum(piece.size(self.config) for piece in self.pieces[item])

    def _packed(self, table: Packed, values: Array) -> Iterator[tuple[int, Array]]:
        lanes, rank = self.config.lanes, values.ndim
        across = 2 if table.buffer.memory == "WBUF" else 1  # the last loops run across the lanes
        units = [1] * (rank - across) + [lanes] * across
        values = np.pad(values, [(0, -size % unit) for size, unit in zip(values.shape, units)])
        for piece, address in self.pieces[table].items():
            cuts = list(zip(piece.cuts, units))
            ranges = [(cut.start * unit, cut.trips * cut.length * unit) for cut, unit in cuts]
            part = values[tuple(slice(start, start + size) for start, size in ranges)]
            part = part.reshape([size for cut, unit in cuts for size in (cut.trips, cut.length, unit)])
            tiles = part.transpose([3 * axis + level for level in range(3) for axis in range(rank)])
            if across == 2:
                tiles = tiles.reshape(piece.tiles, -1, lanes, lanes)
                spare = rows_of(table, piece.tile, self.config) - tiles.shape[1]
                tiles = pack_weights(np.pad(tiles, [(0, 0), (0, spare), (0, 0), (0, 0)]), self.config)
            yield address, tiles
