"""Each template gives NumPy's values under each of its schedules, and not only the default."""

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


@pytest.mark.parametrize("name", list(CASES)[::4])
def test_default_limits(minimal_gpu, name):
    check(name, minimal_gpu)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_candidate(device, name, monkeypatch, tmp_path):
    schedules, counts, rank = GpuBackend.schedules, [1], 0

    def one_schedule(backend, kernel):
        candidates = schedules(backend, kernel)
        counts.append(len(candidates))
        return [candidates[rank % len(candidates)]]

    monkeypatch.setattr(GpuBackend, "schedules", one_schedule)
    while rank < max(counts):
        monkeypatch.setenv("PMLANG_CACHE_DIR", str(tmp_path / str(rank)))
        check(name, device)
        rank += 1
