"""Choosing the SIMD instructions for an expression, and the scratchpad rows for their results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pmlang.backends.genesys.codelet import Buffer, Instruction, Rows
from pmlang.backends.genesys.conventions import limits
from pmlang.backends.genesys.ranges import Ranges, contains, range_of_type
from pmlang.ir import Apply, Const, Expr, Index, Load, Reduce, Statement
from pmlang.ir.primitives import identity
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


def _shift_of(expr: Apply) -> int | None:
    """The places by which it shifts, if it is a shift or a division by a constant power of two."""
    amount = expr.operands[-1]
    if not isinstance(amount, Const):
        return None
    if expr.op == "floordiv" and amount.value > 0 and amount.value.bit_count() == 1:
        return amount.value.bit_length() - 1
    return amount.value if expr.op in ("lshift", "rshift") and amount.value >= 0 else None


def lane_operations(statement: Statement, static: Static, width: int) -> int | None:
    """Roughly how many instructions a statement takes, or None if the lanes can't compute it."""
    body = statement.body
    if statement.write or body.can_fail or not statement.points:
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
            shift = _shift_of(part) if part.dtype.kind != "b" else None
            if (
                part.op not in _SPELLINGS
                and part.op not in _COMPOSED
                and (shift is None or shift >= width - 1)
            ):
                return None
            seen.add(part)
            pending += part.operands
    return sum(part.op != "cast" for part in seen)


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
    def needs(self) -> list[Value]:
        return [each for each in (*self.sources, self.start) if isinstance(each, Value)]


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
        values = [self.value(operand) for operand in expr.operands]
        if isinstance(expr, Reduce):
            low, high = limits(self.width)
            start = min(max(int(identity(expr.op, expr.dtype).real), low), high)
            return _accumulated(_SPELLINGS[expr.op], start, values[0], expr.over)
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
            case "add", [Value() as first, Value("MUL") as second]:
                return _accumulated("ADD", first, second, ())
            case "min" | "max", [Value("MAX" | "MIN" as inner, (value, int(one))), int(other)] if (
                inner != expr.op.upper() and self.width == 32 and (one > other) == (inner == "MIN")
            ):
                for bits in (4, 8, 16):
                    if (min(one, other), max(one, other)) == limits(bits):
                        return _narrowing(value, bits)
        if (shift := _shift_of(expr)) is not None:
            return self._shifted(expr, values[0], shift)
        return Value(_SPELLINGS[expr.op], tuple(values))

    def _shifted(self, expr: Apply, value: Value | int, shift: int) -> Value:
        if expr.op == "lshift":
            return Value("MUL", (value, 1 << shift))
        source = expr.operands[0]
        keeps_all_bits = source.dtype.itemsize == 8 or not self.ranges.may_wrap(source)
        is_product = isinstance(source, Apply) and source.op in ("mul", "square")
        if isinstance(value, Value) and value.mnemonic == "MUL" and is_product and keeps_all_bits:
            return Value("MUL", value.sources, shift)
        return Value("RSHIFT", (value, shift))


def _accumulated(mnemonic: str, start: Value | int, term: Value | int, over: tuple[Index, ...]) -> Value:
    if mnemonic == "ADD" and isinstance(term, Value) and term.mnemonic == "MUL":
        return Value("MACC", term.sources, term.shift, start, over)
    return Value(mnemonic, (term,), start=start, over=over)


def _narrowing(value: Value | int, bits: int) -> Value:
    """A cast shifts and saturates in one instruction."""
    match value:
        case Value("RSHIFT", (unshifted, int(shift))):
            return Value(f"32FXP_{bits}FXP", (unshifted,), shift)
    return Value(f"32FXP_{bits}FXP", (value,))


class Allocation:
    """Orders the instructions, and reuses a buffer as soon as its value is dead."""

    def __init__(self, loops: Sequence[Index], lane: Index, loaded: Sequence[Buffer]) -> None:
        self.loops, self.lane = loops, lane
        self.buffers = list(loaded)
        self.instructions: list[Instruction] = []
        self._free: list[Buffer] = []
        self._uses: Counter[Value] = Counter()

    def result(self, root: Value | int, loops: Sequence[Index]) -> Buffer:
        """The buffer that ends up with `root` at each point of `loops`."""
        if isinstance(root, Value):
            ordered = _in_order(root)
            self._uses.update(each for value in ordered for each in value.needs)
            for value in ordered:
                value.rows = value.rows or self._emit(value)
            assert root.rows
            if self._suits(root.rows, set(loops)):
                return root.rows.buffer
        return self._copy(root, set(loops)).buffer

    def _emit(self, value: Value) -> Rows:
        loops = {self.lane}.union(*(each.rows.buffer.loops for each in value.needs if each.rows))
        kept, sources = loops.difference(value.over), [_rows(each) for each in value.sources]
        if value.start is None:
            self._release(value.needs)
            target = self._take(kept)
        else:
            start = value.start
            is_spare = isinstance(start, Value) and self._uses[start] == 1 and self._suits(start.rows, kept)
            target = start.rows if is_spare else self._copy(start, kept)  # type: ignore[assignment, union-attr]
            self._release([each for each in value.needs if not (is_spare and each is start)])
            sources += [target] if len(sources) == 1 else []
        nest = (*value.over, *(loop for loop in self.loops if loop in kept))
        self.instructions.append(Instruction(value.mnemonic, nest, target, tuple(sources), value.shift))
        return target

    def _copy(self, value: Value | int, loops: set[Index]) -> Rows:
        target, nest = self._take(loops), tuple(loop for loop in self.loops if loop in loops)
        self.instructions.append(Instruction("MOVE", nest, target, (_rows(value),)))
        return target

    def _release(self, values: Sequence[Value]) -> None:
        for value in values:
            self._uses[value] -= 1
            if not self._uses[value] and value.rows:
                self._free.append(value.rows.buffer)

    @staticmethod
    def _suits(rows: Rows | None, loops: set[Index]) -> bool:
        buffer = rows and rows.buffer
        return bool(buffer and buffer.memory != "OBUF" and buffer.is_dense and set(buffer.loops) == loops)

    def _take(self, loops: set[Index]) -> Rows:
        for buffer in self._free:
            if self._suits(Rows(buffer), loops):
                self._free.remove(buffer)
                return Rows(buffer)
        load = {
            name: sum(4 ** len(each.loops) for each in self.buffers if each.memory == name) for name in VMEMS
        }
        ordered = [loop for loop in self.loops if loop in loops and loop is not self.lane]
        self.buffers.append(Buffer.dense(min(VMEMS, key=load.__getitem__), [*ordered, self.lane]))
        return Rows(self.buffers[-1])


VMEMS = ("VMEM1", "VMEM2")


def _rows(value: Value | int) -> Rows | int:
    if isinstance(value, int):
        return value
    assert value.rows
    return value.rows


def _in_order(root: Value) -> list[Value]:
    ordered: dict[Value, None] = {}
    stack = [root]
    while stack:
        if waiting := [each for each in stack[-1].needs if each not in ordered]:
            stack += waiting
        else:
            ordered[stack.pop()] = None
    return list(ordered)
