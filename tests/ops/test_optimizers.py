import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pmlang as pm
from tests.templates import check, normal

IMAGE, MATRIX, CHANNELS = normal(2, 4, 5, 3), normal(3, 3), normal(4)


def test_sgd_follows_pytorch_over_several_steps():
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}
    with pm.Node(name="g") as graph:
        pm.sgd(pm.state("w", init_value=MATRIX), pm.input("g", shape=(3, 3)), **options)
    step, w = pm.compile(graph, target="reference"), torch.tensor(MATRIX)
    theirs = torch.optim.SGD([w], **options)
    for k in range(3):
        w.grad = torch.tensor(MATRIX.T + k)
        theirs.step()
        check(step(g=MATRIX.T + k)["w"], w)


def test_batchnorm_grad_matches_autograd():
    x, scale, bias = (torch.tensor(each, requires_grad=True) for each in (IMAGE, CHANNELS, CHANNELS + 1))
    F.batch_norm(x, None, None, scale, bias, training=True).backward(torch.tensor(IMAGE**2))
    values = {
        "x": IMAGE,
        "s": CHANNELS,
        "b": CHANNELS + 1,
        "m": IMAGE.mean((0, 2, 3)),
        "v": IMAGE.var((0, 2, 3)),
        "g": IMAGE**2,
    }
    with pm.Node(name="step") as graph:
        states = [pm.state(name, init_value=value) for name, value in values.items()]
        pm.batchnorm_grad(*states, *map(pm.output, ["dx", "ds", "db"]), "sgd", {"lr": 0.5})
    for got, expected in zip(graph(["dx", "ds", "b"]), [x.grad, scale.grad, bias.detach() - 0.5 * bias.grad]):
        check(got, expected)


@pytest.mark.parametrize("optimizer", [pm.sgd, pm.adam])
def test_a_gradient_never_broadcasts(optimizer):
    with pytest.raises(pm.ShapeError, match=r"'g' has shape \(3,\), but 'w' has \(3, 3\)"):
        optimizer(pm.state("w", MATRIX), pm.input("g", 3))


def test_momentum_leaves_a_float16_parameter_in_float16():
    with pm.Node(name="g") as graph:
        pm.sgd(pm.state("w", np.float16([1, 2])), pm.input("g", 2), lr=0.5, momentum=0.9)
    check(graph("w", g=np.float16([1, 1])), np.float16([0.5, 1.5]))


@pytest.mark.parametrize(("own", "compiled"), [(np.float32, "float16"), (np.float16, None)])
def test_adam_s_moments_and_count_stay_wide_in_float16(own, compiled):
    with pm.Node(name="g") as graph:
        pm.adam(pm.state("w", init_value=np.zeros(2, own)), pm.input("g", shape=2), lr=0.01, name="adam")
    step = pm.compile(graph, ["w"], target="reference", dtype=compiled)
    for _ in range(3):
        w = step(g=own([1e-4, -300]))["w"]
    np.testing.assert_allclose(w, [-0.03, 0.03], rtol=2e-3)
    assert w.dtype == np.float16 and step.state["adam/step"].dtype == np.float32
