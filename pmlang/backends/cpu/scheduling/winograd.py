"""Winograd's convolution: tiles of a 3×3 filter's results, from a half to a quarter of the products.

The image is cut into overlapping tiles, which are evaluated as polynomials at a few points, as the filter
is. The values are multiplied point by point, summed over the channels, and interpolated.

A result's rounding error then follows its whole tile, and not its own window. So two more sums over the
channels go with the points: a lower bound on any result's summed magnitudes, and an estimate of the error.
A result that neither the bound nor its own size shows to be accurate enough is summed directly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.scheduling.recipe import scheduled, with_tiles
from pmlang.backends.cpu.scheduling.schedule import Schedule
from pmlang.backends.cpu.scheduling.tasks import Stream, Tasks
from pmlang.backends.kernel.form import Kernel, Store, flat, flat_position, padding_test, position_in
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.loops import transforms
from pmlang.backends.loops.nest import (
    Binding,
    For,
    LoopIndex,
    Memory,
    Node,
    allocate,
    assign,
    block,
    for_each,
    when,
)
from pmlang.ir import (
    Affine,
    Apply,
    Expr,
    Index,
    Load,
    Reduce,
    Tensor,
    Write,
    affine,
    box,
    build,
    unravel,
)
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import BOOL, FLOAT32, Array
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import has_loads, postorder, substitute

# For each side of a tile of results, the points besides infinity. These keep the rounding error small.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_TAPS = 3
_BOUNDS = 2  # the sums that go with the points
_FEWEST_CHANNELS = 32
# In the time of one product: a weight's journey from memory, and the transforms of one value.
_WEIGHT_COST = 10
_TRANSFORM_COST = 16
_TILES_AT_ONCE = 6  # that a register tile of the products takes
_MOST_TILES = 30  # of a task
_TASK_BYTES = 3 << 16  # of its products, which stay in the second cache
_FEWEST_TASKS = 8

_TOLERANCE = 1e-4  # of a result's summed magnitudes, which every target keeps to
# The error's estimate is the unit roundoff, times the root of the number of channels, times the norms of
# the terms and of their sums by these factors. They cover the worst errors measured on trained, constant,
# cancelling and spiky data.
_ERROR_FACTORS = {2: (4, 6), 4: (0.75, 2)}
_LEAST_SQUARE = 1e-18  # of what isn't 0, so that a product of two squares can't underflow


class _Convolution(NamedTuple):
    reduction: Reduce
    image: Expr  # with its padding
    weight: Expr
    places: tuple[Index, ...]
    taps: tuple[Index, ...]
    channel: Index
    filter: Index
    batch: tuple[Index, ...]


@dataclass(frozen=True)
class Winograd(Kernel):
    """A convolution as it is summed directly, with its transformed filters."""

    filters: Tensor = field(kw_only=True)  # [task's filters, point, panel, channel, filter]
    side: int = field(kw_only=True)
    transformed: Tensor | None = None  # the image, once a dispatch has been planned for it

    @cached_property
    def loads(self) -> list[Load]:
        tables = [self.filters, *([self.transformed] if self.transformed else [])]
        return [*super().loads, *(build.load(table, box(table.shape)) for table in tables)]

    def renamed(self, tensors: Mapping[Tensor, Tensor]) -> Winograd:
        return replace(self, stores=super().renamed(tensors).stores, filters=tensors[self.filters])


def as_winograd(kernel: Kernel, packer: Packer, isa: InstructionSet) -> Winograd | None:
    """If it is a convolution with fixed weights, for which that pays."""
    found = _recognised(kernel)
    if found is None or not packer.can_pack(found.weight) or (side := _tile_side(found)) is None:
        return None
    direct = packer.pack(found.weight, (found.filter, *found.taps, found.channel))
    total = Reduce("add", (*found.taps, found.channel), build.apply("mul", found.image, direct))
    stores = kernel.replaced({found.reduction: total}).stores
    return Winograd(kernel.axes, stores, kernel.label, filters=_filters(found, side, isa, packer), side=side)


def _recognised(kernel: Kernel) -> _Convolution | None:
    match kernel.all_reductions:
        case [Reduce("add", over, Apply("mul", factors)) as reduction] if len(over) == 3:
            pass
        case _:
            return None
    is_plain = reduction.dtype == FLOAT32 and not kernel.checks and not any(own.base for own in kernel.stores)
    for image, weight in (factors, factors[::-1]) if is_plain and reduction.indices == {*kernel.axes} else ():
        sums = [part for part in postorder(image) if isinstance(part, Affine)]
        windows = [
            (place, tap)
            for place, tap in itertools.product(kernel.axes, over)
            if tap.extent == _TAPS and tap in image.indices and place not in weight.indices
            if all(own.coefficient(place) == own.coefficient(tap) for own in sums)
        ]
        filters = [axis for axis in kernel.axes if axis in weight.indices]
        if len(windows) == 2 and len({*windows[0], *windows[1]}) == 4 and len(filters) == 1:
            places, taps = zip(*windows)
            (channel,) = (index for index in over if index not in taps)
            batch = tuple(axis for axis in kernel.axes if axis not in (*places, *filters))
            if filters[0] not in image.indices and weight.indices >= {*over} and has_loads(image):
                return _Convolution(reduction, image, weight, places, taps, channel, filters[0], batch)
    return None


def _tile_side(found: _Convolution) -> int | None:
    depth, width = found.channel.extent, found.filter.extent
    if min(depth, width) < _FEWEST_CHANNELS:
        return None

    def cost(side: int) -> float:
        tiles = hint(math.prod(_grid(found, side)))
        if side == 1:
            return _TAPS**2 * (tiles + _WEIGHT_COST) * depth * width
        transforms = _TRANSFORM_COST * tiles * (depth + width)
        return _sums(side) * ((tiles + _WEIGHT_COST) * depth * width + transforms)

    best = min((1, *_POINTS), key=cost)
    return best if best > 1 else None


def _grid(found: _Convolution, side: int) -> list[int]:
    return [*(axis.extent for axis in found.batch), *(ceil_div(own.extent, side) for own in found.places)]


def _sums(side: int) -> int:
    return (side + _TAPS - 1) ** 2 + _BOUNDS


def _blocking(found: _Convolution, side: int, isa: InstructionSet) -> tuple[int, int, int]:
    """The tiles of a task, its filters, and the filters of a register tile."""
    tiles, panel = (
        hint(math.prod(_grid(found, side))),
        isa.registers // 8 * isa.vector_bytes // FLOAT32.itemsize,
    )
    count = ceil_div(tiles, ceil_div(tiles, _MOST_TILES) * _TILES_AT_ONCE) * _TILES_AT_ONCE
    panels = ceil_div(found.filter.extent, panel)
    most = min(
        _TASK_BYTES // (count * _sums(side) * panel * FLOAT32.itemsize),
        panels * ceil_div(tiles, count) // _FEWEST_TASKS,
    )
    return count, panel * max(own for own in range(1, max(most, 1) + 1) if panels % own == 0), panel


@cache
def _matrices(side: int) -> tuple[Array, Array, Array]:
    """Those that transform a tile of the image, a filter, and their product."""
    points, size = _POINTS[side], side + _TAPS - 1

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's basis, with its divisors moved into the filter's transform.
    others = [[other for other in points if other != point] for point in points]
    basis = [np.pad(np.poly(roots)[::-1], (0, size - 1 - len(roots))) for roots in [*others, list(points)]]
    divisors = [np.prod(np.subtract(point, roots)) for point, roots in zip(points, others)]
    return np.array(basis), evaluation(_TAPS) / np.array([*divisors, 1])[:, None], evaluation(side).T


@cache
def _variances(side: int) -> tuple[Array, Array, Array]:
    """Along one axis, what the square of each pixel, tap and point may add to a result's squared error."""
    image, taps, results = (matrix**2 for matrix in _matrices(side))
    pairs = np.einsum("op,pi,pr->oir", results, image, taps).max(0)
    by_tap = pairs.max(0) / pairs.max()
    return (pairs / by_tap).max(1), by_tap, results.max(0)


def _number(value: float) -> Expr:
    return build.constant(float(value), FLOAT32)


def _fold(op: str, values: Sequence[Expr]) -> Expr:
    return reduce(partial(build.apply, op), values)


def _floored(squares: Expr, magnitudes: Expr) -> Expr:
    is_used = build.apply("gt", magnitudes, _number(0))
    return build.apply("add", squares, build.where(is_used, _number(_LEAST_SQUARE), _number(0)))


def _filters(found: _Convolution, side: int, isa: InstructionSet, packer: Packer) -> Tensor:
    """The weights are transposed first, so that each step is a pass over whole rows."""
    matrix, by_tap = _matrices(side)[1], _variances(side)[1]
    products = np.pad(np.kron(matrix, matrix), [(0, _BOUNDS), (0, 0)])
    transform = packer.constant(f"winograd{side}", products.astype(FLOAT32))
    variances = packer.constant(f"variances{side}", np.kron(by_tap, by_tap).astype(FLOAT32))
    _, width, panel = _blocking(found, side, isa)
    pieces, row = ceil_div(found.filter.extent, width), width * found.channel.extent

    shape: tuple[int, ...] = pieces, _TAPS, _TAPS, width // panel, found.channel.extent, panel
    axes = box(shape)
    piece, down, across, part, channel, lane = map(affine, axes)
    number = piece * width + part * panel + lane
    at = {found.filter: number, found.channel: channel, **dict(zip(found.taps, (down, across)))}
    value = build.where(build.within(number, found.filter.extent), substitute(found.weight, at), _number(0))
    weights = packer.define(shape, axes, value)

    sizes = packer.define(shape, axes, build.apply("abs", build.load(weights, axes)))

    def read(table: Tensor, *indices: Index) -> Load:
        return Load(table, unravel(position_in(indices), table.shape))

    shape = pieces, _sums(side), row
    group, point, place, tap = box((*shape, _TAPS**2))
    term = build.apply("mul", build.load(transform, [point, tap]), read(weights, group, tap, place))
    filled = packer.define(shape, box(shape), Reduce("add", (tap,), term))

    group, place, tap = box((pieces, row, _TAPS**2))
    axes, size = (group, place), read(sizes, group, tap, place)
    square = build.apply("mul", build.load(variances, [tap]), build.apply("square", size))
    least, greatest, squares = (
        build.load(packer.define((pieces, row), axes, Reduce(op, (tap,), term)), axes)
        for op, term in [("min", size), ("max", size), ("add", square)]
    )
    for bound, value in enumerate([least, _floored(squares, greatest)], _sums(side) - _BOUNDS):
        filled = packer.define(
            shape, axes, value, Write((affine(group), affine(bound), affine(place)), filled)
        )
    return flat(filled)


def _element(tensor: Tensor, *subscripts: Affine | Index | int) -> Load:
    return Load(flat(tensor), (flat_position(build.load(tensor, subscripts)),))


def _weighted(weights: Iterable[float], values: Sequence[Expr]) -> Expr:
    """A weighted sum, with no product by 0 or 1."""
    terms = sorted((term for term in zip(weights, values) if term[0]), key=lambda term: term[0] != 1)
    return _fold(
        "add", [own if weight == 1 else build.apply("mul", own, _number(weight)) for weight, own in terms]
    )


def _evaluated(matrix: Array, values: Sequence[Expr]) -> list[Expr]:
    """matrix @ values. The rows of opposite points share their even and their odd parts."""
    rows = [_weighted(matrix[0], values)]
    for weights in matrix[1:-1:2]:
        even, odd = (_weighted(weights[first::2], values[first::2]) for first in (0, 1))
        rows += [build.apply("add", even, odd), build.apply("sub", even, odd)]
    return [*rows, _weighted(matrix[-1], values)]


def _interpolated(matrix: Array, values: Sequence[Expr]) -> list[Expr]:
    """The same for the last transform, whose columns come in such pairs."""
    rows = []
    for power, weights in enumerate(matrix):
        pairs = [
            build.apply(("add", "sub")[power % 2], *values[k : k + 2]) for k in range(1, len(values) - 1, 2)
        ]
        rows.append(_weighted([weights[0], *weights[1:-1:2], weights[-1]], [values[0], *pairs, values[-1]]))
    return rows


def _squares(variances: Array, values: Sequence[Expr]) -> Expr:
    return _weighted(variances, [build.apply("square", value) for value in values])


def _at(index: Index, numbers: Array) -> Expr:
    """numbers[index]."""
    chosen = _number(numbers[-1])
    for place, number in enumerate(numbers[:-1]):
        chosen = build.where(build.apply("eq", affine(index), affine(place)), _number(number), chosen)
    return chosen


def _windows(values: Sequence[Expr]) -> list[Expr]:
    return [_fold("add", values[first : first + _TAPS]) for first in range(len(values) - _TAPS + 1)]


def _is_below(value: Expr, threshold: Expr) -> Expr:
    """Also if the threshold is infinite, or either is NaN."""
    return build.negate(build.apply("ge", build.apply("sub", value, threshold), _number(0)))


class WinogradNests:
    """Two dispatches: one transforms the image's tiles, and the other does the rest for a block of them."""

    def __init__(self, kernel: Winograd, isa: InstructionSet) -> None:
        found = _recognised(kernel)
        assert found is not None
        self._kernel, self._found, self._side, self._size = (
            kernel,
            found,
            kernel.side,
            kernel.side + _TAPS - 1,
        )
        self._width = isa.vector_bytes // FLOAT32.itemsize
        self._count, self._filters, self._panel = _blocking(found, kernel.side, isa)
        self._tile = LoopIndex("tile", math.prod(_grid(found, kernel.side)))
        *batch, row, column = unravel(affine(self._tile), _grid(found, kernel.side))
        self._batch, self._corner = dict(zip(found.batch, batch)), (row * kernel.side, column * kernel.side)
        groups = ceil_div(self._tile.extent, _TILES_AT_ONCE)
        self._tiles = Tensor(
            "\0tiles", (groups, _sums(kernel.side), _TILES_AT_ONCE, found.channel.extent), FLOAT32
        )

    def _transformed(self, tile: Affine, point: Affine | int, channel: Index) -> Load:
        return _element(self._tiles, tile // _TILES_AT_ONCE, point, tile % _TILES_AT_ONCE, channel)

    def _in_vectors(self, lanes: LoopIndex, *stores: tuple[Load, Expr] | tuple[Load, Expr, str]) -> Node:
        body = block(*(replace(assign(*store), may_contract=True) for store in stores))
        return with_tiles(For(lanes, body, True), lanes.name, self._width, self._width)

    def image(self) -> tuple[Kernel, Node]:
        """What the first dispatch reads and writes, and its nest. It transforms rows, and then columns."""
        found, side, size, (matrix, *_) = self._found, self._side, self._size, _matrices(self._side)
        channel, line, window = (
            LoopIndex("channel", found.channel.extent),
            LoopIndex("line", size),
            LoopIndex("window", side),
        )
        rows, spans = (
            Tensor(name, (size, own, channel.extent), FLOAT32)
            for name, own in [("rows", size), ("spans", side)]
        )
        result, variances = (
            partial(self._transformed, affine(self._tile), channel=channel),
            _variances(side)[0],
        )

        def is_within(axis: int, offset: Affine | int, margin: int = 0) -> Expr:
            return build.within(self._corner[axis] + offset, found.places[axis].extent + margin)

        def pixel(*offsets: Affine | int) -> Expr:
            at = {place: first + own for place, first, own in zip(found.places, self._corner, offsets)}
            at |= {**self._batch, **dict.fromkeys(found.taps, affine(0)), found.channel: affine(channel)}
            image, tests = (
                substitute(found.image, at),
                [is_within(*own, _TAPS - 1) for own in enumerate(offsets)],
            )
            if test := padding_test(image):
                image, tests = image.operands[1], [*tests, test]
            return build.where(build.all_of(tests), image, _number(0))

        pixels = [pixel(affine(line), across) for across in range(size)]
        sums = _windows([build.apply("abs", own) for own in pixels])
        squares = _floored(_squares(variances, pixels), _fold("add", [sums[0], sums[-1]]))
        along_rows = self._in_vectors(
            channel,
            *(
                (build.load(rows, [line, k, channel]), own)
                for k, own in enumerate(_evaluated(matrix, pixels))
            ),
            *((build.load(spans, [line, k, channel]), own) for k, own in enumerate(sums)),
            (result(size**2 + 1), build.apply("mul", squares, _at(line, variances)), "add"),
        )
        column = _evaluated(matrix, [build.load(rows, [k, line, channel]) for k in range(size)])
        down_columns = self._in_vectors(
            channel, *((result(affine(line) + k * size), own) for k, own in enumerate(column))
        )
        windows = _windows([build.load(spans, [k, window, channel]) for k in range(size)])
        wanted = [build.where(is_within(0, k), own, _number(math.inf)) for k, own in enumerate(windows)]
        least = self._in_vectors(channel, (result(size**2), _fold("min", wanted), "min"))
        steps = (
            self._in_vectors(
                channel, (result(size**2), _number(math.inf)), (result(size**2 + 1), _number(0))
            ),
            For(line, along_rows),
            For(line, down_columns, True),
            For(window, when(is_within(1, affine(window)), least)),
        )
        nest: Node = For(self._tile, allocate([rows, spans], Memory.SCRATCH, *steps), True)
        strip = LoopIndex("task", self._tiles.shape[0])
        nest = transforms.restrict(nest, self._tile.name, affine(strip) * _TILES_AT_ONCE, _TILES_AT_ONCE)
        every = box(flat(self._tiles).shape)
        kernel = Kernel(every, (Store(build.load(flat(self._tiles), every), found.image),))
        return kernel, for_each([strip], nest, Binding.TASK)

    def results(self) -> tuple[Kernel, Node]:
        """The same for the second."""
        found, sums, count, panel = self._found, _sums(self._side), self._count, self._panel
        piece = LoopIndex("piece", ceil_div(found.filter.extent, self._filters))
        strip = LoopIndex("block", ceil_div(self._tile.extent, count))
        first, products = affine(strip) * count, Tensor("products", (count, sums, self._filters), FLOAT32)

        *axes, channel = box((sums, self._filters // panel, self._tile.extent, panel, found.channel.extent))
        point, part, tile, lane = axes
        weight = Load(self._kernel.filters, (position_in((piece, point, part, channel, lane)),))
        term = build.apply("mul", self._transformed(affine(tile), affine(point), channel), weight)
        target = _element(products, affine(tile) - first, point, position_in((part, lane)))
        product = Kernel(tuple(axes), (Store(target, Reduce("add", (channel,), term)),))
        blocks = (tile.number, _TILES_AT_ONCE), (lane.number, panel // self._width)
        stream = Stream(weight.tensor, tile, count // _TILES_AT_ONCE, channel.extent * panel)
        tasks, ranges = Tasks(product.axes, {}, {}, stream), {tile.number: (first, count)}
        multiplying = scheduled(product, Schedule(self._width, (lane.number,), blocks), tasks, ranges)

        def product_at(number: Affine | int, own: Affine) -> Load:
            return _element(products, affine(self._tile) - first, number, own)

        finishing: Node = For(self._tile, self._finish(affine(piece) * self._filters, product_at), True)
        finishing = transforms.restrict(finishing, self._tile.name, first, count)
        body = allocate([flat(products)], Memory.SCRATCH, multiplying, finishing)
        return replace(self._kernel, transformed=flat(self._tiles)), for_each(
            [strip, piece], body, Binding.TASK
        )

    def _finish(self, first: Affine, product_at: Callable[[Affine | int, Affine], Load]) -> Node:
        """One tile's results for a task's filters from `first`."""
        found, side, size = self._found, self._side, self._size
        results, limits = (
            Tensor("results", (side, side, self._filters), FLOAT32),
            Tensor("limits", (self._filters,), FLOAT32),
        )
        lane, is_unsafe = LoopIndex("lane", self._filters), Load(Tensor("is_unsafe", (), BOOL), ())

        line, row = LoopIndex("line", size), LoopIndex("row", side)
        columns, (of_terms, of_sums) = (
            Tensor("columns", (side, size, self._filters), FLOAT32),
            _ERROR_FACTORS[side],
        )
        matrix, variances, limit = _matrices(side)[2], _variances(side)[2], build.load(limits, [lane])
        sums = [product_at(affine(line) + k * size, affine(lane)) for k in range(size)]
        down_columns = self._in_vectors(
            lane,
            *(
                (build.load(columns, [k, line, lane]), own)
                for k, own in enumerate(_interpolated(matrix, sums))
            ),
            (limit, build.apply("mul", _squares(variances, sums), _at(line, variances * of_sums**2)), "add"),
        )
        values = _interpolated(matrix, [build.load(columns, [row, k, lane]) for k in range(size)])
        scale = np.finfo(FLOAT32).eps / 2 * math.sqrt(found.channel.extent) / _TOLERANCE
        interpolating = allocate(
            [columns],
            Memory.SCRATCH,
            self._in_vectors(
                lane, (limit, _weighted([of_terms**2], [product_at(size**2 + 1, affine(lane))]))
            ),
            For(line, down_columns),
            For(
                row,
                self._in_vectors(
                    lane, *((build.load(results, [row, k, lane]), own) for k, own in enumerate(values))
                ),
                True,
            ),
            self._in_vectors(lane, (limit, _weighted([scale], [build.apply("sqrt", limit)]))),
        )
        testing = assign(
            is_unsafe, _is_below(product_at(size**2, affine(lane)), build.load(limits, [lane])), "max"
        )

        own, offsets = (
            LoopIndex("filter", found.filter.extent),
            [LoopIndex(name, side) for name in ("down", "across")],
        )
        at = {
            place: corner + affine(offset)
            for place, corner, offset in zip(found.places, self._corner, offsets)
        }
        at |= {**self._batch, found.filter: affine(own)}
        result, limit = (
            build.load(results, [*offsets, affine(own) - first]),
            build.load(limits, [affine(own) - first]),
        )

        def for_pixels(body: Node) -> Node:
            for offset, corner, place in reversed(list(zip(offsets, self._corner, found.places))):
                body = For(
                    offset,
                    body,
                    True,
                    stop=build.as_value(place.extent - corner) if place.extent % side != 0 else None,
                )
            return body

        def for_filters(body: Node) -> Node:
            return transforms.restrict(For(own, body, True), own.name, first, self._filters)

        direct = Kernel((), (Store(result, substitute(found.reduction, at)),))
        along = found.channel.number
        summing = scheduled(
            direct, Schedule(self._width, (along,), ((along, 4),)), Tasks((), {}, {}, None), {}
        )
        mending = for_pixels(when(_is_below(build.apply("abs", result), limit), summing))
        mending = for_filters(when(_is_below(product_at(size**2, affine(own) - first), limit), mending))
        stores = [
            store.map(partial(substitute, values=at))
            for store in self._kernel.replaced({found.reduction: result}).stores
        ]
        storing = for_filters(
            block(*(assign(store.target, store.value, store.combine, store.guard) for store in stores))
        )
        steps = allocate(
            [is_unsafe.tensor],
            Memory.REGISTER,
            assign(is_unsafe, build.FALSE),
            interpolating,
            with_tiles(For(lane, testing), lane.name, self._panel, self._width),
            when(is_unsafe, mending, is_rare=True),
            for_pixels(with_tiles(storing, own.name, self._panel, self._width)),
        )
        return allocate([results, limits], Memory.SCRATCH, steps)
