"""PyTorch's tensors in our terms: their types, their values and their layouts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from pmlang.errors import DTypeError
from pmlang.ir.dtypes import DType


def numpy_dtype(dtype: torch.dtype) -> DType:
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        raise DTypeError(f"pmlang has no type for {dtype}") from None


def to_numpy(value: Any) -> Any:
    """A tensor's values, shared with it if it is in ordinary memory. Anything else stays."""
    if not isinstance(value, torch.Tensor):
        return value
    try:
        return value.numpy(force=True)
    except TypeError:
        raise DTypeError(f"pmlang has no type for a {value.layout} tensor of {value.dtype}") from None


def as_traced(size: int | torch.SymInt) -> int:
    """The number that a size had during tracing. Unlike `int`, this doesn't pin it to that number."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


class Layout(NamedTuple):
    """What a translation knows of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tensor.shape, tensor.dtype, tensor.stride())

    @property
    def dense_order(self) -> list[int] | None:
        """The permutation that makes the tensor contiguous, or None if its elements overlap or have gaps."""
        sizes, strides = (list(map(as_traced, sizes)) for sizes in (self.shape, self.strides))
        long_axes = [axis for axis, size in enumerate(sizes) if size > 1 and 0 not in sizes]
        outermost_first, span = sorted(long_axes, key=lambda axis: -strides[axis]), 1
        for axis in reversed(outermost_first):
            if strides[axis] != span:
                return None
            span *= sizes[axis]
        moved = dict(zip(long_axes, outermost_first))
        return [moved.get(axis, axis) for axis in range(len(sizes))]

    @property
    def order(self) -> list[int]:
        """The order of the axes in the array that stands for the tensor."""
        return self.dense_order or list(range(len(self.shape)))
