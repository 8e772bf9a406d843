"""The layers of a transformer. Sequences are (batch, heads, positions, features)."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.functions import cast_like, widened
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted, user_source
from pmlang.ops.defining import (
    Operand,
    at_least,
    axis_sizes,
    broadcast_at,
    per_group,
    require_rank,
    result_indices,
    template,
)
from pmlang.ops.symbolic import all_of, guarded, is_number, shifted


@template
def rotary_embedding(
    x: Operand, out: Operand, base: float = 10000.0, offset: Operand = 0, interleaved: bool = False
) -> None:
    """Turns feature pair k at position t through (t + offset) * base ** (-2k / features) radians.

    A pair is features k and k + features / 2, or with `interleaved`, 2k and 2k + 1.
    """
    *outer, length, width = require_rank(x, 2, None, "(..., positions, features)")
    if not base > 0:
        raise GraphError(f"a rotary embedding's base must be positive, not {base!r}", user_source())
    half = per_group(at_least(width, 2, "the number of features"), 2, "features", "2")
    *at, t, d = result_indices(out, (*outer, length, width))
    (k,) = pm.indices(half, names="k")
    frequency = pm.exp(k * (-math.log(base) / half))
    is_setting = not isinstance(offset, pm.Node) or (isinstance(offset, pm.parameter) and not offset.dtype)
    if not is_setting:  # this is computed on a device, which may have nothing wider
        angle = pm.cast("float32", t + offset) * pm.cast("float32", frequency)
    else:
        angle = shifted(t, offset) * frequency
    cos, sin = (pm.temp(name, shape=(length, half)) for name in ("cos", "sin"))
    cos[t, k], sin[t, k] = pm.cos(angle), pm.sin(angle)
    pair, side = (d // 2, d % 2) if interleaved else (d % half, d // half)
    partner = x[at, t, pair * 2 + 1 - side if interleaved else (d + half) % width]
    turned = x[at, t, d] * cos[t, pair] + pm.where(side < 1, -partner, partner) * sin[t, pair]
    out[at, t, d] = cast_like(turned, x)


def _in_sight(position: Operand, key: Operand, causal: bool, window: Size) -> list[Operand]:
    """The conditions under which a query at a position sees a key."""
    ahead = [key <= position] if causal else [] if window is None else [key - position < window]
    return ahead if window is None else [*ahead, position - key < window]


def _softmax_weighted(
    j: pm.index, score: Operand, value: Operand, may_see_none: bool, is_kept: Operand
) -> Operand:
    """The values' mean, weighted by the softmax of the scores. 0 if all are -inf, or unless `is_kept`."""
    peak = pm.stop_gradient(pm.max([j], score))
    weight = pm.exp(score - (pm.where(peak > -math.inf, peak, 0) if may_see_none else peak))
    total = pm.sum([j], weight)  # at least 1, the peak's weight, unless it is 0
    return pm.sum([j], weight * value) / (
        pm.maximum(total, 0.5) if may_see_none else guarded(is_kept, total, math.inf)
    )


def _attention_sizes(q: Operand, k: Operand, v: Operand) -> Sequence[Size]:
    return axis_sizes(
        (q, "batch heads queries features"),
        (k, "batch key_heads keys features"),
        (v, "batch key_heads keys width"),
    )


def _scale(given: Operand, depth: Size) -> Operand:
    with unlisted():
        return at_least(depth, 1, "the number of features") ** -0.5 if given is None else given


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
    batch, heads, queries, depth, groups, keys, width = _attention_sizes(q, k, v)
    sharing = per_group(heads, groups, "query heads", "the number of key heads")
    scale = _scale(scale, depth)
    b, h, i, e = result_indices(out, (batch, heads, queries, width), "bhie")
    j, d = pm.indices(keys, depth, names="jd")
    group = h if is_number(sharing, 1) else h // sharing
    pair, pairs = (b, h, i, j), (batch, heads, queries, keys)
    position = shifted(i, offset)
    may_see_none = is_number(keys, 0) or any(setting is not None for setting in (mask, bias, window))
    # A query before every key looks at the first, and its result is dropped. That keeps the softmax plain.
    may_be_early = causal and not may_see_none and (isinstance(offset, pm.Node) or offset < 0)
    limits = _in_sight(pm.maximum(position, 0) if may_be_early else position, j, causal, window)
    limits += [] if mask is None else [broadcast_at(mask, pair, pairs)]
    score = pm.sum([d], widened(q[b, h, i, d]) * k[b, group, j, d]) * scale
    score = score if bias is None else score + broadcast_at(bias, pair, pairs)
    score = guarded(all_of(limits), score, -math.inf)
    mean = _softmax_weighted(
        j, score, v[b, group, j, e], may_see_none, position >= 0 if may_be_early else None
    )
    out[b, h, i, e] = cast_like(mean, q, k, v, bias)


@template
def attention_to_cache(
    q: Operand,
    keys: Operand,
    values: Operand,
    position: Operand,
    out: Operand,
    window: Size = None,
    scale: Operand = None,
) -> None:
    """Causal `attention` of queries from `position` on, in which the places that they can't see play no part.

    So those may hold anything, and on the CPU they cost nothing.
    """
    batch, heads, queries, depth, groups, capacity, width = _attention_sizes(q, keys, values)
    b, h, i, e = result_indices(out, (batch, heads, queries, width), "bhie")
    j, d = pm.indices(capacity, depth, names="jd")
    group = h // per_group(heads, groups, "query heads", "the number of key heads")
    seen = all_of([j - i <= position, *([] if window is None else [j - i > position - window])])
    score = pm.sum([d], widened(q[b, h, i, d]) * keys[b, group, j, d]) * _scale(scale, depth)
    peak = pm.stop_gradient(pm.max([j], pm.where(seen, score, -math.inf)))
    weight = pm.exp(pm.where(seen, score - peak, -math.inf))
    mixed = pm.sum([j], pm.where(seen, weight * values[b, group, j, e], 0))
    out[b, h, i, e] = cast_like(mixed / pm.sum([j], pm.where(seen, weight, 0)), q, keys, values)


@template
def cache_write(new: Operand, position: Operand, cache: Operand) -> None:
    """Puts a sequence into the state `cache`, from `position` on. Passing its end is an error."""
    *sizes, _ = axis_sizes((new, "batch heads positions features"), (cache, "batch heads capacity features"))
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
