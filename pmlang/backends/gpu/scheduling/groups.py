"""Recipes for a Group, whose members hand their results on in registers or workgroup memory.

A workgroup takes a tile and its halo through a group of stencils. A team takes a row through any other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.codegen.folds import exchange_bytes
from pmlang.backends.gpu.scheduling.direct import (
    ROW_IN_REGISTERS,
    THREADS,
    WARP,
)
from pmlang.backends.gpu.scheduling.threads import (
    Grid,
    Team,
    all_reduce,
    at_point,
    below,
    cleared,
    group_length,
    guarded,
    power_of_two_above,
    trips,
    unravel,
)
from pmlang.backends.kernel.contraction import reuses_both_ways
from pmlang.backends.kernel.form import Kernel, Store, is_small, position_in
from pmlang.backends.kernel.grouping import Group, Limits, Member, guarded_loads
from pmlang.backends.loops.nest import AllReduce, Barrier, For, Memory, Node, allocate, block, walk, when
from pmlang.ir import Affine, Expr, Index, Load, Reduce, Tensor, affine, box, build
from pmlang.ir.affine import ceil_div, divides, points
from pmlang.ir.build import TRUE
from pmlang.ir.guards import bounds
from pmlang.ir.sizes import heuristic, hint, is_at_most, is_open, least, whole_and_rest
from pmlang.ir.traverse import rewrite, substitute

_TILES = [(32, 64), (32, 32), (16, 32)]
_MOST_WORK = 2  # for a member, over that of the tile without a halo

# For the rows and then the columns: where a member's part starts and ends, beyond the tile's own edges.
Halo = list[tuple[int, int]]

_FEWEST_THREADS = 4096  # for a group, with a team to each row
_MAX_TOTALS = 96  # to a thread, of the folds over a group's rows


@dataclass(frozen=True)
class Overlapped:
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"overlapped tiles of {self.rows}×{self.columns}"


def is_stencil(member: Member) -> bool:
    kernel = member.kernel
    is_plane = kernel.axes[:-1] == (*member.batch, member.row) and member.scale == 1
    is_dense = all(store.position is position_in(kernel.axes) for store in kernel.stores)
    return is_plane and is_dense and all(map(is_small, kernel.all_reductions))


def _subscripts(load: Load, reader: Member, writer: Member) -> tuple[Affine, Affine]:
    """The row and the column of the writer's plane."""
    height, width = (axis.extent for axis in writer.kernel.axes[-2:])
    batch = position_in(reader.batch) * (height * width)
    position = load.subscripts[0] - batch
    row = Affine(tuple((atom, by // width) for atom, by in position.varying if divides(width, by)), 0)
    shift = position.constant
    row += whole_and_rest(shift, width)[0] if is_open(shift, width) else round(shift / width)
    return row, position - row * width


def _halos(group: Group) -> list[Halo] | None:
    """None unless what is handed on is read only near the reader's own point, and within the plane."""
    members = group.members
    writers = {tensor: place for place, member in enumerate(members) for tensor in member.kernel.writes}
    halos = [[(0, 0), (0, 0)] for _ in members]
    for reader, reach in reversed(list(zip(members, halos))):
        for load, known in (pair for pair in guarded_loads(reader.kernel) if pair[0].tensor in writers):
            writer, halo = members[writers[load.tensor]], halos[writers[load.tensor]]
            for side, at in enumerate(_subscripts(load, reader, writer)):
                offset, (first, last) = at - affine(reader.kernel.axes[side - 2]), bounds(at, known)
                is_inside = least(first) >= 0 and is_at_most(last + 1, writer.kernel.axes[side - 2].extent)
                is_near = offset.is_linear and not is_open(offset.low, offset.high)
                if not (is_inside and is_near and offset.indices.isdisjoint(reader.kernel.axes)):
                    return None
                halo[side] = (
                    min(halo[side][0], reach[side][0] + offset.low),
                    max(halo[side][1], reach[side][1] + offset.high),
                )
    return halos


def _extents(halo: Halo, tile: Overlapped) -> tuple[int, ...]:
    return tuple(length + high - low for length, (low, high) in zip((tile.rows, tile.columns), halo))


def stencil_schedules(group: Group, capabilities: Capabilities) -> list[Overlapped]:
    members, near = group.members, handed_on(group)
    has_loops = trips([root for member in members for root in member.kernel.expressions], capabilities)
    if not near or has_loops or not all(map(is_stencil, members)) or (halos := _halos(group)) is None:
        return []
    if all(halo == [(0, 0), (0, 0)] for halo in halos):  # whole rows serve those better
        return []
    found = []
    for tile in (Overlapped(*sides) for sides in _TILES):
        areas = [rows * columns for rows, columns in (_extents(halo, tile) for halo in halos)]
        memory = sum(
            area * max(tensor.dtype.itemsize, 4) + 16
            for member, area in zip(members, areas)
            for tensor in member.kernel.writes
            if tensor in near
        )
        is_filled = all(hint(member.kernel.axes[-1].extent) >= tile.columns for member in members)
        if (
            is_filled
            and memory <= capabilities.workgroup_bytes
            and max(areas) <= _MOST_WORK * tile.rows * tile.columns
        ):
            found.append((2 * memory > capabilities.workgroup_bytes, tile))
    return [
        tile for _, tile in sorted(found, key=lambda pair: pair[0])
    ]  # first those of which a core holds several


def stencil_nest(group: Group, tile: Overlapped) -> Node:
    members, sides, halos = group.members, (tile.rows, tile.columns), _halos(group)
    assert halos is not None
    counts = [
        ceil_div(max(member.kernel.axes[at].extent for member in members), sides[at]) for at in (-2, -1)
    ]
    extents = [*(index.extent for index in members[0].batch), *counts]
    grid = Grid(math.prod(extents), THREADS)
    *batch, down, across = unravel(grid.group, extents)
    corner, near, private = (down * tile.rows, across * tile.columns), handed_on(group), dict(group.private)
    held: dict[Tensor, tuple[Member, Halo, Tensor]] = {}

    def moved(reader: Member, access: Expr) -> Load | None:
        if not isinstance(access, Load) or access.tensor not in held:
            return None
        writer, halo, copy = held[access.tensor]
        row, column = (
            at - first - low for at, first, (low, _) in zip(_subscripts(access, reader, writer), corner, halo)
        )
        return Load(copy, (row * _extents(halo, tile)[1] + column,))

    nodes: list[Node] = []
    for member, halo in zip(members, halos):
        kernel, size = member.kernel, _extents(halo, tile)
        for tensor in (tensor for tensor in kernel.writes if tensor in near):
            held[tensor] = member, halo, grid.shared("plane", (math.prod(size),), tensor.dtype)
        part: tuple[Index, ...] = box(size, kernel.unused_number())
        places = [affine(index) + low for index, (low, _) in zip(part, halo)]
        point = [first + place for first, place in zip(corner, places)]
        is_inside = build.all_of([build.within(at, axis.extent) for at, axis in zip(point, kernel.axes[-2:])])
        is_own = build.all_of([is_inside, *map(build.within, places, sides)])
        read = [replace(store, value=rewrite(store.value, partial(moved, member))) for store in kernel.stores]
        stores = [
            replace(store, target=at, guard=is_inside)
            for store in read
            if (at := moved(member, store.target))
        ]
        stores += [replace(store, guard=is_own) for store in read if store.target.tensor not in private]
        kernel = at_point(replace(kernel, stores=tuple(stores)), dict(zip(kernel.axes, [*batch, *point])))
        nodes += grid.compute(replace(kernel, axes=part), Team(grid.thread, THREADS), length=1), Barrier()
    return grid.nest(*nodes[:-1])


@dataclass(frozen=True)
class ByRows:
    """A team of threads takes one row at a time through all the members of a group."""

    team: int
    parts: int  # workgroups; later kernels join what they fold over the rows

    def __str__(self) -> str:
        return f"rows held by teams of {self.team}, {self.parts} parts"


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


def _suits_a_team(member: Member) -> bool:
    """Whether each long reduction has one result to a row, or else only folds down the columns."""
    kernel, row = member.kernel, member.row
    if member.batch or member.scale != 1 or any(store.collides for store in kernel.stores):
        return False
    long = [reduction for reduction in kernel.all_reductions if not is_small(reduction)]
    return all(
        fold.indices <= {row} or (fold.over == (row,) and not reuses_both_ways(fold)) for fold in long
    ) and all(fold in kernel.reductions or row in fold.indices for fold in long)


# Below half a megabyte a tensor stays in cache. With fewer rows, some cores would have none.
GROUP_LIMITS = Limits(
    far_bytes=1 << 19, row_bytes=1 << 16, fewest_rows=128, halo_operations=0, takes=_suits_a_team
)


@heuristic
def group_schedules(group: Group, capabilities: Capabilities) -> list[ByRows]:
    """There are none if the rows differ among the members, or don't fit a team."""
    members, rows, near = group.members, group.members[0].row.extent, handed_on(group)
    if not all(map(_suits_a_team, members)) or any(
        (member.row.extent, member.scale, member.low, member.high) != (rows, 1, 0, 0) for member in members
    ):
        return []
    stores = [
        (member, store) for member in members for store in member.kernel.stores if store.target.tensor in near
    ]
    if not all((lie := member.rows_of(store)) and lie.planes == 1 for member, store in stores):
        return []
    folding = [member for member in members if member.folds_rows]
    reductions = [reduction for member in members for reduction in member.kernel.reductions]
    boxes = [columns_of(member) for member in members]
    boxes += [
        [index for index in fold.over if index is not member.row]
        for member in members
        for fold in member.kernel.reductions
    ]
    longest = max(boxes, key=points)
    runs, length = points(longest) // group_length(longest), group_length(longest)
    least = power_of_two_above(ceil_div(runs, ROW_IN_REGISTERS * (1 + (length == 1))))
    least = min(max(least, min(power_of_two_above(ceil_div(runs, 2)), WARP)), THREADS)
    terms = [
        *(root for member in members for root in member.kernel.expressions),
        *(fold.body for fold in reductions),
    ]
    found: list[ByRows] = []
    for team in (least << doublings for doublings in range(9) if least << doublings <= THREADS):
        totals = sum(slots(member, team) * len(member.kernel.reductions) for member in folding)
        memory = sum(
            max(tensor.dtype.itemsize, 4) * (tensor.size // rows) for tensor in near if tensor.size != rows
        ) * (THREADS // team)
        if (
            is_open(totals, memory)
            or rows * team < _FEWEST_THREADS
            or totals > _MAX_TOTALS
            or memory + exchange_bytes(reductions, THREADS) + 256 > capabilities.workgroup_bytes
        ):
            continue
        turns = ceil_div(rows, THREADS // team)
        per_row = 1 + ceil_div(runs, team) * (len(boxes) + length * trips(terms, capabilities, reductions))
        for per_core in (3, 2, 6):
            parts = max(min(per_core * capabilities.cores, hint(turns) // 2), 1) if folding else hint(turns)
            rounds = per_row * (ceil_div(turns, parts) if folding else 1)
            found += [ByRows(team, parts)] * capabilities.allows_trips(rounds, is_default=not found)
    return list(dict.fromkeys(found))[:6]
