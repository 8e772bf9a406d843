"""Every call into wgpu's private layer: trusted shader modules, and the calls that each run makes.

Through cffi a dispatch costs a third of what it does through wgpu-py's classes.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from pmlang.errors import DeviceError
from pmlang.ir.dtypes import Array

Result = TypeVar("Result")
# A pipeline, a bind group and a grid.
Dispatch = tuple[Any, Any, int, int]
# A buffer, an offset in the staging buffer and a number of bytes.
Copy = tuple["Buffer", int, int]

_NULL, _serials = ffi.NULL, itertools.count()
_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READBACK = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_SPIN_SECONDS = 0.005  # a blocking wait wakes late, which a short run would notice


def checked(action: Callable[..., Result], *arguments: Any) -> Result:
    """Call something that uses `lib`, and raise whatever error the device reports meanwhile."""
    _api.error_handler.capture("pmlang")
    try:
        result = action(*arguments)
    except wgpu.GPUError as error:
        raise _device_error(str(error)) from None
    finally:
        reported = _api.error_handler.release("pmlang")
    if reported is not None:
        raise _device_error(reported[1])
    return result


def _device_error(message: str) -> DeviceError:
    words = message.lower()
    if "not enough memory" in words or "out of memory" in words:
        return DeviceError(f"the GPU is out of memory: {message}")
    return DeviceError(f"the GPU {'was lost' if 'lost' in words else 'reported an error'}: {message}")


class Buffer:
    """Its memory is freed with it, even if a cached bind group still names it."""

    __slots__ = ("_buffer", "handle", "serial", "size")

    def __init__(self, device: wgpu.GPUDevice, size: int, is_readback: bool = False) -> None:
        usage = _READBACK if is_readback else _STORAGE
        self._buffer: Any = checked(lambda: device.create_buffer(size=size, usage=usage))
        self.handle, self.size, self.serial = self._buffer._internal, size, next(_serials)

    def __del__(self, destroy: Any = lib.wgpuBufferDestroy) -> None:
        if hasattr(self, "handle") and self._buffer._internal:
            destroy(self.handle)


class Pipeline:
    """Its bindings are `reads` buffers that it only reads, then `writes` that it may write."""

    def __init__(self, device: Any, source: str, reads: int, writes: int) -> None:
        kinds = ["read-only-storage"] * reads + ["storage"] * writes
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(kinds)
        ]
        self._device, self._layout = device, device.create_bind_group_layout(entries=entries)
        layout = device.create_pipeline_layout(bind_group_layouts=[self._layout])
        stage = {"module": checked(_trusted_module, device, source), "entry_point": "main"}
        self._pipeline = checked(lambda: device.create_compute_pipeline(layout=layout, compute=stage))
        self.handle = self._pipeline._internal

    def bind(self, buffers: Sequence[Buffer]) -> Any:
        """A bind group, which is released with the last reference to it."""
        entries = ffi.new("WGPUBindGroupEntry[]", len(buffers))
        for number, (entry, buffer) in enumerate(zip(entries, buffers)):
            entry.binding, entry.buffer, entry.size = number, buffer.handle, buffer.size
        fields = {"layout": self._layout._internal, "entryCount": len(buffers), "entries": entries}
        descriptor = ffi.new("WGPUBindGroupDescriptor *", fields)
        return ffi.gc(
            checked(lib.wgpuDeviceCreateBindGroup, self._device._internal, descriptor),
            lib.wgpuBindGroupRelease,
        )


def _trusted_module(device: Any, source: str) -> Any:
    """Without bounds checks or loop counters: the compiler has proved or clamped every position."""
    text = source.encode()
    characters = ffi.new("char[]", text)
    wgsl = ffi.new("WGPUShaderSourceWGSL *")
    wgsl.chain.sType, wgsl.code.data, wgsl.code.length = lib.WGPUSType_ShaderSourceWGSL, characters, len(text)
    descriptor = ffi.new(
        "WGPUShaderModuleDescriptor *", {"nextInChain": ffi.cast("WGPUChainedStruct *", wgsl)}
    )
    handle = lib.wgpuDeviceCreateShaderModuleTrusted(
        device._internal, descriptor, lib.WGPUShaderRuntimeChecks_None
    )
    return _api.GPUShaderModule("", handle, device)


class Queue:
    """Its caller holds a lock, and wraps its calls in `checked`."""

    def __init__(self, device: Any, spins: bool) -> None:
        self._owner, self._device, self._queue = device, device._internal, device.queue._internal
        self._spins = spins
        self._commands = ffi.new("WGPUCommandBuffer[1]")
        self._statuses: list[int | BaseException] = []
        statuses = self._statuses
        self._on_map = ffi.callback(
            "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)",
            lambda status, *_: statuses.append(status),
            onerror=lambda _, error, __: statuses.append(error),  # Ctrl-C during the wait is raised in here
        )
        fields = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._on_map}
        self._map_info = ffi.new("WGPUBufferMapCallbackInfo *", fields)

    def write(self, buffer: Buffer, values: Array) -> None:
        """`values` is contiguous, and a whole number of words."""
        if values.size:
            lib.wgpuQueueWriteBuffer(self._queue, buffer.handle, 0, ffi.from_buffer(values), values.nbytes)

    def submit(
        self, dispatches: Sequence[Dispatch], copies: Sequence[Copy] = (), staging: Buffer | None = None
    ) -> int:
        """Run kernels, then copy results. Returns a number to `wait` for."""
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, _NULL)
        if dispatches:
            _encode(encoder, dispatches, _NULL)
        for source, offset, size in copies:
            assert staging is not None
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source.handle, 0, staging.handle, offset, size)
        return self._finish(encoder)

    def _finish(self, encoder: Any) -> int:
        # Submitting commands that failed to encode would abort the process.
        try:
            commands = self._commands[0] = checked(lib.wgpuCommandEncoderFinish, encoder, _NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        number = lib.wgpuQueueSubmitForIndex(self._queue, 1, self._commands)
        lib.wgpuCommandBufferRelease(commands)
        return number

    def wait(self, submission: int | None = None) -> None:
        lib.wgpuDevicePoll(
            self._device, True, _NULL if submission is None else ffi.new("WGPUSubmissionIndex *", submission)
        )

    def read(self, staging: Buffer, size: int, take: Callable[[Any], Result]) -> Result:
        """Wait for what has been submitted, and call `take` on the start of a staging buffer."""
        statuses, handle = self._statuses, staging.handle
        statuses.clear()
        lib.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, size, self._map_info[0])
        try:
            deadline = time.perf_counter() + _SPIN_SECONDS * self._spins
            while not statuses:
                lib.wgpuDevicePoll(self._device, time.perf_counter() >= deadline, _NULL)
            if isinstance(interrupt := statuses[-1], BaseException):
                statuses.pop()
                raise interrupt
            if statuses[0] != lib.WGPUMapAsyncStatus_Success:
                raise DeviceError("the GPU was lost before its results could be read")
            return take(ffi.buffer(lib.wgpuBufferGetConstMappedRange(handle, 0, size), size))
        finally:
            if not statuses or statuses[0] == lib.WGPUMapAsyncStatus_Success:
                lib.wgpuBufferUnmap(handle)

    def timestamps(self, passes: Sequence[Sequence[Dispatch]]) -> list[float]:
        """Run at most 2,048 lists of kernels, and give the seconds of each by the device's clock."""
        count = 2 * len(passes)
        queries = self._owner.create_query_set(type="timestamp", count=count)
        resolved = self._owner.create_buffer(
            size=8 * count, usage=wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        )
        staging = Buffer(self._owner, 8 * count, is_readback=True)
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, _NULL)
        for number, dispatches in enumerate(passes):
            fields = {
                "querySet": queries._internal,
                "beginningOfPassWriteIndex": 2 * number,
                "endOfPassWriteIndex": 2 * number + 1,
            }
            writes = ffi.new("WGPUPassTimestampWrites *", fields)
            _encode(encoder, dispatches, ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes}))
        lib.wgpuCommandEncoderResolveQuerySet(encoder, queries._internal, 0, count, resolved._internal, 0)
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, resolved._internal, 0, staging.handle, 0, 8 * count)
        self._finish(encoder)
        ticks = self.read(staging, 8 * count, lambda mapped: np.frombuffer(mapped, np.int64).copy())
        return ((ticks[1::2] - ticks[::2]) * lib.wgpuQueueGetTimestampPeriod(self._queue) * 1e-9).tolist()


def _encode(encoder: Any, dispatches: Sequence[Dispatch], descriptor: Any) -> None:
    set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    for pipeline, group, columns, rows in dispatches:
        set_pipeline(compute, pipeline)
        set_group(compute, 0, group, 0, _NULL)
        dispatch(compute, columns, rows, 1)
    lib.wgpuComputePassEncoderEnd(compute)
    lib.wgpuComputePassEncoderRelease(compute)
