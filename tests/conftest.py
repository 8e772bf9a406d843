import gc
import os
from pathlib import Path

# Workers that share the cores would otherwise spin in each other's way. The libraries read this as they load.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import ml_dtypes  # noqa: F401 (it lets NumPy name bfloat16)
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from pmlang.backends.loops import guards, transforms
from pmlang.backends.loops.nest import Binding
from pmlang.backends.loops.verify import verify_nest

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# The errors that show that one is missing.
SYSTEM_PACKAGES = {
    "DeviceError: there is no GPU here": "a GPU or a software Vulkan driver",
    "pmlang: there is no GPU here": "a GPU or a software Vulkan driver",
    "which isn't on the PATH. Install Graphviz (apt": "Graphviz",
    "No such file or directory: 'dot'": "Graphviz",
    "DeviceError: running the hardware needs Verilator 5": "Verilator 5",
}

# Workers take files in order, so these start first and none is left to finish alone.
LONG_FILES = {
    "test_agreement.py",
    "test_docs.py",
    "test_every_stage.py",
    "test_networks.py",
    "test_onnx_backend.py",
    "test_random_programs.py",
}


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: item.path.name not in LONG_FILES)


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Keeps the garbage collector from walking the many objects that libraries and earlier files left."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # or IREE reports what is left at exit as leaks


@pytest.fixture(scope="session")
def shared_data():
    """The folder of other projects' files and test vectors, which isn't part of this repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("../shared/data, which holds other projects' files, is absent")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PMLANG_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def verified_schedules():
    """Every nest that a test makes is verified after each transform that a recipe applies."""

    def verifying(transform):
        def apply(nest, *settings, **named):
            result = transform(nest, *settings, **named)
            verify_nest(result, nest.reads | nest.writes, nest.indices | result.indices, [Binding.THREAD])
            return result

        return apply

    with pytest.MonkeyPatch.context() as patch:
        for name in ("split", "strip_mine", "distribute", "bind", "reorder", "rfactor", "prefetch"):
            patch.setattr(transforms, name, verifying(getattr(transforms, name)))
        for name in ("peel", "unswitch"):
            patch.setattr(guards, name, verifying(getattr(guards, name)))
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """On a developer's machine, a test that lacks a system package skips. In CI it fails."""
    report = yield
    if report.failed and not os.environ.get("CI"):
        for words, package in SYSTEM_PACKAGES.items():
            if words in report.longreprtext:
                report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"needs {package}")
    return report
