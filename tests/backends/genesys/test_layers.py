"""Integer layers, compiled and executed word by word, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import pmlang as pm
from pmlang.backends.genesys import ProgramError, compile_graph


def config(lanes=4, bus=128, ibuf=256, wbuf=128, obuf=64, bbuf=16, vmem=64):
    depths = {"IBUF_DEPTH": ibuf, "WBUF_DEPTH": wbuf, "OBUF_DEPTH": obuf, "BBUF_DEPTH": bbuf}
    return {"ARRAY_N": lanes, "ARRAY_M": lanes, "PARAM_BUF_CHANNEL_BW": bus, "VMEM_DEPTH": vmem, **depths}


configs = st.builds(
    config,
    lanes=st.sampled_from([2, 3, 4, 8, 16]),
    bus=st.sampled_from([32, 64, 128]),
    ibuf=st.integers(16, 200),
    wbuf=st.integers(16, 100),
    obuf=st.integers(6, 64),
    bbuf=st.integers(1, 8),
    vmem=st.integers(16, 80),
)
seeds = st.integers(0, 1000).map(np.random.default_rng)


def int8(rng, *shape):
    return rng.integers(-128, 128, shape).astype(np.int8)


def wide(node):
    return pm.cast("int32", node)


def weight(name, values):
    return pm.state(name, init_value=values, shape=values.shape, dtype=values.dtype)


def result(value, *at, name="y"):
    out = pm.output(name, shape=tuple(index.extent for index in at))
    out[at] = value
    return out


def run(graph, design, **feeds):
    simulation = compile_graph(graph, design).simulate(feeds)
    return simulation.outputs["y"], simulation


def windows(x, kernel, stride, pad, dilation=1, fill=0):
    padded = np.pad(x.astype(np.int64), [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    span = (kernel - 1) * dilation + 1
    return sliding_window_view(padded, (span, span), (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]


def convolve(x, w, stride, pad, dilation=1, groups=1):
    parts = zip(np.split(windows(x, w.shape[-1], stride, pad, dilation), groups, 1), np.split(w, groups))
    return np.concatenate([np.einsum("nchwyx,ocyx->nohw", data, filters) for data, filters in parts], 1)


def requantized(sums, shift):
    return pm.cast("int8", pm.minimum(pm.maximum(sums >> shift, -128), 127))


def conv_layer(x, w, name, **options):
    sums = pm.temp(f"{name}_sums")
    pm.conv(wide(x), wide(weight(name, w)), sums, **options)
    return sums


@settings(max_examples=16)
@given(st.data(), configs, seeds)
def test_two_convolutions(data, design, rng):
    small = st.integers(1, 3)
    groups, kernel, stride, dilation, batch = (data.draw(small) for _ in range(5))
    depth, width, last, pad = (data.draw(st.integers(1, top)) for top in (7, 7, 9, 2))
    x = int8(
        rng, batch, data.draw(st.integers(1, 9)), data.draw(st.integers(7, 9)), data.draw(st.integers(7, 9))
    )
    w0, w1 = int8(rng, groups * depth, x.shape[1], 3, 3), int8(rng, groups * width, depth, kernel, kernel)
    w2, bias = int8(rng, last, groups * width, 1, 1), rng.integers(-9999, 9999, last).astype(np.int32)
    options = {"stride": stride, "pad": pad, "dilation": dilation, "groups": groups}
    with pm.Node(name="convolutions") as graph:
        first = requantized(conv_layer(pm.input("x", x.shape, dtype="int8"), w0, "w0", pad=1), 9)
        second = requantized(conv_layer(first, w1, "w1", **options), 8)
        pm.conv_bias(wide(second), wide(weight("w2", w2)), weight("bias", bias), pm.output("y"))

    got, simulation = run(graph, design, x=x)

    hidden = np.clip(convolve(x, w0, 1, 1) >> 9, -128, 127)
    hidden = np.clip(convolve(hidden, w1, **options) >> 8, -128, 127)
    np.testing.assert_array_equal(got, convolve(hidden, w2, 1, 0) + bias[:, None, None])
    assert simulation.layers[0].unit == "array"
    assert groups > 1 or depth == 1 or not simulation.host_steps


@pytest.mark.parametrize(("image", "kernel"), [((1, 1), 3), ((1, 4), 3), ((5, 1), 2), ((1, 1), 5)])
def test_padding_around_a_single_row_or_column(image, kernel, rng):
    x, w0, w1 = int8(rng, 1, 5, *image), int8(rng, 6, 5, 1, 1), int8(rng, 7, 6, kernel, kernel)
    with pm.Node(name="thin") as graph:
        hidden = requantized(conv_layer(pm.input("x", x.shape, dtype="int8"), w0, "w0"), 8)
        pm.conv(wide(hidden), wide(weight("w1", w1)), pm.output("y"), pad=kernel // 2, stride=2)
    got, simulation = run(graph, config(), x=x)
    np.testing.assert_array_equal(
        got, convolve(np.clip(convolve(x, w0, 1, 0) >> 8, -128, 127), w1, 2, kernel // 2)
    )
    assert not simulation.host_steps


@settings(max_examples=25)
@given(st.tuples(*[st.integers(1, 70)] * 3), st.booleans(), configs, seeds)
def test_gemm(sizes, is_weight, design, rng):
    a, b = int8(rng, *sizes[:2]), int8(rng, *sizes[1:])
    with pm.Node(name="product") as graph:
        left = pm.input("a", a.shape, dtype="int8")
        right = weight("b", b) if is_weight else pm.input("b", b.shape, dtype="int8")
        i, k, j = pm.indices(*sizes)
        result(pm.maximum(pm.sum([k], wide(left[i, k]) * wide(right[k, j])), 0), i, j)
    got, simulation = run(graph, design, a=a, b=b)
    np.testing.assert_array_equal(got, np.maximum(a.astype(int) @ b, 0))
    assert len(simulation.layers) == 1 and not simulation.host_steps


@settings(max_examples=20)
@given(
    st.tuples(*[st.integers(3, 11)] * 3),
    st.integers(2, 3),
    st.integers(1, 2),
    st.integers(0, 1),
    configs,
    seeds,
)
def test_add_relu_and_pools(sizes, kernel, stride, pad, design, rng):
    a, b = (rng.integers(-(2**20), 2**20, (2, *sizes)).astype(np.int32) for _ in "ab")
    with pm.Node(name="pools") as graph:
        total, rectified, pooled = pm.temp("total"), pm.temp("rectified", dtype="int32"), pm.output("pooled")
        pm.elem_add(pm.input("a", a.shape, dtype="int32"), pm.input("b", b.shape, dtype="int32"), total)
        pm.relu(total, rectified)
        pm.max_pool(rectified, pooled, kernel_size=kernel, stride=stride, pad=pad)
        n, c, h, w = pm.indices(*a.shape)
        result(pm.sum([h, w], rectified[n, c, h, w]), n, c)
    got, simulation = run(graph, design, a=a, b=b)
    expected = np.maximum(a + b, 0)
    np.testing.assert_array_equal(got, expected.sum((2, 3)))
    np.testing.assert_array_equal(
        simulation.outputs["pooled"], windows(expected, kernel, stride, pad).max((4, 5))
    )
    assert not simulation.host_steps


FORMULAS = {
    "wrapping int8": (lambda a, b: a * b + a, lambda a, b: a * b + a),
    "select": (lambda a, b: pm.where(a > b, a - b, -b), lambda a, b: np.where(a > b, a - b, -b)),
    "bits": (lambda a, b: (a & 15) | ~b, lambda a, b: (a & 15) | ~b),
    "shifts": (lambda a, b: (wide(a) << 9) // 4 + (b >> 2), lambda a, b: (np.int32(a) << 9) // 4 + (b >> 2)),
    "shared": (
        lambda a, b: pm.abs(wide(a) * b) - wide(a) * b,
        lambda a, b: abs(np.int32(a) * b) - np.int32(a) * b,
    ),
    "unsigned": (lambda a, b: pm.cast("uint8", a) + 200, lambda a, b: a.astype(np.uint8) + 200),
    "truth": (lambda a, b: (a < 0) & (b >= 3), lambda a, b: (a < 0) & (b >= 3)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_elementwise_formulas(name, rng):
    formula, expected = FORMULAS[name]
    a, b = int8(rng, 13, 7), int8(rng, 13, 7)
    with pm.Node(name="formula") as graph:
        i, j = pm.indices(13, 7)
        result(
            formula(pm.input("a", a.shape, dtype="int8")[i, j], pm.input("b", b.shape, dtype="int8")[i, j]),
            i,
            j,
        )
    got, simulation = run(graph, config(), a=a, b=b)
    np.testing.assert_array_equal(got, expected(a, b), strict=True)
    assert len(simulation.layers) == 1 and not simulation.host_steps


def flipped_filter(x, w):
    o, t, c, k = pm.indices(5, 9, 7, 3)
    result(pm.sum([c, k], x[c, t + 2 - k] * w[o, c, k]), o, t)


def long_sum(x, w):
    c, t, k = pm.indices(7, 11, 101)
    result(pm.sum([t, k], x[c, t] + k), c)


def whole_sum(x, w):
    c, t = pm.indices(7, 11)
    pm.output("y").write(pm.sum([c, t], x[c, t] * x[c, t]))


def matrix_vector(x, w):
    c, t = pm.indices(7, 3)
    result(pm.sum([t], x[c, t + 4] * w[0, 1, t]), c)


def gram(x, w):
    a, b, t = pm.indices(7, 7, 11)
    result(pm.sum([t], x[a, t] * x[b, t]), a, b)


def symmetrised(x, w):
    a, b = pm.indices(7, 7)
    result(x[a, b] + x[b, a] * x[a, a] - x[6 - a, 10 - b], a, b)


def joined(x, w):
    c, t = pm.indices(7, 19)
    result(pm.where(t < 11, x[c, t], 2 * x[c, t - 11]), c, t)


def enlarged(x, w):
    c, t = pm.indices(14, 33)
    result(x[c // 2, t // 3] + w[0, c % 7, t % 3], c, t)


def two_fills(x, w):
    o, t, c, k = pm.indices(5, 11, 7, 3)
    inside = (t + k >= 1) & (t + k < 12)
    largest = pm.max([c, k], pm.where(inside, x[c, t + k - 1], -100))
    result(largest + pm.sum([c, k], pm.where(inside, x[c, t + k - 1], 3) * w[o, c, k]), o, t)


@pytest.mark.parametrize("design", [config(), config(lanes=16, ibuf=8, vmem=20)])
@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize(
    "formula",
    [flipped_filter, long_sum, whole_sum, matrix_vector, gram, symmetrised, joined, enlarged, two_fills],
)
def test_unusual_subscripts(formula, is_computed, design, rng):
    values = int8(rng, 7, 11)
    with pm.Node(name="formula", outputs=["y", "half"] if is_computed else ["y"]) as graph:
        x = pm.input("x", values.shape, dtype="int8")
        c, t = pm.indices(7, 11)
        x = result(x[c, t] >> 1, c, t, name="half") if is_computed else x
        formula(wide(x), wide(weight("w", int8(rng, 5, 7, 3))))
    got, simulation = run(graph, design, x=values)
    np.testing.assert_array_equal(got, graph("y", x=values))
    assert {step.operation for step in simulation.host_steps} <= {"rearrange"}
    assert len(simulation.layers) > is_computed


def test_a_convolution_with_more_loops_than_a_block_has(rng):
    x, w = int8(rng, 2, 8, 4, 5, 4), int8(rng, 9, 8, 2, 2, 2)
    with pm.Node(name="volume") as graph:
        pm.conv(wide(pm.input("x", x.shape, dtype="int8")), wide(weight("w", w)), pm.output("y"))
    cubes = sliding_window_view(x.astype(int), (2, 2, 2), (2, 3, 4))
    np.testing.assert_array_equal(run(graph, config(), x=x)[0], np.einsum("ncdhwzyx,oczyx->nodhw", cubes, w))


def test_min_plus_product_runs_on_the_simd_unit(rng):
    a, b = int8(rng, 9, 101), int8(rng, 101, 6)
    with pm.Node(name="paths") as graph:
        i, k, j = pm.indices(9, 101, 6)
        result(pm.min([k], wide(pm.input("a", a.shape, dtype="int8")[i, k]) + weight("b", b)[k, j]), i, j)
    got, simulation = run(graph, config(), a=a)
    np.testing.assert_array_equal(got, (a[:, :, None].astype(int) + b).min(1))
    assert {layer.unit for layer in simulation.layers} == {"simd"} and not simulation.host_steps


def test_what_the_lanes_lack_is_a_named_host_step(rng):
    a = int8(rng, 5, 6)
    with pm.Node(name="remainder") as graph:
        i, j = pm.indices(5, 6)
        doubled = wide(pm.input("a", a.shape, dtype="int8")[i, j]) * 2
        result((doubled % 7).set_name("rest") + 1, i, j)
    got, simulation = run(graph, config(), a=a)
    np.testing.assert_array_equal(got, np.int32(a) * 2 % 7 + 1)
    assert [(step.name, step.operation) for step in simulation.layers[1].host_steps] == [("rest", "mod")]
    assert simulation.host_share == pytest.approx(1 / 3)


def test_an_overflow_is_reported_and_not_saturated_silently():
    with pm.Node(name="big") as graph:
        (i,) = pm.indices(3)
        x = pm.input("x", (3,), dtype="int32")
        result(x[i] + x[i] * 3, i)
    with pytest.raises(ProgramError, match="overflows the 32-bit lanes"):
        run(graph, config(), x=np.full(3, 2**30))


def test_an_overflow_that_the_result_does_not_see_is_no_error(rng):
    x = np.array([[1, 2, 3, 2**30], [4, 5, 6, 2**30]], np.int32)
    with pm.Node(name="spared") as graph:
        fed, (i, j, k) = pm.input("x", x.shape, dtype="int32"), pm.indices(2, 3, 4)
        result(fed[i, j] * weight("w", np.full(3, 8, np.int32))[j], i, j)
        result(pm.where(fed[i, k] < 10, fed[i, k] * 8, 0), i, k, name="chosen")
    got, simulation = run(graph, config(), x=x)
    np.testing.assert_array_equal(got, 8 * x[:, :3])
    np.testing.assert_array_equal(simulation.outputs["chosen"], np.where(x < 10, x, 0) * 8)


@pytest.mark.parametrize("bits", [4, 8])
def test_arithmetic_after_a_maximum_in_stages(bits, rng):
    x = int8(rng, 3, 23)
    with pm.Node(name="largest") as graph:
        i, k = pm.indices(3, 23)
        result(-3 * pm.max([k], wide(pm.input("x", x.shape, dtype="int8")[i, k])), i)
    got, simulation = run(graph, config(vmem=12) | {"DATA_WIDTH": bits}, x=x)
    np.testing.assert_array_equal(got, -3 * x.max(1).astype(int))
    assert len(simulation.layers) > 2


def test_buffers_far_larger_than_this_machines_memory(rng):
    x, w = int8(rng, 1, 5, 4, 4), int8(rng, 6, 5, 3, 3)
    with pm.Node(name="roomy") as graph:
        pm.conv(wide(pm.input("x", x.shape, dtype="int8")), wide(weight("w", w)), pm.output("y"))
    got, _ = run(graph, config(4, 128, *[2**38] * 5), x=x)
    np.testing.assert_array_equal(got, convolve(x, w, 1, 0))


def test_a_tile_has_no_more_strides_than_the_loads_of_ibuf(rng):
    x, w = int8(rng, *[3] * 7, 4), int8(rng, 4, 4)
    with pm.Node(name="corners") as graph:
        *axes, k, o = pm.indices(*[2] * 7, 4, 4)
        corner = pm.input("x", x.shape, dtype="int8")[*(2 * each for each in axes), k]
        result(pm.sum([k], wide(corner) * wide(weight("w", w)[k, o])), *axes, o)
    got, _ = run(graph, config(128, 8192, ibuf=512, obuf=512, vmem=512), x=x)
    np.testing.assert_array_equal(got, x[*[slice(None, None, 2)] * 7].astype(int) @ w)


def test_data_too_wide_for_the_array_is_refused():
    with pm.Node(name="product") as graph:
        i, k, j = pm.indices(2, 3, 4)
        a, b = pm.input("a", (2, 3), dtype="int32"), pm.input("b", (3, 4), dtype="int32")
        result(pm.sum([k], a[i, k] * b[k, j]), i, j)
    got, _ = run(graph, config(), a=np.full((2, 3), -128), b=np.full((3, 4), 127))
    np.testing.assert_array_equal(got, np.full((2, 4), -128 * 127 * 3))
    with pytest.raises(pm.DTypeError, match=r"'a' holds 300, but .* 8-bit"):
        run(graph, config(), a=np.full((2, 3), 300), b=np.ones((3, 4)))
