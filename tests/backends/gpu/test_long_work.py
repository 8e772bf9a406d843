"""No submission keeps a GPU busy for long, since a system would reset it."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pmlang as pm
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.runtime import loading, native
from pmlang.backends.planning.plan import make_plan
from tests.formulas import CASES, assert_right, make

SLICED = ["product-68-72-80", "softmax-6-512-1", "regression_step-1001-131", "attention-2-128-64"]


def gaussian_sum(targets, sources):
    with pm.Node(name="gaussian") as graph:
        x, y = pm.input("x", shape=(targets, 3)), pm.input("source", shape=(sources, 3))
        i, j, d = pm.indices(targets, sources, 3)
        pm.output("y")[i] = pm.sum([j], pm.exp(-pm.sum([d], pm.square(x[i, d] - y[j, d]))))
    return graph


@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 9), st.integers(1, 900))
def test_slices_cover_the_grid_once_and_keep_to_the_limit(columns, rows, group_work, max_work):
    visits = np.zeros((columns, rows), int)
    for column, row, width, height in loading.cut((columns, rows), group_work, max_work):
        visits[column : column + width, row : row + height] += 1
        assert 0 < width * height * group_work <= max(max_work, group_work)
        assert column + width <= columns and row + height <= rows
    assert (visits == 1).all()


@pytest.mark.parametrize(
    "name", [name if name in SLICED else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_sliced_kernels_give_the_same_values(gpu, name, monkeypatch):
    monkeypatch.setattr(gpu.queue, "max_work", 20000)
    case = make(*CASES[name])
    exe = pm.compile(case.graph, target=gpu)
    assert_right(exe(case.feeds), case.expected)
    assert name not in SLICED or exe.kernels[0] == exe.kernels[1]


def test_each_submission_keeps_to_the_limit_when_running_and_profiling(gpu, monkeypatch):
    monkeypatch.setattr(gpu.queue, "max_work", 10**6)
    feeds = {"x": np.zeros((3000, 3), np.float32), "source": np.zeros((100, 3), np.float32)}
    exe, totals, encode, finish = (
        pm.compile(gaussian_sum(3000, 100), target=gpu),
        [0],
        native._encode,
        gpu.queue._finish,
    )

    def count_work(encoder, dispatches, descriptor):
        totals[-1] += sum(dispatch.work for dispatch in dispatches)
        encode(encoder, dispatches, descriptor)

    monkeypatch.setattr(native, "_encode", count_work)
    with mock.patch.object(gpu.queue, "_finish", lambda encoder: (totals.append(0), finish(encoder))):
        assert (exe(feeds)["y"] == 100).all()
        assert len(exe.profile(feeds)) == len(exe.kernels) > 5
    assert 10**5 < max(totals) <= 10**6


def test_a_sum_over_all_pairs_of_a_million_points_is_many_dispatches(gpu):
    operations = [kernel.operations for kernel in pm.compile(gaussian_sum(10**6, 10**6), target=gpu).kernels]
    assert sum(operations) > 1e13 and max(operations) < 2e11


@pytest.mark.parametrize("cores", [4, 132])
@pytest.mark.parametrize(("targets", "sources"), [(1, 10**8), (10**6, 10**8)])
def test_one_long_reduction_is_shared_among_short_workgroups(cores, targets, sources):
    capabilities = Capabilities(max_binding_bytes=2**32 - 32, cores=cores)
    plan = make_plan(pm.to_program(gaussian_sum(targets, sources)).program, GpuBackend(capabilities))
    assert max(step.launch.group_work for step in plan.steps) < 2**35  # a sixth of a second for one core


def test_work_without_end_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(loading, "MAX_SLICES", 10)
    with pytest.raises(pm.LimitError, match="operations"):
        _ = pm.compile(gaussian_sum(10**6, 10**6), target=gpu).kernels
