"""The targets of `pm.compile`, and the choice among them."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import suppress

from pmlang.backends.kernel.device import Device
from pmlang.errors import DeviceError, UnknownNameError

# In the order that "auto" prefers. Each module has a function `default_device()`.
TARGETS = {
    "gpu": "pmlang.backends.gpu",
    "cpu": "pmlang.backends.cpu",
    "reference": "pmlang.api.reference_target",
}


def devices_for(target: str | Device) -> list[Device]:
    """The devices to try, in order. Only "auto" has more than one."""
    if not isinstance(target, str):
        return [target]
    if target == "auto":
        return list(_automatic_devices())
    if target not in TARGETS:
        raise UnknownNameError(
            f"there is no target named '{target}'; the targets are auto, {', '.join(TARGETS)}"
        )
    return [importlib.import_module(TARGETS[target]).default_device()]


def _automatic_devices() -> Iterator[Device]:
    for home in TARGETS.values():
        with suppress(DeviceError):
            if (device := importlib.import_module(home).default_device()).is_automatic:
                yield device
