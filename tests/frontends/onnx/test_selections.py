"""Results whose size depends on the data, and the operators of detectors and of audio."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from tests.frontends.onnx.small_models import SOME_SLOW, agree, floats, model_of, normal


@pytest.mark.parametrize("target", SOME_SLOW)
def test_formulas_follow_a_count_that_the_data_decides(target):
    text = """g (float[n, 3] x) => (int64[2, ?] at, float[?] picked, float total, int64 count,
        float[n, 3] y) {
        m = Greater(x, zero) at = NonZero(m) rows = Transpose(at) picked = GatherND(x, rows)
        e = Exp(picked) total = ReduceSum<keepdims=0>(e) count = Size(picked) y = ScatterND(x, rows, e) }"""
    calls = [normal(4, 3), -np.ones((4, 3), np.float32), -normal(4, 3)]
    agree(model_of(text, zero=np.float32(0)), target, *({"x": x} for x in calls))


@pytest.mark.parametrize("axis", ["", "<axis=0>", "<axis=-1, sorted=0>"])
def test_unique_and_compress(axis):
    text = f"""g (int64[n, 2] x, bool[k] m) => (int64[] y, int64[?] a, int64[?] b, int64[?] c, int64[] z) {{
        y, a, b, c = Unique {axis} (x) z = Compress {axis.replace(", sorted=0", "")} (x, m) }}"""
    calls = (
        {"x": np.random.default_rng(n).integers(0, 3, (n, 2)), "m": np.array([n > 3, True])} for n in (2, 9)
    )
    agree(model_of(text), "cpu", *calls)


def test_a_constant_s_count_is_a_number():
    text = "g (float[3] x) => (float[2] y) { at = NonZero(m) k = Squeeze(at) y = Gather(x, k) }"
    model = model_of(text, m=[True, False, True])
    assert pm.from_onnx(model)["y"].dims == (2,)
    agree(model, "cpu", {"x": floats(1, 2, 3)})


def test_a_range_and_a_top_k_as_long_as_the_data_says():
    text = """g (float[n] x) => (float[?] y, int64[?] at) {
        s = ReduceSum<keepdims=0>(x) r = Range(half, s, half) w = Sin(r) y, at = TopK(w, two) }"""
    agree(model_of(text, half=np.float32(0.5), two=[2]), "cpu", {"x": floats(1, 2.2)}, {"x": floats(3, 4)})


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(0, 1), st.sampled_from([0.0, 0.3, 1.0]), st.integers(0, 2**16))
def test_suppression(count, centred, overlap, seed):
    text = f"""g (float[2, n, 4] boxes, float[2, 3, n] scores) => (int64[?, 3] y) {{
        y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least) }}"""
    rng = np.random.default_rng(seed)
    feeds = {
        "boxes": rng.random((2, count, 4), np.float32),
        "scores": rng.random((2, 3, count), np.float32).round(1),
    }
    agree(model_of(text, most=[6], overlap=floats(overlap), least=floats(0.2)), "reference", feeds)


@pytest.mark.parametrize("target", ["reference", "gpu", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "attributes",
    [
        "sampling_ratio=0",
        'sampling_ratio=2, mode="max"',
        'coordinate_transformation_mode="output_half_pixel"',
    ],
)
def test_regions_of_any_size_and_place(target, attributes):
    text = f"""g (float[2, 3, 9, 8] x, float[r, 4] boxes, int64[r] owners) => (float[r, 3, 2, 3] y) {{
        y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5, {attributes}>(x, boxes, owners) }}"""
    boxes = np.float32([[0, 0, 15, 17], [-9, -7, 30, 8.5], [3.3, 4, 3.3, 4], [40, 40, 50, 60], [2, 1, 3, 14]])
    agree(
        model_of(text), target, {"x": normal(2, 3, 9, 8), "boxes": boxes, "owners": np.array([0, 1, 1, 0, 1])}
    )


def test_a_deformable_convolution_with_groups():
    text = """g (float[n, 4, 6, 5] x, float[n, 24, 3, 3] moves, float[n, 12, 3, 3] m)
        => (float[n, 6, 3, 3] y) {
        y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2]>
            (x, w, moves, b, m) }"""
    feeds = {"x": normal(2, 4, 6, 5), "moves": 2 * normal(2, 24, 3, 3), "m": normal(2, 12, 3, 3)}
    agree(model_of(text, 19, w=normal(6, 2, 3, 2), b=normal(6)), "cpu", feeds)


@pytest.mark.parametrize("length", [5, 12])
@pytest.mark.parametrize(("inverse", "onesided"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_transforms_cut_or_extend_their_signal(length, inverse, onesided):
    parts = 2 - (onesided and not inverse)
    text = f"""g (float[2, n, 3, {parts}] x) => (float[] y) {{
        y = DFT<inverse={inverse}, onesided={onesided}>(x, k, one) }}"""
    x = normal(2, 6, 3, parts)
    transform = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    z = transform(x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0], length, 1)
    expected = np.stack([z.real, z.imag][: 2 - (inverse and onesided)], -1)
    np.testing.assert_allclose(
        pm.from_onnx(model_of(text, 20, k=length, one=1))("y", x=x), expected, atol=1e-5
    )


def test_a_mel_spectrogram_of_any_length():
    text = """g (float[1, n, 1] x) => (float[1, ?, 6] y) { w = HannWindow(size) z = STFT(x, hop, w, size)
        p = ReduceSumSquare<keepdims=0>(z, last)
        m = MelWeightMatrix(bands, size, rate, low, high) y = MatMul(p, m) }"""
    numbers = {"size": 40, "hop": 16, "last": [-1], "bands": 6, "rate": 8000}
    model = model_of(text, low=np.float32(50), high=np.float32(4000), **numbers)
    agree(model, "cpu", {"x": normal(1, 100, 1)}, tolerance=1e-4)


def test_a_bit_cast_keeps_every_bit():
    bits = np.uint32([0x7FC12345, 0x80000000, 1, 0xFF800000])
    there, back = "f = BitCast<to=1>(x)", "y = BitCast<to=12>(f)"
    model = model_of(f"g (uint32[n] x) => (uint32[n] y) {{ {there} {back} }}", 26)
    np.testing.assert_array_equal(
        pm.compile(pm.from_onnx(model), target="cpu")(x=bits)["y"], bits, strict=True
    )


@pytest.mark.parametrize(
    "attributes",
    [
        """activations=["HardSigmoid", "ScaledTanh", "Softsign"],
        activation_alpha=[0.3, 1.5], activation_beta=[0.4, 0.7]""",
        'activations=["Softplus", "Elu", "LeakyRelu"], activation_alpha=[0.5, 0.1]',
        """activations=["Sigmoid", "Affine", "ThresholdedRelu"],
        activation_alpha=[0.5, 0.1], activation_beta=[0.2]""",
        "input_forget=1",
    ],
)
def test_the_activations_of_recurrent_layers(attributes):
    text = (
        f"g (float[t, 2, 3] x) => (float[t, 1, 2, 4] y) {{ y = LSTM<hidden_size=4, {attributes}>(x, w, r) }}"
    )
    agree(model_of(text, w=normal(1, 16, 3) / 2, r=normal(1, 16, 4) / 2), "reference", {"x": normal(3, 2, 3)})


# Each takes the rows {0}, whose number the data decides, to the rows {1}.
ON_ROWS = [
    "{1} = Softmax<axis=0>({0})",
    "{1} = CumSum({0}, zero)",
    "{1} = Concat<axis=0>({0}, x)",
    "{1} = Slice({0}, last, least, first, last)",
    "{1} = Pad({0}, pads)",
    "{1}m = ReduceMean({0}, first) {1} = Sub({0}, {1}m)",
    "{1}m = ReduceMax({0}, first) {1} = Add({0}, {1}m)",
    "{1}t = Transpose({0}) {1}g = MatMul({0}, {1}t) {1} = MatMul({1}g, {0})",
    "{1}n = Shape<end=1>({0}) {1}, {1}i = TopK<axis=0>({0}, {1}n)",
    "{1}i = ArgMin<axis=0, keepdims=0>({0}) {1} = Gather({0}, {1}i)",
    "{1}r = Floor({0}) {1}u, {1}f, {1}i = Unique<axis=0>({1}r) {1} = Gather({1}u, {1}i)",
    "{1}n = Size({0}) {1}c = Cast<to=1>({1}n) {1} = Div({0}, {1}c)",
    "{1}s, {1} = Scan(pair, {0}) <num_scan_inputs=1, body = b (float[2] {1}h, float[2] {1}p)"
    " => (float[2] {1}a, float[2] {1}b) {{ {1}a = Add({1}h, {1}p) {1}b = Neg({1}a) }}>",
    '{1} = Loop(two, "", {0}) <body = b (int64 {1}t, bool {1}c, float[?, 2] {1}h)'
    " => (bool {1}d, float[?, 2] {1}a) {{ {1}d = Identity({1}c)"
    " {1}m = ReduceSum({1}h) {1}a = Sub({1}h, {1}m) }}>",
]


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(ON_ROWS), min_size=1, max_size=3), st.sampled_from(["reference", "cpu"]))
def test_random_operators_on_chosen_rows(steps, target):
    chain = " ".join(step.format(f"v{k}", f"v{k + 1}") for k, step in enumerate(steps))
    text = f"""g (float[n, 2] x, bool[n] m) => (float[?, 2] y) {{
        v0 = Compress<axis=0>(x, m) {chain} y = Identity(v{len(steps)}) }}"""
    numbers = {"zero": 0, "two": 2, "first": [0], "last": [-1], "least": [-(2**62)], "pads": [1, 0, 2, 0]}
    x = np.random.default_rng(1).normal(size=(7, 2)).astype(np.float32)
    calls = ({"x": x[:n], "m": np.arange(n) % 3 < 2} for n in (7, 1, 4))
    agree(model_of(text, pair=floats(1, 2), **numbers), target, *calls, tolerance=1e-4)
