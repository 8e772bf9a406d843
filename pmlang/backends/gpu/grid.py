"""Numbering the workgroups of a dispatch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from pmlang.backends.gpu.bindings import BLOCK_NUMBER
from pmlang.backends.gpu.emitter import Emitter
from pmlang.backends.gpu.shader import Value
from pmlang.backends.gpu.slices import work
from pmlang.backends.kernel.backend import Code
from pmlang.errors import LimitError
from pmlang.ir import Affine
from pmlang.ir.affine import ceil_div

MAX_PER_AXIS = 65535


class Launch(NamedTuple):
    """Its bindings are `reads` arguments, then `writes`, then the error word if it `has_checks`."""

    grid: tuple[int, int]
    reads: int
    writes: int
    has_checks: bool = False
    group_work: int = 0  # of one workgroup, as `slices.work` counts it

    def repeated(self, blocks: int) -> Launch:
        return self._replace(grid=(self.grid[0], blocks))


class Grid:
    """`groups` workgroups of `threads` threads, folded into two axes if one can't hold them.

    A kernel that is repeated has the blocks of rows along its second axis.
    """

    def __init__(self, emitter: Emitter, groups: int, threads: int) -> None:
        if groups * threads >= 2**32:
            raise LimitError(
                f"a kernel would need {groups * threads:,} threads, and the limit is {2**32 - 1:,}"
            )
        self._emitter, self._threads = emitter, threads
        rows = ceil_div(groups, MAX_PER_AXIS)
        self._shape = columns, _ = ceil_div(groups, rows), rows
        if repetition := emitter.kernel.repetition:
            if rows > 1:
                raise LimitError("one block of rows needs too many workgroups")
            blocks = emitter.value(repetition.blocks, {})
            emitter.shader.line(f"if ({BLOCK_NUMBER} >= u32({blocks})) {{ return; }}")
        number = emitter.shader.fresh("group.x" if rows == 1 else f"group.y * {columns}u + group.x", "u32")
        if rows * columns > groups:
            emitter.shader.line(f"if ({number} >= {groups}u) {{ return; }}")
        self.group: Affine = emitter.variable(number, groups)
        self.thread: Affine = emitter.variable(Value("thread", "u32"), threads)

    def code(self, schedule: Hashable) -> Code:
        kernel = self._emitter.kernel
        group_work = ceil_div(work(kernel), self._shape[0] * self._shape[1])
        launch = Launch(self._shape, len(kernel.reads), len(kernel.writes), bool(kernel.checks), group_work)
        return Code(kernel, schedule, self._emitter.source(self._threads), launch)


def power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
