"""From a timetable to code: the sends and receives, and an address for every value."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pmlang.backends.tabla.code import NOWHERE, RECEIVE, SEND, Code, address, phases
from pmlang.backends.tabla.config import KEYS, Config, Memory
from pmlang.backends.tabla.dataflow import ABSENT, Dataflow
from pmlang.backends.tabla.timetable import Timetable
from pmlang.errors import ConfigError
from pmlang.ir.dtypes import Array
from pmlang.passes.scalar import chain_ends

_FOREVER = np.iinfo(np.int64).max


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
