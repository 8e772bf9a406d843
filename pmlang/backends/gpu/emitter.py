"""The WGSL for a kernel's expressions at given points.

A Point gives each of the kernel's indices as an Affine of the shader's own variables. So the bounds and the
alignment of every position are known, and decide which tests are needed and which loads are vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from pmlang.backends.gpu import library
from pmlang.backends.gpu.arithmetic import Arithmetic
from pmlang.backends.gpu.bindings import FAULT, Bindings, fault_code
from pmlang.backends.gpu.capabilities import Capabilities, padded
from pmlang.backends.gpu.shader import Shader, Value
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Quotient,
    Reduce,
    Remainder,
    Tensor,
    affine,
    build,
)
from pmlang.ir.affine import linear
from pmlang.ir.checks import reached_checks
from pmlang.ir.dtypes import BOOL, FLOAT16, INT32, INT64, DType, holds
from pmlang.ir.expr import Atom
from pmlang.ir.traverse import in_order

Point = Mapping[Index, Affine]

_WORD: DType = np.dtype("uint32")
_ordered = lru_cache(maxsize=4096)(in_order)


class Emitter:
    """`serial` computes a reduction that a template has not computed ahead."""

    def __init__(
        self, kernel: Kernel, capabilities: Capabilities, serial: Callable[[Emitter, Reduce, Point], Value]
    ) -> None:
        self.kernel, self.capabilities, self._serial = kernel, capabilities, serial
        self.shader = Shader()
        self.math = Arithmetic(self.shader, capabilities)
        self.bindings = Bindings(kernel, capabilities)
        self.readers: dict[Tensor, Callable[[Affine], Value]] = {}  # for tensors in workgroup memory
        self.workgroup_memory: dict[str, str] = {}  # the type of each variable
        self._variables: dict[Atom, Value] = {}
        # The variables that unravelling makes last as long as the position's own.
        self._points: dict[tuple[Affine, tuple[Index, ...]], dict[Index, Affine]] = {}

    def source(self, threads: int) -> str:
        declarations, body = self.bindings.declare(self.shader.text(), bool(self.kernel.checks))
        declarations += [f"var<workgroup> {name}: {kind};" for name, kind in self.workgroup_memory.items()]
        functions = [library.functions()[name] for name in library.needed_by(body)]
        uses_half = any(each.dtype == FLOAT16 for each in self.kernel.parts)
        header = (
            f"@compute @workgroup_size({threads})\n"
            "fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {"
        )
        if functions:  # no dispatch has a third axis, but the driver's compiler can't know that
            declarations.append("var<private> hidden_zero: u32;")
            body = f"  hidden_zero = group.z;\n{body}"
        return "\n".join([*["enable f16;"] * uses_half, *declarations, *functions, header, body, "}\n"])

    # Positions

    def variable(self, value: Value, extent: int) -> Affine:
        """A u32 that lies below `extent`, as a term for index arithmetic."""
        key = ("variable", value.text, extent)
        if key not in self.shader.known:
            index = Index(-1 - len(self._variables), extent)
            self._variables[index] = value
            self.shader.remember(key, affine(index), value.level)
        return self.shader.known[key]

    def bounded(self, position: Affine, extent: int) -> Affine:
        """A position, or the last one below `extent` if it is out of range."""
        if position.low >= 0 and position.high < extent:
            return position
        if not position.terms or extent <= 1:
            return affine(max(extent - 1, 0))
        word = self.word(position)
        return self.variable(self.shader.let(f"min({word}, {extent - 1}u)", "u32", [word]), extent)

    def below(self, position: Affine, extent: int) -> Value | None:
        """Whether a position that isn't negative is in range; None if it always is."""
        if position.high < extent:
            return None
        if position.low >= extent:
            return self.math.literal(build.FALSE)
        word = self.word(position)
        return self.shader.let(f"{word} < {extent}u", "bool", [word])

    def unravel(self, position: Affine, extents: Sequence[int]) -> list[Affine]:
        """Subscripts whose sum by strides is seen to keep the position's alignment."""
        subscripts = []
        for axis in range(len(extents) - 1):
            stride = math.prod(extents[axis + 1 :])
            subscripts.append(position // stride)
            position %= stride
            if axis < len(extents) - 2:
                position = self._opaque(position)
        return [*subscripts, position][: len(extents)]

    def point(self, indices: Sequence[Index], position: Affine) -> dict[Index, Affine]:
        if (key := (position, tuple(indices))) not in self._points:
            self._points[key] = dict(
                zip(indices, self.unravel(position, [index.extent for index in indices]))
            )
        return dict(self._points[key])

    def _opaque(self, position: Affine) -> Affine:
        """With each remainder as a plain variable, which later divisions won't see through."""
        result = affine(position.offset)
        for atom, by in position.terms:
            is_remainder = isinstance(atom, Remainder)
            result += (self.variable(self._atom(atom), atom.high + 1) if is_remainder else affine(atom)) * by
        return result

    def position(self, subscript: Affine, point: Point) -> Affine:
        """An Affine of the kernel's indices, as one of the shader's variables. It reports no fault."""
        terms: list[tuple[Atom, int]] = []
        offset = subscript.offset
        for atom, by in subscript.terms:
            match atom:
                case Index():
                    part = point[atom]
                case Quotient(dividend, divisor):
                    part = self.position(dividend, point) // divisor
                case Remainder(dividend, divisor):
                    part = self.position(dividend, point) % divisor
                case _:
                    part = self.variable(self._value(atom, point), atom.high + 1)
            terms += part.terms if by == 1 else [(own, scale * by) for own, scale in part.terms]
            offset += part.offset * by
        return linear(terms, offset)

    def word(self, position: Affine) -> Value:
        """A position modulo 2**32. Its terms are added outermost first, so that inner loops add few."""
        if position in self.shader.known:
            return self.shader.known[position]
        let, offset = self.shader.let, position.offset
        total = Value(f"{offset % 2**32}u", "u32")
        terms = sorted(
            ((self._atom(atom), by) for atom, by in position.terms), key=lambda term: term[0].level
        )
        for number, (value, by) in enumerate(terms):
            term = value.text if abs(by) == 1 else f"{value} * {abs(by) % 2**32}u"
            if number:
                total = let(f"{total} {'-' if by < 0 else '+'} {term}", "u32", [total, value])
            else:
                total = value if by == 1 else let(f"0u - {term}" if by < 0 else term, "u32", [value])
        if terms and offset:
            # Left unnamed, it stays beside its use, where it becomes part of an address.
            total = total._replace(text=f"({total} {'-' if offset < 0 else '+'} {abs(offset) % 2**32}u)")
        return self.shader.remember(position, total, total.level)

    def _atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Quotient | Remainder):
            return self._variables[atom]
        divisor, is_quotient = atom.divisor, isinstance(atom, Quotient)
        turns = max(-(atom.dividend.low // divisor), 0)  # that make the dividend positive
        dividend = atom.dividend + turns * divisor
        if max(dividend.high, divisor) >= 2**32:
            return self.math.cast(self._long_atom(atom), INT64, _WORD)
        word = self.word(dividend)
        if divisor & (divisor - 1):
            text = f"{word} {'/' if is_quotient else '%'} {divisor}u"
        else:
            text = f"{word} >> {divisor.bit_length() - 1}u" if is_quotient else f"{word} & {divisor - 1}u"
        return self.shader.let(f"({text}) - {turns}u" if turns and is_quotient else text, "u32", [word])

    def _long_atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Quotient | Remainder):
            return self.math.cast(self._variables[atom], _WORD, INT64)
        op = "floordiv" if isinstance(atom, Quotient) else "mod"
        return self.math.apply(
            op, INT64, self.integer(atom.dividend), self.math.constant(atom.divisor, INT64)
        )

    def integer(self, position: Affine) -> Value:
        """A position as an int64."""
        total = self.math.constant(position.offset, INT64)
        if position.terms and holds(INT32, position.low, position.high):
            word = self.word(position)
            return self.shader.let(f"i32({word})", "i32", [word])._replace(span=(position.low, position.high))
        for atom, by in position.terms:
            term = self.math.apply("mul", INT64, self._long_atom(atom), self.math.constant(by, INT64))
            total = self.math.apply("add", INT64, total, term)
        return total

    # Values

    def key(self, expr: Expr, point: Point) -> Hashable:
        return expr, *[point[index] for index in _ordered(expr.indices)]

    def give(self, expr: Expr, point: Point, value: Value) -> None:
        """Say what an expression is at a point, until the value's block ends."""
        self.shader.remember(self.key(expr, point), value, value.level)

    def value(self, expr: Expr, point: Point, guard: Expr = build.TRUE) -> Value:
        """Both branches of a `where` are computed. A check fails only where `guard` holds."""
        value = self._value(expr, point)
        self.report_faults(expr, point, guard)
        return value

    def report_faults(self, expr: Expr, point: Point, guard: Expr) -> None:
        for check, condition in reached_checks(expr, guard).items() if expr.can_fail else ():
            is_reached = self._value(condition, point)
            if is_reached.const is build.FALSE:
                continue
            is_outside = self.math.apply("logical_not", BOOL, self._tested(check, point)[1])
            fails = self.math.apply("and_", BOOL, is_reached, is_outside)
            line = f"if ({fails}) {{ atomicStore(&{FAULT}, {fault_code(check)}u); }}"
            if line not in self.shader.known:
                self.shader.line(self.shader.remember(line, line, fails.level), fails.level)

    def _value(self, expr: Expr, point: Point) -> Value:
        if isinstance(expr, Const):
            return self.math.literal(expr)
        if (key := self.key(expr, point)) not in self.shader.known:
            value = self._compute(expr, point)
            self.shader.remember(key, value, value.level)
        return self.shader.known[key]

    def _compute(self, expr: Expr, point: Point) -> Value:
        match expr:
            case Load(tensor, (subscript,)):
                return self._load(tensor, self.position(subscript, point))
            case Apply("where", (test, chosen, other)):
                condition = self._value(test, point)
                if condition.const is not None:
                    return self._value(chosen if condition.const.value else other, point)
                return self.math.select(condition, self._value(chosen, point), self._value(other, point))
            case Apply("cast", (operand,), dtype):
                return self.math.cast(self._value(operand, point), operand.dtype, dtype)
            case Apply(op, operands):
                if (decided := self._decided(expr, point)) is not None:
                    return decided
                values = [self._value(each, point) for each in operands]
                return self.math.apply(op, operands[0].dtype, *values)
            case Affine():
                return self.integer(self.position(expr, point))
            case Reduce():
                return self._serial(self, expr, point)
        assert isinstance(expr, Checked), expr
        word, inside = self._tested(expr, point)
        return self.shader.let(f"select(0u, {word}, {inside})", "u32", [word, inside])

    def _decided(self, test: Apply, point: Point) -> Value | None:
        """A comparison of positions that their bounds settle."""
        if test.dtype != BOOL or not all(build.as_affine(each) for each in test.operands):
            return None
        sides = [self.position(each, point) if isinstance(each, Affine) else each for each in test.operands]
        outcome = build.index_arithmetic(test.op, sides)
        return self.math.literal(outcome) if isinstance(outcome, Const) else None

    def _tested(self, check: Checked, point: Point) -> tuple[Value, Value]:
        """A subscript's low word, and whether the subscript is in range."""
        math, dtype, position = self.math, check.value.dtype, self._value(check.value, point)
        word = math.cast(position, dtype, _WORD)
        inside = math.apply("lt", _WORD, word, math.constant(check.extent, _WORD))
        if dtype.itemsize == 8 and position.span is None:
            is_whole = math.apply("eq", dtype, math.cast(word, _WORD, dtype), position)
            inside = math.apply("and_", BOOL, inside, is_whole)
        return word, inside

    def _load(self, tensor: Tensor, position: Affine) -> Value:
        if tensor in self.readers:
            return self.readers[tensor](position)
        let, register = self.shader.let, self.capabilities.register(tensor.dtype)
        if is_aligned(position) and register != "pair":
            group = self.word(self.bounded(position // 4, padded(tensor.size) // 4))
            vector = let(self.bindings.vector(tensor, group), "vec4", [group])
            value = Value(f"{vector}.{'xyzw'[position.offset % 4]}", register, vector.level)
        else:
            word = self.word(self.bounded(position, padded(tensor.size)))
            value = let(self.bindings.element(tensor, word), register, [word])
        if tensor.dtype == BOOL:
            return let(f"{value} != 0u", register, [value])
        return let(f"f32({value})", register, [value]) if tensor.dtype == FLOAT16 else value


def is_aligned(position: Affine) -> bool:
    """Whether its place in a group of four is known."""
    return all(by % 4 == 0 for _, by in position.terms)
