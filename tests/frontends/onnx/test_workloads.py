"""What accelerator designers bring: quantized models, weights without data, and early opsets."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import pmlang as pm
from pmlang.backends import genesys
from tests.frontends.onnx.small_models import floats, model_of, normal, run, theirs

NETWORK = """g (float[1, 3, 8, 8] x) => (float[1, 5] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w, b) r = LeakyRelu<alpha=0.1>(a) s = Sigmoid(a) m = Mul(r, s)
    t = Add(m, a) c = Concat<axis=1>(t, r) p = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(c)
    g = GlobalAveragePool(p) f = Flatten(g) l = Gemm<transB=1>(f, v, d) y = Softmax(l) }"""


def network():
    return model_of(NETWORK, 13, w=normal(4, 3, 3, 3) / 4, b=normal(4), v=normal(5, 8), d=normal(5))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, pictures):
        self.feeds = iter({"x": picture} for picture in pictures)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(("kind", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_what_onnx_runtime_s_quantiser_writes(kind, per_channel, tmp_path):
    pictures, path = normal(4, 1, 3, 8, 8), tmp_path / "net.onnx"
    onnx.save(network(), path)
    # With unsigned data and signed weights, ONNX Runtime's sums saturate on some processors.
    kind = quantization.QuantType[kind]
    settings = {"activation_type": kind, "weight_type": kind, "per_channel": per_channel}
    quantization.quantize_static(
        path, path, Samples(pictures), quantization.QuantFormat.QOperator, **settings
    )
    model = onnx.load(path)
    assert len({node.op_type for node in model.graph.node if node.domain == "com.microsoft"}) == 9
    step, x = 1 / 255, pictures[0]  # of the quantized softmax
    np.testing.assert_allclose(run(model, x=x), theirs(model, x=x), atol=1.01 * step)
    executed = genesys.compile_graph(pm.from_onnx(model), samples=[{"x": x} for x in pictures]).simulate(
        {"x": x}
    )
    np.testing.assert_allclose(executed.outputs["y"], theirs(model, x=x), atol=5 * step)


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ("QLinearWhere(mask, u, s, z, u, t, z, t, z)", "uint8"),
        ("QLinearGlobalAveragePool<channels_last=1>(image, s, z, t, z)", "uint8"),
        ("QGemm<transA=1, alpha=0.5>(u, s, z, u, t, z)", "float"),
        ("MatMulIntegerToFloat(u, w, s, t, z, z, bias)", "float"),
        ("MatMulNBits<K=40, N=3, bits=4, block_size=16>(x, nibbles, scales)", "float"),
        ('MatMulNBits<K=40, N=3, bits=4, block_size=16>(x, nibbles, scales, zeros, "", bias)', "float"),
    ],
)
def test_onnx_runtime_s_other_quantized_operators(call, result):
    weights = {"u": octets(2, 4), "w": octets(4, 3), "image": octets(1, 3, 2, 4), "mask": octets(2, 4) > 99}
    weights |= {"s": np.float32(0.1307), "t": np.float32(0.2917), "z": np.uint8(7), "bias": normal(3)}
    weights |= {"nibbles": octets(3, 3, 8), "scales": normal(9), "zeros": octets(6)}
    model = model_of(f"g (float[2, 40] x) => ({result}[] y) {{ y = com.microsoft.{call} }}", **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    x = normal(2, 40)
    np.testing.assert_allclose(run(model, x=x), theirs(model, x=x), 1e-5, 1e-4, strict=True)


def test_a_large_4_bit_product_keeps_its_width():
    weights = {"nibbles": octets(130, 4, 16), "scales": normal(520) / 8, "zeros": octets(260)}
    call = "com.microsoft.MatMulNBits<K=128, N=130, bits=4, block_size=32>(x, nibbles, scales, zeros)"
    model, x = model_of(f"g (float[2, 128] x) => (float[] y) {{ y = {call} }}", **weights), normal(2, 128)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    exe = pm.compile(pm.from_onnx(model), target="cpu")
    np.testing.assert_allclose(exe(x=x)["y"], theirs(model, x=x), 1e-5, 1e-4, strict=True)
    assert sum(own.nbytes for own in exe.state.values()) == sum(own.nbytes for own in weights.values())


def qonnx_model(text, **weights):
    model = model_of(text.replace("q.", "qonnx.custom_op.general."), **weights)
    model.opset_import.append(onnx.helper.make_opsetid("qonnx.custom_op.general", 1))
    return model


@pytest.mark.parametrize(
    ("attributes", "bits", "expected"),
    [
        ("signed=1, narrow=1", 3, [-3, -2, -2, 0, 0, 1, 2, 3]),
        ('signed=1, narrow=0, rounding_mode="HALF_UP"', 3, [-4, -3, -2, 0, 1, 1, 3, 3]),
        ('signed=1, narrow=0, rounding_mode="DOWN"', 3, [-4, -2, -1, 0, 0, 1, 2, 3]),
        ('signed=0, narrow=1, rounding_mode="CEIL"', 3, [0, 0, 0, 0, 1, 2, 3, 6]),
        ("signed=1, narrow=0", 1, [-1, -1, -1, 1, 1, 1, 1, 1]),
    ],
)
def test_the_grid_of_a_quant(attributes, bits, expected):
    text = f"g (float[8] x) => (float[8] y) {{ y = q.Quant<{attributes}>(x, scale, zero, bits) }}"
    model = qonnx_model(text, scale=np.float32(0.5), zero=np.float32(1), bits=np.float32(bits))
    steps = floats(-9, -2.5, -1.6, 0, 0.5, 1.2, 2.5, 9)
    np.testing.assert_array_equal(run(model, x=(steps - 1) / 2), (floats(*expected) - 1) / 2, strict=True)


def test_a_network_from_finn_runs_on_genesys():
    text = """g (float[4, 32] x) => (float[4, 8] y) { a = q.Quant<signed=1, narrow=0>(x, half, zero, four)
        signs = q.BipolarQuant(w, scales) h = MatMul(a, signs) y = Relu(h) }"""
    x, w, scales = normal(4, 32), normal(32, 8), 1 + abs(normal(1, 8))
    numbers = {"half": np.float32(0.5), "zero": np.float32(0), "four": np.float32(4)}
    graph = pm.from_onnx(qonnx_model(text, w=w, scales=scales, **numbers))
    expected = np.maximum(np.round(2 * x).clip(-8, 7) / 2 @ (np.sign(w) * scales), 0)
    np.testing.assert_allclose(graph("y", x=x), expected, atol=1e-5)
    executed = genesys.compile_graph(graph, samples=[{"x": x}]).simulate({"x": x})
    np.testing.assert_allclose(executed.outputs["y"], expected, atol=0.02 * expected.max())


def test_weights_that_have_only_a_shape_are_timed():
    whole = network()
    bare = onnx.ModelProto.FromString(whole.SerializeToString())
    for tensor in bare.graph.initializer:
        tensor.ClearField("raw_data")
    with pytest.warns(UserWarning, match="no data for 'w'"):
        graph = pm.from_onnx(bare)
    assert (
        genesys.compile_graph(graph).simulate().cycles
        == genesys.compile_graph(pm.from_onnx(whole)).simulate().cycles
    )
    with pytest.raises(pm.MissingValueError, match="no data for"):
        graph("y", x=normal(1, 3, 8, 8))


def test_a_setting_without_data_is_read_from_the_declared_shape():
    model = model_of("g (float[2, 6] x) => (float[3, 4] y) { r = Reshape(x, s) y = Relu(r) }", s=[3, 4])
    model = onnx.shape_inference.infer_shapes(model)
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.warns(UserWarning, match="no data for 's'"):
        assert run(model, x=normal(2, 6)).shape == (3, 4)


@pytest.mark.parametrize("opset", [1, 4, 6])
def test_an_early_opset_keeps_its_meaning(opset):
    text = """g (float[2, 3, 2] x, float[3] b, float[6, 2] w, float[2] c) => (float[2, 2] y) {
        a = Add<broadcast=1, axis=1>(x, b) r = Elu(a) f = Flatten(r) y = Gemm<broadcast=1>(f, w, c) }"""
    x, b, w, c = normal(2, 3, 2), normal(3), normal(6, 2), normal(2)
    expected = np.where((a := x + b[:, None]) > 0, a, np.expm1(a)).reshape(2, 6) @ w + c
    np.testing.assert_allclose(run(model_of(text, opset), x=x, b=b, w=w, c=c), expected, atol=1e-5)
