"""The host's processor as a device."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from pmlang.backends.cpu import machine
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.complex_numbers import PairedRunner, has_complex, with_real_numbers
from pmlang.backends.cpu.runtime import memory
from pmlang.backends.cpu.runtime.runner import CpuRunner
from pmlang.backends.cpu.runtime.steps import measure
from pmlang.backends.planning.device import DeviceArray, HostArray, Runner
from pmlang.backends.planning.host import independent_parts
from pmlang.backends.planning.plan import Plan, make_plan
from pmlang.errors import DeviceError
from pmlang.ir import Program, Role
from pmlang.ir.dtypes import Array
from pmlang.reference import run_statements

MAX_THREADS = 1024
_MAX_TEMPORARY = 1 << 22  # elements of a table that NumPy makes, and that is then copied into place
_WORTH_COMPILING = 1 << 25  # points, which take NumPy about as long as their kernels take to compile
_STORE = 7  # points of a product, which take NumPy as long as moving one element to another layout


class CpuDevice:
    """`threads` is by default PMLANG_THREADS, or else the number of cores that the process may use."""

    is_automatic = is_host = takes_open_sizes = True

    def __init__(self, threads: int | None = None) -> None:
        given = threads if threads is not None else os.environ.get("PMLANG_THREADS", "").strip() or None
        setting = min(machine.core_count(), MAX_THREADS) if given is None else given
        if not str(setting).isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            name = "PMLANG_THREADS" if threads is None else "threads"
            raise DeviceError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {setting!r}")
        self.threads = int(setting)
        self.name = f"cpu ({machine.host().cpu}, {self.threads} thread{'s' * (self.threads > 1)})"
        self.backend = CpuBackend(machine.host(), partial(measure, threads=self.threads))

    def put(self, values: Array) -> DeviceArray:
        return HostArray(self, memory.aligned_copy(values))

    def compile(self, program: Program, tune: bool) -> Runner:
        if has_complex(program):
            return PairedRunner(self.compile(with_real_numbers(program), tune), program)
        return CpuRunner(self, make_plan(program, self.backend, tune), self.threads, self._prepare_weights)

    def load(self, plan: Plan) -> CpuRunner:
        return CpuRunner(self, plan, self.threads)

    def _prepare_weights(self, stage: Program, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Parts of one form share kernels, if they have the work to repay compiling. NumPy does the rest."""
        by_form: dict[Hashable, list[Program]] = {}
        for part in independent_parts(stage):
            by_form.setdefault(tuple(step.loops for step in part.statements), []).append(part)
        heavy, light = list[Program](), list[Program]()
        for parts in by_form.values():
            work = sum(step.points + _STORE * step.out.size for part in parts for step in part.statements)
            is_large = any(step.out.size > _MAX_TEMPORARY for step in parts[0].statements)
            (heavy if is_large or work >= _WORTH_COMPILING else light).extend(parts)
        if outputs := {name: table for part in heavy for name, table in part.outputs.items()}:
            fed = replace(stage, inputs=dict.fromkeys(stage.inputs, Role.DATA), outputs=outputs).pruned()
            runner = self.load(make_plan(fed, self.backend))  # LLVM works on it while NumPy does
        tables = {name: table for part in light for name, table in part.outputs.items()}
        results = dict(zip(tables, memory.in_one_block(list(tables.values()))))
        for part in light:
            for name, values in run_statements(part, weights).items():
                results[name][...] = values
        return results | runner.run_once(weights) if outputs else results

    def wait(self) -> None:
        """A launch returns only when it has run."""
