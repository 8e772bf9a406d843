import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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


def uses_pairs(exe):
    sources = "".join(kernel.source for kernel in exe.kernels)
    return not exe.device.backend.isa.is_x86 or "pmadd" in sources or "vpdpbusd" in sources


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    st.tuples(*[st.sampled_from([1, 5, 9, 33])] * 2, st.sampled_from([17, 64, 131])),
    st.tuples(*[st.sampled_from(["int8", "uint8"])] * 2),
    st.sampled_from([0, -128, 255]),
    st.sampled_from(["int32", "int64", "float32"]),
    st.booleans(),
    st.booleans(),
)
def test_products_with_zero_points_in_any_layout(sizes, types, zero, wide, is_weight, is_transposed):
    rng, (rows, columns, terms) = np.random.default_rng(sizes), sizes
    x, w = extremes(rng, types[0], rows, terms), extremes(rng, types[1], columns, terms)
    stored = w.T.copy() if is_transposed else w
    with pm.Node(name="layer") as graph:
        a, (i, j, k) = pm.input("x", shape=x.shape), pm.indices(*sizes)
        b = pm.state("w", stored) if is_weight else pm.input("w", shape=stored.shape)
        weight = pm.cast(wide, b[k, j] if is_transposed else b[j, k])
        pm.output("y")[i, j] = pm.sum([k], (pm.cast(wide, a[i, k]) - zero) * weight)
    y = pm.compile(graph, target="cpu")({"x": x} | ({} if is_weight else {"w": stored}))["y"]
    np.testing.assert_array_equal(y, (x.astype(int) - zero) @ w.T.astype(int))


def test_a_total_past_32_bits_is_taken_in_runs():
    x = np.full((20, 40_000), 255, np.uint8)
    with pm.Node(name="gram") as graph:
        a, (i, j, k) = pm.cast("int64", pm.input("x", shape=x.shape)), pm.indices(20, 20, 40_000)
        pm.output("y")[i, j] = pm.sum([k], a[i, k] * a[j, k])
    exe = pm.compile(graph, target="cpu")
    assert (exe(x=x)["y"] == 255**2 * 40_000).all() and uses_pairs(exe)


def dequantised_convolution(rng, scales):
    x, w = extremes(rng, "uint8", 2, 7, 9, 9), extremes(rng, "int8", 24, 7, 3, 3)
    with pm.Node(name="layer") as graph:
        image, filters = pm.temp("image"), pm.temp("filters")
        pm.dequantize_linear(pm.input("x", shape=x.shape), np.float32(0.3), np.uint8(17), image)
        pm.dequantize_linear(pm.state("w", w), pm.state("scales", scales), None, filters, axis=0)
        pm.conv(image, filters, pm.output("y"), pad=1)
    return graph, x


def test_a_convolution_of_dequantised_operands_runs_on_integers(rng):
    graph, x = dequantised_convolution(rng, rng.uniform(0.1, 2, 24).astype(np.float32))
    exe, expected = pm.compile(graph, target="cpu"), graph("y", x=x)
    np.testing.assert_allclose(exe(x=x)["y"], expected, atol=1e-6 * np.abs(expected).max())
    assert uses_pairs(exe)


@pytest.mark.parametrize("scale", [np.inf, np.nan, 0])
def test_a_scale_that_is_no_normal_number_acts_as_written(scale, rng):
    graph, x = dequantised_convolution(rng, np.float32([1] * 10 + [scale] * 14))
    with np.errstate(invalid="ignore"):
        expected = graph("y", x=x)
    np.testing.assert_allclose(pm.compile(graph, target="cpu")(x=x)["y"], expected, atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_pairs_under_any_schedule(seed, wayward_device, rng):
    graph, x = dequantised_convolution(rng, np.full(24, 0.5, np.float32))
    with wayward_device(seed, [16, 32, 64][seed % 3]) as device:
        y, expected = pm.compile(graph, target=device)(x=x)["y"], graph("y", x=x)
    np.testing.assert_allclose(y, expected, atol=1e-6 * np.abs(expected).max())
