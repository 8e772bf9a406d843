"""Normalizations, softmax, recurrent layers and quantized operators."""

from __future__ import annotations

from typing import Any

import onnx

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx.operators.images import window_settings
from pmlang.frontends.onnx.reading import dtype_of
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.ir.dtypes import FLOAT32, INT32, is_float


def _normalize(op: Operator, template: Any, *others: Value | None, **settings: Any) -> Value:
    return op.emit(
        template, op.widened(), *others, to_type=op[0].dtype, eps=op.get("epsilon", 1e-5), **settings
    )


@translates("Softmax", "LogSoftmax")
def _softmax(op: Operator) -> Value:
    axes = range(op.axis(1), op[0].rank) if op.opset < 13 else [op.axis(-1)]
    template = ops.softmax if op.kind == "Softmax" else ops.log_softmax
    return op.emit(template, op[0], axis=axes[0] if len(axes) == 1 else tuple(axes))


@translates("BatchNormalization")
def _batch_norm(op: Operator) -> list[Value]:
    if not op.get("spatial", 1):
        raise UnsupportedError("pmlang has no batch norm with spatial=0")
    if op.get("training_mode", op.opset < 14 and op.wants(1)):
        return training_batch_norm(op, unbiased=False)
    return [_normalize(op, ops.batch_norm, *op.inputs(1), momentum=op.get("momentum", 0.9))]


def training_batch_norm(op: Operator, unbiased: bool) -> list[Value]:
    results = [(0, op[0].dtype), (1, op[3].dtype), (2, op[4].dtype)]
    settings = {"eps": op.get("epsilon", 1e-5), "momentum": op.get("momentum", 0.9), "unbiased": unbiased}
    return op.emit_many(ops.batch_norm_training, [op.widened(), *op.inputs(1)], results, **settings)


@translates("LayerNormalization")
def _layer_norm(op: Operator) -> list[Value]:
    results = [_normalize(op, ops.layer_norm, op[1], op.optional(2), axis=op.axis(-1))]
    if op.wants(1) or op.wants(2):
        settings = {"axes": tuple(range(op.axis(-1), op[0].rank)), "eps": op.get("epsilon", 1e-5)}
        dtype = dtype_of(op.get("stash_type", 1), "its mean")
        results += op.emit_many(ops.moments, [op.widened()], [(1, dtype), (2, dtype)], **settings)
    return results


@translates("RMSNormalization")
def _rms_norm(op: Operator) -> Value:
    return _normalize(op, ops.rms_norm, op[1], axis=op.axis(-1))


@translates("InstanceNormalization")
def _instance_norm(op: Operator) -> Value:
    return _normalize(op, ops.group_norm, op[1], op[2], groups=op[0].dims[1])


@translates("GroupNormalization")
def _group_norm(op: Operator) -> Value | list[Value | None]:
    if op.opset < 21:  # one scale and one bias for each group, not for each channel
        return op.expand()
    return _normalize(op, ops.group_norm, op[1], op[2], groups=op.attributes["num_groups"])


@translates("LpNormalization")
def _lp_norm(op: Operator) -> Value:
    return op.emit(ops.lp_norm, op.widened(), axis=op.axis(-1), p=op.get("p", 2), to_type=op[0].dtype)


@translates("LRN")
def _lrn(op: Operator) -> Value:
    size = op.attributes["size"]
    factors = {"alpha": op.get("alpha", 1e-4), "beta": op.get("beta", 0.75), "bias": op.get("bias", 1.0)}
    return op.emit(ops.lrn, op[0], nsize=size, before=(size - 1) // 2, **factors)


def _one_direction(op: Operator, x: Value, direction: int, count: int) -> list[Value]:
    """A recurrent layer's outputs at each step, then its last states."""

    def own(position: int, axis: int = 0) -> Value | None:
        return None if op.optional(position) is None else op.pick(op[position], axis, direction)

    settings = {
        "lengths": op.optional(4),
        "limit": op.get("clip"),
        "reverse": direction == 1 or op.get("direction") == "reverse",
    }
    if names := [name.lower() for name in op.get("activations", ())]:
        each = {"RNN": 1, "GRU": 2, "LSTM": 3}[op.kind]
        settings["activations"] = tuple(names[direction * each :][:each])
    if op.kind == "GRU":
        settings["reset_after"] = bool(op.get("linear_before_reset"))
    if op.kind == "LSTM":
        settings["peepholes"] = own(7)
    shape = x.dims[1], op[2].dims[2]
    states = [
        own(position, op.get("layout", 0))
        or op.step(ops.tensor_expand, op.constant(0, x.dtype), new_shape=shape)
        for position in range(5, 5 + count)
    ]
    operands = [x, own(1), own(2), own(3), *states]
    return op.emit_many(ops.TEMPLATES[op.kind.lower()], operands, [(None, x.dtype)] * (1 + count), **settings)


@translates("RNN", "GRU", "LSTM")
def _recurrent(op: Operator) -> list[Value | None]:
    if op.get("input_forget"):
        raise UnsupportedError("pmlang has no LSTM with input_forget")
    batch_first = op.get("layout", 0)
    x = op.transpose(op[0], (1, 0, 2)) if batch_first else op[0]
    directions = range(2 if op.get("direction") == "bidirectional" else 1)
    steps, *states = zip(
        *(_one_direction(op, x, direction, 2 if op.kind == "LSTM" else 1) for direction in directions)
    )
    y = op.transpose(op.stack(steps, 1), (2, 0, 1, 3), 0) if batch_first else op.stack(steps, 1, 0)
    return [
        y,
        *(op.stack(state, batch_first, k) if op.wants(k) else None for k, state in enumerate(states, 1)),
    ]


def _quantize(op: Operator, x: Value, scale: Value, zero: Value | None, **settings: Any) -> Value:
    code = op.get("output_dtype") or onnx.TensorProto.UINT8
    if zero is not None:
        code = zero.stored_type or onnx.helper.np_dtype_to_tensor_dtype(zero.dtype)
    dtype = dtype_of(code, "its result")
    return op.emit(ops.quantize_linear, x, scale, zero, to=dtype.name, to_type=dtype, **settings)


@translates("QuantizeLinear")
def _quantize_linear(op: Operator) -> Value:
    precision = dtype_of(op.get("precision"), "its division") if op.get("precision") else op[1].dtype
    x, scale = (op.cast(op[k], precision if is_float(precision) else FLOAT32) for k in (0, 1))
    return _quantize(op, x, scale, op.optional(2), axis=op.get("axis", 1), block=op.get("block_size", 0))


@translates("DequantizeLinear")
def _dequantize_linear(op: Operator) -> Value:
    dtype = dtype_of(op.get("output_dtype"), "its result") if op.get("output_dtype") else op[1].dtype
    settings = {"axis": op.get("axis", 1), "block": op.get("block_size", 0)}
    return op.emit(ops.dequantize_linear, op[0], op[1], op.optional(2), to_type=dtype, **settings)


def _along(op: Operator, setting: Value, axes_after: int) -> Value:
    """A scale or a zero point, shaped so that a vector of them runs along the axis that it is meant for."""
    return (
        op.reshape(setting, (*setting.dims, *[1] * axes_after))
        if setting.rank == 1 and axes_after
        else setting
    )


def _integer_product(op: Operator, factors: list[tuple[Value, Value | None]], result: int | None) -> Value:
    """The convolution or the matrix product of two (integers, zero point) pairs, in int32."""
    is_conv = "Conv" in op.kind
    centred = []
    for (x, zero), axes_after in zip(factors, (0, factors[1][0].rank - 1) if is_conv else (1, 0)):
        x = op.cast(x, INT32)
        centred.append(
            x if zero is None else op.step(ops.elem_sub, x, _along(op, op.cast(zero, INT32), axes_after))
        )
    if not is_conv:
        return op.emit(ops.matmul, *centred, result=result)
    return op.emit(
        ops.conv,
        *centred,
        result=result,
        groups=op.get("group", 1),
        **window_settings(op, centred[1].dims[2:]),
    )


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
