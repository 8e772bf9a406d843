"""Gathers, scatters, sorting, and selections whose size depends on the data."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmlang import ops
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.ir.dtypes import INT64, is_float
from pmlang.lang.node import is_concrete
from pmlang.lang.sizes import checked_size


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
    settings: dict[str, Any]
    template, settings = (
        (ops.tensor_scatter_nd, {})
        if op.kind == "ScatterND"
        else (ops.tensor_scatter_elements, {"axis": op.axis(0)})
    )
    if combine != "mean":
        return op.emit(template, op[0], op[1], op[2], combine=combine, **settings)
    is_real = is_float(op[0].dtype)
    wide = op.widened().dtype if is_real else np.dtype(f"{op[0].dtype.kind}8")
    terms = [op.cast(op[k], wide) for k in (0, 2)]
    ones = [op.step(ops.tensor_expand, op.constant(1, wide), new_shape=term.dims) for term in terms]
    total, count = (
        op.step(template, old, op[1], new, combine="add", **settings) for old, new in (terms, ones)
    )
    total = (
        total if is_real else op.step(ops.elem_sub, total, op.step(ops.elem_mod, total, count))
    )  # rounds down
    return op.emit(ops.elem_div if is_real else ops.elem_truncdiv, total, count, to_type=op[0].dtype)


@translates("NonZero")
def _nonzero(op: Operator) -> list[Value]:
    return op.select(ops.nonzero, [op[0]], [INT64])


@translates("Compress")
def _compress(op: Operator) -> list[Value]:
    return op.select(ops.compress, op.inputs(), [op[0].dtype], axis=op.get("axis"))


@translates("Unique")
def _unique(op: Operator) -> list[Value]:
    settings = {"axis": op.get("axis"), "is_sorted": bool(op.get("sorted", 1))}
    return op.select(ops.unique, [op[0]], [op[0].dtype, INT64, INT64, INT64], **settings)


@translates("NonMaxSuppression")
def _suppress(op: Operator) -> list[Value]:
    settings = {"most": op.scalar(2, 0), "overlap": op.scalar(3, 0.0), "least_score": op.scalar(4)}
    return op.select(
        ops.non_max_suppression, [op[0], op[1]], [INT64], centred=bool(op.get("center_point_box")), **settings
    )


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
    x, (k,), axis, is_largest = op[0], op.sizes(1, "k"), op.axis(-1), bool(op.get("largest", 1))
    if is_concrete((x.dims[axis],)):
        return op.emit_many(ops.top_k, [x], [(0, x.dtype), (1, INT64)], k=k, axis=axis, largest=is_largest)
    k = checked_size(k, k <= x.dims[axis], "k is more than the values on the axis")
    ordered = op.emit_many(ops.sort, [x], [(None, x.dtype), (None, INT64)], axis=axis, descending=is_largest)
    return [op.slice(whole, {axis: (0, k, 1)}, result) for result, whole in enumerate(ordered)]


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
