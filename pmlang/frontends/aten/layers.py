"""Convolutions, pools, sampling, softmax and attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.aten.calls import (
    Operator,
    along_axes,
    backward_of,
    call,
    call_for,
    derived,
    expanded,
    reshaped,
)
from pmlang.lang.node import is_concrete
from pmlang.lang.sizes import element_count
from pmlang.ops.defining import Operand, replaced
from pmlang.ops.symbolic import is_number


def _convolution(x: Operand, w: Operand, bias: Operand, *geometry: Any) -> Operand:
    stride, pad, dilation, is_transposed, out_pad, groups = geometry
    settings = {"stride": stride, "pad": pad, "dilation": dilation, "groups": groups}
    plain, biased = ops.conv, ops.conv_bias
    if is_transposed:
        plain, biased, settings["out_pad"] = ops.conv_transpose, ops.conv_transpose_bias, out_pad
    elif groups > 1 and is_number(x.dims[1], groups):
        plain, biased = ops.depthwise_conv, ops.depthwise_conv_bias
    return call(plain, x, w, **settings) if bias is None else call(biased, x, w, bias, **settings)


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
    is_even = all(size == 1 or (is_concrete((own, size)) and size and not own % size) for own, size in image)
    return [own // size for own, size in image] if is_even else None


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


def _attention(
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
    return derived(lambda *operands: _attention(*operands, *settings, **named)[0], g, q, k, v)


# The place of the operand that a product reads as it is stored. The other one's type widens the terms.
WEIGHT_PLACES = {"convolution": 1, "linear": 1, "matmul": 1, "mm": 1, "addmm": 2}

OPERATORS: dict[str, Operator] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **_pools(2),
    **_pools(3),
    **{f"grid_sampler_{rank}d": _grid_sample for rank in (2, 3)},
    **{f"grid_sampler_{rank}d_backward": _grid_sample_backward for rank in (2, 3)},
    "_weight_norm_interface_backward": _weight_norm_backward,
    "_softmax": partial(_softmax, ops.softmax),
    "_log_softmax": partial(_softmax, ops.log_softmax),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
