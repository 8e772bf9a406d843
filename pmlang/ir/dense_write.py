"""A Write with quasi-affine subscripts, turned round so that each element gathers what lands on it.

That takes solving the subscripts for their indices: which points of a box land on a given element.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from pmlang.ir import build
from pmlang.ir.affine import Affine, affine, box, box_shape, ceil_div, points, positions, renumbered
from pmlang.ir.definitions import Definitions
from pmlang.ir.expr import Apply, Const, Expr, Index, Quotient, Reduce, Remainder, SizeTerm
from pmlang.ir.guards import axis_margins, conjuncts, facts, has_data_bounds, is_in_range
from pmlang.ir.primitives import ORDERINGS, identity
from pmlang.ir.program import Write, counters_in
from pmlang.ir.sizes import common_divisor, rank
from pmlang.ir.traverse import loads, postorder, substitute, to_affine


class Equation(NamedTuple):
    """subscript == position, on an axis of this extent."""

    subscript: Affine
    position: Affine
    extent: int


@dataclass(frozen=True)
class Solution:
    """Each point that lands on the position, once, as `free` runs over its box.

    A value of `free` counts only if every index is within its extent and `conditions` hold.
    """

    values: dict[Index, Affine]
    free: tuple[Index, ...]
    conditions: tuple[Expr, ...]

    def range_of(self, index: Index) -> Expr:
        return build.within(self.values[index], index.extent)

    @property
    def guard(self) -> Expr:
        return build.all_of([*self.conditions, *map(self.range_of, self.values)])


@lru_cache(1 << 10)  # layers repeat their subscripts
def solve(axes: tuple[Index, ...], subscripts: tuple[Affine, ...], shape: tuple[int, ...]) -> Solution:
    """The points of a box whose subscripts are those of the element at `box(shape)`."""
    return _solved(axes, list(map(Equation, subscripts, positions(shape), shape)), len(shape))


def _solved(unknowns: Sequence[Index], equations: Sequence[Equation], first_free: int) -> Solution:
    """Solve for some indices, and number the free ones from `first_free`.

    An index that no subscript uses is free. The positions may use indices with the unknowns' numbers.
    """
    solver = _Solver(first_free)
    private = {index: solver.unknown(index.extent) for index in unknowns}
    renamed = {index: affine(stand_in) for index, stand_in in private.items()}
    for subscript, position, _ in _rejoined(equations):
        solver.require(to_affine(substitute(subscript, renamed)), position)
    addressed = {index for equation in equations for index in equation.subscript.indices}
    for index in unknowns:
        if index not in addressed:
            solver.release(private[index])
    solver.run()
    for released in private.values():
        if released not in solver.values:
            solver.release(released)
    values = {index: solver.values.pop(stand_in) for index, stand_in in private.items()}
    auxiliary = [build.within(value, index.extent) for index, value in solver.values.items()]
    conditions = [condition for condition in (*solver.conditions, *auxiliary) if condition is not build.TRUE]
    return Solution(values, tuple(solver.free), tuple(conditions))


def _divisions(subscript: Affine) -> int:
    return sum(not isinstance(atom, Index) for atom, _ in subscript.varying)


def _rejoined(equations: Sequence[Equation]) -> list[Equation]:
    """(p // 6 == a, p % 6 == b) -> p == 6*a + b."""
    pending = list(equations)
    while True:
        for high, low in itertools.permutations([e for e in pending if not e.subscript.is_linear], 2):
            joined = high.subscript * low.extent + low.subscript
            if _divisions(joined) < _divisions(high.subscript) + _divisions(low.subscript):
                pending.remove(low)
                position = high.position * low.extent + low.position
                pending[pending.index(high)] = Equation(joined, position, high.extent * low.extent)
                break
        else:
            return pending


class _Solver:
    """Linear equations, each held as a sum of unknowns and the known value that it must have."""

    def __init__(self, first_free: int) -> None:
        self.values: dict[Index, Affine] = {}
        self.free: list[Index] = []
        self.conditions: list[Expr] = []
        self._first_free = first_free
        self._numbers = itertools.count(-1, -1)  # no statement has negative ones
        self._pending: list[tuple[Affine, Affine]] = []
        self._divided: dict[tuple[Affine, int], tuple[Affine, Affine]] = {}

    def unknown(self, extent: int) -> Index:
        return Index(next(self._numbers), extent)

    def _counter(self, extent: int) -> Affine:
        if extent == 1:
            return affine(0)
        self.free.append(Index(self._first_free + len(self.free), extent))
        return affine(self.free[-1])

    def release(self, unknown: Index) -> None:
        self.values[unknown] = self._counter(unknown.extent)

    def require(self, subscript: Affine, position: Affine) -> None:
        """Add an equation. Each division in it becomes two more unknowns and an equation of its own."""
        linear: dict[Expr, Affine] = {}
        for expr in postorder(subscript):
            match expr:
                case Index() | SizeTerm():
                    linear[expr] = affine(expr)
                case Affine(terms, offset):
                    linear[expr] = sum((linear[atom] * by for atom, by in terms), affine(offset))
                case Quotient(dividend, divisor) | Remainder(dividend, divisor):
                    if (dividend, divisor) not in self._divided:
                        low, high = dividend.low // divisor, dividend.high // divisor
                        whole = affine(self.unknown(high - low + 1)) + low
                        rest = affine(self.unknown(divisor))
                        self._divided[dividend, divisor] = whole, rest
                        self._pending.append((linear[dividend] - whole * divisor - rest, affine(0)))
                    linear[expr] = self._divided[dividend, divisor][isinstance(expr, Remainder)]
        self._pending.append((linear[subscript], position))

    def _open_terms(self, total: Affine) -> list[tuple[Index, int]]:
        return [(a, by) for a, by in total.terms if isinstance(a, Index) and a not in self.values]

    def run(self) -> None:
        while self._pending:
            total, target = min(self._pending, key=lambda equation: len(self._open_terms(equation[0])))
            self._pending.remove((total, target))
            terms = self._open_terms(total)
            for atom, by in total.terms:
                if isinstance(atom, Index) and atom in self.values:
                    target -= self.values[atom] * by
            # An unknown with a negative coefficient is counted from its other end.
            target -= total.constant + sum(by * (atom.extent - 1) for atom, by in terms if by < 0)
            self._solve(sorted(((atom, abs(by)) for atom, by in terms), key=lambda t: rank(t[1])), target)
            for unknown, by in terms:
                if by < 0:
                    self.values[unknown] = unknown.extent - 1 - self.values[unknown]

    def _solve(self, terms: list[tuple[Index, int]], target: Affine) -> None:
        """Make a sum of unknowns, in order of their positive coefficients, equal the target."""
        if not terms:
            self.conditions.append(build.apply("eq", target, affine(0)))
            return
        if (common := common_divisor(*(by for _, by in terms))) > 1:
            self.conditions.append(build.apply("eq", target % common, affine(0)))
            terms, target = [(atom, by // common) for atom, by in terms], target // common
        if len(terms) == 1:
            self.values[terms[0][0]] = target
            return
        for cut in range(1, len(terms)):  # digits, which don't overlap
            unit = common_divisor(*(by for _, by in terms[cut:]))
            if sum(by * (atom.extent - 1) for atom, by in terms[:cut]) < unit:
                self._solve(terms[:cut], target % unit)
                self._solve([(atom, by // unit) for atom, by in terms[cut:]], target // unit)
                return
        shortest, step = min(terms, key=lambda term: rank(term[0].extent))
        others = [term for term in terms if term[0] is not shortest]
        # The others make only multiples of the stride, so only every stride-th value of this one can fit.
        stride = math.gcd(*(by for _, by in others))
        phase = target * pow(int(step), -1, stride) % stride
        skipped = self._counter(ceil_div(shortest.extent, stride))
        self.values[shortest] = phase + skipped * stride
        whole, part = divmod(step, stride)
        carried = target // stride if part == 1 else (target - phase * part) // stride
        remaining = carried - phase * whole - skipped * step
        self._solve([(atom, by // stride) for atom, by in others], remaining)


# How many times the Write's own work the dense form may take.
_MAX_WASTE = 16


def dense_body(
    shape: tuple[int, ...], axes: tuple[Index, ...], body: Expr, write: Write, definitions: Definitions
) -> Expr | None:
    """The written tensor's element at `box(shape)`, or None for a real scatter."""
    count, size = points(axes), math.prod(shape)
    if count == 0:
        return _base(write)
    if any(subscript.can_fail for subscript in write.subscripts) or isinstance(body, Reduce):
        return None
    if size == 0 or write.guard is build.FALSE:
        return _base(write)
    if counters_in(*write.subscripts) or has_data_bounds(write.guard):
        return None
    addressed = frozenset().union(*(subscript.indices for subscript in write.subscripts))
    if write.combine is None and not any(part.can_fail for part in (body, write.guard)):
        last = {i: affine(i.extent - 1) for i in axes if i not in addressed | write.guard.indices}
        body, axes = substitute(body, last), tuple(index for index in axes if index not in last)
    solution = solve(axes, write.subscripts, shape)
    if not solution.free:
        return _placed(write, solution, substitute(body, solution.values))
    if write.combine is None:
        return None
    repeats = points(solution.free)
    overlaps = repeats > points(index for index in axes if index not in addressed)
    is_direct = solution.guard is build.TRUE and all(value.is_linear for value in solution.values.values())
    if not overlaps and not is_direct:
        return _folded_then_placed(shape, axes, body, write, definitions)
    if size * repeats > _MAX_WASTE * (count + size):
        return None
    if _is_ragged_product(body, write, addressed, size):
        return _folded_then_placed(shape, axes, body, write, definitions)
    total = _by_phase(shape, axes, body, write, definitions) or _fold(body, write, write.guard, solution)
    if _starts_empty(write):
        return total
    if isinstance(total, Reduce):
        total = build.whole(definitions.tabulate(shape, total, ".total"))
    return build.apply(write.combine, _base(write), total)


def _base(write: Write) -> Expr:
    return write.base if isinstance(write.base, Const) else build.whole(write.base)


def _neutral(write: Write) -> Const:
    assert write.combine is not None
    return build.constant(identity(write.combine, write.base.dtype), write.base.dtype)


def _starts_empty(write: Write) -> bool:
    return write.combine is not None and write.base is _neutral(write)


def _under(solution: Solution, guard: Expr, value: Expr, other: Expr) -> Expr:
    """`value` at the points that the solution and the write's own guard both allow."""
    guard = substitute(guard, solution.values)
    if loads(guard):  # which are in range only at the solution's points
        return build.where(solution.guard, build.where(guard, value, other), other)
    return _only_if([solution.guard, guard], value, other)


def _only_if(conditions: Sequence[Expr], value: Expr, other: Expr) -> Expr:
    distinct = dict.fromkeys(part for condition in conditions for part in conjuncts(condition))
    return build.where(build.all_of(list(distinct)), value, other)


def _placed(write: Write, solution: Solution, value: Expr) -> Expr:
    base = _base(write)
    if write.combine and not _starts_empty(write):
        value = build.apply(write.combine, base, value)
    return _under(solution, write.guard, value, base)


def _folded_then_placed(
    shape: tuple[int, ...], axes: tuple[Index, ...], body: Expr, write: Write, definitions: Definitions
) -> Expr | None:
    """Fold over the indices that the subscripts don't use, so that gaps in the result cost nothing."""
    kept = [index for index in axes if any(index in subscript.indices for subscript in write.subscripts)]
    compact, (loops, moved) = box_shape(kept), renumbered(kept)
    can_wait = write.guard.indices.issubset(kept) and _needs_no_guard(body, write)
    first, later = (build.TRUE, write.guard) if can_wait else (write.guard, build.TRUE)
    inner = Write(tuple(map(affine, kept)), _neutral(write), write.combine, first)
    total = dense_body(compact, axes, body, inner, definitions)
    assert total is not None
    subscripts = tuple(to_affine(substitute(subscript, moved)) for subscript in write.subscripts)
    value = build.whole(definitions.tabulate(compact, total, ".total"))
    outer = replace(write, subscripts=subscripts, guard=substitute(later, moved))
    return dense_body(shape, loops, value, outer, definitions)


def _needs_no_guard(body: Expr, write: Write) -> bool:
    """Whether the guard depends on indices alone, and the body may be evaluated where it fails."""
    return not loads(write.guard) and (write.guard is build.TRUE or all(map(is_in_range, loads(body))))


def _is_contraction(body: Expr, write: Write) -> bool:
    """Whether it sums a product whose two factors each have an index of their own, and need no guard."""
    match body:
        case Apply("mul", (a, b)) if write.combine == "add" and _needs_no_guard(body, write):
            return not (a.indices <= b.indices or b.indices <= a.indices)
    return False


def _is_ragged_product(body: Expr, write: Write, addressed: frozenset[Index], size: int) -> bool:
    """Whether it is a matrix product in a window whose phases have unequal numbers of taps.

    Both factors would need padding, so the product is better taken first, if its result isn't too large.
    """
    windows = [subscript for subscript in write.subscripts if _stride(subscript) > 1]
    is_ragged = any(min(index.extent for index in window.indices) % _stride(window) for window in windows)
    is_small = points(addressed) <= _MAX_WASTE * size
    return is_ragged and is_small and _is_contraction(body, write) and not body.indices <= addressed


def _fold(body: Expr, write: Write, guard: Expr, solution: Solution) -> Expr:
    assert write.combine is not None
    term = _under(solution, guard, substitute(body, solution.values), _neutral(write))
    return build.reduce(write.combine, solution.free, term) if solution.free else term


def _stride(subscript: Affine) -> int:
    """The step of a window's longest index."""
    if not subscript.is_linear or len(subscript.terms) < 2:
        return 1
    return abs(max(subscript.terms, key=lambda term: (term[0].high, abs(term[1])))[1])


def _by_phase(
    shape: tuple[int, ...], axes: tuple[Index, ...], body: Expr, write: Write, definitions: Definitions
) -> Expr | None:
    """A strided window's sum, with each position split into a multiple of the stride and a phase.

    Which taps reach a position depends only on its phase, so each operand then has linear subscripts.
    """
    strides = [_stride(subscript) for subscript in write.subscripts]
    if max(strides, default=1) == 1 or not _is_contraction(body, write):
        return None
    phased: list[int] = []
    equations, places = [], []
    for subscript, stride, index in zip(write.subscripts, strides, box(shape)):
        shift = -subscript.low % stride
        phased.append(ceil_div(index.extent + shift, stride))
        position = affine(box(phased)[-1]) * stride
        places.append((affine(index) + shift) // stride)
        if stride > 1:
            phased.append(stride)
            position += affine(box(phased)[-1])
            places.append((affine(index) + shift) % stride)
        equations.append(Equation(subscript, position - shift, index.extent))
    # Positions past either end are never read, so they need no guard.
    ends = set(axis_margins(write.subscripts, shape))
    guard = build.all_of([test for test in conjuncts(write.guard) if not _says_only(test, ends)])
    total = _fold(body, write, guard, _solved(axes, equations, len(phased)))
    return build.load(definitions.tabulate(tuple(phased), total, ".phases"), places)


def _says_only(condition: Expr, margins: set[Affine]) -> bool:
    is_ordering = isinstance(condition, Apply) and condition.op in ORDERINGS
    return is_ordering and not margins.isdisjoint(facts([(condition, True)]))
