"""Weights that a formula widens are held at their stored width."""

import numpy as np
import onnx
import pytest

import pmlang as pm
from pmlang.backends.planning.plan import make_plan
from pmlang.models.llama import quantised
from tests.templates import normal

W = normal(256, 192)


def bytes_per_weight(exe):
    held = make_plan(exe.program, exe.device.backend).held
    return sum(tensor.size * tensor.dtype.itemsize for tensor in held) / W.size


def cast(dtype):
    w = pm.state("w", W.astype(dtype))
    return lambda j, k: w[j, k]


def eight_bits():
    codes, scales = map(pm.state, "cs", quantised(W, 8, 32))
    return lambda j, k: pm.cast("float32", codes[j, k]) * scales[j, k // 32]


def nibbles():
    """Neighbours share a byte, and each row has an offset."""
    codes = pm.state("codes", np.random.default_rng(0).integers(0, 256, (256, 96), np.uint8))
    low = pm.state("low", normal(256))
    return lambda j, k: (
        pm.cast("float32", pm.cast("int32", codes[j, k // 2]) >> k % 2 * 4 & 15) * 0.1 + low[j]
    )


FORMS = {
    "bfloat16": (lambda: cast("bfloat16"), 2),
    "float16": (lambda: cast("float16"), 2),
    "8 bits": (eight_bits, 1.07),
    "4 bits": (nibbles, 0.53),
}


@pytest.mark.parametrize("rows", [1, 7, pytest.param(70, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORMS)
def test_products(form, rows):
    make, width = FORMS[form]
    with pm.Node(name="layer") as graph:
        x, (i, j, k) = pm.input("x", (rows, 192)), pm.indices(rows, 256, 192)
        pm.output("y")[i, j] = pm.sum([k], x[i, k] * make()(j, k))
    exe, x = pm.compile(graph, target="cpu"), normal(rows, 192)
    np.testing.assert_allclose(exe(x=x)["y"], graph("y", x=x), atol=1e-4)
    assert bytes_per_weight(exe) < 1.3 * width  # the last panel is padded


def test_a_distance_and_a_gather_share_one_narrow_table():
    with pm.Node(name="nearest") as graph:
        x, weight, (j, k) = pm.input("x", (192,)), eight_bits(), pm.indices(256, 192)
        table = pm.temp("table")
        table[j, k] = weight(j, k)
        pm.output("y")[k] = table[pm.argmin([j], pm.sum([k], abs(x[k] - table[j, k]))), k]
    exe = pm.compile(graph, target="cpu")
    np.testing.assert_allclose(exe(x=W[37])["y"], W[37], atol=0.02)
    assert bytes_per_weight(exe) < 2.6


def test_a_loop_widens_in_each_trip():
    with pm.Node(name="recurrence") as graph:
        h, weight, (j, k) = pm.output("h", (192,)), cast("bfloat16"), pm.indices(192, 192)
        h.write(pm.input("x", (192,)))
        with pm.loop(1, 3):
            h[j] = pm.tanh(pm.sum([k], h[k] * weight(j, k)) / 16)
    exe = pm.compile(graph, target="cpu")
    np.testing.assert_allclose(exe(x=W[0])["h"], graph("h", x=W[0]), atol=1e-5)
    assert bytes_per_weight(exe) <= 2


def test_dequantize_linear_by_blocks_and_new_weights():
    codes, scales = (array.T.copy() for array in quantised(W, 8, 32))
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]> g (float[1, 192] x) => (float[1, 256] y) {
            w = DequantizeLinear<axis=0, block_size=32>(codes, scales)
            y = MatMul(x, w) }"""
    )
    arrays = {"codes": codes, "scales": (scales := scales.astype(np.float32))}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()
    )
    exe, x = pm.compile(pm.from_onnx(model), target="cpu"), normal(1, 192)
    for own in (codes, -codes):
        exe.state["codes"] = own
        np.testing.assert_allclose(exe(x=x)["y"], x @ (own * scales.repeat(32, 0)), atol=1e-4)
    assert bytes_per_weight(exe) < 1.5
