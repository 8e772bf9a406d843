"""A whole model on a design: which unit takes each layer, where each tensor lives, and what it all costs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pmlang.backends.documents import suggestion
from pmlang.backends.genesys.host import operations
from pmlang.backends.mapper.constraints import Constraint, load_constraints
from pmlang.backends.mapper.hardware import (
    ACTIVATIONS,
    ARRAY,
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
from pmlang.backends.mapper.layers import LOOP_NAMES, Layer, as_layer, fused, only_renames
from pmlang.backends.mapper.model import Bits, Problem
from pmlang.backends.mapper.report import LayerReport, Simulation
from pmlang.backends.mapper.schedule import Schedule
from pmlang.backends.mapper.search import OBJECTIVES, DoesNotFit, Limits, search
from pmlang.backends.settings import whole_number
from pmlang.errors import ConfigError, MissingValueError, advice
from pmlang.ir import Role, Statement, Tensor
from pmlang.ir.affine import points
from pmlang.ir.dtypes import Array, is_float
from pmlang.ir.needed_checks import with_needed_checks
from pmlang.lang import Node
from pmlang.lang.feeds import arrays_for
from pmlang.lang.structure import uncollected
from pmlang.passes.lowering import as_ordinary
from pmlang.passes.precompute import split
from pmlang.passes.quantize.network import compute
from pmlang.passes.unrolling import straight_program
from pmlang.reference import evaluate

# Of a memory, what the tensors that stay in it between layers may take. The rest is left for tiles.
_RESIDENT_SHARE = 0.75
# The interpreter takes about a second for 2,000 points.
INTERPRETED_POINTS = 50_000


class Workload:
    """The part of mapping that doesn't depend on the design, so that a sweep can share it."""

    @uncollected()
    def __init__(
        self, graph: Node, shapes: Mapping[str, Any] | None = None, examples: Mapping[Any, Any] | None = None
    ) -> None:
        self.graph, outputs = as_ordinary(graph)
        self.binding = straight_program(self.graph, outputs, examples, shapes)
        program = with_needed_checks(self.binding.program)
        self.ahead, program = split(
            program, [own for own, role in program.inputs.items() if role is Role.WEIGHT]
        )
        self.program = fused(program)
        self.weights = {own for own, role in program.inputs.items() if role is Role.WEIGHT} | {
            *program.constants
        }
        self.has_reals = any(is_float(tensor.dtype) for tensor in program.inputs)
        self.layers = {
            statement: as_layer(statement, self.weights)
            for statement in self.program.statements
            if statement.out.size and not only_renames(statement)
        }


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


class MappedProgram:
    """`schedules` has one for each statement that the array or the vector unit takes."""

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
        self._check_loop_names(constraints)
        try:
            self.schedules = self._schedules(self._residents() if keep_on_chip else {})
        except DoesNotFit:
            self.schedules = self._schedules({})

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

    def _check_loop_names(self, constraints: Mapping[str, Constraint]) -> None:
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

    def _residents(self) -> dict[Tensor, tuple[Memory, range]]:
        """The tensors that never leave the chip: each one's memory, and the layers that it lasts for."""
        program, design = self.workload.program, self.design
        numbers = {statement: number for number, statement in enumerate(self.workload.layers)}
        used = {memory: [0] * len(numbers) for memory in design.memories}
        residents = {}
        for statement in self._placed:
            out, users = statement.out, [statement, *program.consumers.get(statement.out, ())]
            if out in program.outputs.values() or not all(user in self._placed for user in users):
                continue
            passed = [
                hierarchy
                for placed in map(self._placed.__getitem__, users)
                for access, hierarchy in zip(placed.layer.accesses, self._hierarchies(placed))
                if access.tensor is out
            ]
            life, bits = range(numbers[statement], numbers[users[-1]] + 1), out.size * self._width(out)
            for memory in reversed(design.memories):
                is_shared = memory.copies == 1 and all(memory in own[:-1] for own in passed)
                if (
                    is_shared
                    and max(used[memory][life.start : life.stop]) + bits <= _RESIDENT_SHARE * memory.size
                ):
                    residents[out] = memory, life
                    for number in life:
                        used[memory][number] += bits
                    break
        return residents

    def _schedules(self, residents: Mapping[Tensor, tuple[Memory, range]]) -> dict[Statement, Schedule]:
        taken = [dict.fromkeys(self.design.memories, 0) for _ in self.workload.layers]
        for tensor, (memory, life) in residents.items():
            for number in life:
                taken[number][memory] += tensor.size * self._width(tensor)
        homes = {tensor: memory for tensor, (memory, _) in residents.items()}
        schedules, errors = {}, list[DoesNotFit]()
        for statement, used in zip(self.workload.layers, taken):
            if placed := self._placed.get(statement):
                try:
                    problem = self._problem(placed, homes, used)
                    mapping = search(problem, _limits(placed), self.objective)
                    schedules[statement] = Schedule(placed.layer, problem, mapping)
                except DoesNotFit as error:
                    error.message = f"the layer '{_titles(statement)[0]}' doesn't fit: {error.message}"
                    error.at = statement.label.source
                    errors.append(error)
        if errors:
            raise max(errors, key=lambda error: error.shortfall)
        return schedules

    def _problem(
        self, placed: _Placed, homes: Mapping[Tensor, Memory], used: Mapping[Memory, int]
    ) -> Problem:
        layer, unit, _ = placed
        tensors, hierarchies = [access.tensor for access in layer.accesses], self._hierarchies(placed)
        room = {memory: memory.size - bits for memory, bits in used.items()}
        for tensor, hierarchy in zip(tensors, hierarchies):
            del hierarchy[hierarchy.index(homes.get(tensor, hierarchy[-1])) + 1 :]
        for tensor, home in dict.fromkeys(zip(tensors, (hierarchy[-1] for hierarchy in hierarchies))):
            room[home] -= 0 if tensor in homes else tensor.size * self._width(tensor)
        for memory, bits in room.items():
            if bits < 0:
                raise DoesNotFit(memory, -bits)
        if unit.name == ARRAY:
            cycles = max(len(layer.operations), 1) if layer.is_product else 1
        else:
            cycles = max(len(layer.operations) + bool(layer.fold), 1)
        return Problem(
            layer.extents,
            tuple(operand._replace(role=role) for operand, role in zip(layer.operands, _roles(placed))),
            tuple(map(self._width, tensors)),
            max(self.bits.partial_sums if layer.fold in ("add", "mul") else 0, self._width(tensors[-1])),
            unit,
            tuple(map(tuple, hierarchies)),
            tuple(pair for pair in room.items() if any(pair[0] in own[:-1] for own in hierarchies)),
            cycles,
            cycles
            * (
                self.design.energy_table.multiply_add(*self.bits).pj
                if unit.energy_pj is None
                else unit.energy_pj
            ),
        )

    def simulate(
        self, feeds: Mapping[Any, Any] | None = None, max_points: int = INTERPRETED_POINTS
    ) -> Simulation:
        """The figures, and with `feeds` the outputs, in the model's own types.

        The interpreter executes mappings, in order, as far as `max_points` of their loops allow. The
        reference evaluator computes the other layers.
        """
        outputs, executed = self._execute(feeds, max_points) if feeds is not None else (None, set())
        program = self.workload.program
        data = {tensor.name: tensor for tensor in program.inputs if tensor not in self.workload.weights}
        rows = self._conversions(data, is_inward=True)
        for statement in self.workload.layers:
            if (schedule := self.schedules.get(statement)) is None:
                rows.append(self._host_step(statement))
                continue
            rows.append(self._mapped(schedule, statement in executed))
            if wait := schedule.mapping.port_wait:
                rows.append(LayerReport(f"{rows[-1].name}:wait", "port_wait", "memory", 0, wait, 0, 0, {}))
        rows += self._conversions(program.outputs, is_inward=False)
        return Simulation(program.name, self.design, self.objective, self.bits, rows, outputs)

    def _execute(self, feeds: Mapping[Any, Any], budget: int) -> tuple[dict[str, Array], set[Statement]]:
        workload, program = self.workload, self.workload.program
        given = {**workload.binding.defaults, **arrays_for(workload.graph, workload.binding.program, feeds)}
        given |= evaluate(workload.ahead, _required(workload.ahead.inputs, given))
        values = dict(zip(program.inputs, _required(program.inputs, given).values())) | dict(
            program.constants
        )
        executed = set()
        for statement in program.statements:
            if statement in self.schedules and statement.points <= budget:
                budget -= statement.points
                values[statement.out], _ = self.schedules[statement].execute(values)
                executed.add(statement)
            else:
                inputs = dict.fromkeys(statement.reads, Role.DATA)
                alone = replace(program, inputs=inputs, steps=(statement,), constants={})
                values |= compute(alone, [statement.out], {tensor.name: values[tensor] for tensor in inputs})
        return {name: values[tensor].copy() for name, tensor in program.outputs.items()}, executed

    def _mapped(self, schedule: Schedule, is_executed: bool) -> LayerReport:
        layer, problem, mapping = schedule.layer, schedule.problem, schedule.mapping
        energy = {problem.unit.name: math.prod(layer.extents) * problem.point_pj}
        accesses, dram_bits = [], 0
        for at, (hierarchy, traffic) in enumerate(zip(problem.hierarchies, mapping.traffic)):
            for memory, own in zip(hierarchy, traffic):
                energy[memory.name] = energy.get(memory.name, 0) + own.energy_pj
                tensor = layer.accesses[at].tensor.name.replace("\0", ".")
                accesses.append(
                    {"memory": memory.name, "operand": problem.operands[at].role, "tensor": tensor}
                )
                accesses[-1] |= own._asdict()
                is_partial = at == len(layer.accesses) - 1 and mapping.reads_back[hierarchy.index(memory)]
                width = problem.partial_width if is_partial else problem.widths[at]
                dram_bits += 0 if memory.on_chip else (own.reads + own.writes) * width
        return LayerReport(
            *_titles(layer.statement),
            unit="array" if problem.unit.name == ARRAY else "vector",
            macs=math.prod(layer.extents) * (problem.unit.name == ARRAY and layer.is_product),
            cycles=mapping.cycles,
            compute_cycles=mapping.compute_cycles,
            dram_bytes=math.ceil(dram_bits / 8),
            energy_by_component=energy,
            accesses=accesses,
            loop_nest=str(schedule),
            is_executed=is_executed,
        )

    def _host_step(self, statement: Statement) -> LayerReport:
        picked = dict.fromkeys(statement.reads, 0)
        for load in statement.loads:
            picked[load.tensor] += points(load.indices)
        read = sum((min(count, own.size) or own.size) * self._width(own) for own, count in picked.items())
        written = statement.out.size * self._width(statement.out)
        return self._on_host(*_titles(statement), operations(statement), read, written)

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
        energy, busy = {HOST: count * host.energy_pj}, dict[Any, float]()
        for role, direction, bits in ((ACTIVATIONS, TO_LOW, read_bits), (RESULTS, FROM_LOW, written_bits)):
            memory = design.hierarchy(design.units[0], role)[-1]
            port, price = (
                memory.port(role, direction),
                memory.read_pj if direction == TO_LOW else memory.write_pj,
            )
            energy[memory.name] = energy.get(memory.name, 0) + bits / port.bandwidth_max * price
            busy[memory.name, port] = busy.get((memory.name, port), 0) + bits / port.bandwidth_max
        compute_cycles = math.ceil(count / host.ops_per_cycle)
        cycles = host.latency + max(compute_cycles, math.ceil(max(busy.values())))
        moved = math.ceil((read_bits + written_bits) / 8) * (not memory.on_chip)
        return LayerReport(name, operation, "host", 0, cycles, compute_cycles, moved, energy)


_ONNX_NAMES = {
    "conv": "Conv",
    "depthwise_conv": "Conv",
    "conv_transpose": "ConvTranspose",
    "gemm": "Gemm",
    "matmul": "MatMul",
}
_NUMBERED_NAMES = {f"{name}{number}" for name in "BGKC" for number in range(2, 10)}


def _required(tensors: Any, given: Mapping[str, Array]) -> dict[str, Array]:
    if missing := [tensor.name for tensor in tensors if tensor.name not in given]:
        raise MissingValueError(
            f"'{missing[0]}' has no value: give it {advice('in the feeds', 'with --input')}"
        )
    return {tensor.name: given[tensor.name] for tensor in tensors}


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
