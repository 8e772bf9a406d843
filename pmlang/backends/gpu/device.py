"""A GPU, the arrays in its memory, and the waits that read them."""

from __future__ import annotations

import math
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.codegen.render import Launch
from pmlang.backends.gpu.runtime import adapters, native
from pmlang.backends.gpu.runtime.native import Buffer, Dispatch, Pipeline
from pmlang.backends.gpu.runtime.runner import Faults, GpuArray, GpuRunner, Pool, View
from pmlang.backends.gpu.runtime.timing import measure
from pmlang.backends.gpu.scheduling.threads import power_of_two_above
from pmlang.backends.planning.plan import Plan, make_plan
from pmlang.errors import DeviceError
from pmlang.ir import Program, Tensor
from pmlang.ir.dtypes import Array

_FIRST_BATCH = 8  # kernels that are submitted while the rest are still being encoded
_MAX_STAGING_KEPT = 1 << 28
_MAX_POOLS, _MAX_POOLED_BYTES = 16, 1 << 28  # besides the latest pool's
_NO_FAULT = np.zeros(1, np.uint32)


class GpuDevice:
    """With `minimal` it keeps to WebGPU's default limits and uses no optional feature."""

    is_host, takes_open_sizes = False, True

    def __init__(self, minimal: bool = False, adapter: Any = None) -> None:
        adapter = adapter or adapters.matching("")[0]
        capabilities, self.is_hardware = (
            adapters.capabilities_of(adapter, minimal),
            adapters.is_hardware(adapter),
        )
        self.name, self.handle = capabilities.name, adapters.open_device(adapter, capabilities)
        self.queue = native.Queue(self.handle, self.is_hardware, capabilities.max_work)
        span = capabilities.subgroup
        if self.is_hardware and span > 1 and not adapters.shuffles_span(self.queue, span):
            capabilities = replace(capabilities, subgroup=1)
        self.capabilities = capabilities
        self.backend = GpuBackend(capabilities, lambda candidates: measure(self, candidates))
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._pipelines: weakref.WeakValueDictionary[str, Pipeline] = weakref.WeakValueDictionary()
        self._weights: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()
        self._pools: dict[int, Pool] = {}
        self._staging: Buffer | None = None
        self.warmed_at = -math.inf  # when `timing.warm_up` last ended
        self.unchecked: dict[Faults, None] = {}  # the error words of runs that nobody has waited for
        self.flaws: list[str] = []  # in its arithmetic
        if self.is_hardware:
            self.flaws = adapters.arithmetic_flaws(self)
        self.is_automatic = self.is_hardware and not self.flaws

    def _require_usable(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                "a GPU that was opened before a fork can't be used after it; start workers with 'spawn'"
            )
        if self.queue.loss is not None:
            raise DeviceError(
                f"{self.name} was lost, with the arrays and states on it; compile again to reopen it. "
                f"The cause: {self.queue.loss}"
            )

    def using_queue(self, action: Callable[..., native.Result], *arguments: Any) -> native.Result:
        """Call something that needs the queue to itself, and raise any error that the device reports."""
        self._require_usable()  # after a fork, the lock may never be free
        with self._lock:
            return self._watching(action, *arguments)

    def _watching(self, action: Callable[..., native.Result], *arguments: Any) -> native.Result:
        self._require_usable()
        try:
            return native.checked(action, *arguments)
        except DeviceError as error:
            self.queue.notice_loss(error)
            self._require_usable()
            raise

    def compile(self, program: Program, tune: bool) -> GpuRunner:
        self._require_usable()
        return self.load(make_plan(program, self.backend, tune))

    def load(self, plan: Plan) -> GpuRunner:
        if self.flaws:
            message = f"{self.name} gets these wrong: {', '.join(self.flaws)}. The target 'cpu' doesn't."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._watching(GpuRunner, self, plan)

    def pipelines(self, launches: Mapping[str, Launch]) -> dict[str, Pipeline]:
        """By source. The driver compiles new ones side by side."""

        def build(source: str, launch: Launch) -> Pipeline:
            writes = launch.writes + launch.has_checks
            return self._pipelines.get(source) or Pipeline(self.handle, source, launch.reads, writes)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            built = dict(zip(launches, pool.map(build, launches, launches.values())))
        self._pipelines.update(built)
        return built

    def put(self, values: Array) -> GpuArray:
        size = self._bytes_of(values)
        array = self.using_queue(lambda: GpuArray(self, values.shape, values.dtype, self.pool(size)))
        self.upload(array.buffer, values)
        return array

    def shared(self, identity: Hashable, values: Array) -> Buffer:
        """A buffer that is never written again, which serves every runner that holds these values."""
        size = self._bytes_of(values)
        if (buffer := self._weights.get((identity, size))) is None:
            buffer = self.using_queue(Buffer, self.handle, size)
            self.upload(buffer, values)
            self._weights[identity, size] = buffer
        return buffer

    def _bytes_of(self, values: Array) -> int:
        return self.backend.bytes_of(Tensor("the array", values.shape, values.dtype))

    def pool(self, size: int) -> Pool:
        """The last to be used is the last to go."""
        pools, latest = self._pools, self._pools.pop(size, None)
        while (
            len(pools) >= _MAX_POOLS or sum(key * len(pools[key].spare) for key in pools) > _MAX_POOLED_BYTES
        ):
            pools.pop(next(iter(pools))).spare.clear()
        pools[size] = latest or Pool(self.handle, size)
        return pools[size]

    def upload(self, buffer: Buffer, values: Array) -> None:
        """It is submitted now, so that the copy that wgpu keeps of the values is soon freed."""
        self.using_queue(self.queue.write, buffer, values)
        self.using_queue(self.run, (), ())

    def wait(self) -> None:
        self.using_queue(self._submit_and_read, (), ())

    def download(self, array: GpuArray) -> Array:
        return self.using_queue(self._submit_and_read, (), [array])[0]

    def run(self, dispatches: Sequence[Dispatch], fetch: Sequence[GpuArray | View]) -> list[Array]:
        """Submit kernels; to fetch is to wait. Call it through `using_queue`."""
        queue, batch = self.queue, _FIRST_BATCH
        while len(dispatches) > 2 * batch:
            queue.submit(dispatches[:batch])
            dispatches, batch = dispatches[batch:], 4 * batch
        if fetch:
            return self._submit_and_read(dispatches, fetch)
        queue.submit(dispatches)
        return []

    def _submit_and_read(
        self, dispatches: Sequence[Dispatch], fetch: Sequence[GpuArray | View]
    ) -> list[Array]:
        faults = list(self.unchecked)
        copies = [(word.buffer, 8 * number, 4) for number, word in enumerate(faults)]
        size, places = 8 * len(faults), []
        for array in fetch:
            count = math.prod(array.shape)
            places.append((array.dtype, count, size))
            length = (count * array.dtype.itemsize + 7) & -8
            copies.append((array.buffer, size, length))
            size += length
        staging = self._staging_for(size + native.COUNT_BYTES)

        def take(mapped: Any) -> list[Array]:
            if faults:
                self._raise_faults(faults, np.frombuffer(mapped, np.uint32, 2 * len(faults))[::2].tolist())
            return [
                np.frombuffer(mapped, *place).reshape(array.shape).copy()
                for array, place in zip(fetch, places)
            ]

        return self.queue.fetch(dispatches, copies, staging, size, take)

    def _staging_for(self, size: int) -> Buffer:
        """A buffer that is kept is read several times faster than a new one."""
        if size > _MAX_STAGING_KEPT:
            return Buffer(self.handle, size, "readback")
        if self._staging is None or self._staging.size < size:
            self._staging = Buffer(self.handle, power_of_two_above(size), "readback")
        return self._staging

    def _raise_faults(self, faults: Sequence[Faults], codes: Sequence[int]) -> None:
        self.unchecked.clear()
        failed = [(word, code) for word, code in zip(faults, codes) if code]
        for spoilt, _ in failed:
            self.queue.write(spoilt.buffer, _NO_FAULT)
        if failed:
            self.queue.submit(())
            raise failed[0][0].checks[failed[0][1]].error()


_opened: dict[int, GpuDevice] = {}  # by their places among the adapters
_chosen: dict[str, GpuDevice] = {}


def default_device(choice: str = "") -> GpuDevice:
    """Of the GPUs that match, the first that passes its probes, or else the best. A lost one is reopened."""
    if choice not in _chosen or _chosen[choice].queue.loss is not None:
        _chosen[choice] = _choose(choice)
    return _chosen[choice]


def _choose(choice: str) -> GpuDevice:
    devices: list[GpuDevice] = []
    errors: list[DeviceError] = []
    for place, adapter in adapters.matching(choice).items():
        if (devices or errors) and not adapters.is_hardware(adapter):
            break
        try:
            if place not in _opened or _opened[place].queue.loss is not None:
                _opened[place] = GpuDevice(adapter=adapter)
        except DeviceError as error:
            errors.append(error)
            continue
        if _opened[place].is_automatic:
            return _opened[place]
        devices.append(_opened[place])
    if not devices:
        raise errors[0]
    return devices[0]
