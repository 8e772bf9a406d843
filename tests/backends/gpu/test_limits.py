"""Sizes and values at which GPU runtimes are known to go wrong."""

from dataclasses import replace

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.device import GpuDevice
from pmlang.ir import Program, Role, Statement, Tensor, build


def run(device, formula, **feeds):
    """`formula` takes the inputs and an output."""
    with pm.Node(name="limit") as graph:
        formula(*(pm.input(name, shape=each.shape) for name, each in feeds.items()), pm.output("y"))
    return pm.compile(graph, target=device)(feeds)["y"]


def test_more_workgroups_than_one_axis_holds(gpu):
    def formula(x, y):
        (i,) = pm.indices(2**24 + 1)
        y[i] = x[x[i]] + 1  # a gather, so that each thread has one element

    result = run(gpu, formula, x=np.zeros(2**24 + 1, np.int32))
    assert result.shape == (2**24 + 1,) and (result == 1).all()


def test_a_tensor_past_the_binding_limit_is_named(minimal_gpu):
    with pm.Node(name="lookup") as graph:
        table, ids = pm.input("table", shape=(50257, 768)), pm.input("ids", shape=(1,), dtype="int32")
        i, j = pm.indices(1, 768)
        pm.output("y")[i, j] = table[ids[i], j]
    with pytest.raises(pm.LimitError, match=r"(?s)'table' takes 154,389,504 bytes.*134,217,728.*test_limits"):
        _ = pm.compile(graph, target=minimal_gpu).kernels


def test_a_temporary_past_the_binding_limit_is_made_in_slices():
    device = GpuDevice()
    device.backend = GpuBackend(replace(device.capabilities, max_binding_bytes=1 << 15))
    with pm.Node(name="folds") as graph:
        n = pm.parameter("n")
        a, b, table = pm.input("a", shape=(n, 4)), pm.input("b", shape=(70, 4)), pm.temp(shape=(n, 70))
        i, j, c = pm.indices(n, 70, 4)
        table[i, j] = pm.sum([c], a[i, c] * b[j, c])
        pm.output("y")[i] = pm.sum([j], table[i, j] * table[i, 69 - j])
        pm.output("totals")[j] = pm.sum([i], pm.abs(table[i, j]))
    exe, rng = pm.compile(graph, target=device, dynamic=["n"]), np.random.default_rng(0)
    for rows in 100, 130, 171:
        a, b = (rng.standard_normal((count, 4), np.float32) for count in (rows, 70))
        found, table = exe(a=a, b=b), a @ b.T
        np.testing.assert_allclose(found["y"], (table * table[:, ::-1]).sum(1), atol=1e-3)
        np.testing.assert_allclose(found["totals"], abs(table).sum(0), rtol=1e-5)
    assert exe.compilations == 2 and "trips" in str([kernel.schedule for kernel in exe.kernels])


def test_more_inputs_than_bindings(minimal_gpu):
    feeds = {f"x{number}": np.float32([number]) for number in range(40)}

    def concatenate(*arguments):
        arguments[-1].set_shape((40,))
        for number, each in enumerate(arguments[:-1]):
            arguments[-1][number] = each[0]

    assert run(minimal_gpu, concatenate, **feeds).tolist() == list(range(40))
    assert run(minimal_gpu, lambda *each: each[-1].write(sum(each[:-1])), **feeds).tolist() == [780]


def test_one_statement_with_more_reads_than_bindings(minimal_gpu):
    inputs, out = (
        [Tensor(f"x{n}", (1,), np.dtype("float32")) for n in range(20)],
        Tensor("y", (), np.dtype("float32")),
    )
    total = build.constant(0, out.dtype)
    for each in inputs:
        total = build.apply("add", total, build.load(each, [0]))
    program = Program("sum", dict.fromkeys(inputs, Role.DATA), (Statement(out, (), total),), {"y": out})
    feeds = {each.name: np.float32([number]) for number, each in enumerate(inputs)}
    assert minimal_gpu.compile(program, tune=False).run(feeds, ["y"], ())[0]["y"] == 190


@pytest.mark.parametrize(("rows", "columns", "op"), [(1, 1, pm.sum), (9, 9, pm.sum), (9, 9, pm.max)])
def test_long_reductions_are_not_cut_short(device, rows, columns, op):
    def formula(a, b, y):
        i, j, k = pm.indices(rows, columns, 100000)
        y[i, j] = op([k], a[i, k] * b[k, j])

    a, b = np.ones((rows, 100000), np.float32), np.ones((100000, columns), np.float32)
    a[:, -1] = 2
    assert (run(device, formula, a=a, b=b) == (100001 if op is pm.sum else 2)).all()


def test_empty_tensors(device):
    empty, pair = np.zeros((2, 0), np.float32), np.float32([[1], [2]])
    assert run(device, lambda a, b, y: y.write(a + b), a=empty, b=pair).shape == (2, 0)

    def sum_and_concatenate(a, b, y):
        i, k = pm.indices(2, 0)
        y[i] = pm.sum([k], a[i, k]) + pm.where(i < 0, a[0, i], b[i, 0])

    assert run(device, sum_and_concatenate, a=empty, b=pair).tolist() == [1, 2]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_loops_over_empty_arrays(target):
    def decay(x, y):
        (c,) = pm.indices(0)
        y.set_shape((7, 0))
        with pm.loop(1, 6) as t:
            y[6 - t, c] = 0.5 * y[7 - t, c] + x[6 - t, c]

    empty = np.zeros((7, 0), np.float32)
    assert run(target, decay, x=empty).shape == (7, 0)
    assert run(target, lambda x, y: pm.sort(x, y, axis=0), x=empty).shape == (7, 0)


def test_a_scatter_of_nothing_keeps_its_base(device):
    def formula(base, ids, y):
        j, i = pm.indices(2, 0)
        y[j] = base[j] * 2
        pm.scatter_add(y, [ids[i]], ids[i])

    assert run(device, formula, base=np.int32([1, 2]), ids=np.int32([])).tolist() == [2, 4]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_a_subscript_out_of_range_is_an_error_unless_guarded(device, dtype):
    with pm.Node(name="lookup") as graph:
        table, ids, (i,) = pm.input("table", shape=(5,)), pm.input("ids", shape=(2,)), pm.indices(2)
        pm.output("y")[i] = pm.where(ids[i] < 100, table[ids[i]], -1) + pm.where(
            ids[i] > 100, table[ids[i]], 0
        )
    exe, table = pm.compile(graph, target=device), np.arange(5, dtype=np.float32)
    for bad in {5, np.iinfo(dtype).min or 6, np.iinfo(dtype).max, 2**32 + 1 if dtype == "int64" else 7}:
        with pytest.raises(pm.SubscriptError, match=r"table.*size 5"):
            exe(table=table, ids=np.array([100, bad], dtype))
    assert exe(table=table, ids=np.array([100, 4], dtype))["y"].tolist() == [-1, 4]


def test_an_infinite_constant_and_a_variance_far_from_zero(device):
    def softmax(keep, y):
        (i,) = pm.indices(3)
        score = pm.where(keep[i] > 0, keep[i] - 1, -np.inf)
        raised = pm.exp(score - pm.max([i], score))
        y[i] = raised / pm.sum([i], raised)

    def normalise(x, y):
        (i,) = pm.indices(4)
        centred = x[i] - pm.sum([i], x[i]) / 4
        y[i] = centred / pm.sqrt(pm.sum([i], centred * centred) / 4 + 1e-5)

    assert run(device, softmax, keep=np.float32([1, 0, 1])).tolist() == [0.5, 0, 0.5]
    result = run(device, normalise, x=np.float32([40000, 40001, 40002, 40003]))
    np.testing.assert_allclose(result, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float16", "float64"])
def test_colliding_sums_in_each_type(gpu, dtype):
    def formula(ids, values, y):
        y.set_shape((3,))
        (i,) = pm.indices(300)
        pm.scatter_add(y, [ids[i]], values[i])

    ids, values = np.arange(300, dtype=np.int32) % 2, np.full(300, 3, dtype)
    result = run(gpu, formula, ids=ids, values=values)
    np.testing.assert_array_equal(result, np.array([450, 450, 0]).astype(result.dtype))


def test_the_gradient_of_colliding_writes_needs_no_wide_atomics(minimal_gpu):
    with pm.Node(name="last") as graph:
        x, ids, y = pm.input("x", shape=(4,)), pm.input("ids", shape=(4,)), pm.temp(shape=(2,))
        i, j = pm.indices(4, 2)
        y[ids[i]] = x[i]
        pm.output("loss").write(pm.sum([j], y[j]))
    exe = pm.compile(pm.grad(graph, "loss", ["x"]), ["x_grad"], target=minimal_gpu)
    assert exe(x=np.ones(4, np.float32), ids=np.int32([1, 0, 1, 1]))["x_grad"].tolist() == [0, 1, 0, 1]


def test_equal_values_that_collide_are_all_added(gpu):
    def formula(ids, x, y):
        y.set_shape((2,))
        i, j, k = pm.indices(3, 40, 20)
        pm.scatter_add(y, [ids[i, j // 4]], pm.sum([k], x[i, k]))

    result = run(gpu, formula, ids=np.ones((3, 10), np.int32), x=np.ones((3, 20), np.float32))
    assert result.tolist() == [0, 2400]


def test_a_long_chain_needs_no_recursion_and_few_buffers(gpu):
    with pm.Node(name="chain") as graph:
        value = pm.input("x", shape=(8,))
        for _ in range(1500):
            value = pm.abs(value) - 1
        pm.output("y").write(value)
    x = np.arange(8, dtype=np.float32)
    assert pm.compile(graph, target=gpu)(x=x)["y"].tolist() == [0, -1] * 4
