"""Reshaping a kernel's loops without changing what it computes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pmlang.backends.kernel.form import Kernel, Store, position_in, table_over
from pmlang.ir import Affine, Expr, Index, Quotient, Reduce, Remainder, affine
from pmlang.ir.affine import divides, points
from pmlang.ir.primitives import FOLDS
from pmlang.ir.sizes import heuristic
from pmlang.ir.traverse import loads

_LONG_NEST = 1 << 16


def tidy(kernel: Kernel) -> list[Kernel]:
    """Kernels with as few indices as linear subscripts allow, numbered in order from 0."""
    return [_renumbered(_coalesced(piece)) for piece in _peeled(_coalesced(_refined(kernel)))]


def divided_index(atom: Expr) -> tuple[Index, int] | None:
    """(i, d) if the atom is i // d or i % d, and d divides the extent of i."""
    match atom:
        case Quotient(Affine(((Index() as index, 1),), 0), divisor) if divides(divisor, index.extent):
            return index, divisor
        case Remainder(Affine(((Index() as index, 1),), 0), divisor) if divides(divisor, index.extent):
            return index, divisor
    return None


def _refined(kernel: Kernel) -> Kernel:
    """Split each index that is divided, which shows the groups of a grouped convolution as an axis."""
    while found := next(filter(None, map(divided_index, kernel.parts)), None):
        (index, divisor), number = found, kernel.unused_number()
        pair = Index(number, index.extent // divisor), Index(number + 1, divisor)
        kernel = kernel.reindexed({index: position_in(pair)}, {index: pair})
    return kernel


def _boxes(kernel: Kernel) -> list[tuple[Index, ...]]:
    return [kernel.axes, *(reduction.over for reduction in kernel.all_reductions)]


def _coalesced(kernel: Kernel) -> Kernel:
    """Drop the indices of extent 1, and join neighbours that everything steps through as one."""
    boxes = [[index for index in box if index.extent != 1] for box in _boxes(kernel)]
    sums = [part for part in kernel.parts if isinstance(part, Affine)]

    def join(outer: Index, inner: Index) -> bool:
        if any(
            (outer, inner) not in itertools.pairwise(box) for box in boxes if outer in box or inner in box
        ):
            return False
        return all(
            position.coefficient(outer) == position.coefficient(inner) * inner.extent for position in sums
        )

    values: dict[Index, Affine] = {}
    loops: dict[Index, Sequence[Index]] = {
        index: () for box in _boxes(kernel) for index in box if index.extent == 1
    }
    number = kernel.unused_number()
    for indices in boxes:
        runs: list[list[Index]] = []
        for index in (index for index in indices if index not in loops):
            if runs and join(runs[-1][-1], index):
                runs[-1].append(index)
            else:
                runs.append([index])
        for run in (run for run in runs if len(run) > 1):
            joined, number = Index(number, points(run)), number + 1
            values |= dict.fromkeys(run, affine(0)) | {run[-1]: affine(joined)}
            loops |= dict.fromkeys(run, ()) | {run[-1]: (joined,)}
    return kernel.reindexed(values, loops) if loops else kernel


def _renumbered(kernel: Kernel) -> Kernel:
    indices = dict.fromkeys(index for box in _boxes(kernel) for index in box)
    fresh = {index: Index(number, index.extent) for number, index in enumerate(indices)}
    if all(old is new for old, new in fresh.items()):
        return kernel
    return kernel.reindexed(
        {old: affine(new) for old, new in fresh.items()}, {old: [new] for old, new in fresh.items()}
    )


def _peeled(kernel: Kernel, number: int = 0) -> list[Kernel]:
    """A fold over all pairs, with few results, first gives a result for each value of its outer index."""
    reduction = next(
        (reduction for reduction in kernel.reductions if _is_worth_peeling(reduction, kernel)), None
    )
    if reduction is None:
        return [kernel]
    outer, *inner = reduction.over
    axes = (*(axis for axis in kernel.axes if axis in reduction.indices), outer)
    rows = table_over(axes, f"{kernel.writes[0].name}\0rows{number}", reduction.dtype)
    first = Kernel(axes, (Store(rows, Reduce(reduction.op, tuple(inner), reduction.body)),), kernel.label)
    rest = kernel.replaced({reduction: Reduce(reduction.op, (outer,), rows)})
    return [*_peeled(first), *_peeled(rest, number + 1)]


@heuristic
def _is_worth_peeling(reduction: Reduce, kernel: Kernel) -> bool:
    terms = points(reduction.over)
    if len(reduction.over) < 2 or reduction.op not in FOLDS or terms < _LONG_NEST * points(reduction.indices):
        return False
    if terms < 2**31 and any(8 * load.tensor.size > terms for load in loads(reduction)):
        return False  # it streams through an array, and reuses nothing
    others = [fold for fold in kernel.all_reductions if fold is not reduction]
    return not any(reduction.over[0] in other.over for other in others)
