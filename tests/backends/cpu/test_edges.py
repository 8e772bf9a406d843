"""Inputs on which compiled kernels are known to go wrong."""

import numpy as np
import pytest

import pmlang as pm


def run(formula, *arrays):
    """`formula(*inputs)` gives a whole array, or a number."""
    feeds = {f"x{k}": np.asarray(each) for k, each in enumerate(arrays)}
    with pm.Node(name="edge") as graph:
        pm.output("y").write(formula(*(pm.input(name, shape=each.shape) for name, each in feeds.items())))
    return pm.compile(graph, target="cpu")(feeds)["y"]


def test_the_last_element_of_a_long_array():
    assert (run(lambda x: x + 1, np.zeros(2**24 + 1, np.float32)) == 1).all()


def test_forty_operands():
    assert run(lambda *parts: sum(parts), *np.arange(40.0)[:, None]).tolist() == [780]


def test_empty_arrays():
    assert run(lambda a, b: a + b, np.zeros((2, 0)), np.zeros((2, 1))).shape == (2, 0)


def test_a_gather_from_an_empty_table_is_an_error():
    with pytest.raises(pm.SubscriptError):
        run(lambda table, at: table[at[0]], np.zeros(0), [0])


def test_many_choices_after_a_gather_check_it_once():
    def piecewise(value, x, where):
        for k in range(6):
            value = where(value > k, value * 0.5, value + 1)
            value = where(x > k, value - 1, value * 3)
        return value

    with pm.Node(name="piecewise") as graph:
        x, ids, (i,) = pm.input("x", shape=(8,)), pm.input("ids", shape=(8,)), pm.indices(8)
        pm.output("y")[i] = piecewise(x[ids[i]], x[i], pm.where)
    executable, x, ids = pm.compile(graph, target="cpu"), np.arange(8, dtype=np.float32), np.arange(8)[::-1]
    np.testing.assert_array_equal(executable(x=x, ids=ids)["y"], piecewise(x[ids], x, np.where))
    assert sum(each.source.count("cmpxchg") for each in executable.kernels) <= 2  # once for each vector
    with pytest.raises(pm.SubscriptError):
        executable(x=x, ids=ids + 1)


def test_powers_of_negative_numbers():
    assert run(lambda a, b: a**b, np.float32([-2, -2, 0]), np.float32([2, 3, 0])).tolist() == [4, -8, 1]


def test_gelu_far_from_zero():
    values = run(lambda x: 0.5 * x * (1 + pm.erf(x * 0.5**0.5)), np.float32([-14, -6, 6, 20]))
    assert values.tolist() == [0, 0, 6, 20]


@pytest.mark.parametrize("shape", [(1, 3), (300, 77)])
def test_softmax_under_a_mask(shape):
    kept = np.broadcast_to(np.arange(shape[1]) % 2 == 0, shape)
    with pm.Node(name="masked") as graph:
        mask, x, (i, j) = pm.input("mask", shape=shape), pm.input("x", shape=shape), pm.indices(*shape)
        score = pm.where(mask[i, j], x[i, j], -np.inf)
        raised = pm.exp(score - pm.max([j], score))
        pm.output("y")[i, j] = raised / pm.sum([j], raised)
    result = pm.compile(graph, target="cpu")(mask=kept, x=np.zeros(shape, np.float32))["y"]
    np.testing.assert_allclose(result, kept / kept.sum(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("length", [5, 77, 300_007])
@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
def test_searches_take_the_first_of_equals_and_of_nans(name, length, rng):
    with pm.Node(name="search") as graph:
        x, (i,) = pm.input("x", shape=(length,)), pm.indices(length)
        pm.output("y").write(getattr(pm, name)([i], x[i]))
    executable, ties = pm.compile(graph, target="cpu"), rng.integers(0, 3, length).astype(np.float32)
    spoiled = np.where(np.isin(np.arange(length), [length // 2, length - 1]), np.float32("nan"), ties)
    for values in ties, spoiled, np.full_like(ties, np.inf), np.full_like(ties, -np.inf):
        np.testing.assert_array_equal(executable(x=values)["y"], getattr(np, name)(values))


@pytest.mark.parametrize("side", [2, 3, 9])
def test_a_search_of_a_window_takes_the_first_of_equals(side, rng):
    with pm.Node(name="window") as graph:
        x, (n, k) = pm.input("x", shape=(50, 11, 11)), pm.indices(50, side * side)
        pm.output("y")[n] = pm.argmax([k], x[n, k // side, k % side])
    values = rng.integers(0, 3, (50, 11, 11)).astype(np.float32)
    expected = values[:, :side, :side].reshape(50, -1).argmax(1)
    np.testing.assert_array_equal(pm.compile(graph, target="cpu")(x=values)["y"], expected)


@pytest.mark.parametrize("exponent, softening", [(-0.5, 1e-30), (-0.5, 0), (-1.5, 0)])
def test_sums_of_inverse_roots_are_accurate_at_any_size(exponent, softening, rng):
    x = np.exp(rng.uniform(-27, 27, 4096)).astype(np.float32)
    x[:4] = 0, np.inf, np.nan, 2.0**-70
    with pm.Node(name="roots") as graph:
        values, shift, (i, j) = (
            pm.input("x", shape=(4096,)),
            pm.input("far", shape=(32,)),
            pm.indices(4096, 32),
        )
        square = pm.square(values[i] + shift[j])
        pm.output("y")[i] = pm.sum([j], (square + softening if softening else square) ** exponent)
    far = np.float32([0] + [np.inf] * 31)
    with np.errstate(all="ignore"):
        expected = ((x * x + np.float32(softening)).astype(float) ** exponent).astype(np.float32)
    np.testing.assert_allclose(pm.compile(graph, target="cpu")(x=x, far=far)["y"], expected, rtol=5e-7)


@pytest.mark.slow
def test_a_search_of_more_than_two_billion_elements():
    with pm.Node(name="search") as graph:
        x, (i,) = pm.input("x", shape=(2**31 + 64,)), pm.indices(2**31 + 64)
        pm.output("y").write(pm.argmax([i], x[i]))
    values = np.zeros(2**31 + 64, np.uint8)
    values[2**31 + 7] = 1
    assert pm.compile(graph, target="cpu")(x=values)["y"] == 2**31 + 7


def test_a_product_outside_a_sum_is_rounded_before_it_is_added(rng):
    a, b = rng.standard_normal((2, 64, 33), np.float32)
    with pm.Node(name="rounded") as graph:
        x, y, z = (pm.input(name, shape=a.shape) for name in "xyz")
        i, j = pm.indices(*a.shape)
        pm.output("total")[i] = pm.sum([j], pm.abs(z[i, j] + x[i, j] * y[i, j]))
    assert not pm.compile(graph, target="cpu")(x=a, y=b, z=-a * b)["total"].any()
