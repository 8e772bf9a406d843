"""The transforms that give a kernel's nest its Schedule: register tiles, vectors, an interior and tasks."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from pmlang.backends.cpu.codegen.vectors import whole_lanes
from pmlang.backends.cpu.scheduling.schedule import Schedule
from pmlang.backends.cpu.scheduling.spaces import spaces_of, ungated
from pmlang.backends.cpu.scheduling.tasks import Stream, Tasks, divide
from pmlang.backends.kernel.form import Kernel, ragged_indices, range_margins
from pmlang.backends.kernel.partials import split_reductions
from pmlang.backends.loops import guards, transforms
from pmlang.backends.loops.lowering import ReductionLoops, axis_name, lower
from pmlang.backends.loops.nest import Binding, For, LoopIndex, Node, Prefetch, block, for_each
from pmlang.ir import Affine, Apply, Checked, Expr, Index, Load, Tensor, affine
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import is_float
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.sizes import heuristic, hint, is_at_most, is_open, most
from pmlang.ir.traverse import substitute, to_affine

# A longer sum is taken in runs, each from zero, so that small terms aren't lost in a large total.
_LONG_SUM = 2048
_RUN = 1024
_WORTH_AN_INTERIOR = 1 << 12  # points
_LONG_ROW = 256  # points, which are worth one too, since a loop over time may repeat them
_LEAST_INTERIOR = 0.25  # of the tiles
_CACHED_BYTES = 1 << 20  # a gather from a larger table waits for memory
_FAR_BYTES = 1 << 22  # an array of this size has left the caches by the next call
_PAGE = 4096
_PIECE = 16  # elements that are taken at a time beyond an open extent's whole tiles
_LOOK_AHEAD = 16  # rows
_STREAMED_BYTES = 1 << 16
_STREAM_LEAD = 1536  # bytes; on Zen 3, this reads 8-bit weights a third faster than none

# For some of a kernel's indices, by number, the first value and how many the nest is to take.
Ranges = Mapping[int, tuple[Affine, int]]


def scheduled(
    kernel: Kernel,
    schedule: Schedule,
    tasks: Tasks,
    ranges: Ranges,
    binding: Binding = Binding.TASK,
    may_be_nan: Expr | None = None,
) -> Node:
    """`tasks` may be those of a kernel with the same numbers of indices. `binding` is that of their loops."""
    by_number = {axis.number: axis for axis in kernel.axes}
    order = [by_number[axis.number] for axis in tasks.loops if axis.number in by_number]
    order = [*(axis for axis in kernel.axes if axis not in order), *order]
    indices = [*kernel.axes, *(index for reduction in kernel.all_reductions for index in reduction.over)]
    nest, reduction_loops = lower(kernel, order, [index for index in indices if schedule.lanes(index) > 1])
    if ragged_indices(kernel):  # first, so that a long sum's runs follow its bounds
        nest = guards.narrow(nest)
    for loops in reduction_loops:
        if may_be_nan:
            nest = guards.unswitch_nan_tests(nest, next(iter(loops.names.values())), may_be_nan)
        nest = _with_tiled_reduction(
            nest, loops, schedule, ranges if loops.reductions[0] in kernel.reductions else {}
        )
    if not ranges and (ahead := _next_tiles(kernel, schedule, order)):
        nest = transforms.change_loops(
            nest, axis_name(order[-1]), lambda loop: loop.rebuilt([block(*map(Prefetch, ahead), loop.body)])
        )
    for axis in (axis for axis in order if axis.number in ranges):
        nest = transforms.restrict(nest, axis_name(axis), *ranges[axis.number])
    for axis, count in reversed(tasks.counts.items()):
        if count != 1 and axis.number in by_number and axis.number not in ranges:
            name, size = axis_name(axis), tasks.chunks[axis] * schedule.tile(axis)
            nest = transforms.distribute(nest, name, size, f"{name}_task", binding)
    tiled = [axis for axis in order if schedule.tile(axis) > 1]
    for axis in tiled:
        nest = with_tiles(nest, axis_name(axis), schedule.tile(axis), schedule.lanes(axis))
    # What the shorter side of a tile loads stays in registers while the longer side passes by.
    for axis in sorted(tiled, key=lambda axis: -schedule.block(axis)):
        nest = transforms.reorder(nest, f"{axis_name(axis)}_tile")
    for loops in (
        loops for loops in reduction_loops if ungated(loops.reductions[0]) is not loops.reductions[0].body
    ):
        nest = guards.unswitch(nest, [*loops.names.values()][-1])
    if tasks.stream or kernel.checks:
        nest = transforms.prefetch(nest, partial(_ahead, tasks.stream))
    if streamed := _read_once(kernel, schedule):
        nest = transforms.prefetch(nest, partial(_further_on, streamed))
    if range_margins(kernel):
        return guards.narrow(nest)
    if order and (hint(points(order)) >= _WORTH_AN_INTERIOR or hint(order[-1].extent) >= _LONG_ROW):
        nest = guards.peel(nest, axis_name(order[-1]), _LEAST_INTERIOR)
    return nest


def in_parts(kernel: Kernel, schedule: Schedule) -> tuple[Kernel, Node, Kernel]:
    """A kernel whose tasks each take a share of the terms, its nest, and a kernel to merge the results."""
    cut = kernel.reductions[0].over[0]
    share = schedule.share(cut)
    axis, first, finish = split_reductions(kernel, ceil_div(cut.extent, share))
    part, tasks = LoopIndex("part", axis.extent), divide(first, schedule, axis)
    one_part = first.reindexed({axis: affine(part)}, {axis: ()})
    nest = scheduled(one_part, schedule, tasks, {cut.number: (affine(part) * share, share)})
    return first, for_each([part], nest, Binding.TASK), finish


def with_tiles(nest: Node, name: str, size: int, lanes: int, has_partials: bool = False) -> Node:
    piece = _PIECE if lanes > 1 and size % _PIECE == 0 else 0
    nest = transforms.split(nest, name, size, f"{name}_tile", one_body=lanes == 1, piece=piece)
    if piece and has_partials:
        nest = transforms.share_partials(nest, f"{name}_piece")
    return transforms.bind(nest, f"{name}_tile", Binding.VECTOR if lanes > 1 else Binding.UNROLLED, lanes)


def _with_tiled_reduction(nest: Node, loops: ReductionLoops, schedule: Schedule, ranges: Ranges) -> Node:
    """One that has lanes of its own has several vectors of partial results, to overlap their latencies."""
    names, (*outer, last) = loops.names, loops.names
    extents = {
        index: min(most(index.extent), ranges[index.number][1])
        if index.number in ranges
        else most(index.extent)
        for index in names
    }
    for index in (index for index in names if index.number in ranges):
        nest = transforms.restrict(nest, names[index], *ranges[index.number])
    has_lanes = schedule.lanes(last) > 1 and schedule.lane_index(loops.reductions[0].indices) is None
    width = min(schedule.width, whole_lanes(most(last.extent))) if has_lanes else 1
    sizes = {last: width * min(schedule.block(last), ceil_div(most(last.extent), width))}
    is_ordered = any(reduction.op in SEARCHES for reduction in loops.reductions)
    if (
        not has_lanes
        and not is_ordered
        and all(is_at_most(index.extent, schedule.block(index)) and not index.scope for index in names)
    ):
        sizes |= {index: index.extent for index in outer}

    fresh = next(iter(names.values()))  # the outermost loop whose accumulators start from the identity
    is_sum = any(reduction.op == "add" and is_float(reduction.dtype) for reduction in loops.reductions)
    for place, (index, name) in enumerate(names.items() if is_sum else ()):
        inside = max(most(points([*names][place + 1 :])) // (sizes[last] if has_lanes else 1), 1)
        run = sizes.get(index, 1) * max(_RUN // inside, 1)
        if extents[index] // sizes.get(index, 1) * inside > _LONG_SUM and extents[index] > run:
            nest = transforms.rfactor(
                transforms.strip_mine(nest, name, run, f"{name}_run"), name, f"{name}_sum"
            )
            fresh = name

    if width > 1:
        merge = f"{names[last]}_merge"
        nest = transforms.rfactor(nest, fresh, merge, names[last], sizes[last])
        nest = transforms.bind(nest, merge, Binding.VECTOR, width)
    for index, size in sizes.items():
        if size > 1:
            nest = with_tiles(nest, names[index], size, width if index is last else 1, is_open(index.extent))
            nest = transforms.reorder(nest, f"{names[index]}_tile")
    return nest


@heuristic
def _next_tiles(kernel: Kernel, schedule: Schedule, order: Sequence[Index]) -> list[Load]:
    """What is touched soon in each array too large for the caches, so that waiting overlaps the work."""
    if len(order) < 2 or schedule.lanes(order[-1]) == 1 or range_margins(kernel):
        return []
    counters = {axis: affine(LoopIndex(axis_name(axis), axis.extent)) for axis in order}
    last_terms = {index: affine(index.high) for fold in kernel.all_reductions for index in fold.over}
    accesses = [*kernel.loads, *(store.target for store in kernel.stores)]
    furthest: dict[Tensor, Load] = {}
    for access in sorted(accesses, key=lambda access: hint(access.subscripts[0].offset)):
        (position,), size = access.subscripts, access.dtype.itemsize
        row, lane = (position.coefficient(axis) for axis in order[-2:])
        is_walked = position.is_linear and lane == 1 and row > 0 and access.indices.issuperset(order)
        if is_walked and access.tensor.size * size > _FAR_BYTES:
            # The processor doesn't follow several rows that share a page.
            lead = row * schedule.tile(order[-2]) if row * size < _PAGE else _STREAM_LEAD // size
            ahead = to_affine(substitute(position, last_terms | counters)) + lead
            furthest[access.tensor] = Load(access.tensor, (ahead,))
    return [*furthest.values()]


@heuristic
def _read_once(kernel: Kernel, schedule: Schedule) -> set[Tensor]:
    """The large operands that no two tiles share, and whose widening keeps a core from reading far ahead."""
    return {
        load.tensor
        for space in spaces_of(kernel)
        for load in (space.loads if space.reduction else ())
        if points(load.indices) * load.dtype.itemsize > _STREAMED_BYTES and not load.can_fail
        if load.dtype.itemsize < 4
        if all(schedule.tile(index) >= index.extent for index in space.loops if index not in load.indices)
    }


def _further_on(streamed: Collection[Tensor], load: Load, loops: Sequence[For]) -> Load | None:
    """A little way along an operand that the innermost loop walks without gaps."""
    counters = [loop.index for loop in loops if loop.binding is Binding.SERIAL]
    if load.tensor not in streamed or not counters or loops[-1].binding is Binding.SERIAL:
        return None
    (position,), width = (
        load.subscripts,
        points(loop.index for loop in loops if loop.binding is Binding.VECTOR),
    )
    is_dense = position.coefficient(counters[-1]) == width
    return Load(load.tensor, (position + _STREAM_LEAD // load.dtype.itemsize,)) if is_dense else None


def _ahead(stream: Stream | None, load: Load, loops: Sequence[For]) -> Load | None:
    """What to ask for early, where the processor wouldn't guess that it is about to be read."""
    counters = [loop.index for loop in loops if loop.binding in (Binding.SERIAL, Binding.TASK)]
    if not counters or len(load.subscripts) != 1:
        return None
    if load.can_fail and hint(load.tensor.size) * load.dtype.itemsize > _CACHED_BYTES:
        return _later_row(load, counters[-1])
    return (
        _next_run(load, loops, counters, stream)
        if stream and load.tensor.name == stream.tensor.name
        else None
    )


def _later_row(load: Load, counter: Index) -> Load | None:
    """The same place in a row that a gather will read, if the rows' numbers can be read ahead."""
    checks = [atom for atom, _ in load.subscripts[0].terms if atom.can_fail]
    ids = _row_number(checks[0]) if len(checks) == 1 else None
    if ids is None or counter not in ids.indices:
        return None
    # From a short loop, the same place in its next run.
    steps = counter.extent if _LOOK_AHEAD <= hint(counter.extent) <= 4 * _LOOK_AHEAD else _LOOK_AHEAD
    (position,), (check,) = load.subscripts, checks
    assert isinstance(check, Checked)
    later = Checked(substitute(ids, {counter: affine(counter) + steps}), check.extent, check.site)
    return Load(load.tensor, (position + (affine(later) - affine(check)) * position.coefficient(check),))


def _row_number(subscript: Expr) -> Load | None:
    match subscript:
        case Checked(Load(_, (at,)) as ids) | Checked(Apply("where", (_, Load(_, (at,)) as ids, _))):
            return ids if at.is_linear else None
    return None


def _next_run(load: Load, loops: Sequence[For], counters: Sequence[LoopIndex], stream: Stream) -> Load | None:
    """As the innermost loop walks a run of the operand, walk one turn's part of the next task's."""
    counter, (position,) = counters[-1], load.subscripts
    if (by := position.coefficient(counter)) <= 0:
        return None
    start: dict[Index, Affine] = {loop.index: affine(0) for loop in loops if loop.index not in counters[:-1]}
    turns = (affine(own) % stream.turns for own in counters if own.name == axis_name(stream.rows))
    turn = next(turns, affine(stream.turns - 1))
    first = (
        to_affine(substitute(position, start))
        + stream.distance
        + turn * (by * counter.extent // stream.turns)
    )
    return Load(load.tensor, (first + affine(counter) * ceil_div(by, stream.turns),))
