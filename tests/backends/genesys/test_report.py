"""What a simulation reports."""

import json
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.backends.genesys import (
    compile_graph,
)
from pmlang.cli.tables import format_genesys
from tests.backends.genesys.graphs import array_of, convolution, cosine, executed, on_chip, product


def test_the_report_adds_up():
    report = json.loads(json.dumps(compile_graph(convolution()).simulate().report(timeline=True)))
    (layer,) = report["layers"]
    assert layer["lower_bound"] == -(-50 * 40 * 9 * 400 // 1024) <= layer["array_steps"] < report["cycles"]
    assert layer["timeline"]["store"][-1][1] == report["conversions"][-1]["start"]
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
    square = compile_graph(product((64, 64), (64, 64)), array_of(8, PARAM_BUF_CHANNEL_BW=256)).simulate()
    assert square.read_bytes >= 2 * 64 * 64 and square.written_bytes == 4 * 64 * 64


def lookup(rng):
    with pm.Node(name="lookup") as graph:
        table, ids = (
            pm.state("table", rng.normal(size=(1000, 64)).astype("f")),
            pm.input("ids", (50,), dtype="int64"),
        )
        rows, (t, c) = pm.temp("rows", (50, 64)), pm.indices(50, 64)
        rows[t, c] = table[ids[t], c]
        pm.matmul(rows, pm.state("w", rng.normal(size=(64, 8)).astype("f")), pm.output("y"))
    return graph


def test_the_host_takes_its_latency_and_the_longer_of_its_work_and_its_traffic(rng):
    graph = lookup(rng)
    slow, fast = (
        compile_graph(graph, array_of(32, HOST_LATENCY=70, HOST_OPS_PER_CYCLE=rate, CLOCK_MHZ=500)).simulate()
        for rate in (2, 1000)
    )
    # The gather's rows are scaled, rounded and clamped at both ends.
    assert [step.cycles for step in slow.host_steps] == [70 + 4 * 50 * 64 // 2]
    assert [step.cycles for step in fast.host_steps] == [70 + -(-(50 * 8 + 50 * 64 * (4 + 1)) // 64)]
    stretches = sorted(
        (work.start, work.cycles) for work in (*slow.layers, *slow.host_steps, *slow.conversions)
    )
    assert [start for start, _ in stretches] == list(
        np.cumsum([0, *(cycles for _, cycles in stretches)])[:-1]
    )
    assert slow.host_cycles == slow.cycles - slow.layers[0].cycles and slow.seconds == slow.cycles / 500e6


def test_a_host_step_is_emitted_with_its_operands(rng):
    program = compile_graph(lookup(rng))
    emitted = json.loads(json.dumps(program.emit("json")))
    (step,), (result,) = emitted["host_steps"], emitted["conversions"]
    assert {operand["name"] for operand in step["inputs"]} == {"ids", "table"} and step[
        "after_instance_id"
    ] == 0
    assert step["outputs"][0]["places"][0] in program.address_map() and "table[" in step["statements"][0]
    assert result["after_instance_id"] == 1 and result["inputs"][0]["places"][0]["bits"] == 32


def test_repeated_blocks_are_grouped(tmp_path):
    run = compile_graph(pm.models.transformer(tokens=40, width=64, heads=2, layers=3)).simulate()
    pm.report_page(run, tmp_path / "page.html")
    assert "layers.*.fc1 × 3" in (tmp_path / "page.html").read_text() and len(run.layers) > 64
    assert "layers.*.fc1 (x3)" in format_genesys(run.report())
    groups = {group.name: group for group in run.groups}
    members = [layer for layer in run.layers if layer.name.endswith(".fc1")]
    assert (groups["layers.*.fc1"].repeats, groups["layers.*.fc1"].cycles) == (
        3,
        sum(layer.cycles for layer in members),
    )
    assert sum(group.cycles for group in run.groups) == on_chip(run) and len(groups) < 15


@pytest.mark.slow
def test_layers_are_named_for_their_pytorch_modules():
    torch = pytest.importorskip("torch")
    block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    module = torch.nn.Sequential(OrderedDict(body=block, head=torch.nn.Linear(8, 2))).eval()
    run = compile_graph(pm.from_pytorch(module, torch.zeros(1, 3, 8))).simulate()
    assert [layer.name for layer in run.layers] == ["body.0", "head"]


@settings(max_examples=5)
@given(st.integers(2, 5), st.integers(2, 3), st.integers(0, 1), st.integers(0, 1), st.integers(0, 99))
def test_a_transposed_convolution_skips_the_taps_that_meet_nothing(kernel, stride, pad, extra, seed):
    rng = np.random.default_rng(seed)
    with pm.Node(name="enlarging") as graph:
        w, v, u = (
            pm.state(name, rng.normal(size=(6, 6, size, size)).astype("f"))
            for name, size in zip("wvu", (1, kernel, 3))
        )
        hidden, larger = pm.temp("hidden"), pm.temp("larger")
        pm.conv(pm.input("x", (1, 6, 4, 5)), w, hidden)
        pm.conv_transpose(pm.maximum(hidden, 0), v, larger, stride=stride, pad=pad, out_pad=extra, name="up")
        pm.conv(larger, u, pm.output("y"), pad=1)
    feeds = {"x": rng.normal(size=(1, 6, 4, 5)).astype("f")}
    run = executed(graph, feeds, array_of(4))
    assert cosine(run.outputs["y"], graph("y", feeds)) > 0.995 and not run.host_steps


def test_a_transposed_convolution_costs_what_its_sums_do():
    with pm.Node(name="enlarging") as graph:
        pm.conv_transpose(
            pm.input("x", (1, 128, 16, 16)), pm.state("w", shape=(128, 64, 2, 2)), pm.output("y"), stride=2
        )
    run = compile_graph(graph).simulate()
    assert (run.macs, run.lower_bound) == (128 * 64 * 4 * 256, 8192) and on_chip(run) < 11_000


def test_a_recurrence_loads_its_weights_once(rng):
    with pm.Node(name="recurrence") as graph:
        x, hidden = pm.input("x", (6, 1, 128)), pm.input("h", (1, 128))
        w, r = (pm.state(name, (rng.normal(size=(128, 128)) / 11).astype("f")) for name in "wr")
        for step in range(6):
            (k,), row = pm.indices(128), pm.temp(f"row{step}", (1, 128))
            row[0, k] = x[step, 0, k]
            hidden = pm.tanh(row @ w + hidden @ r)
        pm.output("y").write(hidden @ pm.state("out", rng.normal(size=(128, 3)).astype("f")))
    feeds = {"x": rng.normal(size=(6, 1, 128)).astype("f"), "h": rng.normal(size=(1, 128)).astype("f")}
    roomy, tight = (executed(graph, feeds, array_of(32, WBUF_DEPTH=depth)) for depth in (1024, 16))
    assert tight.read_bytes - roomy.read_bytes >= 5 * 2 * 128 * 128
    assert cosine(roomy.outputs["y"], graph("y", feeds)) > 0.99
