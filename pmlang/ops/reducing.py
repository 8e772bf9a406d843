"""Reductions and scans along axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.element_types import cast_like, widened
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_axis, element_count
from pmlang.ops.defining import (
    Operand,
    as_axes,
    declared_dtype,
    extents_of,
    reduced_place,
    replaced,
    result_indices,
    template,
)
from pmlang.ops.symbolic import is_number

Fold = Callable[[list[pm.index], Operand], Operand]


def mean_over(along: Sequence[pm.index], value: Operand) -> Operand:
    total = pm.sum(along, widened(value))
    return cast_like(total / element_count(extents_of(along)), value)


def p_norm(along: Sequence[pm.index], value: Operand, p: float) -> Operand:
    """The norm in a wide type, so that no power overflows. At zero, its gradient is zero."""
    if not p > 0:
        raise GraphError(f"the p of a norm must be positive, not {p!r}", user_source())
    value = widened(value)
    if is_number(p, math.inf):
        return pm.max(along, pm.abs(value))
    total = pm.sum(along, pm.square(value) if is_number(p, 2) else pm.abs(value) ** p)
    return pm.where(total > 0, pm.sqrt(total) if is_number(p, 2) else total ** (1 / p), total)


def log_of_sum(along: list[pm.index], shares: Operand) -> Operand:
    """log(sum(shares)), where the largest is 1. The ones are summed apart, or they would swamp the rest."""
    ones = pm.floor(pm.minimum(shares, 1))
    return pm.log1p(pm.sum(along, shares - ones) + (pm.sum(along, ones) - 1))


def _reduce(fold: Fold, data: Operand, out: Operand, axes: Any, keepdims: bool) -> None:
    at, reduced = pm.indices(*data.dims), as_axes(axes, len(data.dims))
    place = reduced_place(out, at, reduced, keepdims)
    out[place] = fold([at[k] for k in reduced], data[at]) if reduced else data[at]


@template
def reduce_sum(data: Operand, out: Operand, axes: Any = (0,), keepdims: bool = True) -> None:
    """The sum over `axes`; None means all of them."""
    _reduce(pm.sum, data, out, axes, keepdims)


@template
def reduce_prod(data: Operand, out: Operand, axes: Any = (0,), keepdims: bool = True) -> None:
    """The product over `axes`."""
    _reduce(pm.prod, data, out, axes, keepdims)


@template
def reduce_min(data: Operand, out: Operand, axes: Any = (0,), keepdims: bool = True) -> None:
    """The least value over `axes`."""
    _reduce(pm.min, data, out, axes, keepdims)


@template
def reduce_max(data: Operand, out: Operand, axes: Any = (0,), keepdims: bool = True) -> None:
    """The greatest value over `axes`."""
    _reduce(pm.max, data, out, axes, keepdims)


@template
def reduce_mean(data: Operand, out: Operand, axes: Any = (0,), keepdims: bool = True) -> None:
    """The mean over `axes`."""
    _reduce(mean_over, data, out, axes, keepdims)


def _log_sum_exp(along: list[pm.index], value: Operand) -> Operand:
    wide = widened(value)
    peak = pm.max(along, wide)
    shift = pm.where(pm.abs(peak) < math.inf, peak, 0)
    return cast_like(log_of_sum(along, pm.exp(wide - shift)) + shift, value)


@template
def reduce_log_sum_exp(data: Operand, out: Operand, axes: Any = (0,), keepdims: bool = True) -> None:
    """log(sum(exp(x))) over `axes`, without overflow."""
    _reduce(_log_sum_exp, data, out, axes, keepdims)


def _search(find: Fold, data: Operand, out: Operand, axis: int, keepdims: bool, last: bool) -> None:
    if last:
        end = data.dims[as_axis(axis, len(data.dims))] - 1
        _reduce(lambda along, value: end - find(along, value), pm.flip(data, axis), out, axis, keepdims)
    else:
        _reduce(find, data, out, axis, keepdims)


@template
def reduce_argmax(
    data: Operand, out: Operand, axis: int = 0, keepdims: bool = True, last: bool = False
) -> None:
    """The position of the first greatest value along `axis`, or of the last."""
    _search(pm.argmax, data, out, axis, keepdims, last)


@template
def reduce_argmin(
    data: Operand, out: Operand, axis: int = 0, keepdims: bool = True, last: bool = False
) -> None:
    """The position of the first least value along `axis`, or of the last."""
    _search(pm.argmin, data, out, axis, keepdims, last)


def _scan(fold: Fold, data: Operand, out: Operand, axis: int, exclusive: bool, reverse: bool) -> None:
    combine, neutral = (operator.add, 0) if fold is pm.sum else (operator.mul, 1)
    at = result_indices(out, data.dims)
    axis = as_axis(axis, len(at))
    i, length = at[axis], data.dims[axis]

    def earlier(values: Operand, distance: Operand) -> Operand:
        place = i + distance if reverse else i - distance
        return pm.where(place < length if reverse else place >= 0, values[replaced(at, axis, place)], neutral)

    if isinstance(length, pm.Node):  # the number of stages can't depend on a size that isn't known yet
        (k,) = pm.indices(length, names="k")
        out[at] = fold([k], earlier(data, k + 1 if exclusive else k))
        return
    first = earlier(data, 1) if exclusive else data[at]
    out[at] = first if declared_dtype(out) else fold([], first)  # integers widen, as in any sum
    for stage in range(max(length - 1, 0).bit_length()):
        out[at] = combine(out[at], earlier(out, 2**stage))


@template
def cumulative_sum(
    data: Operand, out: Operand, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> None:
    """Running sums along `axis`. With `exclusive`, each leaves out its own element."""
    _scan(pm.sum, data, out, axis, exclusive, reverse)


@template
def cumulative_prod(
    data: Operand, out: Operand, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> None:
    """Running products along `axis`."""
    _scan(pm.prod, data, out, axis, exclusive, reverse)
