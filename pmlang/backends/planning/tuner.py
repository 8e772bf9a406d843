"""Choosing among a kernel's schedules by timing them."""

from __future__ import annotations

from collections.abc import Hashable

from pmlang.backends.kernel.form import Kernel
from pmlang.backends.planning import cache
from pmlang.backends.planning.backend import Backend, render

MAX_CANDIDATES = 12
_NOISE = 1.02  # the default wins unless another is faster by more than this


def choose_schedule(kernel: Kernel, backend: Backend, tune: bool) -> Hashable:
    """The winner of an earlier tuning, if any; else with `tune` the fastest, and without it the first."""
    candidates = list(backend.schedules(kernel)[:MAX_CANDIDATES])
    if len(candidates) == 1:
        return candidates[0]
    kernel = kernel.typical
    key = cache.key("winner", backend.signature, str(kernel), repr(kernel.tensors))
    winner = cache.read(key)
    if winner not in candidates and tune:
        seconds = backend.measure([render(backend, kernel, candidate) for candidate in candidates])
        if not all(time > 0 for time in seconds):  # the clock didn't run, so there is no winner to keep
            return candidates[0]
        seconds[0] /= _NOISE
        winner = candidates[seconds.index(min(seconds))]
        cache.write(key, winner)
    return winner if winner in candidates else candidates[0]
