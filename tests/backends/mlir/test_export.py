"""Exported MLIR, compiled and run by IREE."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import pmlang as pm
from pmlang.backends.mlir.function import format_function
from pmlang.ir import Program, Role, Statement, Tensor, box, build
from pmlang.ir.dtypes import is_float
from pmlang.ir.primitives import PRIMITIVES, Typing
from pmlang.lang.feeds import find
from pmlang.reference import evaluate
from tests.backends.cpu.test_operations import TYPES, assert_close, edges, takes
from tests.backends.mlir.iree_runner import compiled, signature, through_iree
from tests.loop_programs import PROGRAMS
from tests.random_loops import random_loops
from tests.random_programs import assert_matches, random_programs
from tests.typed_programs import typed_program

slow = pytest.mark.slow
SYSTEM_LIBRARY = "--iree-llvmcpu-link-embedded=false"  # IREE's own has no functions of float64


def quick_if(chosen, cases):
    return [case if case in chosen else pytest.param(case, marks=slow) for case in cases]


def assert_as_reference(graph, feeds, tolerance=1e-4):
    got = through_iree(graph, feeds)
    wanted = pm.compile(graph, list(got), target="reference")(feeds)
    for name, values in wanted.items():
        scale = np.abs(values[np.isfinite(values)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got[name], values, tolerance, tolerance * scale, err_msg=name, strict=True)


@settings(max_examples=3)
@given(random_programs(max_extent=9))
def test_random_programs(case):
    assert_matches(through_iree(case.graph, case.feeds), case.expected)


@slow
@settings(max_examples=100)
@given(random_programs(max_extent=21))
def test_many_random_programs(case):
    assert_matches(through_iree(case.graph, case.feeds), case.expected)


@pytest.mark.parametrize("seed", quick_if([81], range(80, 140)))
def test_programs_of_mixed_types(seed):
    case = typed_program(seed, extremes=seed % 2)
    case.check(through_iree(case.graph, case.feeds))


@pytest.mark.parametrize("name", quick_if(["tiles_and_pivots", "insertion_sort"], PROGRAMS))
def test_algorithms_with_loops(name):
    graph, feeds, expected = PROGRAMS[name](5)
    assert_matches(through_iree(graph, feeds), expected, 1e-10)


@slow
@pytest.mark.parametrize("seed", range(30, 90))
def test_random_loops(seed):
    case = random_loops(seed)
    feeds = {name: values if name == "ids" else np.float32(values) for name, values in case.feeds.items()}
    got = compiled(pm.to_mlir(case.graph, feeds), SYSTEM_LIBRARY)(feeds)
    assert_matches(got, {name: case.expected[name].reshape(got[name].shape) for name in got})


@pytest.mark.parametrize("dtype", quick_if([], TYPES))
def test_primitives_and_casts_at_the_edges(dtype):
    """IREE approximates elementary functions, so those are held to its accuracy, on moderate values."""
    dtype = np.dtype(dtype)
    values = edges(dtype)
    if is_float(dtype):
        values = values[
            ~(np.abs(values) == ml_dtypes.finfo(dtype).smallest_subnormal)
        ]  # which it flushes to zero
    pairs = np.array(list(itertools.product(values, repeat=2)), dtype)
    moderate = np.random.default_rng(0).uniform(0.1, 3, pairs.shape).astype(dtype)
    feeds, axes = dict(zip("abcd", [*pairs.T, *moderate.T])), box([len(pairs)])
    tensors = [Tensor(name, (len(pairs),), dtype) for name in feeds]
    a, b, c, d = (build.load(tensor, axes) for tensor in tensors)
    rows = [row for row in PRIMITIVES.values() if takes(row, dtype)]
    # IREE lacks the one, and leaves out a rounding in the other.
    rows = [
        row for row in rows if (row.name, dtype.name) not in {("erf", "float64"), ("truncdiv", "bfloat16")}
    ]
    inexact = {
        row.name for row in rows if row.typing is Typing.REAL or (row.name == "pow" and is_float(dtype))
    }
    bodies = {name: build.cast(a, np.dtype(name)) for name in TYPES}
    bodies |= {
        row.name: build.apply(row.name, *((c, d) if row.name in inexact else (a, b))[: row.arity])
        for row in rows
    }
    steps = tuple(
        Statement(Tensor(name, (len(pairs),), body.dtype), axes, body) for name, body in bodies.items()
    )
    program = Program(
        "edges", dict.fromkeys(tensors, Role.DATA), steps, {step.out.name: step.out for step in steps}
    )
    got = compiled(format_function(program), *[SYSTEM_LIBRARY] * (dtype == np.float64))(feeds)
    for name, wanted in evaluate(program, feeds).items():
        if name in inexact:
            tolerance = max(1e-4, 2 * float(ml_dtypes.finfo(dtype).eps))
            np.testing.assert_allclose(
                np.float64(got[name]), np.float64(wanted), tolerance, 1e-6, err_msg=name
            )
        else:
            assert_close(got[name], wanted, name)


def test_searches_find_the_first_extreme_or_the_first_nan():
    with pm.Node(name="searches") as graph:
        x, (i, j) = pm.input("x", shape=(4, 5)), pm.indices(4, 5)
        pm.output("high")[i] = pm.argmax([j], x[i, j])
        pm.output("low")[i] = pm.argmin([j], x[i, j])
    x = np.float32([[1, 3, 3, 0, 0], [0, np.nan, 9, np.nan, -9], [-np.inf] * 5, [np.inf, 0, np.inf, -0.0, 1]])
    got = through_iree(graph, {"x": x})
    assert (got["high"].tolist(), got["low"].tolist()) == (x.argmax(1).tolist(), x.argmin(1).tolist())


def test_arguments_are_inputs_in_order_then_what_has_no_fixed_value():
    with pm.Node(name='a "quoted"\nname') as graph:
        n, rate, gain = pm.parameter("n"), pm.parameter("rate", default=0.5), pm.parameter("gain")
        total, weight = pm.state("total", np.zeros(3, "f4")), pm.state("w\\é", np.float32([1, 2, 3]))
        pm.input("unread", shape=(2,), dtype="uint8")
        z, a, (i,) = pm.input("z", shape=(n,)), pm.input("a", shape=(n,)), pm.indices(n)
        total[i] = total[i] + rate * a[i] * weight[i]
        pm.output("y")[i] = gain * (a[i] - z[i]) / n
    text = pm.to_mlir(graph, {"n": 3})
    assert [list(side) for side in signature(text)] == [["unread", "z", "a", "gain", "total"], ["y", "total"]]
    assert text.isascii() and text == pm.to_mlir(graph, {"a": (3,)})
    got = compiled(text)({"unread": [0, 0], "z": [1, 1, 1], "a": [4, 7, 1], "gain": 2, "total": [1, 1, 1]})
    assert (got["y"].tolist(), got["total"].tolist()) == ([2, 4, 0], [3, 8, 2.5])
    with pytest.raises(pm.MissingValueError, match="'n' needs a value"):
        pm.to_mlir(graph)


def test_layers_are_locations_and_only_upstream_dialects_occur():
    text = pm.to_mlir(graph := pm.models.lenet())
    layers = {name for name, node in graph.nodes.items() if isinstance(node, pm.Template)}
    assert {"conv1", "conv2"} <= layers & set(re.findall(r'loc\("([^"]+)"\)', text))
    dialects = set(re.findall(r"(?m)^ *(?:%\S+ = )?([a-z]+)\.", text))
    assert dialects <= {"func", "linalg", "tensor", "arith", "math", "scf"}
    assert "tensor.extract " not in text  # every load of a convolution, a pool and a product is a map


@pytest.mark.parametrize(
    "name", quick_if([], ["lenet", "resnet18", "mobilenet_v2", "transformer", "whisper_stem"])
)
def test_networks(name, rng):
    graph = pm.models.BUILT_IN[name]()
    assert_as_reference(graph, {"input": rng.normal(size=graph["input"].shape).astype("f4")})


@slow
def test_the_gradients_of_padded_pools(rng):
    with pm.Node(name="pools") as graph:
        x, peaks, means = pm.input("x", shape=(1, 1, 9, 9)), pm.temp(), pm.output("means")
        pm.max_pool(x, peaks, 3, stride=2, pad=1)
        pm.avg_pool(peaks, means, 5, stride=1, pad=2, count_include_pad=False)
        at = pm.indices(*means.dims)
        pm.output("loss").write(pm.sum(at, means[at] ** 2))
    assert_as_reference(pm.grad(graph, "loss", ["x"]), {"x": rng.normal(size=(1, 1, 9, 9)).astype("f4")})


@slow
def test_steps_of_training(rng):
    step = pm.create_training_graph(pm.models.lenet(batch=4), optimizer="adam")
    text, ours = pm.to_mlir(step), pm.compile(step, ["loss"], target="reference")
    main, arguments = compiled(text), signature(text)[0]
    values = {name: find(step, name).default for name in arguments}
    for _ in range(3):
        batch = {"input": rng.normal(size=step["input"].shape).astype("f4"), "target": rng.integers(0, 10, 4)}
        values = main(values | batch)
        np.testing.assert_allclose(values["loss"], ours(batch)["loss"], 1e-3)


@slow
def test_the_gradient_of_a_loop_with_an_exit():
    with pm.Node(name="growth") as graph:
        x, y = pm.input("x", shape=(8,)), pm.temp("y", shape=(8,))
        with pm.loop(1, 7) as t:
            y[t] = pm.tanh(y[t - 1]) + x[t] * x[t - 1]
            pm.break_if(y[t] > 1)
        (i,) = pm.indices(8)
        pm.output("loss").write(pm.sum([i], y[i] ** 2))
    assert_as_reference(pm.grad(graph, "loss", ["x"]), {"x": np.linspace(0.1, 1.5, 8, dtype="f4")})


@slow
def test_complex_numbers_are_pairs(rng):
    with pm.Node(name="transform") as graph:
        x, (k, n) = pm.input("x", shape=(8,), dtype="complex64"), pm.indices(8, 8)
        pm.output("y")[k] = pm.sum([n], x[n] * pm.cast("complex64", pm.exp(-2j * np.pi * k * n / 8)))
    x = rng.normal(size=(8, 2)).astype("f4")
    got = compiled(pm.to_mlir(graph), SYSTEM_LIBRARY)({"x": x})["y"]
    np.testing.assert_allclose(got @ [1, 1j], np.fft.fft(x @ [1, 1j]), atol=1e-5)


def test_a_sparse_network_needs_its_sites(rng):
    with pm.Node(name="cloud") as graph:
        x = pm.sparse.subm_conv3d(pm.sparse.input("x", 2), rng.normal(size=(3, 3, 3, 3, 2)).astype("f4"))
        pm.output("y").write(pm.sparse.global_pool(x, "avg"))
    with pytest.raises(pm.UnsupportedError, match="MLIR can't hold the host step"):
        pm.to_mlir(graph, {"x.rows": 3})
    feeds = {
        "x.coords": np.int32([[0, 0, 0, 0], [0, 1, 0, 1], [1, 5, 5, 5]]),
        "x.features": np.eye(3, 2, dtype="f4"),
    }
    assert list(signature(pm.to_mlir(graph, feeds))[0]) == ["x.features"]
    assert_as_reference(graph, feeds)


def test_python_code_is_refused_by_name():
    with pm.Node(name="code") as graph:
        pm.output("y", shape=(3,)).write(pm.func_op(np.cumsum, pm.input("x", shape=(3,)), name="running"))
    with pytest.raises(pm.UnsupportedError, match=r"running|cumsum"):
        pm.to_mlir(graph)
