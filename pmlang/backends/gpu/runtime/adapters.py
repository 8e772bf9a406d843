"""Finding a GPU, asking it for all that it has, and trying what kernels rely on but WGSL doesn't promise."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import wgpu

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.runtime.native import Buffer, Dispatch, Pipeline, Queue, checked
from pmlang.errors import DeviceError
from pmlang.ir import Expr, Program, Role, Statement, Tensor, box, build
from pmlang.ir.dtypes import FLOAT16, FLOAT32
from pmlang.reference import evaluate

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice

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
# Adapters report only WebGPU's widest range of subgroup sizes, so the least goes by vendor: by its PCI
# number, or by the adapter's name, since Metal may give 0 for that.
_VENDORS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x106B: "Apple", 0x8086: "Intel"}
_LEAST_SUBGROUP = {"NVIDIA": 32, "AMD": 32, "Apple": 32, "Intel": 8}
# Nor do they report their size. These are round numbers of cores for families of GPUs; the first match holds.
_CORES = {
    r"\b(G?H[12]00|G?B200|L40S?)\b|RTX [45]090(?! Laptop)": 132,
    r"\bA100\b": 108,
    r"RTX [345]0[89]0(?!.*Laptop)|\b(V100|A10G?|A40|L4|A[56]000)\b|RX [67][89][05]0\b|Apple.* Ultra": 64,
    r"Apple.* Max": 32,
    r"Apple.* Pro": 16,
    r"Apple": 8,
}
_DISCRETE_CORES, _OTHER_CORES = 24, 4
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
_VALUES = [0, 0.1, -1.3, 1 + 3 * 2.0**-12, 95, 70000, -1e8, np.inf, -np.inf, np.nan]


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


def find() -> list[Any]:
    """The adapters, best first. OpenGL's are left out: no kernel is tested there, and some go wrong."""

    def rank(adapter: Any) -> int:
        kind = adapter.info["adapter_type"]
        return _KINDS.index(kind if kind in _KINDS else "Unknown")

    try:
        with _without_wayland_complaints():
            adapters = wgpu.gpu.enumerate_adapters_sync()
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"wgpu can't look for a GPU: {error}") from None
    return sorted((adapter for adapter in adapters if "GL" not in adapter.info["backend_type"]), key=rank)


def matching(choice: str) -> dict[int, Any]:
    """By their places in `find()`: the adapter at a place, or those with `choice` in their names."""
    found = dict(enumerate(find()))
    if not found:
        raise DeviceError("there is no GPU here: install a Vulkan driver, or use the target 'cpu'")
    is_place = choice.isdecimal() and len(choice) <= 2  # "4090" is part of a name
    chosen = {
        place: adapter
        for place, adapter in found.items()
        if (place == int(choice) if is_place else choice.lower() in name_of(adapter).lower())
    }
    if not chosen:
        listed = "; ".join(f"gpu:{place} is {name_of(adapter)}" for place, adapter in found.items())
        raise DeviceError(f"no GPU matches 'gpu:{choice}': {listed}")
    return chosen


def name_of(adapter: Any) -> str:
    return f"{adapter.info['device']} ({adapter.info['backend_type']})"


def is_hardware(adapter: Any) -> bool:
    return adapter.info["adapter_type"] != "CPU"


def capabilities_of(adapter: Any, minimal: bool) -> Capabilities:
    """With `minimal`, the device has WebGPU's default limits and no optional feature."""
    info, limits = adapter.info, adapter.limits
    capabilities = Capabilities(name_of(adapter))
    if is_hardware(adapter):  # a software adapter is for tests, and gets the schedules of the largest GPU
        capabilities = replace(capabilities, cores=_cores(info))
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
            writes_components=info["backend_type"] == "Vulkan" and _vendor(info) != "Apple",
        )
    return capabilities


def open_device(adapter: Any, capabilities: Capabilities) -> Any:
    wanted = {
        "max-storage-buffers-per-shader-stage": capabilities.max_buffers,
        "max-storage-buffer-binding-size": capabilities.max_binding_bytes,
        "max-compute-workgroup-storage-size": capabilities.workgroup_bytes,
        "max-compute-invocations-per-workgroup": 256,
    }
    try:
        return adapter.request_device_sync(
            required_features=sorted(capabilities.features), required_limits=wanted
        )
    except RuntimeError as error:
        raise DeviceError(f"{capabilities.name} can't be opened: {error}") from None


def _vendor(info: Any) -> str | None:
    named = (name for name in _VENDORS.values() if name in info["device"])
    return _VENDORS.get(info["vendor_id"]) or next(named, None)


def _cores(info: Any) -> int:
    known = (cores for family, cores in _CORES.items() if re.search(family, info["device"]))
    return next(known, _DISCRETE_CORES if info["adapter_type"] == "DiscreteGPU" else _OTHER_CORES)


def _least_subgroup(info: Any) -> int:
    if bits := re.search(r"llvmpipe.* (\d+) bits", info["device"]):
        return int(bits[1]) // 32
    return _LEAST_SUBGROUP.get(_vendor(info) or "", 4)


def shuffles_span(queue: Queue, threads: int) -> bool:
    """Whether each run of so many threads is in one subgroup, in order."""
    pipeline = Pipeline(queue.device, _SHUFFLES.replace("SPAN", str(threads)), reads=0, writes=1)
    strays, staging = Buffer(queue.device, 4), Buffer(queue.device, 16, "readback")
    dispatch = Dispatch(pipeline.handle, pipeline.bind([strays]), 1, 1)
    return checked(queue.fetch, [dispatch], [(strays, 0, 4)], staging, 8, lambda mapped: not any(mapped[:4]))


def arithmetic_flaws(device: GpuDevice) -> list[str]:
    """What the device gets wrong, in the code that kernels really use. Fast-math is always on under Metal."""
    x, y = (Tensor(name, (len(_VALUES) ** 2,), FLOAT32) for name in "xy")
    axes = box(x.shape)
    bodies = _trials(build.load(x, axes), build.load(y, axes))
    statements = tuple(Statement(Tensor(name, x.shape, FLOAT32), axes, body) for name, body in bodies.items())
    outputs = {statement.out.name: statement.out for statement in statements}
    program = Program("probe", {x: Role.DATA, y: Role.DATA}, statements, outputs)
    feeds = {name: grid.ravel() for name, grid in zip("xy", np.meshgrid(*[np.array(_VALUES, FLOAT32)] * 2))}
    found, _ = device.compile(program, tune=False).run(feeds, list(outputs), ())
    return [
        name
        for name, expected in evaluate(program, feeds).items()
        if not np.allclose(found[name], expected, rtol=2e-5, atol=1e-30, equal_nan=True)
    ]


def _trials(a: Expr, b: Expr) -> dict[str, Expr]:
    apply, lowest = build.apply, build.constant(-np.inf, FLOAT32)
    is_less = apply("lt", a, b)
    return {
        "masks": apply("exp", build.where(is_less, lowest, apply("neg", apply("abs", a)))),
        "infinities": apply("add", apply("mul", a, b), apply("max", build.where(is_less, lowest, a), b)),
        "tests for NaN": build.where(apply("isnan", apply("sub", a, b)), lowest, apply("min", a, b)),
        "comparisons": build.where(is_less, a, build.where(apply("eq", a, b), lowest, b)),
        "the order of operations": apply("sub", b, apply("sub", apply("add", a, b), a)),
        "float16 rounding": build.cast(build.cast(a, FLOAT16), FLOAT32),
    }
