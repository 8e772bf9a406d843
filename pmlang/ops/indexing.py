"""Operators whose subscripts come from data. A position may count from the end of its axis."""

from __future__ import annotations

from collections.abc import Sequence

from pmlang import lang as pm
from pmlang.errors import ShapeError
from pmlang.lang.node import Shape, Size
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_axis, broadcast_shape, checked_size, same_size
from pmlang.lang.template import give_shape
from pmlang.ops.checks import at_least, known_size, one_of, require_rank, same_shape
from pmlang.ops.defining import (
    Operand,
    as_node,
    assign,
    broadcast_at,
    extents_of,
    replaced,
    result_indices,
    template,
)


def _from_start(position: Operand, size: Size) -> Operand:
    return pm.where(position < 0, position + size, position)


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
    """The number of subscripts in each entry of `positions`."""
    dims = require_rank(positions, at_least(batch_axes, 0, "batch_axes") + 1, None, "(..., coordinates)")
    depth = known_size(dims[-1], "the number of coordinates")
    return checked_size(depth, batch_axes + depth <= len(data.dims), f"'{data.name}' has too few axes")


def _coordinates(positions: Operand, at: Sequence[pm.index], sizes: Sequence[Size]) -> list[Operand]:
    return [_from_start(pm.var_index(positions, [*at, k]), size) for k, size in enumerate(sizes)]


@template
def tensor_gather_nd(data: Operand, positions: Operand, out: Operand, batch_axes: int = 0) -> None:
    """The last axis of `positions` holds subscripts for the axes of `data` that follow the batch axes."""
    end, listed = batch_axes + _depth(data, positions, batch_axes), len(positions.dims) - 1
    what = f"the batch sizes of '{data.name}' and of '{positions.name}'"
    batch = [same_size(a, b, what) for a, b in zip(data.dims[:batch_axes], positions.dims)]
    at = result_indices(out, (*batch, *positions.dims[batch_axes:-1], *data.dims[end:]))
    picked = _coordinates(positions, at[:listed], data.dims[batch_axes:end])
    out[at] = data[at[:batch_axes], picked, at[listed:]]


def _combination(combine: str | None) -> str | None:
    return None if combine is None else one_of(combine, ("add", "mul", "max", "min"), "a scatter's combine")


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
    at = pm.indices(*same_shape(updates, positions.dims, f"'{positions.name}'"))
    pm.write(updates[at], _along(data, positions, at, axis), out, _combination(combine))


@template
def tensor_scatter_nd(
    data: Operand, positions: Operand, updates: Operand, out: Operand, combine: str | None = None
) -> None:
    """`data`, with `updates` written where `tensor_gather_nd` reads, or combined with it."""
    depth = _depth(data, positions, 0)
    assign(out, data)
    *entries, _ = positions.dims
    at = pm.indices(*same_shape(updates, (*entries, *data.dims[depth:]), "the part that is written"))
    picked = _coordinates(positions, at[: len(entries)], data.dims[:depth])
    pm.write(updates[at], [picked, at[len(entries) :]], out, _combination(combine))


def _addressed(data: Operand, keys: Sequence[Operand]) -> tuple[tuple[pm.index, ...], list[Operand]]:
    """The indices of data[keys], and the subscripts of `data` that they stand for."""
    arrays = {axis: as_node(key) for axis, key in enumerate(keys) if key is not None}
    if not arrays or len(keys) > len(data.dims):
        message = f"'{data.name}' takes up to {len(data.dims)} keys, of which at least one is an array"
        raise ShapeError(message, user_source())
    shape = broadcast_shape(*(key.dims for key in arrays.values()))
    picks, own = pm.indices(*shape), pm.indices(*data.dims)
    subscripts: list[Operand] = list(own)
    for axis, key in arrays.items():
        subscripts[axis] = _from_start(broadcast_at(key, picks, shape), data.dims[axis])
    kept = [position for axis, position in enumerate(own) if axis not in arrays]
    are_adjacent = max(arrays) - min(arrays) < len(arrays)
    place = min(arrays) if are_adjacent else 0
    return (*kept[:place], *picks, *kept[place:]), subscripts


@template
def tensor_index(data: Operand, keys: Sequence[Operand], out: Operand) -> None:
    """NumPy's data[keys], where each key is an array of positions, or None to keep its axis."""
    at, subscripts = _addressed(data, keys)
    give_shape(out, extents_of(at))
    out[at] = data[subscripts]


@template
def tensor_index_put(
    data: Operand, keys: Sequence[Operand], updates: Operand, out: Operand, combine: str | None = None
) -> None:
    """`data`, with `updates`, which broadcasts, written where `tensor_index` reads, or combined with it."""
    at, subscripts = _addressed(data, keys)
    assign(out, data)
    pm.write(broadcast_at(updates, at, extents_of(at)), subscripts, out, _combination(combine))


def _with_samples(shape: Shape, axis: int, vector: Operand | None) -> Shape:
    """A shape, along one axis of which `vector` must hold one value for each sample unless it is None."""
    return (
        shape if vector is None else replaced(shape, axis, *same_shape(vector, (shape[axis],), "the batch"))
    )


@template
def cache_update(
    cache: Operand,
    update: Operand,
    starts: Operand | None,
    out: Operand,
    axis: int = -2,
    circular: bool = False,
) -> None:
    """`cache`, with `update` written along `axis` from each sample's start. `starts` may be None."""
    assign(out, cache)
    axis = as_axis(axis, len(cache.dims))
    shape = same_shape(update, replaced(cache.dims, axis, *update.dims[axis:][:1]), f"'{cache.name}'")
    at = pm.indices(*_with_samples(shape, 0, starts))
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
    batch_axis, time_axis = (as_axis(axis, len(data.dims)) for axis in (batch_axis, time_axis))
    if batch_axis == time_axis:
        raise ShapeError(f"batch_axis and time_axis are both {time_axis}", user_source())
    at = result_indices(out, _with_samples(data.dims, batch_axis, lengths))
    t, length = at[time_axis], lengths[at[batch_axis]]
    out[at] = data[replaced(at, time_axis, pm.where(t < length, length - 1 - t, t))]
