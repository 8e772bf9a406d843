"""Sparse convolutions. A weight has the axes (out, x, y, z, in), in transposed ones too."""

from __future__ import annotations

import math
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError, ShapeError, UnsupportedError
from pmlang.lang.node import Node, is_concrete
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.ops.checks import per_channel, require_rank
from pmlang.ops.defining import Operand, biased, result_indices
from pmlang.ops.sparse.calls import recorded
from pmlang.ops.sparse.geometry import Geometry
from pmlang.ops.sparse.supports import Support
from pmlang.ops.sparse.tensors import SparseTensor, as_dense, gathered, present, result_of, support_of
from pmlang.ops.sparse.weights import PackedWeight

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
