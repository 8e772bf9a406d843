"""Times normalizing, lowering, storing, loading and evaluating, and checks each result against NumPy.

    python benchmarks/lowering.py [--quick]

Each case runs in a process of its own, so that its peak memory is its own. The peer for evaluation is
the usual form of a scalar graph: one Python object for each operation, visited in order.
"""

import operator
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import pmlang as pm
from pmlang.ir.scalars import OPCODES, as_array

RNG = np.random.default_rng(0)


def regression(operations):
    with pm.Node(name="regression") as graph:
        m, mu = pm.parameter("m"), pm.parameter("mu", default=0.01)
        x, y, w = pm.input("x", shape=m), pm.input("y"), pm.state("w", shape=m)
        i = pm.index(0, m - 1)
        w[i] = w[i] - mu * ((pm.sum([i], x[i] * w[i]) - y) * x[i])
    a, b = RNG.normal(size=(2, operations // 5))
    return graph, {"x": a, "y": 1.0, "w": b}, "w", b - 0.01 * (a @ b - 1) * a


def recommender(operations):
    with pm.Node(name="recommender") as graph:
        m, k, mu = pm.parameter("m"), pm.parameter("k"), pm.parameter("mu", default=0.01)
        x, rated, y = pm.input("x", shape=k), pm.input("rated", shape=m), pm.input("y", shape=m)
        w, i, j = pm.state("w", shape=(m, k)), pm.index(0, m - 1), pm.index(0, k - 1)
        error = pm.sum([j], w[i, j] * x[j]) * rated[i] - y[i]
        w[i, j] = w[i, j] - mu * (error * x[j])
    rows = operations // 250
    f = {
        "x": RNG.random(50),
        "rated": RNG.integers(0, 2, rows),
        "y": RNG.random(rows),
        "w": RNG.random((rows, 50)),
    }
    return graph, f, "w", f["w"] - 0.01 * np.outer(f["w"] @ f["x"] * f["rated"] - f["y"], f["x"])


def convolution(operations):
    side = round((operations / (2 * 8 * 8 * 9)) ** 0.5)
    f = {"x": RNG.random((1, 8, side, side)), "w": RNG.random((8, 8, 3, 3)), "b": RNG.random(8)}
    with pm.Node(name="convolution") as graph:
        pm.conv_bias(*(pm.input(name, shape=value.shape) for name, value in f.items()), pm.output("y"), pad=1)
    windows = sliding_window_view(np.pad(f["x"], [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), axis=(2, 3))
    return graph, f, "y", np.einsum("nchwrs,ocrs->nohw", windows, f["w"]) + f["b"][:, None, None]


def chain(operations):
    with pm.Node(name="chain") as graph:
        value = x = pm.input("x")
        for _ in range(operations):
            value = value + x
        value.set_name("y")
    return graph, {"x": np.float64(1)}, "y", operations + 1


def recurrence(operations):
    with pm.Node(name="recurrence") as graph:
        x, y = pm.input("x", shape=operations), pm.output("y", shape=operations)
        y[0] = x[0]
        for k in range(1, operations):
            y[k] = y[k - 1] + x[k]
    x = RNG.random(operations)
    return graph, {"x": x}, "y", np.cumsum(x)


def one_object_per_operation(table, feeds):
    """The seconds that a plain interpreter takes over the same rows."""
    functions = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "write": lambda new, _: new}
    values = [0.0] * len(table) + [table.constant(k) for k in range(-len(table.constant_words), 0)]
    for name, variable in table.variables.items():
        given = np.ravel(feeds.get(name, variable.default or 0)).tolist()
        for row, value in zip(as_array(variable.rows).tolist(), given):
            values[row] = value
    rows = zip(range(len(table)), table.opcodes.tolist(), *table.operands[:2].tolist())
    nodes = [(row, functions[OPCODES[code].op_name], a, b) for row, code, a, b in rows if OPCODES[code].arity]
    start = time.perf_counter()
    for row, function, a, b in nodes:
        values[row] = function(values[a], values[b])
    return time.perf_counter() - start


def measure(make, operations):
    graph, feeds, result, expected = make(operations)
    normalize, lower, store, load = pm.NormalizeGraph(feeds), pm.Lower({}), pm.pb_store, pm.pb_load
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        path = store(lower(normalize(graph)), folder)
        lowered = load(path)
        loaded = time.perf_counter()
        values = lowered(result, feeds)
        evaluated = time.perf_counter()
        size = path.stat().st_size
    np.testing.assert_allclose(values, expected, rtol=1e-7, atol=1e-9)
    count, peak = lowered.table.operation_count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    peer = f"{one_object_per_operation(lowered.table, feeds):.3f}" if count < 2_000_000 else "-"
    times = f"{loaded - start:.2f} | {evaluated - loaded:.3f} | {peer}"
    return f"| {make.__name__} | {count:,} | {times} | {size / count:.1f} | {peak:.0f} |"


def import_seconds():
    script = "import time, numpy; t = time.perf_counter(); import pmlang.lang; print(time.perf_counter() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))


if __name__ == "__main__":
    scales = [1] if "--quick" in sys.argv else [1, 10]
    cases = [(make, 10**6 * scale) for scale in scales for make in (regression, recommender, convolution)]
    print("| Program | Operations | To a loaded file, s | Evaluate, s | Peer, s | Bytes each | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in [*cases, *((chain, 10**4 * scale) for scale in scales), (recurrence, 10**4)]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure, *case).result(), flush=True)
    print(f"\nimport pmlang, with the language: {import_seconds():.3f} s beyond NumPy")
