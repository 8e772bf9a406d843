"""The 30 kernels of PolyBench/C 4.2.1 (Pouchet and Yuki), each as one graph with symbolic sizes.

Each function takes its sizes as parameters. `SIZES` has their medium and large values.
"""

import inspect

import numpy as np

import pmlang as pm

ALPHA, BETA = 1.5, 1.2
FORMULAS, SIZES = {}, {}


def kernel(medium, large):
    def register(define):
        FORMULAS[define.__name__], SIZES[define.__name__] = define, {"medium": medium, "large": large}
        return define

    return register


def graph_of(name):
    with pm.Node(name=name) as graph:
        FORMULAS[name](*map(pm.parameter, inspect.signature(FORMULAS[name]).parameters))
    return graph


def feeds(name, sizes):
    """The sizes, and then an array for each input and state. Square ones are symmetric positive definite."""
    graph, rng = graph_of(name), np.random.default_rng(0)
    given = dict(zip(inspect.signature(FORMULAS[name]).parameters, sizes))
    for node in graph.nodes.values():
        if node.op_name in ("input", "state"):
            shape = tuple(
                int(graph(size, given)) if isinstance(size, pm.Node) else size for size in node.shape
            )
            values = rng.random(shape)
            if name in ("cholesky", "lu", "ludcmp", "trisolv") and len(shape) == 2:
                values = values + values.T + len(values) * np.eye(len(values))
            is_whole, is_decaying = name in ("floyd_warshall", "nussinov"), name == "durbin"
            values = (values * (4 if name == "nussinov" else 999)).astype(np.int32) if is_whole else values
            values = values / (2 + np.arange(len(values))) ** 2 if is_decaying else values
            given[node.name] = values.astype(np.float32) if name == "deriche" else values
    return given


def inputs(**shapes):
    return [pm.input(name, shape=shape) for name, shape in shapes.items()]


def states(**shapes):
    return [pm.state(name, shape=shape) for name, shape in shapes.items()]


def zeros(*shape, dtype="float64"):
    return pm.temp(shape=shape, dtype=dtype)


@kernel((200, 220, 240), (1000, 1100, 1200))
def gemm(m, n, p):
    (c,), (a, b), (i, j, k) = states(c=(m, n)), inputs(a=(m, p), b=(p, n)), pm.indices(m, n, p)
    c[i, j] = BETA * c[i, j] + ALPHA * pm.sum([k], a[i, k] * b[k, j])


@kernel((180, 190, 210, 220), (800, 900, 1100, 1200))
def two_products(m, n, p, q):
    (d,), (a, b, c) = states(d=(m, q)), inputs(a=(m, p), b=(p, n), c=(n, q))
    d.write(BETA * d + (ALPHA * (a @ b)) @ c)


@kernel((180, 190, 200, 210, 220), (800, 900, 1000, 1100, 1200))
def three_products(m, n, p, q, r):
    a, b, c, d = inputs(a=(m, p), b=(p, n), c=(n, r), d=(r, q))
    pm.output("g").write((a @ b) @ (c @ d))


@kernel((200, 240), (1000, 1200))
def symm(m, n):
    (c,), (a, b), (i, j, k) = states(c=(m, n)), inputs(a=(m, m), b=(m, n)), pm.indices(m, n, m)
    c[i, j] = BETA * c[i, j] + ALPHA * pm.sum([k], pm.where(k <= i, a[i, k], a[k, i]) * b[k, j])


@kernel((200, 240), (1000, 1200))
def syrk(m, n):
    (c,), (a,), (i, k) = states(c=(n, n)), inputs(a=(n, m)), pm.indices(n, m)
    j = pm.index(0, i)
    c[i, j] = BETA * c[i, j] + ALPHA * pm.sum([k], a[i, k] * a[j, k])


@kernel((200, 240), (1000, 1200))
def syr2k(m, n):
    (c,), (a, b), (i, k) = states(c=(n, n)), inputs(a=(n, m), b=(n, m)), pm.indices(n, m)
    j = pm.index(0, i)
    c[i, j] = BETA * c[i, j] + ALPHA * (pm.sum([k], b[i, k] * a[j, k]) + pm.sum([k], a[i, k] * b[j, k]))


@kernel((200, 240), (1000, 1200))
def trmm(m, n):
    (b,), (a,), (i, j) = states(b=(m, n)), inputs(a=(m, m)), pm.indices(m, n)
    k = pm.index(i + 1, m - 1)
    b[i, j] = ALPHA * (b[i, j] + pm.sum([k], a[k, i] * b[k, j]))


@kernel((200, 240), (1000, 1200))
def gramschmidt(m, n):
    """Of a tall matrix, since the columns of a wide one aren't independent."""
    (a,), q, r, (i,) = (
        states(a=(n, m)),
        pm.output("q", shape=(n, m)),
        pm.output("r", shape=(m, m)),
        pm.indices(n),
    )
    with pm.loop(0, m - 1) as k:
        r[k, k] = pm.sqrt(pm.sum([i], a[i, k] * a[i, k]))
        q[i, k] = a[i, k] / r[k, k]
        j = pm.index(k + 1, m - 1)
        r[k, j] = pm.sum([i], q[i, k] * a[i, j])
        a[i, j] = a[i, j] - q[i, k] * r[k, j]


@kernel((390, 410), (1900, 2100))
def atax(m, n):
    (a, x), (i, j) = inputs(a=(m, n), x=n), pm.indices(m, n)
    pm.output("y")[j] = pm.sum([i], a[i, j] * pm.sum([j], a[i, j] * x[j]))


@kernel((390, 410), (1900, 2100))
def bicg(m, n):
    (a, p, r), (i, j) = inputs(a=(n, m), p=m, r=n), pm.indices(n, m)
    pm.output("s")[j] = pm.sum([i], r[i] * a[i, j])
    pm.output("q")[i] = pm.sum([j], a[i, j] * p[j])


@kernel((400,), (2000,))
def gemver(n):
    (a, x, w), (i, j) = states(a=(n, n), x=n, w=n), pm.indices(n, n)
    u1, v1, u2, v2, y, z = inputs(u1=n, v1=n, u2=n, v2=n, y=n, z=n)
    a[i, j] = a[i, j] + u1[i] * v1[j] + u2[i] * v2[j]
    x[i] = x[i] + BETA * pm.sum([j], a[j, i] * y[j]) + z[i]
    w[i] = w[i] + ALPHA * pm.sum([j], a[i, j] * x[j])


@kernel((400,), (2000,))
def mvt(n):
    (x1, x2), (a, y1, y2), (i, j) = states(x1=n, x2=n), inputs(a=(n, n), y1=n, y2=n), pm.indices(n, n)
    x1[i] = x1[i] + pm.sum([j], a[i, j] * y1[j])
    x2[i] = x2[i] + pm.sum([j], a[j, i] * y2[j])


@kernel((250,), (1300,))
def gesummv(n):
    (a, b, x), (i, j) = inputs(a=(n, n), b=(n, n), x=n), pm.indices(n, n)
    pm.output("y")[i] = ALPHA * pm.sum([j], a[i, j] * x[j]) + BETA * pm.sum([j], b[i, j] * x[j])


@kernel((50, 40, 60), (150, 140, 160))
def doitgen(depth, m, n):
    (a,), (c,), (r, q, p, s) = states(a=(depth, m, n)), inputs(c=(n, n)), pm.indices(depth, m, n, n)
    a[r, q, p] = pm.sum([s], a[r, q, s] * c[s, p])


def _products_of_columns(columns, name, m, n, scale):
    result, (i, k) = pm.output(name, shape=(m, m)), pm.indices(m, n)
    j = pm.index(i, m - 1)
    result[i, j] = pm.sum([k], columns[k, i] * columns[k, j]) * scale
    result[j, i] = result[i, j]


@kernel((240, 260), (1200, 1400))
def covariance(m, n):
    (data,), centred, (k, j) = inputs(data=(n, m)), zeros(n, m), pm.indices(n, m)
    centred[k, j] = data[k, j] - pm.sum([k], data[k, j]) / n
    _products_of_columns(centred, "covariance", m, n, 1 / (n - 1))


@kernel((240, 260), (1200, 1400))
def correlation(m, n):
    (data,), scaled, (k, j) = inputs(data=(n, m)), zeros(n, m), pm.indices(n, m)
    centred = data[k, j] - pm.sum([k], data[k, j]) / n
    deviation = pm.sqrt(pm.sum([k], pm.square(centred)) / n)
    scaled[k, j] = centred / pm.where(deviation <= 0.1, 1, deviation)
    _products_of_columns(scaled, "correlation", m, n, 1 / n)


@kernel((400,), (2000,))
def cholesky(n):
    (a,) = states(a=(n, n))
    with pm.loop(0, n - 1) as j:
        i, k = pm.index(j + 1, n - 1), pm.index(0, j - 1)
        a[j, j] = pm.sqrt(a[j, j] - pm.sum([k], a[j, k] * a[j, k]))
        a[i, j] = (a[i, j] - pm.sum([k], a[i, k] * a[j, k])) / a[j, j]


@kernel((400,), (2000,))
def lu(n):
    (a,) = states(a=(n, n))
    with pm.loop(0, n - 2) as k:
        i, j = pm.index(k + 1, n - 1), pm.index(k + 1, n - 1)
        a[i, k] = a[i, k] / a[k, k]
        a[i, j] = a[i, j] - a[i, k] * a[k, j]
    return a


@kernel((400,), (2000,))
def ludcmp(n):
    a, (b,), x, y = lu(n), inputs(b=n), pm.output("x", shape=n), zeros(n)
    with pm.loop(0, n - 1) as i:
        j = pm.index(0, i - 1)
        y[i] = b[i] - pm.sum([j], a[i, j] * y[j])
    with pm.loop(n - 1, 0, stride=-1) as i:
        j = pm.index(i + 1, n - 1)
        x[i] = (y[i] - pm.sum([j], a[i, j] * x[j])) / a[i, i]


@kernel((400,), (2000,))
def trisolv(n):
    (a, b), x = inputs(a=(n, n), b=n), pm.output("x", shape=n)
    with pm.loop(0, n - 1) as i:
        j = pm.index(0, i - 1)
        x[i] = (b[i] - pm.sum([j], a[i, j] * x[j])) / a[i, i]


@kernel((400,), (2000,))
def durbin(n):
    (r,), y, alpha, beta = inputs(r=n), pm.output("y", shape=n), zeros(1), zeros(1)
    y[0] = alpha[0] = -r[0]
    beta[0] = 1
    with pm.loop(1, n - 1) as k:
        i = pm.index(0, k - 1)
        beta[0] = (1 - alpha[0] * alpha[0]) * beta[0]
        alpha[0] = -(r[k] + pm.sum([i], r[k - i - 1] * y[i])) / beta[0]
        y[i] = y[i] + alpha[0] * y[k - i - 1]
        y[k] = alpha[0]


# Deriche's coefficients for a smoothing of 0.25: forwards, backwards, and of the two last results.
_DECAY = float(np.exp(-0.25))
_GAIN = (1 - _DECAY) ** 2 / (1 + 0.5 * _DECAY - _DECAY**-2)
DERICHE = (
    (_GAIN, -0.75 * _GAIN * _DECAY),
    (1.25 * _GAIN * _DECAY, -_GAIN * _DECAY**2),
    (2**-0.25, -(_DECAY**2)),
)


@kernel((720, 480), (4096, 2160))
def deriche(w, h):
    def smoothed(image, length, count, at):
        (line,), passes = pm.indices(count), [zeros(w, h, dtype="float32") for _ in range(2)]
        for result, (first, last, step), taps in zip(
            passes, [(0, length - 1, 1), (length - 1, 0, -1)], DERICHE
        ):
            with pm.loop(first, last, stride=step) as t:

                def earlier(array, lag, t=t, step=step):
                    place = t - lag * step
                    return pm.where((place >= 0) & (place < length), array[at(line, place)], 0)

                terms = [tap * earlier(image, lag) for lag, tap in enumerate(taps, step < 0)]
                terms += [tap * earlier(result, lag) for lag, tap in enumerate(DERICHE[2], 1)]
                result[at(line, t)] = terms[0] + terms[1] + terms[2] + terms[3]
        total = zeros(w, h, dtype="float32")
        total.write(passes[0] + passes[1])
        return total

    along_rows = smoothed(*inputs(image=(w, h)), h, w, lambda line, t: (line, t))
    pm.output("result").write(smoothed(along_rows, w, h, lambda line, t: (t, line)))


@kernel((500,), (2800,))
def floyd_warshall(n):
    (path,), (i, j) = states(path=(n, n)), pm.indices(n, n)
    with pm.loop(0, n - 1) as k:
        path[i, j] = pm.minimum(path[i, j], path[i, k] + path[k, j])


@kernel((500,), (2500,))
def nussinov(n):
    (bases,), table = inputs(bases=n), pm.output("table", shape=(n, n), dtype="int32")
    with pm.loop(n - 1, 0, stride=-1) as i, pm.loop(i + 1, n - 1) as j:
        k = pm.index(i, j - 1)
        paired = table[i + 1, j - 1] + pm.where((i < j - 1) & (bases[i] + bases[j] == 3), 1, 0)
        table[i, j] = pm.maximum(paired, pm.max([k], table[i, k] + table[k + 1, j]))


@kernel((200, 100), (1000, 500))
def adi(n, steps):
    (u,), v, p, q, i = states(u=(n, n)), zeros(n, n), zeros(n, n), zeros(n, n), pm.index(1, n - 2)

    def sweep(source, result, at, own, other):
        """A tridiagonal system along each line."""
        result[at(i, 0)] = result[at(i, n - 1)] = q[i, 0] = 1
        with pm.loop(1, n - 2) as j:
            right = other / 2 * (source[at(i - 1, j)] + source[at(i + 1, j)]) + (1 - other) * source[at(i, j)]
            pivot = 1 + own - own / 2 * p[i, j - 1]
            p[i, j] = own / 2 / pivot
            q[i, j] = (right + own / 2 * q[i, j - 1]) / pivot
        with pm.loop(n - 2, 1, stride=-1) as j:
            result[at(i, j)] = p[i, j] * result[at(i, j + 1)] + q[i, j]

    with pm.loop(1, steps):
        sweep(u, v, lambda line, j: (j, line), 2 * n * n / steps, n * n / steps)
        sweep(v, u, lambda line, j: (line, j), n * n / steps, 2 * n * n / steps)


@kernel((200, 240, 100), (1000, 1200, 500))
def fdtd_2d(m, n, steps):
    (ex, ey, hz), (source,), (i, j) = (
        states(ex=(m, n), ey=(m, n), hz=(m, n)),
        inputs(source=steps),
        pm.indices(m, n),
    )
    row, column, (r, c) = pm.index(1, m - 1), pm.index(1, n - 1), pm.indices(m - 1, n - 1)
    with pm.loop(0, steps - 1) as t:
        ey[0, j] = source[t]
        ey[row, j] = ey[row, j] - 0.5 * (hz[row, j] - hz[row - 1, j])
        ex[i, column] = ex[i, column] - 0.5 * (hz[i, column] - hz[i, column - 1])
        hz[r, c] = hz[r, c] - 0.7 * (ex[r, c + 1] - ex[r, c] + ey[r + 1, c] - ey[r, c])


@kernel((40, 100), (120, 500))
def heat_3d(n, steps):
    (a, b), (i, j, k) = states(a=(n, n, n), b=(n, n, n)), (pm.index(1, n - 2) for _ in range(3))
    with pm.loop(1, steps):
        for old, new in [(a, b), (b, a)]:
            pairs = [
                old[i + x, j + y, k + z] + old[i - x, j - y, k - z]
                for x, y, z in np.eye(3, dtype=int).tolist()
            ]
            new[i, j, k] = 0.125 * (pairs[0] + pairs[1] + pairs[2]) + 0.25 * old[i, j, k]


@kernel((400, 100), (2000, 500))
def jacobi_1d(n, steps):
    (a, b), i = states(a=n, b=n), pm.index(1, n - 2)
    with pm.loop(1, steps):
        for old, new in [(a, b), (b, a)]:
            new[i] = 0.33333 * (old[i - 1] + old[i] + old[i + 1])


@kernel((250, 100), (1300, 500))
def jacobi_2d(n, steps):
    (a, b), i, j = states(a=(n, n), b=(n, n)), pm.index(1, n - 2), pm.index(1, n - 2)
    with pm.loop(1, steps):
        for old, new in [(a, b), (b, a)]:
            new[i, j] = 0.2 * (old[i, j] + old[i, j - 1] + old[i, j + 1] + old[i + 1, j] + old[i - 1, j])


@kernel((400, 100), (2000, 500))
def seidel_2d(n, steps):
    (a,) = states(a=(n, n))
    with pm.loop(1, steps), pm.loop(1, n - 2) as i, pm.loop(1, n - 2) as j:
        around = [a[i + down, j + across] for down in (-1, 0, 1) for across in (-1, 0, 1)]
        a[i, j] = sum(around[1:], around[0]) / 9
