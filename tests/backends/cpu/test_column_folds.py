import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.cpu import CpuDevice


@pytest.mark.parametrize("shape", [(1, 1024, 300), (1, 1103, 271), (3, 263, 301), (1, 19, 20_011)])
def test_folds_of_columns_give_the_same_bits_on_any_number_of_threads(shape, rng, fenced):
    x, v = rng.standard_normal(shape, np.float32), rng.standard_normal(shape[1], np.float32)
    x[0, -1, 5] = np.nan
    with pm.Node(name="columns") as graph:
        matrix, vector, (b, i, j) = (
            pm.input("x", shape=shape),
            pm.input("v", shape=v.shape),
            pm.indices(*shape),
        )
        pm.output("product")[b, j] = pm.sum([i], vector[i] * matrix[b, i, j]) + 1
        pm.output("least")[b, j] = pm.min([i], matrix[b, i, j] + i)
    executables = [pm.compile(graph, target=CpuDevice(threads)) for threads in (1, 3)]
    one, three = (each(fenced({"x": x, "v": v})) for each in executables)
    assert any("rows through" in str(each.schedule) for each in executables[0].kernels)
    np.testing.assert_equal(one, three)
    np.testing.assert_allclose(one["product"], v.astype(float) @ x + 1, atol=1e-4)
    np.testing.assert_array_equal(one["least"], (x + np.arange(len(v), dtype=x.dtype)[:, None]).min(1))


def test_folds_of_columns_may_be_scattered(rng):
    x, ids = rng.standard_normal((5, 700, 600), np.float32), np.int32([1, 0, 1, 2, 0])
    with pm.Node(name="scattered") as graph:
        matrix, (b, i, j) = pm.input("x", shape=x.shape), pm.indices(*x.shape)
        y = pm.output("y", shape=(3, 600))
        y[pm.input("ids", shape=5)[b], j] += pm.max([i], matrix[b, i, j])
    np.add.at(expected := np.zeros((3, 600)), ids, x.max(1))
    np.testing.assert_allclose(pm.compile(graph, target="cpu")(x=x, ids=ids)["y"], expected, rtol=1e-6)
