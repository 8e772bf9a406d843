"""Writes to a few rows of a large state, against the same in NumPy."""

import signal
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.backends.cpu.runtime import memory

ROWS, WIDTH = 1024, 48


def journal():
    with pm.Node(name="journal") as graph:
        table = pm.state("table", np.zeros((ROWS, WIDTH), np.float32))
        x, at, ids = pm.input("x", shape=WIDTH), pm.input("at", shape=()), pm.input("ids", shape=3)
        i, j = pm.indices(3, WIDTH)
        pm.output("old")[j] = table[at, j]
        table[at, j] = x[j]
        table[ids[i], j] += x[j] * 2
        pm.output("new")[i, j] = table[ids[i], j]
    return graph


def test_a_written_row_moves_no_more_than_a_row():
    executable = pm.compile(journal(), ["old", "new"], "cpu")
    executable(x=np.ones(WIDTH, np.float32), at=np.int64(3), ids=np.arange(3))
    assert sum(kernel.bytes_moved for kernel in executable.kernels) < ROWS * WIDTH * 4 / 10


def test_so_does_a_row_at_a_fixed_place():
    with pm.Node(name="corner") as graph:
        table, (j,) = pm.state("table", np.ones((ROWS, WIDTH), np.float32)), pm.indices(WIDTH)
        table[0, j] += table[1, j]
        table[1, 2] = 5
        pm.output("first")[j] = table[0, j]
    executable = pm.compile(graph, ["first"], "cpu")
    assert [executable()["first"][1:3].tolist() for _ in range(3)] == [[2, 2], [3, 7], [4, 12]]
    assert executable.state["table"].sum() == ROWS * WIDTH + 3 * WIDTH + 12
    assert sum(kernel.bytes_moved for kernel in executable.kernels) < ROWS * WIDTH * 4 / 10


ROW = st.integers(0, 5)
ACTIONS = st.sampled_from(["call", "call", "call", "fail", "launch", "profile", "assign", "narrow_ids"])


@settings(max_examples=15)
@given(
    st.lists(st.tuples(ACTIONS, ROW, st.lists(ROW, min_size=3, max_size=3)), min_size=4, max_size=14),
    st.booleans(),
)
def test_the_state_follows_any_history_of_calls(history, returns_state):
    executable = pm.compile(journal(), ["old", "new", *["table"] * returns_state], "cpu")
    expected, launched = np.zeros((ROWS, WIDTH), np.float32), []
    for step, (action, at, ids) in enumerate(history):
        x = np.arange(WIDTH, dtype=np.float32) + step
        feeds = {
            "x": x,
            "at": np.int64(at),
            "ids": np.array(ids, np.int32 if action == "narrow_ids" else np.int64),
        }
        if action == "fail":
            with pytest.raises(pm.SubscriptError):
                executable(feeds | {"ids": np.array([0, 1, ROWS])})
        elif action == "profile":
            executable.profile(feeds)
        elif action == "assign":
            expected = expected + 1
            executable.state["table"] = kept = executable.put(expected)
            launched.append((kept, expected.copy()))
        else:
            results = executable.launch(feeds) if action == "launch" else executable(feeds)
            np.testing.assert_array_equal(results["old"], expected[at])
            expected[at] = x
            np.add.at(expected, ids, 2 * x)
            np.testing.assert_array_equal(results["new"], expected[ids])
            launched += [(results["table"], expected.copy())] if returns_state else []
        np.testing.assert_array_equal(executable.state["table"], expected)
    for array, values in launched:
        np.testing.assert_array_equal(array, values)


@pytest.mark.parametrize("target", ["cpu", "reference", "gpu"])
@pytest.mark.parametrize("at", [1, ROWS])
def test_a_fed_state_stays_the_callers_own(at, target):
    executable, fed = pm.compile(journal(), ["old"], target), np.ones((ROWS, WIDTH), np.float32)
    with pytest.raises(pm.SubscriptError) if at == ROWS else nullcontext():
        executable(table=fed, x=np.zeros(WIDTH, np.float32), at=np.int64(at), ids=np.arange(3))
    assert (fed == 1).all()
    fed[:] = 7
    assert executable.state["table"].max() == (at < ROWS)  # a failed call leaves the state as it was


def logbook(ending):
    """Rows from `at` on each follow from the one before, and a loop within folds a few more into place."""
    with pm.Node(name="logbook") as graph:
        table = pm.state("table", np.ones((ROWS, WIDTH)))
        at, count, ids = pm.input("at", ()), pm.input("count", ()), pm.input("ids", 3)
        (j,) = pm.indices(WIDTH)
        table[0, 1] += 1
        with pm.loop(1, {"fixed": 5, "data": count, "exit": ROWS}[ending]) as t:
            table[at + t, j] = table[at + t - 1, j] / 2 + t
            with pm.loop(0, 2) as k:
                table[ids[k], 0] = table[ids[k], 0] / 4 + table[at + t, 1]
            if ending == "exit":
                pm.break_if(t >= count)
        table[at, 2] = 7
        pm.output("row")[j] = table[at + 1, j]
    return graph


@pytest.mark.parametrize("ending", ["fixed", "data", "exit"])
def test_a_loop_s_writes_to_a_state_follow_any_history_and_copy_nothing_else(ending, rng, monkeypatch):
    executable, expected = pm.compile(logbook(ending), ["row"], "cpu"), np.ones((ROWS, WIDTH))
    copies = Mock(wraps=memory.aligned_copy)
    monkeypatch.setattr(memory, "aligned_copy", copies)
    for count in [2, 3, 0, 1, 400, 4, 2, None, 3, 5, 1, 4]:
        at, ids = rng.integers(0, 600), rng.integers(0, ROWS, 3)
        copies.reset_mock()
        if count is None:
            with pytest.raises(pm.SubscriptError):
                executable(at=np.int64(ROWS - 3), count=np.int64(5), ids=ids)
        else:
            row = executable(at=at, count=np.int64(count), ids=ids)["row"]
            expected[0, 1] += 1
            for t in range(1, 1 + {"fixed": 5, "data": count, "exit": max(count, 1)}[ending]):
                expected[at + t] = expected[at + t - 1] / 2 + t
                for k in ids:
                    expected[k, 0] = expected[k, 0] / 4 + expected[at + t, 1]
            expected[at, 2] = 7
            np.testing.assert_array_equal(row, expected[at + 1])
        np.testing.assert_array_equal(executable.state["table"], expected)
    assert not copies.called and not any("copy" in kernel.name for kernel in executable.kernels)


def learner(optimizer, **settings):
    rng = np.random.default_rng(0)
    with pm.Node(name="layers") as model:
        x = pm.input("x", (3, 190))
        first, second = (pm.state(name, rng.normal(size=(190, 190)) / 14) for name in ("first", "second"))
        pm.output("scores").write(pm.tanh(x @ first) @ second + pm.state("bias", np.zeros(190)))
    return pm.create_training_graph(model, "cross_entropy", optimizer, lr=0.1, **settings)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [("sgd", {"momentum": 0.9}), ("sgd", {"momentum": 0.9, "weight_decay": 0.1}), ("adam", {})],
)
def test_training_overwrites_its_states_unless_they_are_seen_or_the_step_fails(optimizer, settings, rng):
    graph = learner(optimizer, **settings)
    start = graph["first"].init_value.copy()
    executable, reference = (pm.compile(graph, ["loss", "first"], target) for target in ("cpu", "reference"))
    seen, addresses = [], []
    for action in [
        "call",
        "call",
        "fail",
        "call",
        "launch",
        "call",
        "profile",
        "call",
        "feed",
        "call",
        "call",
    ]:
        feeds = {"x": rng.normal(size=(3, 190)), "target": rng.integers(0, 190, 3)}
        if action == "fail":
            with pytest.raises(pm.SubscriptError):
                executable(feeds | {"target": np.array([0, 1, 190])})
        elif action == "profile":
            executable.profile(feeds)
        else:
            if action == "feed":
                feeds["second"] = executable.put(start)
                seen.append((feeds["second"], start))
            result = (executable.launch if action == "launch" else executable)(feeds)["first"]
            seen.append((result, reference(feeds)["first"]))
        for name, values in reference.state.items():
            np.testing.assert_allclose(executable.state[name], values, atol=1e-9)
        addresses.append(
            {array.values.ctypes.data for array in executable.state.held.values() if array.size > 190}
        )
    for array, values in [*seen, (graph["first"].init_value, start)]:
        np.testing.assert_allclose(array, values, atol=1e-9)
    kept = len(addresses[0] & addresses[1])
    assert (
        kept == len(addresses[0]) // (1 + ("weight_decay" in settings)) == len(addresses[-1] & addresses[-2])
    )


def test_a_state_that_is_read_at_other_elements_isn_t_overwritten(rng):
    a, b = rng.random((2, 200, 200))
    with pm.Node(name="mixing") as graph:
        turned, squared, (i, j) = pm.state("turned", a), pm.state("squared", b / 100), pm.indices(200, 200)
        total = pm.state("total", np.zeros((200, 200)))
        turned[i, j] = turned[j, i] + total[i, j]
        squared.write(squared @ squared)
        total[i, j] = total[i, j] + 1
    executable, b = pm.compile(graph, target="cpu"), b / 100
    for step in range(3):
        a, b, results = a.T + step, b @ b, executable()
        np.testing.assert_allclose([results["turned"], results["squared"]], [a, b])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers' signals")
def test_an_interrupt_leaves_the_states_all_as_they_were_or_all_advanced(rng):
    with pm.Node(name="counts") as graph:
        large, small = pm.state("large", np.zeros(1 << 17)), pm.state("small", np.zeros(2))
        large += 1
        small += 1
    executable = pm.compile(graph, ["small"], "cpu")
    executable()
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in rng.uniform(1e-5, 5e-4, 100):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                executable()
        assert (executable.state["large"] == executable.state["small"][0]).all()
    signal.signal(signal.SIGALRM, usual)
