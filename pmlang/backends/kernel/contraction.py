"""Recognising the reductions that tiling pays for: those whose operands are each reused along other axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from pmlang.backends.kernel.form import Kernel, is_small, outer_reductions, stride
from pmlang.ir import Affine, Apply, Const, Expr, Index, Load, Quotient, Reduce, build
from pmlang.ir.affine import points
from pmlang.ir.dtypes import FLOAT32, fits_float32
from pmlang.ir.guards import Guard, is_in_range, operand_guards
from pmlang.ir.primitives import FOLDS
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import loads, postorder, replace_parts

# With fewer rows or columns than this, the whole side fits in a thread's registers.
MIN_SIDE = 9

Side = frozenset[Index]


@dataclass(frozen=True)
class Contraction:
    """reduction[batch, rows, columns], whose `body` combines operands that each lack one of the two sides.

    A matrix product, a convolution, a min-plus product and a table of distances are all of this form.
    `body` equals the reduction's own. An operand may be evaluated at any point of its indices. The rest
    of the body loads nothing that depends on the reduced indices.

    Unless it is nested, the columns hold the axis along which the result is contiguous.
    """

    reduction: Reduce
    body: Expr
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...]
    row_operands: tuple[Expr, ...]
    column_operands: tuple[Expr, ...]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The number of batches, rows, columns and terms."""
        return points(self.batch), points(self.rows), points(self.columns), points(self.reduction.over)


class Weighted(NamedTuple):
    """total[batch, rows, width], the sum along columns of weight[rows, columns] * value[columns, width]."""

    total: Reduce
    weight: Expr
    value: Expr


@dataclass(frozen=True)
class Nested:
    """`folds` along the columns of a table [batch, rows, columns], whose elements hold `contractions`.

    No fold needs another's result, except that the `rescaled` ones are sums with the factor
    `online_weight(peak)`. Each has one result to a row, but for the `weighted` sums, which share a width.
    """

    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...]
    width: tuple[Index, ...]
    contractions: tuple[Contraction, ...]
    folds: tuple[Reduce, ...]
    weighted: tuple[Weighted, ...]
    peak: Reduce | None
    rescaled: tuple[Reduce, ...]
    is_peak_used: bool  # other than in those sums

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        terms = sum(contraction.sizes[3] for contraction in self.contractions)
        return points(self.batch), points(self.rows), points(self.columns), terms


def online_weight(peak: Reduce) -> Expr:
    """exp(s - max(s)), in float32."""
    return build.apply("exp", build.apply("sub", build.cast(peak.body, FLOAT32), build.cast(peak, FLOAT32)))


def factors(term: Expr) -> list[Expr]:
    """Of a sum's term, in which a divisor d counts as 1 / d. Roundings to 16 bits are dropped."""
    match term:
        case Apply("mul", (first, second)):
            return factors(first) + factors(second)
        case Apply("truediv", (first, second)) if not isinstance(first, Const):
            return [*factors(first), build.apply("truediv", build.constant(1, term.dtype), second)]
        case Apply("cast", (inner,)) if fits_float32(term.dtype) and fits_float32(inner.dtype):
            return factors(inner)
    return [term]


def reuses_both_ways(reduction: Reduce) -> bool:
    """Whether it has the look of a contraction. Its tensors needn't be flat."""
    return not is_small(reduction) and _sides(reduction) is not None


def _moving_indices(load: Load) -> Side:
    """Those that change the element with every step; `o // 4` picks a group, and leaves `o` for reuse."""
    atoms = [atom for subscript in load.subscripts for atom, _ in subscript.terms]
    return frozenset(index for atom in atoms if not isinstance(atom, Quotient) for index in atom.indices)


@heuristic
def _sides(reduction: Reduce) -> tuple[Side, Side] | None:
    streamed = [load for load in loads(reduction.body) if not load.indices.isdisjoint(reduction.over)]
    spans = list(dict.fromkeys(_moving_indices(load) & reduction.indices for load in streamed))
    # An operand may also be computed from indices and from loads that stay put, as a kernel matrix is.
    computed = [
        operand.indices & reduction.indices
        for operand in reduction.body.operands
        if isinstance(operand, Apply)
    ]
    pairs = [(a - b, b - a) for a, b in itertools.combinations(dict.fromkeys(spans + computed), 2)]
    pairs = [(a, b) for a, b in pairs if all(span.isdisjoint(a) or span.isdisjoint(b) for span in spans)]
    best = max(pairs, key=lambda pair: sorted(map(points, pair)), default=None)
    return best if best and min(map(points, best)) >= MIN_SIDE else None


def find_contraction(kernel: Kernel) -> Contraction | None:
    reductions = kernel.reductions
    if not reductions or any(reduction.indices != frozenset(kernel.axes) for reduction in reductions):
        return None
    if len(reductions) > 1 or not (sides := _sides(reductions[0])):
        return None
    target = kernel.stores[0].target
    fastest = min(kernel.axes, key=lambda axis: abs(hint(stride(target, axis) or target.tensor.size)))
    rows, columns = sides[::-1] if fastest in sides[0] else sides
    return _contraction(reductions[0], kernel.axes, rows, columns)


def find_nested(kernel: Kernel) -> Nested | None:
    folds = kernel.reductions
    if not folds or any(fold.over != folds[0].over for fold in folds):
        return None
    columns = folds[0].over
    inner = outer_reductions([fold.body for fold in folds], (*kernel.axes, *columns))
    inner = [reduction for reduction in inner if not is_small(reduction) and reduction not in folds]
    peaks = [fold for fold in folds if fold.op == "max" and online_weight(fold) in kernel.parts]
    peak = peaks[0] if peaks and fits_float32(peaks[0].dtype) else None
    if not inner and peak is None:
        return None
    raised = peak and online_weight(peak)
    rescaled = [fold for fold in folds if fold.op == "add" and raised in factors(fold.body)]
    for fold in folds:
        rest = [own for own in factors(fold.body) if own is not raised] if fold in rescaled else [fold.body]
        if not set(folds).isdisjoint(postorder(*rest)) or (fold in rescaled and fold.dtype != FLOAT32):
            return None

    table = frozenset[Index]().union(*(part.indices for part in [*inner, *peaks[:1]])).difference(columns)
    wide = [fold for fold in folds if not fold.indices <= table]
    weighted = tuple(filter(None, (_weighted(fold, table) for fold in wide)))
    if len(weighted) < len(wide) or len({fold.indices - table for fold in wide}) > 1 or not (inner or wide):
        return None
    if wide and any(fold.op not in FOLDS for fold in folds):
        return None
    keyed = [
        load
        for own in inner
        for load in loads(own)
        if load.indices & set(columns) and load.indices & set(own.over)
    ]
    rows = table.difference(*(part.indices for part in [*keyed, *(total.value for total in weighted)]))
    axes = [*(axis for axis in kernel.axes if axis in table), *columns]
    contractions = [_contraction(own, axes, rows, frozenset(columns)) for own in inner]
    is_tiled = all(own and own.row_operands and own.column_operands for own in contractions)
    if (
        hint(points(rows)) < MIN_SIDE
        or not is_tiled
        or not set(kernel.axes) <= table.union(*(own.indices for own in wide))
    ):
        return None
    outside = kernel.replaced(dict.fromkeys(rescaled, build.constant(0, FLOAT32)))
    return Nested(
        tuple(axis for axis in kernel.axes if axis in table - rows),
        tuple(axis for axis in kernel.axes if axis in rows),
        columns,
        tuple(axis for axis in kernel.axes if axis not in table),
        tuple(filter(None, contractions)),
        tuple(folds),
        weighted,
        peak,
        tuple(rescaled),
        peak in outside.parts,
    )


def _weighted(total: Reduce, table: Side) -> Weighted | None:
    """The factors that vary along the width are the value, which must be safe to evaluate anywhere."""
    if total.op != "add" or total.dtype != FLOAT32:
        return None
    own = [build.cast(factor, FLOAT32) for factor in factors(total.body)]
    weights = [factor for factor in own if factor.indices <= table.union(total.over)]
    values = [factor for factor in own if factor not in weights]
    if not weights or any(isinstance(part, Reduce) and not is_small(part) for part in postorder(*values)):
        return None
    return Weighted(total, *(reduce(partial(build.apply, "mul"), side) for side in (weights, values)))


def _contraction(reduction: Reduce, axes: Sequence[Index], rows: Side, columns: Side) -> Contraction | None:
    operands = _operands(reduction, rows, columns)
    if operands is None:
        return None
    safe = list(dict.fromkeys(operands.values()))
    return Contraction(
        reduction,
        replace_parts(reduction.body, operands),
        tuple(axis for axis in axes if axis not in rows and axis not in columns),
        tuple(axis for axis in axes if axis in rows),
        tuple(axis for axis in axes if axis in columns),
        tuple(operand for operand in safe if not operand.indices.isdisjoint(rows)),
        tuple(operand for operand in safe if operand.indices.isdisjoint(rows)),
    )


def _operands(reduction: Reduce, rows: Side, columns: Side) -> dict[Expr, Expr] | None:
    """The largest parts of the body that lack a side, each with a form that is safe to evaluate anywhere."""
    found: dict[Expr, Expr] = {}
    seen: set[tuple[Expr, tuple[Guard, ...]]] = set()
    pending: list[tuple[Expr, tuple[Guard, ...]]] = [(reduction.body, ())]
    while pending:
        expr, guards = pending.pop()
        guards = guards if guards and _needs_its_guards(expr) else ()  # or each path to a part would count
        if (expr, guards) in seen or isinstance(expr, Const):
            continue
        seen.add((expr, guards))
        if expr.indices.isdisjoint(reduction.over) or (isinstance(expr, Affine) and not expr.can_fail):
            if guards:
                return None
        elif expr.indices.isdisjoint(rows) or expr.indices.isdisjoint(columns):
            safe = _guarded(expr, guards, rows, columns) if guards else expr
            if safe is None or found.setdefault(expr, safe) is not safe:
                return None
        elif isinstance(expr, Apply):
            pending += reversed(list(zip(expr.operands, operand_guards(expr, guards))))
        else:
            return None
    return found


def _needs_its_guards(expr: Expr) -> bool:
    return expr.can_fail or not all(map(is_in_range, loads(expr)))


def _guarded(operand: Expr, guards: tuple[Guard, ...], rows: Side, columns: Side) -> Expr | None:
    zero = build.constant(0, operand.dtype)
    for condition, outcome in reversed(guards):
        operand = build.where(condition, operand, zero) if outcome else build.where(condition, zero, operand)
    return operand if operand.indices.isdisjoint(rows) or operand.indices.isdisjoint(columns) else None
