import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm

VALUES = st.sampled_from([0.0, 1.0, -2.0, 3.5, np.inf, -np.inf, np.nan])


@settings(max_examples=25)
@given(st.lists(VALUES, min_size=1, max_size=11), st.booleans())
def test_top_k_is_a_stable_sort_in_which_nan_is_largest(values, largest):
    x = np.float32(values)
    with pm.Node(name="g") as graph:
        pm.top_k(pm.input("x", shape=x.shape), pm.output("v"), pm.output("p"), len(x), largest=largest)
    order = first_in_order(x, len(x), largest)
    found, positions = graph(["v", "p"], x=x)
    np.testing.assert_array_equal(positions, order)
    np.testing.assert_array_equal(found, x[order])


def first_in_order(x, k, largest):
    rank = np.nan_to_num(x.astype(float), nan=1e9, posinf=1e8, neginf=-1e8)
    return np.argsort(-rank if largest else rank, axis=0, kind="stable")[:k]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("length, k, is_open", [(1301, 3, False), (300, 290, False), (700, 5, True)])
def test_top_k_of_a_long_axis(length, k, is_open, largest, rng):
    with pm.Node(name="g") as graph:
        x = pm.input("x", shape=(pm.parameter("n") if is_open else length, 4))
        pm.top_k(x, pm.output("v"), pm.output("p"), k, axis=0, largest=largest)
    for n in (length, k, 19) if is_open else (length,):
        x = rng.integers(-50, 50, (n, 4)).astype(np.float32)
        x[:, 1] = rng.choice([np.nan, np.inf, -np.inf, 1], n, p=[0.99, 0.005, 0.003, 0.002])
        x[:, 2] = np.arange(n) * (1 if largest else -1)
        x[rng.integers(n), 3] = np.nan
        for data in (x, np.nan_to_num(x, posinf=9, neginf=0).astype(np.int64).astype(np.uint8)):
            found, positions = graph(["v", "p"], x=data)
            np.testing.assert_array_equal(positions, first_in_order(data, k, largest))
            np.testing.assert_array_equal(found, np.take_along_axis(data, positions, 0), strict=True)


def test_a_compiled_top_k_serves_any_length_and_has_a_gradient(rng):
    with pm.Node(name="g") as graph:
        values, (i,) = pm.output("v"), pm.indices(3)
        pm.top_k(pm.input("x", shape=pm.parameter("n")), values, pm.output("p"), 3)
        pm.output("total").write(pm.sum([i], values[i]))
    slopes = pm.compile(pm.grad(graph, "total", "x"), ["x_grad"], target="cpu", dynamic=["n"])
    for n in (1000, 33, 3):
        x = rng.standard_normal(n, np.float32)
        np.testing.assert_array_equal(slopes(x=x)["x_grad"], x >= np.sort(x)[-3])
