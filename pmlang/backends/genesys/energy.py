"""Counts of a block's operations and accesses, as the hardware in `rtl` makes them, and their prices."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from pmlang.backends.architecture import Storage
from pmlang.backends.energy import EnergyTable, memory_price
from pmlang.backends.genesys.blocks import Access, ArrayWork, Block, Operation, Transfer
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.hardware import Genesys
from pmlang.backends.genesys.timing import BlockTiming

# By part and event. Reads and writes are in bits.
Counts = Counter[tuple[str, str]]
_MULTIPLYING = ("MUL", "MACC", "DIV")
_TWO_HALVES = ("OBUF", "BBUF", "INSTR_MEM")  # each half has the config's depth


def count_block(block: Block, timing: BlockTiming, config: Config) -> Counts:
    counts = Counts({("DRAM", "read"): 8 * timing.read_bytes, ("DRAM", "write"): 8 * timing.written_bytes})
    counts["INSTR_MEM", "write"] = 32 * block.words
    counts["INSTR_MEM", "read"] = 32 * (block.words + (block.tiles - 1) * block.simd_words)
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


class Prices:
    """The area of each part of a design, and the energy of each event, by one table."""

    def __init__(self, design: Genesys, table: EnergyTable) -> None:
        config, self.table = design.config, table
        lanes, data, wide = config.lanes, config.data_bits, config.accumulator_bits
        # An element has a multiplier, a node of its column's adder tree, and a register for its input.
        element = [table.multiplier(data, data), table.adder(2 * data + 1), table.register(data)]
        lane = [table.multiplier(wide, wide), table.adder(wide)]
        column = [table.adder(wide), table.register(2 * wide)]
        element_pj, element_mm2 = (
            sum(own) + sum(share) / lanes for own, share in zip(zip(*element), zip(*column))
        )
        self.areas = {"pe_array": lanes**2 * element_mm2, "SIMD": lanes * sum(part.mm2 for part in lane)}
        self.areas["control"] = table.genesys_control_mm2 + lanes * table.genesys_lane_mm2
        self._pj = {
            ("pe_array", "multiply_add"): element_pj,
            ("SIMD", "multiply"): sum(part.pj for part in lane),
            ("SIMD", "add"): table.adder(wide).pj,
            ("DRAM", "read"): table.dram_pj_per_bit,
            ("DRAM", "write"): table.dram_pj_per_bit,
            ("host", "operation"): table.host_pj_per_operation,
        }
        for part in design.graph_parts:
            if isinstance(part, Storage) and part.on_chip:
                price = memory_price(table, part.size, part.width * part.banks)
                self._pj |= {(part.name, "read"): price.read_pj, (part.name, "write"): price.write_pj}
                self.areas[part.name] = price.mm2 * (1 + (part.name in _TWO_HALVES))

    def energies(self, counts: Counts) -> dict[str, float]:
        """In pJ, by part."""
        found: dict[str, float] = {}
        for (part, event), count in counts.items():
            found[part] = found.get(part, 0) + count * self._pj[part, event]
        return found

    def of_host(self, operations: int, dram_bytes: int) -> dict[str, float]:
        return self.energies(Counts({("host", "operation"): operations, ("DRAM", "read"): 8 * dram_bytes}))


def count_layer(blocks: Iterable[Block], timings: Iterable[BlockTiming], config: Config) -> Counts:
    return sum((count_block(block, timing, config) for block, timing in zip(blocks, timings)), Counts())
