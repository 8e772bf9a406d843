"""The ways in which a store may combine values with its targets, each defined once as expressions.

A fold is one of the Program's, with one value, or a search, whose state is an extreme and its position.
"""

from __future__ import annotations

from collections.abc import Sequence

from pmlang.ir import Expr, build
from pmlang.ir.dtypes import DType, is_float
from pmlang.ir.primitives import SEARCHES, identity

# A search that meets its terms in order needn't compare positions, since the first of equals stays.
IN_ORDER = {f"{search}_in_order": search for search in SEARCHES}
# Given a NaN, these may give either operand. That saves the test, which can cost more than the fold.
OF_NUMBERS = {f"{op}_of_numbers": op for op in ("min", "max")}


def in_any_order(fold: str) -> str:
    """The fold that gives the same result whatever the order of its terms, and so merges partial results."""
    return IN_ORDER.get(fold) or OF_NUMBERS.get(fold, fold)


def initial_state(fold: str, dtypes: Sequence[DType]) -> tuple[Expr, ...]:
    """A search starts at position 0, which is right if no term beats the identity."""
    op = SEARCHES.get(in_any_order(fold), in_any_order(fold))
    return tuple(map(build.constant, (identity(op, dtypes[0]), 0), dtypes))


def next_state(fold: str, state: Sequence[Expr], values: Sequence[Expr]) -> tuple[Expr, ...]:
    search = in_any_order(fold)
    if search not in SEARCHES:
        return (build.apply(search, state[0], values[0]),)

    def holds_against(held: Expr, other: Expr) -> Expr:
        is_as_good = build.apply("ge" if search == "argmax" else "le", held, other)
        return (
            build.apply("or_", is_as_good, build.apply("isnan", held)) if is_float(held.dtype) else is_as_good
        )

    stays = holds_against(state[0], values[0])
    if fold not in IN_ORDER:
        loses_tie = build.all_of([holds_against(values[0], state[0]), build.apply("lt", values[1], state[1])])
        stays = build.all_of([stays, build.negate(loses_tie)])
    return tuple(build.where(stays, old, new) for old, new in zip(state, values))
