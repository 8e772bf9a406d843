import json

import pytest

import pmlang as pm


def layer(template, image, *weights, **settings):
    with pm.Node(name="layer") as graph:
        states = [pm.state(f"w{k}", shape=shape) for k, shape in enumerate(weights)]
        template(pm.input("x", image), *states, pm.output("y"), **settings)
    return graph


def test_a_convolution_with_a_bias():
    graph = layer(pm.conv_bias, (1, 2, 128, 128), (16, 2, 7, 7), (16,), stride=2, pad=3)
    assert json.loads(json.dumps(pm.op_report(graph))) == {
        "L0-conv_bias-0": {
            "activation_in": 32768,
            "activation_out": 65536,
            "ops:+": 65536,
            "ops:MAC": 6422528,
            "parameters_in": 1584,
            "reads": 34352,
            "writes": 65536,
        }
    }


@pytest.mark.parametrize(
    ("graph", "key", "count"),
    [
        (layer(pm.matmul, (1, 12, 256, 64), (1, 12, 64, 256)), "ops:MAC", 12 * 256 * 64 * 256),
        (layer(pm.depthwise_conv, (1, 32, 8, 8), (32, 1, 3, 3), pad=1), "ops:MAC", 32 * 64 * 9),
        (layer(pm.conv, (1, 1, 32, 64, 64), (8, 1, 3, 3, 3), pad=1), "ops:MAC", 8 * 32 * 64 * 64 * 27),
        (layer(pm.gemm, (8, 576), (128, 576), (128,), transB=True), "reads", 8 * 576 + 128 * 577),
        (layer(pm.max_pool, (2, 3, 8, 8), kernel_size=3, stride=2, pad=1), "ops:>", 2 * 3 * 16 * 8),
        (layer(pm.relu, (2, 5)), "ops:>", 10),
        (layer(pm.coarse_flatten, (2, 3, 4)), "reads", 0),
    ],
)
def test_counts(graph, key, count):
    (counts,) = pm.op_report(graph).values()
    assert counts[key] == count


def test_each_gradient_of_a_convolution_costs_as_much_as_the_convolution():
    with pm.Node(name="network") as graph:
        x, w, y, z = (
            pm.input("x", (pm.parameter("n"), 2, 9, 9)),
            pm.state("w", shape=(4, 2, 3, 3)),
            pm.temp(),
            pm.temp(),
        )
        pm.conv(x, w, y, stride=2, pad=1)
        pm.relu(y, z)
        pm.mse_loss(z, pm.input("target", z.dims), pm.output("loss"))
    report = pm.op_report(pm.grad(graph, "loss", ["x", "w"]), {"n": 3})
    forward = ["conv", "relu", "mse_loss"]
    names = forward + [f"{name}_backward" for name in reversed(forward)]
    assert list(report) == [f"L{k}-{name}-0" for k, name in enumerate(names)]
    backward, sizes = report["L5-conv_backward-0"], 3 * 2 * 81 + 72
    assert backward["ops:MAC"] == 2 * report["L0-conv-0"]["ops:MAC"] == 2 * 300 * 18
    assert (backward["reads"], backward["writes"], backward["grad"]) == (300 + sizes, sizes, sizes)


def test_each_line_of_formulas_is_a_layer():
    with pm.Node(name="formulas") as graph:
        i, j = pm.indices(3, 5)
        h = pm.sum([j], pm.state("w", shape=(3, 5))[i, j] * pm.input("x", (5,))[j])
        pm.output("y")[i] = pm.sqrt(h + 1)
    first, second = pm.op_report(graph).values()
    assert (first["ops:MAC"], first["reads"], second["ops:+"], second["ops:sqrt"]) == (15, 20, 3, 3)


def test_a_product_on_a_line_of_its_own_is_counted_once():
    with pm.Node(name="formulas") as graph:
        i = pm.index(0, 4)
        terms = pm.input("a", (5,))[i] * pm.input("b", (5,))[i]
        pm.output("y").write(pm.sum([i], terms))
    first, second = pm.op_report(graph).values()
    assert (first["ops:*"], second["ops:+"]) == (5, 4) and "ops:MAC" not in second
