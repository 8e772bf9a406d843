import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.backends.cpu import folds, render, tasks
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.costs import ranked
from pmlang.backends.cpu.device import CpuDevice
from pmlang.backends.cpu.machine import InstructionSet, host
from pmlang.backends.kernel.plan import make_plan
from tests.random_programs import assert_matches, random_programs

OTHER_PROCESSORS = {
    "avx512": (
        InstructionSet("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f,+f16c"),
        b"\x7fELF",
    ),
    "sse2": (InstructionSet("x86_64-unknown-linux-gnu", "x86-64"), b"\x7fELF"),
    "neon": (InstructionSet("aarch64-unknown-linux-gnu", "neoverse-n1"), b"\x7fELF"),
    "apple": (InstructionSet("arm64-apple-darwin", "apple-m1"), b"\xcf\xfa\xed\xfe"),
}


def check(case, target=None, tolerance=1e-4):
    executable = pm.compile(case.graph, list(case.expected), target=target or CpuDevice())
    assert_matches(executable(case.feeds), case.expected, tolerance)


@settings(max_examples=30)
@given(random_programs())
def test_small_programs_agree_with_numpy(case):
    check(case)


@settings(max_examples=30)
@given(random_programs(max_extent=37))
def test_programs_with_whole_and_partial_tiles_agree_with_numpy(case):
    check(case)


@settings(max_examples=15)
@given(random_programs(np.float64, max_extent=21))
def test_float64_keeps_its_precision(case):
    check(case, tolerance=1e-12)


@dataclass(frozen=True)
class Wayward(CpuBackend):
    """Takes any schedule, and splits any reduction that it may."""

    seed: int = 0

    @property
    def signature(self):
        return f"{super().signature} {self.seed}"

    def schedules(self, kernel):
        chance = random.Random(f"{self.seed}{kernel}")
        _, schedule = chance.choice(ranked(kernel, self.isa))
        return [replace(schedule, parts=tasks.parts_for(kernel, schedule, chance.choice([0, 9, 999])))]


@dataclass(frozen=True)
class Widened(InstructionSet):
    """The host, with schedules for another width of vector. LLVM splits or pads them."""

    vector_bytes: int = 16
    registers: int = 32


def check_any_schedule(case, seed, vector_bytes):
    isa = Widened(host().triple, host().cpu, host().features, vector_bytes)
    device = CpuDevice(threads=3)
    device.backend = Wayward(isa, None, seed=seed)
    with pytest.MonkeyPatch.context() as patch:  # so that small programs meet what large ones do
        patch.setattr(tasks, "_TASK_CYCLES", 3)
        patch.setattr(tasks, "_CACHE_BYTES", 256)
        patch.setattr(render, "_WORTH_TWO_VERSIONS", 1)
        patch.setattr(folds, "_LONG_SUM", 8)
        patch.setattr(folds, "_RUN", 4)
        check(case, device)


ANY_SCHEDULE = random_programs(max_extent=41), st.integers(0, 1000), st.sampled_from([16, 32, 64])


@settings(max_examples=40)
@given(*ANY_SCHEDULE)
def test_every_schedule_gives_the_same_values(case, seed, vector_bytes):
    check_any_schedule(case, seed, vector_bytes)


@pytest.mark.slow
@settings(max_examples=400)
@given(*ANY_SCHEDULE)
def test_many_more_schedules(case, seed, vector_bytes):
    check_any_schedule(case, seed, vector_bytes)


@pytest.mark.parametrize("name", OTHER_PROCESSORS)
@settings(max_examples=6)
@given(random_programs(max_extent=37))
def test_other_instruction_sets_compile(name, case):
    isa, magic = OTHER_PROCESSORS[name]
    program = pm.to_program(case.graph, list(case.expected), case.feeds).program
    steps = make_plan(program, CpuBackend(isa, None)).steps
    assert steps and all(step.launch.image.startswith(magic) for step in steps)
