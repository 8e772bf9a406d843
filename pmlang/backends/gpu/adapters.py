"""Finding a GPU, and asking it for all that it has."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import wgpu

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.native import Buffer, Pipeline, Queue, checked
from pmlang.errors import DeviceError

_USED_FEATURES = frozenset(
    {
        "shader-f16",
        "shader-f64",
        "shader-float32-atomic",
        "shader-int64",
        "shader-int64-atomic-all-ops",
        "subgroup",
        "timestamp-query",
    }
)
_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
# Adapters report only WebGPU's widest range of subgroup sizes, so the least goes by PCI vendor.
_LEAST_SUBGROUP = {0x10DE: 32, 0x1002: 32, 0x106B: 32, 0x8086: 8}
_MAX_BUFFERS = 24
_MESA_TRIPS = 60000  # its limit is 65,535
_SHUFFLES = """
@group(0) @binding(0) var<storage, read_write> strays: atomic<u32>;
@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {
  var is_right = size >= SPANu;
  for (var mask = 1u; mask < min(size, SPANu); mask *= 2u) {
    is_right &= subgroupShuffleXor(thread, mask) == (thread ^ mask);
  }
  if (!is_right) { atomicAdd(&strays, 1u); }
}
"""


@contextmanager
def _without_wayland_complaints() -> Iterator[None]:
    """Drivers look for a display, and libwayland prints an error if it isn't told of a folder to look in."""
    is_unset = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", os.devnull)
    try:
        yield
    finally:
        if is_unset:
            del os.environ["XDG_RUNTIME_DIR"]


def best_adapter() -> Any:
    """A hardware adapter if there is one, and through any interface rather than OpenGL."""

    def rank(adapter: Any) -> tuple[int, bool]:
        kind = adapter.info["adapter_type"]
        return _KINDS.index(kind if kind in _KINDS else "Unknown"), "GL" in adapter.info["backend_type"]

    try:
        with _without_wayland_complaints():
            adapters = wgpu.gpu.enumerate_adapters_sync()
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"wgpu can't look for a GPU: {error}") from None
    if not adapters:
        raise DeviceError("there is no GPU here: install a Vulkan driver, or use the target 'cpu'")
    return min(adapters, key=rank)


def is_hardware(adapter: Any) -> bool:
    return adapter.info["adapter_type"] != "CPU"


def open_device(adapter: Any, minimal: bool) -> tuple[Any, Capabilities]:
    """With `minimal`, the device has WebGPU's default limits and no optional feature."""
    info, limits = adapter.info, adapter.limits
    capabilities = Capabilities(f"{info['device']} ({info['backend_type']})")
    if "llvmpipe" in info["device"]:
        capabilities = replace(capabilities, max_trips=_MESA_TRIPS, divides_exactly=True)
    if not minimal:
        features = _USED_FEATURES & adapter.features
        capabilities = replace(
            capabilities,
            features=features,
            max_buffers=min(limits["max-storage-buffers-per-shader-stage"], _MAX_BUFFERS),
            max_binding_bytes=min(
                limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**32 - 32
            ),
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            subgroup=_least_subgroup(info) if "subgroup" in features else 1,
            writes_components=info["backend_type"] == "Vulkan" and info["vendor_id"] != 0x106B,
        )
    wanted = {
        "max-storage-buffers-per-shader-stage": capabilities.max_buffers,
        "max-storage-buffer-binding-size": capabilities.max_binding_bytes,
        "max-compute-workgroup-storage-size": capabilities.workgroup_bytes,
        "max-compute-invocations-per-workgroup": 256,
    }
    try:
        device = adapter.request_device_sync(
            required_features=sorted(capabilities.features), required_limits=wanted
        )
    except RuntimeError as error:
        raise DeviceError(f"{capabilities.name} can't be opened: {error}") from None
    span = capabilities.subgroup
    if is_hardware(adapter) and span > 1 and not shuffles_span(device, span):
        capabilities = replace(capabilities, subgroup=1)
    return device, capabilities


def shuffles_span(device: Any, threads: int) -> bool:
    """Whether each run of so many threads is in one subgroup, in order. WGSL doesn't promise it."""
    pipeline = Pipeline(device, _SHUFFLES.replace("SPAN", str(threads)), reads=0, writes=1)
    strays, staging = Buffer(device, 4), Buffer(device, 8, is_readback=True)
    queue = Queue(device, spins=False)
    checked(queue.submit, [(pipeline.handle, pipeline.bind([strays]), 1, 1)], [(strays, 0, 4)], staging)
    return checked(queue.read, staging, 8, lambda mapped: not any(mapped[:4]))


def _least_subgroup(info: Any) -> int:
    if bits := re.search(r"llvmpipe.* (\d+) bits", info["device"]):
        return int(bits[1]) // 32
    return _LEAST_SUBGROUP.get(info["vendor_id"], 4)
