"""Which operands to hide from a driver's compiler, so that operations happen as written.

Shader compilers treat floats as real numbers: they cancel, reassociate, distribute and undo functions, and
WGSL can't forbid it. But they can't see through a value whose bits were combined with a zero that is known
only at run time. That costs one integer instruction, so it is left out where no rewrite could do harm.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pmlang.backends.gpu.codegen.shader import Value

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


def factors(op: str, operands: Sequence[Value]) -> frozenset[str]:
    """What could be taken out of a product or a quotient, and might not be finite."""
    found: frozenset[str] = frozenset()
    for operand in operands if op in ("mul", "truediv", "neg") else ():
        if operand.const is None or not math.isfinite(operand.const.value):
            found |= {operand.text, *(() if is_sum(operand) else operand.factors)}
    return found


def origin(op: str, operands: Sequence[Value]) -> str:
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
