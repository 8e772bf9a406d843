"""Tiling as substitution: an index becomes `size * counter + offset + lane`.

Index arithmetic then shows which loads are contiguous and which guards are settled, and interning shows
what the points of a tile share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from pmlang.ir import Affine, Apply, Const, Expr, Index, Load, Quotient, Remainder, affine
from pmlang.ir.affine import linear
from pmlang.ir.build import as_affine, as_value
from pmlang.ir.traverse import postorder, to_affine, with_operands

# A kernel's own indices have numbers below these.
LANE = 1 << 20
FIRST_COUNTER = LANE + 1

# Where the outcome of an operation on two integers changes, in terms of their difference.
_THRESHOLDS = {"lt": [0], "ge": [0], "le": [1], "gt": [1], "eq": [0, 1], "ne": [0, 1], "min": [0], "max": [0]}


class Piece(NamedTuple):
    """`tiles` of `size` points each, from the point `first`."""

    first: int
    tiles: int
    size: int


def pieces(extent: int, size: int) -> list[Piece]:
    whole, rest = divmod(extent, size)
    return [
        each for each in (Piece(0, whole, size), Piece(whole * size, 1, rest)) if each.tiles and each.size
    ]


def vectors(start: Affine, size: int, width: int) -> Iterator[tuple[Affine, int]]:
    """The positions in a tile, `width` at a time, each with its number of lanes."""
    for offset in range(0, size, width):
        lanes = min(width, size - offset)
        yield start + offset + affine(Index(LANE, lanes)), lanes


def whole_lanes(lanes: int) -> int:
    """The shortest vector with room for them, which is a power of two."""
    return 1 << (lanes - 1).bit_length()


def lanes_of(expr: Expr) -> Index | None:
    for index in expr.indices:
        if index.number == LANE:
            return index
    return None


def is_bound(expr: Expr) -> bool:
    return all(index.number >= LANE for index in expr.indices)


def lane_step(position: Affine) -> tuple[Affine, int | None, int]:
    """The first lane's position, the step from lane to lane unless it varies, and the number of lanes."""
    lane = lanes_of(position)
    if lane is None:
        return position, 0, 1
    start = Affine(tuple(term for term in position.terms if term[0] is not lane), position.offset)
    return start, None if lane in start.indices else position.coefficient(lane), lane.extent


@lru_cache(4096)
def step_along(position: Affine, index: Index, width: int) -> int | None:
    """The step from lane to lane, if `index` were cut into vectors."""
    if position.is_linear:
        return position.coefficient(index)
    tiles = Index(FIRST_COUNTER, max(index.extent // width, 1))
    at, _ = next(vectors(affine(tiles) * width, min(width, index.extent), width))
    return lane_step(to_affine(substitution({index: at})(position)))[1]


def substitution(values: Mapping[Index, Affine]) -> Callable[[Expr], Expr]:
    """A function that replaces free indices. It leaves alone a reduction that binds them again."""
    done: dict[Expr, Expr] = {**values}  # type: ignore[dict-item]
    indices = frozenset(values)

    def visit(expr: Expr) -> Expr:
        if indices.isdisjoint(expr.indices):
            return expr
        if (found := done.get(expr)) is None:
            found = done[expr] = rebuilt(expr)
        return found

    def rebuilt(expr: Expr) -> Expr:
        """Rendering spends most of its time here, so the usual cases skip the general simplifier."""
        if isinstance(expr, Affine):
            parts = [(visit(atom), by) for atom, by in expr.terms]
            sums = [(part if isinstance(part, Affine) else to_affine(part), by) for part, by in parts]
            terms = [(atom, own * by) for part, by in sums for atom, own in part.terms]
            return linear(terms, expr.offset + sum([part.offset * by for part, by in sums]))
        if (
            isinstance(expr, Apply)
            and expr.op == "where"
            and isinstance(test := visit(expr.operands[0]), Const)
        ):
            return as_value(visit(expr.operands[1 if test.value else 2]))
        operands = tuple(map(visit, expr.operands))
        if (
            isinstance(expr, Apply)
            and expr.dtype.kind == "f"
            and isinstance(operands[0], Apply | Load)
            and expr.op != "where"
        ):
            return Apply(expr.op, operands, expr.dtype)
        return with_operands(expr, operands)

    return visit


def interior(roots: Iterable[Expr]) -> dict[Index, range]:
    """For some counters, the middle values, at which tests of indices all come out the same."""
    ranges: dict[Index, range] = {}
    for margin in (margin for part in postorder(*roots) for margin in _margins(part)):
        counters = [index for index in margin.indices if index.number >= FIRST_COUNTER]
        if len(counters) != 1 or not margin.is_linear:
            continue
        (counter,) = counters
        by = margin.coefficient(counter)
        rest, middle = margin - affine(counter) * by, counter.extent // 2
        if rest.high + by * middle < 0:
            rest, by = -rest - 1, -by
        if rest.low + by * middle >= 0:
            old = ranges.get(counter, range(counter.extent))
            start, stop = (-(rest.low // by), old.stop) if by > 0 else (0, rest.low // -by + 1)
            ranges[counter] = range(max(old.start, start), min(old.stop, stop))
    return {counter: span for counter, span in ranges.items() if len(span) < counter.extent}


def _margins(expr: Expr) -> list[Affine]:
    """Expressions whose signs settle `expr`."""
    if isinstance(expr, Quotient | Remainder):
        dividend, period = expr.dividend, expr.divisor
        wraps = range(dividend.low // period + 1, dividend.high // period + 1)
        return [dividend - each * period for each in wraps] if len(wraps) <= 2 else []
    if isinstance(expr, Apply) and expr.op in _THRESHOLDS:
        first, second = map(as_affine, expr.operands)
        if first is not None and second is not None:
            return [first - second - each for each in _THRESHOLDS[expr.op]]
    return []
