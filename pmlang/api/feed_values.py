"""The values that an executable is fed: their types, their contents, and their form for a runner."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from pmlang.backends.planning.device import Device, DeviceArray, Feed
from pmlang.errors import FeedError
from pmlang.ir import Tensor
from pmlang.ir.dtypes import is_python_number, python_dtype
from pmlang.ir.sizes import is_open
from pmlang.lang.feeds import as_array, on_host

_ARRAYS = (np.ndarray, DeviceArray)  # a union would be built again on each call


def type_of(value: Any) -> Any:
    if type(value) is not np.ndarray and is_python_number(value):
        return python_dtype(value)
    return (value.shape, value.dtype) if isinstance(value, _ARRAYS) else type(value)


def content_of(value: Any) -> Hashable:
    return np.asarray(value).tobytes() if isinstance(value, _ARRAYS) else repr(value)


def fitted(value: Any, tensor: Tensor, device: Device) -> Feed:
    """A value as the runner takes it."""
    is_usable = type(value) is np.ndarray or (isinstance(value, DeviceArray) and value.device is device)
    is_typed = is_usable and value.dtype == tensor.dtype
    if is_typed and (value.shape == tensor.shape or is_open(tensor.size)):  # its shape gave those sizes
        return value
    return on_host(value, tensor)


def merged(feeds: Mapping[Any, Any], named: Mapping[str, Any]) -> dict[Any, Any]:
    if not isinstance(feeds, Mapping):
        raise FeedError(
            f"feeds are given by name, as in exe(x=a) or exe({{'x': a}}), not as {type(feeds).__name__}"
        )
    for name in named:
        if name in feeds:
            raise FeedError(f"'{name}' is given a value twice")
    return {**feeds, **named}


def as_feed(value: Any, key: Any) -> Any:
    """Sequences and other libraries' arrays become NumPy's. Other objects stay, for host-only nodes."""
    if isinstance(value, DeviceArray) or not (isinstance(value, list | tuple) or hasattr(value, "__array__")):
        return value
    return as_array(value, getattr(key, "name", key))
