"""Textbook algorithms with loops and dependent bounds. For a size, each gives (graph, feeds, expected)."""

import numpy as np

import pmlang as pm

PROGRAMS = {}


def program(make):
    PROGRAMS[make.__name__] = lambda size: make(size, np.random.default_rng(size))
    return make


def dominant(size, rng):
    root = rng.normal(size=(size, size))
    return root @ root.T + size * np.eye(size)


@program
def lu(size, rng):
    with pm.Node(name="lu") as graph:
        n = pm.parameter("n")
        a = pm.state("a", shape=(n, n))
        with pm.loop(0, n - 2, name="k") as k:
            i, j = pm.index(k + 1, n - 1), pm.index(k + 1, n - 1)
            a[i, k] = a[i, k] / a[k, k]
            a[i, j] = a[i, j] - a[i, k] * a[k, j]
    given = dominant(size, rng)
    a = given.copy()
    for k in range(size - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return graph, {"a": given}, {"a": a}


@program
def scalar_cholesky(size, rng):
    with pm.Node(name="cholesky") as graph:
        n = pm.parameter("n")
        a = pm.state("a", shape=(n, n))
        with pm.loop(0, n - 1) as i:
            with pm.loop(0, i - 1) as j:
                with pm.loop(0, j - 1) as k:
                    a[i, j] -= a[i, k] * a[j, k]
                a[i, j] /= a[j, j]
            k = pm.index(0, i - 1)
            a[i, i] = pm.sqrt(a[i, i] - pm.sum([k], a[i, k] * a[i, k]))
    given = dominant(size, rng)
    return graph, {"a": given}, {"a": np.linalg.cholesky(given) + np.triu(given, 1)}


@program
def back_substitution(size, rng):
    with pm.Node(name="back_substitution") as graph:
        n = pm.parameter("n")
        u, b, x = pm.input("u", shape=(n, n)), pm.input("b", shape=n), pm.output("x", shape=n)
        with pm.loop(n - 1, 0, -1) as i:
            j = pm.index(i + 1, n - 1)
            x[i] = (b[i] - pm.sum([j], u[i, j] * x[j])) / u[i, i]
    u, b = dominant(size, rng), rng.normal(size=size)
    return graph, {"u": u, "b": b}, {"x": np.linalg.solve(np.triu(u), b)}


@program
def filter_with_limit(size, rng):
    with pm.Node(name="filter") as graph:
        n, gain = pm.parameter("n"), pm.parameter("gain")
        x, y, trips = pm.input("x", shape=n), pm.output("y", shape=n), pm.output("trips")
        with pm.loop(0, n - 1) as t:
            y[t] = gain * pm.where(t > 0, y[t - 1], 0) + x[t]
            pm.break_if(pm.abs(y[t]) > 2.2)
            trips += 1
    x, y, trips = rng.uniform(0.5, 1, size), np.zeros(size), 0
    for t in range(size):
        y[t] = 0.9 * (y[t - 1] if t else 0) + x[t]
        if abs(y[t]) > 2.2:
            break
        trips += 1
    return graph, {"x": x, "gain": 0.9}, {"y": y, "trips": trips}


@program
def jacobi(size, rng):
    with pm.Node(name="jacobi") as graph:
        n = pm.parameter("n")
        a, b = pm.state("a", shape=n), pm.temp("b", shape=n)
        i = pm.index(1, n - 2)
        with pm.loop(1, 3):
            b[i] = (a[i - 1] + a[i] + a[i + 1]) / 3
            a[i] = (b[i - 1] + b[i] + b[i + 1]) / 3
    given = rng.normal(size=size)
    a, b = given.copy(), np.zeros(size)
    for _ in range(3):
        b[1:-1] = (a[:-2] + a[1:-1] + a[2:]) / 3
        a[1:-1] = (b[:-2] + b[1:-1] + b[2:]) / 3
    return graph, {"a": given}, {"a": a}


@program
def triangles(size, rng):
    with pm.Node(name="triangles") as graph:
        n = pm.parameter("n")
        a, x = pm.input("a", shape=(n, n)), pm.input("x", shape=n)
        i = pm.index(0, n - 1)
        j, band = pm.index(0, i), pm.index(pm.maximum(i - 1, 0), pm.minimum(i + 2, n) - 1)
        k, even = pm.index(j, i), pm.index(i, 0, -2)
        pm.output("lower", shape=(n, n))[i, j] = pm.sum([k], a[i, k] * a[k, j])
        pm.output("peak", shape=n)[i] = pm.max([j], x[j])
        pm.output("where", shape=n)[i] = pm.argmin([band], x[band])
        pm.output("banded", shape=n)[i] = pm.sum([band], a[i, band] * x[band])
        pm.output("alternate", shape=n)[i] = pm.prod([even], x[even])
        pm.output("columns", shape=n)[j] += a[i, j]
    a, x = rng.normal(size=(2, size, size))[0], rng.normal(size=size)
    expected = {
        "lower": np.tril(a) @ np.tril(a),
        "peak": np.maximum.accumulate(x),
        "where": [max(i - 1, 0) + x[max(i - 1, 0) : i + 2].argmin() for i in range(size)],
        "banded": np.triu(np.tril(a, 1), -1) @ x,
        "alternate": [x[i::-2].prod() for i in range(size)],
        "columns": np.tril(a).sum(0),
    }
    return graph, {"a": a, "x": x}, expected


@program
def sparse_rows(size, rng):
    with pm.Node(name="csr") as graph:
        n, count = pm.parameter("n"), pm.parameter("count")
        x, values = pm.input("x", shape=n), pm.input("values", shape=count)
        start, column = pm.input("start", shape=n + 1), pm.input("column", shape=count)
        i = pm.index(0, n - 1)
        j = pm.index(start[i], start[i + 1] - 1)
        pm.output("y", shape=n)[i] = pm.sum([j], values[j] * x[column[j]])
        pm.output("transposed", shape=n)[column[j]] += values[j] * x[i]
    a = rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.5)
    a[0], x = 0, rng.normal(size=size)
    rows, columns = np.nonzero(a)
    start = np.searchsorted(rows, np.arange(size + 1)).astype(np.uint32)
    feeds = {"x": x, "values": a[rows, columns], "start": start, "column": columns}
    return graph, feeds, {"y": a @ x, "transposed": a.T @ x}


@program
def insertion_sort(size, rng):
    with pm.Node(name="insertion_sort") as graph:
        n = pm.parameter("n")
        a = pm.state("a", shape=n)
        with pm.loop(1, n - 1) as i, pm.loop(i, 1, -1) as j:
            pm.break_if(a[j - 1] <= a[j])
            held = a[j]
            a[j] = a[j - 1]
            a[j - 1] = held
    a = rng.normal(size=size)
    return graph, {"a": a}, {"a": np.sort(a)}


@program
def nussinov(size, rng):
    with pm.Node(name="nussinov") as graph:
        n = pm.parameter("n")
        bases, table = pm.input("bases", shape=n), pm.output("table", shape=(n, n), dtype="int32")
        with pm.loop(n - 1, 0, -1) as i, pm.loop(i + 1, n - 1) as j:
            paired = table[i + 1, j - 1] + pm.where(i < j - 1, pm.equal(bases[i] + bases[j], 3), 0)
            k = pm.index(i, j - 1)
            table[i, j] = pm.maximum(paired, pm.max([k], table[i, k] + table[k + 1, j]))
    bases, table = rng.integers(0, 4, size), np.zeros((size, size), int)
    for i in reversed(range(size)):
        for j in range(i + 1, size):
            paired = table[i + 1, j - 1] + (i < j - 1 and bases[i] + bases[j] == 3)
            table[i, j] = max(paired, *(table[i, k] + table[k + 1, j] for k in range(i, j)))
    return graph, {"bases": bases}, {"table": table}


@program
def conjugate_gradient(size, rng):
    with pm.Node(name="conjugate_gradient") as graph:
        n = pm.parameter("n")
        a, b, x = pm.input("a", shape=(n, n)), pm.input("b", shape=n), pm.output("x", shape=n)
        r, p, old = pm.temp("r", shape=n), pm.temp("p", shape=n), pm.temp("old")
        r.write(b)
        p.write(b)
        old.write(b @ b)
        with pm.loop(1, n + 2):
            pm.break_if(old < 1e-26)
            product = a @ p
            step = old / (p @ product)
            x += step * p
            r -= step * product
            p.write(r + (r @ r) / old * p)
            old.write(r @ r)
    a, b = dominant(size, rng), rng.normal(size=size)
    return graph, {"a": a, "b": b}, {"x": np.linalg.solve(a, b)}


class repeated(pm.Template):
    def define_graph(self, w, h):
        with pm.loop(0, 2, 2):
            scaled = pm.temp(shape=h.shape)
            pm.softmax(w @ h, scaled)
            h += scaled


@program
def templates_in_a_loop(size, rng):
    with pm.Node(name="repeated") as graph:
        n = pm.parameter("n")
        w, h = pm.input("w", shape=(n, n)), pm.state("h", shape=n)
        with pm.loop(0, 1) as t:
            repeated(w, h)
            h *= pm.variable([0.5, 2.0])[t]
    w, given = rng.normal(size=(size, size)), rng.normal(size=size)
    h = given
    for scale in (0.5, 2.0):
        for _ in range(2):
            h = h + np.exp(w @ h) / np.exp(w @ h).sum()
        h = h * scale
    return graph, {"w": w, "h": given}, {"h": h}


@program
def tiles_and_pivots(size, rng):
    with pm.Node(name="tiles_and_pivots") as graph:
        n = pm.parameter("n")
        x, sums = pm.state("x", shape=n), pm.output("sums", shape=n)
        with pm.loop(0, n - 1, 3) as start:
            i = pm.index(start, pm.minimum(start + 3, n) - 1)
            sums[start / 3] = pm.sum([i], x[i])
        with pm.loop(0, n - 2) as k:
            i = pm.index(k, n - 1)
            least = pm.argmin([i], x[i])
            held = x[k]
            x[k] = x[least]
            x[least] = held
    x, sums = rng.normal(size=size), np.zeros(size)
    np.add.at(sums, np.arange(size) // 3, x)
    return graph, {"x": x}, {"x": np.sort(x), "sums": sums}
