"""The WGSL for a nest's expressions at given points.

A Point gives each of the nest's indices as an Affine of the shader's own variables. So the bounds and the
alignment of every position are known, and decide which tests are needed and which loads are vectors.
"""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pmlang.backends.gpu.capabilities import Capabilities, adds_in_halves, atomic_word, held_as
from pmlang.backends.gpu.codegen import library
from pmlang.backends.gpu.codegen.arithmetic import Arithmetic
from pmlang.backends.gpu.codegen.shader import Shader, Value
from pmlang.backends.kernel.form import Kernel
from pmlang.backends.loops.nest import Memory
from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Quotient,
    Remainder,
    Tensor,
    affine,
    build,
)
from pmlang.ir.affine import ceil_div, divides, linear, ravel
from pmlang.ir.checks import reached_checks
from pmlang.ir.dtypes import BOOL, FLOAT16, INT64, DType
from pmlang.ir.expr import Atom, Clamped, SizeTerm, Symbol
from pmlang.ir.sizes import is_open, least, most
from pmlang.ir.traverse import in_order, loads

FAULT = "fault"

Point = Mapping[Index, Affine]

# An open kernel's uniform has a slice's corner, and then the values of its sizes.
FIRST_WORKGROUP, _CORNER_WORDS = "sizes[0].x", 2
# Between a register and the low bits of a word, for the types that aren't integers.
_WIDENED = {"bool": "({} != 0u)", "bfloat16": "bitcast<f32>({} << 16u)", "float16": "unpack2x16float({}).x"}
_NARROWED = {
    "bool": "u32({})",
    "bfloat16": "(bitcast<u32>({}) >> 16u)",
    "float16": "pack2x16float(vec2f({}, 0.0))",
}
_ordered = lru_cache(maxsize=4096)(in_order)
_raveled = lru_cache(maxsize=4096)(ravel)


def fault_code(check: Checked) -> int:
    """What a kernel leaves in the error word when this check fails."""
    return zlib.crc32(ascii((check.site, check.extent)).encode()) | 1


class Bindings:
    """The reads, then the writes, then the error word if the kernel has checks.

    WebGPU lets a writable buffer have one binding, so what is updated in place is read through that.
    """

    def __init__(self, kernel: Kernel, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._aliases = dict(kernel.aliases)
        reads = [tensor for tensor in kernel.reads if tensor not in self._aliases]
        self._names = {tensor: f"in{number}" for number, tensor in enumerate(reads)}
        self._names |= {tensor: f"out{number}" for number, tensor in enumerate(kernel.writes)}
        self._uses: dict[Tensor, set[str]] = defaultdict(set)
        self._atomics: dict[Tensor, str] = {}

    def element(self, tensor: Tensor, position: object) -> str:
        tensor = self._aliases.get(tensor, tensor)
        self._uses[tensor].add("element")
        return f"{self._names[tensor]}[{position}]"

    def vector(self, tensor: Tensor, position: object) -> str:
        tensor = self._aliases.get(tensor, tensor)
        self._uses[tensor].add("vector")
        return f"{self._names[tensor]}x4[{position}]"

    def atomics(self, tensor: Tensor, word: str) -> str:
        self._atomics[tensor] = word
        return self._names[tensor]

    def declare(self, body: str, has_checks: bool) -> tuple[list[str], str]:
        """The declarations, and the body with single elements of vector buffers spelled out."""
        lines = []
        for tensor, name in self._names.items():
            element = self._capabilities.element(tensor.dtype)
            access = "read" if name.startswith("in") else "read_write"
            if "vector" in self._uses[tensor]:
                if "element" in self._uses[tensor]:
                    body = re.sub(rf"\b{name}\[([^]]+)\]", rf"{name}x4[\1 >> 2u][\1 & 3u]", body)
                name, element = f"{name}x4", f"vec4<{element}>"
            elif tensor in self._atomics:
                element = f"atomic<{self._atomics[tensor]}>"
            lines.append(f"var<storage, {access}> {name}: array<{element}>;")
        if has_checks:
            lines.append(f"var<storage, read_write> {FAULT}: atomic<u32>;")
        return [f"@group(0) @binding({number}) {line}" for number, line in enumerate(lines)], body


_WORD: DType = np.dtype("uint32")


@lru_cache(maxsize=4096)
def _tensors(expr: Expr) -> tuple[Tensor, ...]:
    return tuple(dict.fromkeys(load.tensor for load in loads(expr)))


class Array(NamedTuple):
    """A tensor in a workgroup's or a thread's memory, whose elements have the types of registers."""

    name: str
    element: str
    is_vector: bool
    atomic: str | None  # the type of its words, if they are atomics


class Emitter:
    """`written` are the arguments that the nest stores to."""

    def __init__(self, kernel: Kernel, capabilities: Capabilities, written: Iterable[Tensor]) -> None:
        self.kernel, self.capabilities = kernel, capabilities
        self.shader = Shader()
        self.math = Arithmetic(self.shader, capabilities)
        self.bindings = Bindings(kernel, capabilities)
        self.registers: dict[Tensor, dict[int, Value]] = {}
        self.arrays: dict[Tensor, Array] = {}
        self.declarations: dict[str, str] = {}
        self.conditional_level = 0  # of the innermost block that may not run, where faults are reported
        self.without_vectors = frozenset[Tensor]()  # arguments of which threads may write single elements
        self.sizes: dict[int, Value] = {}  # the open ones that it reads
        self._variables: dict[Atom, Value] = {}
        self._versions = dict.fromkeys(written, 0)  # of the tensors that change

    def changed(self, tensors: Iterable[Tensor]) -> None:
        """What was loaded from them no longer holds."""
        for tensor in tensors:
            self._versions[tensor] = self._versions.get(tensor, 0) + 1

    def declare(self, tensor: Tensor, memory: Memory, fold: str | None) -> None:
        """An array whose last axis is 4 holds vectors. One that threads `fold` into holds atomics."""
        is_shared = memory is Memory.WORKGROUP
        word = atomic_word(self.capabilities, tensor.dtype, fold, False) if fold and is_shared else None
        register = self.capabilities.register(tensor.dtype)
        element = held_as(register)
        name, is_vector = (
            re.sub(r"\W", "_", tensor.name),
            tensor.shape[1:][-1:] == (4,) and not word and register != "pair",
        )
        kind = f"atomic<{word}>" if word else f"vec4<{element}>" if is_vector else element
        count = (
            tensor.size // 4
            if is_vector
            else tensor.size * (1 + bool(word and adds_in_halves(tensor.dtype, fold)))
        )
        self.arrays[tensor] = Array(name, element, is_vector, word)
        self.declarations[name] = (
            f"var<{'workgroup' if is_shared else 'private'}> {name}: array<{kind}, {count}>;"
        )
        self.changed([tensor])

    def source(self, threads: int) -> str:
        declarations, body = self.bindings.declare(self.shader.text(), bool(self.kernel.checks))
        declarations += self.declarations.values()
        if FIRST_WORKGROUP in body:
            count = ceil_div(_CORNER_WORDS + len(self.sizes), 4)
            declarations.append(f"@group(1) @binding(0) var<uniform> sizes: array<vec4u, {count}>;")
        functions = [library.functions()[name] for name in library.needed_by(body)]
        uses_half = "f16" in "".join([*declarations, body])
        header = (
            f"@compute @workgroup_size({threads})\n"
            "fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {"
        )
        if functions:  # no dispatch has a third axis, but the driver's compiler can't know that
            declarations.append("var<private> hidden_zero: u32;")
            body = f"  hidden_zero = group.z;\n{body}"
        return "\n".join([*["enable f16;"] * uses_half, *declarations, *functions, header, body, "}\n"])

    # Positions

    def size(self, size: int) -> Value:
        """A number or an open size, modulo 2**32."""
        if not is_open(size):
            return Value(f"{size % 2**32}u", "u32")
        if size not in self.sizes:
            vector, component = divmod(_CORNER_WORDS + len(self.sizes), 4)
            self.sizes[size] = self.shader.let(f"sizes[{vector}].{'xyzw'[component]}", "u32", [])
        return self.sizes[size]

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
        if position.is_within(extent):
            return position
        if not is_open(extent) and (not position.terms or extent <= 1):
            return affine(max(extent - 1, 0))
        word = self.word(position)
        return self.variable(self.shader.let(f"min({word}, {self.size(extent - 1)})", "u32", [word]), extent)

    def place(self, access: Load, point: Point) -> Affine:
        """An element's position in its tensor."""
        subscripts, shape = access.subscripts, access.tensor.shape
        return self.position(subscripts[0] if len(shape) == 1 else _raveled(subscripts, shape), point)

    def slot(self, access: Load, point: Point) -> int:
        """That of a register."""
        subscripts, shape = access.subscripts, access.tensor.shape
        position = _raveled(subscripts, shape)
        parts = [
            point[atom] if isinstance(atom, Index) else self.position(affine(atom), point)
            for atom, _ in position.terms
        ]
        assert not any(part.terms for part in parts), f"{access} isn't constant once loops are written out"
        return position.offset + sum(part.offset * by for part, (_, by) in zip(parts, position.terms))

    def position(self, subscript: Affine, point: Point) -> Affine:
        """An Affine of the nest's indices, as one of the shader's variables. It reports no fault."""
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
                case Clamped(position, limit):
                    part = self.bounded(self.position(position, point), limit + 1)
                case SizeTerm():
                    part = affine(atom.size)
                case _:
                    part = self.variable(self.unchecked(atom, point), atom.high + 1)
            if is_open(by):
                part, by = part * by, 1
            terms += part.terms if by == 1 else [(inner, scale * by) for inner, scale in part.terms]
            offset += part.offset * by
        return linear(terms, offset)

    def word(self, position: Affine) -> Value:
        """A position modulo 2**32. Its terms are added outermost first, so that inner loops add few."""
        if position in self.shader.known:
            return self.shader.known[position]
        let, offset = self.shader.let, position.offset
        total = self.size(offset)
        terms = sorted(
            ((self._atom(atom), by) for atom, by in position.terms), key=lambda term: term[0].level
        )
        for number, (value, by) in enumerate(terms):
            term = value.text if abs(by) == 1 else f"{value} * {self.size(abs(by))}"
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
            return self.size(atom.size) if isinstance(atom, SizeTerm) else self._variables[atom]
        divisor, is_quotient = atom.divisor, isinstance(atom, Quotient)
        turns = max(-least(atom.dividend.low // divisor), 0)  # that make the dividend positive
        dividend = atom.dividend + turns * divisor
        if dividend.high >= 2**32 or divisor >= 2**32:
            return self.math.cast(self._long_atom(atom), INT64, _WORD)
        word = self.word(dividend)
        if is_open(divisor) or divisor & (divisor - 1):
            text = f"{word} {'/' if is_quotient else '%'} {self.size(divisor)}"
        else:
            text = f"{word} >> {divisor.bit_length() - 1}u" if is_quotient else f"{word} & {divisor - 1}u"
        return self.shader.let(f"({text}) - {turns}u" if turns and is_quotient else text, "u32", [word])

    def _long_size(self, size: int) -> Value:
        return self.integer(affine(size if -(2**31) <= size < 2**31 else int(size)))

    def _long_atom(self, atom: Atom) -> Value:
        if isinstance(atom, SizeTerm):
            return self._long_size(atom.size)
        if not isinstance(atom, Quotient | Remainder):
            return self.math.cast(self._variables[atom], _WORD, INT64)
        op = "floordiv" if isinstance(atom, Quotient) else "mod"
        return self.math.apply(op, INT64, self.integer(atom.dividend), self._long_size(atom.divisor))

    def integer(self, position: Affine) -> Value:
        """A position as an int64."""
        total = self.math.constant(position.offset, INT64)
        if position.terms and position.low >= -(2**31) and position.high < 2**31:
            word = self.word(position)
            span = max(least(position.low), -(2**31)), min(most(position.high), 2**31 - 1)
            return self.shader.let(f"i32({word})", "i32", [word])._replace(span=span)
        for atom, by in position.terms:
            term = self.math.apply("mul", INT64, self._long_atom(atom), self._long_size(by))
            total = self.math.apply("add", INT64, total, term)
        return total

    # Values

    def value(self, expr: Expr, point: Point, guard: Expr = build.TRUE) -> Value:
        """Both branches of a `where` are computed. A check fails only where `guard` holds."""
        value = self.unchecked(expr, point)
        self.report_faults(expr, point, guard)
        return value

    def report_faults(self, expr: Expr, point: Point, guard: Expr) -> None:
        for check, condition in reached_checks(expr, guard).items() if expr.can_fail else ():
            is_reached = self.unchecked(condition, point)
            if is_reached.const is build.FALSE:
                continue
            is_outside = self.math.apply("logical_not", BOOL, self._tested(check, point)[1])
            fails = self.math.apply("and_", BOOL, is_reached, is_outside)
            line = f"if ({fails}) {{ atomicStore(&{FAULT}, {fault_code(check)}u); }}"
            if line not in self.shader.known:
                level = max(fails.level, self.conditional_level)
                self.shader.line(self.shader.remember(line, line, level), level)

    def unchecked(self, expr: Expr, point: Point) -> Value:
        """Without reporting its faults."""
        if isinstance(expr, Const):
            return self.math.literal(expr)
        if isinstance(expr, Load) and expr.tensor in self.registers:
            return self.registers[expr.tensor][self.slot(expr, point)]
        versions = [self._versions.get(tensor) for tensor in _tensors(expr)]
        key = expr, *[point[index] for index in _ordered(expr.indices)], *versions
        if key not in self.shader.known:
            value = self._compute(expr, point)
            self.shader.remember(key, value, value.level)
        return self.shader.known[key]

    def _compute(self, expr: Expr, point: Point) -> Value:
        match expr:
            case Load(tensor):
                return self._load(tensor, self.place(expr, point))
            case Apply("where", (test, chosen, other)):
                condition = self.unchecked(test, point)
                if condition.const is not None:
                    return self.unchecked(chosen if condition.const.value else other, point)
                return self.math.select(
                    condition, self.unchecked(chosen, point), self.unchecked(other, point)
                )
            case Apply("cast", (operand,), dtype):
                return self.math.cast(self.unchecked(operand, point), operand.dtype, dtype)
            case Apply(op, operands):
                if (decided := self._decided(expr, point)) is not None:
                    return decided
                values = [self.unchecked(operand, point) for operand in operands]
                return self.math.apply(op, operands[0].dtype, *values)
            case Symbol(load):
                return self.math.cast(self.unchecked(load, point), load.dtype, _WORD)
            case Affine():
                return self.integer(self.position(expr, point))
        assert isinstance(expr, Checked), expr
        word, inside = self._tested(expr, point)
        return self.shader.let(f"select(0u, {word}, {inside})", "u32", [word, inside])

    def _decided(self, test: Apply, point: Point) -> Value | None:
        """A comparison of positions that their bounds settle."""
        if test.dtype != BOOL or not all(build.as_affine(operand) for operand in test.operands):
            return None
        sides = [
            self.position(operand, point) if isinstance(operand, Affine) else operand
            for operand in test.operands
        ]
        outcome = build.index_arithmetic(test.op, sides)
        return self.math.literal(outcome) if isinstance(outcome, Const) else None

    def _tested(self, check: Checked, point: Point) -> tuple[Value, Value]:
        """A subscript's low word, and whether the subscript is in range."""
        math, dtype, position = self.math, check.value.dtype, self.unchecked(check.value, point)
        word = math.cast(position, dtype, _WORD)
        inside = math.apply("lt", _WORD, word, self.unchecked(build.count(check.extent, _WORD), {}))
        if dtype.itemsize == 8 and position.span is None:
            is_whole = math.apply("eq", dtype, math.cast(word, _WORD, dtype), position)
            inside = math.apply("and_", BOOL, inside, is_whole)
        return word, inside

    # Memory. Where values share a word, the word is the element.

    def per_word(self, tensor: Tensor) -> int:
        return 1 if tensor in self.arrays else self.capabilities.per_word(tensor.dtype)

    def subscript(self, tensor: Tensor, position: Affine, unit: int = 1) -> Value:
        """The position of an element, or of a vector of `unit` elements, clamped to its array."""
        count = tensor.size if tensor in self.arrays else self.capabilities.elements(tensor)
        return self.word(self.bounded(position, count // unit))

    def shift(self, tensor: Tensor, position: Affine) -> Value:
        """The first bit of a value in its word."""
        return self.word(position % self.per_word(tensor) * (8 * tensor.dtype.itemsize))

    def element(self, tensor: Tensor, position: Affine) -> tuple[str, list[Value]]:
        """The text of an element in memory, and the values in it."""
        if (array := self.arrays.get(tensor)) is None:
            word = self.subscript(tensor, position)
            return self.bindings.element(tensor, word), [word]
        position = self.bounded(position, tensor.size)
        words = list(map(self.word, (position // 4, position % 4) if array.is_vector else (position,)))
        return array.name + "".join(f"[{word}]" for word in words), words

    def vector(self, tensor: Tensor, group: Affine) -> tuple[str, list[Value]]:
        """The same for four elements."""
        word, array = self.subscript(tensor, group, 4), self.arrays.get(tensor)
        return (f"{array.name}[{word}]" if array else self.bindings.vector(tensor, word)), [word]

    def has_vectors(self, tensor: Tensor) -> bool:
        array = self.arrays.get(tensor)
        is_pair = self.capabilities.register(tensor.dtype) == "pair"
        return array.is_vector if array else not is_pair and tensor not in self.without_vectors

    def _load(self, tensor: Tensor, position: Affine) -> Value:
        register, count = self.capabilities.register(tensor.dtype), self.per_word(tensor)
        element = self._read(tensor, position // count, register)
        shifts = [self.shift(tensor, position)] if count > 1 else []
        text = self.decoded(tensor, element, *shifts)
        return element if text == element.text else self.shader.let(text, register, [element, *shifts])

    def decoded(self, tensor: Tensor, element: object, shift: Value | None = None) -> str:
        """A value in its register, from the element that holds it."""
        dtype = tensor.dtype
        if shift is not None:
            word = f"bitcast<i32>({element})" if dtype.kind == "i" else element
            element = f"extractBits({word}, {shift}, {8 * dtype.itemsize}u)"
            return _WIDENED.get(dtype.name, "{}").format(element)
        is_half = dtype == FLOAT16 and tensor not in self.arrays
        return f"({element} != 0u)" if dtype == BOOL else f"f32({element})" if is_half else str(element)

    def encoded(self, tensor: Tensor, value: object) -> str:
        """A register's value as an element, or as the low bits of a word."""
        dtype = tensor.dtype
        if self.per_word(tensor) > 1:
            return _NARROWED.get(dtype.name, "bitcast<u32>({})").format(value)
        is_half = dtype == FLOAT16 and tensor not in self.arrays
        return f"u32({value})" if dtype == BOOL else f"f16({value})" if is_half else str(value)

    def _read(self, tensor: Tensor, position: Affine, register: str) -> Value:
        shader, array = self.shader, self.arrays.get(tensor) or self._as_atomics(tensor)
        is_vector = is_aligned(position) and self.has_vectors(tensor) and not (array and array.atomic)
        if array and array.atomic:
            words = [self.subscript(tensor, position)]
            text = self._atomic_load(array, tensor, words[0])
        else:
            text, words = self.vector(tensor, position // 4) if is_vector else self.element(tensor, position)
        if tensor not in self._versions:
            value = shader.let(text, register, words)
        else:  # it changes, so it is read here and now
            if (key := (text, self._versions[tensor])) not in shader.known:
                shader.remember(key, shader.fresh(text, register), shader.level)
            value = shader.known[key]
        return value._replace(text=f"{value}.{'xyzw'[position.offset % 4]}") if is_vector else value

    def _as_atomics(self, tensor: Tensor) -> Array | None:
        """How to read a tensor that is updated in place, if several threads may write one element."""
        target = dict(self.kernel.aliases).get(tensor, tensor)
        if self.per_word(tensor) > 1 and target in self.kernel.writes:
            return Array(self.bindings.atomics(target, "u32"), "u32", False, "u32")
        for store in self.kernel.stores:
            if store.target.tensor is target and store.collides and store.combine:
                word = atomic_word(self.capabilities, tensor.dtype, store.combine, in_storage=True)
                element = self.capabilities.element(tensor.dtype)
                return Array(self.bindings.atomics(store.target.tensor, word), element, False, word)
        return None

    def _atomic_load(self, array: Array, tensor: Tensor, at: Value) -> str:
        if tensor.dtype.itemsize < 8 or array.atomic != "u32":
            return f"bitcast<{array.element}>(atomicLoad(&{array.name}[{at}]))"
        low, high = (f"atomicLoad(&{array.name}[2u * {at} + {half}u])" for half in range(2))
        if array.element == "vec2u":
            return f"vec2u({low}, {high})"
        return f"{array.element}(u64({low}) | (u64({high}) << 32u))"


def is_aligned(position: Affine, count: int = 4) -> bool:
    """Whether its place in a group of `count` is known."""
    return all(divides(count, by) for _, by in position.terms)
