"""The search for tile sizes and loop order, with the timing model in closed form over many tiles at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.codelet import Codelet, Operand, Packed, Tile
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.conventions import SETTLING_CYCLES, element_type, interleaved_rows
from pmlang.backends.genesys.timing import array_latency, simd_latency
from pmlang.errors import ConfigError, GraphError
from pmlang.ir import Index
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array

# The cycles that the search would give up to keep the bus idle for one, as DRAM traffic costs energy.
_TRAFFIC_WEIGHT = 1.0
# A partial sum is sure to be stored before it is loaded again only with this many tiles in between.
_PIPELINE_TILES = 4
_MAX_CANDIDATES = 6000
_MAX_LENGTHS = 24

Order = tuple[Index, ...]


def rows_of(operand: Operand | Packed, tile: Tile, config: Config) -> Any:
    rows = operand.buffer.rows(tile)
    group = interleaved_rows(config)
    return ceil_div(rows, group) * group if operand.buffer.memory == "WBUF" else rows


def bytes_of(operand: Operand | Packed, tile: Tile, config: Config) -> Any:
    banks = config.lanes**2 if operand.buffer.memory == "WBUF" else config.lanes
    return rows_of(operand, tile, config) * (banks * element_type(operand.bits).itemsize)


def occupancy(codelet: Codelet, tile: Tile, config: Config) -> dict[str, Any]:
    """The rows that a tile takes in each scratchpad."""
    rows: dict[str, Any] = {}
    if array := codelet.array:
        rows = {
            each.buffer.memory: rows_of(each, tile, config) for each in (array.data, array.weight, array.bias)
        }
        rows["OBUF"] = array.sums.rows(tile)
    for buffer in codelet.buffers:
        rows[buffer.memory] = rows.get(buffer.memory, 0) + buffer.rows(tile)
    return rows


def _check_fit(codelet: Codelet, tile: Tile, config: Config, what: str) -> None:
    for memory, rows in occupancy(codelet, tile, config).items():
        if rows > config.capacity(memory):
            raise ConfigError(
                f"{what} of the layer '{codelet.name}' takes {rows} rows of {memory}, and "
                f"{memory.rstrip('12')}_DEPTH = {config.depths[memory]} leaves it {config.capacity(memory)}",
                codelet.label.source,
            )


def check_tile(codelet: Codelet, config: Config) -> None:
    layer = f"the layer '{codelet.name}'"
    if len(codelet.order) != len(codelet.loops) or not set(codelet.order) == set(codelet.tile) == set(
        codelet.loops
    ):
        raise GraphError(f"the tile and the order of {layer} must each have every one of its `loops` once")
    for loop, length in codelet.tile.items():
        extent, is_reduced = codelet.extents[loop], loop in codelet.reduced
        if not 1 <= length <= extent or (
            is_reduced and (extent % length if codelet.array else length < extent)
        ):
            message = f"the loop {codelet.names[loop]} of {layer} has {extent} steps"
            raise GraphError(f"{message}, and can't run in tiles of {length}")
    tile = {loop: np.array([length]) for loop, length in codelet.tile.items()}
    _check_fit(codelet, codelet.tile, config, "a tile")
    if not (_fits(codelet, tile, config) & _is_encodable(codelet, tile))[0]:
        raise GraphError(f"the tiles of {layer} need more loops, or longer ones, than a block can describe")


def storage_order(codelet: Codelet) -> Order:
    """Reductions outermost, so that partial sums are long stored when they are needed again."""
    return (*codelet.reduced, *(loop for loop in codelet.loops if loop not in codelet.reduced))


def orders(codelet: Codelet) -> list[Order]:
    """The orders worth trying: one keeps a tile of weights in place, and the other a tile of data."""
    plain = storage_order(codelet)
    if not codelet.array:
        return [plain]
    weights, data = codelet.array.weight.loops, codelet.array.data.buffer.loops

    def keeping(kept: Sequence[Index], other: Sequence[Index]) -> Order:
        return tuple(
            sorted(
                plain,
                key=lambda loop: (
                    loop.extent > 1,
                    loop not in codelet.reduced,
                    loop not in kept,
                    loop not in other,
                ),
            )
        )

    return list(dict.fromkeys([keeping(data, weights), keeping(weights, data)]))


def best_order(codelet: Codelet, config: Config) -> Order:
    options = orders(codelet)
    tile = {loop: np.array([length]) for loop, length in codelet.tile.items()}
    return options[int(np.argmin(_costs(codelet, tile, options, config)))]


def best_tile(codelet: Codelet, config: Config) -> dict[Index, int]:
    """Splitting the sums over tiles is tried only if whole ones don't fit, or come far from the ideal."""
    whole = {loop: codelet.extents[loop] if loop in codelet.reduced else 1 for loop in codelet.loops}
    ones = dict.fromkeys(codelet.loops, 1)
    _check_fit(codelet, ones if codelet.array else whole, config, "the smallest tile")
    cost, tile = _search(
        codelet, whole, [loop for loop in codelet.loops if loop not in codelet.reduced], config
    )
    if codelet.array and cost > 1.2 * _least_cost(codelet, config):
        cost, tile = min(
            (cost, tile), _search(codelet, ones, codelet.loops[::-1], config), key=lambda each: each[0]
        )
    if not tile:
        message = f"the layer '{codelet.name}' has more loops, or longer ones, than a block can describe"
        raise ConfigError(message, codelet.label.source)
    return tile


def _least_cost(codelet: Codelet, config: Config) -> float:
    traffic = sum(bytes_of(each, codelet.extents, config) for each in codelet.operands) / config.bus_bytes
    lanes = len(codelet.instructions) * codelet.result.buffer.rows(codelet.extents)
    return max(math.prod(codelet.extents.values()), traffic, lanes) + _TRAFFIC_WEIGHT * traffic + 1000


def _search(
    codelet: Codelet, least: Tile, varied: Sequence[Index], config: Config
) -> tuple[float, dict[Index, int]]:
    tiles = {loop: np.array([length]) for loop, length in least.items()}
    for loop in varied:
        lengths = _lengths(codelet.extents[loop], loop in codelet.reduced)
        count = len(tiles[loop])
        tiles = {each: np.repeat(sizes, len(lengths)) for each, sizes in tiles.items()}
        tiles[loop] = np.tile(lengths, count)
        tiles = _thinned(codelet, _select(tiles, _fits(codelet, tiles, config)))
    tiles = _select(tiles, _fits(codelet, tiles, config) & _is_encodable(codelet, tiles))
    if not len(tiles[codelet.lane]):
        return math.inf, {}
    costs = _costs(codelet, tiles, orders(codelet), config).min(0)
    best = int(costs.argmin())
    return float(costs[best]), {loop: int(lengths[best]) for loop, lengths in tiles.items()}


@cache
def _lengths(extent: int, must_divide: bool) -> Array:
    """For each number of tiles, the least length that gives it; of many, a spread."""
    lengths = np.arange(1, min(extent, isa.MAX_COUNT) + 1)
    divisors = lengths[extent % lengths == 0]
    options = (
        [divisors] if must_divide else [divisors, np.unique(ceil_div(extent, ceil_div(extent, lengths)))]
    )
    return np.unique(np.concatenate([each[_spread(len(each), _MAX_LENGTHS)] for each in options]))


def _spread(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _select(tiles: Tile, chosen: Array) -> dict[Index, Array]:
    return {loop: lengths[chosen] for loop, lengths in tiles.items()}


def _thinned(codelet: Codelet, tiles: dict[Index, Array]) -> dict[Index, Array]:
    """Of too many candidates, those with the fewest remainders, and a spread of the others."""
    if (count := len(tiles[codelet.lane])) <= _MAX_CANDIDATES:
        return tiles
    remainders = np.sum([codelet.extents[loop] % lengths > 0 for loop, lengths in tiles.items()], 0)
    evenest = np.argsort(remainders, kind="stable")[: _MAX_CANDIDATES // 2]
    return _select(tiles, np.union1d(evenest, _spread(count, _MAX_CANDIDATES // 2)))


def _fits(codelet: Codelet, tiles: Tile, config: Config) -> Array:
    rows = occupancy(codelet, tiles, config)
    # A request counts a row of accumulators as up to four, in 16 bits.
    fits = [rows[memory] <= min(config.capacity(memory), isa.MAX_COUNT // 4) for memory in rows]
    return np.logical_and.reduce(fits)


def _is_encodable(codelet: Codelet, tiles: Tile) -> Array:
    trips = np.array([codelet.extents[loop] // lengths for loop, lengths in tiles.items()])
    inner = np.sum([lengths > 1 for lengths in tiles.values()], 0)
    most = len(isa.INNER_LOOPS) if codelet.array else isa.SIMD_LOOPS
    return (inner <= most) & ((trips > 1).sum(0) <= len(isa.TILE_LOOPS)) & (trips.max(0) <= isa.MAX_COUNT)


def _blocks(codelet: Codelet, tiles: Tile) -> tuple[Array, dict[Index, Array], dict[Index, Array]]:
    """For every block of every candidate: the candidate, its tile and its numbers of tiles."""
    owners, lengths = np.arange(len(tiles[codelet.lane])), dict(tiles)
    trips = {loop: codelet.extents[loop] // sizes for loop, sizes in tiles.items()}
    for loop in codelet.loops:
        rests = codelet.extents[loop] % lengths[loop]
        if len(uneven := np.flatnonzero(rests)):
            count, chosen = len(owners), np.concatenate([np.arange(len(owners)), uneven])
            owners, lengths, trips = owners[chosen], _select(lengths, chosen), _select(trips, chosen)
            lengths[loop][count:], trips[loop][count:] = rests[uneven], 1
    return owners, lengths, trips


def _costs(codelet: Codelet, tiles: Tile, options: Sequence[Order], config: Config) -> Array:
    """[order, candidate]."""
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
    partial = (passes > 1) * array.sums.rows(tile) * (config.lanes * config.accumulator_bits / 8 / bus)
    compute, drain, weights = (
        math.prod(tile.values()) + array_latency(config),
        drain + partial,
        weights + bias,
    )
    steady, both = np.maximum(compute, drain), np.maximum(data, weights)
    for order in options:
        data_loads, weight_loads = (
            _loads(each.buffer.loops, order, trips) for each in (array.data, array.weight)
        )
        fewer, more = np.minimum(data_loads, weight_loads), np.maximum(data_loads, weight_loads)
        single = np.where(data_loads > weight_loads, data, weights)
        later = (fewer - 1) * np.maximum(steady, both) + (more - fewer) * np.maximum(steady, single)
        cycles = both + compute + drain + later + (count - more) * steady
        cycles = cycles * np.where((passes > 1) & (count < _PIPELINE_TILES * passes), 4, 1)
        yield cycles, data_loads * data + weight_loads * weights + partial * (2 * count - count // passes)


def _loads(used: Sequence[Index], order: Order, trips: Tile) -> Any:
    """How often a tile's address changes."""
    loads = total = 1
    for loop in order:
        total = total * trips[loop]
        if loop in used:
            loads = np.where(trips[loop] > 1, total, loads)  # type: ignore[assignment]
    return loads
