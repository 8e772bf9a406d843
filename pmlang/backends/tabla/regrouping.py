"""Combining a reduction's terms in the order that moves the fewest values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import numpy as np

from pmlang.backends.tabla.config import Config
from pmlang.backends.tabla.dataflow import ABSENT, Dataflow
from pmlang.backends.tabla.timetable import Placement
from pmlang.ir.dtypes import Array

# A partial result: its element, its turn in the order of operations, and its value.
Partial = tuple[int, int, int]

_LONGEST_RELAY = 8  # elements; past that, a bus is quicker than the links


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
