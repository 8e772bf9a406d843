"""When a subscript's check counts, for renderers that compute both branches of a `where`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from pmlang.ir import Checked, Expr, Reduce, build
from pmlang.ir.guards import operand_guards
from pmlang.ir.traverse import postorder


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
