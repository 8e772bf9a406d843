"""How long a tiled contraction takes, without running it.

The constants are a least-squares fit to timings of float32 products on an NVIDIA H100, in microseconds.
"""

from __future__ import annotations

from typing import NamedTuple

from pmlang.backends.gpu.tiled import Tiled
from pmlang.ir.affine import ceil_div

_LAUNCH, _SECOND_LAUNCH, _FIRST_LOAD = 0.77, 2.55, 1.82
# What a core spends on one operation, one read of workgroup memory, one element staged and one stored.
_OPERATION, _READ, _STAGED, _STORED = 1.82e-6, 10.5e-6, 59.8e-6, 75.9e-6
_PARTIAL = 0.79e-6  # writing a part's element and reading it again
_BARRIER, _LEAST_PER_TILE = 0.011, 0.19  # the second is that of the smallest tile in the fit
_ALONE = 72.3  # a workgroup alone on a core runs as if this many threads would fill it
_OVERLAP = 1.575  # the norm in which latency and throughput add
_BALANCE = 0.11  # how far the scheduler evens out the cores' loads

_REGISTERS, _THREADS = 65536, 2048  # of a core


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    terms: int
    operations: float = 1  # to a term
    row_loads: float = 1  # the work of staging an element, where one operand read as vectors is 1
    column_loads: float = 1
    folds: int = 0  # results to a row, if each workgroup goes along the columns, and parts share those


def microseconds(problem: Problem, schedule: Tiled, cores: int) -> float:
    rows, columns, depth, threads = schedule.rows, schedule.columns, schedule.depth, schedule.threads
    column_tiles, tiles = ceil_div(problem.columns, columns), ceil_div(problem.terms, depth)
    groups = problem.batches * ceil_div(problem.rows, rows) * schedule.parts
    if problem.folds:
        passes, results = (
            ceil_div(column_tiles, schedule.parts),
            problem.batches * problem.rows * problem.folds,
        )
    else:
        groups, tiles = groups * column_tiles, ceil_div(tiles, schedule.parts)
        passes, results = 1, problem.batches * problem.rows * problem.columns

    reads = schedule.thread_rows + schedule.thread_columns
    registers = (
        schedule.thread_rows * schedule.thread_columns + 2 * reads + (rows + columns) * depth // threads + 20
    )
    resident = max(min(_REGISTERS // (registers * threads), _THREADS // threads), 1)
    per_core = (1 - _BALANCE) * ceil_div(groups, cores) + _BALANCE * max(groups / cores, 1)
    waves = max(per_core / resident, 1)

    staged = rows * problem.row_loads + columns * problem.column_loads
    work = depth * (
        rows * columns * problem.operations * _OPERATION + threads * reads * _READ + staged * _STAGED
    )
    latency = max(_BARRIER + work * _ALONE / threads, _LEAST_PER_TILE)
    per_tile = ((per_core * work) ** _OVERLAP + (waves * latency) ** _OVERLAP) ** (1 / _OVERLAP)
    time = _LAUNCH + passes * (tiles * per_tile + waves * _FIRST_LOAD + per_core * rows * columns * _STORED)
    return time + (_SECOND_LAUNCH + (schedule.parts + 1) * results * _PARTIAL) * (schedule.parts > 1)
