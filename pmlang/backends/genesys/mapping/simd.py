"""Choosing the SIMD instructions for an expression, ordering them, and giving their results rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from pmlang.backends.genesys.isa import NARROWING_CASTS, limits
from pmlang.backends.genesys.mapping.codelet import Buffer, Instruction, Operand, Rows
from pmlang.ir import Apply, Const, Expr, Index, Load, Reduce, Statement
from pmlang.ir.dtypes import range_of_type
from pmlang.ir.primitives import identity
from pmlang.ir.ranges import Ranges, contains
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
    return len(set(filter(_is_in_vmem, product.sources))) <= 1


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


VMEMS = ("VMEM1", "VMEM2")


class _Sides:
    """Which values must lie in the same VMEM, and which in different ones: a union-find with parities."""

    def __init__(self) -> None:
        self._links: dict[Value | Buffer, tuple[Value | Buffer, int]] = {}
        self._chosen: dict[Value | Buffer, int] = {}

    def _find(self, item: Value | Buffer) -> tuple[Value | Buffer, int]:
        if isinstance(item, Value) and item.is_loaded and item.rows:
            item = item.rows.buffer
        parity = 0
        while item in self._links:
            item, flip = self._links[item]
            parity ^= flip
        return item, parity

    def relate(self, first: Value, second: Value, differ: bool) -> bool:
        """Ask for it, and say whether it can be had."""
        (one, a), (other, b) = self._find(first), self._find(second)
        if one is not other:
            self._links[one] = other, a ^ b ^ differ
        return one is not other or a ^ b == differ

    def memory(self, item: Value | Buffer, preferred: str) -> str:
        root, parity = self._find(item)
        return VMEMS[self._chosen.setdefault(root, VMEMS.index(preferred) ^ parity) ^ parity]


class Allocation:
    """A VMEM gives one row a cycle, so two operands lie in different ones. Dead buffers are reused."""

    def __init__(self, loops: Sequence[Index], lane: Index, loaded: Sequence[Operand]) -> None:
        self.loops, self.lane, self.loaded = loops, lane, loaded
        self.buffers: list[Buffer] = []
        self.instructions: list[Instruction] = []
        self._free: list[Buffer] = []
        self._uses: Counter[Value] = Counter()
        self._sides = _Sides()

    def result(self, root: Value | int, loops: Sequence[Index]) -> Buffer:
        """The buffer that ends up with `root` at each point of `loops`."""
        for value in _operands_first(root):
            self._part_operands(value)
        for operand in self.loaded:
            self._place(operand)
        ordered = _operands_first(root)
        self._uses.update(operand for value in ordered for operand in value.needs)
        for value in ordered:
            value.rows = value.rows or self._emit(value)
        if isinstance(root, Value) and root.rows and self._suits(root.rows, set(loops)):
            return root.rows.buffer
        return self._copy(root, set(loops), self._emptier()).buffer

    def _part_operands(self, value: Value) -> None:
        """Where two operands can't be in different VMEMs, one is copied."""
        read = list(dict.fromkeys(filter(_is_in_vmem, value.sources)))
        updates = value.start is not None and value.mnemonic != "COND_MOVE_TRUE"
        first, second = [value, *read, None][:2] if updates else [*read, None, None][:2]
        if _is_in_vmem(value.start):
            self._sides.relate(value, value.start, differ=False)
        if first and second and not self._sides.relate(first, second, differ=True):
            copy = Value("MOVE", (second,))
            self._sides.relate(copy, first, differ=True)
            value.sources = tuple(copy if source is second else source for source in value.sources)

    def _place(self, operand: Operand) -> None:
        used = operand.transposed or operand.buffer
        used.memory = self._sides.memory(used, self._emptier())
        self.buffers.append(used)
        if operand.transposed:
            operand.buffer.memory = VMEMS[used.memory == VMEMS[0]]
            self.buffers.append(operand.buffer)
            self.instructions.append(Instruction("TRANSPOSE", (), Rows(used), (Rows(operand.buffer),)))

    def _emptier(self) -> str:
        def load(memory: str) -> int:
            return sum(4 ** len(buffer.loops) for buffer in self.buffers if buffer.memory == memory)

        return min(VMEMS, key=load)

    def _emit(self, value: Value) -> Rows:
        loops = set[Index]().union(*(operand.rows.buffer.loops for operand in value.needs if operand.rows))
        kept, sources = loops.difference(value.over), [_rows(source) for source in value.sources]
        if value.start is None:
            self._release(value.needs)
            target = self._take(kept, self._memory(value, kept))
        else:
            memory = self._memory(value, kept)
            spare = self._spare_rows(value.start, kept, memory)
            target = spare or self._copy(value.start, kept, memory)
            self._release([operand for operand in value.needs if not (spare and operand is value.start)])
            sources += [target] if len(sources) == 1 else []
        nest = (*value.over, *(loop for loop in self.loops if loop in kept))
        self.instructions.append(Instruction(value.mnemonic, nest, target, tuple(sources), value.shift))
        return target

    def _memory(self, value: Value, loops: set[Index]) -> str:
        free = (buffer.memory for buffer in self._free if self._suits(Rows(buffer), loops))
        return self._sides.memory(value, next(free, None) or self._emptier())

    def _spare_rows(self, value: Value | int, loops: set[Index], memory: str) -> Rows | None:
        """A value's own rows, if it can be updated in place."""
        rows = value.rows if isinstance(value, Value) and self._uses[value] == 1 else None
        return rows if rows and self._suits(rows, loops) and rows.buffer.memory == memory else None

    def _copy(self, value: Value | int, loops: set[Index], memory: str) -> Rows:
        target, nest = self._take(loops, memory), tuple(loop for loop in self.loops if loop in loops)
        self.instructions.append(Instruction("MOVE", nest, target, (_rows(value),)))
        return target

    def _release(self, values: Sequence[Value]) -> None:
        for value in values:
            self._uses[value] -= 1
            if not self._uses[value] and value.rows:
                self._free.append(value.rows.buffer)

    def _suits(self, rows: Rows, loops: set[Index]) -> bool:
        buffer = rows.buffer
        return buffer.memory != "OBUF" and buffer.is_dense and set(buffer.loops) == loops

    def _take(self, loops: set[Index], memory: str) -> Rows:
        for buffer in self._free:
            if buffer.memory == memory and self._suits(Rows(buffer), loops):
                self._free.remove(buffer)
                return Rows(buffer)
        ordered = [loop for loop in self.loops if loop in loops and loop is not self.lane]
        self.buffers.append(Buffer.dense(memory, [*ordered, self.lane] if self.lane in loops else ordered))
        return Rows(self.buffers[-1])


def _is_in_vmem(value: Value | int | None) -> TypeGuard[Value]:
    return isinstance(value, Value) and not (value.rows and value.rows.buffer.memory == "OBUF")


def _rows(value: Value | int) -> Rows | int:
    if isinstance(value, int):
        return value
    assert value.rows
    return value.rows


def _operands_first(root: Value | int) -> list[Value]:
    ordered: dict[Value, None] = {}
    stack = [root] if isinstance(root, Value) else []
    while stack:
        if waiting := [operand for operand in stack[-1].needs if operand not in ordered]:
            stack += waiting
        else:
            ordered[stack.pop()] = None
    return list(ordered)
