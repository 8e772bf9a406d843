"""A loop nest as one function of LLVM IR, which runs one iteration of the nest's outermost task loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from pmlang.backends.cpu.codegen.assembler import BYTE, POINTER, Function, Value
from pmlang.backends.cpu.codegen.convention import (
    CACHE_LINE,
    ENTRY,
    OPTIMISE,
    PARAMETERS,
    SCRATCH,
    SCRATCH_BYTES,
    SIZES,
    Launch,
)
from pmlang.backends.cpu.codegen.elementary import at_most
from pmlang.backends.cpu.codegen.evaluator import Evaluator
from pmlang.backends.cpu.codegen.registers import is_vectorised
from pmlang.backends.cpu.codegen.stores import Writer
from pmlang.backends.cpu.codegen.vectors import lane_positions
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.loops.nest import (
    Allocate,
    Binding,
    Block,
    For,
    If,
    Let,
    Node,
    Prefetch,
    Store,
    walk,
)
from pmlang.ir import Affine, Apply, Expr, Index, Tensor, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.build import TRUE, as_affine
from pmlang.ir.dtypes import INT64, UINT64
from pmlang.ir.sizes import least, room_for
from pmlang.ir.traverse import loads

# Lines in all, and lines with vectors, on which LLVM's optimiser spends up to a tenth of a second.
_MOST_OPTIMISED, _MOST_VECTOR_LINES = 1500, 150


def render(nest: Node, arguments: Sequence[Tensor], isa: InstructionSet) -> tuple[str, Launch]:
    """The source, and how to call it."""
    tasks: list[Index] = []
    while isinstance(nest, For) and nest.binding is Binding.TASK and nest.is_whole:
        tasks.append(nest.index)
        nest = nest.body
    renderer, count = _Renderer(nest, arguments, isa), math.prod(index.extent for index in tasks)
    remaining = renderer.task.to(UINT64)
    for index in reversed(tasks):
        renderer.evaluator.counters[index] = (remaining % index.extent).to(INT64)
        remaining = remaining / index.extent
    with renderer.scope(nest):
        renderer.render(nest)
    return _source(renderer.code), Launch(count, tuple(renderer.evaluator.checks), renderer.scratch_bytes)


def _has_scalar_trips(nest: Node) -> bool:
    """Whether it is a nest of a Program's Loops, of which an innermost one has only scalars."""
    loops = [node for node in walk(nest) if isinstance(node, For)]
    is_scalar = (
        loop.binding is Binding.SERIAL and not any(isinstance(node, For) for node in walk(loop.body))
        for loop in loops
    )
    return any(loop.until for loop in loops) and any(is_scalar)


def _addresses(table: Value, count: int) -> list[Value]:
    return [table.offset(place, POINTER).read(POINTER) for place in range(count)]


def _source(code: Function) -> str:
    """Only of a function's parameters can LLVM be told that they don't overlap."""
    if not (tensors := code.parameters[len(PARAMETERS) :]):
        return code.text()
    entry = Function(ENTRY, PARAMETERS, code.isa)
    arguments = [*entry.parameters, *_addresses(entry.parameters[0], len(tensors))]
    entry.do(f"call void @{code.name}({', '.join(map(str, arguments))})")
    source = code.text(tensors) + entry.text()
    lines = source.splitlines()
    is_short = len(lines) <= _MOST_OPTIMISED and sum("<" in line for line in lines) <= _MOST_VECTOR_LINES
    return OPTIMISE + source if is_short else source


class _Renderer:
    def __init__(self, nest: Node, arguments: Sequence[Tensor], isa: InstructionSet) -> None:
        if _has_scalar_trips(nest):
            self.code = code = Function("loop", [*PARAMETERS, *[POINTER] * len(arguments)], isa)
            code.prefers_branches = True
        else:
            self.code = code = Function(ENTRY, PARAMETERS, isa)
        self.evaluator = evaluator = Evaluator(code, nest)
        read = frozenset(load.tensor for node in walk(nest) for load in loads(*node.expressions))
        self.writer = Writer(evaluator, read)
        table, self.task, context, thread, *pointers = code.parameters
        evaluator.bases |= zip(arguments, pointers or _addresses(table, len(arguments)))
        code.sizes = context.offset(SIZES, INT64).read(POINTER)
        own_bytes = thread * context.offset(SCRATCH_BYTES, INT64).read(INT64)
        self._scratch = context.offset(SCRATCH, INT64).read(POINTER).offset(own_bytes, BYTE)
        self.scratch_bytes = self._scratch_used = 0
        self._vector: tuple[Index, int] | None = None  # the open vector loop's index, and the lanes in hand
        self._folding_loops = 0
        # Strength reduction takes most of LLVM's time, and pays only in the short bodies of a Program's Loop.
        self._hides_counters = not any(isinstance(node, For) and node.until for node in walk(nest))

    def render(self, node: Node) -> None:
        evaluator = self.evaluator
        match node:
            case Store(targets, _, fold):
                index, lanes = self._vector or (None, 1)
                is_one_place = index is not None and all(index not in target.indices for target in targets)
                evaluator.is_summing = fold == "add" and self._folding_loops > 0
                evaluator.may_contract = node.may_contract
                self.writer.store(node, lanes, is_one_place)
                evaluator.is_summing = evaluator.may_contract = False
            case Block(nodes):
                for child in nodes:
                    self.render(child)
            case For(index, body, binding=binding) if node.is_whole and (
                binding is Binding.UNROLLED or index.extent == 1
            ):
                for step in range(index.extent):
                    evaluator.point[index] = affine(step)
                    self.render(body)
                evaluator.point.pop(index, None)
            case For() if is_vectorised(node):
                self._vectors(node)
            case For():
                self._loop(node)
            case If(condition, body, is_rare):
                with self._branch(self._value(condition), body, is_rare):
                    self.render(body)
            case Let(index, value, body):
                known = set(self.code.known)
                evaluator.counters[index] = self.code.pinned(self._value(value))
                self.render(body)
                self.writer.finish_scope()
                self.code.forget_all_but(known)  # the index may be given another value in the same scope
            case Allocate():
                self._allocate(node)
            case Prefetch(load):
                self.writer.prefetch(load)

    def _value(self, expr: Expr) -> Value:
        with self.evaluator.checking(TRUE, expr):
            return self.evaluator.value(expr)

    def _vectors(self, loop: For) -> None:
        for first in range(0, loop.index.extent, loop.width):
            self._vector = loop.index, min(loop.width, loop.index.extent - first)
            self.evaluator.point[loop.index] = lane_positions(first, self._vector[1])
            self.render(loop.body)
        self._vector = None
        self.evaluator.point.pop(loop.index, None)
        self.writer.finish_vectors()

    def _allocate(self, node: Allocate) -> None:
        tensor, before = node.tensor, self._scratch_used
        if tensor in self.evaluator.registers:
            self.evaluator.registers.allocate(tensor)
        else:
            self.evaluator.bases[tensor] = self._scratch.offset(before, BYTE)
            self._scratch_used += ceil_div(tensor.size * tensor.dtype.itemsize, CACHE_LINE) * CACHE_LINE
            self.scratch_bytes = room_for(self.scratch_bytes, self._scratch_used)
        self.evaluator.changed([tensor])
        self.render(node.body)
        self._scratch_used = before

    @contextmanager
    def scope(self, body: Node) -> Iterator[None]:
        """Just inside a loop or a branch."""
        self.evaluator.changed(body.writes)
        yield
        self.writer.finish_scope()

    @contextmanager
    def _branch(self, condition: Value, body: Node, is_rare: bool = False) -> Iterator[None]:
        evaluator, registers = self.evaluator, self.evaluator.registers
        self.writer.finish_scope()
        skipped, depth = registers.cells(body.writes), evaluator.reached_depth
        with self.code.when(condition, is_rare) as branch, self.scope(body):
            evaluator.reached_depth = self.code.depth
            yield
        evaluator.reached_depth = depth
        taken = registers.cells(body.writes)
        registers.replace(body.writes, [self.code.merged(branch, *pair) for pair in zip(skipped, taken)])
        evaluator.changed(body.writes)

    def _loop(self, node: For) -> None:
        code, evaluator, registers, body = self.code, self.evaluator, self.evaluator.registers, node.body
        start, stop = self._value(node.start), code.constant(node.index.extent, INT64)
        stop = stop if node.stop is None else at_most(self._value(node.stop), node.index.extent)
        facts, own = evaluator.facts, affine(node.index)
        evaluator.facts = [*facts, *(own - low for low in self._bounds(node.start, "max"))]
        evaluator.facts += [high - own - 1 for high in self._bounds(node.stop, "min")]
        self._folding_loops += not node.is_independent
        self.writer.finish_scope()
        always_runs = node.is_whole and least(node.index.extent) > 0
        with nullcontext() if always_runs else self._branch(start < stop, body):
            carried = registers.cells(body.writes)
            with code.loop(start, stop, carried, self._hides_counters) as loop, self.scope(body):
                # Where counters show, strength reduction still helps only in folds.
                evaluator.counters[node.index] = (
                    code.pinned(loop.counter) if node.is_independent else loop.counter
                )
                registers.replace(body.writes, loop.carried)
                self.render(body)
                loop.carried = registers.cells(body.writes)
                if node.until:  # which may run long, so a failed check or an interrupt ends it too
                    failed = code.here(f"load atomic i64, {code.parameters[2]} monotonic, align 8", INT64)
                    loop.is_done = failed.differs(0) | self._value(node.until)
            registers.replace(body.writes, loop.carried)
            evaluator.changed(body.writes)
        self._folding_loops -= not node.is_independent
        evaluator.facts = facts

    def _bounds(self, bound: Expr | None, op: str) -> list[Affine]:
        """The affine expressions of which a loop's bound is the greatest, or the least."""
        if isinstance(bound, Apply) and bound.op == op:
            return [found for operand in bound.operands for found in self._bounds(operand, op)]
        position = as_affine(bound) if bound else None
        return [self.evaluator.placed(position)] if position and position.terms else []
