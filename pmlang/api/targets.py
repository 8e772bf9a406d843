"""The targets of `pm.compile`, and the choice among them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from pmlang.backends.planning.device import Device
from pmlang.errors import DeviceError, LimitError, UnknownNameError, UnsupportedError
from pmlang.ir import Program

Result = TypeVar("Result")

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
    name, colon, choice = target.partition(":")
    if name not in TARGETS or (colon and (name != "gpu" or not choice)):
        raise UnknownNameError(
            f"there is no target named '{target}'; the targets are auto, {', '.join(TARGETS)}, "
            "and gpu:NUMBER or gpu:NAME for one of several GPUs"
        )
    return [importlib.import_module(TARGETS[name]).default_device(*[choice] * bool(colon))]


def on_first_able(devices: Sequence[Device], program: Program, attempt: Callable[[Device], Result]) -> Result:
    """The result on the first device that doesn't refuse a program, or the last one's error."""
    if program.loops and len(devices) > 1:  # on a GPU a small trip uses one core at most
        devices = [device for device in devices if not type(device).__module__.startswith(TARGETS["gpu"])]
    for device in devices[:-1]:
        with suppress(UnsupportedError, LimitError):
            return attempt(device)
    return attempt(devices[-1])


def _automatic_devices() -> Iterator[Device]:
    for home in TARGETS.values():
        with suppress(DeviceError):
            if (device := importlib.import_module(home).default_device()).is_automatic:
                yield device
