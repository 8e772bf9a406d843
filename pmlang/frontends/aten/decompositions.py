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
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return table


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What nn.TransformerEncoderLayer calls if no gradient is needed. PyTorch doesn't decompose it."""
    attention, (is_gelu, norms_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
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
        return activation(x @ layers[0].T + layers[1]) @ layers[2].T + layers[3]

    for half, (scale, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(functional.layer_norm, normalized_shape=scale.shape, weight=scale, bias=bias, eps=eps)
        x = x + half(norm(x)) if norms_first else norm(x + half(x))
    return x
