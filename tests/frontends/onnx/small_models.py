"""Writing ONNX models as text, and running them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import from_array

import pmlang as pm

TARGETS = ["reference", "cpu", "gpu"]
SOME_SLOW = ["reference", "cpu", pytest.param("gpu", marks=pytest.mark.slow)]
VECTOR = "g (float[n] x) => (float[?] y)"
LINEAR = "g (float[batch, 4] x) => (float[batch, 2] y) { r = Relu(x) y = MatMul(r, w) }"
W = np.arange(8, dtype=np.float32).reshape(4, 2)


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


def agree(model, target, *calls, tolerance=1e-5):
    """One compiled import gives ONNX Runtime's results, shapes and types for each set of feeds."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    compiled = pm.compile(pm.from_onnx(model), target=target)
    for feeds in calls:
        for got, expected in zip(compiled(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)
    return compiled


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)
