import numpy as np
import pytest
import torch

import pmlang as pm
from pmlang.backends.cpu import pool
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.kernel.plan import make_plan
from tests import formulas
from tests.formulas import CASES, assert_right, make

ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
OTHER_PROCESSORS = {
    "avx512": (
        InstructionSet("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"),
        ELF,
        "<16 x float>",
    ),
    "sse2": (InstructionSet("x86_64-unknown-linux-gnu", "x86-64"), ELF, "<4 x float>"),
    "neon": (InstructionSet("aarch64-unknown-linux-gnu", "neoverse-n1"), ELF, "<4 x float>"),
    "apple": (InstructionSet("arm64-apple-darwin", "apple-m1"), MACH_O, "<4 x float>"),
}


def run(case, target="cpu", **settings):
    executable = pm.compile(case.graph, list(case.expected), target=target, **settings)
    assert_right(executable(case.feeds), case.expected)
    return executable


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_formula(name):
    run(make(*CASES[name]))


@pytest.mark.parametrize("seed", [1, *(pytest.param(each, marks=pytest.mark.slow) for each in range(2, 8))])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_under_other_schedules(wayward_device, name, seed):
    with wayward_device(seed, (32, 16, 64)[seed % 3]) as device:
        run(make(*CASES[name]), device)


@pytest.mark.parametrize("name", OTHER_PROCESSORS)
def test_other_instruction_sets_compile(name):
    isa, magic, vector = OTHER_PROCESSORS[name]
    steps = []
    for case in make(formulas.attention, 2, 37, 24), make(formulas.gathered_product, 30, 4, 16, 20):
        program = pm.to_program(case.graph, list(case.expected), case.feeds).program
        steps += make_plan(program, CpuBackend(isa, None)).steps
    assert all(
        each.startswith(magic)
        for each in map(isa.compile, [pool.source(isa), *(s.info.source for s in steps)])
    )
    assert any(vector in step.info.source for step in steps)


@pytest.mark.parametrize("case", [(formulas.attention, 2, 509, 37), (formulas.regression_step, 2003, 301)])
def test_large_passes_over_the_same_rows_become_one_kernel(case):
    assert any("rows through" in str(each.schedule) for each in run(make(*case)).kernels)


def test_tuning_keeps_the_values():
    run(make(formulas.product, 37, 45, 50), tune=True)


def test_a_long_sum_keeps_its_small_terms():
    with pm.Node(name="total") as graph:
        x, (i,) = pm.input("x", shape=(4,)), pm.indices(1 << 27)
        pm.output("y").write(pm.sum([i], x[i % 4]))
    total = pm.compile(graph, target="cpu")(x=np.full(4, 0.1, np.float32))["y"]
    assert total == pytest.approx(0.1 * 2**27, rel=2e-5)


def test_an_absent_row_times_an_infinite_weight_is_nan(rng):
    with pm.Node(name="gathered") as graph:
        x, w, ids = (
            pm.input("x", shape=(50, 16)),
            pm.input("w", shape=(3, 16, 16)),
            pm.input("ids", shape=(600, 3)),
        )
        r, o, t, c = pm.indices(600, 16, 3, 16)
        pm.output("y")[r, o] = pm.sum([t, c], pm.where(ids[r, t] >= 0, x[ids[r, t], c], 0) * w[t, c, o])
    feeds = {"x": rng.random((50, 16), np.float32), "w": rng.random((3, 16, 16), np.float32)}
    feeds["ids"] = rng.integers(-20, 50, (600, 3))
    feeds["ids"][:300, 1] = -1
    executable = pm.compile(graph, target="cpu")
    for weight in (1, np.inf):
        feeds["w"][1, 2, 3] = weight
        np.testing.assert_allclose(executable(feeds)["y"], graph("y", feeds), rtol=1e-5)


def test_the_gradients_of_a_gathered_product(rng):
    with pm.Node(name="gathered") as graph:
        x, w = pm.input("x", shape=(90, 19)), pm.input("w", shape=(3, 19, 26))
        ids, (r, o, t, c) = pm.input("ids", shape=(70, 3)), pm.indices(70, 26, 3, 19)
        y = pm.sum([t, c], pm.where(ids[r, t] >= 0, x[ids[r, t], c], 0) * w[t, c, o])
        pm.output("loss").write(pm.sum([r, o], pm.sin(y)))
    feeds = {"x": rng.random((90, 19)), "w": rng.random((3, 19, 26)), "ids": rng.integers(-9, 20, (70, 3))}
    graph, names = pm.grad(graph, "loss", ["x", "w"]), ["x_grad", "w_grad"]
    ours, theirs = (pm.compile(graph, names, target=each)(feeds) for each in ("cpu", "reference"))
    for name in names:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-10)


def two_convolutions(rng, size, pad):
    x = rng.standard_normal((2, 32, *size), np.float32)
    weights = [rng.standard_normal(shape, np.float32) / 17 for shape in [(35, 32, 3, 3), (33, 35, 3, 3)]]
    with pm.Node(name="layers") as graph:
        hidden = pm.temp("hidden")
        pm.conv(pm.input("x", shape=x.shape), pm.state("u", init_value=weights[0]), hidden, pad=pad)
        pm.conv(hidden, pm.state("v", init_value=weights[1]), pm.output("y"), pad=pad)

    def expected():
        result = torch.from_numpy(x).double()
        for each in weights:
            result = torch.nn.functional.conv2d(result, torch.from_numpy(each).double(), padding=pad)
        return result.numpy()

    return pm.compile(graph, target="cpu"), x, expected


@pytest.mark.parametrize("size, pad", [((16, 20), 1), ((19, 22), 0)])
def test_winograd_is_accurate_and_never_spreads_a_nan(rng, size, pad):
    executable, x, expected = two_convolutions(rng, size, pad)
    np.testing.assert_allclose(executable(x=x)["y"], expected(), atol=5e-5)
    assert sum(each.name.endswith(".products") for each in executable.kernels) == 2
    x[1, 5, 6, 7] = np.nan
    np.testing.assert_allclose(executable(x=x)["y"], expected(), atol=5e-5)
