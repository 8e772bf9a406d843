"""From a graph to code: a few schedules are tried, and the shortest that fits the memories is assembled."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.tabla.code import NOWHERE, RECEIVE, SEND, Code, address, phases
from pmlang.backends.tabla.dataflow import ABSENT, MAX_OPERATIONS, Dataflow, extract, grow_forest
from pmlang.backends.tabla.hardware import KEYS, Config, Design, Medium, Memory, as_config
from pmlang.backends.tabla.json_graphs import read_graph
from pmlang.backends.tabla.placement import Policy, place_by_stages
from pmlang.backends.tabla.program import TablaProgram
from pmlang.backends.tabla.timetable import Placement, Timetable, make_timetable, place_by_list
from pmlang.errors import ConfigError, LimitError, UnknownNameError
from pmlang.files import PathLike
from pmlang.ir.dtypes import Array
from pmlang.lang.feeds import resolve
from pmlang.lang.node import Node
from pmlang.lang.structure import uncollected
from pmlang.passes import Lower, NormalizeGraph
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.scalar import chain_ends
from pmlang.progress import working

SCHEDULERS = ("staged", "list")
_CLOSE_ENOUGH = 1.08  # times the lower bound
_CLUSTERING = Policy(1.0, evens_out=False, clusters=True)
_MAX_CLUSTERED_STAGES = 128  # each takes a sweep over the whole graph
_SPARE_STAGES = 1800  # over all the policies; and one more for each 100 operations, which take as long
_EFFORT = 300_000  # operations, times the policies or the sweeps that are tried on them

_FOREVER = np.iinfo(np.int64).max


_POLICIES = [Policy(weight, evens_out) for evens_out in (False, True) for weight in (1.0, 3.0, 0.4)]


@working("Scheduling for TABLA")
@uncollected()
def compile_graph(
    graph: Node | PathLike,
    config: Design = None,
    shapes: Mapping[str, Any] | None = None,
    outputs: Sequence[str | Node] | None = None,
    scheduler: str = "staged",
    reorder_reductions: bool = True,
) -> TablaProgram:
    """Schedule a graph of any granularity, or a JSON file of one, onto the machine that `config` describes.

    The program's results are `outputs`, by default the graph's own, and the states that it writes.
    Without `reorder_reductions` they equal the lowered graph's to the bit.
    """
    if scheduler not in SCHEDULERS:
        raise UnknownNameError(
            f"TABLA's schedulers are {' and '.join(map(repr, SCHEDULERS))}, not {scheduler!r}"
        )
    machine, lowered = as_config(config), lowered_graph(graph, shapes or {})
    listed = [outputs] if isinstance(outputs, str | Node) else outputs
    flow = extract(lowered, listed and [key if isinstance(key, str) else key.name for key in listed])
    if not reorder_reductions:
        flow = replace(flow, is_step=np.zeros(len(flow), bool))
    search = _Search(lowered.name, flow, machine)
    if scheduler == "list":
        search.offer(make_timetable(place_by_list(flow, machine), machine))
    else:
        search.run()
    return replace(search.result(), source=lowered)


def lowered_graph(graph: Node | PathLike, shapes: Mapping[str, Any]) -> LoweredGraph:
    """What is scheduled. Make it once to compile one graph for many configs."""
    if isinstance(graph, str | os.PathLike):
        graph = read_graph(graph)
    if isinstance(graph, LoweredGraph):
        return NormalizeGraph(shapes)(graph) if shapes else graph  # which checks that the sizes are its own
    resolve(graph, shapes)  # NormalizeGraph would pass over a misspelt name
    normalized = NormalizeGraph({**shapes, "populate": False})(graph)
    try:
        return Lower()(normalized)
    except LimitError as error:  # whose advice, to keep templates whole, is no use here
        message = (
            f"'{graph.name}' is far past TABLA's limit of {MAX_OPERATIONS:,} operations; use smaller sizes"
        )
        raise LimitError(message) from error


class _Search:
    """Keeps the shortest timetable that fits the memories."""

    def __init__(self, name: str, flow: Dataflow, config: Config) -> None:
        self._name, self._flow, self._config = name, flow, config
        self._goal = _CLOSE_ENOUGH * max(flow.critical_path, len(flow) / config.elements)
        self._tries = max(_EFFORT // max(len(flow), 1), 1)
        self._cycles = math.inf
        self._best: tuple[Code, Dataflow] | None = None
        self._failures: list[ConfigError] = []

    def run(self) -> None:
        flow, config = self._flow, self._config
        for placement in self._staged_placements():
            self._try(placement)
            if self._cycles <= self._goal:
                return
        # In a large graph, the list scheduler wins only where waiting matters more than the buses do.
        is_deep = 4 * flow.critical_path * config.elements > len(flow)
        if self._best is None or is_deep or self._tries > len(_POLICIES):
            self._try(place_by_list(flow, config))

    def offer(self, timetable: Timetable) -> None:
        if timetable.cycles < self._cycles:
            try:
                self._best = assemble(self._name, timetable, self._config), timetable.flow
                self._cycles = timetable.cycles
            except ConfigError as error:
                self._failures.append(error)

    def result(self) -> TablaProgram:
        if self._best is None:
            raise self._failures[0]
        code, regrouped = self._best
        return TablaProgram(code, min(self._flow.critical_path, regrouped.critical_path))

    def _staged_placements(self) -> Iterator[Placement]:
        forest, seen = grow_forest(self._flow), set()
        for policy in self._policies(len(np.unique(forest.stages))):
            placement = place_by_stages(self._flow, forest, self._config, policy)
            if (key := placement.elements.tobytes()) not in seen:
                seen.add(key)
                yield placement

    def _policies(self, stages: int) -> Iterator[Policy]:
        affordable = (_SPARE_STAGES + len(self._flow) // 100) // stages if stages else 0
        for number, policy in enumerate(_POLICIES[: min(self._tries, affordable)]):
            yield policy
            if number == 0 and stages <= _MAX_CLUSTERED_STAGES and self._waits_for_global_bus():
                yield _CLUSTERING

    def _waits_for_global_bus(self) -> bool:
        sends = np.count_nonzero(self._best[0].codes == SEND + Medium.GLOBAL_BUS) if self._best else 0
        return bool(sends > 1.5 * self._goal)

    def _try(self, placement: Placement) -> None:
        first = timetable = make_timetable(placement, self._config)
        for _ in range(self._tries):
            if min(self._cycles, timetable.cycles) <= max(self._goal, 1.02 * timetable.busiest):
                break
            if (tighter := timetable.tightened()).cycles == timetable.cycles:
                break
            timetable = tighter
        self.offer(timetable)
        if first is not timetable:  # it finishes one tree before the next, so it may need less memory
            self.offer(first)


class _Instructions(NamedTuple):
    """Columns, in the order in which they run. They name values, which have no addresses yet."""

    cycles: Array
    elements: Array
    codes: Array
    read: Array  # of shape (3, instructions)
    written: Array


def assemble(name: str, timetable: Timetable, config: Config) -> Code:
    """Raises a ConfigError if the code overfills a memory."""
    flow, instructions = timetable.flow, _instructions(timetable, config)
    # A result that no operation computes is loaded wherever its number says.
    holders = np.append(timetable.elements, np.arange(len(flow.sources)) % config.elements)
    copies = _Copies(flow, instructions, holders[flow.result_values], config.elements)
    stops = np.cumsum([result.size for result in flow.results.values()])
    places = np.split(copies.results(), stops[:-1], axis=1)
    reads, frees = copies.reads()
    code = Code(
        name=name,
        config=config,
        cycles=instructions.cycles,
        elements=instructions.elements,
        codes=instructions.codes,
        reads=reads,
        frees=frees,
        writes=copies.writes(),
        sources=flow.sources,
        loads=copies.loads(),
        results={key: place.reshape(2, *flow.results[key].shape) for key, place in zip(flow.results, places)},
        result_types=flow.result_types,
    )
    _check_fit(code)
    return code


def _instructions(timetable: Timetable, config: Config) -> _Instructions:
    flow, sent, media = timetable.flow, timetable.sent, timetable.media
    crosses = timetable.carriers >= 0
    listening = timetable.carriers[crosses] * config.elements + timetable.elements[flow.edges[1][crosses]]
    heard, listeners = np.divmod(np.unique(listening), config.elements)
    arrivals = timetable.starts[len(flow) :] + np.array(config.latencies)[media]
    cycles = np.append(timetable.starts, arrivals[heard])
    elements = np.concatenate([timetable.elements, timetable.elements[sent], listeners])
    codes = np.concatenate([flow.opcodes, SEND + media, RECEIVE + media[heard]])
    read = np.full((3, len(codes)), ABSENT)
    read[:, : len(flow)], read[0, len(flow) : len(timetable.starts)] = flow.operands, sent
    written = np.concatenate([np.arange(len(flow)), np.full(len(sent), ABSENT), sent[heard]])
    order = np.lexsort([codes, elements, phases(codes), cycles])
    return _Instructions(cycles[order], elements[order], codes[order], read[:, order], written[order])


class _Copies:
    """A copy is one value in one element's memory. It has its address from its write to its last read."""

    def __init__(self, flow: Dataflow, instructions: _Instructions, holders: Array, count: int) -> None:
        _, elements, _, read, written = instructions
        self._is_read, self._is_written, self._operations = read != ABSENT, written != ABSENT, len(flow)
        uses = [
            (read * count + elements)[self._is_read],
            (written * count + elements)[self._is_written],
            flow.result_values * count + holders,
        ]
        copies, numbers = np.unique(np.concatenate(uses), return_inverse=True)
        self._read, self._written, self._results = np.split(numbers, np.cumsum([*map(len, uses[:2])]))
        self._values, self._homes = np.divmod(copies, count)

        # An instruction has four moments: its three reads, and then its write.
        positions, readers = np.nonzero(self._is_read)
        moments = 4 * readers + positions
        births, deaths = np.full((2, len(copies)), -1)
        births[self._written] = 4 * np.flatnonzero(self._is_written) + 3
        np.maximum.at(deaths, self._read, moments)
        deaths[self._results] = deaths[self._values >= len(flow)] = _FOREVER
        self._is_last = deaths[self._read] == moments
        memories = _memories(flow)[self._values]
        self._addresses = address(memories, _allocate(self._homes * len(Memory) + memories, births, deaths))

    def reads(self) -> tuple[Array, Array]:
        reads, frees = np.full(self._is_read.shape, NOWHERE), np.zeros_like(self._is_read)
        reads[self._is_read], frees[self._is_read] = self._addresses[self._read], self._is_last
        return reads, frees

    def writes(self) -> Array:
        writes = np.full(len(self._is_written), NOWHERE)
        writes[self._is_written] = self._addresses[self._written]
        return writes

    def loads(self) -> Array:
        sources = self._values - self._operations
        return np.stack([self._homes, self._addresses, sources])[:, sources >= 0]

    def results(self) -> Array:
        return np.stack([self._homes, self._addresses])[:, self._results]


def _memories(flow: Dataflow) -> Array:
    """The memory that holds each value."""
    memories = np.repeat([Memory.INTERIM, Memory.DATA], [len(flow), len(flow.sources)])
    for variable in flow.sources.variables.values():
        if variable.kind == "state":
            memories[len(flow) :][variable.rows] = Memory.MODEL
    return memories


def _allocate(memories: Array, births: Array, deaths: Array) -> Array:
    """A word for each copy, with as few words in each memory as are ever full together.

    Words are reused in the order in which they empty: with n words, birth k takes that of death k - n.
    """
    born, dead = np.lexsort([births, memories]), np.lexsort([deaths, memories])
    before, words = np.arange(len(born)), np.zeros(len(born), int)
    edges = np.flatnonzero(np.diff(memories[born])) + 1
    for arriving, leaving in zip(np.split(born, edges), np.split(dead, edges)):
        ranks = np.arange(len(arriving))
        size = int((ranks + 1 - np.searchsorted(deaths[leaving], births[arriving])).max(initial=0))
        words[arriving], before[arriving[size:]] = ranks, leaving[: len(leaving) - size]
    return words[chain_ends(before)]


def _check_fit(code: Code) -> None:
    keys, config = (key for key in KEYS if key.endswith("_DEPTH")), code.config
    for key, need, depth in zip(keys, code.memory_words.values(), config.depths):
        if need > depth:
            raise ConfigError(
                f"'{code.name}' needs {key} to be {need:,} on {config.elements} elements, and it is"
                f" {depth:,}; raise it, or add elements"
            )
