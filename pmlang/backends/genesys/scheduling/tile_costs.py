"""The timing model in closed form, which prices many candidate tiles at once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.genesys.architecture.config import Config
from pmlang.backends.genesys.mapping.codelet import (
    Codelet,
    Operand,
    Order,
    Packed,
    Tile,
    bytes_of,
    bytes_of_sums,
)
from pmlang.backends.genesys.simulator.timing import (
    array_latency,
    load_latency,
    simd_latency,
    start_cycles,
    store_latency,
)
from pmlang.ir import Index
from pmlang.ir.dtypes import Array

# The cycles that the search would give up to keep DRAM idle for one, as its traffic costs energy.
_TRAFFIC_WEIGHT = 1.0
# A partial sum is sure to be stored before it is loaded again only with this many tiles in between.
_PIPELINE_TILES = 4
# The words that `codegen` typically emits for the array's tables, a SIMD transfer and a SIMD instruction.
_ARRAY_WORDS, _TRANSFER_WORDS, _INSTRUCTION_WORDS = 80, 17, 10


class _Transfer(NamedTuple):
    """One tile's cycles of DRAM's time, and of its own port's."""

    dram: Any
    port: Any


def select(tiles: Tile, chosen: Array) -> dict[Index, Array]:
    return {loop: lengths[chosen] for loop, lengths in tiles.items()}


def ideal_cost(codelet: Codelet, config: Config) -> float:
    """If every operand moved once, and nothing waited."""
    traffic = (
        8 * sum(bytes_of(operand, codelet.extents, config) for operand in codelet.operands) / config.dram_bits
    )
    lanes = (len(codelet.instructions) + 1) * codelet.result.buffer.rows(codelet.extents)
    return max(math.prod(codelet.extents.values()), traffic, lanes) + _TRAFFIC_WEIGHT * traffic + 1000


def _blocks(codelet: Codelet, tiles: Tile) -> tuple[Array, dict[Index, Array], dict[Index, Array]]:
    """For every block of every candidate: the candidate, its tile and its numbers of tiles."""
    owners, lengths = np.arange(len(tiles[codelet.lane])), dict(tiles)
    trips = {loop: codelet.extents[loop] // sizes for loop, sizes in tiles.items()}
    for loop in codelet.loops:
        rests = codelet.extents[loop] % lengths[loop]
        if len(uneven := np.flatnonzero(rests)):
            count, chosen = len(owners), np.concatenate([np.arange(len(owners)), uneven])
            owners, lengths, trips = owners[chosen], select(lengths, chosen), select(trips, chosen)
            lengths[loop][count:], trips[loop][count:] = rests[uneven], 1
    return owners, lengths, trips


def _transfer(operand: Operand | Packed, codelet: Codelet, tile: Tile, config: Config) -> _Transfer:
    """A request moves whole bus words, so short runs of bytes cost more than their share."""
    size, bus = bytes_of(operand, tile, config), config.bus_bytes
    words = size / bus
    if isinstance(operand, Operand):
        row = config.lanes * operand.bits / 8
        run: Any = row
        is_joined = np.True_
        spans = list(zip(operand.buffer.spans, operand.span_strides(codelet.loops)))
        for span, stride in spans[::-1][: 1 if operand.buffer.memory == "WBUF" else None]:
            length = span.length(tile)
            is_joined = is_joined & ((length == 1) | (stride == run))
            run = np.where(is_joined, run * length, run)
        words = words + size / run * (run % bus > 0) * (1 - math.gcd(int(row), bus) / bus)
    rows = 0 if operand.buffer.memory in ("IBUF", "WBUF") else operand.buffer.rows(tile)
    return _Transfer(words / config.dram_rate, np.maximum(words / min(config.dram_rate, 1), rows))


def costs(codelet: Codelet, tiles: Tile, options: Sequence[Order], config: Config) -> Array:
    """Cycles plus weighted traffic, by order and by candidate."""
    owners, tile, trips = _blocks(codelet, tiles)
    count = math.prod(trips.values())
    moved, simd = _simd_pass(codelet, tile, config)
    blocks: list[tuple[Any, Any]]
    if codelet.array:
        blocks = list(_pipelined(codelet, tile, trips, _Transfer(moved, simd), options, config))
    else:
        blocks = [(count * simd + start_cycles(4, config), count * moved)]
    return np.array([np.bincount(owners, cycles + _TRAFFIC_WEIGHT * traffic) for cycles, traffic in blocks])


def _simd_pass(codelet: Codelet, tile: Tile, config: Config) -> _Transfer:
    moves = [_transfer(operand, codelet, tile, config) for operand in (*codelet.loads, codelet.result)]
    waits = _TRANSFER_WORDS * len(moves) + store_latency(config) + bool(codelet.loads) * load_latency(config)
    busy = sum(move.port for move in moves) + waits + _lane_cycles(codelet, tile, config)
    return _Transfer(sum(move.dram for move in moves), busy)


def pass_cycles(codelet: Codelet, tiles: Tile, config: Config) -> Array:
    """What the SIMD unit takes for a tile."""
    return _simd_pass(codelet, tiles, config).port


def _lane_cycles(codelet: Codelet, tile: Tile, config: Config) -> Any:
    nests = Counter(instruction.loops for instruction in codelet.instructions if instruction.loops)
    points = sum(count * math.prod(tile[loop] for loop in loops) for loops, count in nests.items())
    turned = sum(
        operand.transposed.rows(tile) + config.lanes for operand in codelet.loads if operand.transposed
    )
    return points + turned + len(codelet.instructions) * (simd_latency(config) + _INSTRUCTION_WORDS)


def _pipelined(
    codelet: Codelet, tile: Tile, trips: Tile, simd: _Transfer, options: Sequence[Order], config: Config
) -> Iterator[tuple[Array, Array]]:
    """For each order, each block's cycles and its cycles of DRAM.

    The first loads and the last SIMD pass are exposed. In between, the busiest unit sets the pace.
    """
    array, latency = codelet.array, load_latency(config)
    assert array
    count, passes = math.prod(trips.values()), math.prod(trips[loop] for loop in codelet.reduced)
    operands = [operand for operand in array.operands if operand is not array.weight or not array.is_loaded]
    moves = [_transfer(operand, codelet, tile, config) for operand in operands]
    partial = (passes > 1) * 8 * bytes_of_sums(array, tile, config) / config.dram_bits
    compute = math.prod(tile.values()) + array_latency(config)
    first, drain = sum(move.port for move in moves), simd.port + partial
    for order in options:
        counts = [_load_count(operand.buffer.loops, order, trips) for operand in operands]
        traffic = sum(loads * move.dram for loads, move in zip(counts, moves))
        traffic = traffic + count * simd.dram + partial * (2 * count - count // passes)
        units = [(count - 1) * np.maximum(compute, drain), traffic - first - simd.dram - partial]
        units.append(sum((loads - 1) * move.port for loads, move in zip(counts, moves)))
        # A buffer has two halves, so at most two of its loads wait for DRAM at once.
        units += [
            ((loads - 1) * (latency + move.port) + (count - 1) * compute) / 2
            for loads, move in zip(counts, moves)
        ]
        middle = np.maximum.reduce(np.broadcast_arrays(*units))
        cycles = start_cycles(_ARRAY_WORDS, config) + latency + first + compute + middle + drain
        yield cycles * np.where((passes > 1) & (count < _PIPELINE_TILES * passes), 4, 1), traffic


def _load_count(used: Sequence[Index], order: Order, trips: Tile) -> Any:
    """How often a tile's address changes."""
    total = 1
    loads: Any = 1
    for loop in order:
        total = total * trips[loop]
        if loop in used:
            loads = np.where(trips[loop] > 1, total, loads)
    return loads
