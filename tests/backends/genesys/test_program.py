"""What a program emits, and the feeds that it takes."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends import genesys
from pmlang.backends.genesys import (
    GENESYS_CFG,
    Memory,
    compile_graph,
    define_genesys,
    hoist,
    isa,
    pad_operands,
    run_words,
    tile,
)
from tests.backends.genesys import graphs
from tests.backends.genesys.graphs import compiled, convolution


def test_the_formats_agree(tmp_path):
    program = genesys.compile(convolution(stride=2), define_genesys(), tmp_path)
    words = [int(line) for line in program.emit("decimal").split()]
    assert words == [int(line, 2) for line in program.emit("binary").split()] == program.words
    assert isa.listing(words) == program.emit("string_final")
    run = program.simulate()
    assert sum(block.cycles for block in run_words(words)) == run.cycles - run.host_cycles
    (layer,) = json.loads((tmp_path / "net.json").read_text())["program"]
    assert layer["iterable_dimensions"] == {"OC": 64, "N": 1, "IC": 64, "KH": 3, "KW": 3, "OH": 10, "OW": 10}
    assert layer["operation_parameters"] == {"stride": 2}
    assert layer["inputs"][0]["shape_symbols"] == {"N": 1, "IH": 21, "IW": 21, "IC": 64}
    assert [each["data_path"][1] for each in layer["inputs"]] == ["IBUF", "WBUF", "BBUF"]
    assert "MVMUL" in program.emit("operations_idx")
    with pytest.raises(ValueError, match="'json' or 'text'"):
        genesys.compile(convolution(), define_genesys(), tmp_path, output_type="xml")


def test_the_image_alone_runs_to_the_same_result(rng):
    feeds = {"x": rng.normal(size=(1, 40, 20, 20)).astype("f")}
    program = compile_graph(convolution(), samples=[feeds])
    image, entries = program.memory_image(feeds), program.address_map()
    assert all(a["address"] + a["bytes"] <= b["address"] for a, b in itertools.pairwise(entries))
    memory = Memory(len(image))
    memory.write(0, np.frombuffer(image, np.uint8))
    run_words(memory.read(entries[-1]["address"], entries[-1]["bytes"] // 4, "<u4").tolist(), None, memory)
    out = entries[-2]
    stored = np.ndarray(out["shape"], "<i4", memory.bytes, out["origin"], out["strides"])
    got = np.moveaxis(stored[:, 0], -1, out["lane_axis"]) * out["scale"]
    np.testing.assert_allclose(got, program.simulate(feeds).outputs["y"], rtol=1e-6)


def test_without_samples_there_is_timing_but_no_value(rng):
    feeds = {"x": rng.normal(size=(1, 40, 20, 20)).astype("f")}
    program = compile_graph(convolution())
    assert program.words == compile_graph(convolution(), samples=[feeds]).words
    with pytest.raises(pm.FeedError, match="supply calibration samples"):
        program.simulate(feeds)
    with pytest.raises(pm.FeedError, match="pass feeds"):
        program.simulate().outputs["y"]


def test_fed_weights_replace_the_graphs_own(rng):
    feeds = {"x": rng.normal(size=(1, 40, 20, 20)).astype("f")}
    graph = convolution()
    program = compile_graph(graph, samples=[feeds])
    first = program.simulate(feeds).outputs["y"]
    doubled = program.simulate(feeds, w=2 * graph.nodes["w"].init_value).outputs["y"]
    np.testing.assert_allclose(doubled, 2 * first, rtol=1e-5)
    np.testing.assert_array_equal(program.simulate(feeds).outputs["y"], first)


def test_the_hash_seed_changes_nothing():
    code = f"""import runpy, pmlang.backends.genesys as g
program = g.compile_graph(runpy.run_path({graphs.__file__!r})["convolution"]())
print(program.words, program.emit("json"), program.address_map())"""
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(outputs) == 1


def test_published_configs_and_graphs(shared_data):
    folder = shared_data / "genesys"
    for path in sorted((folder / "configs").iterdir()):
        assert compile_graph(convolution(), path).simulate().cycles > 0
    for path in sorted((folder / "emitted_2021").glob("resnet18_*/json.json")):
        if (source := folder / "srdfg" / f"{path.parent.name}.srdfg").exists():
            (ours,) = compiled(pm.pb_load(source), GENESYS_CFG, pad_operands, tile, hoist).emit("json")[
                "program"
            ]
            (theirs,) = json.loads(path.read_text())["program"]
            assert ours["operation"] == theirs["operation"] and ours.keys() >= theirs.keys()
            for key in ("inputs", "outputs"):
                assert len(ours[key]) == len(theirs[key])
                assert all(a.keys() >= b.keys() for a, b in zip(ours[key], theirs[key]))
