"""Recipes whose threads read memory directly: maps, stencils, reductions, scatters and groups of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pmlang.backends.gpu.capabilities import padded
from pmlang.backends.gpu.scheduling.threads import (
    Grid,
    Team,
    all_reduce,
    at_point,
    below,
    cleared,
    group_length,
    guarded,
    unravel,
)
from pmlang.backends.kernel.form import Kernel, Store
from pmlang.backends.kernel.grouping import Group, Member
from pmlang.backends.loops.nest import AllReduce, Barrier, For, Let, Memory, Node, allocate, block, walk, when
from pmlang.ir import Affine, Expr, Index, Load, Reduce, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import TRUE
from pmlang.ir.expr import Clamped
from pmlang.ir.primitives import identity
from pmlang.ir.sizes import is_at_most, is_open
from pmlang.ir.traverse import rewrite, substitute

THREADS = 256


@dataclass(frozen=True)
class Direct:
    """Each thread has a block of points in registers, and a team of threads shares each long reduction.

    The tuples have an entry for each of the kernel's `outer_axes`.
    """

    block: tuple[int, ...]
    patch: tuple[int, ...] = ()  # how many blocks along each axis go to neighbouring threads
    team: int = 1
    across: bool = False  # neighbouring threads have neighbouring points, and not neighbouring terms
    parts: int = 1  # teams to a reduction; a second kernel joins their results
    threads: int = THREADS

    def __str__(self) -> str:
        words = [f"block {'×'.join(map(str, self.block)) or 1}"]
        words += [f"patch {'×'.join(map(str, self.patch))}"] if self.patch else []
        words += [f"teams of {self.team} {'across' if self.across else 'along'}"] if self.team > 1 else []
        words += [f"{self.parts} parts"] if self.parts > 1 else []
        return ", ".join([*words, f"{self.threads} threads"])


@dataclass(frozen=True)
class Binned:
    """Each workgroup scatters its points into a copy of the target, and then folds that in."""

    groups: int

    def __str__(self) -> str:
        return f"{self.groups} private copies"


@dataclass(frozen=True)
class ByRows:
    """A team of threads takes one row at a time through all the members of a group."""

    team: int
    parts: int  # workgroups; later kernels join what they fold over the rows

    def __str__(self) -> str:
        return f"rows held by teams of {self.team}, {self.parts} parts"


def outer_axes(kernel: Kernel) -> list[Index]:
    """The axes that the reductions depend on. Once it has their results, a team sweeps the other axes."""
    reductions = kernel.reductions
    return [axis for axis in kernel.axes if not reductions or any(axis in own.indices for own in reductions)]


def may_overrun(kernel: Kernel) -> bool:
    """Whether it is a plain map along one axis, whose last vector may reach into the buffers' padding."""
    if len(kernel.axes) != 1 or kernel.checks or kernel.reductions:
        return False
    return all(store.base is None and store.position is affine(kernel.axes[0]) for store in kernel.stores)


def direct_nest(kernel: Kernel, schedule: Direct, part: Index | None) -> Node:
    axes, size = outer_axes(kernel), schedule.team
    extents = [padded(axis.extent) if may_overrun(kernel) else axis.extent for axis in axes]
    patch = schedule.patch or (1,) * len(axes)
    patches = [
        ceil_div(extent, length * count) for extent, length, count in zip(extents, schedule.block, patch)
    ]
    blocks, per_group = math.prod(patches) * math.prod(patch), schedule.threads // size
    groups = ceil_div(blocks, per_group)
    grid, stride = Grid(groups * schedule.parts, schedule.threads), per_group if schedule.across else 1
    team = Team(grid.thread // stride % size, size, stride, grid.group // groups, schedule.parts)

    wanted = grid.group % groups * per_group + (
        grid.thread % per_group if schedule.across else grid.thread // size
    )
    # A spare thread of a team must still reach the barriers, so it repeats the last block.
    number = grid.index("block", blocks)
    point = {part: team.part} if part else {}
    tile = []
    numbers = _block_numbers(affine(number), patches, patch)
    for place, (axis, extent, length) in enumerate(zip(axes, extents, schedule.block)):
        own = Index(kernel.unused_number() + place, length)
        tile += [own] * (length > 1)
        if length > 1 and (is_open(extent % length) or not is_at_most(length, extent)):
            point[axis] = affine(Clamped(numbers[place] * length + affine(own), extent - 1))
        elif extent % length:  # a block that would cross the end is moved back, and repeats some points
            point[axis] = grid.clamp(numbers[place] * length, extent - length + 1) + affine(own)
        else:
            point[axis] = grid.clamp(numbers[place], extent // length) * length + affine(own)
    kernel = at_point(kernel, point)
    nest, is_active = (
        grid.compute(replace(kernel, axes=(*tile, *kernel.axes)), team, tile),
        below(wanted, blocks),
    )
    if size == 1:
        return grid.nest(when(is_active, Let(number, build.as_value(wanted), nest)))
    nest = guarded(
        nest, build.all_of([is_active, TRUE if kernel.axes else below(team.lane, 1)]), kernel.writes
    )
    return grid.nest(
        Let(number, build.apply("min", grid.let(wanted, wanted.high + 1), affine(blocks - 1)), nest)
    )


def _block_numbers(number: Affine, patches: Sequence[int], patch: Sequence[int]) -> list[Affine]:
    size = math.prod(patch)
    coarse, fine = unravel(number // size, patches), unravel(number % size, patch)
    return [high * count + low for high, low, count in zip(coarse, fine, patch)]


def binned_nest(kernel: Kernel, schedule: Binned) -> Node:
    grid, (store,), target = Grid(schedule.groups, THREADS), kernel.stores, kernel.writes[0]
    assert store.combine is not None
    bins, place = grid.shared("bins", target.shape, target.dtype), Index(0, target.size)
    own, empty = (
        build.load(bins, [place]),
        build.constant(identity(store.combine, target.dtype), target.dtype),
    )
    scatter = replace(store, target=Load(bins, (store.position,)), collides=False)
    merge = Store(build.load(target, [place]), own, build.apply("ne", own, empty), store.combine)
    workgroup = Team(grid.thread, THREADS)
    everyone = Team(grid.group * THREADS + grid.thread, schedule.groups * THREADS)
    return grid.nest(
        grid.compute(Kernel((place,), (Store(own, empty),)), workgroup, length=1),
        Barrier(),
        grid.compute(replace(kernel, stores=(scatter,)), everyone),
        Barrier(),
        grid.compute(Kernel((place,), (merge,)), workgroup, length=1),
    )


def columns_of(member: Member) -> list[Index]:
    """The axes that a team sweeps for one row."""
    kernel = member.kernel
    axes = [axis for axis in kernel.axes if not member.folds_rows or axis in kernel.reductions[0].indices]
    return [axis for axis in axes if axis is not member.row]


def slots(member: Member, team: int) -> int:
    """How many of a member's columns one thread has."""
    columns = columns_of(member)
    return ceil_div(points(columns) // group_length(columns), team) * group_length(columns)


def handed_on(group: Group) -> list[Tensor]:
    """The tensors that one member writes and another reads, each of which is kept near a row at a time."""
    read = {tensor for member in group.members for tensor in member.kernel.reads}
    return [tensor for member in group.members for tensor in member.kernel.writes if tensor in read]


class GroupNest:
    """A member that folds over the rows is the first half of a split, whose part is the workgroup.

    What is handed on lies in a register if it is one value to a row, and otherwise in workgroup memory.
    """

    def __init__(self, group: Group, schedule: ByRows) -> None:
        self._group, teams, rows = group, THREADS // schedule.team, group.members[0].row.extent
        has_folds = any(member.folds_rows for member in group.members)
        parts = schedule.parts if has_folds else ceil_div(rows, teams)
        self._grid = grid = Grid(parts, THREADS)
        self._along = Team(grid.thread % schedule.team, schedule.team)
        self._across = Team(grid.thread // schedule.team, teams, schedule.team)
        turn = grid.index("turn", ceil_div(rows, teams * parts) if has_folds else 1)
        row = (affine(turn) * parts + grid.group) * teams + self._across.lane
        self._row, self._is_inside = grid.clamp(row, rows), below(row, rows)
        self._near: dict[Tensor, Tensor] = {}
        for tensor in handed_on(group):
            width = tensor.size // rows
            near = (
                partial(grid.shared, shape=(teams * width,)) if width > 1 else partial(grid.tensor, shape=())
            )
            self._near[tensor] = near("row", dtype=tensor.dtype)
        self._totals: list[tuple[str, tuple[Tensor, ...]]] = []
        self._endings: list[Node] = []

        steps = [(self._fold if member.folds_rows else self._map)(member) for member in group.members]
        waits = [Barrier()] * any(near.shape for near in self._near.values())
        registers = [near for near in self._near.values() if not near.shape]
        turns = For(turn, allocate(registers, Memory.REGISTER, *steps, *waits))
        starts = [cleared(state, fold) for fold, state in self._totals]
        body = *starts, turns, all_reduce(self._totals, self._across), *self._endings
        self.nest = grid.nest(allocate([total for _, (total,) in self._totals], Memory.REGISTER, *body))

    def _moved(self, access: Expr) -> Load | None:
        """The near copy of an element of this row."""
        if not isinstance(access, Load) or access.tensor not in self._near:
            return None
        near = self._near[access.tensor]
        if not near.shape:
            return Load(near, ())
        width = near.size // self._across.size
        return Load(near, (access.subscripts[0] + (self._across.lane - self._row) * width,))

    def _computed(self, kernel: Kernel, slotted: Sequence[Tensor] = ()) -> Node:
        def moved(store: Store) -> Store:
            return replace(store.map(partial(rewrite, rule=self._moved)), target=store.target)

        kernel = replace(kernel, stores=tuple(map(moved, kernel.stores)))
        return self._grid.compute(kernel, self._along, slotted=slotted)

    def _map(self, member: Member) -> Node:
        kernel, private = at_point(member.kernel, {member.row: self._row}), dict(self._group.private)
        near = [replace(store, target=at) for store in kernel.stores if (at := self._moved(store.target))]
        far = [store for store in kernel.stores if store.target.tensor not in private]
        nest = self._computed(replace(kernel, stores=(*near, *far)))
        is_due = build.all_of([self._is_inside, TRUE if kernel.axes else below(self._along.lane, 1)])
        waits = [Barrier()] * any(store.target.subscripts for store in near)
        return block(guarded(nest, is_due, kernel.writes), *waits)

    def _fold(self, member: Member) -> Node:
        kernel, columns = (
            at_point(member.kernel, {member.kernel.axes[0]: self._grid.group}),
            columns_of(member),
        )
        steps, endings = [], []
        for store in kernel.stores:
            fold = store.value
            assert isinstance(fold, Reduce)
            total = build.load(
                self._grid.tensor("total", (slots(member, self._along.size),), fold.dtype), [0]
            )
            rest = [index for index in fold.over if index is not member.row]
            term = build.as_value(substitute(fold.body, {member.row: self._row}))
            steps.append(Store(total, build.reduce(fold.op, rest, term) if rest else term, combine=fold.op))
            endings.append(replace(store, value=total))
            self._totals.append((fold.op, (total.tensor,)))
        totals = [step.target.tensor for step in steps]
        ending = self._computed(Kernel(tuple(columns), tuple(endings)), totals)
        is_first = below(self._across.lane if columns else self._grid.thread, 1)
        self._endings.append(guarded(ending, is_first, kernel.writes))
        adding = self._computed(Kernel(tuple(columns), tuple(steps)), totals)
        needs_everyone = any(isinstance(node, AllReduce) for node in walk(adding))
        return guarded(adding, self._is_inside, totals) if needs_everyone else when(self._is_inside, adding)
