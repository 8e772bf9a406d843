"""Reductions along rows and then down columns: a team holds a row in registers, and uses it for both."""

from __future__ import annotations

from dataclasses import dataclass

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.emitter import Emitter
from pmlang.backends.gpu.folds import Team
from pmlang.backends.gpu.grid import Grid, power_of_two_above
from pmlang.backends.gpu.stores import write_stores
from pmlang.backends.gpu.sweeps import Share, compute_reductions, group_length, serial, terms_of
from pmlang.backends.gpu.trips import trips
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import Index, Reduce, affine
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.traverse import postorder

_THREADS = 256
_GROUPS = 8  # vectors, or twice as many single elements, of a row to a thread
MAX_WIDTH = 2 * _GROUPS * _THREADS


@dataclass(frozen=True)
class Streaming:
    team: int  # threads to a row
    parts: int  # workgroups; a second kernel joins their results

    def __str__(self) -> str:
        return f"rows held by teams of {self.team}, {self.parts} parts"


def streaming_schedules(kernel: Kernel, capabilities: Capabilities) -> list[Streaming]:
    (reduction,), length = kernel.reductions, group_length(kernel.axes)
    groups = points(kernel.axes) // length
    least = power_of_two_above(ceil_div(groups, _GROUPS if length > 1 else 2 * _GROUPS))
    team = max(least, min(power_of_two_above(ceil_div(groups, 2)), 32))
    inner = [each for each in postorder(reduction.body) if isinstance(each, Reduce)]
    per_row = (
        1
        + 8 * _GROUPS * trips([reduction.body, *(each.body for each in inner)], capabilities, inner)
        + _GROUPS * 2 * len(inner)
    )
    found = []
    for size in (each for each in (team, 2 * team) if each <= _THREADS):
        turns = ceil_div(points(reduction.over), _THREADS // size)
        for per_core in (3, 2, 6):
            parts = max(min(per_core * capabilities.cores, turns // 2), 1)
            found += [Streaming(size, parts)] * (ceil_div(turns, parts) * per_row <= capabilities.max_trips)
    return list(dict.fromkeys(found))


def render_streaming(
    kernel: Kernel, schedule: Streaming, capabilities: Capabilities, part: Index | None
) -> Code:
    emitter, teams = Emitter(kernel, capabilities, serial), _THREADS // schedule.team
    grid, columns = Grid(emitter, schedule.parts, _THREADS), kernel.axes[-1:]
    along, across = (
        Team(schedule.team, 1, _THREADS, grid.thread),
        Team(teams, schedule.team, _THREADS, grid.thread),
    )
    row = Share(along.lane, along.size, along)
    turns = ceil_div(points(columns) // group_length(columns), along.size)
    own = terms_of(emitter, columns, row, map(affine, range(turns)))
    block = [{**term.point, **({part: grid.group} if part else {})} for term in own]
    rows = Share(grid.group * teams + across.lane, schedule.parts * teams, across, row)
    compute_reductions(emitter, kernel.expressions, block, rows)
    is_first = emitter.below(across.lane, 1)
    write_stores(emitter, block, [emitter.math.both(is_first, term.counts) for term in own])
    return grid.code(schedule)
