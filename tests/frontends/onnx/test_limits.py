"""Small models that ask for vast work."""

import numpy as np
import onnx
import pytest

import pmlang as pm
from tests.frontends.onnx.small_models import model_of, run

ONE = "<value = int64[1] {1}>"


def loop(name, body, inputs='m, ""'):
    steps = f"b (int64 t{name}, bool c{name}, float[2] {name}0) => (bool d{name}, float[2] {name}1)"
    return f"Loop({inputs}, x) <body = {steps} {{ d{name} = Identity(c{name}) {name}1 = {body} }}>"


def function(number, body):
    return f'<domain: "local"> f{number} (p) => (q) {{ {body} }}'


PAIR = "g (float[2] x) => (float y)"
DOUBLING = "".join(function(k, f"r = local.f{k + 1}(p) q = local.f{k + 1}(r)") for k in range(30))
VAST = {
    "parts": "g (float[100000000] x) => (float y) { s = SplitToSequence(x) y = SequenceLength(s) }",
    "listed parts": f"{PAIR} {{ n = ConstantOfShape {ONE} (many) y = SplitToSequence(x, n) }}",
    "fed shape": "g (float[1] x, int64[100000000] s) => (float y) { y = Reshape(x, s) }",
    "computed size": f"{PAIR} {{ a = ConstantOfShape {ONE} (square) n = ReduceSum(a) y = Expand(x, n) }}",
    "functions": f"{PAIR} {{ y = local.f0(x) }} {DOUBLING} {function(30, 'q = Neg(p)')}",
    "nested loops": f"{PAIR} {{ y = {loop('a', loop('b', 'Concat<axis=0>(b0, x)'))} }}",
    "endless loop": f"{PAIR} {{ y = {loop('a', 'Neg(a0)', 'most, yes')} }}",
}


@pytest.mark.parametrize("case", VAST)
def test_vast_work_is_refused_before_it_is_done(case):
    numbers = {"many": [10**8], "square": [10**6, 10**6], "m": 1000, "most": 2**62, "yes": True}
    with pytest.raises(pm.LimitError, match=r"\d"):
        pm.from_onnx(model_of(VAST[case], **numbers))


@pytest.mark.parametrize(("counts", "error"), [([1] * 300, pm.LimitError), ([10**12, 1], pm.FileFormatError)])
@pytest.mark.filterwarnings("ignore:.x. is declared")
def test_an_svm_s_counts_are_checked_before_its_tables_are_made(counts, error):
    model = model_of("g (float[1, 2] x) => (int64[1] y) { y, s = ai.onnx.ml.SVMClassifier(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    settings = {"vectors_per_class": counts, "coefficients": [1.0, 1.0], "classlabels_ints": [0, 1]}
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in settings.items())
    with pytest.raises(error):
        pm.from_onnx(model)


@pytest.mark.parametrize("target", ["reference", "cpu", "gpu"])
@pytest.mark.parametrize("side", [2**33, 2**22])
def test_a_result_that_no_memory_holds_is_refused(target, side):
    model = model_of("g (float[1] x) => (float y) { y = Expand(x, s) }", s=[side, side])
    with pytest.raises((pm.LimitError, pm.DeviceError)):
        run(model, target, x=np.float32([1]))


def counting_to(last):
    steps = "b (int64 t, bool c, float n0, float[2] x0) => (bool d, float n1, float[2] x1)"
    body = f"{steps} {{ n1 = Add(n0, one) d = Less(n1, last) x1 = Add(x0, n1) }}"
    text = f'g (float[2] x) => (float[2] y) {{ n, y = Loop("", yes, zero, x) <body = {body}> }}'
    return model_of(text, yes=True, zero=np.float32(0), one=np.float32(1), last=np.float32(last))


def test_a_computed_condition_costs_the_same_at_each_step(monkeypatch):
    monkeypatch.setattr("pmlang.frontends.onnx.builder.MAX_EVALUATED", 100 * 2**14)
    y = run(counting_to(100), "reference", x=np.float32([0, 1]))
    assert y.tolist() == [5050, 5051]
