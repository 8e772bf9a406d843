"""Operators that move elements, by sizes and settings alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_axis, broadcast_shape, checked_size, element_count, same_size
from pmlang.lang.template import give_shape
from pmlang.ops.defining import (
    Operand,
    all_of,
    as_tuple,
    assign,
    dims_of,
    greatest,
    guarded,
    is_number,
    replaced,
    require_rank,
    result_indices,
    scaled,
    shifted,
    template,
)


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
    "edge": lambda position, size: pm.clip(0, size - 1, position),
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
    if mode != "constant" and mode not in _BORDERS:
        raise GraphError(f"a pad's mode is constant, edge, reflect or wrap, not {mode!r}", user_source())
    with unlisted():
        shape = pm.pad(data, pad_start, pad_end).dims
    at, origin, conditions = result_indices(out, shape), [], []
    for k, size, before, after in zip(
        at, data.dims, as_tuple(pad_start), as_tuple(pad_start if pad_end is None else pad_end)
    ):
        if is_number(before, 0) and is_number(after, 0):
            origin.append(k)
        elif mode == "constant":
            origin.append(k - before)
            conditions += [origin[-1] >= 0, origin[-1] < size]
        else:
            skipped = greatest(-before, 0)
            kept = size - skipped - greatest(-after, 0)
            origin.append(shifted(_BORDERS[mode](k - greatest(before, 0), kept), skipped))
    out[at] = guarded(all_of(conditions), data[origin], value)


@template
def tensor_slice(
    data: Operand, out: Operand, starts: Sequence[Size], counts: Sequence[Size], steps: Any = None
) -> None:
    """Along each axis, `counts` elements from `starts`, `steps` apart."""
    for setting in (starts, counts, steps or counts):
        same_size(len(setting), len(data.dims), "the length of a slice's settings and the number of axes")
    at = result_indices(out, counts)
    out[at] = data[
        [shifted(scaled(k, step), start) for k, start, step in zip(at, starts, steps or [1] * len(at))]
    ]


@template
def tensor_expand(data: Operand, out: Operand, new_shape: Any) -> None:
    """An array or a number, broadcast against a shape."""
    give_shape(out, broadcast_shape(dims_of(data), as_tuple(new_shape)))
    out.write(data)


@template
def tensor_tile(data: Operand, out: Operand, repeats: Any) -> None:
    """Repeated along each axis."""
    repeats = as_tuple(repeats)
    same_size(len(repeats), len(data.dims), "the number of repeats and the number of axes")
    with unlisted():
        shape = [scaled(size, count) for size, count in zip(data.dims, repeats)]
    at = result_indices(out, shape)
    out[at] = data[
        [
            k if is_number(count, 1) else k % greatest(size, 1)
            for k, size, count in zip(at, data.dims, repeats)
        ]
    ]


# Longer lists are joined by writing each part to its place, which keeps expressions shallow.
_MOST_SELECTED_PARTS = 8


@template
def concat(*operands: Operand, axis: int = 0) -> None:
    """Joins every operand but the last, which receives the result, along `axis`."""
    *parts, out = operands
    rank = reduce(
        lambda a, b: same_size(a, b, "the numbers of axes of joined arrays"), (len(x.dims) for x in parts)
    )
    axis = as_axis(axis, rank)
    with unlisted():
        ends = list(accumulate(x.dims[axis] for x in parts))
    shape = [
        ends[-1]
        if k == axis
        else reduce(lambda a, b: same_size(a, b, f"the joined arrays' sizes on axis {k}"), sizes)
        for k, sizes in enumerate(zip(*(x.dims for x in parts)))
    ]
    at = result_indices(out, shape)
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
    with unlisted():
        count = checked_size(count, count >= 0, "a range can't have a negative length")
    (k,) = result_indices(out, (count,))
    out[k] = shifted(scaled(pm.cast(dtype, k), step), start)
