"""Operators that move elements, by sizes and settings alone."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.node import Shape, Size
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_axis, as_sizes, broadcast_shape, element_count, same_size
from pmlang.lang.template import give_shape
from pmlang.ops.defining import (
    Operand,
    assign,
    at_least,
    dims_of,
    one_of,
    replaced,
    require_rank,
    result_indices,
    template,
)
from pmlang.ops.symbolic import all_of, greatest, guarded, is_number, scaled, shifted


@template
def tensor_copy(data: Operand, out: Operand) -> None:
    """The same values under another name."""
    assign(out, data)


@template
def batch_flatten(data: Operand, out: Operand) -> None:
    """Every axis, the batch included, joined into one."""
    assign(out, pm.reshape(data, (element_count(data.dims),)))


@template
def coarse_flatten(data: Operand, out: Operand, axis: int = 1) -> None:
    """Two axes: those before `axis`, and the rest."""
    assign(out, pm.flatten(data, axis))


@template
def tensor_transpose(data: Operand, out: Operand, perm: Any = None) -> None:
    """Axis k of the result is axis `perm[k]` of `data`. By default the axes are reversed."""
    assign(out, pm.transpose(data, perm))


@template
def tensor_reshape(data: Operand, out: Operand, new_shape: Any) -> None:
    """The same elements in another shape, in which one size may be -1."""
    assign(out, pm.reshape(data, new_shape))


@template
def tensor_flip(data: Operand, out: Operand, axis: Any) -> None:
    """Reversed along one axis or several."""
    assign(out, pm.flip(data, axis))


def _reflected(position: Operand, size: Size) -> Operand:
    period = greatest(2 * size - 2, 1)
    folded = position % period
    return pm.minimum(folded, period - folded)


_BORDERS = {
    "reflect": _reflected,
    "wrap": lambda position, size: position % size,
}


@template
def tensor_pad(
    data: Operand,
    out: Operand,
    pad_start: Any,
    pad_end: Any = None,
    mode: str = "constant",
    value: Operand = 0,
) -> None:
    """Extends each axis with `value`, or by the mode "edge", "reflect" or "wrap". Negative counts crop."""
    one_of(mode, ("constant", "edge", *_BORDERS), "a pad's mode")
    with unlisted():
        shape = pm.pad(data, pad_start, pad_end).dims
    at, conditions = result_indices(out, shape), []
    origin: list[Operand] = []
    starts, ends = as_sizes(pad_start), as_sizes(pad_start if pad_end is None else pad_end)
    for k, size, before, after in zip(at, data.dims, starts, ends):
        if is_number(before, 0) and is_number(after, 0):
            origin.append(k)
        elif mode == "constant":
            origin.append(k - before)
            conditions += [origin[-1] >= 0, origin[-1] < size]
        elif mode == "edge":
            origin.append(pm.clip(0, size - 1, k - before))
        else:  # what is cropped isn't mirrored or repeated
            skipped = greatest(-before, 0)
            kept = size - skipped - greatest(-after, 0)
            origin.append(shifted(_BORDERS[mode](k - greatest(before, 0), kept), skipped))
    fill = False if type(value) is int and value == 0 else value  # which keeps booleans boolean
    out[at] = guarded(all_of(conditions), data[origin], fill)


def _slice_subscripts(data: Operand, at: Sequence[pm.index], starts: Any, steps: Any) -> list[Operand]:
    starts, steps = as_sizes(starts), (1,) * len(at) if steps is None else as_sizes(steps)
    for setting in (starts, at, steps):
        same_size(len(setting), len(data.dims), "the length of a slice's settings and the number of axes")
    return [shifted(scaled(k, step), start) for k, start, step in zip(at, starts, steps)]


@template
def tensor_slice(
    data: Operand, out: Operand, starts: Sequence[Size], counts: Sequence[Size], steps: Any = None
) -> None:
    """Along each axis, `counts` elements from `starts`, `steps` apart."""
    at = result_indices(out, as_sizes(counts))
    out[at] = data[_slice_subscripts(data, at, starts, steps)]


@template
def tensor_slice_put(
    data: Operand, part: Operand, out: Operand, starts: Sequence[Size], steps: Any = None
) -> None:
    """`data`, with `part` written where `tensor_slice` reads."""
    assign(out, data)
    at = pm.indices(*part.dims)
    out[_slice_subscripts(data, at, starts, steps)] = part[at]


@template
def tensor_strided(
    data: Operand, out: Operand, new_shape: Any, strides: Sequence[Size], start: Size = 0
) -> None:
    """Element (i, j, ...) is the one at start + i * strides[0] + j * strides[1] + ... in the flat `data`."""
    at, strides = result_indices(out, as_sizes(new_shape)), as_sizes(strides)
    same_size(len(strides), len(at), "the number of strides and the number of axes")
    flat = pm.reshape(data, (element_count(data.dims),))
    out[at] = pm.var_index(flat, [sum(map(scaled, at, strides), start)])


@template
def tensor_expand(data: Operand, out: Operand, new_shape: Any) -> None:
    """An array or a number, broadcast against a shape."""
    give_shape(out, broadcast_shape(dims_of(data), as_sizes(new_shape)))
    out[()] = data


@template
def tensor_tile(data: Operand, out: Operand, repeats: Any) -> None:
    """Repeated along each axis."""
    repeats = as_sizes(repeats)
    same_size(len(repeats), len(data.dims), "the number of repeats and the number of axes")
    with unlisted():
        shape = [scaled(size, count) for size, count in zip(data.dims, repeats)]
    at = result_indices(out, shape)
    axes = zip(at, data.dims, repeats)
    out[at] = data[[k if is_number(count, 1) else k % greatest(size, 1) for k, size, count in axes]]


# Longer lists are joined by writing each part to its place, which keeps expressions shallow.
_MOST_SELECTED_PARTS = 8


def _common_sizes(parts: Sequence[Operand], axis: int) -> Shape:
    """The first part's shape, which the others must have on every axis but one."""
    shape = parts[0].dims
    for x in parts[1:]:
        same_size(len(shape), len(dims_of(x)), "the numbers of axes of joined arrays")
        shape = tuple(
            a if k == axis else same_size(a, b, f"the joined arrays' sizes on axis {k}")
            for k, (a, b) in enumerate(zip(shape, x.dims))
        )
    return shape


@template
def concat(*operands: Operand, axis: int = 0) -> None:
    """Joins every operand but the last, which receives the result, along `axis`."""
    if len(operands) < 2:
        raise GraphError("concat takes at least one array, and then its result", user_source())
    *parts, out = operands
    axis = as_axis(axis, len(dims_of(parts[0])))
    shape = _common_sizes(parts, axis)
    with unlisted():
        ends = list(accumulate(x.dims[axis] for x in parts))
    at = result_indices(out, replaced(shape, axis, ends[-1]))
    placed = [
        (x, start, end) for x, start, end in zip(parts, [0, *ends], ends) if not is_number(x.dims[axis], 0)
    ]
    if len(placed) > _MOST_SELECTED_PARTS:
        for x, start, _ in placed:
            (k,) = pm.indices(x.dims[axis])
            out[replaced(at, axis, k + start)] = x[replaced(at, axis, k)]
        return
    value = None
    for x, start, end in reversed(placed or [(parts[0], 0, 0)]):
        part = x[replaced(at, axis, at[axis] if is_number(start, 0) else at[axis] - start)]
        value = part if value is None else pm.where(at[axis] < end, part, value)
    out[at] = value


@template
def triangle(data: Operand, out: Operand, upper: bool = True, diagonal: Operand = 0) -> None:
    """The upper or lower triangle of the last two axes, from the given diagonal. The rest is zero."""
    at = result_indices(out, require_rank(data, 2, None, "(..., rows, columns)"))
    offset = at[-1] - at[-2]
    out[at] = pm.where(offset >= diagonal if upper else offset <= diagonal, data[at], False)


@template
def arange(out: Operand, start: Operand, step: Operand, count: Size, dtype: Any = "int64") -> None:
    """start, start + step, and so on: `count` values."""
    (k,) = result_indices(out, (at_least(count, 0, "the length of a range"),))
    out[k] = shifted(scaled(pm.cast(dtype, k), step), start)


@template
def tensor_of(out: Operand, values: Any) -> None:
    """A scalar or a vector, made of numbers and sizes."""
    if not isinstance(values, tuple | list):
        assign(out, values)
        return
    result_indices(out, (len(values),))
    for position, value in enumerate(values):
        out[position] = value
