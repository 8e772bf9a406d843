"""Running a layer of the SIMD unit beside an independent one of the array, in its blocks' SIMD passes."""

from __future__ import annotations

import math
from collections.abc import Hashable
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from pmlang.backends.genesys.architecture.config import Config
from pmlang.backends.genesys.mapping.codelet import Codelet
from pmlang.backends.genesys.mapping.host import HostStep
from pmlang.backends.genesys.scheduling.tile_costs import costs, pass_cycles
from pmlang.backends.genesys.scheduling.tiling import as_candidate, best_order, candidates, orders, structure
from pmlang.ir import Index

_LEAST_GAIN = 4000  # cycles. Below it, the closed form's errors would decide.


class _Pairing(NamedTuple):
    gain: float
    tiles: list[dict[Index, int]]  # of the array's layer, and of the rider


class Overlap:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._known: dict[Hashable, _Pairing] = {}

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
            chosen = (tiles, first[row, 0]), (own_tiles, second[column])
            best = _Pairing(
                gains.max(),
                [{loop: int(lengths[at]) for loop, lengths in among.items()} for among, at in chosen],
            )
    return best
