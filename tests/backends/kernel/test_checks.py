"""A gather that many branches share is rendered once, and fails only if a chosen branch needs it."""

import numpy as np
import pytest

import pmlang as pm

LINKS = 14


def chained(where, value, level):
    """Each link reads the one before in two branches, and in a third doesn't."""
    for link in range(LINKS):
        value = where(level == link, 0, where(level > link, value * 0.5, value + 1))
    return value


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_long_chain_of_choices(target):
    with pm.Node(name="chain") as graph:
        x, ids, level = (pm.input(name, shape=(4,)) for name in ("x", "ids", "level"))
        (i,) = pm.indices(4)
        pm.output("y")[i] = chained(pm.where, x[ids[i]], level[i])
    exe, x, level = pm.compile(graph, target=target), np.float32([1, 2, 3, 4]), np.int32([-1, 3, 99, 0])
    ids = np.int32([3, 2, 1, 0])
    np.testing.assert_array_equal(exe(x=x, ids=ids, level=level)["y"], chained(np.where, x[ids], level))
    assert sum(len(each.source) for each in exe.kernels) < 100_000
    with pytest.raises(pm.SubscriptError):
        exe(x=x, ids=np.int32([3, 2, 4, 0]), level=level)


def test_a_contraction_whose_terms_are_a_long_chain_of_choices(rng):
    def term(where, value):
        for link in range(LINKS):
            value = where(value > link, value - 2, value + 1)
        return value

    a, b = np.float32(rng.integers(-3, 4, (2, 40, 40)))
    with pm.Node(name="chain") as graph:
        p, q, (i, j, k) = pm.input("a", shape=a.shape), pm.input("b", shape=b.shape), pm.indices(40, 40, 40)
        pm.output("y")[i, j] = pm.sum([k], term(pm.where, p[i, k] * q[k, j]))
    found = pm.compile(graph, target="gpu")(a=a, b=b)["y"]
    np.testing.assert_array_equal(found, term(np.where, a[:, :, None] * b).sum(1))
