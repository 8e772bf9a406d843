"""Timing kernels on a GPU, whose clock drops when it is idle and takes heavy work to raise again."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pmlang.backends.gpu import native
from pmlang.backends.gpu.grid import Launch
from pmlang.backends.gpu.native import Buffer, Dispatch
from pmlang.backends.kernel.backend import Code
from pmlang.ir import Tensor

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
_SAMPLE_SECONDS = 0.002
_MAX_TIMESTAMPED = 2048

_last_warm = [-_STAYS_WARM]


def warm_up(device: GpuDevice) -> None:
    """Bring a hardware GPU to its full clock."""
    if not device.is_automatic:
        return
    (pipeline,), buffer = (
        device.pipelines([(_HEAVY, 1, Launch((1, 1), 0, False))]),
        Buffer(device.handle, 4096),
    )
    dispatch = pipeline.handle, pipeline.bind([buffer]), 4096, 1
    start = time.perf_counter()
    with device.lock:
        while time.perf_counter() - start < (
            _WARM_SECONDS if start - _last_warm[0] < _STAYS_WARM else _COLD_SECONDS
        ):
            native.checked(_seconds, device, [dispatch], 4)
    _last_warm[0] = time.perf_counter()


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
    return [statistics.median(each) for each in zip(*rounds[1:])]


def _round(device: GpuDevice, dispatches: Sequence[Dispatch]) -> list[float]:
    if "timestamp-query" not in device.capabilities.features:
        return [_seconds(device, [each], 1) for each in dispatches]
    passes, starts = [[each] for each in dispatches], range(0, len(dispatches), _MAX_TIMESTAMPED)
    return [each for at in starts for each in device.queue.timestamps(passes[at : at + _MAX_TIMESTAMPED])]


def measure(device: GpuDevice, candidates: Sequence[Sequence[Code]]) -> list[float]:
    """All are compiled before any is timed. They run on zeros, since no kernel branches much on its data."""
    codes = [code for candidate in candidates for code in candidate]
    pipelines = device.pipelines([(each.source, len(each.kernel.tensors), each.launch) for each in codes])
    pipeline_of = {code.source: pipeline for code, pipeline in zip(codes, pipelines)}
    fault = Buffer(device.handle, 4)
    buffers: dict[Tensor, Buffer] = {}
    for tensor in (tensor for code in codes for tensor in code.kernel.tensors if tensor not in buffers):
        buffers[tensor] = Buffer(device.handle, device.backend.bytes_of(tensor))

    def dispatch(code: Code) -> Dispatch:
        arguments = [*map(buffers.__getitem__, code.kernel.tensors), *[fault] * code.launch.has_checks]
        return pipeline_of[code.source].handle, pipeline_of[code.source].bind(arguments), *code.launch.grid

    def best(dispatches: Sequence[Dispatch]) -> float:
        _seconds(device, dispatches, 1)
        repeats = min(max(int(_SAMPLE_SECONDS / _seconds(device, dispatches, 2)), 1), 200)
        if "timestamp-query" in device.capabilities.features and repeats > 1:
            return min(device.queue.timestamps([[*dispatches] * repeats] * 3)) / repeats
        return min(_seconds(device, dispatches, repeats) for _ in range(3))

    runs = [list(map(dispatch, candidate)) for candidate in candidates]
    with device.lock:
        warm_up(device)
        return [native.checked(best, each) for each in runs]
