"""Fixed-point arithmetic: real values as sums of scaled integer terms, and the numbers that round them.

Each elementary function is a polynomial on a short interval, to which shifts or a clamp bring the argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from pmlang.errors import FeedError, MissingValueError
from pmlang.ir import Apply, Const, Expr, Index, Label, Load, Program, Tensor
from pmlang.ir.build import apply, cast, constant, load
from pmlang.ir.dtypes import FLOAT64, INT64, Array, DType
from pmlang.ir.guards import is_in_range
from pmlang.ir.padding import chosen_if
from pmlang.ir.primitives import erf as real_erf
from pmlang.ir.traverse import in_order, loads
from pmlang.passes.quantize.calibration import StaticValues
from pmlang.passes.quantize.operands import Names, element_of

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

    @property
    def term(self) -> Term:
        return Term.of(element_of(self.tensor), self)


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
    def work(self) -> int:
        """The points of the largest reduction among its terms."""
        return max((term.work for term in self.all_terms), default=0)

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


Scaled = tuple[Expr, float]  # integers, and what 1 stands for

_INT32 = type_of(32)
EXPONENT_FRACTION, LOGARITHM_FRACTION, ARGUMENT_FRACTION = 12, 20, 15
# What 1 stands for in the argument of `exp`, so that the bits above the fraction count halvings.
EXPONENT_UNIT = math.log(2) / 2**EXPONENT_FRACTION
# Past these arguments the function is taken to be 1. They give the least error at the degrees used below.
REACH = {"erf": 2.3, "tanh": 4.1}


_whole = lru_cache(1 << 10)(constant)  # every use of a function has the same ones


def with_number(op: str, value: Expr, number: float) -> Expr:
    return apply(op, value, _whole(round(number), value.dtype))


def shifted_product(a: Expr, b: Expr, shift: int) -> Expr:
    """a * b >> shift in the type of `a`, without losing the product's high bits."""
    return cast(with_number("rshift", apply("mul", cast(a, INT64), cast(b, INT64)), shift), a.dtype)


def saturated(value: Expr, bits: int) -> Expr:
    match value:
        case Apply("cast", (product,)) if product.dtype == INT64:
            value = product  # the lanes saturate it, where its type would wrap
    top = top_of(bits)
    return cast(with_number("min", with_number("max", value, -top - 1), top), type_of(bits))


@cache
def _fitted(function: Callable[[Array], Array], powers: range, reach: float = 0) -> tuple[float, ...]:
    """The coefficients with the least largest error on [0, 1], by Lawson's reweighted least squares.

    With a `reach`, they fit the function up to there, and give 1 at the end.
    """
    points = np.linspace(0, 1, 257)
    basis, wanted = points[:, None] ** np.array(powers), function(points * (reach or 1))
    importance, shares = np.ones_like(points), np.ones_like(points)
    if reach:
        wanted[-1], importance[-1] = 1, 1000
    for _ in range(30):
        weights = importance * np.sqrt(shares)
        coefficients = np.linalg.lstsq(basis * weights[:, None], wanted * weights)[0]
        shares *= np.abs(basis @ coefficients - wanted) * importance + 1e-9
        shares /= shares.sum()
    return tuple(coefficients.round(7).tolist())  # so that every machine's LAPACK gives the same words


def _horner(x: Expr, fraction: int, coefficients: Sequence[float]) -> Scaled:
    """A polynomial of x / 2 ** fraction in [0, 1]. Its leading coefficient goes into the scale for free."""
    *lower, leading = coefficients
    *rest, second = (coefficient / abs(leading) for coefficient in lower)
    working = min(29 - math.ceil(math.log2(sum(map(abs, coefficients)) / abs(leading))), 2 * fraction)
    value = apply("add" if leading > 0 else "sub", constant(round(second * 2**fraction), _INT32), x)
    bits = fraction
    for coefficient in reversed(rest):
        value = with_number(
            "add", shifted_product(value, x, bits + fraction - working), coefficient * 2**working
        )
        bits = working
    return value, abs(leading) / 2**bits


def _odd(x: Expr, even: Expr, coefficients: Sequence[float]) -> Scaled:
    """x times a polynomial of `even`, which is its square or its magnitude."""
    value, scale = _horner(even, ARGUMENT_FRACTION, coefficients)
    return shifted_product(value, x, ARGUMENT_FRACTION), scale


def erf(argument: Expr) -> Scaled:
    """Within 0.0012, of argument * REACH / 2 ** 15."""
    x = cast(saturated(argument, 16), _INT32)
    return _odd(x, shifted_product(x, x, ARGUMENT_FRACTION), _fitted(real_erf, range(1, 10, 2), REACH["erf"]))


def tanh(argument: Expr) -> Scaled:
    """Within 0.0007, of argument * REACH / 2 ** 15."""
    x = cast(saturated(argument, 16), _INT32)
    return _odd(x, apply("abs", x), _fitted(np.tanh, range(1, 8), REACH["tanh"]))


def _half_turn(x: Array) -> Array:
    return np.sin(np.pi * x)


def sine(argument: Expr) -> Scaled:
    """Within 0.0005, of argument / 2 ** 16 turns."""
    x = cast(cast(argument, type_of(16)), _INT32)
    return _odd(x, shifted_product(x, x, ARGUMENT_FRACTION), _fitted(_half_turn, range(1, 8, 2)))


def _halving(x: Array) -> Array:
    return np.exp2(-x)


def halved(times: Expr, bits: int, is_coarse: bool, is_positive: bool) -> Scaled:
    """2 ** (-times / 2 ** bits), and at most 1: within 0.03% of itself, or if coarse, within 0.3%."""
    times = with_number("min", times if is_positive else with_number("max", times, 0), 31 << bits)
    fraction = with_number("and_", times, 2**bits - 1)
    value, scale = _horner(fraction, bits, _fitted(_halving, range(3 if is_coarse else 4)))
    return apply("rshift", value, with_number("and_", with_number("rshift", times, bits), 31)), scale


def _log2_of_one_plus(x: Array) -> Array:
    return np.log2(1 + x)


def log2(x: Expr) -> Expr:
    """(log2(x) - 30) * 2 ** 20, within 0.0002. What is below 1 counts as 1."""
    x = with_number("max", x, 1)
    doublings: Expr | None = None
    for places in (16, 8, 4, 2, 1):  # a binary search for the leading bit, which ends up as bit 30
        shift = cast(with_number("lt", x, 2 ** (31 - places)), _INT32)
        shift = with_number("mul", shift, places) if places > 1 else shift
        x, doublings = apply("lshift", x, shift), apply("add", doublings, shift) if doublings else shift
    assert doublings
    excess = with_number("sub", with_number("rshift", x, 30 - ARGUMENT_FRACTION), 2**ARGUMENT_FRACTION)
    value, scale = _odd(excess, excess, _fitted(_log2_of_one_plus, range(1, 5)))
    part = shifted_product(value, constant(round(scale * 2 ** (LOGARITHM_FRACTION + 30)), _INT32), 30)
    return apply("sub", part, with_number("mul", doublings, 2**LOGARITHM_FRACTION))


class Rounding:
    """Makes the integer program's weights. Without `statics` they get no values."""

    def __init__(self, program: Program, widths: Widths, statics: StaticValues | None) -> None:
        self.widths, self.statics, self.names = widths, statics, Names(program)
        self.tensors: list[Tensor] = []
        self.values: dict[str, Array] = {}
        self._shared: dict[Hashable, tuple[Load, Load]] = {}
        self.missing: MissingValueError | None = None  # why some numbers are only stand-ins

    def declare(self, stem: str, indices: Iterable[Index], dtype: DType) -> Load:
        axes = list(indices)
        self.tensors.append(self.names.tensor(stem, (index.extent for index in axes), dtype))
        return load(self.tensors[-1], axes)

    def _define(self, tensor: Tensor, values: Array) -> None:
        if self.statics:
            limits = np.iinfo(tensor.dtype)
            rounded = np.clip(np.rint(values), limits.min, limits.max)
            self.values[tensor.name] = rounded.astype(tensor.dtype).reshape(tensor.shape)

    def table(self, expr: Expr, indices: Sequence[Index] = (), may_be_infinite: bool = False) -> Array:
        """A static expression's values, with an axis for each index. Stand-ins have axes of length 1."""
        if isinstance(expr, Const) or not self.statics:
            return np.full([1] * len(indices), expr.value if isinstance(expr, Const) else 1.0)
        try:
            values = self.statics.table(expr, indices)
        except MissingValueError as error:
            self.statics, self.missing = None, error
            return self.table(expr, indices)
        if (np.isnan(values) if may_be_infinite else ~np.isfinite(values)).any():
            name = next((element.tensor.name for element in loads(expr)), "a constant")
            raise FeedError(f"the weights behind '{name}' are infinite or NaN, so no scale fits them")
        return values

    def bound(self, form: Form) -> float:
        """The largest magnitude that a form and its partial sums are expected to reach."""

        def largest(expr: Expr) -> float:
            return float(np.abs(self.table(expr, in_order(expr.indices))).max())

        total = sum(largest(term.factor) * term.peak for term in form.terms) + largest(form.offset)
        return max([total, *(self.bound(bound) for _, bound in form.bounds if bound.terms)])

    def shared_weights(
        self, stem: str, real: Expr, axes: tuple[Index, ...], over: tuple[Index, ...]
    ) -> tuple[Load, Load]:
        """Weights that are rounded once for all their uses, and their scale for each of `axes`."""
        if (real, axes, over) not in self._shared:
            rounded = self.declare(f"{stem}.weights", axes + over, type_of(8))
            scales = self.names.tensor(f"{stem}.scales", (index.extent for index in axes), FLOAT64)
            values = self.table(real, axes + over)
            if self.statics:
                values = np.broadcast_to(values, rounded.tensor.shape).reshape(*scales.shape, -1)
                steps = np.abs(values).max(-1).astype(np.float64) / top_of(self.widths.bits)
                self._define(rounded.tensor, values / np.where(steps, steps, 1)[..., None])
                self.statics.define(scales, np.asarray(steps))
            self._shared[real, axes, over] = rounded, load(scales, axes)
        return self._shared[real, axes, over]

    def _numbers(self, stem: str, values: Array, indices: Sequence[Index]) -> Expr:
        """One number is an immediate, and several are a table."""
        if not indices:
            return constant(round(values.item()), self.widths.accumulator)
        table = self.declare(stem, indices, self.widths.accumulator)
        self._define(table.tensor, np.broadcast_to(values, table.tensor.shape))
        return table

    def fixed(
        self, form: Form, stem: str, unit: float, *, peak_bits: int, base: float = 0, is_shared: bool = False
    ) -> Expr:
        """real / unit + base, which is expected to take `peak_bits` bits.

        With `is_shared` the unit wasn't calibrated for this form, so a term that has it needs no multiplier.
        """
        value = self._sum(form, stem, unit, peak_bits, base, is_shared)
        for op, bound in form.bounds:
            value = apply(op, value, self._sum(bound, stem, unit, peak_bits, base, is_shared))
        return value

    def _sum(self, form: Form, stem: str, unit: float, peak_bits: int, base: float, is_shared: bool) -> Expr:
        plain = [term for term in form.terms if not term.weights]
        spread = form.offset.indices.union(*(term.factor.indices for term in plain if term.zero))
        # The array's bias can carry the offset, which saves an addition.
        carrier = next(
            (term for term in form.terms if term.weights and spread <= set(term.weights.axes)), None
        )
        axes = list(carrier.weights.axes) if carrier and carrier.weights else in_order(spread)
        offset = self.table(form.offset, axes, may_be_infinite=True).astype(np.float64) / unit + base
        for term in plain:
            if term.zero:
                offset = offset - self.table(term.factor, axes) * (term.scale * term.zero / unit)
        limit = self.widths.term_limit if form.terms else self.widths.term_limit / 2
        offset = np.clip(offset, -limit, limit) if is_shared else np.clip(offset, -4 * limit, 4 * limit)
        has_offset = form.offset is not ZERO or base or any(term.zero for term in plain)
        parts: list[tuple[bool, Expr]] = []  # whether each is subtracted
        for term in form.terms:
            if term.weights:
                carried = offset if term is carrier and has_offset else np.zeros(()) if term.zero else None
                parts.append((False, self._with_weights(term, stem, unit, peak_bits, carried)))
            elif is_shared and term.scale == unit and getattr(term.factor, "value", 0) in (1, -1):
                parts.append((self.table(term.factor).item() < 0, cast(term.value, self.widths.accumulator)))
            else:
                parts.append((False, self._scaled(term, stem, unit)))
        if is_shared and not carrier and form.offset.indices and not any(term.zero for term in plain):
            parts.append((False, self._mask(form.offset, unit, base, limit)))
        elif not carrier and (has_offset or all(is_subtracted for is_subtracted, _ in parts)):
            parts.append((False, self._numbers(f"{stem}.offset", offset, axes)))
        # What is broadcast is added up first, on fewer rows.
        (_, value), *others = sorted(
            parts, key=lambda part: (part[0], len(part[1].indices)) if len(parts) > 2 else part[:1]
        )
        for is_subtracted, part in others:
            value = apply("sub" if is_subtracted else "add", value, part)
        return value

    def _mask(self, offset: Expr, unit: float, base: float, limit: float) -> Expr:
        """No calibration enters it, so it stays a formula of the graph's own table, which can then be fed."""
        steps = with_number(
            "add", apply("round", apply("mul", offset, constant(1 / unit, offset.dtype))), base
        )
        return cast(with_number("min", with_number("max", steps, -limit), limit), self.widths.accumulator)

    def _scaled(self, term: Term, stem: str, unit: float) -> Expr:
        axes, lane = in_order(term.factor.indices), self.widths.lane
        gain = self.table(term.factor, axes) * (term.scale / unit)
        shift = min(max(lane - 2 - math.frexp(np.abs(gain).max())[1], 0), 2 * lane - 2)
        numbers = np.clip(gain * 2.0**shift, -top_of(lane), top_of(lane))
        multiplier = self._numbers(f"{stem}.multiplier", numbers, axes)
        return shifted_product(cast(term.value, self.widths.accumulator), multiplier, shift)

    def _with_weights(self, term: Term, stem: str, unit: float, peak_bits: int, offset: Array | None) -> Expr:
        """(sums + bias) * multiplier. The multiplier is chosen first and the weights' scale to suit it."""
        weights, widths = term.weights, self.widths
        assert weights
        value = cast(term.value, widths.accumulator)
        bias = None if offset is None else self.declare(f"{stem}.bias", weights.axes, widths.accumulator)
        offset = np.zeros(()) if offset is None else offset
        multiplier = self.declare(f"{stem}.multiplier", weights.axes, widths.accumulator)
        shift = max(widths.lane - 1 - peak_bits, widths.bits + 1)
        gain = self.table(term.factor, weights.axes) * (term.scale / unit)
        real = self.table(weights.real, weights.axes + weights.over)
        if self.statics:
            real = np.broadcast_to(real, weights.rounded.shape).reshape(*multiplier.tensor.shape, -1)
            top = top_of(widths.bits)
            needed = np.maximum(real.max(-1), -real.min(-1)) * np.abs(gain) / top
            needed = np.maximum(needed, np.abs(offset) / widths.term_limit)
            shift = max(min(shift, widths.lane - 1 - math.frexp(needed.max())[1]), 0)
            whole = np.clip(np.ceil(needed * 2.0**shift), 1, top_of(widths.lane))
            steps = np.asarray(gain * 2.0**shift / whole, np.promote_types(real.dtype, np.float32))
            self._define(weights.rounded, np.clip(real * steps[..., None], -top, top))
            self._define(multiplier.tensor, whole)
            totals = self.values[weights.rounded.name].reshape(real.shape).sum(-1) if term.zero else 0
            if bias:
                self._define(bias.tensor, offset * 2.0**shift / whole - term.zero * totals)
        return shifted_product(apply("add", value, bias) if bias else value, multiplier, shift)
