"""Formulas that no schedule was made for, and the bytes that each target's plan moves for them.

    python -m benchmarks.variants

`VARIANTS[name]()` gives a Variant. Its `peer(xp, *arrays)` is the same work for PyTorch or JAX as `xp`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import pmlang as pm
from benchmarks.gpu_cost_model import H100
from benchmarks.harness import Table
from pmlang.backends.cpu import default_device
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.planning.plan import make_plan


class Variant(NamedTuple):
    graph: pm.Node  # its outputs are "y0", "y1" and so on
    feeds: dict
    peer: Callable  # gives a tuple


VARIANTS = {}


def variant(define):
    """`define(given, out)` writes the formula, and returns the peers' function."""

    def make():
        rng, feeds, outputs = np.random.default_rng(0), {}, []

        def given(name, *shape, dtype=np.float32):
            feeds[name] = rng.standard_normal(shape).astype(dtype)
            return pm.input(name, shape=shape)

        def out():
            outputs.append(pm.output(f"y{len(outputs)}"))
            return outputs[-1]

        with pm.Node(name=define.__name__) as graph:
            peer = define(given, out)
        return Variant(graph, feeds, peer)

    VARIANTS[define.__name__] = make
    return make


def softmax(xp, x):
    if xp.__name__ == "torch":
        return xp.softmax(x, -1)
    raised = xp.exp(x - x.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)


def log_sum_exp(xp, x):
    if xp.__name__ == "torch":
        return xp.logsumexp(x, -1)
    return x.max(-1) + xp.log(xp.exp(x - x.max(-1, keepdims=True)).sum(-1))


def attend(xp, q, k, v, **settings):
    """PyTorch has a fused kernel, which wants a batch axis."""
    if xp.__name__ == "torch":
        return xp.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], **settings)[0]
    scores = q @ k.mT * q.shape[-1] ** -0.5 + settings.get("attn_mask", 0)
    if settings.get("is_causal"):
        scores = xp.where(xp.tri(scores.shape[-1], dtype=bool), scores, -xp.inf)
    return softmax(xp, scores) @ v


def weights_of(score, j):
    raised = pm.exp(score - pm.max([j], score))
    return raised / pm.sum([j], raised)


def _attention(given, heads, length, width, dtype=np.float32):
    q, k, v = (given(name, heads, length, width, dtype=dtype) for name in "qkv")
    h, i, j, d, _ = indices = pm.indices(heads, length, length, width, width)
    return q, k, v, pm.sum([d], q[h, i, d] * k[h, j, d]) * width**-0.5, indices


@variant
def attention_with_log_sum_exp(given, out):
    _, _, v, score, (h, i, j, _, e) = _attention(given, 8, 1024, 64)
    peak = pm.max([j], score)
    total = pm.sum([j], pm.exp(score - peak))
    out()[h, i, e] = pm.sum([j], pm.exp(score - peak) / total * v[h, j, e])
    out()[h, i] = peak + pm.log(total)
    return lambda xp, q, k, v: (softmax(xp, s := q @ k.mT / 8) @ v, log_sum_exp(xp, s))


@variant
def attention_in_float16(given, out):
    _, _, v, score, (h, i, j, _, e) = _attention(given, 8, 1024, 64, np.float16)
    out()[h, i, e] = pm.cast("float16", pm.sum([j], weights_of(score, j) * v[h, j, e]))
    return lambda xp, q, k, v: (attend(xp, q, k, v),)


@variant
def attention_with_wide_heads(given, out):
    _, _, v, score, (h, i, j, _, e) = _attention(given, 4, 1024, 192)
    out()[h, i, e] = pm.sum([j], weights_of(score, j) * v[h, j, e])
    return lambda xp, q, k, v: (attend(xp, q, k, v),)


@variant
def causal_attention(given, out):
    _, _, v, score, (h, i, j, _, e) = _attention(given, 8, 1024, 64)
    out()[h, i, e] = pm.sum([j], weights_of(pm.where(j <= i, score, -np.inf), j) * v[h, j, e])
    return lambda xp, q, k, v: (attend(xp, q, k, v, is_causal=True),)


@variant
def attention_with_bias(given, out):
    _, _, v, score, (h, i, j, _, e) = _attention(given, 8, 1024, 64)
    out()[h, i, e] = pm.sum([j], weights_of(score + given("bias", 1024, 1024)[i, j], j) * v[h, j, e])
    return lambda xp, q, k, v, bias: (attend(xp, q, k, v, attn_mask=bias),)


@variant
def attention_backward(given, out):
    q, k, v, score, (h, i, j, d, e) = _attention(given, 8, 1024, 64)
    g, p = given("g", 8, 1024, 64), weights_of(score, j)
    by_weight = pm.sum([e], g[h, i, e] * v[h, j, e])
    by_score = p * (by_weight - pm.sum([j], p * by_weight)) / 8
    out()[h, i, d] = pm.sum([j], by_score * k[h, j, d])
    out()[h, j, d] = pm.sum([i], by_score * q[h, i, d])
    out()[h, j, e] = pm.sum([i], p * g[h, i, e])

    def peer(xp, q, k, v, g):
        p, by_weight = softmax(xp, q @ k.mT / 8), g @ v.mT
        by_score = p * (by_weight - (p * by_weight).sum(2, keepdims=True)) / 8
        return by_score @ k, by_score.mT @ q, p.mT @ g

    return peer


@variant
def kernel_regression(given, out):
    x, source, label = given("x", 4096, 24), given("source", 2048, 24), given("label", 2048, 10)
    i, j, d, e = pm.indices(4096, 2048, 24, 10)
    out()[i, e] = pm.sum([j], weights_of(-0.1 * pm.sum([d], pm.abs(x[i, d] - source[j, d])), j) * label[j, e])
    return lambda xp, x, source, label: (softmax(xp, -0.1 * abs(x[:, None] - source).sum(2)) @ label,)


@variant
def soft_k_means_step(given, out):
    x, centre, (i, c, d) = given("x", 65536, 32), given("centre", 48, 32), pm.indices(65536, 48, 32)
    share = weights_of(-0.1 * pm.sum([d], pm.square(x[i, d] - centre[c, d])), c)
    out()[c, d] = pm.sum([i], share * x[i, d]) / pm.sum([i], share)

    def peer(xp, x, centre):
        share = softmax(xp, 0.2 * x @ centre.T - 0.1 * (centre * centre).sum(1))
        return (share.T @ x / share.sum(0)[:, None],)

    return peer


@variant
def logistic_step_with_bias(given, out):
    x, w, label, (i, j) = (
        given("x", 32768, 784),
        given("w", 784),
        given("label", 32768),
        pm.indices(32768, 784),
    )
    error = pm.sigmoid(pm.sum([j], x[i, j] * w[j]) + 0.5) - label[i]
    out()[j] = pm.sum([i], error * x[i, j])
    out().write(pm.sum([i], error))
    return lambda xp, x, w, label: ((e := 1 / (1 + xp.exp(-(x @ w + 0.5))) - label) @ x, e.sum()[None])


@variant
def softmax_regression_step(given, out):
    x, w, label = given("x", 32768, 256), given("w", 256, 16), given("label", 32768, 16)
    i, j, c = pm.indices(32768, 256, 16)
    error = weights_of(0.1 * pm.sum([j], x[i, j] * w[j, c]), c) - label[i, c]
    out()[j, c] = pm.sum([i], x[i, j] * error)
    out()[c] = pm.sum([i], error)
    return lambda xp, x, w, label: (x.T @ (e := softmax(xp, 0.1 * (x @ w)) - label), e.sum(0))


@variant
def layer_norm_backward(given, out):
    x, gain, g, (i, j) = (
        given("x", 8192, 768),
        given("gain", 768),
        given("g", 8192, 768),
        pm.indices(8192, 768),
    )
    centred = x[i, j] - pm.sum([j], x[i, j]) / 768
    scale = pm.rsqrt(pm.sum([j], pm.square(centred)) / 768 + 1e-5)
    normal, own = centred * scale, g[i, j] * gain[j]
    out()[i, j] = (own - pm.sum([j], own) / 768 - normal * (pm.sum([j], own * normal) / 768)) * scale
    out()[j] = pm.sum([i], g[i, j] * normal)
    out()[j] = pm.sum([i], g[i, j])

    def peer(xp, x, gain, g):
        centred, own = x - x.mean(1, keepdims=True), g * gain
        normal = centred * (scale := ((centred * centred).mean(1, keepdims=True) + 1e-5) ** -0.5)
        by_x = (own - own.mean(1, keepdims=True) - normal * (own * normal).mean(1, keepdims=True)) * scale
        return by_x, (g * normal).sum(0), g.sum(0)

    return peer


@variant
def rms_norm_with_residual_and_gradient(given, out):
    x, skip, gain, g = (
        given("x", 4096, 1024),
        given("skip", 4096, 1024),
        given("gain", 1024),
        given("g", 4096, 1024),
    )
    i, j = pm.indices(4096, 1024)
    total = x[i, j] + skip[i, j]
    normal = total * pm.rsqrt(pm.sum([j], pm.square(total)) / 1024 + 1e-5)
    out()[i, j] = total
    out()[i, j] = normal * gain[j]
    out()[j] = pm.sum([i], g[i, j] * normal)

    def peer(xp, x, skip, gain, g):
        normal = (total := x + skip) * ((total * total).mean(1, keepdims=True) + 1e-5) ** -0.5
        return total, normal * gain, (g * normal).sum(0)

    return peer


@variant
def batch_norm_backward(given, out):
    x, g, (n, c, p) = given("x", 16, 128, 784), given("g", 16, 128, 784), pm.indices(16, 128, 784)
    centred = x[n, c, p] - pm.sum([n, p], x[n, c, p]) / 12544
    scale = pm.rsqrt(pm.sum([n, p], pm.square(centred)) / 12544 + 1e-5)
    by_gain, by_shift = pm.sum([n, p], g[n, c, p] * centred) * scale, pm.sum([n, p], g[n, c, p])
    out()[n, c, p] = (g[n, c, p] - by_shift / 12544 - centred * (scale * by_gain / 12544)) * scale
    out()[c] = by_gain
    out()[c] = by_shift

    def peer(xp, x, g):
        centred = x - x.mean((0, 2), keepdims=True)
        scale = ((centred * centred).mean((0, 2), keepdims=True) + 1e-5) ** -0.5
        by_gain, by_shift = (g * centred).sum((0, 2), keepdims=True) * scale, g.sum((0, 2), keepdims=True)
        return (
            (g - by_shift / 12544 - centred * (scale * by_gain / 12544)) * scale,
            by_gain[0, :, 0],
            by_shift[0, :, 0],
        )

    return peer


@variant
def cross_entropy_with_gradient(given, out):
    x, label, (i, j) = given("x", 2048, 4096), given("label", 2048, 4096), pm.indices(2048, 4096)
    shifted = x[i, j] - pm.max([j], x[i, j])
    total = pm.sum([j], pm.exp(shifted))
    out()[i] = pm.log(total) - pm.sum([j], label[i, j] * shifted)
    out()[i, j] = pm.exp(shifted) / total - label[i, j]

    def peer(xp, x, label):
        shifted = x - xp.amax(x, 1)[:, None]
        return log_sum_exp(xp, shifted) - (label * shifted).sum(1), softmax(xp, x) - label

    return peer


@variant
def gated_feed_forward(given, out):
    x, up, gate, down = (
        given("x", 16384, 64),
        given("up", 64, 256),
        given("gate", 64, 256),
        given("down", 256, 64),
    )
    i, j, k, e = pm.indices(16384, 256, 64, 64)
    opened = pm.sum([k], x[i, k] * gate[k, j])
    out()[i, e] = pm.sum([j], opened * pm.sigmoid(opened) * pm.sum([k], x[i, k] * up[k, j]) * down[j, e])
    return lambda xp, x, up, gate, down: (((o := x @ gate) / (1 + xp.exp(-o)) * (x @ up)) @ down,)


def window_sum(image, weights):
    """A valid correlation of the last two axes, written out. It serves arrays and formulas alike."""
    (height, width), (rows, columns) = image.shape[-2:], np.shape(weights)
    if isinstance(image, pm.Node):
        i, j = pm.indices(height - rows + 1, width - columns + 1)
        terms = [float(weight) * image[i + r, j + s] for (r, s), weight in np.ndenumerate(weights) if weight]
        total = pm.temp(shape=(height - rows + 1, width - columns + 1))
        total[i, j] = sum(terms[1:], terms[0])
        return total
    terms = [
        float(weight) * image[..., r : height - rows + 1 + r, s : width - columns + 1 + s]
        for (r, s), weight in np.ndenumerate(weights)
        if weight
    ]
    return sum(terms[1:], terms[0])


def stored(value, like):
    """A whole-array formula as a variable, whose elements can be read at any offset."""
    if not isinstance(value, pm.Node):
        return value
    variable = pm.temp(shape=like.shape)
    variable.write(value)
    return variable


SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 12
BINOMIAL = np.array([[1, 4, 6, 4, 1]]) / 16


def pipeline(name, stages, *shape):
    """`stages(image)` is written once for both."""

    def define(given, out):
        for result in stages(given("image", *shape)):
            out().write(result)
        return lambda xp, image: stages(image)

    define.__name__ = name
    variant(define)


def _harris(image):
    across, down = window_sum(image, SOBEL), window_sum(image, SOBEL.T)
    xx, yy, xy = (
        window_sum(stored(a * b, a), np.ones((3, 3)))
        for a, b in [(across, across), (down, down), (across, down)]
    )
    return (xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy),)


def _blurred(image):
    return window_sum(window_sum(image, BINOMIAL), BINOMIAL.T)


def _unsharp(image):
    return (2.5 * image[2:-2, 2:-2] - 1.5 * _blurred(image),)


def _blur_and_edges(image):
    blurred = _blurred(image)
    return blurred, abs(window_sum(blurred, SOBEL)) + abs(window_sum(blurred, SOBEL.T))


def _diffused(image):
    for _ in range(4):
        image = window_sum(image, [[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]])
    return (image,)


pipeline("harris_corners", _harris, 2048, 2048)
pipeline("unsharp_mask", _unsharp, 2048, 2048)
pipeline("blur_and_edges", _blur_and_edges, 2048, 2048)
pipeline("four_diffusion_steps", _diffused, 2048, 2048)


@variant
def clamped_blur_and_halving(given, out):
    image, (c, i, j, r) = given("image", 3, 1536, 2048), pm.indices(3, 1536, 2048, 5)
    taps, grey, across = pm.variable(np.float32(BINOMIAL[0])), pm.temp(), pm.temp()
    grey[i, j] = pm.sum([c], pm.square(image[c, i, j]))
    across[i, j] = pm.sum([r], taps[r] * grey[i, pm.clip(0, 2047, j + r - 2)])
    u, v = pm.indices(768, 1024)
    out()[u, v] = pm.sum([r], taps[r] * across[pm.clip(0, 1535, 2 * u + r - 2), 2 * v])

    def peer(xp, image):
        grey = (image * image).sum(0)
        wide = xp.concatenate([grey[:, :1], grey[:, :1], grey, grey[:, -1:], grey[:, -1:]], 1)
        across = window_sum(wide, BINOMIAL)[:, ::2]
        tall = xp.concatenate([across[:1], across[:1], across, across[-1:], across[-1:]], 0)
        return (window_sum(tall, BINOMIAL.T)[::2],)

    return peer


def traffic(graph, feeds, backend):
    """The number of dispatches, and the bytes that they move over those of the inputs and the outputs."""
    program = pm.to_program(graph, feeds=feeds).program
    steps = make_plan(program, backend).steps
    least = sum(
        tensor.size * tensor.dtype.itemsize for tensor in (*program.inputs, *program.outputs.values())
    )
    return len(steps), sum(step.info.bytes_moved for step in steps) / least


if __name__ == "__main__":
    gpu = GpuBackend(replace(H100, features=H100.features | {"shader-f16"}))
    table = Table(
        "Bytes moved, over those of the inputs and outputs",
        "Formula",
        "CPU",
        "Dispatches",
        "H100",
        "Dispatches",
    )
    for name, make in VARIANTS.items():
        graph, feeds, _ = make()
        found = [traffic(graph, feeds, backend) for backend in (default_device().backend, gpu)]
        table.row(name, *(cell for count, ratio in found for cell in (f"{ratio:.2f}", count)))
