"""The reference evaluator as a target."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from functools import cache, cached_property

import numpy as np

from pmlang.backends.planning.device import DeviceArray, Feed, HostArray, KernelInfo
from pmlang.ir import Program, Role
from pmlang.ir.checks import with_needed_checks
from pmlang.ir.dtypes import Array
from pmlang.ir.inline import inline
from pmlang.ir.printer import format_step
from pmlang.reference import run_statements


class ReferenceDevice:
    name = "reference"
    is_automatic = True

    def put(self, values: Array) -> DeviceArray:
        return HostArray(self, np.array(values))

    def compile(self, program: Program, tune: bool) -> ReferenceRunner:
        return ReferenceRunner(self, inline(with_needed_checks(program)))

    def wait(self) -> None:
        """Nothing is ever under way."""


@cache
def default_device() -> ReferenceDevice:
    return ReferenceDevice()


class ReferenceRunner:
    """Each statement or Loop that is left after inlining counts as a kernel."""

    report = None

    def __init__(self, device: ReferenceDevice, program: Program) -> None:
        self._device, self._program = device, program
        self._weights: dict[str, Array] = {}

    @cached_property
    def kernels(self) -> list[KernelInfo]:
        return [KernelInfo(step.results[0].name, format_step(step), "NumPy") for step in self._program.steps]

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._weights.update(weights)

    def _arrays(self, feeds: Mapping[str, Feed]) -> dict[str, Array]:
        given = {name: feed.values if isinstance(feed, HostArray) else feed for name, feed in feeds.items()}
        return self._weights | given

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        results = run_statements(self._program, self._arrays(feeds))
        fetched = {name: results[name].copy() if name in keep else results[name] for name in fetch}
        return fetched, {name: HostArray(self._device, results[name]) for name in keep}

    def profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        values = self._arrays(feeds) | {
            tensor.name: array for tensor, array in self._program.constants.items()
        }
        seconds = []
        for step in self._program.steps:
            alone = Program(
                "", dict.fromkeys(step.reads, Role.DATA), (step,), {t.name: t for t in step.results}
            )
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                values |= run_statements(alone, values)
                times.append(time.perf_counter() - start)
            seconds.append(statistics.median(times))
        return seconds
