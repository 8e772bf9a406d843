"""Operators whose subscripts come from data: gathers, scatters and selections.

A position may count from the end of its axis. Where data decides a result's size, a host step chooses the
positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import ShapeError
from pmlang.ir.dtypes import Array
from pmlang.lang.host import Columns, column_of, found, host_step, masked, nonzero_places, step
from pmlang.lang.node import Shape, Size
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_axis, broadcast_shape, checked_size, element_count, same_size
from pmlang.lang.template import give_shape
from pmlang.lang.variables import as_dtype
from pmlang.ops.defining import (
    Operand,
    as_node,
    assign,
    at_least,
    axis_sizes,
    broadcast_at,
    extents_of,
    known_size,
    one_of,
    replaced,
    require_rank,
    result_indices,
    same_shape,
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
    picks, whole = pm.indices(*shape), pm.indices(*data.dims)
    subscripts: list[Operand] = list(whole)
    for axis, key in arrays.items():
        subscripts[axis] = _from_start(broadcast_at(key, picks, shape), data.dims[axis])
    kept = [position for axis, position in enumerate(whole) if axis not in arrays]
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
    if vector is None:
        return shape
    return replaced(shape, axis, *same_shape(vector, (shape[axis],), "the batch"))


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


@step
def as_count(value: Any, position: int = 0) -> int:
    """One element of an array, to serve as a size."""
    return int(np.ravel(value)[position])


def _side_by_side(out: Operand, columns: list[host_step], axis: int) -> None:
    """Write vectors to a matrix, in which `axis` says which vector it is."""
    (k,) = pm.indices(*columns[0].dims)
    result_indices(out, (len(columns), k.extent)[:: -1 if axis else 1])
    for position, column in enumerate(columns):
        out[(position, k)[:: -1 if axis else 1]] = pm.cast("int64", column[k])


@template
def nonzero(data: Operand, out: Operand) -> None:
    """The subscripts of the elements that aren't zero, in order, with one row for each axis."""
    _side_by_side(out, found(nonzero_places, max(len(data.dims), 1), data), 0)


def _row_or_axis(data: Operand, axis: int | None) -> tuple[Operand, int]:
    """An array and one of its axes. None stands for all the elements in a row."""
    if axis is None:
        return pm.reshape(data, (element_count(data.dims),)), 0
    return data, as_axis(axis, len(data.dims))


def _take(data: Operand, positions: Operand, out: Operand, axis: int) -> None:
    at = result_indices(out, replaced(data.dims, axis, *positions.dims))
    out[at] = data[replaced(at, axis, positions[at[axis]])]


@template
def compress(data: Operand, mask: Operand, out: Operand, axis: int | None = None) -> None:
    """`np.compress`: the slices along `axis`, or else the elements, at which a vector isn't zero."""
    axis_sizes((mask, "entries"))
    data, axis = _row_or_axis(data, axis)
    _take(data, found(nonzero_places, 1, mask)[0], out, axis)


@template
def masked_select(data: Operand, mask: Operand, out: Operand) -> None:
    """NumPy's data[mask], for a mask that has the shape of the leading axes."""
    assign(out, masked(data, mask))


@step
def distinct_places(data: Array, axis: int, is_sorted: bool) -> Columns:
    """Where each distinct slice first stands, how often it occurs, and which of them each slice is."""
    _, firsts, inverse, counts = np.unique(data, True, True, True, axis if data.ndim > 1 else None)
    order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
    return firsts[order], counts[order], np.argsort(order)[inverse.ravel()]


@template
def unique(
    data: Operand,
    values: Operand,
    firsts: Operand | None = None,
    inverse: Operand | None = None,
    counts: Operand | None = None,
    axis: int | None = None,
    is_sorted: bool = True,
) -> None:
    """`np.unique`: the distinct elements, or slices along `axis`, sorted or in the order that they appear."""
    data, axis = _row_or_axis(data, axis)
    places, tallies = found(distinct_places, 2, data, axis, is_sorted)
    _take(data, places, values, axis)
    numbers = host_step(column_of, places.args[0], 2, shape=(data.dims[axis],))
    for out, column in ((firsts, places), (inverse, numbers), (counts, tallies)):
        if out is not None:
            at = result_indices(out, column.dims)
            out[at] = pm.cast("int64", column[at])


def _survivors(low: Array, high: Array, candidates: Array, most: int, overlap: Any) -> list[int]:
    """The best of the candidates, which come in order, then the best of those that it leaves, and so on."""
    areas, kept = np.prod(high - low, axis=1), list[int]()
    while len(candidates) and len(kept) < most:
        best, others = candidates[0], candidates[1:]
        sides = np.minimum(high[best], high[others]) - np.maximum(low[best], low[others])
        shared = np.prod(np.maximum(sides, 0), axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):  # boxes without an area suppress nothing
            candidates = others[~(shared / (areas[best] + areas[others] - shared) > overlap)]
        kept.append(best)
    return kept


@step
def surviving_boxes(
    boxes: Array, scores: Array, most: Any, overlap: Any, least_score: Any, centred: bool
) -> Columns:
    first, second = boxes[..., :2], boxes[..., 2:]
    first, second = (first - second / 2, first + second / 2) if centred else (first, second)
    low, high, chosen = np.minimum(first, second), np.maximum(first, second), []
    most = boxes.shape[1] if most is None else as_count(most)
    for sample, kind in np.ndindex(scores.shape[:2]):
        row = scores[sample, kind]
        good = np.arange(len(row)) if least_score is None else np.flatnonzero(row > least_score)
        ranked = good[np.argsort(-row[good], kind="stable")]
        chosen += [
            (sample, kind, box) for box in _survivors(low[sample], high[sample], ranked, most, overlap)
        ]
    return tuple(np.array(chosen, np.int64).reshape(-1, 3).T)


@template
def non_max_suppression(
    boxes: Operand,
    scores: Operand,
    out: Operand,
    most: Operand = None,
    overlap: Operand = 0.5,
    least_score: Operand = None,
    centred: bool = False,
) -> None:
    """The (sample, class, box) of each box that no better one of its class overlaps by more than `overlap`.

    A box is two opposite corners, or if `centred` its centre and its size. Each class keeps at most `most`,
    which score above `least_score`. The overlap is the intersection over the union.
    """
    samples, count, *_ = axis_sizes((boxes, "samples boxes corners"), (scores, "samples classes boxes"))
    boxes = pm.reshape(boxes, same_shape(boxes, (samples, count, 4), "a list of boxes"))
    _side_by_side(out, found(surviving_boxes, 3, boxes, scores, most, overlap, least_score, centred), 1)


@step
def reinterpreted(data: Any, source: str, to: str) -> Array:
    return np.array(data, as_dtype(source)).view(as_dtype(to))


@template
def bit_cast(data: Operand, out: Operand, source: Any = "float32", to: Any = "int32") -> None:
    """The bits of values of the type `source`, read as those of `to`. A host step keeps even a NaN's."""
    source, to = as_dtype(source), as_dtype(to)
    same_size(source.itemsize, to.itemsize, "the bytes of the two types")
    assign(out, host_step(reinterpreted, data, source.name, to.name, shape=data.dims))
