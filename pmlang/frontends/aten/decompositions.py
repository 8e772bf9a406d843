"""How PyTorch is to write other operators in terms of the ones that we translate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from pmlang.errors import UnsupportedError
from pmlang.frontends.aten import layers

_BEYOND_CORE = """_native_batch_norm_legit _native_batch_norm_legit_functional
_native_batch_norm_legit_no_training addmv as_strided_copy dist elu linalg_vector_norm narrow_copy
native_batch_norm native_batch_norm_backward native_dropout native_group_norm native_layer_norm permute_copy
reflection_pad1d reflection_pad2d unbind_copy upsample_bilinear2d upsample_nearest2d view_copy
bucketize tril_indices triu_indices"""
_WHOLE = {f"aten::{name}" for name in layers.WHOLE}
_PADDING_MASK = 1  # the kind of mask that has one row for each sample


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    further = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    table = {**core_aten_decompositions(), **further}
    table.pop(aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    table[aten.addbmm.default] = lambda x, a, b, **factors: x.addmm(
        a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors
    )
    table[aten.ldexp.Tensor] = lambda x, exponents: x * 2.0**exponents
    table[aten.complex.default] = lambda *parts: torch.view_as_complex(
        torch.stack(torch.broadcast_tensors(*parts), -1)
    )
    table[aten.polar.default] = lambda length, angle: torch.complex(
        length * angle.cos(), length * angle.sin()
    )
    table[aten.masked_select.default] = lambda *operands: getitem(*torch.broadcast_tensors(*operands))
    table[aten.masked_scatter.default] = _masked_scatter
    return table


@cache
def export_decompositions() -> dict[Any, Callable[..., Any]]:
    """With no backward pass to trace, layers stay whole."""
    table = torch.export.default_decompositions().materialize() | decompositions()
    aten = torch.ops.aten
    table[aten.roll.default] = _roll
    table[aten.bilinear.default] = _bilinear
    table[aten._embedding_bag.default] = table[aten._embedding_bag_forward_only.default] = _embedding_bag
    table[aten._conj.default] = table[aten._conj_physical.default] = _conjugate
    table[aten.angle.default] = lambda z: (
        z.imag.atan2(z.real) if z.is_complex() else (z < 0) * math.pi + z * 0
    )
    table[aten.histc.default] = _histogram
    table[aten.repeat_interleave.Tensor] = _repeated_positions
    table[aten.erfc.default] = lambda x: 1 - x.erf()
    table[aten.signbit.default] = lambda x: (x < 0) | (1 / x < 0)
    table[aten.logcumsumexp.default] = _log_cumulative_sum_exp
    return {op: rule for op, rule in table.items() if op.name().split(".")[0] not in _WHOLE}


def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    """As slices, whose positions are known, and not as PyTorch's gather."""
    if not axes:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, axis in zip(shifts, axes) if x.ndim and x.numel() else ():
        moved = shift % x.shape[axis]
        kept = x.shape[axis] - moved
        x = torch.cat([x.narrow(axis, kept, moved), x.narrow(axis, 0, kept)], axis)
    return x.clone()


def _conjugate(z: Tensor) -> Tensor:
    return torch.complex(z.real, -z.imag)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(x.shape)
    return torch.where(mask, source.flatten()[places], x) if source.numel() else x.clone()


def _log_cumulative_sum_exp(x: Tensor, axis: int) -> Tensor:
    """In stages that each double the reach. One peak for all would lose the totals that lie far below it."""
    length, reach = x.shape[axis] if x.ndim else 1, 1
    while reach < length:
        later = torch.logaddexp(x.narrow(axis, reach, length - reach), x.narrow(axis, 0, length - reach))
        x, reach = torch.cat([x.narrow(axis, 0, reach), later], axis), 2 * reach
    return x.clone()


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Equal ends stand for those of the data."""
    low, high = x.aminmax() if min == max else (x.new_full((), min), x.new_full((), max))
    low, high, x = low - (low == high) * 1, high + (low == high) * 1, x.flatten()
    is_counted = (x >= low) & (x <= high)
    places = torch.where(is_counted, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).index_add(0, places, is_counted.to(x.dtype))


def _repeated_positions(counts: Tensor, output_size: int | None = None) -> Tensor:
    total = counts.sum().item() if output_size is None else output_size
    torch._check(total >= 0)
    return _segments(counts.cumsum(0), total)


def _segments(ends: Tensor, count: Any) -> Tensor:
    """For each of `count` positions, the number of ends that lie at or before it."""
    return ends.new_zeros(count + 1).index_add(0, ends, torch.ones_like(ends)).cumsum(0)[:count]


def grouped_product(
    x: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """The rows before each of `offs` take its matrix, as in a mixture of experts. Those after all are 0."""
    if offs is None or bias is not None or (x.ndim, weights.ndim) != (2, 3):
        raise UnsupportedError("pmlang has grouped_mm only for a matrix's rows in groups, without a bias")
    groups = _segments(offs.long(), x.shape[0])
    products = (x[:, None] @ weights[groups.clamp(max=len(weights) - 1)])[:, 0]
    return torch.where(groups[:, None] < len(weights), products, 0).to(out_dtype or x.dtype)


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (torch.einsum("...i,oij->...oj", a, weight) * b.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scales_gradients: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    """Only a backward pass reads the results after the first. Padding goes to a spare bag."""
    count = offsets.shape[0] - has_last_offset
    bags = torch.where(ids == padding, count, _segments(offsets, ids.shape[0]) - 1)
    rows = table[ids] if weights is None else table[ids] * weights[:, None]
    totals = table.new_zeros(count + 1, table.shape[1]).scatter_reduce(
        0, bags[:, None].expand(rows.shape), rows, ("sum", "mean", "amax")[mode], include_self=False
    )
    return totals[:count], bags, bags, bags


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What nn.TransformerEncoderLayer calls if no gradient is needed. PyTorch doesn't decompose it."""
    attention, (is_gelu, norms_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    if mask is not None and mask_type == _PADDING_MASK:
        mask = mask[:, None, None]

    def attend(x: Tensor) -> Tensor:
        q, k, v = (x @ attention[0].T + attention[1]).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * (width // heads) ** -0.5
        shares = (scores if mask is None else torch.where(mask != 0, -torch.inf, scores)).softmax(-1)
        return (shares @ v).transpose(1, 2).flatten(2) @ attention[2].T + attention[3]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return activation(x @ dense[0].T + dense[1]) @ dense[2].T + dense[3]

    for half, (scale, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(functional.layer_norm, normalized_shape=scale.shape, weight=scale, bias=bias, eps=eps)
        x = x + half(norm(x)) if norms_first else norm(x + half(x))
    return x
