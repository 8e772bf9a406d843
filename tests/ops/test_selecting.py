import numpy as np
import pytest

import pmlang as pm

X = np.float32([[1, -2], [-3, 4], [5, 6]])


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_reading_through_a_mask_follows_numpy(target, tmp_path):
    with pm.Node(name="masked") as graph:
        x, rows = (
            pm.input("x", shape=(pm.parameter("n"), 2)),
            pm.input("rows", (pm.parameter("m"),), dtype="bool"),
        )
        is_small = (x > -3) & ~(x > 5)
        pm.output("products").write(x[is_small] * (x + 1)[is_small])
        pm.output("kept").write(x[rows])
    run = pm.compile(pm.pb_load(pm.pb_store(graph, tmp_path)), target=target)
    for x, rows in [(X, [True, False, True]), (X + 9, [False] * 3), (X[:2], [False, True])]:
        results, small = run(x=x, rows=np.array(rows)), x[(x > -3) & (x <= 5)]
        np.testing.assert_array_equal(results["products"], small * (small + 1), strict=True)
        np.testing.assert_array_equal(results["kept"], x[rows], strict=True)
    with pytest.raises(pm.ShapeError, match="of its mask must be equal"):
        run(x=X, rows=np.array([True]))


def test_a_gradient_reaches_the_chosen_values():
    with pm.Node(name="masked") as graph:
        x = pm.input("x", shape=X.shape)
        pm.masked_select(x, x > 0, kept := pm.temp())
        (k,) = pm.indices(*kept.dims)
        pm.output("loss").write(pm.mean([k], kept[k] ** 2))
    slope = pm.compile(pm.grad(graph, "loss", ["x"]), ["x_grad"], "cpu")(x=X)["x_grad"]
    np.testing.assert_allclose(slope, np.maximum(X, 0) / 2)


@pytest.mark.parametrize("length", [0, 1, 8, 9, 64, 65, 700])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_running_sums_around_the_ends_of_their_blocks(length, is_symbolic):
    x = np.random.default_rng(0).integers(-9, 9, (length, 2))
    with pm.Node(name="sums") as graph:
        data = pm.input("x", shape=(pm.parameter("n") if is_symbolic else length, 2))
        pm.cumulative_sum(data, pm.output("ahead"))
        pm.cumulative_sum(data, pm.output("behind"), exclusive=True, reverse=True)
    ahead, behind = graph(["ahead", "behind"], x=x)
    np.testing.assert_array_equal(ahead, x.cumsum(0), strict=True)
    np.testing.assert_array_equal(behind, x.sum(0) - x.cumsum(0), strict=True)
