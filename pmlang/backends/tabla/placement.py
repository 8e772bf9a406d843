"""Placing operations stage by stage, so that every element has its share and few values travel.

A stage's operations are put in a line, which is cut into one piece for each element. Each stage takes
the cheapest of a few such layouts, given where its operands already are.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from pmlang.backends.tabla.dataflow import ABSENT, Dataflow, Forest
from pmlang.backends.tabla.hardware import IS_NONLINEAR, Config, Medium
from pmlang.backends.tabla.timetable import Placement
from pmlang.ir.dtypes import Array
from pmlang.passes.scalar import chain_ends

_SLACK = 1.1  # times an even share

# A partial result: its element, its turn in the order of operations, and its value.
Partial = tuple[int, int, int]

_LONGEST_RELAY = 8  # elements; past that, a bus is quicker than the links


class _Layout(NamedTuple):
    elements: Array
    places: Array  # how far along the line each operation is, from 0 to 1


class Policy(NamedTuple):
    bus_weight: float  # what a cycle of the busiest bus costs, against a cycle of the busiest element
    evens_out: bool  # whether an element that had more of the earlier stages gets less of this one
    clusters: bool = False  # whether trees go beside those that they later meet, and not near what they read


def place_by_stages(flow: Dataflow, forest: Forest, config: Config, policy: Policy) -> Placement:
    placer = _Placer(flow, forest, config, policy)
    by_stage = np.lexsort([forest.positions, forest.stages])
    stages = np.split(by_stage, np.flatnonzero(np.diff(forest.stages[by_stage])) + 1)
    order = np.concatenate([placer.place(stage) for stage in stages])
    return regroup(flow, forest.reductions, placer.elements, order, config)


class _Placer:
    def __init__(self, flow: Dataflow, forest: Forest, config: Config, policy: Policy) -> None:
        self._flow, self._forest, self._config, self._policy = flow, forest, config, policy
        self._backlog = np.zeros(config.elements)
        self.elements = np.zeros(len(flow), int)
        self._places = np.zeros(len(flow))
        self._ranks = cluster_ranks(flow, forest, config.num_pus) if policy.clusters else None

    def place(self, stage: Array) -> Array:
        """Place a stage that is given in depth-first order. Returns it with its trees in their new order."""
        stage = stage[np.argsort(self._wishes(stage), kind="stable")]
        best = min(self._layouts(stage), key=lambda layout: self._cost(stage, layout))
        self.elements[stage] = self._config.nearest_able(self._flow.opcodes[stage], best.elements)
        self._places[stage] = best.places
        if self._policy.evens_out:
            self._backlog += np.bincount(self.elements[stage], minlength=self._config.elements)
        return stage

    def _wishes(self, stage: Array) -> Array:
        """Where in the line each operation's tree would be."""
        if self._ranks is not None:
            return self._ranks[stage]
        # A tree goes near what it reads or, if that is all loaded, near the results that it leads to.
        anchors = self._forest.anchors[self._forest.roots[stage]]
        return np.where(anchors != ABSENT, self._places[anchors], self._forest.leanings[stage])

    def _layouts(self, stage: Array) -> Iterator[_Layout]:
        forest = self._forest
        by_trees = self._cut(stage, np.arange(len(stage)))
        # Each tree whole, on the element where its middle falls.
        sizes = np.diff(np.flatnonzero(forest.roots[stage] == stage), prepend=-1)
        middles = np.repeat(np.cumsum(sizes) - (sizes + 1) // 2, sizes)
        yield _Layout(by_trees.elements[middles], by_trees.places[middles])
        if self._policy.clusters:
            return
        yield by_trees
        arguments = self._flow.producers[0, stage[IS_NONLINEAR[self._flow.opcodes[stage]]]]
        if len(arguments):
            # The arguments of nonlinear functions on each unit's last element, whose link spares the bus.
            last = self._config.first_of_unit(by_trees.elements) + self._config.pes_per_pu - 1
            yield _Layout(np.where(np.isin(stage, arguments), last, by_trees.elements), by_trees.places)
        anchors = forest.anchors[stage]
        is_anchored = anchors != ABSENT
        if is_anchored.any():
            # Each operation beside its operand, so that partial sums travel and operands don't.
            is_anchored &= ~forest.follows_reduction[stage]
            places = np.where(is_anchored, self._places[anchors], by_trees.places)
            yield self._cut(stage, np.argsort(places, kind="stable"))
            yield _Layout(np.where(is_anchored, self.elements[anchors], by_trees.elements), places)

    def _cut(self, stage: Array, line: Array) -> _Layout:
        """Shares of a line that level the elements' work. Nonlinear functions have their elements anyway."""
        config, loads = self._config, self._backlog.copy()
        is_bound = IS_NONLINEAR[self._flow.opcodes[stage[line]]] & (config.pes_per_pu > 1)
        weights = np.where(is_bound, 1e-6, 1)  # not 0, so that a run of them is spread over the units too
        loads[:: config.pes_per_pu] += is_bound.sum() / config.num_pus
        level = ((np.cumsum(np.sort(loads)) + max(weights.sum(), 1)) / np.arange(1, len(loads) + 1)).min()
        shares = np.maximum(level - loads, 0)
        places = np.empty(len(stage))
        places[line] = (np.cumsum(weights) - 0.5 * weights) / weights.sum()
        return _Layout(np.searchsorted(np.cumsum(shares)[:-1] / shares.sum(), places), places)

    def _cost(self, stage: Array, layout: _Layout) -> float:
        """An estimate of the cycles that a stage adds."""
        config, elements = self._config, self.elements
        elements[stage] = config.nearest_able(self._flow.opcodes[stage], layout.elements)
        operands, reductions = self._flow.producers[:, stage], self._forest.reductions
        positions, columns = np.nonzero(operands >= 0)
        values, readers = operands[positions, columns], stage[columns]
        sources, totals = elements[values], reductions[readers]
        is_term = (totals != ABSENT) & (reductions[values] != totals)
        is_plain = (totals == ABSENT) & (sources != elements[readers])
        # A value travels once on each medium; a reduction, once from each unit that has terms of it.
        media = config.medium(sources[is_plain], elements[readers[is_plain]])
        channels = config.channel(sources[is_plain], media)[media != Medium.LINK]
        span = 3 * config.elements + 1
        transfers = np.unique(values[is_plain][media != Medium.LINK] * span + channels) % span
        total, unit = np.divmod(
            np.unique(totals[is_term] * span + sources[is_term] // config.pes_per_pu), span
        )
        loads = np.bincount(transfers, minlength=span)
        loads[-1] += np.count_nonzero(unit != elements[total] // config.pes_per_pu)
        work, traffic = np.bincount(elements[stage]).max(), self._policy.bus_weight * loads.max()
        return (
            max(work, traffic) + 0.25 * min(work, traffic) + (config.global_bus_latency if loads[-1] else 0)
        )


def cluster_ranks(flow: Dataflow, forest: Forest, units: int) -> Array:
    """For each operation, its tree's place in the line of its phase."""
    roots, trees, sizes = np.unique(forest.roots, return_inverse=True, return_counts=True)
    stages, (producers, readers) = forest.stages[roots], trees[np.stack(flow.edges)]
    apart = np.arange(len(roots))
    ranks, pieces, line = np.zeros(len(roots), int), apart, apart[:0]

    def fit(pieces: Array, members: Array) -> bool:
        return np.bincount(pieces[members], sizes[members]).max() * units <= _SLACK * sizes[members].sum()

    for stage in np.unique(stages):
        in_stage, is_read = np.flatnonzero(stages == stage), stages[readers] == stage
        pairs = producers[is_read], readers[is_read]
        pieces, line = _joined(pieces, *pairs), np.append(line, in_stage)
        if not fit(pieces, line) or not fit(pieces, in_stage):
            # A new phase, in which trees that read one value still stay together if they can.
            pieces, line = _joined(apart, *pairs), in_stage
            pieces = pieces if fit(pieces, in_stage) else apart
        line = line[np.argsort(pieces[line], kind="stable")]
        ranks[line] = np.arange(len(line))
    return ranks[trees]


def _joined(pieces: Array, first: Array, second: Array) -> Array:
    """With the pieces of each pair made one. A piece goes by its lowest member."""
    while (pieces[first] != pieces[second]).any():
        low, high = np.sort([pieces[first], pieces[second]], axis=0)
        np.minimum.at(pieces := pieces.copy(), high, low)
        pieces = chain_ends(pieces)
    return pieces


def regroup(flow: Dataflow, reductions: Array, elements: Array, order: Array, config: Config) -> Placement:
    """Terms meet on their own element, then pass along a unit's links, then go to the last step's element.

    Each reduction keeps its number of steps. The result's operations are in `order`, as far as they can be.
    """
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order))
    steps = np.flatnonzero(reductions != ABSENT)
    steps = steps[np.argsort(reductions[steps], kind="stable")]
    values, readers = flow.operands[:2, steps].T.reshape(-1), np.repeat(steps, 2)
    producers = np.where(values < len(flow), values, readers)  # a source is loaded where it is read
    is_term = (values >= len(flow)) | (reductions[producers] != reductions[readers])
    values, readers, producers = values[is_term], readers[is_term], producers[is_term]
    terms = np.stack([reductions[readers], elements[producers], turns[producers], values])
    terms = terms[:, np.lexsort(terms[2::-1])]

    combiner = _Combiner(config)
    for last, group in itertools.groupby(zip(*terms.tolist()), itemgetter(0)):
        combiner.reduce([term[1:] for term in group], int(elements[last]))
    made = np.array(combiner.made, int).reshape(-1, 4).T
    operands, elements, ties = flow.operands.copy(), elements.copy(), np.zeros(len(flow), int)
    operands[:2, steps] = np.where(made[2:] < 0, steps[np.maximum(~made[2:], 0)], made[2:])
    elements[steps], turns[steps], ties[steps] = made[0], made[1], 1 + np.arange(len(steps))
    order = np.lexsort([ties, turns])
    return Placement(replace(flow, operands=operands).reordered(order), elements[order])


class _Combiner:
    """Makes steps. The value of the k-th is ~k."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.made: list[tuple[int, int, int, int]] = []  # element, turn and operands

    def reduce(self, terms: list[Partial], home: int) -> None:
        local = [
            self._pairwise(list(group), element) for element, group in itertools.groupby(terms, itemgetter(0))
        ]
        relayed = list(self._relayed(local))
        units = itertools.groupby(relayed, lambda partial: self._config.first_of_unit(partial[0]))
        groups = [list(group) for _, group in units]
        self._pairwise([self._pairwise(group, group[-1][0]) for group in groups], home)

    def _relayed(self, partials: list[Partial]) -> Iterator[Partial]:
        total, length = partials[0], 1
        for partial in partials[1:]:
            if (
                partial[0] == total[0] + 1
                and partial[0] % self._config.pes_per_pu
                and length < _LONGEST_RELAY
            ):
                total, length = self._step(total, partial, partial[0]), length + 1
            else:
                yield total
                total, length = partial, 1
        yield total

    def _pairwise(self, partials: list[Partial], element: int) -> Partial:
        while len(partials) > 1:
            pairs = [self._step(a, b, element) for a, b in zip(partials[::2], partials[1::2])]
            partials = pairs + partials[2 * len(pairs) :]
        return partials[0]

    def _step(self, a: Partial, b: Partial, element: int) -> Partial:
        turn = max(a[1], b[1])
        self.made.append((element, turn, a[2], b[2]))
        return element, turn, -len(self.made)
