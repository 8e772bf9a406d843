"""Executing blocks against DRAM, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pmlang.backends.genesys.blocks import Access, ArrayWork, Block, Operation, Transfer, read_blocks
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.conventions import (
    MEANINGS,
    READS_DESTINATION,
    element_type,
    limits,
    unpack_weights,
)
from pmlang.backends.genesys.hardware import Design, define_genesys
from pmlang.backends.genesys.isa import ProgramError
from pmlang.backends.genesys.memories import Memory, Scratchpad
from pmlang.backends.genesys.systolic import multiplier_for
from pmlang.backends.genesys.timing import BlockTiming, time_block
from pmlang.ir.dtypes import Array

Step = Callable[[int], None]  # does its part of the tile with that number


class Execution:
    """The run of one block. Stores go to `results`, which is `memory` unless the two must be kept apart."""

    def __init__(self, block: Block, config: Config, memory: Memory, results: Memory | None = None) -> None:
        self.block, self.config, self.memory, self.results = block, config, memory, results or memory
        self.overflowed = False  # whether a sum wrapped in the array or a lane saturated
        rows = block.rows
        self.pads = {
            name: Scratchpad(name, rows, config.lanes) for name in ("OBUF", "IBUF", "VMEM1", "VMEM2")
        }

    def run(self) -> None:
        steps = self._array_steps(self.block.array) if self.block.array else []
        for step in self.block.simd:
            steps.append(self._mover(step) if isinstance(step, Transfer) else self._operator(step))
        for tile in range(self.block.tiles):
            for each in steps:
                each(tile)

    def _mover(self, transfer: Transfer) -> Step:
        addresses = transfer.tiles.positions().ravel().tolist()
        pad, rows = self.pads[transfer.buffer], slice(transfer.first_row, transfer.first_row + transfer.rows)

        def move(tile: int) -> None:
            walk = transfer.bytes_from(addresses[tile % len(addresses)])
            if transfer.is_load:
                source = self.results if transfer.buffer == "OBUF" else self.memory
                pad[rows] = source.gather(walk).view(transfer.dtype).reshape(transfer.rows, -1)
            else:
                self.results.scatter(walk, pad[rows].astype(transfer.dtype).view(np.uint8))

        return move

    def _loader(self, transfer: Transfer, arrange: Callable[[Array], Array]) -> Callable[[int], Array]:
        """Gives a tile's data as `arrange` leaves it, and loads only when the address changes."""
        addresses = transfer.tiles.positions().ravel().tolist()
        held: dict[int, Array] = {}

        def load(tile: int) -> Array:
            if (address := addresses[tile]) not in held:
                held.clear()
                held[address] = arrange(self.memory.gather(transfer.bytes_from(address)).view(transfer.dtype))
            return held[address]

        return load

    def _array_steps(self, array: ArrayWork) -> list[Step]:
        lanes, transfers = self.config.lanes, array.transfers
        product = multiplier_for(array)
        inputs = self._loader(transfers["LD", "IBUF"], lambda data: product.inputs(data.reshape(-1, lanes)))
        weights = self._loader(
            transfers["LD", "WBUF"], lambda data: product.weights(unpack_weights(data, self.config))
        )
        bias = transfers.get(("LD", "BBUF"))
        zeros = np.zeros((array.rows["RD", "BBUF"].bounds[1] + 1, lanes), np.int64)
        biases = self._loader(bias, lambda data: data.reshape(-1, lanes)) if bias else lambda tile: zeros
        resumes = array.resumes.positions().ravel() != 0
        reload = self._mover(transfers["LD", "OBUF"]) if ("LD", "OBUF") in transfers else None

        def multiply(tile: int) -> None:
            if resumes[tile] and reload:
                reload(tile)
            start = None if resumes[tile] else biases(tile)
            product.accumulate(inputs(tile), weights(tile), start, self.pads["OBUF"], self._wrap)

        return [multiply, self._mover(transfers["ST", "OBUF"])] if ("ST", "OBUF") in transfers else [multiply]

    def _wrap(self, sums: Array) -> Array:
        wrapped = sums.astype(element_type(self.config.accumulator_bits))
        self.overflowed |= not np.array_equal(wrapped, sums)
        return wrapped

    def _operator(self, operation: Operation) -> Step:
        if operation.mnemonic == "NOP":
            return lambda tile: None
        if operation.mnemonic not in MEANINGS:
            raise ProgramError(f"uses {operation.mnemonic}, whose bits have no dependable definition")
        destination, *sources = operation.operands
        assert isinstance(destination, Access)
        meaning, reads_old = MEANINGS[operation.mnemonic], operation.mnemonic in READS_DESTINATION
        turns, pad = _turns(destination, sources), self.pads[destination.memory]
        places = destination.rows.positions().reshape(turns, -1)
        readers = [self._reader(each, turns) for each in sources]

        def operate(tile: int) -> None:
            for turn, rows in enumerate(places):
                values = [read(turn) for read in readers]
                old = pad[rows] if reads_old else values[0]
                pad[rows] = self._saturate(meaning(values[0], values[-1], old, operation.formats))

        return operate

    def _reader(self, source: Access | int, turns: int) -> Callable[[int], Array]:
        if isinstance(source, int):
            return lambda turn: np.array(source, np.int64)
        pad, places = self.pads[source.memory], source.rows.positions().reshape(turns, -1)
        return lambda turn: pad[places[turn]]

    def _saturate(self, values: Array) -> Array:
        low, high = limits(self.config.accumulator_bits)
        if low <= values.min() and values.max() <= high:
            return values
        self.overflowed = True
        return np.clip(values, low, high)


def _turns(destination: Access, sources: Sequence[Access | int]) -> int:
    """The points of the outer loops that must run one by one, so that later points see earlier writes."""
    target, (low, high) = destination.rows, destination.rows.bounds
    for source in sources:
        if isinstance(source, Access) and source.memory == destination.memory and source.rows != target:
            first, last = source.rows.bounds
            if first <= high and low <= last:
                return target.points
    depth = len(target.counts)
    serial = next(at for at in range(depth + 1) if target.along(range(at, depth)).is_one_to_one())
    return math.prod(target.counts[:serial])


def run_words(
    words: Iterable[int], config: Design = None, memory: Memory | None = None, results: Memory | None = None
) -> list[BlockTiming]:
    """Time any program's blocks and, given a memory, execute them."""
    checked = define_genesys(config).config
    timings = []
    for number, block in enumerate(read_blocks(words, checked), 1):
        timings.append(time_block(block, checked))
        if memory is not None:
            try:
                Execution(block, checked, memory, results).run()
            except ProgramError as error:
                raise ProgramError(f"block {number} {error}") from None
    return timings
