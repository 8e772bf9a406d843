"""Recurrent layers with any number of steps, against NumPy's own loop."""

import numpy as np
import pytest

import pmlang as pm


@pytest.mark.parametrize("target", ["reference", "cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_the_number_of_steps_may_be_a_parameter(target):
    rng = np.random.default_rng(0)
    w, r, h0 = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in ((4, 3), (4, 4), (2, 4)))
    with pm.Node(name="layer") as graph:
        x = pm.input("x", shape=(pm.parameter("steps"), 2, 3))
        pm.rnn(x, w, r, None, h0, pm.output("y"), pm.output("h"), reverse=True)
    run = pm.compile(graph, target=target)
    for steps in (0, 1, 5000 if target == "cpu" else 9):
        x = rng.normal(size=(steps, 2, 3)).astype(np.float32)
        y, h = np.zeros((steps, 2, 4), np.float32), h0
        for t in reversed(range(steps)):
            y[t] = h = np.tanh(x[t] @ w.T + h @ r.T)
        for found, expected in zip(run(x=x).values(), (y, h)):
            np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
