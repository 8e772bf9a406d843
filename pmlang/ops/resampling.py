"""Reading images between their elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

from pmlang import lang as pm
from pmlang.ir.dtypes import FLOAT32, FLOAT64
from pmlang.lang.element_types import cast_like
from pmlang.lang.node import Size
from pmlang.lang.sizes import as_axis, as_tuple, same_size
from pmlang.ops.checks import at_least, one_of, require_rank, same_shape
from pmlang.ops.defining import Operand, declared_dtype, replaced, result_indices, template
from pmlang.ops.symbolic import all_of, guarded
from pmlang.ops.windows import IMAGE_AXES

_REACH = {"nearest": 0, "linear": 1, "cubic": 2}
# Rounding n / d, as (2 * n + a * d + b) // (2 * d).
_ROUNDINGS = {"floor": (0, 0), "ceil": (2, -1), "round_prefer_floor": (1, -1), "round_prefer_ceil": (1, 0)}


def _weight(mode: str, distance: Operand, a: float) -> Operand:
    """The share of an element that lies `distance` from the point. `a` shapes the cubic."""
    x = pm.abs(distance)
    if mode == "linear":
        return pm.maximum(1 - x, 0)
    far = pm.where(x < 2, a * (((x - 5) * x + 8) * x - 4), 0)
    return pm.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, far)


def _clamped(data: Operand, at: Sequence[Operand], axis: int, place: Operand) -> Operand:
    """A read that repeats the edges. Choosing among loads keeps the subscripts affine."""
    size = data.dims[axis]
    first, inner, last = (pm.var_index(data, replaced(at, axis, k)) for k in (0, place, size - 1))
    return pm.where(place < 0, first, pm.where(place < size, inner, last))


def _real(whole: Operand, data: Operand) -> Operand:
    """A whole number in float32, or in float64 if `data` needs that."""
    return cast_like(
        pm.cast(FLOAT64 if declared_dtype(data) is FLOAT64 else FLOAT32, whole), data, FLOAT32.type(1)
    )


@template
def resize(
    data: Operand,
    out: Operand,
    axis: int,
    size: Size,
    source: Sequence[Size],
    mode: str = "nearest",
    rounding: str = "floor",
    cubic_a: float = -0.75,
    blur: float = 1.0,
    exclude_outside: bool = False,
    outside: Operand = None,
) -> None:
    """Resamples one axis to `size`. With `source` = (a, b, d), element i comes from position (a * i + b) / d.

    `blur` widens the filter, against aliasing. `outside` is the value of points beyond the ends.
    """
    one_of(mode, _REACH, "resize's mode")
    one_of(rounding, _ROUNDINGS, "resize's rounding")
    axis, source = as_axis(axis, len(data.dims)), as_tuple(source)
    same_size(len(source), 3, "the length of resize's source and 3")
    slope, offset, denominator = *source[:2], at_least(source[2], 1, "the denominator of resize's source")
    at, length = result_indices(out, replaced(data.dims, axis, size)), data.dims[axis]
    point = at[axis] * slope + offset
    if mode == "nearest":
        halves, nudge = _ROUNDINGS[rounding]
        value = _clamped(data, at, axis, (2 * point + (halves * denominator + nudge)) // (2 * denominator))
    else:
        reach = math.ceil(_REACH[mode] * blur)
        (tap,) = pm.indices(2 * reach, names="k")
        place = point // denominator + tap + (1 - reach)
        distance = _real(tap + (1 - reach), data) - _real(point % denominator, data) / _real(
            denominator, data
        )
        weight = _weight(mode, distance / blur, cubic_a)
        weight = pm.where((place >= 0) & (place < length), weight, 0) if exclude_outside else weight
        weight = weight / pm.sum(tap, weight) if exclude_outside or blur > 1 else weight
        value = cast_like(pm.sum(tap, _clamped(data, at, axis, place) * weight), data)
    is_inside = None if outside is None else (point >= 0) & (point <= (length - 1) * denominator)
    out[at] = guarded(is_inside, value, outside)


def _brought_inside(place: Operand, size: Size, padding: str, align_corners: bool) -> Operand:
    if padding == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        folded = (place - low) % pm.maximum(2 * span, 1)
        place = pm.minimum(folded, 2 * span - folded) + low
    return place if padding == "zeros" else pm.clip(0, size - 1, place)


def _neighbour(mode: str, point: Operand, tap: pm.index) -> tuple[Operand, Operand]:
    """The position of one of the elements around a point, and its share."""
    below = pm.floor(point)
    place = below + (tap + 1 - _REACH[mode])
    if mode == "cubic":
        return place, _weight(mode, place - point, -0.75)
    past = point - below  # `_weight` would have no slope where a point lies on an element
    return place, pm.where(tap < 1, 1 - past, past)


@template
def grid_sample(
    data: Operand,
    grid: Operand,
    out: Operand,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> None:
    """Reads an image at the points of `grid`, whose last axis holds (x, y, ...) from -1 to 1."""
    one_of(mode, _REACH, "grid_sample's mode")
    one_of(padding, ("zeros", "border", "reflection"), "grid_sample's padding")
    batch, channels, *image = require_rank(data, 3, None, IMAGE_AXES)
    points = require_rank(grid, len(data.dims), len(data.dims), "(batch, *points, coordinates)")[1:-1]
    batch, *_, coordinates = same_shape(grid, (batch, *points, len(image)), f"a grid for '{data.name}'")
    n, c, *at = result_indices(out, (batch, channels, *points), "nc")
    taps = pm.indices(*[2 * _REACH[mode]] * len(image)) if _REACH[mode] else ()
    places, weights = [], []
    for axis, size in enumerate(image):
        unit = grid[n, at, coordinates - 1 - axis] + 1
        point = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        point = point if mode == "cubic" else _brought_inside(point, size, padding, align_corners)
        if taps:
            place, weight = _neighbour(mode, point, taps[axis])
            weights.append(weight)
        else:
            place = pm.round(point)
        places.append(pm.cast("int32", _brought_inside(place, size, padding, align_corners)))
    inside = all_of((place >= 0) & (place < size) for place, size in zip(places, image))
    value = pm.where(inside, data[n, c, places], 0)
    out[n, c, at] = pm.sum(taps, value * reduce(operator.mul, weights)) if taps else value
