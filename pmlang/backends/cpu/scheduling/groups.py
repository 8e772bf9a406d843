"""The nest of a group: each task takes blocks of rows through all of its members, in scratch memory.

A member that folds over the rows adds each block into results of its task's own, which a later kernel
merges. That also serves a lone kernel that folds down the columns of a matrix, or scatters into few places.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.scheduling.operands import RowBlock, with_copied_operands
from pmlang.backends.cpu.scheduling.recipe import Ranges, scheduled
from pmlang.backends.cpu.scheduling.schedule import Schedule
from pmlang.backends.cpu.scheduling.search import ranked
from pmlang.backends.cpu.scheduling.spaces import is_inside, spaces_of
from pmlang.backends.cpu.scheduling.tasks import divide, is_read_in_strips
from pmlang.backends.kernel.form import Kernel
from pmlang.backends.kernel.grouping import Group, Limits, Member
from pmlang.backends.kernel.partials import accumulated, can_split
from pmlang.backends.loops.lowering import keeps_apart
from pmlang.backends.loops.nest import Binding, For, LoopIndex, Memory, Node, allocate, block, for_each, when
from pmlang.ir import Affine, Expr, Index, Load, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import is_half
from pmlang.ir.primitives import FOLDS
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import rewrite

# A tensor of twice the second cache comes from further away, and a block of two dozen rows still fits in it.
LIMITS = Limits(far_bytes=1 << 20, row_bytes=1 << 16, fewest_rows=48, halo_operations=128, many_rows=512)

_BLOCK_BYTES = 1 << 15  # of the widest tensor, so that it stays in the first cache
_SHARING_ROWS = 24  # a multiple of most tiles, and enough to pay for loading an operand that they share
_FOLDED_ROWS = 96  # enough to pay for loading and storing a matrix of totals
_ROWS_PER_HALO_ROW = 8
_COLUMN_ROWS = 4  # that a lone fold of columns reads at a time, each a stream for the hardware to fetch
_TASKS = 32  # for threads to share, where each needs results of its own
_FEWEST_TASKS = 8
_MOST_TASKS = 1024
_MOST_TURNS = 1024  # blocks for one total, beyond which small terms would be lost
_POINTS_PER_RESULT = 16  # so that the tasks' own results cost little
_WORTH_SHARING = 1 << 16  # points


def alone(kernel: Kernel, schedule: Schedule) -> Group | None:
    """The kernel as a group of one, if it does better with results of each task's own."""
    member = _scatter(kernel) or _column_fold(kernel, schedule)
    return member and Group.of([member], {})


@heuristic
def _scatter(kernel: Kernel) -> Member | None:
    """Many points that collide in a small target."""
    store, total = kernel.stores[0], points(kernel.axes)
    if len(kernel.stores) > 1 or kernel.reductions or not store.collides or total < _WORTH_SHARING:
        return None
    is_small = total >= 2 * _POINTS_PER_RESULT * store.target.tensor.size and is_inside(store.target)
    return (
        Member(kernel, (), kernel.axes[0])
        if is_small and not keeps_apart(store.position, kernel.axes[0])
        else None
    )


@heuristic
def _column_fold(kernel: Kernel, schedule: Schedule) -> Member | None:
    """A tile that kept its totals in registers would take a short piece from every row of a large matrix."""
    space = spaces_of(kernel)[0]
    if space.reduction not in kernel.reductions or not can_split(kernel) or len(space.reduction.over) > 1:
        return None
    if any(store.collides for store in kernel.stores):  # a task's own results would be those of the scatter
        return None
    over, along = space.reduction.over, schedule.lane_index(space.loops)
    if not all(
        own.over == over and own.op in FOLDS and not is_half(own.dtype) for own in kernel.all_reductions
    ):
        return None
    if not any(space.reuse(load) == 1 and is_read_in_strips(load, space, schedule) for load in space.loads):
        return None
    return Member(
        kernel, tuple(axis for axis in kernel.axes if axis is not along and axis in space.loops), over[0]
    )


class GroupNest:
    """The kernels `before` make copies for `group` to read, and those `after` merge its tasks' results."""

    def __init__(self, group: Group, isa: InstructionSet) -> None:
        self._isa, self._private = isa, {tensor: rows for tensor, rows in group.private if rows}
        self._batch = [LoopIndex(f"batch{k}", own.extent) for k, own in enumerate(group.members[0].batch)]
        self._size, blocks, self._turns = _blocks(group, points(self._batch))
        self._block, self._task = LoopIndex("block", blocks), LoopIndex("task", ceil_div(blocks, self._turns))
        self._windows = {
            tensor: self._rows(member)
            for member in group.members
            for tensor in member.kernel.writes
            if tensor in self._private
        }
        self._scratch = self._scratch_tensors(group)
        self.before: list[Kernel] = []
        self.after: list[Kernel] = []
        self._schedules: list[Schedule] = []
        self._starts: list[Node] = []
        self._members: list[Member] = []
        self._local: list[Tensor] = []  # copies of one block of an operand
        self._copies = 0
        nests = [self._scheduled(member) for member in group.members]
        self.group = Group.of(self._members, {**self._private, **dict.fromkeys(self._local)})
        body = allocate([*dict.fromkeys(self._scratch.values()), *self._local], Memory.SCRATCH, *nests)
        first = affine(self._task) * self._turns
        turns = For(self._block, body, start=build.as_value(first), stop=build.as_value(first + self._turns))
        self.nest = for_each([*self._batch, self._task], block(*self._starts, turns), Binding.TASK)

    def __str__(self) -> str:
        return f"{self._size} rows through " + ", ".join(map(str, self._schedules))

    def _scratch_tensors(self, group: Group) -> dict[Tensor, Tensor]:
        """A block takes the place of one that is no longer read, so that less leaves the cache."""
        last_use = {tensor: member for member in group.members for tensor in member.kernel.tensors}
        scratch, free = dict[Tensor, Tensor](), list[Tensor]()
        for member in group.members:
            for tensor in filter(self._private.__contains__, member.kernel.writes):
                rows = self._private[tensor]
                wanted = (rows.planes * self._windows[tensor][1] * rows.stride,), tensor.dtype
                scratch[tensor] = next(
                    (old for old in free if (old.shape, old.dtype) == wanted), Tensor(tensor.name, *wanted)
                )
                free = [old for old in free if old is not scratch[tensor]]
            free += [
                scratch[tensor]
                for tensor in member.kernel.tensors
                if tensor in scratch and last_use[tensor] is member
            ]
        return scratch

    def _rows(self, member: Member) -> tuple[Affine, int]:
        """The first row that it takes for a block, and how many."""
        own = int(self._size * member.scale)
        return affine(self._block) * own + member.low, own + member.high - member.low

    def _scheduled(self, member: Member) -> Node:
        kernel, row, (first, count) = member.kernel, member.row, self._rows(member)
        if member.folds_rows:
            start, kernel, finish = accumulated(kernel, self._task, f"\0part{len(self._schedules)}")
            self.after += finish
            self._starts.append(
                self._nest(start, member, self._best(self._sample(start, member), member), {})
            )
        sample = self._sample(kernel, member)
        schedule = self._best(sample, member)
        self._schedules.append(schedule)
        rows, ranges = RowBlock(member.batch, row, first, count), {row.number: (first, count)}
        copies, reader = with_copied_operands(kernel, schedule, self._copies, rows)
        self._copies += len(copies)
        self.before += [copy for copy in copies if row not in copy.axes]
        local = [copy for copy in copies if row in copy.axes]
        self._local += [copy.writes[0] for copy in local]
        nests = [
            self._nest(copy, member, self._best(self._sample(copy, member), member), ranges) for copy in local
        ]
        kernel, member = reader, member._replace(kernel=reader)
        self._members += [member._replace(kernel=own) for own in (*local, reader)]
        if not member.folds_rows:
            return block(*nests, self._nest(kernel, member, schedule, ranges))
        # Its rows are an inner loop, which is fastest if its length is known. The last block may be shorter.
        whole, rest = divmod(row.extent, count)
        for length, op in [(count, "lt")] * (whole != 0) + [(rest, "eq")] * (rest != 0):
            own = Index(row.number, length)
            part = kernel.reindexed({row: first + affine(own)}, {row: [own]})
            is_due = build.apply(op, affine(self._block), affine(whole))
            nests.append(when(is_due, self._nest(part, member._replace(row=own), schedule, {})))
        return block(*nests)

    def _sample(self, kernel: Kernel, member: Member) -> Kernel:
        """The kernel of the first block, by which to choose a schedule."""
        row = Index(member.row.number, min(self._rows(member)[1], max(hint(member.row.extent), 1)))
        values = dict.fromkeys([*member.batch, self._task, self._block], affine(0)) | {
            member.row: affine(row)
        }
        is_gone = row.extent == 1 and member.row in kernel.axes
        return kernel.reindexed(
            values, {**dict.fromkeys(member.batch, ()), member.row: [] if is_gone else [row]}
        )

    def _best(self, sample: Kernel, member: Member) -> Schedule:
        """Tiles of rows are best kept whole. What the rows share will be copied as any schedule wants it."""
        space, number = spaces_of(sample)[0], member.row.number
        shared = [own for own in space.operands if all(index.number != number for index in own.indices)]
        options = [replace(own, joined=()) for own in ranked(sample, self._isa, shared)]
        rows = int(self._size * member.scale)
        return next(
            (own for own in options if member.folds_rows or rows % own.tile(member.row) == 0), options[0]
        )

    def _nest(self, kernel: Kernel, member: Member, schedule: Schedule, ranges: Ranges) -> Node:
        tasks = divide(self._sample(kernel, member), schedule, None, is_shared=False)
        batch = dict(zip(member.batch, map(affine, self._batch)))
        kernel = kernel.reindexed(batch, dict.fromkeys(batch, ())).map(
            partial(rewrite, rule=self._in_scratch)
        )
        return scheduled(kernel, schedule, tasks, ranges, Binding.SERIAL)

    def _in_scratch(self, access: Expr) -> Load | None:
        if not isinstance(access, Load) or access.tensor not in self._private:
            return None
        rows, (first, count) = self._private[access.tensor], self._windows[access.tensor]
        plane, position = rows.split(access.subscripts[0], [*map(affine, self._batch)])
        return Load(self._scratch[access.tensor], (position + (plane * count - first) * rows.stride,))


def _blocks(group: Group, batches: int) -> tuple[int, int, int]:
    """The rows in a block, the number of blocks, and how many a task takes."""
    scaled = [ceil_div(own.row.extent * own.scale.denominator, own.scale.numerator) for own in group.members]
    size, turns = map(hint, _block_and_turns(group, hint(max(scaled)), hint(batches)))
    return size, ceil_div(max(scaled), size), turns


@heuristic
def _block_and_turns(group: Group, rows: int, batches: int) -> tuple[int, int]:
    members = group.members
    folding = [member for member in members if member.folds_rows]
    if not folding:
        size = _block_size(members, rows, batches)
        return size, ceil_div(ceil_div(rows, size) * batches, _MOST_TASKS)
    results = max(sum(hint(tensor.size) for member in folding for tensor in member.kernel.writes), 1)
    largest = max(hint(tensor.size) for tensor in group.tensors)
    tasks = max(
        min(_TASKS // batches, largest // (_POINTS_PER_RESULT * results)), _FEWEST_TASKS // batches, 1
    )
    if members[0].row in members[0].kernel.axes and len(members) == 1:
        size = ceil_div(rows, tasks)
    else:
        size = _COLUMN_ROWS if len(members) == 1 else _block_size(members, rows, batches)
    return size, min(ceil_div(ceil_div(rows, size), tasks), _MOST_TURNS)


def _block_size(members: Sequence[Member], rows: int, batches: int) -> int:
    row_bytes, least = 1, 1
    for member in members:
        kernel, inside = member.kernel, [member.row, *member.batch]
        for access in [*kernel.loads, *(store.target for store in kernel.stores)]:
            others = access.indices.difference(inside)
            if member.row in access.indices:
                length = min(points(others), access.tensor.size // member.row.extent)
                row_bytes = max(row_bytes, int(hint(length) * member.scale) * access.dtype.itemsize)
            elif len(others) > 1:
                least = max(least, _FOLDED_ROWS if access.tensor in kernel.writes else _SHARING_ROWS)
        halo = math.ceil((member.high - member.low) / member.scale)
        least = max(least, _ROWS_PER_HALO_ROW * halo, _SHARING_ROWS * member.folds_rows)
    size = min(
        max(_BLOCK_BYTES // row_bytes, least), max(rows * batches // _FEWEST_TASKS, _SHARING_ROWS), rows
    )
    unit = next(unit for unit in (_FOLDED_ROWS, _SHARING_ROWS, 4, 1) if size >= unit)
    return size if size == rows else size - size % unit
