"""The spelling of each primitive and cast in WGSL, such that operations happen as written.

Shader compilers treat floats as real numbers: they cancel, reassociate, distribute and undo functions, and
WGSL can't forbid it. But they can't see through a value whose bits were combined with a zero that is known
only at run time. Hiding an operand so costs one integer instruction, and is left out where it can't matter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.codegen.library import functions
from pmlang.backends.gpu.codegen.shader import Shader, Value
from pmlang.ir import Const, build
from pmlang.ir.dtypes import BOOL, FLOAT16, INT32, INT64, DType, Scalar, holds, is_float, is_half
from pmlang.ir.primitives import COMPARISONS, PRIMITIVES

Span = tuple[int, int]

# A function of library.wgsl named for the primitive and the type comes first; then these, by the type's
# first letter; then the common spellings.
_COMMON = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "truediv": "{0} / {1}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "abs": "abs({0})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "floor": "{0}",
    "ceil": "{0}",
    "round": "{0}",
    "and_": "{0} & {1}",
    "or_": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "invert": "~{0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "eq": "{0} == {1}",
    "ne": "!({0} == {1})",
    "isnan": "false",
    "logical_not": "{0} == 0",
    "sqrt": "sqrt({0})",
    "rsqrt": "inverseSqrt({0})",
}
_SPECIAL = {
    "f": {"floor": "floor({0})", "ceil": "ceil({0})"},
    "u": {"abs": "{0}", "neg": "~{0} + 1", "truncdiv": "floordiv_{T}({0}, {1})", "fmod": "mod_{T}({0}, {1})"},
    "b": {
        "abs": "{0}",
        "min": "{0} & {1}",
        "max": "{0} | {1}",
        "add": "{0} | {1}",
        "mul": "{0} & {1}",
        "xor": "{0} != {1}",
        "invert": "!{0}",
        "logical_not": "!{0}",
        "lt": "!{0} & {1}",
        "le": "!{0} | {1}",
        "gt": "{0} & !{1}",
        "ge": "{0} | !{1}",
    },
    "p": {
        "neg": "sub_pair(vec2u(), {0})",
        "square": "mul_pair({0}, {0})",
        "abs": "select({0}, sub_pair(vec2u(), {0}), i32({0}.y) < 0)",
        "min": "select({1}, {0}, lt_pair({0}, {1}))",
        "max": "select({0}, {1}, lt_pair({0}, {1}))",
        "le": "!lt_pair({1}, {0})",
        "gt": "lt_pair({1}, {0})",
        "ge": "!lt_pair({0}, {1})",
        "eq": "all({0} == {1})",
        "ne": "any({0} != {1})",
        "logical_not": "all({0} == vec2u())",
    },
}
_POWERS = {
    1.0: "{0}",
    2.0: "{0} * {0}",
    3.0: "{0} * {0} * {0}",
    4.0: "({0} * {0}) * ({0} * {0})",
    -1.0: "1.0 / {0}",
    -2.0: "1.0 / ({0} * {0})",
    0.5: "sqrt({0})",
    1.5: "{0} * sqrt({0})",
    -0.5: "inverseSqrt({0})",
    -1.5: "inverseSqrt({0}) * inverseSqrt({0}) * inverseSqrt({0})",
}

_SUMS = frozenset({"add", "sub"})
_SHIFTED = "add a constant"  # which a compiler would distribute a constant factor over
_CHOSEN, _CONVERTED = "choose among loads", "convert an integer"
_BASES = _SUMS | {_SHIFTED}
# For each operation, the origins of the operands that it may be seen to have.
_HARMLESS = {
    "mul": _SUMS | {"abs", "exp", _CHOSEN, _CONVERTED},
    "square": _BASES | {"abs"},
    "exp": _SUMS,
    **dict.fromkeys(("sqrt", "rsqrt", "pow"), _BASES),
}
_NEVER_ROUND = frozenset({"abs", "neg", "min", "max", "isnan"})
_SELF_CANCELLING = frozenset({"sub", "truediv", "lt", "le", "gt", "ge", "eq", "ne"})


def _corners(op: str) -> Callable[..., Span]:
    def span(a: Span, b: Span) -> Span:
        values = [int(PRIMITIVES[op].compute(x, y)) for x in a for y in b]
        return min(values), max(values)

    return span


def _reach(*spans: Span) -> Span:
    size = max(max(-low, high) for low, high in spans)
    return 0 if min(low for low, _ in spans) >= 0 else -size, size


def _bitwise(a: Span, b: Span) -> Span:
    size = 1 << _reach(a, b)[1].bit_length()
    return 0 if min(a[0], b[0]) >= 0 else -size, size - 1


# The bounds of a result, given those of its operands. They keep index arithmetic in 32 bits.
_SPANS: dict[str, Callable[..., Span]] = {
    **{op: _corners(op) for op in ("add", "sub", "mul", "min", "max")},
    **dict.fromkeys(("floordiv", "truncdiv", "mod", "fmod", "rshift", "sign"), _reach),
    **dict.fromkeys(("and_", "or_", "xor"), _bitwise),
    "neg": lambda a: (-a[1], -a[0]),
    "invert": lambda a: (~a[1], ~a[0]),
    "abs": lambda a: (0, _reach(a)[1]),
    "square": lambda a: (0, _reach(a)[1] ** 2),
    "lshift": lambda a, b: _corners("mul")(a, (0, 1 << min(max(b[1], 0), 31))) if b[1] < 31 else (0, 2**63),
    "pow": lambda a, b: (-(size := max(_reach(a)[1], 1) ** min(max(b[1], 0), 64)), size),
}


class Arithmetic:
    def __init__(self, shader: Shader, capabilities: Capabilities) -> None:
        self.shader, self.capabilities = shader, capabilities
        self._assumes_numbers = False

    @contextmanager
    def assuming_numbers(self, assumes: bool = True) -> Iterator[None]:
        """Meanwhile, min and max don't test their operands for NaN."""
        self._assumes_numbers = assumes
        yield
        self._assumes_numbers = False

    def literal(self, const: Const) -> Value:
        if const.dtype == INT64 and holds(INT32, const.value, const.value):
            return Value(_number(const.value, "i32"), "i32", 0, const, (const.value, const.value))
        register = self.capabilities.register(const.dtype)
        return Value(_number(const.value, register), register, 0, const)

    def constant(self, number: Scalar, dtype: DType) -> Value:
        return self.literal(build.constant(number, dtype))

    def wide(self, value: Value) -> Value:
        """A value in the full register of its type."""
        if value.span is None:
            return value
        register = self.capabilities.register(INT64)
        if value.const is not None:
            return Value(_number(value.const.value, register), register, 0, value.const)
        # Mesa 22.3 miscompiles a comparison of a constant with what it sees to be a widened i32.
        return self._hidden([self._convert(value, register)], [register == "i64"])[0]

    def spell(self, op: str, register: str) -> str:
        name = f"{op}_{register}"
        if name in functions() and not (self._assumes_numbers and op in ("min", "max")):
            return name + ("({0}, {1})" if PRIMITIVES[op].arity == 2 else "({0})")
        spelling = _SPECIAL.get(register[0], {}).get(op) or _COMMON.get(op)
        if spelling is None:
            self.capabilities.require(f"{op} of int64 values", "shader-int64")
        assert spelling is not None
        return spelling

    def apply(self, op: str, dtype: DType, *operands: Value) -> Value:
        """A primitive on operands of type `dtype`."""
        constants = [operand.const for operand in operands if operand.const is not None]
        if len(constants) == len(operands):
            folded = build.apply(op, *constants)
            assert isinstance(folded, Const)
            return self.literal(folded)
        if dtype == BOOL and constants and op in ("and_", "or_"):
            other = next(operand for operand in operands if operand.const is None)
            return other if constants[0].value == (op == "and_") else self.literal(constants[0])
        if op == "truncdiv" and is_half(dtype):  # the quotient is rounded first
            operands = self.apply("truediv", dtype, *operands), self.constant(1, dtype)
        result, span = PRIMITIVES[op].result_dtype(dtype), None
        if dtype == INT64:
            spans = [operand.span for operand in operands if operand.span]
            if len(spans) == len(operands) and result == INT64:
                span = _SPANS[op](*spans) if op in _SPANS else spans[0]
            if len(spans) < len(operands) or (span and not holds(INT32, *span)):
                operands, span = tuple(map(self.wide, operands)), None
        register = operands[0].register
        shown = self._hidden(operands, to_hide(op, operands)) if is_float(dtype) else operands
        text = self._spelling(op, register, shown).format(*shown, T=register)
        if is_float(dtype) and op in COMPARISONS:  # lest it be inverted, or a choice by it become a `min`
            text = f"hide_bool({text})"
        value = self.shader.let(text, "bool" if result == BOOL else register, shown)
        if is_float(result):
            value = value._replace(origin=origin_of(op, operands), factors=factors_of(op, shown))
        return value._replace(span=span) if span else self._rounded(value, result)

    def _hidden(self, operands: Sequence[Value], hides: Sequence[bool]) -> tuple[Value, ...]:
        """Each place has a disguise of its own, so that equal operands don't look equal."""
        return tuple(
            self.shader.let(f"{disguise}_{operand.register}({operand})", operand.register, [operand])
            if hide
            else operand
            for operand, hide, disguise in zip(operands, hides, ("hide", "hide_second"))
        )

    def _spelling(self, op: str, register: str, operands: Sequence[Value]) -> str:
        const = operands[-1].const
        if register[0] == "f" and op in ("min", "max") and not self._assumes_numbers:
            for at, other in enumerate(reversed(operands)):  # against a number, one test for NaN will do
                if other.const is not None and not math.isnan(other.const.value):
                    return f"select({op}({{0}}, {{1}}), {{{at}}}, isnan_{register}({{{at}}}))"
        if register[0] == "f" and op == "pow" and const is not None and const.value in _POWERS:
            # Unlike a root, pow ignores the sign of an infinity or a zero.
            unsigned = f"select(abs({{0}}), {{0}}, {{0}} < 0.0 && is_finite_{register}({{0}}))"
            return _POWERS[const.value].format(unsigned if const.value % 1 else "{0}")
        is_inexact = not self.capabilities.divides_exactly and not has_exact_reciprocal(operands[-1])
        if register == "f32" and op == "truediv" and is_inexact:
            return "refined_quotient_f32({0}, {1})"
        return self.spell(op, register)

    def fold(self, op: str, dtype: DType, total: Value, term: Value) -> Value:
        """One step of a reduction. The driver may reorder its terms, but not take them apart."""
        if not is_float(dtype) or op != "add":
            return self.apply(op, dtype, total._replace(origin=None), term)
        term = self.first_term(term)
        total = self._without_common_factor(total, term.factors)
        value = self.apply(op, dtype, total._replace(origin=None), term._replace(origin=None))
        return value._replace(factors=total.factors | term.factors)

    def first_term(self, term: Value) -> Value:
        """A term as a running total, whose parts mustn't be regrouped with the terms to come."""
        return self._hidden([term], [is_sum(term) or term.origin == "neg"])[0]

    def _without_common_factor(self, total: Value, factors: frozenset[str]) -> Value:
        """The driver would take a factor that terms share out of their sum, even an infinite one."""
        return total if total.factors.isdisjoint(factors) else self._hidden([total], [True])[0]

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        """One step of a sum of products, whose factors the driver may regroup."""
        if a.origin or b.origin:
            pair = [factor._replace(origin=None) if factor.origin == "mul" else factor for factor in (a, b)]
            a, b = self._hidden(pair, to_hide("mul", pair))
        factors = factors_of("mul", (a, b))
        total = self._without_common_factor(total, factors)
        value = self.shader.let(f"fma({a}, {b}, {total})", total.register, (a, b, total))
        return value._replace(origin="add", factors=total.factors | factors)

    def half_product(self, a: Value, b: Value) -> Value:
        """A term of a sum of float16 products, which the driver may leave unrounded."""
        return self.shader.let(f"f32(f16({a} * {b}))", "f32", (a, b))

    def select(self, condition: Value, chosen: Value, other: Value) -> Value:
        if condition.const is not None:
            return chosen if condition.const.value else other
        span = None
        if chosen.span and other.span:
            span = min(chosen.span[0], other.span[0]), max(chosen.span[1], other.span[1])
        else:
            chosen, other = self.wide(chosen), self.wide(other)
        origin = None
        if chosen.register[0] == "f":
            origin = origin_of("where", (chosen, other))
            chosen, other = self._hidden((chosen, other), (is_zero(chosen), is_zero(other)))
        text = f"select({other}, {chosen}, {condition})"
        value = self.shader.let(text, chosen.register, (condition, chosen, other))
        return value._replace(span=span, origin=origin)

    def cast(self, value: Value, source: DType, dtype: DType) -> Value:
        if value.const is not None:
            return self.constant(source.type(value.const.value), dtype)
        if dtype == BOOL:
            return self.apply("ne", source, value, self.constant(0, source))
        if dtype == INT64 and source.kind in "biu" and np.can_cast(source, INT32):
            span = (0, 1) if source == BOOL else (int(np.iinfo(source).min), int(np.iinfo(source).max))
            return self._convert(value, "i32")._replace(span=span)
        register = self.capabilities.register(dtype)
        if register != value.register:
            (value,) = self._hidden([value], [value.origin is not None])
        if is_float(source) and not is_float(dtype):
            return self._saturated(value, dtype, register)
        converted = self._convert(value, register)
        if is_float(dtype) and register != value.register:
            converted = converted._replace(origin=origin_of("cast", [value]))
        return self._rounded(converted, dtype)

    def _convert(self, value: Value, register: str) -> Value:
        source = value.register
        if source == register:
            return value._replace(span=None)
        if register == "pair":
            text = f"vec2u(u32({value}), {f'u32({value} >> 31u)' if source == 'i32' else '0u'})"
        elif source == "pair":
            text = f"float_from_pair({value})" if register == "f32" else f"{register}({value}.x)"
        elif source == "bool":
            text = f"select({_number(0, register)}, {_number(1, register)}, {value})"
        elif "f" in (source[0], register[0]):
            text = f"{register}({value})"
        else:  # change the width, and only then the sign
            text = f"{register}({source[0]}{register[1:]}({value}))"
        return self.shader.let(text, register, [value])

    def _saturated(self, value: Value, dtype: DType, register: str) -> Value:
        if register == "pair":
            self.capabilities.require("converting floats to int64", "shader-int64")
        limits, source = np.iinfo(dtype), value.register
        text = f"{register}({value})"
        for test, bound, result in [("<=", limits.min, limits.min), (">=", limits.max + 1, limits.max)]:
            text = f"select({text}, {_number(result, register)}, {value} {test} {_number(bound, source)})"
        return self.shader.let(f"select({text}, 0, isnan_{source}({value}))", register, [value])

    def _rounded(self, value: Value, dtype: DType) -> Value:
        """A result that was computed in a wider register, as its own type would hold it."""
        if (text := rounded(value.text, dtype)) == value.text:
            return value
        result = self.shader.let(text, value.register, [value])
        return result._replace(origin="cast") if is_float(dtype) else result


def rounded(text: str, dtype: DType) -> str:
    if is_half(dtype):
        return f"{'to_half_f32' if dtype == FLOAT16 else 'to_bfloat_f32'}({text})"
    is_short = dtype.kind in "iu" and dtype.itemsize < 4
    return f"extractBits({text}, 0u, {8 * dtype.itemsize}u)" if is_short else text


def _number(number: float, register: str) -> str:
    if register == "bool":
        return "true" if number else "false"
    if register == "pair":
        return f"vec2u({int(number) % 2**32}u, {int(number) >> 32 & 2**32 - 1}u)"
    suffix = ("l" if register.endswith("64") else "") + register[0]
    if register[0] != "f":
        number = int(number)
        if number == -(2 ** (int(register[1:]) - 1)):
            return f"({number + 1}{suffix} - 1)"
        return f"({number}{suffix})" if number < 0 else f"{number}{suffix}"
    if not math.isfinite(number):  # WGSL has no literal for it
        bits = np.array(number, f"float{register[1:]}").view(f"uint{register[1:]}").item()
        return f"from_bits_{register}({bits:#x}{suffix[:-1]}u)"
    text = f"{float(number)!r}{suffix}"
    return f"({text})" if text.startswith("-") else text


def to_hide(op: str, operands: Sequence[Value]) -> list[bool]:
    """For each floating-point operand of a primitive, whether it must be hidden."""
    if op in _NEVER_ROUND:
        return [False] * len(operands)
    harmless = _HARMLESS.get(op, frozenset())
    hides = [operand.origin is not None and operand.origin not in harmless for operand in operands]
    if len(operands) == 1:
        return hides
    first, second = operands
    if first.text == second.text and op in _SELF_CANCELLING:
        return [hides[0], True]
    if op == "mul" and first.origin == second.origin == "exp":
        return [False, True]
    if op in _SUMS and "mul" in (first.origin, second.origin):
        # The product may be fused, as long as the other term isn't seen to share a factor with it.
        other = int(first.origin == "mul")
        hides = [at == other and operands[at].const is None for at in range(2)]
    if op in ("add", "sub", "mul", "truediv"):
        hides = [hide or is_zero(operand) for hide, operand in zip(hides, operands)]
    if op == "truediv" and second.const is not None:  # whose reciprocal would be rounded
        hides[1] = not has_exact_reciprocal(second)
    return hides


def is_zero(value: Value) -> bool:
    return value.const is not None and value.const.value == 0


def has_exact_reciprocal(value: Value) -> bool:
    """Whether it is a constant power of two, well within the range of float32."""
    fraction, exponent = math.frexp(value.const.value) if value.const is not None else (0, 0)
    return abs(fraction) == 0.5 and abs(exponent) < 100


def is_sum(value: Value) -> bool:
    return value.origin in _BASES


def factors_of(op: str, operands: Sequence[Value]) -> frozenset[str]:
    """What could be taken out of a product or a quotient, and might not be finite."""
    found: frozenset[str] = frozenset()
    for operand in operands if op in ("mul", "truediv", "neg") else ():
        if operand.const is None or not math.isfinite(operand.const.value):
            found |= {operand.text, *(() if is_sum(operand) else operand.factors)}
    return found


def origin_of(op: str, operands: Sequence[Value]) -> str:
    """How a floating-point result was made, as far as `to_hide` tells origins apart."""
    first = operands[0]
    if op in _SUMS and any(operand.const is not None for operand in operands):
        return _SHIFTED
    if op == "neg" and first.origin in _BASES:
        return first.origin
    if op == "abs" and first.origin is not None and not is_sum(first):
        return "abs of a function"
    if op == "where" and all(operand.origin in (None, _CHOSEN) for operand in operands):
        return _CHOSEN
    return _CONVERTED if op == "cast" and first.register[0] in "iu" else op
