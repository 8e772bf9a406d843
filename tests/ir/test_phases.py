import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.ir.phases import with_phased_sums
from pmlang.ir.verify import verify
from pmlang.reference import evaluate


def transposed(image, taps, groups=1, **geometry):
    with pm.Node(name="up") as graph:
        x = pm.input("x", shape=(2, 4, *(image or [pm.parameter("n")])), dtype="float32")
        w = pm.input("w", shape=(4, 3, *taps), dtype="float32")
        pm.conv_transpose(x, w, pm.output("y"), groups=groups, **geometry)
    return graph


@settings(max_examples=60)
@given(st.data(), st.integers(1, 2), st.integers(1, 2))
def test_transposed_convolutions_keep_their_values(data, rank, groups):
    image, taps, stride, dilation = (
        data.draw(st.tuples(*[st.integers(1, top)] * rank)) for top in (5, 5, 4, 3)
    )
    pad = tuple(data.draw(st.integers(0, (size - 1) // 2)) for size in taps)
    out_pad = tuple(data.draw(st.integers(0, step - 1)) for step in stride)
    graph = transposed(image, taps, groups, stride=stride, dilation=dilation, pad=pad, out_pad=out_pad)
    rng = np.random.default_rng(0)
    feeds = {"x": rng.random((2, 4, *image), np.float32), "w": rng.random((4, 3, *taps), np.float32)}
    feeds["x"].flat[-1] = feeds["w"].flat[0] = np.inf
    verify(phased := with_phased_sums(pm.to_program(graph).program))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(evaluate(phased, feeds)["y"], graph("y", feeds), rtol=1e-5)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("taps", [16, 11])
def test_no_work_goes_on_the_gaps_at_any_length(target, taps, rng):
    graph = transposed(None, [taps], stride=8, pad=4)
    executable = pm.compile(graph, target=target, dynamic=["n"])
    for n in (200, 37):
        feeds = {"x": rng.random((2, 4, n), np.float32), "w": rng.random((4, 3, taps), np.float32)}
        np.testing.assert_allclose(executable(feeds)["y"], graph("y", feeds), rtol=1e-5)
        assert sum(kernel.operations for kernel in executable.kernels) < 4 * (2 * 2 * 4 * 3 * n * taps)
    assert executable.compilations == 1


@pytest.mark.parametrize("taps, stride, dilation", [(4, 2, 1), (5, 3, 1), (3, 2, 2)])
def test_gradients_are_those_of_pytorch(taps, stride, dilation, rng):
    torch = pytest.importorskip("torch")
    with transposed(None, [taps], stride=stride, pad=1, dilation=dilation) as graph:
        y = graph.nodes["y"]
        at = pm.indices(*y.dims)
        pm.output("loss").write(pm.sum(at, y[at] ** 2))
    feeds = {"x": rng.random((2, 4, 9), np.float32), "w": rng.random((4, 3, taps), np.float32)}
    x, w = (torch.tensor(array, requires_grad=True) for array in feeds.values())
    torch.conv_transpose1d(x, w, None, stride, 1, dilation=dilation).square().sum().backward()
    for found, tensor in zip(pm.grad(graph, "loss", ["x", "w"])(["x_grad", "w_grad"], feeds), (x, w)):
        np.testing.assert_allclose(found, tensor.grad, rtol=1e-5)
