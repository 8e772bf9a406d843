"""Algorithms as a C textbook writes them, in nests of scalar loops. One source serves Numba and pmlang.

For pmlang, `range` opens a `pm.loop`, and `scalar`, `becomes` and `leave` are a temp, a write and an exit.
"""

import inspect
import types
from math import exp, sqrt

import numpy as np

import pmlang as pm

NESTS = {}


def scalar(first):
    return first


def becomes(variable, value):
    return value


def leave(condition):
    return condition


def where(condition, chosen, other):
    return chosen if condition else other


def _counters(first, stop=None, stride=1):
    first, stop = (0, first) if stop is None else (first, stop)
    with pm.loop(first, stop - (1 if stride > 0 else -1), stride) as counter:
        yield counter


def _written(variable, value):
    variable.write(value)
    return variable


_IN_PMLANG = {
    "range": _counters,
    "scalar": lambda first: _written(pm.temp(dtype="float64"), first),
    "becomes": _written,
    "leave": lambda condition: pm.break_if(condition) is None,
    "where": pm.where,
    "min": pm.minimum,
    "max": pm.maximum,
    "abs": pm.abs,
    "exp": pm.exp,
    "sqrt": pm.sqrt,
}


def nest(size, results, work="", **makers):
    """Registers a function of a size and arrays. A maker is a rank, or takes a generator and the size."""

    def register(function):
        NESTS[function.__name__] = types.SimpleNamespace(
            function=function, size=size, results=results.split(), work=work.split(), makers=makers
        )
        return function

    return register


def arguments(name, size):
    rng, makers = np.random.default_rng(0), NESTS[name].makers
    names = list(inspect.signature(NESTS[name].function).parameters)[1:]
    return {
        key: makers[key](rng, size) if callable(makers[key]) else rng.random((size,) * makers[key])
        for key in names
    }


def graph_of(name, size, arrays):
    """Results are states, as C's arrays are changed in place. Work arrays are temps, which start as zeros."""
    own = NESTS[name]
    with pm.Node(name=name) as graph:
        kinds = dict.fromkeys(own.results, pm.state) | dict.fromkeys(own.work, pm.temp)
        variables = [
            kinds.get(key, pm.input)(key, shape=array.shape, dtype=array.dtype)
            for key, array in arrays.items()
        ]
        types.FunctionType(own.function.__code__, globals() | _IN_PMLANG)(size, *variables)
    return graph


def dominant(rng, n):
    values = rng.random((n, n))
    return values + values.T + n * np.eye(n)


def letters(rng, n):
    return rng.integers(0, 4, n, np.int32)


def table(rng, n):
    return np.zeros((n + 1, n + 1), np.int32)


def shaped(*shape):
    """None stands for the size."""
    return lambda rng, n: rng.random([n if extent is None else extent for extent in shape])


@nest(500, "c", a=2, b=2, c=2)
def product(n, a, b, c):
    for i in range(n):
        for j in range(n):
            c[i, j] *= 1.2
        for k in range(n):
            for j in range(n):
                c[i, j] += 1.5 * a[i, k] * b[k, j]


@nest(500, "c", a=2, c=2)
def rank_update(n, a, c):
    for i in range(n):
        for j in range(i + 1):
            for k in range(n):
                c[i, j] += a[i, k] * a[j, k]


@nest(700, "y", x=2, w=shaped(5, 5), y=2)
def convolution(n, x, w, y):
    for i in range(n - 4):
        for j in range(n - 4):
            total = scalar(0.0)
            for p in range(5):
                for q in range(5):
                    total += w[p, q] * x[i + p, j + q]
            y[i, j] = total


@nest(2000, "force", x=shaped(3, None), force=shaped(3, None))
def gravity(n, x, force):
    for i in range(n):
        for j in range(n):
            dx, dy, dz = x[0, j] - x[0, i], x[1, j] - x[1, i], x[2, j] - x[2, i]
            square = dx * dx + dy * dy + dz * dz + 0.01
            pull = 1 / (square * sqrt(square))
            force[0, i] += dx * pull
            force[1, i] += dy * pull
            force[2, i] += dz * pull


@nest(600, "a", a=dominant)
def elimination(n, a):
    for k in range(n):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]


@nest(600, "a", a=dominant)
def lu_by_rows(n, a):
    for i in range(n):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[k, j]
            a[i, j] /= a[j, j]
        for j in range(i, n):
            for k in range(i):
                a[i, j] -= a[i, k] * a[k, j]


@nest(600, "a", a=dominant)
def cholesky_by_rows(n, a):
    for i in range(n):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
        for k in range(i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = sqrt(a[i, i])


@nest(500, "x", a=dominant, x=2)
def many_substitutions(n, a, x):
    for i in range(n):
        for k in range(i):
            for j in range(n):
                x[i, j] -= a[i, k] * x[k, j]
        for j in range(n):
            x[i, j] /= a[i, i]


@nest(400, "path", path=2)
def shortest_paths(n, path):
    for k in range(n):
        for i in range(n):
            for j in range(n):
                path[i, j] = min(path[i, j], path[i, k] + path[k, j])


@nest(1000, "d", d=2, low=2, c=2)
def tridiagonal_systems(n, d, low, c):
    for line in range(n):
        for i in range(1, n):
            d[line, i] = (d[line, i] - low[line, i] * d[line, i - 1]) / (3 - low[line, i] * c[line, i - 1])
        for i in range(n - 2, -1, -1):
            d[line, i] -= c[line, i] * d[line, i + 1]


@nest(400, "u", u=2, f=2)
def over_relaxation(n, u, f):
    for _ in range(50):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                u[i, j] += 1.5 * (
                    (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j]) / 4 - u[i, j]
                )


@nest(500, "u v", u=2, v=2)
def diffusion(n, u, v):
    for _ in range(50):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                u[i, j] = v[i, j]


@nest(1500, "cost", x=1, y=1, cost=2)
def time_warping(n, x, y, cost):
    for i in range(1, n):
        for j in range(1, n):
            cost[i, j] = abs(x[i] - y[j]) + min(min(cost[i - 1, j], cost[i - 1, j - 1]), cost[i, j - 1])


@nest(1500, "best", work="h", a=letters, b=letters, h=table, best=lambda rng, n: np.zeros(1, np.int32))
def local_alignment(n, a, b, h, best):
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            matched = where(a[i - 1] == b[j - 1], h[i - 1, j - 1] + 2, h[i - 1, j - 1] - 1)
            h[i, j] = max(max(matched, 0), max(h[i - 1, j], h[i, j - 1]) - 1)
            best[0] = max(best[0], h[i, j])


@nest(1000, "total", x=2, total=2)
def summed_areas(n, x, total):
    for i in range(1, n):
        for j in range(1, n):
            total[i, j] = x[i, j] + total[i - 1, j] + total[i, j - 1] - total[i - 1, j - 1]


@nest(400, "cost", sides=lambda rng, n: rng.random(n + 1), cost=lambda rng, n: np.zeros((n, n)))
def matrix_chain(n, sides, cost):
    for span in range(1, n):
        for i in range(n - span):
            best = scalar(1e30)
            for k in range(i, i + span):
                joined = cost[i, k] + cost[k + 1, i + span] + sides[i] * sides[k + 1] * sides[i + span + 1]
                best = becomes(best, min(best, joined))
            cost[i, i + span] = best


@nest(5000, "best", weight=lambda rng, n: rng.integers(1, 50, n), worth=1, best=lambda rng, n: np.zeros(n))
def knapsack(n, weight, worth, best):
    for item in range(n):
        for room in range(n - 1, weight[item] - 1, -1):
            best[room] = max(best[room], best[room - weight[item]] + worth[item])


@nest(400, "count", count=lambda rng, n: np.zeros((n, n), np.int32))
def mandelbrot(n, count):
    for i in range(n):
        for j in range(n):
            x, y = scalar(0.0), scalar(0.0)
            for _ in range(100):
                if leave(x * x + y * y > 4):
                    break
                twice = 2 * x * y
                x = becomes(x, x * x - y * y + (3 * j / n - 2))
                y = becomes(y, twice + (2 * i / n - 1))
                count[i, j] += 1


@nest(300, "a", a=2)
def sorted_rows(n, a):
    for row in range(n):
        for i in range(1, n):
            for j in range(i, 0, -1):
                left, right = a[row, j - 1], a[row, j]
                if leave(left <= right):
                    break
                a[row, j - 1], a[row, j] = right, left


@nest(20000, "label", x=shaped(None, 16), centres=shaped(32, 16), label=lambda rng, n: np.zeros(n, np.int64))
def nearest_centres(n, x, centres, label):
    for i in range(n):
        least = scalar(1e30)
        for c in range(32):
            distance = scalar(0.0)
            for d in range(16):
                distance += (x[i, d] - centres[c, d]) * (x[i, d] - centres[c, d])
            label[i] = where(distance < least, c, label[i])
            least = becomes(least, min(least, distance))


@nest(1000, "y", x=2, y=2)
def softmax(n, x, y):
    for i in range(n):
        peak, total = scalar(-1e30), scalar(0.0)
        for j in range(n):
            peak = becomes(peak, max(peak, x[i, j]))
        for j in range(n):
            y[i, j] = exp(x[i, j] - peak)
            total += y[i, j]
        for j in range(n):
            y[i, j] /= total


@nest(2_000_000, "counts", bins=lambda rng, n: rng.integers(0, 256, n), counts=shaped(256))
def histogram(n, bins, counts):
    for i in range(n):
        counts[bins[i]] += 1


@nest(4000, "price", price=1)
def binomial_option(n, price):
    for step in range(n - 1, 0, -1):
        for i in range(step):
            price[i] = max(0.499 * (price[i] + price[i + 1]), 0.4)
