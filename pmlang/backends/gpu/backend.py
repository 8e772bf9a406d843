"""The GPU's side of planning: which template serves a kernel, and with what schedule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial

from pmlang.backends.gpu.attending import Attending, render_attending
from pmlang.backends.gpu.attending_schedules import attending_schedules, max_width
from pmlang.backends.gpu.binned import Binned, binned_schedules, render_binned
from pmlang.backends.gpu.capabilities import Capabilities, stored_bytes
from pmlang.backends.gpu.direct import Direct, render_direct
from pmlang.backends.gpu.direct_schedules import direct_schedules
from pmlang.backends.gpu.streaming import MAX_WIDTH, Streaming, render_streaming, streaming_schedules
from pmlang.backends.gpu.sweeps import MAX_TERMS
from pmlang.backends.gpu.tiled import Tiled, render_tiled
from pmlang.backends.gpu.tiled_schedules import tiled_schedules
from pmlang.backends.kernel.attention import find_attention, join_attention, split_attention
from pmlang.backends.kernel.backend import Code, Stage
from pmlang.backends.kernel.contraction import Contraction, find_contraction
from pmlang.backends.kernel.form import Kernel, stride
from pmlang.backends.kernel.fusion import REGISTER_ROW
from pmlang.backends.kernel.layouts import follow_readers
from pmlang.backends.kernel.loops import tidy
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.partials import Split, split_reductions
from pmlang.backends.kernel.two_way import is_two_way, join_two_way
from pmlang.errors import LimitError
from pmlang.ir import Expr, Index, Program, Reduce, Tensor
from pmlang.ir.affine import points
from pmlang.ir.dtypes import FLOAT32
from pmlang.ir.primitives import FOLDS
from pmlang.ir.traverse import loads, replace_parts

Measure = Callable[[Sequence[Sequence[Code]]], list[float]]
Schedule = Direct | Streaming | Tiled | Binned

_USUAL_BLOCKS = 32  # a block of rows is scheduled for this share of the device's cores


class GpuBackend:
    """It needs a device only to `measure`, so code can be generated for any capabilities."""

    def __init__(self, capabilities: Capabilities, measure: Measure | None = None) -> None:
        self.capabilities, self._measure = capabilities, measure
        self.max_buffers, self.widest_float = capabilities.max_buffers, FLOAT32
        self.signature = repr((replace(capabilities, features=frozenset()), sorted(capabilities.features)))

    def for_blocks(self) -> GpuBackend:
        """For kernels that will be given a Repetition, whose count takes a binding."""
        own = self.capabilities
        cores = max(own.cores // _USUAL_BLOCKS, 1)
        return GpuBackend(replace(own, max_buffers=own.max_buffers - 1, cores=cores))

    def bytes_of(self, tensor: Tensor) -> int:
        capabilities = self.capabilities
        capabilities.element(tensor.dtype)  # which refuses a type that the device lacks
        size = stored_bytes(tensor)
        if size > capabilities.max_binding_bytes:
            name = tensor.name.split("\0")[0]
            raise LimitError(
                f"'{name}' takes {size:,} bytes, and {capabilities.name} "
                f"can bind at most {capabilities.max_binding_bytes:,} as one array"
            )
        return size

    def prepare(self, program: Program) -> Program:
        program = follow_readers(join_attention(program, max_width(self.capabilities)))
        return join_two_way(program, MAX_WIDTH)

    def arrange(self, kernel: Kernel, packer: Packer) -> Kernel:
        contraction = _worth_tiling(kernel)
        return kernel if contraction is None else _with_packed_weights(kernel, contraction, packer)

    def group(self, kernels: list[Kernel], results: Collection[Tensor]) -> list[Kernel]:
        return kernels

    def schedules(self, kernel: Kernel) -> Sequence[Hashable]:
        capabilities = self.capabilities
        for each in kernel.reductions:
            if points(each.over) > MAX_TERMS:
                raise LimitError(
                    f"a GPU reduces at most {MAX_TERMS:,} terms at once, not {points(each.over):,}"
                )
        may_split = self._has_room_to_split(kernel)
        if special := [each for each in self._special(kernel) if may_split or each.parts == 1]:
            return special
        return [*binned_schedules(kernel, capabilities), *direct_schedules(kernel, capabilities, may_split)]

    def _special(self, kernel: Kernel) -> Sequence[Streaming | Tiled]:
        """The schedules of the template that is made for this kernel's structure, if there is one."""
        if found := find_attention(kernel):
            return attending_schedules(kernel, *found, self.capabilities)
        if is_two_way(kernel):
            return streaming_schedules(kernel, self.capabilities)
        contraction = _worth_tiling(kernel)
        return tiled_schedules(kernel, contraction, self.capabilities) if contraction else []

    def _has_room_to_split(self, kernel: Kernel) -> bool:
        """Whether both halves of a split could bind their buffers, the parts' results among them."""
        if not kernel.reductions:
            return False
        _, *halves = _split(kernel, 2)
        return all(len(each.tensors) + bool(each.checks) <= self.max_buffers for each in halves)

    def stages(self, kernel: Kernel, schedule: Schedule) -> list[Stage]:
        if isinstance(schedule, Binned):
            return [Stage(kernel, partial(render_binned, schedule=schedule, capabilities=self.capabilities))]
        if schedule.parts == 1:
            return [Stage(kernel, partial(self._render, kernel, schedule, None))]
        part, first, finish = _split(kernel, schedule.parts)
        (finish,) = tidy(finish)
        last = direct_schedules(finish, self.capabilities, may_split=False)[0]
        return [
            Stage(first, partial(self._render, kernel, schedule, part)),
            Stage(finish, partial(self._render, finish, last, None)),
        ]

    def _render(
        self, whole: Kernel, schedule: Direct | Streaming | Tiled, part: Index | None, kernel: Kernel
    ) -> Code:
        """`kernel` is `whole`, or the first half of its split."""
        if isinstance(schedule, Direct):
            return render_direct(kernel, schedule, self.capabilities, part)
        if isinstance(schedule, Streaming):
            return render_streaming(kernel, schedule, self.capabilities, part)
        if isinstance(schedule, Attending) and (found := find_attention(whole)):
            return render_attending(kernel, *found, schedule, self.capabilities, part)
        contraction = find_contraction(whole)
        assert contraction is not None
        return render_tiled(kernel, contraction, schedule, self.capabilities, part)

    def measure(self, candidates: Sequence[Sequence[Code]]) -> list[float]:
        assert self._measure is not None, "there is no device to time them on"
        return self._measure(candidates)


def _split(kernel: Kernel, parts: int) -> Split:
    found = find_attention(kernel)
    return split_attention(kernel, found[0], parts) if found else split_reductions(kernel, parts)


def _worth_tiling(kernel: Kernel) -> Contraction | None:
    contraction = find_contraction(kernel)
    if contraction is None or (contraction.folds and contraction.sizes[3] <= REGISTER_ROW):
        return None
    return contraction


def _with_packed_weights(kernel: Kernel, contraction: Contraction, packer: Packer) -> Kernel:
    """Lay out each operand that is made of weights as [term][row or column], which needs no transposing."""
    reduction = contraction.reduction
    sides = dict.fromkeys(contraction.row_operands, contraction.rows)
    sides |= dict.fromkeys(contraction.column_operands, contraction.columns)
    weights = [each for each, side in sides.items() if packer.can_pack(each) and side[-1] in each.indices]
    if not weights:
        return kernel
    over = _term_order(reduction, [each for each in sides if each not in weights])
    packed: dict[Expr, Expr] = {
        each: packer.pack(each, (*contraction.batch, *over, *sides[each]), 4 if len(sides[each]) == 1 else 1)
        for each in weights
    }
    return kernel.replaced({reduction: Reduce(reduction.op, over, replace_parts(contraction.body, packed))})


def _term_order(reduction: Reduce, operands: Sequence[Expr]) -> tuple[Index, ...]:
    """Innermost, an index that whole tiles stay within, so that padding is tested once a tile."""

    def merit(index: Index) -> tuple[bool, bool, int]:
        steps = [stride(load, index) for load in loads(*operands)]
        return index.extent % 8 == 0, index.extent >= 8 and 1 in steps, min(index.extent & -index.extent, 32)

    best = max(reversed(reduction.over), key=merit)
    if reduction.op not in FOLDS or best.extent % 8:
        return reduction.over
    return *(index for index in reduction.over if index is not best), best
