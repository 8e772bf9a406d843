"""The layers of a transformer. Sequences are (batch, heads, positions, features)."""

from __future__ import annotations

import math

from pmlang import lang as pm
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import checked_size, same_size
from pmlang.ops.defining import (
    Operand,
    all_of,
    assign,
    guarded,
    is_number,
    require_rank,
    result_indices,
    shifted,
    stretched,
    template,
)

_SEQUENCE = "(batch, heads, positions, features)"


@template
def silu(x: Operand, out: Operand) -> None:
    """x * sigmoid(x)."""
    assign(out, x * pm.sigmoid(x))


@template
def swiglu(gate: Operand, up: Operand, out: Operand) -> None:
    """silu(gate) * up."""
    assign(out, gate * pm.sigmoid(gate) * up)


@template
def rotary_embedding(
    x: Operand, out: Operand, base: float = 10000.0, offset: Operand = 0, interleaved: bool = False
) -> None:
    """Turns feature pair k at position t through (t + offset) * base ** (-2k / features) radians.

    A pair is features k and k + features / 2, or with `interleaved`, 2k and 2k + 1.
    """
    *outer, length, width = require_rank(x, 2, None, "(..., positions, features)")
    with unlisted():
        half = checked_size(width // 2, width % 2 < 1, "a rotary embedding needs an even number of features")
    *at, t, d = result_indices(out, (*outer, length, width))
    (k,) = pm.indices(half, names="k")
    frequency = pm.exp(k * (-math.log(base) / half))
    if is_number(offset, 0):
        angle = t * frequency
    else:  # the offset is data, so this is computed on the device, which may have nothing wider
        angle = pm.cast("float32", t + offset) * pm.cast("float32", frequency)
    turn = [pm.temp(name, shape=(length, half)) for name in ("cos", "sin")]
    turn[0][t, k], turn[1][t, k] = pm.cos(angle), pm.sin(angle)
    pair, side = (d // 2, d % 2) if interleaved else (d % half, d // half)
    partner = x[at, t, pair * 2 + 1 - side if interleaved else (d + half) % width]
    out[at, t, d] = x[at, t, d] * turn[0][t, pair] + pm.where(side < 1, -partner, partner) * turn[1][t, pair]


@template
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    causal: bool = False,
    window: Size = None,
    offset: Operand = 0,
    scale: Operand = None,
    mask: Operand = None,
    bias: Operand = None,
) -> None:
    """softmax(q k' * scale + bias) v. With fewer heads in `k` and `v`, adjacent query heads share one.

    Query i is at position i + offset. With `causal` it sees no later key, with `window` only keys less
    than that far away, and with `mask`, which broadcasts, only those where it holds. Seeing none gives 0.
    """
    batch, heads, queries, depth = require_rank(q, 4, 4, _SEQUENCE)
    for each in (k, v):
        batch = same_size(batch, require_rank(each, 4, 4, _SEQUENCE)[0], "the batch sizes in attention")
    groups = same_size(k.dims[1], v.dims[1], "the numbers of key and value heads")
    keys = same_size(k.dims[2], v.dims[2], "the numbers of keys and values")
    depth = same_size(depth, k.dims[3], "the numbers of features in queries and keys")
    with unlisted():
        sharing = checked_size(heads // groups, heads % groups < 1, "key heads must divide query heads")
        scale = depth**-0.5 if scale is None else scale
    b, h, i, e = result_indices(out, (batch, heads, queries, v.dims[3]), "bhie")
    j, d = pm.indices(keys, depth, names="jd")
    group, position = h if is_number(sharing, 1) else h // sharing, shifted(i, offset)
    limits = [j <= position] if causal else [] if window is None else [j - position < window]
    limits += [] if window is None else [position - j < window]
    pair = (b, h, i, j), (batch, heads, queries, keys)
    limits += [] if mask is None else [mask[stretched(*pair, mask.dims)]]
    score = pm.sum([d], q[b, h, i, d] * k[b, group, j, d]) * scale
    score = score if bias is None else score + bias[stretched(*pair, bias.dims)]
    score = guarded(all_of(limits), score, -math.inf)
    may_be_blind = any(each is not None for each in (mask, bias, window))
    peak = pm.stop_gradient(pm.max([j], score))
    weight = pm.exp(score - (pm.where(peak > -math.inf, peak, 0) if may_be_blind else peak))
    total = pm.sum([j], weight)
    out[b, h, i, e] = pm.sum([j], weight * v[b, group, j, e]) / (
        pm.maximum(total, 0.5) if may_be_blind else total
    )


@template
def cache_write(new: Operand, position: Operand, cache: Operand) -> None:
    """Puts a sequence into the state `cache`, from `position` on. Passing its end is an error."""
    sizes = list(require_rank(new, 4, 4, _SEQUENCE))
    for axis in (0, 1, 3):
        what = f"the sizes of '{new.name}' and '{cache.name}' on axis {axis}"
        sizes[axis] = same_size(sizes[axis], require_rank(cache, 4, 4, _SEQUENCE)[axis], what)
    b, h, t, d = pm.indices(*sizes, names="bhtd")
    cache[b, h, t + position, d] = new[b, h, t, d]


@template
def cached_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    keys: Operand,
    values: Operand,
    length: Operand,
    out: Operand,
    window: Size = None,
    scale: Operand = None,
) -> None:
    """Causal `attention` over all calls so far. The states `keys` and `values` hold `length` positions."""
    cache_write(k, length, keys)
    cache_write(v, length, values)
    attention(q, keys, values, out, causal=True, window=window, offset=length, scale=scale)
    length.write(length + q.dims[2])
