"""Putting SIMD instructions in order, and giving their results rows in the VMEMs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pmlang.backends.genesys.codelet import Buffer, Instruction, Rows
from pmlang.backends.genesys.selection import Value
from pmlang.ir import Index

VMEMS = ("VMEM1", "VMEM2")


class Allocation:
    """Reuses a buffer as soon as its value is dead."""

    def __init__(self, loops: Sequence[Index], lane: Index, loaded: Sequence[Buffer]) -> None:
        self.loops, self.lane = loops, lane
        self.buffers = list(loaded)
        self.instructions: list[Instruction] = []
        self._free: list[Buffer] = []
        self._uses: Counter[Value] = Counter()

    def result(self, root: Value | int, loops: Sequence[Index]) -> Buffer:
        """The buffer that ends up with `root` at each point of `loops`."""
        if isinstance(root, Value):
            ordered = _operands_first(root)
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
            spare = self._spare_rows(value.start, kept)
            target = spare or self._copy(value.start, kept)
            self._release([each for each in value.needs if not (spare and each is value.start)])
            sources += [target] if len(sources) == 1 else []
        nest = (*value.over, *(loop for loop in self.loops if loop in kept))
        self.instructions.append(Instruction(value.mnemonic, nest, target, tuple(sources), value.shift))
        return target

    def _spare_rows(self, value: Value | int, loops: set[Index]) -> Rows | None:
        """A value's own rows, if it can be updated in place."""
        if isinstance(value, Value) and self._uses[value] == 1 and self._suits(value.rows, loops):
            return value.rows
        return None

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


def _rows(value: Value | int) -> Rows | int:
    if isinstance(value, int):
        return value
    assert value.rows
    return value.rows


def _operands_first(root: Value) -> list[Value]:
    ordered: dict[Value, None] = {}
    stack = [root]
    while stack:
        if waiting := [each for each in stack[-1].needs if each not in ordered]:
            stack += waiting
        else:
            ordered[stack.pop()] = None
    return list(ordered)
