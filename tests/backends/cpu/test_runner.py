import functools
import itertools
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.cpu import CpuDevice
from pmlang.backends.cpu.runtime import memory, steps
from pmlang.backends.planning.plan import make_plan
from pmlang.errors import DeviceError, SubscriptError
from tests import formulas
from tests.formulas import assert_right, make


def product(threads=4):
    case = make(formulas.product, 200, 190, 180)
    executable = pm.compile(case.graph, target=CpuDevice(threads))
    return case, lambda **changed: executable(case.feeds | changed)


def test_results_are_the_same_bits_on_any_number_of_threads():
    case = make(formulas.regression_step, 3001, 130)
    one, five = (pm.compile(case.graph, target=CpuDevice(count))(case.feeds) for count in (1, 5))
    assert_right(five, case.expected)
    assert all(one[name].tobytes() == five[name].tobytes() for name in one)


def test_several_threads_may_call_at_once():
    case, shared = product()

    def work(call):
        for _ in range(100):
            assert_right(call(), case.expected)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(work, [shared, shared, product()[1], product()[1]]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_compiles():
    case, call = product()
    call()
    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(60)
            assert_right(call(), case.expected)
            other = make(formulas.product, 150, 140, 130)
            assert_right(pm.compile(other.graph, target="cpu")(other.feeds), other.expected)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_right(call(), case.expected)


@pytest.mark.slow
def test_first_calls_and_forks_may_all_come_at_once():
    script = """
import os, signal, numpy as np, pmlang as pm, pmlang.backends.cpu
from concurrent.futures import ThreadPoolExecutor
def doubles(size):
    with pm.Node(name="double") as graph:
        pm.output("y").write(2 * pm.input("x"))
    return (pm.compile(graph, target="cpu")(x=np.ones(size))["y"] == 2).all()
with ThreadPoolExecutor(4) as callers:
    results = [callers.submit(doubles, size) for size in range(100_000, 100_060)]
    for each in results[8::8]:
        each.result()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(not doubles(99_999))
        assert os.waitpid(child, 0)[1] == 0
assert all(each.result() for each in results)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_thread_may_compile_after_the_main_one_has_ended():
    script = """
import threading, numpy as np, pmlang as pm
with pm.Node(name="double") as graph:
    pm.output("y").write(2 * pm.input("x"))
executable = pm.compile(graph, target="cpu")
executable(x=np.ones(2))
def late():
    threading.main_thread().join()
    print(executable(x=np.ones(3))["y"])
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[2. 2. 2.]"


INTERRUPTS = {
    "midway": "threading.Thread(target=interrupt, daemon=True).start()",
    "as_it_starts": "threading.Thread.start = start_and_interrupt",
}


@pytest.mark.parametrize("interrupting", INTERRUPTS.values(), ids=INTERRUPTS)
def test_an_interrupt_ends_a_run_that_would_take_minutes(interrupting):
    script = f"""
import os, signal, threading, time, numpy as np, pmlang as pm
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
with pm.Node(name="pairs") as graph:
    x = pm.input("x", shape=(pm.parameter("n"),))
    i, j = pm.indices(*x.shape, *x.shape)
    pm.output("y")[i] = pm.max([j], pm.abs(x[i] - x[j]))
def interrupt():
    while not any(each.name.startswith("pmlang-run") for each in threading.enumerate()):
        time.sleep(0.01)
    time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)
def start_and_interrupt(thread, start=threading.Thread.start):
    start(thread)
    if thread.name.startswith("pmlang-run"):
        interrupt()
executable = pm.compile(graph, target="cpu")
{interrupting}
try:
    executable(x=np.ones(1 << 20, np.float32))
except KeyboardInterrupt:
    print(executable(x=np.arange(3.0))["y"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=40) == "[2. 1. 2.]\n"


def test_a_loop_that_was_brief_before_starts_again_where_it_can_be_interrupted(monkeypatch):
    with pm.Node(name="counting") as graph:
        last, seen = pm.input("last"), pm.state("seen", np.zeros(1 << 15))
        with pm.loop(0, 2**31 - 2):
            seen[0] = pm.sqrt(pm.square(seen[0] + 1))
            pm.break_if(seen[0] >= last)
    executable = pm.compile(graph, target="cpu")
    monkeypatch.setattr(steps, "_BRIEF_RUN", np.inf)
    assert executable(last=1.0)["seen"][0] == 1
    restarting = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr(steps, "_BRIEF_RUN", 0)
    monkeypatch.setattr(steps.Steps, "_run_on_another_thread", restarting)
    with pytest.raises(KeyboardInterrupt):
        executable(last=np.inf)
    monkeypatch.undo()
    assert executable(last=0.0)["seen"][0] == 2


def test_a_call_works_after_one_that_had_no_memory_for_the_weights(monkeypatch):
    with pm.Node(name="shifted") as graph:
        pm.output("y").write(pm.input("x") * np.arange(5.0) + pm.state("w", init_value=np.ones(5)))
    executable = pm.compile(graph, target="cpu")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(memory, "is_aligned", lambda values: False)
        patch.setattr(memory, "aligned_copy", Mock(side_effect=MemoryError))
        executable(x=np.ones(5))
    assert executable(x=np.ones(5))["y"].tolist() == [1, 2, 3, 4, 5]


def test_idle_workers_sleep():
    product()[1]()
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - start < 0.05


def test_inputs_may_be_strided_unaligned_or_read_only():
    case, call = product()
    unaligned = np.frombuffer(b"\0" + case.feeds["x1"].tobytes(), np.float32, offset=1).reshape(180, 190)
    backwards = case.feeds["x2"][::-1].copy()[::-1]
    assert_right(call(x0=np.asfortranarray(case.feeds["x0"]), x1=unaligned, x2=backwards), case.expected)


def test_a_result_is_never_overwritten_while_a_view_of_it_lives():
    _, call = product()
    rows = [call(x2=np.full(190, 100.0 * k, np.float32))["y0_"][3] for k in range(1, 7)]
    assert [round(float(each.mean()), -2) for each in rows] == [100, 200, 300, 400, 500, 600]


def test_temporaries_of_many_sizes_take_little_more_memory_than_those_that_are_alive(monkeypatch, rng):
    widths = [8, 512, 24, 120, 16, 256, 40, 8]
    weights = [rng.normal(size=shape) / 8 for shape in itertools.pairwise(widths)]
    with pm.Node(name="layers") as graph:
        value = pm.input("x", (300, 8))
        for weight in weights:
            value = pm.tanh(value @ weight)
        pm.output("y").write(value)
    monkeypatch.setattr("pmlang.backends.planning.plan._WORTH_AN_ARENA", 0)
    executable, x = pm.compile(graph, target="cpu"), rng.normal(size=(300, 8))
    expected = functools.reduce(lambda value, weight: np.tanh(value @ weight), weights, x)
    np.testing.assert_allclose(executable(x=x)["y"], expected, atol=1e-9)
    assert sum(make_plan(executable.program, executable.device.backend).buffer_sizes) <= 300 * 8 * (512 + 40)


def test_memory_is_flat():
    _, call = product(threads=1)
    call()
    tracemalloc.start()
    for _ in range(300):
        call()
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 200_000


@pytest.mark.parametrize("bad", [-1, 7, 2**40])
def test_a_gather_out_of_range_is_an_error_and_the_next_call_works(bad):
    with pm.Node(name="lookup") as graph:
        table, ids, (i,) = (
            pm.input("table", shape=(7,)),
            pm.input("ids", shape=(100_003,)),
            pm.indices(100_003),
        )
        pm.output("y")[i] = table[ids[i]]
    executable, table, ids = pm.compile(graph, target="cpu"), np.arange(7.0), np.arange(100_003) % 7
    with pytest.raises(SubscriptError, match=f"position {bad} on axis 0, which has size 7"):
        executable(table=table, ids=np.where(np.arange(100_003) == 99_999, bad, ids))
    np.testing.assert_array_equal(executable(table=table, ids=ids)["y"], ids)


@pytest.mark.parametrize("setting", ["0", "many", "1.5", "-2"])
def test_a_bad_number_of_threads_is_named(monkeypatch, setting):
    monkeypatch.setenv("PMLANG_THREADS", setting)
    with pytest.raises(DeviceError, match=f"PMLANG_THREADS must be a whole number.*{setting}"):
        CpuDevice()
