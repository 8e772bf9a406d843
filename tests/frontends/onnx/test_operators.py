"""What operators mean, beyond ONNX's own node cases."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.frontends.onnx.__main__ import support_table
from tests.frontends.onnx.small_models import TARGETS, VECTOR, floats, model_of, run, theirs

ROW = "g (float[1, 1, n] x) => (float[1, 1, ?] y)"
KERNEL = {"w": np.ones((1, 1, 3), np.float32)}
HARD_CASES = [
    (VECTOR + "{ y = Tanh(x) }", {}, [44, 100, -1000], [1, 1, -1]),
    (VECTOR + '{ y = Gelu<approximate="tanh">(x) }', {}, [-14, 20], [0, 20]),
    (VECTOR + "{ y = Pow(b, x) }", {"b": floats(-2, -2, 0)}, [2, 3, 0], [4, -8, 1]),
    (
        VECTOR + "{ z = Where(c, x, low) y = Softmax(z) }",
        {"c": [True, False, True], "low": np.float32("-inf")},
        [0, 0, 0],
        [0.5, 0, 0.5],
    ),
    (
        VECTOR + "{ y = LayerNormalization(x, s) }",
        {"s": floats(1, 1, 1, 1)},
        [40000, 40001, 40002, 40003],
        [-1.3416, -0.4472, 0.4472, 1.3416],
    ),
    (VECTOR + "{ y = Slice(x, a, b) }", {"a": [1], "b": [2**63 - 1]}, [0, 1, 2, 3, 4], [1, 2, 3, 4]),
    (
        ROW + "{ y = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x) }",
        {},
        [[[1, 2, 3, 4, 5]]],
        [[[1, 3, 5]]],
    ),
    (ROW + '{ y = Conv<strides=[2], auto_pad="SAME_UPPER">(x, w) }', KERNEL, [[[1, 2, 3, 4]]], [[[6, 7]]]),
    (ROW + '{ y = Conv<strides=[2], auto_pad="SAME_LOWER">(x, w) }', KERNEL, [[[1, 2, 3, 4]]], [[[3, 9]]]),
    (
        ROW + '{ y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, w) }',
        KERNEL,
        [[[1, 2]]],
        [[[1, 1, 3, 2]]],
    ),
    (
        ROW + '{ y = ConvTranspose<strides=[2], auto_pad="SAME_LOWER">(x, w) }',
        KERNEL,
        [[[1, 2]]],
        [[[1, 3, 2, 2]]],
    ),
    ("g (float x) => (float y) { y = Celu(x) }", {}, -1, -0.63212),
    (VECTOR + "{ y = Mul(x, half) }", {"half": np.float32(0.5)}, [1, 3], [0.5, 1.5]),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("text", "weights", "x", "expected"), HARD_CASES, ids=[row[0].partition("{")[2] for row in HARD_CASES]
)
def test_values_that_importers_get_wrong(text, weights, x, expected, target):
    got = run(model_of(text, 20, **weights), target, x=np.float32(x))
    np.testing.assert_allclose(got, np.float32(expected), atol=1e-4, strict=True)


IMAGE = "g (float[n, 4, h, 6] x) => (float y)"
WORDS = {"s": np.linspace(1, 2, 4, dtype=np.float32)}


@pytest.mark.parametrize(
    ("opset", "body", "weights"),
    [
        (7, "y = Softmax<axis=2>(x)", {}),
        (11, "y = LogSoftmax(x)", {}),
        (13, "y = Softmax<axis=2>(x)", {}),
        (11, "y = Hardmax<axis=2>(x)", {}),
        (7, "y = Clip<min=-0.5>(x)", {}),
        (9, "y = Slice<starts=[1, -3], ends=[1000, -1], axes=[2, 3]>(x)", {}),
        (10, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, -1], value=3.0>(x)", {}),
        (11, "a, y = Split<axis=1, split=[1, 3]>(x)", {}),
        (11, "a = Unsqueeze<axes=[-1, 0]>(x) y = Squeeze<axes=[0]>(a)", {}),
        (11, "y = ReduceL2<axes=[1, -1], keepdims=0>(x)", {}),
        (7, 'y = Upsample<scales=[1.0, 1.0, 2.0, 3.0], mode="linear">(x)', {}),
        (9, "y = Upsample(x, s)", {"s": floats(1, 1, 2, 1.5)}),
        (10, "y = Resize(x, s)", {"s": floats(1, 1, 0.6, 0.6)}),
        (13, 'y = Resize<mode="cubic">(x, , s)', {"s": floats(1, 1, 1.7, 0.5)}),
        (7, "y = BatchNormalization(x, s, s, s, s)", WORDS),
        (7, "y = InstanceNormalization(x, s, s)", WORDS),
        (7, "a = Elu(x) b = Selu(a) c = HardSigmoid(b) d = Softsign(c) y = Dropout(d)", {}),
        (9, "a = Shrink(x) y = MeanVarianceNormalization(a)", {}),
        (10, "y = ThresholdedRelu(x)", {}),
        (9, "y, i = TopK<k=2>(x)", {}),
        (
            13,
            "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
            {"s": WORDS["s"] / 50, "z": np.int8([0, 1, -5, 9])},
        ),
        (
            13,
            "a = Shape(x) b = Gather(a, i) c = Concat<axis=0>(b, rest) y = Reshape(x, c)",
            {"i": [2, 0], "rest": [-1, 3]},
        ),
        (13, "y = Gather<axis=2>(x, i)", {"i": np.int64(-2)}),
        (13, "s = SplitToSequence<axis=1>(x, n) y = SequenceAt(s, i)", {"n": np.int64(3), "i": np.int64(-1)}),
        (13, "s = SplitToSequence<axis=3, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(s)", {}),
        (13, "a = Size(x) b = Cast<to=1>(a) y = Div(x, b)", {}),
        (14, "y = CumSum(x, axis)", {"axis": np.int64(2)}),
    ],
)
def test_each_opset_keeps_its_own_meaning_with_named_dimensions(opset, body, weights, rng, tmp_path):
    model = model_of(IMAGE + "{" + body + "}", opset, **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    pm.pb_store(pm.from_onnx(model), tmp_path)
    executable = pm.compile(pm.pb_load(tmp_path / "g.srdfg"), target="reference")
    for shape in [(1, 4, 5, 6), (2, 4, 3, 6)]:
        x = rng.standard_normal(shape, np.float32)
        np.testing.assert_allclose(executable(x=x)["y"], theirs(model, x=x), atol=2e-5, strict=True)


BOUNDS = st.integers(-7, 7) | st.sampled_from([2**63 - 1, -(2**63)])


@settings(max_examples=80)
@given(
    st.integers(1, 5),
    BOUNDS,
    BOUNDS,
    st.sampled_from([1, 2, 3, -1, -2]),
    st.sampled_from(["fixed", "named", "fed"]),
)
def test_slices(length, start, end, step, form):
    x, bounds = (
        np.arange(length, dtype=np.float32),
        {"a": np.array([start]), "b": np.array([end]), "c": np.array([step])},
    )
    fed = ", int64[1] a, int64[1] b, int64[1] c" if form == "fed" else ""
    size = "n" if form == "named" else length
    text = f"g (float[{size}] x{fed}) => (float[?] y) {{ y = Slice(x, a, b, , c) }}"
    got = run(model_of(text), x=x, **bounds) if fed else run(model_of(text, **bounds), x=x)
    np.testing.assert_array_equal(got, x[max(start, -length) : end : step], strict=True)


@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 0, 2, 1]])
def test_columns_fold_into_an_image_that_the_last_block_does_not_reach(pads, rng):
    body = f"y = Col2Im<strides=[3, 2], dilations=[1, 2], pads={pads}>(x, image, block)"
    model = model_of(
        "g (float[n, 12, k] x) => (float[n, 2, 7, 8] y) {" + body + "}", image=[7, 8], block=[2, 3]
    )
    x = rng.standard_normal((2, 12, 9 if any(pads) else 4), np.float32)
    np.testing.assert_allclose(run(model, x=x), theirs(model, x=x), atol=1e-6, strict=True)


@pytest.mark.parametrize("given_shape", ["", ", shape"])
def test_unpooling_puts_each_maximum_back(given_shape, rng):
    window = "<kernel_shape=[2, 2], strides=[2, 2]>"
    body = f"shape = Shape(x) v, i = MaxPool{window}(x) y = MaxUnpool{window}(v, i{given_shape})"
    model = model_of("g (float[n, 3, h, 6] x) => (float[n, 3, h, 6] y) {" + body + "}")
    x = rng.standard_normal((2, 3, 5 if given_shape else 4, 6), np.float32)
    pooled = torch.nn.functional.max_pool2d(torch.tensor(x), 2, return_indices=True)
    expected = torch.nn.functional.max_unpool2d(*pooled, 2, output_size=x.shape)
    np.testing.assert_array_equal(run(model, x=x), expected)


def test_a_fed_size_does_not_widen_floats():
    text = "g (float[4] x, int64[2] s) => (float[?] y) { r = Reshape(x, s) y = ReduceMean<keepdims=0>(r, a) }"
    got = run(model_of(text, a=[1]), x=floats(1, 2, 3, 4), s=np.array([-1, 2]))
    np.testing.assert_array_equal(got, floats(1.5, 3.5), strict=True)


def test_local_functions_branches_and_loops():
    text = """g (float[2] x) => (float[2] y) {
        a = local.scale<by=3.0>(x)
        b = If(yes) <then_branch = t () => (float[2] r) { r = Add(a, x) },
            else_branch = e () => (float[2] r) { r = Neg(a) }>
        y = Loop(three, yes, b) <body = l (int64 i, bool c, float[2] v) => (bool d, float[2] u) {
            d = Identity(c) u = Add(v, v) }>
    }
    <domain: "local", opset_import: ["": 18]> scale <by> (p) => (q) {
        k = Constant<value_float: float = @by>() q = Mul(p, k) }"""
    assert run(model_of(text, yes=True, three=3), x=floats(1, 2)).tolist() == [32, 64]


def test_the_manual_lists_the_translated_operators():
    page = (Path(__file__).parents[3] / "docs" / "importing.md").read_text()
    listed = next(line for line in page.splitlines() if line.startswith("| Translated |"))
    current = next(line for line in support_table().splitlines() if line.startswith("| Translated |"))
    # An older onnx package knows fewer of them.
    assert set(current.replace(",", " ").split()) <= set(listed.replace(",", " ").split())


@pytest.mark.parametrize("limits", ["", "<min = 0.0>", "<max = 6.0>"])
def test_an_early_clip_stops_at_the_greatest_float32(limits):
    model, x = model_of(f"{VECTOR} {{ y = Clip {limits} (x) }}", 10), floats(np.inf, -np.inf, 1)
    np.testing.assert_array_equal(run(model, x=x), theirs(model, x=x))
    assert np.isfinite(run(model, x=x)).all()


def test_an_infinity_in_one_column_reaches_one_pixel():
    text = "g (float[1, 4, 4] x) => (float[1, 1, 3, 3] y) { y = Col2Im(x, image, block) }"
    model, x = model_of(text, image=[3, 3], block=[2, 2]), floats(np.inf, *range(15)).reshape(1, 4, 4)
    np.testing.assert_array_equal(run(model, x=x), theirs(model, x=x))
