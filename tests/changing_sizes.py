"""Formulas whose sizes are parameters, with feeds for any values of them."""

import inspect
import random
from typing import NamedTuple

import numpy as np

import pmlang as pm

FORMULAS = {}


class Family(NamedTuple):
    graph: pm.Node
    sizes: list  # the parameters' names
    shapes: dict  # of the inputs, as functions of the sizes

    def feeds(self, *sizes, seed=0):
        rng, values = np.random.default_rng(seed), dict(zip(self.sizes, sizes))
        return {
            name: rng.standard_normal([values.get(size, size) for size in shape], np.float32)
            for name, shape in self.shapes.items()
        }


def family(define, names):
    shapes = {}

    def given(name, *shape):
        shapes[name] = [size.name if isinstance(size, pm.Node) else size for size in shape]
        return pm.input(name, shape=shape)

    with pm.Node(name=define.__name__) as graph:
        define(given, *map(pm.parameter, names))
    return Family(graph, list(names), shapes)


def formula(define):
    FORMULAS[define.__name__] = lambda: family(define, list(inspect.signature(define).parameters)[1:])
    return define


def weight(name, *shape):
    values = np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
    return pm.state(name, init_value=values)


@formula
def product(given, m, n, k):
    a, b = given("a", m, k), given("b", k, n)
    i, j, c = pm.indices(m, n, k)
    pm.output("y")[i, j] = pm.sum([c], a[i, c] * b[c, j])


@formula
def dense(given, m):
    a, w = given("a", m, 384), weight("w", 512, 384)
    i, j, c = pm.indices(m, 512, 384)
    pm.output("y")[i, j] = pm.maximum(pm.sum([c], a[i, c] * w[j, c]), 0)


@formula
def softmax(given, m, n):
    x, (i, j) = given("x", m, n), pm.indices(m, n)
    raised = pm.exp(x[i, j] - pm.max([j], x[i, j]))
    pm.output("y")[i, j] = raised / pm.sum([j], raised)


def _attend(given, n, is_causal):
    q, k, v = (given(name, 6, n, 64) for name in "qkv")
    h, i, j, c, d = pm.indices(6, n, n, 64, 64)
    scores = pm.sum([c], q[h, i, c] * k[h, j, c]) / 8
    scores = pm.where(j <= i, scores, -1e30) if is_causal else scores
    raised = pm.exp(scores - pm.max([j], scores))
    pm.output("y")[h, i, d] = pm.sum([j], raised / pm.sum([j], raised) * v[h, j, d])


@formula
def attention(given, n):
    _attend(given, n, False)


@formula
def causal_attention(given, n):
    _attend(given, n, True)


@formula
def means(given, m, n):
    x, (i, j) = given("x", m, n), pm.indices(m, n)
    pm.output("y")[j] = pm.sum([i], x[i, j]) / m
    pm.output("total")[0] = pm.sum([i, j], x[i, j] * (1 / n))


@formula
def stencil(given, m, n):
    x, (i, j) = given("x", m, n), pm.indices(m, n)
    near = pm.where(i > 0, x[i - 1, j], 0) + pm.where(j < n - 1, x[i, j + 1], 0)
    pm.output("y")[i, j] = near + x[m - 1 - i, (j + 1) % n]


@formula
def logistic_step(given, m, n):
    x, w, label, (i, j) = given("x", m, n), given("w", n), given("label", m), pm.indices(m, n)
    error = pm.sigmoid(pm.sum([j], x[i, j] * w[j])) - label[i]
    pm.output("y")[j] = w[j] - 0.1 * pm.sum([i], error * x[i, j])


@formula
def nearest(given, m, n):
    points, centres, (i, j, d) = given("points", m, 16), given("centres", n, 16), pm.indices(m, n, 16)
    pm.output("y")[i] = pm.argmin([j], pm.sum([d], (points[i, d] - centres[j, d]) ** 2))


@formula
def convolution(given, height):
    pm.conv(given("x", 2, 32, height, 20), weight("w", 32, 32, 3, 3), pm.output("y"), pad=1)


@formula
def histogram(given, n):
    x, (i,) = given("x", n), pm.indices(n)
    pm.output("y", shape=(7,))[pm.cast(np.int32, pm.clip(0, 6, x[i] + 3))] += x[i]


@formula
def reshaped(given, m, n):
    rows = pm.reshape(pm.transpose(given("x", m, n, 4), (1, 0, 2)), (m * n, 4))
    pm.output("y").write(rows[1:] * 2)


@formula
def recurrence(given, n):
    x, y = given("x", n), pm.output("y", shape=(n,))
    y[0] = x[0]
    with pm.loop(1, n - 1) as t:
        y[t] = 0.5 * y[t - 1] + x[t]


def random_family(seed):
    """A few statements over two open sizes and a fixed one, with every kind of subscript and reduction."""
    rng = random.Random(seed)

    def define(given, m, n):
        sizes, arrays = [m, n, rng.choice([3, 20]), rng.choice([m, n])], []
        indices = [pm.index(0, size - 1) for size in sizes]

        def read():
            if len(arrays) < 2 or rng.random() < 0.2:
                axes = rng.sample(range(4), rng.randint(1, 3))
                arrays.append((given(f"x{len(arrays)}", *(sizes[axis] for axis in axes)), axes))
            array, axes = rng.choice(arrays)
            at, place = [indices[axis] for axis in axes], rng.randrange(len(axes))
            i, size, step = at[place], sizes[axes[place]], rng.randint(1, 3)
            at[place], guard = rng.choice(
                [(i, None)] * 4
                + [(size - 1 - i, None), ((i + step) % size, None), (i // 2, None)]
                + [(pm.minimum(i + step, size - 1), None), (i - step, i >= step), (i + step, i + step < size)]
            )
            return array[tuple(at)] if guard is None else pm.where(guard, array[tuple(at)], 0)

        def value(depth):
            if depth == 0:
                return read()
            a, kind = value(depth - 1), rng.randrange(6)
            if kind == 0:
                return pm.tanh(a)
            if kind == 1:
                return pm.where(rng.choice(indices) <= rng.choice(indices), a, 0)
            if kind == 2 and len(a.domain) > 1:
                return a - pm.max([rng.choice(a.domain)], a)
            return a * read() if kind % 2 else a + value(depth - 1)

        arrays.append((given("x", m, n), [0, 1]))
        for number in range(rng.randint(1, 3)):
            result = value(rng.randint(1, 3))
            while len(result.domain) > 3 or (len(result.domain) > 1 and rng.random() < 0.5):
                over = rng.choice(result.domain)
                size = sizes[[index is over for index in indices].index(True)]
                result = rng.choice([pm.sum([over], result) / size, pm.max([over], result)])
            axes = [
                axis for axis in rng.sample(range(4), 4) if any(indices[axis] is own for own in result.domain)
            ]
            out = pm.output(f"y{number}", shape=tuple(sizes[axis] for axis in axes))
            out[tuple(indices[axis] for axis in axes)] = result
            arrays.append((out, axes))

    return family(define, "mn")
