"""What the conditions of `where` prove about the subscripts under them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pmlang.ir import build
from pmlang.ir.affine import Affine, ceil_div
from pmlang.ir.expr import Apply, Checked, Const, Expr, Load, Reduce, Remainder, Tensor
from pmlang.ir.program import Statement
from pmlang.ir.sizes import hint, is_at_most, is_below, least
from pmlang.ir.traverse import loads

# A condition, and the outcome that leads to the expression in hand.
Guard = tuple[Expr, bool]

_MOST_PATHS = 2000  # to a statement's loads through its conditions, past which they aren't told apart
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


def multiples(guards: Sequence[Guard]) -> Iterator[Remainder]:
    """The remainders that must be 0 for the guards to hold."""
    for test, outcome in tests_of(guards):
        match test:
            case Apply("eq", (position, Const(0))) | Apply("lt", (position, Const(1))) if outcome:
                match position:
                    case Affine(((Remainder() as remainder, 1),), 0):
                        yield remainder


def is_in_range(load: Load) -> bool:
    """Whether a load needs neither a guard nor a check."""
    spans = zip(load.subscripts, load.tensor.shape)
    return not load.can_fail and all(subscript.is_within(extent) for subscript, extent in spans)


def axis_margins(subscripts: Sequence[Affine], shape: Sequence[int]) -> list[Affine]:
    """The expressions that are at least 0 just where some subscripts are in range."""
    return [margin for at, extent in zip(subscripts, shape) for margin in (at, extent - 1 - at)]


def facts(guards: Sequence[Guard]) -> list[Affine]:
    """Expressions that are at least 0 wherever the guards hold."""
    found: list[Affine] = []
    for test, outcome in tests_of(guards):
        if isinstance(test, Apply) and test.op in _OPPOSITE:
            a, b = map(build.as_affine, test.operands)
            if a is not None and b is not None:
                found += _margins(test.op if outcome else _OPPOSITE[test.op], a - b)
    return found


def first_of_lazy_and(test: Expr) -> Expr | None:
    """where(where(a, b, False), c, False) -> a, which must hold for it to."""
    first = test
    while isinstance(first, Apply) and first.op == "where" and first.operands[2] is build.FALSE:
        first = first.operands[0]
    return None if first is test else first


def has_data_bounds(guard: Expr) -> bool:
    """Whether it has a bound from data, whose index may have a box far larger than its range."""
    return guard.can_fail and any(
        isinstance(atom, Checked) and atom.site.axis is None
        for fact in facts([(first_of_lazy_and(test) or test, True) for test in conjuncts(guard)])
        for atom in fact.operands
    )


def split_guard(statement: Statement) -> tuple[Expr, Expr, Const | None]:
    """(guard, value, other): at each point of its loops it takes `value` if the guard holds, else `other`.

    The guard is a Write's, whose other is None, or that of a `where` around the body or a reduction's terms.
    """
    body = statement.body
    if statement.write:
        return statement.write.guard, body, None
    match body.body if isinstance(body, Reduce) else body:
        case Apply("where", (guard, value, Const() as other)):
            return guard, value, other
        case value:
            return build.TRUE, value, None


def _margins(op: str, difference: Affine) -> list[Affine]:
    if op == "ne":  # says something only at an end of the range
        op = "gt" if difference.low == 0 else "lt" if difference.high == 0 else op
    margins = {"ge": [difference], "gt": [difference - 1], "le": [-difference], "lt": [-difference - 1]}
    return [difference, -difference] if op == "eq" else margins.get(op, [])


def bounds(position: Affine, known: Sequence[Affine]) -> tuple[int, int]:
    """Bounds on a position, given expressions that are at least 0."""
    return _lower_bound(position, known), -_lower_bound(-position, known) if known else position.high


def proved(value: Expr, extent: int, known: Sequence[Affine]) -> Affine | None:
    """An integer as a subscript, if it is affine and some facts keep it within an axis."""
    if (position := build.as_affine(value)) is None:
        return None
    low, high = bounds(position, known)
    return position if is_below(-1, low) and is_below(high, extent) else None


def _lower_bound(position: Affine, known: Sequence[Affine]) -> int:
    """By each fact alone, and by all in turn, which bounds a flat position by the facts about its axes."""
    best, remainder = position.low, position
    for fact in [*known, *known] if len(known) > 1 else known:  # one may bring in the atom of an earlier one
        for atom, by in fact.varying:
            if (present := position.coefficient(atom)) * by > 0:
                rest = position * abs(by) - fact * abs(present)  # the atom cancels
                best = _tighter(best, ceil_div(rest.low, abs(by)))
            if least(times := remainder.coefficient(atom) // by) > 0:
                reduced = remainder - fact * times
                remainder = remainder if _tighter(remainder.low, reduced.low) == remainder.low else reduced
    return _tighter(best, remainder.low)


def _tighter(bound: int, other: int) -> int:
    """The greater of two lower bounds. With open sizes neither need be, and either is right."""
    if is_at_most(other, bound) or is_at_most(bound, other):
        return bound if is_at_most(other, bound) else other
    return max(bound, other, key=lambda low: (least(low) >= 0, hint(low)))


def operand_guards(expr: Expr, guards: tuple[Guard, ...]) -> list[tuple[Guard, ...]]:
    """The guards under which each operand is evaluated."""
    if isinstance(expr, Apply) and expr.op == "where":
        condition = expr.operands[0]
        return [guards, (*guards, (condition, True)), (*guards, (condition, False))]
    return [guards] * len(expr.operands)


def paths_to(
    tensor: Tensor, roots: Sequence[Expr], guard: Expr
) -> Iterator[tuple[Load, tuple[Guard, ...] | None]]:
    """Each load of a tensor, with the guards on one way to it; None for those that can't be told."""
    pending = [(guard, ()), *((root, ((guard, True),)) for root in roots)]
    seen = dict.fromkeys(pending)
    while pending and len(seen) <= _MOST_PATHS:
        expr, guards = pending.pop()
        for path in zip(expr.operands, operand_guards(expr, guards)):
            if path not in seen and any(load.tensor is tensor for load in loads(path[0])):
                seen[path] = None
                pending.append(path)
    if pending:
        return ((load, None) for load in loads(guard, *roots) if load.tensor is tensor)
    return ((expr, guards) for expr, guards in seen if isinstance(expr, Load) and expr.tensor is tensor)
