"""The recipe for a group of stencils: a workgroup takes a tile and its halo through all of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.scheduling.direct import THREADS, handed_on
from pmlang.backends.gpu.scheduling.threads import Grid, Team, at_point, trips, unravel
from pmlang.backends.kernel.form import is_small, position_in
from pmlang.backends.kernel.grouping import Group, Member, guarded_loads
from pmlang.backends.loops.nest import Barrier, Node
from pmlang.ir import Affine, Expr, Index, Load, Tensor, affine, box, build
from pmlang.ir.affine import ceil_div, divides
from pmlang.ir.guards import bounds
from pmlang.ir.sizes import hint, is_at_most, is_open, least, whole_and_rest
from pmlang.ir.traverse import rewrite

_TILES = [(32, 64), (32, 32), (16, 32)]
_MOST_WORK = 2  # for a member, over that of the tile without a halo

# For the rows and then the columns: where a member's part starts and ends, beyond the tile's own edges.
Halo = list[tuple[int, int]]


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
    for reader, own in reversed(list(zip(members, halos))):
        for load, known in (pair for pair in guarded_loads(reader.kernel) if pair[0].tensor in writers):
            writer, halo = members[writers[load.tensor]], halos[writers[load.tensor]]
            for side, at in enumerate(_subscripts(load, reader, writer)):
                offset, (first, last) = at - affine(reader.kernel.axes[side - 2]), bounds(at, known)
                is_inside = least(first) >= 0 and is_at_most(last + 1, writer.kernel.axes[side - 2].extent)
                is_near = offset.is_linear and not is_open(offset.low, offset.high)
                if not (is_inside and is_near and offset.indices.isdisjoint(reader.kernel.axes)):
                    return None
                halo[side] = (
                    min(halo[side][0], own[side][0] + offset.low),
                    max(halo[side][1], own[side][1] + offset.high),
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
    counts = [ceil_div(max(own.kernel.axes[at].extent for own in members), sides[at]) for at in (-2, -1)]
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
        read = [replace(own, value=rewrite(own.value, partial(moved, member))) for own in kernel.stores]
        stores = [
            replace(own, target=at, guard=is_inside) for own in read if (at := moved(member, own.target))
        ]
        stores += [replace(own, guard=is_own) for own in read if own.target.tensor not in private]
        kernel = at_point(replace(kernel, stores=tuple(stores)), dict(zip(kernel.axes, [*batch, *point])))
        nodes += grid.compute(replace(kernel, axes=part), Team(grid.thread, THREADS), length=1), Barrier()
    return grid.nest(*nodes[:-1])
