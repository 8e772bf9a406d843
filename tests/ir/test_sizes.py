"""Open sizes against Python's integers."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from pmlang.ir import Index, affine
from pmlang.ir.sizes import SizeScope, StoredSize, current, heuristic, least, most
from pmlang.ir.traverse import closed, substitute, to_affine

VALUES = st.tuples(st.integers(2, 40), st.integers(2, 40))
DIVISORS = st.sampled_from(["m", "n"]) | st.integers(1, 9)
FORMULAS = st.recursive(
    st.sampled_from(["m", "n"]) | st.integers(-9, 9),
    lambda parts: (
        st.tuples(st.sampled_from(["add", "sub", "mul"]), parts, parts)
        | st.tuples(st.sampled_from(["floordiv", "mod"]), parts, DIVISORS)
    ),
    max_leaves=6,
)


def value(formula, m, n):
    if isinstance(formula, tuple):
        return getattr(operator, formula[0])(*(value(part, m, n) for part in formula[1:]))
    return {"m": m, "n": n}.get(formula, formula)


def variables(values):
    scope = SizeScope()
    return scope, *(scope.variable(name, own, 16, 2, 40) for name, own in zip("mn", values))


@given(FORMULAS, VALUES, VALUES)
def test_arithmetic_and_bounds_hold_for_every_call(formula, first, later):
    scope, *sizes = variables(first)
    size = value(formula, *sizes)
    assert scope.admits(later)
    assert least(size) <= current(size) == value(formula, *later) <= most(size)
    assert current(StoredSize.of(size).within(variables(later)[0])) == current(size)


@given(FORMULAS, FORMULAS, VALUES, st.lists(VALUES, max_size=20))
def test_a_comparison_holds_wherever_its_guards_do(a, b, first, others):
    scope, *sizes = variables(first)
    size = value(a, *sizes)
    answer = size < value(b, *sizes)
    assert scope.admits(first)
    for values in filter(scope.admits, [first, *others]):
        assert answer == (value(a, *values) < value(b, *values))
        assert least(size) <= value(a, *values) <= most(size)


@given(FORMULAS, DIVISORS, st.sampled_from(["floordiv", "mod"]), VALUES, VALUES, st.integers(0, 99))
def test_subscripts_divide_as_numbers_do(offset, divisor, op, first, later, point):
    scope, m, n = variables(first)
    i, j = Index(0, m), Index(1, n)
    result = getattr(operator, op)(affine(i) * n + affine(j) + value(offset, m, n), value(divisor, m, n))
    assert scope.admits(later)
    row, column = (point % size for size in later)
    at = {Index(0, later[0]): affine(row), Index(1, later[1]): affine(column)}
    expected = getattr(operator, op)(row * later[1] + column + value(offset, *later), value(divisor, *later))
    assert to_affine(substitute(closed(result, current), at)).offset == expected
    assert current(result.low) <= expected <= current(result.high)


def test_only_a_forced_value_fixes_a_size():
    scope, m, n = variables((5, 7))
    assert heuristic(lambda: m > 10 and int(n) == 16)() and scope.admits((3, 30))
    assert len(range(m)) == 3 and scope.admits((3, 9)) and not scope.admits((4, 9))
