import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.cpu import CpuDevice
from pmlang.backends.planning.plan import make_plan


def test_a_histogram_is_shared_among_threads_and_gives_the_same_bits(rng):
    with pm.Node(name="histogram") as graph:
        ids, weight = pm.input("ids", 300_007, dtype="int32"), pm.input("weight", 300_007, dtype="float32")
        (i,) = pm.indices(300_007)
        pm.scatter_add(pm.output("y", shape=61), [ids[i]], weight[i])
    plan = make_plan(pm.to_program(graph).program, CpuDevice(threads=2).backend)
    assert max(step.launch.tasks for step in plan.steps) > 1
    feeds = {"ids": rng.integers(0, 61, 300_007), "weight": rng.random(300_007)}
    one, four = (pm.compile(graph, target=CpuDevice(threads=n))(feeds)["y"] for n in (1, 4))
    np.testing.assert_array_equal(one, four)
    np.testing.assert_allclose(four, np.bincount(feeds["ids"], feeds["weight"]), rtol=1e-5)


@pytest.mark.parametrize("count", [8, 70_000])
def test_booleans_add_up_to_true(count):
    with pm.Node(name="seen") as graph:
        ids, flags, (i,) = pm.input("ids", count), pm.input("flags", count), pm.indices(count)
        pm.scatter_add(pm.output("y", shape=3, dtype="bool"), [ids[i]], flags[i])
    seen = pm.compile(graph, target="cpu")(ids=np.arange(count) % 2, flags=np.ones(count, bool))["y"]
    assert seen.tolist() == [True, True, False]


@pytest.mark.parametrize("bins", [3, 1 << 20])
def test_many_small_terms_in_one_bin_are_not_lost(bins):
    count = 1 << 21
    with pm.Node(name="histogram") as graph:
        ids, weight, (i,) = pm.input("ids", count), pm.input("weight", count), pm.indices(count)
        pm.scatter_add(pm.output("y", shape=bins), [ids[i]], weight[i])
    totals = pm.compile(graph, target="cpu")(ids=np.ones(count, np.int32), weight=np.full(count, 0.1, "f"))[
        "y"
    ]
    assert totals[:3].tolist() == pytest.approx([0, 0.1 * count, 0], rel=1e-6)
