"""Operators whose results have a size that depends on the data. A host step chooses the positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.ir.dtypes import Array
from pmlang.lang.host_steps import host_step, step
from pmlang.lang.masks import Columns, column_of, found, masked, nonzero_places
from pmlang.lang.sizes import as_axis, element_count, same_size
from pmlang.lang.variables import as_dtype
from pmlang.ops.checks import axis_sizes, same_shape
from pmlang.ops.defining import Operand, assign, replaced, result_indices, template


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


def _along(data: Operand, axis: int | None) -> tuple[Operand, int]:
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
    data, axis = _along(data, axis)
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
    data, axis = _along(data, axis)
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
