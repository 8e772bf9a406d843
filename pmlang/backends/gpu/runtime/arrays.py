"""Arrays in a GPU's memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pmlang.backends.gpu.capabilities import stored_dtype
from pmlang.backends.gpu.runtime.native import Buffer
from pmlang.backends.planning.device import DeviceArray
from pmlang.ir.dtypes import Array, DType

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice


class Pool:
    """Buffers of one size. The queue runs in order, so one may be used again as soon as it is given back."""

    __slots__ = ("_device", "_lent", "_size", "_spare")
    _MAX_SPARE = 3  # not a global, since those may be gone when arrays die at exit

    def __init__(self, device: Any, size: int) -> None:
        self._device, self._size = device, size
        self._spare: list[Buffer] = []
        # The collector would release a buffer along with an array in a cycle, though it is given back.
        self._lent: set[Buffer] = set()

    def take(self) -> Buffer:
        buffer = self._spare.pop() if self._spare else Buffer(self._device, self._size)
        self._lent.add(buffer)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        self._lent.discard(buffer)
        if len(self._spare) < self._MAX_SPARE:
            self._spare.append(buffer)


class GpuArray(DeviceArray):
    __slots__ = ("_pool", "buffer")
    device: GpuDevice

    def __init__(self, device: GpuDevice, shape: tuple[int, ...], dtype: DType, pool: Pool) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype
        self.buffer, self._pool = pool.take(), pool

    def __del__(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.give_back(self.buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are NumPy arrays, since two owners of one buffer would both give it back."""
        return self.numpy().__reduce__()  # type: ignore[return-value]

    def numpy(self) -> Array:
        return self.device.download(self)


def to_stored(values: Array) -> Array:
    """As a buffer holds them: contiguous, and a whole number of words."""
    stored = np.ascontiguousarray(values, stored_dtype(values.dtype))
    return np.append(stored, stored.dtype.type(0)) if stored.nbytes % 4 else stored
