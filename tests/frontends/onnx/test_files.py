import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.numpy_helper import from_array
from onnx.reference import ReferenceEvaluator

import pmlang as pm
from pmlang.frontends.onnx import from_onnx_as_needed
from pmlang.frontends.onnx.__main__ import support_table

TARGETS = ["reference", "cpu", "gpu"]


def model_of(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>{text}')
    model.graph.initializer.extend(from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def run(model, target="reference", **feeds):
    return pm.compile(pm.from_onnx(model), target=target)(feeds)["y"]


def theirs(model, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def floats(*values):
    return np.array(values, np.float32)


ROW = "g (float[1, 1, n] x) => (float[1, 1, ?] y)"
VECTOR = "g (float[n] x) => (float[?] y)"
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


@settings(max_examples=150)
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


LINEAR = "g (float[batch, 4] x) => (float[batch, 2] y) { r = Relu(x) y = MatMul(r, w) }"
W = np.arange(8, dtype=np.float32).reshape(4, 2)


def test_a_fed_size_does_not_widen_floats():
    text = "g (float[4] x, int64[2] s) => (float[?] y) { r = Reshape(x, s) y = ReduceMean<keepdims=0>(r, a) }"
    got = run(model_of(text, a=[1]), x=floats(1, 2, 3, 4), s=np.array([-1, 2]))
    np.testing.assert_array_equal(got, floats(1.5, 3.5), strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_named_dimension_is_bound_by_feeds_or_by_shapes(target):
    graph = pm.from_onnx(model_of(LINEAR, w=W))
    executable = pm.compile(graph, target=target)
    for rows in (1, 3):
        np.testing.assert_array_equal(
            executable(x=np.ones((rows, 4)))["y"], np.ones((rows, 4), np.float32) @ W, strict=True
        )
    for shapes in ({"batch": 3}, {"x": (3, 4)}):
        assert pm.from_onnx(model_of(LINEAR, w=W), shapes=shapes)["y"].shape == (3, 2)
    with pytest.raises(pm.FeedError, match=r"'batch'.*shapes="):
        pm.to_program(graph)
    with pytest.raises(pm.UnknownNameError, match="did you mean 'batch'"):
        pm.from_onnx(model_of(LINEAR, w=W), shapes={"bacth": 1})
    with pytest.raises(pm.ShapeError, match=r"'x' is given the shape \(3, 5\)"):
        pm.from_onnx(model_of(LINEAR, w=W), shapes={"x": (3, 5)})


def test_each_operator_is_an_output_a_template_and_a_write(tmp_path):
    text = "net (float[1, 4, 1, 1] x) => (float[1, 2] y) "
    text += "{ r = Relu(x) f = Flatten(r) y = Gemm<transB=1>(f, w, b) }"
    onnx.save(model_of(text, w=W.T, b=floats(1, 2)), tmp_path / "small.v1.onnx")
    with pm.Node(name="outer") as outer:
        graph = pm.from_onnx(tmp_path / "small.v1.onnx")
    assert (graph.name, graph.op_name, graph.kwargs["outputs"], len(outer.nodes)) == (
        "small",
        "net",
        ["y"],
        0,
    )
    kinds = "input output relu write output coarse_flatten write state state output gemm write"
    assert [node.op_name for node in graph.nodes.values()] == kinds.split()
    np.testing.assert_array_equal(graph["w"].init_value, W)
    lowered = pm.from_onnx(tmp_path / "small.v1.onnx", lower=True)
    assert lowered("y/y(0, 1)", x=np.ones((1, 4, 1, 1))) == W[:, 1].sum() + 2


def test_an_input_that_a_sub_turns_into_an_output_is_a_state():
    text = 'g (float[2] "W:0", float[{}] g) => (float[?] y) {{ y = Sub("W:0", g) }}'
    new, result = pm.from_onnx(model_of(text.format(2)))(
        ["W:0", "y"], {"W:0": floats(5, 6), "g": floats(1, 2)}
    )
    assert new.tolist() == result.tolist() == [4, 4]
    assert pm.from_onnx(model_of(text.format("3, 2")))["W:0"].write_count == 0


def test_odd_names_odd_order_and_outputs_that_compute_nothing():
    text = """g (float[n] n, float[2] "a/b")
        => (float[n] y, float[n] n, float[2] same, int64[1] size, float[2] w, float k) {
        y = Add(y0, "ü 1") y0 = Neg(n) "ü 1" = Relu("a/b") same = Identity("a/b")
        size = Shape(n) k = Constant<value_float=2.0>() }"""
    results = pm.compile(pm.from_onnx(model_of(text, w=floats(7, 8))), target="reference")(
        {"n": floats(1, 2), "a/b": floats(-3, 4)}
    )
    expected = {"y": [-1, 2], "n": [1, 2], "same": [-3, 4], "size": [2], "w": [7, 8], "k": 2}
    assert {name: value.tolist() for name, value in results.items()} == expected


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


def test_float16_weights_and_an_initializer_listed_as_an_input():
    model = model_of(
        "g (float16[1, 4] x, float16[4, 2] w) => (float16[1, 2] y) { y = MatMul(x, w) }",
        w=W.astype("float16"),
    )
    x = np.ones((1, 4), np.float16)
    np.testing.assert_array_equal(run(model, x=x), x @ W.astype("float16"), strict=True)
    assert run(model, x=x, w=np.ones((4, 2))).tolist() == [[4, 4]]


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(model_of(LINEAR, w=W), path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


@pytest.mark.parametrize("target", TARGETS)
def test_external_data_is_found_beside_the_model_or_named(external, target):
    x = np.ones((1, 4), np.float32)
    np.testing.assert_array_equal(run(external, target, x=x), x @ W)
    assert pm.from_onnx(external, load_weights=False)["w"].init_value is None
    external.with_name("m.data").write_bytes(b"short")
    with pytest.raises(pm.FileFormatError, match=r"'m\.data' is too short"):
        pm.from_onnx(external)
    external.with_name("m.data").unlink()
    with pytest.warns(match=r"m\.data"):
        graph = pm.from_onnx(external, shapes={"batch": 1})
    assert graph["y"].shape == (1, 2)
    for call in (lambda: graph("y", x=x), lambda: pm.compile(graph, target=target)(x=x)):
        with pytest.raises(pm.FeedError, match=r"m\.data"):
            call()


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_may_not_leave_the_folder(external, way):
    outside = external.with_name("m.data").rename(external.parent.parent / "m.data")
    external.with_name("link").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = {
        "parent": "../m.data",
        "absolute": str(outside),
        "link": "link",
    }[way]
    external.write_bytes(model.SerializeToString())
    with pytest.raises(pm.FileFormatError, match="outside the model's folder"):
        pm.from_onnx(external)


def test_a_hub_cache_of_links_opens(external, tmp_path):
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).symlink_to(external.with_name(name))
    np.testing.assert_array_equal(pm.from_onnx(tmp_path / "m.onnx")["w"].init_value, W)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "isn't an ONNX model"),
        (b"<html>", "isn't an ONNX model"),
        (b"version https://git-lfs", "Git LFS"),
        (None, "can't read"),
    ],
)
def test_a_file_that_is_not_onnx(content, message, tmp_path):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(pm.FileFormatError, match=message):
        pm.from_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("text", "opset", "error", "message"),
    [
        (
            VECTOR + "{ a = Det(x) b = Unique(a) y = local.Own(b) }",
            18,
            pm.UnsupportedError,
            "Det, Unique, local.Own",
        ),
        (VECTOR + "{ y = Add(x, x) }", 6, pm.UnsupportedError, "opset 6"),
        (VECTOR + "{ y = Relu<slope=2.0>(x) }", 18, pm.UnsupportedError, "no attribute 'slope'"),
        (VECTOR + "{ y = Add(x, z) }", 18, pm.FileFormatError, "gives a value to 'z'"),
        (VECTOR + "{ y = Add(x) }", 18, pm.FileFormatError, "Add 'y'.*needs 2 inputs"),
        (VECTOR + "{ a = Relu(y) y = Relu(a) }", 18, pm.FileFormatError, "depends on itself"),
        (VECTOR + "{ y = Squeeze(x) }", 18, pm.UnsupportedError, "dimension 'n'.*--shape n=N"),
        (
            "g (float[a, b] x) => (float y) <int64[1] k = {1}> {c = Concat<axis=1>(x, x) y, i = TopK(c, k)}",
            18,
            pm.UnsupportedError,
            "TopK 'y'.*the named dimension 'b';",
        ),
        (
            "g (float[2] x, int64[1] a) => (float y) { y = Squeeze(x, a) }",
            18,
            pm.UnsupportedError,
            "input 'a'.*constants=",
        ),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", 18, pm.UnsupportedError, "STRING"),
        ("g (float[2, 3] x) => (float y) { y = MatMul(x, x) }", 18, pm.ShapeError, "MatMul 'y'.*3 and 2"),
        (
            VECTOR + '{ y = local.f(x) } <domain: "local"> f (p) => (q) { q = local.f(p) }',
            18,
            pm.LimitError,
            "deep",
        ),
    ],
)
def test_faults_are_named(text, opset, error, message):
    with pytest.raises(error, match=message):
        pm.from_onnx(model_of(text, opset))


@pytest.mark.parametrize("shapes", [{"n": (3,)}, {"x": (3,), "of_another_model": (2,)}])
def test_sizes_are_fixed_only_if_the_import_needs_them(shapes, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(model_of(VECTOR + "{ y = Squeeze(x) }"), path)
    assert from_onnx_as_needed(path, shapes)["y"].dims == (3,)
    onnx.save(model_of(VECTOR + "{ y = Neg(x) }"), path)
    assert from_onnx_as_needed(path, shapes)("y", x=floats(1, 2)).tolist() == [-1, -2]


def test_the_command_line_follows_its_own_advice(tmp_path):
    onnx.save(model_of(VECTOR + "{ y = Squeeze(x) }"), tmp_path / "m.onnx")
    command = [sys.executable, "-m", "pmlang", "run", tmp_path / "m.onnx", "-i", "x=[1,2]", "--target", "cpu"]
    assert "--shape n=N" in subprocess.run(command, capture_output=True, text=True).stderr
    subprocess.run([*command, "--shape", "n=2", "-o", tmp_path / "y.npz"], check=True)
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [1, 2]


@pytest.mark.parametrize("target", TARGETS)
def test_a_residual_denoiser_leaves_its_input_alone(target):
    executable = pm.compile(pm.from_onnx(model_of(VECTOR + "{ r = Relu(x) y = Sub(x, r) }")), target=target)
    for values, expected in [((1, -2), [0, -2]), ((-3, 4, 5), [-3, 0, 0])]:
        x = floats(*values)
        assert executable(x=x)["y"].tolist() == expected
        assert tuple(x) == values


def test_polymath_models(shared_data, rng):
    paths = sorted((shared_data / "polymath" / "onnx").glob("*.onnx"))
    assert len(paths) == 14
    for path in paths:
        with warnings.catch_warnings(
            action="ignore"
        ):  # most declare more features than they have weights for
            graph = pm.from_onnx(path)
        model = onnx.load(path)
        weights, feeds = {each.name for each in model.graph.initializer}, {}
        for each in (each for each in model.graph.input if each.name not in weights):
            shape = [size if isinstance(size, int) else 9 for size in graph[each.name].dims]
            feeds[each.name] = rng.random(shape, np.float32) * (5 if len(shape) == 2 else 1)
            each.type.tensor_type.ClearField("shape")
        results = pm.compile(graph, target="reference")(feeds)
        is_classical = model.graph.node[0].domain == "ai.onnx.ml"
        peer = (
            onnxruntime.InferenceSession(model.SerializeToString())
            if is_classical
            else ReferenceEvaluator(model)
        )
        for each, expected in zip(model.graph.output, peer.run(None, feeds)):
            expected = [list(row.values()) for row in expected] if isinstance(expected, list) else expected
            np.testing.assert_allclose(results[each.name], expected, 1e-4, 1e-4, err_msg=path.name)


def test_the_manual_lists_the_translated_operators():
    page = (Path(__file__).parents[3] / "docs" / "importing.md").read_text()
    listed = next(line for line in page.splitlines() if line.startswith("| Translated |"))
    current = next(line for line in support_table().splitlines() if line.startswith("| Translated |"))
    # An older onnx package knows fewer of them.
    assert set(current.replace(",", " ").split()) <= set(listed.replace(",", " ").split())
