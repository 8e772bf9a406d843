import copy
import gc
import os
from unittest import mock

import numpy as np
import pytest
import wgpu

import pmlang as pm
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.runtime import adapters, timing
from pmlang.backends.gpu.runtime.native import Buffer
from tests.formulas import CASES, assert_right, make


def counter():
    with pm.Node(name="counter") as graph:
        table, ids, (i,) = pm.input("table", shape=(5,)), pm.input("ids", shape=(2,)), pm.indices(2)
        total = pm.state("total", init_value=np.zeros(2, np.float32))
        total[i] = total[i] + table[ids[i]] * pm.parameter("rate", default=1.0)
    return graph, {"table": np.arange(5, dtype=np.float32), "ids": np.int32([1, 2])}


def live_objects():
    counts = wgpu.diagnostics.wgpu_native_counts.get_dict()
    return {name: counts[name]["count"] for name in ("Buffer", "BindGroup", "CommandBuffer")}


def resident_megabytes():
    with open("/proc/self/statm") as stream:
        return int(stream.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.parametrize("calls", [300, pytest.param(10000, marks=pytest.mark.slow)])
def test_memory_is_flat(gpu, calls):
    graph, feeds = counter()
    exe = pm.compile(graph, target=gpu)

    def use(count):
        for number in range(count // 2):
            exe(feeds, rate=float(number % 2))
            exe.launch({name: exe.put(values) for name, values in feeds.items()})
        exe.wait()

    use(200)
    objects, megabytes = live_objects(), resident_megabytes()
    use(calls)
    assert live_objects() == objects and resident_megabytes() < megabytes + 8
    assert exe.state["total"].tolist() == [0.75 * (200 + calls), 1.5 * (200 + calls)]


def test_results_that_are_kept_are_never_overwritten(gpu):
    graph, feeds = counter()
    exe = pm.compile(graph, target=gpu)
    results = [exe.launch(feeds)["total"] for _ in range(150)]
    assert [np.asarray(each)[0] for each in results] == list(range(1, 151))
    assert copy.copy(results[0]).tolist() == [1, 2]


def test_the_next_wait_raises_a_launched_error_once(gpu):
    graph, feeds = counter()
    exe = pm.compile(graph, target=gpu)
    result = exe.launch(feeds | {"ids": np.int32([0, -1])})["total"]
    with pytest.raises(pm.SubscriptError, match="table"):
        np.asarray(result)
    assert exe(feeds, total=np.zeros(2, np.float32))["total"].tolist() == [1, 2]


def test_a_buffer_that_the_device_refuses_is_a_clear_error(gpu):
    with pytest.raises(pm.DeviceError, match="GPU"):
        Buffer(gpu.handle, 2**60)


def test_auto_passes_over_a_software_adapter_and_a_gpu_without_the_type(minimal_gpu, monkeypatch):
    graph, feeds = counter()
    assert pm.compile(graph).device.is_automatic
    monkeypatch.setattr(minimal_gpu, "is_automatic", True)
    monkeypatch.setattr("pmlang.backends.gpu.default_device", lambda: minimal_gpu)
    for dtype in ("float32", "float64"):
        exe = pm.compile(graph, dtype=dtype)
        assert exe(feeds)["total"].tolist() == [1, 2]
        assert (exe.device is minimal_gpu) == (dtype == "float32")


def test_tuning_times_candidates_once_and_remembers_the_winner(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("PMLANG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pmlang.backends.planning.backend.MAX_CANDIDATES", 3)
    case, measure, timed = make(*CASES["softmax-6-512-1"]), GpuBackend.measure, []

    def last_wins(backend, candidates):
        timed.append([each[0].schedule for each in candidates])
        assert min(measure(backend, candidates)) > 0
        return [1.0] * (len(candidates) - 1) + [0.5]

    monkeypatch.setattr(GpuBackend, "measure", last_wins)
    default = pm.compile(case.graph, target=gpu).kernels[0].schedule
    for tune in (True, True, False):
        exe = pm.compile(case.graph, target=gpu, tune=tune)
        assert_right(exe(case.feeds), case.expected)
        assert len(timed) == 1 and exe.kernels[0].schedule == timed[0][-1] != default


def test_a_scale_is_not_folded_into_weights_that_would_overflow(gpu):
    with pm.Node(name="scaled") as graph:
        x, (i, j, k) = pm.input("x", shape=(64, 32)), pm.indices(64, 64, 32)
        w, scale = (
            pm.state(name, init_value=np.ones(shape, np.float32))
            for name, shape in [("w", (32, 64)), ("scale", 64)]
        )
        pm.output("y")[i, j] = pm.sum([k], x[i, k] * w[k, j]) * scale[j]
    exe, x = pm.compile(graph, target=gpu), np.full((64, 32), 1e-30, np.float32)
    np.testing.assert_allclose(exe(x=x)["y"], 32e-30, rtol=1e-5)
    large = {"w": np.full((32, 64), 1e25, np.float32), "scale": np.full(64, 1e25, np.float32)}
    np.testing.assert_allclose(exe(large, x=x)["y"], 32e20, rtol=1e-5)


def test_spinning_for_results_as_on_hardware(gpu, monkeypatch):
    monkeypatch.setattr(gpu.queue, "_spins", True)
    graph, feeds = counter()
    assert pm.compile(graph, target=gpu)(feeds)["total"].tolist() == [1, 2]


def test_raising_the_clock_takes_no_long_submission_on_a_slow_device(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "is_hardware", True)
    monkeypatch.setattr(timing, "_COLD_SECONDS", 0.2)
    monkeypatch.setattr(gpu, "warmed_at", -np.inf)
    with mock.patch.object(gpu.queue, "submit", wraps=gpu.queue.submit) as submit:
        timing.warm_up(gpu)
    workgroups = [dispatch[2] for call in submit.call_args_list for dispatch in call.args[0]]
    assert workgroups[0] == 1 and (adapters.is_hardware(adapters.find()[0]) or max(workgroups) < 512)


def test_a_wrong_guess_of_the_subgroup_size_is_found_out(gpu):
    if gpu.capabilities.subgroup == 1:
        pytest.skip("the adapter has no subgroups")
    assert adapters.shuffles_span(gpu.queue, gpu.capabilities.subgroup)
    assert not adapters.shuffles_span(gpu.queue, 256)


def test_nothing_touches_the_device_after_a_fork(gpu, monkeypatch):
    graph, feeds = counter()
    exe = pm.compile(graph, target=gpu)
    result = exe.launch(feeds)["total"]
    monkeypatch.setattr(gpu, "_process", -1)
    for use in (exe.wait, result.numpy, lambda: exe(feeds), lambda: exe.profile(feeds), lambda: exe.put([1])):
        with pytest.raises(pm.DeviceError, match="fork"):
            use()


def test_profiling_without_timestamps(minimal_gpu):
    graph, feeds = counter()
    assert pm.compile(graph, target=minimal_gpu).profile(feeds).seconds > 0


def test_an_array_may_die_in_a_reference_cycle(gpu):
    for number in range(3):
        cycle = [gpu.put(np.full(77, number, np.float32))]
        assert (cycle[0].numpy() == number).all()
        cycle.append(cycle)
        del cycle
        gc.collect()
