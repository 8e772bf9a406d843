"""What a simulation reports."""

import json

import numpy as np
import pytest

from pmlang.backends.genesys import (
    compile_graph,
)
from tests.backends.genesys.graphs import array_of, convolution, product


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
    square = compile_graph(product((64, 64), (64, 64)), array_of(8, PARAM_BUF_CHANNEL_BW=256)).simulate()
    assert square.read_bytes >= 2 * 64 * 64 and square.written_bytes == 4 * 64 * 64
