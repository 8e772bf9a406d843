"""Fourier transforms, mel filters and random numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pmlang import ops
from pmlang.errors import ShapeError
from pmlang.frontends.onnx.reading import dtype_of
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import MAX_LENGTH, Value, require_at_most
from pmlang.ir.dtypes import BOOL, FLOAT32, INT64, DType
from pmlang.lang.node import Size
from pmlang.lang.sizes import as_axis, same_size
from pmlang.ops.convolution import Slide
from pmlang.ops.defining import at_least, replaced
from pmlang.ops.symbolic import is_number

_SHORT_FRAME = 32  # up to this length, one matrix product takes the place of an FFT's stages


def _resized(op: Operator, x: Value, length: Size) -> Value:
    """With its last axis cut, or extended by zeros."""
    if x.dims[-1] is length:
        return x
    zeros = (0,) * x.rank
    x = op.step(ops.tensor_pad, x, pad_start=zeros, pad_end=(*zeros[1:], length - x.dims[-1]))
    return op.reshape(x, (*x.dims[:-1], length))


def _whole_spectrum(op: Operator, half: Value, length: Size, is_imaginary: bool) -> Value:
    """One part of a real signal's spectrum, from its frequencies up to half the length."""
    half = _resized(op, half, length // 2 + 1)
    mirrored = op.slice(half, {half.rank - 1: ((length - 1) // 2, (length - 1) // 2, -1)})
    whole = op.concat([half, op.step(ops.elem_neg, mirrored) if is_imaginary else mirrored], half.rank - 1)
    return op.reshape(whole, (*half.dims[:-1], length))


def _transform(op: Operator, x: Value, axis: int, length: Size, is_onesided: bool) -> Value:
    """The transform of `x`, whose last axis has a real part and perhaps an imaginary one."""
    is_inverse, last, count = bool(op.get("inverse")), x.rank - 2, op.length(x.dims[-1], "its last size")
    if count not in (1, 2) or axis > last:
        raise ShapeError("its last axis must hold one real number or a complex pair, and isn't transformed")
    order = (*replaced(range(last + 1), axis), axis, last + 1)
    x = op.transpose(x, order)
    parts: list[Any] = [op.pick(x, last + 1, part) for part in range(count)]
    if is_inverse and is_onesided:
        parts = [_whole_spectrum(op, part, length, k == 1) for k, part in enumerate(parts)]
    operands = [*(_resized(op, part, length) for part in parts), 0][:2]
    parts = op.emit_many(ops.fft, operands, [(None, x.dtype)] * 2, inverse=is_inverse)
    if is_onesided:
        parts = parts[:1] if is_inverse else [_resized(op, part, length // 2 + 1) for part in parts]
    joined = op.stack(parts, last + 1)
    return op.emit(ops.tensor_transpose, joined, perm=np.argsort(order).tolist(), to_type=op[0].dtype)


@translates("DFT")
def _dft(op: Operator) -> Value:
    axis = as_axis(op.numbers(2, "axis", [1 if op.opset < 20 else -2])[0], op[0].rank)
    size, is_onesided = op[0].dims[axis], bool(op.get("onesided"))
    (length,) = op.sizes(1, "dft_length", [2 * (size - 1) if is_onesided and op.get("inverse") else size])
    return _transform(op, op.widened(), axis, length, is_onesided)


@translates("STFT")
def _stft(op: Operator) -> Value:
    x, window = op.widened(), op.optional(2)
    batch, samples, parts = x.dims if x.rank == 3 else (*x.dims, 1)
    step = at_least(op.sizes(1, "frame_step")[0], 1, "frame_step")
    (length,) = op.sizes(3, "frame_length", [samples] if window is None else window.dims)
    shape = batch, Slide(samples, length, step, 1, 0, 0).steps, length, parts
    frames = op.step(
        ops.tensor_strided, x, new_shape=shape, strides=(samples * parts, step * parts, parts, 1)
    )
    if window is not None:
        length = same_size(length, window.dims[0], "frame_length and the length of the window")
        frames = op.step(ops.elem_mul, frames, op.reshape(window, (length, 1)))
    is_onesided = bool(op.get("onesided", 1))
    if not (isinstance(length, int) and length <= _SHORT_FRAME and is_number(parts, 1)):
        return _transform(op, frames, 2, length, is_onesided)
    angles = np.outer(range(length), range(length // 2 + 1 if is_onesided else length)) * (-math.tau / length)
    waves = op.constant(np.stack([np.cos(angles), np.sin(angles)], -1), x.dtype)
    frames = op.reshape(frames, shape[:3])
    return op.emit(ops.einsum, frames, waves, equation="bft,tkp->bfkp", to_type=op[0].dtype)


@translates("MelWeightMatrix")
def _mel_filters(op: Operator) -> Value:
    names = "num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"
    bands, length, rate, lowest, highest = (op.numbers(k, name)[0] for k, name in enumerate(names))
    require_at_most(bands * (length // 2 + 1), MAX_LENGTH**2 // 16, "the size of its result")
    # Triangles whose corners are evenly spaced in log(1 + hertz / 700), and rounded down to whole bins.
    pitches = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(pitches) // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.maximum(np.minimum(rising, falling), 0))
    return op.constant(weights, dtype_of(op.get("output_datatype", 1), "its result"), 0)


def _result_type(op: Operator, default: DType) -> DType:
    return dtype_of(op.get("dtype"), "its result") if "dtype" in op.attributes else default


@translates("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(op: Operator) -> Value:
    shape, dtype = (op[0].dims, op[0].dtype) if op.operands else (op.attributes["shape"], FLOAT32)
    if "Normal" in op.kind:
        draws, start, scale = op.draw(ops.random_normal, shape), op.get("mean", 0.0), op.get("scale", 1.0)
    else:
        start = op.get("low", 0.0)
        draws, scale = op.draw(ops.random_uniform, shape), op.get("high", 1.0) - start
    return op.emit(ops.elem_add, op.step(ops.elem_mul, draws, scale), start, to_type=_result_type(op, dtype))


@translates("Bernoulli")
def _bernoulli(op: Operator) -> Value:
    """As its description says. The function that ONNX defines it by gives 1 with the other probability."""
    draws = op.draw(ops.random_uniform, op[0].dims)
    return op.cast(op.step(ops.elem_less, draws, op[0], to_type=BOOL), _result_type(op, op[0].dtype), 0)


@translates("Multinomial")
def _multinomial(op: Operator) -> Value:
    (batch, classes), count = op[0].dims, op.get("sample_size", 1)
    totals = op.step(ops.cumulative_sum, op.step(ops.softmax, op.widened(), axis=1), axis=1)
    totals = op.reshape(totals, (batch, 1, classes))
    # Rounding may leave the last total short of 1, so the draws are scaled to it.
    whole = op.slice(totals, {2: (classes - 1, 1, 1)})
    draws = op.step(ops.elem_mul, whole, op.draw(ops.random_uniform, (batch, count, 1)))
    passed = op.step(ops.elem_less_equal, totals, draws, to_type=INT64)
    return op.emit(
        ops.reduce_sum, passed, axes=(2,), keepdims=False, to_type=_result_type(op, np.dtype("int32"))
    )
