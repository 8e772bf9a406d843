"""The simulator against the GeneSys project's own vectors, programs and figures."""

import json
import re

import numpy as np
import pytest

from pmlang.backends.genesys import Memory, isa, load_config, run_words

VECTORS = [
    "add_16x16",
    "conv1x1_16x16",
    "conv1x1_relu_16x16",
    "conv3x3_8x8",
    "gemm_16x16",
    "gemm_8x8",
    "gemm_tanh_4x4",
]


@pytest.fixture
def data(shared_data):
    return shared_data / "genesys"


def numbers(path):
    return [int(each) for each in re.findall(r"^\s*(-?\d+)\s*$", path.read_text(), re.MULTILINE)]


def as_words(path):
    return np.array(numbers(path)).astype("<i4")


@pytest.mark.parametrize("name", VECTORS)
def test_vectors_bit_for_bit(data, name):
    folder, facts = data / "vectors" / name, json.loads((data / "vectors/manifest.json").read_text())[name]
    config = dict.fromkeys(["IBUF_DEPTH", "WBUF_DEPTH", "OBUF_DEPTH", "BBUF_DEPTH"], 16384)
    config |= {"ARRAY_N": facts["array"], "ARRAY_M": facts["array"]}
    config["PARAM_BUF_CHANNEL_BW"] = 8 * facts["bus_bytes"]
    memory, results = Memory(1 << 23), Memory(1 << 23)
    for file, address in facts["load_at_byte"].items():
        memory.write(address, as_words(folder / file))
    words = numbers(folder / "decimal.txt")
    end = next(at for at, word in enumerate(words) if isa.decode(word)[0] == "BLOCK_END")

    (timing,) = run_words(words[: end + 1], config, memory, results)

    got = results.read(facts["expected_at_byte"], facts["expected_words"], "<i4")
    np.testing.assert_array_equal(got, as_words(folder / "expected.txt"))
    assert timing.array_steps == facts["array_steps"]


def test_listings_and_words_agree(data):
    for folder in sorted((data / "layers_16x16").iterdir()):
        words = numbers(folder / "decimal.txt")
        lines = [line.strip() for line in (folder / "string_final.txt").read_text().splitlines()]
        published = [re.sub(r"ER, N$", "ER, IC", line) for line in lines if line]
        assert isa.listing(words).splitlines() == published
        assert [isa.encode(*isa.decode(word)) for word in words] == words


def test_four_ports_without_latency_come_near_the_published_figures(data):
    checked = 0
    for key, run in json.loads((data / "baseline.json").read_text())["compiler_2023"].items():
        config, name = key.split("/")
        size = config.removeprefix("benchmark_")
        for folder in (data / f"layers_{size}" / name, data / "networks" / f"{name}_{size}"):
            if folder.is_dir():
                design = load_config(data / "configs" / f"{config}.json") | {
                    "DRAM_BW": 2048,
                    "DRAM_LATENCY": 0,
                }
                timings = run_words(numbers(folder / "decimal.txt"), design)
                got = [
                    [block.cycles, block.read_bytes + block.written_bytes, block.array_steps]
                    for block in timings
                ]
                published = np.array([list(layer["reference_model"].values()) for layer in run["layers"]])
                np.testing.assert_allclose(
                    np.sum(got, 0), published.sum(0), rtol=0.015, atol=200, err_msg=key
                )
                assert [steps for _, _, steps in got] == published[:, 2].tolist()
                checked += 1
    assert checked == 16


def run_layer(data, name, memory):
    words, results = numbers(data / "layers_16x16" / name / "decimal.txt"), Memory(1 << 24)
    run_words(words, data / "configs/benchmark_16x16.json", memory, results)
    return results.bytes[results.written].view("<i4")


def test_the_published_max_pool_is_right_and_the_relu_is_not(data, rng):
    values = rng.integers(-1000, 1000, (114, 114, 64)).astype("<i4")
    memory = Memory(1 << 24)
    memory.write(0, values)
    windows = np.lib.stride_tricks.sliding_window_view(values, (3, 3), (0, 1))[::2, ::2]
    np.testing.assert_array_equal(run_layer(data, "maxpool", memory), windows.max((3, 4)).ravel())
    with pytest.raises(isa.ProgramError, match="block 1 reads row 88 of VMEM2, which was never written"):
        run_layer(data, "relu", memory)
