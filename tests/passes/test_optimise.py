import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.ir import Reduce, Role
from pmlang.ir.verify import verify
from pmlang.passes.optimise import UnfoldableError, optimise, regions, require_foldable
from pmlang.passes.precompute import split
from pmlang.reference import evaluate, run_statements
from tests.random_programs import assert_matches, random_programs
from tests.tolerance import assert_as_written

N = 64


def optimised(formula, data, weights=None, fast_math=False):
    """(the optimised values, the values as written, the report, the program that runs at each call)."""
    feeds = {name: np.asarray(value, np.float32) for name, value in (data | (weights or {})).items()}
    with pm.Node(name="formula") as graph:
        arrays = {name: pm.input(name, shape=feeds[name].shape) for name in data}
        arrays |= {name: pm.state(name, init_value=feeds[name]) for name in weights or {}}
        value = formula(*pm.indices(N, N, N, N), **arrays)
        pm.output("y")[value.domain] = value
    program = pm.to_program(graph, ["y"], feeds).program
    faster, report = optimise(program, fast_math)
    _, rest = split(verify(faster), [each for each, role in faster.inputs.items() if role is Role.WEIGHT])
    return evaluate(faster, feeds)["y"], evaluate(program, feeds)["y"], report, rest


def chain(i, j, k, _, a, b, x):
    return pm.sum([j], pm.sum([k], a[i, k] * b[k, j]) * x[j])


def scaled_product(i, j, k, _, a, b, x):
    return pm.sum([k], a[i, k] * b[k, j] * x[i])


def separable(i, j, k, _, a, b, x):
    return pm.sum([j, k], x[i] * b[j, k])


def divided(i, j, k, _, a, b, x):
    return pm.sum([k], a[i, k] * b[k, j] / x[j])


def normalised(i, j, k, _, x, w, b, mean, deviation, gamma):
    return (pm.sum([k], x[i, k] * w[j, k]) + b[j] - mean[j]) / deviation[j] * gamma[j] + b[j]


@pytest.mark.parametrize(
    ("formula", "rule"),
    [
        (chain, "reorder chain"),
        (scaled_product, "hoist factor"),
        (separable, "hoist factor"),
        (divided, "hoist factor"),
    ],
)
def test_data_is_regrouped_untested_only_with_fast_math(formula, rule, rng):
    data = {name: rng.uniform(0.5, 1, shape) for name, shape in {"a": (N, N), "b": (N, N), "x": N}.items()}
    ours, written, report, _ = optimised(formula, data, fast_math=True)
    (rewrite,) = report.rewrites
    assert rule in rewrite.rules and rewrite.after < rewrite.before / 2
    np.testing.assert_allclose(ours, written, rtol=1e-4)
    assert not optimised(formula, data)[2].rewrites


@pytest.mark.parametrize("target", ["reference", "cpu", "gpu"])
def test_a_chain_keeps_a_small_value_beside_a_vast_one(target):
    with pm.Node(name="chain") as graph:
        pm.output("y").write(pm.input("a", (N, N)) @ pm.input("b", (N, N)) @ pm.input("x", (N,)))
    x, eye = np.float32([np.finfo("float32").min, *[1e-4] * (N - 1)]), np.eye(N, dtype=np.float32)
    for fast_math in (True, False):  # which must not share a cache entry
        compiled = pm.compile(graph, target=target, fast_math=fast_math)
        np.testing.assert_array_equal(compiled(a=eye, b=eye, x=x)["y"], x)
        assert target == "reference" or bool(compiled.report.rewrites) == fast_math


@pytest.mark.parametrize("target", ["reference", "cpu", "gpu"])
@pytest.mark.parametrize("hold", [pm.input, pm.state, pm.variable])
def test_an_infinite_factor_meets_each_term_of_its_sum(target, hold, rng):
    a, scale = np.float32(rng.normal(size=(N, N))), np.float32([np.inf, 0, *[2] * (N - 2)])
    with pm.Node(name="scaled") as graph:
        i, j, k = pm.indices(N, N, N)
        x = pm.input("a", (N, N))
        b = pm.variable(scale) if hold is pm.variable else hold("b", shape=(N,))
        pm.output("y")[i, j] = pm.sigmoid(pm.sum([k], x[i, k] * b[j]))
        pm.output("z")[i, j] = pm.sum([k], x[i, k] * x[k, j] * b[j])
        pm.output("w")[i, j] = pm.sum([k], x[i, k] * x[k, j] / b[j])
    if hold is pm.state:
        b.init_value = scale
    feeds = {"a": a, "b": scale} if hold is pm.input else {"a": a}
    results = pm.compile(graph, target=target)(feeds)
    assert np.isnan(results["y"][:, 0]).all()
    assert_as_written(results, graph, feeds)


def three_factors(i, j, k, _, a, b, x):
    return pm.sum([j, k], a[i, k] * b[k, j] * x[j])


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("formula", [three_factors, scaled_product, divided])
def test_a_factor_leaves_its_sum_while_the_numbers_are_ordinary(target, formula, rng):
    shapes = {"a": (N, N), "b": (N, N), "x": (N,)}
    with pm.Node(name="formula") as graph:
        value = formula(
            *pm.indices(N, N, N, N), **{name: pm.input(name, shape) for name, shape in shapes.items()}
        )
        pm.output("y")[value.domain] = value
    compiled = pm.compile(graph, target=target)
    for scales, first in [((1, 1, 1), 1), ((1, 1, 1), 0), ((1, 1, 1), np.inf), ((1e30, 1e-30, 1e-30), 1e-30)]:
        feeds = {
            name: np.float32(rng.normal(size=shape) * by) for (name, shape), by in zip(shapes.items(), scales)
        }
        feeds["x"][0] = first
        assert_as_written(compiled(feeds), graph, feeds)
    assert "hoist factor" in str(compiled.report)


@pytest.mark.parametrize("scaled", [lambda term: term * 0.3, lambda term: term / 3])
def test_a_constant_leaves_a_matrix_product(scaled, rng):
    data = {name: rng.uniform(0.5, 1, (N, N)) for name in "ab"}
    ours, written, report, _ = optimised(
        lambda i, j, k, _, a, b: pm.sum([k], scaled(a[i, k] * b[k, j])), data
    )
    np.testing.assert_allclose(ours, written, rtol=1e-5)
    assert report.rewrites[0].rules == ("hoist scale",)


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_constant_added_and_taken_away_still_rounds(has_weights, rng):
    w = np.float32(rng.normal(size=(N, N)))
    with pm.Node(name="rounding") as graph:
        product = pm.input("x", (N, N)) @ (pm.state("w", init_value=w) if has_weights else pm.variable(w))
        pm.output("y").write(product + 12582912.0 - 12582912.0)
    y = pm.compile(graph, target="cpu")(x=np.eye(N, dtype=np.float32))["y"]
    np.testing.assert_array_equal(y, np.rint(w))


def test_a_batch_norm_becomes_part_of_the_weights(rng):
    weights = {name: rng.uniform(0.5, 1, N) for name in ("b", "mean", "deviation", "gamma")}
    data, weights = {"x": rng.normal(size=(N, N))}, weights | {"w": rng.normal(size=(N, N))}
    ours, written, report, rest = optimised(normalised, data, weights)
    np.testing.assert_allclose(ours, written, atol=1e-4)
    assert len(rest.statements) == 2 and "fold scale" in str(report)
    assert not optimised(normalised, data | weights)[2].rewrites


@pytest.mark.parametrize("hold", [pm.variable, lambda values: pm.state(init_value=values)])
@pytest.mark.parametrize("size", [1e30, 1e-30])
@pytest.mark.parametrize("is_window", [False, True])
def test_weights_that_would_overflow_or_underflow_are_not_folded(hold, size, is_window):
    with pm.Node(name="extreme") as graph:
        i, j, k = pm.indices(N, N, N)
        w, g = (hold(np.full(shape, size, np.float32)) for shape in (2 * N if is_window else (N, N), N))
        x, other = pm.input("x", (N, N)), pm.state(init_value=np.ones(N, np.float32))
        pm.output("y")[i, j] = pm.sum([k], x[i, k] * (w[k + j] if is_window else w[k, j])) * g[j]
        pm.output("z")[i, j] = x[i, j] + other[j]
    y = pm.compile(graph, target="cpu")(x=np.full((N, N), 1 / size, np.float32))["y"]
    np.testing.assert_allclose(y, N * size, rtol=1e-5)


def test_a_mask_of_minus_infinity_folds_with_the_bias(rng):
    def masked(i, j, k, _, x, w, b, mask):
        return (pm.sum([k], x[i, k] * w[j, k]) + b[j] + mask[j]) * 0.3

    weights = {"w": rng.normal(size=(N, N)), "b": rng.normal(size=N), "mask": [0, -np.inf] * (N // 2)}
    ours, written, report, _ = optimised(masked, {"x": rng.normal(size=(N, N))}, weights)
    np.testing.assert_allclose(ours, written, atol=1e-4)
    require_foldable(report.fold_tests, {name: np.float32(each) for name, each in weights.items()})
    assert report.fold_tests.outputs


def test_a_difference_of_data_is_never_distributed_over():
    def centred(i, j, k, _, x, w, mean):
        return pm.sum([k], (x[i, k] - mean[k]) * w[j, k] * 0.3)

    weights = {"w": np.full((N, N), 0.1), "mean": np.full(N, 40000)}
    ours, written, _, _ = optimised(centred, {"x": np.full((N, N), 40001)}, weights)
    np.testing.assert_allclose(ours, written, rtol=1e-5)


def test_a_transpose_and_a_reshape_cancel_their_inverses(rng):
    with pm.Node(name="views") as graph:
        there = pm.transpose(pm.reshape(pm.input("x", shape=(6, 10)), (4, 3, 5)), (2, 0, 1))
        pm.output("y").write(pm.reshape(pm.transpose(there, (1, 2, 0)), (6, 10)))
    assert not optimise(pm.to_program(graph).program)[0].statements


def test_each_weight_is_updated_before_earlier_layers_are_differentiated():
    with pm.Node(name="layers") as graph:
        x = pm.input("x", (4, 4))
        for name in "abc":
            x = pm.tanh(x @ pm.state(name, np.eye(4)))
        pm.output("y").write(x)
    program = verify(optimise(pm.to_program(pm.create_training_graph(graph, "mse", momentum=0.9)).program)[0])
    order = [each.out for each in program.statements]
    c, b, a = (order.index(program.outputs[name]) for name in "cba")
    assert c < b < a and any(isinstance(each.body, Reduce) for each in program.statements[c:b])


@pytest.fixture
def eager_rules(monkeypatch):
    """Costs under which even tiny programs are rewritten."""
    monkeypatch.setattr(regions, "LAUNCH", 0)
    monkeypatch.setattr(regions, "_MIN_FOLDED", 0)


@settings(max_examples=40)
@given(case=random_programs())
def test_random_programs_keep_their_values(eager_rules, case):
    program, _ = optimise(pm.to_program(case.graph, list(case.expected), case.feeds).program, True)
    assert_matches(evaluate(verify(program), case.feeds), case.expected)


def sum_of_products(data, fill):
    """A random program and its feeds. `fill` gives the values for an array of some shape."""
    feeds = {}

    def pick(options):
        return data.draw(st.sampled_from(options))

    def some(indices):
        numbers = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=2, unique=True))
        return [indices[k] for k in numbers]

    def array(indices):
        at, name = some(indices), f"a{len(feeds)}"
        feeds[name] = values = fill([index.extent for index in at])
        is_weight = pick([False, True])
        return (pm.state(name, init_value=values) if is_weight else pm.input(name, values.shape))[tuple(at)]

    with pm.Node(name="algebra") as graph:
        indices = pm.indices(*(pick([1, 3, 12, 20]) for _ in range(5)))
        value = array(indices)
        for _ in range(pick([2, 4, 7])):
            match pick(["*", "*", "/", "+", "-", "sum", "dot", "dot", "dot"]):
                case "*":
                    value = array(indices) * value
                case "/":
                    value = value / array(indices)
                case "+":
                    value = array(indices) + value
                case "-":
                    value = value - array(indices)
                case kind:
                    value = pm.sum(some(indices), value if kind == "sum" else value * array(indices))
        value.set_name("y")
    return graph, feeds


def both_orders(graph, feeds, fast_math=False):
    """The values after optimising, as a target would with these weights, and in the written order."""
    program = replace(pm.to_program(graph, ["y"], feeds).program, has_fallback=True)
    while True:
        faster, report = optimise(program, fast_math)
        try:
            require_foldable(report.fold_tests, feeds)
        except UnfoldableError as error:
            demoted = [each for each in program.inputs if each.name in error.weights] or program.inputs
            program = replace(program, inputs=program.inputs | dict.fromkeys(demoted, Role.DATA))
        else:
            is_safe = not report.call_test or evaluate(verify(report.call_test), feeds)["passes"]
            written = run_statements(program, feeds)["y"]
            return run_statements(verify(faster), feeds)["y"] if is_safe else written, written


@settings(max_examples=70)
@given(data=st.data())
def test_random_sums_of_products_keep_their_values(eager_rules, data):
    fill = partial(np.random.default_rng(0).uniform, 0.5, 1.5)
    np.testing.assert_allclose(*both_orders(*sum_of_products(data, fill), True), rtol=1e-8, atol=1e-8)


@settings(max_examples=80)
@given(data=st.data())
def test_infinities_nan_and_zeros_have_their_written_effect(eager_rules, data):
    rng = np.random.default_rng(0)

    def fill(shape):
        values = rng.uniform(0.5, 1.5, shape) * rng.choice(data.draw(st.sampled_from([[1], [1, -1]])), shape)
        for special in data.draw(st.lists(st.sampled_from([np.inf, -np.inf, np.nan, 0]), max_size=1)):
            values.flat[rng.integers(values.size)] = special
        return values

    ours, written = both_orders(*sum_of_products(data, fill))
    np.testing.assert_allclose(ours, written, rtol=1e-6, atol=1e-6)


@settings(max_examples=80)
@given(data=st.data())
def test_extreme_magnitudes_are_right_wherever_the_written_order_is(eager_rules, data):
    rng = np.random.default_rng(0)

    def fill(shape):
        scale = data.draw(st.sampled_from([1, 1, 1e-25, 1e25, 1e37]))
        return (rng.uniform(0.5, 1.5, shape) * scale).astype(np.float32)

    graph, feeds = sum_of_products(data, fill)
    ours, written = both_orders(graph, feeds)
    wide = {name: values.astype(np.float64) for name, values in feeds.items()}
    exact = run_statements(pm.to_program(graph, ["y"], wide).program, wide)["y"]
    is_right = np.isfinite(written) & np.isclose(written, exact, rtol=1e-6, atol=0)
    np.testing.assert_allclose(ours[is_right], exact[is_right], rtol=1e-2)


def test_egglogs_engine_is_loaded_only_when_a_rule_applies_and_its_package_still_imports():
    script = """if True:
        import sys, pmlang as pm
        from pmlang.passes.optimise import optimise
        with pm.Node(name="product") as graph:
            pm.output("y").write(pm.input("a", (512, 512)) @ pm.input("b", (512, 512)) + 1)
        optimise(pm.to_program(graph).program, fast_math=True)
        assert "pmlang.passes.optimise.saturation" not in sys.modules
        with graph:
            pm.output("z").write(graph["a"] @ graph["b"] @ pm.input("x", (512,)))
        assert optimise(pm.to_program(graph, ["z"]).program, fast_math=True)[1].rewrites
        assert "egglog" not in sys.modules
        import egglog
        assert egglog.bindings.EGraph()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
