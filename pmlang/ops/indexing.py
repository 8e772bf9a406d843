"""Operators whose subscripts come from data. A position may count from the end of its axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pmlang import lang as pm
from pmlang.errors import UnsupportedError
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_axis, checked_size, same_size
from pmlang.ops.defining import Operand, assign, replaced, require_rank, result_indices, template


def _from_start(position: Operand, size: Size) -> Operand:
    return pm.where(position < 0, position + size, position)


def known_size(size: Size, what: str) -> int:
    """A size that decides how many statements there are, and so can't wait until the graph is called."""
    if isinstance(size, pm.Node):
        raise SizeNeededError(f"{what} must be a number, but is the size '{size.name}'", user_source())
    return size


class SizeNeededError(UnsupportedError):
    """A symbolic size where only a number will do."""


@template
def tensor_gather(data: Operand, positions: Operand, out: Operand, axis: int = 0) -> None:
    """`np.take`: the axis is replaced by the axes of `positions`. With axis 0, an embedding."""
    assign(out, pm.gather(data, positions, axis))


def _along(data: Operand, positions: Operand, at: Sequence[pm.index], axis: int) -> tuple[Operand, ...]:
    same_size(len(data.dims), len(at), f"the numbers of axes of '{data.name}' and '{positions.name}'")
    axis = as_axis(axis, len(at))
    return replaced(at, axis, _from_start(positions[at], data.dims[axis]))


@template
def tensor_gather_elements(data: Operand, positions: Operand, out: Operand, axis: int = 0) -> None:
    """out[i, j] = data[positions[i, j], j] for axis 0, and likewise for others."""
    at = result_indices(out, positions.dims)
    out[at] = data[_along(data, positions, at, axis)]


def _depth(data: Operand, positions: Operand, batch_axes: int) -> int:
    depth = known_size(
        require_rank(positions, 1, None, "(..., coordinates)")[-1], "the number of coordinates"
    )
    return checked_size(depth, batch_axes + depth <= len(data.dims), f"'{data.name}' has too few axes")


def _coordinates(positions: Operand, at: Sequence[pm.index], sizes: Sequence[Size]) -> list[Operand]:
    return [_from_start(pm.var_index(positions, [*at, k]), size) for k, size in enumerate(sizes)]


@template
def tensor_gather_nd(data: Operand, positions: Operand, out: Operand, batch_axes: int = 0) -> None:
    """The last axis of `positions` holds subscripts for the axes of `data` that follow the batch axes."""
    end, listed = batch_axes + _depth(data, positions, batch_axes), len(positions.dims) - 1
    at = result_indices(out, (*positions.dims[:-1], *data.dims[end:]))
    out[at] = data[
        at[:batch_axes], _coordinates(positions, at[:listed], data.dims[batch_axes:end]), at[listed:]
    ]


@template
def tensor_scatter_elements(
    data: Operand,
    positions: Operand,
    updates: Operand,
    out: Operand,
    axis: int = 0,
    combine: str | None = None,
) -> None:
    """`data`, with `updates` put where `tensor_gather_elements` reads. `combine` is add, mul, max or min."""
    assign(out, data)
    at = pm.indices(*positions.dims)
    pm.write(updates[at], _along(data, positions, at, axis), out, combine)


@template
def tensor_scatter_nd(
    data: Operand, positions: Operand, updates: Operand, out: Operand, combine: str | None = None
) -> None:
    """`data`, with `updates` written where `tensor_gather_nd` reads, or combined with it."""
    depth = _depth(data, positions, 0)
    assign(out, data)
    listed, rest = pm.indices(*positions.dims[:-1]), pm.indices(*data.dims[depth:])
    pm.write(updates[listed, rest], [_coordinates(positions, listed, data.dims[:depth]), rest], out, combine)


@template
def cache_update(
    cache: Operand, update: Operand, starts: Operand, out: Operand, axis: int = -2, circular: bool = False
) -> None:
    """`cache`, with `update` written along `axis` from each sample's start. `starts` may be None."""
    assign(out, cache)
    at = pm.indices(*update.dims)
    axis = as_axis(axis, len(at))
    place = at[axis] if starts is None else at[axis] + starts[at[0]]
    out[replaced(at, axis, place % cache.dims[axis] if circular else place)] = update[at]


@template
def one_hot(
    positions: Operand, out: Operand, depth: Size, axis: int = -1, off: Operand = 0.0, on: Operand = 1.0
) -> None:
    """A new axis of `depth` values, which are `on` at each position and `off` elsewhere."""
    axis = as_axis(axis, len(positions.dims) + 1)
    at = result_indices(out, (*positions.dims[:axis], depth, *positions.dims[axis:]))
    out[at] = pm.where(pm.equal(_from_start(positions[replaced(at, axis)], depth), at[axis]), on, off)


@template
def reverse_sequences(
    data: Operand, lengths: Operand, out: Operand, batch_axis: int = 1, time_axis: int = 0
) -> None:
    """Reverses the first `lengths[b]` steps of each sample b."""
    at = result_indices(out, data.dims)
    t, length = at[time_axis], lengths[at[batch_axis]]
    out[at] = data[replaced(at, time_axis, pm.where(t < length, length - 1 - t, t))]


@template
def top_k(
    data: Operand, values: Operand, positions: Operand, k: Size, axis: int = -1, largest: bool = True
) -> None:
    """The k largest or smallest values along `axis`, in order. Ties go to the first, and NaN is largest."""
    axis = as_axis(axis, len(data.dims))
    length = known_size(data.dims[axis], "the length of a sorted axis")
    with unlisted():
        k = checked_size(k, k <= length, f"k is more than the {length} values on the axis")
    stages = max(length - 1, 0).bit_length()
    at = pm.indices(*replaced(data.dims, axis, 2**stages))
    i = at[axis]
    key, origin = (pm.temp(name, shape=[each.extent for each in at]) for name in ("key", "origin"))
    key[at], origin[at] = pm.where(i < length, data[at], False), pm.cast("int32", i)
    # A bitonic sorting network. The elements added to reach a power of two lose to all others.
    for block in (2 << stage for stage in range(stages)):
        for gap in (block >> shift for shift in range(1, block.bit_length())):
            is_upper = i // gap % 2
            other = replaced(at, axis, i // (2 * gap) * (2 * gap) + (1 - is_upper) * gap + i % gap)
            high, low = (key[at], key[other]) if largest else (key[other], key[at])
            is_tie = pm.equal(high, low) | (pm.isnan(high) & pm.isnan(low))
            is_tie = is_tie | (origin[at] >= length) | (origin[other] >= length)
            leads = pm.where(is_tie, origin[at] < origin[other], (high > low) | pm.isnan(high))
            stays = pm.equal(leads, (is_upper + i // block) % 2 < 1)
            key[at], origin[at] = (
                pm.where(stays, key[at], key[other]),
                pm.where(stays, origin[at], origin[other]),
            )
    for out, source in ((values, key), (positions, origin)):
        kept = result_indices(out, replaced(data.dims, axis, k))
        out[kept] = source[kept]


@template
def tensor_of(out: Operand, values: Any) -> None:
    """A scalar or a vector, made of numbers and sizes."""
    if not isinstance(values, tuple | list):
        assign(out, values)
        return
    result_indices(out, (len(values),))
    for position, value in enumerate(values):
        out[position] = value
