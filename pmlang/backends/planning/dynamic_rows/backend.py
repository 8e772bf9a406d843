"""A back end that passes each kernel on to a device's own, cut to one block of rows."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pmlang.backends.kernel.form import Kernel, Repetition
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.loops.nest import Node
from pmlang.backends.planning.backend import Backend, Code, Stage
from pmlang.backends.planning.dynamic_rows.cutting import Cut, with_folds_by_block
from pmlang.backends.planning.dynamic_rows.marks import BLOCK, Marks, refusal
from pmlang.errors import LimitError
from pmlang.ir import Program, Tensor
from pmlang.ir.affine import ceil_div

_SCRATCH_GRAIN = 16  # elements, so that each block's scratch starts on a cache line


class BlockLaunch(NamedTuple):
    """A launch, before the room for blocks is known."""

    inner: Any
    prime: int | None  # of the blocks that it is repeated for, if it is
    places: tuple[int | None, ...]  # of each of the code's arguments among the step's; None for the counts


class BlockBackend:
    def __init__(self, inner: Backend, marks: Marks) -> None:
        self._inner, self._marks = inner, marks
        self.signature = f"{inner.signature} in blocks of {BLOCK} marked {marks.primes}"
        self.updates_states = False
        self.max_buffers, self.widest_float = inner.max_buffers, inner.widest_float

    def bytes_of(self, tensor: Tensor) -> int:
        """Its marked size says nothing about whether the real one will fit."""
        return tensor.size * tensor.dtype.itemsize

    def most_rows(self, tensor: Tensor) -> int:
        """About how many rows of a tensor the device can address, with positions of 32 bits."""
        prime = self._marks.of(tensor.size)
        assert prime is not None
        rows = prime * BLOCK
        width = ceil_div(tensor.size, rows)
        while rows > BLOCK and not self._fits(Tensor(tensor.name, (rows * width,), tensor.dtype)):
            rows = rows * 15 // 16
        return rows

    def _fits(self, tensor: Tensor) -> bool:
        with suppress(LimitError):
            self._inner.bytes_of(tensor)
            return tensor.size < 2**31
        return False

    def prepare(self, program: Program) -> Program:
        for tensor in (*program.inputs, *program.outputs.values()):
            if any(map(self._marks.of, tensor.shape[1:])):
                raise refusal("an array whose rows aren't its first axis")
        if any(
            tensor.dtype.kind == "c" for tensor in (*program.inputs, *program.constants, *program.producers)
        ):
            raise refusal("complex numbers")
        return with_folds_by_block(program, self._marks)

    def arrange(self, kernel: Kernel, packer: Packer) -> Kernel:
        if any(self._marks.of(tensor.size) for tensor in kernel.reads if tensor in packer.fixed):
            raise refusal("a constant for each row")
        return self._inner.arrange(kernel, packer)

    def group(self, kernels: list[Kernel], results: Collection[Tensor]) -> list[Kernel]:
        return kernels

    def schedules(self, kernel: Kernel) -> Sequence[Hashable]:
        return self._inner.schedules(Cut(kernel, self._marks, self.most_rows).kernel)[:1]

    def serial_stage(self, kernel: Kernel, nest: Node) -> Stage:
        raise AssertionError("`prepare` refuses Loops")

    def measure(self, candidates: Sequence[Sequence[Code]]) -> list[float]:
        raise AssertionError("there is one schedule for each kernel")

    def stages(self, kernel: Kernel, schedule: Any) -> list[Stage]:
        """Each has the marked tensors in place of its views, so that it is planned like any other."""
        cut = Cut(kernel, self._marks, self.most_rows)
        stages = self._inner.stages(cut.kernel, schedule)
        shared = set(cut.kernel.writes) - cut.blockwise if cut.prime else set()
        strides = _strides([stage.kernel for stage in stages], cut, shared)
        tensors = [tensor for stage in stages for tensor in stage.kernel.tensors]
        origins = {tensor: self._origin(tensor, cut, strides) for tensor in tensors}
        found = []
        for own, render, _ in stages:
            marked, prime = own.renamed(origins), cut.prime if _is_repeated(own, strides, shared) else None
            if prime:
                collides = not shared.isdisjoint(own.writes)
                own = replace(own, repetition=Repetition(self._marks.true_blocks(prime), strides, collides))
            places = [
                None if tensor is self._marks.counts else marked.tensors.index(origins[tensor])
                for tensor in own.tensors
            ]
            found.append(Stage(marked, partial(_render, Stage(own, render), prime, tuple(places))))
        return found

    def _origin(self, tensor: Tensor, cut: Cut, strides: Mapping[Tensor, int]) -> Tensor:
        if tensor in cut.origins:
            return cut.origins[tensor]
        if cut.prime and tensor in strides:
            return Tensor(tensor.name, (strides[tensor] * cut.prime,), tensor.dtype)
        if self._marks.of(tensor.size):  # scratch of a fixed size, which would be taken for one that grows
            raise refusal(f"a table of {tensor.size:,} elements")
        return tensor


def _is_repeated(kernel: Kernel, strides: Collection[Tensor], shared: set[Tensor]) -> bool:
    """`shared` are the results that every block writes to."""
    return any(tensor in strides for tensor in kernel.tensors) or not shared.isdisjoint(kernel.writes)


def _strides(stages: Sequence[Kernel], cut: Cut, shared: set[Tensor]) -> dict[Tensor, int]:
    """Of the tensors that move with the block: its own rows, and the scratch that repeated stages write."""
    strides = {tensor: tensor.size for tensor in cut.blockwise}
    while scratch := [
        tensor
        for stage in stages
        if _is_repeated(stage, strides, shared)
        for tensor in stage.writes
        if tensor not in cut.origins and tensor not in strides
    ]:
        strides |= {tensor: ceil_div(tensor.size, _SCRATCH_GRAIN) * _SCRATCH_GRAIN for tensor in scratch}
    return strides


def _render(stage: Stage, prime: int | None, places: tuple[int | None, ...], marked: Kernel) -> Code:
    code = stage.render(stage.kernel)
    return Code(marked, code.schedule, code.source, BlockLaunch(code.launch, prime, places))
