"""Compiled loops, which update their arrays in place, against the same steps in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from benchmarks import polybench_formulas as polybench

NAMES = ("a", "b")


@st.composite
def steps(draw, depth=0):
    """A nested list of writes, exits and loops. An operand is an array, how its row and column are picked."""
    operand = st.tuples(st.sampled_from(NAMES), *[st.sampled_from(["own", "counter", "mirror", "first"])] * 2)
    write = st.tuples(
        st.sampled_from(["row", "column", "corner", "whole", "swap", "sum", "pivot"]),
        st.sampled_from(NAMES),
        operand,
        operand,
    )
    kinds = [write] * 4 + [st.tuples(st.just("exit"), operand)] + [steps(depth + 1)] * (depth < 1)
    return ["loop", draw(st.booleans()), draw(st.lists(st.one_of(kinds), min_size=1, max_size=3))]


def picked(arrays, operand, i, j, t, n):
    name, *ways = operand
    return arrays[name][
        tuple(
            {"own": own, "counter": t, "mirror": n - 1 - own, "first": 0}[way]
            for way, own in zip(ways, (i, j))
        )
    ]


def in_pmlang(step, arrays, n, t=None):
    if step[0] == "loop":
        last = n - 1 if t is None else t
        with pm.loop(*((last, 0, -1) if step[1] else (0, last))) as counter:
            for inner in step[2]:
                in_pmlang(inner, arrays, n, counter)
        return
    if step[0] == "exit":
        pm.break_if(picked(arrays, step[1], t, t, t, n) > 0.6)
        return
    (kind, name, first, second), (i, j, k) = step, pm.indices(n, n, n)
    target = arrays[name]
    if kind in ("swap", "pivot"):
        other = n - 1 - t if kind == "swap" else pm.argmax([k], target[k, t])
        one, two = target[t, j], target[other, j]
        target[t, j] = two
        target[other, j] = one
        return
    i, j = (t if kind in ("row", "sum") else i), (t if kind == "column" else j)
    i, j = (pm.index(t, n - 1), pm.index(0, t)) if kind == "corner" else (i, j)
    value = picked(arrays, first, i, j, t, n)
    if kind == "sum":
        k = pm.index(0, t - 1)
        value = pm.sum([k], picked(arrays, first, k, j, t, n) + 0 * k)
    target[i, j] = pm.sin(value - 2 * picked(arrays, second, i, j, t, n))


def in_numpy(step, arrays, n, t=None):
    """Returns whether the loop ends."""
    if step[0] == "loop":
        for counter in range(n if t is None else t + 1)[:: -1 if step[1] else 1]:
            if any(in_numpy(inner, arrays, n, counter) for inner in step[2]):
                break
        return False
    if step[0] == "exit":
        return picked(arrays, step[1], t, t, t, n) > 0.6
    (kind, name, first, second), (i, j) = step, np.ogrid[:n, :n]
    target = arrays[name]
    if kind in ("swap", "pivot"):
        other = n - 1 - t if kind == "swap" else target[:, t].argmax()
        target[[t, other]] = target[[other, t]]
        return False
    i, j = (t if kind in ("row", "sum") else i), (t if kind == "column" else j)
    i, j = (i[t:], j[:, : t + 1]) if kind == "corner" else (i, j)
    value = picked(arrays, first, i, j, t, n)
    if kind == "sum":
        value = sum(picked(arrays, first, k, j, t, n) for k in range(t))
    target[i, j] = np.sin(value - 2 * picked(arrays, second, i, j, t, n))
    return False


def check(program, n, target, fenced):
    with pm.Node(name="steps") as graph:
        in_pmlang(program, {name: pm.state(name, shape=(n, n)) for name in NAMES}, n)
    arrays = dict(zip(NAMES, np.random.default_rng(n).uniform(-1, 1, (2, n, n))))
    results, nudged = (
        pm.compile(graph, NAMES, target=target)(fenced(arrays)),
        {k: v + 1e-13 for k, v in arrays.items()},
    )
    for own in (arrays, nudged):
        in_numpy(program, own, n)
    if all(np.allclose(arrays[name], nudged[name], atol=1e-9, rtol=0) for name in NAMES):  # or it is chaotic
        for name in NAMES:
            np.testing.assert_allclose(results[name], arrays[name], atol=1e-6)


ANY_LOOP = {"program": steps(), "n": st.sampled_from([1, 3, 6, 19]), "seed": st.integers(0, 99)}


@settings(max_examples=14)
@given(**ANY_LOOP)
def test_random_loops(wayward_device, fenced, program, n, seed):
    with wayward_device(seed, 32) as device:
        check(program, n, device if seed % 3 else "cpu", fenced)


@pytest.mark.slow
@settings(max_examples=300)
@given(**ANY_LOOP)
def test_many_more_loops(wayward_device, fenced, program, n, seed):
    with wayward_device(seed, 32) as device:
        check(program, n, device if seed % 3 else "cpu", fenced)


@pytest.mark.parametrize("name", polybench.SIZES)
def test_polybench_agrees_with_the_reference(name, fenced):
    sizes = [size // 16 + 3 for size in polybench.SIZES[name]["medium"]]
    graph, feeds = polybench.graph_of(name), polybench.feeds(name, sizes)
    outputs = [node.name for node in graph.nodes.values() if node.op_name in ("state", "output")]
    arrays = fenced({key: value for key, value in feeds.items() if np.ndim(value)})
    results = pm.compile(graph, outputs, target="cpu")(feeds | arrays)
    for output, expected in zip(outputs, graph(outputs, feeds)):
        np.testing.assert_allclose(results[output], expected, rtol=1e-5, atol=1e-9)


def test_a_row_of_a_large_array_costs_one_row():
    with pm.Node(name="rows") as graph:
        table, (j,) = pm.state("table", shape=(4096, 64)), pm.indices(64)
        with pm.loop(1, 4095) as t:
            table[t, j] = table[t - 1, j] + table[t, j]
    executable, values = pm.compile(graph, target="cpu"), np.ones((4096, 64))
    np.testing.assert_array_equal(executable(table=values)["table"], values.cumsum(0))
    assert sum(kernel.bytes_moved for kernel in executable.kernels) < 5 * values.nbytes


def test_a_sparse_product_visits_only_each_row(rng):
    counts = rng.integers(0, 40, 3000)
    start, total = np.concatenate([[0], counts.cumsum()]), counts.sum()
    with pm.Node(name="product") as graph:
        bounds, values, (i,) = (
            pm.input("start", shape=3001),
            pm.input("values", shape=total),
            pm.indices(3000),
        )
        j = pm.index(bounds[i], bounds[i + 1] - 1)
        pm.output("y")[i] = pm.sum([j], values[j])
    executable, data = pm.compile(graph, target="cpu"), rng.random(total)
    expected = np.bincount(np.repeat(np.arange(3000), counts), data, 3000)
    np.testing.assert_allclose(executable(start=start, values=data)["y"], expected)
    with pytest.raises(pm.SubscriptError):
        executable(start=start + 1, values=data)


@pytest.mark.parametrize("width", [4, 100_000])
def test_a_failed_check_ends_a_loop_and_leaves_the_state(width):
    with pm.Node(name="walk") as graph:
        x, ids, (j,) = pm.state("x", np.zeros(width)), pm.input("ids", shape=50), pm.indices(width)
        with pm.loop(0, 49) as t:
            x[j] = x[j] + pm.variable([1.0, 2.0])[ids[t]]
    executable = pm.compile(graph, target="cpu")
    assert (executable(ids=np.ones(50, int))["x"] == 100).all()
    with pytest.raises(pm.SubscriptError):
        executable(ids=np.arange(50))
    assert (executable.state["x"] == 100).all()
    assert executable.profile({"ids": np.zeros(50, int)})


def test_an_element_that_is_read_ahead_of_an_inner_loop_is_kept_without_its_array():
    """A breadth-first search of a binary tree, whose inner loop appends to the queue that it came from."""
    size = 1023
    with pm.Node(name="search") as graph:
        queue, tail = pm.output("queue", shape=size, dtype="int64"), pm.temp("tail", dtype="int64")
        with pm.loop(0, size // 2 - 1) as head:
            parent = queue[head]
            with pm.loop(1, 2) as side:
                tail += 1
                queue[tail] = parent + (parent + side)
    executable = pm.compile(graph, target="cpu")
    assert executable()["queue"].tolist() == list(range(size))
    (loop,) = executable.program.loops
    inner = next(step for step in loop.body if isinstance(step, pm.ir.Loop))
    assert all(tensor.size == 1 for tensor in inner.free)
