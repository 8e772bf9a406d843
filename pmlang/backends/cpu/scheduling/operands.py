"""Copying the operands that a kernel reuses into the layout that its tiles read fastest.

Weights are packed once. Other operands get a kernel of their own, ahead of the one that reads them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pmlang.backends.cpu.codegen.vectors import LONGEST_SHUFFLE, step_along
from pmlang.backends.cpu.scheduling.schedule import Schedule
from pmlang.backends.cpu.scheduling.spaces import MAX_GROWTH, Space, is_inside, spaces_of
from pmlang.backends.kernel.form import Kernel, Store, padding_test, position_in, stride
from pmlang.backends.kernel.masks import within_frontiers
from pmlang.backends.kernel.packing import Packer
from pmlang.ir import Affine, Apply, Expr, Index, Load, Reduce, Tensor, affine, box, ravel
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import is_half
from pmlang.ir.primitives import FOLDS
from pmlang.ir.sizes import heuristic, hint, is_open
from pmlang.ir.traverse import in_order, loads, postorder, substitution
from pmlang.passes.precompute import narrow_parts

_APART, _DISTANT = 129, 512  # bytes from one term to the next
_FIRST_CACHE = 1 << 14  # bytes that stay close however they are laid out
# How many points must share an operand before a copy pays.
_REUSE_OF_SCATTERED = 4
_REUSE_OF_COMPUTED = 24
_REUSE_OF_DISTANT = 48
_REUSE_OF_APART = 256
_REUSE_OF_DEQUANTISED = 64
_REUSE_OF_CAST = 512
_LONG_RUN = 16  # terms under one test for padding, which make the test free


@heuristic
def is_worth_copying(
    operand: Expr, space: Space, along: Index | None, width: int, is_near: bool = False
) -> bool:
    """One that `is_near` stays in cache however it lies."""
    reuse, read = space.reuse(operand), loads(operand)
    room = MAX_GROWTH * sum(load.tensor.size for load in read)
    if reuse < _REUSE_OF_SCATTERED or points(_windows(operand).indices) > room:
        return False
    if along in operand.indices and any(
        step_along(load.subscripts[0], along, width) not in (0, 1) for load in read
    ):
        return True
    inner = space.reduction.over[-1] if space.reduction else None
    if inner and inner not in operand.indices:
        return False
    if operand.can_fail and (isinstance(operand, Load) or is_free_padding(operand, space, along)):
        return False
    is_broadcast = along is not None and along not in operand.indices  # so it is widened an element at a time
    if narrow_parts(operand) != [operand] and not operand.can_fail and not is_broadcast:
        if reuse >= (_REUSE_OF_CAST if operand.operands == (*read,) else _REUSE_OF_DEQUANTISED):
            return True
    elif not isinstance(operand, Load) and not is_free_padding(operand, space, along):
        return operand.can_fail or reuse >= _REUSE_OF_COMPUTED  # a gather's check is dear
    if (
        is_near
        or inner is None
        or inner is along
        or reuse < _REUSE_OF_DISTANT
        or not read[0].subscripts[0].is_linear
    ):
        return False
    step = abs(stride(read[0], inner) or 0) * read[0].dtype.itemsize
    is_hot = along in operand.indices and reuse >= _REUSE_OF_APART
    return step >= (_APART if is_hot else _DISTANT) and step * inner.extent > _FIRST_CACHE


@heuristic
def is_free_padding(expr: Expr, space: Space, along: Index | None) -> bool:
    """Whether it is a padded load whose test is made outside a long inner loop."""
    test = padding_test(expr)
    if test is None or space.reduction is None:
        return False
    inner = space.reduction.over[-1]
    is_long = inner.extent >= _LONG_RUN or expr.can_fail
    return is_long and inner not in test.indices and along not in test.indices


def _layout(operand: Expr, indices: Sequence[Index], space: Space, along: Index | None) -> list[Index]:
    """Outermost first: the indices that pick a tile, those that it runs through, and the lanes."""
    over = space.reduction.over if space.reduction else ()
    return sorted(
        indices,
        key=lambda index: (
            index is along,
            index not in space.loops,
            over.index(index) if index in over else -1,
        ),
    )


@heuristic
def with_ordered_terms(kernel: Kernel, packer: Packer) -> Kernel:
    """The busiest fold runs innermost along the index on which its data is nearest."""
    space = spaces_of(kernel)[0]
    fold = space.reduction
    data = [load for load in space.loads if load.tensor not in packer.fixed]
    if fold is None or fold.op not in FOLDS or len(fold.over) < 2 or not data:
        return kernel
    main = max(data, key=lambda load: points(load.indices))
    over = sorted(fold.over, key=lambda index: -abs(stride(main, index) or main.tensor.size))
    if space.reuse(main) >= _REUSE_OF_SCATTERED and over[-1].extent < _LONG_RUN and not main.can_fail:
        longest = max(over, key=lambda index: index.extent)
        over.sort(key=lambda index: index is longest and index.extent >= _LONG_RUN)
    siblings = [reduction for reduction in kernel.all_reductions if reduction.over == fold.over]
    if any(reduction.op not in FOLDS for reduction in siblings):
        return kernel
    return kernel.replaced(
        {reduction: Reduce(reduction.op, tuple(over), reduction.body) for reduction in siblings}
    )


def with_packed_weights(kernel: Kernel, schedule: Schedule, packer: Packer) -> Kernel:
    """Those of the busiest fold, and of any other with the same loops."""
    space = spaces_of(kernel)[0]
    along = schedule.lane_index(space.loops)
    packed: dict[Expr, Expr] = {}
    for operand in packable(kernel, packer):
        order = _layout(operand, in_order(operand.indices), space, along)
        if size := _panel(order, space, schedule):
            packed[operand] = packer.pack(operand, order, size, panels=True)
        elif not isinstance(operand, Load) or operand.subscripts[0] is not position_in(order):
            packed[operand] = packer.pack(operand, order)
    return kernel.replaced(packed) if packed else kernel


def packable(kernel: Kernel, packer: Packer) -> list[Expr]:
    """Weights are worth packing even if each is read once."""
    spaces = [space for space in spaces_of(kernel) if space.loops == spaces_of(kernel)[0].loops]
    shared = (operand for space in spaces for operand in space.operands)
    operands = [
        part
        for parts in map(narrow_parts, shared)
        if all(map(packer.can_pack, parts))
        for part in parts
        if part.indices
    ]
    covered = set(loads(*operands))
    inside = [load for space in spaces for load in space.loads if is_inside(load)]
    return operands + [
        index
        for index in inside
        if index not in covered and len(index.indices) > 1 and packer.can_pack(index)
    ]


class RowBlock(NamedTuple):
    """The `length` rows from `first` that a kernel takes at a time, for one value of each batch index."""

    batch: tuple[Index, ...]
    row: Index
    first: Affine
    length: int


def with_copied_operands(
    kernel: Kernel, schedule: Schedule, first: int = 0, rows: RowBlock | None = None
) -> tuple[list[Kernel], Kernel]:
    """The kernels that make the copies, which are numbered from `first`, and the kernel that reads them.

    The table of an operand that depends on the row holds only one block of `rows`.
    """
    space = spaces_of(kernel)[0]
    along = schedule.lane_index(space.loops)
    copies: list[Kernel] = []
    tables: dict[tuple[Expr, Expr], Tensor] = {}
    copied: dict[Expr, Expr] = {}
    for operand in space.operands:
        is_near = rows is not None and rows.row in operand.indices
        if not is_worth_copying(operand, space, along, schedule.width, is_near):
            continue
        # Widening costs little in a load, so the copy that all blocks share stays half the size.
        if rows and not is_near and isinstance(operand, Apply) and operand.op == "cast":
            operand = operand.operands[0] if is_half(operand.operands[0].dtype) else operand
        windows = _windows(operand)
        if rows and rows.row in windows.joined:
            continue
        lanes = windows.joined.get(along, along) if along else None
        order = _layout(operand, windows.indices, space, lanes)
        if lanes not in order:  # it is read an element at a time, so it keeps its source's innermost axis
            source = loads(windows.value)[0]
            order.sort(key=lambda index: 0 < hint(stride(source, index) or 0) <= LONGEST_SHUFFLE)
        shape, at = [index.extent for index in order], [affine(index) for index in order]
        if rows and rows.row in order:
            shape = [
                1 if own in rows.batch else rows.length if own is rows.row else own.extent for own in order
            ]
            local = {**dict.fromkeys(rows.batch, affine(0)), rows.row: affine(rows.row) - rows.first}
            at = [local.get(own, affine(own)) for own in order]
        if lanes is along and (size := _panel(order, space, schedule)):
            shape = [ceil_div(shape[-1], size), *shape[:-1], size]
            at = [at[-1] // size, *at[:-1], at[-1] % size]
        # Operands that differ only in the names of their indices share a table.
        renamed = substitution(dict(zip(order, map(affine, box([index.extent for index in order])))))
        position = ravel(at, shape)
        key = renamed(windows.value), renamed(position)
        if key not in tables:
            tables[key] = Tensor(f"\0copy{first + len(tables)}", (math.prod(shape),), operand.dtype)
            store = Store(Load(tables[key], (position,)), windows.value)
            copies.append(Kernel(tuple(order), (store,), kernel.label))
        copied[operand] = substitution(windows.positions)(Load(tables[key], (position,)))
    if not copied:
        return [], kernel
    *copies, kernel = within_frontiers([*copies, kernel.replaced(copied)], kernel.writes)
    return copies, kernel


def _panel(order: Sequence[Index], space: Space, schedule: Schedule) -> int | None:
    """The width of a tile, if a table is best stored one tile's columns at a time."""
    last = order[-1]
    if (
        len(order) < 2
        or last is not schedule.lane_index(space.loops)
        or (space.reduction and last in space.reduction.over)
    ):
        return None
    return schedule.tile(last) if hint(last.extent) > schedule.tile(last) or last.scope else None


class _Windows:
    """An operand in terms of fewer indices: x[2 * i + k] is x[u], where u stands for 2 * i + k."""

    def __init__(self, operand: Expr) -> None:
        self.value, self.indices = operand, in_order(operand.indices)
        self.positions: dict[Index, Affine] = {}  # what each new index stands for
        self.joined: dict[Index, Index] = {}
        sums = [part for part in postorder(operand) if isinstance(part, Affine)]
        for fine, coarse in itertools.permutations(list(self.indices), 2):
            steps = [(position.coefficient(fine), position.coefficient(coarse)) for position in sums]
            ratio = next((large // small for small, large in steps if small != 0), 0)
            is_near = not is_open(ratio) and 0 < abs(ratio) < hint(fine.extent)
            overlaps = is_near and all(small * ratio == large for small, large in steps)
            if not overlaps or fine in self.joined or coarse in self.joined:
                continue
            position = affine(fine) + affine(coarse) * ratio
            both = Index(min(fine.number, coarse.number), position.high - position.low + 1)
            self.positions[both] = position - position.low
            self.joined |= {fine: both, coarse: both}
            self.value = substitution({fine: affine(both) + position.low, coarse: affine(0)})(self.value)
        self.indices = in_order(frozenset(self.joined.get(index, index) for index in self.indices))


_windows = lru_cache(256)(_Windows)
