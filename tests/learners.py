"""Small learning algorithms that several tests share."""

import numpy as np

import pmlang as pm


def regression():
    """One step of least squares on a state `w` of length `m`."""
    with pm.Node(name="regression") as graph:
        m, mu = pm.parameter("m"), pm.parameter("mu", default=1.0)
        x, y, w = pm.input("x", shape=m), pm.input("y"), pm.state("w", shape=m)
        i = pm.index(0, (m - 1).set_name("last"), name="i")
        guess = pm.sum([i], (x[i] * w[i]).set_name("terms"), name="guess")
        slope = ((guess - y).set_name("error") * x[i]).set_name("slope")
        w[i] = w[i] - mu * slope[i]
    return graph


def regression_step(x, y, w, mu=1.0):
    return w - mu * (x @ w - y) * x


def recommender():
    """One masked step on a factor matrix `w` of shape (m, k)."""
    with pm.Node(name="recommender") as graph:
        m, k, mu = pm.parameter("m"), pm.parameter("k"), pm.parameter("mu", default=0.5)
        x, rated, y = pm.input("x", shape=k), pm.input("rated", shape=m), pm.input("y", shape=m)
        w = pm.state("w", shape=(m, k))
        i, j = pm.index(0, m - 1, name="i"), pm.index(0, k - 1, name="j")
        error = (pm.sum([j], w[i, j] * x[j], name="guess")[i] * rated[i] - y[i]).set_name("error")
        w[i, j] = w[i, j] - mu * (error[i] * x[j])
    return graph


def elements(name, array):
    """An array as the feeds of a lowered graph."""
    return {f"{name}/{name}{at}": array[at] for at in np.ndindex(array.shape)}
