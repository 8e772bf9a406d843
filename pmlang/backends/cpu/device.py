"""The host's processor as a device."""

from __future__ import annotations

import os
from functools import partial

from pmlang.backends.cpu import machine
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.runner import CpuRunner, aligned_copy, measure
from pmlang.backends.kernel.device import DeviceArray, HostArray
from pmlang.backends.kernel.plan import make_plan
from pmlang.errors import DeviceError
from pmlang.ir import Program
from pmlang.ir.dtypes import Array

MAX_THREADS = 1024


class CpuDevice:
    """`threads` is by default PMLANG_THREADS, or else the number of cores that the process may use."""

    is_automatic = True

    def __init__(self, threads: int | None = None) -> None:
        setting = threads if threads is not None else os.environ.get("PMLANG_THREADS", "").strip() or _cores()
        if not str(setting).isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            name = "PMLANG_THREADS" if threads is None else "threads"
            raise DeviceError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {setting!r}")
        self.threads = int(setting)
        self.name = f"cpu ({machine.host().cpu}, {self.threads} thread{'s' * (self.threads > 1)})"
        self.backend = CpuBackend(machine.host(), partial(measure, threads=self.threads))

    def put(self, values: Array) -> DeviceArray:
        return HostArray(self, aligned_copy(values))

    def compile(self, program: Program, tune: bool) -> CpuRunner:
        return CpuRunner(self, make_plan(program, self.backend, tune), self.threads)

    def wait(self) -> None:
        """A launch returns only when it has run."""


def _cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, MAX_THREADS)
