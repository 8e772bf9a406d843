import numpy as np
import pytest

import pmlang as pm
from tests import formulas
from tests.formulas import CASES, assert_right, make


def run(case, target="cpu", **settings):
    executable = pm.compile(case.graph, list(case.expected), target=target, **settings)
    assert_right(executable(case.feeds), case.expected)
    return executable


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_formula_is_right_and_stays_inside_its_inputs(name, fenced):
    case = make(*CASES[name])
    run(case._replace(feeds=fenced(case.feeds)))
    run(case._replace(feeds=fenced(case.feeds, at_end=False)))


@pytest.mark.parametrize("seed", [1, *(pytest.param(each, marks=pytest.mark.slow) for each in range(2, 8))])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_under_other_schedules(wayward_device, fenced, name, seed):
    case = make(*CASES[name])
    with wayward_device(seed, (32, 16, 64)[seed % 3]) as device:
        run(case._replace(feeds=fenced(case.feeds)), device)


def test_tuning_keeps_the_values():
    run(make(formulas.product, 37, 45, 50), tune=True)


def test_a_long_sum_keeps_its_small_terms():
    with pm.Node(name="total") as graph:
        x, (i,) = pm.input("x", shape=(4,)), pm.indices(1 << 27)
        pm.output("y").write(pm.sum([i], x[i % 4]))
    total = pm.compile(graph, target="cpu")(x=np.full(4, 0.1, np.float32))["y"]
    assert total == pytest.approx(0.1 * 2**27, rel=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool", "float16"])
@pytest.mark.parametrize("shape", [(37, 50), (70, 5), (33, 10), (64, 16), (6, 41), (3, 19, 35)])
def test_transposes_and_short_rows_stay_inside_their_arrays(shape, dtype, fenced, rng):
    x = rng.integers(-3, 4, shape).astype(dtype)
    with pm.Node(name="turned") as graph:
        a, (*batch, i, j) = pm.input("x", shape=shape), pm.indices(*shape)
        pm.output("turned")[(*batch, j, i)] = a[(*batch, i, j)]
        pm.output("top")[(*batch, i, j)] = a[(*batch, i, j)] == pm.max([j], a[(*batch, i, j)])
    executable = pm.compile(graph, target="cpu")
    for at_end in (True, False):
        results = executable(fenced({"x": x}, at_end))
        np.testing.assert_array_equal(results["turned"], x.swapaxes(-1, -2), strict=True)
        np.testing.assert_array_equal(results["top"], x == x.max(-1, keepdims=True))
