"""Algorithms from beyond deep learning: classical learners, signals, networks, control and finance.

One that iterates takes a step on its state at each call. Signals lie along an array's last axis. A network
is a square matrix, whose entry [i, j] is the edge from i to j.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.functions import cast_like, widened
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.template import give_shape
from pmlang.ops.defining import (
    Operand,
    assign,
    at_least,
    axis_sizes,
    dims_of,
    extents_of,
    known_size,
    require_rank,
    result_indices,
    template,
)
from pmlang.ops.symbolic import is_number, least


def _regression_step(
    error: Callable[[Operand], Operand], x: Operand, w: Operand, mu: Operand, m: Size
) -> None:
    i = pm.index(0, (m - 1).set_name("m-1") if isinstance(m, pm.Node) else m - 1, name="i")
    h = pm.sum([i], x[i] * w[i], name="h")
    gradient = (error(h) * x[i]).set_name("d*x")
    w[i] = w[i] - mu * gradient[i]


@template
def linear_regressor_train(x: Operand, w: Operand, y: Operand, mu: Operand, m: Size) -> None:
    """One step of least squares on the state `w`, from a sample of `m` features."""
    _regression_step(lambda h: (h - y).set_name("h-y"), x, w, mu, m)


@template
def logistic_regressor_train(x: Operand, w: Operand, y: Operand, mu: Operand, m: Size) -> None:
    """One step of logistic regression on the state `w`."""
    _regression_step(lambda h: (pm.sigmoid(h) - y).set_name("h-y"), x, w, mu, m)


@template
def svm_classifier_train(x: Operand, w: Operand, y: Operand, mu: Operand, m: Size) -> None:
    """One step on the state `w`, with the error -y * (y * w.x > 1)."""
    _regression_step(lambda h: (0 - y) * (y * h > 1), x, w, mu, m)


@template
def recommender_train(
    x1: Operand,
    x2: Operand,
    r1: Operand,
    y1: Operand,
    r2: Operand,
    y2: Operand,
    w1: Operand,
    w2: Operand,
    mu: Operand,
) -> None:
    """One step of matrix factorisation on the states `w1` and `w2`.

    `y1` has the ratings of the rows of `w1` against the factor `x2`, and `r1` is 1 where there is a rating.
    """
    for w, x, r, y in ((w1, x2, r1, y1), (w2, x1, r2, y2)):
        sizes = axis_sizes((w, "rows factors"), (x, "factors"), (r, "rows"), (y, "rows"))
        i, f = pm.indices(*sizes, names="if")
        error = pm.sum([f], w[i, f] * x[f]) * r[i] - y[i]
        w[i, f] = w[i, f] - mu * (error[i] * x[f])


@template
def backprop_train(x: Operand, y: Operand, w1: Operand, w2: Operand, mu: Operand) -> None:
    """One step on the weights of two sigmoid layers, down the gradient of half the squared error."""
    sizes = axis_sizes((x, "inputs"), (w1, "hidden inputs"), (w2, "outputs hidden"), (y, "outputs"))
    i, h, o = pm.indices(*sizes, names="iho")
    hidden = pm.sigmoid(pm.sum([i], w1[h, i] * x[i]))
    guess = pm.sigmoid(pm.sum([h], w2[o, h] * hidden[h]))
    late = (guess[o] - y[o]) * (guess[o] * (1 - guess[o]))
    early = pm.sum([o], w2[o, h] * late[o]) * (hidden[h] * (1 - hidden[h]))
    w1[h, i] = w1[h, i] - mu * (early[h] * x[i])
    w2[o, h] = w2[o, h] - mu * (late[o] * hidden[h])


@template
def kmeans_step(points: Operand, centres: Operand, labels: Operand) -> None:
    """Lloyd's step: label each point with its nearest centre, and move each centre to the mean of its points.

    A centre that has none stays where it is.
    """
    count, features, clusters = axis_sizes((points, "points features"), (centres, "clusters features"))
    (n,), (k, d) = result_indices(labels, [count], "n"), pm.indices(clusters, features, names="kd")
    labels[n] = pm.argmin([k], pm.sum([d], pm.square(widened(points[n, d]) - centres[k, d])))
    is_member = pm.equal(labels[n], k)
    size = pm.sum([n], pm.where(is_member, 1.0, 0.0))
    total = pm.sum([n], pm.where(is_member, widened(points[n, d]), 0))
    centres[k, d] = pm.where(size[k] > 0, cast_like(total[k, d] / size[k], points), centres[k, d])


Complex = tuple[Operand, Operand]


def _signal_indices(x: Operand, out: Operand) -> tuple[tuple[pm.index, ...], pm.index]:
    *batch, time = result_indices(out, require_rank(x, 1, None, "(..., samples)"))
    return tuple(batch), time


@template
def fir_filter(x: Operand, taps: Operand, out: Operand) -> None:
    """out[t] = sum over k of taps[k] * x[t - k], with zeros before the signal starts."""
    (b, t), (k,) = _signal_indices(x, out), pm.indices(*axis_sizes((taps, "taps")), names="k")
    out[b, t] = pm.sum([k], pm.where(t >= k, x[b, t - k], 0) * taps[k])


def _radices(length: Size) -> Iterator[Size]:
    """Factors of the length, one for each stage."""
    rest = at_least(length, 1, "the number of samples")
    if isinstance(rest, pm.Node):  # the number of stages can't depend on it, so some may be of radix 1
        for _ in range(5):
            with unlisted():
                radix = least(rest & -rest, 8)
                rest = rest // radix
            yield radix
        yield rest
    while not isinstance(rest, pm.Node) and rest > 1:
        radix = next((factor for factor in range(2, math.isqrt(rest) + 1) if rest % factor == 0), rest)
        rest //= radix
        yield radix


def _turned(z: Complex, angle: Operand) -> Complex:
    cos, sin = pm.cos(angle), pm.sin(angle)
    return z[0] * cos - z[1] * sin, z[0] * sin + z[1] * cos


def _stored(at: tuple[pm.index, ...], z: Complex) -> Complex:
    real, imag = (pm.temp(shape=extents_of(at)) for _ in z)
    real[at], imag[at] = z
    return real, imag


def _fourier(z: Complex, b: tuple[pm.index, ...], t: pm.index, turn: float) -> Complex:
    """The transform of `z`, an expression in `b` and `t`, by Stockham's stages, which need no reordering.

    Between stages, [k, j] is frequency k of the samples j, j + gap, j + 2 * gap and so on.
    """
    done, gap = 1, t.extent
    z = _stored((*b, *pm.indices(1), t), z)
    for radix in _radices(t.extent):
        with unlisted():
            length, gap = done * radix, gap // radix
        k, j, r = pm.indices(length, gap, radix, names="kjr")
        if is_number(radix, 2):  # a butterfly, whose two results have the same product
            h = k % done
            odd = _turned((z[0][b, h, gap + j], z[1][b, h, gap + j]), h * (turn / length))
            pairs = [(x[b, h, j], y) for x, y in zip(z, odd)]
            parts: list[Operand] = [pm.where(k < done, x + y, x - y) for x, y in pairs]
        else:
            at = b, k % done, r * gap + j
            terms = _turned((z[0][at], z[1][at]), (r * k % length) * (turn / length))
            parts = [pm.sum([r], term) for term in terms]
        z, done = _stored((*b, k, j), (parts[0], parts[1])), length
    return z[0][b, t, 0], z[1][b, t, 0]


@template
def fft(real: Operand, imag: Operand, out_real: Operand, out_imag: Operand, inverse: bool = False) -> None:
    """The discrete Fourier transform, scaled as NumPy's. For a real signal, give 0 as `imag`."""
    b, t = _signal_indices(real, out_real)
    for plane in (out_imag, imag) if dims_of(imag) else (out_imag,):
        give_shape(plane, real.dims)
    z = real[b, t], imag[b, t] if dims_of(imag) else 0 * real[b, t] + imag
    for out, part in zip((out_real, out_imag), _fourier(z, b, t, math.tau if inverse else -math.tau)):
        out[b, t] = part / t.extent if inverse else part


@template
def dct(x: Operand, out: Operand, norm: str | None = None) -> None:
    """The type-II cosine transform, scaled as SciPy's: `norm` is None or "ortho"."""
    if norm not in (None, "ortho"):
        raise GraphError(f"dct's norm is None or 'ortho', not {norm!r}", user_source())
    b, t = _signal_indices(x, out)
    n = t.extent
    folded = pm.where(2 * t < n, x[b, 2 * t], x[b, 2 * (n - t) - 1])  # even samples, then odd ones backwards
    real, _ = _turned(_fourier((folded, 0 * folded), b, t, -math.tau), t * (-math.pi / 2 / n))
    out[b, t] = real * (2 if norm is None else pm.sqrt(pm.where(t > 0, 2.0, 1.0) / n))


@template
def pagerank_step(links: Operand, rank: Operand, damping: Operand = 0.85) -> None:
    """One power iteration on the state `rank`. `links` are weights; a node with none links to every node."""
    (n,) = axis_sizes((links, "nodes nodes"), (rank, "nodes"))
    i, j = pm.indices(n, n, names="ij")
    degree = pm.sum([j], links[i, j])
    share = pm.where(degree > 0, rank[i] / degree, 0)
    stranded = pm.sum([i], pm.where(degree > 0, 0, rank[i]))
    rank[j] = damping * pm.sum([i], links[i, j] * share) + (damping * stranded + (1 - damping)) / n


@template
def shortest_paths_step(lengths: Operand, distance: Operand) -> None:
    """One Bellman-Ford round on the state `distance`, which starts as 0 at a source and else infinite."""
    (n,) = axis_sizes((lengths, "nodes nodes"), (distance, "nodes"))
    i, j = pm.indices(n, n, names="ij")
    distance[j] = pm.minimum(distance[j], pm.min([i], distance[i] + lengths[i, j]))


@template
def shortest_paths(lengths: Operand, out: Operand) -> None:
    """The distance between every two nodes, by min-plus squaring. A missing edge is infinitely long."""
    (n,) = axis_sizes((lengths, "nodes nodes"))
    (i, j), (k,) = result_indices(out, (n, n), "ij"), pm.indices(n, names="k")
    out[i, j] = pm.where(pm.equal(i, j), 0, pm.sum([], lengths[i, j]))  # integers widen, as in any sum
    for _ in range(max(known_size(n, "the number of nodes in shortest_paths") - 2, 0).bit_length()):
        out[i, j] = pm.min([k], out[i, k] + out[k, j])


@template
def mpc_step(
    x: Operand,
    a: Operand,
    b: Operand,
    q: Operand,
    r: Operand,
    low: Operand,
    high: Operand,
    rate: Operand,
    plan: Operand,
    action: Operand,
) -> None:
    """One step of projected gradient descent on the state `plan`, whose first move is the `action`.

    The plant goes from x to a x + b u. The cost is half the sum of x' q x after each move and of u' r u,
    for symmetric q and r. Each input stays from `low` to `high`, which are numbers or have one for each.
    """
    limits = [(bound, "inputs") for bound in (low, high) if dims_of(bound)]
    layouts = (a, "states states"), (q, "states states"), (b, "states inputs"), (r, "inputs inputs"), *limits
    horizon, inputs, states = axis_sizes((plan, "horizon inputs"), (x, "states"), *layouts)
    (u,), (v, i, j) = result_indices(action, [inputs], "u"), pm.indices(inputs, states, states, names="vij")
    path = [x]
    for t in range(known_size(horizon, "the horizon of mpc_step")):
        path.append(pm.sum([j], a[i, j] * path[t][j]) + pm.sum([v], b[i, v] * plan[t, v]))
    low, high = (bound[u] if dims_of(bound) else bound for bound in (low, high))
    pull: Operand = None  # the cost's slope in the state after move t
    moves = {}
    for t in reversed(range(len(path) - 1)):
        direct = pm.sum([j], q[i, j] * path[t + 1][j])
        pull = direct if pull is None else direct + pm.sum([j], a[j, i] * pull[j])
        slope = pm.sum([v], r[u, v] * plan[t, v]) + pm.sum([j], b[j, u] * pull[j])
        moves[t] = pm.clip(low, high, plan[t, u] - rate * slope)
    for t, move in moves.items():
        plan[t, u] = move
    action[u] = plan[0, u]


@template
def black_scholes(
    spot: Operand,
    strike: Operand,
    years: Operand,
    rate: Operand,
    volatility: Operand,
    call: Operand,
    put: Operand,
) -> None:
    """The prices of European options. The operands broadcast; with no time or volatility left, the payoff."""
    spread, discounted = volatility * pm.sqrt(years), strike * pm.exp(-rate * years)
    gain = pm.log(spot / discounted)
    middle = pm.where(pm.equal(gain, 0), 0, gain / spread)
    above, below = (pm.erf((middle + side * spread) / math.sqrt(2)) for side in (0.5, -0.5))
    assign(call, (spot * (1 + above) - discounted * (1 + below)) / 2)
    assign(put, (discounted * (1 - below) - spot * (1 - above)) / 2)
