"""What an executable asks of a fed value: its type, its content, and its form for a runner."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from pmlang.backends.kernel.device import Device, DeviceArray, Feed
from pmlang.ir import Tensor
from pmlang.ir.dtypes import is_python_number, python_dtype
from pmlang.lang.feeds import on_host


def type_of(value: Any) -> Any:
    if isinstance(value, np.ndarray | DeviceArray):
        return value.shape, value.dtype
    return python_dtype(value) if is_python_number(value) else type(value)


def content_of(value: Any) -> Hashable:
    return np.asarray(value).tobytes() if isinstance(value, np.ndarray | DeviceArray) else repr(value)


def fitted(value: Any, tensor: Tensor, device: Device) -> Feed:
    """A value as the runner takes it."""
    is_usable = type(value) is np.ndarray or (isinstance(value, DeviceArray) and value.device is device)
    if is_usable and value.dtype == tensor.dtype and value.shape == tensor.shape:
        return value
    return on_host(value, tensor)
