"""Rendering a chain. A task takes one block of rows through each link, which is a function of its own."""

from __future__ import annotations

import math
from dataclasses import replace

from pmlang.backends.cpu.assembler import BYTE, POINTER, Function, Value
from pmlang.backends.cpu.chains import Chain, Link, block_of, chain, with_numbered_rows
from pmlang.backends.cpu.costs import ranked
from pmlang.backends.cpu.evaluator import ENTRY, PARAMETERS, Checks
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.nests import nests_of
from pmlang.backends.cpu.operands import with_copied_operands
from pmlang.backends.cpu.render import render_function
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.tiles import pieces
from pmlang.backends.kernel.form import Kernel, points
from pmlang.backends.kernel.partials import split_reductions
from pmlang.ir import Index, Tensor, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import INT64, UINT64

_BLOCK_BYTES = 1 << 15
_SHARING_ROWS = 24  # a multiple of most tiles, and enough to pay for loading an operand that they share
_ALIGNMENT = 64


class Blocks:
    """`copies` run before the chain, and `finish`, if any, after it."""

    def __init__(self, whole: Chain, isa: InstructionSet) -> None:
        self.isa, self.handed, self.size = isa, whole.handed, _block_size(whole)
        *self.outer, self.rows = (index.extent for index in whole.links[0].rows)
        self.count = ceil_div(self.rows, self.size)
        self.copies: list[Kernel] = []
        self.finish: Kernel | None = None
        self.schedules: list[Schedule] = []
        self.partials: dict[Tensor, int] = {}  # the results of one block, for each tensor that has them all
        self.links = [self._scheduled(each) for each in whole.links]
        self.chain = chain(self.links)

    @property
    def tasks(self) -> int:
        return math.prod(self.outer) * self.count

    def _scheduled(self, link: Link) -> Link:
        rows, (tables, kernel) = link.rows, with_numbered_rows(link)
        self.copies += [each for each in tables if each not in self.copies]
        if link.folds_rows:
            part, first, self.finish = split_reductions(kernel, self.count)
            kernel = first.reindexed({part: affine(0)}, {part: ()})
            self.partials = dict.fromkeys(kernel.writes, points(kernel.axes))
        block = block_of(Link(kernel, rows), self.size, self.handed)
        shared = [
            each
            for each in nests_of(block)[0].operands
            if Index(rows[-1].number, self.size) not in each.indices
        ]
        self.schedules.append(replace(ranked(block, self.isa, shared)[0], joined=()))
        copies, kernel = with_copied_operands(kernel, self.schedules[-1], len(self.copies), rows[-1])
        self.copies += copies
        return Link(kernel, rows)

    def _scratch(self) -> tuple[dict[Tensor, int], int]:
        """Where each handed tensor's block lies, and the bytes of all. Two places serve in turn."""
        rows = self.rows * math.prod(self.outer)
        most = max(each.size // rows * self.size * each.dtype.itemsize for each in self.handed)
        most = ceil_div(most, _ALIGNMENT) * _ALIGNMENT
        return {each: k % 2 * most for k, each in enumerate(self.handed)}, min(len(self.handed), 2) * most

    def render(self, checks: Checks) -> tuple[list[Function], int]:
        """The functions, and the bytes of scratch memory that a thread needs."""
        code = Function(ENTRY, PARAMETERS)
        functions, (offsets, scratch_bytes) = [code], self._scratch()
        arguments, task, context, thread = code.parameters
        base, step = context.offset(2, INT64).read(POINTER), context.offset(3, INT64).read(INT64)
        scratch = {each: base.offset(thread * step + offset, BYTE) for each, offset in offsets.items()}
        table = code.here(f"alloca [{max(len(each.kernel.tensors) for each in self.links)} x ptr]", POINTER)
        remaining = task.to(UINT64)
        place: list[Value] = []
        for extent in (self.count, *reversed(self.outer)):
            place.insert(0, (remaining % extent).to(INT64))
            remaining = remaining / extent

        def pointer(tensor: Tensor, steps: tuple[int, ...]) -> Value:
            steps = (*steps[:-1], self.partials.get(tensor, steps[-1] * self.size))
            start = arguments.offset(self.chain.tensors.index(tensor), POINTER).read(POINTER)
            return start.offset(sum(at * by for at, by in zip(place, steps)), tensor.dtype)

        for first, count, size in pieces(self.rows, self.size):
            with code.when(place[-1].equals(self.count - 1) if first else place[-1] < count):
                for link, schedule in zip(self.links, self.schedules):
                    block, steps = block_of(link, size, self.handed), link.steps()
                    assert steps is not None
                    name = f"link{len(functions)}"
                    function, tasks = render_function(
                        name, block, schedule, self.isa, checks, is_shared=False
                    )
                    functions.append(function)
                    tensors = {each.name: each for each in link.kernel.tensors}
                    for slot, each in enumerate(tensors[each.name] for each in block.tensors):
                        own = scratch[each] if each in scratch else pointer(each, steps[each])
                        code.do(f"store {own}, {table.offset(slot, POINTER)}")
                    with code.loop(0, tasks) as loop:
                        code.do(f"call void @{name}({table}, {loop.counter}, {context}, {thread})")
        return functions, scratch_bytes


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
