"""Neighbours of attention, regression steps and stencils store no large table, and give the right values."""

import numpy as np
import pytest

import pmlang as pm
from benchmarks.gpu_cost_model import H100
from pmlang.backends.gpu import backend
from pmlang.backends.gpu.scheduling.tiled import Tiled
from pmlang.backends.kernel import nesting
from pmlang.backends.planning.plan import make_plan
from tests.backends.gpu.near_misses import Draw
from tests.backends.gpu.strict import StrictDevice
from tests.backends.gpu.test_h100_schedules import forcing

FORMULAS = {}
ROWS, KEYS = 70, 90


def formula(define):
    FORMULAS[define.__name__] = define
    return define


def out(name):
    return pm.output(name)


def softmax(score, j):
    raised = pm.exp(score - pm.max([j], score))
    return raised / pm.sum([j], raised)


def attention(m, width=12, dtype="float32"):
    """Its operands, its scores and their indices."""
    q, k = m.values(2, ROWS, 17, dtype=dtype), m.values(2, KEYS, 17, dtype=dtype, rare=m.oddities())
    h, i, j, d, e = pm.indices(2, ROWS, KEYS, 17, width)
    v = m.values(2, KEYS, width, dtype=dtype)
    return (q, k, v), pm.sum([d], q[h, i, d] * k[h, j, d]), (h, i, j, d, e)


@formula
def with_log_sum_exp_and_peak(m):
    (_, _, v), score, (h, i, j, _, e) = attention(m)
    score = pm.where(j < i, score, -np.inf)
    peak = pm.max([j], score)
    out("y")[h, i, e] = pm.sum([j], softmax(score, j) * v[h, j, e])
    out("lse")[i, h] = peak + pm.log(pm.sum([j], pm.exp(score - peak)))
    out("peak")[h, i] = peak


@formula
def in_float16(m):
    (_, _, v), score, (h, i, j, _, e) = attention(m, dtype="float16")
    weights = pm.cast("float16", softmax(pm.cast("float16", score), j))
    out("y")[h, i, e] = pm.cast("float16", pm.sum([j], weights * v[h, j, e]))


@formula
def wide_heads(m):
    (_, _, v), score, (h, i, j, _, e) = attention(m, width=192)
    out("y")[h, i, e] = pm.sum([j], softmax(score, j) * v[h, j, e])


@formula
def dropout_and_expected_score(m):
    (_, _, v), score, (h, i, j, _, e) = attention(m)
    out("y")[h, i, e] = pm.sum([j], softmax(score, j) * m.values(KEYS)[j] * v[h, j, e])
    out("mean")[h, i] = pm.sum([j], softmax(score, j) * score)


@formula
def entropy_and_best_key(m):
    _, score, (h, i, j, _, _) = attention(m)
    out("entropy")[h, i] = pm.sum([j], softmax(score, j) * pm.log(softmax(score, j)))
    out("best")[h, i] = pm.argmax([j], score)


@formula
def gated_without_softmax(m):
    (q, k, v), score, (h, i, j, d, e) = attention(m)
    other = pm.sum([d], pm.abs(q[h, i, d] - k[h, j, d]))
    out("y")[h, i, e] = pm.sum([j], pm.sigmoid(score) * other * v[h, j, e])


@formula
def backward(m):
    (q, k, v), score, (h, i, j, d, e) = attention(m, width=17)
    g, p = m.values(2, ROWS, 17), softmax(score, j)
    by_weight = pm.sum([e], g[h, i, e] * v[h, j, e])
    by_score = p * (by_weight - pm.sum([j], p * by_weight))
    out("q")[h, i, d] = pm.sum([j], by_score * k[h, j, d])
    out("k")[h, j, d] = pm.sum([i], by_score * q[h, i, d])
    out("v")[h, j, e] = pm.sum([i], p * g[h, i, e])


@formula
def soft_k_means(m):
    x, centre, (i, c, d) = m.values(KEYS * 2, 17), m.values(ROWS, 17), pm.indices(KEYS * 2, ROWS, 17)
    share = softmax(-pm.sum([d], pm.square(x[i, d] - centre[c, d])), c)
    out("y")[c, d] = pm.sum([i], share * x[i, d]) / pm.sum([i], share)


@formula
def logistic_step_with_bias(m):
    x, w, (i, j) = m.values(301, 44, rare=m.oddities()), m.values(44), pm.indices(301, 44)
    error = pm.sigmoid(pm.sum([j], x[i, j] * w[j])) - m.values(301)[i]
    out("w")[j] = pm.sum([i], error * x[i, j])
    out("bias").write(pm.sum([i], error))
    out("error")[i] = error
    out("worst").write(pm.max([i, j], x[i, j] * error))


@formula
def norm_with_gradients(m):
    width = m.pick(37, 64, 200)
    x, g, gain, (i, j) = m.values(131, width), m.values(131, width), m.values(width), pm.indices(131, width)
    centred = pm.tanh(x[i, j]) - pm.sum([j], x[i, j]) / width
    normal = centred * pm.rsqrt(pm.sum([j], pm.square(centred)) / width + 0.1)
    out("normal")[i, j] = normal
    out("x")[i, j] = g[i, width - 1 - j] * gain[j] - normal * pm.sum([j], g[i, j] * normal)
    out("gain")[j] = pm.sum([i], g[i, j] * normal)
    out("shift")[j] = pm.sum([i], g[i, j])


@formula
def pipeline_with_halos(m):
    planes, height, width = m.pick(1, 2), m.pick(131, 160), m.pick(70, 96)
    x, c, i, j = m.values(planes, height, width, rare=m.oddities()), *pm.indices(planes, height, width)
    r, s = pm.indices(3, 3)
    first, second = out("first"), pm.temp(shape=(planes, height, width))
    first[c, i, j] = pm.tanh(x[c, i, j]) + pm.exp(x[c, i, width - 1 - j] / 4)
    inside = (i + r >= 1) & (i + r <= height) & (j + s >= 1) & (j + s <= width)
    taps = m.values(3, 3)
    second[c, i, j] = pm.sin(pm.sum([r, s], pm.where(inside, first[c, i + r - 1, j + s - 1], 0) * taps[r, s]))
    u, v = pm.indices(height - 2, width - 3)
    out("y")[c, u, v] = second[c, u + 2, v] * second[c, u, v + 3] - first[c, u + 1, v + 1]


@pytest.fixture(scope="module")
def strict():
    return StrictDevice()


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2, 3, 4, 5))]
)
@pytest.mark.parametrize(
    "name",
    [name if "with_" in name else pytest.param(name, marks=pytest.mark.slow) for name in FORMULAS],
)
def test_nothing_large_is_stored(strict, monkeypatch, name, seed):
    monkeypatch.setattr(backend, "GROUP_LIMITS", backend.GROUP_LIMITS._replace(far_bytes=10000))
    monkeypatch.setattr(nesting, "_VAST", 1000)
    monkeypatch.setattr(nesting, "_OUTWEIGHS", 2)
    maker = Draw(seed)
    with pm.Node(name=name) as graph:
        FORMULAS[name](maker)
    device = strict.imitate(cores=(132, 1)[seed % 2], backwards=seed % 4 >= 2)
    exe, expected = pm.compile(graph, target=device), pm.compile(graph, target="reference")(maker.feeds)
    tolerance = 3e-3 if name == "in_float16" else 1e-4
    for output, found in exe(maker.feeds).items():
        np.testing.assert_allclose(found, expected[output], tolerance, tolerance, err_msg=output)
    assert device.strays.numpy()[0] == 0
    (plan,) = {own.loaded.runner._plan.steps for own in exe._programs._by_key.values()}
    if any(str(step.info.schedule).startswith("tile") for step in plan):
        assert all(tensor.size != 2 * ROWS * KEYS for step in plan for tensor in step.arguments)
    elif name == "pipeline_with_halos":
        assert len(plan) == 1
    else:
        assert sum(maker.feeds["x0"].size in [own.size for own in step.arguments] for step in plan) == 1


@pytest.mark.parametrize(
    ("width", "schedule"),
    [
        (28, Tiled(16, 32, 8, 1, 8, slices=2)),
        pytest.param(20, Tiled(16, 128, 8, 4, 8, parts=2, slices=2), marks=pytest.mark.slow),
        pytest.param(1, Tiled(64, 128, 8, 4, 8, slices=2), marks=pytest.mark.slow),
        pytest.param(5, Tiled(32, 256, 8, 4, 8, parts=2, slices=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_two_weighted_sums_share_a_pass(strict, rng, width, schedule):
    shapes = {"q": (37, 20), "k": (300, 20), "v": (300, width), "w": (width, 300)}
    feeds = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    feeds["v"][-1, 0] = np.inf
    with pm.Node(name="two_sums") as graph:
        q, k, v, w = (pm.input(name, shape=shape) for name, shape in shapes.items())
        i, j, d, e = pm.indices(37, 300, 20, width)
        weight = softmax(pm.sum([d], q[i, d] * k[j, d]), j)
        out("y")[i, e] = pm.sum([j], weight * v[j, e])
        out("z")[i, e] = pm.sum([j], weight * w[e, j])
    exe = pm.compile(graph, target=strict.imitate(backwards=True, choose=forcing(schedule)))
    found, raised = exe(feeds), np.exp(feeds["q"] @ feeds["k"].T)
    for name, values in {"y": feeds["v"], "z": feeds["w"].T}.items():
        expected = (raised[:, :, None] * values).sum(1) / raised.sum(1, keepdims=True)
        np.testing.assert_allclose(found[name], expected, 1e-4, 1e-5)
    assert [kernel.schedule for kernel in exe.kernels].count(schedule) == 1
    assert strict.strays.numpy()[0] == 0


def composed(m):
    """A few random steps on a table [h, i, j], and a few random uses of the results."""
    heads, rows, keys, depth, width = (
        m.pick(1, 2),
        m.pick(33, 130, 144),
        m.pick(33, 64, 144),
        m.pick(3, 18, 40),
        m.pick(5, 20),
    )
    h, i, j, d, e = pm.indices(heads, rows, keys, depth, width)

    def product():
        return pm.sum([d], m.values(heads, rows, depth)[h, i, d] * m.values(heads, keys, depth)[h, j, d]) / 4

    def shifted(table):
        held, down, across = pm.temp(shape=(heads, rows, keys)), m.pick(-1, 0, 2), m.pick(-2, 0, 1)
        held[h, i, j] = table
        inside = (i + down >= 0) & (i + down < rows) & (j + across >= 0) & (j + across < keys)
        return pm.where(inside, held[h, i + down, j + across], 0) + held[h, i, j]

    tables = [m.pick(product, product, lambda: m.values(heads, rows, keys)[h, i, j])()]
    for _ in range(m.pick(1, 2, 3, 4)):
        a, b = tables[-1], m.pick(*tables)
        steps = [
            *[lambda a=a: softmax(a, j) * 8] * 3,
            lambda a=a: softmax(a, i) * 8,
            lambda a=a, b=b: pm.tanh(a) * b,
            lambda a=a: a * product(),
            lambda a=a, b=b: a - pm.sum([j], a * b) / keys,
            lambda a=a, b=b: pm.exp(pm.minimum(a - pm.max([j], b), 1)),
            lambda a=a: pm.where(j <= i, a, -2) + m.values(rows)[i],
            *[lambda a=a: shifted(pm.sin(a))] * 2,
        ]
        tables.append(m.pick(*steps)())
    for number in range(m.pick(1, 1, 2, 3)):
        y, a, use = out(f"y{number}_"), m.pick(*tables) if number else tables[-1], m.pick(*range(8))
        if use < 3:
            y[i, h, e] = pm.sum([j], a * m.values(heads, keys, width)[h, j, e]) / keys
        elif use == 3:
            y[h, j, e] = pm.sum([i], a * m.values(heads, rows, width)[h, i, e]) / rows
        elif use == 4:
            y[h, i] = m.pick(pm.sum, pm.max)([j], a) / keys
        elif use == 5:
            y[j] = m.pick(pm.sum, pm.min)([h, i], a) / rows
        elif use == 6:
            y.write(pm.sum([h, i, j], a) / rows / keys)
        else:
            y[h, i, j] = a


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_compositions(strict, minimal_gpu, monkeypatch, seed):
    monkeypatch.setattr(backend, "GROUP_LIMITS", backend.GROUP_LIMITS._replace(far_bytes=4000))
    for name, value in {"_VAST": 1000, "_WORTH_A_LOOK": 0, "_OUTWEIGHS": 0}.items():
        monkeypatch.setattr(nesting, name, value)
    maker = Draw(seed)
    with pm.Node(name="composed") as graph:
        composed(maker)
    device = strict.imitate(cores=(132, 1)[seed % 2], backwards=seed % 4 >= 2) if seed % 5 else minimal_gpu
    expected = pm.compile(graph, target="reference")(maker.feeds)
    for output, found in pm.compile(graph, target=device)(maker.feeds).items():
        floor = 1e-4 * max(np.abs(expected[output]).max(), 1)
        np.testing.assert_allclose(found, expected[output], 1e-4, floor, err_msg=output)
    assert strict.strays.numpy()[0] == 0


@pytest.mark.parametrize("width", [16, 64])
def test_the_gradient_of_attention_as_a_formula_stores_no_table(width):
    with pm.Node(name="attention") as graph:
        q, k, v = (pm.input(name, shape=(8000, width), dtype="float32") for name in "qkv")
        i, j, d, e = pm.indices(8000, 8000, width, width)
        attended = pm.sum([j], softmax(pm.sum([d], q[i, d] * k[j, d]), j) * v[j, e])
        out("loss").write(pm.sum([i, e], pm.square(attended)))
    program = pm.to_program(pm.grad(graph, "loss", list("qkv")), ["q_grad", "k_grad", "v_grad"]).program
    assert sum(make_plan(program, backend.GpuBackend(H100)).buffer_sizes) < 8000**2 // 4
