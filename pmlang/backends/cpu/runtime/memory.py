"""The arrays that kernels read and write."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pmlang.backends.cpu.codegen.convention import CACHE_LINE
from pmlang.backends.planning.device import HostArray
from pmlang.errors import DeviceError
from pmlang.ir import Tensor
from pmlang.ir.dtypes import Array, aligned_array
from pmlang.ir.sizes import current_shape, is_open

_LARGE = 1 << 17  # bytes from which fresh memory comes from the system, a page at a time
_SPARES = 3
_MAX_WASTE = 2  # a result of an open size may lie in memory this many times as large


def allocate(size: int) -> Array:
    """Bytes that start on a cache line."""
    try:
        return aligned_array((size,), np.dtype(np.uint8))
    except (MemoryError, ValueError):
        raise DeviceError(f"there isn't enough memory for an array of {size:,} bytes") from None


def is_aligned(values: Array) -> bool:
    return values.flags.c_contiguous and values.ctypes.data % CACHE_LINE == 0


def aligned_copy(values: Array) -> Array:
    copy = allocate(values.nbytes).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def in_one_block(tensors: Sequence[Tensor]) -> list[Array]:
    """Arrays that lie together. From 4 MiB NumPy asks for huge pages, from which weights stream faster."""
    sizes = [tensor.size * tensor.dtype.itemsize for tensor in tensors]
    *starts, end = itertools.accumulate((size + -size % CACHE_LINE for size in sizes), initial=0)
    block = allocate(end)
    return [
        block[start : start + size].view(tensor.dtype).reshape(tensor.shape)
        for tensor, start, size in zip(tensors, starts, sizes)
    ]


def result_maker(tensor: Tensor) -> Callable[[], Array]:
    """A function that gives an array for each run's value of a tensor."""
    is_large = is_open(tensor.size) or tensor.size * tensor.dtype.itemsize >= _LARGE
    return _Recycler(tensor) if is_large else partial(np.empty, tensor.shape, tensor.dtype)


class _Recycler:
    """Makes a large result in the memory of an earlier one that nothing refers to any longer."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._spares: list[Array] = []

    def __call__(self) -> Array:
        shape, dtype = current_shape(self._tensor.shape), self._tensor.dtype
        size = math.prod(shape)
        if size * dtype.itemsize < _LARGE:
            return np.empty(shape, dtype)
        self._spares = [spare for spare in self._spares if size <= spare.size <= _MAX_WASTE * size]
        # Every view refers to the array that owns the memory. So do the spare itself, and this call.
        free = next((spare for spare in self._spares if sys.getrefcount(spare.base) == 2), None)
        if free is None:
            free = allocate(size * dtype.itemsize).view(dtype)
            self._spares = [*self._spares[1 - _SPARES :], free]
        return free[:size].reshape(shape)


def writable_copy(state: HostArray) -> Array:
    """A run writes to a copy of a state, so one that fails changes nothing.

    The state's previous value is made that copy by mending it, if nothing refers to it any longer.
    """
    try:
        older, changes = state.previous.pop()
    except IndexError:
        return aligned_copy(state.values)
    # This function refers to the array, that to its memory, and each call here to its argument.
    if not sys.getrefcount(older) == sys.getrefcount(older.base) == 2:
        return aligned_copy(state.values)
    for positions in changes:
        older.put(positions, state.values.take(positions, mode="clip"), mode="clip")
    return older
