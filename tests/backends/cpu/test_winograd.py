import numpy as np
import pytest
import torch

import pmlang as pm


def two_convolutions(rng, size, pad):
    x = rng.standard_normal((2, 32, *size), np.float32)
    weights = [rng.standard_normal(shape, np.float32) / 17 for shape in [(35, 32, 3, 3), (33, 35, 3, 3)]]
    with pm.Node(name="layers") as graph:
        hidden = pm.temp("hidden")
        pm.conv(pm.input("x", shape=x.shape), pm.state("u", init_value=weights[0]), hidden, pad=pad)
        pm.conv(hidden, pm.state("v", init_value=weights[1]), pm.output("y"), pad=pad)

    def expected():
        result = torch.from_numpy(x).double()
        for each in weights:
            result = torch.nn.functional.conv2d(result, torch.from_numpy(each).double(), padding=pad)
        return result.numpy()

    return pm.compile(graph, target="cpu"), x, expected


@pytest.mark.parametrize("size, pad", [((16, 20), 1), ((19, 22), 0)])
def test_winograd_is_accurate_and_never_spreads_a_nan(rng, size, pad):
    executable, x, expected = two_convolutions(rng, size, pad)
    np.testing.assert_allclose(executable(x=x)["y"], expected(), atol=5e-5)
    assert sum(each.name.endswith(".products") for each in executable.kernels) == 2
    x[1, 5, 6, 7] = np.nan
    np.testing.assert_allclose(executable(x=x)["y"], expected(), atol=5e-5)
