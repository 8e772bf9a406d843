"""Whether two accesses to an array can meet, by Fourier-Motzkin elimination over the loops around them.

The answer errs only towards yes: what isn't linear, such as a gather's subscript, may have any value.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Expr,
    Load,
    Loop,
    Quotient,
    Remainder,
    Statement,
    Tensor,
    affine,
    build,
)
from pmlang.ir.dtypes import BOOL, INT64
from pmlang.ir.expr import SizeTerm
from pmlang.ir.guards import conjuncts, facts, split_guard
from pmlang.ir.primitives import identity
from pmlang.ir.program import Step
from pmlang.ir.sizes import is_open, least, most
from pmlang.ir.traverse import has_loads, loads, rewrite
from pmlang.passes.loops.arrays import guard_of, margins, target_of

_MOST_CONSTRAINTS = 200  # elimination can square their number with each variable


class Access(NamedTuple):
    element: Load
    known: tuple[Affine, ...]  # at least 0 wherever it is made
    writes: bool = False
    fold: str | None = None  # if it only folds a value into the element


class Accumulation(NamedTuple):
    """target = target ∘ term ∘ term ..., where each term has an operation of its own: the fold, or `sub`."""

    fold: str
    terms: list[tuple[str, Expr]]


def accumulation(statement: Statement) -> Accumulation | None:
    """A product of floats isn't one, since its parts could overflow where the whole doesn't."""
    target, body = target_of(statement), statement.body
    if statement.write and statement.write.combine:
        return Accumulation(statement.write.combine, [(statement.write.combine, body)])
    found = _terms(body, target) if is_one_to_one(statement) and target.dtype.kind in "iuf" else None
    folds = {"add" if op == "sub" else op for op, _ in found or ()}
    if not found or len(folds) > 1 or (folds == {"mul"} and target.dtype.kind == "f"):
        return None
    return Accumulation(folds.pop(), found)


def _terms(value: Expr, target: Load) -> list[tuple[str, Expr]] | None:
    if value is target:
        return []
    match value:
        case Apply("add" | "sub" | "mul" | "max" | "min" as op, operands):
            for total, term in [operands] if op == "sub" else [operands, operands[::-1]]:
                if target not in loads(term) and (found := _terms(total, target)) is not None:
                    return [*found, (op, term)]
        case Apply("where", (test, chosen, other)) if target in (chosen, other) and target not in loads(test):
            test, value = (test, chosen) if other is target else (build.negate(test), other)
            if (found := _terms(value, target)) is not None:
                return [(op, build.where(test, term, neutral(op, term))) for op, term in found]
    return None


def neutral(op: str, like: Expr) -> build.Const:
    return build.constant(identity("add" if op == "sub" else op, like.dtype), like.dtype)


def is_one_to_one(statement: Statement) -> bool:
    """Whether each of its axes has a subscript to itself, so that no two points write one element."""
    axes = set(statement.axes)
    alone = [axes & at.indices for at in target_of(statement).subscripts if at.is_linear]
    return all({axis} in alone or axis.extent == 1 for axis in axes)


def accesses(step: Step, known: Sequence[Affine] = ()) -> Iterator[Access]:
    if isinstance(step, Loop):
        yield from (Access(load, tuple(known)) for load in loads(step.trips))
        for inner in step.body:
            yield from accesses(inner, [*known, *margins(step)])
        return
    guard, target, folding = guard_of(step), target_of(step), accumulation(step)
    yield from (Access(load, tuple(known)) for load in loads(guard))
    known = (*known, *facts([(guard, True)]))
    yield Access(target, known, True, folding and folding.fold)
    yield from (Access(load, known) for load in loads(*target.subscripts))
    for value in [term for _, term in folding.terms] if folding else [step.body]:
        test, term, _ = split_guard(Statement(step.out, step.axes, value))
        yield from (Access(load, known) for load in loads(test))
        yield from (Access(load, (*known, *facts([(test, True)]))) for load in loads(term))


class Dependences:
    """Those among the steps of an imperative Loop's body, through the arrays that it carries.

    `known` are at least 0 wherever the loop is reached.
    """

    def __init__(self, loop: Loop, known: Sequence[Affine]) -> None:
        self.loop, known = loop, [*known, *margins(loop)]
        self.shared = frozenset(counter for margin in known for counter in margin.indices) | {*loop.counters}
        self.shared -= {loop.counter}
        self.accesses = {
            step: [access for access in accesses(step, known) if access.element.tensor in loop.results]
            for step in loop.body
        }

    def conflicts(self, first: Step, second: Step, folds_commute: bool) -> Iterator[tuple[Access, Access]]:
        """The pairs of their accesses whose order matters, if they meet."""
        for one, other in itertools.product(self.accesses[first], self.accesses[second]):
            commute = folds_commute and one.fold and one.fold == other.fold
            if one.element.tensor is other.element.tensor and (one.writes or other.writes) and not commute:
                yield one, other

    def meet(self, one: Access, other: Access, *gaps: Affine) -> bool:
        """Whether they can reach one element where each gap, which is taken at the second access and less
        its terms at the first, is at least 0. The gap `counter - 1` says that the second is on a later trip.
        """
        return may_meet(one, other, self.shared, gaps)

    def is_carried(self, first: Step, second: Step, folds_commute: bool = False) -> bool:
        """Whether the second depends on an earlier trip's first."""
        later = Affine(((self.loop.counter, 1),), -1)
        return any(self.meet(*pair, later) for pair in self.conflicts(first, second, folds_commute))

    @property
    def has_independent_trips(self) -> bool:
        steps = [step for step, made in self.accesses.items() if made]
        return not any(self.is_carried(first, second) for first in steps for second in steps)


# The sum of each variable times its coefficient, and a constant.
_Linear = tuple[dict[int, int], int]


@lru_cache(4096)
def may_meet(one: Access, other: Access, shared: frozenset[Expr], gaps: tuple[Affine, ...] = ()) -> bool:
    """The `shared` atoms have one value at both. `Dependences.meet` says what gaps are."""
    variables: dict[Hashable, int] = {}
    equations: list[_Linear] = []
    at_least_zero: list[_Linear] = []

    def linear(*parts: tuple[Affine, int, int]) -> _Linear:
        """The sum of expressions, each at one of the two accesses and with a sign."""
        terms, constant = dict[int, int](), 0
        for expr, side, sign in parts:
            constant += sign * expr.offset
            for atom, by in expr.terms:
                is_shared = atom in shared or (atom.indices <= shared and not has_loads(atom))
                unknown, by = (affine(atom) * by, 1) if is_open(by) else (atom, by)  # a product is a variable
                key = unknown if is_shared else (unknown, side)
                if key not in variables:
                    number = variables[key] = len(variables)
                    at_least_zero.extend(
                        [({number: 1}, -least(unknown.low)), ({number: -1}, most(unknown.high))]
                    )
                    if unknown is atom and is_open(atom.high) and not isinstance(atom, SizeTerm):
                        at_least_zero.append(linear((atom.high - affine(atom), side, 1)))
                    if unknown is atom and isinstance(atom, Quotient | Remainder):
                        whole = Affine(((Quotient(atom.dividend, atom.divisor), atom.divisor),), 0)
                        rest = Affine(((Remainder(atom.dividend, atom.divisor), 1),), 0)
                        equations.append(
                            linear((atom.dividend, side, 1), (whole, side, -1), (rest, side, -1))
                        )
                terms[variables[key]] = terms.get(variables[key], 0) + sign * by
        return {variable: by for variable, by in terms.items() if by}, constant

    pairs = zip(one.element.subscripts, other.element.subscripts)
    equations += [linear((first, 0, 1), (second, 1, -1)) for first, second in pairs]
    known = [linear((fact, side, 1)) for side, access in enumerate((one, other)) for fact in access.known]
    known += [linear((gap, 1, 1), (gap - gap.offset, 0, -1)) for gap in gaps]
    return _is_satisfiable(equations, known + at_least_zero)


def can_hold(known: Sequence[Affine]) -> bool:
    """Whether some expressions may all be at least 0."""
    nowhere = build.load(Tensor("", (), INT64), ())
    return may_meet(Access(nowhere, tuple(known)), Access(nowhere, ()), frozenset())


def without_settled_tests(steps: Sequence[Step], known: Sequence[Affine] = ()) -> Iterator[Step]:
    """Without the checks and the parts of guards that follow from the rest, and from the Loops' ranges."""

    def proved(expr: Expr) -> Expr | None:
        if isinstance(expr, Apply) and expr.op == "where":
            return build.where(_unsettled(expr.operands[0], known), *expr.operands[1:])
        position = expr.value if isinstance(expr, Checked) else None
        if not isinstance(expr, Checked) or not isinstance(position, Affine) or position.can_fail:
            return None
        may_fail = any(can_hold([*known, outside]) for outside in (-position - 1, position - expr.extent))
        return None if may_fail else position

    for step in steps:
        if isinstance(step, Loop):
            step = replace(step, body=tuple(without_settled_tests(step.body, [*known, *margins(step)])))
        elif known:
            step = step.map(partial(rewrite, rule=proved))
            if step.write:
                step = replace(step, write=replace(step.write, guard=_unsettled(step.write.guard, known)))
        yield step


def _unsettled(guard: Expr, known: Sequence[Affine]) -> Expr:
    tests = conjuncts(guard) if guard.dtype == BOOL and not has_loads(guard) and not guard.can_fail else []
    needed = list(tests)
    for test in tests:
        others, failing = (
            facts([(other, True) for other in needed if other is not test]),
            facts([(test, False)]),
        )
        if failing and not can_hold([*known, *others, *failing]):
            needed.remove(test)
    return guard if needed == tests else build.all_of(needed)


def _combined(first: _Linear, times: int, second: _Linear, factor: int) -> _Linear:
    terms = {variable: by * times for variable, by in first[0].items()}
    for variable, by in second[0].items():
        terms[variable] = terms.get(variable, 0) + by * factor
    return {variable: by for variable, by in terms.items() if by}, first[1] * times + second[1] * factor


def _is_satisfiable(equations: list[_Linear], at_least_zero: list[_Linear]) -> bool:
    while equations:
        terms, constant = equation = equations.pop()
        if constant % math.gcd(*terms.values()) if terms else constant:
            return False
        if terms:
            variable, by = min(terms.items(), key=lambda term: abs(term[1]))
            for rows in (equations, at_least_zero):
                rows[:] = [
                    _combined(row, abs(by), equation, -row[0][variable] * by // abs(by))
                    if variable in row[0]
                    else row
                    for row in rows
                ]
    while len(at_least_zero) <= _MOST_CONSTRAINTS:
        tightest: dict[tuple[tuple[int, int], ...], int] = {}
        for terms, constant in at_least_zero:
            unit = math.gcd(*terms.values()) or 1
            key = tuple(sorted((variable, by // unit) for variable, by in terms.items()))
            tightest[key] = min(tightest.get(key, constant // unit), constant // unit)
        if tightest.pop((), 0) < 0:
            return False
        if not tightest:
            return True
        rows, signs = [(dict(key), constant) for key, constant in tightest.items()], dict[int, list[int]]()
        for variable, by in (term for key in tightest for term in key):
            signs.setdefault(variable, [0, 0])[by > 0] += 1
        variable = min(signs, key=lambda variable: math.prod(signs[variable]))
        lower, upper = ([row for row in rows if row[0].get(variable, 0) * sign > 0] for sign in (1, -1))
        at_least_zero = [row for row in rows if variable not in row[0]]
        at_least_zero += [_combined(a, -b[0][variable], b, a[0][variable]) for a in lower for b in upper]
    return True
