"""The passes that reorder loops, against Python's own loops and the reference evaluator."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pmlang as pm
from benchmarks import polybench_formulas as polybench
from benchmarks import scalar_nests
from pmlang.backends.planning import steps
from pmlang.ir import Loop, Reduce
from pmlang.ir.program import walk
from pmlang.ir.verify import verify
from pmlang.passes.loops import arrays, blocking, by_wavefronts, locality, parallelised, tiled, vectorising
from pmlang.reference import evaluate
from tests.random_loops import random_factorisations, random_loops, random_nests

SMALL_THRESHOLDS = {
    blocking: {"_UPDATES": 2, "_SUMS": 3, "_LARGE": 1, "_WORTH_MANY": 1},
    arrays: {"_FEWEST_BLOCKS": 1},
    locality: {"_FAR_BYTES": 1, "_WORTH_SWAPPING": 1, "_SHORTEST_ROW": 1, "_MOST_STAGES": 5, "_LEAST_BAND": 1}
    | {"_TURNING": 0.01, "_SHORTEST": 2, "_LINES": 2, "_VECTORS": 2, "_STRIPS": 3, "_WORTH_THREADS": 1},
    vectorising: {
        "_LANES": 3,
        "_SHORTEST": 5,
        "_ROWS": 2,
        "_TILE_ROWS": 2,
        "_TILE_COLUMNS": 4,
        "_MANY_SWEEPS": 7,
    },
    steps: {"_TASK_OPERATIONS": 1},
}


@contextmanager
def eager():
    """Every transform is made wherever it is valid, however small the arrays."""
    with pytest.MonkeyPatch.context() as patch:
        for module, thresholds in SMALL_THRESHOLDS.items():
            for name, value in thresholds.items():
                patch.setattr(module, name, value)
        yield


def assert_close(results, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(results[name], values, rtol=1e-7, atol=1e-7, err_msg=name)


def check_passes(case):
    program = verify(parallelised(pm.to_program(case.graph, list(case.expected), case.feeds).program))
    with eager():
        for version in dict.fromkeys([program, tiled(program), by_wavefronts(program)]):
            assert_close(evaluate(verify(version), case.feeds), case.expected)


def check_compiled(case):
    with eager():
        assert_close(pm.compile(case.graph, list(case.expected), target="cpu")(case.feeds), case.expected)


ANY_CASE = {
    "seed": st.integers(0, 10**6),
    "make": st.sampled_from([random_nests, random_factorisations, random_loops]),
}


@settings(max_examples=15)
@given(**ANY_CASE)
@example(seed=193, make=random_factorisations)  # a maximum isn't taken twice around a subtraction
def test_random_programs_keep_their_values(seed, make):
    check_passes(make(seed))


@pytest.mark.slow
@settings(max_examples=500)
@given(**ANY_CASE)
def test_many_more_keep_their_values_and_compile(seed, make):
    check_passes(case := make(seed))
    check_compiled(case)


@pytest.mark.parametrize("name", scalar_nests.NESTS)
def test_textbook_nests_agree_with_python(name):
    own, size = scalar_nests.NESTS[name], 11
    arrays = scalar_nests.arguments(name, size)
    graph, feeds = (
        scalar_nests.graph_of(name, size, arrays),
        {k: v for k, v in arrays.items() if k not in own.work},
    )
    with eager():
        results = pm.compile(graph, own.results, target="cpu")(feeds)
    own.function(size, *arrays.values())
    assert_close(results, {key: arrays[key] for key in own.results})


@pytest.mark.parametrize("size", [3, 37])
def test_iterations_that_end_apart_keep_their_own_results(size, rng):
    with pm.Node(name="roots") as graph:
        x, root, trips = (
            pm.input("x", shape=size),
            pm.output("root", shape=size),
            pm.output("trips", shape=size),
        )
        with pm.loop(0, size - 1) as i:
            root[i] = x[i]
            with pm.loop(1, 9):
                trips[i] += 1
                pm.break_if(pm.abs(root[i] * root[i] - x[i]) < 1e-3)
                root[i] = (root[i] + x[i] / root[i]) / 2
    feeds = {"x": 10 ** rng.uniform(0, 5, size)}
    results = pm.compile(graph, target="cpu")(feeds)
    assert len(set(results["trips"])) > 1
    assert_close(results, dict(zip(["root", "trips"], graph(["root", "trips"], feeds))))


@pytest.mark.parametrize("trips", [6, 7])
@pytest.mark.parametrize("pace", [(1, -1), (2, 1), (0, -3), (-1, 1)])
def test_a_sweep_over_a_moving_region_keeps_what_it_leaves_behind(pace, trips, rng):
    expected, (low, high) = rng.random((40, 40)), pace
    with pm.Node(name="moving") as graph:
        u = pm.state("u", expected.copy())
        with pm.loop(0, trips - 1) as t:
            i, j = pm.index(8 + low * t, 30 + high * t), pm.index(1, 38 - t)
            u[i, j] = (u[i - 1, j] + u[i, j + 1]) / 3
    for t in range(trips):
        first, stop = 8 + low * t, 31 + high * t
        expected[first:stop, 1 : 39 - t] = (
            expected[first - 1 : stop - 1, 1 : 39 - t] + expected[first:stop, 2 : 40 - t]
        ) / 3
    with eager():
        executable = pm.compile(graph, target="cpu")
        np.testing.assert_allclose(executable()["u"], expected)
        assert len(tiled(parallelised(executable.program)).loops[0].carried) == 2


def test_a_small_array_is_read_at_the_counter_of_a_loop_that_threads_share():
    with pm.Node(name="mixed") as graph:
        small, large, (j,) = (
            pm.state("small", np.arange(4.0)),
            pm.state("large", np.ones(1 << 17)),
            pm.indices(1 << 17),
        )
        with pm.loop(0, 3) as t:
            with pm.loop(1, 3):
                small[t] = small[t] * small[t] + large[t]
            large[j] = large[j] * pm.minimum(small[t], 1)
    assert pm.compile(graph, target="cpu")()["small"].tolist() == [5, 26, 677, 10202]


def program_of(name, size):
    if name in polybench.SIZES:
        return pm.to_program(polybench.graph_of(name), feeds=polybench.feeds(name, [size])).program
    return pm.to_program(scalar_nests.graph_of(name, size, scalar_nests.arguments(name, size))).program


def depth(steps):
    return max((1 + depth(step.body) for step in steps if isinstance(step, Loop)), default=0)


@pytest.mark.parametrize(
    ("name", "loops"),
    [
        ("product", 0),
        ("convolution", 0),
        ("histogram", 0),
        ("shortest_paths", 1),
        ("time_warping", 1),
        ("mandelbrot", 3),
    ],
)
def test_only_the_loops_that_order_something_stay(name, loops):
    assert depth(by_wavefronts(parallelised(program_of(name, 40))).steps) == loops


@pytest.mark.parametrize("name", ["lu", "cholesky", "floyd_warshall", "many_substitutions"])
def test_a_block_of_trips_is_mostly_one_product(name):
    (blocks,) = tiled(parallelised(program_of(name, 256))).loops
    products = [step for step in blocks.body if isinstance(getattr(step, "body", None), Reduce)]
    others = [step for step in walk(blocks.body) if not isinstance(step, Loop) and step not in products]
    assert max(step.points for step in products) >= 16 * max(step.points for step in others)


def test_compensated_sums_and_steps_through_time_round_as_written(rng):
    with pm.Node(name="kahan") as graph:
        x = pm.input("x", shape=5000, dtype="float32")
        total, clock, lost = (pm.output(name, dtype="float32") for name in ("total", "clock", "lost"))
        with pm.loop(0, 4999) as t:
            term = x[t] - lost
            rounded = total + term
            lost.write(rounded - total - term)
            total.write(rounded)
            clock += 0.1
    values = rng.random(5000, np.float32)
    total = clock = lost = np.float32(0)
    for value in values:
        rounded = total + (value - lost)
        total, lost, clock = rounded, rounded - total - (value - lost), clock + np.float32(0.1)
    assert pm.compile(graph, target="cpu")(x=values) == {"total": total, "clock": clock, "lost": lost}


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failed_check_in_a_shared_loop_is_reported(threads):
    with pm.Node(name="chase") as graph:
        after, at = pm.input("after", shape=64), pm.state("at", np.arange(4000) % 64)
        with pm.loop(0, 3999) as walker, pm.loop(0, 99):
            pm.break_if(pm.equal(at[walker], 0))
            at[walker] = after[at[walker]]
    executable = pm.compile(graph, target=pm.backends.cpu.CpuDevice(threads))
    with pytest.raises(pm.SubscriptError):
        executable(after=np.arange(1, 65))
    assert not executable(after=np.arange(64) // 2)["at"].any()
    assert "task" in pm.backends.planning.plan.format_nests(executable.program, executable.device.backend)
