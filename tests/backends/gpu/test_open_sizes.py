"""One compilation serves a range of sizes."""

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.gpu.device import GpuDevice
from pmlang.errors import LimitError
from tests.backends.gpu.strict import StrictDevice
from tests.changing_sizes import FORMULAS, random_family
from tests.changing_sizes import family as family_of

QUICK = ["product", "softmax", "means", "stencil", "histogram", "recurrence", "causal_attention"]


def assert_right(exe, family, *sizes):
    feeds = family.feeds(*sizes)
    found = exe(feeds)
    for name, expected in pm.compile(family.graph, target="reference")(feeds).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FORMULAS]
)
def test_a_formula_compiles_once(gpu, name):
    family = FORMULAS[name]()
    exe = pm.compile(family.graph, target=gpu, dynamic=family.sizes)
    for sizes in [(33, 21, 18), (2, 3, 2), (64, 97, 35)]:
        assert_right(exe, family, *sizes)
    assert exe.compilations == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_programs_stay_in_their_buffers(seed):
    family, rng = random_family(seed), np.random.default_rng(seed)
    strict = StrictDevice().imitate(cores=int(rng.choice([1, 132])), backwards=True, choose=rng.choice)
    assert_right(
        pm.compile(family.graph, target=strict, dynamic=family.sizes), family, *rng.integers(2, 90, 2)
    )
    assert strict.strays.numpy()[0] == 0


def test_slices_follow_the_call():
    family, device = FORMULAS["stencil"](), GpuDevice()
    device.queue.max_work = 1 << 17
    exe, counts = pm.compile(family.graph, target=device, dynamic=family.sizes), []
    for sizes in [(5, 6), (90, 70), (40, 41), (5, 6)]:
        assert_right(exe, family, *sizes)
        counts.append(len(exe.kernels))
    assert 1 == counts[0] == counts[3] < counts[2] < counts[1]
    assert exe.compilations == 1


def test_results_on_the_device_keep_their_own_sizes(gpu):
    family = FORMULAS["stencil"]()
    exe = pm.compile(family.graph, target=gpu, dynamic=family.sizes)
    calls = [family.feeds(*sizes) for sizes in [(4, 9), (70, 50), (3, 3), (70, 51)]]
    launched = [exe.launch(x=exe.put(feeds["x"]))["y"] for feeds in calls]
    for found, feeds in zip(launched, calls):
        np.testing.assert_allclose(found, pm.compile(family.graph, target="reference")(feeds)["y"], 1e-6)


def test_a_limit_holds_for_each_call(minimal_gpu):
    with pm.Node(name="outer") as graph:
        n = pm.parameter("n")
        x, (i, j) = pm.input("x", shape=(n,)), pm.indices(n, n)
        pm.output("y")[i, j] = x[i] * x[j]
    exe = pm.compile(graph, target=minimal_gpu, dynamic=["n"])
    assert exe(x=np.ones(400, np.float32))["y"].sum() == 400**2
    with pytest.raises(LimitError, match="144,000,000 bytes"):
        exe(x=np.ones(6000, np.float32))
    assert exe(x=np.ones(500, np.float32))["y"].sum() == 500**2


def regression_step(given, m):
    x, w, label, (i, j) = given("x", m, 128), given("w", 128), given("label", m), pm.indices(m, 128)
    pm.output("y")[j] = pm.sum([i], (pm.sigmoid(pm.sum([j], x[i, j] * w[j])) - label[i]) * x[i, j])


def blurs(given, m, n):
    x, (i, j) = given("x", m, n), pm.indices(m, n)
    for out in pm.temp(shape=(m, n)), pm.temp(shape=(m, n)), pm.output("y"):
        above, below = pm.where(i > 0, x[i - 1, j], 0), pm.where(i < m - 1, x[i + 1, j], 0)
        left, right = pm.where(j > 0, x[i, j - 1], 0), pm.where(j < n - 1, x[i, j + 1], 0)
        out[i, j] = pm.tanh(above + below + left + right)
        x = out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("define", "names", "large", "schedule"),
    [(regression_step, "m", (20_000,), "rows held"), (blurs, "mn", (3100, 800), "overlapped")],
)
def test_groups_of_kernels_serve_small_calls_too(gpu, define, names, large, schedule):
    own = family_of(define, names)
    exe = pm.compile(own.graph, target=gpu, dynamic=own.sizes, tune=True)
    for sizes in [large, (3, 2), (65, 130)]:
        assert_right(exe, own, *sizes)
    assert exe.compilations == 1 and schedule in str(exe.kernels[0].schedule)
