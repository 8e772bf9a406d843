"""Summing small integers in the fastest type that holds every partial sum exactly."""

from __future__ import annotations

from pmlang.backends.cpu.spaces import is_long
from pmlang.backends.kernel.contraction import reuses_both_ways
from pmlang.backends.kernel.form import Kernel, position_in
from pmlang.ir import Apply, Expr, Reduce, box, build
from pmlang.ir.affine import points
from pmlang.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from pmlang.ir.ranges import Ranges
from pmlang.ir.traverse import substitution

# The largest number up to which each type has every whole one.
_EXACT = {FLOAT32: 2**24, FLOAT64: 2**53, INT32: 2**31 - 1}
_SHORTEST_RUN = 64  # terms


def with_narrow_sums(kernel: Kernel) -> Kernel:
    sums = [each for each in kernel.all_reductions if is_long(each) and each.op == "add"]
    narrowed: dict[Expr, Expr] = {
        each: build.cast(_narrowed(each, kernel.unused_number()), each.dtype)
        for each in sums
        if each.dtype.kind in "iu"
    }
    return kernel.replaced(narrowed) if narrowed else kernel


def _narrowed(fold: Reduce, unused: int) -> Expr:
    """A contraction goes to floats, for which one instruction both multiplies and adds."""
    ranges, term = Ranges(), fold.body
    while isinstance(term, Apply) and term.op == "cast" and term.operands[0].dtype.kind in "iu":
        if ranges.may_wrap(term):
            break
        (term,) = term.operands
    largest = max(1, *map(abs, ranges.of(term)))
    total = largest * points(fold.over)
    whole = INT32 if total <= _EXACT[INT32] else INT64
    is_product = isinstance(term, Apply) and term.op in ("mul", "square") and not ranges.may_wrap(term)
    if is_product and total <= _EXACT[FLOAT64] and reuses_both_ways(fold):
        in_runs = _in_runs(
            Reduce("add", fold.over, _product(term, FLOAT32)), _EXACT[FLOAT32] // largest, whole, unused
        )
        return in_runs or build.cast(Reduce("add", fold.over, _product(term, FLOAT64)), whole)
    return Reduce("add", fold.over, build.cast(term, whole)) if whole.itemsize < fold.dtype.itemsize else fold


def _product(term: Expr, dtype: DType) -> Expr:
    return build.apply("mul", build.cast(term.operands[0], dtype), build.cast(term.operands[-1], dtype))


def _in_runs(fold: Reduce, longest: int, whole: DType, unused: int) -> Expr | None:
    """The sum as a whole number, from runs of its terms. None if it doesn't divide into long enough ones."""
    if points(fold.over) <= longest:
        return build.cast(fold, whole)
    if longest < _SHORTEST_RUN:
        return None
    place = next(k for k in range(len(fold.over)) if points(fold.over[k + 1 :]) <= longest)
    outer, cut, inner = fold.over[:place], fold.over[place], fold.over[place + 1 :]
    size = next(each for each in range(longest // points(inner), 0, -1) if cut.extent % each == 0)
    if size * points(inner) < _SHORTEST_RUN:
        return None
    run, within = box((cut.extent // size, size), unused)
    term = substitution({cut: position_in((run, within))})(fold.body)
    each_run = Reduce("add", (within, *inner) if size > 1 else inner, term)
    return Reduce("add", (*outer, run), build.cast(each_run, whole))
