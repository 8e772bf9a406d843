"""How PyTorch is to write other operators in terms of the ones that we translate."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

_BEYOND_CORE = """_native_batch_norm_legit _native_batch_norm_legit_functional
_native_batch_norm_legit_no_training addmv dist elu linalg_vector_norm native_batch_norm
native_batch_norm_backward native_dropout native_group_norm native_layer_norm reflection_pad1d
reflection_pad2d upsample_bilinear2d upsample_nearest2d"""
_PADDING_MASK = 1  # the kind of mask that has one row for each sample


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    further = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    table = {**core_aten_decompositions(), **further}
    table.pop(aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    # PyTorch's transformer layers call these when no gradient is needed, and it has no decomposition of them.
    table[aten._native_multi_head_attention.default] = _multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return table


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (
        (x @ weight.T + bias).unflatten(2, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = torch.where(hidden != 0, -torch.inf, scores)
    shares = scores.softmax(-1)
    mixed = (shares @ v).transpose(1, 2).flatten(2) @ out_weight.T + out_bias
    return mixed, (shares.mean(1) if average_weights else shares) if need_weights else mixed.new_empty(0)


def _encoder_layer(x: Tensor, *rest: Any) -> Tensor:
    projections, (is_gelu, norms_first, eps), norms, layers = rest[:6], rest[6:9], rest[9:13], rest[13:17]
    masking = dict(zip(("mask", "mask_type"), rest[17:]))

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, *projections, **masking)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return activation(x @ layers[0].T + layers[1]) @ layers[2].T + layers[3]

    for half, (scale, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(functional.layer_norm, normalized_shape=scale.shape, weight=scale, bias=bias, eps=eps)
        x = x + half(norm(x)) if norms_first else norm(x + half(x))
    return x
