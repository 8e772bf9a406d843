"""Every call into wgpu's private layer: trusted shader modules, and the calls that each run makes.

Through cffi a dispatch costs a third of what it does through wgpu-py's classes.

wgpu aborts the process if a submission or a wait fails, so whatever can be tried by a call that reports its
errors is tried that way first.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from pmlang.errors import DeviceError
from pmlang.ir.dtypes import Array

Result = TypeVar("Result")
# A buffer, an offset in the staging buffer and a number of bytes.
Copy = tuple["Buffer", int, int]

_NULL, _serials = ffi.NULL, itertools.count()
_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_USAGES = {
    "storage": _STORAGE,
    "uniform": wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST,
    "gate": _STORAGE | wgpu.BufferUsage.UNIFORM,
    "readback": wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST,
    "upload": wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC,
}
_SPIN_SECONDS = 0.005  # a blocking wait wakes late, which a short run would notice
_MAX_IN_FLIGHT = 64  # submissions
_LARGE_UPLOAD, _UPLOAD_PIECE = 1 << 20, 32 << 20  # bytes
_UNIFORM_ALIGNMENT = 256  # WebGPU's default limit
COUNT_BYTES = 8  # of a staging buffer, after what is read from it
GATE = "var<uniform> blocks:"  # declares the table that says whether a kernel in a loop is due
_COUNTER = """
@group(0) @binding(0) var<storage, read_write> finished: u32;
@compute @workgroup_size(1)
fn main() { finished += 1u; }
"""


class Dispatch(NamedTuple):
    pipeline: Any
    group: Any
    columns: int
    rows: int
    work: int = 0
    origin: tuple[Any, Any] | None = None  # of a slice: a bind group, and a pointer to its dynamic offset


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

    __slots__ = ("__weakref__", "_buffer", "handle", "serial", "size")

    def __init__(self, device: wgpu.GPUDevice, size: int, usage: str = "storage") -> None:
        self._buffer: Any = checked(lambda: device.create_buffer(size=size, usage=_USAGES[usage]))
        self.handle, self.size, self.serial = self._buffer._internal, size, next(_serials)

    def __del__(self, destroy: Any = lib.wgpuBufferDestroy) -> None:
        if hasattr(self, "handle") and self._buffer._internal:
            destroy(self.handle)


class Pipeline:
    """Its bindings are `reads` buffers that it only reads, then `writes` that it may write, then any gate."""

    def __init__(self, device: Any, source: str, reads: int, writes: int) -> None:
        kinds = ["read-only-storage"] * reads + ["storage"] * writes + ["uniform"] * (GATE in source)
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(kinds)
        ]
        self._device, self._layout = device, checked(lambda: device.create_bind_group_layout(entries=entries))
        layouts = [self._layout, *([_origin_layout(device)] if "@group(1)" in source else [])]
        layout = checked(lambda: device.create_pipeline_layout(bind_group_layouts=layouts))
        stage = {"module": checked(_trusted_module, device, source), "entry_point": "main"}
        self._pipeline = checked(lambda: device.create_compute_pipeline(layout=layout, compute=stage))
        self.handle = self._pipeline._internal

    def bind(self, buffers: Sequence[Buffer]) -> Any:
        """A bind group, which is released with the last reference to it."""
        return _bind_group(self._device, self._layout, [(buffer, buffer.size) for buffer in buffers])


def _bind_group(device: Any, layout: Any, bindings: Sequence[tuple[Buffer, int]]) -> Any:
    entries = ffi.new("WGPUBindGroupEntry[]", len(bindings))
    for number, (entry, (buffer, size)) in enumerate(zip(entries, bindings)):
        entry.binding, entry.buffer, entry.size = number, buffer.handle, size
    fields = {"layout": layout._internal, "entryCount": len(bindings), "entries": entries}
    descriptor = ffi.new("WGPUBindGroupDescriptor *", fields)
    return ffi.gc(
        checked(lib.wgpuDeviceCreateBindGroup, device._internal, descriptor), lib.wgpuBindGroupRelease
    )


def _origin_layout(device: Any) -> Any:
    uniform = {"type": "uniform", "has_dynamic_offset": True}
    entry = {"binding": 0, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": uniform}
    return checked(lambda: device.create_bind_group_layout(entries=[entry]))


class Origins:
    """A uniform of some words for each of a kernel's slices. `bindings` has each one's `Dispatch.origin`."""

    def __init__(self, queue: Queue, slices: int, words: int) -> None:
        self._queue, self._stride = queue, 4 * words + -4 * words % _UNIFORM_ALIGNMENT
        self._buffer = Buffer(queue.device, slices * self._stride, "uniform")
        group = _bind_group(queue.device, _origin_layout(queue.device), [(self._buffer, self._stride)])
        self.bindings = [(group, ffi.new("uint32_t *", number * self._stride)) for number in range(slices)]

    def write(self, rows: Sequence[Sequence[int]]) -> None:
        table = np.zeros((len(rows), self._stride // 4), np.uint32)
        table[:, : len(rows[0])] = rows
        self._queue.write(self._buffer, table)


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
    """Its caller holds a lock, and wraps its calls in `checked`.

    Each submission ends with a kernel that counts it, and the count comes back with every result: under
    Metal, wgpu takes a submission that the system killed for one that finished.
    """

    def __init__(self, device: Any, spins: bool, max_work: int) -> None:
        self.device, self._device, self._queue = device, device._internal, device.queue._internal
        self._spins, self.max_work = spins, max_work
        self.loss: str | None = None  # why the device can't be used any more
        self._counter, self._finished = Pipeline(device, _COUNTER, reads=0, writes=1), Buffer(device, 4)
        self._count = Dispatch(self._counter.handle, self._counter.bind([self._finished]), 1, 1)
        self._submitted = 0
        self._in_flight: deque[int] = deque()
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

    def notice_loss(self, error: DeviceError) -> None:
        """After an error, find out whether wgpu has closed the device, as it does after some."""
        try:
            checked(lambda: self.device.create_bind_group_layout(entries=[]))
        except DeviceError:
            self._give_up(str(error))

    def _give_up(self, reason: str) -> None:
        if self.loss is None:
            self.loss = reason
            lib.wgpuDeviceAddRef(self._device)  # releasing a device waits for it, which could abort

    def write(self, buffer: Buffer, values: Array) -> None:
        """wgpu copies values to a buffer of its own, and closes the device if it has no memory for that.

        So a large array goes in pieces, and room for each is first sought in a way that is safe to fail.
        """
        values = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if values.size % 4:
            values = np.append(values, np.zeros(-values.size % 4, np.uint8))
        data = ffi.from_buffer(values)
        for start in range(0, values.nbytes, _UPLOAD_PIECE):
            size = min(values.nbytes - start, _UPLOAD_PIECE)
            if start:
                self.submit(())
                self._wait_until(in_flight=1)
            if size >= _LARGE_UPLOAD:
                Buffer(self.device, size, "upload")
            checked(lib.wgpuQueueWriteBuffer, self._queue, buffer.handle, start, data + start, size)

    def batches(self, dispatches: Sequence[Dispatch]) -> Iterator[Sequence[Dispatch]]:
        """Runs that are each short enough for one submission. There is at least one."""
        first = total = 0
        for place, dispatch in enumerate(dispatches):
            total += dispatch.work
            if total > self.max_work and place > first:
                yield dispatches[first:place]
                first, total = place, dispatch.work
        yield dispatches[first:]

    def submit(
        self, dispatches: Sequence[Dispatch], copies: Sequence[Copy] = (), staging: Buffer | None = None
    ) -> None:
        """Run kernels, then copy results."""
        *earlier, last = self.batches(dispatches)
        for batch in earlier:
            self.submit(batch)
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, _NULL)
        _encode(encoder, [*last, self._count], _NULL)
        for source, offset, size in copies:
            assert staging is not None
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source.handle, 0, staging.handle, offset, size)
        self._finish(encoder)

    def _finish(self, encoder: Any) -> None:
        """Submit commands whose last kernel is the count."""
        # Submitting commands that failed to encode would abort the process.
        try:
            commands = self._commands[0] = checked(lib.wgpuCommandEncoderFinish, encoder, _NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        self._submitted += 1
        self._in_flight.append(lib.wgpuQueueSubmitForIndex(self._queue, 1, self._commands))
        lib.wgpuCommandBufferRelease(commands)
        if len(self._in_flight) > _MAX_IN_FLIGHT:
            self._wait_until(in_flight=_MAX_IN_FLIGHT // 2)

    def _wait_until(self, in_flight: int) -> None:
        """A wait for each submission lets Ctrl-C through between them."""
        while len(self._in_flight) > in_flight:
            lib.wgpuDevicePoll(
                self._device, True, ffi.new("WGPUSubmissionIndex *", self._in_flight.popleft())
            )

    def wait(self) -> None:
        self._wait_until(in_flight=0)

    def fetch(
        self,
        dispatches: Sequence[Dispatch],
        copies: Sequence[Copy],
        staging: Buffer,
        size: int,
        take: Callable[[Any], Result],
    ) -> Result:
        """Submit, wait, and call `take` on the staging buffer, in which the copies fill `size` bytes."""
        self.submit(dispatches, [*copies, (self._finished, size, 4)], staging)
        expected = self._submitted % 2**32

        def take_if_finished(mapped: Any) -> Result:
            if int.from_bytes(mapped[size : size + 4], "little") != expected:
                self._give_up("the GPU dropped some of its work, as it does when the system resets it")
                raise DeviceError(self.loss or "")
            return take(mapped)

        return self._read(staging, size + COUNT_BYTES, take_if_finished)

    def require_finished(self) -> None:
        self.fetch((), (), Buffer(self.device, COUNT_BYTES, "readback"), 0, len)

    def _read(self, staging: Buffer, size: int, take: Callable[[Any], Result]) -> Result:
        """Wait for what has been submitted, and call `take` on the start of a staging buffer."""
        statuses, handle = self._statuses, staging.handle
        statuses.clear()
        lib.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, size, self._map_info[0])
        try:
            deadline = time.perf_counter() + _SPIN_SECONDS * self._spins
            while not statuses:
                is_late = time.perf_counter() >= deadline
                if is_late:
                    self._wait_until(in_flight=1)
                lib.wgpuDevicePoll(self._device, is_late, _NULL)
            self._in_flight.clear()
            if isinstance(interrupt := statuses[-1], BaseException):
                statuses.pop()
                raise interrupt
            if statuses[0] != lib.WGPUMapAsyncStatus_Success:
                self._give_up("the GPU was lost before its results could be read")
                raise DeviceError(self.loss or "")
            return take(ffi.buffer(lib.wgpuBufferGetConstMappedRange(handle, 0, size), size))
        finally:
            if not statuses or statuses[0] == lib.WGPUMapAsyncStatus_Success:
                lib.wgpuBufferUnmap(handle)

    def timestamps(self, passes: Sequence[Sequence[Dispatch]]) -> list[float] | None:
        """Run at most 2,048 lists of kernels, and give the seconds of each by the device's clock.

        Gives None if that clock didn't run, as under macOS it may not.
        """
        count = 2 * len(passes)
        queries = self.device.create_query_set(type="timestamp", count=count)
        resolved = self.device.create_buffer(
            size=8 * count, usage=wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        )
        staging = Buffer(self.device, 8 * count, "readback")
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, _NULL)
        for number, dispatches in enumerate(passes):
            fields = {
                "querySet": queries._internal,
                "beginningOfPassWriteIndex": 2 * number,
                "endOfPassWriteIndex": 2 * number + 1,
            }
            writes = ffi.new("WGPUPassTimestampWrites *", fields)
            _encode(encoder, dispatches, ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes}))
        _encode(encoder, [self._count], _NULL)
        lib.wgpuCommandEncoderResolveQuerySet(encoder, queries._internal, 0, count, resolved._internal, 0)
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, resolved._internal, 0, staging.handle, 0, 8 * count)
        self._finish(encoder)
        ticks = self._read(staging, 8 * count, lambda mapped: np.frombuffer(mapped, np.int64).copy())
        seconds = (ticks[1::2] - ticks[::2]) * lib.wgpuQueueGetTimestampPeriod(self._queue) * 1e-9
        return seconds.tolist() if ticks.all() and (seconds > 0).all() else None


def _encode(encoder: Any, dispatches: Sequence[Dispatch], descriptor: Any) -> None:
    set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    for pipeline, group, columns, rows, _, origin in dispatches:
        set_pipeline(compute, pipeline)
        set_group(compute, 0, group, 0, _NULL)
        if origin:
            set_group(compute, 1, origin[0], 1, origin[1])
        dispatch(compute, columns, rows, 1)
    lib.wgpuComputePassEncoderEnd(compute)
    lib.wgpuComputePassEncoderRelease(compute)
