"""Reading a .safetensors file, with the types that NumPy lacks."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from pmlang.errors import FileFormatError

_NATIVE = {
    "BOOL": "?",
    "C64": "<c8",
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}
_NARROW = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_safetensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray[Any, Any]]:
    """The arrays, in the order of their names. float8 ones become float32."""
    try:
        contents = Path(path).read_bytes()
        if contents.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
        return parse_safetensors(contents)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        problem = error.strerror if isinstance(error, OSError) else error
        raise FileFormatError(f"{path} can't be read as safetensors: {problem}") from None


def parse_safetensors(contents: bytes) -> dict[str, np.ndarray[Any, Any]]:
    tensors = dict(safetensors.deserialize(contents))
    return {name: _array(name, tensors.pop(name)) for name in sorted(tensors)}


def _array(name: str, tensor: dict[str, Any]) -> np.ndarray[Any, Any]:
    kind, data = tensor["dtype"], bytes(tensor["data"])  # which never change, so compiling needn't copy them
    if kind not in _NATIVE and kind not in _NARROW:
        raise ValueError(f"'{name}' has the element type {kind}, which pmlang doesn't compute in")
    if kind in _NATIVE:
        return np.frombuffer(data, _NATIVE[kind]).reshape(tensor["shape"])
    import ml_dtypes  # which takes half a second

    narrow = np.frombuffer(data, getattr(ml_dtypes, _NARROW[kind])).reshape(tensor["shape"])
    return narrow if kind == "BF16" else narrow.astype(np.float32)  # which holds any float8 exactly
