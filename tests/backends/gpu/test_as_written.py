"""Operations happen as written, whatever a driver's compiler would make of them."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.codegen import library
from pmlang.backends.gpu.device import GpuDevice
from tests.formulas import CASES, make

EDGES = [0, 1e-30, 3e-8, 0.3, 1, 1.5, 2.5, 95, 1e8, 3e30, np.inf]
# Each takes NumPy or pmlang, and two operands.
FORMULAS = {
    "rounding error": lambda m, a, b: b - ((a + b) - a),
    "magic rounding": lambda m, a, b: (a + 12582912.0) - 12582912.0,
    "difference": lambda m, a, b: a - a,
    "negated": lambda m, a, b: -a + a,
    "commuted": lambda m, a, b: (a + b) - (b + a),
    "quotient": lambda m, a, b: a / a,
    "undivided": lambda m, a, b: (a * b) / b,
    "remultiplied": lambda m, a, b: (a / b) * b,
    "reciprocals": lambda m, a, b: 1 / (1 / (a * 1e-5)),
    "scales": lambda m, a, b: (a * 1e30) * 1e-30,
    "zero": lambda m, a, b: a * 0.0,
    "signed zero": lambda m, a, b: 1 / (a + 0.0),
    "shifted": lambda m, a, b: (a - 95.00001) * 3.3,
    "common factor": lambda m, a, b: a * 2 + a * -1,
    "interpolated": lambda m, a, b: a + (b - a) * m.where(b > 1, 1.0, 0.5),
    "log of exp": lambda m, a, b: m.log(m.exp(a)),
    "exp of log": lambda m, a, b: m.exp(m.log(a)),
    "exponentials": lambda m, a, b: m.exp(a * 2) * m.exp(b * -2),
    "near one": lambda m, a, b: m.log(1 + abs(a)),
    "root of square": lambda m, a, b: m.sqrt(a * a),
    "square of root": lambda m, a, b: m.sqrt(a) * m.sqrt(a),
    "sign of difference": lambda m, a, b: m.where(a - b >= 0, a, 7),
    "least": lambda m, a, b: m.where(a < b, a, b),
    "clipped": lambda m, a, b: m.where(a < 0, 0, a),
    "not less": lambda m, a, b: m.where(~(a < b), b, 7),
    "between": lambda m, a, b: m.where((a < b) & (a < 3), a, 7),
    "magnitude": lambda m, a, b: m.where(abs(a) >= 0, b, 7),
    "masked": lambda m, a, b: (a > 1) * b,
    "chosen zero": lambda m, a, b: m.where(a > 1, 1.0, 0.0) * b,
}


def operands(dtype):
    values = np.array([*EDGES, *np.negative(EDGES), np.nan], dtype)
    return np.array(list(itertools.product(values, values))).T.copy()


@pytest.mark.parametrize("is_summed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_no_identity_of_real_numbers_is_applied(gpu, dtype, is_summed):
    a, b = operands(dtype)
    with pm.Node(name="identities") as graph:
        x, y = (pm.input(name, shape=(a.size, 32)) for name in "ab")
        i, k = pm.indices(a.size, 32)
        for name, formula in FORMULAS.items():
            term = formula(pm, x[i, k if is_summed else 0], y[i, k if is_summed else 0])
            pm.output(name)[i] = pm.sum([k], term) / 32 if is_summed else term
    found = pm.compile(graph, target=gpu)(a=a[:, None].repeat(32, 1), b=b[:, None].repeat(32, 1))
    for name, formula in FORMULAS.items():
        with np.errstate(all="ignore"):
            expected = formula(np, a, b).astype(found[name].dtype)
            expected = expected * 32 / 32 if is_summed else expected
        floor = 2e-7 if name == "log of exp" else 1e-36  # an exponential near 1 may be rounded either way
        is_normal = (a != -95) | ("exp" not in name)  # whose exponential is subnormal
        np.testing.assert_allclose(found[name][is_normal], expected[is_normal], 2e-5, floor, err_msg=name)


STEPS = [
    *[lambda m, a, b, c: a + b, lambda m, a, b, c: a - b, lambda m, a, b, c: a * b] * 3,
    lambda m, a, b, c: a / b,
    lambda m, a, b, c: -a,
    lambda m, a, b, c: abs(a),
    lambda m, a, b, c: m.sqrt(a),
    lambda m, a, b, c: m.floor(a),
    lambda m, a, b, c: m.square(a),
    lambda m, a, b, c: m.minimum(a, b) + c,
    lambda m, a, b, c: m.maximum(a, b) + c,
    lambda m, a, b, c: m.where(a < b, a, c),
    lambda m, a, b, c: m.where(~(a >= b), c, a),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 6, 24])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_random_formulas_round_as_numpy_does(gpu, dtype, seed):
    if gpu.is_hardware:
        pytest.skip("hardware may fuse a product into an addition")
    rng, values = (
        np.random.default_rng(seed),
        np.array([0.3, 1, -1.5, 95, -6e4, np.inf, -np.inf, np.nan], dtype),
    )
    feeds, expected = dict(zip("ab", np.array(list(itertools.product(values, values))).T.copy())), {}
    with pm.Node(name="random") as graph, np.errstate(all="ignore"):
        inputs = [(pm.input(name, shape=array.shape), array) for name, array in feeds.items()]
        for name in (f"y{number}" for number in range(40)):
            known = inputs.copy()
            for step in rng.choice(STEPS, 4):
                others = [*known, *[(float(rng.choice([1, -1, 2, 0.5, 3, 1024, np.inf])),) * 2]]
                chosen = [known[-1], *(others[at] for at in rng.integers(len(others), size=2))]
                known.append(tuple(step(m, *arguments) for m, arguments in zip((pm, np), zip(*chosen))))
            pm.output(name).write(known[-1][0])
            expected[name] = known[-1][1]
    for name, found in pm.compile(graph, target=gpu)(feeds).items():
        np.testing.assert_array_equal(found, expected[name], err_msg=name)


@pytest.mark.parametrize("terms", [2, 20, 300])
def test_an_infinite_factor_meets_each_term(gpu, terms):
    with pm.Node(name="factor") as graph:
        x, b, (i, k) = pm.input("x", shape=(4, terms)), pm.input("b", shape=(4,)), pm.indices(4, terms)
        pm.output("product")[i] = pm.sum([k], x[i, k] * b[i])
        pm.output("quotient")[i] = pm.sum([k], x[i, k] / (1 / b[i]))
        pm.output("constant")[i] = pm.sum([k], x[i, k] * np.inf)
    x = np.ones((4, terms), np.float32)
    x[:, 1] = -0.5
    assert np.isnan([*pm.compile(graph, target=gpu)(x=x, b=np.full(4, np.inf, np.float32)).values()]).all()


def run(device, formula, **feeds):
    with pm.Node(name="formula") as graph:
        pm.output("y").write(formula(*(pm.input(name, shape=values.shape) for name, values in feeds.items())))
    return pm.compile(graph, target=device)(feeds)["y"]


@pytest.mark.parametrize(("wide", "narrow"), [("float32", "float16"), ("float64", "float32")])
def test_a_narrowing_is_not_undone(gpu, wide, narrow):
    x = np.array([1 + 2.0**-12, 1 + 2.0**-30, 0.1, 3e-6, 70000], wide)
    with np.errstate(over="ignore"):
        expected = x.astype(narrow).astype(wide)
    assert run(gpu, lambda a: pm.cast(wide, pm.cast(narrow, a)), x=x).tolist() == expected.tolist()


def test_every_float16_tie_rounds_to_even(gpu):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((halves[1:] + halves[:-1]) / 2, np.float32([65520, 3e38, np.inf, np.nan]))
    x = np.concatenate([ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16).astype(np.float32)
    found = run(gpu, lambda a: pm.cast("float32", pm.cast("float16", a)), x=x)
    np.testing.assert_array_equal(found, expected)


def test_whole_quotients_are_exact_where_division_is_by_a_reciprocal(rng, monkeypatch):
    # Hardware fuses a multiply-add, which lavapipe doesn't.
    fused = "fn fused(a: f32, b: f32, c: f32) -> f32 { return f32(f64(a) * f64(b) + f64(c)); }"
    text = library.functions()["refined_quotient_f32"].replace("fma(", "fused(")
    monkeypatch.setitem(library.functions(), "refined_quotient_f32", text + fused)
    device = GpuDevice()
    device.backend = GpuBackend(replace(device.capabilities, divides_exactly=False))
    quotients, b = rng.integers(1, 4000, (2, 5000)).astype(np.float32)
    assert (quotients * b * (1 / b) != quotients).any()
    np.testing.assert_array_equal(run(device, lambda a, b: a / b, a=quotients * b, b=b), quotients)
    a, b = np.append(operands("float32"), np.float32([[3e38, 6e20], [3e38, -2e38]]), 1)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(device, lambda a, b: a / b, a=a, b=b), a / b, rtol=2e-7, atol=2e-38)


def test_sines_of_large_float64_values(gpu, rng):
    hardest = 6381956970095103 * 2.0**797  # the float64 that is nearest a multiple of pi / 2
    x = np.append(10 ** rng.uniform(5, 308, 2000), [hardest, np.finfo(float).max, 2.0**20 + 1e-9, -1e22])
    np.testing.assert_allclose(run(gpu, pm.sin, x=x), np.sin(x), rtol=1e-12)
    np.testing.assert_allclose(run(gpu, pm.cos, x=x), np.cos(x), rtol=1e-12)


@pytest.mark.parametrize("name", ["product-68-72-80", "convolution-2-1-32-9-1-3", "min_plus-40-36-100"])
def test_the_steps_of_a_contraction_hide_nothing(gpu, name):
    source = pm.compile(make(*CASES[name]).graph, target=gpu).kernels[0].source
    reads = list(re.finditer(r"= tile\d+\[", source))
    steps = source[reads[0].start() : reads[-1].start()]
    assert re.search(r"fma\(|min\(", steps) and not re.search(r"hide_\w+\(", steps)
