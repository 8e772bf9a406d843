"""Sorting, and the first few elements of a sorted axis. Ties keep their order, and NaN is largest."""

from __future__ import annotations

from pmlang import lang as pm
from pmlang.ir.affine import ceil_div
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted
from pmlang.lang.sizes import as_axis, checked_size
from pmlang.lang.template import give_shape
from pmlang.ops.defining import Operand, assign, at_least, replaced, result_indices, template
from pmlang.ops.symbolic import is_number

_POSITION_BITS = 31  # of an int32
# Comparing every pair of so many keys takes one step, and is faster than a sorting network's many.
_MOST_RANKED = 256
_BLOCKS = {4: 16, 16: 8, 256: 4, 512: 2}  # for up to so many results, the keys in a block
_FEW_KEYS = 64  # which aren't worth pruning
_OPEN_ROUNDS = 2  # of pruning, where the length isn't known


def _leads(
    key: Operand, origin: Operand, one: tuple[Operand, ...], other: tuple[Operand, ...], largest: bool
) -> Operand:
    """Whether one key comes before another. Ties go to the earlier origin, and NaN is largest."""
    high, low = (key[one], key[other]) if largest else (key[other], key[one])
    is_tie = pm.equal(high, low) | (pm.isnan(high) & pm.isnan(low))
    return pm.where(is_tie, origin[one] < origin[other], (high > low) | pm.isnan(high))


def _numbered(shape: tuple[Size, ...], axis: int) -> Operand:
    origin = pm.temp()
    at = result_indices(origin, shape)
    origin[at] = pm.cast("int32", at[axis])
    return origin


def _by_rank(key: Operand, origin: Operand, axis: int, count: Size, length: Size, largest: bool) -> Operand:
    """The origins of the first `count` keys. Those whose origin is `length` or more take no part."""
    rank, first = pm.temp(), pm.temp()
    at = result_indices(rank, key.dims)
    (j,) = pm.indices(key.dims[axis])
    other = replaced(at, axis, j)
    is_behind = _leads(key, origin, other, at, largest) & (origin[other] < length)
    ahead = pm.cast("int32", pm.sum([j], pm.cast("int32", is_behind)))
    rank[at] = pm.where(origin[at] < length, ahead, -1)
    kept = result_indices(first, replaced(key.dims, axis, count))
    other = replaced(kept, axis, j)
    first[kept] = pm.max([j], pm.where(pm.equal(rank[other], pm.cast("int32", kept[axis])), origin[other], 0))
    return first


def _by_network(data: Operand, axis: int, largest: bool) -> Operand:
    """The origins of all keys, in order. With a bitonic network's stages written out, no loop is needed."""
    length, key = data.dims[axis], pm.temp()
    at = result_indices(key, replaced(data.dims, axis, 2 ** (length - 1).bit_length()))
    i, origin = at[axis], _numbered(key.dims, axis)
    key[at] = pm.where(i < length, data[at], False)
    for block in (2 << stage for stage in range(i.extent.bit_length() - 1)):
        for gap in (block >> shift for shift in range(1, block.bit_length())):
            is_upper = i // gap % 2
            other = replaced(at, axis, i // (2 * gap) * (2 * gap) + (1 - is_upper) * gap + i % gap)
            is_spare = (origin[at] >= length) | (origin[other] >= length)
            leads = pm.where(is_spare, origin[at] < origin[other], _leads(key, origin, at, other, largest))
            stays = pm.equal(leads, (is_upper + i // block) % 2 < 1)
            key[at], origin[at] = [pm.where(stays, column[at], column[other]) for column in (key, origin)]
    return origin


def _leaders(data: Operand, axis: int, block: int, largest: bool) -> Operand:
    """The first in order of each block of keys. The last block is filled with copies of the last key."""
    length, leaders = data.dims[axis], pm.temp()
    with unlisted():
        at = result_indices(leaders, replaced(data.dims, axis, ceil_div(length, block)))
    (j,) = pm.indices(block)
    place = at[axis] * block + j
    key = data[replaced(at, axis, place if is_number(length % block, 0) else pm.minimum(place, length - 1))]
    if largest:
        leaders[at] = pm.max([j], key)
    else:  # a NaN leads only where all are
        filler = pm.max([j], pm.where(pm.isnan(key), False, key))
        lowest = pm.min([j], pm.where(pm.isnan(key), filler, key))
        leaders[at] = pm.where(pm.min([j], pm.isnan(key)), pm.max([j], key), lowest)
    return leaders


def _pruned(data: Operand, axis: int, count: int, block: int, largest: bool, rounds: int) -> Operand:
    """The first `count` keys all lie in the `count` blocks whose leaders come first."""
    length, leaders = data.dims[axis], _leaders(data, axis, block, largest)
    best, blocks = _first(leaders, axis, count, largest, rounds + 1), leaders.dims[axis]
    key, origin = pm.temp(), pm.temp()
    at = result_indices(origin, give_shape(key, replaced(data.dims, axis, count * block)))
    place = at[axis] // block
    chosen = pm.where(place < blocks, best[replaced(at, axis, place)], blocks)
    origin[at] = pm.cast("int32", chosen * block + at[axis] % block)
    key[at] = data[replaced(at, axis, pm.minimum(origin[at], length - 1))]
    return _by_rank(key, origin, axis, count, length, largest)


def _first(data: Operand, axis: int, count: Size, largest: bool, rounds: int = 0) -> Operand:
    """The positions of the first `count` keys in order, and perhaps of more."""
    length, is_open = data.dims[axis], isinstance(data.dims[axis], pm.Node)
    if not isinstance(count, pm.Node) and 0 < count <= max(_BLOCKS):
        block = next(block for most, block in _BLOCKS.items() if count <= most)
        if rounds < _OPEN_ROUNDS if is_open else length > max(2 * count * block, _FEW_KEYS):
            return _pruned(data, axis, count, block, largest, rounds)
    if is_open:
        sort(data, pm.temp(), origin := pm.temp(), axis, largest)
        return origin
    if length > _MOST_RANKED and not rounds:
        return _by_network(data, axis, largest)
    return _by_rank(data, _numbered(data.dims, axis), axis, count, length, largest)


@template
def top_k(
    data: Operand, values: Operand, positions: Operand, k: Size, axis: int = -1, largest: bool = True
) -> None:
    """The k largest or smallest values along `axis`, in order. Ties go to the first, and NaN is largest."""
    axis = as_axis(axis, len(data.dims))
    length = data.dims[axis]
    with unlisted():
        count = length.name if isinstance(length, pm.Node) else length
        problem = f"k is more than the {count} values on the axis"
        shape = replaced(data.dims, axis, checked_size(at_least(k, 0, "k"), k <= length, problem))
    first = _first(data, axis, k, largest)
    at = result_indices(positions, shape)
    positions[at] = first[at]
    at = result_indices(values, shape)
    values[at] = data[replaced(at, axis, first[at])]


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
    # A symbolic length stays open: it gets every stage, and those that it doesn't need make no step.
    is_open = isinstance(length, pm.Node)
    with (
        pm.loop(0, (_POSITION_BITS if is_open else max(length - 1, 0).bit_length()) - 1) as stage,
        pm.loop(0, pm.where(1 << stage < length, stage, -1) if is_open else stage) as step,
    ):
        partner = i ^ pm.where(step > 0, 1 << (stage - step), (2 << stage) - 1)
        partner = pm.where(partner < length, partner, i)
        other = replaced(at, axis, partner)
        stays = pm.equal(_leads(key, origin, at, other, descending), i < partner)
        key[at], origin[at] = [pm.where(stays, array[at], array[other]) for array in (key, origin)]
    values[at] = data[replaced(at, axis, origin[at])]
    if positions is not None:
        assign(positions, origin)
