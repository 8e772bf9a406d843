"""Recognising the reductions that tiling pays for: those whose operands are each reused along other axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from pmlang.backends.kernel.form import Kernel, is_small, outer_reductions, stride
from pmlang.ir import Affine, Apply, Const, Expr, Index, Load, Quotient, Reduce, build
from pmlang.ir.affine import points
from pmlang.ir.guards import Guard, is_in_range, operand_guards
from pmlang.ir.traverse import loads, replace_parts

# With fewer rows or columns than this, the whole side fits in a thread's registers.
MIN_SIDE = 9

Side = frozenset[Index]


@dataclass(frozen=True)
class Contraction:
    """reduction[batch, rows, columns], whose `body` combines operands that each lack one of the two sides.

    A matrix product, a convolution, a min-plus product and a table of distances are all of this form.
    `body` equals the reduction's own. An operand may be evaluated at any point of its indices. The rest
    of the body loads nothing that depends on the reduced indices.

    Without `folds`, the columns hold the axis along which the result is contiguous. With them, the
    contraction is nested in those reductions, and the columns are the indices that they run over.
    """

    reduction: Reduce
    body: Expr
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...]
    row_operands: tuple[Expr, ...]
    column_operands: tuple[Expr, ...]
    folds: tuple[Reduce, ...] = ()

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The number of batches, rows, columns and terms."""
        return points(self.batch), points(self.rows), points(self.columns), points(self.reduction.over)


def reuses_both_ways(reduction: Reduce) -> bool:
    """Whether it has the look of a contraction. Its tensors needn't be flat."""
    return not is_small(reduction) and _sides(reduction) is not None


def _moving_indices(load: Load) -> Side:
    """Those that change the element with every step; `o // 4` picks a group, and leaves `o` for reuse."""
    atoms = [atom for subscript in load.subscripts for atom, _ in subscript.terms]
    return frozenset(index for atom in atoms if not isinstance(atom, Quotient) for index in atom.indices)


def _sides(reduction: Reduce) -> tuple[Side, Side] | None:
    streamed = [load for load in loads(reduction.body) if not load.indices.isdisjoint(reduction.over)]
    spans = list(dict.fromkeys(_moving_indices(load) & reduction.indices for load in streamed))
    # An operand may also be computed from indices and from loads that stay put, as a kernel matrix is.
    factors = [
        each.indices & reduction.indices for each in reduction.body.operands if isinstance(each, Apply)
    ]
    pairs = [(a - b, b - a) for a, b in itertools.combinations(dict.fromkeys(spans + factors), 2)]
    pairs = [(a, b) for a, b in pairs if all(each.isdisjoint(a) or each.isdisjoint(b) for each in spans)]
    best = max(pairs, key=lambda pair: sorted(map(points, pair)), default=None)
    return best if best and min(map(points, best)) >= MIN_SIDE else None


def find_contraction(kernel: Kernel) -> Contraction | None:
    reductions = kernel.reductions
    if not reductions or any(each.indices != frozenset(kernel.axes) for each in reductions):
        return None
    first = reductions[0]
    if len(reductions) == 1 and (sides := _sides(first)):
        target = kernel.stores[0].target
        fastest = min(kernel.axes, key=lambda axis: abs(stride(target, axis) or target.tensor.size))
        rows, columns = sides[::-1] if fastest in sides[0] else sides
        if found := contraction_between(first, kernel.axes, rows, columns):
            return found
    inner = outer_reductions([each.body for each in reductions], (*kernel.axes, *first.over))
    nested = [each for each in inner if not is_small(each)]
    if len(nested) != 1 or any(each.over != first.over for each in reductions):
        return None
    sides = _sides(nested[0])
    if sides is None or frozenset(first.over) not in sides:
        return None
    rows, columns = sides[::-1] if frozenset(first.over) == sides[0] else sides
    return contraction_between(nested[0], (*kernel.axes, *first.over), rows, columns, tuple(reductions))


def contraction_between(
    reduction: Reduce, axes: Sequence[Index], rows: Side, columns: Side, folds: tuple[Reduce, ...] = ()
) -> Contraction | None:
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
        tuple(each for each in safe if not each.indices.isdisjoint(rows)),
        tuple(each for each in safe if each.indices.isdisjoint(rows)),
        folds,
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
