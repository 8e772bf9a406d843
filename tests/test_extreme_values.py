"""Infinities, NaN, exact zeros and the ends of a type's range, in every form of a program."""

import numpy as np
import pytest

import pmlang as pm
from pmlang.ir import Reduce

inf, nan = np.inf, np.nan
TARGETS = ["reference", "cpu", "gpu"]
FORMS = ["called", "lowered", *TARGETS]


def run(form, graph, name, **feeds):
    if form in TARGETS:
        return pm.compile(graph, [name], form)(feeds)[name]
    return (pm.Lower({})(graph) if form == "lowered" else graph)(name, feeds)


def applying(template, shape, **settings):
    with pm.Node(name="applied") as graph:
        size = pm.parameter("n") if shape is None else None
        template(pm.input("x", shape or (size,)), pm.output("y"), **settings)
    return graph


def gradient_of(graph, variable="x"):
    """Of the sum of the output y."""
    with graph:
        at = pm.indices(*graph["y"].dims)
        pm.output("loss").write(pm.sum(at, graph["y"][at]))
    return pm.grad(graph, "loss", [variable])


@pytest.mark.parametrize("form", FORMS)
def test_running_products_stay_in_range_when_their_parts_do_not(form):
    x = np.ones((6, 300), np.float32)
    x[0], x[1] = [0, *[2] * 299], [1e38, *[0.5] * 248, *[-2] * 51]
    x[2, :4], x[3, :4] = [1e-30, 1e30, 1e30, 1e-30], [1e30, 1e-30, 1e-30, 1e30]
    x[4, :5], x[5, :4] = [inf, 1e-30, 1e-30, -1, 0], [3, 1e30, 1e30, nan]
    with np.errstate(all="ignore"):
        expected = np.cumprod(x, axis=1)
    y = run(form, applying(pm.cumulative_prod, x.shape, axis=1), "y", x=x)
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    assert y.dtype == np.float32


@pytest.mark.parametrize("shape", [(5,), None])
@pytest.mark.parametrize(
    "x",
    [
        np.float64([1e-300, 1e300, 1e300, 1e-300, 0]),
        np.float16([2**-14, 2**14, 2**14, 2**-14, 3]),
        np.int8([100, -100, 100, 3, 0]),
        np.uint64([2**40, 3, 2**30, 7, 1]),
    ],
    ids=lambda x: x.dtype.name,
)
def test_running_products_of_every_type_and_of_a_length_that_is_open(x, shape):
    y, expected = applying(pm.cumulative_prod, shape)("y", x=x), np.cumprod(x)
    assert y.dtype == expected.dtype
    np.testing.assert_allclose(y, expected, rtol=1e-15)


def test_a_scan_of_an_open_length_takes_log_n_stages():
    compiled, x = (
        pm.compile(applying(pm.cumulative_sum, None, reverse=True), target="reference"),
        np.ones(5000),
    )
    np.testing.assert_array_equal(compiled(x=x)["y"], np.arange(5000, 0, -1))
    assert sum(statement.points for statement in compiled.program.statements) < 100 * len(x)


def test_the_gradient_of_running_products_through_a_zero():
    graph = gradient_of(applying(pm.cumulative_prod, (5,)))
    assert graph("x_grad", x=np.float32([2, 0, 3, 4, 5])).tolist() == [1, 152, 0, 0, 0]


@pytest.mark.parametrize("form", ["called", *TARGETS])
def test_a_product_stays_in_range_when_its_parts_do_not(form):
    x = np.float32([[0, *[2] * 2999], [1e-30, -1e30] * 1499 + [3, 1], [inf, *[0.5] * 2999], [0, inf] * 1500])
    y = run(form, applying(pm.reduce_prod, x.shape, axes=1, keepdims=False), "y", x=x)
    np.testing.assert_allclose(y, [0, -3, inf, nan], rtol=1e-2)


def test_a_long_sum_of_products_keeps_its_digits():
    with pm.Node(name="dot") as graph:
        pm.output("y").write(pm.input("x", (10**6,)) @ pm.input("w", (10**6, 2)))
    y = graph("y", x=np.full(10**6, 0.1, "f"), w=np.ones((10**6, 2), "f"))
    np.testing.assert_allclose(y, 1e5, rtol=1e-4)


PRODUCTS = [
    ([0, 1e20, 1e20, 1], [inf, 0, 0, 0]),
    ([0, 1e20, 1e20, 1e20], [inf, 0, 0, 0]),
    ([inf, 1, -2, 3], [-6, -inf, inf, -inf]),
    ([inf, 0, 2, 1], [0, inf, nan, nan]),
    ([inf, -inf, 2, 1], [-inf, inf, -inf, -inf]),
    ([nan, 2, 3, 1], [6, nan, nan, nan]),
    ([0, 0, 1e30, 1e30], [0, 0, 0, 0]),
    ([1e30, -1e30, 1, 1], [-1e30, 1e30, -inf, -inf]),
    ([1e-30, 1e-30, 2, 1], [2e-30, 2e-30, 0, 0]),
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_scattered", [False, True])
def test_a_product_s_gradient_is_the_product_of_the_other_terms(form, is_scattered):
    x, expected = np.float32(PRODUCTS).swapaxes(0, 1)
    with pm.Node(name="product") as graph:
        terms, y, (i, k) = pm.input("x", x.shape), pm.output("y", (len(x),)), pm.indices(*x.shape)
        y[i] = 1.0 if is_scattered else pm.prod([k], terms[i, k])
        if is_scattered:
            pm.write(terms[i, k], [i], y, "mul")
    np.testing.assert_allclose(run(form, gradient_of(graph), "x_grad", x=x), expected, rtol=1e-4)


@pytest.mark.parametrize("form", ["called", "lowered", "cpu", "gpu"])
@pytest.mark.parametrize(
    ("template", "x", "slope"),
    [
        (pm.elem_sinh, [100, -100, 89, 0, 200, inf], np.cosh),
        (pm.elem_cosh, [100, -100, 89, 1e-4, 0, -inf], np.sinh),
        (pm.elem_asin, [1, -1, 0.5, 0], lambda x: (1 - x * x) ** -0.5),
        (pm.elem_acos, [1, -1, 0.5, 0], lambda x: -((1 - x * x) ** -0.5)),
    ],
)
def test_an_infinite_slope_is_not_nan(form, template, x, slope):
    with np.errstate(all="ignore"):
        expected = np.float32(slope(np.float64(x)))
    found = run(form, gradient_of(applying(template, (len(x),))), "x_grad", x=np.float32(x))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("form", ["called", *TARGETS])
@pytest.mark.parametrize(("taps", "stride", "is_gradient"), [(3, 1, True), (4, 2, True), (3, 2, False)])
def test_an_infinite_tap_reaches_only_its_own_positions(form, taps, stride, is_gradient):
    w, steps = np.ones((10, 10, taps), np.float32), (12 + 2 - taps) // stride + 1
    with pm.Node(name="convolution") as graph:
        x = pm.input("x", (1, 10, 12 if is_gradient else steps))
        template = pm.conv if is_gradient else pm.conv_transpose
        template(x, pm.input("w", w.shape), pm.output("y"), stride=stride, pad=1)
    graph, name = (gradient_of(graph), "x_grad") if is_gradient else (graph, "y")
    compiled = graph if form == "called" else pm.compile(graph, [name], form)
    for tap in (inf, 1):
        w[2, 3, 0], expected, feeds = tap, np.zeros((10, 20)), {"x": np.ones(x.dims, np.float32), "w": w}
        for step in range(steps):
            expected[:, step * stride :][:, :taps] += w.sum(0)
        (found,) = compiled(name, feeds) if form == "called" else compiled(feeds)[name]
        np.testing.assert_array_equal(found, expected[:, 1 : 1 + found.shape[1]])


def test_the_form_as_written_takes_the_same_weights_and_state():
    with pm.Node(name="counted") as graph:
        calls, w = pm.state("calls", init_value=np.float32([0])), pm.state("w", np.full((9, 9, 3), inf, "f"))
        pm.conv_transpose(pm.input("x", (1, 9, 9)), w, pm.output("y"))
        calls.write(calls + 1)
    compiled = pm.compile(graph, target="cpu")
    assert np.isposinf(compiled.launch(x=np.ones((1, 9, 9), np.float32))["y"]).all()
    assert compiled.state["calls"] == 1


@pytest.mark.parametrize("a", [1e30, inf])
def test_three_factors_are_multiplied_in_the_written_order(a):
    with pm.Node(name="three") as graph:
        i, j, k = pm.indices(3, 3, 3)
        p, q, r = pm.input("p", (3, 3)), pm.input("q", (3, 3)), pm.input("r", (3,))
        pm.output("y")[i] = pm.sum([j, k], p[i, k] * q[k, j] * r[j])
    p, q, r = np.full((3, 3), a, "f"), np.full((3, 3), 1e-30, "f"), np.float32([2e-30, -1e-30, 1e-30])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(graph("y", p=p, q=q, r=r), (p[:, :, None] * q * r).sum((1, 2)), rtol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("template", "settings"),
    [
        (lambda x, y: pm.layer_norm(x, None, None, y), {}),
        (lambda x, y: pm.rms_norm(x, None, y), {}),
        (pm.lp_norm, {}),
        (pm.reduce_mean, {"axes": 1}),
        (pm.log_softmax, {"axis": 1}),
        (pm.rotary_embedding, {"offset": 5001}),
    ],
)
def test_float16_arrays_are_worked_on_in_float32(target, template, settings):
    x = np.float32([[300, -300, 10, 0], [4e4, 4e4, 4e4, 0]])
    graph = applying(template, x.shape, **settings)
    y = pm.compile(graph, target=target, dtype="float16")(x=x)["y"]
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, graph("y", x=x), rtol=4e-3, atol=1e-3)


@pytest.mark.parametrize("form", FORMS)
def test_float16_values_that_land_together_add_up_in_float32(form):
    with pm.Node(name="counts") as graph:
        x, ids, (i,) = pm.input("x", (5000,)), pm.input("ids", (5000,)), pm.indices(5000)
        pm.scatter_add(y := pm.output("y", (2,)), [ids[i]], x[i])
        pm.scatter_add(y, [i // 5000 + 1], x[i])
    y = run(form, graph, "y", x=np.ones(5000, np.float16), ids=np.zeros(5000, np.int32))
    assert y.dtype == np.float16 and y.tolist() == [5000, 5000]


@pytest.mark.parametrize("form", ["called", *TARGETS])
def test_a_negative_attention_offset_may_be_a_parameter(form, rng):
    def attending(offset):
        with pm.Node(name="attending") as graph:
            x = pm.input("x", (1, 1, 4, 2))
            pm.attention(x, x, x, pm.output("y"), causal=True, offset=offset or pm.parameter("offset"))
        return graph

    x = np.float32(rng.normal(size=(1, 1, 4, 2)))
    found = run(form, attending(None), "y", x=x, offset=-2)
    np.testing.assert_allclose(found, attending(-2)("y", x=x), rtol=1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5, -1.5])
def test_a_fractional_power_ignores_the_sign_of_an_infinity_or_a_zero(form, exponent):
    graph, x = applying(pm.elem_pow, (4,), exp=exponent), np.float32([-inf, -0.0, -4, 4])
    expected = [*([inf, 0] if exponent > 0 else [0, inf]), nan, 4**exponent]
    np.testing.assert_allclose(run(form, graph, "y", x=x), expected, rtol=1e-5)


def written(value, i):
    (variable := pm.temp(shape=(4,)))[i] = value
    return variable


def overwritten(picked, x, i, k):
    (variable := written(picked, i))[3] = 1.0
    return variable[i]


# Only the last of the four gathered elements is out of range, and k covers the first two.
GATHERS = {
    "times zero": (True, lambda picked, x, i, k: pm.cast("int32", picked) * 0),
    "between equals": (True, lambda picked, x, i, k: pm.where(picked > 0, x[i], x[i])),
    "sliced": (False, lambda picked, x, i, k: (grown := written(pm.exp(picked), i))[k] + grown[1 - k]),
    "masked": (False, lambda picked, x, i, k: pm.where(x[i] < 3, (y := written(picked * 2, i))[i], y[0])),
    "summed and sliced": (False, lambda picked, x, i, k: written(pm.sum([k], picked * x[k]), i)[k]),
    "summed and kept": (True, lambda picked, x, i, k: written(pm.sum([k], picked * x[k]), i)[k + 2]),
    "overwritten": (False, overwritten),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", GATHERS)
def test_a_bad_subscript_fails_just_if_a_result_is_computed_from_it(form, case):
    (fails, formula), x = GATHERS[case], np.float32([1, 2, 3, 4])
    with pm.Node(name="gather") as graph:
        values, ids, (i, k) = pm.input("x", (4,)), pm.input("ids", (4,)), pm.indices(4, 2)
        value = formula(values[ids[i]], values, i, k)
        pm.output("y")[value.domain] = value
    if fails:
        with pytest.raises(pm.SubscriptError):
            run(form, graph, "y", x=x, ids=np.int32([0, 1, 2, 9]))
    else:
        found = run(form, graph, "y", x=x, ids=np.int32([0, 1, 2, 9]))
        np.testing.assert_allclose(found, graph("y", x=x, ids=[0, 1, 2, 3]), rtol=1e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block", [16, 4])
def test_a_guarded_sum_is_computed_once_and_only_if_it_is_chosen(form, block):
    with pm.Node(name="shares") as graph:
        x, p, (i, b, j) = pm.input("x", (16,)), pm.input("p", (16,)), pm.indices(16, 16 // block, block)
        total = pm.sum([j], x[p[j]]) if block == 16 else pm.sum([j], x[p[b * block + j]])[i // block]
        pm.output("y")[i] = pm.where(i >= 0, pm.where(x[i] > 12, x[i] / total, 0), 1)
    x, p = np.arange(16, dtype=np.float32), np.arange(16, dtype=np.int32)
    statements = pm.to_program(graph, feeds={"x": x, "p": p}).program.statements
    assert max(statement.points for statement in statements if isinstance(statement.body, Reduce)) == 16
    np.testing.assert_allclose(run(form, graph, "y", x=x, p=p), (x > 12) * x / x[-block:].sum(), rtol=1e-5)
    assert not run(form, graph, "y", x=-x, p=p + 99).any()
    with pytest.raises(pm.SubscriptError):
        run(form, graph, "y", x=x, p=p + 1)
