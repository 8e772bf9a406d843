"""Gathers, scatters and sorting."""

from __future__ import annotations

import numpy as np

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.ir.dtypes import INT64, is_float
from pmlang.ir.primitives import FOLDS


@translates("Gather")
def _gather(op: Operator) -> Value:
    axis = op.axis(0)
    fold = (lambda data, positions: np.take(data, positions, axis)) if op[1].is_constant else None
    positions = op[1] if op[1].dims or op[0].is_foldable else op.scalar(1)
    return op.emit(ops.tensor_gather, op[0], positions, axis=axis, fold=fold)


@translates("GatherElements")
def _gather_elements(op: Operator) -> Value:
    return op.emit(ops.tensor_gather_elements, op[0], op[1], axis=op.axis(0))


@translates("GatherND")
def _gather_nd(op: Operator) -> Value:
    return op.emit(ops.tensor_gather_nd, op[0], op[1], batch_axes=op.get("batch_dims", 0))


@translates("Scatter", "ScatterElements", "ScatterND")
def _scatter(op: Operator) -> Value:
    combine = None if op.get("reduction", "none") == "none" else op.get("reduction")
    if combine is not None and combine not in FOLDS:
        raise UnsupportedError(f"pmlang has no scatter with the reduction '{combine}'")
    if op.kind == "ScatterND":
        return op.emit(ops.tensor_scatter_nd, op[0], op[1], op[2], combine=combine)
    return op.emit(ops.tensor_scatter_elements, op[0], op[1], op[2], axis=op.axis(0), combine=combine)


@translates("TensorScatter")
def _cache_update(op: Operator) -> Value:
    return op.emit(
        ops.cache_update,
        op[0],
        op[1],
        op.optional(2),
        axis=op.axis(-2),
        circular=op.get("mode") == "circular",
    )


@translates("OneHot")
def _one_hot(op: Operator) -> Value:
    (depth,) = op.sizes(1, "depth") if not is_float(op[1].dtype) else map(int, op.numbers(1, "depth"))
    off, on = (op.pick(op[2], 0, position) for position in (0, 1))
    return op.emit(
        ops.one_hot,
        op.cast(op[0], INT64),
        depth=depth,
        axis=op.get("axis", -1),
        off=off,
        on=on,
        to_type=on.dtype,
    )


@translates("ReverseSequence")
def _reverse_sequence(op: Operator) -> Value:
    return op.emit(
        ops.reverse_sequences,
        op[0],
        op[1],
        batch_axis=op.get("batch_axis", 1),
        time_axis=op.get("time_axis", 0),
    )


@translates("TopK")
def _top_k(op: Operator) -> list[Value]:
    op.length(op[0].dims[op.axis(-1)], "the length of the sorted axis")
    settings = {"k": op.sizes(1, "k")[0], "axis": op.axis(-1), "largest": bool(op.get("largest", 1))}
    return op.emit_many(ops.top_k, [op[0]], [(0, op[0].dtype), (1, INT64)], **settings)


@translates("Hardmax")
def _hardmax(op: Operator) -> Value:
    is_flattened = op.opset < 13
    x = op.step(ops.coarse_flatten, op[0], axis=op.axis(1)) if is_flattened else op[0]
    axis = 1 if is_flattened else op.axis(-1)
    winners = op.step(ops.reduce_argmax, x, axis=axis, keepdims=False, to_type=INT64)
    levels = {"off": op.constant(0, x.dtype), "on": op.constant(1, x.dtype)}
    return op.reshape(
        op.step(ops.one_hot, winners, depth=x.dims[axis], axis=axis, to_type=x.dtype, **levels), op[0].dims, 0
    )
