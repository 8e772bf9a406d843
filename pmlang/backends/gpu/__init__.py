"""The GPU target: WGSL kernels, run through wgpu.

From the bottom up: `shader`, `arithmetic` and `emitter` write expressions; `sweeps`, `folds` and `stores`
write loops and results; `direct`, `tiled`, `attending`, `streaming` and `binned` are the kernel templates,
each with a function `*_schedules` that chooses its parameters; `backend` offers all that to the shared
planner. None of those needs a device. `device` and `runner` execute a plan, through `native`.
"""

from __future__ import annotations

from pmlang.backends.kernel.device import Device


def default_device() -> Device:
    from pmlang.backends.gpu import device  # loads wgpu

    return device.default_device()
