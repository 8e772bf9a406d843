"""What planning asks of a back end, and the tuner that chooses among its schedules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pmlang.backends.kernel.form import Kernel
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.sequential import Repeat
from pmlang.backends.loops.nest import Node
from pmlang.backends.planning import cache
from pmlang.ir import Program, Tensor
from pmlang.ir.dtypes import DType


class Code(NamedTuple):
    """A rendered kernel. Its arguments are `kernel.tensors`, in that order."""

    kernel: Kernel
    schedule: Hashable
    source: str
    launch: Any  # what the back end needs besides: plain data, or instances of pmlang's own dataclasses
    nest: Node | None = None


class Stage(NamedTuple):
    """One dispatch of a scheduled kernel. `render` takes `kernel`, to which aliases may be added."""

    kernel: Kernel
    render: Callable[[Kernel], Code]
    nest: Node | None = None  # if it may be joined to others


class Trips(NamedTuple):
    """Many of a loop's trips as one dispatch, whose kernel's tensors are the plan's buffers."""

    stage: Stage
    operations: int
    outer: Repeat | None  # if it doesn't make them all, the loop that repeats it


class Backend(Protocol):
    """The schedules and the rendering of one kind of device."""

    @property
    def signature(self) -> str:
        """Everything about the device that the code, or its speed, depends on."""

    @property
    def max_buffers(self) -> int:
        """How many tensors a kernel may touch, counting the error word as one."""

    @property
    def max_temporary_bytes(self) -> int:
        """A larger temporary is made a slice at a time, where it can be."""

    @property
    def widest_float(self) -> DType:
        """In which many values that land on one element are added."""

    @property
    def is_host(self) -> bool:
        """Whether its memory is the host's, where a runner mends states and places buffers at any offset."""

    def bytes_of(self, tensor: Tensor) -> int:
        """The size of a tensor's buffer. Raises if the device can't hold it."""

    def prepare(self, program: Program) -> Program:
        """Its own rewrites of the optimised program, such as layouts. Work on weights is hoisted later."""

    def arrange(self, kernel: Kernel, packer: Packer) -> Kernel:
        """The kernel with its weights packed and its loops ordered, as every schedule wants them."""

    def group(self, kernels: list[Kernel], results: Collection[Tensor]) -> list[Kernel]:
        """The arranged kernels, of which it may join some into one. `results` must still be stored."""

    def schedules(self, kernel: Kernel) -> Sequence[Hashable]:
        """Candidates, best first. Each is a frozen dataclass, whose str is short."""

    def stages(self, kernel: Kernel, schedule: Any) -> list[Stage]:
        """One dispatch, or several if the schedule needs temporaries, which take any unused names."""

    def joined_trips(self, loop: Repeat, buffers: Mapping[Tensor, Tensor]) -> Trips | None:
        """If it has a recipe for the whole. `buffers` gives the tensor whose buffer another shares."""

    def serial_stage(self, kernel: Kernel, nest: Node) -> Stage:
        """A whole loop, for one thread, if `prepare` takes Loops. `kernel` says what it touches."""

    def measure(self, candidates: Sequence[Sequence[Code]]) -> list[float]:
        """The seconds that each rendering of one kernel takes. Only the tuner calls it."""


def render(backend: Backend, kernel: Kernel, schedule: Hashable) -> list[Code]:
    return [stage.render(stage.kernel) for stage in backend.stages(kernel, schedule)]


MAX_CANDIDATES = 12
_NOISE = 1.02  # the default wins unless another is faster by more than this


def choose_schedule(kernel: Kernel, backend: Backend, tune: bool) -> Hashable:
    """The winner of an earlier tuning, if any; else with `tune` the fastest, and without it the first."""
    candidates = list(backend.schedules(kernel)[:MAX_CANDIDATES])
    if len(candidates) == 1:
        return candidates[0]
    kernel = kernel.typical
    key = cache.key("winner", backend.signature, str(kernel), repr(kernel.tensors))
    winner = cache.read(key)
    if winner not in candidates and tune:
        seconds = backend.measure([render(backend, kernel, candidate) for candidate in candidates])
        if not all(time > 0 for time in seconds):  # the clock didn't run, so there is no winner to keep
            return candidates[0]
        seconds[0] /= _NOISE
        winner = candidates[seconds.index(min(seconds))]
        cache.write(key, winner)
    return winner if winner in candidates else candidates[0]
