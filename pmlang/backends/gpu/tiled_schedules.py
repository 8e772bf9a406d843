"""The tilings of a contraction, in the order that the cost model expects them to finish."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.cost import Problem, microseconds
from pmlang.backends.gpu.folds import exchange_bytes
from pmlang.backends.gpu.staging import access
from pmlang.backends.gpu.sweeps import weight
from pmlang.backends.gpu.tiled import Tiled, risks
from pmlang.backends.gpu.trips import trips
from pmlang.backends.kernel.contraction import Contraction
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import Apply, Expr, Index
from pmlang.ir.affine import ceil_div
from pmlang.ir.traverse import postorder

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
_FITTED_PARTS, _OTHER_PARTS = (1, 2, 4, 6, 12, 24), (3, 8, 16, 48, 128, 256, 1024, 4096)
_UNTIMED = 1.16  # how much better the model must think one of the others: twice its error on the fitted ones
_MAX_UNROLLED = 4096  # operations to a tile
_MAX_PARTS_EACH = 3  # among the candidates, of one tiling
_MAX_RANKED = 10
_MAX_TOTALS = 64  # words to a thread
_FLAG_BYTES = 16  # of workgroup memory, for the flag that marks risky values
_SCALAR_LOADS = 1.5
_FREE_WORK = 12  # operations on an operand that cost as much as staging it


def tiled_schedules(kernel: Kernel, contraction: Contraction, capabilities: Capabilities) -> list[Tiled]:
    problem, limit = _problem(contraction), capabilities.max_trips
    timed = [
        (microseconds(problem, each, capabilities.cores) * doubt, each)
        for tiling in (*_FITTED, *_OTHERS)
        if _fits(contraction, problem, tiling, capabilities)
        for each, doubt in _splits(problem, tiling, capabilities)
    ]
    ranked: list[Tiled] = []
    for _, each in sorted(timed, key=lambda entry: entry[0]):
        alike = sum(replace(other, parts=each.parts) == each for other in ranked)
        if alike < _MAX_PARTS_EACH and _trips(kernel, contraction, each, capabilities) <= limit:
            ranked.append(each)
        if len(ranked) == _MAX_RANKED:
            break
    # A second copy of the tiles saves a barrier, which matters where few workgroups share a core.
    doubled = [replace(each, copies=2) for each in ranked[:2]]
    doubled = [each for each in doubled if _fits(contraction, problem, each, capabilities)]
    if doubled and doubled[0] == replace(ranked[0], copies=2) and ranked[0].rows == ranked[0].columns == 128:
        return doubled + ranked
    return ranked + doubled


def _problem(contraction: Contraction) -> Problem:
    operands, over = {*contraction.row_operands, *contraction.column_operands}, contraction.reduction.over
    inside = set(postorder(*operands))
    operations = sum(isinstance(each, Apply) and each not in inside for each in postorder(contraction.body))

    def loads(own: Sequence[Expr], side: Sequence[Index]) -> float:
        moved = sum(1 if access(each, side, over).width == 4 else _SCALAR_LOADS for each in own)
        return moved + sum(max(weight([each], over) - _FREE_WORK, 0) for each in own) / _FREE_WORK

    return Problem(
        *contraction.sizes,
        max(operations + 2 * (contraction.reduction.op != "add"), 1)
        * max(contraction.body.dtype.itemsize // 4, 1),
        loads(contraction.row_operands, contraction.rows),
        loads(contraction.column_operands, contraction.columns),
        len(contraction.folds),
    )


def _fits(contraction: Contraction, problem: Problem, tiling: Tiled, capabilities: Capabilities) -> bool:
    memory = tiling.staged_bytes(contraction) + _FLAG_BYTES
    memory += exchange_bytes(contraction.folds, tiling.threads)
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


def _trips(kernel: Kernel, contraction: Contraction, schedule: Tiled, capabilities: Capabilities) -> int:
    _, _, columns, terms = contraction.sizes
    block, ready = schedule.thread_rows * schedule.thread_columns, [contraction.reduction, *contraction.folds]
    tiles, passes = ceil_div(terms, schedule.depth), 1
    if contraction.folds:
        passes = ceil_div(ceil_div(columns, schedule.columns), schedule.parts)
    else:
        tiles = ceil_div(tiles, schedule.parts)
    per_term = block * trips([contraction.body], capabilities) + (risks(contraction) is not None)
    after = block * trips(
        [*kernel.expressions, *(each.body for each in contraction.folds)], capabilities, ready
    )
    return passes * (tiles * (2 + schedule.depth * per_term) + schedule.depth + after + 3)
