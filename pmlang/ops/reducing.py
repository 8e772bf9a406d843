"""Reductions and scans along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import is_half
from pmlang.lang.functions import cast_like, widened, widened_if_real
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_axis, element_count
from pmlang.ops.defining import (
    Operand,
    as_axes,
    declared_dtype,
    extents_of,
    named_template,
    reduced_place,
    replaced,
    result_indices,
    template,
)
from pmlang.ops.symbolic import choose, is_number, shifted

Fold = Callable[[list[pm.index], Operand], Operand]

_MAX_LENGTH = 2**31  # of an axis
_KEPT_LEVELS = 2  # of a running sum, whatever its symbolic length, so that one program serves up to 440
_BLOCK = 8  # terms that a running sum adds directly; 16 measured a quarter slower on the CPU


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


def _log_sum_exp(along: list[pm.index], value: Operand) -> Operand:
    wide = widened(value)
    peak = pm.max(along, wide)
    shift = pm.where(pm.abs(peak) < math.inf, peak, 0)
    return cast_like(log_of_sum(along, pm.exp(wide - shift)) + shift, value)


def _reduction(name: str, fold: Fold, meaning: str) -> type[pm.Template]:
    def formula(data: Operand, out: Operand, axes: Any = (0,), keepdims: bool = True) -> None:
        _reduce(fold, data, out, axes, keepdims)

    return named_template(formula, name, meaning)


reduce_sum = _reduction("reduce_sum", pm.sum, "The sum over `axes`; None means all of them.")
reduce_prod = _reduction("reduce_prod", pm.prod, "The product over `axes`.")
reduce_min = _reduction("reduce_min", pm.min, "The least value over `axes`.")
reduce_max = _reduction("reduce_max", pm.max, "The greatest value over `axes`.")
reduce_mean = _reduction("reduce_mean", mean_over, "The mean over `axes`.")
reduce_log_sum_exp = _reduction(
    "reduce_log_sum_exp", _log_sum_exp, "log(sum(exp(x))) over `axes`, without overflow."
)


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


class _Scan:
    """Running totals in log n stages. Each stage multiplies the number of elements that a total covers."""

    def __init__(self, data: Operand, out: Operand, axis: int, reverse: bool) -> None:
        self.data, self.out, self.reverse = data, out, reverse
        self.at = result_indices(out, data.dims)
        self.axis = as_axis(axis, len(self.at))
        self.length = data.dims[self.axis]
        self.axis_is_filled = not isinstance(self.length, pm.Node) and self.length > 0

    def distances(self, radix: int = 2) -> list[int]:
        """How far back each stage reaches. One that passes the whole length is dropped once that is bound."""
        longest = _MAX_LENGTH if isinstance(self.length, pm.Node) else self.length
        return list(takewhile(lambda distance: distance < longest, (radix**stage for stage in count())))

    def earlier(self, distance: int) -> tuple[Operand, tuple[Operand, ...]]:
        """Whether there is an element this far back, and its subscripts."""
        place = self.at[self.axis] + (distance if self.reverse else -distance)
        return place < self.length if self.reverse else place >= 0, replaced(self.at, self.axis, place)

    def terms(self, fold: Fold, neutral: int, exclusive: bool) -> Operand:
        """In the type that they accumulate in."""
        exists, place = self.earlier(1)
        term = pm.where(exists, self.data[place], neutral) if exclusive else self.data[self.at]
        dtype = declared_dtype(self.out)
        return pm.cast(dtype, term) if dtype and not is_half(dtype) else fold([], widened_if_real(term))

    def held(self, name: str, value: Operand) -> pm.temp:
        variable = pm.temp(name, shape=self.data.dims)
        variable[self.at] = value
        return variable

    def finish(self, totals: Operand) -> None:
        self.out[self.at] = totals if declared_dtype(self.out) else cast_like(totals, self.data)


@template
def cumulative_sum(
    data: Operand, out: Operand, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> None:
    """Running sums along `axis`. With `exclusive`, each leaves out its own element."""
    scan = _Scan(data, out, axis, reverse)
    at, axis, (k,) = scan.at, scan.axis, pm.indices(_BLOCK)
    mirrored = replaced(at, axis, scan.length - 1 - at[axis]) if reverse else at
    # Each level holds, for each block of the one before it, the sum of the previous block. So none has just
    # one element, for which an open length would be compiled again.
    levels = [scan.held("term", scan.terms(pm.sum, 0, exclusive)[mirrored])]
    for depth in range(1, len(scan.distances(_BLOCK))):
        below, length = levels[-1], levels[-1].dims[axis]
        is_kept = depth <= _KEPT_LEVELS and isinstance(length, pm.Node)
        with unlisted():
            blocks = ceil_div(length, _BLOCK)
            blocks = blocks + 1 if is_kept else choose(length > _BLOCK, blocks, 0)
        here = pm.indices(*replaced(data.dims, axis, blocks))
        place = (here[axis] - 1) * _BLOCK + k
        exists = (place >= 0) & (place < length) if is_kept else here[axis] > 0
        term = pm.where(exists, below[replaced(here, axis, place)], 0)
        levels.append(pm.temp(shape=extents_of(here)))
        levels[-1][here] = pm.sum([k], term)
    for level, above in zip(levels[::-1], [None, *levels[:0:-1]]):
        here = pm.indices(*level.dims)
        i = here[axis]
        term = pm.where((k <= i % _BLOCK) & (k <= i), level[replaced(here, axis, i - k)], 0)
        before = 0 if above is None else pm.where(i >= _BLOCK, above[replaced(here, axis, i // _BLOCK)], 0)
        level[here] = shifted(pm.sum([k], term), before)
    scan.finish(levels[0][mirrored])


class _Range:
    """The magnitudes from `low` to `high`, within which no product of two overflows or underflows.

    They are 2 ** ±6 in float16, 2 ** ±48 in float32 and 2 ** ±384 in float64; for integers `low` is 0.
    They are computed from `like`, since its type isn't known yet.
    """

    def __init__(self, like: Operand) -> None:
        one = pm.stop_gradient(like) ** 0
        self.low, self.high = (one + one) ** -(6 * one), 64 * one
        for _ in range(2):
            low, high = (pm.square(pm.square(pm.square(limit))) for limit in (self.low, self.high))
            self.low, self.high = pm.where(low > 0, low, self.low), pm.where(low > 0, high, self.high)
        self.down, self.up = pm.square(self.low), pm.square(self.high)

    def scaled(self, value: Operand, steps: Operand) -> Operand:
        """The value times `up` if `steps` is positive, and times `down` if it is negative."""
        return value * pm.where(steps > 0, self.up, pm.where(steps < 0, self.down, 1))

    def split(self, value: Operand) -> tuple[Operand, Operand]:
        """A mantissa in the range, and the power of `up` that gives the value back."""
        size = pm.abs(value)
        is_large, is_small = (size > self.high) & (self.low > 0), (size < self.low) & (size > 0)
        exponent = pm.cast("int32", is_large) - pm.cast("int32", is_small)
        return self.scaled(value, -exponent), exponent


@template
def cumulative_prod(
    data: Operand, out: Operand, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> None:
    """Running products along `axis`. Only one that is itself out of range overflows or underflows."""
    scan = _Scan(data, out, axis, reverse)
    at, term = scan.at, scan.held("term", scan.terms(pm.prod, 1, exclusive))
    # A stage's partial products can leave the range though no running product does, so exponents go apart.
    safe = _Range(pm.var_index(term, replaced(at, scan.axis, 0)) if scan.axis_is_filled else term[at])
    mantissa, exponent = map(scan.held, ("mantissa", "exponent"), safe.split(term[at]))
    for exists, place in map(scan.earlier, scan.distances()):
        product, carry = safe.split(pm.where(exists, mantissa[at] * mantissa[place], mantissa[at]))
        exponent[at] = pm.where(exists, exponent[at] + exponent[place] + carry, exponent[at])
        mantissa[at] = pm.where(exists, product, mantissa[at])
    value, steps = mantissa[at], exponent[at]
    for _ in range(3):  # which take any mantissa out of range
        value, steps = safe.scaled(value, steps), steps - pm.sign(steps)
    scan.finish(value)
