"""Giving each operation and each transfer its cycle, and a plain list scheduler that also places them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pmlang.backends.tabla.dataflow import Dataflow
from pmlang.backends.tabla.hardware import IS_NONLINEAR, Config, Medium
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


def place_by_list(flow: Dataflow, config: Config) -> Placement:
    heights = [0] * (len(flow) + 1)
    for operation, operands in zip(reversed(range(len(flow))), flow.producers.T[::-1].tolist()):
        for operand in operands:
            heights[operand] = max(heights[operand], heights[operation] + 1)
    flow = flow.reordered(np.argsort(-np.array(heights[:-1], int), kind="stable"))
    machine = _Machine(config)
    for operands, is_nonlinear in zip(flow.producers.T.tolist(), IS_NONLINEAR[flow.opcodes].tolist()):
        machine.place([operand for operand in operands if operand >= 0], is_nonlinear)
    return Placement(flow, np.array(machine.elements, int))


class _Machine:
    def __init__(self, config: Config) -> None:
        self.elements: list[int] = []
        self._config = config
        self._starts: list[int] = []
        self._calendars: defaultdict[int, Taken] = defaultdict(dict)
        self._departures: dict[tuple[int, int], int] = {}  # by value and channel
        self._routes: dict[tuple[int, int], tuple[int, int]] = {}
        self._loads = [0] * config.elements
        # Heaps of (load, element), for any operation and for nonlinear ones. Loads in them may be stale.
        self._idlest = [
            [(0, first) for first in range(0, config.elements, step)] for step in (1, config.pes_per_pu)
        ]

    def place(self, operands: list[int], is_nonlinear: bool) -> None:
        """Try the operands' elements, while they have room for instructions, then the least busy one."""
        choices = [self.elements[operand] for operand in operands]
        if is_nonlinear:
            choices = [self._config.first_of_unit(choice) for choice in choices]
        choices = [choice for choice in choices if 2 * self._loads[choice] < self._config.instr_depth]
        heap = self._idlest[is_nonlinear]
        while heap[0][0] != self._loads[heap[0][1]]:
            heapq.heapreplace(heap, (self._loads[heap[0][1]], heap[0][1]))
        choices.append(heap[0][1])
        element = min(dict.fromkeys(choices), key=lambda choice: self._start(operands, choice, False))
        start = self._start(operands, element, True)
        self._calendars[element][start] = start + 1
        self._loads[element] += 1
        self._starts.append(start)
        self.elements.append(element)

    def _start(self, operands: list[int], element: int, books: bool) -> int:
        ready = 0
        for value in operands:
            cycle, source = self._starts[value], self.elements[value]
            if source != element:
                channel, latency = self._routes.get((source, element)) or self._route(source, element)
                departure = self._departures.get((value, channel))
                if departure is None:
                    departure = first_free(self._calendars[channel], cycle)
                    if books:
                        self._departures[value, channel] = departure
                        self._calendars[channel][departure] = departure + 1
                cycle = departure + latency
            if cycle >= ready:
                ready = cycle + 1
        return first_free(self._calendars[element], ready)

    def _route(self, source: int, target: int) -> tuple[int, int]:
        medium = self._config.medium(source, target)
        route = self._routes[source, target] = (
            self._config.channel(source, medium),
            self._config.latencies[medium],
        )
        return route
