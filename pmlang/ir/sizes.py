"""Open sizes: integers whose values come with each call.

An `OpenSize` stands wherever an extent, a stride or a bound may, and has an integer's arithmetic. A question
that the ranges of its variables don't settle is answered for the call in hand, and leaves a guard in its
`SizeScope`. So what is compiled is right wherever the guards hold, and code that knows nothing of open sizes
only narrows them. `==` alone leaves no guard: it says whether two sizes are one expression.

A choice that affects only speed is a `heuristic`, or reads `hint`. A proof that may fail asks `is_at_most`.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object  # were it really an int, `range` would take it without a guard

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_BY_HINTS = ContextVar("by_hints", default=False)


class Variable:
    """A size that a call gives. Guards narrow its range."""

    def __init__(self, name: str, number: int, hint: int, low: int, high: int) -> None:
        self.text, self.number, self.hint, self.low, self.high = name, number, hint, low, high
        self.order: tuple[int, int, str] = (0, number, name)


class Floor:
    """A quotient that doesn't simplify. The divisor is positive."""

    def __init__(self, dividend: int, divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.text = f"({bracketed(dividend)} // {bracketed(divisor)})"
        self.hint = hint(dividend) // max(hint(divisor), 1)
        self.order = (1, len(self.text), self.text)  # so it comes after those inside it

    @property
    def low(self) -> int:
        return min(least(self.dividend) // bound for bound in self._divisors)

    @property
    def high(self) -> int:
        return max(most(self.dividend) // bound for bound in self._divisors)

    @property
    def _divisors(self) -> tuple[int, int]:
        return max(least(self.divisor), 1), max(most(self.divisor), 1)


Factor = Variable | Floor
Monomial = tuple[Factor, ...]
Polynomial = dict[Monomial, int]


class SizeScope:
    """The open sizes of one compilation. `values` are those of the call in hand, and no guard is negative."""

    def __init__(self) -> None:
        self.variables: list[OpenSize] = []
        self.values: tuple[int, ...] = ()
        self.guards: dict[OpenSize, None] = {}
        self.known: dict[Any, int] = {}  # the values of sizes and factors, for the call in hand
        self.lower_bounds: dict[OpenSize, int] = {}
        self.facts: list[OpenSize] = []  # the guards that don't follow from the ranges
        self._sizes: dict[frozenset[tuple[Monomial, int]], OpenSize] = {}
        self._floors: dict[tuple[int, int], Floor] = {}

    def variable(self, name: str, value: int, typical: int, low: int, high: int) -> OpenSize:
        is_plain = name.replace(".", "_").isidentifier() and name not in map(str, self.variables)
        name = name if is_plain else f"<{name} #{len(self.variables)}>"  # equal texts must mean equal sizes
        size = self.size({(Variable(name, len(self.variables), typical, low, high),): 1})
        assert isinstance(size, OpenSize)
        self.variables.append(size)
        self.values += (value,)
        self.guards |= {size - low: None, -size + high: None}
        return size

    def size(self, polynomial: Polynomial) -> int:
        terms = frozenset(term for term in polynomial.items() if term[1])
        if not any(monomial for monomial, _ in terms):
            return polynomial.get((), 0)
        if terms not in self._sizes:
            self._sizes[terms] = OpenSize(self, terms)
        return self._sizes[terms]

    def floor(self, dividend: int, divisor: int) -> int:
        if (dividend, divisor) not in self._floors:
            self._floors[dividend, divisor] = Floor(dividend, divisor)
        return self.size({(self._floors[dividend, divisor],): 1})

    def bind(self, values: tuple[int, ...]) -> None:
        if values != self.values:
            self.values, self.known = values, {}

    def admits(self, values: tuple[int, ...]) -> bool:
        """Bind them, and say whether every guard holds. Earlier guards keep later ones' divisors positive."""
        self.bind(values)
        return all(guard.value >= 0 for guard in self.guards)

    def decide(self, margin: int) -> bool:
        """Whether something is at least 0 for the call in hand, and so for each that the guards admit."""
        holds = current(margin) >= 0
        self.require(margin if holds else -margin - 1)
        return holds

    def require(self, margin: int) -> None:
        """Add the guard that something is at least 0, as it is for the call in hand."""
        if not isinstance(margin, OpenSize) or least(margin) >= 0:
            return
        self.guards[margin] = None
        if len(variables := margin.variables) == 1:
            self._narrow(variables.pop(), margin)
        if least(margin) < 0:
            self.facts.append(margin)
        self.lower_bounds.clear()

    def _narrow(self, variable: Variable, margin: OpenSize) -> None:
        """Move each end of its range inwards, by bisection, to where the margin holds."""
        values, ends = self.values, []
        for end in (variable.low, variable.high):
            good, bad = values[variable.number], end

            def holds(value: int) -> bool:
                self.bind((*values[: variable.number], value, *values[variable.number + 1 :]))
                return margin.value >= 0

            good = end if holds(end) else good
            while abs(good - bad) > 1:
                good, bad = (middle, bad) if holds(middle := (good + bad) // 2) else (good, middle)
            ends.append(good)
        self.bind(values)
        variable.low, variable.high = ends
        size = self.variables[variable.number]
        self.guards |= {size - variable.low: None, -size + variable.high: None}
        self.lower_bounds.clear()


class OpenSize(_Integer):
    """A polynomial in variables and quotients. Equal ones are identical, and a constant one is an int."""

    __array_ufunc__ = None  # so that NumPy's integers defer to it

    def __init__(self, scope: SizeScope, terms: Iterable[tuple[Monomial, int]]) -> None:
        self.scope = scope
        self.terms = tuple(sorted(terms, key=lambda term: _monomial_order(term[0]), reverse=True))
        self.hint = sum(by * math.prod([part.hint for part in factors]) for factors, by in self.terms)
        spelled = [
            "*".join([str(by)] * (by != 1 or not factors) + [part.text for part in factors])
            for factors, by in self.terms
        ]
        self.text = " + ".join(spelled).replace("+ -", "- ").replace("- 1*", "- ")
        self.rank = self.hint + (1 + zlib.crc32(self.text.encode())) / 2**33  # sorts it among numbers
        if self.hint < 1 <= self.value:  # as in n - 400 with 192 for n, which would leave an axis empty
            self.hint = self.value
        self._results: dict[tuple[Callable[..., int], int], int] = {}

    def __repr__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else self.text

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an open size has no meaning outside its compilation")

    @property
    def value(self) -> int:
        """For the call in hand. Reading it leaves no guard."""
        known = self.scope.known
        if (total := known.get(self)) is None:
            total = 0
            for factors, product in self.terms:
                for factor in factors:
                    if isinstance(factor, Variable):
                        product *= self.scope.values[factor.number]
                    else:
                        product *= current(factor.dividend) // (current(factor.divisor) or 1)
                total += product
            known[self] = total
        return total

    @property
    def variables(self) -> set[Variable]:
        found: set[Variable] = set()
        for factor in {factor for factors, _ in self.terms for factor in factors}:
            parts = () if isinstance(factor, Variable) else (factor.dividend, factor.divisor)
            found.update(*[part.variables for part in parts if isinstance(part, OpenSize)])
            found.update([factor] if isinstance(factor, Variable) else [])
        return found

    def _with(self, operation: Callable[[Any, Any, SizeScope], int], other: Any) -> Any:
        if not isinstance(other, int | OpenSize):
            if not isinstance(other, np.integer):
                return NotImplemented
            other = int(other)
        if (found := self._results.get((operation, other))) is None:
            found = self._results[operation, other] = operation(self, other, self.scope)
        return found

    def __add__(self, other: Any) -> Any:
        return int(self) + other if isinstance(other, float) else self._with(_sum, other)

    def __mul__(self, other: Any) -> Any:
        return int(self) * other if isinstance(other, float) else self._with(_product, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return self._with(_quotient, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self, self.scope) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self if isinstance(other, int) else NotImplemented

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        is_product = type(exponent) is int and 0 <= exponent <= _MOST_FACTORS
        return math.prod([self] * exponent) if is_product else int(self) ** exponent

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __ge__(self, other: Any) -> bool:
        if isinstance(other, float):
            return other < 0 if math.isinf(other) else self >= math.ceil(other)
        return rank(self - other) >= 0 if _BY_HINTS.get() else self.scope.decide(self - other)

    def __le__(self, other: Any) -> bool:
        return -self >= -other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return not is_equal(self, 0)

    def __index__(self) -> int:
        value = self.hint if _BY_HINTS.get() else self.value
        is_equal(self, value)
        return value

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def bit_length(self) -> int:
        return int(self).bit_length()


_MOST_FACTORS = 8


def heuristic(choose: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a function whose every answer leads to right values. In it, open sizes compare as their hints."""

    @wraps(choose)
    def by_hints(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        before = _BY_HINTS.set(True)
        try:
            return choose(*arguments, **named)
        finally:
            _BY_HINTS.reset(before)

    return by_hints


def hint(size: int) -> int:
    """A typical value, for choices that affect only speed."""
    return size.hint if isinstance(size, OpenSize) else size


def current(size: int) -> int:
    """The value for the call in hand, with no guard."""
    return size.value if isinstance(size, OpenSize) else size


def current_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([size.value if isinstance(size, OpenSize) else size for size in shape])


def rank(size: int) -> float:
    """A key that sorts sizes the same way in every process."""
    return size.rank if isinstance(size, OpenSize) else size


def is_open(*sizes: int) -> bool:
    return OpenSize in map(type, sizes)


def scope_of(*sizes: int) -> SizeScope | None:
    for size in sizes:
        if type(size) is OpenSize:
            return size.scope
    return None


def is_equal(a: int, b: int) -> bool:
    """Whether two sizes have one value, which leaves a guard."""
    return a == b or (is_open(a, b) and a >= b and a <= b)


def is_at_most(a: int, b: int) -> bool:
    """Whether it is so for every call."""
    return least(b - a) >= 0


def is_below(a: int, b: int) -> bool:
    """a < b, with a guard even in a heuristic."""
    margin = b - a - 1
    return margin.scope.decide(margin) if isinstance(margin, OpenSize) else margin >= 0


def room_for(a: int, b: int) -> int:
    """The greater of two counts, or their sum if that depends on the call."""
    return a if is_at_most(b, a) else b if is_at_most(a, b) else a + b


def as_extent(size: int) -> int:
    """Axes of sizes 0 and 1 simplify, so an open one must have at least 2 elements."""
    return int(size) if isinstance(size, OpenSize) and size < 2 else size


def most(size: int) -> int:
    return -least(-size)


def least(size: int) -> int:
    """A lower bound, under the guards so far."""
    if not isinstance(size, OpenSize):
        return size
    bounds = size.scope.lower_bounds
    if size not in bounds:
        bounds[size] = _least_in_box(size)
        bounds[size] = max([bounds[size], *_least_without_floor(size)])
        for fact in size.scope.facts if bounds[size] < 0 else ():
            for place in range(len(fact.terms) - (not fact.terms[-1][0])):
                times = size.scope.size(_divided(dict(size.terms), *fact.terms[place]))
                if times != 0 and _least_in_box(times) >= 0:
                    bounds[size] = max(bounds[size], _least_in_box(size - times * fact))
    return bounds[size]


def _least_in_box(size: int) -> int:
    """Each factor is written as its least value plus a rise, and then each term is bounded alone."""
    if not isinstance(size, OpenSize):
        return size
    risen: Polynomial = {}
    for factors, by in size.terms:
        expanded: Polynomial = {(): by}
        for factor in factors:
            expanded = _times(expanded, {(factor,): 1, (): factor.low})
        for rises, coefficient in expanded.items():
            risen[rises] = risen.get(rises, 0) + coefficient
    return sum(
        by * math.prod([factor.high - factor.low for factor in rises])
        for rises, by in risen.items()
        if by < 0 or not rises
    )


def _least_without_floor(size: OpenSize) -> list[int]:
    """For q = p // d, the product q * d lies from p - d + 1 to p."""
    floors = [factor for factors, _ in size.terms for factor in factors if isinstance(factor, Floor)]
    if not floors:
        return []
    floor, scope = max(floors, key=lambda factor: factor.order), size.scope
    slope = scope.size(_divided(dict(size.terms), (floor,), 1))
    rest, scale = size - slope * scope.size({(floor,): 1}), floor.divisor
    if (exact := exact_quotient(slope, scale)) is not None:
        slope, scale = exact, 1
    if isinstance(scale, OpenSize) or least(slope) < 0 < most(slope):
        return []
    product = floor.dividend - (floor.divisor - 1) * (least(slope) >= 0)
    return [-(-least(slope * product + rest * scale) // scale)]


def _polynomial(size: int) -> Polynomial:
    return dict(size.terms) if isinstance(size, OpenSize) else {(): size}


def _monomial_order(factors: Monomial) -> tuple[Any, ...]:
    return len(factors), [factor.order for factor in reversed(factors)]


def bracketed(size: int) -> str:
    return f"({size})" if " " in str(size) or "*" in str(size) else str(size)


def _sum(a: int, b: int, scope: SizeScope) -> int:
    total = _polynomial(a)
    for factors, by in _polynomial(b).items():
        total[factors] = total.get(factors, 0) + by
    return scope.size(total)


def _product(a: int, b: int, scope: SizeScope) -> int:
    return scope.size(_times(_polynomial(a), _polynomial(b)))


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for left, by in a.items():
        for right, other in b.items():
            factors = tuple(sorted(left + right, key=lambda factor: factor.order))
            product[factors] = product.get(factors, 0) + by * other
    return product


def _divided(polynomial: Polynomial, factors: Monomial, by: int) -> Polynomial:
    """The terms that are multiples of one term, each divided by it."""
    quotient: Polynomial = {}
    for monomial, coefficient in polynomial.items():
        if coefficient % by == 0 and all(
            monomial.count(factor) >= factors.count(factor) for factor in factors
        ):
            left = list(monomial)
            for factor in factors:
                left.remove(factor)
            quotient[tuple(left)] = coefficient // by
    return quotient


def whole_and_rest(size: int, unit: int) -> tuple[int, int]:
    """size = whole * unit + rest, by long division, which brings in no quotient. The unit is positive."""
    if not is_open(size, unit):
        return divmod(size, unit)
    if not isinstance(unit, OpenSize):
        assert isinstance(size, OpenSize)
        constant = _polynomial(size).get((), 0)
        whole = size.scope.size(_divided(dict(size.terms), (), unit) | {(): constant // unit})
        return whole, size - whole * unit
    whole = 0
    while (step := unit.scope.size(_divided(_polynomial(size), *unit.terms[0]))) != 0:
        whole, size = whole + step, size - step * unit
    return whole, size


def exact_quotient(size: int, unit: int) -> int | None:
    """size / unit, if that is whole for every call."""
    whole, rest = whole_and_rest(size, unit)
    return whole if rest == 0 else None


def truncated_quotient(a: int, b: int) -> int:
    """a / b, rounded towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def common_divisor(*sizes: int) -> int:
    """A positive number or size that divides them all, or 0 if there are none."""
    if not is_open(*sizes):
        return math.gcd(*sizes)
    for size in map(abs, sizes):
        if size != 0 and all(exact_quotient(other, size) is not None for other in sizes):
            return size
    terms = [term for size in sizes if size != 0 for term in _polynomial(size).items()]
    shared = [
        factor
        for place, factor in enumerate(terms[0][0])
        if all(factors.count(factor) > terms[0][0][:place].count(factor) for factors, _ in terms)
        and factor.low > 0
    ]
    scope = next(size.scope for size in sizes if isinstance(size, OpenSize))
    return scope.size({tuple(shared): math.gcd(*(by for _, by in terms))})


def _quotient(dividend: int, divisor: int, scope: SizeScope) -> int:
    if not scope.decide(divisor):
        return -dividend // -divisor
    if not scope.decide(divisor - 1):
        raise ZeroDivisionError("integer division by zero")
    whole, rest = whole_and_rest(dividend, divisor)
    guess = current(rest) // current(divisor)
    if is_at_most(guess * divisor, rest) and is_at_most(rest + 1, (guess + 1) * divisor):
        return whole + guess
    if isinstance(rest, OpenSize) and not isinstance(divisor, OpenSize):
        constant = _polynomial(rest).get((), 0)
        if rest.terms[0][1] < 0:
            return whole - (divisor - 1 - rest) // divisor
        if (unit := math.gcd(divisor, *(by for factors, by in rest.terms if factors))) > 1:
            return whole + ((rest - constant) // unit + constant // unit) // (divisor // unit)
        match rest.terms[0], len(rest.terms) - bool(constant):
            case ((Floor() as inner,), 1), 1:
                return whole + (inner.dividend + constant * inner.divisor) // (inner.divisor * divisor)
    return whole + scope.floor(rest, divisor)


@dataclass(frozen=True)
class StoredSize:
    """A size as plain data. A factor is a variable's number, or a dividend and a divisor."""

    terms: tuple[tuple[tuple[int | tuple[StoredSize, StoredSize], ...], int], ...]

    @staticmethod
    def of(size: int) -> StoredSize:
        def stored(factor: Factor) -> int | tuple[StoredSize, StoredSize]:
            if isinstance(factor, Variable):
                return factor.number
            return StoredSize.of(factor.dividend), StoredSize.of(factor.divisor)

        return StoredSize(tuple((tuple(map(stored, part)), by) for part, by in _polynomial(size).items()))

    def within(self, scope: SizeScope) -> int:
        def size(factor: int | tuple[StoredSize, StoredSize]) -> int:
            if isinstance(factor, int):
                return scope.variables[factor]
            return scope.floor(factor[0].within(scope), factor[1].within(scope))

        return sum(by * math.prod(map(size, factors)) for factors, by in self.terms)
