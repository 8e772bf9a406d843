"""Programs of mixed types, and their gradients, through every granularity and target."""

import tempfile

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.passes.grad import weighted_sum
from tests.random_loops import random_loops
from tests.random_programs import random_programs, with_extremes
from tests.tolerance import assert_as_written
from tests.typed_programs import NARROW, typed_programs


def call(graph, names, feeds):
    return dict(zip(names, graph(names, feeds)))


def stored(graph, names, feeds):
    with tempfile.TemporaryDirectory() as folder:
        return call(pm.pb_load(pm.pb_store(graph, folder)), names, feeds)


def lowered(graph, names, feeds):
    return stored(pm.Lower({})(graph), names, feeds)


def written_back(graph, names, feeds):
    program = pm.to_program(graph, names, feeds).program
    return call(pm.to_graph(program), names, {tensor.name: feeds[tensor.name] for tensor in program.inputs})


def on_the_cpu(graph, names, feeds):
    return pm.compile(graph, names, "cpu")(feeds)


def on_the_gpu(graph, names, feeds):
    return pm.compile(graph, names, "gpu")(feeds)


STAGES = [stored, lowered, written_back, on_the_cpu]


@pytest.mark.parametrize("stage", STAGES)
@settings(max_examples=25)
@given(typed_programs(extremes=True))
def test_values_are_numpy_s(stage, case):
    try:
        case.check(stage(case.graph, list(case.expected), case.feeds))
    except pm.DTypeError as error:  # a lowered graph may refuse a mix of undeclared types
        assume(not (stage is lowered and "declare the variables' dtype" in str(error)))
        raise


@settings(max_examples=18)
@given(typed_programs(NARROW, extremes=True))
def test_values_are_numpy_s_on_the_gpu(case):
    case.check(on_the_gpu(case.graph, list(case.expected), case.feeds))


@pytest.mark.parametrize(
    "stage", [call, lowered, on_the_cpu, pytest.param(on_the_gpu, marks=pytest.mark.slow)]
)
@settings(max_examples=12)
@given(random_programs(max_extent=12), st.integers(0, 2**16))
def test_extreme_values_have_their_written_effect(stage, case, seed):
    feeds = with_extremes(case.feeds, seed)
    graph = pm.NormalizeGraph(case.sizes)(case.graph) if stage is lowered else case.graph
    assert_as_written(stage(graph, list(case.expected), feeds), case.graph, feeds)


@pytest.mark.parametrize("stage", STAGES)
@settings(max_examples=12)
@given(typed_programs(["float64"]))
def test_gradients_match_a_finite_difference(stage, case):
    rng, graph = np.random.default_rng(0), case.graph
    with graph:
        loss = 0
        for name, values in case.expected.items():
            at = pm.indices(*values.shape)
            loss = loss + pm.sum(at, graph[name][at] * pm.variable(rng.normal(size=values.shape))[at])
        pm.output("loss").write(loss)
    real = {name: each.shape for name, each in case.feeds.items() if each.dtype.kind == "f"}
    start, direction = ({name: rng.uniform(-2, 2, shape) for name, shape in real.items()} for _ in "ab")

    def loss_at(step):
        return graph(
            "loss", case.feeds | {name: start[name] + step * direction[name] for name in real}
        ).item()

    names = [f"{name}_grad" for name in real]
    gradients = stage(pm.grad(graph, "loss", list(real)), names, case.feeds | start)
    slope = sum(np.vdot(gradients[f"{name}_grad"], direction[name]) for name in real)
    assert slope == pytest.approx((loss_at(1e-7) - loss_at(-1e-7)) / 2e-7, rel=1e-3, abs=1e-3)


def normalized_and_lowered(graph, names, feeds):
    return lowered(pm.NormalizeGraph({"x": feeds["x"]})(graph), names, feeds)


LOOP_STAGES = [call, stored, normalized_and_lowered, written_back, on_the_cpu]
SEEDS = [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 100))]


@pytest.mark.parametrize("stage", LOOP_STAGES)
@pytest.mark.parametrize("seed", SEEDS)
def test_loops_give_what_python_s_do(stage, seed):
    case = random_loops(seed, data_bounds=stage is not normalized_and_lowered)
    results = stage(case.graph, list(case.expected), case.feeds)
    for name, values in case.expected.items():
        np.testing.assert_allclose(results[name].reshape(values.shape), values, atol=1e-9)


@pytest.mark.parametrize("stage", [call, normalized_and_lowered, on_the_cpu])
@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_through_loops_match_a_finite_difference(stage, seed):
    case, rng = random_loops(seed, data_bounds=stage is not normalized_and_lowered), np.random.default_rng(0)
    with case.graph as graph:
        parts = [
            weighted_sum(graph[name], pm.variable(rng.normal(size=values.shape)))
            for name, values in case.expected.items()
            if values.ndim
        ]
        pm.output("loss").write(sum(parts, graph["s"]))
    direction = {name: rng.normal(size=values.shape) for name, values in case.feeds.items() if name != "ids"}
    above, below = (
        graph("loss", case.feeds | {name: case.feeds[name] + step * way for name, way in direction.items()})
        for step in (1e-7, -1e-7)
    )
    gradients = stage(
        pm.grad(graph, "loss", list(direction)), [f"{name}_grad" for name in direction], case.feeds
    )
    slope = sum(np.vdot(gradients[f"{name}_grad"], way) for name, way in direction.items())
    assert slope == pytest.approx((above - below).item() / 2e-7, rel=1e-4, abs=1e-5)
