"""The host's processor as a device."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pmlang.backends.cpu import machine, memory
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.complex_numbers import PairedRunner, has_complex, with_real_numbers
from pmlang.backends.cpu.runner import CpuRunner
from pmlang.backends.cpu.steps import measure
from pmlang.backends.cpu.winograd import WITNESS
from pmlang.backends.kernel.device import DeviceArray, Feed, HostArray, Runner
from pmlang.backends.kernel.plan import Plan, make_plan
from pmlang.errors import DeviceError, SubscriptError
from pmlang.ir import Program, Role
from pmlang.ir.dtypes import Array
from pmlang.reference import evaluate

MAX_THREADS = 1024
_WORTH_COMPILING = 1 << 22  # elements of transformed weights


class CpuDevice:
    """`threads` is by default PMLANG_THREADS, or else the number of cores that the process may use."""

    is_automatic = True

    def __init__(self, threads: int | None = None) -> None:
        given = threads if threads is not None else os.environ.get("PMLANG_THREADS", "").strip() or None
        setting = min(machine.core_count(), MAX_THREADS) if given is None else given
        if not str(setting).isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            name = "PMLANG_THREADS" if threads is None else "threads"
            raise DeviceError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {setting!r}")
        self.threads = int(setting)
        self.name = f"cpu ({machine.host().cpu}, {self.threads} thread{'s' * (self.threads > 1)})"
        self.backend = CpuBackend(machine.host(), partial(measure, threads=self.threads))

    @property
    def block_backend(self) -> CpuBackend:
        return self.backend

    def put(self, values: Array) -> DeviceArray:
        return HostArray(self, memory.aligned_copy(values))

    def compile(self, program: Program, tune: bool) -> Runner:
        if has_complex(program):
            return PairedRunner(self.compile(with_real_numbers(program), tune), program)
        fast = self._compiled(program, self.backend, tune)
        witnesses = [name for name in fast.outputs if name.startswith(WITNESS)]
        if not witnesses:
            return fast
        plain = replace(self.backend, uses_winograd=False)
        return _WitnessedRunner(fast, witnesses, partial(self._compiled, program, plain, tune))

    def load(self, plan: Plan) -> CpuRunner:
        return CpuRunner(self, plan, self.threads)

    def _compiled(self, program: Program, backend: CpuBackend, tune: bool) -> CpuRunner:
        return CpuRunner(self, make_plan(program, backend, tune), self.threads, self._prepare_weights)

    def _prepare_weights(self, stage: Program, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Large weights are transformed by kernels of their own."""
        if sum(each.size for each in stage.outputs.values()) < _WORTH_COMPILING:
            return evaluate(stage, weights)
        fed = replace(stage, inputs=dict.fromkeys(stage.inputs, Role.DATA))
        runner = self.load(make_plan(fed, replace(self.backend, uses_winograd=False)))
        runner.hold({})
        return runner.run(weights, list(stage.outputs), ())[0]

    def wait(self) -> None:
        """A launch returns only when it has run."""


class _WitnessedRunner:
    """Runs with Winograd's convolutions, and again without them if they met a number that isn't finite."""

    def __init__(self, fast: CpuRunner, witnesses: list[str], compile_plain: Callable[[], CpuRunner]) -> None:
        self._fast, self._witnesses, self._compile_plain = fast, witnesses, compile_plain
        self._plain: CpuRunner | None = None
        self._unseen: dict[str, Array] = {}  # the weights that the plain runner has yet to take
        self.report, self.kernels, self.profile = fast.report, fast.kernels, fast.profile

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._fast.hold(weights)
        self._unseen |= weights

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        with suppress(SubscriptError):  # a stray NaN may have become a subscript
            fetched, kept = self._fast.run(feeds, [*fetch, *self._witnesses], keep)
            if math.isfinite(sum(float(fetched.pop(name)) for name in self._witnesses)):
                return fetched, kept
        self._plain = self._plain or self._compile_plain()
        self._plain.hold(self._unseen)
        self._unseen = {}
        return self._plain.run(feeds, fetch, keep)
