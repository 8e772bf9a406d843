"""The simulator on hand-made words."""

import numpy as np
import pytest

from pmlang.backends.genesys import DEFAULT_CONFIG, Memory, ProgramError, run_words
from pmlang.backends.genesys.isa import encode

CONFIG = {**DEFAULT_CONFIG, "ARRAY_N": 2, "ARRAY_M": 2, "PARAM_BUF_CHANNEL_BW": 16, "VMEM_DEPTH": 8}


def assemble(text):
    lines = (line.split() for line in text.replace(";", "\n").splitlines() if line.strip())
    return [encode(name, *(int(each) if each.isdigit() else each for each in rest)) for name, *rest in lines]


def running_sum(rows=4, loaded=4, address=0, instruction="ADD"):
    """Each row after the first gains the one before it, as that is by then."""
    return assemble(f"""
        LD_CONFIG_BASE_ADDR LSB VMEM1 0 {address}; LD_START 0 VMEM1 31 {4 * loaded}
        BASE_SIGN_EXT VMEM1 0 1; STRIDE_SIGN_EXT VMEM1 0 1; BASE_SIGN_EXT VMEM1 1 0; STRIDE_SIGN_EXT VMEM1 1 1
        SET_ITER 0 0 {rows - 1}; SET_INDEX VMEM1 0 VMEM1 0 VMEM1 1; SET_INST 1 0 1
        {instruction} VMEM1 0 VMEM1 0 VMEM1 0
        ST_CONFIG_BASE_ADDR LSB VMEM1 0 64; ST_START 0 VMEM1 31 16; BLOCK_END 1""")


def memory_with(values):
    memory = Memory(128)
    memory.write(0, values)
    return memory


def test_later_points_see_earlier_writes_and_sums_saturate():
    memory = memory_with(np.array([[1, 2**30]] * 4, "<i4"))
    (timing,) = run_words(running_sum(), CONFIG, memory)
    assert memory.read(64, 8, "<i4").tolist() == [1, 2**30, 2, 2**31 - 1, 3, 2**31 - 1, 4, 2**31 - 1]
    assert timing.cycles == 16 + (3 + 5 + 1) + 16


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (running_sum(rows=9), "overruns VMEM1: it reaches row 8"),
        (running_sum(loaded=9), "overruns VMEM1"),
        (running_sum(loaded=3), "reads row 3 of VMEM1, which was never written"),
        (running_sum(address=8), "reads byte 32 of DRAM, which was never written"),
        (running_sum(address=120), "overruns DRAM"),
        (running_sum(instruction="DIV"), "DIV, whose bits have no dependable definition"),
        (running_sum()[:-1], "has no BLOCK_END"),
        ([0xF0000000], "not an instruction"),
    ],
)
def test_a_wrong_program_is_refused(words, message):
    with pytest.raises(ProgramError, match=message):
        run_words(words, CONFIG, memory_with(np.ones(8, "<i4")))


def test_an_unmarked_reduction_restarts_at_every_step():
    def program(marker):
        return assemble(f"""
            SET_BASE_ADDR LOW BUFFER WBUF 0 4; SET_BASE_ADDR LOW BUFFER OBUF 0 64
            LD_ST LD BUFFER IBUF 14 2; LD_ST LD BUFFER WBUF 20 1; LD_ST ST BUFFER OBUF 29 4
            SA_LOOP_CFG 0 7 1; SET_LOOP_STRIDE LOW RD IBUF 7 1; {marker}; BLOCK_END 1""")

    data, weights = np.array([[1, 2], [3, 4]]), np.array([[5, 6], [7, 8]])
    for marker, expected in (("SA_REDUCTION_LOOP 32 0 INNER IC", data.sum(0)), ("", data[1])):
        memory = memory_with(np.concatenate([data, weights[:, ::-1].T]).astype(np.int8))
        run_words(program(marker), CONFIG, memory)
        np.testing.assert_array_equal(memory.read(64, 2, "<i4"), expected @ weights)
