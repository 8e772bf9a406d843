"""The graph that a model becomes: its inputs, weights, names and outputs, or the message that refuses it."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import pmlang as pm
from pmlang.frontends.onnx import from_onnx_as_needed
from pmlang.frontends.onnx.reading import Model
from tests.frontends.onnx.small_models import LINEAR, TARGETS, VECTOR, W, floats, model_of, run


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


def test_float16_weights_and_an_initializer_listed_as_an_input():
    model = model_of(
        "g (float16[1, 4] x, float16[4, 2] w) => (float16[1, 2] y) { y = MatMul(x, w) }",
        w=W.astype("float16"),
    )
    x = np.ones((1, 4), np.float16)
    np.testing.assert_array_equal(run(model, x=x), x @ W.astype("float16"), strict=True)
    assert run(model, x=x, w=np.ones((4, 2))).tolist() == [[4, 4]]


@pytest.mark.parametrize(
    ("text", "opset", "error", "message"),
    [
        (
            VECTOR + "{ a = Optional(x) b = StringSplit(a) y = local.Own(b) }",
            18,
            pm.UnsupportedError,
            "Optional, StringSplit, local.Own",
        ),
        (VECTOR + "{ y = Add(x, x) }", 99, pm.UnsupportedError, "opset 99"),
        (VECTOR + "{ y = Relu<slope=2.0>(x) }", 18, pm.UnsupportedError, "no attribute 'slope'"),
        (VECTOR + "{ y = Add(x, z) }", 18, pm.FileFormatError, "gives a value to 'z'"),
        (VECTOR + "{ y = Add(x) }", 18, pm.FileFormatError, "Add 'y'.*needs 2 inputs"),
        (VECTOR + "{ a = Relu(y) y = Relu(a) }", 18, pm.FileFormatError, "depends on itself"),
        (VECTOR + "{ y = Squeeze(x) }", 18, pm.UnsupportedError, "dimension 'n'.*shapes="),
        (
            "g (float[a, b] x) => (float y) {c = Concat<axis=1>(x, x) y = SplitToSequence<axis=1>(c)}",
            18,
            pm.UnsupportedError,
            "SplitToSequence 'y'.*the named dimension 'b';",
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
    def imported(body):
        return from_onnx_as_needed(Model(model_of(VECTOR + body)), shapes, {})[0]

    assert imported("{ y = Squeeze(x) }")["y"].dims == (3,)
    assert imported("{ y = Neg(x) }")("y", x=floats(1, 2)).tolist() == [-1, -2]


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


@pytest.mark.parametrize(("kind", "axis", "block"), [("int4", 0, 32), ("uint4", 1, 16), ("int4", 1, 0)])
def test_large_4_bit_weights_take_half_a_byte_each(kind, axis, block, rng):
    codes = (rng.integers(0, 16, (128, 160)) - 8 * (kind == "int4")).astype(kind)
    shape = [size // block if at == axis else size for at, size in enumerate(codes.shape)] if block else 160
    scales = rng.random(shape, np.float32)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]> g (float[1, 128] x) => (float[1, 160] y) {{
            w = DequantizeLinear<axis={axis}, block_size={block}>(codes, scales)
            y = MatMul(x, w) }}"""
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (codes, scales), ("codes", "scales")))
    exe, x = pm.compile(pm.from_onnx(model), target="cpu"), rng.random((1, 128), np.float32)
    weights = codes.astype(np.float32) * (scales.repeat(block, axis) if block else scales)
    np.testing.assert_allclose(exe(x=x)["y"], x @ weights, atol=1e-3)
    assert sum(values.nbytes for values in exe.state.values()) == codes.size // 2 + scales.nbytes
