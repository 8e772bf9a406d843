"""Real values on their way to integers: sums of scaled integer terms, and the numbers that round them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pmlang.errors import FeedError
from pmlang.ir import Const, Expr, Index, Label, Statement, Tensor
from pmlang.ir.build import apply, constant, where
from pmlang.ir.dtypes import FLOAT64, Array, DType
from pmlang.ir.guards import is_in_range
from pmlang.ir.traverse import loads

ZERO, ONE = Const(0.0, FLOAT64), Const(1.0, FLOAT64)


def chosen_if(condition: Expr, outcome: bool, value: Expr, other: Expr) -> Expr:
    return where(condition, value, other) if outcome else where(condition, other, value)


@dataclass(frozen=True)
class Widths:
    """Data has `bits` bits, and sums four times as many."""

    bits: int

    @property
    def top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    @property
    def bottom(self) -> int:
        return -self.top - 1

    @property
    def accumulator(self) -> DType:
        return np.dtype(f"int{4 * self.bits}")

    @property
    def product_shift(self) -> int:
        return 2 * self.bits

    @property
    def fraction(self) -> int:
        """The bits below the point that a sum keeps until it is rounded."""
        return self.bits

    @property
    def headroom(self) -> float:
        """The largest multiplier or offset. Several fit in one accumulator."""
        return 2.0 ** (4 * self.bits - 3)


@dataclass(frozen=True)
class Stored:
    """real = scale * (tensor - zero), where the scale is that of `owner`."""

    tensor: Tensor
    zero: int
    owner: Tensor


@dataclass(frozen=True)
class Weights:
    """The static operand of a contraction. It is rounded last, once its factor is known."""

    real: Tensor
    rounded: Tensor
    axes: tuple[Index, ...]  # the tensors' leading axes; the others are summed over


@dataclass(frozen=True)
class Term:
    """factor * the scales of `sources` * (value - zero), or with weights, zero * their sum."""

    value: Expr
    sources: tuple[Stored, ...]
    zero: int = 0
    factor: Expr = ONE
    weights: Weights | None = None
    reduction: Statement | None = None  # the one whose sums it is

    @property
    def work(self) -> int:
        return self.reduction.points if self.reduction else 0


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

    def __add__(self, other: Form) -> Form:
        offset = self.offset if other.offset is ZERO else apply("add", self.offset, other.offset)
        return Form(self.terms + other.terms, offset, (), self.labels + other.labels)

    def map(self, change: Callable[[Expr], Expr]) -> Form:
        """With a linear function of static values applied."""
        terms = tuple(replace(term, factor=change(term.factor)) for term in self.terms)
        return replace(self, terms=terms, offset=ZERO if self.offset is ZERO else change(self.offset))

    def only_if(self, condition: Expr, outcome: bool) -> Form:
        """Zero where a static condition comes out otherwise. Loads that relied on it stay under it."""

        def guarded(term: Term) -> Term:
            if all(map(is_in_range, loads(term.value))):
                return term
            zero = constant(0, term.value.dtype)  # any fill serves, as its factor is 0 there
            return replace(term, value=chosen_if(condition, outcome, term.value, zero))

        form = self.map(lambda each: chosen_if(condition, outcome, each, ZERO))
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


@dataclass
class Calibration:
    """What the samples and the weights showed, and the integer program's parameters so far."""

    magnitudes: dict[Tensor, float]
    tables: dict[Tensor, Array]
    scales: dict[Tensor, float] = field(default_factory=dict)
    parameters: dict[str, Array] = field(default_factory=dict)

    def step(self, tensor: Tensor, levels: int, ceiling: float = np.inf) -> float:
        """The scale that spreads a tensor's range over `levels` steps."""
        if not np.isfinite(magnitude := self.magnitudes[tensor]):
            raise FeedError(f"'{tensor.name}' is infinite or NaN on a sample, so no scale fits it")
        return (magnitude or min(ceiling, 1.0)) / levels

    def scale_of(self, term: Term) -> float:
        return float(np.prod([self.scales[source.owner] for source in term.sources]))

    def define(self, tensor: Tensor, values: Array | float) -> None:
        array = np.asarray(values)
        if not np.isfinite(array).all():
            raise FeedError(f"the weights behind '{tensor.name}' are infinite or NaN, so no scale fits them")
        if tensor.dtype.kind == "i":
            array = np.clip(np.rint(array), np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
        self.parameters[tensor.name] = array.astype(tensor.dtype).reshape(tensor.shape)
