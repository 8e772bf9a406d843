"""Sorting, as a network of comparisons."""

from __future__ import annotations

from pmlang import lang as pm
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import as_axis, checked_size
from pmlang.ops.checks import at_least, known_size
from pmlang.ops.defining import Operand, assign, replaced, result_indices, template


def _leads(
    key: Operand, origin: Operand, one: tuple[Operand, ...], other: tuple[Operand, ...], largest: bool
) -> Operand:
    """Whether one key comes before another. Ties go to the earlier origin, and NaN is largest."""
    high, low = (key[one], key[other]) if largest else (key[other], key[one])
    is_tie = pm.equal(high, low) | (pm.isnan(high) & pm.isnan(low))
    return pm.where(is_tie, origin[one] < origin[other], (high > low) | pm.isnan(high))


def _sort(
    key: Operand, origin: Operand, at: tuple[pm.index, ...], axis: int, length: int, largest: bool
) -> None:
    """A bitonic network over a power of two of keys. Those whose `origin` is `length` or more lose to all."""
    i = at[axis]
    for block in (2 << stage for stage in range(i.extent.bit_length() - 1)):
        for gap in (block >> shift for shift in range(1, block.bit_length())):
            is_upper = i // gap % 2
            other = replaced(at, axis, i // (2 * gap) * (2 * gap) + (1 - is_upper) * gap + i % gap)
            is_spare = (origin[at] >= length) | (origin[other] >= length)
            leads = pm.where(is_spare, origin[at] < origin[other], _leads(key, origin, at, other, largest))
            stays = pm.equal(leads, (is_upper + i // block) % 2 < 1)
            key[at], origin[at] = [pm.where(stays, column[at], column[other]) for column in (key, origin)]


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


@template
def sort(
    data: Operand, values: Operand, positions: Operand | None = None, axis: int = -1, descending: bool = False
) -> None:
    """The values along `axis` in order, and where each came from. It is stable, and NaN is largest."""
    axis, at = as_axis(axis, len(data.dims)), result_indices(values, data.dims)
    i, length = at[axis], data.dims[axis]
    key, origin = (pm.temp(name, shape=data.dims) for name in ("key", "origin"))
    key[at], origin[at] = data[at], pm.cast("int32", i)
    # A bitonic network whose merges each start with a mirrored step, so that any length will do.
    with pm.loop(0, pm.ceil(pm.log2(pm.maximum(length, 1))) - 1) as stage, pm.loop(0, stage) as step:
        partner = i ^ pm.where(step > 0, 1 << (stage - step), (2 << stage) - 1)
        partner = pm.where(partner < length, partner, i)
        other = replaced(at, axis, partner)
        stays = pm.equal(_leads(key, origin, at, other, descending), i < partner)
        key[at], origin[at] = [pm.where(stays, array[at], array[other]) for array in (key, origin)]
    values[at] = data[replaced(at, axis, origin[at])]
    if positions is not None:
        assign(positions, origin)
