"""Filters and transforms along an array's last axis."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.template import give_shape
from pmlang.ops.checks import at_least, axis_sizes, require_rank
from pmlang.ops.defining import Operand, dims_of, extents_of, result_indices, template
from pmlang.ops.symbolic import is_number, least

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
