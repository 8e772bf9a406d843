"""The operators that fill, rearrange, gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, dropwhile
from operator import floordiv, truediv
from typing import Any

import numpy as np
import torch

from pmlang import lang as pm
from pmlang import ops
from pmlang.frontends.aten.calls import (
    Operator,
    along_axes,
    backward_of,
    call,
    cast,
    expanded,
    formula,
    is_tensor,
    numpy_dtype,
    reshaped,
    transposed,
)
from pmlang.ir.dtypes import DType, is_float
from pmlang.ir.primitives import identity
from pmlang.lang.node import Shape, Size
from pmlang.lang.sizes import element_count
from pmlang.ops.defining import Operand, as_axes, replaced
from pmlang.ops.symbolic import choose, greatest, least

_COMBINATIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_mean = formula(
    "mean", lambda total, count, is_real: (truediv if is_real else floordiv)(total, pm.maximum(count, 1))
)


def _same(x: Operand, *_: Any, **__: Any) -> Operand:
    return x


def _zeros(shape: Shape, *_: Any, **__: Any) -> Operand:
    return expanded(0, shape)


def _arange(shape: Shape, start: Operand, end: Operand, step: Operand = 1, **_: Any) -> Operand:
    return call(ops.arange, start=start, step=step, count=shape[0])


def _from_start(position: Size, length: Size) -> Size:
    """A slice's start, which may count from the end and reach past the beginning."""
    if isinstance(position, int) and position >= 0:
        return position
    return choose(position < 0, greatest(position + length, 0), position)


def _slice_settings(x: Operand, axis: int, start: Size, step: Size) -> dict[str, Any]:
    rank = len(x.dims)
    return {
        "starts": replaced([0] * rank, axis % rank, start),
        "steps": replaced([1] * rank, axis % rank, step),
    }


def narrowed(x: Operand, axis: int, start: Size, count: Size, step: Size = 1) -> Operand:
    counts = replaced(x.dims, axis % len(x.dims), count)
    if counts == x.dims:
        return x
    return call(ops.tensor_slice, x, counts=counts, **_slice_settings(x, axis, start, step))


def _slice(
    shape: Shape, x: Operand, axis: int = 0, start: Size = 0, end: Size = None, step: Size = 1
) -> Operand:
    length, count = x.dims[axis], shape[axis]
    start = _from_start(start or 0, length)
    if count is None:  # it depends on data
        end = length if end is None else least(_from_start(end, length), length)
        count = greatest(end - start + step - 1, 0) // step
    return narrowed(x, axis, start, count, step)


def _slice_scatter(
    x: Operand, part: Operand, axis: int = 0, start: Size = 0, end: Size = None, step: Size = 1
) -> Operand:
    settings = _slice_settings(x, axis, _from_start(start or 0, x.dims[axis]), step)
    return call(ops.tensor_slice_put, x, part, **settings)


def _select(shape: Shape, x: Operand, axis: int, at: Size) -> Operand:
    return reshaped(narrowed(x, axis, choose(at < 0, at + x.dims[axis], at), 1), shape)


def _split(x: Operand, sizes: Sequence[Size], axis: int = 0) -> list[Operand]:
    return [narrowed(x, axis, start, count) for start, count in zip(accumulate([0, *sizes]), sizes)]


def _strides(x: Operand) -> list[Size]:
    return [element_count(x.dims[axis + 1 :]) for axis in range(len(x.dims))]


def strided(x: Operand, shape: Sequence[Size], strides: Sequence[Size], start: Size = 0) -> Operand:
    return call(ops.tensor_strided, x, new_shape=tuple(shape), strides=tuple(strides), start=start)


@along_axes
def _unfold(x: Operand, axis: int, width: int, step: int) -> Operand:
    axis, strides = axis % len(x.dims), _strides(x)
    shape = replaced(x.dims, axis, (x.dims[axis] - width) // step + 1)
    return strided(x, (*shape, width), (*replaced(strides, axis, strides[axis] * step), strides[axis]))


def _diagonal(x: Operand, offset: int = 0, row: int = 0, column: int = 1) -> Operand:
    strides, top, left = _strides(x), max(-offset, 0), max(offset, 0)
    others = [k for k in range(len(x.dims)) if k not in as_axes((row, column), len(x.dims))]
    length = greatest(least(x.dims[row] - top, x.dims[column] - left), 0)
    return strided(
        x,
        [*(x.dims[k] for k in others), length],
        [*(strides[k] for k in others), strides[row] + strides[column]],
        top * strides[row] + left * strides[column],
    )


def scatter_into(view: Operator, x: Operand, part: Operand, *settings: Any) -> Operand:
    """`x`, with `part` in place of the elements that a view of it shows."""
    places = view(reshaped(call(ops.arange, start=0, step=1, count=element_count(x.dims)), x.dims), *settings)
    return reshaped(call(ops.tensor_index_put, call(ops.batch_flatten, x), [places], part), x.dims)


def pad(mode: str, x: Operand, counts: Sequence[int], value: float = 0) -> Operand:
    counts = [*counts, *[0] * (2 * len(x.dims) - len(counts))]
    return call(ops.tensor_pad, x, pad_start=counts[-2::-2], pad_end=counts[::-2], mode=mode, value=value)


def _repeat(x: Operand, counts: Sequence[int]) -> Operand:
    return call(ops.tensor_tile, reshaped(x, (1,) * (len(counts) - len(x.dims)) + x.dims), repeats=counts)


def _nonzero(x: Operand) -> Operand:
    return narrowed(transposed(call(ops.nonzero, x), (1, 0)), 1, 0, len(x.dims))


def _positions(keys: Sequence[Operand]) -> list[Operand]:
    """A mask stands for the positions where it holds, with a key for each of its axes."""
    found = []
    for key in keys:
        if key is None or key.dtype not in ("bool", "uint8"):
            found.append(key)
        else:
            places = call(ops.nonzero, key)
            found += [_select(places.dims[1:], places, 0, axis) for axis in range(len(key.dims))]
    return found


def _index_put(x: Operand, keys: Sequence[Operand], values: Operand, accumulate: bool = False) -> Operand:
    *kept, key = keys
    if key is not None and key.dtype.kind == "b" and all(subscript is None for subscript in kept):
        later = len(x.dims) - len(kept) - len(key.dims)
        trailing = tuple(dropwhile(lambda size: size == 1, values.dims))
        if len(trailing) <= later:  # every chosen position gets the same values
            mask, values = reshaped(key, key.dims + (1,) * later), reshaped(values, trailing)
            return call(ops.elem_where, mask, call(ops.elem_add, x, values) if accumulate else values, x)
    return call(ops.tensor_index_put, x, _positions(keys), values, combine="add" if accumulate else None)


@along_axes
def _scatter(combine: str | None, x: Operand, axis: int, positions: Operand, values: Operand) -> Operand:
    for along, count in enumerate(positions.dims if is_tensor(values) else ()):  # there may be more values
        values = narrowed(values, along, 0, count)
    values = expanded(values, positions.dims)
    return call(ops.tensor_scatter_elements, x, positions, values, axis=axis, combine=combine)


def _scatter_reduce(
    x: Operand, axis: int, positions: Operand, values: Operand, reduce: str, include_self: bool = True
) -> Operand:
    combine = _COMBINATIONS[reduce]
    start = x if include_self else _scatter(None, x, axis, positions, identity(combine, x.dtype))
    total = _scatter(combine, start, axis, positions, values)
    if reduce != "mean":
        return total
    counts = _scatter("add", expanded(int(include_self), x.dims), axis, positions, 1)
    return _mean(total, counts, is_float(x.dtype))


def _reinterpreted(x: Operand, dtype: DType) -> Operand:
    """Between types of different widths, the last axis holds the pieces, with the lowest first."""
    whole, piece = (np.dtype(f"u{width}") for width in sorted((x.dtype.itemsize, dtype.itemsize))[::-1])
    source = x.dtype
    if (count := whole.itemsize // piece.itemsize) > 1:
        shifts = np.arange(count, dtype=whole) * whole.type(8 * piece.itemsize)
        *outer, last = x.dims
        bits = cast(whole, call(ops.bit_cast, x, source=source.name, to=f"uint{8 * source.itemsize}"))
        if source.itemsize > dtype.itemsize:
            source, pieces = piece, call(ops.elem_rshift, reshaped(bits, (*x.dims, 1)), shifts)
            x = reshaped(cast(piece, pieces), (*outer, last * count))
        else:
            pieces = call(ops.elem_lshift, reshaped(bits, (*outer, last // count, count)), shifts)
            source, x = whole, cast(whole, call(ops.reduce_sum, pieces, axes=-1, keepdims=False))
    return call(ops.bit_cast, x, source=source.name, to=dtype.name)


def _view(shape: Shape, x: Operand, like: Any) -> Operand:
    if isinstance(like, torch.dtype):
        return x if x.dtype == numpy_dtype(like) else _reinterpreted(x, numpy_dtype(like))
    return reshaped(x, shape)


# These take the shape of their result first, as PyTorch has already simplified its sizes.
SHAPED: dict[str, Operator] = {
    **dict.fromkeys(("squeeze", "unsqueeze"), lambda shape, x, *_: reshaped(x, shape)),
    **dict.fromkeys(("empty", "empty_permuted", "empty_strided", "new_empty_strided"), _zeros),
    **dict.fromkeys(
        ("full", "full_like", "copy"), lambda shape, _, value, *rest, **named: expanded(value, shape)
    ),
    **dict.fromkeys(("expand", "scalar_tensor"), lambda shape, x, *_, **named: expanded(x, shape)),
    "_efficientzerotensor": _zeros,
    "view": _view,
    "arange": _arange,
    "slice": _slice,
    "select": _select,
}

OPERATORS: dict[str, Operator] = {
    **SHAPED,
    **dict.fromkeys(("alias", "clone", "lift_fresh_copy", "_to_copy", "convert_element_type"), _same),
    "permute": transposed,
    "flip": along_axes(lambda x, axes: call(ops.tensor_flip, x, axis=axes)),
    "repeat": _repeat,
    "slice_scatter": _slice_scatter,
    "split_with_sizes": _split,
    "as_strided": strided,
    "as_strided_scatter": partial(scatter_into, strided),
    "unfold": _unfold,
    "diagonal": _diagonal,
    "diagonal_scatter": partial(scatter_into, _diagonal),
    "constant_pad_nd": partial(pad, "constant"),
    **{f"replication_pad{rank}d_backward": backward_of(partial(pad, "edge")) for rank in (1, 2, 3)},
    "embedding": lambda table, ids, *_: call(ops.tensor_gather, table, ids),
    "index_select": along_axes(lambda x, axis, ids: call(ops.tensor_gather, x, ids, axis=axis)),
    "gather": along_axes(lambda x, axis, ids, **_: call(ops.tensor_gather_elements, x, ids, axis=axis)),
    "scatter": partial(_scatter, None),
    "scatter_add": partial(_scatter, "add"),
    "scatter_reduce": _scatter_reduce,
    "index": lambda x, keys: call(ops.tensor_index, x, _positions(keys)),
    "index_put": _index_put,
    "nonzero": _nonzero,
}
