"""The CPU's schedules and rendering, as planning asks for them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import llvmlite

from pmlang.backends.cpu.codegen.render import render
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.runtime import jit
from pmlang.backends.cpu.scheduling import groups, operands
from pmlang.backends.cpu.scheduling.layouts import slides, with_channels_last, with_whole_convolutions
from pmlang.backends.cpu.scheduling.recipe import in_parts, scheduled
from pmlang.backends.cpu.scheduling.rewrites import (
    in_pieces,
    nan_test,
    with_absent_rows_skipped,
    with_idle_axes_folded,
    with_joined_axes,
    with_narrow_sums,
    with_phases,
    with_wide_products,
)
from pmlang.backends.cpu.scheduling.schedule import Schedule
from pmlang.backends.cpu.scheduling.search import ranked
from pmlang.backends.cpu.scheduling.softmax import with_short_softmaxes
from pmlang.backends.cpu.scheduling.tasks import divide, parts_for
from pmlang.backends.cpu.scheduling.winograd import Winograd, WinogradNests, as_winograd
from pmlang.backends.kernel.form import Kernel
from pmlang.backends.kernel.grouping import Group, with_groups_in_passes
from pmlang.backends.kernel.layouts import follow_operands, follow_readers
from pmlang.backends.kernel.masks import with_frontiers, with_frontiers_inlined, with_masked_sums
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.loops.nest import Node
from pmlang.backends.loops.recurrences import shorten_recurrences
from pmlang.backends.planning.backend import MAX_CANDIDATES, Code, Stage
from pmlang.errors import UnsupportedError
from pmlang.ir import Apply, Program, Tensor
from pmlang.ir.definitions import map_stretches
from pmlang.ir.dtypes import FLOAT16, FLOAT64, DType
from pmlang.passes.loops import tiled
from pmlang.passes.precompute import with_narrow_weights

_MAX_BUFFERS = 256


@dataclass(frozen=True)
class CpuBackend:
    isa: InstructionSet
    measure: Callable[[Sequence[Sequence[Code]]], list[float]]
    max_buffers: int = _MAX_BUFFERS
    is_host: bool = True
    widest_float: DType = FLOAT64
    max_temporary_bytes = sys.maxsize

    @property
    def signature(self) -> str:
        return f"{self.isa} {llvmlite.__version__}"

    def bytes_of(self, tensor: Tensor) -> int:
        return tensor.size * tensor.dtype.itemsize

    def prepare(self, program: Program) -> Program:
        program = map_stretches(
            tiled(program), lambda stretch: self._laid_out(with_masked_sums(with_frontiers_inlined(stretch)))
        )
        return with_narrow_weights(program)

    def _laid_out(self, program: Program) -> Program:
        if not any(slides(load) for statement in program.statements for load in statement.loads):
            return follow_readers(follow_operands(program))
        return with_channels_last(with_whole_convolutions(follow_readers(program)))

    def arrange(self, kernel: Kernel, packer: Packer) -> Kernel:
        self._refuse_types(kernel)
        is_whole = with_narrow_sums(kernel, packer, self.isa) is not kernel
        if not is_whole and (convolution := as_winograd(kernel, packer, self.isa)):
            return convolution
        kernel = operands.with_ordered_terms(with_phases(with_idle_axes_folded(kernel)), packer)
        kernel = with_narrow_sums(with_wide_products(kernel), packer, self.isa)
        packed = operands.packable(kernel, packer)
        if not packed:
            return kernel
        return operands.with_packed_weights(kernel, ranked(kernel, self.isa, packed)[0], packer)

    def group(self, kernels: list[Kernel], results: Collection[Tensor]) -> list[Kernel]:
        passes = with_short_softmaxes(kernels, results)
        return with_groups_in_passes(with_frontiers(passes, results), results, groups.LIMITS)

    def _refuse_types(self, kernel: Kernel) -> None:
        for dtype in dict.fromkeys(part.dtype for part in kernel.parts):
            if dtype.itemsize > 8 or (dtype == FLOAT16 and not self.isa.converts_float16):
                raise UnsupportedError(f"this processor can't compute in {dtype}", kernel.label.source)

    def schedules(self, kernel: Kernel) -> list[Schedule] | list[None]:
        if isinstance(kernel, Group | Winograd):
            return [None]
        best = ranked(kernel, self.isa)[:MAX_CANDIDATES]
        return [replace(schedule, parts=parts_for(kernel, schedule)) for schedule in best]

    def stages(self, kernel: Kernel, schedule: Schedule) -> list[Stage]:
        if isinstance(kernel, Winograd):
            nests, words = WinogradNests(kernel, self.isa), f"Winograd {kernel.side}×{kernel.side}"
            return [
                Stage(own, partial(self._render, nest, words))
                for own, nest in (nests.image(), nests.results())
            ]
        if pieces := in_pieces(kernel):
            return list(map(self._default_stage, pieces))
        if group := kernel if isinstance(kernel, Group) else groups.alone(kernel, schedule):
            blocked = groups.GroupNest(group, self.isa)
            main = Stage(blocked.group, partial(self._render, blocked.nest, str(blocked)))
            return [*map(self._default_stage, blocked.before), main, *map(self._default_stage, blocked.after)]
        epilogue: list[Kernel] = []
        scans, may_be_nan = nan_test(kernel) if schedule.parts == 1 else ([], None)
        copies, kernel = operands.with_copied_operands(kernel, schedule)
        tests, kernel = with_absent_rows_skipped(kernel)
        kernel = with_joined_axes(kernel, schedule)
        if schedule.parts > 1:
            kernel, nest, finish = in_parts(kernel, schedule)
            epilogue.append(finish)
        else:
            nest = scheduled(kernel, schedule, divide(kernel, schedule, None), {}, may_be_nan=may_be_nan)
        if may_be_nan:  # the kernel lists what its nest reads
            first, *others = kernel.stores
            either = Apply("where", (may_be_nan, first.value, first.value), first.value.dtype)
            kernel = replace(kernel, stores=(replace(first, value=either), *others))
        main = Stage(kernel, partial(self._render, nest, schedule), nest)
        before = [piece for step in scans + copies + tests for piece in in_pieces(step) or [step]]
        return [*map(self._default_stage, before), main, *map(self._default_stage, epilogue)]

    def _default_stage(self, kernel: Kernel) -> Stage:
        schedule = ranked(kernel, self.isa)[0]
        kernel = with_joined_axes(kernel, schedule)
        nest = scheduled(kernel, schedule, divide(kernel, schedule, None), {})
        return Stage(kernel, partial(self._render, nest, schedule), nest)

    def joined_trips(self, loop: object, buffers: object) -> None:
        """Its kernels' own nests are joined instead."""

    def serial_stage(self, kernel: Kernel, nest: Node) -> Stage:
        nest = shorten_recurrences(nest)
        return Stage(kernel, partial(self._render, nest, "whole loop"), nest)

    def _render(self, nest: Node, schedule: Hashable, kernel: Kernel) -> Code:
        source, launch = render(nest, kernel.tensors, self.isa)
        jit.start_compiling(self.isa, source)
        return Code(kernel, schedule, source, launch, nest)
