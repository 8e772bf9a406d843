"""Giving each operation and each transfer its cycle, once the operations have their elements."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pmlang.backends.tabla.config import Config, Medium
from pmlang.backends.tabla.dataflow import Dataflow
from pmlang.ir.dtypes import Array

# The cycles in which an element or a channel is taken, each with a later one to try.
Taken = dict[int, int]


def first_free(taken: Taken, cycle: int) -> int:
    free = cycle
    while free in taken:
        free = taken[free]
    while cycle != free:
        taken[cycle], cycle = free, taken[cycle]
    return free


class Placement(NamedTuple):
    """The element of each operation. Earlier operations have the first claim on a cycle."""

    flow: Dataflow
    elements: Array


@dataclass(frozen=True, eq=False)
class Timetable:
    """Tasks are the operations, and then the transfers. One transfer serves every reader on its medium."""

    flow: Dataflow
    elements: Array
    sent: Array  # the value of each transfer
    media: Array
    carriers: Array  # the transfer that brings each of `flow.edges`, or -1 within an element
    resources: Array  # the element or the channel of each task
    waits: tuple[Array, Array, Array]  # earlier task, later task, and the least cycles between them
    starts: Array

    @property
    def cycles(self) -> int:
        return int(self.starts.max(initial=-1)) + 1

    @property
    def busiest(self) -> int:
        """The tasks of the element or the channel that has most."""
        return int(np.bincount(self.resources).max(initial=0))

    def tightened(self) -> Timetable:
        """Push every task as late as it can go, and then as early, which never takes longer.

        The first sweep shows which tasks the end really waits for, buses included.
        """
        earlier, later, gaps = self.waits
        order = np.argsort(self.starts, kind="stable")[::-1]
        from_end = _earliest_starts(order, self.resources, (later, earlier, gaps))
        return replace(
            self, starts=_earliest_starts(np.argsort(-from_end, kind="stable"), self.resources, self.waits)
        )


def make_timetable(placement: Placement, config: Config) -> Timetable:
    flow, elements = placement
    producers, readers = flow.edges
    crosses = elements[producers] != elements[readers]
    edge_media = config.medium(elements[producers[crosses]], elements[readers[crosses]])
    transfers, numbers = np.unique(producers[crosses] * len(Medium) + edge_media, return_inverse=True)
    sent, media = np.divmod(transfers, len(Medium))
    carriers, gaps = np.full(len(producers), -1), np.ones(len(producers), int)
    carriers[crosses] = numbers
    gaps[crosses] += np.array(config.latencies)[edge_media]
    # A value can leave in the cycle that computes it.
    waits = (
        np.append(np.where(crosses, len(flow) + carriers, producers), sent),
        np.append(readers, len(flow) + np.arange(len(sent))),
        np.append(gaps, np.zeros(len(sent), int)),
    )
    resources = np.append(elements, config.channel(elements[sent], media))
    order = np.argsort(np.append(np.arange(len(flow)), sent), kind="stable")
    starts = _earliest_starts(order, resources, waits)
    return Timetable(flow, elements, sent, media, carriers, resources, waits, starts)


def _earliest_starts(order: Array, resources: Array, waits: tuple[Array, Array, Array]) -> Array:
    """Each task in turn takes the first free cycle of its resource that its waits allow."""
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    by_waiter = np.argsort(ranks[waits[1]], kind="stable")
    awaited, gaps = ranks[waits[0][by_waiter]].tolist(), waits[2][by_waiter].tolist()
    stops = np.cumsum(np.bincount(ranks[waits[1]], minlength=len(order))).tolist()
    calendars: defaultdict[int, Taken] = defaultdict(dict)
    starts: list[int] = []
    wait = 0
    for resource, stop in zip(resources[order].tolist(), stops):
        cycle = 0
        while wait < stop:
            if (ready := starts[awaited[wait]] + gaps[wait]) > cycle:
                cycle = ready
            wait += 1
        taken = calendars[resource]
        if cycle in taken:
            cycle = first_free(taken, cycle)
        taken[cycle] = cycle + 1
        starts.append(cycle)
    return np.array(starts, int)[ranks]
