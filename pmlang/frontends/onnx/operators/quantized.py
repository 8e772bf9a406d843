"""Quantized operators: ONNX's own, those that ONNX Runtime's quantiser writes, and QONNX's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx.operators.layers import window_settings
from pmlang.frontends.onnx.reading import dtype_of
from pmlang.frontends.onnx.translation import TRANSLATORS, Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import BOOL, FLOAT32, INT32, is_float
from pmlang.ops.quantization import pack_nibbles

_RUNTIME = "com.microsoft."
_QONNX = ("qonnx.custom_op.general.", "finn.custom_op.general.", "onnx.brevitas.")
_FEW_CODES = 1 << 14  # which stay in cache at any width


def _quantize(op: Operator, x: Value, scale: Value, zero: Value | None, **settings: Any) -> Value:
    code = op.get("output_dtype") or onnx.TensorProto.UINT8
    if zero is not None:
        code = zero.stored_type or onnx.helper.np_dtype_to_tensor_dtype(zero.dtype)
    dtype = dtype_of(code, "its result")
    return op.emit(ops.quantize_linear, x, scale, zero, to=dtype.name, to_type=dtype, **settings)


@translates("QuantizeLinear", f"{_RUNTIME}QuantizeLinear")
def _quantize_linear(op: Operator) -> Value:
    precision = dtype_of(op.get("precision"), "its division") if op.get("precision") else op[1].dtype
    x, scale = (op.cast(op[k], precision if is_float(precision) else FLOAT32) for k in (0, 1))
    return _quantize(op, x, scale, op.optional(2), axis=op.get("axis", 1), block=op.get("block_size", 0))


@translates("DynamicQuantizeLinear")
def _quantize_dynamically(op: Operator) -> list[Value]:
    codes = np.dtype("uint8")
    return op.emit_many(ops.dynamic_quantize_linear, [op[0]], [(0, codes), (1, op[0].dtype), (2, codes)])


@translates("DequantizeLinear", f"{_RUNTIME}DequantizeLinear")
def _dequantize_linear(op: Operator) -> Value:
    dtype = dtype_of(op.get("output_dtype"), "its result") if op.get("output_dtype") else op[1].dtype
    settings = {"axis": op.get("axis", 1), "block": op.get("block_size", 0)}
    codes = _in_half_the_bytes(op, op[0], **settings)
    return op.emit(ops.dequantize_linear, codes, op[1], _offset(op.optional(2)), to_type=dtype, **settings)


def _offset(zero: Value | None) -> Value | None:
    """A zero point, unless the file says that the codes are symmetric. Then their products stay narrow."""
    return None if zero and zero.is_initializer and zero.known is not None and not zero.known.any() else zero


def _in_half_the_bytes(op: Operator, codes: Value, axis: int, block: int) -> Value:
    """A large 4-bit initializer, from a weight that has two of its elements in each byte."""
    low = {onnx.TensorProto.INT4: -8, onnx.TensorProto.UINT4: 0}.get(codes.stored_type or 0)  # type: ignore[call-overload]
    if low is None or codes.known is None or codes.known.size <= _FEW_CODES:
        return codes
    axis %= codes.rank  # with one scale, it may be any number
    block = block or codes.known.shape[axis]
    if block < 2 or block % 2 or codes.known.shape[axis] % block:
        return codes
    packed = op.constant(pack_nibbles(codes.known - low, axis, block))
    packed.stored_type = onnx.TensorProto.UINT8
    return op.step(ops.unpack_nibbles, packed, axis=axis, block=block, low=low, to_type=INT32)


def _along(op: Operator, setting: Value, axes_after: int) -> Value:
    """A scale or a zero point, shaped so that a vector of them runs along the axis that it is meant for."""
    if setting.rank != 1 or not axes_after:
        return setting
    return op.reshape(setting, (*setting.dims, *[1] * axes_after))


def _integer_product(op: Operator, factors: list[tuple[Value, Value | None]], result: int | None) -> Value:
    """The convolution or the matrix product of two (integers, zero point) pairs, in int32."""
    is_conv = "Conv" in op.kind
    centred = []
    for (x, zero), axes_after in zip(factors, (0, factors[1][0].rank - 1) if is_conv else (1, 0)):
        x, zero = op.cast(x, INT32), _offset(zero)
        centred.append(
            x if zero is None else op.step(ops.elem_sub, x, _along(op, op.cast(zero, INT32), axes_after))
        )
    if not is_conv:
        return op.emit(ops.matmul, *centred, result=result)
    settings = window_settings(op, centred[1].dims[2:])
    return op.emit(ops.conv, *centred, result=result, groups=op.get("group", 1), **settings)


@translates("MatMulInteger", "ConvInteger")
def _integer_layer(op: Operator) -> Value:
    return _integer_product(op, [(op[0], op.optional(2)), (op[1], op.optional(3))], 0)


@translates("QLinearMatMul", "QLinearConv")
def _quantized_layer(op: Operator) -> Value:
    total = _integer_product(op, [(op[0], op[2]), (op[3], op[5])], None)
    if op.optional(8) is not None:
        total = op.step(ops.bias_add, total, op[8])
    x_scale, w_scale, y_scale = (op.cast(op[k], FLOAT32) for k in (1, 4, 6))
    x_after, w_after = (0, total.rank - 2) if "Conv" in op.kind else (1, 0)
    scale = op.step(ops.elem_mul, _along(op, x_scale, x_after), _along(op, w_scale, w_after))
    return _quantize(op, op.step(ops.elem_mul, op.cast(total, FLOAT32), scale), y_scale, op[7], axis=-2)


def _dequantized(op: Operator, position: int) -> Value:
    """The real numbers for an input, which its scale and its zero point follow."""
    operands = op[position], op[position + 1], op.optional(position + 2)
    return op.step(ops.dequantize_linear, *operands, to_type=FLOAT32)


def _requantized(op: Operator, x: Value, position: int, like: Value) -> Value:
    """The result, by the scale at `position` and the zero point after it."""
    operands = x, op[position], op.optional(position + 1)
    dtype = (operands[2] or like).dtype
    return op.emit(ops.quantize_linear, *operands, to=dtype.name, to_type=dtype)


# Where each has the inputs that a scale and a zero point follow, and the scale of its result.
_ON_REALS = dict.fromkeys(
    ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"), ((0,), 3)
) | {"Add": ((0, 3), 6), "Mul": ((0, 3), 6), "Where": ((1, 4), 7), "Concat": ((), 0)}


@translates(*(f"{_RUNTIME}QLinear{kind}" for kind in _ON_REALS))
def _on_reals(op: Operator) -> Value:
    """ONNX's operator of the same name, between dequantizing and quantizing."""
    kind = op.kind.removeprefix("QLinear")
    positions, scale = _ON_REALS[kind]
    positions = positions or tuple(range(2, len(op.operands), 3))
    reals = [_dequantized(op, position) for position in positions]
    rank, is_last = reals[0].rank, op.get("channels_last")
    reals = [op.transpose(reals[0], (0, rank - 1, *range(1, rank - 1)))] if is_last else reals
    inner = replace(
        op,
        kind=kind,
        name="",
        opset=op.get("opset", 13),
        operands=[op[0], *reals] if kind == "Where" else [*reals],
        results=[op.builder.fresh(f"{op.results[0]}.real")],
    )
    y = TRANSLATORS[kind](inner)
    assert isinstance(y, Value)
    return _requantized(
        op, op.transpose(y, (0, *range(2, rank), 1)) if is_last else y, scale, op[positions[0]]
    )


@translates(f"{_RUNTIME}QGemm")
def _quantized_gemm(op: Operator) -> Value:
    a, b = (
        op.transpose(op[k], (1, 0)) if op.get(flag) else op[k] for k, flag in ((0, "transA"), (3, "transB"))
    )
    total = _integer_product(op, [(a, op.optional(2)), (b, op.optional(5))], None)
    total = total if op.optional(6) is None else op.step(ops.elem_add, total, op[6])
    scale = op.step(ops.elem_mul, op[1], op[4])
    scale = scale if op.get("alpha", 1.0) == 1 else op.step(ops.elem_mul, scale, op.get("alpha"))
    is_real = op.optional(7) is None
    y = op.emit(ops.elem_mul, op.cast(total, FLOAT32), scale, result=0 if is_real else None)
    return y if is_real else _requantized(op, y, 7, op[0])


@translates(f"{_RUNTIME}MatMulIntegerToFloat")
def _scaled_product(op: Operator) -> Value:
    total = _integer_product(op, [(op[0], op.optional(4)), (op[1], op.optional(5))], None)
    y = op.step(ops.elem_mul, op.cast(total, op[2].dtype), op.step(ops.elem_mul, op[2], op[3]))
    return y if op.optional(6) is None else op.emit(ops.elem_add, y, op[6])


def _unpacked(op: Operator, packed: Value, rows: int, count: int) -> Value:
    """The first `count` fields of each row of bytes, in which the low bits come first."""
    bits = op.get("bits", 4)
    shifts = op.constant(range(0, 8, bits), packed.dtype)
    fields = op.step(ops.elem_rshift, op.reshape(packed, (rows, -1, 1)), shifts)
    fields = op.reshape(op.step(ops.elem_bit_and, fields, 2**bits - 1), (rows, -1))
    return op.slice(fields, {1: (0, count, 1)})


@translates(f"{_RUNTIME}MatMulNBits")
def _packed_product(op: Operator) -> Value:
    """The weights are transposed, and each block of a row has a scale and a zero point."""
    rows, depth, block, bits = *(op.attributes[name] for name in ("N", "K", "block_size")), op.get("bits", 4)
    if bits not in (2, 4, 8) or op.optional(4) is not None or op.get("weight_prepacked"):
        raise UnsupportedError("pmlang has it for 2, 4 or 8 bits, without g_idx or weight_prepacked")
    shape, zero = (rows, ceil_div(depth, block)), op.optional(3)
    if zero is None:
        zero = op.constant(2 ** (bits - 1), FLOAT32)
    else:
        zero = op.reshape(zero, shape) if is_float(zero.dtype) else _unpacked(op, zero, *shape)
    stored = op[1].known
    has_whole_blocks = bits == 4 and depth % block == 0
    if has_whole_blocks and stored is not None and 2 * stored.size == rows * depth > _FEW_CODES:
        fields = op.constant(np.stack([stored & 15, stored >> 4], -1).reshape(rows, depth))
        fields.stored_type = onnx.TensorProto.UINT4
        codes = _in_half_the_bytes(op, fields, 1, block)
    else:
        codes = _unpacked(op, op[1], rows, depth)
    operands = codes, op.reshape(op[2], shape), zero
    weights = op.step(ops.dequantize_linear, *operands, axis=1, block=block, to_type=FLOAT32)
    y = op.step(ops.matmul, op.widened(), op.transpose(weights, (1, 0)))
    return op.emit(ops.elem_add, y, op.optional(5) or 0, to_type=op[0].dtype)


def _signs(op: Operator, x: Value) -> Value:
    """1 or -1, and 1 for zero."""
    is_positive = op.step(ops.elem_greater_equal, x, 0, to_type=BOOL)
    return op.step(ops.elem_where, is_positive, 1.0, -1.0, to_type=x.dtype)


@translates(*(f"{domain}BipolarQuant" for domain in _QONNX))
def _bipolar(op: Operator) -> Value:
    return op.emit(ops.elem_mul, _signs(op, op[0]), op[1])


def _rounded(op: Operator, x: Value) -> Value:
    mode = op.get("rounding_mode", "ROUND").upper()
    if mode in ("ROUND", "HALF_EVEN", "CEIL", "FLOOR"):
        return op.step({"CEIL": ops.elem_ceil, "FLOOR": ops.elem_floor}.get(mode, ops.elem_round), x)
    # The others round the magnitude, after a shift.
    by_size = {"UP": (ops.elem_ceil, 0.0), "DOWN": (ops.elem_floor, 0.0)}
    by_size |= {"HALF_UP": (ops.elem_floor, 0.5), "HALF_DOWN": (ops.elem_ceil, -0.5)}
    if mode not in by_size:
        raise UnsupportedError(f"pmlang has no rounding_mode '{mode}'")
    template, shift = by_size[mode]
    size = op.step(template, op.step(ops.elem_add, op.step(ops.elem_abs, x), shift))
    return op.step(ops.elem_mul, size, op.step(ops.elem_sign, x))


@translates(*(domain + kind for domain in _QONNX for kind in ("Quant", "IntQuant")))
def _on_a_grid(op: Operator) -> Value:
    """The nearest real number that an integer of some width stands for."""
    (bits,), is_signed, narrow = set(op.numbers(3, "bitwidth")), op.get("signed", 1), op.get("narrow", 1)
    steps = op.step(ops.elem_add, op.step(ops.elem_div, op[0], op[1]), op[2])
    if bits == 1 and is_signed:
        steps = _signs(op, steps)
    else:
        low, high = (
            (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if is_signed else (0, 2**bits - 1 - narrow)
        )
        steps = _rounded(op, op.step(ops.elem_clip, steps, minval=low, maxval=high))
    return op.emit(ops.elem_mul, op.step(ops.elem_sub, steps, op[2]), op[1])
