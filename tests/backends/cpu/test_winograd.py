import numpy as np
import pytest
import torch

import pmlang as pm
from tests.tolerance import assert_sums_agree


def convolved(x, w, pad):
    """By an explicit sum, since a library might use Winograd's method or skip the padding."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        patches = np.moveaxis(windows, 1, 3).reshape(*windows[:, 0].shape[:3], -1)
        return np.einsum("nuvk,ok->nouv", patches, w.astype(float).reshape(len(w), -1))


def compiled(shape, w, pad):
    with pm.Node(name="layer") as graph:
        pm.conv(pm.input("x", shape=shape), pm.state("w", init_value=w), pm.output("y"), pad=pad)
    return pm.compile(graph, target="cpu")


def images(rng, shape):
    plain = rng.standard_normal(shape, np.float32)
    yield plain
    yield np.broadcast_to(rng.random((1, 1, *shape[2:])) < 0.1, shape).astype(np.float32)
    yield np.maximum(plain - 2, 0)
    yield plain * np.float32(10) ** rng.integers(-4, 4, shape[2:]).astype(np.float32)
    yield plain * np.float32(1e-24) * (rng.random(shape[2:]) < 0.1)
    for outlier in (300, 1e4, 1e6, 1e30, np.inf, np.nan):
        spiky = plain.copy()
        spiky[-1, 5, 3, 4] = spiky[0, :, -1, -2] = outlier
        yield spiky


def filters(rng, shape):
    plain = rng.standard_normal(shape, np.float32)
    yield plain
    yield np.ones_like(plain)
    yield plain * (rng.random(shape) < 0.02)
    for outlier in (1e6, np.inf):
        spiky = plain.copy()
        spiky[1, 2, 0, 1] = outlier
        yield spiky


@pytest.mark.parametrize(
    "shape, count, pad, by_kernels",
    [((1, 64, 16, 20), 32, 1, False), ((2, 35, 19, 13), 37, 0, True), ((2, 128, 6, 6), 96, 1, True)],
)
def test_each_result_is_as_accurate_as_its_own_terms_allow(
    monkeypatch, rng, fenced, shape, count, pad, by_kernels
):
    if by_kernels:  # the weights are transformed
        monkeypatch.setattr("pmlang.backends.cpu.device._WORTH_COMPILING", 1)
    for w in filters(rng, (count, shape[1], 3, 3)):
        executable = compiled(shape, w, pad)
        for x in images(rng, shape):
            result = executable(fenced({"x": x}))["y"]
            assert_sums_agree(result, convolved(x, w, pad), convolved(abs(x), abs(w), pad))
        assert all("Winograd" in str(kernel.schedule) for kernel in executable.kernels)


def test_layers_with_epilogues_agree_with_pytorch(rng):
    x = rng.standard_normal((2, 32, 30, 30), np.float32)
    u, v = (rng.standard_normal(shape, np.float32) / 17 for shape in [(35, 32, 3, 3), (32, 35, 3, 3)])
    with pm.Node(name="block") as graph:
        image, hidden, last = pm.input("x", shape=x.shape), pm.temp("hidden"), pm.temp("last")
        pm.conv(image, pm.state("u", init_value=u), hidden, pad=1)
        pm.conv(pm.maximum(hidden, 0), pm.state("v", init_value=v), last, pad=1)
        pm.output("y").write(last + image)
    executable, (image, first, second) = pm.compile(graph, target="cpu"), map(torch.from_numpy, (x, u, v))
    expected = torch.conv2d(torch.conv2d(image, first, padding=1).relu(), second, padding=1) + image
    np.testing.assert_allclose(executable(x=x)["y"], expected, atol=5e-5)
    assert sum("Winograd" in str(kernel.schedule) for kernel in executable.kernels) == 4
