"""PolyBench's kernels in Numba, with fast-math, good loop orders, and threads wherever they are valid.

Each takes the feeds in order, may change them, and returns its graph's results by name.
"""

import numba
import numpy as np
from numba import prange

from benchmarks.polybench_formulas import ALPHA, BETA, DERICHE

threaded = numba.njit(parallel=True, fastmath=True, error_model="numpy")
serial = numba.njit(fastmath=True, error_model="numpy")


@serial
def _dot(a, b):
    total = 0.0
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@serial
def _add(row, factor, other):
    for j in range(len(row)):
        row[j] += factor * other[j]


@threaded
def _accumulate(c, keep, scale, a, b):
    for i in prange(len(c)):
        c[i] *= keep
        for k in range(len(b)):
            _add(c[i], scale * a[i, k], b[k])
    return c


def _product(a, b):
    return _accumulate(np.zeros((len(a), b.shape[1])), 0.0, 1.0, a, b)


@threaded
def _times(a, x):
    y = np.empty(len(a))
    for i in prange(len(a)):
        y[i] = _dot(a[i], x)
    return y


@threaded
def _transposed_times(a, x, twice=False):
    """With `twice`, x is first multiplied by the matrix, in the same pass."""
    shares = np.zeros((16, a.shape[1]))
    for share in prange(16):
        for i in range(share * len(a) // 16, (share + 1) * len(a) // 16):
            _add(shares[share], _dot(a[i], x) if twice else x[i], a[i])
    return shares.sum(0)


@threaded
def _lower_products(c, keep, scale, a, b):
    """Long and short rows alternate, so that the threads' shares are even."""
    for turn in prange(len(c)):
        i = np.int64(turn) // 2 if turn % 2 else len(c) - 1 - np.int64(turn) // 2
        for j in range(i + 1):
            c[i, j] = keep * c[i, j] + scale * _dot(a[i], b[j])
    return c


def _gram(columns, scale):
    rows = np.ascontiguousarray(columns.T)
    lower = _lower_products(np.zeros((len(rows), len(rows))), 0.0, scale, rows, rows)
    return lower + np.tril(lower, -1).T


def _correlation(m, n, data):
    deviation = data.std(0)
    return {"correlation": _gram((data - data.mean(0)) / np.where(deviation <= 0.1, 1, deviation), 1 / n)}


def _gemver(n, a, x, w, u1, v1, u2, v2, y, z):
    _accumulate(a, 1.0, 1.0, np.stack([u1, u2], 1), np.stack([v1, v2]))
    x += BETA * _transposed_times(a, y) + z
    return {"a": a, "x": x, "w": w + ALPHA * _times(a, x)}


@threaded
def _trmm(a, b):
    result = b.copy()
    for turn in prange(len(b)):
        i = np.int64(turn) // 2 if turn % 2 else len(b) - 1 - np.int64(turn) // 2
        for k in range(i + 1, len(b)):
            _add(result[i], a[k, i], b[k])
        result[i] *= ALPHA
    return result


@threaded
def _gramschmidt(a):
    columns = np.ascontiguousarray(a.T)
    q, r = np.zeros_like(columns), np.zeros((len(columns), len(columns)))
    for k in range(len(columns)):
        r[k, k] = np.sqrt(_dot(columns[k], columns[k]))
        _add(q[k], 1 / r[k, k], columns[k])
        for j in prange(k + 1, len(columns)):
            r[k, j] = _dot(q[k], columns[j])
            _add(columns[j], -r[k, j], q[k])
    return columns.T, q.T, r


@threaded
def _cholesky(a):
    for j in range(len(a)):
        a[j, j] = np.sqrt(a[j, j] - _dot(a[j, :j], a[j, :j]))
        for i in prange(j + 1, len(a)):
            a[i, j] = (a[i, j] - _dot(a[i, :j], a[j, :j])) / a[j, j]
    return a


@threaded
def _lu(a):
    for k in range(len(a) - 1):
        for i in prange(k + 1, len(a)):
            a[i, k] /= a[k, k]
            _add(a[i, k + 1 :], -a[i, k], a[k, k + 1 :])
    return a


@serial
def _forwards(a, b, has_diagonal):
    x = np.zeros(len(b))
    for i in range(len(b)):
        x[i] = (b[i] - _dot(a[i, :i], x[:i])) / (a[i, i] if has_diagonal else 1.0)
    return x


@serial
def _backwards(a, y):
    x = np.zeros(len(y))
    for i in range(len(y) - 1, -1, -1):
        x[i] = (y[i] - _dot(a[i, i + 1 :], x[i + 1 :])) / a[i, i]
    return x


@serial
def _durbin(r):
    y, z, alpha, beta = np.zeros(len(r)), np.zeros(len(r)), -r[0], 1.0
    y[0] = alpha
    for k in range(1, len(r)):
        beta *= 1 - alpha * alpha
        alpha = -(r[k] + _dot(r[:k][::-1], y[:k])) / beta
        backwards = y[:k][::-1]
        for i in range(k):
            z[i] = y[i] + alpha * backwards[i]
        for i in range(k):
            y[i] = z[i]
        y[k] = alpha
    return y


@threaded
def _smoothed_rows(image):
    ((a1, a2), (a3, a4), (b1, b2)), result = DERICHE, np.empty_like(image)
    for i in prange(len(image)):
        x1 = x2 = y1 = y2 = 0.0
        for j in range(image.shape[1]):
            y1, y2, x1 = a1 * image[i, j] + a2 * x1 + b1 * y1 + b2 * y2, y1, image[i, j]
            result[i, j] = y1
        x1 = y1 = y2 = 0.0
        for j in range(image.shape[1] - 1, -1, -1):
            y1, y2, x1, x2 = a3 * x1 + a4 * x2 + b1 * y1 + b2 * y2, y1, image[i, j], x1
            result[i, j] += y1
    return result


@threaded
def _smoothed_columns(image):
    ((a1, a2), (a3, a4), (b1, b2)), result = DERICHE, np.empty_like(image)
    for share in prange(8):
        first, stop = share * image.shape[1] // 8, (share + 1) * image.shape[1] // 8
        x1, x2, y1, y2 = np.zeros((4, stop - first), np.float32)
        for i in range(len(image)):
            row, out = image[i, first:stop], result[i, first:stop]
            for j in range(len(row)):
                y1[j], y2[j], x1[j] = a1 * row[j] + a2 * x1[j] + b1 * y1[j] + b2 * y2[j], y1[j], row[j]
                out[j] = y1[j]
        x1[:] = y1[:] = y2[:] = 0
        for i in range(len(image) - 1, -1, -1):
            row, out = image[i, first:stop], result[i, first:stop]
            for j in range(len(row)):
                y1[j], y2[j] = a3 * x1[j] + a4 * x2[j] + b1 * y1[j] + b2 * y2[j], y1[j]
                x1[j], x2[j] = row[j], x1[j]
                out[j] += y1[j]
    return result


@threaded
def _floyd_warshall(path):
    for k in range(len(path)):
        through = path[k].copy()
        for i in prange(len(path)):
            row, first = path[i], path[i, k]
            for j in range(len(row)):
                row[j] = min(row[j], np.int32(first + through[j]))
    return path


@serial
def _nussinov(bases):
    """The transpose is kept too, so that both operands of the inner loop are contiguous."""
    n = len(bases)
    table, turned = np.zeros((n, n), np.int32), np.zeros((n, n), np.int32)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            best = np.int32(table[i + 1, j - 1] + (i < j - 1 and bases[i] + bases[j] == 3))
            left, below = table[i, i:j], turned[j, i + 1 : j + 1]
            for k in range(len(left)):
                best = max(best, np.int32(left[k] + below[k]))
            table[i, j] = turned[j, i] = best
    return table


@threaded
def _sweep(source, result, own, other):
    n = len(source)
    for i in prange(1, n - 1):
        p, q = np.zeros(n), np.ones(n)
        result[i, 0] = result[i, n - 1] = 1
        for j in range(1, n - 1):
            right = other / 2 * (source[i - 1, j] + source[i + 1, j]) + (1 - other) * source[i, j]
            pivot = 1 + own - own / 2 * p[j - 1]
            p[j], q[j] = own / 2 / pivot, (right + own / 2 * q[j - 1]) / pivot
        for j in range(n - 2, 0, -1):
            result[i, j] = p[j] * result[i, j + 1] + q[j]


def _adi(n, steps, u):
    v = np.zeros_like(u)
    for _ in range(steps):
        _sweep(u.T, v.T, 2 * n * n / steps, n * n / steps)
        _sweep(v, u, n * n / steps, 2 * n * n / steps)
    return {"u": u}


@threaded
def _fdtd(ex, ey, hz, source):
    m, n = hz.shape
    for t in range(len(source)):
        ey[0] = source[t]
        for i in prange(m):
            for j in range(n if i else 0):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
            for j in range(n - 1):
                ex[i, j + 1] -= 0.5 * (hz[i, j + 1] - hz[i, j])
        for i in prange(m - 1):
            for j in range(n - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])
    return ex, ey, hz


@threaded
def _heat_step(old, new):
    for i in prange(len(old) - 2):
        for j in range(len(old) - 2):
            for k in range(len(old) - 2):
                around = old[i, j + 1, k + 1] + old[i + 2, j + 1, k + 1] + old[i + 1, j, k + 1]
                around += old[i + 1, j + 2, k + 1] + old[i + 1, j + 1, k] + old[i + 1, j + 1, k + 2]
                new[i + 1, j + 1, k + 1] = 0.125 * around + 0.25 * old[i + 1, j + 1, k + 1]


@serial
def _line_step(old, new):
    for i in range(len(old) - 2):
        new[i + 1] = 0.33333 * (old[i] + old[i + 1] + old[i + 2])


@threaded
def _plane_step(old, new):
    for i in prange(len(old) - 2):
        for j in range(len(old) - 2):
            around = old[i + 1, j] + old[i + 1, j + 2] + old[i + 2, j + 1] + old[i, j + 1]
            new[i + 1, j + 1] = 0.2 * (old[i + 1, j + 1] + around)


def _alternating(step):
    @serial
    def run(steps, a, b):
        for _ in range(steps):
            step(a, b)
            step(b, a)
        return a, b

    return lambda n, steps, a, b: dict(zip("ab", run(steps, a, b)))


@serial
def _seidel(steps, a):
    for _ in range(steps):
        for i in range(len(a) - 2):
            for j in range(len(a) - 2):
                above, below = (
                    a[i, j] + a[i, j + 1] + a[i, j + 2],
                    a[i + 2, j] + a[i + 2, j + 1] + a[i + 2, j + 2],
                )
                a[i + 1, j + 1] = (above + below + a[i + 1, j + 1] + a[i + 1, j + 2] + a[i + 1, j]) / 9
    return a


PEERS = {
    "gemm": lambda m, n, p, c, a, b: {"c": _accumulate(c, BETA, ALPHA, a, b)},
    "two_products": lambda m, n, p, q, d, a, b, c: {"d": _accumulate(d, BETA, ALPHA, _product(a, b), c)},
    "three_products": lambda m, n, p, q, r, a, b, c, d: {"g": _product(_product(a, b), _product(c, d))},
    "symm": lambda m, n, c, a, b: {"c": _accumulate(c, BETA, ALPHA, np.tril(a) + np.tril(a, -1).T, b)},
    "syrk": lambda m, n, c, a: {"c": _lower_products(c, BETA, ALPHA, a, a)},
    "syr2k": lambda m, n, c, a, b: {
        "c": _lower_products(_lower_products(c, BETA, ALPHA, b, a), 1.0, ALPHA, a, b)
    },
    "trmm": lambda m, n, b, a: {"b": _trmm(a, b)},
    "gramschmidt": lambda m, n, a: dict(zip("aqr", _gramschmidt(a))),
    "atax": lambda m, n, a, x: {"y": _transposed_times(a, x, True)},
    "bicg": lambda m, n, a, p, r: {"s": _transposed_times(a, r), "q": _times(a, p)},
    "gemver": _gemver,
    "mvt": lambda n, x1, x2, a, y1, y2: {"x1": x1 + _times(a, y1), "x2": x2 + _transposed_times(a, y2)},
    "gesummv": lambda n, a, b, x: {"y": ALPHA * _times(a, x) + BETA * _times(b, x)},
    "doitgen": lambda r, m, n, a, c: {"a": _product(a.reshape(-1, n), c).reshape(a.shape)},
    "covariance": lambda m, n, data: {"covariance": _gram(data - data.mean(0), 1 / (n - 1))},
    "correlation": _correlation,
    "cholesky": lambda n, a: {"a": _cholesky(a)},
    "lu": lambda n, a: {"a": _lu(a)},
    "ludcmp": lambda n, a, b: {"a": _lu(a), "x": _backwards(a, _forwards(a, b, False))},
    "trisolv": lambda n, a, b: {"x": _forwards(a, b, True)},
    "durbin": lambda n, r: {"y": _durbin(r)},
    "deriche": lambda w, h, image: {"result": _smoothed_columns(_smoothed_rows(image))},
    "floyd_warshall": lambda n, path: {"path": _floyd_warshall(path)},
    "nussinov": lambda n, bases: {"table": _nussinov(bases)},
    "adi": _adi,
    "fdtd_2d": lambda m, n, steps, *arrays: dict(zip(("ex", "ey", "hz"), _fdtd(*arrays))),
    "heat_3d": _alternating(_heat_step),
    "jacobi_1d": _alternating(_line_step),
    "jacobi_2d": _alternating(_plane_step),
    "seidel_2d": lambda n, steps, a: {"a": _seidel(steps, a)},
}
