"""Weights in 4 or 8 bits: packing them on the host, and decoding them by formula."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import DTypeError, GraphError, ShapeError
from pmlang.ir.affine import ceil_div
from pmlang.lang.node import Node, Size, show_shape
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import checked_size
from pmlang.lang.variables import as_dtype
from pmlang.ops.defining import Operand, declared_dtype, dims_of, result_indices
from pmlang.ops.sparse.geometry import Geometry, Triple
from pmlang.ops.sparse.tensors import as_dense


def _codes_per_word(bits: int, group_size: int) -> int:
    if bits not in (4, 8):
        raise GraphError(f"weights are packed in 4 or 8 bits, not {bits!r}", user_source())
    if not isinstance(group_size, int) or group_size < 1 or group_size * bits % 32:
        message = f"a group of {bits}-bit weights must hold a multiple of {32 // bits}, not {group_size!r}"
        raise GraphError(message, user_source())
    return 32 // bits


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """weight = code * scale + offset, with one scale and offset for each group of input channels.

    Each of the three is an array or a node: (1, out, words or groups) for one tap, and else
    (taps, words or groups, out). A uint32 word has its first code in its lowest bits.
    """

    codes: Operand
    scales: Operand
    offsets: Operand
    bits: int
    group_size: int = 32
    kernel_size: Any = 1

    @property
    def size(self) -> Triple:
        return Geometry.of(self.kernel_size).size

    @property
    def description(self) -> dict[str, Any]:
        return vars(self) | {"kernel_size": self.size}

    def decoded(self, channels: Size, is_matrix: bool = False) -> Node:
        """The float32 weight for an input of so many channels: (out, x, y, z, in), or (out, in)."""
        per_word, (kx, ky, kz) = _codes_per_word(self.bits, self.group_size), self.size
        codes, scales, offsets = map(as_dense, (self.codes, self.scales, self.offsets))
        if declared_dtype(codes) not in (None, np.uint32):
            raise DTypeError(f"packed codes must be uint32, not {declared_dtype(codes)}", user_source())
        filters, groups = self._sizes(per_word)
        with unlisted():
            fits = (channels > (groups - 1) * self.group_size) & (channels <= groups * self.group_size)
        problem = f"'{codes.name}' holds {groups} groups of {self.group_size} input channels"
        channels = checked_size(channels, fits, f"{problem}, which doesn't fit the input")
        out = pm.temp()
        shape = (filters, channels) if is_matrix else (filters, kx, ky, kz, channels)
        o, *place, i = at = result_indices(out, shape, "oi" if is_matrix else "oxyzi")

        def read(table: Node, k: Node) -> Node:
            if kx * ky * kz == 1:
                return table[0, o, k]
            return table[(place[0] * ky + place[1]) * kz + place[2], k, o]

        code = read(codes, i // per_word) >> pm.cast("uint32", i % per_word * self.bits) & (2**self.bits - 1)
        scale, offset = (pm.cast("float32", read(table, i // self.group_size)) for table in (scales, offsets))
        out[at] = pm.cast("float32", code) * scale + offset
        return out.latest

    def _sizes(self, per_word: int) -> tuple[int, int]:
        """The numbers of output channels and of groups."""
        taps = math.prod(self.size)
        shapes = [dims_of(table) for table in (self.codes, self.scales, self.offsets)]
        order = 1 if taps == 1 else -1
        if len(shapes[1]) == 3 and all(isinstance(size, int) for size in shapes[1]):
            filters, groups = shapes[1][1:][::order]
            words = groups * self.group_size // per_word
            if shapes == [(taps, *(filters, count)[::order]) for count in (words, groups, groups)]:
                return filters, groups
        message = f"codes, scales and offsets of shapes {', '.join(map(show_shape, shapes))} aren't those"
        raise ShapeError(
            f"{message} of {taps} taps in {self.bits} bits and groups of {self.group_size}", user_source()
        )


def pack(weight: Any, bits: int, group_size: int = 32, scale_dtype: Any = "float16") -> PackedWeight:
    """Quantize an array of shape (out, x, y, z, in) or (out, in)."""
    values, per_word = np.asarray(weight, np.float32), _codes_per_word(bits, group_size)
    if values.ndim not in (2, 5):
        message = f"a weight has the axes (out, x, y, z, in) or (out, in), not the shape {values.shape}"
        raise ShapeError(message, user_source())
    filters, *size, channels = values.shape
    taps, groups = math.prod(size), ceil_div(channels, group_size)
    vectors = values.reshape(filters, taps, channels).transpose(1, 0, 2)
    grouped = np.pad(vectors, ((0, 0), (0, 0), (0, -channels % group_size)))
    grouped = grouped.reshape(taps, filters, groups, group_size)
    offsets = grouped.max(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        scales = (grouped.min(axis=-1, keepdims=True) - offsets) / np.float32(2**bits - 1)
        levels = np.where(scales == 0, 0, np.rint((grouped - offsets) / scales)).clip(0, 2**bits - 1)
        stored = [table[..., 0].astype(as_dtype(scale_dtype)) for table in (scales, offsets)]
    if not np.isfinite(stored).all():
        raise DTypeError(f"the weight has values that aren't finite in {stored[0].dtype}", user_source())
    codes = levels.astype(np.uint32).reshape(taps, filters, groups * group_size // per_word, per_word)
    words = np.bitwise_or.reduce(codes << np.arange(0, 32, bits, dtype=np.uint32), axis=-1)
    words, scales, offsets = (
        array if taps == 1 else array.swapaxes(1, 2).copy() for array in (words, *stored)
    )
    return PackedWeight(words, scales, offsets, bits, group_size, tuple(size) or 1)
