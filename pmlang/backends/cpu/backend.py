"""The CPU's schedules and rendering, as planning asks for them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import llvmlite

from pmlang.backends.cpu import jit, operands
from pmlang.backends.cpu.assembler import Function, module
from pmlang.backends.cpu.chain_render import ChainRenderer
from pmlang.backends.cpu.chains import Chain, with_chains
from pmlang.backends.cpu.column_folds import in_memory_order
from pmlang.backends.cpu.convention import ENTRY, Check, Launch
from pmlang.backends.cpu.integer_sums import with_narrow_sums
from pmlang.backends.cpu.layouts import slides, with_channels_last, with_whole_convolutions
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.nests import nests_of
from pmlang.backends.cpu.render import render_function
from pmlang.backends.cpu.rewrites import (
    with_absent_rows_skipped,
    with_idle_axes_folded,
    with_joined_axes,
    with_phases,
    without_cases,
)
from pmlang.backends.cpu.scatters import privatised
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.search import ranked
from pmlang.backends.cpu.tasks import parts_for
from pmlang.backends.cpu.winograd import with_winograd
from pmlang.backends.kernel.backend import Code, Stage
from pmlang.backends.kernel.form import Kernel
from pmlang.backends.kernel.layouts import follow_readers
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.partials import split_reductions
from pmlang.backends.kernel.tuner import MAX_CANDIDATES
from pmlang.errors import UnsupportedError
from pmlang.ir import Index, Program, Tensor
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import FLOAT16

_MAX_BUFFERS = 256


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
        kernel = with_narrow_sums(kernel)
        packed = operands.packable(nests_of(kernel)[0], packer)
        if not packed:
            return kernel
        return operands.with_packed_weights(kernel, ranked(kernel, self.isa, packed)[0], packer)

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

    def stages(self, kernel: Kernel, schedule: Schedule) -> list[Stage]:
        if isinstance(kernel, Chain):
            return self._chain_stages(kernel)
        if rewritten := privatised(kernel) or in_memory_order(kernel, schedule):
            return list(map(self._default_stage, rewritten))
        kernel, epilogue = without_cases(kernel)
        copies, kernel = operands.with_copied_operands(kernel, schedule)
        tests, kernel = with_absent_rows_skipped(kernel)
        kernel, part = with_joined_axes(kernel, schedule), None
        if schedule.parts > 1:
            cut = kernel.reductions[0].over[0]
            part, kernel, finish = split_reductions(kernel, ceil_div(cut.extent, schedule.share(cut)))
            epilogue.insert(0, finish)
        main = Stage(kernel, partial(self._render, schedule, part))
        return [*map(self._default_stage, copies + tests), main, *map(self._default_stage, epilogue)]

    def _default_stage(self, kernel: Kernel) -> Stage:
        schedule = ranked(kernel, self.isa)[0]
        return Stage(with_joined_axes(kernel, schedule), partial(self._render, schedule, None))

    def _render(self, schedule: Schedule, part: Index | None, kernel: Kernel) -> Code:
        checks: list[Check] = []
        function, tasks = render_function(ENTRY, kernel, schedule, self.isa, checks, part)
        collides = kernel.repetition is not None and kernel.repetition.collides
        return self._code(kernel, schedule, [function], Launch(tasks, tuple(checks), collides=collides))

    def _chain_stages(self, chain: Chain) -> list[Stage]:
        renderer = ChainRenderer(chain, self.isa)
        main = Stage(renderer.chain, lambda kernel: self._code(kernel, str(renderer), *renderer.render()))
        return [*map(self._default_stage, renderer.before), main, *map(self._default_stage, renderer.after)]

    def _code(self, kernel: Kernel, schedule: Hashable, functions: list[Function], launch: Launch) -> Code:
        source = module(functions, self.isa.attributes)
        jit.start_compiling(self.isa, source)
        return Code(kernel, schedule, source, launch)
