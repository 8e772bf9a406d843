"""The layers that an imported module keeps whole. For `torch.compile`, PyTorch takes them apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.aten.calls import (
    Operator,
    along_axes,
    call,
    call_for,
    cast,
    expanded,
    is_tensor,
    reshaped,
)
from pmlang.frontends.aten.layers import avg_pool, max_pool
from pmlang.frontends.aten.shapes import pad
from pmlang.frontends.aten.tensors import numpy_dtype
from pmlang.ir.dtypes import FLOAT32
from pmlang.lang.node import Shape, Size, is_concrete
from pmlang.lang.sizes import element_count
from pmlang.ops.checks import known_size
from pmlang.ops.defining import Operand
from pmlang.ops.symbolic import greatest

TRAINING_ADVICE = "call eval() on the module first"
_LARGEST_DENOMINATOR = 2**12  # of a scale factor, so that products with positions fit in 32 bits


def _linear(x: Operand, w: Operand, bias: Operand = None) -> Operand:
    if len(w.dims) == 1:
        product = call(ops.matmul, x, w)
        return product if bias is None else call(ops.elem_add, product, bias)
    return (
        call(ops.gemm_no_bias, x, w, transB=True) if bias is None else call(ops.gemm, x, w, bias, transB=True)
    )


def _per_channel(x: Operand, scale: Operand, bias: Operand) -> list[Operand]:
    """A norm's scale and bias, either of which may be None."""
    return [
        expanded(neutral if own is None else own, x.dims[1:2]) for own, neutral in ((scale, 1), (bias, 0))
    ]


def _batch_norm(
    x: Operand,
    scale: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    is_training: bool,
    momentum: float,
    eps: float,
) -> list[Operand]:
    """The result, two that only a backward pass would read, and the new running statistics."""
    operands = x, *_per_channel(x, scale, bias), *_per_channel(x, variance, mean)[::-1]
    if not is_training:
        return [call(ops.batch_norm, *operands, eps=eps), None, None, mean, variance]
    out, *running = call_for(
        3, ops.batch_norm_training, *operands, eps=eps, momentum=1 - momentum, unbiased=True
    )
    return [out, None, None, *running]


def _group_norm(
    x: Operand, groups: Size, scale: Operand = None, bias: Operand = None, eps: float = 1e-5, *_: Any
) -> Operand:
    """Groups get an axis of their own, as dividing a channel's number leaves an accelerator's lanes idle."""
    if x.dims[1:2] == (groups,):
        return call(ops.group_norm, x, *_per_channel(x, scale, bias), groups=groups, eps=eps)
    rows = reshaped(x, (x.dims[0], groups, element_count(x.dims[1:]) // groups))
    y = reshaped(_group_norm(rows, groups, eps=eps), x.dims)
    for template, vector in ((ops.elem_mul, scale), (ops.elem_add, bias)):
        y = (
            y
            if vector is None
            else call(template, y, reshaped(vector, (*vector.dims, *[1] * len(x.dims[2:]))))
        )
    return y


def _layer_norm(
    x: Operand, shape: Shape, scale: Operand = None, bias: Operand = None, eps: float = 1e-5, *_: Any
) -> Operand:
    return call(ops.layer_norm, x, scale, bias, axis=-len(shape), eps=eps)


def _rms_norm(x: Operand, shape: Shape, scale: Operand = None, eps: float | None = None) -> Operand:
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return call(ops.rms_norm, x, scale, axis=-len(shape), eps=eps)


def _attention(
    shape: Shape,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: Operand = None,
    enable_gqa: bool = False,
) -> Operand:
    """Any number of axes before the heads, which broadcast, become the template's one."""
    if dropout:
        raise UnsupportedError(f"pmlang's attention has no dropout; {TRAINING_ADVICE}")
    *batch, heads = (1, *shape[:-2])

    def by_head(x: Operand, heads: Size) -> Operand:
        matrix = (1, 1, *x.dims)[-2:]
        whole = (*batch, heads, *matrix)[-len(shape) :]
        return reshaped(expanded(x, whole), (element_count(tuple(batch)), heads, *matrix))

    key_heads, value_heads = ((1, *x.dims)[-3] for x in (k, v))
    groups = key_heads if key_heads == value_heads else heads
    if mask is not None and mask.dtype.kind == "b":  # PyTorch adds it too
        mask = cast(q.dtype, call(ops.elem_where, mask, 0.0, -math.inf))
    bias = by_head(mask, heads) if mask is not None and len(shape) > 4 else mask
    operands = by_head(q, heads), by_head(k, groups), by_head(v, groups)
    return reshaped(call(ops.attention, *operands, causal=causal, scale=scale, bias=bias), shape)


def _source(
    mode: str, length: Size, size: Size, scale: float | None, align_corners: bool
) -> tuple[Size, ...]:
    """(a, b, d) such that a resized axis's element i lies at (a * i + b) / d."""
    if align_corners:
        return length - 1, 0, greatest(size - 1, 1)
    p, q = (
        Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
        if scale
        else (size, length)
    )
    return {"nearest": (q, 0, p), "nearest-exact": (2 * q, q, 2 * p)}.get(mode, (2 * q, q - p, 2 * p))


def _nearest(mode: str, x: Operand, axis: int, size: Size, scale: float | None) -> Operand:
    """PyTorch finds positions in float32. Where that rounds across an element, they are looked up."""
    length = x.dims[axis]
    slope, offset, denominator = source = _source(mode, length, size, scale, False)
    if is_concrete((length, size)):
        find = (
            torch.ops.aten.upsample_nearest1d
            if mode == "nearest"
            else torch.ops.aten._upsample_nearest_exact1d
        )
        positions = (
            find(torch.arange(length, dtype=torch.float32)[None, None], [size], scale).long().numpy().ravel()
        )
        if any(positions != np.minimum((np.arange(size) * slope + offset) // denominator, length - 1)):
            return call(ops.tensor_gather, x, positions, axis=axis)
    return call(ops.resize, x, axis=axis, size=size, source=source)


def _resize(mode: str, antialias: bool, shape: Shape, x: Operand, _: Any, *rest: Any) -> Operand:
    """After the sizes come `align_corners`, unless it takes the nearest, and the scales, listed or not."""
    align_corners, *scales = (False, *rest) if "nearest" in mode else rest
    scales = scales[0] if scales and isinstance(scales[0], list) else scales
    for axis, size, scale in zip_longest(range(2, len(shape)), shape[2:], scales):
        length = x.dims[axis]
        if size == length and (scale in (None, 1) or (mode == "linear" and not antialias)):
            continue
        if "nearest" in mode:
            x = _nearest(mode, x, axis, size, scale)
            continue
        source = _source(mode, length, size, scale, align_corners)
        settings = {}
        if antialias:
            slope, denominator = (known_size(part, "the size of an antialiased axis") for part in source[::2])
            settings = {"blur": max(slope / denominator, 1.0), "exclude_outside": True, "cubic_a": -0.5}
            source = _source(mode, slope, denominator, None, False)
        x = call(ops.resize, x, axis=axis, size=size, source=source, mode=mode, **settings)
    return x


def _recurrent(
    kind: str, x: Operand, w: Operand, r: Operand, bias: Operand, states: Sequence[Operand], reverse: bool
) -> list[Operand]:
    """One direction of one layer, as `exporting` has arranged it."""
    settings: Any
    template, settings = {
        "lstm": (ops.lstm, {}),
        "gru": (ops.gru, {"reset_after": True}),
        "rnn_tanh": (ops.rnn, {}),
        "rnn_relu": (ops.rnn, {"activations": ("relu",)}),
    }[kind]
    return call_for(1 + len(states), template, x, w, r, bias, *states, reverse=reverse, **settings)


def _softplus(x: Operand, beta: float = 1, threshold: float = 20) -> Operand:
    """From the default threshold on, a float32 softplus is its operand anyway."""
    steep = x if beta == 1 else call(ops.elem_mul, x, beta)
    smooth = call(ops.softplus, steep)
    smooth = smooth if beta == 1 else call(ops.elem_div, smooth, beta)
    return (
        smooth
        if threshold >= 20
        else call(ops.elem_where, call(ops.elem_greater, steep, threshold), x, smooth)
    )


def _quantize(
    x: Operand, scale: Operand, zero: Operand, axis: int, low: int, high: int, dtype: Any = None, **_: Any
) -> Operand:
    """Without a type, to the narrowest that holds the range."""
    to = numpy_dtype(dtype) if dtype else np.min_scalar_type(min(low, -high - 1) if low < 0 else high)
    scale = cast(FLOAT32, scale) if is_tensor(scale) else scale
    steps = call(ops.quantize_linear, x, scale, zero, to=to.name, axis=axis)
    is_full = (low, high) == (np.iinfo(to).min, np.iinfo(to).max)
    return steps if is_full else call(ops.elem_clip, steps, minval=low, maxval=high)


def _dequantize(x: Operand, scale: Operand, zero: Operand, axis: int, *_: Any, **__: Any) -> Operand:
    return call(
        ops.dequantize_linear, x, cast(FLOAT32, scale) if is_tensor(scale) else scale, zero, axis=axis
    )


def _fake_quantize(x: Operand, *settings: Any) -> list[Operand]:
    return [_dequantize(_quantize(x, *settings), *settings), None]


def _per_tensor(per_axis: Operator) -> Operator:
    return lambda x, scale, zero, *rest, **named: per_axis(x, scale, zero, 0, *rest, **named)


_RESIZES = {
    **{f"upsample_nearest{rank}d": ("nearest", False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": ("nearest-exact", False) for rank in (1, 2, 3)},
    **{f"upsample_{name}": ("linear", False) for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": ("cubic", False),
    "_upsample_bilinear2d_aa": ("linear", True),
    "_upsample_bicubic2d_aa": ("cubic", True),
}

# These take the shape of their result first.
SHAPED: dict[str, Operator] = {
    **{name: partial(_resize, *settings) for name, settings in _RESIZES.items()},
    "scaled_dot_product_attention": _attention,
}

OPERATORS: dict[str, Operator] = {
    **SHAPED,
    **{f"max_pool{rank}d": partial(max_pool, rank) for rank in (1, 2, 3)},
    **{f"reflection_pad{rank}d": partial(pad, "reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": partial(pad, "edge") for rank in (1, 2, 3)},
    "avg_pool1d": partial(avg_pool, 1),
    "linear": _linear,
    "matmul": partial(call, ops.matmul),
    "einsum": lambda equation, factors, path=None: call(ops.einsum, *factors, equation=equation),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "_native_batch_norm_legit": lambda x, w, b, *rest: _batch_norm(x, w, b, None, None, *rest),
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda x, w, b, mean, variance, *rest: _batch_norm(
        x, w, b, mean, variance, False, *rest
    ),
    "recurrent": _recurrent,
    "quantize_per_channel": _quantize,
    "quantize_per_tensor": _per_tensor(_quantize),
    "dequantize_per_channel": _dequantize,
    "dequantize_per_tensor": _per_tensor(_dequantize),
    "fake_quantize_per_channel_affine_cachemask": _fake_quantize,
    "fake_quantize_per_tensor_affine_cachemask": _per_tensor(_fake_quantize),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": (
        lambda x, scale, zero, is_enabled, low, high: _fake_quantize(x, scale, zero, 0, low, high)
    ),
    "silu": partial(call, ops.silu),
    "softplus": _softplus,
    "_prelu_kernel": lambda x, slopes: call(ops.leaky_relu, x, alpha=slopes),
    "logsumexp": along_axes(
        lambda x, axes, keep=False: call(ops.reduce_log_sum_exp, x, axes=axes or None, keepdims=keep)
    ),
    "triu": lambda x, diagonal=0: call(ops.triangle, x, diagonal=diagonal),
    "tril": lambda x, diagonal=0: call(ops.triangle, x, upper=False, diagonal=diagonal),
}
