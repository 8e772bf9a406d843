"""The search for tile sizes and loop order."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Sequence
from functools import cache

import numpy as np

from pmlang.backends.genesys.architecture import isa
from pmlang.backends.genesys.architecture.config import Config
from pmlang.backends.genesys.mapping.codelet import Codelet, Operand, Order, Tile, occupancy, rows_of
from pmlang.backends.genesys.scheduling.tile_costs import costs, ideal_cost, select
from pmlang.errors import ConfigError, GraphError
from pmlang.ir import Index, Tensor
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array

_RESIDENT_SHARE = 7 / 8  # of WBUF; the rest is left for the other layers' tiles
_CLOSE_ENOUGH = 1.2
_MAX_CANDIDATES = 6000
_MAX_LENGTHS = 24


def as_candidate(tile: Tile) -> dict[Index, Array]:
    return {loop: np.array([length]) for loop, length in tile.items()}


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
    tiles, varied = (
        as_candidate(_smallest(codelet, cuts_sums)),
        codelet.loops[::-1] if cuts_sums else codelet.kept,
    )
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
    return float(least[best]), {loop: int(lengths[best]) for loop, lengths in tiles.items()}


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
    fits = (
        _fits(codelet, tiles, config)
        & ((trips > 1).sum(0) <= len(isa.TILE_LOOPS))
        & (trips.max(0) <= isa.MAX_COUNT)
    )
    inner = np.sum([lengths > 1 for lengths in tiles.values()], 0)
    for lines, operand in enumerate((array.data, array.weight) if array else ()):
        if isinstance(operand, Operand):
            # The last span runs along a row, and is one request. Weights take one more loop for their lines.
            strided = sum(span.length(tiles) > 1 for span in operand.buffer.spans[:-1]) + lines
            fits &= strided <= len(isa.DMA_LOOPS["LD", operand.buffer.memory])
    return fits & (inner <= (len(isa.INNER_LOOPS) if array else isa.SIMD_LOOPS))
