"""Factorisations, sorting and random numbers, against NumPy and published vectors."""

import numpy as np
import pytest

import pmlang as pm
from pmlang.ops.random_numbers import threefry


def applied(template, arrays, results=1, target=None, **settings):
    """A template's results, with every size left open."""
    with pm.Node(name="applied") as graph:
        sizes = {
            size: pm.parameter(f"n{size}") for size in {size for array in arrays for size in array.shape}
        }
        inputs = [pm.input(f"x{k}", shape=[sizes[size] for size in a.shape]) for k, a in enumerate(arrays)]
        template(*inputs, *(pm.output(f"y{k}") for k in range(results)), **settings)
    names, feeds = [f"y{k}" for k in range(results)], {f"x{k}": array for k, array in enumerate(arrays)}
    return list(pm.compile(graph, names, target)(feeds).values()) if target else graph(names, feeds)


def matrices(*shape):
    values = np.random.default_rng(sum(shape)).normal(size=shape)
    values[..., 0, 0] = min(shape[-2:]) == 1  # which only a pivot gets past
    return values


TARGETS = [None, pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(1, 1), (6, 6), (2, 3, 3)])
def test_square_matrices_give_numpy_s_results(shape, target):
    a = matrices(*shape)
    vectors, columns, positive = a[..., 1 % shape[-1]] + 1, np.tile(a, 2) + 1, a @ a.swapaxes(-1, -2)
    for template, arrays, expected in [
        (pm.solve, [a, vectors], np.linalg.solve(a, vectors[..., None])[..., 0]),
        (pm.solve, [a, columns], np.linalg.solve(a, columns)),
        (pm.inv, [a], np.linalg.inv(a)),
        (pm.det, [a], np.linalg.det(a)),
        (pm.cholesky, [positive], np.linalg.cholesky(positive)),
    ]:
        np.testing.assert_allclose(applied(template, arrays, 1, target)[0], expected, atol=1e-9, strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("a", [matrices(5, 3), matrices(2, 3, 4), matrices(3, 3) * 1e200, np.zeros((3, 2))])
def test_qr_gives_numpy_s_factors(a, target):
    for found, expected in zip(applied(pm.qr, [a], 2, target), np.linalg.qr(a)):
        np.testing.assert_allclose(found, expected, atol=1e-12 * np.abs(expected).max(), strict=True)


def test_types_follow_the_matrix_and_a_singular_one_has_no_determinant():
    a = np.array([[0, 1, 2], [0, 3, 4], [0, 5, 7]])
    assert applied(pm.det, [a])[0] == 0
    assert not np.isfinite(applied(pm.inv, [a])[0]).all()
    for given, result in (("int32", "float64"), ("float32", "float32"), ("float16", "float16")):
        for template in (pm.inv, pm.det, pm.cholesky):
            assert applied(template, [np.eye(2, dtype=given)])[0].dtype == result
    with pytest.raises(pm.ShapeError, match="square"):
        applied(pm.inv, [np.ones((2, 3))])


def test_gradients_through_pivoting_are_the_known_ones():
    with pm.Node(name="determinant") as graph:
        pm.det(pm.input("a", shape=(5, 5)), pm.output("d"))
    a = matrices(5, 5)
    expected = np.linalg.det(a) * np.linalg.inv(a).T
    np.testing.assert_allclose(pm.grad(graph, "d", "a")("a_grad", a=a), expected, atol=1e-12)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", [0, 1, 2, 13, 32])
def test_sorting_is_stable_and_puts_nan_last(length, target):
    data = np.random.default_rng(length).choice([0, 1, 2.5, -np.inf, np.nan], (length, 3))
    values, positions = applied(pm.sort, [data], 2, target, axis=0)
    np.testing.assert_array_equal(values, np.sort(data, 0))
    np.testing.assert_array_equal(positions, np.argsort(data, 0, kind="stable"))
    np.testing.assert_array_equal(applied(pm.sort, [data.T], descending=True)[0], values.T[:, ::-1])


@pytest.mark.parametrize(
    ("words", "expected"),
    [  # Random123's known answers: the key, the counter, and the result
        ([0, 0, 0, 0], [0x6B200159, 0x99BA4EFE]),
        ([0xFFFFFFFF] * 4, [0x1CB996FC, 0xBB002BE7]),
        ([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_the_generator_gives_threefry_s_words(words, expected):
    with pm.Node(name="threefry") as graph:
        x = pm.input("x", shape=4)
        results = threefry((x[0], x[1]), (x[2], x[3]))
    assert list(graph(results, x=np.array(words, np.uint32))) == expected


@pytest.mark.parametrize("target", ["reference", "cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_random_numbers_have_their_distributions_and_follow_the_seed(target):
    with pm.Node(name="noise") as graph:
        seed = pm.parameter("seed")
        pm.random_uniform(seed, pm.output("u"), (200, 200))
        pm.random_normal(seed, pm.output("z", shape=40_000), stream=1)
    run = pm.compile(graph, target=target)
    u, z = run(seed=7).values()
    np.testing.assert_array_equal(u, graph("u", seed=7), strict=True)
    assert u.min() >= 0 and u.max() < 1 and (u != run(seed=8)["u"]).mean() > 0.999
    np.testing.assert_allclose(np.histogram(u, 10)[0], 4000, rtol=0.06)
    np.testing.assert_allclose(
        [z.mean(), z.var(), np.mean(z**4) / 3, np.mean(z * u.ravel())], [0, 1, 1, 0], atol=0.04
    )


def test_each_trip_of_a_loop_can_draw_its_own_numbers():
    with pm.Node(name="walk") as graph:
        path, alone = pm.output("path", shape=(3, 4)), pm.output("alone", shape=4)
        with pm.loop(0, 2) as t:
            step = pm.temp(shape=4)
            pm.random_normal(5, step, stream=t)
            path[t, :] = step
        pm.random_normal(5, alone, stream=2)
    path, alone = graph(["path", "alone"])
    assert len(np.unique(path)) == 12 and (path[2] == alone).all()
