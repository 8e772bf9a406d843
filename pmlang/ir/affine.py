"""Quasi-affine integer expressions, kept in a canonical form by their arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from pmlang.ir.dtypes import INT64
from pmlang.ir.expr import Atom, Expr, Index, Quotient, Remainder, SizeTerm, Symbol
from pmlang.ir.sizes import (
    OpenSize,
    common_divisor,
    exact_quotient,
    least,
    rank,
    scope_of,
    whole_and_rest,
)

Terms = tuple[tuple[Atom, int], ...]


class Affine(Expr):
    """offset + the sum of atom * coefficient. It lies between `low` and `high`, both included.

    Coefficients and bounds may be open sizes.
    """

    __slots__ = ("high", "low", "offset", "terms")
    __match_args__ = ("terms", "offset")

    def __init__(self, terms: Terms, offset: int, /) -> None:
        super().__init__(INT64, tuple([atom for atom, _ in terms]))
        low = high = offset
        for atom, by in terms:
            rises = by > 0 if type(by) is not OpenSize else by.scope.decide(by)
            low += by * (atom.low if rises else atom.high)
            high += by * (atom.high if rises else atom.low)
        self.terms, self.offset, self.low, self.high = terms, offset, low, high
        self.scope = self.scope or scope_of(low, high)

    @property
    def order(self) -> tuple[Any, ...]:
        return tuple((atom.order, rank(by)) for atom, by in self.terms), self.offset

    @property
    def is_linear(self) -> bool:
        """Whether it has no division and no gather, so that each index has a fixed stride."""
        return all(isinstance(atom, Index | Symbol | SizeTerm) for atom, _ in self.terms)

    @property
    def varying(self) -> Terms:
        """The terms that aren't sizes."""
        return (
            tuple([term for term in self.terms if type(term[0]) is not SizeTerm])
            if self.scope
            else self.terms
        )

    @property
    def constant(self) -> int:
        """The offset, with the terms that are sizes."""
        if not self.scope:
            return self.offset
        return sum([atom.size * by for atom, by in self.terms if type(atom) is SizeTerm], self.offset)

    def is_within(self, extent: int) -> bool:
        """Whether its bounds show it to lie from 0 to `extent - 1`."""
        return least(self.low) >= 0 and least(extent - self.high) > 0

    def coefficient(self, atom: Atom) -> int:
        return next((by for term, by in self.terms if term is atom), 0)

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.offset + other)
        other = other if isinstance(other, Affine) else affine(other)
        return linear(self.terms + other.terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> Affine:
        if isinstance(factor, OpenSize):
            return Affine(tuple((atom, by * factor) for atom, by in self.varying), 0) + self.constant * factor
        terms = tuple((atom, by * factor) for atom, by in self.terms) if factor else ()
        return Affine(terms, self.offset * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | int) -> Affine:
        return self + -other

    def __rsub__(self, other: int) -> Affine:
        return -self + other

    @lru_cache(maxsize=8192)  # noqa: B019 (instances are interned)
    def __floordiv__(self, divisor: int) -> Affine:
        if divisor < 0:
            return -self // -divisor
        whole, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return whole + rest.low // divisor
        if found := rest._coarsen(divisor):
            unit, coarse, _ = found
            return whole + coarse // (divisor // unit)
        for atom, by in rest.terms:
            if isinstance(atom, Quotient) and by == 1:
                return whole + (atom.dividend + (rest - affine(atom)) * atom.divisor) // (
                    atom.divisor * divisor
                )
        match rest.terms:
            case ((Remainder(dividend, period), 1),) if divides(divisor, period) and rest.offset == 0:
                return whole + dividend // divisor % (period // divisor)
        return whole + affine(Quotient(rest, divisor))

    @lru_cache(maxsize=8192)  # noqa: B019 (instances are interned)
    def __mod__(self, divisor: int) -> Affine:
        if divisor < 0:
            return -(-self % -divisor)
        _, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor
        if found := rest._coarsen(divisor):
            unit, coarse, fine = found
            return coarse % (divisor // unit) * unit + fine
        for atom, by in rest.terms:
            if isinstance(atom, Remainder) and divides(divisor, atom.divisor * by):
                return (rest + (atom.dividend - affine(atom)) * by) % divisor
        return affine(Remainder(rest, divisor))

    def _split(self, unit: int) -> tuple[Affine, Affine]:
        """(whole, rest) such that this is whole * unit + rest."""
        terms, (units, left) = self.varying, whole_and_rest(self.constant, unit)
        whole = tuple((atom, by // unit) for atom, by in terms if divides(unit, by))
        rest = tuple((atom, by) for atom, by in terms if not divides(unit, by))
        return Affine(whole, 0) + units, Affine(rest, 0) + left

    def _coarsen(self, divisor: int) -> tuple[int, Affine, Affine] | None:
        """(unit, coarse, fine): this is coarse * unit + fine, 0 <= fine < unit, and unit | divisor."""
        units = {common_divisor(by, divisor) for _, by in self.varying} - {1}
        for unit in sorted(units, key=rank, reverse=True):
            coarse, fine = self._split(unit)
            carry = fine.low // unit
            if carry == fine.high // unit:
                return unit, coarse + carry, fine - carry * unit
        return None


def divides(unit: int, size: int) -> bool:
    """Whether it does so for every call."""
    return size % unit == 0 if type(size) is type(unit) is int else exact_quotient(size, unit) is not None


def affine(value: Atom | int) -> Affine:
    """An atom, a number or a size as an Affine. An index with one value is 0."""
    if isinstance(value, OpenSize):
        terms = [(SizeTerm(value.scope.size({part: 1})), by) for part, by in value.terms if part]  # type: ignore[arg-type]
        return linear(terms, dict(value.terms).get((), 0))
    if isinstance(value, int):
        return Affine((), value)
    if value.low == value.high and not value.can_fail:
        return affine(value.low)
    return Affine(((value, 1),), 0)


def linear(terms: Iterable[tuple[Atom, int]], offset: int = 0) -> Affine:
    """The canonical sum of terms, in which d * (x // d) + x % d is x again."""
    merged: dict[Atom, int] = {}
    for atom, by in terms:
        merged[atom] = merged.get(atom, 0) + by
    for atom, by in merged.items():
        if isinstance(atom, Remainder) and by != 0:
            quotient = atom.dividend // atom.divisor
            if all(merged.get(part) == scale * by * atom.divisor for part, scale in quotient.varying):
                whole, removed = atom.dividend * by, quotient * (-by * atom.divisor)
                rejoined = [*merged.items(), (atom, -by), *removed.terms, *whole.terms]
                return linear(rejoined, offset + removed.offset + whole.offset)
    return Affine(
        tuple(sorted((term for term in merged.items() if term[1] != 0), key=lambda t: t[0].order)), offset
    )


def box(shape: Sequence[int], first: int = 0) -> tuple[Index, ...]:
    """One index per axis, numbered from `first`."""
    return tuple(map(Index, range(first, first + len(shape)), shape))


@lru_cache(1 << 10)
def positions(shape: tuple[int, ...]) -> tuple[Affine, ...]:
    """The subscripts of an array's element at `box(shape)`."""
    return tuple(map(affine, box(shape)))


def box_shape(indices: Iterable[Index]) -> tuple[int, ...]:
    return tuple([index.extent for index in indices])


def renumbered(indices: Sequence[Index], first: int = 0) -> tuple[tuple[Index, ...], dict[Index, Affine]]:
    """A box with the extents of some indices, and the substitution that puts it in their place."""
    loops = box(box_shape(indices), first)
    return loops, dict(zip(indices, map(affine, loops)))


def points(indices: Iterable[Index]) -> int:
    """How many a box of indices has."""
    return math.prod(box_shape(indices))


def ravel(subscripts: Sequence[Affine], shape: Sequence[int]) -> Affine:
    """The row-major position of an element."""
    terms, offset, stride = list[tuple[Atom, int]](), 0, 1
    for subscript, extent in zip(reversed(subscripts), reversed(shape), strict=True):
        terms += [(atom, by * stride) for atom, by in subscript.varying]
        offset, stride = offset + subscript.constant * stride, stride * extent
    return linear(terms) + offset if isinstance(offset, OpenSize) else linear(terms, offset)


def unravel(position: Affine, shape: Sequence[int]) -> tuple[Affine, ...]:
    """The subscripts of the element at a row-major position."""
    if 0 in shape:
        return (affine(0),) * len(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(position // stride % extent for stride, extent in zip(strides, shape))


def ceil_div(count: Any, unit: Any) -> Any:
    """Division rounded up, of integers, arrays or sizes."""
    return -(-count // unit)
