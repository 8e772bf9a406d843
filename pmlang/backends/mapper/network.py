"""A whole model on a design: which unit takes each layer, where each tensor lives, and its mappings."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.mapper.hardware import (
    ACTIVATIONS,
    ARRAY,
    WEIGHTS,
    Bits,
    Constraint,
    Design,
    Memory,
    Unit,
    load_architecture,
    load_constraints,
)
from pmlang.backends.mapper.layers import LOOP_NAMES, Layer, titles
from pmlang.backends.mapper.model import Problem
from pmlang.backends.mapper.report import Ledger, Simulation
from pmlang.backends.mapper.schedule import Schedule
from pmlang.backends.mapper.search import OBJECTIVES, DoesNotFit, Limits, score, search
from pmlang.backends.mapper.workload import Workload
from pmlang.backends.settings import nearest_key, suggestion, whole_number
from pmlang.errors import ConfigError
from pmlang.ir import Index, Loop, Role, Statement, Tensor
from pmlang.ir.program import Step, counters_in, walk
from pmlang.ir.traverse import loads
from pmlang.lang import Node
from pmlang.lang.feeds import arrays_for, values_of
from pmlang.reference import evaluate, run_steps
from pmlang.reference.block import Block

# Of a memory, what the tensors that stay in it between layers may take. The rest is left for tiles.
_RESIDENT_SHARE = 0.75
# The interpreter takes about a second for 2,000 points.
INTERPRETED_POINTS = 50_000
_ONNX_NAMES = {
    "conv": "Conv",
    "depthwise_conv": "Conv",
    "conv_transpose": "ConvTranspose",
    "gemm": "Gemm",
    "matmul": "MatMul",
}
_NUMBERED_NAMES = {f"{name}{number}" for name in "BGKC" for number in range(2, 10)}


def compile_graph(
    graph: Node | Workload,
    architecture: Any,
    shapes: Mapping[str, Any] | None = None,
    *,
    mapping: Any = None,
    objective: str = "latency",
    bits: Sequence[int] = Bits(),
    energy_table: Any = None,
    keep_on_chip: bool = True,
) -> MappedProgram:
    """Find a mapping for each layer. `architecture` and `mapping` are ZigZag's files, or dicts like them.

    `objective` is latency, energy or edp. `bits` are the widths of activations, weights and partial sums.
    """
    design = load_architecture(architecture, energy_table)
    design.check_links()
    constraints = {} if mapping is None else load_constraints(mapping, design.units[0].axes)
    workload = graph if isinstance(graph, Workload) else Workload(graph, shapes)
    return MappedProgram(workload, design, constraints, *check_options(objective, bits), keep_on_chip)


def check_options(objective: str, bits: Sequence[int]) -> tuple[str, Bits]:
    if objective not in OBJECTIVES:
        raise ConfigError(f"the objective can't be '{objective}'; {suggestion(objective, list(OBJECTIVES))}")
    if len(bits) != len(Bits()):
        raise ConfigError(
            "the bits are three widths, of activations, weights and partial sums, such as 8,8,16"
        )
    return objective, Bits(*(whole_number("a width in bits", width) for width in bits))


class _Placed(NamedTuple):
    layer: Layer
    unit: Unit
    constraint: Constraint


class _Resident(NamedTuple):
    """Where a tensor stays on the chip."""

    memory: Memory
    sources: Sequence[Memory]  # if it is loaded ahead of a loop, the memories that it comes through


class MappedProgram:
    """`schedules` has those of the pieces of each statement that the array or the vector unit takes."""

    def __init__(
        self,
        workload: Workload,
        design: Design,
        constraints: Mapping[str, Constraint],
        objective: str,
        bits: Bits,
        keep_on_chip: bool,
    ) -> None:
        self.workload, self.design, self.objective, self.bits = workload, design, objective, bits
        self._placed = {
            statement: placed
            for statement, layer in workload.layers.items()
            if layer and (placed := self._place(layer, constraints))
        }
        self._check_names(constraints)
        self._weights_home = design.hierarchy(design.units[0], WEIGHTS)[-1]
        self._weight_bits = sum(map(self._bits_of, workload.weights))
        self._residents: dict[Statement, dict[Tensor, _Resident]] = {layer: {} for layer in workload.layers}
        if keep_on_chip:
            self._keep_on_chip()
        try:
            self.schedules = self._schedules()
        except DoesNotFit:
            self._residents = {layer: {} for layer in workload.layers}
            self.schedules = self._schedules()

    def _place(self, layer: Layer, constraints: Mapping[str, Constraint]) -> _Placed | None:
        array, *vector_units = self.design.units
        is_supported = layer.fold and {layer.fold, *layer.operations} <= {"add", "mul", *array.operations}
        if len(layer.accesses) <= 3 and (layer.is_product or (array.operations and is_supported)):
            name, operation = titles(layer.statement)
            keys = [name, operation, _ONNX_NAMES.get(operation.removesuffix("_bias"), operation), "default"]
            constraint = next((constraints[key] for key in keys if key in constraints), Constraint({}))
            return _Placed(
                layer, array, constraint._replace(spatial=constraint.spatial or self.design.dataflow)
            )
        return _Placed(layer, vector_units[0], Constraint({})) if vector_units else None

    def _check_names(self, constraints: Mapping[str, Constraint]) -> None:
        known = ["default", *dict.fromkeys(name for layer in self.workload.layers for name in titles(layer))]
        for name in constraints:
            # One file serves many models, so it may well list an operator that this one lacks.
            if name not in known and not (name.isalpha() and name[0].isupper()):
                hint = f"; did you mean '{near}'?" if (near := nearest_key(name, known)) else ""
                warnings.warn(f"the mapping's entry '{name}' is for no layer{hint}", stacklevel=4)
        written = {name for statement in self.workload.layers for name in statement.label.index_names}
        for constraint in [*constraints.values(), Constraint(self.design.dataflow)]:
            for name in constraint.loop_names:
                if name not in written and name not in LOOP_NAMES and name not in _NUMBERED_NAMES:
                    message = (
                        f"no loop is named '{name}'; {suggestion(name, [*LOOP_NAMES, *sorted(written)])}"
                    )
                    raise constraint.entry.fault(message) if constraint.entry else ConfigError(message)

    def _bits_of(self, tensor: Tensor) -> int:
        return tensor.size * self.workload.width(tensor, self.bits)

    def _hierarchies(self, placed: _Placed) -> list[list[Memory]]:
        return [self.design.hierarchy(placed.unit, role) for role in _roles(placed)]

    def _keep_on_chip(self) -> None:
        """What passes between layers, and then what every trip of a loop reads, while there is room."""
        program, loops, order = self.workload.program, self.workload.loops, list(self.workload.layers)
        readers, ends = defaultdict[Tensor, list[Any]](list), dict[Step, int]()
        for step in walk(program.steps):
            for tensor in _taken_by(step):
                readers[tensor].append(step)
        for end, statement in enumerate(order, 1):
            ends |= dict.fromkeys([statement, *loops[statement]], end)

        def is_mapped(tensor: Tensor) -> bool:
            """Whether units alone read it, and none updates it."""
            return all(
                reader in self._placed and not (reader.write and reader.write.base is tensor)
                for reader in readers[tensor]
            )

        for statement in self._placed:
            is_inner = not statement.write and statement.out not in program.outputs.values()
            if is_inner and is_mapped(statement.out):
                users = [statement, *readers[statement.out]]
                inner = [loop for user in users for loop in loops[user] if loop not in loops[statement]]
                life = order[ends[statement] - 1 : max(ends[step] for step in (*users, *inner))]
                self._keep(statement.out, users, life, is_loaded=False)
        for loop in program.loops:
            life = [statement for statement in order if loop in loops[statement]]
            for tensor in filter(is_mapped, loop.free) if life else ():
                users = [reader for reader in readers[tensor] if loop in loops[reader]]
                accesses = [load for user in users for load in user.loads if load.tensor is tensor]
                is_invariant = users == readers[tensor] and not counters_in(*accesses)
                if is_invariant and tensor not in self._residents[life[0]]:
                    self._keep(tensor, users, life, is_loaded=True)

    def _keep(self, tensor: Tensor, users: list[Statement], life: list[Statement], is_loaded: bool) -> None:
        """In the outermost buffer that all of its users pass it through, and that has room."""
        paths = [
            hierarchy
            for placed in map(self._placed.__getitem__, users)
            for access, hierarchy in zip(placed.layer.accesses, self._hierarchies(placed))
            if access.tensor is tensor
        ]
        for place, memory in reversed(list(enumerate(paths[0]))):
            if memory.copies == 1 and all(memory in path[:-1] for path in paths):
                taken = max(self._resident_bits(statement, memory) for statement in life)
                if taken + self._bits_of(tensor) <= _RESIDENT_SHARE * memory.size:
                    resident = _Resident(memory, paths[0][place + 1 :] * is_loaded)
                    for statement in life:
                        self._residents[statement][tensor] = resident
                    return

    def _resident_bits(self, statement: Statement, memory: Memory) -> int:
        residents = self._residents[statement].items()
        return sum(self._bits_of(tensor) for tensor, resident in residents if resident.memory is memory)

    def _schedules(self) -> dict[Statement, list[Schedule]]:
        schedules, errors = {}, list[DoesNotFit]()
        for statement, placed in self._placed.items():
            try:
                schedules[statement] = self._best_covering(placed)
            except DoesNotFit as error:
                error.message = f"the layer '{titles(statement)[0]}' doesn't fit: {error.message}"
                error.at = statement.label.source
                errors.append(error)
        if errors:
            raise max(errors, key=lambda error: error.shortfall)
        return schedules

    def _best_covering(self, whole: _Placed) -> list[Schedule]:
        """Smaller pieces have fewer masked points, but each loads its own operands."""
        best, least = list[Schedule](), math.inf
        for pieces in self.workload.coverings[whole.layer]:
            schedules, cycles, energy = [], 0, 0.0
            for piece in pieces:
                # A mapping file limits products, and a piece of zeros has none of their loops.
                placed = _Placed(
                    piece, whole.unit, whole.constraint if piece.accesses[1:] else Constraint({})
                )
                mapping = search(problem := self._problem(placed), _limits(placed), self.objective)
                schedules.append(Schedule(piece, problem, mapping))
                cycles, energy = cycles + mapping.cycles + mapping.port_wait, energy + mapping.energy_pj
            if (found := score(cycles, energy, self.objective)) >= least:
                break
            best, least = schedules, found
        return best

    def _problem(self, placed: _Placed) -> Problem:
        (layer, unit, _), residents = placed, self._residents[placed.layer.statement]
        tensors, hierarchies = [access.tensor for access in layer.accesses], self._hierarchies(placed)
        room = {
            memory: memory.size - self._resident_bits(layer.statement, memory)
            for memory in self.design.memories
        }
        room[self._weights_home] -= self._weight_bits
        for tensor, hierarchy in zip(tensors, hierarchies):
            if tensor in residents:
                del hierarchy[hierarchy.index(residents[tensor].memory) + 1 :]
        for tensor, home in dict.fromkeys(zip(tensors, (hierarchy[-1] for hierarchy in hierarchies))):
            is_with_weights = tensor in self.workload.weights and home is self._weights_home
            room[home] -= 0 if tensor in residents or is_with_weights else self._bits_of(tensor)
        for memory, bits in room.items():
            if bits < 0:
                raise DoesNotFit(memory, -bits)
        if unit.name == ARRAY:
            cycles = max(len(layer.operations), 1) if layer.is_product else 1
        else:
            cycles = max(len(layer.operations) + bool(layer.fold), 1)
        widths = tuple(self.workload.width(tensor, self.bits) for tensor in tensors)
        unit_pj = self.design.energy_table.multiply_add(*self.bits).pj
        return Problem(
            layer.extents,
            tuple(operand._replace(role=role) for operand, role in zip(layer.operands, _roles(placed))),
            widths,
            max(self.bits.partial_sums if layer.fold in ("add", "mul") else 0, widths[-1]),
            unit,
            tuple(map(tuple, hierarchies)),
            tuple(pair for pair in room.items() if any(pair[0] in path[:-1] for path in hierarchies)),
            cycles,
            cycles * (unit_pj if unit.energy_pj is None else unit.energy_pj),
        )

    def simulate(
        self, feeds: Mapping[Any, Any] | None = None, max_points: int = INTERPRETED_POINTS
    ) -> Simulation:
        """The figures, and with `feeds` the outputs, in the model's own types.

        The interpreter executes mappings, in order, as far as `max_points` of their loops allow. The
        reference evaluator computes the other layers.
        """
        workload, program = self.workload, self.workload.program
        execution = None if feeds is None else Execution(workload, self.schedules, feeds, max_points)
        # A state stays with the accelerator between runs, in the design's width.
        states = {tensor.name for tensor, role in program.inputs.items() if role is Role.STATE}
        data = {
            tensor.name: tensor for tensor, role in program.inputs.items() if role in (Role.DATA, Role.SCALAR)
        }
        ledger, loaded = Ledger(workload, self.design, self.bits), set[Tensor]()
        ledger.add_conversions(data, is_inward=True)
        for statement, residents in self._residents.items():
            for tensor, (memory, sources) in residents.items():
                if sources and tensor not in loaded:
                    ledger.add_load(tensor, [memory, *sources])
                    loaded.add(tensor)
            if statement in self.schedules:
                is_executed = execution is not None and statement in execution.executed
                ledger.add_mapped(statement, self.schedules[statement], is_executed)
            else:
                ledger.add_host_step(statement)
        results = {name: tensor for name, tensor in program.outputs.items() if name not in states}
        ledger.add_conversions(results, is_inward=False)
        outputs = execution.outputs if execution else None
        return Simulation(program.name, self.design, self.objective, self.bits, ledger.rows, outputs)


def _taken_by(step: Step) -> Sequence[Tensor]:
    """What it reads itself, and so for a Loop not what only its body reads."""
    if isinstance(step, Statement):
        return step.reads
    initials = (carry.initial for carry in step.carried)
    return [*initials, *step.trip_results, *(load.tensor for load in loads(step.trips))]


def _roles(placed: _Placed) -> list[str]:
    swaps = {ACTIVATIONS: WEIGHTS, WEIGHTS: ACTIVATIONS} if placed.constraint.swaps_operands else {}
    return [swaps.get(operand.role, operand.role) for operand in placed.layer.operands]


def _limits(placed: _Placed) -> Limits:
    """Loops that a layer lacks are passed over, so an axis that is limited to those stays idle."""
    layer, unit, constraint = placed

    def numbered(pairs: Sequence[tuple[str, int]]) -> tuple[tuple[int, int], ...]:
        return tuple((loop, count) for name, count in pairs if (loop := layer.loop_named(name)) is not None)

    spatial = (
        numbered(constraint.spatial[axis]) if axis in constraint.spatial else None for axis in unit.axes
    )
    return Limits(tuple(spatial), numbered(constraint.ordering))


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
        values_of(workload.ahead.inputs, given)  # which refuses a weight that has no value
        given |= evaluate(workload.ahead, given)
        self._values: dict[Any, Any] = {**values_of(program.inputs, given), **program.constants}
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
