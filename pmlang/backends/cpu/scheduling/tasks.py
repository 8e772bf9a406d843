"""Cutting a kernel into tasks: blocks of tiles whose operands stay in cache, and that threads can share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from pmlang.backends.cpu.codegen.vectors import step_along
from pmlang.backends.cpu.scheduling.schedule import Schedule
from pmlang.backends.cpu.scheduling.spaces import Space, spaces_of
from pmlang.backends.kernel.form import Kernel, outer_reductions, stride
from pmlang.backends.kernel.partials import can_split
from pmlang.backends.loops.lowering import keeps_apart
from pmlang.ir import Index, Load, Reduce, Tensor, affine
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import substitution, to_affine

# None of these depends on the number of threads, so neither does any result.
_TASK_CYCLES = 12_000
_MAX_TASKS = 256
_MAX_STRIPS = 16  # tasks that go through all the same rows of a scatter, each for a piece of them
_FEW_TILES = 8
_FEW_TURNS = 40
_BYTES_PER_CYCLE = 16
_CACHE_BYTES = 192 << 10  # what a task may expect to keep in its core's second cache
_NEAR = 4  # elements
_STREAMS = 16  # rows that the hardware fetches ahead at one time
_TRANSPOSED_SIDE = 256


class Stream(NamedTuple):
    """A large operand that only a few tiles share. Each fetches its part of what is read next."""

    tensor: Tensor
    rows: Index  # the axis of those tiles
    turns: int  # their number
    distance: int  # in elements


@dataclass(frozen=True)
class Tasks:
    loops: tuple[Index, ...]  # the axes, outermost first
    chunks: dict[Index, int]  # the tiles of each axis that a task takes, in the order that numbers the tasks
    counts: dict[Index, int]
    stream: Stream | None

    @property
    def count(self) -> int:
        return math.prod(self.counts.values())


def _tiles(index: Index, schedule: Schedule) -> int:
    return ceil_div(max(hint(index.extent), 1), schedule.tile(index))


def _tasks_for(cycles: float) -> int:
    return int(min(max(cycles // _TASK_CYCLES, 1), _MAX_TASKS))


def _tile_bytes(load: Load, fold: Reduce, schedule: Schedule) -> int:
    """What one tile reads of an operand."""
    sides = (
        index.extent if index in fold.over else min(schedule.tile(index), index.extent)
        for index in load.indices
    )
    return min(math.prod(sides), load.tensor.size) * load.dtype.itemsize


@heuristic
def parts_for(kernel: Kernel, schedule: Schedule) -> int:
    """Reductions are split if there are too few results to share, or too many terms to keep in cache."""
    if not can_split(kernel) or len({reduction.over for reduction in kernel.reductions}) > 1:
        return 1
    fold = kernel.reductions[0]
    first, tiles = fold.over[0], math.prod(_tiles(index, schedule) for index in fold.indices)
    parts = min(_tasks_for(schedule.cycles), 4 * _FEW_TILES) // tiles if tiles < _FEW_TILES else 1
    space = next(space for space in spaces_of(kernel) if space.reduction is fold)
    for load in space.loads if tiles > 1 else ():
        if space.reuse(load) > _FEW_TILES and load.indices & fold.indices:
            size = _tile_bytes(load, fold, schedule)
            parts = max(parts, 2 * size // _CACHE_BYTES if size > 4 * _CACHE_BYTES // 3 else 1)
        elif is_read_in_strips(load, space, schedule):
            parts = max(parts, points(fold.over) // _STREAMS // 2)
    room = max((tensor.size for tensor in kernel.reads), default=0) // (4 * points(fold.indices))
    return hint(max(min(parts, _tiles(first, schedule), max(room, _FEW_TILES)), 1))


@heuristic
def is_read_in_strips(load: Load, space: Space, schedule: Schedule) -> bool:
    """Whether a tile takes a short piece from each row of a large matrix."""
    assert space.reduction is not None
    along, step = schedule.lane_index(space.loops), stride(load, space.reduction.over[-1])
    if along is None or along not in load.indices or along in space.reduction.over or step is None:
        return False
    return step > 2 * schedule.tile(along) and points(load.indices) * load.dtype.itemsize > 4 * _CACHE_BYTES


def _loop_order(kernel: Kernel, schedule: Schedule, hot: Space) -> list[Index]:
    """An axis that is one tile is no loop. Those that a reduction lacks go inside, to share its result."""
    along, outer = schedule.lane_index(hot.loops), outer_reductions(kernel.expressions, kernel.axes)

    def place(axis: Index) -> tuple[bool, int, bool, bool]:
        lacking = sum(axis not in reduction.indices for reduction in outer)
        is_shared = hot.reduction is not None and any(axis not in load.indices for load in hot.loads)
        return _tiles(axis, schedule) > 1, lacking, axis is along, is_shared

    return sorted(kernel.axes, key=place)


@heuristic
def divide(kernel: Kernel, schedule: Schedule, part: Index | None, is_shared: bool = True) -> Tasks:
    """`part` is the axis of a split kernel that shares out the terms."""
    hot = spaces_of(kernel)[0]
    loops = sorted(_loop_order(kernel, schedule, hot), key=lambda axis: axis is not part)
    tiles = {axis: _tiles(axis, schedule) for axis in loops}
    free = _separable(kernel, loops, part)
    moved = sum(min(tensor.size, 4 * points(loops)) * tensor.dtype.itemsize for tensor in kernel.tensors)
    cycles = is_shared * (schedule.cycles + hint(moved) / _BYTES_PER_CYCLE)
    chunks, order, collides = dict(tiles), list(loops), any(store.collides for store in kernel.stores)
    if free and (inner := free[-1]) is loops[-1] and len(loops) > 1:
        chunks[inner], kept = _cached_tiles(inner, hot, schedule, tiles[inner])
        order.sort(key=lambda axis: (axis is not part, axis not in kept, axis is not inner))
    for axis in sorted(free, key=lambda axis: (axis is loops[-1], order.index(axis))):
        count = math.prod(ceil_div(tiles[index], chunks[index]) for index in loops)
        wanted = (
            min(_tasks_for(cycles), _MAX_STRIPS) if collides and axis is loops[-1] else _tasks_for(cycles)
        )
        # Rows are cut only if tasks are really short, since whole ones stream best.
        pieces = max(wanted // count, 1) if axis is loops[-1] else ceil_div(wanted, count)
        chunks[axis] = ceil_div(chunks[axis], pieces)
    counts = {axis: ceil_div(tiles[axis], chunks[axis]) for axis in order}
    chunks = {axis: ceil_div(tiles[axis], counts[axis]) for axis in order}
    stream = _stream(hot, schedule, [index for index in loops if index is not part], chunks)
    if cycles >= _TASK_CYCLES / 4:  # as an open extent grows, it has more tasks of the same size
        growing = [
            axis
            for axis in free
            if axis.scope and (counts[axis] > 1 or axis is not free[-1] or len(free) == 1)
        ]
        counts |= {axis: ceil_div(axis.extent, chunks[axis] * schedule.tile(axis)) for axis in growing}
    return Tasks(tuple(loops), chunks, counts, stream)


def _separable(kernel: Kernel, loops: list[Index], part: Index | None) -> list[Index]:
    """The axes along which tasks neither meet at an element nor repeat much of each other's work."""
    totals = [reduction for reduction in kernel.reductions if not reduction.indices]
    if not part and any(4 * points(total.over) > points(loops) for total in totals):
        return []
    return [
        axis
        for axis in loops
        if all(keeps_apart(store.position, axis) for store in kernel.stores if store.collides)
        and (
            axis is part
            or all(axis in reduction.indices or reduction in totals for reduction in kernel.reductions)
        )
    ]


def _stream(hot: Space, schedule: Schedule, loops: list[Index], chunks: dict[Index, int]) -> Stream | None:
    large = [load for load in hot.loads if points(load.indices) * load.dtype.itemsize > 2 * _CACHE_BYTES]
    for load in large if hot.reduction and loops else ():
        inner, rows = loops[-1], [axis for axis in loops if axis not in load.indices]
        if load.can_fail or inner not in load.indices or len(rows) != 1 or schedule.lanes(inner) == 1:
            continue
        turns, batch = _tiles(rows[0], schedule), [axis for axis in loops[:-1] if axis in load.indices]
        if 1 < turns <= _FEW_TURNS and schedule.parts == 1:
            step = {batch[-1]: affine(1)} if batch else {inner: affine(chunks[inner] * schedule.tile(inner))}
            start = dict.fromkeys(load.indices, affine(0))
            first, second = (
                to_affine(substitution(at)(load.subscripts[0])).constant for at in (start, start | step)
            )
            return Stream(load.tensor, rows[0], turns, second - first)
    return None


def _cached_tiles(inner: Index, hot: Space, schedule: Schedule, tiles: int) -> tuple[int, set[Index]]:
    """How many tiles of the innermost axis keep the reused operands in cache, and those operands' indices."""
    if hot.reduction is None:
        steps = [
            step_along(load.subscripts[0], inner, schedule.width) or 0
            for load in hot.loads
            if points(load.indices) > _CACHE_BYTES // 4
        ]
        if any(abs(step) > _NEAR for step in steps):
            return min(max(_TRANSPOSED_SIDE // schedule.tile(inner), 1), tiles), set()
        return tiles, set()
    reused = [load for load in hot.loads if inner in load.indices and hot.reuse(load) > 1]
    size = sum(_tile_bytes(load, hot.reduction, schedule) for load in reused) // schedule.parts
    indices = {index for load in reused for index in load.indices}
    return min(max(_CACHE_BYTES // max(hint(size), 1), 1), tiles), indices
