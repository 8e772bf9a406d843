"""Users' values as NumPy arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from pmlang.errors import FeedError, ShapeError
from pmlang.ir.dtypes import BFLOAT16, Array
from pmlang.lang.scope import user_source


def as_array(value: Any, name: str) -> Array:
    """An array, a nested list or another library's tensor, as an array in the machine's byte order."""
    if type(value) is not np.ndarray:
        _refuse_masked(value, name)
    try:
        array = np.asarray(_from_torch(value))
    except ValueError:
        raise ShapeError(f"the value of '{name}' has rows of different lengths") from None
    except (TypeError, RuntimeError) as error:
        raise FeedError(f"the value of '{name}' can't be read as an array: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def is_foreign_array(value: Any) -> bool:
    """Whether it is a masked array or a tensor of PyTorch's, which NumPy's own functions mustn't be given."""
    kinds = (("numpy.ma", "MaskedArray"), ("torch", "Tensor"))
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds)


def _refuse_masked(value: Any, name: str) -> None:
    """NumPy's conversions drop a mask without a word, also from the rows of a list."""
    rows = [value] if "numpy.ma" in sys.modules else []  # importing it takes as long as the language does
    seen: set[int] = set()
    while rows:
        row = rows.pop()
        if isinstance(row, np.ma.MaskedArray):
            message = f"'{name}' is given a masked array, whose mask would be ignored"
            advice = "give array.filled(value), or the mask as an input for pm.where"
            raise FeedError(f"{message}; {advice}", user_source())
        if isinstance(row, list | tuple) and id(row) not in seen:
            seen.add(id(row))
            rows += row if not set(map(type, row)) <= {bool, int, float} else ()


def _from_torch(value: Any) -> Any:
    """Only a tensor's values are taken. float8 becomes float32, which holds them exactly."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.detach().resolve_neg().view(torch.int16).numpy(force=True).view(BFLOAT16)
    is_foreign = value.is_floating_point() and value.dtype not in (torch.half, torch.float, torch.double)
    return (value.float() if is_foreign else value).numpy(force=True)
