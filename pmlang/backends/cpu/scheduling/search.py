"""Listing the vectors and tiles that a kernel might have, in the order of their costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.scheduling.costs import CostModel, Sides
from pmlang.backends.cpu.scheduling.schedule import Schedule
from pmlang.backends.cpu.scheduling.spaces import TINY, Space, is_long
from pmlang.backends.kernel.form import Kernel, ragged_indices, range_margins, stride, typical
from pmlang.ir import Expr, Index, Quotient, Remainder
from pmlang.ir.affine import points
from pmlang.ir.primitives import SEARCHES

_MOST_LANE_CHOICES = 3
_HOPELESS = 1.3  # times the cycles of the best choice of lanes
_VECTOR_COUNTS = (2, 3, 4, 8)
_ROW_COUNTS = (2, 3, 4, 5, 6, 8)  # each row takes an address register


class _Side(NamedTuple):
    """So many values of the last of a run of indices, which the operands don't tell apart."""

    run: list[Index]
    size: int


def ranked(kernel: Kernel, isa: InstructionSet, packed: Collection[Expr] = ()) -> list[Schedule]:
    """Schedules, best first. Operands that will be `packed` suit any of them."""
    kernel, packed = kernel.typical, [*map(typical, packed)] if kernel.scope else packed
    neutral = kernel.renamed(kernel.neutral_names())
    own = frozenset(new for old, new in zip(kernel.parts, neutral.parts) if old in packed)
    return _ranked(neutral, isa, own)


@lru_cache(256)  # layers repeat
def _ranked(kernel: Kernel, isa: InstructionSet, packed: frozenset[Expr]) -> list[Schedule]:
    search = _Search(kernel, CostModel(kernel, isa, packed))
    hopes = sorted(
        ((search.hope(choice), choice) for choice in search.vector_choices()), key=lambda pair: pair[0]
    )
    hopeful = [vectors for hope, vectors in hopes[:_MOST_LANE_CHOICES] if hope <= _HOPELESS * hopes[0][0]]
    schedules = [schedule for vectors in hopeful for schedule in search.tilings(vectors)]
    return sorted(schedules, key=lambda candidate: candidate.cycles)


def _phases(kernel: Kernel) -> list[Index]:
    """Tiny axes that are divided, or along which results lie side by side. A tile takes all of each."""
    divided = {
        index for part in kernel.parts if isinstance(part, Quotient | Remainder) for index in part.indices
    }
    tiny = [axis for axis in kernel.axes if axis.extent <= TINY]
    return [axis for axis in tiny if axis in divided or stride(kernel.stores[0].target, axis) == 1][-2:]


class _Search:
    def __init__(self, kernel: Kernel, model: CostModel) -> None:
        self.kernel, self.model, self.hot, self.fold = kernel, model, model.hot, model.hot.reduction
        self.phases = _phases(kernel)
        self.ragged = ragged_indices(kernel)  # their rows share nothing, and may be short
        # Their ranges move, and would often cut a long tile.
        self.bounded = {index for margin in range_margins(kernel) for index in margin.indices}
        self.short = {
            index for reduction in kernel.all_reductions if not is_long(reduction) for index in reduction.over
        }

    def _lane_choices(self, space: Space) -> list[Index]:
        fold = space.reduction
        barred = {*self.short, *self.ragged, *(fold.over[:-1] if fold and fold.op in SEARCHES else ())}
        return [index for index in reversed(space.loops) if index not in barred]

    def vector_choices(self) -> Iterator[list[Index]]:
        """Each choice for the busiest space, with the best that it leaves for the others."""
        for first in self._lane_choices(self.hot):
            chosen = [first]
            for space in self.model.spaces[1:]:
                served = [space for space in self.model.spaces if not set(chosen).isdisjoint(space.loops)]
                taken = {index for space in served for index in space.loops}
                free = [index for index in self._lane_choices(space) if index not in taken]
                if free and space not in served:
                    chosen.append(min(free, key=lambda index: self.model.cycles(space, index, {}, {})))
            yield chosen
        if not self._lane_choices(self.hot) or any(store.base for store in self.kernel.stores):
            yield []

    def hope(self, vectors: list[Index]) -> float:
        """The cycles that some lanes would take if registers were plenty."""
        runs, whole = self._spans(vectors[0] if vectors else None)
        tile = whole | dict.fromkeys([*vectors[:1], *(run[-1] for run in runs[-2:])], 4)
        return self._costed(vectors, tile).cycles

    def tilings(self, vectors: list[Index]) -> Iterator[Schedule]:
        """With no side, with one, and with two."""
        along = vectors[0] if vectors else None
        runs, whole = self._spans(along)
        options = [[_Side(run, size) for size in _ROW_COUNTS if size <= points(run)] for run in runs[-2:]]
        options.append(self._innermost_sides(along))
        singles = [(schedule,) for option in options for schedule in option]
        pairs = [pair for a, b in itertools.combinations(options, 2) for pair in itertools.product(a, b)]
        for sides in [(), *singles, *pairs]:
            tile = whole | {run[-1]: size for run, size in sides}
            if not sides or self.model.fits(along, tile):
                yield self._costed(vectors, tile, self._joined(sides))

    def _innermost_sides(self, along: Index | None) -> list[_Side]:
        if along is None:
            return [
                _Side([axis], TINY) for axis in self.kernel.axes[-1:] if axis.extent > TINY and not self.fold
            ]
        sizes = _VECTOR_COUNTS if self.fold and along not in self.bounded else _VECTOR_COUNTS[:-1]
        return [_Side([along], size) for size in sizes if (size - 1) * self.model.width < along.extent]

    def _spans(self, along: Index | None) -> tuple[list[list[Index]], Sides]:
        """The runs of indices that a tile may span, and the tiny axes that it takes whole."""
        model, axes, over = self.model, self.kernel.axes, self.fold.over if self.fold else ()
        busy = model.dependences(along)
        by_use: dict[tuple[tuple[bool, ...], bool], list[Index]] = {}
        for index in self.hot.loops if model.has_folds else ():
            if index is not along and index not in over and index not in {*model.unrolled, *self.ragged}:
                by_use.setdefault((tuple(index in space for space in busy), index in axes), []).append(index)
        # Rows that share nothing still overlap their latencies, which a long row does by itself.
        is_long_row = along is not None and along in over and along.extent >= 8 * model.width // model.ganged
        runs = [run for (uses, _), run in by_use.items() if not all(uses) or (self.fold and not is_long_row)]
        sharing = [run for (uses, _), run in by_use.items() if not all(uses)]
        runs = sharing if sum(map(points, sharing)) > 2 * TINY else runs
        tiny = [run[0] for run in runs if len(run) == 1 and run[0].extent <= TINY and run[0] in axes]
        whole = {index: index.extent for index in [*tiny[-1:], *self.phases] if index is not along}
        whole |= model.crosswise(along)
        return [run for run in runs if whole.keys().isdisjoint(run)], whole

    def _joined(self, sides: Sequence[_Side]) -> Sequence[Index]:
        """Rows are joined so that tiles come out whole, where a reduction's loop hides the divisions."""
        for run, size in sides:
            if self.fold and len(run) > 1 and run[-1].extent % size and run[-1] in self.kernel.axes:
                return run if self.bounded.isdisjoint(run) else ()
        return ()

    def _costed(self, vectors: list[Index], tile: Sides, joined: Sequence[Index] = ()) -> Schedule:
        model = self.model
        extents = dict.fromkeys(joined, 1) | dict.fromkeys(joined[-1:], points(joined))
        # The other spaces have no tiles to choose, but overlap a few vectors if they have lanes of their own.
        overlap = max((2 if math.prod(tile.values()) > 1 else 4) // model.ganged, 1)
        tile = dict.fromkeys(vectors[1:], overlap) | tile
        cycles = sum(
            model.cycles(
                space, next((index for index in vectors if index in space.loops), None), tile, extents
            )
            for space in model.spaces
        )
        blocks = tuple(sorted((index.number, count) for index, count in (model.unrolled | tile).items()))
        numbers = [tuple(index.number for index in choice) for choice in (vectors, joined)]
        return Schedule(model.width, numbers[0], blocks, numbers[1], cycles=cycles)
