"""Choosing among GPUs, and GPUs that misreport themselves, compute wrongly or are lost."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import wgpu

import pmlang as pm
from pmlang.backends.gpu import device
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.runtime import adapters, native
from tests.formulas import CASES, make


def doubling():
    with pm.Node(name="doubling") as graph:
        pm.output("y").write(pm.input("x", shape=(pm.parameter("n"),)) * 2)
    return graph


X = np.float32([1, 2])


@pytest.fixture
def install(gpu, monkeypatch):
    """Replaces the machine's adapters by copies of its own, each given as a name, an interface and a kind."""
    real = adapters.find()[0]

    def imitation(name, interface="Vulkan", kind="DiscreteGPU"):
        info = {"device": name, "backend_type": interface, "adapter_type": kind, "vendor_id": 0}
        return SimpleNamespace(
            info=info,
            limits=real.limits,
            features=real.features,
            request_device_sync=real.request_device_sync,
        )

    def install(*descriptions):
        found = [imitation(*description) for description in descriptions]
        monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: found)
        return found

    monkeypatch.setattr(device, "_opened", {})
    monkeypatch.setattr(device, "_chosen", {})
    return install


def test_a_gpu_is_chosen_by_place_or_by_name(install):
    install(("Intel UHD", "Vulkan", "IntegratedGPU"), ("GeForce", "OpenGL"), ("NVIDIA RTX 4090", "D3D12"))
    assert pm.gpus() == ["NVIDIA RTX 4090 (D3D12)", "Intel UHD (Vulkan)"]
    for place, targets in enumerate(
        [("auto", "gpu", "gpu:0", "gpu:4090", "gpu:d3d12"), ("gpu:1", "gpu:intel")]
    ):
        (chosen,) = {pm.compile(doubling(), target=target).device for target in targets}
        assert chosen.name == pm.gpus()[place]
    for target in ("gpu:2", "gpu:Radeon"):
        with pytest.raises(pm.DeviceError, match=r"no GPU matches.*gpu:1 is Intel UHD"):
            pm.compile(doubling(), target=target)
    for target in ("gpu:", "cpu:0"):
        with pytest.raises(pm.UnknownNameError, match="gpu:NUMBER"):
            pm.compile(doubling(), target=target)


def test_opengl_is_never_used(install):
    install(("GeForce", "OpenGL"))
    assert not isinstance(pm.compile(doubling()).device, device.GpuDevice)
    with pytest.raises(pm.DeviceError, match="no GPU"):
        pm.compile(doubling(), target="gpu")


@pytest.mark.parametrize(
    ("description", "subgroup", "cores"),
    [
        (("Apple M2", "Metal", "IntegratedGPU"), 32, 8),
        (("Apple M3 Max", "Metal", "IntegratedGPU"), 32, 32),
        (("Intel(R) UHD Graphics 630", "Metal", "IntegratedGPU"), 8, 4),
        (("NVIDIA H100 80GB HBM3",), 32, 132),
        (("NVIDIA RTX A1000",), 32, 24),
        (("Unheard of",), 4, 24),
    ],
)
def test_a_gpu_without_a_vendor_number_is_known_by_its_name(install, description, subgroup, cores):
    capabilities = adapters.capabilities_of(*install(description), minimal=False)
    assert (capabilities.subgroup, capabilities.cores) == (subgroup, cores)


FAST_MATH = {
    "tests for NaN": (r"(fn isnan_f32.*?\{).*", r"\1 return false; }"),
    "masks": (r"(fn exp_f32.*?\{).*", r"\1 return exp(max(a, -60.0)); }"),
    "float16 rounding": (r"hide_f32\((abs.* \+ shift)\)", r"(\1)"),
    "the order of operations": (r"(fn hide_\w*f32.*?\{).*", r"\1 return a; }"),
}


@pytest.mark.parametrize("flaw", FAST_MATH)
def test_auto_takes_no_gpu_whose_compiler_breaks_arithmetic(install, monkeypatch, flaw):
    install(("Apple M2", "Metal", "IntegratedGPU"))
    build = native._trusted_module
    monkeypatch.setattr(
        native, "_trusted_module", lambda on, source: build(on, re.sub(*FAST_MATH[flaw], source))
    )
    assert not isinstance(pm.compile(doubling()).device, device.GpuDevice)
    with pytest.warns(RuntimeWarning, match=flaw):
        assert pm.compile(doubling(), target="gpu")(x=X)["y"].tolist() == [2, 4]


@pytest.mark.parametrize("dropped", [0, 1])
def test_dropped_work_is_an_error_and_the_gpu_is_reopened(install, monkeypatch, dropped):
    install(("llvmpipe", "Vulkan", "CPU"))
    exe, encode, calls = pm.compile(doubling(), target="gpu"), native._encode, iter(range(9))
    kept = exe.put(X)
    exe(x=X)
    with monkeypatch.context() as patch:
        patch.setattr(native, "_encode", lambda *arguments: next(calls) == dropped or encode(*arguments))
        result = exe.launch(x=3 * X)["y"]
        with pytest.raises(pm.DeviceError, match="dropped"):
            np.asarray(result)
    for use in (kept.numpy, exe.wait, lambda: exe(x=X), lambda: exe(x=X[:1])):
        with pytest.raises(pm.DeviceError, match="compile again"):
            use()
    assert pm.compile(doubling(), target="gpu")(x=X)["y"].tolist() == [2, 4]


def test_a_clock_that_reads_zero_is_not_believed(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("PMLANG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pmlang.backends.planning.backend.MAX_CANDIDATES", 2)
    read, measure, times = gpu.queue._read, GpuBackend.measure, []

    def zeros_for_ticks(*arguments):
        return found * 0 if isinstance(found := read(*arguments), np.ndarray) else found

    monkeypatch.setattr(gpu.queue, "_read", zeros_for_ticks)
    monkeypatch.setattr(GpuBackend, "measure", lambda *both: times.extend(measure(*both)) or times[:])
    case = make(*CASES["softmax-6-512-1"])
    profile = pm.compile(case.graph, target=gpu, tune=True).profile(case.feeds)
    assert len(times) == 2 and min(times) > 0 and profile.seconds > 0


def test_no_winner_is_kept_from_times_of_zero(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("PMLANG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pmlang.backends.planning.backend.MAX_CANDIDATES", 2)
    monkeypatch.setattr(GpuBackend, "measure", lambda *_: [1e-5, 0.0])
    graph = make(*CASES["softmax-6-512-1"]).graph
    default, tuned = (pm.compile(graph, target=gpu, tune=tune).kernels[0].schedule for tune in (False, True))
    assert tuned == default


def test_an_upload_in_pieces_arrives_whole(gpu, monkeypatch):
    monkeypatch.setattr(native, "_UPLOAD_PIECE", 1024)
    monkeypatch.setattr(native, "_LARGE_UPLOAD", 512)
    np.testing.assert_array_equal(gpu.put(np.arange(1001, dtype=np.int32)), np.arange(1001))


def in_another_process(script, **environment):
    prelude = "import numpy as np, pmlang as pm\nwith pm.Node(name='g') as graph:\n"
    prelude += "    pm.output('y').write(pm.input('x', shape=(pm.parameter('n'),)) * 2)\n"
    command = [sys.executable, "-c", prelude + script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def test_auto_runs_where_wgpu_will_not_load(tmp_path):
    script = "print(pm.compile(graph)(x=np.float32([1]))['y'])\n"
    script += "try: pm.compile(graph, target='gpu')\nexcept pm.DeviceError as error: print(error)"
    assert in_another_process(script, WGPU_LIB_PATH=str(tmp_path / "absent.so")).startswith(
        "[2.]\nwgpu's library"
    )


@pytest.fixture(scope="module")
def faulty_driver(tmp_path_factory, gpu):
    if "llvmpipe" not in gpu.name or not shutil.which("cc"):
        pytest.skip("needs lavapipe and a C compiler")
    library, source = (
        tmp_path_factory.mktemp("driver") / "faulty.so",
        Path(__file__).with_name("faulty_driver.c"),
    )
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    manifest = {"file_format_version": "1.0.0", "ICD": {"library_path": str(library), "api_version": "1.3.0"}}
    library.with_suffix(".json").write_text(json.dumps(manifest))
    return library


UNDER_A_FAULT = """
import ctypes, gc
fault = ctypes.c_int.in_dll(ctypes.CDLL({library!r}), "fault")
exe, x = pm.compile(graph, target="gpu"), np.ones(30_000_000, np.float32)
exe(x=x[:2])
buffer = exe.put(x[:1]).buffer.__class__(exe.device.handle, x.nbytes)
fault.value = {fault}
def upload():
    return [exe.device.using_queue(exe.device.queue.write, buffer, x[:8_000_000]) for _ in range({uploads})]
for step in (upload, lambda: exe(x=3 * x[:2])["y"]):
    try: print(step())
    except pm.DeviceError as error: print(str(error).splitlines()[0])
fault.value = 0
del exe, buffer
again = pm.compile(graph, target="gpu")
gc.collect()
print(again(x=x[:2])["y"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "uploads", "printed"),
    [
        (1, 30, r"the GPU is out of memory.*\n\[6. 6.\]"),
        (2, 1, r".*was lost.*compile again.*\n.*was lost.*"),
        (5, 0, r"\[\]\n.*dropped some of its work.*"),
    ],
    ids=["no memory for an upload", "lost while allocating", "skips kernels"],
)
def test_a_failing_driver_gives_an_error_and_then_a_result(faulty_driver, fault, uploads, printed):
    script = UNDER_A_FAULT.format(library=str(faulty_driver), fault=fault, uploads=uploads)
    output = in_another_process(script, VK_ICD_FILENAMES=str(faulty_driver.with_suffix(".json")))
    assert re.fullmatch(printed + r"\n\[2. 2.\]\n", output), output
