"""Kernels that are generated for one block of rows, against NumPy on all the rows."""

import numpy as np
import pytest

import pmlang as pm
from pmlang.api.targets import devices_for
from pmlang.backends.planning.dynamic_rows import BLOCK, BlockPlan, count_feeds, primes

MARK, OTHER_MARK = primes(2)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return devices_for(request.param)[0]


def block_plan(formula, device):
    """`formula` takes the number of rows, and writes "y"."""

    def bound(prime):
        with pm.Node(name="rows") as graph:
            formula(prime * BLOCK)
        return pm.to_program(graph).program

    return BlockPlan(bound(MARK), bound(OTHER_MARK), [MARK], device)


def run(plan, room, rows, **feeds):
    runner = plan.runner({MARK: room})
    runner.hold({})
    return runner.run(feeds | count_feeds({MARK: rows}), ["y"], ())[0]["y"]


def scaled(n, dtype, width):
    x, ids = pm.input("x", (n, width), dtype=dtype), pm.input("ids", (n, 3), dtype="int32")
    i, j = pm.indices(n, width)
    pm.output("y")[i, j] = x[i, j] * ids[i, 1]
    return lambda x, ids: x * ids[:, 1:2]


def less_the_first_row(n, dtype, width):
    x, (i, j) = pm.input("x", (n, width), dtype=dtype), pm.indices(n, width)
    pm.output("y")[i, j] = x[i, j] - x[0, j]
    return lambda x, ids: x - x[0]


def product(n, dtype, width):
    x, ids = pm.input("x", (n, width), dtype=dtype), pm.input("ids", (n, 3), dtype="int32")
    i, j, k = pm.indices(n, 12, width)
    pm.output("y")[i, j] = pm.sum([k], x[i, k] * x[ids[i, 0], k] * (j + k))
    return lambda x, ids: (x * x[ids[:, 0]]) @ np.add.outer(np.arange(width), np.arange(12))


def split_product(n, dtype, width):
    """Its parts need scratch memory for each block."""
    x, (i, j, k) = pm.input("x", (n, width), dtype=dtype), pm.indices(n, 16, width - 15)
    pm.output("y")[i, j] = pm.sum([k], x[i, k] * x[0, j + k])
    return lambda x, ids: x[:, :-15] @ np.lib.stride_tricks.sliding_window_view(x[0], 16)


def counted(n, dtype, width):
    """Threads count in copies of their own."""
    x, (i, k) = pm.input("x", (n, width), dtype=dtype), pm.indices(n, width)
    pm.scatter_add(pm.output("y", (n, 5)), [i, x[i, k] + 2], 1 + 0 * k)
    return lambda x, ids: (x[:, :, None] + 2 == np.arange(5)).sum(1)


def scattered_along_rows(n, dtype, width):
    x, ids = pm.input("x", (n, width), dtype=dtype), pm.input("ids", (n, 3), dtype="int32")
    i, k = pm.indices(n, 3)
    pm.scatter_add(pm.output("y", (n, 2)), [i, ids[i, k] % 2], x[i, k])
    return lambda x, ids: np.stack([(x[:, :3] * (ids % 2 == side)).sum(1) for side in (0, 1)], 1)


def scattered_across_rows(n, dtype, width):
    x, ids = pm.input("x", (n, width), dtype=dtype), pm.input("ids", (n, 3), dtype="int32")
    i, j = pm.indices(n, width)
    pm.scatter_add(pm.output("y", (n, width)), [ids[i, 2], j], x[i, j])
    return lambda x, ids: (np.arange(len(x))[:, None] == ids[:, 2]) @ x


def summed(n, dtype, width):
    x, ids = pm.input("x", (n, width), dtype=dtype), pm.input("ids", (n, 3), dtype="int32")
    i, j = pm.indices(n, width)
    pm.output("y")[j] = pm.sum([i], x[i, j] + x[ids[i, 0], j])
    return lambda x, ids: (x + x[ids[:, 0]]).sum(0)


@pytest.mark.parametrize(
    ("formula", "dtype", "width"),
    [
        (scaled, "float32", 8),
        (scaled, "int64", 5),
        (less_the_first_row, "float32", 5),
        (product, "float32", 2000),
        (split_product, "float32", 3000),
        (counted, "int32", 400),
        (scattered_along_rows, "float32", 3),
        (scattered_along_rows, "int64", 4),
        (scattered_across_rows, "int32", 3),
        (summed, "float32", 8),
    ],
)
def test_only_the_blocks_that_hold_rows_are_run(device, rng, formula, dtype, width):
    expected, rows = [], 2 * BLOCK
    plan = block_plan(lambda n: expected.append(formula(n, dtype, width)), device)
    x = rng.integers(-2, 3, (3 * BLOCK, width)).astype(dtype)
    ids = rng.integers(0, rows, (3 * BLOCK, 3), np.int32)
    ids[rows:] = 10**6
    found = run(plan, 3, rows, x=x, ids=ids)
    np.testing.assert_allclose(found[:rows], expected[0](x[:rows], ids[:rows]), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
@pytest.mark.parametrize("is_scatter", [False, True])
def test_a_row_past_the_true_count_is_an_error_unless_guarded(device, dtype, is_scatter):
    def formula(n):
        x, ids, (k,) = pm.input("x", (n,)), pm.input("ids", (2,), dtype=dtype), pm.indices(2)
        if is_scatter:
            pm.scatter_add(pm.output("y", (n,)), [ids[k]], x[ids[1 - k]])
        else:
            pm.output("y")[k] = pm.where(ids[k] != 9_000_000, x[ids[k]], -1)

    plan, x = block_plan(formula, device), np.arange(BLOCK, dtype=np.float32)
    for row in (100, BLOCK, 8_000_000, 2**31 - 1, -1):
        with pytest.raises(pm.SubscriptError):
            run(plan, 1, 100, x=x, ids=np.array([0, row]).astype(dtype))
    if is_scatter:
        assert run(plan, 1, 100, x=x, ids=np.array([99, 7], dtype))[[7, 99]].tolist() == [99, 7]
    else:
        assert run(plan, 1, 100, x=x, ids=np.array([99, 9_000_000], dtype)).tolist() == [99, -1]


@pytest.mark.parametrize(
    "body",
    [
        lambda x, r, n: x[r] / n,
        lambda x, r, n: pm.sum(r, x[r] + 1) * (1 / n),
        lambda x, r, n: x[r] - x[n - 1],
        lambda x, r, n: x[r] - x[1],
        lambda x, r, n: pm.where(r < 5, x[r], 0),
        lambda x, r, n: x[r] * r,
        lambda x, r, n: x[n - 1 - r],
        lambda x, r, n: x[r] + pm.indices(3)[0] * n,
        lambda x, r, n: x[r] + pm.input("z", (n + 1,))[pm.input("at", (), dtype="int32")],
        lambda x, r, n: x[r] + pm.sum(k := pm.indices(MARK)[0], pm.input("z", (MARK,))[k]),
    ],
)
def test_a_program_that_depends_on_its_rows_in_another_way_is_refused(body):
    def formula(n):
        pm.output("y").write(body(pm.input("x", (n,)), *pm.indices(n), n))

    with pytest.raises(pm.UnsupportedError, match="a block of rows at a time"):
        block_plan(formula, *devices_for("cpu"))
