"""Running one template on arrays."""

import numpy as np

import pmlang as pm


def build(template, *arrays, symbolic=False, results=("out",), **settings):
    """A graph of one template on inputs x0, x1, ..., and its feeds. An array that is None stays None."""
    feeds = {f"x{k}": np.asarray(array) for k, array in enumerate(arrays) if array is not None}
    with pm.Node(name="g") as graph:
        inputs = {
            name: pm.input(
                name, [pm.parameter(f"{name}_{k}") for k in range(x.ndim)] if symbolic else x.shape
            )
            for name, x in feeds.items()
        }
        template(*(inputs.get(f"x{k}") for k in range(len(arrays))), *map(pm.output, results), **settings)
    return graph, feeds


def run(template, *arrays, **settings):
    graph, feeds = build(template, *arrays, **settings)
    return graph("out", feeds)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def check(got, expected, tolerance=1e-4):
    expected = np.asarray(expected)
    assert (got.shape or (1,), got.dtype) == (expected.shape or (1,), expected.dtype)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance / 10)
