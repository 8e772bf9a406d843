"""From a timetable to code: the sends and receives, and an address for every value."""

from __future__ import annotations

import numpy as np

from pmlang.backends.tabla.code import NOWHERE, RECEIVE, SEND, Code, address, phases
from pmlang.backends.tabla.config import KEYS, Config, Memory
from pmlang.backends.tabla.dataflow import ABSENT, Dataflow
from pmlang.backends.tabla.timetable import Timetable
from pmlang.errors import ConfigError
from pmlang.ir.dtypes import Array
from pmlang.passes.scalar.columns import chain_ends

_FOREVER = np.iinfo(np.int64).max


def assemble(name: str, timetable: Timetable, config: Config) -> Code:
    """Raises a ConfigError if the code overfills a memory."""
    flow, count = timetable.flow, config.elements
    cycles, elements, codes, read, written = _instructions(timetable, config)
    results = flow.result_values
    # A result that no operation computes is loaded wherever its number says.
    holders = np.append(timetable.elements, np.arange(len(flow.sources)) % count)[results]

    # A copy is one value in one element's memory.
    is_read, is_written = read != ABSENT, written != ABSENT
    wanted = [
        (read * count + elements)[is_read],
        (written * count + elements)[is_written],
        results * count + holders,
    ]
    copies, numbers = np.unique(np.concatenate(wanted), return_inverse=True)
    of_reads, of_writes, of_results = np.split(numbers, np.cumsum([len(each) for each in wanted[:2]]))
    values, homes = np.divmod(copies, count)
    births, deaths = np.full((2, len(copies)), -1)
    positions, readers = np.nonzero(is_read)
    births[of_writes] = 4 * np.flatnonzero(is_written) + 3
    np.maximum.at(deaths, of_reads, 4 * readers + positions)
    deaths[of_results] = _FOREVER
    deaths[values >= len(flow)] = _FOREVER

    memories = _memories(flow)[values]
    words = _allocate(homes * len(Memory) + memories, births, deaths)
    needs = [int(words[memories == memory].max(initial=-1)) + 1 for memory in Memory]
    _check_fit(name, config, [*needs, int(np.bincount(elements).max(initial=0))])
    addresses = address(memories, words)
    reads, frees, writes = (
        np.full(read.shape, NOWHERE),
        np.zeros(read.shape, bool),
        np.full(len(codes), NOWHERE),
    )
    reads[is_read], frees[is_read] = addresses[of_reads], deaths[of_reads] == 4 * readers + positions
    writes[is_written] = addresses[of_writes]
    loads = np.stack([homes, addresses, values - len(flow)])[:, values >= len(flow)]
    stops = np.cumsum([each.size for each in flow.results.values()])
    places = np.split(np.stack([holders, addresses[of_results]]), stops[:-1], axis=1)
    outputs = {key: place.reshape(2, *each.shape) for (key, each), place in zip(flow.results.items(), places)}
    columns = cycles, elements, codes, reads, frees, writes
    return Code(name, config, *columns, flow.sources, loads, outputs, flow.result_types)


def _instructions(timetable: Timetable, config: Config) -> tuple[Array, ...]:
    """Cycles, elements, codes, the values read and the value written, in the order in which they run."""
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
    return cycles[order], elements[order], codes[order], read[:, order], written[order]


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


def _check_fit(name: str, config: Config, needs: list[int]) -> None:
    for key, need in zip((key for key in KEYS if key.endswith("_DEPTH")), needs):
        if need > config.settings[key]:
            raise ConfigError(
                f"'{name}' needs {key} to be {need:,} on {config.elements} elements, and it is"
                f" {config.settings[key]:,}; raise it, or add elements"
            )
