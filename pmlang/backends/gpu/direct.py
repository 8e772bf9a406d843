"""Kernels whose threads read straight from memory: maps, stencils, row and column reductions, pair sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pmlang.backends.gpu.capabilities import Capabilities, padded
from pmlang.backends.gpu.emitter import Emitter, Point
from pmlang.backends.gpu.folds import Team
from pmlang.backends.gpu.grid import Grid
from pmlang.backends.gpu.shader import Value
from pmlang.backends.gpu.stores import write_stores
from pmlang.backends.gpu.sweeps import Share, Term, compute_reductions, serial, sweep, weight
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import Affine, Index, affine
from pmlang.ir.affine import ceil_div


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
    threads: int = 256

    def __str__(self) -> str:
        words = [f"block {'×'.join(map(str, self.block)) or 1}"]
        words += [f"patch {'×'.join(map(str, self.patch))}"] if self.patch else []
        words += [f"teams of {self.team} {'across' if self.across else 'along'}"] if self.team > 1 else []
        words += [f"{self.parts} parts"] if self.parts > 1 else []
        return ", ".join([*words, f"{self.threads} threads"])


def outer_axes(kernel: Kernel) -> list[Index]:
    """The axes that the reductions depend on. Once it has their results, a team sweeps the other axes."""
    reductions = kernel.reductions
    return [
        axis for axis in kernel.axes if not reductions or any(axis in each.indices for each in reductions)
    ]


def may_overrun(kernel: Kernel) -> bool:
    """Whether it is a plain map along one axis, whose last vector may reach into the buffers' padding."""
    if len(kernel.axes) != 1 or kernel.checks or kernel.reductions:
        return False
    return all(each.base is None and each.position is affine(kernel.axes[0]) for each in kernel.stores)


def render_direct(
    kernel: Kernel, schedule: Direct, capabilities: Capabilities, part: Index | None = None
) -> Code:
    emitter, team_size = Emitter(kernel, capabilities, serial), schedule.team
    axes = outer_axes(kernel)
    extents = [padded(axis.extent) if may_overrun(kernel) else axis.extent for axis in axes]
    patch = schedule.patch or (1,) * len(axes)
    patches = [ceil_div(extent, block * each) for extent, block, each in zip(extents, schedule.block, patch)]
    blocks, per_group = math.prod(patches) * math.prod(patch), schedule.threads // team_size
    groups = ceil_div(blocks, per_group)
    grid = Grid(emitter, groups * schedule.parts, schedule.threads)
    team = Team(team_size, per_group if schedule.across else 1, schedule.threads, grid.thread)

    number = grid.group % groups * per_group + (
        grid.thread % per_group if schedule.across else grid.thread // team_size
    )
    active, word = emitter.below(number, blocks), emitter.word(number)
    if team_size > 1:  # a spare thread must still reach the barriers
        number = emitter.bounded(emitter.variable(word, number.high + 1), blocks)
    else:
        if active is not None:
            emitter.shader.line(f"if (!{active}) {{ return; }}")
        number, active = emitter.variable(word, blocks), None
    block = _block(emitter, axes, extents, schedule.block, _block_numbers(emitter, number, patches, patch))
    if part is not None:
        block = [{**point, part: grid.group // groups} for point in block]

    share = Share(grid.group // groups * team_size + team.lane, schedule.parts * team_size, team)
    compute_reductions(emitter, kernel.expressions, block, share)
    inner = [axis for axis in kernel.axes if axis not in block[0]]
    if inner:
        _write_rows(emitter, inner, block, team, active)
    else:
        write_stores(emitter, block, [emitter.math.both(active, emitter.below(team.lane, 1))] * len(block))
    return grid.code(schedule)


def _block_numbers(
    emitter: Emitter, number: Affine, patches: Sequence[int], patch: Sequence[int]
) -> list[Affine]:
    size = math.prod(patch)
    coarse, fine = emitter.unravel(number // size, patches), emitter.unravel(number % size, patch)
    return [high * each + low for high, low, each in zip(coarse, fine, patch)]


def _block(
    emitter: Emitter,
    axes: Sequence[Index],
    extents: Sequence[int],
    lengths: Sequence[int],
    numbers: Sequence[Affine],
) -> list[Point]:
    """A block that would cross the end of an axis is moved back, and repeats some points."""
    ranges = []
    for extent, length, number in zip(extents, lengths, numbers):
        if extent % length:
            first = emitter.bounded(number * length, extent - length + 1)
        else:
            first = emitter.bounded(number, extent // length) * length
        ranges.append([first + at for at in range(length)])
    return [dict(zip(axes, subscripts)) for subscripts in itertools.product(*ranges)]


def _write_rows(
    emitter: Emitter, inner: Sequence[Index], block: Sequence[Point], team: Team, active: Value | None
) -> None:
    def visit(terms: list[Term], _: list[Value]) -> list[Value]:
        conditions = [emitter.math.both(active, term.counts) for term in terms for _ in block]
        write_stores(emitter, [{**point, **term.point} for term in terms for point in block], conditions)
        return []

    work = weight(emitter.kernel.expressions, inner) * len(block)
    sweep(emitter, inner, Share(team.lane, team.size), work, visit)
