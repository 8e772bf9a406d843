"""The operators that fill, rearrange, gather and scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.aten.calls import Operator, along_axes, backward_of, call
from pmlang.ir.primitives import identity
from pmlang.ops.defining import Operand, as_axes, replaced

_COMBINATIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _same(x: Operand, *_: Any, **__: Any) -> Operand:
    return x


def _filled(shape: Sequence[int], value: Operand, **_: Any) -> Operand:
    return call(ops.tensor_expand, value, new_shape=tuple(shape))


def _zeros(shape: Sequence[int], *_: Any, **__: Any) -> Operand:
    return _filled(shape, 0)


def _arange(start: float, end: float, step: float = 1, **_: Any) -> Operand:
    count = max(math.ceil((end - start) / step), 0)
    return call(ops.arange, start=start, step=step, count=count)


def _slice_settings(x: Operand, axis: int, chosen: slice) -> dict[str, Any]:
    rank = len(x.dims)
    axis, places = axis % rank, range(x.dims[axis])[chosen]
    return {
        "starts": replaced([0] * rank, axis, places.start),
        "counts": replaced(x.dims, axis, len(places)),
        "steps": replaced([1] * rank, axis, places.step),
    }


def _slice(x: Operand, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Operand:
    return call(ops.tensor_slice, x, **_slice_settings(x, axis, slice(start, end, step)))


def _slice_scatter(
    x: Operand, part: Operand, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Operand:
    settings = _slice_settings(x, axis, slice(start, end, step))
    return call(ops.tensor_slice_put, x, part, starts=settings["starts"], steps=settings["steps"])


def _squeeze(x: Operand, axes: Any = None) -> Operand:
    return pm.squeeze(x, [k for k in as_axes(axes, len(x.dims)) if x.dims[k] == 1]) if x.dims else x


def _split(x: Operand, sizes: Sequence[int], axis: int = 0) -> list[Operand]:
    return [_slice(x, axis, start, end) for start, end in pairwise(accumulate([0, *sizes]))]


def _strides(x: Operand) -> list[int]:
    return [math.prod(x.dims[axis + 1 :]) for axis in range(len(x.dims))]


def _as_strided(
    x: Operand, shape: Sequence[int], strides: Sequence[int], start: int | None = None
) -> Operand:
    return call(ops.tensor_strided, x, new_shape=tuple(shape), strides=tuple(strides), start=start or 0)


@along_axes
def _unfold(x: Operand, axis: int, width: int, step: int) -> Operand:
    axis, strides = axis % len(x.dims), _strides(x)
    shape = replaced(x.dims, axis, (x.dims[axis] - width) // step + 1)
    return _as_strided(x, (*shape, width), (*replaced(strides, axis, strides[axis] * step), strides[axis]))


def _diagonal(x: Operand, offset: int = 0, row: int = 0, column: int = 1) -> Operand:
    strides, top, left = _strides(x), max(-offset, 0), max(offset, 0)
    others = [k for k in range(len(x.dims)) if k not in as_axes((row, column), len(x.dims))]
    length = max(min(x.dims[row] - top, x.dims[column] - left), 0)
    return _as_strided(
        x,
        [*(x.dims[k] for k in others), length],
        [*(strides[k] for k in others), strides[row] + strides[column]],
        top * strides[row] + left * strides[column],
    )


def _scatter_into(view: Operator, x: Operand, part: Operand, *settings: Any) -> Operand:
    """`x`, with `part` in place of the elements that a view of it shows."""
    places = view(pm.reshape(_arange(0, math.prod(x.dims)), x.dims), *settings)
    return pm.reshape(call(ops.tensor_index_put, call(ops.batch_flatten, x), [places], part), x.dims)


def _pad(mode: str, x: Operand, counts: Sequence[int], value: float = 0) -> Operand:
    counts = [*counts, *[0] * (2 * len(x.dims) - len(counts))]
    return call(ops.tensor_pad, x, pad_start=counts[-2::-2], pad_end=counts[::-2], mode=mode, value=value)


def _repeat(x: Operand, counts: Sequence[int]) -> Operand:
    return call(ops.tensor_tile, pm.reshape(x, (1,) * (len(counts) - len(x.dims)) + x.dims), repeats=counts)


def _positions(keys: Sequence[Operand]) -> Sequence[Operand]:
    if any(key is not None and key.dtype.kind == "b" for key in keys):
        raise UnsupportedError("indexing by a mask gives a shape that depends on the data")
    return keys


def _index_put(x: Operand, keys: Sequence[Operand], values: Operand, accumulate: bool = False) -> Operand:
    *kept, key = keys
    if key.dtype.kind == "b" and all(subscript is None for subscript in kept) and math.prod(values.dims) == 1:
        mask = pm.reshape(key, key.dims + (1,) * (len(x.dims) - len(kept) - len(key.dims)))
        value = pm.reshape(values, ())
        return pm.where(mask, x + value if accumulate else value, x)
    return call(ops.tensor_index_put, x, _positions(keys), values, combine="add" if accumulate else None)


@along_axes
def _scatter(combine: str | None, x: Operand, axis: int, positions: Operand, values: Operand) -> Operand:
    values = values if isinstance(values, pm.Node) else _filled(positions.dims, values)
    return call(ops.tensor_scatter_elements, x, positions, values, axis=axis, combine=combine)


def _scatter_reduce(
    x: Operand, axis: int, positions: Operand, values: Operand, reduce: str, include_self: bool = True
) -> Operand:
    if (combine := _COMBINATIONS.get(reduce)) is None:
        raise UnsupportedError(f"pmlang has no scatter with the reduction '{reduce}'")
    if not include_self:
        x = _scatter(None, x, axis, positions, identity(combine, x.dtype))
    return _scatter(combine, x, axis, positions, values)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("alias", "clone", "lift_fresh_copy", "_to_copy", "convert_element_type"), _same),
    **dict.fromkeys(("empty", "empty_permuted", "empty_strided", "_efficientzerotensor"), _zeros),
    "full": _filled,
    "full_like": lambda x, value, **_: _filled(x.dims, value),
    "new_empty_strided": lambda x, shape, strides, **_: _zeros(shape),
    "scalar_tensor": partial(_filled, ()),
    "copy": lambda x, source, non_blocking=False: _filled(x.dims, source),
    "arange": _arange,
    "view": pm.reshape,
    "permute": pm.transpose,
    "expand": lambda x, sizes, implicit=False: _filled([1 if size == -1 else size for size in sizes], x),
    "squeeze": _squeeze,
    "unsqueeze": pm.unsqueeze,
    "flip": along_axes(pm.flip),
    "repeat": _repeat,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "select": lambda x, axis, at: pm.squeeze(_slice(x, axis, at, at + 1 or None), axis),
    "split_with_sizes": _split,
    "as_strided": _as_strided,
    "as_strided_scatter": partial(_scatter_into, _as_strided),
    "unfold": _unfold,
    "diagonal": _diagonal,
    "diagonal_scatter": partial(_scatter_into, _diagonal),
    "constant_pad_nd": partial(_pad, "constant"),
    **{f"replication_pad{rank}d_backward": backward_of(partial(_pad, "edge")) for rank in (1, 2, 3)},
    "embedding": lambda table, ids, *_: call(ops.tensor_gather, table, ids),
    "index_select": along_axes(lambda x, axis, ids: call(ops.tensor_gather, x, ids, axis=axis)),
    "gather": along_axes(lambda x, axis, ids, **_: call(ops.tensor_gather_elements, x, ids, axis=axis)),
    "scatter": partial(_scatter, None),
    "scatter_add": partial(_scatter, "add"),
    "scatter_reduce": _scatter_reduce,
    "index": lambda x, keys: call(ops.tensor_index, x, _positions(keys)),
    "index_put": _index_put,
}
