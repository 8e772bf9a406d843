"""One set of kernels, and a Runner of them for each amount of room."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Protocol, runtime_checkable

from pmlang.backends.kernel.form import flat
from pmlang.backends.planning.backend import Backend
from pmlang.backends.planning.device import Runner
from pmlang.backends.planning.dynamic_rows.backend import BlockBackend
from pmlang.backends.planning.dynamic_rows.marks import BLOCK, Marks, refusal
from pmlang.backends.planning.memory import assign_buffers
from pmlang.backends.planning.plan import Plan, make_plan
from pmlang.backends.planning.steps import Step
from pmlang.errors import LimitError
from pmlang.ir import Program, Tensor


@runtime_checkable
class BlockDevice(Protocol):
    """A Device whose kernels may have a Repetition. A launch of one has a method `repeated(blocks)`."""

    @property
    def block_backend(self) -> Backend:
        """It leaves each kernel room for one more argument, and sends a gather that fails to position 0."""

    def load(self, plan: Plan) -> Runner: ...


class BlockPlan:
    """The kernels of a Program whose row counts are marked by `primes`.

    `twin` is the same program with other marks. Raises UnsupportedError if anything but the sizes of
    arrays and loops depends on a count, or if some kernel can't be cut into blocks.
    """

    def __init__(self, program: Program, twin: Program, primes: Collection[int], device: BlockDevice) -> None:
        self._device, self._marks = device, Marks(primes)
        self._marks.require_proportional(program, twin)
        self._backend = BlockBackend(device.block_backend, self._marks)
        self._plan = make_plan(program, self._backend)
        computed_ahead = [*self._plan.held, *self._plan.from_numbers.outputs.values()]
        if any(self._marks.of(tensor.size) for tensor in computed_ahead):
            raise refusal("a constant for each row")

    def runner(self, room: Mapping[int, int]) -> Runner:
        """With room for so many blocks for each prime. Its feeds include `count_feeds` of rows that fit."""
        plan = self._plan
        steps = tuple(self._step(step, room) for step in plan.steps)
        fed = (*(self._resized(tensor, room) for tensor in plan.fed), self._marks.counts)
        outputs = {name: self._resized(tensor, room) for name, tensor in plan.outputs.items()}
        outside = {*plan.held, *fed, *map(flat, outputs.values())}
        arguments = [step.arguments for step in steps]
        places, sizes = assign_buffers(arguments, outside, self._device.block_backend.bytes_of)
        return self._device.load(
            replace(plan, fed=fed, outputs=outputs, steps=steps, places=places, buffer_sizes=tuple(sizes))
        )

    def _step(self, step: Step, room: Mapping[int, int]) -> Step:
        (launch, prime, places), info = step.launch, step.info
        if prime:
            blocks = room[prime]
            launch = launch.repeated(blocks)
            info = replace(info, operations=info.operations * blocks, bytes_moved=info.bytes_moved * blocks)
        arguments = [
            self._marks.counts if place is None else self._resized(step.arguments[place], room)
            for place in places
        ]
        return Step(info, tuple(arguments), launch)

    def _resized(self, tensor: Tensor, room: Mapping[int, int]) -> Tensor:
        if (prime := self._marks.of(tensor.size)) is None:
            return tensor
        if room[prime] * BLOCK > self._backend.most_rows(tensor):
            raise LimitError(f"'{tensor.name}' has too many rows to be computed in blocks")
        return Tensor(tensor.name, (tensor.shape[0] // prime * room[prime], *tensor.shape[1:]), tensor.dtype)
