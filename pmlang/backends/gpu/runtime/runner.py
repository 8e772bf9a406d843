"""Running a Plan on a GPU, and the arrays that it takes and gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pmlang.backends.gpu.runtime.loading import LoadedKernel, load_kernels, slices_of
from pmlang.backends.gpu.runtime.loops import gated_loops, in_order
from pmlang.backends.gpu.runtime.native import Buffer, Dispatch
from pmlang.backends.gpu.runtime.timing import time_each
from pmlang.backends.gpu.scheduling.threads import power_of_two_above
from pmlang.backends.kernel.form import flat
from pmlang.backends.planning.device import DeviceArray, Feed, KernelInfo
from pmlang.backends.planning.host import HostStages
from pmlang.backends.planning.plan import Plan
from pmlang.backends.planning.steps import Step
from pmlang.ir import Checked, Tensor
from pmlang.ir.dtypes import INT64, Array, DType
from pmlang.ir.sizes import current, current_shape, is_open

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice

_MAX_PENDING = 1024  # dispatches of a loop, which are submitted while the next are listed
_MAX_CACHED = 16  # sets of buffers for which bind groups are kept


class Pool:
    """Buffers of one size. The queue runs in order, so one may be used again as soon as it is given back."""

    __slots__ = ("_device", "_lent", "_size", "spare")
    _MAX_SPARE = 3  # not a global, since those may be gone when arrays die at exit

    def __init__(self, device: Any, size: int) -> None:
        self._device, self._size = device, size
        self.spare: list[Buffer] = []
        # The collector would release a buffer along with an array in a cycle, though it is given back.
        self._lent: set[Buffer] = set()

    def take(self) -> Buffer:
        buffer = self.spare.pop() if self.spare else Buffer(self._device, self._size)
        self._lent.add(buffer)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        self._lent.discard(buffer)
        if len(self.spare) < self._MAX_SPARE:
            self.spare.append(buffer)


class GpuArray(DeviceArray):
    __slots__ = ("_pool", "buffer")
    device: GpuDevice

    def __init__(self, device: GpuDevice, shape: tuple[int, ...], dtype: DType, pool: Pool) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        self.buffer, self._pool = pool.take(), pool

    def __del__(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.give_back(self.buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are NumPy arrays, since two owners of one buffer would both give it back."""
        return self.numpy().__reduce__()  # type: ignore[return-value]

    def numpy(self) -> Array:
        return self.device.download(self)


class View(NamedTuple):
    """The start of a buffer, to be fetched as an array is."""

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]


class Faults:
    """A plan's error word, and by their codes the checks that may set it."""

    def __init__(self, buffer: Buffer, checks: Mapping[int, Checked]) -> None:
        self.buffer, self.checks = buffer, checks


class _Call:
    """An argument is a Buffer if it is the same in every run, and else a place among the run's own."""

    def __init__(self, kernel: LoadedKernel, arguments: Sequence[Buffer | int]) -> None:
        self._kernel, self.arguments = kernel, arguments
        self._places = [argument for argument in arguments if isinstance(argument, int)]
        self._groups: dict[tuple[int, ...], Any] = {}

    def dispatches(self, buffers: Sequence[Buffer]) -> list[Dispatch]:
        key = tuple([buffers[place].serial for place in self._places])
        if key not in self._groups:
            bound = [buffers[home] if isinstance(home, int) else home for home in self.arguments]
            _keep(self._groups, key, self._kernel.bind(bound))
        return self._kernel.dispatches(self._groups[key])


def _bound(step: Step) -> list[Tensor]:
    """Its arguments as they are bound: a buffer that it both reads and writes is only among the writes."""
    writes = step.arguments[len(step.arguments) - step.launch.writes :]
    return [*(tensor for tensor in step.arguments if tensor not in writes), *writes]


def _keep(cached: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cached) >= _MAX_CACHED:
        del cached[next(iter(cached))]
    cached[key] = value


class GpuRunner:
    def __init__(self, device: GpuDevice, plan: Plan) -> None:
        self._device, self._plan, self._host = device, plan, HostStages(plan)
        self.report = plan.report
        handle = device.handle
        self._bytes = {tensor: device.backend.bytes_of(tensor) for tensor in (*plan.fed, *plan.results)}
        self._held: dict[str, Buffer] = {}
        self._unplaced: dict[str, Array] = {}  # held values that an error or an interrupt has left over
        checks = {code: check for step in plan.steps for code, check in step.launch.checks}
        self._faults = Faults(Buffer(handle, 4), checks) if checks else None
        self._inboxes: dict[str, Buffer] = {}  # for the feeds that come from the host
        self._numbers: dict[str, Feed] = dict.fromkeys(plan.from_numbers.outputs)  # as last written
        self._results = plan.results
        places = {tensor: number for number, tensor in enumerate(self._results)}
        self._result_of = {name: places[tensor] for name, tensor in plan.outputs.items()}
        self._pools = {
            tensor: Pool(handle, self._bytes[tensor]) for tensor in places if not is_open(tensor.size)
        }

        self._loops = gated_loops(plan.steps)
        self._tables = {loop: Buffer(handle, loop.table(0).nbytes, "gate") for loop in self._loops.values()}
        self._loop_of = {place: loop for loop in self._tables for place in loop.body}
        sources = [(step.info.source, step.launch) for step in plan.steps]
        for place, loop in self._loop_of.items():
            sources[place] = loop.with_gate(place, sources[place][0]), sources[place][1]
        branches = {place: loop.branch(place) for loop in self._tables for place in loop.branches}
        self._loaded = load_kernels(device, [*sources, *branches.values()])
        self._branches = {place: number for number, place in enumerate(branches, len(sources))}

        self._temporaries = [self._buffer_for(size) for size in plan.buffer_sizes]
        self._calls: dict[int, _Call] = {}  # by their places among the loaded kernels
        self._dispatches: dict[tuple[int, ...], list[Dispatch]] = {}
        self._sizes: tuple[int, ...] | None = None  # the values of open sizes that the calls are ready for
        self._kernels = None if plan.scope else self._list_kernels()

    @property
    def kernels(self) -> list[KernelInfo]:
        return self._list_kernels() if self._kernels is None else self._kernels

    def _list_kernels(self) -> list[KernelInfo]:
        """One for each slice, at the present values of open sizes."""
        shares = []
        for step, info in zip(self._plan.steps, self._plan.kernels):
            count = len(slices_of(step.launch, self._device.queue.max_work))
            share = replace(info, operations=info.operations // count, bytes_moved=info.bytes_moved // count)
            shares += [share] * count
        return shares

    @property
    def footprint(self) -> dict[int, int]:
        """The bytes of each buffer that it keeps, by identity."""
        spare = [buffer for pool in self._pools.values() for buffer in pool.spare]
        kept = *self._held.values(), *self._temporaries, *self._inboxes.values(), *spare
        return {id(buffer): buffer.size for buffer in kept}

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._unplaced |= self._host.held(weights)
        for name, values in list(self._unplaced.items()):
            self._sizes = None
            self._held[name] = self._device.shared(self._host.identity(name, values), values)
            del self._unplaced[name]

    def _room_for(self, size: int) -> int:
        """An open size is rounded up, so that sizes that wander soon stop allocating."""
        room = power_of_two_above(current(size))
        is_rounded = is_open(size) and room <= self._device.capabilities.max_binding_bytes
        return room if is_rounded else current(size)

    def _buffer_for(self, size: int, old: Buffer | None = None) -> Buffer:
        return old if old and old.size >= current(size) else Buffer(self._device.handle, self._room_for(size))

    def _link(self) -> None:
        """Give each kernel the present weights, sizes and temporaries."""
        plan, self._dispatches = self._plan, {}
        self._temporaries = list(map(self._buffer_for, plan.buffer_sizes, self._temporaries))
        homes: dict[Tensor, Buffer | int] = {
            **{tensor: self._temporaries[place] for tensor, place in plan.places.items()},
            **{tensor: self._held[tensor.name] for tensor in plan.held},
            **{tensor: place for place, tensor in enumerate([*plan.fed, *map(flat, plan.results)])},
        }
        faults = [self._faults.buffer] if self._faults else []
        wanted = {}
        for place, step in enumerate(plan.steps):
            table = [self._tables[self._loop_of[place]]] if place in self._loop_of else []
            wanted[place] = [*map(homes.__getitem__, _bound(step)), *faults * step.launch.has_checks, *table]
            if place in self._branches:
                wanted[self._branches[place]] = [homes[step.arguments[-1]], *table]
        for place, arguments in wanted.items():
            self._loaded[place].resize()
            if place not in self._calls or self._calls[place].arguments != arguments:
                self._calls[place] = _Call(self._loaded[place], arguments)

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        return self._device.using_queue(self._run, feeds, fetch, keep)

    def _run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        buffers, results = self._prepare(feeds)
        dispatches = self._repeat(buffers, Counter()) if self._plan.has_loops else self._once_each(buffers)
        place = self._result_of
        fetched = self._device.run(dispatches, [results[place[name]] for name in fetch])
        return dict(zip(fetch, fetched)), {name: results[place[name]] for name in keep}

    def _prepare(self, feeds: Mapping[str, Feed]) -> tuple[list[Buffer], list[GpuArray]]:
        """The buffers of one run, and its results."""
        device, feeds = self._device, self._host.fed(feeds)
        sizes = self._plan.scope.values if self._plan.scope else ()
        if sizes != self._sizes:
            self._sizes = None
            self._link()
            self._sizes = sizes
        buffers = []
        for tensor in self._plan.fed:
            name = tensor.name
            value = feeds[name]
            if type(value) is GpuArray:
                buffers.append(value.buffer)
                continue
            self._inboxes[name] = self._buffer_for(self._bytes[tensor], self._inboxes.get(name))
            buffers.append(self._inboxes[name])
            if self._numbers.get(name) is not value:
                device.queue.write(buffers[-1], value)
                if name in self._numbers:
                    self._numbers[name] = value
        results = list(map(self._result, self._results))
        self._watch_faults()
        return buffers + [result.buffer for result in results], results

    def _result(self, tensor: Tensor) -> GpuArray:
        pool = self._pools.get(tensor) or self._device.pool(self._room_for(self._bytes[tensor]))
        return GpuArray(self._device, current_shape(tensor.shape), tensor.dtype, pool)

    def _watch_faults(self) -> None:
        """Have the next wait read the error word."""
        if self._faults is not None:
            self._device.unchecked[self._faults] = None

    def _once_each(self, buffers: Sequence[Buffer]) -> list[Dispatch]:
        key = tuple([buffer.serial for buffer in buffers])
        if key not in self._dispatches:
            dispatches = [dispatch for call in self._calls.values() for dispatch in call.dispatches(buffers)]
            _keep(self._dispatches, key, dispatches)
        return self._dispatches[key]

    def _repeat(self, buffers: Sequence[Buffer], submitted: Counter[int]) -> list[Dispatch]:
        """Submit the steps as the loops take them, and give the last ones. `submitted` counts each step."""
        device, steps, pending = self._device, self._plan.steps, list[Dispatch]()
        bound = {place: call.dispatches(buffers) for place, call in self._calls.items()}
        for place, branch in self._branches.items():
            bound[place] += bound[branch]

        def submit(places: Iterator[int]) -> None:
            for place in places:
                pending.extend(bound[place])
                submitted[place] += 1
                if len(pending) >= _MAX_PENDING:
                    device.run(pending, ())
                    pending.clear()

        def read(view: View) -> Array:
            (values,) = device.run(pending, [view])
            pending.clear()
            self._watch_faults()
            return values

        def start(header: int) -> int:
            """The trips that a loop has still to make. A gated one makes them here."""
            if (known := steps[header].trips) is None:
                count = self._calls[header].arguments[steps[header].launch.reads + 1]
                assert isinstance(count, Buffer)
                known = int(read(View(count, INT64, ())))
            if (loop := self._loops.get(header)) is None:
                return current(known)
            table = View(self._tables[loop], np.dtype("uint32"), loop.shape)
            device.queue.write(table.buffer, loop.table(due=0))
            submit(loop.places(current(known), lambda: read(table)))
            return 0

        submit(in_order(steps, range(len(steps)), start))
        return pending

    def profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        seconds = self._device.using_queue(self._profile, feeds, repeats)
        self._device.wait()
        return seconds

    def _profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        """A step in a loop is timed on the first trip, and counts as often as it runs."""
        device, places = self._device, range(len(self._plan.steps))
        buffers, _results = self._prepare(feeds)  # their buffers go back to the pool with them
        runs = Counter(() if self._plan.has_loops else places)
        if self._plan.has_loops:
            device.run(self._repeat(buffers, runs), ())
        for loop, buffer in self._tables.items():
            (table,) = device.run((), [View(buffer, np.dtype("uint32"), loop.shape)])
            for place in loop.body:
                runs[place] = loop.runs(table, place)
            device.queue.write(buffer, loop.table(due=slice(None)))
        self._watch_faults()
        timed = [(runs[place], one) for place in places for one in self._calls[place].dispatches(buffers)]
        seconds = iter(time_each(device, [dispatch for count, dispatch in timed if count], repeats))
        return [count and count * next(seconds) for count, _ in timed]
