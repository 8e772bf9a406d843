"""The tilings of a contraction, in the order that a cost model expects them to finish.

Its constants are a least-squares fit to timings of float32 products on an NVIDIA H100, in microseconds.
`benchmarks/gpu_cost_model.py --fit` makes it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.codegen.folds import exchange_bytes
from pmlang.backends.gpu.scheduling.nested import holds_width, thread_width, weighted_bytes
from pmlang.backends.gpu.scheduling.threads import trips, weight
from pmlang.backends.gpu.scheduling.tiled import Tiled, access, risks
from pmlang.backends.kernel.contraction import Contraction, Nested
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import Apply, Expr, Index, Reduce
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import DType
from pmlang.ir.sizes import current, hint, is_open
from pmlang.ir.traverse import postorder

_LEAST_PER_TILE = 0.19  # that of the smallest tile in the fit
_REGISTERS, _THREADS = 65536, 2048  # of a core

# The cost model was fitted to these. The others are for what they don't suit, or for the tuner.
_FITTED = [
    Tiled(128, 128, 16, 8, 8),
    Tiled(128, 64, 16, 8, 8),
    Tiled(128, 64, 16, 8, 4),
    Tiled(64, 64, 16, 8, 4),
    Tiled(64, 64, 16, 4, 4),
    Tiled(64, 64, 32, 4, 4),
    Tiled(32, 64, 32, 4, 4),
    Tiled(32, 32, 32, 4, 4),
    Tiled(32, 32, 32, 2, 4),
    Tiled(16, 32, 32, 1, 4),
    Tiled(16, 32, 64, 1, 4),
]
_OTHERS = [
    Tiled(64, 128, 16, 8, 8),
    Tiled(64, 32, 32, 4, 4),
    Tiled(32, 128, 16, 8, 4),
    Tiled(128, 32, 16, 8, 4),
    Tiled(16, 128, 16, 4, 4),
    Tiled(128, 16, 16, 4, 4),
    Tiled(128, 128, 8, 8, 8),
    Tiled(32, 32, 8, 4, 4),
]
# For folds with a weighted sum or a running peak, which need more registers. The last are for wide values.
_HEAVY = [
    Tiled(128, 32, 16, 8, 4),
    Tiled(64, 64, 16, 4, 8),
    Tiled(64, 32, 16, 4, 4),
    Tiled(32, 32, 32, 4, 4),
    Tiled(32, 32, 8, 4, 4),
    Tiled(64, 128, 16, 4, 8, slices=2),
    Tiled(64, 128, 8, 4, 8, slices=2),
    Tiled(32, 128, 16, 4, 8, slices=2),
    Tiled(32, 256, 8, 4, 8, slices=2),
]
_WIDE = [Tiled(64, 32, 16, 4, 2), Tiled(32, 32, 8, 4, 2), Tiled(32, 16, 8, 4, 1), Tiled(16, 16, 8, 4, 1)]
_HEAVY_PARTS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
_FITTED_PARTS, _OTHER_PARTS = (1, 2, 4, 6, 12, 24), (3, 8, 16, 48, 128, 256, 1024, 4096)
_UNTIMED = 1.16  # how much better the model must think one of the others: twice its error on the fitted ones
_AS_GOOD = 1.25  # the most by which the model's choice has lost to the best that was timed
_MAX_UNROLLED = 4096  # operations to a tile
_MAX_PARTS_EACH = 3  # among the candidates, of one tiling
_MAX_RANKED = 10
_MAX_TOTALS = 64  # words to a thread
_FLAG_BYTES = 16  # of workgroup memory, for the flag that marks risky values
_SCALAR_LOADS = 1.5
_FREE_WORK = 12  # operations on an operand that cost as much as staging it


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

    work = depth * _term_time(problem, schedule)
    latency = max(fit.barrier + work * fit.alone / threads, _LEAST_PER_TILE)
    per_tile = ((per_core * work) ** fit.overlap + (waves * latency) ** fit.overlap) ** (1 / fit.overlap)
    time = fit.launch + passes * (
        tiles * per_tile + waves * fit.first_load + per_core * rows * columns * fit.stored
    )
    return time + (fit.second_launch + (schedule.parts + 1) * results * fit.partial) * (schedule.parts > 1)


def _term_time(problem: Problem, schedule: Tiled) -> float:
    """What a core spends on one term of a tile."""
    operations = schedule.rows * schedule.columns * problem.operations
    reads = schedule.threads * (schedule.thread_rows + schedule.thread_columns)
    staged = schedule.rows * problem.row_loads + schedule.columns * problem.column_loads
    return operations * FITTED.operation + reads * FITTED.read + staged * FITTED.staged


def tiled_schedules(kernel: Kernel, found: Contraction | Nested, capabilities: Capabilities) -> list[Tiled]:
    if isinstance(found, Contraction):
        return _ranked(kernel, found, (), capabilities)
    if not found.weighted and found.peak is None and len(found.contractions) == 1:
        return _ranked(kernel, found.contractions[0], found.folds, capabilities)
    if is_open(points(found.width)):  # its totals are registers
        return []
    return _heavy(kernel, found, _HEAVY, capabilities) or _heavy(kernel, found, _WIDE, capabilities)


def _heavy(
    kernel: Kernel, nested: Nested, tilings: Sequence[Tiled], capabilities: Capabilities
) -> list[Tiled]:
    times, rounds = {}, {}
    for tiling in (tiling for tiling in tilings if _fits_nested(nested, tiling, capabilities)):
        problem = _nested_problem(nested, tiling)
        tiles, per_tile = (
            ceil_div(problem.columns, tiling.columns),
            _tile_trips(kernel, nested, tiling, capabilities),
        )
        for share in (ceil_div(tiles, wanted) for wanted in _HEAVY_PARTS):
            schedule = replace(tiling, parts=ceil_div(tiles, share))
            stored = 8 * schedule.parts * problem.batches * problem.rows * max(points(nested.width) // 2, 1)
            rounds[schedule] = per_tile * ceil_div(ceil_div(nested.sizes[2], tiling.columns), schedule.parts)
            can_store = schedule.parts == 1 or stored <= capabilities.max_binding_bytes
            if can_store and current(rounds[schedule]) <= capabilities.max_trips:
                times[schedule] = microseconds(problem, schedule, capabilities.cores)
    # The model wasn't fitted to these. Of those that it can't tell apart, fewer parts move fewer bytes.
    good = _AS_GOOD * min(times.values(), default=0)
    ranked = sorted(times, key=lambda tiled: (max(times[tiled], good), tiled.parts, times[tiled], str(tiled)))
    return [tiled for tiled in ranked if capabilities.allows_trips(rounds[tiled], tiled is ranked[0])]


def _fits_nested(nested: Nested, tiling: Tiled, capabilities: Capabilities) -> bool:
    memory = weighted_bytes(tiling, nested) + sum(
        tiling.staged_bytes(inner) + _FLAG_BYTES * (risks(inner) is not None) for inner in nested.contractions
    )
    if capabilities.subgroup < tiling.lanes or not all(_is_word(fold.body.dtype) for fold in nested.folds):
        memory += exchange_bytes(nested.folds, tiling.threads)
    totals = tiling.thread_rows * thread_width(tiling, nested) * len(nested.weighted)
    return memory <= capabilities.workgroup_bytes and totals <= _MAX_TOTALS


def _nested_problem(nested: Nested, tiling: Tiled) -> Problem:
    """A weighted sum counts as the terms that would take as long."""
    batches, rows, columns, terms = map(hint, nested.sizes)
    width, count = points(nested.width), len(nested.weighted)
    problem = Problem(batches, rows, columns, terms, folds=width * count or len(nested.folds))
    if not holds_width(tiling, nested):
        share = thread_width(tiling, nested)
        product = replace(tiling, columns=share * tiling.lanes, thread_columns=share)
        width = round(tiling.columns * _term_time(problem, product) / _term_time(problem, tiling))
    return problem._replace(terms=terms + width * count)


def _tile_trips(kernel: Kernel, nested: Nested, tiling: Tiled, capabilities: Capabilities) -> int:
    """Round the tiles of terms, the terms of those that aren't written out, and the columns by eights."""
    ready = [*nested.folds, *(inner.reduction for inner in nested.contractions)]
    per_point = trips([*kernel.expressions, *(reduction.body for reduction in ready)], capabilities, ready)
    total = tiling.columns // 8 * max(len(nested.weighted), 1) + 4
    total += (
        tiling.thread_rows
        * tiling.thread_columns
        * per_point
        * (nested.sizes[3] if nested.contractions else 1)
    )
    for inner in nested.contractions:
        terms = inner.sizes[3]
        looped = terms if risks(inner) is not None else terms % tiling.depth
        looped = tiling.depth if is_open(looped) and risks(inner) is None else looped
        total += 2 * ceil_div(terms, tiling.depth) + looped
    return total


def _is_word(dtype: DType) -> bool:
    return dtype.kind != "b" and dtype.itemsize <= 4


def _ranked(
    kernel: Kernel, contraction: Contraction, folds: Sequence[Reduce], capabilities: Capabilities
) -> list[Tiled]:
    """`folds` are those that the contraction is nested in."""
    problem, allows = _problem(contraction, len(folds)), capabilities.allows_trips
    timed = [
        (microseconds(problem, schedule, capabilities.cores) * doubt, schedule)
        for tiling in (*_FITTED, *_OTHERS)
        if _fits(contraction, folds, problem, tiling, capabilities)
        for schedule, doubt in _splits(problem, tiling, capabilities)
    ]
    ranked: list[Tiled] = []
    for _, candidate in sorted(timed, key=lambda entry: entry[0]):
        alike = sum(replace(other, parts=candidate.parts) == candidate for other in ranked)
        if alike < _MAX_PARTS_EACH and allows(
            _trips(kernel, contraction, folds, candidate, capabilities), not ranked
        ):
            ranked.append(candidate)
        if len(ranked) == _MAX_RANKED:
            break
    # A second copy of the tiles saves a barrier, which matters where few workgroups share a core.
    doubled = [replace(schedule, copies=2) for schedule in ranked[:2]]
    doubled = [schedule for schedule in doubled if _fits(contraction, folds, problem, schedule, capabilities)]
    if doubled and doubled[0] == replace(ranked[0], copies=2) and ranked[0].rows == ranked[0].columns == 128:
        return doubled + ranked
    return ranked + doubled


def _problem(contraction: Contraction, folds: int) -> Problem:
    operands, over = {*contraction.row_operands, *contraction.column_operands}, contraction.reduction.over
    inside = set(postorder(*operands))
    operations = sum(isinstance(part, Apply) and part not in inside for part in postorder(contraction.body))

    def loads(staged: Sequence[Expr], side: Sequence[Index]) -> float:
        moved = sum(1 if access(operand, side, over).width == 4 else _SCALAR_LOADS for operand in staged)
        return moved + sum(max(weight([operand], over) - _FREE_WORK, 0) for operand in staged) / _FREE_WORK

    batches, rows, columns, terms = map(hint, contraction.sizes)
    return Problem(
        batches,
        rows,
        columns,
        terms,
        max(operations + 2 * (contraction.reduction.op != "add"), 1)
        * max(contraction.body.dtype.itemsize // 4, 1),
        loads(contraction.row_operands, contraction.rows),
        loads(contraction.column_operands, contraction.columns),
        folds,
    )


def _fits(
    contraction: Contraction,
    folds: Sequence[Reduce],
    problem: Problem,
    tiling: Tiled,
    capabilities: Capabilities,
) -> bool:
    memory = tiling.staged_bytes(contraction) + _FLAG_BYTES
    memory += exchange_bytes(folds, tiling.threads)
    block = tiling.thread_rows * tiling.thread_columns
    has_position = contraction.reduction.dtype != contraction.body.dtype
    words = max(contraction.body.dtype.itemsize // 4, 1) + has_position
    is_short = block * tiling.depth * problem.operations <= _MAX_UNROLLED or tiling.depth == 8
    return block * words <= _MAX_TOTALS and is_short and memory <= capabilities.workgroup_bytes


def _splits(problem: Problem, tiling: Tiled, capabilities: Capabilities) -> Iterator[tuple[Tiled, float]]:
    tiles = (
        ceil_div(problem.columns, tiling.columns) if problem.folds else ceil_div(problem.terms, tiling.depth)
    )
    results = problem.batches * problem.rows * (1 if problem.folds else problem.columns)
    doubts: dict[int, float] = {}
    for wanted in (*_FITTED_PARTS, *_OTHER_PARTS):
        parts = ceil_div(tiles, ceil_div(tiles, wanted))  # so that none is empty
        if parts == 1 or 8 * parts * results <= capabilities.max_binding_bytes:
            doubts.setdefault(parts, 1 if tiling in _FITTED and wanted in _FITTED_PARTS else _UNTIMED)
    return ((replace(tiling, parts=parts), doubt) for parts, doubt in doubts.items())


def _trips(
    kernel: Kernel,
    contraction: Contraction,
    folds: Sequence[Reduce],
    schedule: Tiled,
    capabilities: Capabilities,
) -> int:
    _, _, columns, terms = contraction.sizes
    block, ready = schedule.thread_rows * schedule.thread_columns, [contraction.reduction, *folds]
    tiles, passes = ceil_div(terms, schedule.depth), 1
    if folds:
        passes = ceil_div(ceil_div(columns, schedule.columns), schedule.parts)
    else:
        tiles = ceil_div(tiles, schedule.parts)
    per_term = block * trips([contraction.body], capabilities) + (risks(contraction) is not None)
    after = block * trips([*kernel.expressions, *(fold.body for fold in folds)], capabilities, ready)
    return passes * (tiles * (2 + schedule.depth * per_term) + schedule.depth + after + 3)
