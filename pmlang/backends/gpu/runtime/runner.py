"""Running a Plan on a GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pmlang.backends.gpu.codegen.render import Launch
from pmlang.backends.gpu.runtime.arrays import GpuArray, Pool, to_stored
from pmlang.backends.gpu.runtime.loading import LoadedKernel, load_kernels, slices_of
from pmlang.backends.gpu.runtime.native import GATE, Buffer, Dispatch
from pmlang.backends.gpu.runtime.timing import time_each
from pmlang.backends.gpu.scheduling.threads import power_of_two_above
from pmlang.backends.kernel.form import flat
from pmlang.backends.planning.device import DeviceArray, Feed, KernelInfo
from pmlang.backends.planning.host import HostStages
from pmlang.backends.planning.plan import Plan
from pmlang.backends.planning.steps import Step
from pmlang.errors import PmlangError
from pmlang.ir import Checked, Tensor
from pmlang.ir.dtypes import Array, DType
from pmlang.ir.sizes import current, current_shape, is_open

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice

_MAX_PENDING = 1024  # dispatches of a loop, which are submitted while the next are listed
_MAX_TRIPS_AHEAD = 16  # that are submitted before a loop's exit is read
_CLOSE_GATE = """
@group(0) @binding(0) var<storage, read> goes_on: u32;
@group(0) @binding(1) var<storage, read_write> has_ended: u32;
@compute @workgroup_size(1)
fn main() { has_ended = u32(goes_on == 0u); }
"""
_MAX_CACHED = 16  # sets of buffers for which bind groups are kept


class Faults:
    """A plan's error word, and the checks that may set it."""

    def __init__(self, buffer: Buffer, checks: Mapping[int, Checked]) -> None:
        self.buffer, self._checks = buffer, checks

    def error(self, code: int) -> PmlangError:
        return self._checks[code].error()


class _Step:
    """An argument is a Buffer if it is the same in every run, and else a place among the run's own."""

    def __init__(self, kernel: LoadedKernel, arguments: Sequence[Buffer | int]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._places = [argument for argument in arguments if isinstance(argument, int)]
        self._groups: dict[tuple[int, ...], Any] = {}

    def dispatches(self, own: Sequence[Buffer]) -> list[Dispatch]:
        key = tuple([own[place].serial for place in self._places])
        if key not in self._groups:
            buffers = [
                own[argument] if isinstance(argument, int) else argument for argument in self._arguments
            ]
            _keep(self._groups, key, self._kernel.bind(buffers))
        return self._kernel.dispatches(self._groups[key])


class Number(NamedTuple):
    """The first element of a buffer, to be fetched as an array is."""

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...] = ()
    size: int = 1


def _bound(step: Step) -> list[Tensor]:
    """Its arguments as they are bound: a buffer that it both reads and writes is only among the writes."""
    writes = step.arguments[len(step.arguments) - step.launch.writes :]
    return [*(tensor for tensor in step.arguments if tensor not in writes), *writes]


def _gated_loops(steps: Sequence[Step]) -> dict[int, range]:
    """For the first step of each innermost loop that may end early, its other steps."""
    bodies = {place: range(place + 1, place + step.jump) for place, step in enumerate(steps) if step.exits}
    return {first: body for first, body in bodies.items() if all(steps[place].jump <= 0 for place in body)}


def _with_gate(source: str) -> str:
    gate = f"@group(0) @binding({source.count('@group(0)')}) {GATE}\n"
    return source.replace("group: vec3u) {", "group: vec3u) {\n  if (has_ended != 0u) { return; }") + gate


def _keep(cached: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cached) >= _MAX_CACHED:
        del cached[next(iter(cached))]
    cached[key] = value


class GpuRunner:
    def __init__(self, device: GpuDevice, plan: Plan) -> None:
        self._device, self._plan, self._host = device, plan, HostStages(plan)
        self.report = plan.report
        bytes_of, handle = device.backend.bytes_of, device.handle
        self._held = {tensor.name: Buffer(handle, bytes_of(tensor)) for tensor in plan.held}
        checks = {code: check for step in plan.steps for code, check in step.launch.checks}
        self._faults = Faults(Buffer(handle, 4), checks) if checks else None
        self._inboxes: dict[str, Buffer] = {}  # for the feeds that come from the host
        self._numbers: dict[str, Feed] = dict.fromkeys(plan.from_numbers.outputs)  # as last written
        self._results = plan.results
        places = {tensor: number for number, tensor in enumerate(self._results)}
        self._result_of = {name: places[tensor] for name, tensor in plan.outputs.items()}
        self._bytes = {tensor: bytes_of(tensor) for tensor in (*plan.fed, *plan.results)}
        self._pools = {
            tensor: Pool(handle, self._bytes[tensor]) for tensor in places if not is_open(tensor.size)
        }
        self._dispatches: dict[tuple[int, ...], list[Dispatch]] = {}
        self._gated_loops = _gated_loops(plan.steps)
        self._gated = {place for body in self._gated_loops.values() for place in body}
        self._loaded = load_kernels(
            device,
            [
                (_with_gate(step.info.source) if place in self._gated else step.info.source, step.launch)
                for place, step in enumerate(plan.steps)
            ],
        )
        if self._gated:
            self._gate = Buffer(handle, 16, "gate")
            (self._close_gate,) = load_kernels(device, [(_CLOSE_GATE, Launch((1, 1), 1, 1))])
        self._sizes = plan.scope.values if plan.scope else None  # those that everything is ready for
        self._link([self._buffer_for(size) for size in plan.buffer_sizes])
        self._kernels = None if plan.scope else self._list_kernels()

    @property
    def kernels(self) -> list[KernelInfo]:
        return self._list_kernels() if self._kernels is None else self._kernels

    @property
    def footprint(self) -> dict[int, int]:
        buffers = (*self._held.values(), *self._inboxes.values(), *self._temporaries)
        return {id(buffer): buffer.size for buffer in buffers}

    def _list_kernels(self) -> list[KernelInfo]:
        """One for each slice, at the present values of open sizes."""
        shares = []
        for step, info in zip(self._plan.steps, self._plan.kernels):
            count = len(slices_of(step.launch, self._device.queue.max_work))
            share = replace(info, operations=info.operations // count, bytes_moved=info.bytes_moved // count)
            shares += [share] * count
        return shares

    def _room_for(self, size: int) -> int:
        """An open size is rounded up, so that sizes that wander soon stop allocating."""
        room = power_of_two_above(current(size))
        return (
            room if is_open(size) and room <= self._device.capabilities.max_binding_bytes else current(size)
        )

    def _buffer_for(self, size: int, old: Buffer | None = None) -> Buffer:
        return old if old and old.size >= current(size) else Buffer(self._device.handle, self._room_for(size))

    def _link(self, temporaries: list[Buffer]) -> None:
        plan = self._plan
        homes: dict[Tensor, Buffer | int] = {
            tensor: temporaries[place] for tensor, place in plan.places.items()
        }
        homes |= {tensor: self._held[tensor.name] for tensor in plan.held}
        homes |= {tensor: place for place, tensor in enumerate([*plan.fed, *map(flat, plan.results)])}
        faults = [self._faults.buffer] if self._faults else []
        steps = []
        for place, (step, kernel) in enumerate(zip(plan.steps, self._loaded)):
            arguments = [*(homes[tensor] for tensor in _bound(step)), *faults * step.launch.has_checks]
            steps.append(_Step(kernel, [*arguments, self._gate] if place in self._gated else arguments))
        self._closings = {
            first: _Step(self._close_gate, [homes[plan.steps[body[-1]].arguments[-1]], self._gate])
            for first, body in self._gated_loops.items()
        }
        self._steps, self._homes, self._temporaries = steps, homes, temporaries

    def _resize(self, sizes: tuple[int, ...]) -> None:
        self._sizes, self._dispatches = None, {}
        temporaries = list(map(self._buffer_for, self._plan.buffer_sizes, self._temporaries))
        if temporaries != self._temporaries:
            self._link(temporaries)
        for kernel in self._loaded:
            kernel.resize()
        self._sizes = sizes

    def _result(self, tensor: Tensor) -> GpuArray:
        pool = self._pools.get(tensor) or self._device.pool(self._room_for(self._bytes[tensor]))
        return GpuArray(self._device, current_shape(tensor.shape), tensor.dtype, pool)

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._device.upload([(self._held[name], values) for name, values in self._host.held(weights).items()])

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        return self._device.using_queue(self._run, feeds, fetch, keep)

    def _run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        own, results = self._prepare(feeds)
        dispatches = (
            self._repeat(own, Counter(), _MAX_TRIPS_AHEAD) if self._plan.has_loops else self._once_each(own)
        )
        place = self._result_of
        fetched = self._device.run(dispatches, [results[place[name]] for name in fetch])
        return dict(zip(fetch, fetched)), {name: results[place[name]] for name in keep}

    def _prepare(self, feeds: Mapping[str, Feed]) -> tuple[list[Buffer], list[GpuArray]]:
        """The buffers of one run, and its results."""
        device, feeds = self._device, self._host.fed(feeds)
        if (scope := self._plan.scope) and scope.values != self._sizes:
            self._resize(scope.values)
        own = []
        for tensor in self._plan.fed:
            name = tensor.name
            value = feeds[name]
            if type(value) is GpuArray:
                own.append(value.buffer)
                continue
            self._inboxes[name] = self._buffer_for(self._bytes[tensor], self._inboxes.get(name))
            own.append(self._inboxes[name])
            if self._numbers.get(name) is value:
                continue
            device.queue.write(own[-1], to_stored(value))
            if name in self._numbers:
                self._numbers[name] = value
        results = list(map(self._result, self._results))
        own += [result.buffer for result in results]
        if self._faults is not None:
            device.unchecked[self._faults] = None
        return own, results

    def _once_each(self, own: Sequence[Buffer]) -> list[Dispatch]:
        key = tuple([buffer.serial for buffer in own])
        if key not in self._dispatches:
            _keep(self._dispatches, key, [one for step in self._steps for one in step.dispatches(own)])
        return self._dispatches[key]

    def _repeat(self, own: Sequence[Buffer], visits: Counter[int], most_ahead: int) -> list[Dispatch]:
        """Submit the steps as the loops take them, and give the last ones. `visits` counts each step's runs.

        The host waits for a number of trips that isn't known ahead, and for an exit. Gated kernels let it
        submit up to `most_ahead` trips before it does.
        """
        device, steps = self._device, self._plan.steps
        bound, pending = [step.dispatches(own) for step in self._steps], list[Dispatch]()

        def read(tensor: Tensor) -> int:
            home = self._homes[tensor]
            assert isinstance(home, Buffer)
            (value,) = device.run(pending, [Number(home, tensor.dtype)])
            pending.clear()
            if self._faults is not None:
                device.unchecked[self._faults] = None
            return int(value)

        def run(place: int, stop: int) -> None:
            while place < stop:
                step = steps[place]
                pending.extend(bound[place])
                visits[place] += 1
                if len(pending) >= _MAX_PENDING:
                    device.run(pending, ())
                    pending.clear()
                if step.jump > 0:
                    loop(place, read(step.arguments[-2]) if step.trips is None else current(step.trips))
                place += max(step.jump, 1)

        def loop(first: int, trips: int) -> None:
            stop, closing, due = first + steps[first].jump, self._closings.get(first), 1
            if closing:
                self._open_gate()
            for trip in range(1, trips + 1):
                run(first + 1, stop)
                pending.extend(closing.dispatches(own) if closing else ())
                if steps[first].exits and trip in (due, trips):
                    if not read(steps[stop - 1].arguments[-1]):
                        break
                    due += min(trip, most_ahead) if closing else 1

        run(0, len(steps))
        return pending

    def _open_gate(self) -> None:
        """Nothing that it gates may be waiting to be submitted."""
        self._device.queue.write(self._gate, np.zeros(1, np.uint32))

    def profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        seconds = self._device.using_queue(self._profile, feeds, repeats)
        self._device.wait()
        return seconds

    def _profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        """A step in a loop is timed on the first trip, and counts as often as it runs."""
        own, _results = self._prepare(feeds)  # their buffers go back to the pool with them
        visits = Counter(() if self._plan.has_loops else range(len(self._steps)))
        if self._plan.has_loops:
            self._device.run(self._repeat(own, visits, 1), ())
        if self._gated:
            self._open_gate()
        counts = [visits[place] for place, step in enumerate(self._steps) for _ in step.dispatches(own)]
        dispatches = [
            one for place, step in enumerate(self._steps) if visits[place] for one in step.dispatches(own)
        ]
        seconds = iter(time_each(self._device, dispatches, repeats))
        return [count and count * next(seconds) for count in counts]
