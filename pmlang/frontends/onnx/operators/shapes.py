"""Constants, shapes, and the operators that rearrange, gather, scatter, select and sort elements."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import ShapeError, UnsupportedError
from pmlang.frontends.onnx import size_algebra
from pmlang.frontends.onnx.reading import dtype_of, read_tensor
from pmlang.frontends.onnx.size_algebra import from_start, is_length, quotient
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import MAX_FOLDED, Value, object_array
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, is_float, is_half
from pmlang.lang import Node
from pmlang.lang.node import Size, is_concrete
from pmlang.lang.sizes import as_axis, checked_size, element_count, same_size
from pmlang.ops.defining import as_axes
from pmlang.ops.symbolic import choose, greatest, is_equal, is_number, least

_ENDLESS = 2**31 - 1  # exporters write this or more for "to the end"


@translates("Constant")
def _constant(op: Operator) -> Value:
    ((form, value),) = op.attributes.items()
    if form == "value":
        return op.constant(read_tensor(value, op.builder.path), result=0)
    if not form.startswith(("value_int", "value_float")):
        raise UnsupportedError(f"pmlang has no constants of the form '{form}'")
    return op.constant(value, INT64 if "int" in form else FLOAT32, 0)


@translates("Identity")
def _identity(op: Operator) -> Value:
    # Exporters store equal weights once. Each still gets a state, under its own name.
    if op[0].is_initializer and op.wants(0) and not op.builder.shares_weights:
        return replace(op[0], name=op.results[0], node=None)
    return op[0]


@translates("Shape")
def _shape(op: Operator) -> Value:
    return op.constant(object_array(op[0].dims[op.get("start", 0) : op.get("end")]), INT64, 0)


@translates("Size")
def _size(op: Operator) -> Value:
    return op.constant(object_array(element_count(op[0].dims)), INT64, 0)


def _expand(op: Operator, x: Value, shape: tuple[Size, ...], result: int | None = 0) -> Value:
    def fold(array: Any) -> Any:
        return np.broadcast_to(array, np.broadcast_shapes(array.shape, shape))

    is_small = (
        is_concrete(shape) and math.prod(shape) * element_count(x.dims if x.is_foldable else ()) <= MAX_FOLDED
    )
    return op.emit(ops.tensor_expand, x, new_shape=shape, result=result, fold=fold if is_small else None)


@translates("ConstantOfShape")
def _fill(op: Operator) -> Value:
    fill = read_tensor(op.get("value"), op.builder.path) if "value" in op.attributes else np.float32(0)
    return _expand(op, op.constant(fill.reshape(())), tuple(op.sizes(0, "shape")))


@translates("Expand")
def _broadcast(op: Operator) -> Value:
    return _expand(op, op[0], tuple(op.sizes(1, "shape")))


@translates("EyeLike")
def _eye(op: Operator) -> Value:
    dtype = dtype_of(op.get("dtype"), "its result") if "dtype" in op.attributes else op[0].dtype
    ones = _expand(op, op.constant(1, dtype), op[0].dims, None)
    upper = op.step(ops.triangle, ones, upper=True, diagonal=op.get("k", 0))
    return op.emit(ops.triangle, upper, upper=False, diagonal=op.get("k", 0))


def _range_of_data(op: Operator) -> Value:
    """Only its length is a size. Its start and its step stay data."""
    dtype, first, last, step = op[0].dtype, *(op.reshape(op.widened(k), ()) for k in range(3))
    real = step.dtype if is_float(dtype) else FLOAT64
    span = op.step(ops.elem_div, op.step(ops.elem_sub, last, first), step, to_type=real)
    (count,) = op.builder.sizes(op.step(ops.elem_ceil, op.step(ops.relu, span), to_type=INT64), "its length")
    return op.emit(ops.arange, start=first, step=step, count=count, dtype=first.dtype.name, to_type=dtype)


@translates("Range")
def _range(op: Operator) -> Value:
    if any(map(op.builder.is_data, op.inputs())):
        return _range_of_data(op)
    (start,), (limit,), (step,) = (op.sizes(k, what) for k, what in enumerate(("start", "limit", "delta")))
    dtype, span = op[0].dtype, size_algebra.subtract(limit, start)
    if is_float(dtype):
        count: Size = (
            pm.cast(INT64, pm.ceil(span / step)) if isinstance(span / step, Node) else math.ceil(span / step)
        )
    else:
        count = span if is_number(step, 1) else ceil_div(span, step)
    count = count if is_length(count) else greatest(count, 0)
    if is_concrete((start, step, count)) and count <= MAX_FOLDED:
        return op.constant(start + np.arange(count) * step, dtype, 0)
    working = FLOAT32 if is_half(dtype) else dtype
    return op.emit(ops.arange, start=start, step=step, count=count, dtype=working.name, to_type=dtype)


@translates("Reshape")
def _reshape(op: Operator) -> Value:
    x, shape = op[0], op.declared_shape(1) or op.sizes(1, "shape")
    for axis, size in enumerate(shape[: x.rank] if not op.get("allowzero") else ()):
        if not (isinstance(size, Node) and is_length(size)):
            shape[axis] = choose(is_equal(size, 0), x.dims[axis], size)
    is_free = [size_algebra.equal(size, -1) for size in shape]
    if not all(free is False for free in is_free):
        others = [choose(free, 1, size) for free, size in zip(is_free, shape)]
        if sum(free is True for free in is_free) > 1 or any(
            is_number(size, 0) for size in others if True in is_free
        ):
            raise ShapeError(f"the shape {tuple(shape)} doesn't decide its free size")
        others = others if is_concrete(tuple(is_free)) else [greatest(size, 1) for size in others]
        shape = [choose(free, quotient(x.dims, others), size) for free, size in zip(is_free, shape)]
    is_flatten = len(shape) == 2 < x.rank and shape[0] == x.dims[0] and shape[1] == element_count(x.dims[1:])
    if is_flatten and not x.is_foldable:
        return op.emit(ops.coarse_flatten, x, axis=1)
    return op.reshape(x, shape, 0)


@translates("Flatten")
def _flatten(op: Operator) -> Value:
    return op.emit(ops.coarse_flatten, op[0], axis=op.get("axis", 1))


@translates("Squeeze")
def _squeeze(op: Operator) -> Value:
    x, axes = op[0], op.numbers(1, "axes")
    if axes is None:
        axes = [k for k, size in enumerate(x.dims) if op.length(size, "the rank of its result") == 1]
    removed = as_axes(axes, x.rank)
    return op.reshape(x, [size for k, size in enumerate(x.dims) if k not in removed], 0)


@translates("Unsqueeze")
def _unsqueeze(op: Operator) -> Value:
    axes, sizes = op.numbers(1, "axes"), iter(op[0].dims)
    rank = op[0].rank + len(axes)
    added = as_axes(axes, rank)
    same_size(len(added), len(axes), "the numbers of distinct axes and of axes")
    return op.reshape(op[0], [1 if k in added else next(sizes) for k in range(rank)], 0)


@translates("Transpose")
def _transpose(op: Operator) -> Value:
    return op.transpose(op[0], op.get("perm"), 0)


@translates("Concat")
def _concat(op: Operator) -> Value:
    return op.concat([operand for operand in op.operands if operand is not None], op.axis(0), 0)


def _clamped(position: Size, size: Size, low: Size, high: Size) -> Size:
    is_far = not isinstance(position, Node) and abs(position) >= _ENDLESS
    if is_far and not (isinstance(size, int) and size > _ENDLESS):
        return high if position > 0 else low
    if position is high or (is_number(position, 0) and is_number(low, 0) and high is size):
        return position
    position = from_start(position, size)
    return least(position if is_length(position) else greatest(position, low), high)


def _span(start: Size, end: Size, step: Size, size: Size) -> tuple[Size, Size, Size]:
    """A slice's first position, its number of elements, and its step."""
    first, last = (_clamped(bound, size, 0, size) for bound in (start, end))
    if not (isinstance(step, int) and step > 0):
        step = checked_size(step, step != 0, "a slice's step can't be 0")
        first = choose(step < 0, _clamped(start, size, 0, size - 1), first)
        last = choose(step < 0, _clamped(end, size, -1, size - 1), last)
    distance = size_algebra.subtract(last, first)
    count = distance if is_number(step, 1) else ceil_div(distance, step)
    count = count if is_length(count) else greatest(count, 0)
    return first, count, 1 if is_number(count, 1) else step


@translates("Slice")
def _slice(op: Operator) -> Value:
    x, starts, ends = op[0], op.sizes(1, "starts"), op.sizes(2, "ends")
    axes = [as_axis(axis, x.rank) for axis in op.numbers(3, "axes", range(len(starts)))]
    settings = zip(axes, starts, ends, op.sizes(4, "steps", [1] * len(starts)), strict=True)
    return op.slice(
        x, {axis: _span(start, end, step, x.dims[axis]) for axis, start, end, step in settings}, 0
    )


@translates("Split")
def _split(op: Operator) -> list[Value]:
    axis, parts = op.axis(0), len(op.results)
    size = op[0].dims[axis]
    width = (size + (parts - 1)) // parts
    counts = op.sizes(1, "split") or [greatest(least(width, size - k * width), 0) for k in range(parts)]
    start, results = 0, []
    same_size(sum(counts), size, "the sum of the parts and the size of the axis")
    for result, count in enumerate(counts):
        results.append(op.slice(op[0], {axis: (start, count, 1)}, result))
        start = size_algebra.add(start, count)
    return results


@translates("Tile")
def _tile(op: Operator) -> Value:
    return op.emit(ops.tensor_tile, op[0], repeats=tuple(op.sizes(1, "repeats")))


@translates("Pad")
def _pad(op: Operator) -> Value:
    x, pads = op[0], op.sizes(1, "pads")
    axes = [as_axis(axis, x.rank) for axis in op.numbers(3, "axes", range(x.rank))]
    same_size(len(pads), 2 * len(axes), "the number of pads and twice the number of axes")
    before, after = (
        tuple(dict(zip(axes, half)).get(k, 0) for k in range(x.rank))
        for half in (pads[: len(axes)], pads[len(axes) :])
    )
    value = op.get("value", op.scalar(2, 0))
    return op.emit(
        ops.tensor_pad, x, pad_start=before, pad_end=after, mode=op.get("mode", "constant"), value=value
    )


@translates("Trilu")
def _triangle(op: Operator) -> Value:
    return op.emit(ops.triangle, op[0], upper=bool(op.get("upper", 1)), diagonal=op.sizes(1, "k", [0])[0])


@translates("DepthToSpace")
def _depth_to_space(op: Operator) -> Value:
    (n, c, h, w), block = op[0].dims, op.get("blocksize")
    depth, is_depth_last = c // block**2, op.get("mode", "DCR") == "DCR"
    parts = op.reshape(
        op[0], (n, block, block, depth, h, w) if is_depth_last else (n, depth, block, block, h, w)
    )
    moved = op.transpose(parts, (0, 3, 4, 1, 5, 2) if is_depth_last else (0, 1, 4, 2, 5, 3))
    return op.reshape(moved, (n, depth, h * block, w * block), 0)


@translates("SpaceToDepth")
def _space_to_depth(op: Operator) -> Value:
    (n, c, h, w), block = op[0].dims, op.get("blocksize")
    parts = op.reshape(op[0], (n, c, h // block, block, w // block, block))
    moved = op.transpose(parts, (0, 3, 5, 1, 2, 4) if op.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4))
    return op.reshape(moved, (n, c * block**2, h // block, w // block), 0)


@translates("Dropout")
def _dropout(op: Operator) -> list[Value | None]:
    x, is_training = op[0], op.scalar(2, False)
    if not is_training:
        kept = op.constant(1, x.dtype if op.opset < 10 else BOOL)
        return [op.emit(ops.dropout, x), _expand(op, kept, x.dims, 1) if op.wants(1) else None]
    ratio = op.step(ops.elem_where, op[2], op.optional(1) or 0.5, 0, to_type=FLOAT32)
    kept = op.emit(ops.elem_less_equal, ratio, op.draw(ops.random_uniform, x.dims), to_type=BOOL, result=1)
    scale = op.step(ops.reciprocal, op.step(ops.elem_sub, op.constant(1, FLOAT32), ratio))
    return [op.emit(ops.elem_where, kept, op.step(ops.elem_mul, x, scale), 0, to_type=x.dtype), kept]


@translates("OptionalHasElement")
def _has_element(op: Operator) -> Value:
    return op.constant(op.optional(0) is not None, BOOL, 0)


@translates("OptionalGetElement")
def _get_element(op: Operator) -> Value:
    return op[0]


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
    template = ops.tensor_scatter_nd if op.kind == "ScatterND" else ops.tensor_scatter_elements
    settings: dict[str, Any] = {} if op.kind == "ScatterND" else {"axis": op.axis(0)}
    if combine != "mean":
        return op.emit(template, op[0], op[1], op[2], combine=combine, **settings)
    is_real = is_float(op[0].dtype)
    wide = op.widened().dtype if is_real else np.dtype(f"{op[0].dtype.kind}8")
    terms = [op.cast(op[k], wide) for k in (0, 2)]
    ones = [op.step(ops.tensor_expand, op.constant(1, wide), new_shape=term.dims) for term in terms]
    total, count = (
        op.step(template, old, op[1], new, combine="add", **settings) for old, new in (terms, ones)
    )
    if not is_real:  # the mean rounds down
        total = op.step(ops.elem_sub, total, op.step(ops.elem_mod, total, count))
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
    is_circular = op.get("mode") == "circular"
    return op.emit(ops.cache_update, op[0], op[1], op.optional(2), axis=op.axis(-2), circular=is_circular)


@translates("OneHot")
def _one_hot(op: Operator) -> Value:
    (depth,) = op.sizes(1, "depth") if not is_float(op[1].dtype) else map(int, op.numbers(1, "depth"))
    off, on = (op.pick(op[2], 0, position) for position in (0, 1))
    positions, axis = op.cast(op[0], INT64), op.get("axis", -1)
    return op.emit(ops.one_hot, positions, depth=depth, axis=axis, off=off, on=on, to_type=on.dtype)


@translates("ReverseSequence")
def _reverse_sequence(op: Operator) -> Value:
    axes = {"batch_axis": op.get("batch_axis", 1), "time_axis": op.get("time_axis", 0)}
    return op.emit(ops.reverse_sequences, op[0], op[1], **axes)


@translates("TopK")
def _top_k(op: Operator) -> list[Value]:
    x, (k,), axis, is_largest = op[0], op.sizes(1, "k"), op.axis(-1), bool(op.get("largest", 1))
    return op.emit_many(ops.top_k, [x], [(0, x.dtype), (1, INT64)], k=k, axis=axis, largest=is_largest)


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
