"""The simulator on hand-made words."""

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.genesys import Memory, ProgramError, compile_graph, define_genesys, isa, run_words
from pmlang.backends.genesys.simulator.machine import Machine
from tests.backends.genesys.graphs import array_of
from tests.backends.genesys.words import block, instruction, memory_with, program, transfer

CONFIG = array_of(2, PARAM_BUF_CHANNEL_BW=16, VMEM_DEPTH=8)
FREE = "SYNC_INST SIMD END BUF 0 0 0\n"
STORE_SUMS = "SET_BASE_ADDR LOW BUFFER OBUF 0 64; LD_ST ST BUFFER OBUF 29 4\n"
ONE_STEP = "LD_ST LD BUFFER IBUF 14 1; SET_BASE_ADDR LOW BUFFER WBUF 0 4; LD_ST LD BUFFER WBUF 20 1\n"
SHIFTED_RELOAD = """SA_LOOP_CFG 0 0 1; SA_REDUCTION_LOOP 32 0 OUTER IC
    LD_ST LD BUFFER OBUF 24 4; SET_LOOP_STRIDE LOW LD OBUF 0 4"""


def running_sum(rows=4, loaded=4, address=0, mnemonic="ADD"):
    """Each row after the first gains the one before it, as that is by then."""
    add = instruction(mnemonic, [rows - 1], ("VMEM1", 1, 1), ("VMEM1", 1, 1), ("VMEM1", 0, 1))
    return block(simd=transfer("LD", "VMEM1", address, loaded) + add + transfer("ST", "VMEM1", 64, 4))


def test_later_points_see_earlier_writes_and_sums_saturate():
    memory = memory_with({0: np.array([[1, 2**30]] * 4, "<i4")})
    run_words(running_sum(), CONFIG, memory)
    assert memory.read(64, 8, "<i4").tolist() == [1, 2**30, 2, 2**31 - 1, 3, 2**31 - 1, 4, 2**31 - 1]


def move(target, source):
    return instruction("MOVE", [1], (target, 0, 0), (source, 0, 0))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (running_sum(rows=9), "overruns VMEM1: it reaches row 8"),
        (running_sum(loaded=9), "overruns VMEM1"),
        (running_sum(loaded=3), "reads row 3 of VMEM1, which was never written"),
        (running_sum(address=8), "reads byte 32 of DRAM, which was never written"),
        (running_sum(address=120), "overruns DRAM"),
        (running_sum(mnemonic="DIV"), "DIV, whose bits have no dependable definition"),
        (running_sum()[:-1], "has no BLOCK_END"),
        ([0xF0000000], "not an instruction"),
        (running_sum()[1:], "outside a SIMD group"),
        (running_sum()[:1] + running_sum()[2:], "words in its SIMD group, and SYNC_INST says"),
        (running_sum()[:-4] + running_sum()[-1:], "no SYNC_INST that ends its SIMD group"),
        (running_sum() * 2, "block 2 comes after the BLOCK_END that ends the program"),
        (block(ONE_STEP, link=(0, 0)), "isn't the last, and can't fetch 0 words"),
        (block(ONE_STEP, FREE + move("VMEM1", "OBUF")), "reads OBUF after the SYNC_INST that frees it"),
        (block(ONE_STEP, move("OBUF", "OBUF")), "can only write a VMEM"),
        (block(ONE_STEP, move("VMEM1", "IBUF")), "has no port to it"),
        (block(ONE_STEP, move("VMEM1", "OBUF") + transfer("ST", "VMEM1", 0, 1)), "stores byte 0 .* race"),
        (block(ONE_STEP + STORE_SUMS, transfer("LD", "VMEM1", 60, 1)), "stores byte 64 .* race"),
        (block(ONE_STEP + "SA_LOOP_CFG 0 0 1; SA_REDUCTION_LOOP 32 0 OUTER IC"), "has no load of OBUF"),
        (block(ONE_STEP + STORE_SUMS, link=(68, 9)), "stores byte 68 .* race with a transfer of INSTR_MEM"),
        (block(ONE_STEP + STORE_SUMS + SHIFTED_RELOAD), "stores byte 68 .* race with a transfer of OBUF"),
        (block("LD_ST LD BUFFER IBUF 14 1"), "reads row 0 of WBUF, which was never written"),
    ],
)
def test_a_wrong_program_is_refused(words, message):
    with pytest.raises(ProgramError, match=message):
        run_words(words, CONFIG, memory_with({0: np.ones(8, "<i4")}, 128))


@pytest.mark.parametrize(
    ("is_hit", "change"),
    [
        (lambda name, *fields: name == "SYNC_INST", lambda word: []),
        (lambda name, *fields: fields[:2] == ("LOW", "IMEM"), lambda word: [word ^ 0x40]),
        (lambda name, *fields: fields[:2] == ("LOW", "IMEM"), lambda word: [word & ~0xFFFF]),
        (lambda name, *fields: fields[:2] == ("LD", "IMEM"), lambda word: [word + 1]),
        (lambda name, *fields: name == "BLOCK_END", lambda word: [word | 1]),
    ],
)
def test_damaged_control_words_fault(is_hit, change):
    feeds = {"input": np.ones((1, 1, 32, 32), "f")}
    lenet = compile_graph(pm.models.lenet(), samples=[feeds])
    image = np.frombuffer(lenet.memory_image(feeds), np.uint8)
    damaged = [new for word in lenet.words for new in (change(word) if is_hit(*isa.decode(word)) else [word])]
    for memory in (None, memory_with({0: image}, image.size)):
        with pytest.raises(ProgramError, match=r"block \d"):
            run_words(damaged, None, memory)


def test_later_blocks_come_from_dram():
    copies = ({"simd": transfer("LD", "VMEM1", at, 1) + transfer("ST", "VMEM1", at + 8, 1)} for at in (0, 8))
    words, memory = program(256, *copies), memory_with({0: np.array([7, 9], "<i4")})
    with pytest.raises(ProgramError, match=r"block 2 reads byte \d+ of DRAM, which was never written"):
        run_words(words, CONFIG, memory)
    memory.write(256, np.array(words, "<u4"))
    run_words(words, CONFIG, memory)
    assert memory.read(16, 2, "<i4").tolist() == [7, 9]


def test_a_host_cannot_change_a_block_that_is_already_fetched():
    words = program(256, *[{"simd": transfer("LD", "VMEM1", 0, 1)}] * 2)
    memory = memory_with({0: np.ones(4, "<i4"), 256: np.array(words, "<u4")})
    machine = Machine(define_genesys(CONFIG).config, memory, 256, len(words) // 2)
    link = machine.run_block().link
    memory.write(link.address + 4, np.array(words[1] + 8, "<u4"))
    with pytest.raises(ProgramError, match="block 2 was changed in DRAM"):
        machine.run_block()


def test_an_unmarked_reduction_restarts_at_every_step():
    loops = "LD_ST LD BUFFER IBUF 14 2; SA_LOOP_CFG 0 7 1; SET_LOOP_STRIDE LOW RD IBUF 7 1\n"
    data, weights = np.array([[1, 2], [3, 4]]), np.array([[5, 6], [7, 8]])
    for marker, expected in (("SA_REDUCTION_LOOP 32 0 INNER IC", data.sum(0)), ("", data[1])):
        memory = memory_with({0: np.concatenate([data, weights[:, ::-1].T]).astype(np.int8)})
        run_words(block(ONE_STEP + STORE_SUMS + loops + marker), CONFIG, memory)
        np.testing.assert_array_equal(memory.read(64, 2, "<i4"), expected @ weights)


@pytest.mark.parametrize("order", ["WBUF_ROWS", "WBUF_COLUMNS"])
def test_an_ordinary_matrix_loads_as_weights_and_stays(order, rng):
    """Of a matrix of 2 by 4, WBUF_ROWS takes the product and WBUF_COLUMNS that with its transpose."""
    vector, matrix = rng.integers(-128, 128, 4, np.int8), rng.integers(-128, 128, (2, 4), np.int8)
    steps = "LD_ST LD BUFFER IBUF 14 2; SET_BASE_ADDR LOW BUFFER WBUF 1 3\n"
    steps += "SA_LOOP_CFG 0 7 1; SET_LOOP_STRIDE LOW RD WBUF 7 1\n"
    if order == "WBUF_ROWS":
        steps += "SET_LOOP_STRIDE LOW RD OBUF 7 1; SET_LOOP_STRIDE LOW WR OBUF 7 1\n"
        expected = vector[:2].astype(int) @ matrix
    else:
        steps += "SET_LOOP_STRIDE LOW RD IBUF 7 1; SA_REDUCTION_LOOP 32 0 INNER IC\n"
        expected = matrix.astype(int) @ vector
    load = "SET_BASE_ADDR LOW BUFFER WBUF 0 4; SA_LOOP_CFG 0 20 1; SET_LOOP_STRIDE LOW LD WBUF 20 4\n"
    store = f"SET_BASE_ADDR LOW BUFFER OBUF 0 64; LD_ST ST BUFFER OBUF 29 {2 * expected.size}"
    words = program(256, {"array": f"{steps}{load}LD_ST LD BUFFER {order} 20 2"}, {"array": steps + store})
    memory = memory_with({0: vector, 4: matrix, 256: np.array(words, "<u4")})
    run_words(words, CONFIG, memory)
    np.testing.assert_array_equal(memory.read(64, expected.size, "<i4"), expected)


def test_transposition_swaps_rows_and_lanes(rng):
    blocks = rng.integers(-(2**31), 2**31, (3, 2, 2), np.int32)
    swap = instruction("TRANSPOSE", [3, 2], ("VMEM2", 0, 2, 1), ("VMEM1", 0, 2, 1))
    memory = memory_with({0: blocks})
    run_words(
        block(simd=transfer("LD", "VMEM1", 0, 6) + swap + transfer("ST", "VMEM2", 64, 6)), CONFIG, memory
    )
    np.testing.assert_array_equal(memory.read(64, 12, "<i4").reshape(3, 2, 2), blocks.swapaxes(1, 2))


def test_four_bit_elements_lie_two_to_a_byte():
    memory = Memory(128)
    memory.write(0, np.array([0x7F, 0x18], np.uint8))
    run_words(
        block(simd=transfer("LD", "VMEM1", 0, 2, 4) + transfer("ST", "VMEM1", 64, 2, 8)), CONFIG, memory
    )
    assert memory.read(64, 4, np.int8).tolist() == [-1, 7, -8, 1]
