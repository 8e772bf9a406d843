"""Augmented assignments give what the same line gives inside Python loops."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm

IDS = np.array([4, 0, 4])
SUBSCRIPTS = [
    lambda i, j, ids: i,
    lambda i, j, ids: 2 * i + 1,
    lambda i, j, ids: 5 - i,
    lambda i, j, ids: i + j,
    lambda i, j, ids: 2 * i + j,
    lambda i, j, ids: i * j,
    lambda i, j, ids: (i + j) % 2,
    lambda i, j, ids: ids[i],
    lambda i, j, ids: ids[i] + j,
    lambda i, j, ids: 3,
]


def updating(op, subscript):
    with pm.Node(name="g") as graph:
        y, x, ids = pm.state("y", shape=6), pm.input("x", shape=(3, 2)), pm.input("ids", shape=3)
        i, j = pm.indices(3, 2)
        at = subscript(i, j, ids)
        y[at] = op(y[at], x[i, j])
    return graph


def in_loops(op, subscript, y, x):
    y = y.astype(np.result_type(y, x))
    with np.errstate(over="ignore"):
        for i, j in itertools.product(range(3), range(2)):
            y[subscript(i, j, IDS)] = op(y[subscript(i, j, IDS)], x[i, j])
    return y


@settings(max_examples=60)
@given(
    st.sampled_from([operator.iadd, operator.isub, operator.imul]),
    st.sampled_from(SUBSCRIPTS),
    st.tuples(*[st.sampled_from(["uint8", "int8", "int32", "float64"])] * 2),
    st.integers(0, 100),
)
def test_every_value_of_an_update_counts(op, subscript, dtypes, seed):
    rng, graph = np.random.default_rng(seed), updating(op, subscript)
    y, x = (rng.integers(-100, 100, shape).astype(dtype) for shape, dtype in zip([6, (3, 2)], dtypes))
    feeds, expected = {"y": y, "x": x, "ids": IDS}, in_loops(op, subscript, y, x)
    for result in (graph("y", feeds), pm.Lower({})(graph)("y", feeds)):
        np.testing.assert_allclose(result, expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("op", [operator.iadd, operator.isub, operator.imul])
def test_a_colliding_update_has_the_gradient_of_its_loop(op, rng):
    subscript, y, x = SUBSCRIPTS[7], rng.uniform(1, 2, 6), rng.uniform(1, 2, (3, 2))
    with updating(op, subscript) as graph:
        (k,) = pm.indices(6)
        pm.output("loss").write(pm.sum([k], graph["y"][k]))
    steps = 1e-6 * np.eye(6).reshape(6, 3, 2)
    slopes = [(in_loops(op, subscript, y, x + h) - in_loops(op, subscript, y, x - h)).sum() for h in steps]
    found = pm.grad(graph, "loss", ["x"])("x_grad", y=y, x=x, ids=IDS)
    np.testing.assert_allclose(found.ravel(), np.array(slopes) / 2e-6, rtol=1e-5)
