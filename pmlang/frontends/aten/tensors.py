"""PyTorch's tensors in our terms: their types, their values and their layouts."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from pmlang.errors import DTypeError
from pmlang.ir.dtypes import BFLOAT16, Array, DType


@cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return to_numpy(torch.empty(0, dtype=dtype, device="cpu")).dtype


def to_numpy(value: Any) -> Any:
    """A tensor's values, shared with it if it is in ordinary memory. Anything else stays."""
    if not isinstance(value, torch.Tensor):
        return value
    try:
        if value.dtype == torch.bfloat16:  # which NumPy itself lacks
            return value.view(torch.int16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)
    except TypeError:
        raise DTypeError(f"pmlang has no type for a {value.layout} tensor of {value.dtype}") from None


def from_numpy(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_traced(size: int | torch.SymInt) -> int:
    """The number that a size had during tracing. Unlike `int`, this doesn't pin it to that number."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The permutation that makes a tensor contiguous, or None if its elements overlap or have gaps."""
    sizes, strides = (list(map(_as_traced, sizes)) for sizes in (tensor.shape, tensor.stride()))
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1 and 0 not in sizes]
    outermost_first, span = sorted(long_axes, key=lambda axis: -strides[axis]), 1
    for axis in reversed(outermost_first):
        if strides[axis] != span:
            return None
        span *= sizes[axis]
    moved = dict(zip(long_axes, outermost_first))
    return [moved.get(axis, axis) for axis in range(len(sizes))]
