"""What the conditions of `where` prove about the subscripts under them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from pmlang.ir import build
from pmlang.ir.affine import Affine, ceil_div
from pmlang.ir.expr import Apply, Checked, Expr, Load
from pmlang.ir.traverse import with_operands

# A condition, and the outcome that leads to the expression in hand.
Guard = tuple[Expr, bool]

_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def tests_of(guards: Sequence[Guard]) -> Iterator[Guard]:
    """The simple tests that must all come out as given for the guards to hold, in order."""
    pending = list(reversed(guards))
    while pending:
        match pending.pop():
            case (Apply("and_", operands), True as outcome) | (Apply("or_", operands), False as outcome):
                pending += [(operand, outcome) for operand in reversed(operands)]
            case Apply("logical_not" | "invert", (operand,)), outcome:
                pending.append((operand, not outcome))
            case test:
                yield test


def conjuncts(condition: Expr) -> list[Expr]:
    """Conditions that all hold just where this one does."""
    tests = tests_of([(condition, True)])
    return [test if outcome else build.negate(test) for test, outcome in tests if test is not build.TRUE]


def is_in_range(load: Load) -> bool:
    """Whether a load needs neither a guard nor a check."""
    spans = zip(load.subscripts, load.tensor.shape)
    return not load.can_fail and all(each.low >= 0 and each.high < extent for each, extent in spans)


def facts(guards: Sequence[Guard]) -> list[Affine]:
    """Expressions that are at least 0 wherever the guards hold."""
    found: list[Affine] = []
    for test, outcome in tests_of(guards):
        if isinstance(test, Apply) and test.op in _OPPOSITE:
            a, b = map(build.as_affine, test.operands)
            if a is not None and b is not None:
                found += _margins(test.op if outcome else _OPPOSITE[test.op], a - b)
    return found


def _margins(op: str, difference: Affine) -> list[Affine]:
    if op == "ne":  # says something only at an end of the range
        op = "gt" if difference.low == 0 else "lt" if difference.high == 0 else op
    margins = {"ge": [difference], "gt": [difference - 1], "le": [-difference], "lt": [-difference - 1]}
    return [difference, -difference] if op == "eq" else margins.get(op, [])


def bounds(position: Affine, known: Sequence[Affine]) -> tuple[int, int]:
    """Bounds on a position, given expressions that are at least 0."""
    return _lower_bound(position, known), -_lower_bound(-position, known)


def _lower_bound(position: Affine, known: Sequence[Affine]) -> int:
    best = position.low
    for fact in known:
        for atom, by in fact.terms:
            if (own := position.coefficient(atom)) * by > 0:
                rest = position * abs(by) - fact * abs(own)  # the atom cancels
                best = max(best, ceil_div(rest.low, abs(by)))
    return best


def operand_guards(expr: Expr, guards: tuple[Guard, ...]) -> list[tuple[Guard, ...]]:
    """The guards under which each operand is evaluated."""
    if isinstance(expr, Apply) and expr.op == "where":
        condition = expr.operands[0]
        return [guards, (*guards, (condition, True)), (*guards, (condition, False))]
    return [guards] * len(expr.operands)


def rewrite_checks(root: Expr, rule: Callable[[Checked, tuple[Guard, ...]], Expr | None]) -> Expr:
    """Apply a rule to each checked subscript, with the guards that lead to it."""
    done: dict[tuple[Expr, tuple[Guard, ...]], Expr] = {}

    def visit(expr: Expr, guards: tuple[Guard, ...]) -> Expr:
        if not expr.can_fail:
            return expr
        if (expr, guards) not in done:
            replaced = rule(expr, guards) if isinstance(expr, Checked) else None
            if replaced is None:
                operands = tuple(map(visit, expr.operands, operand_guards(expr, guards)))
                replaced = expr if operands == expr.operands else with_operands(expr, operands)
            done[expr, guards] = replaced
        return done[expr, guards]

    return visit(root, ())


def drop_proved_checks(root: Expr) -> Expr:
    """where(i >= 1, x[checked(i - 1)], 0) -> where(i >= 1, x[i - 1], 0)."""

    def prove(check: Checked, guards: tuple[Guard, ...]) -> Expr | None:
        if not isinstance(check.value, Affine):
            return None
        low, high = bounds(check.value, facts(guards))
        return check.value if low >= 0 and high < check.extent else None

    return rewrite_checks(root, prove)


def refuse_certain_faults(root: Expr) -> None:
    """Raise the error of a subscript that leaves its axis whatever the data."""

    def refuse(check: Checked, guards: tuple[Guard, ...]) -> None:
        position = check.value
        if not guards and isinstance(position, Affine) and position.is_linear:
            raise check.error(position.low if position.low < 0 else position.high)

    rewrite_checks(root, refuse)
