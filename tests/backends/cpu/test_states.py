"""Writes to a few rows of a large state, against the same in NumPy."""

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


@settings(max_examples=25)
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
