"""The weights of an artifact, as states named by their storage keys."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import FileFormatError, UnknownNameError, UnsupportedError
from pmlang.frontends.lattice.syntax import Choice
from pmlang.ir.dtypes import is_float
from pmlang.lang.node import Node, Size
from pmlang.ops.sparse import PackedWeight
from pmlang.safetensors_file import read_safetensors

PACKED_SUFFIXES = [".weight", ".scales", ".biases"]  # of the codes, the scales and the offsets
_BITS = {"int4": 4, "int8": 8}
_RANKS = {"linear_o_i": 2, "embedding_n_c": 2, "bias_c": 1, "channel_c": 1}


@dataclass(frozen=True)
class Weight:
    """What `lattice.weight` yields. The operation that uses it says what it must be."""

    key: str
    layout: str
    packing: Choice


class WeightFile:
    def __init__(self, path: Path, version: int) -> None:
        self._arrays = read_safetensors(path)
        self._name, self._version = path.name, version
        self._kernel_layout = "conv3d_o_zyx_i" if version == 0 else "conv3d_o_xyz_i"
        self._states: dict[str, Node] = {}

    def declare(self, key: str, layout: str, packing: Choice) -> Weight:
        if layout not in (known := [self._kernel_layout, *_RANKS]):
            message = f"'{key}' has the layout {layout}, but those of IR version {self._version} are"
            raise FileFormatError(f"{message} {', '.join(known)}")
        if packing.value not in ("dense", *_BITS) or packing.settings.get("mode", "affine") != "affine":
            raise UnsupportedError(f"'{key}' must have the packing dense, or int4 or int8 in affine mode")
        weight = Weight(key, layout, packing)
        for name in _stored_names(weight):
            if name not in self._arrays:
                missing = UnknownNameError.among(name, self._arrays, f"{self._name} has no weight")
                raise FileFormatError(missing.message)
        rank, shape = _RANKS.get(layout, 5), np.shape(self._arrays.get(key, ()))
        if packing.value == "dense" and len(shape) != rank:
            raise FileFormatError(f"'{key}' has shape {shape}, but the layout {layout} has {rank} axes")
        return weight

    def _state(self, name: str, is_code: bool = False) -> Node:
        if name not in self._states:
            array = self._arrays[name]
            if (array.dtype != np.uint32) if is_code else (not is_float(array.dtype)):
                wanted = "uint32" if is_code else "floating-point"
                raise FileFormatError(f"'{name}' must hold {wanted} values, not {array.dtype} ones")
            values = array if is_code else array.astype(np.float32, copy=False)
            self._states[name] = pm.state(name, values, dtype=values.dtype)
        return self._states[name]

    def value(self, weight: Weight, *layouts: str, size: Any = 1) -> Any:
        """A state, or a PackedWeight of states."""
        if weight.layout not in layouts:
            wanted = " or ".join(layouts)
            raise FileFormatError(
                f"'{weight.key}' has the layout {weight.layout}, but {wanted} is needed here"
            )
        if weight.packing.value == "dense":
            return self._state(weight.key)
        if weight.layout not in (self._kernel_layout, "linear_o_i"):
            raise FileFormatError(
                f"'{weight.key}' is packed, which only convolution and linear weights can be"
            )
        codes, scales, offsets = _stored_names(weight)
        parts = self._state(codes, is_code=True), self._state(scales), self._state(offsets)
        group_size = weight.packing.settings.get("group_size", 32)
        return PackedWeight(*parts, _BITS[weight.packing.value], group_size, size)

    def kernel(self, weight: Weight, size: tuple[Size, ...]) -> Any:
        if self._version == 0 and math.prod(size) % 2 and sum(extent > 1 for extent in size) > 1:
            raise UnsupportedError(
                f"IR version 0 doesn't say in which order the taps of the {size} kernel '{weight.key}' are"
                " stored; export the model again in version 1 or 2"
            )
        value = self.value(weight, self._kernel_layout, size=size)
        if isinstance(value, Node) and value.dims[1:4] != size:
            raise FileFormatError(
                f"'{weight.key}' has shape {value.dims}, but the layout {weight.layout} for a kernel of size"
                f" {size} is (out, {', '.join(map(str, size))}, in)"
            )
        return value


def _stored_names(weight: Weight) -> list[str]:
    suffixes = [""] if weight.packing.value == "dense" else PACKED_SUFFIXES
    return [weight.key + suffix for suffix in suffixes]
