"""Configs, and the architectures that they give."""

import json
from dataclasses import replace

import pytest

import pmlang as pm
from pmlang.backends import genesys
from pmlang.backends.genesys import (
    DEFAULT_CONFIG,
    GENESYS_CFG,
    compile_graph,
    define_genesys,
    load_config,
)
from tests.backends.genesys.graphs import NARROW, array_of, convolution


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
        ({"DATAFLOW": "output stationary"}, "has no key 'DATAFLOW'"),
        ({"DRAM_LATENCY": -1}, "DRAM_LATENCY must be a whole number from 0 up"),
        ({"CLOCK_MHZ": 0}, "CLOCK_MHZ must be a positive number"),
        ({"INSTR_BANKS": 2}, "has one bank"),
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
        json.dumps(array_of(8.0, DATAGEN="é"), indent="\t", ensure_ascii=False), encoding, newline="\r\n"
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


def test_the_system_has_defaults_in_both_schemas():
    config = define_genesys(array_of(8, PARAM_BUF_CHANNEL_BW=128, CLOCK_MHZ=312.5)).config
    assert (config.dram_bits, config.dram_latency, config.clock_mhz) == (128, 100, 312.5)
    assert (config.host_ops_per_cycle, config.host_latency) == (8, 1000)
    older = define_genesys(genesys.parse_cfg() | {"DRAM_BW": 256}).config
    assert (older.dram_rate, older.dram_latency) == (0.5, 1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda graph: graph.edges["DRAM", "IBUF"].update(bandwidth=8),
        lambda graph: graph.remove_edge("DRAM", "IBUF"),
        lambda graph: graph.add_edge("SIMD", "IBUF"),
    ],
)
def test_an_edited_link_is_refused(edit):
    hag = define_genesys()
    program = genesys.initialize_program(convolution(), hag)
    edit(hag.graph)
    for use in (program.compile, lambda: compile_graph(convolution(), hag)):
        with pytest.raises(pm.ConfigError, match=r"was edited, and its link from \w+ to IBUF"):
            use()


def test_a_memory_that_is_edited_in_the_graph_decides_the_figures():
    def figures(design):
        run = compile_graph(convolution(), design).simulate()
        return run.cycles, run.energy_pj, run.area_mm2

    hag = define_genesys()
    before, node = figures(hag), hag.graph.nodes["IBUF"]
    node["part"] = replace(node["part"], depth=64)
    assert figures(hag) == figures(genesys.DEFAULT_CONFIG | {"IBUF_DEPTH": 64}) != before
    node["part"] = replace(node["part"], banks=3)
    with pytest.raises(pm.ConfigError, match="its part IBUF doesn't agree"):
        figures(hag)


def test_the_published_configs_load(shared_data):
    for path in (shared_data / "genesys/configs").glob("benchmark_*x*.json"):
        assert define_genesys(path).config.lanes == int(path.stem.rpartition("x")[2])
