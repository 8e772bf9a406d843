"""Sorting, as a network of comparisons."""

from __future__ import annotations

from pmlang import lang as pm
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import as_axis, checked_size
from pmlang.ops.checks import at_least, known_size
from pmlang.ops.defining import Operand, replaced, result_indices, template


def _sort(
    key: Operand, origin: Operand, at: tuple[pm.index, ...], axis: int, length: int, largest: bool
) -> None:
    """A bitonic network over a power of two of keys. Those whose `origin` is `length` or more lose to all."""
    i = at[axis]
    for block in (2 << stage for stage in range(i.extent.bit_length() - 1)):
        for gap in (block >> shift for shift in range(1, block.bit_length())):
            is_upper = i // gap % 2
            other = replaced(at, axis, i // (2 * gap) * (2 * gap) + (1 - is_upper) * gap + i % gap)
            high, low = (key[at], key[other]) if largest else (key[other], key[at])
            is_tie = pm.equal(high, low) | (pm.isnan(high) & pm.isnan(low))
            is_tie = is_tie | (origin[at] >= length) | (origin[other] >= length)
            leads = pm.where(is_tie, origin[at] < origin[other], (high > low) | pm.isnan(high))
            stays = pm.equal(leads, (is_upper + i // block) % 2 < 1)
            key[at], origin[at] = [pm.where(stays, each[at], each[other]) for each in (key, origin)]


@template
def top_k(
    data: Operand, values: Operand, positions: Operand, k: Size, axis: int = -1, largest: bool = True
) -> None:
    """The k largest or smallest values along `axis`, in order. Ties go to the first, and NaN is largest."""
    axis = as_axis(axis, len(data.dims))
    length = known_size(data.dims[axis], "the length of a sorted axis")
    with unlisted():
        k = checked_size(at_least(k, 0, "k"), k <= length, f"k is more than the {length} values on the axis")
    padded = replaced(data.dims, axis, 2 ** max(length - 1, 0).bit_length())
    at = pm.indices(*padded)
    key, origin = (pm.temp(name, shape=padded) for name in ("key", "origin"))
    key[at], origin[at] = pm.where(at[axis] < length, data[at], False), pm.cast("int32", at[axis])
    _sort(key, origin, at, axis, length, largest)
    for out, source in ((values, key), (positions, origin)):
        kept = result_indices(out, replaced(data.dims, axis, k))
        out[kept] = source[kept]
