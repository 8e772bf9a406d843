"""Configs, steps, output formats and reports, as users meet them."""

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
    DEFAULT_CONFIG,
    GENESYS_CFG,
    Memory,
    compile_graph,
    define_genesys,
    hoist,
    initialize_program,
    isa,
    load_config,
    pad_operands,
    run_words,
    tile,
)

NARROW = {"SIMD": "FXP16", "SYSTOLIC_ARRAY": {"inp_weight": "FXP4", "bias_out": "FXP16"}}


def array_of(lanes, **changes):
    return {**DEFAULT_CONFIG, "ARRAY_N": lanes, "ARRAY_M": lanes, **changes}


def convolution(image=(1, 40, 20, 20), filters=(50, 40, 3, 3), **options):
    rng = np.random.default_rng(1)
    with pm.Node(name="net") as graph:
        sums, w = pm.temp("sums"), pm.state("w", rng.normal(size=filters).astype("f"), filters)
        pm.conv(pm.input("x", image), w, sums, name="first", **({"pad": 1} | options))
        pm.relu(sums, pm.output("y"))
    return graph


def product(*shapes):
    with pm.Node(name="product") as graph:
        pm.matmul(pm.input("a", shapes[0]), pm.input("b", shapes[1]), pm.output("y"))
    return graph


def compiled(graph, hag, *steps):
    program = initialize_program(graph, hag)
    for step in steps:
        program.add_compilation_step(step.__name__, step, preproc=step is pad_operands)
    program.compile()
    return program


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ARRAY_N": 16}, "ARRAY_N is 16, but it must equal ARRAY_M"),
        ({"ACC_WIDTH": 16}, "4 x DATA_WIDTH"),
        ({"SIMD_CHANNEL_BW": 256}, "must equal PARAM_BUF_CHANNEL_BW"),
        ({"IBUF_DEPTH": "4096"}, "IBUF_DEPTH must be a positive whole number"),
        ({"OBUF_DEPTH": 0}, "OBUF_DEPTH must be a positive whole number"),
        ({"vmem_depth": 9}, "did you mean 'VMEM_DEPTH'"),
        ({"VMEM_DEPTH": 1, "OBUF_DEPTH": 4, "WBUF_DEPTH": 2}, "the layer 'first' takes 2 rows of WBUF"),
        ({"DRAM_DEPTH": 100}, "raise DRAM_DEPTH"),
        ({"INSTR_DEPTH": 50}, "INSTR_DEPTH is 50"),
    ],
)
def test_a_broken_rule_is_named(changes, message):
    with pytest.raises(pm.ConfigError, match=message):
        compile_graph(convolution(), {**DEFAULT_CONFIG, **changes})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(
        json.dumps(array_of(8.0, NOTE="é"), indent="\t", ensure_ascii=False), encoding, newline="\r\n"
    )
    assert define_genesys(load_config(path)).get_subgraph_node("pe_array").dimensions == (8, 8)


def test_the_architecture_has_the_values_at_the_call():
    settings = genesys.update_genesys_cfg_from_dtypes(dict(GENESYS_CFG), NARROW)
    hag = define_genesys(settings)
    settings["VMEM_DEPTH"] = 1
    assert hag.get_subgraph_node("VMEM1").size_bytes == 2048 * 16 * 32 // 8
    assert hag.get_subgraph_node("systolic_array").get_subgraph_node("WBUF").banks == 1024
    assert hag.route("DRAM", "IBUF", "pe_array", "SIMD") == ["DRAM", "IBUF", "pe_array", "OBUF", "SIMD"]
    assert genesys.generate_genesys(genesys.parse_cfg()).get_subgraph_node("OBUF").size_bytes == 128 * 1024
    with pytest.raises(KeyError, match="did you mean 'VMEM"):
        hag.get_subgraph_node("VMEM")


def test_operand_types_follow_the_step(rng):
    with pm.Node(name="sum") as graph:
        pm.elem_add(pm.input("a", (1, 40, 3, 3)), pm.input("b", (1, 40, 3, 3)), pm.output("y"))
    hag = define_genesys(genesys.update_genesys_cfg_from_dtypes(dict(GENESYS_CFG), NARROW))
    feeds = {name: rng.integers(-7, 8, (1, 40, 3, 3)).astype("f") for name in "ab"}
    program = initialize_program(graph, hag, samples=[feeds])
    program.add_compilation_step("types", genesys.update_operand_dtypes, stage_kwargs={"dtype_map": NARROW})
    program.compile()
    (layer,) = program.emit("json_no_ops")["program"]
    assert [(each["name"], each["dtype"]) for each in layer["inputs"]] == [("op1", "FXP16"), ("op2", "FXP16")]
    np.testing.assert_allclose(program.simulate(feeds).outputs["y"], feeds["a"] + feeds["b"], atol=0.4)


def test_hoisting_removes_transfers():
    graph, hag = convolution((1, 512, 20, 20), (512, 512, 3, 3)), define_genesys()
    plain, hoisted = (compiled(graph, hag, pad_operands, tile, *more).simulate() for more in ([], [hoist]))
    assert hoisted.layers[0].transfers < plain.layers[0].transfers
    assert hoisted.dram_bytes < 0.8 * plain.dram_bytes and hoisted.cycles <= plain.cycles


def test_a_step_of_the_users_own_chooses_tiles(rng):
    graph, seen = convolution(), []
    feeds = {"x": rng.normal(size=(1, 40, 20, 20)).astype("f")}

    def three_rows(program, node, cdlt, log):
        log.append((node.name, cdlt.op_name))
        cdlt.tile |= {loop: 3 for loop, name in cdlt.names.items() if name == "OH"}
        cdlt.tile |= {loop: 1 for loop, name in cdlt.names.items() if name in ("KH", "IC")}
        return cdlt

    before = graph.func_hash()
    program = initialize_program(graph, define_genesys(GENESYS_CFG), samples=[feeds])
    program.add_compilation_step("tile", tile)
    program.add_compilation_step("rows", three_rows, dependencies=["tile"], stage_kwargs={"log": seen})
    program.compile()
    assert seen == [("first", "conv_relu")] and graph.func_hash() == before
    assert program.emit("json")["program"][0]["tile_splits"]["OH"] == 7
    usual = compile_graph(graph, samples=[feeds])
    np.testing.assert_array_equal(program.simulate(feeds).outputs["y"], usual.simulate(feeds).outputs["y"])


@pytest.mark.parametrize(
    ("lengths", "message"),
    [({"OH": 2}, None), ({"OH": 2, "KH": 2}, "KH .* has 3 steps"), ({"OH": 20}, "takes 800 rows of VMEM")],
)
def test_a_tiler_of_the_users_own_is_checked(lengths, message):
    def cut(program, node, cdlt):
        cdlt.tile = {loop: lengths[name] for loop, name in cdlt.names.items() if name in lengths}
        return cdlt

    if message is None:
        assert len(compiled(convolution(), None, cut).simulate().layers[0].timeline()["compute"]) == 10
    else:
        with pytest.raises(pm.PmlangError, match=message):
            compiled(convolution(), None, cut)


def test_mistakes_with_steps():
    program = initialize_program(convolution(), define_genesys())
    with pytest.raises(TypeError, match="must be a function"):
        program.add_compilation_step("tile", "tile")
    with pytest.raises(pm.GraphError, match="depends on 'tile'"):
        program.add_compilation_step("hoist", hoist, dependencies=["tile"])
    with pytest.raises(pm.GraphError, match=r"call compile\(\) first"):
        program.emit("json")
    program.add_compilation_step("forgetful", lambda program, node, cdlt: None)
    with pytest.raises(pm.GraphError, match="'forgetful' must return its codelet"):
        program.compile()


def test_the_formats_agree(tmp_path):
    program = genesys.compile(convolution(stride=2), define_genesys(), tmp_path)
    words = [int(line) for line in program.emit("decimal").split()]
    assert words == [int(line, 2) for line in program.emit("binary").split()] == program.words
    assert isa.listing(words) == program.emit("string_final")
    assert sum(block.cycles for block in run_words(words)) == program.simulate().cycles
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


def test_the_report_adds_up():
    report = json.loads(json.dumps(compile_graph(convolution()).simulate().report(timeline=True)))
    (layer,) = report["layers"]
    assert layer["lower_bound"] == -(-50 * 40 * 9 * 400 // 1024) <= layer["array_steps"] < report["cycles"]
    assert layer["timeline"]["store"][-1][1] == report["cycles"]
    assert (
        sum(end - start for start, end in layer["timeline"]["compute"]) == layer["cycles"] - layer["stalls"]
    )
    assert report["input_bytes"] == 22 * 22 * 64


@pytest.mark.parametrize(
    ("graph", "macs"),
    [
        (lambda: product((1, 12, 256, 64), (1, 12, 64, 256)), 12 * 256 * 64 * 256),
        (lambda: convolution((1, 32, 8, 8), (32, 1, 3, 3), groups=32), 32 * 64 * 9),
        (lambda: convolution((1, 1, 32, 64, 64), (8, 1, 3, 3, 3)), 8 * 32 * 64 * 64 * 27),
    ],
)
def test_multiplies_count_batches_groups_and_depth(graph, macs):
    assert compile_graph(graph()).simulate().macs == macs


def test_edge_tiles_idle_and_traffic_is_in_bytes():
    ones = {"a": np.ones((7, 5), "f"), "b": np.ones((5, 3), "f")}
    small = compile_graph(product((7, 5), (5, 3)), array_of(4), samples=[ones]).simulate(ones)
    np.testing.assert_allclose(small.outputs["y"], np.full((7, 3), 5), rtol=1e-4)
    assert small.macs == 105 < 16 * small.layers[0].array_steps
    square = compile_graph(product((64, 64), (64, 64)), array_of(8)).simulate()
    assert square.read_bytes >= 2 * 64 * 64 and square.written_bytes == 4 * 64 * 64


def test_the_hash_seed_changes_nothing():
    code = f"""import runpy, pmlang.backends.genesys as g
program = g.compile_graph(runpy.run_path({__file__!r})["convolution"]())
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
