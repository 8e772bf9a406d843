"""The CPU target: `backend` offers its `scheduling` and `codegen` for planning; `device` is its `runtime`."""

from functools import cache

from pmlang.backends.cpu.device import CpuDevice

__all__ = ["CpuDevice", "default_device"]


@cache
def default_device() -> CpuDevice:
    return CpuDevice()
