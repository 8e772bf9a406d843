"""Grouping statements into layers: a reduction, and all the elementwise work that follows it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from pmlang.backends.genesys.selection import lane_operations
from pmlang.ir import Label, Load, Program, Reduce, Statement, Tensor
from pmlang.ir.inline import inline
from pmlang.passes.quantize.operands import Static, has_one_use, is_aligned, is_view

# Each operation takes a few dozen words, and a block must fit the instruction memory.
_MAX_OPERATIONS = 12


@dataclass(frozen=True)
class Group:
    """`last` defines the layer's result. It may read `reduction`, whose own result is never stored."""

    last: Statement
    reduction: Statement | None
    labels: tuple[Label, ...]

    @property
    def statements(self) -> tuple[Statement, ...]:
        return (self.reduction, self.last) if self.reduction else (self.last,)


def groups(program: Program, static: Static, width: int) -> Iterator[Group | Statement]:
    """The work that depends on data, in order. A bare statement is one that the host must run."""
    labels: dict[Tensor, tuple[Label, ...]] = {
        statement.out: (statement.label,) for statement in program.statements
    }
    while True:
        merges, carried = _merges(program, static, width)
        fused = inline(program, partial(_is_chosen, merges))
        if len(fused.statements) == len(program.statements):
            break
        for tensor, reader in merges.items():
            labels[reader] = labels[tensor] + labels[reader]
        program = fused
    absorbed = {tensor for last, tensor in carried.items() if last is not tensor and last not in merges}
    for statement in program.statements:
        if statement.out in static or statement.out in absorbed:
            continue
        if is_view(statement) or lane_operations(statement, static, width) is None:
            yield statement
        elif (source := carried.get(statement.out, statement.out)) is statement.out:
            yield Group(statement, None, labels[statement.out])
        else:
            yield Group(statement, program.producers[source], labels[source] + labels[statement.out])


def _is_chosen(
    merges: dict[Tensor, Tensor], producer: Statement, reader: Statement, load: Load, uses: int
) -> bool:
    return producer.out in merges


def _merges(
    program: Program, static: Static, width: int
) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor]]:
    """The statement that each one merges into, and the reduction that each one finishes."""
    merges: dict[Tensor, Tensor] = {}
    carried: dict[Tensor, Tensor] = {}
    sizes: dict[Tensor, int] = {}
    for statement in program.statements:
        out = statement.out
        if out in static or is_view(statement) or (size := lane_operations(statement, static, width)) is None:
            continue
        if isinstance(statement.body, Reduce):
            carried[out], sizes[out] = out, 0
            continue
        private = [
            each.tensor
            for each in statement.loads
            if each.tensor in sizes and is_aligned(each, statement) and has_one_use(each.tensor, program)
        ]
        for tensor in private:
            # Sums that have been narrowed to bytes are cheap to store, so wider work starts a new layer.
            is_finished = out in carried or tensor.dtype.itemsize == 1 < out.dtype.itemsize
            if (tensor in carried and is_finished) or size + sizes[tensor] > _MAX_OPERATIONS:
                continue
            size += sizes[tensor]
            if tensor in carried:
                carried[out] = carried[tensor]
            if carried.get(tensor) is not tensor:
                merges[tensor] = out
        sizes[out] = size
    return merges, carried
