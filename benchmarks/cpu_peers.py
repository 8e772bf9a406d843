"""The twelve kernels as a careful user would write them in NumPy, in JAX, and in threaded fast-math Numba."""

import jax
import jax.numpy as jnp
import numba
import numpy as np
from numba import prange

F = np.float32
NUMBA = {}
BINS = 1021  # of the histogram, which JAX must know ahead


def _by_rows(function, rows, step):
    """In blocks, so that broadcast temporaries stay in cache."""
    return np.concatenate([function(rows[start : start + step]) for start in range(0, len(rows), step)])


def _softmax(x):
    raised = x - x.max(-1, keepdims=True)
    np.exp(raised, out=raised)
    raised /= raised.sum(-1, keepdims=True)
    return raised


def _pulls(block, x, mass):
    gaps = x.T[:, None] - block.T[..., None]
    squares = np.square(gaps).sum(0) + F(0.01)
    return (gaps * (mass / (squares * np.sqrt(squares)))).sum(2).T


def _gaussians(block, source, w):
    return np.exp(2 * block @ source.T - np.square(block).sum(1)[:, None] - np.square(source).sum(1)) @ w


def _filtered(x, w):
    side = x.shape[1] - w.shape[1] + 1
    taps = list(np.ndindex(w.shape[1:]))
    return np.stack([sum(a[r : r + side, s : s + side] * b[r, s] for r, s in taps) for a, b in zip(x, w)])


NUMPY = {
    "logistic_step": lambda x, w, label: w - F(0.1) * (0.5 + 0.5 * np.tanh(x @ w / 2) - label) @ x,
    "nearest_centre": lambda x, c: _by_rows(
        lambda a: (np.square(c).sum(1) - a @ (2 * c.T)).argmin(1), x, 4096
    ),
    "n_body": lambda x, mass: _by_rows(lambda block: _pulls(block, np.asfortranarray(x), mass), x, 8),
    "min_plus": lambda a, b: _by_rows(lambda rows: (rows[:, :, None] + b).min(1), a, 1),
    "stencil": lambda x: x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1],
    "gaussian_sum": lambda x, source, w: _by_rows(lambda block: _gaussians(block, source, w), x, 64),
    "softmax": _softmax,
    "attention": lambda q, k, v: _softmax(q * F(q.shape[2] ** -0.5) @ k.mT) @ v,
    "manhattan_distances": lambda a, b: _by_rows(lambda rows: np.abs(rows[:, None] - b).sum(2), a, 1),
    "histogram": lambda ids, weight: np.bincount(ids, weight).astype(F),
    "embedding_bag": lambda table, ids: _by_rows(lambda bags: table[bags].sum(1), ids, 16),
    "depthwise_filter": _filtered,
}


def _jax_pulls(x, mass):
    gaps = x[None] - x[:, None]
    return (gaps * (mass * jax.lax.rsqrt(jnp.square(gaps).sum(2) + 0.01) ** 3)[..., None]).sum(1)


def _jax_filtered(x, w):
    side = x.shape[1] - w.shape[1] + 1
    return sum(x[:, r : r + side, s : s + side] * w[:, r, s, None, None] for r, s in np.ndindex(w.shape[1:]))


JAX = {
    "logistic_step": lambda x, w, label: w - 0.1 * (jax.nn.sigmoid(x @ w) - label) @ x,
    "nearest_centre": lambda x, c: (jnp.square(c).sum(1) - x @ (2 * c.T)).argmin(1),
    "n_body": _jax_pulls,
    "min_plus": lambda a, b: (a[:, :, None] + b).min(1),
    "stencil": NUMPY["stencil"],
    "gaussian_sum": lambda x, source, w: jnp.exp(-jnp.square(x[:, None] - source).sum(2)) @ w,
    "softmax": jax.nn.softmax,
    "attention": lambda q, k, v: jax.nn.softmax(q @ k.mT * q.shape[2] ** -0.5) @ v,
    "manhattan_distances": lambda a, b: jnp.abs(a[:, None] - b).sum(2),
    "histogram": lambda ids, weight: jnp.zeros(BINS).at[ids].add(weight),
    "embedding_bag": lambda table, ids: table[ids].sum(1),
    "depthwise_filter": _jax_filtered,
}


def compiled(function):
    NUMBA[function.__name__] = numba.njit(parallel=True, fastmath=True, error_model="numpy")(function)


@compiled
def logistic_step(x, w, label):
    shares = np.zeros((64, len(w)), F)
    for share in prange(64):
        for i in range(share * len(x) // 64, (share + 1) * len(x) // 64):
            score = F(0)
            for j in range(len(w)):
                score += x[i, j] * w[j]
            error = F(1) / (F(1) + np.exp(-score)) - label[i]
            for j in range(len(w)):
                shares[share, j] += error * x[i, j]
    return w - F(0.1) * shares.sum(0)


@compiled
def nearest_centre(x, centre):
    y = np.empty(len(x), np.int64)
    for i in prange(len(x)):
        best = F(1e30)
        for c in range(len(centre)):
            total = F(0)
            for k in range(x.shape[1]):
                total += (x[i, k] - centre[c, k]) ** 2
            if total < best:
                best, y[i] = total, c
    return y


@compiled
def n_body(x, mass):
    y, t = np.empty_like(x), np.ascontiguousarray(x.T)
    for i in prange(len(x)):
        a = b = c = F(0)
        for j in range(len(x)):
            u, v, w = t[0, j] - t[0, i], t[1, j] - t[1, i], t[2, j] - t[2, i]
            square = u * u + v * v + w * w + F(0.01)
            strength = mass[j] / (square * np.sqrt(square))
            a += u * strength
            b += v * strength
            c += w * strength
        y[i, 0], y[i, 1], y[i, 2] = a, b, c
    return y


@compiled
def min_plus(a, b):
    y = np.full((len(a), b.shape[1]), F(1e30))
    for i in prange(len(a)):
        for k in range(len(b)):
            step = a[i, k]
            for j in range(b.shape[1]):
                y[i, j] = min(y[i, j], step + b[k, j])
    return y


@compiled
def stencil(x):
    y = np.empty((len(x) - 2, len(x) - 2), F)
    for i in prange(len(y)):
        for j in range(len(y)):
            y[i, j] = x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2] - F(4) * x[i + 1, j + 1]
    return y


@compiled
def gaussian_sum(x, source, w):
    y, t = np.empty(len(x), F), np.ascontiguousarray(source.T)
    for i in prange(len(x)):
        total = F(0)
        for j in range(len(w)):
            square = (x[i, 0] - t[0, j]) ** 2 + (x[i, 1] - t[1, j]) ** 2 + (x[i, 2] - t[2, j]) ** 2
            total += np.exp(-square) * w[j]
        y[i] = total
    return y


@numba.njit(fastmath=True, error_model="numpy")
def _softmax_row(x, y):
    top, total = x.max(), F(0)
    for j in range(len(x)):
        y[j] = np.exp(x[j] - top)
        total += y[j]
    for j in range(len(x)):
        y[j] /= total


@compiled
def softmax(x):
    y = np.empty_like(x)
    for i in prange(len(x)):
        _softmax_row(x[i], y[i])
    return y


@compiled
def attention(q, k, v):
    y = np.empty_like(v)
    for h in prange(len(q)):
        scores = np.dot(q[h] * F(q.shape[2] ** -0.5), k[h].T)
        for row in scores:
            _softmax_row(row, row)
        y[h] = np.dot(scores, v[h])
    return y


@compiled
def manhattan_distances(a, b):
    y, t = np.zeros((len(a), len(b)), F), np.ascontiguousarray(b.T)
    for i in prange(len(a)):
        for k in range(a.shape[1]):
            own = a[i, k]
            for j in range(len(b)):
                y[i, j] += abs(own - t[k, j])
    return y


@compiled
def histogram(ids, weight):
    shares = np.zeros((16, ids[:100_000].max() + 1), F)
    for share in prange(16):
        for i in range(share * len(ids) // 16, (share + 1) * len(ids) // 16):
            shares[share, ids[i]] += weight[i]
    return shares.sum(0)


@compiled
def embedding_bag(table, ids):
    y = np.zeros((len(ids), table.shape[1]), F)
    for b in prange(len(ids)):
        for word in ids[b]:
            for j in range(table.shape[1]):
                y[b, j] += table[word, j]
    return y


@compiled
def depthwise_filter(x, w):
    side = x.shape[1] - w.shape[1] + 1
    y = np.zeros((len(x), side, side), F)
    for c in prange(len(x)):
        for i in range(side):
            for r in range(w.shape[1]):
                for s in range(w.shape[2]):
                    row, weight = x[c, i + r, s:], w[c, r, s]
                    for j in range(side):
                        y[c, i, j] += row[j] * weight
    return y
