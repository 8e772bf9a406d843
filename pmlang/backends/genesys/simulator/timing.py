"""The timing model and the counts that energy follows from, both after the hardware in `rtl`.

A block's units run side by side and wait for one another's tiles. Their transfers share one DRAM, as flows
with priorities. The fixed cycles here are the depths of the hardware's pipelines.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmlang.backends.architecture import Compute, EnergyTable, Prices
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.isa import interleaved_rows
from pmlang.backends.genesys.rtl.sizes import BURST_WORDS, read_window
from pmlang.backends.genesys.simulator.blocks import (
    Access,
    ArrayWork,
    Block,
    Link,
    Operation,
    Release,
    Transfer,
)
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array

STAGES = ("load", "compute", "store")
# The DMA's ports, from the most urgent to the least.
WRITE_PORTS = ("ST SIMD", "ST OBUF")
READ_PORTS = ("LD SIMD", "LD OBUF", "LD IBUF", "LD BBUF", "LD WBUF", "LD IMEM")
CONTROL_CYCLES = 3  # to start a block's units, and to see that they have finished
SIMD_LATENCY = 2  # what an instruction takes besides its points and its words
STORE_LATENCY = 6  # stores are posted, so they don't wait for DRAM's latency
_ROUNDING = 1e-6  # of a time, in cycles
_START_CYCLES = 2  # for a SIMD transfer's address, besides one for each loop of its deeper nest

Process = Generator[None, None, Any]  # it yields while it waits for a time that isn't known yet


@dataclass(frozen=True)
class BlockTiming:
    cycles: int
    array_steps: int
    busy: int  # the cycles in which the array, or without one the SIMD lanes, compute
    read_bytes: int  # in whole bus words, with the instructions that it fetches
    written_bytes: int
    transfers: int
    ends: Array  # [tile, stage]
    durations: Array


def array_latency(config: Config) -> int:
    """What a tile takes besides its steps: the last one must cross the columns."""
    return config.lanes + 2


def load_latency(config: Config) -> int:
    """What a load takes besides its turn on the read channel."""
    return config.dram_latency + 2


def bus_words(address: Any, size: Any, config: Config) -> Any:
    """The aligned words that a request touches."""
    return ceil_div(address % config.bus_bytes + size, config.bus_bytes)


def operation_cycles(operation: Operation) -> int:
    """A memory gives one row a cycle. An operand whose row hasn't changed is still in its register."""
    reads, counts = operation.reads, operation.counts
    cycles = max(Counter(access.memory for access in reads).values(), default=1)
    if cycles == 1:
        return operation.points
    for level, count in enumerate(counts):
        moving = Counter(
            memory
            for memory, rows in reads
            if rows.strides[level]
            != sum((n - 1) * by for n, by in zip(counts[level + 1 :], rows.strides[level + 1 :]))
        )
        cycles += math.prod(counts[:level]) * (count - 1) * max(moving.values(), default=1)
    return cycles


def _bytes_a_cycle(transfer: Transfer, config: Config) -> int:
    """What the transfer's scratchpad takes or gives at once."""
    row, group = config.lanes * transfer.bits // 8, interleaved_rows(config)
    if transfer.buffer == "WBUF" and transfer.order != "WBUF" and transfer.request % (group * row):
        return row
    return group * row if transfer.buffer in ("IBUF", "WBUF") else row


def _demands(transfer: Transfer, config: Config) -> list[tuple[int, int, int]]:
    """For each tile, the cycles that the transfer needs of its port, its bus words and its requests."""
    bus, unit = config.bus_bytes, _bytes_a_cycle(transfer, config)
    rows = ceil_div(transfer.size, unit)

    def demand(offset: int) -> tuple[int, int, int]:
        starts = (transfer.within.positions().ravel() + offset) % bus
        words = int(bus_words(starts, transfer.request, config).sum())
        # A first word that holds less than a row takes a cycle, and completes none.
        is_cut = transfer.is_load and unit < bus and transfer.request % unit == 0
        return max(words, rows + (int((starts > bus - unit).sum()) if is_cut else 0)), words, starts.size

    offsets = (transfer.tiles.positions().ravel() % bus).tolist()
    known = {offset: demand(offset) for offset in set(offsets)}
    return [known[offset] for offset in offsets]


@dataclass(slots=True)
class _Flow:
    """A transfer on its way. It needs `cycles` of its port, of which `done` have passed."""

    start: float
    cycles: int
    density: float  # bus words for each of those cycles
    burst: int  # in bus words
    done: float = 0.0
    is_waiting: bool = True


class _Port:
    """One of the DMA's ports, which serves its transfers in order."""

    def __init__(self, name: str, config: Config) -> None:
        self.is_read = name in READ_PORTS
        # A load's latency passes before its data moves, and a store's mostly after.
        self.before, self.after = (load_latency(config), 0) if self.is_read else (0, STORE_LATENCY)
        self.queue: deque[_Flow] = deque()
        self.finished: list[float] = []
        self.submitted = self.words = 0

    def submit(self, time: float, cycles: int, words: int, requests: int = 1) -> None:
        burst = min(ceil_div(words, requests), BURST_WORDS)
        self.queue.append(_Flow(time + self.before, cycles, words / cycles, burst))
        self.submitted, self.words = self.submitted + 1, self.words + words


class _Dram:
    """Shares its bandwidth, and the read and write channels, among the ports in order of urgency."""

    def __init__(self, config: Config) -> None:
        self.rate, self.now, self.window = config.dram_rate, 0.0, read_window(config)
        self.words_in_latency = config.dram_latency * config.dram_rate
        self.ports = {name: _Port(name, config) for name in (*WRITE_PORTS, *READ_PORTS)}
        self.reading: _Flow | None = None  # the load whose data came last
        self.sent = 0.0  # how far that one goes before a more urgent one's data can come
        # After a rest, a slow DRAM moves its first word at once.
        self.credit = self.most_credit = max(1 - self.rate, 0)

    def _arrive(self, flow: _Flow, is_read: bool) -> None:
        """DRAM answers in order, so a load waits for the bursts that were sent before it was asked for."""
        flow.is_waiting = False
        if flow.density > self.rate:
            flow.done, self.credit = self.credit / flow.density, 0.0
        if is_read and (ahead := self.reading) and ahead.start < flow.start and self.sent <= ahead.done:
            answered = max(ahead.done * ahead.density - self.words_in_latency, 0)
            bursts = min(math.ceil((answered + self.window) / ahead.burst), flow.start - ahead.start)
            self.sent = min(bursts * ahead.burst / ahead.density, ahead.cycles)

    def finish_one(self) -> bool:
        """Runs until a transfer finishes, unless none is waiting."""
        waiting = [(port, port.queue[0]) for port in self.ports.values() if port.queue]
        while waiting:
            span, active = math.inf, []
            for port, flow in waiting:
                if flow.start > self.now + _ROUNDING:
                    span = min(span, flow.start - self.now)
                    continue
                if flow.is_waiting:
                    self._arrive(flow, port.is_read)
                active.append((port, flow))
            held = self.reading if self.reading and self.reading.done < self.sent - _ROUNDING else None
            if held:
                active.sort(key=lambda pair: pair[0].is_read and pair[1] is not held)
            words, channels, moving = self.rate, [max(self.rate, 1.0)] * 2, []
            for port, flow in active:
                if (speed := min(1.0, channels[port.is_read], words / flow.density)) > _ROUNDING**2:
                    words -= speed * flow.density
                    channels[port.is_read] -= speed
                    span = min(span, ((self.sent if flow is held else flow.cycles) - flow.done) / speed)
                    moving.append((port, flow, speed))
            if (first := next((flow for port, flow, _ in moving if port.is_read), held)) is not held:
                self.reading, self.sent = first, 0.0
            self.now += span
            self.credit = min(self.credit + words * span, self.most_credit)
            for port, flow, speed in moving:
                flow.done += speed * span
                if flow.done > flow.cycles - _ROUNDING:
                    port.queue.popleft()
                    port.finished.append(self.now + port.after)
                    waiting = []
            if not waiting:
                return True
        return False


def _when(times: list[float], index: int) -> Generator[None, None, float]:
    """Waits until the event with this index has a time. One before the first happened at the start."""
    while len(times) <= index:
        yield
    return times[index] if index >= 0 else 0.0


class _Units:
    """A process for each unit of the machine. Times count from the moment that the block is decoded."""

    def __init__(self, block: Block, config: Config) -> None:
        self.block, self.config, self.tiles, self.dram = block, config, block.tiles, _Dram(config)
        self.spans = np.zeros((self.tiles, len(STAGES), 2))
        self.computed: list[float] = []
        self.stored = self.computed  # when the SIMD unit may read a tile
        # For each tile, the loads that it is the first to need: the port, and when it was asked.
        self.needs: dict[int, list[_Port]] = {}
        self.asked: dict[_Port, list[float]] = {}
        self.end = 0.0
        self.processes: list[Process] = []
        if block.link:
            self.dram.ports["LD IMEM"].submit(0, *[_fetched_words(block.link, config)] * 2)
        if block.array and ("ST", "OBUF") in block.array.transfers:
            self.stored = self.dram.ports["ST OBUF"].finished
            self.processes.append(self._store_sums(block.array))
        self.released = [] if block.simd_words else self.stored
        if block.array:
            loads = (transfer for transfer in block.array.transfers.values() if transfer.is_load)
            self.processes += [*(self._load(load, block.array) for load in loads), self._compute(block.array)]
        if block.simd_words:
            self.processes.append(self._simd())

    def run(self) -> float:
        running, progress = self.processes, None
        while running:
            running = [process for process in running if next(process, True) is None]
            # Every unit must have asked for all that it can before DRAM's clock moves on.
            if progress == (progress := (len(self.computed), len(self.released), len(running))):
                assert self.dram.finish_one() or not running
        while self.dram.finish_one():
            pass
        last = (port.finished[-1] for port in self.dram.ports.values() if port.finished)
        return max(self.end, *self.computed[-1:], *last, 0.0)

    def _load(self, transfer: Transfer, array: ArrayWork) -> Process:
        """Notes at once which tiles need a load, and gives the process that makes them."""
        port, addresses = self.dram.ports[f"LD {transfer.buffer}"], transfer.tiles.positions().ravel()
        is_sums = transfer.buffer == "OBUF"
        is_needed = (
            array.resumes.positions().ravel() if is_sums else np.diff(addresses, prepend=addresses[0] - 1)
        )
        tiles, demands = np.flatnonzero(is_needed).tolist(), _demands(transfer, self.config)
        self.asked[port] = asked = []
        for tile in tiles:
            self.needs.setdefault(tile, []).append(port)

        def prefetch() -> Process:
            for previous, tile in zip([0, *tiles], tiles):
                asked.append((yield from _when(self.computed, previous - 1)) + 2)
                port.submit(asked[-1], *demands[tile])

        def reload() -> Process:
            store = array.transfers.get(("ST", "OBUF"))
            stored_at = store.tiles.positions().ravel() if store else None
            for number, tile in enumerate(tiles):
                time = max(
                    (yield from _when(self.released, tile - 2)), (yield from _when(port.finished, number - 1))
                )
                if stored_at is not None and stored_at[tile - 1] == addresses[tile]:
                    time = max(time, (yield from _when(self.stored, tile - 1)))
                asked.append(time + 1)
                port.submit(asked[-1], *demands[tile])

        return reload() if is_sums else prefetch()

    def _compute(self, array: ArrayWork) -> Process:
        time, duration, taken = 0.0, array.steps + array_latency(self.config), Counter[_Port]()
        for tile in range(self.tiles):
            first, last = math.inf, 0.0
            for port in self.needs.get(tile, ()):
                last = max(last, (yield from _when(port.finished, taken[port])))
                first = min(first, self.asked[port][taken[port]])
                taken[port] += 1
            time = max(time, last, (yield from _when(self.released, tile - 2))) + duration
            self.spans[tile, :2] = (min(first, last), last), (time - duration, time)
            self.computed.append(time)

    def _store_sums(self, array: ArrayWork) -> Process:
        for tile, demand in enumerate(_demands(array.transfers["ST", "OBUF"], self.config)):
            time = max((yield from _when(self.computed, tile)), (yield from _when(self.stored, tile - 1)))
            self.dram.ports["ST OBUF"].submit(time + 1, *demand)
            self.spans[tile, 2] = time, max(self.spans[tile, 2, 1], (yield from _when(self.stored, tile)))

    def _simd_steps(self) -> Iterator[tuple[Any, int, Any]]:
        """Each step, the words that are read to reach it, and its demands or its cycles."""
        positions = self.block.simd_positions
        for step, words in zip(self.block.simd, np.diff(positions, prepend=0).tolist()):
            if isinstance(step, Transfer):
                yield step, words, _demands(step, self.config)
            else:
                yield step, words, 0 if isinstance(step, Release) else operation_cycles(step) + SIMD_LATENCY

    def _simd(self) -> Process:
        block, steps, time = self.block, list(self._simd_steps()), 0.0
        loads, stores = self.dram.ports["LD SIMD"], self.dram.ports["ST SIMD"]
        operations = (step for step in block.simd if isinstance(step, Operation))
        reading = (step for step in operations if any(access.memory == "OBUF" for access in step.reads))
        waits_for_tile = next(reading, None) or next(step for step in block.simd if isinstance(step, Release))
        for tile in range(self.tiles):
            begin, first, last, is_moving = time, math.inf, time, True
            for step, words, cost in steps:
                time += words
                if step is waits_for_tile and block.array:
                    begin = yield from _when(self.stored, tile)
                    time = max(time, begin + 1)
                if isinstance(step, Release):
                    self.released.append(time)
                    continue
                is_load = isinstance(step, Transfer) and step.is_load
                if is_moving:
                    time = max(time, (yield from _when(stores.finished, stores.submitted - 1)))
                    if not is_load:
                        time = max(time, (yield from _when(loads.finished, loads.submitted - 1)))
                if is_moving := isinstance(step, Transfer):
                    time += _START_CYCLES + max(len(step.tiles.counts), len(step.within.counts))
                    (loads if is_load else stores).submit(time, *cost[tile % len(cost)])
                else:
                    first, last, time = min(first, time), time + cost, time + cost
            time += block.simd_words - block.simd_positions[-1]
            finish = max(last, (yield from _when(stores.finished, stores.submitted - 1)))
            if block.array:
                self.spans[tile, 2] = self.computed[tile], max(finish, self.stored[tile])
            else:
                first = min(first, last)
                self.spans[tile] = (begin, first), (first, last), (last, finish)
        self.end = time


def _fetched_words(link: Link, config: Config) -> int:
    return bus_words(link.address, 4 * link.words, config)


def time_block(block: Block, config: Config) -> BlockTiming:
    units = _Units(block, config)
    start = block.words - block.simd_words + CONTROL_CYCLES  # those words are decoded one a cycle
    cycles, ports = units.run(), units.dram.ports.values()
    own_words = _fetched_words(Link(0, block.words), config) if block.is_entry else 0
    if block.is_entry:
        start += load_latency(config) + math.ceil(own_words / min(config.dram_rate, 1))
    units.spans[-1, -1, 1] = cycles
    # A stage's spans are shown one after another, though prefetches overlap.
    starts, ends = np.moveaxis(np.floor(units.spans + 0.5).astype(np.int64) + start, -1, 0)
    ends = np.maximum.accumulate(ends)
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    durations = np.where(units.spans[..., 1] > units.spans[..., 0], ends - starts, 0)
    return BlockTiming(
        cycles=int(ends[-1, -1]),
        array_steps=block.tiles * block.array.steps if block.array else 0,
        busy=int(durations[:, 1].sum()),
        read_bytes=(own_words + sum(port.words for port in ports if port.is_read)) * config.bus_bytes,
        written_bytes=sum(port.words for port in ports if not port.is_read) * config.bus_bytes,
        transfers=block.is_entry + sum(port.submitted for port in ports),
        ends=ends,
        durations=durations,
    )


# By part and event. Reads and writes are in bits.
Counts = Counter[tuple[str, str]]
_MULTIPLYING = ("MUL", "MACC", "DIV")


def count_block(block: Block, timing: BlockTiming, config: Config) -> Counts:
    """Its operations and accesses, as the hardware makes them."""
    counts = Counts({("DRAM", "read"): 8 * timing.read_bytes, ("DRAM", "write"): 8 * timing.written_bytes})
    word_bits = config.bits("INSTR_MEM")
    counts["INSTR_MEM", "write"] = block.words * word_bits
    counts["INSTR_MEM", "read"] = (block.words + (block.tiles - 1) * block.simd_words) * word_bits
    if array := block.array:
        for transfer in array.transfers.values():
            _count_transfer(counts, transfer, _times_moved(transfer, array))
        steps, lanes = block.tiles * array.steps, config.lanes
        counts["pe_array", "multiply_add"] = steps * lanes**2  # with padding, which is multiplied too
        for buffer, event in (("IBUF", "read"), ("WBUF", "read"), ("OBUF", "read"), ("OBUF", "write")):
            counts[buffer, event] += steps * config.banks(buffer) * config.bits(buffer)
        if ("LD", "BBUF") in array.transfers:
            terms = math.prod(array.rows["WR", "OBUF"].counts[loop] for loop in array.reduced)
            fresh = int(np.count_nonzero(array.resumes.positions() == 0))
            counts["BBUF", "read"] = fresh * array.steps // terms * lanes * config.accumulator_bits
    for step in block.simd:
        if isinstance(step, Transfer):
            _count_transfer(counts, step, block.tiles)
        elif isinstance(step, Operation) and step.mnemonic != "NOP":
            elements = block.tiles * step.points * config.lanes
            counts["SIMD", "multiply" if step.mnemonic in _MULTIPLYING else "add"] += elements
            for access in step.reads:
                counts[access.memory, "read"] += elements * config.accumulator_bits
            if isinstance(target := step.operands[0], Access):
                counts[target.memory, "write"] += elements * config.accumulator_bits
    return counts


def _count_transfer(counts: Counts, transfer: Transfer, times: int) -> None:
    counts[transfer.buffer, "write" if transfer.is_load else "read"] += 8 * transfer.size * times


def _times_moved(transfer: Transfer, array: ArrayWork) -> int:
    """Sums are loaded for the tiles that continue them, and operands whenever their address changes."""
    if transfer.buffer == "OBUF":
        return int(np.count_nonzero(array.resumes.positions())) if transfer.is_load else array.resumes.points
    return 1 + int(np.count_nonzero(np.diff(transfer.tiles.positions().ravel())))


def prices_of(config: Config, table: EnergyTable) -> Prices:
    lanes_um2 = config.lanes * config.accumulator_bits * table.genesys_lane_um2_per_bit
    bus_um2 = 8 * config.bus_bytes * table.genesys_bus_um2_per_bit
    control = Compute("control", (1,), area=table.genesys_control_mm2 + (lanes_um2 + bus_um2) / 1e6)
    return Prices([config.array, config.simd, control, *config.memories.values()], table)
