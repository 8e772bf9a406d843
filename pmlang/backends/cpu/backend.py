"""The CPU's schedules and rendering, as planning asks for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import llvmlite

from pmlang.backends.cpu import operands
from pmlang.backends.cpu.costs import ranked
from pmlang.backends.cpu.evaluator import Evaluator
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.nests import nests_of
from pmlang.backends.cpu.render import Renderer, share_of
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.tasks import divide, parts_for
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.form import Kernel, points
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.partials import split_reductions
from pmlang.backends.kernel.tuner import MAX_CANDIDATES
from pmlang.errors import UnsupportedError
from pmlang.ir import Index, Program, Site, Tensor, affine, unravel
from pmlang.ir.dtypes import FLOAT16

_MAX_BUFFERS = 256
_BYTES_PER_CYCLE = 16


@dataclass(frozen=True)
class Launch:
    image: bytes  # object code
    tasks: int
    checks: tuple[tuple[int, Site], ...]  # the extent and the place of each, by its number


@dataclass(frozen=True)
class CpuBackend:
    isa: InstructionSet
    measure: Callable[[Sequence[Sequence[Code]]], list[float]]
    max_buffers: int = _MAX_BUFFERS

    @property
    def signature(self) -> str:
        return f"{self.isa} {llvmlite.__version__}"

    def bytes_of(self, tensor: Tensor) -> int:
        return tensor.size * tensor.dtype.itemsize

    def prepare(self, program: Program) -> Program:
        return program

    def arrange(self, kernel: Kernel, packer: Packer) -> Kernel:
        self._refuse_types(kernel)
        packed = operands.packable(nests_of(kernel)[0], packer)
        if not packed and all(len(each.over) < 2 for each in kernel.reductions):
            return kernel
        _, best = ranked(kernel, self.isa, packed)[0]
        kernel = operands.with_ordered_terms(kernel, best, packer)
        return operands.with_packed_weights(kernel, best, packer)

    def _refuse_types(self, kernel: Kernel) -> None:
        for dtype in dict.fromkeys(each.dtype for each in kernel.parts):
            if (
                dtype.kind == "c"
                or dtype.itemsize > 8
                or (dtype == FLOAT16 and not self.isa.converts_float16)
            ):
                raise UnsupportedError(f"this processor can't compute in {dtype}", kernel.label.source)

    def schedules(self, kernel: Kernel) -> list[Schedule]:
        return [
            replace(each, parts=parts_for(kernel, each, cycles))
            for cycles, each in ranked(kernel, self.isa)[:MAX_CANDIDATES]
        ]

    def render(self, kernel: Kernel, schedule: Schedule) -> list[Code]:
        cycles = ranked(kernel, self.isa)[0][0]
        copies, kernel = operands.with_copied_operands(kernel, schedule)
        codes = [self._plain(each) for each in copies]
        kernel = _with_joined_axes(kernel, schedule)
        if schedule.parts == 1:
            return [*codes, self._code(kernel, schedule, cycles)]
        cut = kernel.reductions[0].over[0]
        split = split_reductions(kernel, -(-cut.extent // share_of(cut, schedule)))
        return [*codes, self._code(split.first, schedule, cycles, split.part), self._plain(split.finish)]

    def _plain(self, kernel: Kernel) -> Code:
        cycles, schedule = ranked(kernel, self.isa)[0]
        return self._code(_with_joined_axes(kernel, schedule), schedule, cycles)

    def _code(self, kernel: Kernel, schedule: Schedule, cycles: float, part: Index | None = None) -> Code:
        moved = sum(min(each.size, 4 * points(kernel.axes)) * each.dtype.itemsize for each in kernel.tensors)
        tasks = divide(kernel, schedule, cycles + moved / _BYTES_PER_CYCLE, part)
        evaluator = Evaluator(kernel, self.isa)
        Renderer(evaluator, kernel, schedule, tasks, part).render()
        source = evaluator.code.text(f'"min-legal-vector-width"="{8 * self.isa.vector_bytes}"')
        return Code(
            kernel, schedule, source, Launch(self.isa.compile(source), tasks.count, tuple(evaluator.checks))
        )


def _with_joined_axes(kernel: Kernel, schedule: Schedule) -> Kernel:
    run = [axis for axis in kernel.axes if axis.number in schedule.joined]
    if not run:
        return kernel
    joined = Index(run[-1].number, points(run))
    values = dict(zip(run, unravel(affine(joined), [axis.extent for axis in run])))
    return kernel.reindexed(values, {axis: [joined] if axis is run[-1] else [] for axis in run})
