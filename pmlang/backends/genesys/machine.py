"""Executing blocks against DRAM, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from pmlang.backends.genesys.blocks import ArrayWork, Block, Operation, Transfer, Walk, read_blocks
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
from pmlang.backends.genesys.timing import BlockTiming, time_block
from pmlang.ir.dtypes import Array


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


class _Scratchpad:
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


class Execution:
    """The run of one block. Stores go to `results`, which is `memory` unless the two must be kept apart."""

    def __init__(self, block: Block, config: Config, memory: Memory, results: Memory | None = None) -> None:
        self.block, self.config, self.memory, self.results = block, config, memory, results or memory
        self.overflowed = False  # whether a sum wrapped in the array or a lane saturated
        self.pads = {
            name: _Scratchpad(name, config.depths[name], config.lanes)
            for name in ("OBUF", "IBUF", "VMEM1", "VMEM2")
        }

    def run(self) -> None:
        steps = self._array_steps(self.block.array) if self.block.array else []
        for step in self.block.simd:
            steps.append(self._mover(step) if isinstance(step, Transfer) else self._operator(step))
        for tile in range(self.block.tiles):
            for each in steps:
                each(tile)

    def _mover(self, transfer: Transfer) -> Callable[[int], None]:
        addresses = transfer.tiles.positions().ravel().tolist()
        pad, rows = self.pads[transfer.buffer], slice(transfer.first_row, transfer.first_row + transfer.rows)

        def move(tile: int) -> None:
            walk = _bytes_of(transfer, addresses[tile % len(addresses)])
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
                held[address] = arrange(self.memory.gather(_bytes_of(transfer, address)).view(transfer.dtype))
            return held[address]

        return load

    def _array_steps(self, array: ArrayWork) -> list[Callable[[int], None]]:
        lanes, transfers = self.config.lanes, array.transfers
        product = _Product(array) if _is_plain_product(array) else _StepByStep(array)
        inputs = self._loader(transfers["LD", "IBUF"], lambda data: product.inputs(data.reshape(-1, lanes)))
        weights = self._loader(
            transfers["LD", "WBUF"], lambda data: product.weights(unpack_weights(data, self.config))
        )
        has_bias = ("LD", "BBUF") in transfers
        biases = (
            self._loader(transfers["LD", "BBUF"], lambda data: data.reshape(-1, lanes)) if has_bias else None
        )
        zeros = np.zeros((array.rows["RD", "BBUF"].bounds[1] + 1, lanes), np.int64)
        resumes = array.resumes.positions().ravel() != 0
        reload = self._mover(transfers["LD", "OBUF"]) if ("LD", "OBUF") in transfers else None

        def multiply(tile: int) -> None:
            if resumes[tile] and reload:
                reload(tile)
            start = None if resumes[tile] else biases(tile) if biases else zeros
            product.accumulate(inputs(tile), weights(tile), start, self.pads["OBUF"], self._wrap)

        return [multiply, self._mover(transfers["ST", "OBUF"])] if ("ST", "OBUF") in transfers else [multiply]

    def _wrap(self, sums: Array) -> Array:
        wrapped = sums.astype(element_type(self.config.accumulator_bits))
        self.overflowed |= not np.array_equal(wrapped, sums)
        return wrapped

    def _operator(self, operation: Operation) -> Callable[[int], None]:
        if operation.mnemonic == "NOP":
            return lambda tile: None
        if operation.mnemonic not in MEANINGS:
            raise ProgramError(f"uses {operation.mnemonic}, whose bits have no dependable definition")
        serial = _serial_loops(operation)
        operands = [
            (None, [np.int64(each)] * operation.points)
            if isinstance(each, int)
            else (self.pads[each[0]], each[1].positions().reshape(math.prod(each[1].counts[:serial]), -1))
            for each in operation.operands
        ]
        return partial(self._operate, operation, operands)

    def _operate(self, operation: Operation, operands: list[tuple], tile: int) -> None:
        (target, places), *sources = operands
        low, high = limits(self.config.accumulator_bits)
        for turn, rows in enumerate(places):
            values = [each[turn] if pad is None else pad[each[turn]] for pad, each in sources]
            old = target[rows] if operation.mnemonic in READS_DESTINATION else values[0]
            result = MEANINGS[operation.mnemonic](values[0], values[-1], old, operation.formats)
            if result.min() < low or result.max() > high:
                self.overflowed = True
                result = np.clip(result, low, high)
            target[rows] = result


def _bytes_of(transfer: Transfer, address: int) -> Walk:
    return Walk(address, (*transfer.within.counts, transfer.request), (*transfer.within.strides, 1))


def _is_one_to_one(loops: Iterable[tuple[int, int]]) -> bool:
    reach = 0
    for stride, count in sorted((abs(stride), count) for count, stride in loops if count > 1):
        if stride <= reach:
            return False
        reach += stride * (count - 1)
    return True


def _serial_loops(operation: Operation) -> int:
    """How many outer loops must run point by point, so that later points see earlier writes."""
    (buffer, target), *sources = (each for each in operation.operands if not isinstance(each, int))
    low, high = target.bounds
    for name, source in sources:
        if name == buffer and source != target and source.bounds[0] <= high and low <= source.bounds[1]:
            return len(target.counts)
    loops = list(zip(target.counts, target.strides))
    return next(depth for depth in range(len(loops) + 1) if _is_one_to_one(loops[depth:]))


def _is_plain_product(array: ArrayWork) -> bool:
    """Whether each row of OBUF sums over the marked loops alone, so that the order of steps can't matter."""
    write, read = array.rows["WR", "OBUF"], array.rows["RD", "OBUF"]
    loops = list(enumerate(zip(write.counts, write.strides)))
    return (
        read == write
        and all(count == 1 or stride == 0 for at, (count, stride) in loops if at in array.reduced)
        and _is_one_to_one(loop for at, loop in loops if at not in array.reduced)
    )


class _Product:
    """A tile's steps as one batch of matrix products. Doubles hold the sums exactly."""

    def __init__(self, array: ArrayWork) -> None:
        data, weight = array.rows["RD", "IBUF"], array.rows["RD", "WBUF"]
        kept = [at for at in range(len(data.counts)) if at not in array.reduced]
        summed = [at for at in range(len(data.counts)) if at in array.reduced]
        batch = [at for at in kept if data.strides[at] and weight.strides[at]]
        rows = [at for at in kept if not weight.strides[at]]
        columns = [at for at in kept if at not in batch + rows]

        def table(walk: Walk, *groups: list[int]) -> Array:
            order = [at for group in groups for at in group]
            part = Walk(0, tuple(walk.counts[at] for at in order), tuple(walk.strides[at] for at in order))
            return part.positions().reshape([math.prod(walk.counts[at] for at in group) for group in groups])

        self.data_rows = table(data, batch, rows, summed)
        self.weight_rows = table(weight, batch, summed, columns)
        self.bias_rows = table(array.rows["RD", "BBUF"], batch, rows, columns)
        self.sum_rows = table(array.rows["WR", "OBUF"], batch, rows, columns)

    def inputs(self, rows: Array) -> Array:
        return rows[self.data_rows].reshape(*self.data_rows.shape[:2], -1).astype(np.float64)

    def weights(self, rows: Array) -> Array:
        blocks = rows[self.weight_rows].transpose(0, 1, 3, 2, 4).astype(np.float64, order="C")
        return blocks.reshape(len(blocks), blocks.shape[1] * blocks.shape[2], -1)

    def accumulate(
        self, inputs: Array, weights: Array, bias: Array | None, sums: _Scratchpad, wrap: Callable
    ) -> None:
        start = sums[self.sum_rows] if bias is None else bias[self.bias_rows]
        sums[self.sum_rows] = wrap(start + (inputs @ weights).astype(np.int64).reshape(start.shape))


class _StepByStep:
    """A tile's steps one at a time, for any strides at all."""

    def __init__(self, array: ArrayWork) -> None:
        keys = [("RD", "IBUF"), ("RD", "WBUF"), ("RD", "BBUF"), ("RD", "OBUF"), ("WR", "OBUF")]
        counts = array.rows["WR", "OBUF"].counts
        marks = Walk(0, counts, tuple(int(at in array.reduced) for at in range(len(counts))))
        self.steps = np.stack(
            [walk.positions().ravel() for walk in (*map(array.rows.__getitem__, keys), marks)], 1
        )

    def inputs(self, rows: Array) -> Array:
        return rows.astype(np.int64)

    weights = inputs

    def accumulate(
        self, inputs: Array, weights: Array, bias: Array | None, sums: _Scratchpad, wrap: Callable
    ) -> None:
        for data, weight, bias_row, read, write, continues in self.steps.tolist():
            start = sums[read : read + 1] if continues or bias is None else bias[bias_row]
            sums[write : write + 1] = wrap(start + inputs[data] @ weights[weight])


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
