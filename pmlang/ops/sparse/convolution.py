"""Sparse convolutions and their packed weights. Every weight has the axes (out, x, y, z, in)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import DTypeError, GraphError, ShapeError, UnsupportedError
from pmlang.ir.affine import ceil_div
from pmlang.lang.node import Node, Size, is_concrete, show_shape
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import checked_size, same_size
from pmlang.lang.variables import as_dtype
from pmlang.ops.defining import (
    Operand,
    biased,
    declared_dtype,
    dims_of,
    per_channel,
    require_rank,
    result_indices,
)
from pmlang.ops.sparse.coordinates import Geometry, Triple
from pmlang.ops.sparse.tensors import (
    SparseTensor,
    Support,
    as_dense,
    gathered,
    present,
    recorded,
    result_of,
    support_of,
)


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


_READS_TO_SORT = 8  # of each row: from then on, a copy in which neighbours share cache lines and pages pays


def _indices(x: Node, w: Node, bias: Node | None, rows: Any, out: Node) -> tuple[Any, ...]:
    """The output's row and channel, the tap, the input's channel, and the weight at the last three."""
    filters, kx, ky, kz, channels = w.dims
    channels = same_size(x.dims[1], channels, f"the input's channels and those that '{w.name}' takes")
    r, o = result_indices(out, (rows, per_channel(bias, filters)), "ro")
    t, i = pm.indices(kx * ky * kz, channels, names="ti")
    # The weight's gradient gets this layout too, so it goes through one tap's gathered rows at a time.
    by_tap = pm.temp("by_tap")
    by_tap[t, o, i] = w[o, t // (ky * kz), t // kz % ky, t % kz, i]
    return r, o, t, i, by_tap[t, o, i]


class sparse_conv(pm.Template):
    """Each output row gathers the rows under its window. Without tables, that is its own row."""

    def define_graph(self, x: Node, w: Node, bias: Any, tables: Any, out: Any, eps: Any = None) -> None:
        r, o, t, i, weight = _indices(x, w, bias, (x if tables is None else tables[0]).dims[0], out)
        if tables is None:
            out[r, o] = biased(pm.sum([t, i], x[r, i] * weight), bias, o)
            return
        (windows, places), grouped = tables, pm.temp("grouped")
        row = windows[r, t]
        total: Node = pm.sum([t, i], present(row, x[row, i]) * weight)
        if eps is not None:
            total = total / pm.sqrt(pm.sum(t, present(row, pm.sum(i, pm.square(weight)))) + eps)
        grouped[r, o] = total
        out[r, o] = biased(grouped[places[r], o], bias, o)


class sparse_conv_transpose(pm.Template):
    """Each input row meets every tap, and each output row adds up the products that land on it."""

    def define_graph(self, x: Node, w: Node, bias: Any, tables: Any, out: Any, eps: Any = None) -> None:
        rows, width = tables[0].dims
        r, o, t, i, weight = _indices(x, w, bias, rows, out)
        s, m = pm.indices(x.dims[0], width, names="sm")
        source, tap = (table[r, m] for table in tables)
        products = pm.temp("products")
        products[s, t, o] = pm.sum(i, x[s, i] * weight)
        total: Node = pm.sum(m, present(source, products[source, tap, o]))
        if eps is not None:
            energy = pm.temp("energy")
            energy[t, o] = pm.sum(i, pm.square(weight))
            total = total / pm.sqrt(pm.sum(m, present(source, energy[tap, o])) + eps)
        out[r, o] = biased(total, bias, o)


class _Convolution:
    """An input, with the weight and the bias that are to be applied to it."""

    def __init__(self, x: SparseTensor, weight: Operand, bias: Operand, normalized: bool, eps: float) -> None:
        self.source, self.features = support_of(x), x.features
        if isinstance(weight, PackedWeight):
            if normalized:
                raise UnsupportedError("a normalized convolution doesn't take packed weights", user_source())
            weight = weight.decoded(x.channels)
        self.weight, self.bias = as_dense(weight), None if bias is None else as_dense(bias)
        self.size = require_rank(self.weight, 5, 5, "(out, x, y, z, in)")[1:4]
        if not is_concrete(self.size):
            raise ShapeError(f"the kernel size of '{self.weight.name}' must be numbers", user_source())
        self.eps = eps if normalized and math.prod(self.size) > 1 else None

    def _apply(self, formula: type[pm.Template], x: Node, tables: Any, support: Support) -> SparseTensor:
        return SparseTensor(support, result_of(formula, x, self.weight, self.bias, tables, eps=self.eps))

    def forward(self, support: Support, geometry: Geometry) -> SparseTensor:
        if support is self.source and geometry.is_identity:
            return self._apply(sparse_conv, self.features, None, support)
        source, features = self.source, self.features
        if not source.is_sorted and math.prod(geometry.overlap) >= _READS_TO_SORT:
            source, rows = source.sorted
            features = gathered(features, rows)
        return self._apply(sparse_conv, features, source.grouped_windows(support, geometry), support)

    def transposed(self, support: Support, geometry: Geometry) -> SparseTensor:
        if geometry.is_identity:
            return self.forward(support, geometry)
        return self._apply(
            sparse_conv_transpose, self.features, support.spread(self.source, geometry), support
        )


@recorded
def conv3d(
    x: SparseTensor,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    target: SparseTensor | None = None,
    normalized: bool = False,
    eps: float = 1e-8,
) -> SparseTensor:
    """A convolution at the sites of `target`, or else at every site from 0 up whose window holds an input."""
    layer = _Convolution(x, weight, bias, normalized, eps)
    geometry = Geometry.of(layer.size, stride, padding, dilation)
    if target is None:
        return layer.forward(x.support.coarser(geometry), geometry)
    return layer.forward(support_of(target, x.support.coarser_stride(geometry)), geometry)


@recorded
def subm_conv3d(
    x: SparseTensor,
    weight: Operand,
    bias: Operand = None,
    *,
    dilation: Any = 1,
    normalized: bool = False,
    eps: float = 1e-8,
) -> SparseTensor:
    """A centred convolution at the input's own sites."""
    layer = _Convolution(x, weight, bias, normalized, eps)
    if not all(size % 2 for size in layer.size):
        raise ShapeError(f"a submanifold kernel must have odd sizes, not {layer.size}", user_source())
    dilation = Geometry.of(layer.size, dilation=dilation).dilation
    padding = [gap * (size // 2) for gap, size in zip(dilation, layer.size)]
    return layer.forward(x.support, Geometry.of(layer.size, 1, padding, dilation))


@recorded
def conv_transpose3d(
    x: SparseTensor,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    target: SparseTensor | None = None,
    normalized: bool = False,
    eps: float = 1e-8,
) -> SparseTensor:
    """A transposed convolution at the sites of `target`, or else those that `x`'s were made from."""
    layer = _Convolution(x, weight, bias, normalized, eps)
    geometry = Geometry.of(layer.size, stride, padding, dilation)
    if target is not None:
        return layer.transposed(support_of(target, x.support.finer_stride(geometry)), geometry)
    if geometry.is_identity:
        return layer.forward(x.support, geometry)
    if x.support.made_from is None or x.support.made_from[1] != geometry:
        raise GraphError(
            "a transposed convolution without a target must undo an earlier conv3d with the same kernel"
            " size, stride, padding and dilation, and none made these sites",
            user_source(),
        )
    return layer.transposed(x.support.made_from[0], geometry)


@recorded
def generative_conv_transpose3d(
    x: SparseTensor,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Any = 1,
    normalized: bool = False,
    eps: float = 1e-8,
) -> SparseTensor:
    """A transposed convolution at every site that it reaches."""
    layer = _Convolution(x, weight, bias, normalized, eps)
    geometry = Geometry.of(layer.size, stride)
    return layer.transposed(x.support.finer(geometry), geometry)
