"""The generated hardware against the simulator's values and the timing model's cycles.

Each shape of hardware takes a build, so the quick tests share one and vary only its DRAM.
"""

import json

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.genesys import Memory, ProgramError, Rtl, compile_graph, define_genesys, isa, run_words
from pmlang.backends.genesys.rtl import verilator
from pmlang.backends.genesys.rtl.verilator import HardwareMachine
from pmlang.backends.genesys.simulator.blocks import block_length
from tests.backends.genesys.graphs import array_of, convolution, product
from tests.backends.genesys.rtl import random_words
from tests.backends.genesys.test_loops import feeds_for, recurrent
from tests.backends.genesys.test_published_programs import VECTORS, as_words, numbers
from tests.backends.genesys.test_transformers import attention, decoder
from tests.backends.genesys.words import block, instruction, memory_with, program, transfer

slow = pytest.mark.slow
SMALL = array_of(4, WBUF_DEPTH=2048)
SHALLOW = {"IBUF_DEPTH": 300, "WBUF_DEPTH": 100, "OBUF_DEPTH": 90, "BBUF_DEPTH": 12, "VMEM_DEPTH": 150}
DEEP = {n: array_of(n, IBUF_DEPTH=16384, WBUF_DEPTH=16384, OBUF_DEPTH=8192) for n in (8, 16)}
DESIGNS = [
    pytest.param(SMALL, id="4x4"),
    pytest.param(array_of(6, PARAM_BUF_CHANNEL_BW=256, **SHALLOW), id="6x6", marks=slow),
    pytest.param(array_of(8, PARAM_BUF_CHANNEL_BW=32, **SHALLOW), id="8x8-narrow-bus", marks=slow),
    pytest.param(array_of(8, PARAM_BUF_CHANNEL_BW=128, DATA_WIDTH=4), id="8x8-4-bit", marks=slow),
    pytest.param(DEEP[16], id="16x16", marks=slow),
    pytest.param(array_of(32), id="32x32", marks=slow),
]


def with_random_dram(design, rng):
    bus = design["PARAM_BUF_CHANNEL_BW"]
    bandwidth = rng.choice([bus, bus, bus // 2, rng.integers(bus // 8, bus)])
    return design | {"DRAM_BW": int(bandwidth), "DRAM_LATENCY": int(rng.choice([0, 7, 40, 100, 120]))}


def run_on_hardware(words, address, design, memory, options=None, blocks=None):
    memory.write(address, np.array(words, "<u4"))
    config = define_genesys(design).config
    with HardwareMachine(config, memory, address, block_length(words), options or Rtl()) as machine:
        while machine.link and machine.blocks_run != blocks:
            machine.run_block()
    return machine.timings


def assert_agreement(compiled, feeds, stalls=0.0, tolerance=0.03):
    model, hardware = compiled.simulate(feeds), compiled.simulate(feeds, rtl=Rtl(stalls=stalls))
    for name, expected in model.outputs.items():
        np.testing.assert_array_equal(hardware.outputs[name], expected, name)
    assert hardware.dram_bytes == model.dram_bytes
    if not stalls:
        predicted, counted = (np.array([layer.cycles for layer in run.layers]) for run in (model, hardware))
        np.testing.assert_allclose(predicted[counted > 10_000], counted[counted > 10_000], rtol=0.05)
        np.testing.assert_allclose(predicted.sum(), counted.sum(), rtol=tolerance, atol=40)
    return hardware


def calibrated(graph, design, rng):
    inputs = (node for node in graph.nodes.values() if isinstance(node, pm.input))
    feeds = {node.name: rng.normal(size=node.shape).astype("f") for node in inputs}
    return compile_graph(graph, design, samples=[feeds]), feeds


@pytest.mark.parametrize("design", DESIGNS)
def test_random_words_with_random_stalls(design, rng):
    for seed in range(25):
        varied, data = with_random_dram(design, rng), random_words.random_memory(rng)
        words = random_words.random_words(rng, define_genesys(varied).config)
        expected, got = (memory_with({0: data}, data.size) for _ in range(2))
        expected.write(random_words.WORDS, np.array(words, "<u4"))
        run_words(words, varied, expected)
        run_on_hardware(
            words, random_words.WORDS, varied, got, Rtl(stalls=rng.choice([0, 0.2, 0.7]), seed=seed)
        )
        np.testing.assert_array_equal(got.bytes, expected.bytes, f"program {seed}")


def random_layer(rng, scale):
    def size(most):
        return int(rng.integers(1, most + 1))

    if rng.random() < 0.4:
        terms = size(20 * scale)
        return product((size(60), terms), (terms, size(10 * scale)))
    channels, kernel, is_depthwise = size(5 * scale), size(3), rng.random() < 0.3
    filters = (channels, 1) if is_depthwise else (size(5 * scale), channels)
    options = {"stride": size(2), "pad": size(2) - 1, "groups": channels if is_depthwise else 1}
    return convolution((size(2), channels, 2 + size(14), 2 + size(14)), (*filters, kernel, kernel), **options)


@pytest.mark.parametrize("design", [design for design in DESIGNS if "DATA_WIDTH" not in design.values[0]])
def test_random_layers(design, rng):
    for stalls in (0, 0, 0.3) * 4:
        graph = random_layer(rng, design["ARRAY_M"])
        # In a short layer, whether one store gets ahead of one load can be worth several percent.
        assert_agreement(*calibrated(graph, with_random_dram(design, rng), rng), stalls, tolerance=0.08)


@pytest.mark.parametrize(
    ("name", "sizes", "design"),
    [
        ("lenet", {}, SMALL),
        ("transformer", {"tokens": 9, "width": 16}, SMALL),
        ("transformer", {"tokens": 12, "width": 24, "layers": 1}, SMALL | {"DRAM_BW": 40}),
        pytest.param("resnet18", {}, array_of(32), marks=slow),
        pytest.param("mobilenet_v2", {}, array_of(32, DRAM_BW=300, DRAM_LATENCY=60), marks=slow),
    ],
)
def test_networks(name, sizes, design, rng):
    compiled, feeds = calibrated(pm.models.BUILT_IN[name](**sizes), design, rng)
    assert_agreement(compiled, feeds)


@slow
def test_trained_distilbert():
    pytest.importorskip("transformers")
    from benchmarks.genesys_models import TRAINED

    graph, samples, feeds = TRAINED["distilbert"]()
    assert_agreement(compile_graph(graph, samples=samples), feeds[0])


@pytest.mark.parametrize(
    "name", [name if "4x4" in name else pytest.param(name, marks=slow) for name in VECTORS]
)
def test_the_published_vectors(shared_data, name):
    folder = shared_data / "genesys/vectors"
    facts, files = json.loads((folder / "manifest.json").read_text())[name], folder / name
    memory, words = Memory(1 << 24), numbers(files / "decimal.txt")
    for file, address in facts["load_at_byte"].items():
        memory.write(address, as_words(files / file))
    words, results = words[: block_length(words)], facts["expected_at_byte"]
    if facts["output_overlaps"]:  # their hardware has a memory for each port, and this has one for all
        high_half = isa.encode("SET_BASE_ADDR", "HIGH", "BUFFER", "OBUF", 0, 0)
        words, results = [word + 0x80 * (word == high_half) for word in words], results + 0x800000
    design = DEEP.get(facts["array"], SMALL)
    run_on_hardware(words, 0xF00000, design, memory, blocks=1)
    np.testing.assert_array_equal(
        memory.read(results, facts["expected_words"], "<i4"), as_words(files / "expected.txt")
    )


@pytest.mark.parametrize("tolerance", [0.25, 0.008])
def test_a_decode_step_with_narrow_and_wide_activations(tolerance, rng):
    graph = decoder(rng, context=12, tokens=2)
    feeds = {name: rng.normal(size=graph.nodes[name].shape).astype("f") for name in ("x", "keys", "values")}
    feeds["length"] = np.array(6)
    run = assert_agreement(compile_graph(graph, SMALL, samples=[feeds], tolerance=tolerance), feeds)
    assert bool(run.widened) == (tolerance < 0.1)


def test_two_layers_share_a_block(rng):
    graph, feeds = attention(rng, 43, 64)
    run = assert_agreement(compile_graph(graph, SMALL, samples=[feeds]), feeds)
    assert any(layer.beside for layer in run.layers)


def test_every_trip_of_a_loop_runs():
    graph = recurrent("lstm", 4, units=6)
    feeds = feeds_for(graph)
    assert assert_agreement(compile_graph(graph, SMALL, samples=[feeds]), feeds).layers[-1].trip == 3


def test_weights_stay_for_a_later_block(rng):
    steps = "LD_ST LD BUFFER IBUF 14 1; SET_BASE_ADDR LOW BUFFER OBUF 0 2048; LD_ST ST BUFFER OBUF 29 4\n"
    loads = [f"SET_BASE_ADDR LOW BUFFER WBUF 0 {64 + row}; LD_ST LD BUFFER WBUF 20 16\n" for row in (0, 16)]
    firsts = [f"SET_BASE_ADDR LOW BUFFER WBUF 1 {row}\n" for row in (0, 16)]
    words = program(1024, *({"array": steps + text} for text in (loads[0], firsts[1] + loads[1], firsts[0])))
    data = rng.integers(-128, 128, 1024, np.int8)
    first, last = memory_with({0: data}), memory_with({0: data})
    run_on_hardware(words, 1024, SMALL, first, blocks=1)
    run_on_hardware(words, 1024, SMALL, last)
    assert first.read(2048, 4, "<i4").tolist() == last.read(2048, 4, "<i4").tolist() != [0] * 4


def test_without_feeds_it_counts_the_same_cycles(rng):
    compiled, feeds = calibrated(pm.models.lenet(), SMALL, rng)
    report = compiled.simulate(rtl=True).report(timeline=True)
    assert report["cycles"] == compiled.simulate(feeds, rtl=True).cycles
    assert report["cycles"] < compiled.simulate(rtl=Rtl(stalls=0.5)).cycles
    for layer in report["layers"]:
        computing = sum(end - start for start, end in layer["timeline"]["compute"])
        assert layer["array_steps"] < computing == layer["cycles"] - layer["stalls"]


def test_an_overflow_is_noticed():
    with pm.Node(name="squares") as graph:
        x = pm.input("x", (4,), dtype="int32")
        (i,) = pm.indices(4)
        pm.output("y", (4,))[i] = x[i] * x[i]
    with pytest.raises(ProgramError, match="overflows the 32-bit lanes"):
        compile_graph(graph, SMALL).simulate(x=np.full(4, 2**20, np.int32), rtl=True)


@pytest.mark.parametrize(
    "simd",
    [
        transfer("LD", "VMEM1", 5000, 1),
        transfer("ST", "VMEM1", 4090, 1),
        instruction("DIV", [1], ("VMEM1", 0, 0), 1, 1),
    ],
)
def test_a_fault_names_its_block(simd):
    words = program(0, {"simd": transfer("LD", "VMEM1", 0, 1)}, {"simd": simd})
    with pytest.raises(ProgramError, match="block 2 faults in cycle"):
        run_on_hardware(words, 0, SMALL, Memory(4096))


def test_a_hang_names_its_block(monkeypatch):
    monkeypatch.setattr(verilator, "read_window", lambda config: 0)
    with pytest.raises(ProgramError, match="block 1 hangs the hardware"):
        run_on_hardware(block(simd=transfer("LD", "VMEM1", 0, 1)), 0, SMALL, Memory(4096))


@slow
def test_a_waveform_has_the_units_signals(tmp_path):
    compile_graph(product((3, 4), (4, 5)), SMALL).simulate(rtl=Rtl(waveform=tmp_path / "run.vcd"))
    waveform = (tmp_path / "run.vcd").read_text()
    assert (
        "$scope module step_sequencer" in waveform and "m_axi_araddr" in waveform and "\n#400\n" in waveform
    )
