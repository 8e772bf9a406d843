"""Executing code cycle by cycle. It knows the machine and the code, and nothing of how that was scheduled.

Nothing branches, so what moves where doesn't depend on the data. A word therefore holds a name for its
value: a source, or the operation that wrote it. The record of those operations gives the numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from pmlang.backends.tabla.code import MNEMONICS, NOWHERE, RECEIVE, SEND, Code, address_name, phases
from pmlang.backends.tabla.hardware import IS_NONLINEAR, Config, Medium, Memory, Tabla
from pmlang.errors import DeviceError
from pmlang.ir.dtypes import Array, convert
from pmlang.ir.scalars import ARITIES, CODES, NOTHING, Elements, Scalars, Segment, element_stem
from pmlang.passes.lowering import LoweredGraph


class Fault(DeviceError):
    """Code that breaks a rule of the machine."""

    def __init__(self, cycle: int | None, element: int, problem: str) -> None:
        super().__init__(f"{'' if cycle is None else f'in cycle {cycle}, '}element {element} {problem}")


@dataclass(frozen=True, eq=False)
class Execution:
    code: Code
    cycles: int
    record: LoweredGraph  # the operations as they ran, each with what its words held

    def outputs(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        names, types = list(self.code.results), self.code.result_types
        arrays = {name: np.asarray(values) for name, values in zip(names, self.record.run(names, feeds))}
        return {name: convert(array, types.get(name, array.dtype)) for name, array in arrays.items()}


def execute(code: Code, architecture: Tabla | None = None) -> Execution:
    _check_sizes(code)
    machine = _Machine(code, architecture or Tabla(code.config))
    order = np.lexsort([phases(code.codes), code.cycles])
    freed = np.where(code.frees, code.reads, NOWHERE)
    columns = np.vstack([code.cycles, code.elements, code.codes, code.writes, code.reads, freed])[:, order]
    cycle = -1
    for cycle, instructions in itertools.groupby(zip(*columns.tolist()), itemgetter(0)):
        machine.step(cycle, instructions)
    return Execution(code, cycle + 1, machine.record())


def _check_sizes(code: Code) -> None:
    """What doesn't depend on time: every address and every instruction must exist on its element."""
    config = code.config
    for owners, addresses in ((code.elements, code.writes), code.loads[:2]):
        words, memories = np.divmod(addresses, len(Memory))
        for at in np.flatnonzero(words >= np.array(config.depths)[memories])[:1]:
            memory = Memory(memories[at])
            problem = f"overfills its {memory.name.lower()} memory of {config.depths[memory]} words"
            raise Fault(None, owners[at], f"{problem} at {address_name(addresses[at])}")
    for element in np.flatnonzero(np.bincount(code.elements) > config.instr_depth)[:1]:
        raise Fault(None, element, f"overfills its instruction memory of {config.instr_depth}")
    operations = np.flatnonzero(code.codes < SEND)
    is_unable = IS_NONLINEAR[code.codes[operations]] & (code.elements[operations] % config.pes_per_pu > 0)
    for at in operations[is_unable][:1]:
        raise Fault(code.cycles[at], code.elements[at], f"can't compute {MNEMONICS[code.codes[at]]}")


def _wiring(machine: Tabla, config: Config) -> list[list[tuple[str, int, str]]]:
    """By element and Medium: the channel that it drives, its latency, and the channel that it hears."""
    graph, wiring = machine.graph, []
    for element in range(config.elements):
        alu, bus = f"pe{element}.alu", f"pu{element // config.pes_per_pu}.bus"
        previous = next((node for node in graph.predecessors(alu) if node.endswith(".alu")), "nothing")
        buses = [(name, graph.edges[alu, name]["latency"], name) for name in (bus, "global_bus")]
        wiring.append([(f"the link from {alu}", 0, f"the link from {previous}"), *buses])
    return wiring


class _Machine:
    def __init__(self, code: Code, architecture: Tabla) -> None:
        self._code = code
        self._wiring = _wiring(architecture, code.config)
        self._first_constant = code.sources.first_constant
        self._memories: list[dict[int, int]] = [{} for _ in range(code.config.elements)]
        self._in_flight: dict[tuple[str, int], int] = {}  # by channel and cycle of arrival
        self._ran: list[int] = []  # an opcode and three operands for each operation
        for element, place, source in zip(*code.loads.tolist()):
            is_constant = source >= self._first_constant
            # Reference -1 is kept for the operands that an operation lacks.
            self._write(None, element, place, self._first_constant - source - 2 if is_constant else source)

    def step(self, cycle: int, instructions: Iterable[tuple[int, ...]]) -> None:
        busy = set()
        for _, element, code, target, a, b, c, *freed in instructions:
            memory = self._memories[element]
            try:
                operands = (
                    NOTHING if a == NOWHERE else memory[a],
                    NOTHING if b == NOWHERE else memory[b],
                    NOTHING if c == NOWHERE else memory[c],
                )
            except KeyError as missing:
                problem = f"reads {address_name(missing.args[0])} before a value has arrived there"
                raise Fault(cycle, element, problem) from None
            for place in freed:
                memory.pop(place, None)
            if code >= RECEIVE:
                self._write(cycle, element, target, self._receive(cycle, element, code - RECEIVE))
            elif code >= SEND:
                self._send(cycle, element, code - SEND, operands[0])
            elif element in busy:
                raise Fault(cycle, element, "has two operations")
            else:
                busy.add(element)
                self._write(cycle, element, target, self._first_constant + len(self._ran) // 4)
                self._ran += (code, *operands)

    def _write(self, cycle: int | None, element: int, place: int, value: int) -> None:
        if place in self._memories[element]:
            raise Fault(cycle, element, f"overwrites {address_name(place)}, which is still full")
        self._memories[element][place] = value

    def _send(self, cycle: int, element: int, medium: int, value: int) -> None:
        channel, latency, _ = self._wiring[element][medium]
        if (channel, cycle + latency) in self._in_flight:
            raise Fault(cycle, element, f"clashes with another sender on {channel}")
        self._in_flight[channel, cycle + latency] = value

    def _receive(self, cycle: int, element: int, medium: int) -> int:
        value = self._in_flight.get((self._wiring[element][medium][2], cycle))
        if value is None:
            raise Fault(
                cycle, element, f"listens to its {Medium(medium).name.lower()}, where nothing has arrived"
            )
        return value

    def _result(self, name: str, places: Array) -> Elements:
        references = []
        for element, place in zip(*places.reshape(2, -1).tolist()):
            if place not in self._memories[element]:
                raise Fault(None, element, f"ends without its part of '{name}' in {address_name(place)}")
            references.append(self._memories[element][place])
        return Elements(places.shape[1:], np.array(references, np.int32))

    def record(self) -> LoweredGraph:
        code, variables = self._code, self._code.sources.variables
        ran = np.array(self._ran, np.int32).reshape(-1, 4).T
        assert (np.count_nonzero(ran[1:] != NOTHING, axis=0) == ARITIES[ran[0]]).all()
        kinds = [np.full(len(variable.rows), CODES[variable.kind]) for variable in variables.values()]
        segments = [
            Segment(element_stem(name, name), variable.shape, range(len(variable.rows)))
            if len(variable.rows) != 1 or len(variable.shape) > 1
            else Segment(name)
            for name, variable in variables.items()
        ]
        table = Scalars(
            np.concatenate([*kinds, ran[0]]).astype(np.uint8),
            np.hstack([np.full((3, self._first_constant), NOTHING, np.int32), ran[1:]]),
            np.append(np.uint8(0), code.sources.constant_types),
            np.append(0, code.sources.constant_words),
            (*filter(len, segments), Segment("TABLA operation ", (ran.shape[1],), range(ran.shape[1]))),
            variables,
            {name: Elements(variable.shape, variable.rows) for name, variable in variables.items()}
            | {name: self._result(name, places) for name, places in code.results.items()},
        )
        return LoweredGraph(table, code.name, code.name, {"outputs": list(code.results)})
