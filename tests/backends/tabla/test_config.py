import pytest

import pmlang as pm
from pmlang.backends import tabla


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"NUM_PU": 4}', "did you mean 'NUM_PUS'"),
        ('{"ARRAY_N": 4}', "its keys are NUM_PUS"),
        ('{"NUM_PUS": 0}', "positive whole number"),
        ('{"UNIT_BUS_LATENCY": -1}', "from 0 up"),
        ('{"NUM_PUS": 4, "NUM_PUS": 2}', "given twice"),
        ('{"NUM_PUS": 1000}', "the limit is 4,096"),
        ('{"NUM_PUS": 4,}', "isn't valid JSON"),
    ],
)
def test_bad_configs(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(pm.ConfigError, match=message):
        tabla.load_config(tmp_path / "config.json")


def test_the_architecture_graph_follows_a_config_file(tmp_path):
    (tmp_path / "config.json").write_text('{"NUM_PUS": 2.0,\r\n"PES_PER_PU": 4}', encoding="utf-8-sig")
    machine = tabla.define_tabla(tmp_path / "config.json")
    assert machine.route("pe3.alu", "pe0.alu") == ["pe3.alu", "pe0.alu"]
    assert machine.route("pe0.model", "pe5.alu") == ["pe0.model", "pe0.alu", "global_bus", "pe5.alu"]
    assert len(machine.get_subgraph_node("pu1").parts) == 5
    assert machine.config == tabla.check_config({"NUM_PUS": 2, "PES_PER_PU": 4})
    for element in range(8):
        machine.graph.edges[f"pe{element}.alu", "global_bus"]["latency"] = 9
    assert machine.config.global_bus_latency == 9
    machine.graph.remove_edge("pe3.alu", "pe0.alu")
    with pytest.raises(pm.ConfigError, match="its link from pe3"):
        _ = machine.config
