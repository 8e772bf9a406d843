"""What the timing model charges for. The tests in rtl hold its cycles to the hardware's."""

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.genesys import compile_graph, run_words
from tests.backends.genesys.graphs import array_of, convolution
from tests.backends.genesys.words import block, instruction, transfer


def timing(simd, **changes):
    return run_words(block(simd=simd), array_of(8, **changes))[0]


@pytest.mark.parametrize("changes", [{"PARAM_BUF_CHANNEL_BW": 64}, {"DRAM_BW": 24}])
def test_all_ports_share_the_bandwidth(changes):
    program = compile_graph(convolution(filters=(64, 40, 1, 1), pad=0), array_of(32, **changes))
    blocks = run_words(program.words, program.hag)
    moved = sum(block.read_bytes + block.written_bytes for block in blocks)
    assert 1 <= sum(block.cycles for block in blocks) * program.config.dram_bits / (8 * moved) < 1.3


def test_the_fetch_and_each_run_of_loads_pay_the_latency_once():
    loads = transfer("LD", "VMEM1", 0, 2, loops=[(50, 128)]) + transfer("LD", "VMEM2", 0, 100)
    slow, slower = (
        timing(loads + transfer("ST", "VMEM1", 0, 100), DRAM_LATENCY=n).cycles for n in (100, 400)
    )
    assert slower - slow == 2 * 300


@pytest.mark.parametrize(("address", "words"), [(0, 1), (32, 1), (48, 2)])
def test_a_request_moves_whole_bus_words(address, words):
    assert timing(transfer("ST", "VMEM1", address, 1, loops=[(10, 128)])).written_bytes == 10 * words * 64


@pytest.mark.parametrize(
    ("mnemonic", "sources", "cycles_a_point"),
    [
        ("ADD", [("VMEM1", 100, 1), ("VMEM2", 0, 1)], 1),
        ("ADD", [("VMEM1", 100, 1), ("VMEM1", 200, 1)], 2),
        ("MUL", [("VMEM1", 100, 1), ("VMEM1", 100, 1)], 1),
        ("MUL", [("VMEM1", 100, 1), ("VMEM1", 200, 0)], 1),
        ("MACC", [("VMEM1", 100, 1), ("VMEM1", 200, 1)], 3),
    ],
)
def test_a_memory_gives_one_row_a_cycle(mnemonic, sources, cycles_a_point):
    short, long = (timing(instruction(mnemonic, [n], ("VMEM1", 0, 1), *sources)).cycles for n in (50, 100))
    assert long - short == 50 * cycles_a_point


def test_the_lanes_work_beside_the_array():
    array = "SA_LOOP_CFG 0 0 19; SA_LOOP_CFG 0 7 499; LD_ST LD BUFFER IBUF 14 1; LD_ST LD BUFFER WBUF 20 8"
    simd = instruction("RELU", [450], ("VMEM1", 0, 1), ("OBUF", 0, 0))
    alone, both = (run_words(block(array, text), array_of(8))[0].cycles for text in ("", simd))
    assert 20 * 500 < alone < both < alone + 500


def test_four_bit_weights_take_half_the_traffic():
    with pm.Node(name="product") as graph:
        x, w = (
            pm.input("x", (1, 1024), dtype="int8"),
            pm.state("w", np.ones((1024, 512), np.int8), (1024, 512)),
        )
        i, k, j = pm.indices(1, 1024, 512)
        pm.output("y", (1, 512))[i, j] = pm.sum([k], pm.cast("int16", x[i, k]) * pm.cast("int16", w[k, j]))
    narrow = compile_graph(graph, array_of(32, DATA_WIDTH=4)).simulate()
    assert 1 <= sum(layer.read_bytes for layer in narrow.layers) / (1024 * 512 / 2) < 1.05
