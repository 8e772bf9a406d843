"""Configs, and the architectures that they give."""

import json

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
