import pytest

import pmlang as pm
from pmlang.backends.cpu import jit, pool
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.kernel.plan import make_plan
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
            jit.object_code(isa, source) for source in [pool.source(isa), *(s.info.source for s in steps)]
        )
    )
    assert any(vector in step.info.source for step in steps)
