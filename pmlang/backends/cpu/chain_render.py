"""Rendering a chain. A task takes one block of rows through each link, which is a function of its own."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from pmlang.backends.cpu.assembler import BYTE, POINTER, Function, Value
from pmlang.backends.cpu.chains import Chain, Link, chain
from pmlang.backends.cpu.convention import (
    CACHE_LINE,
    ENTRY,
    PARAMETERS,
    SCRATCH,
    SCRATCH_BYTES,
    Check,
    Launch,
)
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.nests import nests_of
from pmlang.backends.cpu.operands import with_copied_operands
from pmlang.backends.cpu.render import render_function
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.search import ranked
from pmlang.backends.cpu.tiles import pieces
from pmlang.backends.kernel.form import Kernel, Store
from pmlang.backends.kernel.partials import split_reductions
from pmlang.ir import Affine, Apply, Expr, Index, Load, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import INT64, UINT64
from pmlang.ir.traverse import rewrite, with_operands

_BLOCK_BYTES = 1 << 15
_SHARING_ROWS = 24  # a multiple of most tiles, and enough to pay for loading an operand that they share


class ChainRenderer:
    """The kernels `before` make copies for `chain` to read, and those `after` fold its blocks' results."""

    def __init__(self, whole: Chain, isa: InstructionSet) -> None:
        self.isa, self.handed, self.size = isa, whole.handed, _block_size(whole)
        *self.outer, self.rows = (index.extent for index in whole.links[0].rows)
        self.count = ceil_div(self.rows, self.size)
        self.before: list[Kernel] = []
        self.after: list[Kernel] = []
        self.schedules: list[Schedule] = []
        self.partials: dict[Tensor, int] = {}  # the results of one block, for each tensor that has them all
        self.chain = chain([self._scheduled(each) for each in whole.links])

    def __str__(self) -> str:
        return f"{self.size} rows through " + ", ".join(map(str, self.schedules))

    def _scheduled(self, link: Link) -> Link:
        rows, (tables, kernel) = link.rows, _with_numbered_rows(link)
        self.before += [each for each in tables if each not in self.before]
        if link.folds_rows:
            part, first, finish = split_reductions(kernel, self.count)
            kernel = first.reindexed({part: affine(0)}, {part: ()})
            self.after, self.partials = [finish], dict.fromkeys(kernel.writes, points(kernel.axes))
        block, row = (
            _first_block(Link(kernel, rows), self.size, self.handed),
            Index(rows[-1].number, self.size),
        )
        shared = [each for each in nests_of(block)[0].operands if row not in each.indices]
        self.schedules.append(replace(ranked(block, self.isa, shared)[0], joined=()))
        copies, kernel = with_copied_operands(kernel, self.schedules[-1], len(self.before), rows[-1])
        self.before += copies
        return Link(kernel, rows)

    def _scratch(self) -> tuple[dict[Tensor, int], int]:
        """Where each handed tensor's block lies, and the bytes of all. Two places serve in turn."""
        rows = self.rows * math.prod(self.outer)
        most = max(each.size // rows * self.size * each.dtype.itemsize for each in self.handed)
        most = ceil_div(most, CACHE_LINE) * CACHE_LINE
        return {each: k % 2 * most for k, each in enumerate(self.handed)}, min(len(self.handed), 2) * most

    def render(self) -> tuple[list[Function], Launch]:
        code, checks = Function(ENTRY, PARAMETERS), list[Check]()
        functions, (offsets, scratch_bytes) = [code], self._scratch()
        arguments, task, context, thread = code.parameters
        own_bytes = thread * context.offset(SCRATCH_BYTES, INT64).read(INT64)
        scratch = context.offset(SCRATCH, INT64).read(POINTER).offset(own_bytes, BYTE)
        most = max(len(each.kernel.tensors) for each in self.chain.links)
        table, place = code.here(f"alloca [{most} x ptr]", POINTER), self._place(task)

        def pointer(tensor: Tensor, steps: tuple[int, ...]) -> Value:
            if tensor in offsets:
                return scratch.offset(offsets[tensor], BYTE)
            steps = (*steps[:-1], self.partials.get(tensor, steps[-1] * self.size))
            start = arguments.offset(self.chain.tensors.index(tensor), POINTER).read(POINTER)
            return start.offset(sum(at * by for at, by in zip(place, steps)), tensor.dtype)

        for first, count, size in pieces(self.rows, self.size):
            with code.when(place[-1].equals(self.count - 1) if first else place[-1] < count):
                for link, schedule in zip(self.chain.links, self.schedules):
                    name, steps = f"link{len(functions)}", link.steps() or {}
                    block = _confined(_first_block(link, size, self.handed), steps)
                    function, tasks = render_function(
                        name, block, schedule, self.isa, checks, is_shared=False
                    )
                    functions.append(function)
                    pointers = {each.name: pointer(each, own) for each, own in steps.items()}
                    for slot, each in enumerate(block.tensors):
                        code.do(f"store {pointers[each.name]}, {table.offset(slot, POINTER)}")
                    with code.loop(0, tasks) as loop:
                        code.do(f"call void @{name}({table}, {loop.counter}, {context}, {thread})")
        return functions, Launch(math.prod(self.outer) * self.count, tuple(checks), scratch_bytes)

    def _place(self, task: Value) -> list[Value]:
        """A task's outer indices, and then its block."""
        remaining, place = task.to(UINT64), []
        for extent in (self.count, *reversed(self.outer)):
            place.append((remaining % extent).to(INT64))
            remaining = remaining / extent
        return place[::-1]


def _block_size(whole: Chain) -> int:
    row_bytes, is_sharing = 1, False
    for link in whole.links:
        steps = link.steps() or {}
        row_bytes = max(row_bytes, *(abs(own[-1]) * each.dtype.itemsize for each, own in steps.items()))
        is_sharing |= link.folds_rows or any(
            link.rows[-1] not in each.indices and len(each.indices) > 1 for each in link.kernel.loads
        )
    size = max(_BLOCK_BYTES // row_bytes, _SHARING_ROWS if is_sharing else 1)
    size -= size % _SHARING_ROWS if size > _SHARING_ROWS else 0
    rows = whole.links[0].rows[-1].extent
    # A size that leaves no rows over needs half the code.
    return next(
        (each for each in range(size, 0, -1) if rows % each == 0 and not is_sharing and 2 * each > size),
        min(size, rows),
    )


def _with_numbered_rows(link: Link) -> tuple[list[Kernel], Kernel]:
    """Where a row's number is an operand, as in a causal mask, it is loaded from a table that moves too."""
    tables: dict[Index, Load] = {}

    def loaded(operand: Expr) -> Expr:
        if not isinstance(operand, Affine):
            return operand
        used = [(row, by) for row in link.rows if (by := operand.coefficient(row))]
        total: Expr = operand - sum(affine(row) * by for row, by in used)
        for row, by in used:
            table = tables.setdefault(
                row, build.load(Tensor(f"\0numbers{row.extent}.{row.number}", (row.extent,), INT64), [row])
            )
            total = build.apply("add", total, build.apply("mul", table, affine(by)))
        return build.as_value(total)

    def rule(expr: Expr) -> Expr | None:
        return (
            with_operands(expr, [loaded(each) for each in expr.operands]) if isinstance(expr, Apply) else None
        )

    kernel = link.kernel.map(partial(rewrite, rule=rule))
    return [Kernel((row,), (Store(table, affine(row)),)) for row, table in tables.items()], kernel


def _first_block(link: Link, size: int, handed: Collection[Tensor]) -> Kernel:
    """The kernel of the first `size` rows. Any other block's is the same, with its tensors moved."""
    *outer, row = link.rows
    own = Index(row.number, size)
    values = dict.fromkeys(outer, affine(0)) | {row: affine(own)}
    kernel = link.kernel.reindexed(values, {**dict.fromkeys(outer, ()), row: (own,)})
    smaller = {
        each: Tensor(each.name, (each.size // points(link.rows) * size,), each.dtype) for each in handed
    }
    return kernel.renamed({each: smaller.get(each, each) for each in kernel.tensors})


def _confined(block: Kernel, steps: Mapping[Tensor, tuple[int, ...]]) -> Kernel:
    """Tensors that move end where the block does, since rendering reads ahead to the end of a tensor."""
    moving, ends = {each.name for each, own in steps.items() if any(own)}, dict[Tensor, int]()
    for load in (each for each in block.loads if each.tensor.name in moving):
        ends[load.tensor] = max(ends.get(load.tensor, 0), load.subscripts[0].high + 1)
    return block.renamed(
        {each: Tensor(each.name, (ends.get(each, each.size),), each.dtype) for each in block.tensors}
    )
