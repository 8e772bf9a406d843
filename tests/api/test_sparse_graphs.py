"""Whole sparse graphs, whose kernels are generated once and serve every number of rows."""

import numpy as np
import pytest

import pmlang as pm

sp = pm.sparse


def cloud(rng, rows):
    side = int((2 * rows) ** (1 / 3)) + 2
    sites = np.int32(np.unravel_index(rng.permutation(2 * side**3)[:rows], (2, side, side, side))).T
    return {"x.coords": sites, "x.features": np.float32(rng.normal(size=(rows, 2)))}


def assert_serves_every_size(graph, target, rng, sizes=(40, 384, 385, 9000, 17)):
    compiled = pm.compile(graph, target=target)
    compiled(cloud(rng, 600))

    for rows in sizes:
        given = cloud(rng, rows)
        got = compiled(given)
        assert compiled.compilations == 1
        for (name, found), wanted in zip(got.items(), graph(list(got), given)):
            tolerance = 2e-4 * np.abs(wanted).max()
            np.testing.assert_allclose(found, wanted, atol=tolerance, err_msg=name, strict=True)


def weight(rng, name, *shape):
    return pm.state(name, np.float32(rng.normal(0, 0.3, shape)))


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_network_is_generated_once(target, rng):
    with pm.Node(name="network") as graph:
        x = sp.subm_conv3d(sp.input("x", 2), weight(rng, "a", 3, 3, 1, 3, 2))
        down = sp.conv3d(sp.cat(x, sp.activation(x, "relu")), weight(rng, "b", 4, 2, 2, 2, 6), stride=2)
        sp.output("y", sp.conv_transpose3d(down, weight(rng, "c", 2, 2, 2, 2, 4), stride=2))
    assert_serves_every_size(graph, target, rng)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_mean_and_a_softmax_over_rows_and_their_gradients(target, rng):
    with pm.Node(name="statistics") as graph:
        y = sp.conv3d(sp.input("x", 2), weight(rng, "w", 2, 2, 1, 1, 2), stride=2)
        r, c = pm.indices(*y.features.dims)
        mean, shares = pm.output("mean"), pm.output("shares")
        mean[c] = pm.sum(r, y.features[r, c] + 1) / y.rows
        powers = pm.exp(y.features[r, c] - pm.stop_gradient(pm.max(r, y.features[r, c])))
        shares[r, c] = powers / pm.sum(r, powers)
        pm.output("loss").write(pm.sum([r, c], shares[r, c] * y.features[r, c] * mean[c]))
    assert_serves_every_size(pm.grad(graph, "loss", ["w", "x.features"]), target, rng)


def test_global_pooling_and_its_gradient(rng):
    with pm.Node(name="pooling") as graph:
        y = sp.linear(sp.input("x", 2), weight(rng, "w", 3, 2))
        b, c = pm.indices(2, 3)
        pm.output("loss").write(
            pm.sum([b, c], sp.global_pool(y, "max", 2)[b, c] * sp.global_pool(y, "avg", 2)[b, c])
        )
    assert_serves_every_size(pm.grad(graph, "loss", "w"), "cpu", rng, (400, 60_000))


def test_a_search_over_rows(rng):
    with pm.Node(name="search") as graph:
        x = sp.input("x", 2)
        r, c = pm.indices(*x.features.dims)
        pm.output("y")[c] = pm.argmax(r, x.features[r, c])
        sp.output("same", x)
    compiled = pm.compile(graph, target="cpu")
    for rows in (5, 6000):
        given = cloud(rng, rows)
        np.testing.assert_array_equal(compiled(given)["y"], given["x.features"].argmax(0))


def test_a_table_may_not_reach_past_the_real_rows():
    with pm.Node(name="mixed") as graph:
        x = sp.input("x", 2)
        coarse = sp.pool3d(x)
        (r,) = pm.indices(x.rows)
        pm.output("y")[r] = coarse.features[x.coords[r, 1], 0]
    given = {"x.coords": [[0, 0, 0, 0], [0, 9_000_000, 0, 0]], "x.features": np.ones((2, 2), np.float32)}
    with pytest.raises(pm.SubscriptError, match="reaches position 9000000 on axis 0, which has size 2"):
        pm.compile(graph, target="cpu")(given)
