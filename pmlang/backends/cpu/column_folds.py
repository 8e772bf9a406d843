"""Folding the columns of a large matrix in the order in which it lies in memory.

A tile that kept its totals in registers would take a short piece from every row. Here the totals stay in
the cache instead, and a few whole rows at a time are folded into them.
"""

from __future__ import annotations

from dataclasses import replace

from pmlang.backends.cpu.nests import nests_of
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.tasks import is_read_in_strips
from pmlang.backends.cpu.tiles import substitution
from pmlang.backends.kernel.form import Kernel, Store
from pmlang.backends.kernel.partials import can_split, split_reductions
from pmlang.ir import Affine, Index, Reduce, affine, box, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import FLOAT16
from pmlang.ir.primitives import FOLDS, identity

_ROWS = 4  # at a time
_PARTS = 32  # each with totals of its own, for the threads to share
_FEWEST_TURNS, _MOST_TURNS = 16, 1024  # for one total: enough to pay for it, and too few to lose small terms


def in_memory_order(kernel: Kernel, schedule: Schedule) -> list[Kernel] | None:
    """Kernels that do the same, if this one would read its largest operand in strips, and only once."""
    nest = nests_of(kernel)[0]
    if nest.reduction not in kernel.reductions or not can_split(kernel):
        return None
    rows, *others = nest.reduction.over
    along = schedule.lane_index(nest.loops)
    folds = kernel.all_reductions
    if others or along is None or not all(_is_plain(each, rows) for each in folds):
        return None
    if not any(nest.reuse(each) == 1 and is_read_in_strips(each, nest, schedule) for each in nest.loads):
        return None

    matrices, all_turns = points(nest.reduction.indices) // along.extent, rows.extent // _ROWS
    parts = min(ceil_div(_PARTS, matrices), all_turns // _FEWEST_TURNS)
    parts = max(parts, ceil_div(all_turns, _MOST_TURNS))
    part, first, finish = split_reductions(kernel, parts)
    turn, row = box((all_turns // parts, _ROWS), first.unused_number())
    # The totals start from the rows that whole turns leave over.
    left_over = affine(part) * _ROWS + affine(row) + parts * turn.extent * _ROWS
    usual = (affine(part) * turn.extent + affine(turn)) * _ROWS + affine(row)
    starts = tuple(_over_rows(each, row, left_over) for each in first.stores)
    steps = tuple(
        replace(_over_rows(each, row, usual), combine=fold.op, collides=True)
        for each, fold in zip(first.stores, kernel.reductions)
    )
    outer = [axis for axis in first.axes if axis is not along]
    return [
        Kernel(first.axes, starts, kernel.label),
        Kernel((*outer, turn, along), steps, kernel.label),
        finish,
    ]


def _is_plain(fold: Reduce, rows: Index) -> bool:
    return fold.over == (rows,) and fold.op in FOLDS and fold.dtype != FLOAT16 and not fold.can_fail


def _over_rows(store: Store, row: Index, position: Affine) -> Store:
    """A store of the fold of only the terms at some positions, of which any past the end are left out."""
    fold = store.value
    assert isinstance(fold, Reduce)
    (rows,), neutral = fold.over, build.constant(identity(fold.op, fold.dtype), fold.dtype)
    term = substitution({rows: position % rows.extent})(fold.body)  # a load that needs no mask
    term = build.where(build.within(position, rows.extent), term, neutral)
    return replace(store, value=neutral if term is neutral else Reduce(fold.op, (row,), term))
