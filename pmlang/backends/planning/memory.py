"""Sharing buffers among the tensors that a plan's steps hand to each other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from pmlang.ir import Tensor
from pmlang.ir.sizes import heuristic, room_for

# A buffer serves a tensor this many times smaller than itself, at most.
_MAX_WASTE = 4


def shared_buffers(
    pairs: Iterable[tuple[Tensor, Tensor]], results: Collection[Tensor]
) -> dict[Tensor, Tensor]:
    """For tensors that share a buffer, pair by pair, the one that stands for them: a result, if any."""
    families: dict[Tensor, list[Tensor]] = {}
    for pair in pairs:
        smaller, larger = sorted((families.setdefault(tensor, [tensor]) for tensor in pair), key=len)
        if smaller is not larger:
            larger += smaller
            families |= dict.fromkeys(smaller, larger)
    heads = {id(families[tensor]): tensor for tensor in results if tensor in families}
    return {tensor: heads.get(id(family), family[0]) for tensor, family in families.items()}


def assign_buffers(
    arguments: Sequence[Sequence[Tensor]], outside: Collection[Tensor], size_of: Callable[[Tensor], int]
) -> tuple[dict[Tensor, int], list[int]]:
    """The buffer of each tensor that isn't `outside`, and each buffer's size, given each step's tensors."""
    last_use = {tensor: step for step, tensors in enumerate(arguments) for tensor in tensors}
    places: dict[Tensor, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for step, tensors in enumerate(arguments):
        for tensor in tensors:
            if tensor not in outside and tensor not in places:
                places[tensor] = _take(free, sizes, size_of(tensor))
        free += [
            places[tensor]
            for tensor in dict.fromkeys(tensors)
            if tensor in places and last_use[tensor] == step
        ]
    return places, sizes


@heuristic
def _take(free: list[int], sizes: list[int], needed: int) -> int:
    """The free buffer nearest in size, grown if need be, or else a new one."""
    near = [place for place in free if needed <= _MAX_WASTE * sizes[place] <= _MAX_WASTE**2 * needed]
    near = [place for place in near if room_for(sizes[place], needed) in (sizes[place], needed)]
    if not near:
        sizes.append(needed)
        return len(sizes) - 1
    chosen = min(near, key=lambda place: (sizes[place] < needed, abs(sizes[place] - needed)))
    free.remove(chosen)
    sizes[chosen] = room_for(sizes[chosen], needed)
    return chosen
