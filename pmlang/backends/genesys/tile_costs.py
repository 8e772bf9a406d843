"""The timing model in closed form, which prices many candidate tiles at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pmlang.backends.genesys.codelet import Codelet, Order, Tile
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.conventions import SETTLING_CYCLES
from pmlang.backends.genesys.footprint import bytes_of, bytes_of_sums
from pmlang.backends.genesys.timing import array_latency, simd_latency
from pmlang.ir import Index
from pmlang.ir.dtypes import Array

# The cycles that the search would give up to keep the bus idle for one, as DRAM traffic costs energy.
_TRAFFIC_WEIGHT = 1.0
# A partial sum is sure to be stored before it is loaded again only with this many tiles in between.
_PIPELINE_TILES = 4


def select(tiles: Tile, chosen: Array) -> dict[Index, Array]:
    return {loop: lengths[chosen] for loop, lengths in tiles.items()}


def ideal_cost(codelet: Codelet, config: Config) -> float:
    """If every operand moved once, and nothing waited."""
    traffic = sum(bytes_of(each, codelet.extents, config) for each in codelet.operands) / config.bus_bytes
    lanes = len(codelet.instructions) * codelet.result.buffer.rows(codelet.extents)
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


def costs(codelet: Codelet, tiles: Tile, options: Sequence[Order], config: Config) -> Array:
    """Cycles plus weighted traffic, by order and by candidate."""
    owners, tile, trips = _blocks(codelet, tiles)
    count = math.prod(trips.values())
    moved = sum(bytes_of(each, tile, config) for each in (*codelet.loads, codelet.result)) / config.bus_bytes
    simd = moved + _lane_cycles(codelet, tile, config)
    if codelet.array:
        blocks = list(_pipelined(codelet, tile, trips, simd, options, config))
    else:
        blocks = [(count * simd, np.zeros(1))]
    return np.array(
        [
            np.bincount(owners, cycles + _TRAFFIC_WEIGHT * (traffic + count * moved) + 1)
            for cycles, traffic in blocks
        ]
    )


def _lane_cycles(codelet: Codelet, tile: Tile, config: Config) -> Any:
    points = {
        loops: math.prod(tile[loop] for loop in loops)
        for loops in {each.loops for each in codelet.instructions}
    }
    pauses = [
        SETTLING_CYCLES[each.mnemonic] for each in codelet.instructions if each.mnemonic in SETTLING_CYCLES
    ]
    latency = (len(codelet.instructions) + len(pauses)) * simd_latency(config) + sum(pauses)
    return latency + sum(points[each.loops] for each in codelet.instructions)


def _pipelined(
    codelet: Codelet, tile: Tile, trips: Tile, drain: Array, options: Sequence[Order], config: Config
) -> Iterator[tuple[Array, Array]]:
    """For each order, each block's cycles, and the bus cycles of the array's transfers.

    The first load and the last drain are exposed. Each other tile takes as long as its slowest stage.
    """
    array, bus = codelet.array, config.bus_bytes
    assert array
    count, passes = math.prod(trips.values()), math.prod(trips[loop] for loop in codelet.reduced)
    data, weights, bias = (
        bytes_of(each, tile, config) / bus for each in (array.data, array.weight, array.bias)
    )
    partial = (passes > 1) * bytes_of_sums(array, tile, config) / bus
    compute = math.prod(tile.values()) + array_latency(config)
    drain, weights = drain + partial, weights + bias
    steady, both = np.maximum(compute, drain), np.maximum(data, weights)
    for order in options:
        data_loads, weight_loads = (
            _load_count(each.buffer.loops, order, trips) for each in (array.data, array.weight)
        )
        fewer, more = np.minimum(data_loads, weight_loads), np.maximum(data_loads, weight_loads)
        single = np.where(data_loads > weight_loads, data, weights)
        later = (fewer - 1) * np.maximum(steady, both) + (more - fewer) * np.maximum(steady, single)
        cycles = both + compute + drain + later + (count - more) * steady
        cycles = cycles * np.where((passes > 1) & (count < _PIPELINE_TILES * passes), 4, 1)
        yield cycles, data_loads * data + weight_loads * weights + partial * (2 * count - count // passes)


def _load_count(used: Sequence[Index], order: Order, trips: Tile) -> Any:
    """How often a tile's address changes."""
    total = 1
    loads: Any = 1
    for loop in order:
        total = total * trips[loop]
        if loop in used:
            loads = np.where(trips[loop] > 1, total, loads)
    return loads
