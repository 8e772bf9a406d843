"""Putting SIMD instructions in order, and giving their results rows in the VMEMs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pmlang.backends.genesys.mapping.codelet import Buffer, Instruction, Operand, Rows
from pmlang.backends.genesys.mapping.selection import Value
from pmlang.ir import Index

VMEMS = ("VMEM1", "VMEM2")


class _Sides:
    """Which values must lie in the same VMEM, and which in different ones: a union-find with parities."""

    def __init__(self) -> None:
        self._links: dict[Value | Buffer, tuple[Value | Buffer, int]] = {}
        self._chosen: dict[Value | Buffer, int] = {}

    def _find(self, item: Value | Buffer) -> tuple[Value | Buffer, int]:
        item, parity = (
            item.rows.buffer if isinstance(item, Value) and item.is_loaded and item.rows else item,
            0,
        )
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
        read = list(dict.fromkeys(source for source in value.sources if _is_in_vmem(source)))
        updates = value.start is not None and value.mnemonic != "COND_MOVE_TRUE"
        first, second = [value, *read, None][:2] if updates else [*read, None, None][:2]
        if isinstance(value.start, Value) and _is_in_vmem(value.start):
            self._sides.relate(value, value.start, differ=False)
        if (
            isinstance(first, Value)
            and isinstance(second, Value)
            and not self._sides.relate(first, second, True)
        ):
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
        if (
            isinstance(value, Value)
            and value.rows
            and self._uses[value] == 1
            and self._suits(value.rows, loops)
        ):
            return value.rows if value.rows.buffer.memory == memory else None
        return None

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


def _is_in_vmem(value: Value | int) -> bool:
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
