"""A whole model on a design: which unit takes each layer, where each tensor lives, and what it all costs."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.documents import suggestion
from pmlang.backends.mapper.constraints import Constraint, load_constraints
from pmlang.backends.mapper.hardware import (
    ACTIVATIONS,
    ARRAY,
    FROM_HIGH,
    FROM_LOW,
    HOST,
    RESULTS,
    TO_LOW,
    WEIGHTS,
    Design,
    Memory,
    Unit,
    load_architecture,
)
from pmlang.backends.mapper.layers import LOOP_NAMES, Layer, shown
from pmlang.backends.mapper.model import Bits, Problem
from pmlang.backends.mapper.report import LayerReport, Simulation
from pmlang.backends.mapper.schedule import Schedule
from pmlang.backends.mapper.search import OBJECTIVES, DoesNotFit, Limits, score, search
from pmlang.backends.mapper.workload import Execution, Workload
from pmlang.backends.settings import whole_number
from pmlang.errors import ConfigError
from pmlang.ir import Statement, Tensor
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.counting import count_operations, count_points
from pmlang.ir.dtypes import is_float
from pmlang.ir.program import Loop, Step, counters_in, walk
from pmlang.ir.traverse import loads, own_indices
from pmlang.lang import Node

# Of a memory, what the tensors that stay in it between layers may take. The rest is left for tiles.
_RESIDENT_SHARE = 0.75
# The interpreter takes about a second for 2,000 points.
INTERPRETED_POINTS = 50_000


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
    """A tensor that stays in a memory on the chip, for the layers with these numbers."""

    memory: Memory
    life: range
    source: Sequence[Memory] = ()  # for one that is loaded ahead of a loop, the memories outside that one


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
        self._residents = self._choose_residents() if keep_on_chip else {}
        try:
            self.schedules = self._schedules()
        except DoesNotFit:
            self._residents = {}
            self.schedules = self._schedules()

    def _place(self, layer: Layer, constraints: Mapping[str, Constraint]) -> _Placed | None:
        array, *vector_units = self.design.units
        is_supported = layer.fold and {layer.fold, *layer.operations} <= {"add", "mul", *array.operations}
        if len(layer.accesses) <= 3 and (layer.is_product or (array.operations and is_supported)):
            name, operation = _titles(layer.statement)
            keys = [name, operation, _ONNX_NAMES.get(operation.removesuffix("_bias"), operation), "default"]
            constraint = next((constraints[key] for key in keys if key in constraints), Constraint({}))
            return _Placed(
                layer, array, constraint._replace(spatial=constraint.spatial or self.design.dataflow)
            )
        return _Placed(layer, vector_units[0], Constraint({})) if vector_units else None

    def _check_names(self, constraints: Mapping[str, Constraint]) -> None:
        titles = ["default", *dict.fromkeys(name for own in self.workload.layers for name in _titles(own))]
        for name in constraints:
            # One file serves many models, so it may well list an operator that this one lacks.
            if name not in titles and not (name.isalpha() and name[0].isupper()):
                message = f"the mapping's entry '{name}' is for no layer; {suggestion(name, titles)}"
                warnings.warn(message, stacklevel=4)
        written = {name for statement in self.workload.layers for name in statement.label.index_names}
        for constraint in [*constraints.values(), Constraint(self.design.dataflow)]:
            for name in constraint.loop_names:
                if name not in written and name not in LOOP_NAMES and name not in _NUMBERED_NAMES:
                    message = (
                        f"no loop is named '{name}'; {suggestion(name, [*LOOP_NAMES, *sorted(written)])}"
                    )
                    raise constraint.entry.fault(message) if constraint.entry else ConfigError(message)

    def _width(self, tensor: Tensor) -> int:
        """Positions and the like keep their own width."""
        if tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 8 and self.workload.has_reals:
            return 64
        return self.bits.weights if tensor in self.workload.weights else self.bits.activations

    def _hierarchies(self, placed: _Placed) -> list[list[Memory]]:
        return [self.design.hierarchy(placed.unit, role) for role in _roles(placed)]

    def _choose_residents(self) -> dict[Tensor, _Resident]:
        """What passes between layers, and then what every trip of a loop reads, while there is room."""
        workload, numbers = self.workload, {own: at for at, own in enumerate(self.workload.layers)}
        used = {memory: np.zeros(len(numbers)) for memory in self.design.memories}
        readers, spans, residents = defaultdict[Tensor, list[Any]](list), dict[Loop, range](), {}
        for step in walk(workload.program.steps):
            for tensor in _taken_by(step):
                readers[tensor].append(step)
        for statement, number in numbers.items():
            for loop in workload.loops[statement]:
                spans[loop] = range(spans[loop].start if loop in spans else number, number + 1)

        def keep(tensor: Tensor, users: Sequence[Statement], life: range, is_loaded: bool) -> None:
            passed = [
                hierarchy
                for placed in map(self._placed.__getitem__, users)
                for access, hierarchy in zip(placed.layer.accesses, self._hierarchies(placed))
                if access.tensor is tensor
            ]
            bits = tensor.size * self._width(tensor)
            for place, memory in reversed(list(enumerate(passed[0]))):
                is_shared = memory.copies == 1 and all(memory in own[:-1] for own in passed)
                if is_shared and used[memory][life].max() + bits <= _RESIDENT_SHARE * memory.size:
                    residents[tensor] = _Resident(memory, life, passed[0][place + 1 :] * is_loaded)
                    used[memory][life] += bits
                    return

        def is_mapped(tensor: Tensor) -> bool:
            """Whether units alone read it, and none updates it."""
            return all(
                own in self._placed and not (own.write and own.write.base is tensor)
                for own in readers[tensor]
            )

        for statement in (own for own in self._placed if not own.write):
            out, around = statement.out, workload.loops[statement]
            if out not in workload.program.outputs.values() and is_mapped(out):
                users = [statement, *readers[out]]
                inner = [loop for user in users for loop in workload.loops[user] if loop not in around]
                end = max([numbers[users[-1]] + 1, *(spans[loop].stop for loop in inner)])
                keep(out, users, range(numbers[statement], end), is_loaded=False)
        for loop in filter(spans.__contains__, workload.program.loops):
            for tensor in (own for own in loop.free if own not in residents and is_mapped(own)):
                users = readers[tensor]
                moves = any(counters_in(load) for own in users for load in own.loads if load.tensor is tensor)
                if not moves and all(numbers[user] in spans[loop] for user in users):
                    keep(tensor, users, spans[loop], is_loaded=True)
        return residents

    def _schedules(self) -> dict[Statement, list[Schedule]]:
        weights = sum(tensor.size * self._width(tensor) for tensor in self.workload.weights)
        always = dict.fromkeys(self.design.memories, 0) | {self._weights_home: weights}
        taken = [dict(always) for _ in self.workload.layers]
        for tensor, (memory, life, _) in self._residents.items():
            for number in life:
                taken[number][memory] += tensor.size * self._width(tensor)
        schedules, errors = {}, list[DoesNotFit]()
        for statement, used in zip(self.workload.layers, taken):
            if placed := self._placed.get(statement):
                try:
                    schedules[statement] = self._best_covering(placed, used)
                except DoesNotFit as error:
                    error.message = f"the layer '{_titles(statement)[0]}' doesn't fit: {error.message}"
                    error.at = statement.label.source
                    errors.append(error)
        if errors:
            raise max(errors, key=lambda error: error.shortfall)
        return schedules

    def _best_covering(self, placed: _Placed, used: Mapping[Memory, int]) -> list[Schedule]:
        """Smaller pieces have fewer masked points, but each loads its own operands."""
        best, least = list[Schedule](), math.inf
        for pieces in self.workload.coverings[placed.layer]:
            schedules = []
            for piece in pieces:
                # A mapping file limits products, and a piece of zeros has none of their loops.
                own = _Placed(piece, placed.unit, placed.constraint if piece.accesses[1:] else Constraint({}))
                problem = self._problem(own, used)
                schedules.append(Schedule(piece, problem, search(problem, _limits(own), self.objective)))
            cycles = sum(own.mapping.cycles + own.mapping.port_wait for own in schedules)
            if (
                found := score(cycles, sum(own.mapping.energy_pj for own in schedules), self.objective)
            ) >= least:
                break
            best, least = schedules, found
        return best

    def _problem(self, placed: _Placed, used: Mapping[Memory, int]) -> Problem:
        (layer, unit, _), residents = placed, self._residents
        tensors, hierarchies = [access.tensor for access in layer.accesses], self._hierarchies(placed)
        room = {memory: memory.size - bits for memory, bits in used.items()}
        for tensor, hierarchy in zip(tensors, hierarchies):
            if tensor in residents:
                del hierarchy[hierarchy.index(residents[tensor].memory) + 1 :]
        for tensor, home in dict.fromkeys(zip(tensors, (hierarchy[-1] for hierarchy in hierarchies))):
            is_counted = tensor in residents or (
                tensor in self.workload.weights and home is self._weights_home
            )
            room[home] -= 0 if is_counted else tensor.size * self._width(tensor)
        for memory, bits in room.items():
            if bits < 0:
                raise DoesNotFit(memory, -bits)
        if unit.name == ARRAY:
            cycles = max(len(layer.operations), 1) if layer.is_product else 1
        else:
            cycles = max(len(layer.operations) + bool(layer.fold), 1)
        unit_pj = self.design.energy_table.multiply_add(*self.bits).pj
        return Problem(
            layer.extents,
            tuple(operand._replace(role=role) for operand, role in zip(layer.operands, _roles(placed))),
            tuple(map(self._width, tensors)),
            max(self.bits.partial_sums if layer.fold in ("add", "mul") else 0, self._width(tensors[-1])),
            unit,
            tuple(map(tuple, hierarchies)),
            tuple(pair for pair in room.items() if any(pair[0] in own[:-1] for own in hierarchies)),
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
        data = {tensor.name: tensor for tensor in program.inputs if tensor not in workload.weights}
        rows, ahead = self._conversions(data, is_inward=True), defaultdict[int, list[LayerReport]](list)
        for tensor, resident in self._residents.items():
            ahead[resident.life.start] += [self._load(tensor, resident)] if resident.source else []
        for number, statement in enumerate(workload.layers):
            rows += ahead[number]
            trips = workload.trips[workload.loops[statement]]
            if statement not in self.schedules:
                rows.append(self._host_step(statement).repeated(trips))
                continue
            row = self._mapped(statement, execution is not None and statement in execution.executed)
            wait = trips * sum(schedule.mapping.port_wait for schedule in self.schedules[statement])
            if wait and row.unit == "array":  # apart, so that the layer's own row compares with ZigZag's
                waiting = LayerReport(f"{row.name}:wait", "port_wait", "memory", 0, wait, 0, 0, {})
                rows += [row, replace(waiting, trips=trips)]
            else:
                rows.append(replace(row, cycles=row.cycles + wait))
        rows += self._conversions(program.outputs, is_inward=False)
        outputs = execution.outputs if execution else None
        return Simulation(program.name, self.design, self.objective, self.bits, rows, outputs)

    def _mapped(self, statement: Statement, is_executed: bool) -> LayerReport:
        schedules, (whole, unit, _) = self.schedules[statement], self._placed[statement]
        energy, dram_bits, macs = {unit.name: 0.0}, 0, 0
        accesses = defaultdict[tuple[str, str, str], Any](lambda: np.zeros(3))
        for layer, problem, mapping in ((own.layer, own.problem, own.mapping) for own in schedules):
            energy[unit.name] += math.prod(layer.extents) * problem.point_pj
            if unit.name == ARRAY and whole.is_product and layer.accesses[1:]:
                macs += count_points(self.workload.loops[statement], layer.indices, layer.mask)
            for at, (hierarchy, traffic) in enumerate(zip(problem.hierarchies, mapping.traffic)):
                for level, (memory, own) in enumerate(zip(hierarchy, traffic)):
                    energy[memory.name] = energy.get(memory.name, 0) + own.energy_pj
                    accesses[memory.name, problem.operands[at].role, shown(layer.accesses[at].tensor)] += own
                    is_partial = at == len(layer.accesses) - 1 and mapping.reads_back[level]
                    width = problem.partial_width if is_partial else problem.widths[at]
                    dram_bits += 0 if memory.on_chip else (own.reads + own.writes) * width
        row = LayerReport(
            *_titles(statement),
            unit="array" if unit.name == ARRAY else "vector",
            macs=macs,
            cycles=sum(own.mapping.cycles for own in schedules),
            compute_cycles=sum(own.mapping.compute_cycles for own in schedules),
            dram_bytes=ceil_div(dram_bits, 8),
            energy_by_component=energy,
            accesses=[
                dict(
                    zip(("memory", "operand", "tensor"), key),
                    reads=int(reads),
                    writes=int(writes),
                    energy_pj=float(pj),
                )
                for key, (reads, writes, pj) in accesses.items()
            ],
            loop_nest="\nthen\n".join(map(str, schedules)),
            is_executed=is_executed,
        )
        return row.repeated(self.workload.trips[self.workload.loops[statement]])

    def _load(self, tensor: Tensor, resident: _Resident) -> LayerReport:
        """Through each memory on its way, at the pace of the narrowest port."""
        bits, path = tensor.size * self._width(tensor), [resident.memory, *resident.source]
        role = next(role for role in (WEIGHTS, ACTIVATIONS) if all(role in own.operands for own in path))
        moves = [(own, role, FROM_HIGH, bits) for own in path[:-1]] + [
            (own, role, TO_LOW, bits) for own in path[1:]
        ]
        cycles, dram_bytes, energy = _transfers(moves)
        return LayerReport(shown(tensor), "load", "memory", 0, cycles, 0, dram_bytes, energy)

    def _host_step(self, statement: Statement) -> LayerReport:
        picked, written = dict.fromkeys(statement.reads, 0), statement.out.size
        for load in statement.loads:
            picked[load.tensor] += points(own_indices(load))
        if statement.write and isinstance(base := statement.write.base, Tensor):
            if self.workload.is_in_place(statement):
                written = min(written, points(statement.axes))
            picked[base] += written if statement.write.combine or written == base.size else 0
        read = sum(min(count, own.size) * self._width(own) for own, count in picked.items())
        return self._on_host(
            *_titles(statement), count_operations(statement), read, written * self._width(statement.out)
        )

    def _conversions(self, tensors: Mapping[str, Tensor], is_inward: bool) -> list[LayerReport]:
        """The host converts between the caller's floating point and the design's width."""
        rows = []
        for name, tensor in tensors.items():
            bits = [tensor.size * 8 * tensor.dtype.itemsize, tensor.size * self._width(tensor)]
            if is_float(tensor.dtype) and bits[0] != bits[1]:
                read, written = bits if is_inward else bits[::-1]
                row = self._on_host(name, "convert", tensor.size, read, written)
                rows.append(replace(row, is_conversion=True))
        return rows

    def _on_host(
        self, name: str, operation: str, count: int, read_bits: int, written_bits: int
    ) -> LayerReport:
        design, host = self.design, self.design.host
        source, target = (design.hierarchy(design.units[0], role)[-1] for role in (ACTIVATIONS, RESULTS))
        moves = [(source, ACTIVATIONS, TO_LOW, read_bits), (target, RESULTS, FROM_LOW, written_bits)]
        busy, dram_bytes, energy = _transfers(moves)
        compute_cycles = math.ceil(count / host.ops_per_cycle)
        cycles, energy = host.latency + max(compute_cycles, busy), {HOST: count * host.energy_pj} | energy
        return LayerReport(name, operation, "host", 0, cycles, compute_cycles, dram_bytes, energy)


def _transfers(moves: Iterable[tuple[Memory, str, str, int]]) -> tuple[int, int, dict[str, float]]:
    """The cycles, DRAM bytes and energy of moving so many bits of operands in some directions at once."""
    energy, busy, dram_bits = defaultdict[str, float](float), defaultdict[Any, float](float), 0
    for memory, role, direction, bits in moves:
        port = memory.port(role, direction)
        energy[memory.name] += bits / port.bandwidth_max * memory.price(direction)
        busy[memory.name, port] += bits / port.bandwidth_max
        dram_bits += 0 if memory.on_chip else bits
    return math.ceil(max(busy.values())), ceil_div(dram_bits, 8), dict(energy)


def _taken_by(step: Step) -> Sequence[Tensor]:
    """What it reads itself, and so for a Loop not what only its body reads."""
    if isinstance(step, Statement):
        return step.reads
    initials = (carry.initial for carry in step.carried)
    return [*initials, *step.trip_results, *(load.tensor for load in loads(step.trips))]


_ONNX_NAMES = {
    "conv": "Conv",
    "depthwise_conv": "Conv",
    "conv_transpose": "ConvTranspose",
    "gemm": "Gemm",
    "matmul": "MatMul",
}
_NUMBERED_NAMES = {f"{name}{number}" for name in "BGKC" for number in range(2, 10)}


def _titles(statement: Statement) -> tuple[str, str]:
    """The name of a statement's layer, and of its operator."""
    if layer := statement.label.layer:
        return layer.name, layer.op_name
    return (statement.label.name or statement.out.name).replace("\0", "."), "formula"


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
