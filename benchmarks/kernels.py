"""Twelve indexed kernels, a product and a convolution, each as a formula and in plain PyTorch.

`KERNELS[name](*sizes)` gives a Workload. GPU_SIZES and SMALL_SIZES have the sizes by name.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import pmlang as pm


class Workload(NamedTuple):
    graph: pm.Node  # its one output is "y"
    feeds: dict
    in_torch: Callable  # takes the feeds as tensors, in order


KERNELS = {}


def kernel(define):
    """`define(given, *sizes)` writes the formula, and returns the PyTorch function."""

    def workload(*sizes):
        rng, feeds = np.random.default_rng(0), {}

        def given(name, *shape, below=None):
            is_real = below is None
            feeds[name] = (
                rng.standard_normal(shape, np.float32) if is_real else rng.integers(0, below, shape, np.int32)
            )
            return pm.input(name, shape=shape)

        with pm.Node(name=define.__name__) as graph:
            in_torch = define(given, *sizes)
        return Workload(graph, feeds, in_torch)

    KERNELS[define.__name__] = workload
    return workload


@kernel
def logistic_step(given, count, width):
    x, w, label = given("x", count, width), given("w", width), given("label", count)
    i, j = pm.indices(count, width)
    error = pm.sigmoid(pm.sum([j], x[i, j] * w[j])) - label[i]
    pm.output("y")[j] = w[j] - 0.1 * pm.sum([i], error * x[i, j])
    return lambda x, w, label: w - 0.1 * (torch.sigmoid(x @ w) - label) @ x


@kernel
def nearest_centre(given, count, centres, width):
    x, centre = given("x", count, width), given("centre", centres, width)
    i, c, k = pm.indices(count, centres, width)
    pm.output("y")[i] = pm.argmin([c], pm.sum([k], pm.square(x[i, k] - centre[c, k])))
    return lambda x, centre: (x[:, None] - centre).square().sum(2).argmin(1)


@kernel
def n_body(given, count):
    x, mass, (i, d, j, c) = given("x", count, 3), given("mass", count), pm.indices(count, 3, count, 3)
    strength = mass[j] * (pm.sum([c], pm.square(x[j, c] - x[i, c])) + 0.01) ** -1.5
    pm.output("y")[i, d] = pm.sum([j], (x[j, d] - x[i, d]) * strength)

    def in_torch(x, mass):
        gaps = x[None] - x[:, None]
        return (gaps * (mass * (gaps.square().sum(2) + 0.01) ** -1.5)[..., None]).sum(1)

    return in_torch


@kernel
def min_plus(given, size):
    a, b, (i, j, k) = given("a", size, size), given("b", size, size), pm.indices(size, size, size)
    pm.output("y")[i, j] = pm.min([k], a[i, k] + b[k, j])
    return lambda a, b: (a[:, :, None] + b).amin(1)


@kernel
def stencil(given, size):
    x, (i, j) = given("x", size, size), pm.indices(size - 2, size - 2)
    neighbours = x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]
    pm.output("y")[i, j] = neighbours - 4 * x[i + 1, j + 1]
    return lambda x: x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


@kernel
def gaussian_sum(given, count):
    x, source, w = given("x", count, 3), given("source", count, 3), given("w", count)
    i, j, d = pm.indices(count, count, 3)
    pm.output("y")[i] = pm.sum([j], pm.exp(-pm.sum([d], pm.square(x[i, d] - source[j, d]))) * w[j])
    return lambda x, source, w: (torch.exp(-(x[:, None] - source).square().sum(2)) * w).sum(1)


@kernel
def softmax(given, rows, width):
    x, (i, j) = given("x", rows, width), pm.indices(rows, width)
    raised = pm.exp(x[i, j] - pm.max([j], x[i, j]))
    pm.output("y")[i, j] = raised / pm.sum([j], raised)
    return lambda x: torch.softmax(x, 1)


@kernel
def attention(given, heads, length, width):
    q, k, v = (given(name, heads, length, width) for name in "qkv")
    h, i, j, d, e = pm.indices(heads, length, length, width, width)
    score = pm.sum([d], q[h, i, d] * k[h, j, d]) * width**-0.5
    raised = pm.exp(score - pm.max([j], score))
    pm.output("y")[h, i, e] = pm.sum([j], raised / pm.sum([j], raised) * v[h, j, e])
    return lambda q, k, v: torch.softmax(q @ k.mT * width**-0.5, 2) @ v


@kernel
def manhattan_distances(given, count, width):
    a, b, (i, j, k) = given("a", count, width), given("b", count, width), pm.indices(count, count, width)
    pm.output("y")[i, j] = pm.sum([k], pm.abs(a[i, k] - b[j, k]))
    return lambda a, b: (a[:, None] - b).abs().sum(2)


@kernel
def histogram(given, count, bins):
    ids, weight, (i,) = given("ids", count, below=bins), given("weight", count), pm.indices(count)
    pm.scatter_add(pm.output("y", shape=(bins,)), [ids[i]], weight[i])
    return lambda ids, weight: weight.new_zeros(bins).index_add(0, ids, weight)


@kernel
def embedding_bag(given, words, width, bags, length):
    table, ids = given("table", words, width), given("ids", bags, length, below=words)
    b, j, k = pm.indices(bags, width, length)
    pm.output("y")[b, j] = pm.sum([k], table[ids[b, k], j])
    return lambda table, ids: table[ids].sum(1)


@kernel
def depthwise_filter(given, channels, size, window):
    x, w, inner = given("x", channels, size, size), given("w", channels, window, window), size - window + 1
    c, i, j, r, s = pm.indices(channels, inner, inner, window, window)
    pm.output("y")[c, i, j] = pm.sum([r, s], x[c, i + r, j + s] * w[c, r, s])
    return lambda x, w: torch.nn.functional.conv2d(x[None], w[:, None], groups=channels)[0]


TWELVE = list(KERNELS)


@kernel
def product(given, rows, columns, terms):
    a, b, (i, j, k) = given("a", rows, terms), given("b", terms, columns), pm.indices(rows, columns, terms)
    pm.output("y")[i, j] = pm.sum([k], a[i, k] * b[k, j])
    return torch.matmul


@kernel
def convolution(given, batch, channels, size):
    x, w = given("x", batch, channels, size + 2, size + 2), given("w", channels, channels, 3, 3)
    n, o, i, j, c, r, s = pm.indices(batch, channels, size, size, channels, 3, 3)
    pm.output("y")[n, o, i, j] = pm.sum([c, r, s], x[n, c, i + r, j + s] * w[o, c, r, s])
    return torch.nn.functional.conv2d


_SIZES = {  # for a large GPU, and for a software adapter
    "logistic_step": [(65536, 784), (2048, 784)],
    "nearest_centre": [(262144, 64, 32), (4096, 64, 32)],
    "n_body": [(16384,), (1024,)],
    "min_plus": [(1024,), (192,)],
    "stencil": [(8192,), (1024,)],
    "gaussian_sum": [(32768,), (2048,)],
    "softmax": [(16384, 4096), (512, 1024)],
    "attention": [(16, 2048, 64), (2, 256, 64)],
    "manhattan_distances": [(4096, 64), (384, 64)],
    "histogram": [(1 << 25, 1024), (1 << 19, 256)],
    "embedding_bag": [(200000, 128, 32768, 32), (10000, 128, 512, 32)],
    "depthwise_filter": [(64, 1024, 5), (8, 256, 5)],
    "product": [(4096, 4096, 4096), (256, 256, 256)],
    "convolution": [(32, 128, 28), (1, 64, 28)],
}
GPU_SIZES, SMALL_SIZES = ({name: sizes[column] for name, sizes in _SIZES.items()} for column in (0, 1))
