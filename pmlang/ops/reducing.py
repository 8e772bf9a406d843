"""Reductions and scans along axes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from pmlang import lang as pm
from pmlang.lang.sizes import as_axis
from pmlang.lang.template import give_shape
from pmlang.ops.activations import log_of_sum
from pmlang.ops.defining import Operand, as_axes, replaced, result_indices, template
from pmlang.ops.normalization import mean_over

Fold = Callable[[list[pm.index], Operand], Operand]


def _reduce(fold: Fold, data: Operand, out: Operand, axes: Any, keepdims: bool) -> None:
    at, reduced = pm.indices(*data.dims), as_axes(axes, len(data.dims))
    remaining = [k for k in range(len(at)) if keepdims or k not in reduced]
    give_shape(out, tuple(1 if k in reduced else data.dims[k] for k in remaining))
    value = fold([at[k] for k in reduced], data[at]) if reduced else data[at]
    out[[0 if k in reduced else at[k] for k in remaining]] = value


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
    peak = pm.max(along, value)
    shift = pm.where(pm.abs(peak) < float("inf"), peak, 0)
    return log_of_sum(along, pm.exp(value - shift)) + shift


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


def _scan(is_sum: bool, data: Operand, out: Operand, axis: int, exclusive: bool, reverse: bool) -> None:
    combine, fold, neutral = (operator.add, pm.sum, 0) if is_sum else (operator.mul, pm.prod, 1)
    at = result_indices(out, data.dims)
    axis = as_axis(axis, len(at))
    i, length = at[axis], data.dims[axis]

    def earlier(values: Operand, distance: Operand) -> Operand:
        place = i + distance if reverse else i - distance
        return pm.where(place < length if reverse else place >= 0, values[replaced(at, axis, place)], neutral)

    if isinstance(length, pm.Node):  # the number of stages can't depend on a size that isn't known yet
        (k,) = pm.indices(length, names="k")
        out[at] = fold(k, earlier(data, k + 1 if exclusive else k))
        return
    out[at] = earlier(data, 1) if exclusive else data[at]
    for stage in range(max(length - 1, 0).bit_length()):
        out[at] = combine(out[at], earlier(out, 2**stage))


@template
def cumulative_sum(
    data: Operand, out: Operand, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> None:
    """Running sums along `axis`. With `exclusive`, each leaves out its own element."""
    _scan(True, data, out, axis, exclusive, reverse)


@template
def cumulative_prod(
    data: Operand, out: Operand, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> None:
    """Running products along `axis`."""
    _scan(False, data, out, axis, exclusive, reverse)
