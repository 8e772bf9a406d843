"""Checked subscripts: where one counts, and which are sure to pass or to fail."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache

from pmlang.ir import build, guards
from pmlang.ir.affine import Affine
from pmlang.ir.expr import Checked, Expr, Reduce
from pmlang.ir.guards import facts, operand_guards
from pmlang.ir.traverse import postorder, with_operands


@lru_cache(maxsize=256)
def reached_checks(root: Expr, guard: Expr) -> Mapping[Checked, Expr]:
    """For each check outside reductions, the condition on which `root` needs it, given that `guard` holds.

    The paths to a shared part are joined there, since there may be exponentially many. A condition may
    hold checked subscripts itself, and is right whatever they are clamped to.
    """
    conditions = {root: guard}
    for expr in reversed(postorder(root)):
        if expr not in conditions or isinstance(expr, Reduce):
            continue
        for operand, tests in zip(expr.operands, operand_guards(expr, ())):
            if operand.can_fail:
                own = [test if outcome else build.negate(test) for test, outcome in tests]
                path = build.all_of([conditions[expr], *own])
                other = conditions.get(operand, path)
                conditions[operand] = path if other is path else build.apply("or_", other, path)
    return {expr: condition for expr, condition in conditions.items() if isinstance(expr, Checked)}


def drop_proved_checks(root: Expr, given: Iterable[Affine] = ()) -> Expr:
    """where(i >= 1, x[checked(i - 1)], 0) -> where(i >= 1, x[i - 1], 0). What is `given` is at least 0."""
    if not root.can_fail:
        return root
    provable: set[Expr] = set()
    for expr in postorder(root):
        if _checked_position(expr) is not None or not provable.isdisjoint(expr.operands):
            provable.add(expr)
    done: dict[tuple[Expr, frozenset[Affine]], Expr] = {}

    def visit(expr: Expr, known: frozenset[Affine]) -> Expr:
        if expr not in provable:
            return expr
        if (expr, known) not in done:
            done[expr, known] = proved(expr, known) or rebuilt(expr, known)
        return done[expr, known]

    def proved(expr: Expr, known: frozenset[Affine]) -> Expr | None:
        if not isinstance(expr, Checked) or (position := _checked_position(expr)) is None:
            return None
        return guards.proved(position, expr.extent, sorted(known, key=lambda fact: fact.order))

    def rebuilt(expr: Expr, known: frozenset[Affine]) -> Expr:
        paths = [
            _strongest([*known, *facts(tests)]) if tests else known for tests in operand_guards(expr, ())
        ]
        operands = tuple(map(visit, expr.operands, paths))
        return expr if operands == expr.operands else with_operands(expr, operands)

    return visit(root, _strongest(given))


def _checked_position(expr: Expr) -> Affine | None:
    return expr.value if isinstance(expr, Checked) and isinstance(expr.value, Affine) else None


def _strongest(known: Iterable[Affine]) -> frozenset[Affine]:
    """Of the facts that differ only by a constant, the one that implies the rest, so that paths rejoin."""
    return frozenset({fact.terms: fact for fact in sorted(known, key=lambda fact: -fact.offset)}.values())


def refuse_certain_faults(root: Expr) -> None:
    """Raise the error of a subscript that leaves its axis whatever the data."""
    unguarded = [root]
    for expr in unguarded:
        if isinstance(expr, Checked) and (position := _checked_position(expr)) and position.is_linear:
            raise expr.error(position.low if position.low < 0 else position.high)
        operands = zip(expr.operands, operand_guards(expr, ()))
        unguarded += [
            part for part, tests in operands if part.can_fail and not tests and part not in unguarded
        ]
