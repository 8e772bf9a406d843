"""Choosing each layer's tiles and their order, and which layers overlap, by a closed form of the timing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from functools import cache
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.mapping.codelet import (
    Codelet,
    Operand,
    Order,
    Packed,
    Tile,
    bytes_of,
    bytes_of_sums,
    occupancy,
    rows_of,
)
from pmlang.backends.genesys.mapping.host import HostStep
from pmlang.backends.genesys.simulator.timing import (
    CONTROL_CYCLES,
    SIMD_LATENCY,
    STORE_LATENCY,
    array_latency,
    load_latency,
)
from pmlang.errors import ConfigError, GraphError
from pmlang.ir import Index, Tensor
from pmlang.ir.affine import ceil_div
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
    size = sum(bytes_of(operand, codelet.extents, config) for operand in codelet.operands)
    traffic = 8 * size / config.dram_bits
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
        blocks = [(count * simd + isa.LINK_WORDS + CONTROL_CYCLES, count * moved)]
    return np.array([np.bincount(owners, cycles + _TRAFFIC_WEIGHT * traffic) for cycles, traffic in blocks])


def _simd_pass(codelet: Codelet, tile: Tile, config: Config) -> _Transfer:
    moves = [_transfer(operand, codelet, tile, config) for operand in (*codelet.loads, codelet.result)]
    waits = _TRANSFER_WORDS * len(moves) + STORE_LATENCY + bool(codelet.loads) * load_latency(config)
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
    return points + turned + len(codelet.instructions) * (SIMD_LATENCY + _INSTRUCTION_WORDS)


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
        cycles = _ARRAY_WORDS + CONTROL_CYCLES + latency + first + compute + middle + drain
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


_RESIDENT_SHARE = 7 / 8  # of WBUF; the rest is left for the other layers' tiles
_CLOSE_ENOUGH = 1.2
_MAX_CANDIDATES = 6000
_MAX_LENGTHS = 24


def as_candidate(tile: Tile) -> dict[Index, Array]:
    return {loop: np.array([length]) for loop, length in tile.items()}


def _tile_at(tiles: Tile, number: int) -> dict[Index, int]:
    return {loop: int(lengths[number]) for loop, lengths in tiles.items()}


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
    loops = set(codelet.loops)
    if len(codelet.order) != len(loops) or set(codelet.order) != loops or set(codelet.tile) != loops:
        raise GraphError(f"the tile and the order of {layer} must each have every one of its `loops` once")
    for loop, length in codelet.tile.items():
        if not _can_cut(codelet, loop, length):
            message = f"the loop {codelet.names[loop]} of {layer} has {codelet.extents[loop]} steps"
            raise GraphError(f"{message}, and can't run in tiles of {length!r}")
    tile = as_candidate(codelet.tile)
    _check_fit(codelet, codelet.tile, config, "a tile")
    if not _is_possible(codelet, tile, config)[0]:
        raise GraphError(f"the tiles of {layer} need more loops, or longer ones, than a block can describe")


def _can_cut(codelet: Codelet, loop: Index, length: int) -> bool:
    """A reduction has no remainder, and only the array can carry one from tile to tile."""
    extent = codelet.extents[loop]
    if not isinstance(length, int | np.integer) or not 1 <= length <= extent:
        return False
    if loop in codelet.whole:
        return length == extent
    return loop not in codelet.reduced or (extent % length == 0 if codelet.array else length == extent)


def storage_order(codelet: Codelet) -> Order:
    """Reductions outermost, so that partial sums are long stored when they are needed again."""
    return codelet.reduced + codelet.kept


def orders(codelet: Codelet) -> list[Order]:
    """The orders worth trying: one keeps a tile of weights in place, and the other a tile of data."""
    plain = storage_order(codelet)
    if not codelet.array:
        return [plain]
    weights, data = codelet.array.weight.buffer.loops, codelet.array.data.buffer.loops

    def keeping(kept: Sequence[Index], other: Sequence[Index]) -> Order:
        def depth(loop: Index) -> tuple[bool, ...]:
            return loop.extent > 1, loop not in codelet.reduced, loop not in kept, loop not in other

        return tuple(sorted(plain, key=depth))

    return list(dict.fromkeys([keeping(data, weights), keeping(weights, data)]))


def _smallest(codelet: Codelet, cuts_sums: bool) -> dict[Index, int]:
    whole = codelet.whole if cuts_sums else codelet.whole + codelet.reduced
    return {loop: codelet.extents[loop] if loop in whole else 1 for loop in codelet.loops}


def keep_shared_weights(codelets: Sequence[Codelet], static: Container[Tensor], config: Config) -> None:
    """Weights that several layers or trips use stay in WBUF if there is room."""
    users: dict[Tensor, list[Codelet]] = {}
    spans: dict[Hashable, list[int]] = {}  # the places of a loop's layers, or of a layer outside loops
    for place, codelet in enumerate(codelets):
        spans.setdefault(codelet.counter or codelet, []).append(place)
        if codelet.array and codelet.array.weight.tensor in static:
            users.setdefault(codelet.array.weight.tensor, []).append(codelet)

    def uses(layers: list[Codelet]) -> int:
        return sum(codelet.trips for codelet in layers)

    taken = np.zeros(len(codelets), int)  # the rows that are kept during each layer
    for sharing in sorted((layers for layers in users.values() if uses(layers) > 1), key=uses, reverse=True):
        arrays = [codelet.array for codelet in sharing if codelet.array]
        first, last = (spans[codelet.counter or codelet] for codelet in (sharing[0], sharing[-1]))
        meanwhile = taken[first[0] : last[-1] + 1]
        tiles = [
            {
                loop: extent if loop in (*array.weight.buffer.loops, *codelet.whole) else 1
                for loop, extent in codelet.in_rows(config.lanes).items()
            }
            for codelet, array in zip(sharing, arrays)
        ]
        first_row, rows = int(meanwhile.max()), rows_of(arrays[0].weight, tiles[0], config)
        fits = all(
            _is_possible(codelet, as_candidate(tile), config)[0] for codelet, tile in zip(sharing, tiles)
        )
        if fits and first_row + rows <= config.capacity("WBUF") * _RESIDENT_SHARE:
            for codelet, array in zip(sharing, arrays):
                codelet.whole += array.weight.buffer.loops
                array.first_row, array.is_resident, array.is_loaded = first_row, True, array is not arrays[0]
            meanwhile[:] = first_row + rows
    for codelet, kept in zip(codelets, taken.tolist()):
        if codelet.array and not codelet.array.is_resident:
            codelet.array.first_row = kept


def structure(codelet: Codelet) -> Hashable:
    """All that the best tile depends on, so that a network's repeated layers are searched once."""
    array = codelet.array
    return (
        *codelet.extents.items(),
        codelet.reduced,
        codelet.whole,
        array and (array.first_row, array.is_loaded),
        *(instruction.loops for instruction in codelet.instructions),
        *((buffer.memory, buffer.spans) for buffer in codelet.buffers),
        *(
            (
                operand.bits,
                operand.buffer.spans,
                isinstance(operand, Operand) and (operand.place, operand.across, operand.layout.strides),
            )
            for operand in codelet.operands
        ),
    )


def best_order(codelet: Codelet, config: Config) -> Order:
    options = orders(codelet)
    return options[int(np.argmin(costs(codelet, as_candidate(codelet.tile), options, config)))]


def best_tile(codelet: Codelet, config: Config) -> dict[Index, int]:
    """Splitting the sums over tiles is tried only if whole ones don't fit, or come far from the ideal."""
    _check_fit(codelet, _smallest(codelet, cuts_sums=bool(codelet.array)), config, "the smallest tile")
    cost, tile = _cheapest(codelet, candidates(codelet, config), config)
    if codelet.array and cost > _CLOSE_ENOUGH * ideal_cost(codelet, config):
        split_cost, split = _cheapest(codelet, candidates(codelet, config, cuts_sums=True), config)
        tile = split if split_cost < cost else tile
    if not tile:
        message = f"the layer '{codelet.name}' has more loops, or longer ones, than a block can describe"
        raise ConfigError(message, codelet.label.source)
    return tile


def candidates(codelet: Codelet, config: Config, cuts_sums: bool = False) -> dict[Index, Array]:
    tiles = as_candidate(_smallest(codelet, cuts_sums))
    varied = codelet.loops[::-1] if cuts_sums else codelet.kept
    for loop in (loop for loop in varied if codelet.extents[loop] > 1 and loop not in codelet.whole):
        lengths = _lengths(codelet.extents[loop], loop in codelet.reduced)
        count = len(tiles[loop])
        tiles = {loop: np.repeat(sizes, len(lengths)) for loop, sizes in tiles.items()}
        tiles[loop] = np.tile(lengths, count)
        tiles = _thinned(codelet, select(tiles, _fits(codelet, tiles, config)))
    return select(tiles, _is_possible(codelet, tiles, config))


def _cheapest(codelet: Codelet, tiles: Tile, config: Config) -> tuple[float, dict[Index, int]]:
    if not len(tiles[codelet.lane]):
        return math.inf, {}
    least = costs(codelet, tiles, orders(codelet), config).min(0)
    best = int(least.argmin())
    return float(least[best]), _tile_at(tiles, best)


@cache
def _lengths(extent: int, must_divide: bool) -> Array:
    """For each number of tiles, the least length that gives it; of many, a spread."""
    lengths = np.arange(1, min(extent, isa.MAX_COUNT) + 1)
    divisors = lengths[extent % lengths == 0]
    options = (
        [divisors] if must_divide else [divisors, np.unique(ceil_div(extent, ceil_div(extent, lengths)))]
    )
    return np.unique(np.concatenate([option[_spread(len(option), _MAX_LENGTHS)] for option in options]))


def _spread(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _thinned(codelet: Codelet, tiles: dict[Index, Array]) -> dict[Index, Array]:
    """Of too many candidates, those with the fewest remainders, and a spread of the others."""
    if (count := len(tiles[codelet.lane])) <= _MAX_CANDIDATES:
        return tiles
    remainders = np.sum([codelet.extents[loop] % lengths > 0 for loop, lengths in tiles.items()], 0)
    evenest = np.argsort(remainders, kind="stable")[: _MAX_CANDIDATES // 2]
    return select(tiles, np.union1d(evenest, _spread(count, _MAX_CANDIDATES // 2)))


def _fits(codelet: Codelet, tiles: Tile, config: Config) -> Array:
    rows = occupancy(codelet, tiles, config)
    # A request counts a row of accumulators as up to four, in 16 bits.
    fits = [rows[memory] <= min(config.capacity(memory), isa.MAX_COUNT // 4) for memory in rows]
    return np.logical_and.reduce(np.broadcast_arrays(*fits, tiles[codelet.lane] > 0))


def _is_possible(codelet: Codelet, tiles: Tile, config: Config) -> Array:
    """Whether they fit, and a block can describe them."""
    extents, array = codelet.in_rows(config.lanes), codelet.array
    trips = np.array([extents[loop] // lengths for loop, lengths in tiles.items()])
    fits = _fits(codelet, tiles, config)
    fits &= ((trips > 1).sum(0) <= len(isa.TILE_LOOPS)) & (trips.max(0) <= isa.MAX_COUNT)
    inner = np.sum([lengths > 1 for lengths in tiles.values()], 0)
    for lines, operand in enumerate((array.data, array.weight) if array else ()):
        if isinstance(operand, Operand):
            # The last span runs along a row, and is one request. Weights take one more loop for their lines.
            strided = sum(span.length(tiles) > 1 for span in operand.buffer.spans[:-1]) + lines
            fits &= strided <= len(isa.DMA_LOOPS["LD", operand.buffer.memory])
    return fits & (inner <= (len(isa.INNER_LOOPS) if array else isa.SIMD_LOOPS))


_LEAST_GAIN = 4000  # cycles. Below it, the closed form's errors would decide.


class _Pairing(NamedTuple):
    gain: float
    tiles: list[dict[Index, int]]  # of the array's layer, and of the rider


class Overlap:
    """Runs layers of the SIMD unit beside independent ones of the array, in their blocks' SIMD passes."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._known: dict[Hashable, _Pairing] = {}  # by the two layers' structures

    def applied(self, items: list[Codelet | HostStep]) -> list[Codelet | HostStep]:
        """With riders taken out of the list. Nothing moves past the host, or while weights stay in WBUF."""
        result: list[Codelet | HostStep] = []
        for is_free, run in groupby(items, _may_move):
            layers = list(run)
            result += self._paired(layers) if is_free else layers  # type: ignore[arg-type]
        return result

    def _paired(self, layers: list[Codelet]) -> list[Codelet]:
        for carrier in [layer for layer in layers if layer.array]:
            riders = [
                layer
                for layer in _independent(carrier, layers)
                if not layer.array
                and not layer.result.moved
                and _steps(layer) * len(layer.instructions) > _LEAST_GAIN
            ]
            pairings = {
                rider: self._pairing(carrier, rider) for rider in riders if _steps(carrier) > _LEAST_GAIN
            }
            rider = max(pairings, key=lambda layer: pairings[layer].gain, default=None)
            if rider and pairings[rider].gain > _LEAST_GAIN:
                carrier.tile, rider.tile = map(dict, pairings[rider].tiles)
                carrier.order, carrier.rider = best_order(carrier, self.config), rider
                layers = [carrier if layer is rider else layer for layer in layers if layer is not carrier]
        return layers

    def _pairing(self, carrier: Codelet, rider: Codelet) -> _Pairing:
        key = structure(carrier), structure(rider)
        if key not in self._known:
            self._known[key] = _best_pairing(carrier, rider, self.config)
        return self._known[key]


def _may_move(item: Codelet | HostStep) -> bool:
    return isinstance(item, Codelet) and not (item.array and (item.array.first_row or item.array.is_resident))


def _independent(carrier: Codelet, layers: list[Codelet]) -> list[Codelet]:
    """Those between the last that it needs and the first that needs it."""

    def is_apart(layer: Codelet) -> bool:
        return not any(
            first.result.tensor in second.needs
            for part in layer.parts
            for first, second in ((part, carrier), (carrier, part))
        )

    place = layers.index(carrier)
    return [*takewhile(is_apart, reversed(layers[:place])), *takewhile(is_apart, layers[place + 1 :])]


def _steps(layer: Codelet) -> int:
    return math.prod(layer.extents.values())


def _best_pairing(carrier: Codelet, rider: Codelet, config: Config) -> _Pairing:
    """The first block of each must have as many tiles. A pass hides in what a tile leaves the lanes idle."""
    apart, options = 0.0, []
    for layer in (carrier, rider):
        apart += costs(layer, as_candidate(layer.tile), [layer.order], config).item()
        tiles = candidates(layer, config)
        counts = np.prod([layer.extents[loop] // lengths for loop, lengths in tiles.items()], 0)
        if not len(counts):
            return _Pairing(0, [])
        busy = pass_cycles(layer, tiles, config)
        spare = np.maximum(math.prod(tiles.values()) - busy, 0) if layer.array else busy
        options.append((tiles, counts, costs(layer, tiles, orders(layer), config).min(0), spare * counts))
    (tiles, counts, cost, idle), (own_tiles, own_counts, own_cost, work) = options
    best = _Pairing(0, [])
    for count in np.intersect1d(counts, own_counts):
        first, second = np.flatnonzero(counts == count)[:, None], np.flatnonzero(own_counts == count)
        gains = apart - cost[first] - own_cost[second] + np.minimum(idle[first], work[second])
        if gains.max() > best.gain:
            row, column = np.unravel_index(gains.argmax(), gains.shape)
            chosen = [_tile_at(tiles, first[row, 0]), _tile_at(own_tiles, int(second[column]))]
            best = _Pairing(gains.max(), chosen)
    return best
