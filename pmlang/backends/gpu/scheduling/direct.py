"""Recipes whose threads read memory directly, for maps, stencils, reductions and scatters.

Their blocks, teams and parts are chosen from how a kernel's loads depend on its indices.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pmlang.backends.gpu.capabilities import Capabilities, padded, stored_bytes
from pmlang.backends.gpu.scheduling.threads import (
    MAX_TERMS,
    Grid,
    Team,
    at_point,
    below,
    group_length,
    guarded,
    power_of_two_above,
    trips,
    unravel,
    weight,
)
from pmlang.backends.kernel.contraction import MIN_SIDE
from pmlang.backends.kernel.form import Kernel, Store, is_small, ragged_indices, stride
from pmlang.backends.kernel.partials import can_split
from pmlang.backends.loops.nest import Barrier, Let, Node, when
from pmlang.errors import LimitError
from pmlang.ir import Affine, Apply, Index, Load, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import BOOL, FLOAT64
from pmlang.ir.expr import Clamped
from pmlang.ir.primitives import identity
from pmlang.ir.sizes import heuristic, hint, is_at_most, is_open

THREADS = 256

WARP, _NARROW = 32, 8
_LEAST_TERMS = 16  # to a thread of a team
_BUSY = 768  # threads to a core that hide the latency of memory
_MAX_BLOCK = 32
_MAX_WORK = 2500  # operations written out for a block
ROW_IN_REGISTERS = 8  # vectors to a thread
_SPARE_BYTES = 64 << 20  # for the parts' results, before larger teams are tried
_WORK_PER_TRIP = 1024  # operations that count as one more round of a loop
_WORTH_A_LAUNCH = 1200  # operations, one after another in a thread
_POINTS_PER_BIN = 8  # that a workgroup must have, for a private copy to pay
_SWAP_ROUNDS = 64  # allowed for a compare-and-swap, where loops are cut short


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


def outer_axes(kernel: Kernel) -> list[Index]:
    """The axes that the reductions depend on. Once it has their results, a team sweeps the other axes."""
    reductions = kernel.reductions
    return [
        axis
        for axis in kernel.axes
        if not reductions or any(axis in reduction.indices for reduction in reductions)
    ]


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
        within = Index(kernel.unused_number() + place, length)
        tile += [within] * (length > 1)
        if length > 1 and (is_open(extent % length) or not is_at_most(length, extent)):
            point[axis] = affine(Clamped(numbers[place] * length + affine(within), extent - 1))
        elif extent % length:  # a block that would cross the end is moved back, and repeats some points
            point[axis] = grid.clamp(numbers[place] * length, extent - length + 1) + affine(within)
        else:
            point[axis] = grid.clamp(numbers[place], extent // length) * length + affine(within)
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
    partial_bin, empty = (
        build.load(bins, [place]),
        build.constant(identity(store.combine, target.dtype), target.dtype),
    )
    scatter = replace(store, target=Load(bins, (store.position,)), collides=False)
    merge = Store(
        build.load(target, [place]), partial_bin, build.apply("ne", partial_bin, empty), store.combine
    )
    workgroup = Team(grid.thread, THREADS)
    everyone = Team(grid.group * THREADS + grid.thread, schedule.groups * THREADS)
    return grid.nest(
        grid.compute(Kernel((place,), (Store(partial_bin, empty),)), workgroup, length=1),
        Barrier(),
        grid.compute(replace(kernel, stores=(scatter,)), everyone),
        Barrier(),
        grid.compute(Kernel((place,), (merge,)), workgroup, length=1),
    )


def binned_schedules(kernel: Kernel, capabilities: Capabilities) -> list[Binned]:
    store, total = kernel.stores[0], points(kernel.axes)
    bins = store.target.tensor
    if not store.collides or kernel.reductions or bins.dtype in (BOOL, FLOAT64) or total > MAX_TERMS:
        return []
    if is_open(bins.size):
        return []
    groups = min(hint(total) // (_POINTS_PER_BIN * max(bins.size, THREADS)), 4 * capabilities.cores)
    if groups < 8 or max(stored_bytes(bins), 4 * padded(bins.size)) > capabilities.workgroup_bytes:
        return []
    rounds = ceil_div(total, groups * THREADS) * (_SWAP_ROUNDS + trips(kernel.expressions, capabilities))
    return [Binned(groups), Binned(2 * groups)] if capabilities.allows_trips(rounds) else []


@heuristic
def direct_schedules(kernel: Kernel, capabilities: Capabilities, may_split: bool = True) -> list[Direct]:
    """The default, then its neighbours."""
    chooser = _Chooser(kernel, capabilities, may_split and can_split(kernel))
    if chooser.over and ragged_indices(
        kernel
    ):  # its ranges differ among points, and its box says little of them
        return [chooser.within_trips(Direct((1,) * len(chooser.axes), team=WARP))]
    default = chooser.within_trips(chooser.schedule(chooser.is_across, 4))
    others = [
        neighbour
        for neighbour in chooser.neighbours(default)
        if capabilities.allows_trips(chooser.trips(neighbour), is_default=False)
    ]
    return list(dict.fromkeys([default, *others]))


class _Chooser:
    def __init__(self, kernel: Kernel, capabilities: Capabilities, may_split: bool) -> None:
        self.kernel, self.capabilities, self.may_split = kernel, capabilities, may_split
        self.axes, self.busy = outer_axes(kernel), _BUSY * capabilities.cores
        self.has_rows = len(self.axes) < len(kernel.axes)
        # Whether a point may be done twice. With a base, it may read the element that it overwrites.
        self.may_repeat = not any(store.combine or store.base for store in kernel.stores)
        self.longest = max(kernel.reductions, key=lambda fold: points(fold.over), default=None)
        self.over = self.longest.over if self.longest else ()
        self.groups = hint(points(self.over)) // group_length(self.over) if self.over else 1
        self.streamed = [
            load for load in kernel.loads if not self.over or not load.indices.isdisjoint(self.over)
        ]
        self.inner = [reduction for reduction in kernel.all_reductions if reduction not in kernel.reductions]
        bound = {index for axis in self.inner for index in axis.over}
        self.work = sum(
            min(hint(points(part.indices & bound)), 32)
            for part in kernel.parts
            if isinstance(part, Apply | Load)
        )

    @property
    def is_across(self) -> bool:
        """Whether neighbouring points read nearer addresses than neighbouring terms do."""
        main = max(self.streamed, key=lambda load: (points(load.indices), load.tensor.size), default=None)
        if not self.axes or main is None:
            return bool(self.axes)
        if main.indices.isdisjoint(self.axes):
            return points(self.axes) >= 4 * WARP
        steps = [
            _step(main, self.over[-1]) if self.over else math.inf,
            min(_step(main, axis) for axis in self.axes),
        ]
        return steps[1] <= steps[0] or (steps[1] <= 4 and self.over[-1].extent < MIN_SIDE)

    def schedule(self, across: bool, sharing: int) -> Direct:
        block, patch = self._block(across, sharing)
        blocks = math.prod(ceil_div(hint(axis.extent), block[axis]) for axis in self.axes)
        # Fewer neighbours across leave room for a larger team, which may save a second kernel.
        for width in (_NARROW, WARP) if across else (1,):
            team = self._team_across(blocks, width) if across else self._team_along(blocks)
            if (parts := self._parts(blocks * team, ceil_div(self.groups, team), block)) == 1:
                break
        threads = THREADS
        while threads > max(64, team * width) and blocks * team * parts < threads * self.capabilities.cores:
            threads //= 2
        lengths, counts = tuple(block.values()), tuple(patch.values())
        return Direct(
            lengths, counts if math.prod(counts) > 1 else (), team, across and team > 1, parts, threads
        )

    def _team_across(self, blocks: int, width: int) -> int:
        team, most = 1, THREADS // min(power_of_two_above(blocks), width)
        while team < most and blocks * team < self.busy and points(self.over) >= 2 * _LEAST_TERMS * team:
            team *= 2
        return team

    def _team_along(self, blocks: int) -> int:
        row = max(self.groups, hint(points(self.kernel.axes) // points(self.axes)) // 4)
        team = min(power_of_two_above(ceil_div(row, 4 if blocks >= self.busy // 4 else 1)), WARP)
        # Past one subgroup a team needs barriers, so it grows only if each thread has much to do.
        is_reread = self.has_rows or not can_split(self.kernel)
        while team < THREADS:
            if row <= team * (4 if blocks * team < self.busy else ROW_IN_REGISTERS if is_reread else 64):
                break
            team *= 2
        return team

    def _parts(self, threads: int, turns: int, block: dict[Index, int]) -> int:
        if not self.may_split or 2 * threads > self.busy:
            return 1
        per_term = weight([reduction.body for reduction in self.kernel.reductions], self.over) * math.prod(
            block.values()
        )
        if turns * max(per_term * group_length(self.over), 25) <= _WORTH_A_LAUNCH:
            return 1
        return max(min(2 * self.busy // max(threads, THREADS), turns // 4), 1)

    def _block(self, across: bool, sharing: int) -> tuple[dict[Index, int], dict[Index, int]]:
        block, patch = dict.fromkeys(self.axes, 1), dict.fromkeys(self.axes, 1)
        if not self.axes or any(store.collides for store in self.kernel.stores):
            return block, patch
        last = self.axes[-1]

        def widen(axis: Index, length: int) -> None:
            if is_open(length):
                return
            size = math.prod(block.values()) * length
            if block[axis] == 1 and length <= axis.extent and (axis.extent % length == 0 or self.may_repeat):
                block[axis] = length if size <= _MAX_BLOCK and size * self.work <= _MAX_WORK else 1

        def is_plenty(length: int) -> bool:
            threads = hint(points(self.axes)) // (math.prod(block.values()) * length)
            return threads * (max(self.groups // 16, 1) if self.may_split else 1) >= self.busy // 4

        if may_overrun(self.kernel) and 4 * self.work <= _MAX_WORK:
            return {last: 4}, patch
        shared = {axis: self._sharing(axis) for axis in self.axes}
        for axis in self.axes:
            if axis.extent < MIN_SIDE and any(
                axis not in load.indices for load in self.streamed if load.indices
            ):
                widen(axis, axis.extent)
        is_contiguous = any(stride(load, last) in (1, 2) for load in self.streamed) or not self.over
        if across and is_contiguous and last.extent % 4 == 0 and (self.work < 40 or is_plenty(4)):
            widen(last, 4)
        if (turned := self._transposed_axis()) is not None and self.may_repeat:
            widen(turned, min(turned.extent, 4))
            widen(last, last.extent if last.extent < MIN_SIDE else 1)
            for axis in (turned, last):
                count = ceil_div(hint(axis.extent), block[axis])
                patch[axis] = next(
                    length for length in (8, 4, 2, 1) if count % length == 0 or count > 8 * length
                )
        elif not self.has_rows:
            # Along the last axis, neighbouring threads would no longer have neighbouring elements.
            choices = [axis for axis in reversed(self.axes) if block[axis] == 1 and axis.extent >= sharing]
            choices = [axis for axis in choices if axis is not last or not across or not is_contiguous]
            best = max(choices, key=shared.__getitem__, default=None)
            is_scalar_map = not self.over and math.prod(block.values()) == 1
            if best is not None and (shared[best] or is_scalar_map):
                holds_row = any(not is_small(axis) for axis in self.inner)
                for length in (sharing // (1 + holds_row), 2):
                    if 1 < length <= sharing and is_plenty(length):
                        widen(best, length)
        return block, patch

    def _sharing(self, axis: Index) -> int:
        """How many loads neighbours along an axis have in common."""
        total = 0
        for load in self.streamed:
            bound, step = load.indices.difference(self.kernel.axes), stride(load, axis)
            if (step == 0 and load.indices) or (
                step and any(step in (by, 2 * by) for index in bound if (by := stride(load, index)))
            ):
                total += min(hint(points(bound)), 32)
        for one, other in itertools.combinations(self.streamed[:32], 2):
            gap = one.subscripts[0] - other.subscripts[0] if one.tensor is other.tensor else None
            if gap is not None and not gap.varying and (step := hint(stride(one, axis) or 0)):
                total += round(abs(hint(gap.constant) / step)) in (1, 2)
        return total

    def _transposed_axis(self) -> Index | None:
        """The axis along which a large load of a map is contiguous, if that isn't the result's own."""
        for load in [] if self.over else self.streamed:
            if load.indices.issuperset(self.axes) and 8 < _step(load, self.axes[-1]) < math.inf:
                return next((axis for axis in self.axes if stride(load, axis) == 1), None)
        return None

    def neighbours(self, default: Direct) -> Iterator[Direct]:
        for sharing in (1, 2, 8):
            yield self.schedule(self.is_across, sharing)
        yield replace(default, threads=max(default.threads // 2, default.team, 64))
        if self.over:
            yield self.schedule(not self.is_across, 4)
            for team in (default.team // 4, default.team // 2, default.team * 2):
                if 1 <= team <= THREADS:
                    yield replace(default, team=team, across=self.is_across and team > 1, threads=THREADS)
        for parts in (1, default.parts // 2, default.parts * 2) if self.may_split else ():
            if 1 <= parts <= self.groups // default.team:
                yield replace(default, parts=parts)

    def trips(self, schedule: Direct) -> int:
        kernel, block = self.kernel, math.prod(schedule.block)
        total = 0
        for reduction in kernel.reductions:
            length = group_length(reduction.over)
            turns = ceil_div(points(reduction.over) // length, schedule.team * schedule.parts)
            nested = trips([reduction.body], self.capabilities, kernel.reductions)
            heavy = length * block * weight([reduction.body], reduction.over) // _WORK_PER_TRIP
            total += (turns + 1) * (1 + heavy + length * block * nested)
        row = ceil_div(points(kernel.axes) // points(self.axes), schedule.team) + 16 * self.has_rows
        return total + row * (1 + block * trips(kernel.expressions, self.capabilities, kernel.reductions))

    def within_trips(self, schedule: Direct) -> Direct:
        limit = self.capabilities.max_trips
        while not self.capabilities.allows_trips(self.trips(schedule)):
            stored = 2 * schedule.parts * points(self.axes) * 8  # bytes, with twice the parts
            room = self.capabilities.max_binding_bytes if schedule.team == THREADS else _SPARE_BYTES
            may_split = self.may_split and schedule.team * schedule.parts < self.groups
            if may_split and schedule.parts < 4096 and stored <= room:
                schedule = replace(schedule, parts=2 * schedule.parts)
            elif math.prod(schedule.block) > 1 and (not may_split or schedule.team == THREADS):
                schedule = replace(schedule, block=(1,) * len(self.axes), patch=())
            elif schedule.team < THREADS:
                schedule = replace(schedule, team=2 * schedule.team, threads=THREADS)
            else:
                raise LimitError(
                    f"a thread's loops may go round {limit:,} times on {self.capabilities.name}, and this "
                    "needs more; use smaller sizes, or the target 'cpu'"
                )
        return schedule


def _step(load: Load, index: Index) -> float:
    """How far a load moves with an index; infinite if it stays, or goes where the data say."""
    atoms = [(atom, by) for atom, by in load.subscripts[0].terms if index in atom.indices]
    return (
        math.inf
        if not atoms or any(atom.can_fail for atom, _ in atoms)
        else min(abs(hint(by)) for _, by in atoms)
    )
