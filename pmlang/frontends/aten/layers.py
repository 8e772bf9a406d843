"""Layers: convolutions, pools, norms, attention, resizing, recurrences and quantizers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.aten.calls import (
    Operator,
    along_axes,
    backward_of,
    call,
    call_for,
    cast,
    derived,
    expanded,
    is_tensor,
    numpy_dtype,
    reshaped,
)
from pmlang.frontends.aten.shapes import pad
from pmlang.ir.dtypes import FLOAT32
from pmlang.lang.node import Shape, Size, is_concrete
from pmlang.lang.sizes import element_count
from pmlang.ops.convolution import convolution_for
from pmlang.ops.defining import Operand, known_size, replaced
from pmlang.ops.resampling import resize_source
from pmlang.ops.symbolic import choose, is_equal


def _convolution(x: Operand, w: Operand, bias: Operand, *geometry: Any) -> Operand:
    stride, pad, dilation, is_transposed, out_pad, groups = geometry
    settings = {"stride": stride, "pad": pad, "dilation": dilation, "groups": groups}
    settings |= {"out_pad": out_pad} if is_transposed else {}
    biases = [] if bias is None else [bias]
    return call(convolution_for(x, groups, bool(biases), is_transposed), x, w, *biases, **settings)


def _convolution_backward(g: Operand, x: Operand, w: Operand, bias_sizes: Any, *rest: Any) -> list[Operand]:
    bias_gradient = call(ops.reduce_sum, g, axes=[0, *range(2, len(g.dims))], keepdims=False)
    return [*derived(lambda x, w: _convolution(x, w, None, *rest[:-1]), g, x, w), bias_gradient]


def _pool(template: type[pm.Template], rank: int, x: Operand, kernel: Any, stride: Any, **named: Any) -> Any:
    """The image may have no batch axis."""
    batch = reshaped(x, (1, *x.dims)[-rank - 2 :])
    pooled = call(template, batch, kernel_size=kernel, stride=stride or kernel, **named)
    return reshaped(pooled, pooled.dims[-len(x.dims) :])


def max_pool(
    rank: int,
    x: Operand,
    kernel: Any,
    stride: Any = (),
    pad: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    template: type[pm.Template] = ops.max_pool,
) -> Operand:
    return _pool(template, rank, x, kernel, stride, pad=pad, dilation=dilation, ceil_mode=ceil_mode)


def _max_pool_with_positions(rank: int, x: Operand, *settings: Any) -> tuple[Operand, Operand]:
    """The largest values, and their positions within their channels."""
    positions = max_pool(rank, x, *settings, template=ops.max_pool_positions)
    return max_pool(rank, x, *settings), call(ops.elem_mod, positions, element_count(x.dims[-rank:]))


def avg_pool(
    rank: int,
    x: Operand,
    kernel: Any,
    stride: Any = (),
    pad: Any = 0,
    ceil_mode: bool = False,
    count_pad: bool = True,
    divisor: Any = None,
) -> Operand:
    settings = {"pad": pad, "ceil_mode": ceil_mode, "count_pad": count_pad, "divisor": divisor}
    return _pool(ops.avg_pool, rank, x, kernel, stride, **settings)


def _even_window(x: Operand, sizes: Sequence[int]) -> list[int] | None:
    """The window of an adaptive pool, if all are alike."""
    image = list(zip(x.dims[-len(sizes) :], sizes))
    is_even = all(size == 1 or (is_concrete((n, size)) and size and not n % size) for n, size in image)
    return [n // size for n, size in image] if is_even else None


def _adaptive_avg_pool(x: Operand, sizes: Sequence[int]) -> Operand:
    window = _even_window(x, sizes)
    return avg_pool(len(sizes), x, window) if window else call(ops.adaptive_avg_pool, x, sizes=sizes)


def _adaptive_max_pool(x: Operand, sizes: Sequence[int]) -> Sequence[Operand]:
    if window := _even_window(x, sizes):
        return _max_pool_with_positions(len(sizes), x, window)
    return call_for(2, ops.adaptive_max_pool, x, sizes=sizes)


def _pools(rank: int) -> dict[str, Operator]:
    def adaptive_backward(pool: Operator) -> Operator:
        return lambda g, x, *positions: backward_of(pool)(g, x, g.dims[-rank:])

    return {
        f"max_pool{rank}d_with_indices": partial(_max_pool_with_positions, rank),
        f"max_pool{rank}d_with_indices_backward": backward_of(partial(max_pool, rank), 1),
        f"avg_pool{rank}d": partial(avg_pool, rank),
        f"avg_pool{rank}d_backward": backward_of(partial(avg_pool, rank)),
        f"_adaptive_avg_pool{rank}d": _adaptive_avg_pool,
        f"_adaptive_avg_pool{rank}d_backward": adaptive_backward(_adaptive_avg_pool),
        f"adaptive_max_pool{rank}d": _adaptive_max_pool,
        f"adaptive_max_pool{rank}d_backward": adaptive_backward(lambda *args: _adaptive_max_pool(*args)[0]),
    }


def _grid_sample(x: Operand, grid: Operand, mode: int, padding: int, align_corners: bool) -> Operand:
    names = {
        "mode": ("linear", "nearest", "cubic")[mode],
        "padding": ("zeros", "border", "reflection")[padding],
    }
    return call(ops.grid_sample, x, grid, align_corners=align_corners, **names)


def _grid_sample_backward(g: Operand, x: Operand, grid: Operand, *rest: Any) -> list[Operand]:
    return derived(lambda x, grid: _grid_sample(x, grid, *rest[:-1]), g, x, grid)


def _weight_norm_backward(g: Operand, v: Operand, lengths: Operand, norms: Any, axis: int) -> list[Operand]:
    def weight(v: Operand, lengths: Operand) -> Operand:
        across = replaced(range(len(v.dims)), axis % len(v.dims))
        return v * lengths * pm.rsqrt(call(ops.reduce_sum, pm.square(v), axes=across))

    return derived(weight, g, v, lengths)


@along_axes
def _softmax(template: type[pm.Template], x: Operand, axis: int, half_to_float: bool) -> Operand:
    return call(template, x, axis=axis)


def _fused_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    dropout: float = 0.0,
    causal: bool = False,
    attn_mask: Operand = None,
    scale: Any = None,
) -> tuple[Operand, Operand]:
    """The second result is read only by the backward operator, which here has no use for it."""
    if dropout:
        raise UnsupportedError("pmlang's attention has no dropout")
    mixed = call(ops.attention, q, k, v, causal=causal, scale=scale, bias=attn_mask)
    return mixed, expanded(0, q.dims[:3])


def _attention_backward(
    g: Operand, q: Operand, k: Operand, v: Operand, out: Operand, sums: Operand, *settings: Any, **named: Any
) -> list[Operand]:
    return derived(lambda *operands: _fused_attention(*operands, *settings, **named)[0], g, q, k, v)


TRAINING_ADVICE = "call eval() on the module first"
_SMALL_IMAGE = 128  # rows plus columns, up to which PyTorch resizes with another kernel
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
        expanded(neutral if given is None else given, x.dims[1:2])
        for given, neutral in ((scale, 1), (bias, 0))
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
        if vector is not None:
            y = call(template, y, reshaped(vector, (*vector.dims, *[1] * len(x.dims[2:]))))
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
    coordinates = {"nearest": "asymmetric", "nearest-exact": "tf_half_pixel_for_nn"}.get(mode, "half_pixel")
    ratio = Fraction(scale or 1).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
    p, q = ratio if scale else (size, length)
    return resize_source("align_corners" if align_corners else coordinates, length, size, p, q)


def _ignores_scale(image: Shape, length: Size, size: Size) -> Size:
    """For a small 2-D result, PyTorch goes by the sizes of an axis that is kept or doubled."""
    is_small = len(image) == 2 and image[0] + image[1] <= _SMALL_IMAGE
    return is_small & (is_equal(size, length) | is_equal(size, 2 * length))


def _nearest(mode: str, x: Operand, axis: int, shape: Shape, scale: float | None) -> Operand:
    """PyTorch finds positions in float32. Where that rounds across an element, they are looked up."""
    length, size = x.dims[axis], shape[axis]
    source = _source(mode, length, size, scale, False)
    if mode == "nearest" and scale and scale > 1 and scale % 1:
        is_ignored = _ignores_scale(shape[2:], length, size)
        source = tuple(map(partial(choose, is_ignored), (length, 0, size), source))
        scale = None if is_ignored is True else scale
    if is_concrete((length, size, *source)):
        aten, (slope, offset, denominator) = torch.ops.aten, source
        find = aten.upsample_nearest1d if mode == "nearest" else aten._upsample_nearest_exact1d
        ramp = torch.arange(length, dtype=torch.float32)
        positions = find(ramp[None, None], [size], scale).long().numpy().ravel()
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
            x = _nearest(mode, x, axis, shape, scale)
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
    if threshold >= 20:
        return smooth
    return call(ops.elem_where, call(ops.elem_greater, steep, threshold), x, smooth)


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

# The layers that an imported module keeps whole. For `torch.compile`, PyTorch takes them apart.
WHOLE: dict[str, Operator] = {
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

# The place of the operand that a product reads as it is stored. The other one's type widens the terms.
WEIGHT_PLACES = {"convolution": 1, "linear": 1, "matmul": 1, "mm": 1, "addmm": 2}

OPERATORS: dict[str, Operator] = {
    **WHOLE,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **_pools(2),
    **_pools(3),
    **{f"grid_sampler_{rank}d": _grid_sample for rank in (2, 3)},
    **{f"grid_sampler_{rank}d_backward": _grid_sample_backward for rank in (2, 3)},
    "_weight_norm_interface_backward": _weight_norm_backward,
    "_softmax": partial(_softmax, ops.softmax),
    "_log_softmax": partial(_softmax, ops.log_softmax),
    "_scaled_dot_product_flash_attention_for_cpu": _fused_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
