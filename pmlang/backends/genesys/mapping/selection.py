"""Choosing the SIMD instructions for an expression."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pmlang.backends.genesys.conventions import NARROWING_CASTS, limits
from pmlang.backends.genesys.mapping.codelet import Rows
from pmlang.ir import Apply, Const, Expr, Index, Load, Reduce, Statement
from pmlang.ir.primitives import identity
from pmlang.ir.ranges import Ranges, contains, range_of_type
from pmlang.passes.quantize.operands import Static

_SPELLINGS = {
    "add": "ADD",
    "sub": "SUB",
    "mul": "MUL",
    "max": "MAX",
    "min": "MIN",
    "abs": "ABS",
    "and_": "AND",
    "or_": "OR",
    "eq": "EQUAL",
    "ne": "NEQ",
    "gt": "GT",
    "ge": "GTE",
    "lt": "LT",
    "le": "LTE",
}
_COMPOSED = ("cast", "where", "neg", "square", "invert", "logical_not")
_CASTS_BY_RANGE = {limits(bits): mnemonic for mnemonic, bits in NARROWING_CASTS.items()}


def _shift_of(expr: Apply) -> int | None:
    """The places by which it shifts, if it is a shift or a division by a constant power of two."""
    amount = expr.operands[-1]
    if not isinstance(amount, Const):
        return None
    if expr.op == "floordiv" and amount.value > 0 and amount.value.bit_count() == 1:
        return amount.value.bit_length() - 1
    return amount.value if expr.op in ("lshift", "rshift") and amount.value >= 0 else None


def start_of(reduction: Reduce, width: int) -> int:
    """What a fold of no values gives, as nearly as a lane can hold it."""
    low, high = limits(width)
    return min(max(int(identity(reduction.op, reduction.dtype).real), low), high)


def _is_product(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op in ("mul", "square")


def _low_bits(amount: Expr) -> Expr | None:
    """x, if the amount is x & 31. A shift takes those bits by itself."""
    match amount:
        case Apply("and_", (whole, Const(31))):
            return whole
    return None


def _has_instructions(expr: Apply, ranges: Ranges, width: int) -> bool:
    if expr.op in _SPELLINGS or expr.op in _COMPOSED:
        return True
    if expr.dtype.kind == "b":
        return False
    if (shift := _shift_of(expr)) is not None:
        is_whole_product = expr.op != "lshift" and _is_product(expr.operands[0]) and expr.dtype.itemsize == 8
        return shift < (2 * width if is_whole_product else width) - 1
    wraps_alike = expr.op == "rshift" or (expr.op == "lshift" and 8 * expr.dtype.itemsize <= width)
    return wraps_alike and (
        _low_bits(expr.operands[1]) is not None or contains((0, width - 1), ranges.of(expr.operands[1]))
    )


def lane_operations(statement: Statement, static: Static, ranges: Ranges, width: int) -> int | None:
    """Roughly how many instructions a statement takes, or None if the lanes can't compute it."""
    body = statement.body
    if body.can_fail or not statement.points:
        return None
    if isinstance(body, Reduce) and body.op not in ("add", "max", "min"):
        return None
    pending, seen = [body.body if isinstance(body, Reduce) else body], set()
    while pending:
        part = pending.pop()
        if part.dtype.kind not in "biu" or (part.dtype.kind == "u" and part.dtype.itemsize * 8 >= width):
            return None
        if isinstance(part, Const) and not contains(limits(width), (part.value, part.value)):
            return None
        if isinstance(part, Apply) and part not in seen and not static.covers(part):
            if not _has_instructions(part, ranges, width):
                return None
            seen.add(part)
            pending += part.operands
    return sum(
        part.op != "cast" and not (part.op == "rshift" and _is_product(part.operands[0])) for part in seen
    )


@dataclass(eq=False)
class Value:
    """An instruction's result, or rows that are already there. With `start`, it updates that value."""

    mnemonic: str = ""
    sources: tuple[Value | int, ...] = ()
    shift: int = 0
    start: Value | int | None = None
    over: tuple[Index, ...] = ()
    rows: Rows | None = None

    @property
    def is_loaded(self) -> bool:
        return not self.mnemonic

    @property
    def needs(self) -> list[Value]:
        return [source for source in (*self.sources, self.start) if isinstance(source, Value)]


class Selection:
    """`leaf` gives the value of each part that is loaded and not computed, and None for the others."""

    def __init__(self, ranges: Ranges, width: int, leaf: Callable[[Expr], Value | None]) -> None:
        self.ranges, self.width, self.leaf = ranges, width, leaf
        self.values: dict[Expr, Value | int] = {}

    def value(self, expr: Expr) -> Value | int:
        if isinstance(expr, Const):
            return int(expr.value)
        if expr not in self.values:
            self.values[expr] = self.leaf(expr) or self._wrapped(self._computed(expr), expr)
        return self.values[expr]

    def _wrapped(self, value: Value | int, expr: Expr) -> Value | int:
        """A type narrower than a lane wraps. One as wide saturates, which the simulator reports."""
        spare = self.width - 8 * expr.dtype.itemsize
        if spare <= 0 or not self.ranges.may_wrap(expr):
            return value
        if expr.dtype.kind == "u":
            return Value("AND", (value, range_of_type(expr.dtype)[1]))
        return Value("RSHIFT", (Value("LSHIFT", (value, spare)), spare))

    def _computed(self, expr: Expr) -> Value | int:
        assert not isinstance(expr, Load)
        operands = list(expr.operands)
        if getattr(expr, "op", "") in ("lshift", "rshift"):
            operands[1] = _low_bits(operands[1]) or operands[1]
        values = [self.value(operand) for operand in operands]
        if isinstance(expr, Reduce):
            return _accumulated(_SPELLINGS[expr.op], start_of(expr, self.width), values[0], expr.over)
        assert isinstance(expr, Apply)
        match expr.op, values:
            case "cast", [value]:
                return Value("NEQ", (value, 0)) if expr.dtype.kind == "b" else value
            case "where", [condition, chosen, other]:
                return Value("COND_MOVE_TRUE", (chosen, condition), start=other)
            case "neg", [value]:
                return Value("SUB", (0, value))
            case "square", [value]:
                return Value("MUL", (value, value))
            case "invert", [value] if expr.dtype.kind != "b":
                return Value("NOT", (value,))
            case "invert" | "logical_not", [value]:
                return Value("EQUAL", (value, 0))
            case ("max", [0, value]) | ("max", [value, 0]):
                return Value("RELU", (value,))
            case "add", [Value() as first, Value("MUL") as second] if _can_accumulate(second):
                return _accumulated("ADD", first, second, ())
            case ("min", [Value("MAX", (value, int(low))), int(high)]) | (
                "max",
                [Value("MIN", (value, int(high))), int(low)],
            ) if self.width == 32 and (low, high) in _CASTS_BY_RANGE:
                return _narrowing(value, _CASTS_BY_RANGE[low, high])
        if (shift := _shift_of(expr)) is not None:
            return self._shifted(expr, values[0], shift)
        return Value(_SPELLINGS.get(expr.op, expr.op.upper()), tuple(values))

    def _shifted(self, expr: Apply, value: Value | int, shift: int) -> Value:
        if expr.op == "lshift":
            return Value("MUL", (value, 1 << shift))
        source = expr.operands[0]
        keeps_all_bits = source.dtype.itemsize == 8 or not self.ranges.may_wrap(source)
        if isinstance(value, Value) and value.mnemonic == "MUL" and _is_product(source) and keeps_all_bits:
            return Value("MUL", value.sources, shift)
        return Value("RSHIFT", (value, shift))


def _can_accumulate(product: Value) -> bool:
    """Whether MACC has a port for each operand: its destination takes one VMEM's."""
    factors = {factor for factor in product.sources if isinstance(factor, Value)}
    return sum(not (factor.rows and factor.rows.buffer.memory == "OBUF") for factor in factors) <= 1


def _accumulated(mnemonic: str, start: Value | int, term: Value | int, over: tuple[Index, ...]) -> Value:
    if mnemonic == "ADD" and isinstance(term, Value) and term.mnemonic == "MUL" and _can_accumulate(term):
        return Value("MACC", term.sources, term.shift, start, over)
    return Value(mnemonic, (term,), start=start, over=over)


def _narrowing(value: Value | int, mnemonic: str) -> Value:
    """A cast shifts and saturates in one instruction."""
    match value:
        case Value("RSHIFT", (unshifted, int(shift))):
            return Value(mnemonic, (unshifted,), shift)
    return Value(mnemonic, (value,))
