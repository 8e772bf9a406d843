"""The code that an H100 gets, which this machine's adapter would never choose, at sizes that it can run."""

from dataclasses import replace

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.gpu.codegen.shader import Shader
from pmlang.backends.gpu.scheduling.tiled import Tiled
from tests.backends.gpu.near_misses import FAMILIES, draw
from tests.backends.gpu.strict import StrictDevice
from tests.formulas import CASES, assert_right, make


@pytest.fixture(scope="module")
def strict():
    return StrictDevice()


def check(device, graph, feeds, expected):
    exe = pm.compile(graph, target=device)
    assert_right(exe(feeds), expected)
    assert device.strays.numpy()[0] == 0
    return exe


def forcing(schedule):
    return lambda schedules: schedule if type(schedules[0]) is type(schedule) else schedules[0]


@pytest.mark.parametrize("name", ["softmax-6-512-1", "extremes-2000-12", "regression_step-1001-131"])
def test_teams_that_span_32_threads(strict, name):
    check(strict.imitate(backwards=True), *make(*CASES[name]))


def test_a_missing_barrier_would_show(strict, monkeypatch):
    monkeypatch.setattr(Shader, "barrier", lambda _: None)
    with pytest.raises(AssertionError, match="Not equal"):
        check(strict.imitate(), *make(*CASES["product-37-21-131"]))


def test_a_stray_subscript_would_show(strict, monkeypatch):
    monkeypatch.setattr(
        "pmlang.backends.gpu.codegen.emitter.Emitter.bounded", lambda _, position, extent: position
    )
    case = make(*CASES["softmax-5-1001-1"])
    pm.compile(case.graph, target=strict.imitate())(case.feeds)
    assert strict.strays.numpy()[0] > 0


@pytest.mark.parametrize("parts", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_attention_with_an_infinite_last_value_and_a_masked_row(strict, rng, parts):
    q, k, v = (rng.uniform(-1, 1, (size, 20)).astype(np.float32) for size in (12, 37, 37))
    v[-1, 0] = np.inf
    with pm.Node(name="attention") as graph:
        a, b, c = (pm.input(name, shape=each.shape) for name, each in zip("qkv", (q, k, v)))
        i, j, d, e = pm.indices(12, 37, 20, 20)
        score = pm.where(i > 0, pm.sum([d], a[i, d] * b[j, d]), -np.inf)
        raised = pm.exp(score - pm.max([j], score))
        pm.output("y")[i, e] = pm.sum([j], raised * c[j, e]) / (pm.sum([j], raised) + 1)
    weights = np.exp(q @ k.T - (q @ k.T).max(1, keepdims=True))
    expected = (weights[:, :, None] * v).sum(1) / (weights.sum(1, keepdims=True) + 1)
    expected[0] = np.nan
    schedule = Tiled(32, 32, 8, 4, 4, parts)
    exe = check(strict.imitate(choose=forcing(schedule)), graph, {"q": q, "k": k, "v": v}, {"y": expected})
    assert exe.kernels[0].schedule == schedule


LARGEST = Tiled(128, 128, 16, 8, 8, copies=2)
LARGE_TILES = [
    ("product-68-72-80", LARGEST, False),
    ("product-37-21-131", replace(LARGEST, parts=2), True),
    ("convolution-2-1-32-9-1-3", replace(LARGEST, parts=3), False),
    ("min_plus-40-36-100", Tiled(128, 64, 16, 8, 4, copies=2), True),
    ("nearest-301-150-41", Tiled(128, 64, 16, 8, 4, copies=2), True),
    ("nearest-301-150-41", Tiled(64, 64, 16, 4, 4, parts=3), False),
    ("attention-2-128-64", Tiled(128, 32, 16, 8, 4), True),
    ("attention-1-133-40", Tiled(64, 64, 16, 4, 8, parts=3), False),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "schedule", "backwards"), LARGE_TILES, ids=str)
def test_large_tiles(strict, name, schedule, backwards):
    exe = check(strict.imitate(backwards=backwards, choose=forcing(schedule)), *make(*CASES[name]))
    assert schedule in [each.schedule for each in exe.kernels]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("family", FAMILIES)
def test_near_misses(strict, family, seed):
    graph, feeds = draw(family, seed)
    device = strict.imitate(cores=(132, 1)[seed % 2], backwards=seed % 4 >= 2)
    check(device, graph, feeds, pm.compile(graph, target="reference")(feeds))
