"""Winograd's convolution: tiles of a 3×3 filter's results, from a half to a quarter of the products.

The image is cut into overlapping tiles, which are evaluated as polynomials at a few points, as the filter
is. The values are multiplied point by point, summed over the channels, and interpolated.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from pmlang.ir import (
    Affine,
    Apply,
    Const,
    Expr,
    Index,
    Load,
    Program,
    Reduce,
    Statement,
    Tensor,
    affine,
    box,
    build,
)
from pmlang.ir.affine import ceil_div
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import FLOAT32, Array
from pmlang.ir.traverse import has_loads, postorder, substitute
from pmlang.passes.precompute import from_weights

# An infinity or a NaN would spread over its whole tile. So each rewritten convolution adds an output whose
# name starts with this, and if one of them isn't finite, the program must be run as it was written.
WITNESS = "\0witness"

# For each side of a tile of results, the points besides infinity. These keep the rounding error small.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_TAPS = 3
_FEWEST_CHANNELS = 32
# In the time of one product: a weight's journey from memory, and the transforms of one value.
_WEIGHT_COST = 10
_TRANSFORM_COST = 12


class _Convolution(NamedTuple):
    image: Expr  # with its padding
    weight: Load
    places: tuple[Index, Index]
    taps: tuple[Index, Index]
    channel: Index
    filter: Index
    batch: tuple[Index, ...]


def with_winograd(program: Program) -> Program:
    """Rewrites the convolutions with fixed weights for which it pays."""
    fixed = from_weights(program)
    definitions, outputs = Definitions.rewriting(program), dict(program.outputs)
    for statement in program.statements:
        found = _recognise(statement, fixed)
        if found is None or (side := _tile_side(found)) is None:
            definitions.add(statement)
            continue
        definitions.serve(statement)
        body = _rewritten(found, side, definitions)
        definitions.add(replace(statement, body=body))
        outputs[f"{WITNESS}{len(outputs)}"] = _witness(statement, definitions)
    constants = {**program.constants, **_tables()}
    return replace(program, statements=tuple(definitions), outputs=outputs, constants=constants)


def _recognise(statement: Statement, fixed: set[Tensor]) -> _Convolution | None:
    match statement.body:
        case Reduce("add", over, Apply("mul", factors)) if (
            not statement.write and statement.out.dtype == FLOAT32
        ):
            pass
        case _:
            return None
    for image, weight in (factors, factors[::-1]):
        load = _padded_load(image)
        if (
            load is None
            or not isinstance(weight, Load)
            or weight.tensor not in fixed
            or statement.body.can_fail
        ):
            continue
        sums = [each for each in postorder(image) if isinstance(each, Affine)]
        windows = [
            (place, tap)
            for place, tap in itertools.product(statement.axes, over)
            if tap.extent == _TAPS
            and tap in image.indices
            and place not in weight.indices
            and all(each.coefficient(place) == each.coefficient(tap) for each in sums)
        ]
        if len(windows) != 2 or len({*windows[0], *windows[1]}) != 4 or load.tensor in fixed:
            continue
        places, taps = zip(*windows)
        channels = [index for index in over if index not in taps]
        filters = [axis for axis in statement.axes if axis in weight.indices]
        if len(channels) == len(filters) == 1 and filters[0] not in image.indices:
            batch = tuple(axis for axis in statement.axes if axis not in (*places, *filters))
            return _Convolution(image, weight, places, taps, channels[0], filters[0], batch)
    return None


def _padded_load(image: Expr) -> Load | None:
    match image:
        case Load():
            return image
        case Apply("where", (condition, Load() as load, Const(0))) if not has_loads(condition):
            return load
    return None


def _tile_side(found: _Convolution) -> int | None:
    depth, width = found.channel.extent, found.filter.extent
    if min(depth, width) < _FEWEST_CHANNELS:
        return None
    images = int(np.prod([axis.extent for axis in found.batch]))

    def cost(side: int) -> float:
        tiles = images * int(np.prod([ceil_div(place.extent, side) for place in found.places]))
        transforms = (side > 1) * _TRANSFORM_COST * tiles * (depth + width)
        return (side + _TAPS - 1) ** 2 * ((tiles + _WEIGHT_COST) * depth * width + transforms)

    best = min((1, *_POINTS), key=cost)
    return best if best > 1 else None


@cache
def _matrices(side: int) -> tuple[Array, Array, Array]:
    """Those that transform a tile of the image, a filter, and their product."""
    points, size = _POINTS[side], side + _TAPS - 1

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's basis, with its divisors moved into the filter's transform.
    others = [[each for each in points if each != point] for point in points]
    basis = [np.pad(np.poly(roots)[::-1], (0, size - 1 - len(roots))) for roots in [*others, list(points)]]
    divisors = [np.prod(np.subtract(point, roots)) for point, roots in zip(points, others)]
    return np.array(basis), evaluation(_TAPS) / np.array([*divisors, 1])[:, None], evaluation(side).T


def _sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """A weighted sum, with no product by 0, 1 or -1."""
    total = None
    for weight, value in sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1):
        if total is not None and abs(weight) == 1:
            total = build.apply("add" if weight > 0 else "sub", total, value)
            continue
        value = value if weight == 1 else build.apply("mul", value, build.constant(float(weight), FLOAT32))
        total = value if total is None else build.apply("add", total, value)
    assert total is not None
    return total


def _choice(row: Affine, values: Sequence[Expr]) -> Expr:
    """values[row]. Once its index is written out, each point computes only its own."""
    tests = [build.apply("eq", row, affine(number)) for number in range(len(values) - 1)]
    chosen = values[-1]
    for test, value in reversed(list(zip(tests, values))):
        chosen = build.where(test, value, chosen)
    return chosen


def _evaluated(matrix: Array, row: Affine, values: Sequence[Expr]) -> Expr:
    """(matrix @ values)[row]. The rows of opposite points share their even and their odd parts."""
    rows = [_sum(list(zip(matrix[0], values)))]
    for weights in matrix[1:-1:2]:
        even, odd = (_sum(list(zip(weights, values))[first::2]) for first in (0, 1))
        rows += [build.apply("add", even, odd), build.apply("sub", even, odd)]
    return _choice(row, [*rows, _sum(list(zip(matrix[-1], values)))])


def _interpolated(matrix: Array, row: Affine, values: Sequence[Expr]) -> Expr:
    """The same for the last transform, whose columns come in such pairs."""
    rows = []
    for power, weights in enumerate(matrix):
        op = "sub" if power % 2 else "add"
        pairs = [
            (weights[k], build.apply(op, values[k], values[k + 1])) for k in range(1, len(values) - 1, 2)
        ]
        rows.append(_sum([(weights[0], values[0]), *pairs, (weights[-1], values[-1])]))
    return _choice(row, rows)


def _rewritten(found: _Convolution, side: int, definitions: Definitions) -> Expr:
    size, batch = side + _TAPS - 1, [axis.extent for axis in found.batch]
    grid = (*batch, *(ceil_div(place.extent, side) for place in found.places), size, size)
    tiles, filters = _image_tiles(found, side, grid, definitions), _filters(found, side, definitions)

    *axes, channel = box((*grid, found.filter.extent, found.channel.extent))
    *at, own = axes
    product = build.apply(
        "mul", build.load(tiles, [*at, channel]), build.load(filters, [*at[-2:], channel, own])
    )
    sums = definitions.define(
        (*grid, own.extent), tuple(axes), Reduce("add", (channel,), product), note=".products"
    )

    y, x = map(affine, found.places)
    matrix, corner = _matrices(side)[2], [*map(affine, found.batch), y // side, x // side]
    rows = [
        _interpolated(
            matrix, x % side, [build.load(sums, [*corner, i, j, found.filter]) for j in range(size)]
        )
        for i in range(size)
    ]
    return _interpolated(matrix, y % side, rows)


def _image_tiles(found: _Convolution, side: int, grid: tuple[int, ...], definitions: Definitions) -> Tensor:
    axes = box((*grid, found.channel.extent))
    *batch, tile_y, tile_x, i, j, channel = map(affine, axes)
    values = dict(zip(found.batch, batch)) | dict.fromkeys(found.taps, affine(0)) | {found.channel: channel}
    load = _padded_load(found.image)
    assert load is not None

    def pixel(down: int, across: int) -> Expr:
        at = tile_y * side + down, tile_x * side + across
        moved = values | dict(zip(found.places, at))
        inside = [
            build.apply("lt", each, affine(place.extent + _TAPS - 1)) for each, place in zip(at, found.places)
        ]
        if found.image is not load:
            inside.append(substitute(found.image.operands[0], moved))
        return build.where(build.all_of(inside), substitute(load, moved), build.constant(0, FLOAT32))

    matrix, span = _matrices(side)[0], range(grid[-1])
    rows = [_evaluated(matrix, j, [pixel(down, across) for across in span]) for down in span]
    return definitions.define((*grid, found.channel.extent), axes, _evaluated(matrix, i, rows), note=".tiles")


def _filters(found: _Convolution, side: int, definitions: Definitions) -> Tensor:
    matrix = _matrices(side)[1]
    table = Tensor(f"\0winograd{side}", (len(matrix),) * 2 + (_TAPS,) * 2, FLOAT32)
    shape = (len(matrix), len(matrix), found.channel.extent, found.filter.extent)
    i, j, channel, own, down, across = box((*shape, _TAPS, _TAPS))
    moved = dict(zip((found.channel, found.filter, *found.taps), map(affine, (channel, own, down, across))))
    product = build.apply("mul", build.load(table, [i, j, down, across]), substitute(found.weight, moved))
    return definitions.define(
        shape, (i, j, channel, own), Reduce("add", (down, across), product), note=".filters"
    )


def _tables() -> dict[Tensor, Array]:
    tables = {}
    for side in _POINTS:
        values = np.einsum("ip,jq->ijpq", _matrices(side)[1], _matrices(side)[1]).astype(FLOAT32)
        tables[Tensor(f"\0winograd{side}", values.shape, FLOAT32)] = values
    return tables


def _witness(statement: Statement, definitions: Definitions) -> Tensor:
    """The sum of the squares of the operands, which overflows long before the transforms do."""
    totals = []
    for tensor in statement.reads:
        over = box(tensor.shape)
        total = Reduce("add", over, build.apply("mul", *[build.load(tensor, over)] * 2))
        totals.append(build.load(definitions.define((), (), total, note=".size"), ()))
    return definitions.define((), (), build.apply("add", *totals), note=".witness")
