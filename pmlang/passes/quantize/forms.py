"""Real values on their way to integers: fixed-point tensors, and sums of scaled integer terms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pmlang.ir import Const, Expr, Index, Label, Tensor
from pmlang.ir.build import apply, constant
from pmlang.ir.dtypes import FLOAT64, DType
from pmlang.ir.guards import is_in_range
from pmlang.ir.padding import chosen_if
from pmlang.ir.traverse import loads

ZERO, ONE = Const(0.0, FLOAT64), Const(1.0, FLOAT64)


def top_of(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def type_of(bits: int) -> DType:
    return np.dtype(f"int{max(bits, 8)}")


@dataclass(frozen=True)
class Widths:
    """The array's data has `bits` bits, and its sums and the SIMD lanes four times as many."""

    bits: int

    @property
    def lane(self) -> int:
        return 4 * self.bits

    @property
    def accumulator(self) -> DType:
        return type_of(self.lane)

    @property
    def fraction(self) -> int:
        """The bits below the point that a value keeps until it is rounded."""
        return self.bits

    @property
    def wide_peak(self) -> float:
        """Where the largest calibrated value of a wide tensor lies. The lanes hold 32 times as much."""
        return 2.0 ** (self.lane - 6)

    @property
    def term_limit(self) -> float:
        """The largest term or offset. Eight fit in one lane."""
        return 2.0 ** (self.lane - 4)


@dataclass(frozen=True)
class Fixed:
    """real = scale * (tensor - zero), and is expected to stay within `peak` of 0."""

    tensor: Tensor
    bits: int
    scale: float
    peak: float
    zero: float = 0
    gains: Tensor | None = None  # a static factor of the scale, for each channel


@dataclass(frozen=True)
class Weights:
    """The static operand of a contraction. It is rounded last, once its multiplier is known."""

    real: Expr
    rounded: Tensor
    axes: tuple[Index, ...]  # the leading axes of `rounded`
    over: tuple[Index, ...]  # the others, which are summed


@dataclass(frozen=True)
class Term:
    """factor * scale * (value - zero), or with weights, zero * their sum. `peak` leaves out the factor."""

    value: Expr
    scale: float
    peak: float
    zero: float = 0
    factor: Expr = ONE
    weights: Weights | None = None
    work: int = 0  # the points of the reduction whose result it is

    @classmethod
    def of(cls, value: Expr, source: Fixed) -> Term:
        return cls(value, source.scale, source.peak, source.zero)


@dataclass(frozen=True)
class Form:
    """The sum of terms and a static offset, then the max or min with each bound in turn."""

    terms: tuple[Term, ...] = ()
    offset: Expr = ZERO
    bounds: tuple[tuple[str, Form], ...] = ()
    labels: tuple[Label, ...] = ()

    @property
    def all_terms(self) -> tuple[Term, ...]:
        return self.terms + tuple(term for _, bound in self.bounds for term in bound.terms)

    @property
    def only_term(self) -> Term | None:
        """If it is one term with one factor for all its elements, and has no weights to round."""
        if len(self.terms) != 1 or self.bounds or self.terms[0].weights or self.terms[0].factor.indices:
            return None
        return self.terms[0]

    def __add__(self, other: Form) -> Form:
        offset = self.offset if other.offset is ZERO else apply("add", self.offset, other.offset)
        terms = {term.value: term for term in self.terms}
        for term in other.terms:
            twin = terms.get(term.value)
            terms[term.value] = replace(term, factor=apply("add", twin.factor, term.factor)) if twin else term
        return Form(tuple(terms.values()), offset, (), self.labels + other.labels)

    def map(self, change: Callable[[Expr], Expr]) -> Form:
        """With a linear function of static values applied."""
        terms = tuple(replace(term, factor=change(term.factor)) for term in self.terms)
        return replace(self, terms=terms, offset=ZERO if self.offset is ZERO else change(self.offset))

    def times(self, number: float) -> Form:
        return self.map(lambda part: apply("mul", part, Const(float(number), FLOAT64)))

    def plus(self, number: float) -> Form:
        return self + Form(offset=Const(float(number), FLOAT64))

    def only_if(self, condition: Expr, outcome: bool) -> Form:
        """Zero where a static condition comes out otherwise. Loads that relied on it stay under it."""

        def guarded(term: Term) -> Term:
            if all(map(is_in_range, loads(term.value))):
                return term
            zero = constant(0, term.value.dtype)  # any fill serves, as its factor is 0 there
            return replace(term, value=chosen_if(condition, outcome, term.value, zero))

        form = self.map(lambda part: chosen_if(condition, outcome, part, ZERO))
        return replace(form, terms=tuple(map(guarded, form.terms)))

    def bounded(self, op: str, bound: Form) -> Form:
        return replace(self, bounds=(*self.bounds, (op, bound)), labels=self.labels + bound.labels)

    @property
    def ceiling(self) -> float | None:
        """If the bounds are constants that clamp to [0, c], c. Saturation can then stand for them."""
        low, high = -np.inf, np.inf
        for op, bound in self.bounds:
            if bound.terms or not isinstance(bound.offset, Const):
                return None
            choose = max if op == "max" else min
            low, high = choose(low, bound.offset.value), choose(high, bound.offset.value)
        return high if low == 0 and high > 0 else None
