"""Timing kernels on a GPU, whose clock drops when it is idle and takes heavy work to raise again."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pmlang.backends.gpu.codegen.render import MAX_PER_AXIS, Launch
from pmlang.backends.gpu.runtime.loading import load_kernels
from pmlang.backends.gpu.runtime.native import Buffer, Dispatch
from pmlang.backends.planning.backend import Code

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice

_HEAVY = """
@group(0) @binding(0) var<storage, read_write> totals: array<vec4f>;
@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32) {
  var total = totals[thread];
  for (var round = 0u; round < 8192u; round++) { total = fma(total, total.yzwx, vec4f(0.1)); }
  totals[thread] = total;
}
"""
_COLD_SECONDS, _WARM_SECONDS = 1.0, 0.1  # of heavy work: after the clock may have dropped, and otherwise
_STAYS_WARM = 2.0
_BURST_SECONDS, _SAMPLE_SECONDS = 0.005, 0.002
_MAX_TIMESTAMPED = 2048


def warm_up(device: GpuDevice) -> None:
    """Bring a hardware GPU to its full clock."""
    if device.is_hardware:
        is_warm = time.perf_counter() - device.warmed_at < _STAYS_WARM
        device.using_queue(_keep_busy, device, _WARM_SECONDS if is_warm else _COLD_SECONDS)
        device.warmed_at = time.perf_counter()


def _keep_busy(device: GpuDevice, seconds: float) -> None:
    """The work starts small: a system resets a GPU that takes a few seconds over one submission."""
    pipeline, buffer = device.pipelines({_HEAVY: Launch((1, 1), 0, 1)})[_HEAVY], Buffer(device.handle, 4096)
    group, workgroups, end = pipeline.bind([buffer]), 1, time.perf_counter() + seconds
    while time.perf_counter() < end:
        if _seconds(device, [Dispatch(pipeline.handle, group, workgroups, 1)], 1) < _BURST_SECONDS:
            workgroups = min(2 * workgroups, MAX_PER_AXIS)


def _seconds(device: GpuDevice, dispatches: Sequence[Dispatch], repeats: int) -> float:
    """For one of many rounds, by the host's clock."""
    start = time.perf_counter()
    device.queue.submit([*dispatches] * repeats)
    device.queue.wait()
    return (time.perf_counter() - start) / repeats


def time_each(device: GpuDevice, dispatches: Sequence[Dispatch], repeats: int) -> list[float]:
    """The median seconds of each kernel, when they run in order."""
    warm_up(device)
    rounds = [_round(device, dispatches) for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:])]


def _round(device: GpuDevice, dispatches: Sequence[Dispatch]) -> list[float]:
    seconds: list[float] = []
    for batch in device.queue.batches(dispatches):
        for first in range(0, len(batch), _MAX_TIMESTAMPED):
            passes = [[dispatch] for dispatch in batch[first : first + _MAX_TIMESTAMPED]]
            seconds += _time_passes(device, passes)
    return seconds


def _time_passes(device: GpuDevice, passes: Sequence[Sequence[Dispatch]]) -> list[float]:
    """By the device's clock if it has one that runs, and otherwise by the host's."""
    stamped = device.queue.timestamps(passes) if "timestamp-query" in device.capabilities.features else None
    return stamped or [_seconds(device, dispatches, 1) for dispatches in passes]


def measure(device: GpuDevice, candidates: Sequence[Sequence[Code]]) -> list[float]:
    """All are compiled before any is timed. They run on zeros, since no kernel branches much on its data."""
    seconds = device.using_queue(_measure, device, candidates)
    device.using_queue(device.queue.require_finished)  # work that was dropped would seem the fastest
    return seconds


def _measure(device: GpuDevice, candidates: Sequence[Sequence[Code]]) -> list[float]:
    codes = [code for candidate in candidates for code in candidate]
    loaded = load_kernels(device, [(code.source, code.launch) for code in codes])
    tensors = dict.fromkeys(tensor for code in codes for tensor in code.kernel.tensors)
    buffers = {tensor: Buffer(device.handle, device.backend.bytes_of(tensor)) for tensor in tensors}
    fault, kernels = Buffer(device.handle, 4), iter(loaded)

    def bind(code: Code) -> list[Dispatch]:
        arguments = [*map(buffers.__getitem__, code.kernel.tensors), *[fault] * code.launch.has_checks]
        return (kernel := next(kernels)).dispatches(kernel.bind(arguments))

    def best(dispatches: Sequence[Dispatch]) -> float:
        _seconds(device, dispatches, 1)
        repeats = min(max(int(_SAMPLE_SECONDS / _seconds(device, dispatches, 2)), 1), 200)
        if repeats > 1:
            return min(_time_passes(device, [[*dispatches] * repeats] * 3)) / repeats
        return min(_seconds(device, dispatches, 1) for _ in range(3))

    runs = [[dispatch for code in candidate for dispatch in bind(code)] for candidate in candidates]
    warm_up(device)
    return [best(dispatches) for dispatches in runs]
