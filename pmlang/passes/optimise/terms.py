"""The algebra that the optimiser rewrites, and what each of its operations costs.

A set of indices is a bit mask. Terms hold no extents, so layers of one form share one e-graph.

    Leaf      an expression that the rules don't look into
    Dot       the sum of a * b over some indices; over none, the product
    Sum       the sum of a
    Add, Div  elementwise
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from pmlang.passes.precompute import MAX_GROWTH

# In multiply-adds: starting a reduction, and bringing in one element of its operands.
LAUNCH = 1 << 15
_FETCH = 4


class Term(NamedTuple):
    op: str
    over: int  # the indices that it sums along; for a Leaf, its number
    operands: tuple[Term, ...]
    free: int
    is_fixed: bool  # whether it depends on weights and constants alone


def make(op: str, over: int, *operands: Term) -> Term:
    free = (operands[0].free | operands[-1].free) & ~over
    return Term(op, over, operands, free, operands[0].is_fixed and operands[-1].is_fixed)


def parts(term: Term) -> Iterator[Term]:
    pending = [term]
    while pending:
        yield (term := pending.pop())
        pending += term.operands


@lru_cache(maxsize=4096)
def members(mask: int) -> tuple[int, ...]:
    return tuple(number for number in range(mask.bit_length()) if mask >> number & 1)


class Costs:
    """The work of terms at each call, given the extent of each index."""

    def __init__(self, extents: tuple[int, ...]) -> None:
        self.extents = extents
        self.size = cache(self._size)

    def _size(self, mask: int) -> int:
        return math.prod([self.extents[number] for number in members(mask)])

    def own(self, term: Term) -> float:
        """The cost of a term's last operation."""
        if term.op == "Leaf":
            return 0
        size, fetched = self.size(term.free), sum([self.size(operand.free) for operand in term.operands])
        if term.is_fixed:  # done once, if its result is small enough to keep
            return 1 if size <= MAX_GROWTH * fetched else math.inf
        if term.op in ("Dot", "Sum") and term.over:
            return LAUNCH + self.size(term.free | term.over) + _FETCH * fetched
        return size

    def of_checking(self, term: Term) -> float:
        """The cost of one more pass over each operand that changes with the call."""
        leaves = {part for part in parts(term) if part.op == "Leaf" and not part.is_fixed}
        return sum(LAUNCH + 2 * _FETCH * self.size(leaf.free) for leaf in leaves)

    def total(self, term: Term) -> float:
        return sum(map(self.own, parts(term)))
