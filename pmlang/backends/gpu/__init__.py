"""The GPU target: `backend` offers its `scheduling` and `codegen` for planning; `device` is its `runtime`."""

from __future__ import annotations

import importlib
from types import ModuleType

from pmlang.backends.planning.device import Device
from pmlang.errors import DeviceError


def default_device(choice: str = "") -> Device:
    """The best GPU, or the one that `choice` names by its place in `gpus()` or by part of its name."""
    return _with_wgpu("device").default_device(choice)


def gpus() -> list[str]:
    """The names of this machine's GPUs, best first. The first is the target "gpu:0", and so on."""
    adapters = _with_wgpu("runtime.adapters")
    return [adapters.name_of(adapter) for adapter in adapters.find()]


def _with_wgpu(module: str) -> ModuleType:
    try:
        importlib.import_module("wgpu.backends.wgpu_native")
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"wgpu's library won't load, so no GPU can be used: {error}") from None
    return importlib.import_module(f"{__name__}.{module}")
