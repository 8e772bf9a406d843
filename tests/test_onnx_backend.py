import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from scipy import stats

import pmlang as pm
from pmlang import onnx_backend
from pmlang.frontends.onnx.reading import DTYPES
from tests.frontends.onnx.small_models import model_of

# In onnx 1.18 these cases have data that later releases correct.
SINCE_CORRECTED = (
    r"maxunpool_export_with_output_shape|qlinearmatmul_.D_int8|downsample_scales_.*_align_corners"
)
# These expect NumPy's own draws, where ONNX leaves the generator open.
RANDOM = r"bernoulli|training_dropout(_default)?(_mask)?$"
# These expect a rounding error of NumPy's float32 transform, twice their tolerance, where the result is 0.
INEXACT = r"test_dft_inverse"
SLOW_TARGETS = [pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "gpu")]


@cache
def plain_tensor_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    if onnx.__version__.startswith("1.18."):
        cases = [case for case in cases if not re.search(SINCE_CORRECTED, case.name)]
    return [
        case
        for case in cases
        if all(
            each.type.tensor_type.elem_type in DTYPES
            for each in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def outcome(case, target):
    try:
        prepared = onnx_backend.prepare(case.model, target=target)
        for inputs, outputs in case.data_sets:
            for got, expected in zip(prepared.run(inputs), outputs, strict=True):
                expected = (
                    onnx.numpy_helper.to_array(expected)
                    if isinstance(expected, onnx.TensorProto)
                    else expected
                )
                rtol = case.rtol
                if got.dtype == expected.dtype == "bfloat16":  # as ONNX's own runner compares them
                    got, expected, rtol = (
                        got.astype(np.float32),
                        expected.astype(np.float32),
                        max(rtol, 2**-6),
                    )
                np.testing.assert_allclose(got, expected, rtol, case.atol, strict=True)
    except pm.UnsupportedError:
        return "refused"
    except (AssertionError, pm.PmlangError):
        return "wrong"
    return "passed"


def check_cases(cases, target, least_passed):
    cases = [case for case in cases if not re.search(f"{RANDOM}|{INEXACT}", case.name)]
    outcomes = {case.name: outcome(case, target) for case in cases}
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    assert list(outcomes.values()).count("passed") >= least_passed


def test_every_fifth_node_case():
    cases = plain_tensor_cases()[::5]
    check_cases(cases, "reference", 0.9 * len(cases))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["reference", "cpu", "gpu"])
def test_all_node_cases(target):
    """The count is that of onnx 1.24, and of lavapipe for the GPU."""
    check_cases(plain_tensor_cases(), target, 1966)


def cases_like(pattern):
    return [case for case in plain_tensor_cases() if re.search(pattern, case.name)]


@pytest.mark.parametrize("target", ["reference", *SLOW_TARGETS])
def test_the_random_cases_have_the_right_distribution(target):
    for case in cases_like(RANDOM):
        ((inputs, expected),), prepared = case.data_sets, onnx_backend.prepare(case.model, target=target)
        runs = [np.array(column) for column in zip(*(prepared.run(inputs) for _ in range(100)))]
        assert [(run.dtype, run.shape[1:]) for run in runs] == [
            (array.dtype, array.shape) for array in expected
        ]
        if "dropout" in case.name:
            chance, is_one = np.full(inputs[0].shape, 1 - inputs[1]), runs[0] != 0
            np.testing.assert_allclose(runs[0], is_one * inputs[0] / chance, 1e-6)
            assert len(runs) == 1 or (runs[1] == is_one).all()
        else:  # the expanded form compares the other way
            chance, is_one = 1 - inputs[0] if "expanded" in case.name else inputs[0], runs[0] == 1
            assert (runs[0] == is_one).all()
        assert stats.binom.cdf(is_one.sum(0), 100, chance).min() > 1e-5
        assert stats.binom.sf(is_one.sum(0) - 1, 100, chance).min() > 1e-5


@pytest.mark.parametrize("target", ["reference", *SLOW_TARGETS])
def test_the_inverse_transforms_match_the_exact_result(target):
    for case in cases_like(INEXACT):
        ((inputs, _),) = case.data_sets
        exact = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
        (got,) = onnx_backend.prepare(case.model, target=target).run(inputs)
        np.testing.assert_allclose(got, np.stack([exact.real, exact.imag], -1), case.rtol, case.atol)


def test_a_fed_axis_may_change_between_runs():
    model = model_of(
        "g (float[n, 3] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims=0>(x, axes) }"
    )
    prepared = onnx_backend.prepare(model, target="reference")
    for rows, axis in [(2, 0), (2, 1), (4, 1), (2, 0)]:
        x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
        np.testing.assert_array_equal(prepared.run([x, np.array([axis])])["y"], x.sum(axis))


def test_a_fed_initializer_lasts_for_one_run():
    model = model_of("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }")
    prepared, x = onnx_backend.prepare(model, target="reference"), np.float32([3, 4])
    assert prepared.run({"x": x, "w": x}).y.tolist() == [9, 16]
    assert prepared.run([x]).y.tolist() == [3, 8]
    with pytest.raises(pm.FeedError, match="takes the inputs"):
        prepared.run([])


def test_an_input_without_a_shape_takes_that_of_each_feed():
    model = model_of("g (float[] x) => (float[] y) { y = Neg(x) }")
    assert not model.graph.input[0].type.tensor_type.HasField("shape")
    prepared = onnx_backend.prepare(model, target="reference")
    for x in (np.float32([1, 2]), np.float32([[3]])):
        np.testing.assert_array_equal(prepared.run([x]).y, -x, strict=True)


def test_run_node():
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    assert onnx_backend.run_node(node, [np.float32([-1, 2])], target="reference")[0].tolist() == [0, 2]
