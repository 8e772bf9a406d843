"""Counts of a block's operations and accesses, as the hardware in `rtl` makes them, and their prices."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from pmlang.backends.architecture import Compute
from pmlang.backends.energy import EnergyTable, Prices
from pmlang.backends.genesys.architecture.config import Config
from pmlang.backends.genesys.simulator.blocks import Access, ArrayWork, Block, Operation, Transfer
from pmlang.backends.genesys.simulator.timing import BlockTiming

# By part and event. Reads and writes are in bits.
Counts = Counter[tuple[str, str]]
_MULTIPLYING = ("MUL", "MACC", "DIV")


def count_block(block: Block, timing: BlockTiming, config: Config) -> Counts:
    counts = Counts({("DRAM", "read"): 8 * timing.read_bytes, ("DRAM", "write"): 8 * timing.written_bytes})
    counts["INSTR_MEM", "write"] = block.words * config.bits("INSTR_MEM")
    counts["INSTR_MEM", "read"] = (block.words + (block.tiles - 1) * block.simd_words) * config.bits(
        "INSTR_MEM"
    )
    for transfer in block.array.transfers.values() if block.array else ():
        assert block.array
        _count_transfer(counts, transfer, _times_moved(transfer, block.array))
    if array := block.array:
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


def count_layer(blocks: Iterable[Block], timings: Iterable[BlockTiming], config: Config) -> Counts:
    return sum((count_block(block, timing, config) for block, timing in zip(blocks, timings)), Counts())
