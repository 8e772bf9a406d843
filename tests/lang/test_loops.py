"""Loops and dependent bounds, against the same algorithms as Python's own loops."""

import copy
import pickle
import signal
from collections import Counter

import numpy as np
import pytest

import pmlang as pm
from examples import fit_ode, kalman_filter
from pmlang.backends import genesys, tabla
from pmlang.ir import Loop
from pmlang.ir.printer import format_program
from pmlang.ir.program import walk
from pmlang.ir.verify import verify
from pmlang.passes.optimise import optimise
from pmlang.reference import evaluate
from tests.loop_programs import PROGRAMS

by_program = pytest.mark.parametrize("case", PROGRAMS.values(), ids=PROGRAMS)


def assert_same(results, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(np.reshape(results[name], np.shape(value)), value, rtol=1e-9, atol=1e-12)


def called(graph, feeds, names):
    return dict(zip(names, graph(list(names), feeds)))


@by_program
@pytest.mark.parametrize("size", [1, 2, 7])
def test_a_call_gives_what_python_loops_do(case, size):
    graph, feeds, expected = case(size)
    given = copy.deepcopy(feeds)
    assert_same(called(graph, feeds, expected), expected)
    np.testing.assert_equal(feeds, given)


@by_program
def test_a_program_is_valid_and_keeps_its_values_when_optimised(case):
    graph, feeds, expected = case(6)
    binding = pm.to_program(graph, list(expected), feeds)
    for program in (binding.program, optimise(binding.program)[0]):
        arrays = {name: np.asarray(value) for name, value in feeds.items()}
        assert_same(evaluate(verify(program), {**binding.defaults, **arrays}), expected)


@by_program
def test_a_compiled_graph_gives_them_too(case):
    graph, feeds, expected = case(5)
    assert_same(pm.compile(graph, list(expected))(feeds), expected)


@by_program
def test_a_graph_survives_pickling_and_storing(case, tmp_path):
    graph, feeds, expected = case(4)
    for again in (pickle.loads(pickle.dumps(graph)), pm.pb_load(pm.pb_store(graph, tmp_path))):
        assert again.func_hash() == graph.func_hash()
        assert_same(called(again, feeds, expected), expected)


@pytest.mark.parametrize("name", ["lu", "scalar_cholesky", "triangles", "jacobi", "nussinov"])
def test_bounds_prove_affine_subscripts(name):
    graph, feeds, _ = PROGRAMS[name](9)
    steps = walk(pm.to_program(graph, feeds=feeds).program.steps)
    assert not any(expr.can_fail for step in steps for expr in step.expressions)


def test_a_program_prints_its_loops():
    graph, feeds, _ = PROGRAMS["lu"](4)
    text = format_program(pm.to_program(graph, feeds=feeds).program)
    assert "  loop t0 < 3\n    carry a_in_k: float64[4, 4]  from a  then a1  to a.final\n" in text


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool"])
def test_an_unwritten_variable_takes_the_type_that_the_trips_give_it(dtype):
    with pm.Node(name="shift") as graph:
        x, y = pm.input("x", shape=4), pm.output("y", shape=4)
        with pm.loop(0, 3) as t:
            y[t] = x[3 - t]
    x = np.array([1, 0, 0, 1], dtype)
    np.testing.assert_array_equal(graph("y", x=x), x, strict=True)


def test_a_carried_integer_widens_for_the_fractions_that_a_trip_makes():
    with pm.Node(name="halves") as graph:
        s, previous = pm.state("s"), pm.output("previous")
        with pm.loop(1, 3):
            previous.write(s)
            s.write(s / 2)
    assert graph(["s", "previous"], s=1) == (0.125, 0.25)


def test_a_temp_that_is_declared_in_the_body_starts_each_trip_as_zero():
    with pm.Node(name="rows") as graph:
        a, y = pm.input("a", shape=(3, 2)), pm.output("y", shape=3)
        with pm.loop(0, 2) as t:
            total = pm.temp("total")
            with pm.loop(0, 1) as k:
                total += a[t, k]
            y[t] = total
    assert graph("y", a=[[1, 2], [3, 4], [5, 6]]).tolist() == [3, 7, 11]


def test_a_read_before_the_loop_keeps_its_value_inside():
    with pm.Node(name="reads") as graph:
        s = pm.state("s", shape=2)
        before = s[0]
        with pm.loop(1, 3):
            s[1] = s[1] + before + s[0]
            s[0] = s[0] * 2
    assert graph("s", s=[1, 0]).tolist() == [8, 10]


def test_nothing_fails_in_a_loop_without_trips_or_after_an_exit():
    with pm.Node(name="unreached") as graph:
        x, y = pm.input("x", shape=3), pm.output("y", shape=3)
        with pm.loop(0, 2) as i, pm.loop(0, i - 1) as j:
            y[i] += x[i - 1] * 2 * x[j]
        with pm.loop(0, 1000) as t:
            pm.break_if(t == 2)
            y[t] += x[t + 1] * 100
    assert graph("y", x=[1, 2, 3]).tolist() == [200, 302, 12]


def test_the_trips_of_a_compiled_loop_may_come_from_data():
    with pm.Node(name="powers") as graph:
        count, y = pm.input("count", dtype="int32"), pm.output("y")
        y.write(1.0)
        with pm.loop(1, count):
            y *= 2
    run = pm.compile(graph, target="reference")
    assert [run(count=np.int32(count))["y"] for count in (3, 0, 10, -2)] == [8, 1, 1024, 1]
    assert pm.to_program(graph).static == ()


def test_a_trip_costs_what_it_touches():
    with pm.Node(name="diagonal") as graph:
        a = pm.state("a", shape=(3000, 3000))
        with pm.loop(1, 2999) as t:  # with a copy on each trip, this would move 27 GB
            a[t, t] = a[t - 1, t - 1] + 1
    assert graph("a", a=np.zeros((3000, 3000), np.int8))[100, 100] == 100


def escaping_expression(x, y):
    with pm.loop(0, 2) as t:
        doubled = x[t] * 2
    y[0] = doubled  # here


def escaping_counter(x, y):
    with pm.loop(0, 2) as t:
        y[t] = x[t]
    y[t] = 0  # here


def escaping_temp(x, y):
    with pm.loop(0, 2) as t:
        local = pm.temp("local")
        local.write(x[t])
    y[0] = local  # here


def zero_stride(x, y):
    with pm.loop(0, 2, 0) as t:  # here
        y[t] = x[t]


def zero_stride_from_a_parameter(x, y):
    with pm.loop(0, 2, pm.parameter("step", 0)) as t:  # here
        y[t] = x[t]


def fractional_bound(x, y):
    with pm.loop(0, 1.5) as t:  # here
        y[t] = x[t]


def fractional_bound_from_data(x, y):
    i = pm.index(0, 2)
    j = pm.index(0, x[i])  # here
    y[i] = pm.sum([j], x[j])


def bound_from_data_out_of_range(x, y):
    i = pm.index(0, 2)
    j = pm.index(0, pm.variable([0, 3, 1])[i])  # here
    y[i] = pm.sum([j], j * pm.variable([1, 2, 3])[j])


def subscript_out_of_range(x, y):
    with pm.loop(0, 2) as t:
        y[t] = x[t + 1]  # here


def ragged_array(x, y):
    j = pm.index(0, pm.index(0, 2))
    y.write(x[j])  # here


def exit_outside_a_loop(x, y):
    pm.break_if(x[0] > 0)  # here


def exit_with_an_index(x, y):
    with pm.loop(0, 2):
        pm.break_if(x[pm.index(0, 2)] > 0)  # here


def python_on_a_counter(x, y):
    with pm.loop(0, 2) as t:
        y[t] = pm.func_op(float, t)  # here


def reducing_only_the_outer_index(x, y):
    i = pm.index(0, 2)
    j = pm.index(0, i)
    y[j] = pm.sum([i], x[j])  # here


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (escaping_expression, "no value outside the loop"),
        (escaping_counter, "no value outside the loop"),
        (escaping_temp, "declared before the loop"),
        (zero_stride, "stride of 0"),
        (zero_stride_from_a_parameter, "stride of 0"),
        (fractional_bound, "must be integers"),
        (fractional_bound_from_data, "must be an integer, but 'x.index.' is float64"),
        (bound_from_data_out_of_range, "is out of range: the index must stay from 0 to 2"),
        (subscript_out_of_range, "reaches position 3"),
        (ragged_array, "ragged"),
        (exit_outside_a_loop, "must be inside"),
        (exit_with_an_index, "needs one value"),
        (python_on_a_counter, "runs Python"),
        (reducing_only_the_outer_index, "both or neither"),
    ],
)
def test_a_mistake_gets_one_message_with_its_line(mistake, message):
    with pytest.raises(pm.PmlangError, match=f"(?s){message}.*# here$"):
        with pm.Node(name="mistake") as graph:
            mistake(pm.input("x", shape=3), pm.output("y", shape=3))
        graph("y", x=[1.0, 2.0, 3.0])


def test_a_ragged_expression_or_one_of_a_body_is_not_fetched():
    with pm.Node(name="fetches") as graph:
        x, y = pm.input("x", shape=3), pm.output("y", shape=3)
        ragged = x[pm.index(0, pm.index(0, 2))] * 2
        with pm.loop(0, 2) as t:
            y[t] = (x[t] + 1).set_name("inner")
    for fetch, message in ((ragged, "(?s)ragged.*ragged = "), ("inner", "(?s)outside the loop.*set_name")):
        with pytest.raises(pm.GraphError, match=message):
            graph(fetch, x=[1, 2, 3])
        with pytest.raises(pm.GraphError, match=message):
            pm.to_program(graph, [fetch])


def copies_in_loops(program):
    """The tensors that a body reads again after a write or a loop has started from them."""
    for loop in (step for step in walk(program.steps) if isinstance(step, Loop)):
        replaced = set()
        for step in loop.body:
            yield from (tensor for tensor in step.reads if tensor in replaced and tensor.size > 1)
            if isinstance(step, Loop):
                replaced.update(carry.initial for carry in step.carried)
            elif step.write:
                replaced.add(step.write.base)


@pytest.mark.parametrize("name", ["lu", "scalar_cholesky", "insertion_sort", "tiles_and_pivots"])
def test_writes_can_be_made_in_place(name):
    graph, feeds, _ = PROGRAMS[name](6)
    assert not list(copies_in_loops(optimise(pm.to_program(graph, feeds=feeds).program)[0]))


def with_gradients(case, size):
    """The graph with the gradients of a random sum of its real results, its feeds, and the real ones."""
    graph, feeds, expected = case(size)
    rng = np.random.default_rng(0)
    with graph:
        loss = 0.0
        for name, values in expected.items():
            at = pm.indices(*np.shape(values))
            if at:
                loss = loss + pm.sum(at, graph[name][at] * pm.variable(rng.normal(size=np.shape(values)))[at])
        pm.output("loss").write(loss)
    real = [name for name, value in feeds.items() if np.asarray(value).dtype.kind == "f"]
    return pm.grad(graph, "loss", real), feeds, real


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "nussinov"])
@pytest.mark.parametrize("size", [2, 6])
def test_a_gradient_matches_a_finite_difference(name, size):
    graph, feeds, real = with_gradients(PROGRAMS[name], size)
    rng, names = np.random.default_rng(1), [f"{name}_grad" for name in real]
    direction = {name: rng.normal(size=np.shape(feeds[name])) for name in real}
    direction = {name: step + step.T for name, step in direction.items()}  # a symmetric matrix stays so
    above, below = (
        graph("loss", feeds | {name: feeds[name] + step * direction[name] for name in real}).item()
        for step in (1e-6, -1e-6)
    )
    program = verify(optimise(verify(pm.to_program(graph, names, feeds).program))[0])
    arrays = {name: np.asarray(value) for name, value in feeds.items()}
    for gradients in (called(graph, feeds, names), evaluate(program, arrays)):
        slope = sum(np.vdot(gradients[f"{name}_grad"], direction[name]) for name in real)
        assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("name", ["back_substitution", "filter_with_limit", "insertion_sort"])
def test_a_gradient_saves_only_what_the_trips_overwrite(name):
    graph, feeds, real = with_gradients(PROGRAMS[name], 50)
    program = optimise(pm.to_program(graph, [f"{name}_grad" for name in real], feeds).program)[0]
    largest = 50 if name != "insertion_sort" else 50 * 50
    assert all(tensor.size <= largest for tensor in program.tensors if ".tape" in tensor.name)
    assert not list(copies_in_loops(program))


def normalized(graph, feeds):
    return pm.NormalizeGraph({name: value for name, value in feeds.items() if np.ndim(value)})(graph)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "sparse_rows"])
def test_a_normalized_and_a_lowered_graph_give_the_same_values(name, tmp_path):
    graph, feeds, expected = PROGRAMS[name](4)
    graph = normalized(graph, feeds)
    assert_same(called(graph, feeds, expected), expected)
    lowered = pm.pb_load(pm.pb_store(pm.Lower({})(graph), tmp_path))
    assert_same(called(lowered, feeds, expected), expected)


def test_lowering_holds_only_the_points_inside_the_bounds():
    with pm.Node(name="triangle") as graph:
        a, x = pm.input("a", shape=(5, 5)), pm.input("x", shape=5)
        i = pm.index(0, 4)
        j = pm.index(0, i)
        pm.output("y", shape=5)[i] = pm.sum([j], a[i, j] * x[j])
    counts = pm.Lower({})(graph).op_counts()
    assert (counts["mul"], counts["add"]) == (15, 10)
    graph, feeds, _ = PROGRAMS["lu"](5)
    counts = pm.Lower({})(normalized(graph, feeds)).op_counts()
    assert (counts["truediv"], counts["mul"]) == (4 + 3 + 2 + 1, 16 + 9 + 4 + 1)


def test_lowering_refuses_bounds_from_data_and_too_many_trips():
    graph, feeds, _ = PROGRAMS["sparse_rows"](4)
    with pytest.raises(pm.UnsupportedError, match=r"(?s)from data.*values\[j\]"):
        pm.Lower({})(normalized(graph, feeds))
    for last, message in ((lambda: pm.input("count"), "from data"), (lambda: 10**9, "fewer trips")):
        with pm.Node(name="long") as graph:
            s = pm.state("s")
            with pm.loop(0, last()):
                s += 1
        with pytest.raises(pm.PmlangError, match=f"(?s){message}.*pm.loop"):
            pm.Lower({})(graph)


@by_program
def test_a_program_is_written_in_the_language_again(case):
    graph, feeds, expected = case(4)
    again = pm.to_graph(pm.to_program(graph, list(expected), feeds).program)
    assert_same(called(again, feeds, expected), expected)


def test_operations_are_counted_over_the_trips_and_within_the_bounds():
    def totals(name, size):
        report = pm.op_report(PROGRAMS[name](2)[0], {"n": size})
        return sum((Counter(layer) for layer in report.values()), Counter())

    lu, cholesky = totals("lu", 100), totals("scalar_cholesky", 100)
    assert (lu["ops:/"], lu["ops:*"]) == (sum(range(100)), sum(k * k for k in range(100)))
    assert cholesky["ops:*"] == sum(j for i in range(100) for j in range(i))
    assert (cholesky["ops:MAC"], cholesky["ops:sqrt"]) == (sum(range(100)), 100)
    assert totals("triangles", 10)["ops:MAC"] == sum(i - j + 1 for i in range(10) for j in range(i + 1)) + 28
    with pytest.raises(pm.UnsupportedError, match="bounds come from data"):
        pm.op_report(PROGRAMS["sparse_rows"](2)[0], {"n": 3, "count": 5})


def test_a_graph_lists_its_loops():
    graph, _, _ = PROGRAMS["lu"](3)
    assert "\n  loop k from 0 to n - 2\n    add = k + 1\n" in repr(graph)
    assert repr(graph).endswith("\n  end k")


@pytest.mark.parametrize(
    "key", [np.s_[1:-1], np.s_[::-2, 1], np.s_[..., -2:], np.s_[-1, :9], np.s_[3:1], np.s_[-9:2, 3:0:-1]]
)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_write_to_a_slice_is_numpy_s(key, is_symbolic):
    given = np.arange(20.0).reshape(4, 5)
    expected = given.copy()
    with pm.Node(name="slices") as graph:
        y = pm.state("y", shape=(pm.parameter("m"), pm.parameter("n")) if is_symbolic else (4, 5))
        for array in (y, expected):
            array[key] = -array[key] * 2
            array[key] += 1
            array[:, 1:3] = np.array([7.0, 8.0]) + array[:, :2]
            array[2:] = array[0, :]
    np.testing.assert_array_equal(graph("y", y=given), expected)


def test_a_loop_takes_slices_transposes_and_means():
    with pm.Node(name="rows") as graph:
        n = pm.parameter("n")
        x, w = pm.input("x", shape=(n, 3)), pm.input("w", shape=(2, 3))
        y, z, running = (pm.output(name, shape=(n, 2)) for name in ("y", "z", "running"))
        with pm.loop(0, n - 2) as t:
            y[t, :] = x[t, :] @ w.T
            z[t, :] = x[t : t + 2, 0]
        i, c = pm.indices(n, 2)
        j = pm.index(0, i)
        running[i, c] = pm.mean([j], x[j, c])
    x, w = np.arange(12).reshape(4, 3), np.arange(6.0).reshape(2, 3)
    y, z, running = graph(["y", "z", "running"], x=x, w=w)
    np.testing.assert_array_equal(y[:3], x[:3] @ w.T)
    np.testing.assert_array_equal(z[:3], [[0, 3], [3, 6], [6, 9]])
    np.testing.assert_array_equal(running, x[:, :2].cumsum(0) / [[1], [2], [3], [4]])


def test_a_mean_of_float16_values_does_not_overflow():
    with pm.Node(name="mean") as graph:
        i = pm.index(0, 99_999)
        pm.mean([i], pm.input("x", shape=100_000)[i], name="mean")
    np.testing.assert_array_equal(
        graph("mean", x=np.full(100_000, 3, np.float16)), np.float16([3]), strict=True
    )


def test_the_kalman_filter_beats_its_readings():
    as_read, filtered = kalman_filter.main(400, "reference")
    assert filtered < 0.4 * as_read


@pytest.mark.slow
def test_the_pendulum_s_rates_are_found():
    np.testing.assert_allclose(fit_ode.main(), fit_ode.TRUE_RATES, rtol=1e-3)


def test_an_interrupt_stops_a_long_loop_and_leaves_the_state():
    with pm.Node(name="endless") as graph:
        s = pm.state("s", np.zeros(2))
        with pm.loop(0, 10**12):
            s[0] += 1
    run = pm.compile(graph, target="reference")
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            run()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert run.state["s"].tolist() == [0, 0]


def test_tabla_runs_a_loop_with_an_exit():
    graph, feeds, expected = PROGRAMS["filter_with_limit"](6)
    outputs = tabla.compile_graph(pm.Lower({})(normalized(graph, feeds))).simulate(feeds).outputs
    np.testing.assert_allclose(outputs["y"], expected["y"], rtol=1e-6)


@pytest.mark.parametrize("level", ["graph", "program", "scalar"])
def test_a_loop_is_drawn(level):
    graph, feeds, _ = PROGRAMS["insertion_sort"](3)
    picture = pm.draw(normalized(graph, feeds), level=level).dot
    assert ("where" if level == "scalar" else "loop") in picture


def test_genesys_runs_a_loop():
    rng = np.random.default_rng(0)
    with pm.Node(name="recurrence") as graph:
        n = pm.parameter("n")
        x, w = pm.input("x", shape=(n, 16)), pm.state("w", rng.normal(0, 0.2, (16, 16)))
        h, y = pm.temp("h", shape=16), pm.output("y", shape=(n, 16))
        with pm.loop(0, n - 1) as t:
            h.write(pm.maximum(w @ h + x[t, :], 0))
            y[t, :] = h
    feeds = {"x": rng.normal(size=(3, 16))}
    outputs = genesys.compile_graph(graph, samples=[feeds]).simulate(feeds).outputs
    np.testing.assert_allclose(outputs["y"], graph("y", feeds), atol=0.1)


@pytest.mark.slow
def test_pytorch_differentiates_through_a_loop():
    torch = pytest.importorskip("torch")
    graph, feeds, _ = PROGRAMS["back_substitution"](4)
    u, b = (torch.tensor(feeds[name], requires_grad=True) for name in "ub")
    function = pm.to_pytorch(graph)
    assert torch.autograd.gradcheck(lambda u, b: function(u=u, b=b), (u, b))


def test_an_inner_exit_leaves_the_values_of_the_outer_trip():
    with pm.Node(name="exits") as graph:
        x, y = pm.input("x", shape=2), pm.output("y", shape=2)
        with pm.loop(0, 1) as t:
            doubled = pm.temp("doubled")
            doubled.write(2 * x[t])
            with pm.loop(0, 2):
                pm.break_if(x[t] > 1)
                y[t] += doubled
            y[t] += 10 * doubled
    for form in (graph, pm.Lower({})(graph)):
        assert form("y", x=[1, 2]).tolist() == [26, 40]


def test_a_gradient_through_a_loop_is_differentiated_again():
    with pm.Node(name="power") as graph:
        x, y = pm.input("x"), pm.output("y", shape=5)
        y[0] = 1
        with pm.loop(1, 4) as t:
            y[t] = y[t - 1] * x
        pm.output("last").write(y[4])
    once = pm.grad(graph, "last", "x")
    once["x_grad"].set_name("slope")
    assert pm.grad(once, "slope", "x")(["slope", "x_grad"], x=3.0) == (4 * 3**3, 12 * 3**2)


def test_a_gradient_is_compiled_for_trips_that_come_from_data():
    with pm.Node(name="power") as graph:
        x, y = pm.input("x"), pm.output("y")
        y.write(1.0)
        with pm.loop(1, pm.input("count", dtype="int32")):
            y *= x
    run = pm.compile(pm.grad(graph, "y", "x"), target="reference")
    assert [run(x=2.0, count=np.int32(count))["x_grad"] for count in (3, 0, 5)] == [12, 0, 80]


@pytest.mark.parametrize("scale", [2.0, np.inf])
def test_weights_are_folded_on_both_sides_of_a_loop_where_that_is_safe(scale):
    rng = np.random.default_rng(0)
    with pm.Node(name="layers") as graph:
        x, h, y = (
            pm.input("x", shape=(4096, 8)),
            pm.temp("h", shape=(4096, 8)),
            pm.output("y", shape=(4096, 8)),
        )
        w, gain = pm.state("w", rng.normal(size=(8, 8))), pm.state("gain", np.r_[scale, 1:8])
        t, i, k = pm.indices(4096, 8, 8)
        h[t, i] = pm.sum([k], x[t, k] * w[i, k]) * gain[i]
        with pm.loop(1, 63) as step:
            h[step, i] = pm.tanh(h[step, i]) + pm.tanh(h[step - 1, i])
        y[t, i] = pm.sum([k], pm.tanh(h[t, k]) * w[k, i]) * gain[7 - i]
    run, x = pm.compile(graph, target="cpu"), rng.normal(size=(4096, 8))
    np.testing.assert_allclose(run(x=x)["y"], graph("y", x=x), atol=1e-12)
    assert len(run.report.rewrites) == (2 if np.isfinite(scale) else 0)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_write_through_an_empty_index_does_nothing_in_a_loop(target):
    with pm.Node(name="empty") as graph:
        x, y = pm.input("x", shape=2), pm.state("y", np.ones(2))
        with pm.loop(0, 1) as t:
            nothing = pm.index(2, 1)
            y[nothing] = pm.sin(x[t] + nothing)
            y[t] += x[t]
    assert pm.compile(graph, target=target)(x=[1.0, 2.0])["y"].tolist() == [2, 3]


def test_a_row_that_the_data_chooses_is_updated_from_a_counter_on():
    with pm.Node(name="rows") as graph:
        a, rows = pm.state("a", np.full((2, 3), 8.0)), pm.input("rows", shape=2)
        with pm.loop(0, 1) as k:
            j = pm.index(k + 1, 2)
            a[rows[k], j] -= j
            a[rows[k], j] /= 2
    assert graph("a", rows=[1, 0]).tolist() == [[8, 8, 3], [8, 3.5, 3]]


def test_a_strided_index_may_start_at_a_maximum():
    with pm.Node(name="strided") as graph:
        i = pm.index(0, 4)
        j = pm.index(pm.maximum(i - 1, 0), 4, 2)
        pm.output("y", shape=5)[i] = pm.sum([j], pm.input("x", shape=5)[j])
    for form in (graph, pm.Lower({})(graph)):
        assert form("y", x=10 ** np.arange(5)).tolist() == [10101, 10101, 1010, 10100, 1000]


@pytest.mark.filterwarnings("error")
def test_a_python_name_that_seems_to_be_carried_gives_a_warning():
    with pm.Node(name="totals"):
        x, kept, total = pm.input("x", shape=4), pm.temp("kept"), 0.0
        term = alias = kept
        with pm.loop(0, 3) as i:
            term = x[i]
            alias = alias + term
            kept.write(alias)
        with pytest.warns(UserWarning, match=r"`total = ...` .* total.write"), pm.loop(0, 3) as i:
            total = total + x[i]
        with pytest.raises(pm.GraphError, match="not `for`"):
            iter(pm.loop(0, 3))
