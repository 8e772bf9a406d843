"""One compilation for many sizes."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.api import specialisation
from pmlang.reference import evaluate
from tests.changing_sizes import FORMULAS, family, random_family, weight
from tests.loop_programs import PROGRAMS


def assert_right(exe, feeds):
    results = exe(feeds)
    for name, expected in zip(results, exe.graph(list(results), feeds)):
        np.testing.assert_allclose(results[name], expected, rtol=1e-3, atol=1e-3, strict=True, err_msg=name)


def assert_serves(case, firsts):
    exe = pm.compile(case.graph, target="cpu", dynamic=case.sizes)
    for first in firsts:
        assert_right(exe, case.feeds(*(first + 5 * place for place in range(len(case.sizes)))))
    assert exe.compilations == 1


@pytest.mark.parametrize("name", FORMULAS)
def test_a_dynamic_size_compiles_once(name):
    assert_serves(FORMULAS[name](), [40, 3, 16, 67])


@pytest.mark.parametrize("name", ["softmax", "causal_attention", "logistic_step", "means"])
def test_the_schedules_of_large_sizes_serve_small_ones(name):
    assert_serves(FORMULAS[name](), [200 if "attention" in name else 700, 2, 49, 96])


@settings(max_examples=8)
@given(st.integers(0, 2**16))
def test_random_programs(seed):
    assert_serves(random_family(seed), [21, 6, 33])


@pytest.mark.parametrize("name", ["lu", "jacobi", "triangles", "sparse_rows", "nussinov"])
def test_loops(name):
    graph, _, expected = PROGRAMS[name](21)
    exe = pm.compile(
        graph, list(expected), "cpu", dynamic=[own for own in ("n", "count") if own in graph.nodes]
    )
    for size in (21, 6, 34):
        _, feeds, expected = PROGRAMS[name](size)
        for key, values in exe(feeds).items():
            np.testing.assert_allclose(values, expected[key], rtol=1e-6, atol=1e-9)
    assert exe.compilations == 1


def test_a_size_is_open_from_its_second_value():
    case = FORMULAS["product"]()
    exe, counts = pm.compile(case.graph, target="cpu"), []
    for sizes in [(9, 8, 7), (12, 8, 7), (70, 8, 7), (9, 8, 7), (5, 30, 7), (300, 2, 7)]:
        assert_right(exe, case.feeds(*sizes))
        counts.append(exe.compilations)
    assert counts == [1, 2, 2, 2, 3, 3]


def test_no_rows_one_row_and_a_thousand_times_as_many():
    case = FORMULAS["means"]()
    exe = pm.compile(case.graph, ["total"], "cpu", dynamic="m")
    for rows in (20, 1, 0, 20_000, 3, 17_000):
        assert_right(exe, case.feeds(rows, 4))
    assert exe.compilations == 4


def test_arrays_without_declared_shapes_and_sizes_that_are_fed():
    with pm.Node(name="loose") as graph:
        pm.output("y").write(pm.input("a") * pm.input("b"))
        (i,) = pm.indices(pm.parameter("count"))
        pm.output("ramp")[i] = i * 2
    exe = pm.compile(graph, target="cpu")
    for size in range(3, 30, 4):
        assert_right(exe, {"a": np.arange(size * 1.0), "b": np.ones(size), "count": size + 2 + size % 3})
    assert exe.compilations == 2
    with pytest.raises(pm.ShapeError, match=r"\(5,\) and \(6,\) don't broadcast"):
        exe(a=np.ones(5), b=np.ones(6), count=4)


def test_what_needs_a_size_s_value_compiles_for_each():
    def define(given, n):
        pm.output("y").write(given("x", n) * pm.func_op(lambda count: len(str(count)), n))

    case = family(define, "n")
    exe = pm.compile(case.graph, target="cpu", dynamic="n")
    for size in (5, 50, 500):
        assert_right(exe, case.feeds(size))


def test_errors_give_the_sizes_of_the_call():
    with pm.Node(name="lookup") as graph:
        n = pm.parameter("n")
        x, ids, (i,) = pm.input("x", (n,)), pm.input("ids", (n,), dtype="int64"), pm.indices(n)
        pm.output("y")[i] = x[ids[i]] + pm.state("table", np.ones(20))[i]
    exe = pm.compile(graph, target="cpu", dynamic="n")
    exe(x=np.ones(12), ids=np.arange(12))
    with pytest.raises(pm.SubscriptError, match="position 7 on axis 0, which has size 7"):
        exe(x=np.ones(7), ids=np.arange(7) + 1)
    with pytest.raises(pm.SubscriptError, match="position 20 on axis 0, which has size 20"):
        exe(x=np.ones(21), ids=np.arange(21))
    with pytest.raises(pm.ShapeError, match="'ids' has size 8"):
        exe(x=np.ones(9), ids=np.arange(8))
    with pytest.raises(pm.GraphError, match="'x' isn't one"):
        pm.compile(graph, dynamic=["x"])


def test_the_program_and_the_counts_are_those_of_the_latest_call():
    case = FORMULAS["product"]()
    exe = pm.compile(case.graph, target="cpu", dynamic=case.sizes)
    exe(case.feeds(9, 9, 9))
    result = exe(feeds := case.feeds(3, 4, 5))
    np.testing.assert_allclose(evaluate(exe.program, feeds)["y"], result["y"], rtol=1e-5, atol=1e-6)
    assert sum(kernel.operations for kernel in exe.kernels) == 2 * 3 * 4 * 5


def test_a_plan_from_the_cache_keeps_its_guards(monkeypatch):
    case = FORMULAS["stencil"]()
    pm.compile(case.graph, target="cpu", dynamic=case.sizes)(case.feeds(20, 30))
    monkeypatch.setattr("pmlang.backends.planning.plan._plan", lambda *_: pytest.fail("it was planned again"))
    assert_serves(case, [31, 4])


def test_programs_for_other_sizes_share_the_packed_weights():
    def define(given, m):
        x, w, (i, j, k) = given("x", m, 2048), weight("w", 2100, 2048), pm.indices(m, 2100, 2048)
        pm.output("y")[i, j] = pm.sum([k], x[i, k] * w[j, k])

    case = family(define, "m")
    exe = pm.compile(case.graph, target="cpu")
    exe(case.feeds(48))
    tracemalloc.start()
    exe(case.feeds(30))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert exe.compilations == 2 and peak < 2100 * 2048 * 4 / 2


def test_a_large_program_goes_when_one_with_open_sizes_serves_its_calls():
    def define(given, m):
        pm.output("y").write(pm.tanh(given("x", m, 2048) @ weight("w", 2048, 2112)))

    case = family(define, "m")
    exe = pm.compile(case.graph, target="cpu")
    tracemalloc.start()
    for rows in (2, 30, 2):  # few rows want the weights in wider panels
        assert_right(exe, case.feeds(rows))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert exe.compilations == 2 and peak < 1.5 * 2048 * 2112 * 4


def test_temporaries_of_unrelated_sizes_share_buffers():
    def define(given, m, n):
        value = given("x", m, n)
        for _ in range(4):
            square = pm.tanh(value @ value.T / 50)  # m × m, and then n × n
            value = pm.tanh(square @ value).T
        pm.output("y").write(value)

    case = family(define, "mn")
    assert_serves(case, [21, 6])
    exe = pm.compile(case.graph, target="cpu", dynamic=case.sizes)
    assert_right(exe, case.feeds(70, 3))
    assert len(exe._programs.current().loaded.runner._plan.buffers) <= 4


def test_what_is_kept_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(specialisation, "MAX_SPARE_BYTES", 0)
    case = FORMULAS["attention"]()
    exe = pm.compile(case.graph, target="cpu")
    for dtype in (np.float32, np.float64, np.float16, np.float32):
        exe({name: values.astype(dtype) for name, values in case.feeds(20).items()})
    assert exe.compilations == 4


def test_memory_is_flat_over_calls_of_random_sizes(rng):
    case = FORMULAS["softmax"]()
    exe, used = pm.compile(case.graph, target="cpu", dynamic=case.sizes), []
    exe(case.feeds(40, 40))
    tracemalloc.start()
    for _ in range(3):
        for sizes in rng.integers(2, 40, (200, 2)):
            exe(case.feeds(*sizes))
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[2] - used[1] < 20_000


def test_a_constant_that_is_cut_or_read_by_a_size_leaves_it_open():
    def define(given, n):
        table, (i,) = pm.variable(np.arange(500, dtype=np.float32)), pm.indices(n)
        pm.output("y")[i] = given("x", n)[i] + table[i] * 2 + pm.sum([i], table[i + 1]) + table[n % 7]

    assert_serves(family(define, "n"), [9, 30, 4])


def test_weights_that_a_size_picks_are_not_folded_ahead():
    def define(given, n):
        x, w, (i, j, k) = given("x", n, 8), weight("w", 99, 8), pm.indices(n, 8, 8)
        pm.output("y")[i, j] = pm.sum([k], x[i, k] * w[n + k, j]) * w[n % 3, j] + w[n, j] - w[i, j]

    assert_serves(family(define, "n"), [9, 30, 4])


def test_the_square_of_a_size_is_open():
    def define(given, n):
        (i,) = pm.indices(n**2)
        pm.output("y")[i] = given("x", n, n)[i % n, i // n] / n**2

    assert_serves(family(define, "n"), [9, 30, 4])


def test_sorting_leaves_a_size_open():
    case = family(lambda given, n: pm.ops.sort(given("x", 2, n), pm.output("y")), "n")
    exe = pm.compile(case.graph, target="cpu", dynamic="n")
    for feeds in map(case.feeds, (9, 2, 64, 65)):
        np.testing.assert_array_equal(exe(feeds)["y"], np.sort(feeds["x"]))
    assert exe.compilations == 1


def test_slices_and_a_size_that_passes_through_floats():
    def define(given, n):
        x, count = given("x", 3, n, 2), pm.cast(np.int64, pm.ceil(pm.cast(np.float32, n) / 1.0))
        (i,) = pm.indices(count)
        pm.output("y")[i] = x[0, i, 1] + i
        pm.output("z").write(x[..., ::-2, 0] + x[-1, ...][-1, 0])

    case = family(define, "n")
    assert_serves(case, [9, 30, 4])
    feeds = case.feeds(7)
    np.testing.assert_array_equal(case.graph("z", feeds), feeds["x"][..., ::-2, 0] + feeds["x"][-1, -1, 0])


@pytest.mark.parametrize("hop", [1, 16])
def test_an_axis_that_is_empty_at_the_size_for_which_schedules_are_chosen(hop):
    def frames(given, n):
        x, (c, i, k) = given("x", 8, n), pm.indices(8, (n - 400) // hop + 1, 400)
        pm.output("peak")[c, i] = pm.max([k], x[c, hop * i + k])
        pm.output("last")[c, i] = x[c, hop * i + 399]

    assert_serves(family(frames, ["n"]), [500, 450, 570])
