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


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The permutation that makes a tensor contiguous, or None if its elements overlap or have gaps."""
    sizes, strides = (list(map(as_traced, each)) for each in (tensor.shape, tensor.stride()))
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1 and 0 not in sizes]
    outermost_first, span = sorted(long_axes, key=lambda axis: -strides[axis]), 1
    for axis in reversed(outermost_first):
        if strides[axis] != span:
            return None
        span *= sizes[axis]
    moved = dict(zip(long_axes, outermost_first))
    return tuple(moved.get(axis, axis) for axis in range(len(sizes)))


class Layout(NamedTuple):
    """What a translation knows of a tensor that it is given."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of the axes in memory, outermost first

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        order = None if tensor.is_contiguous() else memory_order(tensor)
        return cls(tuple(tensor.shape), tensor.dtype, order or tuple(range(tensor.ndim)))
