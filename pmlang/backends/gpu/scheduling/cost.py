"""How long a tiled contraction takes, without running it.

The constants are a least-squares fit to timings of float32 products on an NVIDIA H100, in microseconds.
`benchmarks/gpu_cost_model.py --fit` makes it.
"""

from __future__ import annotations

from typing import NamedTuple

from pmlang.backends.gpu.scheduling.tiled import Tiled
from pmlang.ir.affine import ceil_div


class Constants(NamedTuple):
    launch: float = 0.903
    second_launch: float = 2.53
    first_load: float = 1.7
    # What a core spends on one operation, one read of workgroup memory, one element staged and one stored.
    operation: float = 1.85e-6
    read: float = 10.5e-6
    staged: float = 60e-6
    stored: float = 76.5e-6
    partial: float = 0.798e-6  # writing a part's element and reading it again
    barrier: float = 0.0222
    alone: float = 73.2  # a workgroup alone on a core runs as if this many threads would fill it
    overlap: float = 1.65  # the norm in which latency and throughput add
    balance: float = 0.111  # how far the scheduler evens out the cores' loads


FITTED = Constants()
_LEAST_PER_TILE = 0.19  # that of the smallest tile in the fit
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
    fit = FITTED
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
    per_core = (1 - fit.balance) * ceil_div(groups, cores) + fit.balance * max(groups / cores, 1)
    waves = max(per_core / resident, 1)

    staged = rows * problem.row_loads + columns * problem.column_loads
    work = depth * (
        rows * columns * problem.operations * fit.operation + threads * reads * fit.read + staged * fit.staged
    )
    latency = max(fit.barrier + work * fit.alone / threads, _LEAST_PER_TILE)
    per_tile = ((per_core * work) ** fit.overlap + (waves * latency) ** fit.overlap) ** (1 / fit.overlap)
    time = fit.launch + passes * (
        tiles * per_tile + waves * fit.first_load + per_core * rows * columns * fit.stored
    )
    return time + (fit.second_launch + (schedule.parts + 1) * results * fit.partial) * (schedule.parts > 1)
