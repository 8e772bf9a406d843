"""The CPU's schedules and rendering, as planning asks for them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import llvmlite

from pmlang.backends.cpu import operands
from pmlang.backends.cpu.assembler import Function, module
from pmlang.backends.cpu.blocks import Blocks
from pmlang.backends.cpu.chains import Chain, with_chains
from pmlang.backends.cpu.costs import ranked
from pmlang.backends.cpu.evaluator import ENTRY, Checks
from pmlang.backends.cpu.layouts import slides, with_channels_last, with_whole_convolutions
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.nests import nests_of
from pmlang.backends.cpu.objects import compiled
from pmlang.backends.cpu.render import render_function, share_of
from pmlang.backends.cpu.rewrites import (
    with_absent_rows_skipped,
    with_idle_axes_folded,
    with_joined_axes,
    with_phases,
    without_cases,
)
from pmlang.backends.cpu.scatters import privatised
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.tasks import parts_for
from pmlang.backends.cpu.winograd import with_winograd
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.form import Kernel
from pmlang.backends.kernel.layouts import follow_readers
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.partials import split_reductions
from pmlang.backends.kernel.tuner import MAX_CANDIDATES
from pmlang.errors import UnsupportedError
from pmlang.ir import Index, Program, Site, Tensor
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import FLOAT16

_MAX_BUFFERS = 256


@dataclass(frozen=True)
class Launch:
    tasks: int
    checks: tuple[tuple[int, Site], ...]  # the extent and the place of each, by its number
    scratch: int = 0  # bytes for each thread


@dataclass(frozen=True)
class CpuBackend:
    isa: InstructionSet
    measure: Callable[[Sequence[Sequence[Code]]], list[float]]
    uses_winograd: bool = True
    max_buffers: int = _MAX_BUFFERS

    @property
    def signature(self) -> str:
        return f"{self.isa} {llvmlite.__version__} {self.uses_winograd}"

    def bytes_of(self, tensor: Tensor) -> int:
        return tensor.size * tensor.dtype.itemsize

    def prepare(self, program: Program) -> Program:
        program = follow_readers(program)
        if not any(slides(load) for statement in program.statements for load in statement.loads):
            return program
        program = with_channels_last(with_whole_convolutions(program))
        return with_winograd(program) if self.uses_winograd else program

    def arrange(self, kernel: Kernel, packer: Packer) -> Kernel:
        self._refuse_types(kernel)
        kernel = operands.with_ordered_terms(with_phases(with_idle_axes_folded(kernel)), packer)
        packed = operands.packable(nests_of(kernel)[0], packer)
        return (
            operands.with_packed_weights(kernel, ranked(kernel, self.isa, packed)[0], packer)
            if packed
            else kernel
        )

    def group(self, kernels: list[Kernel], results: Collection[Tensor]) -> list[Kernel]:
        return with_chains(kernels, results, lambda kernel: ranked(kernel, self.isa)[0].cycles)

    def _refuse_types(self, kernel: Kernel) -> None:
        for dtype in dict.fromkeys(each.dtype for each in kernel.parts):
            if dtype.itemsize > 8 or (dtype == FLOAT16 and not self.isa.converts_float16):
                raise UnsupportedError(f"this processor can't compute in {dtype}", kernel.label.source)

    def schedules(self, kernel: Kernel) -> list[Schedule] | list[None]:
        if isinstance(kernel, Chain):
            return [None]
        return [
            replace(each, parts=parts_for(kernel, each)) for each in ranked(kernel, self.isa)[:MAX_CANDIDATES]
        ]

    def render(self, kernel: Kernel, schedule: Schedule) -> list[Code]:
        if isinstance(kernel, Chain):
            return self._chain(kernel)
        if stages := privatised(kernel):
            return list(map(self._plain, stages))
        kernel, epilogue = without_cases(kernel)
        copies, kernel = operands.with_copied_operands(kernel, schedule)
        tests, kernel = with_absent_rows_skipped(kernel)
        kernel, part = with_joined_axes(kernel, schedule), None
        if schedule.parts > 1:
            cut = kernel.reductions[0].over[0]
            part, kernel, finish = split_reductions(kernel, ceil_div(cut.extent, share_of(cut, schedule)))
            epilogue.insert(0, finish)
        return [
            *map(self._plain, copies + tests),
            self._single(kernel, schedule, part),
            *map(self._plain, epilogue),
        ]

    def _plain(self, kernel: Kernel) -> Code:
        schedule = ranked(kernel, self.isa)[0]
        return self._single(with_joined_axes(kernel, schedule), schedule)

    def _single(self, kernel: Kernel, schedule: Schedule, part: Index | None = None) -> Code:
        checks: Checks = []
        function, tasks = render_function(ENTRY, kernel, schedule, self.isa, checks, part)
        return self._code(kernel, schedule, [function], Launch(tasks, tuple(checks)))

    def _chain(self, chain: Chain) -> list[Code]:
        blocks = Blocks(chain, self.isa)
        checks: Checks = []
        functions, scratch = blocks.render(checks)
        schedule = f"{blocks.size} rows through " + ", ".join(map(str, blocks.schedules))
        code = self._code(blocks.chain, schedule, functions, Launch(blocks.tasks, tuple(checks), scratch))
        return [*map(self._plain, blocks.copies), code, *map(self._plain, filter(None, [blocks.finish]))]

    def _code(self, kernel: Kernel, schedule: Hashable, functions: list[Function], launch: Launch) -> Code:
        source = module(functions, self.isa.attributes)
        self._start_compiling(source)
        return Code(kernel, schedule, source, launch)

    def _start_compiling(self, source: str) -> None:
        compiled(self.isa, source)
