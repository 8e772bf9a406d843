"""The parts of a statement's box that its guard leaves, so that the rest is never visited."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pmlang.ir import Affine, Expr, Index, Statement, affine, build
from pmlang.ir.affine import points
from pmlang.ir.guards import conjuncts, facts, first_of_lazy_and
from pmlang.reference.block import Block, Scope

# Rows whose bounds differ share a block of this many points, which is about what a NumPy call costs.
_RAGGED_BLOCK = 1 << 13


class _Bound(NamedTuple):
    """index * by + rest >= 0, where `rest` has no later index."""

    by: int
    rest: Affine


class Bounds:
    """A guard, sorted into conditions on the whole statement, bounds on its indices, and what remains."""

    def __init__(self, statement: Statement, guard: Expr) -> None:
        self._loops, own = statement.loops, frozenset(statement.loops)
        self._conditions: list[Expr] = []
        self._bounds: list[list[_Bound]] = [[] for _ in statement.loops]
        self._ragged: set[Index] = set()  # the indices that another's bounds depend on
        remaining = []
        for test in conjuncts(guard):
            if own.isdisjoint(test.indices):
                self._conditions.append(test)
                continue
            if (lazy := first_of_lazy_and(test)) is not None:
                for margin in facts([(lazy, True)]):
                    self._add(margin, own)
            is_order = getattr(test, "op", "") in ("lt", "le", "gt", "ge", "eq")
            margins = facts([(test, True)]) if is_order else []
            is_kept = [not self._add(margin, own) for margin in margins]
            if not margins or any(is_kept):
                remaining.append(test)
        self.remaining = build.all_of(remaining)

    def _add(self, margin: Affine, own: frozenset[Index]) -> bool:
        """Note the bound that a margin gives. Returns whether the ranges then make it true everywhere."""
        if not (used := margin.indices & own):
            return False
        last = max(used, key=lambda index: index.number)
        rest = margin - affine(last) * margin.coefficient(last)
        if last in rest.indices:
            return False
        self._bounds[last.number].append(_Bound(margin.coefficient(last), rest))
        self._ragged |= used - {last}
        return len(used) == 1

    def boxes(self, scope: Scope) -> Iterator[Sequence[range]]:
        """Boxes that hold every point where the guard holds, in row-major order."""
        if not points(self._loops):
            return
        if self._conditions and not all(map(Block((), scope).checked_value, self._conditions)):
            return
        pending = [[range(index.extent) for index in self._loops]]
        while pending:
            ranges = pending.pop()
            if (axis := self._narrow(ranges, scope)) is not None:
                middle = len(ranges[axis]) // 2
                halves = (ranges[axis][middle:], ranges[axis][:middle])
                pending += [[*ranges[:axis], half, *ranges[axis + 1 :]] for half in halves]
            elif all(ranges):
                yield ranges

    def _narrow(self, ranges: list[range], scope: Scope) -> int | None:
        """Shrink each range to what some point needs. Returns the axis to cut, if the box is still loose."""
        for number, bounds in enumerate(self._bounds):
            if not all(ranges[:number]):
                return None
            if any(rest.can_fail for _, rest in bounds) and (axis := self._cut(ranges[:number])) is not None:
                return axis
            start, stop = ranges[number].start, ranges[number].stop
            for by, rest in bounds:
                most = int(Block(ranges, scope).checked_value(rest).max())
                start, stop = (
                    (max(start, -(most // by)), stop) if by > 0 else (start, min(stop, most // -by + 1))
                )
            ranges[number] = range(start, stop)
        return self._cut(ranges)

    def _cut(self, ranges: Sequence[range]) -> int | None:
        long = [number for number, steps in enumerate(ranges) if len(steps) > 1]
        is_ragged = any(self._loops[number] in self._ragged for number in long)
        return long[0] if is_ragged and math.prod(map(len, ranges)) > _RAGGED_BLOCK else None
