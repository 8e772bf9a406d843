"""Each recipe gives NumPy's values under the tuner's schedules too, and not only the default."""

import pytest

import pmlang as pm
from pmlang.backends.gpu.backend import GpuBackend
from tests.formulas import CASES, assert_right, make


def check(name, device):
    case = make(*CASES[name])
    exe = pm.compile(case.graph, target=device)
    assert_right(exe(case.feeds), case.expected)
    return exe


@pytest.mark.parametrize("name", CASES)
def test_default_schedules(gpu, name):
    check(name, gpu)


@pytest.mark.parametrize("name", list(CASES)[::6])
def test_default_limits(minimal_gpu, name):
    check(name, minimal_gpu)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)))
def test_other_candidates(device, number, name, monkeypatch, tmp_path):
    """Each case takes another place in the ranking, so that between them they try all."""
    schedules, rank = GpuBackend.schedules, 2 * number + bool(device.capabilities.features)

    def one_schedule(backend, kernel):
        default, *others = schedules(backend, kernel)
        return [others[rank % len(others)] if others else default]

    monkeypatch.setattr(GpuBackend, "schedules", one_schedule)
    monkeypatch.setenv("PMLANG_CACHE_DIR", str(tmp_path))
    check(name, device)
