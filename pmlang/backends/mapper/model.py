"""The analytic model: the accesses, energy and cycles of many mappings of one layer at once.

It follows the model of ZigZag (Mei et al.), so that figures can be compared. In every array the last axis
runs over the mappings. An operand's level 0 is a latch in each processing element, and its last level is its
home, which holds all of it. A link joins two neighbouring levels.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.mapper.hardware import (
    FROM_HIGH,
    FROM_LOW,
    RESULTS,
    TO_HIGH,
    TO_LOW,
    VECTOR_UNIT,
    WEIGHTS,
    Memory,
    Port,
    Unit,
)
from pmlang.backends.mapper.layers import Operand, Window
from pmlang.ir.dtypes import Array


@dataclass(frozen=True)
class Problem:
    """All that a layer's costs depend on, so that equal layers are searched once."""

    extents: tuple[int, ...]
    operands: tuple[Operand, ...]  # the result comes last
    widths: tuple[int, ...]  # of each operand, in bits
    partial_width: int
    unit: Unit
    hierarchies: tuple[tuple[Memory, ...], ...]  # of each operand, from the innermost to its home
    room: tuple[tuple[Memory, int], ...]  # the bits that tiles may take in each memory, innermost first
    cycles_per_point: int
    point_pj: float

    def served(self, memory: Memory | None) -> tuple[bool, ...]:
        """For each axis of the unit, whether it lies within one instance. None stands for a latch."""
        is_vector = self.unit.name == VECTOR_UNIT
        return tuple(memory is not None and (is_vector or axis in memory.served) for axis in self.unit.axes)

    @property
    def arithmetic_pj(self) -> float:
        return math.prod(self.extents) * self.point_pj

    @cached_property
    def staged(self) -> list[tuple[int, int]]:
        """Each operand and level that holds tiles in a memory."""
        return [
            (at, level) for at, hierarchy in enumerate(self.hierarchies) for level in range(1, len(hierarchy))
        ]

    @cached_property
    def reduced(self) -> list[int]:
        return [loop for loop in range(len(self.extents)) if loop not in self.operands[-1].loops]


class Spread(NamedTuple):
    """How each loop's unrolled iterations fall on the instances of a memory."""

    within: Array  # how many one instance has
    across: Array  # how many instances they take
    idle: Array  # how many of those have nothing to do in the loop's last step


class Unrollings:
    """Ways to bind loops to a unit. `factors` is by axis, loop and way; the first axis counts fastest."""

    def __init__(self, problem: Problem, factors: Array) -> None:
        self.factors = factors
        self.extents = np.array(problem.extents, float)[:, None]
        self.steps = np.ceil(self.extents / factors.prod(0))  # what is left for the temporal loops
        is_systolic = [axis in problem.unit.systolic for axis in problem.unit.axes]
        self.drain = (factors[is_systolic].prod(1) - 1).sum(0)
        memories = [None, *(memory for hierarchy in problem.hierarchies for memory in hierarchy)]
        self.spreads = {served: self._spread(served) for served in set(map(problem.served, memories))}

    def _spread(self, served: tuple[bool, ...]) -> Spread:
        within, total = self.factors[list(served)].prod(0), self.factors.prod(0)
        # Count the instances whose first iteration lies below what is left, digit by digit.
        left, stride, below = self.extents - (self.steps - 1) * total, total, total / within
        active = np.zeros_like(total)
        for factor, is_served in zip(self.factors[::-1], served[::-1]):
            stride, below = stride / factor, below if is_served else below / factor
            digit, left = np.divmod(left, stride)
            active += below * (digit > 0 if is_served else digit)
            left = left * (digit == 0) if is_served else left
        return Spread(within, total / within, total / within - active)


class Candidates(NamedTuple):
    """Mappings as a search varies them. Temporal loops are listed innermost first."""

    unrolling: Array  # its number among the Unrollings
    loops: Array  # which of the layer's loops each is a part of
    counts: Array  # the outermost part of a loop takes whatever is left, so tiles needn't divide
    limits: Array  # for each of `Problem.staged`, how many loops it takes at most, room permitting


class Flow(NamedTuple):
    """What one port moves for one operand in one direction, over the whole layer."""

    operand: int
    level: int
    direction: str
    memory: Memory
    port: Port
    elements: Array  # in all instances
    energy: Array
    cycles: Array  # of one transfer
    transfers: Array  # by one instance; 0 if the mapping has no such flow
    overlap: Array  # the share of the time in which they can go on beside the arithmetic


def _repeat_lengths(strides: Sequence[Any]) -> tuple[Any, Any]:
    """How many steps of each of a window's loops take it as far as some whole steps of the other."""
    common = np.gcd(*(np.asarray(stride, np.int64) for stride in strides))
    return strides[1] / common, strides[0] / common


def window_size(counts: Sequence[Any], strides: Sequence[Any]) -> Any:
    """How many distinct values `a * strides[0] + b * strides[1]` has, for a and b below `counts`."""
    first, second = (np.maximum(count - period, 0) for count, period in zip(counts, _repeat_lengths(strides)))
    return counts[0] * counts[1] - first * second


def tile_size(operand: Operand, steps: Array, spread: Spread, extents: Array) -> Array:
    """The elements in one instance, for so many steps of each loop."""
    counts = {loop: np.minimum(steps[loop] * spread.within[loop], extents[loop]) for loop in operand.loops}
    lengths = [counts[loop] for loop in operand.plain]
    for window in operand.windows:
        strides = [stride * spread.across[loop] for loop, stride in zip(window.loops, window.strides)]
        lengths.append(np.minimum(window_size([counts[loop] for loop in window.loops], strides), window.size))
    return _product(lengths, np.ones(steps.shape[1:]))


def _product(factors: Any, start: Any = 1.0) -> Any:
    return math.prod(factors, start=start)


class Costs:
    """Each level takes as many loops as fit in it, and then `cycles` and `energy` follow.

    `tiles` has each loop's steps below each position in the nest, and `boundaries` each level's position.
    """

    def __init__(self, problem: Problem, unrollings: Unrollings, candidates: Candidates) -> None:
        self.problem, self._extents = problem, unrollings.extents
        chosen = candidates.unrolling
        self._columns = np.arange(len(chosen))
        self._steps = unrollings.steps.take(chosen, 1)
        self._spreads = {
            served: Spread(*(part.take(chosen, 1) for part in spread))
            for served, spread in unrollings.spreads.items()
        }
        self._tile_loops(candidates)
        self.boundaries: dict[tuple[int, int], Array] = {}
        self.reads_back: dict[int, Array] = {}  # by level, whether partial sums are read from it
        self._overlaps: dict[tuple[int, int], Array] = {}
        self._tile_bits: dict[tuple[int, int], Array] = {}
        self.fits = np.ones(len(chosen), bool)
        self._place_latches()
        for memory, room in problem.room:
            self._fill(memory, room, candidates.limits)
        self.flows = [
            flow
            for at, hierarchy in enumerate(problem.hierarchies)
            for level in range(len(hierarchy))
            for flow in self._link(at, level)
        ]
        self.energy: Any = sum(flow.energy for flow in self.flows) + problem.arithmetic_pj
        self.compute_cycles = self._periods[-1] * problem.cycles_per_point
        cycles, busiest = self._cycles()
        self.cycles = np.ceil(cycles + unrollings.drain[chosen] - 1e-6)
        # That sum lets first loads share a port for free, so it can fall short of the port's own work.
        self.port_wait = np.maximum(busiest - self.cycles, 0)

    def _tile_loops(self, candidates: Candidates) -> None:
        size, steps = len(self._columns), self._steps.ravel()
        places = candidates.loops * size + self._columns  # in a table by loop and mapping
        counts, left = candidates.counts.copy(), steps.copy()
        for place, count in zip(places[::-1], counts[::-1]):
            np.maximum(count, left[place], out=count)
            left[place] = 0
        tiles = np.ones((len(places) + 1, len(steps)))
        for below, above, place, count in zip(tiles, tiles[1:], places, counts):
            above[:] = below
            above[place] = np.minimum(below[place] * count, steps[place])
        self.tiles = np.ascontiguousarray(tiles.reshape(len(tiles), -1, size).swapaxes(0, 1))
        self._periods = self.tiles.prod(0)
        self._volumes = [self._volume(operand.loops) for operand in self.problem.operands]
        self._others = [
            self._periods / (self._volume(operand.plain) if operand.windows else volume)
            for operand, volume in zip(self.problem.operands, self._volumes)
        ]

    def _volume(self, loops: tuple[int, ...]) -> Array:
        return _product((self.tiles[loop] for loop in loops), np.ones(self.tiles.shape[1:]))

    def _at(self, table: Array, positions: Array) -> Array:
        return table.reshape(*table.shape[:-2], -1).take(positions * len(positions) + self._columns, -1)

    def _spread(self, at: int, level: int) -> Spread:
        return self._spreads[self.problem.served(self.problem.hierarchies[at][level - 1] if level else None)]

    def _place_latches(self) -> None:
        """An input stays while the loops don't move it. Only a vector lane has an accumulator of its own."""
        for at, operand in enumerate(self.problem.operands):
            stays = operand.role != RESULTS or self.problem.unit.name == VECTOR_UNIT
            self.boundaries[at, 0] = ((self._volumes[at] == 1).sum(0) - 1) * stays
            self._overlaps[at, 0] = np.ones(len(self._columns))

    def _width(self, at: int, level: int) -> Any:
        """Of an operand's elements in a level, and on the link below it."""
        problem = self.problem
        if at < len(problem.operands) - 1:
            return problem.widths[at]
        if level not in self.reads_back:
            is_unfinished = self._at(self.tiles, self.boundaries[at, level - 1]) < self._steps
            is_unfinished |= self._spread(at, level).across > 1
            self.reads_back[level] = is_unfinished[problem.reduced].any(0)
        return np.where(self.reads_back[level], problem.partial_width, problem.widths[at])

    def _fill(self, memory: Memory, room: int, limits: Array) -> None:
        problem = self.problem
        held = [(at, level) for at, level in problem.staged if problem.hierarchies[at][level - 1] is memory]
        bits = {
            (at, level): self._width(at, level)
            * tile_size(problem.operands[at], self.tiles, self._spread(at, level), self._extents)
            for at, level in held
        }
        least = {(at, level): self._at(bits[at, level], self.boundaries[at, level - 1]) for at, level in held}
        free = (room // 2 if memory.is_double_buffered else room) - sum(least.values())
        for at, level in held:
            lowest, volumes = self.boundaries[at, level - 1], self._volumes[at]
            allowed = self._at(volumes, limits[problem.staged.index((at, level))])
            fitting = (bits[at, level] <= free + least[at, level]) & (volumes <= allowed)
            self.boundaries[at, level] = position = np.maximum(fitting.sum(0) - 1, lowest)
            self._tile_bits[at, level] = self._at(bits[at, level], position)
            free = free + least[at, level] - self._tile_bits[at, level]
        self.fits &= free >= 0
        self._overlap(memory, room, held)

    def _overlap(self, memory: Memory, room: int, held: list[tuple[int, int]]) -> None:
        """With room for a second copy of what is live, a tile moves at any time. Else, in its last use."""
        live, last_use = {}, {}
        for at, level in held:
            top = self.boundaries[at, level]
            period = self._at(self._periods, top)
            lowest = self._at(self._periods, self.boundaries[at, level - 1])
            reuse = np.maximum(self._period_of_last(self._others[at], top), lowest)
            live[at] = self._tile_bits[at, level] * reuse / period
            last_use[at] = np.maximum(self._period_of_last(self._volumes[at], top), lowest) / period
        used = sum(live.values())
        for at, level in held:
            has_room = (2 * used <= room) | memory.is_double_buffered
            is_doubled = has_room | (used + live[at] <= room)
            used = used + live[at] * (is_doubled & ~has_room)
            self._overlaps[at, level] = np.where(is_doubled, 1, last_use[at])

    def _period_of_last(self, growing: Array, top: Array) -> Array:
        """The steps inside the last loop up to `top` that makes a quantity grow, with that loop's own."""
        return self._at(self._periods, (growing < self._at(growing, top)).sum(0))

    def _link(self, at: int, level: int) -> list[Flow]:
        """The flows between a level and the next one out."""
        operand, hierarchy = self.problem.operands[at], self.problem.hierarchies[at]
        tile = self._at(self.tiles, self.boundaries[at, level])
        tiles = np.ceil(self._steps / tile)
        ends_short = (tiles - 1) * tile == self._steps - 1
        inner, outer = self._spread(at, level), self._spread(at, level + 1)
        visits = [tiles * spread.across - spread.idle * ends_short for spread in (inner, outer)]
        # The elements that differ between instances: one read serves all those that want the same.
        distinct = _product(self.problem.extents[loop] for loop in operand.plain)
        window_grain = 1
        for window in operand.windows:
            total, longest = self._window_lengths(window, level, tile, tiles, inner, visits[0])
            distinct = distinct * total
            window_grain = window_grain * np.gcd(np.int64(total), np.int64(longest))
        others = [loop for loop in range(len(tile)) if loop not in operand.loops]
        width, transfers, overlap = self._width(at, level + 1), tiles.prod(0), self._overlaps[at, level]
        flows, plain = [], list(operand.plain)
        sides = [(level, FROM_HIGH, TO_HIGH), (level + 1, TO_LOW, FROM_LOW)]
        for (side, inwards, outwards), counts in zip(sides, visits):
            if side == 0:
                continue
            memory, elements, moves = hierarchy[side - 1], distinct * counts[others].prod(0), counts.prod(0)
            mean = elements / moves
            # Transfers differ at the edges, by multiples of what the loops that divide evenly give.
            shares = self._extents[plain] / counts[plain]
            grain = np.where(shares == np.floor(shares), shares, 1).prod(0) * window_grain
            fewer = np.floor(grains := mean / grain)
            grain_bits, known = grain * width, dict[tuple[Any, ...], tuple[Array, Array]]()
            directions: dict[str, Any] = {inwards: 1}
            if operand.role == RESULTS:
                directions = {outwards: 1, inwards: self.reads_back[level + 1]}
            for direction, is_used in directions.items():
                port = memory.port(operand.role, direction)
                if port[1:3] not in known:
                    words = np.ceil(fewer * grain_bits / port.bandwidth_min)
                    more = np.ceil((fewer + 1) * grain_bits / port.bandwidth_min)
                    words += (more - words) * (grains - fewer)
                    known[port[1:3]] = words * moves, np.ceil(mean * width / port.bandwidth_max)
                words, cycles = known[port[1:3]]
                word_pj = memory.price(direction) * port.bandwidth_min / port.bandwidth_max
                energy = words * (is_used * word_pj)
                moved, count = elements * is_used, transfers * is_used
                flows.append(Flow(at, side, direction, memory, port, moved, energy, cycles, count, overlap))
        return flows

    def _window_lengths(
        self, window: Window, level: int, tile: Array, tiles: Array, spread: Spread, visits: Array
    ) -> tuple[Any, Any]:
        """Their sum over all tiles and instances, and the longest. A window is shorter at a loop's end."""
        loops = list(window.loops)
        points = math.prod(self.problem.extents[loop] for loop in loops)
        if level == 0:
            return points, 1
        extents, across, before = self._extents[loops], spread.across[loops], tiles[loops] - 1
        counts = np.minimum(tile[loops] * spread.within[loops], extents)
        periods = np.array(
            _repeat_lengths([stride * spacing for stride, spacing in zip(window.strides, across)])
        )
        beyond = np.maximum(counts - periods, 0)
        longest = np.minimum(counts.prod(0) - beyond.prod(0), window.size)
        # The instances share the last tile's iterations evenly, so those past the period are what is left.
        repeats = before * across * beyond + np.maximum(extents - (before * counts + periods) * across, 0)
        whole_axes = window.size * visits[loops].prod(0)
        return np.where(longest == window.size, whole_axes, points - repeats.prod(0)), longest

    def _cycles(self) -> tuple[Array, Array]:
        """The arithmetic, the worst stall, the first load and the last store; and the busiest port's work."""
        ports: dict[tuple[str, Port], list[Flow]] = defaultdict(list)
        for flow in self.flows:
            ports[flow.memory.name, flow.port].append(flow)
        stall = busiest = np.zeros(len(self._columns))
        for flows in ports.values():
            cycles, transfers, overlap = (np.array(part) for part in zip(*(flow[-3:] for flow in flows)))
            allowed = np.ceil(self.compute_cycles * overlap / np.maximum(transfers, 1) - 1e-6)
            repeats = np.maximum(transfers - 1, 0)
            open_time = self.compute_cycles * (overlap * (transfers > 0)).max(0)
            crowding = np.maximum((np.minimum(cycles, allowed) * repeats).sum(0) - open_time, 0)
            stall = np.maximum(stall, (np.maximum(cycles - allowed, 0) * repeats).sum(0) + crowding)
            busiest = np.maximum(busiest, (cycles * transfers).sum(0))
        running = self.compute_cycles + stall
        return running + self._ends(list(ports.values()), running), busiest

    def _ends(self, ports: list[list[Flow]], running: Array) -> Array:
        """The cycles before the first operands arrive, and after the last result is computed."""
        result = len(self.problem.operands) - 1
        links: dict[tuple[int, int], Any] = defaultdict(float)
        sharing: dict[tuple[int, int], int] = defaultdict(int)
        for flows in ports:
            ends = [flow for flow in flows if flow.operand < result or flow.direction in (TO_HIGH, FROM_LOW)]
            is_shared = len({flow.operand for flow in ends} - {result}) > 1
            for flow, cycles in zip(ends, self._exposed(ends, running)):
                link = flow.operand, flow.level - (flow.direction in (TO_LOW, FROM_LOW))
                if link[1]:
                    links[link] = np.maximum(links[link], cycles + max(flow.memory.latency - 1, 0))
                    sharing[link] += is_shared
        # Activations and weights load side by side, but for links whose ports they share at both ends.
        alone, shared, storing = [0.0, 0.0], [0.0, 0.0], 0.0
        for (at, level), cycles in links.items():
            if at == result:
                storing += cycles
            else:
                loading = shared if sharing[at, level] == 2 else alone
                loading[self.problem.operands[at].role == WEIGHTS] += cycles
        orders = [shared[a] + np.maximum(shared[b] + alone[b], alone[a]) for a, b in ((0, 1), (1, 0))]
        return np.minimum(*orders) + storing

    def _exposed(self, flows: list[Flow], running: Array) -> list[Array]:
        """What is moved only once can use a port's idle time, all but the innermost memory's first tile."""
        if not flows:
            return []
        cycles = np.array([flow.cycles for flow in flows])
        transfers = np.array([flow.transfers for flow in flows])
        bits = np.array([self._tile_bits.get((flow.operand, 1), np.zeros_like(running)) for flow in flows])
        hidden = np.maximum(cycles - np.ceil(bits / flows[0].port.bandwidth_max), 0) * (transfers == 1)
        idle = np.maximum(running - (cycles * transfers * (transfers > 1)).sum(0), 0)
        rank = cycles - np.arange(len(flows))[:, None] / len(flows)  # the longest transfer hides first
        taken = (hidden * (rank > rank[:, None])).sum(1)
        return list(cycles - np.clip(idle - taken, 0, hidden))
