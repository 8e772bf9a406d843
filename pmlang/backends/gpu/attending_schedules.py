"""The tilings of an attention, in the order that the cost model expects them to finish."""

from __future__ import annotations

from dataclasses import replace

from pmlang.backends.gpu.attending import LANES, Attending, padded_width
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.cost import Problem, microseconds
from pmlang.backends.gpu.folds import exchange_bytes
from pmlang.backends.gpu.staging import tile_bytes
from pmlang.backends.gpu.trips import trips
from pmlang.backends.kernel.attention import Attention
from pmlang.backends.kernel.contraction import Contraction
from pmlang.backends.kernel.form import Kernel
from pmlang.ir.affine import ceil_div

_TILINGS = [
    Attending(128, 32, 16, 8, 4),
    Attending(64, 64, 16, 4, 8),
    Attending(64, 32, 16, 4, 4),
    Attending(32, 32, 32, 4, 4),
    Attending(32, 32, 8, 4, 4),
]
_PARTS = (1, 2, 3, 4, 6, 8, 16, 64)
_MAX_TOTALS = 64  # to a thread


def max_width(capabilities: Capabilities) -> int:
    """The widest value that the smallest tiling has room for."""
    return 128 if capabilities.workgroup_bytes >= 32 << 10 else 32


def attending_schedules(
    kernel: Kernel, attention: Attention, scores: Contraction, capabilities: Capabilities
) -> list[Attending]:
    roots = [*kernel.expressions, attention.peak.body, attention.value, scores.body]
    if trips(roots, capabilities, [*kernel.reductions, attention.scores]):
        return []
    (batches, rows, keys, depth), width = scores.sizes, padded_width(attention)
    found = set()
    for tiling in (each for each in _TILINGS if _fits(attention, scores, each, capabilities)):
        tiles = ceil_div(keys, tiling.columns)
        # Round the tiles of terms, the terms of a last one that is partial, and the keys by eights.
        per_tile = 2 * ceil_div(depth, tiling.depth) + depth % tiling.depth + tiling.columns // 8 + 4
        for each in (ceil_div(tiles, wanted) for wanted in _PARTS):
            parts = ceil_div(tiles, each)
            is_stored = parts == 1 or 4 * parts * batches * rows * width <= capabilities.max_binding_bytes
            if is_stored and each * per_tile <= capabilities.max_trips:
                found.add(replace(tiling, parts=parts))
    problem = Problem(batches, rows, keys, depth + width, folds=width)
    return sorted(found, key=lambda each: (microseconds(problem, each, capabilities.cores), str(each)))


def _fits(attention: Attention, scores: Contraction, tiling: Attending, capabilities: Capabilities) -> bool:
    width = padded_width(attention)
    weights, values = (tile_bytes(attention.value, length, tiling.columns) for length in (tiling.rows, width))
    memory = tiling.staged_bytes(scores) + weights + values
    if capabilities.subgroup < LANES:
        memory += exchange_bytes([attention.total], tiling.threads)
    return memory <= capabilities.workgroup_bytes and tiling.thread_rows * width // LANES <= _MAX_TOTALS
