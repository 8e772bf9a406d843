"""Errors, widening and refusals, and models that bring their own scales."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import pmlang as pm
from pmlang.backends.genesys import compile_graph
from tests.backends.genesys.graphs import array_of, cosine, executed, on_chip


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def two_layers(first, second):
    with pm.Node(name="net") as graph:
        hidden = pm.temp("hidden")
        pm.matmul(pm.input("x", (6, len(first))), pm.state("w", first), hidden, name="first")
        pm.matmul(hidden, pm.state("v", second), pm.output("y"), name="second")
    return graph


@pytest.fixture
def plain(rng):
    return two_layers(normal(rng, 20, 24), normal(rng, 24, 5)), {"x": normal(rng, 6, 20)}


def test_a_run_reports_its_error_on_the_samples(plain):
    graph, feeds = plain
    run = executed(graph, feeds)
    real = graph("y", feeds)
    assert run.error == pytest.approx(
        np.linalg.norm(run.outputs["y"] - real) / np.linalg.norm(real), rel=1e-3
    )
    assert 0 < run.layers[0].error < 0.03 and run.layers[1].error == pytest.approx(run.error, rel=1e-3)
    assert run.report()["errors"] == {"y": run.error} and not run.widened
    assert compile_graph(graph).simulate().error is None


def test_an_outlier_widens_the_layer_that_it_would_swamp(rng):
    first, second = normal(rng, 20, 24), normal(rng, 24, 5)
    first[:, 0], second[0] = 300 * first[:, 0], 0
    graph, feeds = two_layers(first, second), {"x": normal(rng, 6, 20)}
    run, narrow = (executed(graph, feeds, array_of(8), tolerance=limit) for limit in (0.04, np.inf))
    assert narrow.error > 0.3 and run.error < 0.04 and len(run.widened) == 1
    assert [layer.array_steps for layer in run.layers if layer.unit == "array"] == [
        narrow.layers[0].array_steps,
        2 * narrow.layers[1].array_steps,
    ]


def test_a_large_channel_gets_a_scale_of_its_own_and_no_second_pass(rng):
    first, second = normal(rng, 20, 24), normal(rng, 24, 5)
    first[:, 0], second[0] = 100 * first[:, 0], second[0] / 100
    graph, feeds = two_layers(first, second), {"x": normal(rng, 6, 20)}
    run, narrow = executed(graph, feeds), executed(graph, feeds, tolerance=np.inf)
    assert narrow.error > 0.15 and run.error < 0.06 and len(run.balanced) == 1 and not run.widened
    assert [layer.array_steps for layer in run.layers] == [layer.array_steps for layer in narrow.layers]


def test_scores_are_widened_until_their_top_choices_stay(rng):
    """A large offset, as a language model's logits have, makes any error look small."""
    first, second = normal(rng, 20, 24), normal(rng, 24, 30)
    x = normal(rng, 200, 20) * np.where(np.arange(200) == 0, 40, 1).astype("f")[:, None]
    with pm.Node(name="scores") as graph:
        pm.output("y").write(
            pm.maximum(pm.input("x", x.shape) @ pm.state("a", first), 0) @ pm.state("b", second) + 1000
        )
    run, narrow = executed(graph, {"x": x}), executed(graph, {"x": x}, tolerance=np.inf)
    same = [np.mean(one.outputs["y"].argmax(-1) == graph("y", {"x": x}).argmax(-1)) for one in (run, narrow)]
    assert narrow.error < 0.01 and same[1] < 0.9 < same[0]


def test_what_widening_cannot_mend_is_refused_by_name(rng):
    first, second = normal(rng, 20, 24), normal(rng, 24, 5)
    first[:, 0], second[0] = 1e7 * first[:, 0], 0
    with pytest.raises(pm.AccuracyError, match=r"'y' is off by \d+%.* arises in 'second'"):
        compile_graph(two_layers(first, second), samples=[{"x": normal(rng, 6, 20)}])


def test_a_function_whose_range_is_too_great_goes_to_the_host():
    with pm.Node(name="steep") as graph:
        pm.output("y", (50,)).write(pm.log(1 + pm.exp(pm.input("x", (50,)))))
    x = np.linspace(-70, 70, 50, dtype=np.float32)
    run = executed(graph, {"x": x})
    np.testing.assert_allclose(run.outputs["y"], np.logaddexp(0, x), atol=0.3)
    assert run.host_steps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: np.where(x > 1.5, np.nan, x), "'x' holds a NaN"),
        (lambda x: np.where(x > 1.5, -np.inf, x), "'x' reaches inf"),
        (lambda x: 100 * x, "'x' reaches .* most of it would be lost"),
        (lambda x: x / 1e4, "'x' reaches only .* would round to 0"),
    ],
)
def test_feeds_that_integers_cannot_stand_for_are_refused(plain, change, message):
    graph, feeds = plain
    program = compile_graph(graph, samples=[feeds])
    for call in (program.simulate, program.memory_image):
        with pytest.raises(pm.FeedError, match=message):
            call({"x": change(feeds["x"])})
    assert cosine(program.simulate(x=1.3 * feeds["x"]).outputs["y"], graph("y", feeds)) > 0.99


def test_a_nan_is_refused_by_a_stored_quantized_graph_too(plain):
    graph, feeds = plain
    with pytest.raises(pm.FeedError, match="holds a NaN"):
        compile_graph(pm.quantize(graph, [feeds])).simulate(x=np.full((6, 20), np.nan, "f"))


def test_a_norm_of_values_far_smaller_than_the_samples(rng):
    with pm.Node(name="normed") as graph:
        pm.layer_norm(pm.input("x", (4, 70)), None, None, pm.output("y"))
    small = normal(rng, 4, 70) / 100
    run = compile_graph(graph, samples=[{"x": normal(rng, 4, 70)}]).simulate(x=small)
    np.testing.assert_allclose(run.outputs["y"], graph("y", x=small), atol=0.02)


def test_scores_that_all_look_like_a_mask_are_refused(rng):
    with pm.Node(name="shares") as graph:
        pm.softmax(pm.input("x", (9,)), pm.output("y"))
    with pytest.raises(pm.FeedError, match="'x' lies wholly below"):
        compile_graph(graph, samples=[{"x": normal(rng, 9)}]).simulate(x=normal(rng, 9) - 1e5)


def test_zeros_calibrate_nothing(plain, rng):
    graph, feeds = plain
    with pytest.raises(pm.FeedError, match="'x' is 0 throughout the samples"):
        compile_graph(graph, samples=[{"x": 0 * feeds["x"]}])
    with pm.Node(name="step") as graph:
        pm.output("y").write(
            (pm.input("x", (6, 20)) + pm.input("h", (6, 20))) @ pm.state("w", normal(rng, 20, 4))
        )
    feeds["h"] = 0 * feeds["x"]
    program = compile_graph(graph, samples=[feeds])
    assert cosine(program.simulate(feeds).outputs["y"], graph("y", feeds)) > 0.999
    with pytest.raises(pm.FeedError, match=r"'h' reaches .* 0 throughout the samples"):
        program.simulate(x=feeds["x"], h=feeds["x"])


@pytest.mark.parametrize("rate", [0, 0.01])
def test_a_training_step_moves_the_weights_as_floats_would(rate, rng):
    network = pm.models.lenet(batch=4)
    graph = pm.create_training_graph(network, learning_rate=rate)
    feeds = {"input": normal(rng, *network.nodes["input"].shape), "target": rng.integers(0, 10, 4)}
    assert compile_graph(graph).simulate().layers
    trainer = pm.compile(graph, target="reference")
    trainer(feeds)
    outputs = compile_graph(graph, samples=[feeds]).simulate(feeds).outputs
    names = [name for name in outputs if name.endswith("weight")]
    for name in names:
        before = graph.nodes[name].init_value
        if rate:
            assert cosine(outputs[name] - before, trainer.state[name] - before) > 0.97
        else:
            np.testing.assert_array_equal(outputs[name], before)
    assert names


def onnx_model(nodes, x, result_type, **constants):
    typed = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    result = helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(np.dtype(result_type)), None)
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "quantized", [typed], [result], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def on_both(model, x, config=None):
    """A simulation without samples, and ONNX Runtime's result."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})
    return compile_graph(pm.from_onnx(model), config).simulate(x=x), expected


@pytest.mark.parametrize(
    ("data", "x_zero", "weights", "w_zero", "cycles"),
    [
        ("int8", 0, "int8", 0, 22_000),
        ("int8", -128, "int8", 0, 22_000),
        ("uint8", 77, "int8", 0, 22_000),
        ("uint8", 128, "uint8", 128, 22_000),
        ("uint8", 3, "uint8", 120, 50_000),
    ],
)
def test_zero_points_fold_into_the_bias(data, x_zero, weights, w_zero, cycles, rng):
    x = rng.integers(0, 256, (1, 32, 32, 32)).astype(data)
    w = (rng.integers(-60, 60, (64, 32, 3, 3)) + w_zero).astype(weights)
    settings = {"xs": np.float32(0.02), "xz": np.array(x_zero, data), "w": w}
    settings |= {"ws": rng.uniform(0.001, 0.002, 64).astype("f"), "wz": np.array(w_zero, weights)}
    settings |= {"ys": np.float32(0.07), "yz": np.array(9, data), "b": rng.integers(-999, 999, 64, np.int32)}
    node = helper.make_node("QLinearConv", ["x", *settings], ["y"], pads=[1] * 4)
    run, expected = on_both(onnx_model([node], x, data, **settings), x)
    difference = np.abs(run.outputs["y"].astype(int) - expected)
    assert difference.max() <= 1 and difference.mean() < 1e-3
    assert on_chip(run) < cycles and not run.host_steps


def test_exact_ties_round_to_the_even_number(rng):
    x, half = rng.integers(-9, 9, (8, 5)).astype("int8"), np.float32(0.5)
    settings = {"xs": half, "xz": np.int8(1), "w": rng.integers(-9, 9, (5, 7)).astype("int8"), "ws": half}
    settings |= {"wz": np.int8(0), "ys": half, "yz": np.int8(3)}
    run, expected = on_both(
        onnx_model([helper.make_node("QLinearMatMul", ["x", *settings], ["y"])], x, "int8", **settings), x
    )
    np.testing.assert_array_equal(run.outputs["y"], expected)


@pytest.mark.parametrize("values", [[[200, 3]], [[-5, 3], [0.5, 9]]])
def test_dynamic_quantization_gives_onnx_runtimes_integers(values):
    x, w = np.array(values, "f"), np.array([[1, -2, 50], [3, 4, -60]], "int8")
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["steps", "scale", "zero"]),
        helper.make_node("MatMulInteger", ["steps", "w", "zero"], ["y"]),
    ]
    run, expected = on_both(onnx_model(nodes, x, "int32", w=w), x)
    np.testing.assert_array_equal(run.outputs["y"], expected)
    assert run.layers[0].unit == "array" and len(run.host_steps) <= 2


@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
def test_a_model_from_onnx_runtimes_quantizer_keeps_its_scales(activations, rng, tmp_path):
    from onnxruntime import quantization

    x = normal(rng, 1, 3, 12, 12)
    nodes = [
        helper.make_node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4),
        helper.make_node("Relu", ["c1"], ["r1"]),
        helper.make_node("Conv", ["r1", "w2"], ["c2"], pads=[1] * 4),
        helper.make_node("Add", ["c2", "r1"], ["sum"]),
        helper.make_node("MaxPool", ["sum"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("GlobalAveragePool", ["pooled"], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w3", "b3"], ["y"]),
    ]
    weights = {"w1": normal(rng, 16, 3, 3, 3), "b1": normal(rng, 16), "w2": normal(rng, 16, 16, 3, 3) / 9}
    onnx.save(
        onnx_model(nodes, x, "f", **weights, w3=normal(rng, 16, 5), b3=normal(rng, 5)), tmp_path / "real.onnx"
    )

    class Samples(quantization.CalibrationDataReader):
        remaining = iter([{"x": x}])

        def get_next(self):
            return next(self.remaining, None)

    kinds = {
        "quant_format": quantization.QuantFormat.QDQ,
        "activation_type": quantization.QuantType[activations],
    }
    quantization.quantize_static(
        tmp_path / "real.onnx", tmp_path / "int.onnx", Samples(), per_channel=True, **kinds
    )
    run, expected = on_both(onnx.load(tmp_path / "int.onnx"), x, array_of(8))
    np.testing.assert_allclose(run.outputs["y"], expected, atol=1.01 * np.ptp(expected) / 255)
    assert not run.host_steps and len(run.layers) <= 6
