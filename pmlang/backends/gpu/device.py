"""A GPU, the arrays in its memory, and the waits that read them."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from pmlang.backends.gpu import adapters, native
from pmlang.backends.gpu.arrays import GpuArray, Pool, to_stored
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.capabilities import stored_dtype
from pmlang.backends.gpu.grid import Launch
from pmlang.backends.gpu.native import Buffer, Dispatch, Pipeline
from pmlang.backends.gpu.runner import Faults, GpuRunner
from pmlang.backends.gpu.timing import measure
from pmlang.backends.kernel.plan import Plan, make_plan
from pmlang.errors import DeviceError
from pmlang.ir import Program, Tensor
from pmlang.ir.dtypes import Array

_FIRST_BATCH = 8  # kernels that are submitted while the rest are still being encoded
_MAX_IN_FLIGHT = 64  # launches
_MAX_STAGING_KEPT = 1 << 28
_MAX_POOLS = 16
_NO_FAULT = np.zeros(1, np.uint32)


class GpuDevice:
    """With `minimal` it keeps to WebGPU's default limits and uses no optional feature."""

    def __init__(self, minimal: bool = False) -> None:
        adapter = adapters.best_adapter()
        self.handle, self.capabilities = adapters.open_device(adapter, minimal)
        self.name, self.is_automatic = self.capabilities.name, adapters.is_hardware(adapter)
        self.backend = GpuBackend(self.capabilities, lambda candidates: measure(self, candidates))
        self.block_backend = self.backend.for_blocks()
        self.queue = native.Queue(self.handle, spins=self.is_automatic)
        self.lock = threading.RLock()
        self._process = os.getpid()
        self._pipelines: weakref.WeakValueDictionary[str, Pipeline] = weakref.WeakValueDictionary()
        self._pools: dict[int, Pool] = {}
        self._staging: Buffer | None = None
        self._in_flight: deque[int] = deque()
        self.unchecked: dict[Faults, None] = {}  # the error words of runs that nobody has waited for

    def require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                "a GPU that was opened before a fork can't be used after it; start workers with 'spawn'"
            )

    def compile(self, program: Program, tune: bool) -> GpuRunner:
        self.require_own_process()
        return self.load(make_plan(program, self.backend, tune))

    def load(self, plan: Plan) -> GpuRunner:
        self.require_own_process()
        return GpuRunner(self, plan)

    def pipelines(self, kernels: Sequence[tuple[str, int, Launch]]) -> list[Pipeline]:
        """For each source, number of arguments and launch. The driver compiles new ones side by side."""

        def build(kernel: tuple[str, int, Launch]) -> Pipeline:
            source, arguments, launch = kernel
            writes = arguments - launch.reads + launch.has_checks
            return self._pipelines.get(source) or Pipeline(self.handle, source, launch.reads, writes)

        distinct = {kernel[0]: kernel for kernel in kernels}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            built = dict(zip(distinct, pool.map(build, distinct.values())))
        self._pipelines.update(built)
        return [built[source] for source, _, _ in kernels]

    def put(self, values: Array) -> GpuArray:
        self.require_own_process()
        size = self.backend.bytes_of(Tensor("the array", values.shape, values.dtype))
        with self.lock:
            pool = self._pools.pop(size) if size in self._pools else Pool(self.handle, size)
            self._pools[size] = pool  # the last to be used is the last to go
            if len(self._pools) > _MAX_POOLS:
                del self._pools[next(iter(self._pools))]
            array = GpuArray(self, values.shape, values.dtype, pool)
            self.upload([(array.buffer, values)])
        return array

    def upload(self, contents: Sequence[tuple[Buffer, Array]]) -> None:
        """Write buffers now, so that the copies that wgpu keeps of the values are soon freed."""
        with self.lock:
            for buffer, values in contents:
                native.checked(self.queue.write, buffer, to_stored(values))
            native.checked(self.run, (), ())

    def wait(self) -> None:
        with self.lock:
            native.checked(self.run, (), (), True)

    def download(self, array: GpuArray) -> Array:
        self.require_own_process()
        with self.lock:
            return native.checked(self.run, (), [array])[0]

    def run(
        self, dispatches: Sequence[Dispatch], fetch: Sequence[GpuArray], waits: bool = False
    ) -> list[Array]:
        """Submit kernels; to fetch is to wait. The caller holds the lock, and uses `native.checked`."""
        queue, batch = self.queue, _FIRST_BATCH
        while len(dispatches) > 2 * batch:
            queue.submit(dispatches[:batch])
            dispatches, batch = dispatches[batch:], 4 * batch
        if fetch or waits:
            return self._submit_and_read(dispatches, fetch)
        self._in_flight.append(queue.submit(dispatches))
        if len(self._in_flight) > _MAX_IN_FLIGHT:
            queue.wait(self._in_flight[_MAX_IN_FLIGHT // 2])
            for _ in range(_MAX_IN_FLIGHT // 2):
                self._in_flight.popleft()
        return []

    def _submit_and_read(self, dispatches: Sequence[Dispatch], fetch: Sequence[GpuArray]) -> list[Array]:
        faults = list(self.unchecked)
        copies = [(each.buffer, 8 * number, 4) for number, each in enumerate(faults)]
        size, places = 8 * len(faults), []
        for array in fetch:
            stored, count = stored_dtype(array.dtype), array.size
            places.append((stored, count, size))
            length = (count * stored.itemsize + 7) & -8
            copies.append((array.buffer, size, length))
            size += length
        size, staging = max(size, 8), self._staging
        if staging is None or staging.size < size:
            staging = Buffer(
                self.handle, 1 << (size - 1).bit_length() if size <= _MAX_STAGING_KEPT else size, True
            )
            self._staging = staging if size <= _MAX_STAGING_KEPT else self._staging

        def take(mapped: Any) -> list[Array]:
            if faults:
                self._raise_faults(faults, np.frombuffer(mapped, np.uint32, 2 * len(faults))[::2].tolist())
            return [
                np.frombuffer(mapped, *place).astype(array.dtype).reshape(array.shape)
                for array, place in zip(fetch, places)
            ]

        self.queue.submit(dispatches, copies, staging)
        self._in_flight.clear()
        return self.queue.read(staging, size, take)

    def _raise_faults(self, faults: Sequence[Faults], codes: Sequence[int]) -> None:
        self.unchecked.clear()
        failed = [(each, code) for each, code in zip(faults, codes) if code]
        for each, _ in failed:
            self.queue.write(each.buffer, _NO_FAULT)
        if failed:
            self.queue.submit(())
            raise failed[0][0].error(failed[0][1])


@cache
def default_device() -> GpuDevice:
    return GpuDevice()
