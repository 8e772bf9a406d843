import itertools

import numpy as np
import pytest

import pmlang as pm


def test_an_absent_row_times_an_infinite_weight_is_nan(rng):
    with pm.Node(name="gathered") as graph:
        x, w, ids = (
            pm.input("x", shape=(50, 16)),
            pm.input("w", shape=(3, 16, 16)),
            pm.input("ids", shape=(600, 3)),
        )
        r, o, t, c = pm.indices(600, 16, 3, 16)
        pm.output("y")[r, o] = pm.sum([t, c], pm.where(ids[r, t] >= 0, x[ids[r, t], c], 0) * w[t, c, o])
    feeds = {"x": rng.random((50, 16), np.float32), "w": rng.random((3, 16, 16), np.float32)}
    feeds["ids"] = rng.integers(-20, 50, (600, 3))
    feeds["ids"][:300, 1] = -1
    executable = pm.compile(graph, target="cpu")
    for weight in (1, np.inf):
        feeds["w"][1, 2, 3] = weight
        np.testing.assert_allclose(executable(feeds)["y"], graph("y", feeds), rtol=1e-5)


def test_the_gradients_of_a_gathered_product(rng):
    with pm.Node(name="gathered") as graph:
        x, w = pm.input("x", shape=(90, 19)), pm.input("w", shape=(3, 19, 26))
        ids, (r, o, t, c) = pm.input("ids", shape=(70, 3)), pm.indices(70, 26, 3, 19)
        y = pm.sum([t, c], pm.where(ids[r, t] >= 0, x[ids[r, t], c], 0) * w[t, c, o])
        pm.output("loss").write(pm.sum([r, o], pm.sin(y)))
    feeds = {"x": rng.random((90, 19)), "w": rng.random((3, 19, 26)), "ids": rng.integers(-9, 20, (70, 3))}
    graph, names = pm.grad(graph, "loss", ["x", "w"]), ["x_grad", "w_grad"]
    ours, theirs = (pm.compile(graph, names, target=each)(feeds) for each in ("cpu", "reference"))
    for name in names:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-10)


TERMS = {
    "min-plus": ("min", lambda xp, a, b: a + b),
    "max-times": ("max", lambda xp, a, b: a * b),
    "Chebyshev": ("max", lambda xp, a, b: xp.abs(a - b)),
    "scaled": ("min", lambda xp, a, b: (a * 2 - 1) * b),
}


@pytest.mark.parametrize("name", TERMS)
def test_an_extreme_is_nan_just_where_a_term_is(name, rng):
    (fold, term), sizes = TERMS[name], (50, 67, 21)
    with pm.Node(name="extremes") as graph:
        a, b, (i, j, k) = pm.input("a", shape=(50, 21)), pm.input("b", shape=(21, 67)), pm.indices(*sizes)
        pm.output("y")[i, j] = getattr(pm, fold)([k], term(pm, a[i, k], b[k, j]))
    executable = pm.compile(graph, target="cpu")
    for first, second in itertools.product([1, 0, 0.5, np.inf, -np.inf, np.nan], repeat=2):
        a, b = rng.standard_normal((50, 21), np.float32), rng.standard_normal((21, 67), np.float32)
        a[3, 5], b[5, 66] = first, second
        with np.errstate(invalid="ignore"):
            expected = getattr(np, fold)(term(np, a[:, :, None], b), axis=1)
        np.testing.assert_array_equal(executable(a=a, b=b)["y"], expected)
    assert len(executable.kernels) >= 3  # two of them find the operands' extremes


@pytest.mark.parametrize("widths", [[20] * 12, [40, 1, 17, 17, 64, 3, 17, 9]])
def test_a_concatenation_of_many_parts_makes_no_choices(widths, rng):
    feeds = {f"x{k}": rng.standard_normal((300, width), np.float32) for k, width in enumerate(widths)}
    with pm.Node(name="joined") as graph:
        pm.concat(*(pm.input(name, shape=x.shape) for name, x in feeds.items()), whole := pm.temp(), axis=1)
        pm.output("y").write(whole * 2)
    executable = pm.compile(graph, target="cpu")
    np.testing.assert_array_equal(executable(feeds)["y"], 2 * np.concatenate([*feeds.values()], 1))
    assert len(executable.kernels) == len(set(widths))
