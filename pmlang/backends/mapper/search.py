"""The search for a layer's mapping: seeded evolution, which prices a generation in one call of the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.mapper.hardware import FROM_HIGH, FROM_LOW, RESULTS, Memory
from pmlang.backends.mapper.model import Candidates, Costs, Problem, Unrollings, tile_size
from pmlang.errors import ConfigError
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array

# The exponents of cycles and of energy in what is least. Under `latency`, a cycle count that is 1% higher
# ties with an energy that is 3% lower, so that a few cycles are never bought with much energy.
OBJECTIVES = {"latency": (1.0, 0.3), "energy": (1e-6, 1.0), "edp": (1.0, 1.0)}
# Chosen so that a convolution takes about 50 ms.
_POPULATION, _PARENTS, _GENERATIONS, _PATIENCE = 384, 24, 12, 4
_MAX_UNROLLINGS = 192


class Limits(NamedTuple):
    """A Constraint in terms of a layer's own loops. An axis with None may take any."""

    spatial: tuple[tuple[tuple[int, int], ...] | None, ...]
    ordering: tuple[tuple[int, int], ...] = ()


class Traffic(NamedTuple):
    """Of one operand in one memory, in elements."""

    reads: int
    writes: int
    energy_pj: float


class Mapping(NamedTuple):
    """A schedule of a layer's loops, and what the model says of it."""

    spatial: tuple[tuple[int, ...], ...]  # for each axis of the unit, the iterations of each loop on it
    temporal: tuple[tuple[int, int], ...]  # loops and counts, innermost first
    boundaries: tuple[tuple[int, ...], ...]  # for each operand, the temporal loops inside each level's tile
    reads_back: tuple[bool, ...]  # for each memory of the result, whether partial sums are read from it
    traffic: tuple[tuple[Traffic, ...], ...]  # for each operand, in each of its memories
    cycles: int
    port_wait: int  # the cycles after those until every port has done its work
    compute_cycles: int
    energy_pj: float


class DoesNotFit(ConfigError):
    """A layer whose smallest tiles are too large for a memory."""

    def __init__(self, memory: Memory, shortfall: int) -> None:
        super().__init__(
            f"{memory.name} has {memory.size:,} bits, and a size of {memory.size + shortfall:,} would do"
        )
        self.shortfall = shortfall


def score(cycles: Any, energy: Any, objective: str) -> Any:
    for_cycles, for_energy = OBJECTIVES[objective]
    return for_cycles * np.log(cycles) + for_energy * np.log(energy + 1e-9)


@lru_cache(4096)
def search(problem: Problem, limits: Limits, objective: str) -> Mapping:
    unrollings = _unrollings(problem, limits)
    breeder = _Breeder(problem, unrollings, limits)
    candidates, best, stale = breeder.founders(), math.inf, 0
    if breeder.fills_memories and not Costs(problem, unrollings, candidates).fits.any():
        breeder.fills_memories = False  # an outer memory is smaller than those inside it
        candidates = breeder.founders()
    for _ in range(_GENERATIONS):
        costs = Costs(problem, unrollings, candidates)
        scores = score(costs.cycles + costs.port_wait, costs.energy, objective)
        # One parent for each score, since mappings that tie are mostly the same one.
        ranked, parents = np.unique(np.where(costs.fits, scores, np.inf).round(10), return_index=True)
        stale, best = stale + 1 if ranked[0] > best - 1e-4 else 0, ranked[0]
        chosen = _selected(candidates, parents[:1])
        if stale == _PATIENCE:
            break
        candidates = breeder.offspring(_selected(candidates, parents[:_PARENTS]))
    return describe(problem, unrollings, chosen)


def _selected(candidates: Candidates, numbers: Array) -> Candidates:
    return Candidates(*(genes[..., numbers] for genes in candidates))


def describe(problem: Problem, unrollings: Unrollings, candidate: Candidates) -> Mapping:
    """The first of the candidates, without loops of one iteration, or splits that change nothing."""
    costs = Costs(problem, unrollings, candidate)
    tiles, loops = costs.tiles[..., 0], candidate.loops[:, 0].tolist()
    boundaries = {key: int(positions[0]) for key, positions in costs.boundaries.items()}
    temporal, inside, start = list[tuple[int, int]](), [0], None
    for position, loop in enumerate(loops):
        start = None if position in boundaries.values() else start
        if tiles[loop, position + 1] > tiles[loop, position]:
            if start is not None and temporal[-1][0] == loop:
                temporal.pop()
            else:
                start = tiles[loop, position]
            temporal.append((loop, math.ceil(tiles[loop, position + 1] / start)))
        inside.append(len(temporal))
    traffic = [[[0.0, 0.0, 0.0] for _ in hierarchy] for hierarchy in problem.hierarchies]
    for flow in costs.flows:
        sums = traffic[flow.operand][flow.level - 1]
        sums[flow.direction in (FROM_HIGH, FROM_LOW)] += flow.elements[0]
        sums[2] += flow.energy[0]
    return Mapping(
        tuple(map(tuple, unrollings.factors[..., candidate.unrolling[0]].astype(int).tolist())),
        tuple(temporal),
        tuple(
            tuple(inside[boundaries[at, level]] for level in range(len(hierarchy)))
            for at, hierarchy in enumerate(problem.hierarchies)
        ),
        tuple(bool(flags[0]) for _, flags in sorted(costs.reads_back.items())),
        tuple(tuple(Traffic(round(r), round(w), float(pj)) for r, w, pj in levels) for levels in traffic),
        int(costs.cycles[0]),
        int(costs.port_wait[0]),
        int(costs.compute_cycles[0]),
        float(costs.energy[0]),
    )


def _unrollings(problem: Problem, limits: Limits) -> Unrollings:
    """Those that fit and leave the fewest steps, found axis by axis."""
    axes, loop_count = len(problem.unit.axes), len(problem.extents)
    windowed = [loop for operand in problem.operands for window in operand.windows for loop in window.loops]
    factors = np.ones((axes, loop_count, 1))
    for memory, needed, room in _least_bits(problem, Unrollings(problem, factors)):
        if needed[0] > room:
            raise DoesNotFit(memory, int(needed[0]) - room)
    for axis, (size, allowed) in enumerate(zip(problem.unit.dimensions, limits.spatial)):
        options = _axis_options(problem.extents, size, allowed)
        factors = np.repeat(factors, len(options), 2)
        factors[axis] = np.tile(options.T, factors.shape[2] // len(options))
        found = Unrollings(problem, factors)
        # A window's loop takes one axis at most, or a tile's iterations wouldn't be evenly spaced.
        is_valid = ((factors[:, windowed] > 1).sum(0) <= 1).all(0)
        has_work = factors[:axis].prod(0) * (factors[axis] - 1) < found.extents
        is_valid &= ((factors[axis] == 1) | has_work).all(0)
        for _, needed, room in _least_bits(problem, found):
            is_valid &= needed <= room
        steps = np.where(is_valid, found.steps.prod(0), np.inf)
        order = np.argsort(steps, kind="stable")[: min(_MAX_UNROLLINGS, is_valid.sum())]
        factors = factors[..., order[steps[order] == steps.min()] if limits.ordering else order]
    return Unrollings(problem, factors)


def _least_bits(problem: Problem, unrollings: Unrollings) -> list[tuple[Memory, Array, int]]:
    """For each memory, what it must hold for one step of the loops, and its room."""
    found = []
    for memory, room in problem.room:
        needed, spread = np.zeros(unrollings.steps.shape[1]), unrollings.spreads[problem.served(memory)]
        for operand, width, hierarchy in zip(problem.operands, problem.widths, problem.hierarchies):
            if memory in hierarchy[:-1]:
                is_partial = operand.role == RESULTS and problem.reduced
                size = tile_size(operand, np.ones_like(unrollings.steps), spread, unrollings.extents)
                needed += size * (problem.partial_width if is_partial else width)
        found.append((memory, needed * (1 + memory.is_double_buffered), room))
    return found


def _axis_options(extents: tuple[int, ...], size: int, allowed: tuple[tuple[int, int], ...] | None) -> Array:
    """By option and loop. An axis takes one loop or two, or all of those that it is limited to."""
    most = dict(enumerate(extents)) if allowed is None else dict(allowed)
    most = {loop: min(count, extents[loop]) for loop, count in most.items()}

    def counts(loop: int, limit: int) -> list[int]:
        """The limit and its halves, each lowered as far as leaves the same number of steps."""
        limit = min(limit, most[loop])
        halves = (ceil_div(limit, 1 << shift) for shift in range(limit.bit_length()))
        return [ceil_div(extents[loop], ceil_div(extents[loop], half)) for half in halves]

    groups = [*itertools.permutations(most, 1), *itertools.permutations(most, 2)]
    options = {(1,) * len(extents): None}
    for first, *others in groups + [tuple(most)] * (allowed is not None and len(most) > 2):
        for count in [min(size, most[first]), *counts(first, size)]:
            option = [1] * len(extents)
            option[first] = count
            for loop in others:
                option[loop] = counts(loop, size // math.prod(option))[0]
            options[tuple(option)] = None
    table = np.array(list(options), float)
    # A layer with many loops has too many pairs of them to try them all.
    steps = np.where((table > 1).sum(1) > 1, np.ceil(np.array(extents) / table).prod(1), 0)
    return table[np.sort(np.argsort(steps, kind="stable")[:_MAX_UNROLLINGS])]


class _Breeder:
    """Makes candidates. Loops that a mapping file orders stay innermost, and then every memory is filled."""

    def __init__(self, problem: Problem, unrollings: Unrollings, limits: Limits) -> None:
        self._random = np.random.default_rng(0)
        self._problem, self._steps, self._fixed = problem, unrollings.steps, limits.ordering
        self.fills_memories = bool(limits.ordering)
        self._parts = [
            loop
            for loop, steps in enumerate(np.ceil(np.median(self._steps[:, :16], 1)))
            for _ in range(1 + (steps > 3) + (steps > 15))
        ]
        self._positions = len(self._fixed) + len(self._parts)
        self._size = min(_POPULATION, 32 * (1 + len(self._parts)))

    def _unrolling(self, count: int) -> Array:
        """Those that use more of the unit are likelier."""
        return (self._random.random(count) ** 3 * self._steps.shape[1]).astype(int)

    def _counts(self, loops: Array, unrolling: Array) -> Array:
        """Evenly spread on a logarithmic scale, with many at either end, and as even as the loop allows."""
        steps = self._steps[loops, unrolling]
        wanted = steps ** np.clip(self._random.uniform(-0.3, 1.4, loops.shape), 0, 1)
        return np.ceil(steps / np.round(steps / wanted))

    def _limits(self, shape: tuple[int, ...]) -> Array:
        if self.fills_memories:
            return np.full(shape, self._positions)
        return np.minimum(self._random.integers(0, 2 * self._positions + 1, shape), self._positions)

    def founders(self) -> Candidates:
        count = 2 * self._size
        unrolling = self._unrolling(count)
        loops = self._random.permuted(np.tile(np.array(self._parts, int)[:, None], count), axis=0)
        counts, limits = self._counts(loops, unrolling), self._limits((len(self._problem.staged), count))
        limits[:, : count // 4] = self._positions
        limits[:, -1] *= self.fills_memories  # the smallest tiles, which fit if any do
        fixed = np.array(self._fixed, int).reshape(-1, 2, 1).repeat(count, 2)
        return Candidates(
            unrolling, np.vstack([fixed[:, 0], loops]), np.vstack([fixed[:, 1], counts]), limits
        )

    def offspring(self, parents: Candidates) -> Candidates:
        """The parents, and copies of them with a change or several."""
        count = len(parents.unrolling)
        chosen = (self._random.random(self._size) ** 2 * count).astype(int)
        children = _selected(parents, np.concatenate([np.arange(count), chosen]))
        changes: list[tuple[Callable[[Candidates, Array], None], float]] = [(self._rebind, 0.15)]
        if self._parts:
            changes += [(self._move, 0.6), (self._move, 0.25), (self._resize, 0.5), (self._resize, 0.2)]
        if self._problem.staged:
            changes += [(self._relimit, 0.4), (self._relimit, 0.15)]
        for change, chance in changes:
            change(children, count + np.flatnonzero(self._random.random(self._size) < chance))
        return children

    def _position(self, count: int) -> Array:
        return self._random.integers(len(self._fixed), self._positions, count)

    def _rebind(self, children: Candidates, which: Array) -> None:
        children.unrolling[which] = self._unrolling(len(which))

    def _move(self, children: Candidates, which: Array) -> None:
        """Take a loop out of the order, and put it back elsewhere."""
        keys = np.tile(np.arange(self._positions, dtype=float)[:, None], len(which))
        source, target = self._position(len(which)), self._position(len(which))
        keys[source, np.arange(len(which))] = target + np.where(target > source, 0.5, -0.5)
        order = keys.argsort(0)
        for genes in (children.loops, children.counts):
            genes[:, which] = genes[order, which]

    def _resize(self, children: Candidates, which: Array) -> None:
        at = self._position(len(which))
        children.counts[at, which] = self._counts(children.loops[at, which], children.unrolling[which])

    def _relimit(self, children: Candidates, which: Array) -> None:
        limits = self._limits(which.shape)
        children.limits[self._random.integers(0, len(children.limits), len(which)), which] = limits
