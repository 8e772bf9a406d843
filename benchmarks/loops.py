"""Loops on the CPU beside serial Numba, JAX and ONNX Runtime, with every result checked.

    python -m benchmarks.loops [--one-thread] [NAME ...]

Everyday jobs are written with indices where they can be, and textbook nests with scalar loops alone.
"""

import argparse
import math
import types
from functools import partial

import numba
import numpy as np

import pmlang as pm
from benchmarks import scalar_nests
from benchmarks.harness import Table, milliseconds
from benchmarks.races import Job, parse, print_races, race, timed
from pmlang.backends.cpu import CpuDevice

serial = numba.njit(fastmath=True, error_model="numpy")


def inputs(feeds):
    return [pm.input(name, shape=array.shape, dtype=array.dtype) for name, array in feeds.items()]


def job(graph, feeds, output, peer):
    return Job(graph, feeds, [output], lambda: {output: np.asarray(peer(*feeds.values()))})


def iir_filter(rng, n=48_000):
    feeds = {"x": rng.random(n)}
    with pm.Node(name="iir") as graph:
        (x,), y = inputs(feeds), pm.output("y", shape=n)
        y[0] = x[0]
        with pm.loop(1, n - 1) as t:
            y[t] = 0.9 * y[t - 1] + x[t]

    @serial
    def peer(x):
        y = np.empty_like(x)
        y[0] = x[0]
        for t in range(1, n):
            y[t] = 0.9 * y[t - 1] + x[t]
        return y

    return job(graph, feeds, "y", peer)


def kalman_filter(rng, n=10_000, size=4):
    feeds = {"f": 0.9 * np.eye(size) + 0.1 * np.eye(size, k=1), "h": rng.random(size), "z": rng.random(n)}
    with pm.Node(name="kalman") as graph:
        (f, h, z), (i, j) = inputs(feeds), pm.indices(size, size)
        x, p, path = (
            pm.temp("x", shape=size),
            pm.temp("p", shape=(size, size)),
            pm.output("path", shape=(n, size)),
        )
        with pm.loop(0, n - 1) as t:
            x.write(f @ x)
            p.write(f @ p @ f.T + 0.01 * np.eye(size))
            seen = p @ h
            gain = seen / (h @ seen + 0.5)
            x += gain * (z[t] - h @ x)
            p[i, j] -= gain[i] * seen[j]
            path[t, i] = x[i]

    @serial
    def peer(f, h, z):
        (x, ahead, seen), (p, half), path = (
            np.zeros((3, size)),
            np.zeros((2, size, size)),
            np.empty((n, size)),
        )
        for t in range(n):
            for i in range(size):
                ahead[i] = 0
                for j in range(size):
                    ahead[i] += f[i, j] * x[j]
                    half[i, j] = 0
                    for k in range(size):
                        half[i, j] += f[i, k] * p[k, j]
            spread, surprise = 0.5, z[t]
            for i in range(size):
                seen[i] = 0
                for j in range(size):
                    p[i, j] = 0.01 * (i == j)
                    for k in range(size):
                        p[i, j] += half[i, k] * f[j, k]
                    seen[i] += p[i, j] * h[j]
                spread, surprise = spread + h[i] * seen[i], surprise - h[i] * ahead[i]
            for i in range(size):
                path[t, i] = x[i] = ahead[i] + seen[i] / spread * surprise
                for j in range(size):
                    p[i, j] -= seen[i] / spread * seen[j]
        return path

    return job(graph, feeds, "path", peer)


def viterbi(rng, n=2000, size=64):
    feeds = {"moves": np.log(rng.random((size, size))), "emits": np.log(rng.random((n, size)))}
    with pm.Node(name="viterbi") as graph:
        (moves, emits), (i, j) = inputs(feeds), pm.indices(size, size)
        score, back = pm.temp("score", shape=size), pm.temp("back", shape=(n, size), dtype="int64")
        path = pm.output("path", shape=n, dtype="int64")
        with pm.loop(0, n - 1) as t:
            back[t, j] = pm.argmax([i], score[i] + moves[i, j])
            score[j] = pm.max([i], score[i] + moves[i, j]) + emits[t, j]
        path[n - 1] = pm.argmax([i], score[i])
        with pm.loop(n - 1, 1, -1) as t:
            path[t - 1] = back[t, path[t]]

    @serial
    def peer(moves, emits):
        (score, best), back, path = np.zeros((2, size)), np.zeros((n, size), np.int64), np.empty(n, np.int64)
        for t in range(n):
            best[:] = -1e300
            for i in range(size):
                for j in range(size):
                    if score[i] + moves[i, j] > best[j]:
                        best[j], back[t, j] = score[i] + moves[i, j], i
            for j in range(size):
                score[j] = best[j] + emits[t, j]
        path[n - 1] = score.argmax()
        for t in range(n - 1, 0, -1):
            path[t - 1] = back[t, path[t]]
        return path

    return job(graph, feeds, "path", peer)


def edit_distance(rng, n=1000):
    feeds = {name: rng.integers(0, 4, n, np.int32) for name in "ab"}
    with pm.Node(name="edit_distance") as graph:
        (a, b), (k,), d = inputs(feeds), pm.indices(n + 1), pm.temp("d", shape=(n + 1, n + 1), dtype="int32")
        d[k, 0] = k
        d[0, k] = k
        with pm.loop(1, n) as i, pm.loop(1, n) as j:
            changed = d[i - 1, j - 1] + pm.where(a[i - 1] == b[j - 1], 0, 1)
            d[i, j] = pm.minimum(pm.minimum(d[i - 1, j], d[i, j - 1]) + 1, changed)
        pm.output("distance").write(d[n, n])

    @serial
    def peer(a, b):
        d = np.empty((n + 1, n + 1), np.int32)
        d[:, 0] = d[0] = np.arange(n + 1)
        for i in range(n):
            for j in range(n):
                d[i + 1, j + 1] = min(min(d[i, j + 1], d[i + 1, j]) + 1, d[i, j] + (a[i] != b[j]))
        return d[n, n]

    return job(graph, feeds, "distance", peer)


def sparse_product(rng, n=200_000):
    counts = np.minimum(rng.pareto(1.5, n) * 5.2 + 1, 5000).astype(np.int64)
    start = np.concatenate([[0], counts.cumsum()])
    feeds = {"start": start, "column": rng.integers(0, n, start[-1], np.int32)}
    feeds |= {"values": rng.random(start[-1]), "x": rng.random(n)}
    with pm.Node(name="csr") as graph:
        (start, column, values, x), (i,) = inputs(feeds), pm.indices(n)
        j = pm.index(start[i], start[i + 1] - 1)
        pm.output("y")[i] = pm.sum([j], values[j] * x[column[j]])

    @serial
    def peer(start, column, values, x):
        y = np.empty(n)
        for i in range(n):
            total = 0.0
            for j in range(start[i], start[i + 1]):
                total += values[j] * x[column[j]]
            y[i] = total
        return y

    return job(graph, feeds, "y", peer)


def conjugate_gradient(rng, n=256):
    """Poisson's equation, with a border of zeros around the unknowns."""
    feeds, tolerance = {"b": np.pad(rng.random((n, n)), 1)}, 1e-20 * n * n
    with pm.Node(name="conjugate_gradient") as graph:
        (b,), i, j, old = inputs(feeds), pm.index(1, n), pm.index(1, n), pm.temp("old")
        x, r, p = pm.output("x", shape=b.shape), pm.temp("r", shape=b.shape), pm.temp("p", shape=b.shape)
        r.write(b)
        p.write(b)
        old.write(pm.sum([i, j], b[i, j] * b[i, j]))
        with pm.loop(1, n * n):
            product = 4 * p[i, j] - p[i - 1, j] - p[i + 1, j] - p[i, j - 1] - p[i, j + 1]
            step = old / pm.sum([i, j], p[i, j] * product)
            x[i, j] += step * p[i, j]
            r[i, j] -= step * product
            new = pm.sum([i, j], r[i, j] * r[i, j])
            pm.break_if(new < tolerance)
            p[i, j] = r[i, j] + new / old * p[i, j]
            old.write(new)

    @serial
    def peer(b):
        x, product, r, p, old = np.zeros_like(b), np.zeros_like(b), b.copy(), b.copy(), (b * b).sum()
        while True:
            curvature = new = 0.0
            for i in range(n):
                for j in range(n):
                    own = 4 * p[i + 1, j + 1] - p[i, j + 1] - p[i + 2, j + 1] - p[i + 1, j] - p[i + 1, j + 2]
                    product[i + 1, j + 1] = own
                    curvature += p[i + 1, j + 1] * own
            step = old / curvature
            for i in range(n + 2):
                for j in range(n + 2):
                    x[i, j] += step * p[i, j]
                    r[i, j] -= step * product[i, j]
                    new += r[i, j] * r[i, j]
            if new < tolerance:
                return x
            for i in range(n + 2):
                for j in range(n + 2):
                    p[i, j] = r[i, j] + new / old * p[i, j]
            old = new

    return job(graph, feeds, "x", peer)


def textbook_nest(name):
    own = scalar_nests.NESTS[name]
    arrays = scalar_nests.arguments(name, own.size)
    words = {key: numba.njit(getattr(scalar_nests, key)) for key in ("scalar", "becomes", "leave", "where")}
    compiled = serial(types.FunctionType(own.function.__code__, vars(scalar_nests) | words))

    def peer():
        given = {
            key: array.copy() if key in own.results + own.work else array for key, array in arrays.items()
        }
        compiled(own.size, *given.values())
        return {key: given[key] for key in own.results}

    feeds = {key: array for key, array in arrays.items() if key not in own.work}
    return Job(scalar_nests.graph_of(name, own.size, arrays), feeds, own.results, peer)


def runge_kutta(angle, speed, rates, sin, h):
    """What one step adds to a damped pendulum's angle and speed."""

    def slopes(angle, speed):
        return speed, -rates[0] * sin(angle) - rates[1] * speed

    a1, s1 = slopes(angle, speed)
    a2, s2 = slopes(angle + h / 2 * a1, speed + h / 2 * s1)
    a3, s3 = slopes(angle + h / 2 * a2, speed + h / 2 * s2)
    a4, s4 = slopes(angle + h * a3, speed + h * s3)
    return h / 6 * (a1 + 2 * a2 + 2 * a3 + a4), h / 6 * (s1 + 2 * s2 + 2 * s3 + s4)


def rk4_gradient(rng, n=10_000):
    import jax

    jax.config.update("jax_enable_x64", True)
    feeds = {"rates": np.array([4.0, 0.6]), "seen": rng.random(n)}
    with pm.Node(name="pendulum") as graph:
        (rates, seen), angle, speed, loss = (
            inputs(feeds),
            pm.temp("angle"),
            pm.temp("speed"),
            pm.output("loss"),
        )
        angle.write(1.0)
        with pm.loop(0, n - 1) as t:
            turn, push = runge_kutta(angle, speed, rates, pm.sin, 2 / n)
            angle += turn
            speed += push
            loss += (angle - seen[t]) ** 2

    def loss_of(rates, seen):
        def step(state, observed):
            turn, push = runge_kutta(*state, rates, jax.numpy.sin, 2 / n)
            return (state[0] + turn, state[1] + push), (state[0] + turn - observed) ** 2

        return jax.lax.scan(step, (1.0, 0.0), seen)[1].sum()

    jax.numpy.zeros(2).block_until_ready()  # which starts its runtime
    return job(pm.grad(graph, "loss", "rates"), feeds, "rates_grad", jax.jit(jax.grad(loss_of)))


def lstm(rng, steps=500, features=128, units=256):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    shapes = {"w": (1, 4 * units, features), "r": (1, 4 * units, units), "b": (1, 8 * units)}
    weights = [
        numpy_helper.from_array(rng.uniform(-1, 1, shape).astype(np.float32) / math.sqrt(units), name)
        for name, shape in shapes.items()
    ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in [("x", (steps, 1, features)), ("y", (steps, 1, 1, units))]
    )
    layer = helper.make_node("LSTM", ["x", *shapes], ["y"], hidden_size=units)
    graph = helper.make_graph([layer], "lstm", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    sessions, settings = [], onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CpuDevice().threads

    def peer(x):
        sessions[:] = sessions or [onnxruntime.InferenceSession(model.SerializeToString(), settings)]
        return sessions[0].run(None, {"x": x})[0]

    return job(pm.from_onnx(model), {"x": rng.random((steps, 1, features), np.float32)}, "y", peer)


def print_first_results(names):
    table = Table("First and warm calls, ms", "Job", "Peer", "pmlang, first", "Peer, first", "pmlang", "Peer")
    for name in names:
        own = JOBS[name]()
        peer_first = timed(own.peer)[1]
        compiling, warm, peer = race(name, own)
        table.row(name, OTHER_PEERS[name], *map(milliseconds, (compiling + warm, peer_first, warm, peer)))


def seeded(make):
    return make(np.random.default_rng(0))


EVERYDAY = (iir_filter, kalman_filter, viterbi, edit_distance, sparse_product, conjugate_gradient)
OTHER_PEERS = {"rk4_gradient": "JAX's `scan`", "lstm": "ONNX Runtime"}
JOBS = {make.__name__: partial(seeded, make) for make in (*EVERYDAY, rk4_gradient, lstm)}
JOBS |= {name: partial(textbook_nest, name) for name in scalar_nests.NESTS}

if __name__ == "__main__":
    chosen = parse(argparse.ArgumentParser(description=__doc__.splitlines()[0])).names or JOBS
    groups = {"Everyday jobs": [make.__name__ for make in EVERYDAY], "Textbook nests": scalar_nests.NESTS}
    for title, names in groups.items():
        if jobs := {name: JOBS[name] for name in names if name in chosen}:
            print_races(title, "Numba", jobs)
    if others := [name for name in OTHER_PEERS if name in chosen]:
        print_first_results(others)
