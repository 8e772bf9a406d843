"""Element types, and how operands of different types meet."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmlang.errors import DTypeError
from pmlang.ir.sizes import least, most

Array = NDArray[Any]
DType = np.dtype[Any]
Scalar = bool | int | float | complex
Range = tuple[int, int]  # both ends are included
UNBOUNDED = (-(2**127), 2**127 - 1)

BOOL: DType = np.dtype("bool")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX128: DType = np.dtype("complex128")

# Files number the types in this order.
_REAL_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 bfloat16"
REAL_NAMES = tuple(_REAL_NAMES.split())
DTYPE_NAMES = frozenset([*REAL_NAMES, "complex64", "complex128"])

# The type of a value that follows data not yet fed. Only a Program made for `Lower` has it.
OPEN: DType = np.dtype("object")

_PYTHON_ZERO: dict[str, Scalar] = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": 0j}
_PYTHON_NUMBERS = (int, float, complex)


class Sealed(np.ndarray):
    """Memory that its maker has filled and made read-only. Like bytes, it never changes."""


class ValueType(NamedTuple):
    """A type in promotion. A weak one is a Python scalar's, and yields to the array it meets."""

    dtype: DType
    weak: bool = False


def dtype_named(name: Any) -> DType:
    """`np.dtype`, with bfloat16. Its library takes half a second to import, so it waits until it's needed."""
    if isinstance(name, str) and name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Whether it is a float of 16 bits. Those are computed in float32, and rounded after each operation."""
    return dtype.itemsize == 2 and is_float(dtype)


def fits_float32(dtype: DType) -> bool:
    return dtype == FLOAT32 or is_half(dtype)


def float_limits(dtype: DType) -> np.finfo[Any]:
    if is_bfloat16(dtype):
        import ml_dtypes

        return ml_dtypes.finfo(dtype)
    return np.finfo(dtype)


def kind_of(dtype: DType) -> str:
    """NumPy's letter for the kind of type. NumPy itself takes bfloat16 for raw bytes."""
    return "f" if dtype.kind == "V" and is_bfloat16(dtype) else dtype.kind


def is_float(dtype: DType) -> bool:
    return kind_of(dtype) == "f"


def is_numeric(dtype: DType) -> bool:
    return kind_of(dtype) in _PYTHON_ZERO


def python_dtype(value: Scalar) -> DType:
    """The type in which a Python scalar is computed until it meets an array."""
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, int):
        return UINT64 if value >= 2**63 else INT64
    return FLOAT64 if isinstance(value, float) else COMPLEX128


def require_64_bits(value: Scalar) -> None:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise DTypeError(f"the integer {value} doesn't fit in 64 bits")


def promote(types: Sequence[ValueType]) -> ValueType:
    """NumPy's promotion; the result is weak if every operand is."""
    return _promote(tuple(types))


@cache
def _promote(types: tuple[ValueType, ...]) -> ValueType:
    if all(weak for _, weak in types):
        return ValueType(np.result_type(*(dtype for dtype, _ in types)), weak=True)
    return ValueType(
        np.result_type(*(_PYTHON_ZERO[kind_of(dtype)] if weak else dtype for dtype, weak in types))
    )


def type_for_misfit(array: DType, integer: DType, compares: bool) -> DType:
    """Where a Python integer doesn't fit an array: int64, unless that would change the sign of either."""
    return FLOAT64 if integer == UINT64 or (array == UINT64 and compares) else INT64


def widened_type(given: ValueType, only_real: bool = False) -> ValueType:
    """A real type of 32 bits or more, in which squares and sums neither overflow nor wrap."""
    if given.weak or (not is_half(given.dtype) and (only_real or given.dtype.kind in "fc")):
        return given
    return ValueType(FLOAT32 if is_half(given.dtype) else FLOAT64)


def type_like(given: ValueType, model: ValueType) -> ValueType:
    """The model's type if it is an array of floats. Python's numbers keep theirs."""
    return model if is_float(model.dtype) and not model.weak and not given.weak else given


@cache
def range_of_type(dtype: DType) -> Range:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else UNBOUNDED


def holds(dtype: DType, low: int, high: int) -> bool:
    """Whether every integer from `low` to `high` converts to `dtype` without wrapping."""
    first, last = range_of_type(dtype)
    return dtype.kind not in "iu" or (first <= least(low) and most(high) <= last)


def convert(values: Array, dtype: DType) -> Array:
    """The meaning of a cast: NumPy's, except that floats saturate in integers and NaN gives 0."""
    if not is_float(values.dtype) or dtype.kind not in "iu":
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    wide = values.astype(FLOAT64)
    # The largest 64-bit integers have no float, so compare with the power of two above them.
    above, below = wide >= float(limits.max + 1), wide <= limits.min
    inside = np.where(above | below | np.isnan(wide), 0, wide).astype(dtype)
    return np.where(above, dtype.type(limits.max), np.where(below, dtype.type(limits.min), inside))


def is_python_number(value: Any) -> bool:
    return isinstance(value, _PYTHON_NUMBERS) and not isinstance(value, np.generic)


def aligned_array(shape: tuple[int, ...], dtype: DType, make: Callable[..., Array] = np.empty) -> Array:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    memory = make(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
