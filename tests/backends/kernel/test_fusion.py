"""What is fused, told by the number of kernels and by what is stored between them."""

import pytest

import pmlang as pm
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.planning.plan import make_plan
from tests.formulas import CASES, make


def plan_of(graph, feeds=None):
    backend = GpuBackend(Capabilities(workgroup_bytes=48 << 10))
    return make_plan(pm.to_program(graph, feeds=feeds).program, backend)


def kernels(plan):
    """Without the second halves of split reductions."""
    return [
        step
        for step in plan.steps
        if not any("\0part" in each.name for each in step.arguments[: step.launch.reads])
    ]


@pytest.mark.parametrize(
    ("name", "tiled"),
    [
        ("product-68-72-80", True),
        ("dense_layer-20-27-64", True),
        ("convolution-2-1-32-9-1-3", True),
        ("convolution-1-2-5-12-2-3", True),
        ("convolution-1-12-1-8-1-5", False),
        ("min_plus-40-36-100", True),
        ("masked_product-2-30-28", True),
        ("gathered_product-30-5-8-12", True),
        ("nearest-300-64-32", False),
        ("nearest-301-150-41", True),
        ("kernel_regression-200-5-20", True),
        ("forces-256", False),
        ("softmax-6-512-1", False),
        ("layer_norm-9-384", False),
        ("extremes-2000-12", False),
    ],
)
def test_one_kernel(name, tiled):
    case = make(*CASES[name])
    (step,) = kernels(plan_of(case.graph, case.feeds))
    assert str(step.info.schedule).startswith("tile") == tiled


def test_attention_never_stores_its_scores():
    (step,) = kernels(plan_of(make(*CASES["attention-2-128-64"]).graph))
    assert step.launch.reads == 3


def test_a_regression_step_reads_its_data_once():
    plan = plan_of(make(*CASES["regression_step-700-784"]).graph)
    assert sum(step.info.bytes_moved for step in plan.steps) < 1.3 * 4 * 700 * 784


def test_weights_are_packed_by_the_host():
    plan = plan_of(make(*CASES["convolution-2-1-32-9-1-3"]).graph)
    assert [each.out.shape for each in plan.from_weights.statements] == [(3, 3, 32, 12)]


def test_a_deep_network_reuses_two_buffers_and_one_shader():
    with pm.Node(name="deep") as graph:
        value, w, (i, j, k) = (
            pm.input("x", shape=(512, 32)),
            pm.input("w", shape=(32, 32)),
            pm.indices(512, 32, 32),
        )
        for number in range(12):
            layer = pm.output("y") if number == 11 else pm.temp(f"h{number}_", shape=(512, 32))
            layer[i, j] = pm.tanh(pm.sum([k], value[i, k] * w[k, j]))
            value = layer
    plan = plan_of(graph)
    assert len(plan.steps) == 12 and len(plan.buffer_sizes) == 2
    assert len({step.info.source for step in plan.steps}) == 1
