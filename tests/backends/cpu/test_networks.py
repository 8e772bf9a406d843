"""Random stacks of image layers, and their gradients, against the reference evaluator."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.passes.grad import weighted_sum

LAYERS = [
    "plain",
    "plain",
    "strided",
    "dilated",
    "pointwise",
    "depthwise",
    "grouped",
    "transposed",
    "max",
    "mean",
]
NETWORKS = {
    "kinds": st.lists(st.sampled_from(LAYERS), min_size=1, max_size=3),
    "shape": st.tuples(
        st.integers(1, 2), st.sampled_from([4, 10, 32, 42]), st.integers(9, 22), st.integers(9, 22)
    ),
    "seed": st.integers(0, 1000),
    "with_gradient": st.booleans(),
}


def layer(kind, x, rng):
    channels, y, filters, pad = (
        x.dims[1],
        pm.temp(),
        int(rng.choice([6, 18, 34, 48])),
        int(rng.integers(1, 3)),
    )

    def weight(*shape):
        return pm.state(
            init_value=rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        )

    match kind:
        case "max" | "mean":
            (pm.max_pool if kind == "max" else pm.avg_pool)(x, y, kernel_size=3, stride=2, pad=1)
        case "transposed":
            pm.conv_transpose(x, weight(channels, filters, 3, 3), y, stride=2, out_pad=pad - 1)
        case "pointwise":
            pm.conv_bias(x, weight(filters, channels, 1, 1), weight(filters), y, stride=pad)
        case "depthwise" | "grouped":
            groups = channels if kind == "depthwise" else 2
            pm.conv(x, weight(channels, channels // groups, 3, 3), y, pad=1, stride=pad, groups=groups)
        case _:
            step, gap = 1 + (kind == "strided"), 1 + (kind == "dilated")
            pm.conv(x, weight(filters, channels, 3, 3), y, pad=max(pad, gap), stride=step, dilation=gap)
    result = pm.temp(shape=y.dims)
    result.write(pm.tanh(y) + x if y.dims == x.dims else pm.tanh(y))
    return result


def check(target, kinds, shape, seed, with_gradient):
    rng = np.random.default_rng(seed)
    with pm.Node(name="network") as graph:
        x = pm.input("x", shape=shape)
        for kind in kinds:
            x = layer(kind, x, rng)
        pm.output("y").write(x)
        pm.output("loss").write(weighted_sum(x, pm.input("pull", shape=x.dims)))
    feeds, names = {"x": rng.standard_normal(shape, np.float32)}, ["y"]
    if with_gradient:
        graph, names = pm.grad(graph, "loss", ["x"]), ["y", "x_grad"]
        feeds["pull"] = rng.standard_normal(x.dims, np.float32)
    ours, theirs = (pm.compile(graph, names, target=each)(feeds) for each in (target, "reference"))
    for name in names:
        np.testing.assert_allclose(
            ours[name], theirs[name], atol=1e-4 * np.abs(theirs[name]).max(), err_msg=name
        )


@settings(max_examples=3)
@given(**NETWORKS)
def test_image_layers(**network):
    check("cpu", **network)


@pytest.mark.slow
@settings(max_examples=60)
@given(**NETWORKS)
def test_many_more_image_layers(wayward_device, **network):
    if network["seed"] % 2:
        check("cpu", **network)
    else:
        with wayward_device(network["seed"] // 2, 32) as device:
            check(device, **network)
