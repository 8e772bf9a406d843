"""Loops on the GPU, against the same steps in NumPy and against the reference evaluator."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from benchmarks import polybench_formulas as polybench
from pmlang.backends.gpu.device import GpuDevice
from tests.backends.cpu.test_loops import check, steps


@pytest.fixture(scope="module")
def stepping_gpu():
    """One that treats every loop's body as large."""
    device = GpuDevice()
    device.backend.joined_trips = lambda loop, buffers: None
    device.backend.signature += "stepping"
    return device


@pytest.fixture(scope="module", params=["gpu", "stepping_gpu"])
def either_gpu(request):
    return request.getfixturevalue(request.param)


@settings(max_examples=3)
@given(steps(), st.sampled_from([3, 6]))
def test_random_loops(either_gpu, program, n):
    check(program, n, either_gpu, dict)


@pytest.mark.slow
@settings(max_examples=60)
@given(steps(), st.sampled_from([1, 3, 6, 19]))
def test_many_more_loops(either_gpu, program, n):
    check(program, n, either_gpu, dict)


@pytest.mark.slow
@pytest.mark.parametrize("name", polybench.SIZES)
def test_polybench_agrees_with_the_reference(gpu, name):
    sizes = [min(size // 16 + 3, 21) for size in polybench.SIZES[name]["medium"]]
    graph, feeds = polybench.graph_of(name), polybench.feeds(name, sizes)
    outputs = [node.name for node in graph.nodes.values() if node.op_name in ("state", "output")]
    results = pm.compile(graph, outputs, target=gpu)(feeds)
    for output, expected in zip(outputs, graph(outputs, feeds)):
        np.testing.assert_allclose(results[output], expected, rtol=1e-5, atol=1e-7)


def test_an_update_in_place_is_made_once_at_each_point(device):
    with pm.Node(name="doubling") as graph:
        x, scale, (i, j) = pm.state("x", shape=(403, 301)), pm.input("scale", shape=301), pm.indices(403, 301)
        with pm.loop(0, 2):
            x[i, j] = x[i, j] * scale[j] + 1
    exe = pm.compile(graph, target=device)
    assert (exe(x=np.zeros((403, 301), np.float32), scale=np.full(301, 2, np.float32))["x"] == 7).all()


def test_a_failed_check_on_a_late_trip_is_raised_and_leaves_the_state(either_gpu):
    with pm.Node(name="walk") as graph:
        x, ids, (j,) = pm.state("x", np.zeros(4, np.float32)), pm.input("ids", shape=9), pm.indices(4)
        with pm.loop(0, 8) as t:
            x[j] = x[j] + pm.variable(np.float32([1, 2]))[ids[t]]
            pm.break_if(x[0] == 10)
    exe, ones = pm.compile(graph, target=either_gpu), np.ones(9, np.int32)
    assert (exe(ids=ones)["x"] == 10).all()
    with pytest.raises(pm.SubscriptError):
        exe(ids=np.int32([1] * 8 + [5]))
    assert (exe.state["x"] == 10).all() and len(exe.profile(ids=ones)) == len(exe.kernels)


def test_a_long_loop_goes_in_several_submissions(stepping_gpu):
    with pm.Node(name="sums") as graph:
        x = pm.state("x", shape=1500)
        with pm.loop(1, 1499) as t:
            x[t] = x[t - 1] + x[t]
    exe = pm.compile(graph, target=stepping_gpu)
    assert exe(x=np.ones(1500, np.float32))["x"].tolist() == list(range(1, 1501))


@pytest.mark.parametrize(("size", "limit"), [(900, 1e9), (150_000, 1e9), (150_000, 70_001)])
def test_small_trips_share_dispatches(device, size, limit):
    with pm.Node(name="sums") as graph:
        x = pm.state("x", shape=size)
        with pm.loop(1, size - 1) as t:
            x[t] = x[t - 1] + x[t]
            pm.break_if(x[t] >= limit)
    exe, counts = pm.compile(graph, target=device), np.arange(1, size + 1)
    np.testing.assert_array_equal(exe(x=np.ones(size, np.float32))["x"], np.where(counts <= limit, counts, 1))
    assert sum("trips" in str(kernel.schedule) for kernel in exe.kernels) == 1


def test_auto_leaves_loops_to_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "is_automatic", True)
    with pm.Node(name="sums") as graph:
        x = pm.state("x", shape=5)
        with pm.loop(1, 4) as t:
            x[t] = x[t - 1] + x[t]
    exe = pm.compile(graph)
    assert exe(x=np.ones(5, np.float32))["x"][-1] == 5 and exe.device is not gpu


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_scatter_may_read_the_array_that_it_updates(device, dtype):
    with pm.Node(name="gathering") as graph:
        x, ids, (i,) = pm.state("x", shape=(4, 8)), pm.input("ids", shape=8), pm.indices(8)
        with pm.loop(1, 3) as t:
            pm.scatter_add(x, (t, ids[i]), x[t - 1, i])
    x, ids = np.arange(32, dtype=dtype).reshape(4, 8), np.int32([0, 0, 3, 3, 3, 7, 1, 0])
    result = pm.compile(graph, target=device)(x=x, ids=ids)["x"]
    for t in range(1, 4):
        np.add.at(x[t], ids, x[t - 1])
    np.testing.assert_array_equal(result, x)


def ragged_rows(rng, rows, columns):
    """A sparse matrix by rows, of which some are empty and one is long, and the same as a dense one."""
    dense = rng.integers(1, 5, (rows, columns)) * (rng.random((rows, columns)) < 0.05)
    dense[3], dense[[0, rows - 2]] = 2, 0
    start = np.concatenate([[0], np.cumsum((dense != 0).sum(1))])
    feeds = {"start": np.int32(start), "column": np.int32(dense.nonzero()[1])}
    return feeds | {"value": np.float32(dense[dense != 0])}, dense


def sparse_products():
    with pm.Node(name="sparse") as graph:
        m, n, entries = map(pm.parameter, ["m", "n", "entries"])
        start, column = pm.input("start", shape=(m,)), pm.input("column", shape=(entries,))
        value, x = pm.input("value", shape=(entries,)), pm.input("x", shape=(n, 12))
        i, c = pm.indices(m - 1, 12)
        k = pm.index(start[i], start[i + 1] - 1)
        pm.output("y")[i, c] = pm.sum([k], value[k] * x[column[k], c])
        pm.output("top")[i] = pm.argmax([k], value[k])
        pm.output("transposed", shape=(n,))[column[k]] += value[k] * x[i, 0]
    return graph


def test_bounds_from_data(device, rng):
    exe = pm.compile(graph := sparse_products(), target=device)
    for rows in (40, 31, 45):
        feeds, dense = ragged_rows(rng, rows, 150)
        feeds["x"] = x = np.float32(rng.integers(-3, 4, (150, 12)))
        results = exe(feeds)
        np.testing.assert_array_equal(results["y"], dense @ x)
        np.testing.assert_array_equal(results["transposed"], x[:rows, 0] @ dense)
        np.testing.assert_array_equal(results["top"], graph("top", feeds))
    feeds["start"][-1] += 1
    with pytest.raises(pm.SubscriptError):
        exe(feeds)


def test_a_reduction_keeps_to_its_bounds_and_a_write_has_a_limit(gpu):
    feeds = {"start": np.arange(20_001, dtype=np.int32) * 3, "column": np.zeros(60_000, np.int32)}
    feeds |= {"value": np.ones(60_000, np.float32), "x": np.ones((20_000, 12), np.float32)}
    assert (pm.compile(sparse_products(), ["y"], gpu)(feeds)["y"] == 3).all()  # its box has 1.4e10 points
    with pytest.raises(pm.UnsupportedError, match="would visit 1,200,000,000 points"):
        pm.compile(sparse_products(), ["transposed"], gpu)(feeds)


def test_an_exit_is_read_only_now_and_then(stepping_gpu, monkeypatch):
    with pm.Node(name="counting") as graph:
        x, limit, (j,) = pm.state("x", shape=4), pm.input("limit", shape=(2,)), pm.indices(4)
        with pm.loop(0, 1) as outer, pm.loop(0, 199):
            x[j] = x[j] + 1
            pm.break_if(x[0] >= limit[outer])
    exe, waits, fetch = pm.compile(graph, target=stepping_gpu), [], stepping_gpu.queue.fetch
    monkeypatch.setattr(stepping_gpu.queue, "fetch", lambda *arguments: waits.append(1) or fetch(*arguments))
    for limits, expected in [([3, 107], 107), ([500, 211], 211), ([500, 500], 400)]:
        waits.clear()
        assert (exe(x=np.zeros(4, np.float32), limit=np.float32(limits))["x"] == expected).all()
        assert len(waits) < expected / 5


def test_an_inner_loop_with_a_bound_from_data_may_make_no_trip(stepping_gpu):
    with pm.Node(name="ragged") as graph:
        x, lengths = pm.state("x", shape=1), pm.input("lengths", shape=6)
        with pm.loop(0, 5) as outer, pm.loop(0, pm.minimum(lengths[outer], 9) - 1):
            x[0] = x[0] * 2 % 1009
    exe = pm.compile(graph, target=stepping_gpu)
    assert exe(x=np.ones(1, np.int32), lengths=np.int32([0, 3, 0, -2, 4, 0]))["x"] == 2**7


def nested_counts():
    """Both loops may end early, and the third's trips follow the outer counter."""
    with pm.Node(name="nested") as graph:
        x, (j,) = pm.state("x", shape=3), pm.indices(3)
        steps, limit = pm.input("steps", shape=200), pm.input("limit", shape=1)
        with pm.loop(0, 199) as outer:
            with pm.loop(0, 99) as inner:
                x[j] = x[j] + pm.where(j < 1, 1, 0)
                pm.break_if(inner + 1 >= steps[outer])
            with pm.loop(1, outer % 4), pm.loop(0, 1):
                x[1] = (x[1] * 3 + x[0]) % 1009
            x[2] = x[2] + 1
            pm.break_if(x[2] >= limit[0])
    return graph


@pytest.mark.parametrize(("most", "limit"), [(1, 200), (6, 130), (40, 50), (3, 1)])
def test_nested_loops_with_exits_wait_only_now_and_then(stepping_gpu, rng, most, limit):
    steps, expected = rng.integers(1, most + 1, 200).astype(np.int32), [0, 0, limit]
    for outer in range(limit):
        expected[0] += int(steps[outer])
        for _ in range(2 * (outer % 4)):
            expected[1] = (expected[1] * 3 + expected[0]) % 1009
    exe, queue = pm.compile(nested_counts(), target=stepping_gpu), stepping_gpu.queue
    feeds = {"x": np.zeros(3, np.int32), "steps": steps, "limit": np.int32([limit])}
    with mock.patch.object(queue, "fetch", wraps=queue.fetch) as waits:
        assert exe(feeds)["x"].tolist() == expected
    assert waits.call_count <= 4 + limit // 5
    assert len(exe.profile(feeds)) == len(exe.kernels)
