"""Executing blocks against DRAM, bit for bit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from pmlang.backends.genesys.config import Config, Design, define_genesys
from pmlang.backends.genesys.isa import (
    MEANINGS,
    READS_DESTINATION,
    ProgramError,
    element_type,
    from_bytes,
    limits,
    to_bytes,
    unpack_weights,
    weights_of_vectors,
)
from pmlang.backends.genesys.simulator.blocks import (
    Access,
    ArrayWork,
    Block,
    Link,
    Operation,
    Transfer,
    blaming,
    read_block,
    read_blocks,
)
from pmlang.backends.genesys.simulator.memories import Memory, Scratchpad, Walk
from pmlang.backends.genesys.simulator.timing import BlockTiming, time_block
from pmlang.ir.dtypes import Array

Step = Callable[[int], None]  # does its part of the tile with that number


class Machine:
    """Runs the program whose first block is the `words` words at `address`, a block at a time.

    Stores go to `results`, which is `memory` unless the two must be kept apart.
    """

    def __init__(
        self, config: Config, memory: Memory, address: int, words: int, results: Memory | None = None
    ) -> None:
        self.config, self.memory, self.results = config, memory, results or memory
        self.link: Link | None = Link(address, words)
        self.blocks_run = 0
        self.overflowed = False  # whether, in the last block, a sum wrapped in the array or a lane saturated
        self.resident: dict[int, Array] = {}  # the rows of WBUF's first half, which outlast a block
        self._prefetched: bytes | None = None

    def fetch(self) -> list[int]:
        """The next block's words."""
        if self.link is None:
            raise ProgramError("comes after the BLOCK_END that ends the program")
        return self.memory.read(*self.link, "<u4").tolist()

    def run_block(self, words: Sequence[int] | None = None) -> Block:
        """The next block in DRAM, unless its words are given."""
        self.blocks_run += 1
        with blaming(self.blocks_run):
            if self._prefetched not in (None, self._linked_bytes()):
                raise ProgramError("was changed in DRAM after the block before it had fetched it")
            block = read_block(words or self.fetch(), self.config, self.blocks_run == 1)
            if self.results is self.memory:
                _check_races(block)
            self.overflowed = self._execute(block)
        self.link = block.link
        self._prefetched = self._linked_bytes()
        return block

    def _linked_bytes(self) -> bytes:
        address, words = self.link or (0, 0)
        return self.memory.bytes[address : address + 4 * words].tobytes()

    def _execute(self, block: Block) -> bool:
        execution = _Execution(block, self)
        execution.run()
        return execution.overflowed


def _check_races(block: Block) -> None:
    """Transfers that the hardware runs side by side may share no stored byte."""
    for source, stored, other, walk in _concurrent(block):
        if (byte := stored.first_shared(walk)) is not None:
            raise ProgramError(f"stores byte {byte} from {source}, in a race with a transfer of {other}")


def _concurrent(block: Block) -> Iterator[tuple[str, Walk, str, Walk]]:
    """A store's buffer and bytes, and those of a transfer that doesn't wait for it."""
    array = block.array.transfers if block.array else {}
    simd = [step for step in block.simd if isinstance(step, Transfer)]
    loads = {buffer: _whole_walk(transfer) for (_, buffer), transfer in array.items() if transfer.is_load}
    if block.link:
        loads["INSTR_MEM"] = Walk(block.link.address, (4 * block.link.words,), (1,))
    resumes = block.array.resumes.positions().ravel() != 0 if block.array else np.zeros(1, bool)
    if not resumes.any():
        loads.pop("OBUF", None)
    for step, load in itertools.product(simd, loads.items()):
        if not step.is_load:
            yield step.buffer, _whole_walk(step), *load
    if (store := array.get(("ST", "OBUF"))) is None:
        return
    for buffer, walk in (*loads.items(), *((step.buffer, _whole_walk(step)) for step in simd)):
        if buffer != "OBUF":
            yield "OBUF", _whole_walk(store), buffer, walk
    if resumes.any():
        # A load of sums waits for the store of the tile before only if both have one address.
        reload = array["LD", "OBUF"]
        stored = store.tiles.positions().ravel()[:-1][resumes[1:]]
        distances, places = np.unique(reload.tiles.positions().ravel()[resumes] - stored, return_index=True)
        for distance, address in zip(distances.tolist(), stored[places].tolist()):
            if distance:
                yield "OBUF", store.bytes_from(address), "OBUF", reload.bytes_from(address + distance)


def _whole_walk(transfer: Transfer) -> Walk:
    tiles, tile = transfer.tiles, transfer.bytes_from(0)
    return Walk(tiles.base, tiles.counts + tile.counts, tiles.strides + tile.strides)


class _Execution:
    """The run of one block, a tile at a time."""

    def __init__(self, block: Block, machine: Machine) -> None:
        self.block, self.config, self.resident = block, machine.config, machine.resident
        self.memory, self.results, self.overflowed = machine.memory, machine.results, False
        rows = block.rows
        self.pads = {name: Scratchpad(name, rows, self.config.lanes) for name in ("OBUF", "VMEM1", "VMEM2")}

    def run(self) -> None:
        steps = self._array_steps(self.block.array) if self.block.array else []
        for step in self.block.simd:
            if isinstance(step, Transfer):
                steps.append(self._mover(step))
            elif isinstance(step, Operation) and step.mnemonic != "NOP":
                steps.append(self._transposer(step) if step.mnemonic == "TRANSPOSE" else self._operator(step))
        for tile in range(self.block.tiles):
            self.pads["OBUF"].written[:] = False  # tiles take its two halves in turn
            for run_step in steps:
                run_step(tile)

    def _mover(self, transfer: Transfer) -> Step:
        addresses = transfer.tiles.positions().ravel().tolist()
        pad, rows = self.pads[transfer.buffer], slice(transfer.first_row, transfer.first_row + transfer.rows)

        def move(tile: int) -> None:
            walk = transfer.bytes_from(addresses[tile % len(addresses)])
            if transfer.is_load:
                source = self.results if transfer.buffer == "OBUF" else self.memory
                pad[rows] = from_bytes(source.gather(walk), transfer.bits).reshape(transfer.rows, -1)
            else:
                self.results.scatter(walk, to_bytes(pad[rows], transfer.bits))

        return move

    def _loader(self, transfer: Transfer, arrange: Callable[[Array], Array]) -> Callable[[int], Array]:
        """Gives a tile's data as `arrange` leaves it, and loads only when the address changes."""
        addresses = transfer.tiles.positions().ravel().tolist()
        held: dict[int, Array] = {}

        def load(tile: int) -> Array:
            if (address := addresses[tile]) not in held:
                held.clear()
                held[address] = arrange(
                    from_bytes(self.memory.gather(transfer.bytes_from(address)), transfer.bits)
                )
            return held[address]

        return load

    def _weight_loader(self, array: ArrayWork, arrange: Callable[[Array], Array]) -> Callable[[int], Array]:
        first, lanes = array.first_weight_row, self.config.lanes
        if (transfer := array.transfers.get(("LD", "WBUF"))) is None:
            wanted = range(first, first + array.rows["RD", "WBUF"].bounds[1] + 1)
            if missing := [row for row in wanted if row not in self.resident]:
                raise ProgramError(f"reads row {missing[0]} of WBUF, which was never written")
            held = arrange(np.stack([self.resident[row] for row in wanted]))
            return lambda tile: held
        halves = itertools.cycle((0, 1))

        def fill(data: Array) -> Array:
            if transfer.order == "WBUF":
                rows = unpack_weights(data, self.config)
            else:
                rows = weights_of_vectors(
                    data, transfer.order, 8 * transfer.request // (lanes * transfer.bits), lanes
                )
            if next(halves) == 0:
                self.resident.update(enumerate(rows, first))
            return arrange(rows)

        return self._loader(transfer, fill)

    def _array_steps(self, array: ArrayWork) -> list[Step]:
        lanes, transfers = self.config.lanes, array.transfers
        product = multiplier_for(array)
        inputs = self._loader(transfers["LD", "IBUF"], lambda data: product.inputs(data.reshape(-1, lanes)))
        weights = self._weight_loader(array, product.weights)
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

    def _transposer(self, operation: Operation) -> Step:
        lanes, (destination, source) = self.config.lanes, operation.operands
        assert isinstance(destination, Access) and isinstance(source, Access)
        if not destination.rows.along([-1]).is_one_to_one():
            raise ProgramError("runs TRANSPOSE with a stride of 0 in its destination")
        targets, origins = (access.rows.positions().reshape(-1, lanes) for access in (destination, source))

        def transpose(tile: int) -> None:
            self.pads[destination.memory][targets] = self.pads[source.memory][origins].swapaxes(1, 2)

        return transpose

    def _operator(self, operation: Operation) -> Step:
        if operation.mnemonic not in MEANINGS:
            raise ProgramError(f"uses {operation.mnemonic}, whose bits have no dependable definition")
        destination, *sources = operation.operands
        assert isinstance(destination, Access)
        meaning, reads_old = MEANINGS[operation.mnemonic], operation.mnemonic in READS_DESTINATION
        turns, pad = _turns(destination, sources), self.pads[destination.memory]
        places = destination.rows.positions().reshape(turns, -1)
        readers = [self._reader(source, turns) for source in sources]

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
    """Time any program's blocks and, given a memory, execute them.

    The machine fetches every block but the first, so the memory must hold them where the links say.
    """
    checked, listing = define_genesys(config).config, [int(word) for word in words]
    machine = Machine(checked, memory, 0, 0, results) if memory is not None else None
    timings, start = [], 0
    for number, block in enumerate(read_blocks(listing, checked), 1):
        timings.append(time_block(block, checked))
        block_words, start = listing[start : start + block.words], start + block.words
        if machine:
            with blaming(number):
                if machine.link and number > 1 and machine.fetch() != block_words:
                    raise ProgramError(
                        f"isn't in DRAM at byte {machine.link.address}, from where it is fetched"
                    )
            machine.run_block(block_words)
    return timings


Wrap = Callable[[Array], Array]  # to the accumulators' width


def multiplier_for(array: ArrayWork) -> MatrixProducts | StepByStep:
    """If each row of OBUF sums over the marked loops alone, the order of the steps can't matter."""
    write = array.rows["WR", "OBUF"]
    kept = [at for at in range(len(write.counts)) if at not in array.reduced]
    stays = all(
        write.counts[at] == 1 or write.strides[at] == 0 for at in range(len(write.counts)) if at not in kept
    )
    is_plain = array.rows["RD", "OBUF"] == write and stays and write.along(kept).is_one_to_one()
    return MatrixProducts(array) if is_plain else StepByStep(array)


class MatrixProducts:
    """A tile's steps as one batch of matrix products. Doubles hold the sums exactly."""

    def __init__(self, array: ArrayWork) -> None:
        data, weight = array.rows["RD", "IBUF"], array.rows["RD", "WBUF"]
        kept = [at for at in range(len(data.counts)) if at not in array.reduced]
        summed = [at for at in range(len(data.counts)) if at in array.reduced]
        batch = [at for at in kept if data.strides[at] and weight.strides[at]]
        rows = [at for at in kept if not weight.strides[at]]
        columns = [at for at in kept if at not in batch + rows]

        def table(walk: Walk, *groups: list[int]) -> Array:
            part = walk.along([at for group in groups for at in group])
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
        self, inputs: Array, weights: Array, bias: Array | None, sums: Scratchpad, wrap: Wrap
    ) -> None:
        start = sums[self.sum_rows] if bias is None else bias[self.bias_rows]
        sums[self.sum_rows] = wrap(start + (inputs @ weights).astype(np.int64).reshape(start.shape))


class StepByStep:
    """A tile's steps one at a time, for any strides at all."""

    def __init__(self, array: ArrayWork) -> None:
        keys = [("RD", "IBUF"), ("RD", "WBUF"), ("RD", "BBUF"), ("RD", "OBUF"), ("WR", "OBUF")]
        counts = array.rows["WR", "OBUF"].counts
        marks = Walk(0, counts, tuple(int(at in array.reduced) for at in range(len(counts))))
        walks = [*(array.rows[key] for key in keys), marks]
        self.steps = np.stack([walk.positions().ravel() for walk in walks], 1)

    def inputs(self, rows: Array) -> Array:
        return rows.astype(np.int64)

    weights = inputs

    def accumulate(
        self, inputs: Array, weights: Array, bias: Array | None, sums: Scratchpad, wrap: Wrap
    ) -> None:
        for data, weight, bias_row, read, write, continues in self.steps.tolist():
            start = sums[read : read + 1] if continues or bias is None else bias[bias_row]
            sums[write : write + 1] = wrap(start + inputs[data] @ weights[weight])
