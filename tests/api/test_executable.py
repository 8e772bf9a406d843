import gc
import json
import os
import signal
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pmlang as pm


@pytest.fixture(params=["reference", "cpu", "gpu"])
def target(request):
    return request.param


def scaled_product():
    with pm.Node(name="product") as graph:
        n = pm.parameter("n")
        x = pm.input("x", shape=(n, 4))
        w = pm.state("w", init_value=np.arange(12, dtype=np.float32).reshape(4, 3))
        scale, y = pm.parameter("scale", default=1.0), pm.output("y", shape=(n, 3))
        i, j, k = pm.index(0, n - 1), pm.index(0, 2), pm.index(0, 3)
        y[i, j] = pm.sum([k], x[i, k] * w[k, j]) * (scale / 2)
    return graph, w.init_value


def running_total():
    with pm.Node(name="total") as graph:
        x, total, i = pm.input("x", shape=(3,)), pm.state("total", shape=(3,)), pm.index(0, 2)
        total[i] = total[i] + x[i]
    return graph


def lookup():
    with pm.Node(name="lookup") as graph:
        table, ids = pm.input("table", shape=(5,)), pm.input("ids", shape=(2,))
        seen, i = pm.state("seen", init_value=np.zeros(2, np.float32)), pm.index(0, 1)
        seen[i] = seen[i] + table[ids[i]]
    return graph


def test_it_compiles_once_for_each_set_of_shapes(target, rng):
    graph, w = scaled_product()
    exe, kernels = pm.compile(graph, target=target), []
    for rows, scale in [(2, 2.0), (5, 3.0), (2, -1.0)]:
        x = rng.normal(size=(rows, 4)).astype(np.float32)
        y = exe(x=x, scale=scale)["y"]
        np.testing.assert_allclose(y, x @ w * scale / 2, rtol=1e-5, atol=1e-5)
        assert y.dtype == np.float32
        kernels.append(exe.kernels)
    assert kernels[0] is kernels[2] is not kernels[1]


def test_kernels_are_known_before_a_call_and_serve_it(target):
    exe = pm.compile(scaled_product()[0], target=target, shapes={"n": 6})
    kernels = exe.kernels
    assert all(each.name and each.source for each in kernels)
    exe({"x": np.ones((6, 4), np.float32)})
    assert exe.kernels is kernels


def test_a_fed_weight_stays_and_needs_no_new_kernels(target):
    graph, w = scaled_product()
    exe, x = pm.compile(graph, target=target), np.eye(4, dtype=np.float32)
    np.testing.assert_array_equal(exe(x=x)["y"], w / 2)
    kernels, other = exe.kernels, -w
    exe(x=x, w=other)
    other[:] = 0
    np.testing.assert_array_equal(exe(x=x)["y"], -w / 2)
    assert exe.kernels is kernels
    np.testing.assert_array_equal(exe(x=x[:2])["y"], -w[:2] / 2)
    exe.state["w"] = 4 * w
    np.testing.assert_array_equal(exe(x=x)["y"], 2 * w)


def test_state_is_carried_and_replaced(target):
    exe, x = pm.compile(running_total(), target=target), np.float32([1, 2, 3])
    with pytest.raises(pm.FeedError, match="total"):
        exe(x=x)
    first = exe.launch(x=exe.put(x), total=np.zeros(3, np.float32))["total"]
    exe(x=x)["total"][:] = 0
    exe.profile(x=x)
    np.testing.assert_array_equal(exe(x=x)["total"], 3 * x)
    np.testing.assert_array_equal(first, x)
    with pytest.raises(pm.ShapeError):
        exe(x=x, total=np.zeros(4, np.float32))
    np.testing.assert_array_equal(exe.state["total"], 3 * x)
    np.testing.assert_array_equal(exe(x=x, total=x)["total"], 2 * x)
    assert list(exe.state) == ["total"]


def test_a_failed_call_leaves_the_state(target):
    exe, table = pm.compile(lookup(), target=target), np.arange(5, dtype=np.float32)
    exe(table=table, ids=np.int32([4, 1]))
    with pytest.raises(pm.SubscriptError, match=r"(?s)table.*test_executable"):
        exe(table=table, ids=np.int32([5, 1]))
    np.testing.assert_array_equal(exe(table=table, ids=np.int32([0, 1]))["seen"], [4, 2])


def test_a_value_that_decides_a_size_is_part_of_the_specialisation(target):
    with pm.Node(name="prefix") as graph:
        x, n = pm.input("x", shape=(6,)), pm.parameter("n")
        i = pm.index(0, n - 1)
        pm.sum([i], x[i], name="total")
    exe = pm.compile(graph, "total", target=target)
    assert [exe(x=np.ones(6, np.float32), n=n)["total"] for n in (2, 5, 2)] == [2, 5, 2]


def test_feeds_may_be_strided_lists_or_keyed_by_node(target):
    graph, w = scaled_product()
    exe, x = pm.compile(graph, target=target, dtype="float32"), np.arange(16.0).reshape(4, 4)
    for feeds in (
        {"x": x.T.astype(np.float32, order="F")},
        {"x": x.T.tolist()},
        {graph.nodes["x"]: exe.put(x.T)},
    ):
        y = exe(feeds)["y"]
        np.testing.assert_array_equal(y, x.T @ w / 2)
        assert y.dtype == np.float32


def test_outputs_that_are_only_copies(target):
    with pm.Node(name="copies") as graph:
        x, w = pm.input("x", shape=(3,)), pm.state("w", init_value=np.float32([4, 5]))
        pm.output("same").write(x)
        pm.output("again").write(x)
        pm.output("weight").write(w)
        pm.output("fixed").write(np.int32([6, 7]))
    results = pm.compile(graph, target=target)(x=np.float32([1, 2, 3]))
    results["same"][0] = 0
    expected = {"same": [0, 2, 3], "again": [1, 2, 3], "weight": [4, 5], "fixed": [6, 7]}
    assert {name: each.tolist() for name, each in results.items()} == expected


def test_a_lowered_graph_takes_whole_arrays_or_elements(target):
    lowered = pm.Lower({})(pm.NormalizeGraph({})(running_total()))
    exe, x = pm.compile(lowered, target=target), np.float32([1, 2, 3])
    np.testing.assert_array_equal(exe(x=x, total=x)["total"], 2 * x)
    elements = {f"x/x({at},)": each for at, each in enumerate(x)}
    np.testing.assert_array_equal(exe(elements)["total"], 3 * x)


def test_threads_share_an_executable(target):
    graph, w = scaled_product()
    exe = pm.compile(graph, target=target)
    inputs = [np.full((3, 4), number, np.float32) for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: exe(x=x)["y"], inputs)):
            np.testing.assert_array_equal(y, x @ w / 2)


def test_a_profile_times_each_kernel(target):
    exe = pm.compile(scaled_product()[0], target=target)
    profile = exe.profile(x=np.ones((3, 4), np.float32))
    assert [each.name for each in profile] == [each.name for each in exe.kernels]
    assert profile.seconds > 0 and profile[0].name in str(profile)
    events = json.loads(json.dumps(profile.trace()))["traceEvents"]
    assert sum(each.get("dur", 0) for each in events) == pytest.approx(profile.seconds * 1e6)


def test_dropping_an_executable_frees_it_at_once(target):
    exe = pm.compile(scaled_product()[0], target=target)
    exe(x=np.ones((3, 4), np.float32))
    gc.disable()
    try:
        watcher = weakref.ref(exe)
        del exe
        assert watcher() is None
    finally:
        gc.enable()


def test_mistakes_are_named(target):
    graph, _ = scaled_product()
    with pytest.raises(pm.UnknownNameError, match="the targets are auto, gpu"):
        pm.compile(graph, target="gpus")
    exe = pm.compile(graph, target=target)
    with pytest.raises(pm.UnknownNameError, match="'z'"):
        exe(z=np.ones(3))
    with pytest.raises(pm.FeedError, match="by name"):
        exe(np.ones((3, 4)))
    with pytest.raises(pm.ShapeError, match="'x'"):
        exe(x=np.ones((3, 5)))
    with pytest.raises(pm.FeedError, match="'x'"):
        pm.compile(graph, target=target, shapes={"x": (2, 4)})()


def test_weights_and_states_are_copies(target):
    weights, start, x = (np.float32([1, 2, 3]) for _ in range(3))
    with pm.Node(name="copies") as graph:
        w, total = pm.state("w", init_value=weights), pm.state("total", init_value=start)
        given, last, (i,) = pm.input("x", shape=(3,)), pm.state("last", init_value=start), pm.indices(3)
        total[i] = total[i] + w[i]
        last.write(given)
        pm.output("y").write(given)
    exe = pm.compile(graph, target=target)
    weights[:] = start[:] = -1
    assert exe.state["w"].tolist() == [1, 2, 3]
    launched, called = exe.launch(x=x)["y"], exe(x=x)["y"]
    x[:] = -1
    exe.state["total"][:] = -1
    assert np.asarray(launched).tolist() == called.tolist() == [1, 2, 3]
    called[:] = -1
    assert exe.state["last"].tolist() == [1, 2, 3]
    assert exe.state["total"].tolist() == [3, 6, 9]

    replacement = np.float32([10, 10, 10])
    exe.state["w"] = exe.state["total"] = replacement
    replacement[:] = -1
    exe(x=x)
    assert exe.state["total"].tolist() == [20, 20, 20]


@pytest.mark.parametrize("edit", ["write", "constant", "new state", "rename", "new output"])
def test_an_edit_after_compiling_never_changes_results(edit):
    factors = np.float32([2])
    with pm.Node(name="edited") as graph:
        x, y = pm.input("x", shape=(pm.parameter("n"),)), pm.output("y")
        y.write(x * factors)
    exe = pm.compile(graph, target="reference")
    exe(x=np.float32([1]))
    with graph:
        {
            "write": lambda: y.write(x * 3),
            "constant": lambda: factors.fill(3),
            "new state": lambda: pm.state("count", init_value=np.float32(0)).write(1),
            "rename": lambda: y.set_name("z"),
            "new output": lambda: pm.output("z").write(x + 1),
        }[edit]()
    assert exe(x=np.float32([1]))["y"].tolist() == [2]
    if edit == "new output":
        assert {name: each.tolist() for name, each in exe(x=np.float32([1, 2])).items()} == {"y": [2, 4]}
    else:
        with pytest.raises(pm.GraphError, match="has changed since 'edited' was compiled"):
            exe(x=np.float32([1, 2]))


def test_a_written_state_lets_go_of_its_first_value_on_the_device():
    with pm.Node(name="g") as graph:
        s = pm.state("s", init_value=np.ones(1 << 20, np.float32))
        s.write(s + 1)
    exe = pm.compile(graph, target="reference")
    tracemalloc.start()
    exe(), exe()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.5 * s.init_value.nbytes and exe.state["s"][0] == 3


@pytest.mark.parametrize("target", ["reference", "cpu", "gpu"])
def test_whole_numbers_may_be_fed_in_place_of_fractional_defaults(target):
    with pm.Node(name="scale") as graph:
        x, w = pm.input("x", shape=2), pm.state("w", init_value=np.float32([0.5, 0.25]))
        (i,) = pm.indices(2)
        pm.output("y")[i] = x[i] * pm.parameter("a", default=0.5) + pm.cast("float32", w[i])
    scale, x = pm.compile(graph, target=target), np.float32([1, 2])
    assert scale(x=x, a=2)["y"].tolist() == [2.5, 4.25]
    assert scale(x=x)["y"].tolist() == [1, 1.25]
    assert scale(x=x, w=np.int32([3, 4]))["y"].tolist() == [3.5, 5]


def test_a_target_in_the_place_of_the_outputs_is_refused():
    with pytest.raises(KeyError, match="write target='cpu'"):
        pm.compile(pm.models.lenet(), "cpu")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_another_thread_s_call_can_call():
    with pm.Node(name="double") as graph:
        pm.output("y").write(2 * pm.input("x", shape=2))
    double, inside, forked = pm.compile(graph, target="reference"), threading.Event(), threading.Event()

    class SlowFeed:
        def __array__(self, dtype=None, copy=None):
            inside.set()
            forked.wait()
            return np.ones(2)

    (caller := threading.Thread(target=lambda: double(x=SlowFeed()))).start()
    inside.wait()
    if not (child := os.fork()):
        try:
            signal.alarm(30)
            os._exit(int(double(x=np.ones(2))["y"].sum()))
        finally:
            os._exit(1)
    forked.set()
    caller.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4


def test_a_call_like_the_last_in_all_but_one_way_is_told_apart(target):
    with pm.Node(name="sums") as graph:
        x, n, scale = (
            pm.input("x", (pm.parameter("size"),)),
            pm.parameter("n"),
            pm.parameter("scale", default=1),
        )
        total, i = pm.state("total", init_value=np.zeros(1, np.int32)), pm.index(0, n - 1)
        total[0] += 1
        pm.output("y").write(pm.sum([i], x[i]) * scale + pm.state("w", init_value=np.int8(0)) + total[0])
    exe, x = pm.compile(graph, target=target), np.arange(6, dtype=np.int32)
    usual, count, weight = {"x": x, "n": 3, "scale": 2}, 0, 0
    changes = [{"x": x[::-1]}, {"x": x[:4]}, {"x": x.astype(np.float32) / 2}, {"x": exe.put(x + 1)}, {"n": 4}]
    changes += [
        {"scale": 5},
        {"scale": 0.5},
        {"scale": np.int32(3)},
        {"total": np.int32([50])},
        {"w": np.int8(7)},
    ]
    for feeds in (usual | given for change in changes for given in ({}, {}, change, change)):
        count, weight = feeds.get("total", [count])[0] + 1, feeds.get("w", weight)
        assert exe(feeds)["y"] == np.asarray(feeds["x"])[: feeds["n"]].sum() * feeds["scale"] + weight + count
    exe(usual), exe(usual)
    exe.state["total"] = np.int32([0])
    assert exe(usual)["y"] == 6 + 7 + 1
    assert exe(x=x, n=3)["y"] == 3 + 7 + 2
    with pytest.raises(pm.UnknownNameError, match="'m'"):
        exe(x=x, m=3)
