import subprocess
import sys

import numpy as np
import pytest
import torch

import pmlang as pm


@pytest.mark.parametrize("target", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_a_formula_as_a_layer(target):
    with pm.Node(name="distances") as graph:
        n, m, d = (pm.parameter(name) for name in "nmd")
        x, centres, width = (
            pm.input("x", (n, d)),
            pm.state("centres", shape=(m, d)),
            pm.parameter("width", 2.0),
        )
        i, j, k = pm.indices(n, m, d)
        distance = pm.sum([k], pm.square(x[i, k] - centres[j, k]))
        pm.output("similarity")[i, j] = pm.exp(-distance / width)
        pm.output("nearest")[i] = pm.argmin(j, distance)
    layer = pm.to_pytorch(graph, target=target)
    x, centres = (torch.randn(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (4, 2))
    similarity, nearest = layer(x, centres, width=3.0)
    torch.testing.assert_close(similarity, torch.exp(-(torch.cdist(x, centres) ** 2) / 3))
    assert torch.equal(nearest, similarity.argmax(1))
    assert torch.autograd.gradcheck(lambda a, b: layer(a, b)[0], (x, centres))
    assert torch.autograd.gradcheck(lambda b: layer(np.ones((5, 3)), centres=b)[0], (centres,))
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        similarity.sum().backward()


def product(outputs):
    with pm.Node(name="product") as graph:
        pm.output("y").write(pm.input("x", (2,)) * pm.input("w", (2,)))
    return pm.to_pytorch(graph, outputs, target="reference")


def test_an_array_may_change_before_the_backward_pass():
    x, w = torch.ones(2, requires_grad=True), np.float32([2, 3])
    y = product("y")(x, w)
    w[:] = 0
    y.sum().backward()
    assert x.grad.tolist() == [2, 3]


def test_an_output_that_is_listed_twice_has_both_gradients():
    x = torch.ones(2, requires_grad=True)
    first, second = product(["y", "y"])(x, torch.ones(2))
    (first + 2 * second).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_missing_pytorch_is_named():
    script = "import sys; sys.modules['torch'] = None; import pmlang; pmlang.to_pytorch"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "to_pytorch needs torch: pip install torch" in printed
