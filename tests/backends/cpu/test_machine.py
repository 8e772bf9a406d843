import os
import sys

import pytest

import pmlang as pm
from pmlang.backends.cpu import CpuDevice
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.runtime import jit
from pmlang.backends.cpu.runtime.steps import pool_source
from pmlang.backends.planning.plan import make_plan
from tests import formulas
from tests.formulas import make

ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
OTHER_PROCESSORS = {
    "avx512": (
        InstructionSet("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"),
        ELF,
        "<16 x float>",
    ),
    "sse2": (InstructionSet("x86_64-unknown-linux-gnu", "x86-64"), ELF, "<4 x float>"),
    "neon": (InstructionSet("aarch64-unknown-linux-gnu", "neoverse-n1"), ELF, "<4 x float>"),
    # ELF, as the linker that llvmlite has there aborts on COFF whose sections lie far apart.
    "windows": (InstructionSet("x86_64-pc-windows-msvc", "znver3", "+avx"), ELF, "<8 x float>"),
    "apple": (InstructionSet("arm64-apple-darwin", "apple-m1"), MACH_O, "<4 x float>"),
}


@pytest.mark.parametrize("name", OTHER_PROCESSORS)
def test_other_instruction_sets_compile(name):
    isa, magic, vector = OTHER_PROCESSORS[name]
    steps = []
    for case in make(formulas.attention, 2, 37, 24), make(formulas.gathered_product, 30, 4, 16, 20):
        program = pm.to_program(case.graph, list(case.expected), case.feeds).program
        steps += make_plan(program, CpuBackend(isa, None)).steps
    assert all(
        each.startswith(magic)
        for each in (
            jit.object_code(isa, source) for source in [pool_source(isa), *(s.info.source for s in steps)]
        )
    )
    assert any(vector in step.info.source for step in steps)


def test_threads_keep_within_a_containers_quota(monkeypatch, tmp_path):
    (quota := tmp_path / "cpu.max").write_text("250000 100000\n")
    exists, real_open = os.path.exists, open

    def redirected(path):
        return quota if path == "/sys/fs/cgroup/cpu.max" else path

    monkeypatch.delenv("PMLANG_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: exists(redirected(path)))
    monkeypatch.setattr(
        "builtins.open", lambda path, *rest, **more: real_open(redirected(path), *rest, **more)
    )
    assert CpuDevice().threads == 3


def test_the_switch_interval_of_compiling_reaches_no_child_and_overrides_no_setting():
    jit.start_compiling(jit.host(), "; nothing").result()  # so that no compilation is under way
    usual = sys.getswitchinterval()
    with jit._brief_turns():
        assert sys.getswitchinterval() < usual
        if not (child := os.fork()):
            os._exit(sys.getswitchinterval() != usual)
    assert os.waitpid(child, 0)[1] == 0 and sys.getswitchinterval() == usual
    with jit._brief_turns():
        sys.setswitchinterval(1)
    assert sys.getswitchinterval() == 1
    sys.setswitchinterval(usual)
