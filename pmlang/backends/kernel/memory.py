"""Sharing buffers among the tensors that a plan's steps hand to each other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from pmlang.ir import Tensor

# A buffer serves a tensor this many times smaller than itself, at most.
_MAX_WASTE = 4


def updated_in_place(bases: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """For each base of a store, the last tensor that its buffer becomes. `bases` is in order of writing."""
    last: dict[Tensor, Tensor] = {}
    for out, base in reversed(list(bases.items())):
        last[base] = last.get(out, out)
    return last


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
        free += [places[each] for each in dict.fromkeys(tensors) if each in places and last_use[each] == step]
    return places, sizes


def _take(free: list[int], sizes: list[int], needed: int) -> int:
    """The free buffer nearest in size, grown if need be, or else a new one."""
    near = [each for each in free if needed <= _MAX_WASTE * sizes[each] <= _MAX_WASTE**2 * needed]
    if not near:
        sizes.append(needed)
        return len(sizes) - 1
    chosen = min(near, key=lambda each: (sizes[each] < needed, abs(sizes[each] - needed)))
    free.remove(chosen)
    sizes[chosen] = max(sizes[chosen], needed)
    return chosen
