"""Reading images between their elements."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from pmlang import lang as pm
from pmlang.errors import UnsupportedError
from pmlang.ir.dtypes import FLOAT32, FLOAT64
from pmlang.lang.functions import cast_like
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import as_axis, as_tuple, element_count, same_size
from pmlang.ops.convolution import IMAGE_AXES, per_axis, slides
from pmlang.ops.defining import (
    Operand,
    at_least,
    axis_sizes,
    biased,
    declared_dtype,
    one_of,
    per_channel,
    per_group,
    replaced,
    require_rank,
    result_indices,
    same_shape,
    template,
)
from pmlang.ops.symbolic import all_of, choose, greatest, guarded, is_equal, raveled

_MAX_SAMPLES = 8192  # along one side of a bin; a wider one is sampled more thinly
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
    dtype = FLOAT64 if declared_dtype(data) is FLOAT64 else FLOAT32
    return cast_like(pm.cast(dtype, whole), data, FLOAT32.type(1))


def _is_inside(places: Sequence[Operand], image: Sequence[Size]) -> Operand:
    return all_of((place >= 0) & (place < size) for place, size in zip(places, image))


def resize_source(mode: str, length: Size, size: Size, p: Size, q: Size) -> tuple[Size, Size, Size]:
    """`resize`'s source for a scale of p / q, under one of ONNX's coordinate transformation modes."""
    match mode:
        case "asymmetric":
            return q, 0, p
        case "align_corners":
            return length - 1, 0, greatest(size - 1, 1)
        case "half_pixel":
            return 2 * q, q - p, 2 * p
        case "pytorch_half_pixel":
            return 2 * q, choose(is_equal(size, 1), 0, q - p), 2 * p
        case "half_pixel_symmetric":
            return 2 * q, q - p + length * p - size * q, 2 * p
        case "tf_half_pixel_for_nn":
            return 2 * q, q, 2 * p
    raise UnsupportedError(f"pmlang has no coordinate_transformation_mode '{mode}'")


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
        whole, past = _real(tap + (1 - reach), data), _real(point % denominator, data)
        weight = _weight(mode, (whole - past / _real(denominator, data)) / blur, cubic_a)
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
    value = pm.where(_is_inside(places, image), data[n, c, places], 0)
    out[n, c, at] = pm.sum(taps, value * reduce(operator.mul, weights)) if taps else value


def _corners(point: Operand, size: Size) -> list[tuple[Operand, Operand]]:
    """The positions on each side of a point on an axis, and their shares."""
    below = pm.floor(point)
    place = pm.cast("int32", pm.clip(-2, size, below))
    return [(place, 1 - (point - below)), (place + 1, point - below)]


def _shares(data: Operand, first: Sequence[Operand], points: Sequence[Operand]) -> list[Operand]:
    """The terms of linear interpolation along the axes after `first`, with zeros around the image."""
    image, terms = data.dims[len(first) :], []
    for corner in itertools.product(*map(_corners, points, image)):
        places, weights = zip(*corner)
        inside = _is_inside(places, image)
        terms.append(pm.where(inside, data[first, places] * reduce(operator.mul, weights), 0))
    return terms


@template
def roi_align(
    data: Operand,
    boxes: Operand,
    owners: Operand,
    out: Operand,
    size: Any = 1,
    scale: float = 1.0,
    samples: int = 0,
    mode: str = "avg",
    aligned: bool = True,
) -> None:
    """Each box (x1, y1, x2, y2), times `scale`, of the image that `owners` names, as a grid of `size` bins.

    A bin is the mean of `samples` by `samples` points, or for 0, of about one for each pixel. The mode "max"
    takes the greatest term of their interpolations, as ONNX does. If `aligned`, pixels are centred on halves.
    """
    one_of(mode, ("avg", "max"), "roi_align's mode")
    _, channels, *image = require_rank(data, 4, 4, "(batch, channels, rows, columns)")
    count, _ = same_shape(boxes, (*axis_sizes((owners, "boxes")), 4), "a list of boxes")
    r, c, *bins = result_indices(out, (count, channels, *per_axis(size, 2, "size", 1)), "rcyx")
    starts, ends = ([boxes[r, side] * scale - 0.5 * aligned for side in pair] for pair in ((1, 0), (3, 2)))
    sides = [end - start if aligned else pm.maximum(end - start, 1) for start, end in zip(starts, ends)]
    widths = [side / place.extent for side, place in zip(sides, bins)]
    counts = [samples or pm.cast("int32", pm.clip(0, _MAX_SAMPLES, pm.ceil(width))) for width in widths]
    fold, join = (pm.max, pm.maximum) if mode == "max" else (pm.sum, operator.add)

    def sample(*taps: Operand) -> Operand:
        points = [
            start + _real(place, data) * width + (_real(tap, data) + 0.5) * width / _real(number, data)
            for start, place, width, tap, number in zip(starts, bins, widths, taps, counts)
        ]
        is_near = all_of((point >= -1) & (point <= length) for point, length in zip(points, image))
        points = [pm.clip(0, length - 1, point) for point, length in zip(points, image)]
        return pm.where(is_near, reduce(join, _shares(data, (owners[r], c), points)), 0)

    if samples:
        taps = pm.indices(samples, samples)
        value: Operand = fold(list(taps), sample(*taps))
    else:  # as many trips as the largest box needs
        held = pm.temp("held", shape=out.dims)
        with pm.loop(0, pm.max([r], counts[0]) - 1) as y, pm.loop(0, pm.max([r], counts[1]) - 1) as x:
            old, new = held[r, c, bins], sample(y, x)
            held[r, c, bins] = pm.where(
                (y < counts[0]) & (x < counts[1]), pm.where(y + x > 0, join(old, new), new), old
            )
        value = held[r, c, bins]
    out[r, c, bins] = value if mode == "max" else value / _real(pm.maximum(counts[0] * counts[1], 1), data)


@template
def deform_conv(
    data: Operand,
    w: Operand,
    offsets: Operand,
    bias: Operand | None,
    mask: Operand | None,
    out: Operand,
    stride: Any = 1,
    pad: Any = 0,
    dilation: Any = 1,
    groups: Size = 1,
    offset_groups: Size = 1,
) -> None:
    """`conv`, with each tap moved by its `offsets` and scaled by its `mask`. `bias` and `mask` may be None.

    The channels of `offsets` are (offset group, *taps, axis), and those of `mask` (offset group, *taps).
    """
    batch, channels, *image = require_rank(data, 3, None, IMAGE_AXES)
    filters, depth, *kernel = require_rank(w, len(data.dims), len(data.dims), "(filters, channels, *taps)")
    depth = same_size(
        depth, per_group(channels, groups, "channels"), "the channels of a group and of a filter"
    )
    axes, rank = slides(image, kernel, stride, pad, dilation), len(image)
    with unlisted():
        count = offset_groups * element_count(tuple(kernel))
        batch, _, *grid = same_shape(
            offsets, (batch, count * rank, *(axis.steps for axis in axes)), "the taps' moves"
        )
        batch = batch if mask is None else same_shape(mask, (batch, count, *grid), "the taps' weights")[0]
    n, o, *steps = result_indices(out, (batch, per_channel(bias, filters), *grid), "no")
    c, k, *taps = pm.indices(channels, depth, *kernel, names="ck")
    tap = raveled(taps, kernel, c // per_group(channels, offset_groups, "channels", "offset_groups"))
    places = [axis.position(step, index) for axis, step, index in zip(axes, steps, taps)]
    points = [_real(place, data) + offsets[n, tap * rank + axis, steps] for axis, place in enumerate(places)]
    value = reduce(operator.add, _shares(data, (n, c), points))
    columns = pm.temp("columns", shape=(batch, channels, *kernel, *grid))
    columns[n, c, taps, steps] = value if mask is None else value * mask[n, tap, steps]
    channel = o // per_group(filters, groups, "filters") * depth + k
    out[n, o, steps] = biased(pm.sum([k, *taps], columns[n, channel, taps, steps] * w[o, k, taps]), bias, o)
