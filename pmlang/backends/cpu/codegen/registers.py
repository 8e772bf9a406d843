"""Keeping a nest's small allocations in LLVM's values, a vector or a scalar to each cell."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from pmlang.backends.cpu.codegen.assembler import Function, Value
from pmlang.backends.cpu.codegen.vectors import lane_step
from pmlang.backends.loops.nest import Allocate, Binding, Block, For, Memory, Node, Prefetch, Store, walk
from pmlang.ir import Affine, Index, Load, Tensor, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.sizes import is_open
from pmlang.ir.traverse import has_loads, loads

_MOST_CELLS = 128  # several times any processor's registers, past which memory is as fast


def is_vectorised(loop: For) -> bool:
    """A vector loop with control flow inside runs one iteration at a time."""
    return loop.binding is Binding.VECTOR and all(
        isinstance(node, Block | Store | Prefetch)
        or (isinstance(node, For) and node.binding is Binding.UNROLLED)
        for node in walk(loop.body)
    )


def _widths(nest: Node) -> dict[Tensor, int]:
    """The lanes in a cell, for each allocation whose every access picks a known cell or lane."""
    found: dict[Tensor, set[int]] = {}
    pending: list[tuple[Node, frozenset[Index], For | None]] = [(nest, frozenset(), None)]
    while pending:
        node, unrolled, vector = pending.pop()
        if isinstance(node, Allocate) and node.memory is Memory.REGISTER:
            found.setdefault(node.tensor, set())
        for access in (*loads(*node.expressions), *(node.targets if isinstance(node, Store) else ())):
            if access.tensor in found:
                found[access.tensor] |= _width_needed(access, unrolled, vector)
        if isinstance(node, For):
            unrolled |= {node.index} if node.binding is Binding.UNROLLED else set()
            vector = node if is_vectorised(node) else vector
        pending += [(child, unrolled, vector) for child in node.children]
    widths = {tensor: max(own, default=1) for tensor, own in found.items() if len(own) <= 1 and 0 not in own}
    return {
        tensor: width
        for tensor, width in widths.items()
        if not is_open(tensor.size) and tensor.size <= _MOST_CELLS * width
    }


def _width_needed(access: Load, unrolled: frozenset[Index], vector: For | None) -> set[int]:
    """Nothing for one element, and 0 if its place isn't known."""
    has_lanes = vector is not None and access.subscripts[-1:] == (affine(vector.index),)
    others = access.subscripts[:-1] if has_lanes else access.subscripts
    atoms = [atom for at in others for atom in at.operands]
    if any(has_loads(atom) or not atom.indices or not atom.indices <= unrolled for atom in atoms):
        return {0}
    if not vector or not has_lanes:
        return set()
    return {vector.width if is_open(access.tensor.size) else min(vector.width, access.tensor.shape[-1])}


class Registers:
    """Subscripts are placed: each is a number, but the last may be the lanes from the start of a cell."""

    def __init__(self, code: Function, nest: Node) -> None:
        self._code, self._widths = code, _widths(nest)
        self._cells: dict[Tensor, list[Value]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._widths

    def allocate(self, tensor: Tensor) -> None:
        length, width = math.prod(tensor.shape[-1:]), self._widths[tensor]
        zero = self._code.constant(0, tensor.dtype)
        row = [zero.spread(min(width, length - first)) for first in range(0, length, width)]
        self._cells[tensor] = row * math.prod(tensor.shape[:-1])

    def cells(self, tensors: Collection[Tensor]) -> list[Value]:
        """The values that a loop or a branch which writes these tensors must carry."""
        return [cell for tensor, own in self._cells.items() if tensor in tensors for cell in own]

    def replace(self, tensors: Collection[Tensor], cells: Sequence[Value]) -> None:
        remaining = iter(cells)
        for tensor in (tensor for tensor in self._cells if tensor in tensors):
            self._cells[tensor] = [next(remaining) for _ in self._cells[tensor]]

    def _find(self, tensor: Tensor, subscripts: Sequence[Affine]) -> tuple[int, int, int]:
        """The cell, the first lane and the number of lanes."""
        if not subscripts:
            return 0, 0, 1
        row, width = 0, self._widths[tensor]
        for at, extent in zip(subscripts[:-1], tensor.shape):
            row = row * extent + at.offset
        cell, lane = divmod(subscripts[-1].offset, width)
        return row * ceil_div(tensor.shape[-1], width) + cell, lane, lane_step(subscripts[-1])[2]

    def load(self, tensor: Tensor, subscripts: Sequence[Affine]) -> Value:
        cell, first, lanes = self._find(tensor, subscripts)
        value = self._cells[tensor][cell]
        return value if value.lanes == lanes else value.shuffled(range(first, first + lanes))

    def store(self, tensor: Tensor, subscripts: Sequence[Affine], value: Value) -> None:
        cell, first, lanes = self._find(tensor, subscripts)
        old, value = self._cells[tensor][cell], value.spread(lanes)
        if lanes < old.lanes:
            wide = value.spread(old.lanes) if lanes == 1 else value.padded(old.lanes, value.like(0))
            order = [old.lanes + at - first if 0 <= at - first < lanes else at for at in range(old.lanes)]
            value = old.shuffled(order, wide)
        self._cells[tensor][cell] = value
