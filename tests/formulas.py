"""Formulas of each shape of loop nest that compiled targets tell apart, with NumPy's values for them."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import pmlang as pm

CASES = {}


class Case(NamedTuple):
    graph: pm.Node
    feeds: dict
    expected: dict


class Maker:
    def __init__(self):
        self.rng, self.feeds, self.expected = np.random.default_rng(0), {}, {}

    def given(self, values):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = values
        return pm.input(name, shape=values.shape), values.astype(
            float
        ) if values.dtype.kind == "f" else values

    def data(self, *shape):
        return self.given(self.rng.uniform(-1, 1, shape).astype(np.float32))

    def ids(self, limit, *shape, low=0):
        return self.given(self.rng.integers(low, limit, shape).astype(np.int32))

    def weight(self, *shape):
        values = self.rng.uniform(-1, 1, shape).astype(np.float32)
        return pm.state(init_value=values), values.astype(float)

    def output(self, expected):
        name = f"y{len(self.expected)}_"
        self.expected[name] = np.asarray(expected)
        return pm.output(name, shape=np.shape(expected))


def make(formula, *sizes):
    maker = Maker()
    with pm.Node(name=formula.__name__) as graph:
        formula(maker, *sizes)
    return Case(graph, maker.feeds, maker.expected)


def at(*all_sizes):
    def register(formula):
        for sizes in all_sizes:
            CASES["-".join([formula.__name__, *map(str, sizes)])] = formula, *sizes
        return formula

    return register


@at((68, 72, 80), (37, 21, 131), (3, 50, 300), (50, 70, 5))
def product(m, rows, columns, terms):
    (a, p), (b, q), (c, r) = m.data(rows, terms), m.data(terms, columns), m.data(columns)
    i, j, k = pm.indices(rows, columns, terms)
    m.output(np.maximum(p @ q + r, 0))[i, j] = pm.maximum(pm.sum([k], a[i, k] * b[k, j]) + c[j], 0)


@at((20, 27, 64))
def dense_layer(m, rows, columns, terms):
    (a, p), (b, q) = m.data(rows, terms), m.weight(columns, terms)
    i, j, k = pm.indices(rows, columns, terms)
    m.output((np.tanh(p) @ q.T).T)[j, i] = pm.sum([k], pm.tanh(a[i, k]) * b[j, k])


@at((2, 1, 32, 9, 1, 3), (1, 2, 5, 12, 2, 3), (1, 12, 1, 8, 1, 5), (2, 1, 24, 6, 1, 1))
def convolution(m, batch, groups, channels, size, step, window):
    filters, pad = 12 if channels > 1 else 1, window // 2
    (x, p), (w, q) = (
        m.data(batch, groups * channels, size, size),
        m.weight(groups * filters, channels, window, window),
    )
    padded = np.pad(p, [(0, 0), (0, 0), (pad, pad), (pad, pad)]).reshape(
        batch, groups, channels, size + 2 * pad, -1
    )
    windows = sliding_window_view(padded, (window, window), (3, 4))[:, :, :, ::step, ::step]
    expected = np.einsum("ngcuvrs,gocrs->ngouv", windows, q.reshape(groups, filters, *q.shape[1:]))
    y = m.output(expected.reshape(batch, -1, *expected.shape[3:]))
    n, o, u, v, c, r, s = pm.indices(*y.shape, channels, window, window)
    down, across = u * step + r - pad, v * step + s - pad
    inside = (down >= 0) & (down < size) & (across >= 0) & (across < size)
    y[n, o, u, v] = pm.sum(
        [c, r, s], pm.where(inside, x[n, o // filters * channels + c, down, across], 0) * w[o, c, r, s]
    )


@at((40, 36, 100))
def min_plus(m, rows, columns, terms):
    p, q = (m.rng.uniform(0, 1, shape).astype(np.float32) for shape in [(rows, terms), (terms, columns)])
    p[p > 0.7], q[:, 3], p[5, 70], p[7, 80] = np.inf, np.inf, np.nan, -np.inf
    (a, p), (b, q), (i, j, k) = m.given(p), m.given(q), pm.indices(rows, columns, terms)
    with np.errstate(invalid="ignore"):
        m.output((p[:, :, None] + q).min(1))[i, j] = pm.min([k], a[i, k] + b[k, j])


@at((20, 24, 50))
def best_route(m, rows, columns, terms):
    (a, p), (b, q), (i, j, k) = (
        m.ids(4, rows, terms),
        m.ids(4, terms, columns),
        pm.indices(rows, columns, terms),
    )
    m.output((p[:, :, None] + q).argmax(1))[i, j] = pm.argmax([k], a[i, k] + b[k, j])


@at((2, 30, 28))
def masked_product(m, heads, length, width):
    (a, p), (b, q) = m.data(heads, length, length), m.data(heads, length, width)
    h, i, j, k = pm.indices(heads, length, width, length)
    m.output(np.tril(p) @ q)[h, i, j] = pm.sum([k], pm.where(k <= i + 0 * j, a[h, i, k] * b[h, k, j], 0))


@at((30, 5, 8, 12))
def gathered_product(m, sites, offsets, channels, filters):
    (x, p), (w, q) = m.data(sites, channels), m.weight(offsets, channels, filters)
    (near, ids), (s, o, k, c) = (
        m.ids(sites, sites, offsets, low=-9),
        pm.indices(sites, filters, offsets, channels),
    )
    expected = np.einsum("skc,kco->so", p[ids] * (ids >= 0)[..., None], q)
    m.output(expected)[s, o] = pm.sum([k, c], pm.where(near[s, k] >= 0, x[near[s, k], c] * w[k, c, o], 0))


@at((300, 64, 32), (301, 150, 41), (500, 37, 3))
def nearest(m, count, centres, width):
    (x, p), (y, q), (i, c, k) = (
        m.data(count, width),
        m.data(centres, width),
        pm.indices(count, centres, width),
    )
    distance, table = pm.sum([k], pm.square(x[i, k] - y[c, k])), ((p[:, None] - q) ** 2).sum(2)
    m.output(table.argmin(1))[i] = pm.argmin([c], distance)
    m.output(table.min(1))[i] = pm.min([c], distance)


@at((256,), (203,))
def forces(m, count):
    (x, p), (mass, q), (i, d, j, c) = m.data(count, 3), m.data(count), pm.indices(count, 3, count, 3)
    gaps = p[None] - p[:, None]
    expected = (gaps * (q * ((gaps**2).sum(2) + 0.1) ** -1.5)[..., None]).sum(1)
    strength = mass[j] * (pm.sum([c], pm.square(x[j, c] - x[i, c])) + 0.1) ** -1.5
    m.output(expected)[i, d] = pm.sum([j], (x[j, d] - x[i, d]) * strength)


@at((400,))
def energy(m, count):
    (x, p), (i, j) = m.data(count), pm.indices(count, count)
    m.output(np.abs(p[:, None] - p).sum()).write(pm.sum([i, j], pm.abs(x[i] - x[j])))


@at((6, 512, 1), (5, 1001, 1), (2, 40, 36), (1, 20000, 1), (33, 10, 1))
def softmax(m, outer, length, inner):
    (x, p), (a, i, b, k) = m.data(outer, length, inner), pm.indices(outer, length, inner, length)
    top = pm.max([k], x[a, k, b])
    expected = np.exp(p) / np.exp(p).sum(1, keepdims=True) * length
    m.output(expected)[a, i, b] = pm.exp(x[a, i, b] - top) / pm.sum([k], pm.exp(x[a, k, b] - top)) * length


@at((9, 384))
def layer_norm(m, rows, width):
    (x, p), (gain, q), (i, j, k) = m.data(rows, width), m.weight(width), pm.indices(rows, width, width)
    mean = pm.sum([k], x[i, k]) / width
    spread = pm.sqrt(pm.sum([k], pm.square(x[i, k] - mean)) / width + 1e-5)
    expected = (p - p.mean(1, keepdims=True)) / np.sqrt(p.var(1, keepdims=True) + 1e-5) * q
    m.output(expected)[i, j] = (x[i, j] - mean) / spread * gain[j]


@at((2, 70, 16), (1, 133, 40), (2, 128, 64))
def attention(m, heads, length, width):
    (q, a), (k, b), (v, c) = (m.data(heads, length, width) for _ in range(3))
    h, i, j, d, e = pm.indices(heads, length, length, width, width)
    score = pm.where(j <= i, pm.sum([d], q[h, i, d] * k[h, j, d]) * 0.5, -np.inf)
    raised = pm.exp(score - pm.max([j], score))
    table = np.tril(np.exp(a @ b.transpose(0, 2, 1) * 0.5))
    y = m.output(table / table.sum(2, keepdims=True) @ c)
    y[h, i, e] = pm.sum([j], raised / pm.sum([j], raised) * v[h, j, e])


@at((3000, 48), (1001, 131), (700, 784))
def regression_step(m, count, width):
    (x, p), (w, q), (y, r), (i, j) = (
        m.data(count, width),
        m.data(width),
        m.data(count),
        pm.indices(count, width),
    )
    error = pm.sigmoid(pm.sum([j], x[i, j] * w[j])) - y[i]
    m.output(q - 0.01 * (1 / (1 + np.exp(-p @ q)) - r) @ p)[j] = w[j] - 0.01 * pm.sum([i], error * x[i, j])


@at((40, 36, 50), (64, 64, 64))
def log_product(m, rows, columns, terms):
    (a, p), (b, q), (i, j, k) = m.data(rows, terms), m.data(terms, columns), pm.indices(rows, columns, terms)
    term = a[i, k] + b[k, j]
    top = pm.max([k], term)
    m.output(np.log(np.exp(p) @ np.exp(q)))[i, j] = top + pm.log(pm.sum([k], pm.exp(term - top)))


@at((200, 5, 20))
def kernel_regression(m, count, width, outputs):
    (x, p), (v, q), (i, c, j, k) = (
        m.data(count, width),
        m.data(count, outputs),
        pm.indices(count, outputs, count, width),
    )
    expected = np.exp(-((p[:, None] - p) ** 2).sum(2)) @ q
    m.output(expected)[i, c] = pm.sum([j], pm.exp(-pm.sum([k], pm.square(x[i, k] - x[j, k]))) * v[j, c])


@at((70001, 1), (2000, 12))
def extremes(m, length, width):
    values = m.rng.integers(0, 50, (length, width)).astype(np.float32)
    values[[length // 2, length - 1], 1::2] = np.nan
    (x, p), (i, j) = m.given(values), pm.indices(length, width)
    m.output(p.argmax(0))[j] = pm.argmax([i], x[i, j])
    m.output(p.min(0))[j] = pm.min([i], x[i, j])
    m.output((p > 20).sum(0))[j] = pm.sum([i], x[i, j] > 20)


@at((22, 32), (19, 23))
def stencil(m, rows, columns):
    (x, p), (i, j) = m.data(rows + 2, columns + 4), pm.indices(rows, columns)
    expected = p[:-2, 1:-3] + p[2:, 1:-3] + p[1:-1, :-4] + p[1:-1, 2:-2] - 4 * p[1:-1, 1:-3]
    m.output(expected)[i, j] = (
        x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2] - 4 * x[i + 1, j + 1]
    )


@at((64, 96), (301, 275), (3, 400))
def transpose(m, rows, columns):
    (x, p), (i, j) = m.data(rows, columns), pm.indices(rows, columns)
    m.output(p.T * 2)[j, i] = x[i, j] * 2


@at((40000, 7), (500, 300))
def histogram(m, count, bins):
    (ids, p), (weights, q), (i,) = m.ids(bins, count), m.data(count), pm.indices(count)
    pm.scatter_add(m.output(np.bincount(p, q, bins)), [ids[i]], weights[i])
    pm.scatter_add(m.output(-np.bincount(p, minlength=bins)), [ids[i]], -1 + 0 * i)


@at((200, 30, 6))
def last_write(m, count, slots, width):
    (ids, p), (x, q), (i, j) = m.ids(slots - 2, count), m.data(count, width), pm.indices(count, width)
    expected = np.zeros((slots, width))
    expected[p] = q
    m.output(expected)[ids[i], j] = x[i, j]


def assert_right(results, expected):
    for name, values in expected.items():
        finite = values[np.isfinite(values)]
        tolerance = 1e-5 * max(np.abs(finite).max(initial=0), 1) * (values.dtype.kind == "f")
        np.testing.assert_allclose(
            results[name], values, rtol=tolerance and 1e-4, atol=tolerance, err_msg=name
        )
