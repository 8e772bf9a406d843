"""How MLIR spells strings, numbers and tensor types, in every dialect."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang.ir.dtypes import FLOAT32, DType, Scalar, is_float


def quoted(text: str) -> str:
    """A string literal in ASCII, with two hexadecimal digits for each byte that could end or bend it."""
    plain = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%02X" % ord(byte[0]), plain).decode() + '"'


def literal(value: Scalar, dtype: DType) -> str:
    """A float always has a point, and one that isn't finite is written as its bits."""
    number: Any = np.asarray(value).astype(dtype)
    if not is_float(dtype):
        return str(number.item()).lower()
    if not np.isfinite(number):
        return f"0x{number.view(f'u{dtype.itemsize}').item():X}"
    number = number.astype(np.result_type(dtype, FLOAT32))
    is_plain = number == 0 or 1e-12 < abs(number.item()) < 1e12
    return (np.format_float_positional if is_plain else np.format_float_scientific)(number[()], trim="0")


def element_type(dtype: DType) -> str:
    """Integers are signless: operations say how they read them."""
    named = {"bool": "i1", "bfloat16": "bf16"}
    return named.get(dtype.name) or f"{'f' if is_float(dtype) else 'i'}{8 * dtype.itemsize}"


def tensor_type(shape: Sequence[int | None], element: str) -> str:
    """None is a size that only the data gives."""
    sizes = "".join("?x" if size is None else f"{size}x" for size in shape)
    return f"tensor<{sizes}{element}>"
