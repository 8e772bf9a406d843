"""A mapping as a loop nest that the interpreter can run, and as a listing for people.

Each of the layer's loops is split into digits: first those that are bound to processing elements, then the
temporal ones from the inside out. Each level of each operand is staged at its boundary. A tile keeps its
tensor's subscripts, after one for each digit that tells the memory's instances apart.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from collections.abc import Mapping as Dict
from typing import NamedTuple

from pmlang.backends.loops.interpreter import interpret
from pmlang.backends.loops.nest import (
    Allocate,
    Binding,
    Copy,
    For,
    LoopIndex,
    Memory,
    Node,
    Scratchpad,
    assign,
    block,
    for_each,
    when,
)
from pmlang.backends.mapper.layers import Layer, Window, shown
from pmlang.backends.mapper.model import Problem, window_size
from pmlang.backends.mapper.search import Mapping
from pmlang.ir import Affine, Expr, Index, Load, Tensor, affine, build
from pmlang.ir.dtypes import Array
from pmlang.ir.traverse import replace_parts, substitute, to_affine

_FOLD_SIGNS = {None: "", "add": "+", "mul": "*"}


class _Digit(NamedTuple):
    counter: LoopIndex
    loop: int
    stride: int
    axis: int | None  # of the unit; None for a temporal one


class Schedule:
    def __init__(self, layer: Layer, problem: Problem, mapping: Mapping) -> None:
        self.layer, self.problem, self.mapping = layer, problem, mapping
        strides, digits = [1] * len(layer.indices), list[_Digit]()
        parts: list[tuple[int, int, int | None]] = [
            (loop, count, axis)
            for axis, counts in enumerate(mapping.spatial)
            for loop, count in enumerate(counts)
            if count > 1
        ]
        for loop, count, axis in [*parts, *((*part, None) for part in mapping.temporal)]:
            place = len(digits) - len(parts) if axis is None else problem.unit.axes[axis]
            digits.append(
                _Digit(LoopIndex(f"{layer.loop_names[loop]}.{place}", count), loop, strides[loop], axis)
            )
            strides[loop] *= count
        self._spatial, self._temporal = digits[: len(parts)], digits[len(parts) :]

    def __str__(self) -> str:
        """Outermost first. A memory's line stands where its tile is brought in."""
        layer, problem = self.layer, self.problem
        names = [shown(access.tensor) for access in layer.accesses]
        lines = [f"{hierarchy[-1].name} holds {name}" for hierarchy, name in zip(problem.hierarchies, names)]
        indent = ""
        for position in reversed(range(len(self._temporal) + 1)):
            for at, level in sorted(problem.staged, key=lambda pair: -pair[1]):
                if self.mapping.boundaries[at][level] == position:
                    lines.append(f"{indent}{problem.hierarchies[at][level - 1].name} stages {names[at]}")
            for digit in [self._temporal[position - 1]] if position else reversed(self._spatial):
                where = "" if digit.axis is None else f" across {problem.unit.axes[digit.axis]}"
                step = f", step {digit.stride}" * (digit.stride > 1)
                end = min(digit.stride * digit.counter.extent, layer.extents[digit.loop])
                lines.append(f"{indent}for {layer.loop_names[digit.loop]} in [0, {end}){step}{where}")
                indent += "  "
        operands = ", ".join(names[:-1]) or layer.body
        work = f"{'_'.join(dict.fromkeys(layer.operations))}({operands})" if layer.operations else operands
        return "\n".join([*lines, f"{indent}{names[-1]} {_FOLD_SIGNS.get(layer.fold, layer.fold)}= {work}"])

    def nest(self) -> Node:
        """Its arguments are the operands' homes."""
        layer, digits = self.layer, [*self._spatial, *self._temporal]
        values = {index: self._value(loop, digits) for loop, index in enumerate(layer.indices)}
        latches = [self._element(at, 0, self._subscripts(at, values)) for at in range(len(layer.accesses))]
        body = substitute(replace_parts(layer.body, dict(zip(layer.accesses, latches))), values)
        node = self._over(self._spatial, self._temporal, assign(latches[-1], body, layer.fold))
        for position in range(len(self._temporal) + 1):
            for at, boundaries in enumerate(self.mapping.boundaries):
                for level in (level for level, boundary in enumerate(boundaries) if boundary == position):
                    node = self._staged(at, level, node)
            node = self._over(self._temporal[position : position + 1], self._temporal[position + 1 :], node)
        return node

    def execute(self, arrays: Dict[Tensor, Array], trips: Dict[Index, int]) -> list[list[tuple[int, int]]]:
        """Writes its part of the result in `arrays`. Gives each operand's reads and writes in each memory."""
        levels = [len(hierarchy) for hierarchy in self.problem.hierarchies]
        homes = {
            self._tile(at, levels[at]): arrays[access.tensor] for at, access in enumerate(self.layer.accesses)
        }
        reads, writes = interpret(self.nest(), homes, trips)
        tiles = [[self._tile(at, level + 1) for level in range(count)] for at, count in enumerate(levels)]
        return [[(reads[tile], writes[tile]) for tile in row] for row in tiles]

    def width(self, at: int, level: int) -> int:
        """The bits of an operand's elements in one of its memories."""
        is_partial = at == len(self.problem.operands) - 1 and self.mapping.reads_back[level - 1]
        return self.problem.partial_width if is_partial else self.problem.widths[at]

    def _value(self, loop: int, digits: Iterable[_Digit]) -> Affine:
        return sum(
            (affine(digit.counter) * digit.stride for digit in digits if digit.loop == loop), affine(0)
        )

    def _over(self, digits: Sequence[_Digit], known: Sequence[_Digit], body: Node) -> Node:
        """Loops over some digits, innermost first, which skip what lies past a loop's end."""
        for place, digit in enumerate(digits):
            value = self._value(digit.loop, [*digits[place:], *known])
            body = when(build.within(value, self.layer.extents[digit.loop]), body)
            body = For(digit.counter, body, binding=Binding.SERIAL if digit.axis is None else Binding.PE)
        return body

    def _instances(self, at: int, level: int) -> list[_Digit]:
        served = self.problem.served(self.problem.hierarchies[at][level - 1] if level else None)
        return [digit for digit in self._spatial if digit.axis is not None and not served[digit.axis]]

    def _tile(self, at: int, level: int) -> Tensor:
        tensor, instances = self.layer.accesses[at].tensor, self._instances(at, level)
        shape = (*(digit.counter.extent for digit in instances), *tensor.shape)
        return Tensor(f"{tensor.name}.{at}.{level}", shape, tensor.dtype)

    def _element(self, at: int, level: int, subscripts: Sequence[Affine]) -> Load:
        instance = [affine(digit.counter) for digit in self._instances(at, level)]
        return Load(self._tile(at, level), (*instance, *subscripts))

    def _subscripts(self, at: int, values: Dict) -> list[Affine]:
        return [to_affine(substitute(subscript, values)) for subscript in self.layer.accesses[at].subscripts]

    def _scratchpad(self, at: int, level: int) -> Scratchpad:
        problem, is_result = self.problem, at == len(self.problem.operands) - 1
        start = self.layer.identity if is_result else None
        axes = len(self._instances(at, level))
        if level == 0:
            return Scratchpad(f"latch{at}", 1, 1, axes, start)
        memory = problem.hierarchies[at][level - 1]
        room = dict(problem.room)[memory] // (1 + memory.is_double_buffered)
        return Scratchpad(memory.name, room, self.width(at, level), axes, start)

    def _staged(self, at: int, level: int, body: Node) -> Node:
        """`body`, between the transfers that fill a tile from the next level and write it back."""
        layer, operand, boundary = self.layer, self.problem.operands[at], self.mapping.boundaries[at][level]
        instances, outside = self._instances(at, level), self._temporal[boundary:]
        # The instances that want the same elements share one access of the level above.
        sharing = [
            digit
            for digit in instances
            if digit.loop not in operand.loops and digit not in self._instances(at, level + 1)
        ]
        apart = [digit for digit in instances if digit not in sharing]
        inside = [digit for digit in [*self._spatial, *self._temporal[:boundary]] if digit not in instances]
        plain = [digit for digit in inside if digit.loop in operand.plain]
        values = {
            index: self._value(loop, [*plain, *apart, *outside]) for loop, index in enumerate(layer.indices)
        }
        subscripts, counters, tests = self._subscripts(at, values), list[LoopIndex](), list[Expr]()
        for window in operand.windows:
            subscripts[window.axis], sliding, test = self._window(at, window, values, inside, apart)
            counters, tests = [*counters, *sliding], [*tests, test]
        inner, outer = self._element(at, level, subscripts), self._element(at, level + 1, subscripts)
        wire = Load(Tensor("wire", (), inner.dtype), ())

        def transfer(*steps: Node) -> Node:
            node: Node = Allocate(wire.tensor, Memory.REGISTER, block(*steps))
            node = for_each(counters, when(build.all_of(tests), node))
            return self._over([*plain, *apart], outside, node)

        def to_each(step: Node) -> Node:
            return self._over(sharing, [*apart, *outside], step)

        if at < len(layer.accesses) - 1:
            body = block(transfer(Copy((wire,), (outer,)), to_each(Copy((inner,), (wire,)))), body)
        else:
            gather = assign(wire, self.layer.identity), to_each(assign(wire, inner, layer.fold))
            body = block(body, transfer(*gather, assign(outer, wire)))
            if self.mapping.reads_back[level]:
                is_first = build.all_of([build.within(affine(digit.counter), 1) for digit in sharing])
                share = to_each(assign(inner, build.where(is_first, wire, self.layer.identity)))
                body = block(transfer(assign(wire, outer), share), body)
        return Allocate(inner.tensor, self._scratchpad(at, level), body)

    def _window(
        self, at: int, window: Window, values: Dict[Index, Affine], inside: list[_Digit], apart: list[_Digit]
    ) -> tuple[Affine, list[LoopIndex], Expr]:
        """A subscript, its counters, and a test that passes once for each of its values.

        A window is the whole axis if that is no longer.
        """
        layer, subscript = self.layer, self.layer.accesses[at].subscripts[window.axis]
        indices, counters, spacings = [layer.indices[loop] for loop in window.loops], [], []
        for loop in window.loops:
            count = math.prod(digit.counter.extent for digit in inside if digit.loop == loop)
            counters.append(LoopIndex(f"{layer.loop_names[loop]}.window", min(count, layer.extents[loop])))
            spacings.append(math.prod(digit.counter.extent for digit in apart if digit.loop == loop))
        strides = [subscript.coefficient(index) * spacing for index, spacing in zip(indices, spacings)]
        if window_size([counter.extent for counter in counters], list(map(abs, strides))) >= window.size:
            whole = LoopIndex(f"axis{window.axis}", window.size)
            return affine(whole), [whole], build.TRUE

        def is_in_tile(*steps: Affine) -> Expr:
            tests = [build.within(step, counter.extent) for step, counter in zip(steps, counters)]
            for step, index, spacing in zip(steps, indices, spacings):
                tests.append(build.within(values[index] + step * spacing, index.extent))
            return build.all_of(tests)

        (first, second), common = map(affine, counters), math.gcd(*strides)
        has_twin = is_in_tile(first + strides[1] // common, second - strides[0] // common)
        position = self._subscripts(at, values)[window.axis] + first * strides[0] + second * strides[1]
        return position, counters, build.all_of([is_in_tile(first, second), build.negate(has_twin)])
