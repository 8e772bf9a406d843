import numpy as np
import pytest

import pmlang as pm


def extremes(rng, dtype, *shape):
    """Mostly the ends of the type, so that totals come near their bounds."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values[:3], values[3:6] = limits.min, limits.max
    return values


@pytest.mark.parametrize(
    "dtype, product, terms",
    [
        ("int8", "int32", 1024),
        ("int8", "int32", 1031),
        ("int8", "int32", 4608),
        ("uint8", "uint32", 1300),
        ("int8", "int8", 70),
        ("uint8", "int16", 70),
        ("int16", "int32", 70),
        ("int32", "int64", 70),
    ],
)
def test_products_are_exact_and_wrap_where_they_are_written_to(dtype, product, terms, rng):
    x, w = extremes(rng, dtype, 11, terms), extremes(rng, dtype, 19, terms)
    with pm.Node(name="layer") as graph:
        a, b, (i, j, k) = pm.input("x", shape=x.shape), pm.state("w", init_value=w), pm.indices(11, 19, terms)
        pm.output("y")[i, j] = pm.sum([k], pm.cast(product, a[i, k]) * pm.cast(product, b[j, k]))
    expected = (x.astype(product)[:, None] * w.astype(product)).sum(2)
    np.testing.assert_array_equal(pm.compile(graph, target="cpu")(x=x)["y"], expected, strict=True)


def test_a_padded_convolution_is_exact(rng):
    x, w = extremes(rng, "int8", 7, 5, 5, 200), extremes(rng, "int8", 12, 3, 3, 200)
    with pm.Node(name="layer") as graph:
        a, b = pm.input("x", shape=x.shape), pm.state("w", init_value=w)
        n, u, v, o, r, s, c = pm.indices(7, 5, 5, 12, 3, 3, 200)
        pixel = pm.where((u + r < 5) & (v + s < 5), a[n, u + r, v + s, c], 0)
        pm.output("y")[n, u, v, o] = pm.sum(
            [r, s, c], pm.cast("int32", pixel) * pm.cast("int32", b[o, r, s, c])
        )
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 2), (0, 2), (0, 0)]), (3, 3), (1, 2)
    )
    expected = np.einsum("nuvcrs,orsc->nuvo", windows.astype(int), w.astype(int))
    np.testing.assert_array_equal(pm.compile(graph, target="cpu")(x=x)["y"], expected)


@pytest.mark.parametrize("dtype, terms", [("uint8", 300), ("uint16", 32_768), ("uint16", 32_769)])
def test_a_total_is_narrowed_only_while_it_fits(dtype, terms, rng):
    x = extremes(rng, dtype, 7, terms)
    with pm.Node(name="totals") as graph:
        i, k = pm.indices(*x.shape)
        pm.output("y")[i] = pm.sum([k], pm.input("x", shape=x.shape)[i, k])
    np.testing.assert_array_equal(pm.compile(graph, target="cpu")(x=x)["y"], x.sum(1), strict=True)
