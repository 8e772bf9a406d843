"""Solving quasi-affine subscripts for their indices: which points of a box land on a given element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pmlang.ir import build
from pmlang.ir.affine import Affine, affine, ceil_div
from pmlang.ir.expr import Expr, Index, Quotient, Remainder, SizeTerm
from pmlang.ir.sizes import common_divisor, rank
from pmlang.ir.traverse import postorder, substitute, to_affine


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


def solve(unknowns: Sequence[Index], equations: Sequence[Equation], first_free: int) -> Solution:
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
            for each, by in terms:
                if by < 0:
                    self.values[each] = each.extent - 1 - self.values[each]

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
