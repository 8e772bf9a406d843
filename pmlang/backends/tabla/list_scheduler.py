"""A plain list scheduler: the operation furthest from the end goes where it can start first."""

from __future__ import annotations

import heapq
from collections import defaultdict

import numpy as np

from pmlang.backends.tabla.config import IS_NONLINEAR, Config
from pmlang.backends.tabla.dataflow import Dataflow
from pmlang.backends.tabla.timetable import Placement, Taken, first_free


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
