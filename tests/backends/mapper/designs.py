"""Architectures and formulas for the mapper's tests."""

import numpy as np
from hypothesis import strategies as st

import pmlang as pm


def small_design(**changes):
    """A 4 × 4 array with registers for weights and results, one buffer, and DRAM."""
    costs = {"r_cost": 1, "w_cost": 1, "area": 0.001}
    memories = {
        "weights": {"size": 64, "operands": ["I2"], "bandwidth": 8, "served_dimensions": [], **costs},
        "sums": {"size": 32, "operands": ["O"], "bandwidth": 16, "served_dimensions": ["D2"], **costs},
        "buffer": {"size": 2**15, "operands": ["I1", "I2", "O"], "bandwidth": 128},
        "dram": {"size": 2**33, "operands": ["I1", "I2", "O"], "bandwidth": 64},
    }
    return {"name": "small", "operational_array": {"sizes": [4, 4]}, "memories": memories} | changes


def matrix_product(m=12, k=10, n=6):
    with pm.Node(name="product") as graph:
        a, w = pm.input("a", shape=(m, k)), pm.state("w", shape=(k, n))
        i, r, j = pm.index(0, m - 1, name="i"), pm.index(0, k - 1, name="r"), pm.index(0, n - 1, name="j")
        pm.output("y", shape=(m, n))[i, j] = pm.sum([r], a[i, r] * w[r, j])
    return graph


@st.composite
def random_designs(draw):
    sizes = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    axes, memories = [f"D{number + 1}" for number in range(len(sizes))], {}
    for level in range(draw(st.integers(0, 4))):
        memories[f"level{level}"] = {
            "size": draw(st.sampled_from([256, 300, 512, 1024, 8192])),
            "operands": draw(st.lists(st.sampled_from(["I1", "I2", "O"]), min_size=1, unique=True)),
            "bandwidth": draw(st.sampled_from([8, 24, 64])),
            "served_dimensions": draw(st.lists(st.sampled_from(axes), unique=True) | st.just(axes)),
            "force_double_buffering": draw(st.booleans()),
        }
    memories["dram"] = {"size": 2**30, "operands": ["I1", "I2", "O"], "bandwidth": 32}
    return {
        "operational_array": {"sizes": sizes, "systolic_dimensions": axes[: draw(st.integers(0, 1))]},
        "memories": memories,
        "vector_unit": {"lanes": draw(st.integers(1, 5))},
    }


@st.composite
def random_windows(draw):
    """A grouped, strided, dilated, padded and perhaps flipped convolution, its feeds, and NumPy's result."""
    groups, inner, outer = (draw(st.integers(1, 3)) for _ in range(3))
    stride, dilation, pad = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.integers(0, 2))
    taps, length, is_flipped = draw(st.integers(1, 4)), draw(st.integers(2, 13)), draw(st.booleans())
    span = (length - 1) * stride + (taps - 1) * dilation + 1
    size, rng = max(span - 2 * pad, 1), np.random.default_rng(draw(st.integers(0, 99)))
    x, w = rng.normal(size=(groups * inner, size)), rng.normal(size=(groups * outer, inner, taps))
    with pm.Node(name="window") as graph:
        data, weights = pm.input("x", shape=x.shape), pm.state("w", shape=w.shape)
        k, o, c, f = pm.indices(groups * outer, length, inner, taps)
        at = o * stride + (taps - 1 - f if is_flipped else f) * dilation - pad
        element = pm.where((at >= 0) & (at < size), data[k // outer * inner + c, at], 0)
        pm.output("y", shape=(groups * outer, length))[k, o] = pm.sum([c, f], element * weights[k, c, f])
    padded = np.pad(x, ((0, 0), (pad, span)))[
        :, np.arange(length)[:, None] * stride + np.arange(taps) * dilation
    ]
    grouped = (w[..., ::-1] if is_flipped else w).reshape(groups, outer, inner, taps)
    expected = np.einsum("gcof,gkcf->gko", padded.reshape(groups, inner, length, taps), grouped)
    return graph, {"x": x.astype("f4"), "w": w.astype("f4")}, expected.reshape(-1, length)


@st.composite
def random_masks(draw):
    """A product under a strided test or in a band, its feeds, the result by plain loops, and its terms."""
    stride, dilation, pad = (
        draw(st.integers(1, 4)),
        draw(st.sampled_from([1, 1, 2, -1])),
        draw(st.integers(0, 3)),
    )
    size, taps, length = draw(st.integers(2, 7)), draw(st.integers(1, 6)), draw(st.integers(2, 20))
    is_band, width = draw(st.booleans()), draw(st.sampled_from([3, 100]))
    size, taps = (length, length) if is_band else (size, taps)
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    x, w = rng.normal(size=(2, size)), rng.normal(size=(3, 2, taps))

    def source(o, f):
        """Whether a term is present, and the element that it reads."""
        at = o - f * dilation + pad
        if is_band:
            return (at >= 0) & (at < width), o
        return (at % stride == 0) & (at >= 0) & (at // stride < size), at // stride

    with pm.Node(name="masked") as graph:
        data, weights = pm.input("x", shape=x.shape), pm.state("w", shape=w.shape)
        k, o, c, f = pm.indices(3, length, 2, taps)
        is_present, at = source(o, f)
        term = pm.where(is_present, data[c, at] * weights[k, c, f], 0)
        pm.output("y", shape=(3, length))[k, o] = pm.sum([c, f], term)
    expected, terms = np.zeros((3, length)), 0
    for o, f in np.ndindex(length, taps):
        is_present, at = source(o, f)
        if is_present:
            expected[:, o] += w[:, :, f] @ x[:, at]
            terms += 6
    return graph, {"x": x.astype("f4"), "w": w.astype("f4")}, expected, terms
