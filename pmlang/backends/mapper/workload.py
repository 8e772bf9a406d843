"""A model as the mapper takes it, and its execution with the mappings that were chosen."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pmlang.backends.mapper.layers import as_layer, fused, only_renames
from pmlang.backends.mapper.masks import coverings
from pmlang.backends.mapper.model import Bits
from pmlang.backends.mapper.schedule import Schedule
from pmlang.errors import MissingValueError, UnsupportedError, advice
from pmlang.ir import Index, Role, Statement, Tensor
from pmlang.ir.checks import with_needed_checks
from pmlang.ir.counting import count_points, executions
from pmlang.ir.dtypes import Array
from pmlang.ir.program import Loop, Program, Step, walk
from pmlang.lang import Node
from pmlang.lang.binding import to_program
from pmlang.lang.feeds import arrays_for
from pmlang.lang.meaning.terms import MAX_EXTENT
from pmlang.lang.structure import uncollected
from pmlang.passes.lowering import as_ordinary
from pmlang.passes.precompute import split
from pmlang.reference import evaluate, run_steps
from pmlang.reference.block import Block


class Workload:
    """The part of mapping that doesn't depend on the design, so that a sweep can share it."""

    @uncollected()
    def __init__(
        self, graph: Node, shapes: Mapping[str, Any] | None = None, examples: Mapping[Any, Any] | None = None
    ) -> None:
        self.graph, outputs = as_ordinary(graph)
        self.binding = to_program(self.graph, outputs, examples, shapes)
        program = with_needed_checks(self.binding.program)
        self.ahead, program = split(program, _with_role(program, Role.WEIGHT))
        self.program = fused(program)
        self.weights = {*_with_role(program, Role.WEIGHT), *program.constants}
        self.has_reals = any(tensor.dtype.kind == "f" for tensor in program.inputs)
        self.loops = dict(executions(self.program.steps))  # those around each statement
        for loop in (step for step in walk(self.program.steps) if isinstance(step, Loop)):
            if loop.counter.extent >= MAX_EXTENT:
                message = "this loop's bounds come from data, so it has no cost: limit them with pm.minimum"
                raise UnsupportedError(message, loop.label.source)
        self.trips = {loops: count_points(loops) for loops in set(self.loops.values())}
        self.layers = {
            statement: as_layer(statement, self.weights, self.is_in_place(statement))
            for statement, loops in self.loops.items()
            if statement.out.size and self.trips[loops] and not only_renames(statement)
        }
        self.coverings = {layer: list(coverings(layer)) for layer in self.layers.values() if layer}

    def width(self, tensor: Tensor, bits: Bits) -> int:
        """Positions and the like keep their own width."""
        if tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 8 and self.has_reals:
            return 64
        return bits.weights if tensor in self.weights else bits.activations

    def is_in_place(self, statement: Statement) -> bool:
        """Whether it updates a state, or an array of a loop, and so moves only what it writes."""
        base = statement.write and statement.write.base
        return isinstance(base, Tensor) and (
            bool(self.loops[statement]) or self.program.inputs.get(base) is Role.STATE
        )


def _with_role(program: Program, role: Role) -> list[Tensor]:
    return [tensor for tensor, given in program.inputs.items() if given is role]


class Execution:
    """The interpreter runs mappings while their points are within a budget, and the reference the rest."""

    def __init__(
        self,
        workload: Workload,
        schedules: Mapping[Statement, Sequence[Schedule]],
        feeds: Mapping[Any, Any],
        budget: int,
    ) -> None:
        self._program, self._schedules = (program := workload.program), schedules
        self.executed = set[Statement]()
        for statement in schedules:
            if (cost := statement.points * workload.trips[workload.loops[statement]]) <= budget:
                budget -= cost
                self.executed.add(statement)
        given = {**workload.binding.defaults, **arrays_for(workload.graph, workload.binding.program, feeds)}
        given |= evaluate(workload.ahead, _required(workload.ahead.inputs, given))
        self._values: dict[Any, Any] = dict(zip(program.inputs, _required(program.inputs, given).values()))
        self._values |= program.constants
        self._run(program.steps, {})
        self.outputs = {name: self._values[tensor].copy() for name, tensor in program.outputs.items()}

    def _run(self, steps: Sequence[Step], trips: Mapping[Index, int]) -> None:
        values = self._values
        for step in steps:
            if self.executed.isdisjoint(walk([step])):
                run_steps([step], values)
            elif isinstance(step, Loop):
                self._repeat(step, trips)
            else:
                out, schedules = step.out, self._schedules[step]
                start = values[step.write.base] if step.write else schedules[0].layer.identity.value
                values[out] = np.full(out.shape, start, out.dtype)
                for schedule in schedules:
                    schedule.execute(values, trips)

    def _repeat(self, loop: Loop, trips: Mapping[Index, int]) -> None:
        values = self._values
        values |= {carry.current: values[carry.initial] for carry in loop.carried}
        for trip in range(int(Block((), values).checked_value(loop.trips))):
            values[loop.counter] = trip
            self._run(loop.body, {**trips, loop.counter: trip})
            values |= {carry.current: values[carry.updated] for carry in loop.carried}
            if loop.exit is not None and values[loop.exit]:
                break
        values |= {carry.final: values[carry.current] for carry in loop.carried}


def _required(tensors: Iterable[Tensor], given: Mapping[str, Array]) -> dict[str, Array]:
    if missing := [tensor.name for tensor in tensors if tensor.name not in given]:
        raise MissingValueError(
            f"'{missing[0]}' has no value: give it {advice('in the feeds', 'with --input')}"
        )
    return {tensor.name: given[tensor.name] for tensor in tensors}
