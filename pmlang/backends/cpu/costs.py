"""Choosing vectors and tiles, by counting the instructions that each choice would run."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.nests import Nest, is_heavy, is_long, nests_of
from pmlang.backends.cpu.operands import is_free_padding, is_worth_copying
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.tiles import step_along
from pmlang.backends.kernel.form import Kernel, points, stride
from pmlang.ir import Affine, Apply, Checked, Const, Expr, Index, Load, Quotient, Reduce, Remainder
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import FLOAT16
from pmlang.ir.primitives import SEARCHES

# In instructions, of which a core runs two arithmetic ones and two loads in a cycle.
_OPERATIONS = {"truediv": 6, "sqrt": 8, "rsqrt": 14, "pow": 20, "min": 2, "max": 2, "argmin": 5, "argmax": 5}
_ELEMENTARY = 24
_VECTOR_LOAD = 1.6  # it often comes from the second cache
_LONG_VECTORS = 1.4
_NEW_STREAM = 0.04  # the slowing for each row of a tile that has vectors of its own to load
_COPY = 1.5  # cycles for an element
_LATENCY = 4  # cycles
_ACROSS_LANES = 6  # cycles to fold a vector
_MAX_TILE = 320  # instructions, for the sake of compile time
_MAX_UNROLLED = 1200
TINY = 4
_MAX_CASES = 6
_HOPELESS = 1.3
_GANG = 4
_VECTOR_COUNTS = (2, 3, 4, 8)
_ROW_COUNTS = (2, 3, 4, 5, 6, 8)  # each row takes an address register


@dataclass
class _Work:
    """The instructions of a nest that depend on one set of its indices."""

    arithmetic: float = 0
    memory: float = 0
    values: int = 0  # loaded


Profile = dict[frozenset[Index], _Work]


def ranked(kernel: Kernel, isa: InstructionSet, packed: Collection[Expr] = ()) -> list[Schedule]:
    """Schedules, best first. Operands that will be `packed` suit any of them."""
    neutral = kernel.renamed(kernel.neutral_names())
    return _ranked(
        neutral, isa, frozenset(new for old, new in zip(kernel.parts, neutral.parts) if old in packed)
    )


@lru_cache(256)  # layers repeat
def _ranked(kernel: Kernel, isa: InstructionSet, packed: frozenset[Expr]) -> list[Schedule]:
    model = _Model(kernel, isa, packed)
    hopes = sorted(((model.hope(each), each) for each in model.vector_choices()), key=lambda pair: pair[0])
    hopeful = [vectors for hope, vectors in hopes[:3] if hope <= _HOPELESS * hopes[0][0]]
    return sorted(
        (each for vectors in hopeful for each in model.tilings(vectors)), key=lambda each: each.cycles
    )


def _width(kernel: Kernel, nest: Nest, isa: InstructionSet) -> int:
    values: list[Expr] = [each for each in nest.loads if each.dtype.kind == "f"]
    values += (
        [nest.reduction.body] if nest.reduction else [] if values else [each.value for each in kernel.stores]
    )
    size = max(4 if each.dtype == FLOAT16 else each.dtype.itemsize for each in values)
    return min(isa.vector_bytes // size, 16)


def _arithmetic(expr: Expr) -> float:
    if isinstance(expr, Reduce):
        is_fused = expr.op == "add" and isinstance(expr.body, Apply) and expr.body.op in ("mul", "square")
        return 0 if is_fused else _OPERATIONS.get(expr.op, 1)
    if not isinstance(expr, Apply):
        return 2 * isinstance(expr, Checked)
    return _OPERATIONS.get(expr.op, _ELEMENTARY if is_heavy(expr) else 1)


def cases_of(kernel: Kernel) -> dict[Index, int]:
    """The axes whose value or remainder picks one of a few formulas, with the tile that settles it."""
    periods: dict[Index, int] = {}
    for part in kernel.parts:
        match part:
            case Apply("where", (Apply("eq", (Affine(((atom, 1),)), Const())), Apply(), _)):
                match atom:
                    case Index(_, period) as axis if axis in kernel.axes:
                        periods[axis] = period
                    case Remainder(Affine(((Index() as axis, 1),)), period) if axis in kernel.axes:
                        periods[axis] = period
    short = {axis: period for axis, period in periods.items() if period <= _MAX_CASES}
    return dict(list(short.items())[:2])


def _phases(kernel: Kernel) -> list[Index]:
    """Tiny axes that are divided, or along which results lie side by side. A tile takes all of each."""
    divided = {
        index for each in kernel.parts if isinstance(each, Quotient | Remainder) for index in each.indices
    }
    tiny = [axis for axis in kernel.axes if axis.extent <= TINY]
    return [axis for axis in tiny if axis in divided or stride(kernel.stores[0].target, axis) == 1][-2:]


class _Model:
    def __init__(self, kernel: Kernel, isa: InstructionSet, packed: Collection[Expr]) -> None:
        self.kernel, self.isa, self.packed = kernel, isa, packed
        self.nests = nests_of(kernel)
        self.hot = self.nests[0]
        busy = [each for each in self.nests if 2 * points(each.loops) > points(self.hot.loops)]
        self.is_heavy = any(is_heavy(part) for each in busy for part in each.parts())
        # A long formula runs on several registers at once, so that their instructions alternate,
        # unless each point has several results to keep.
        fold = self.hot.reduction
        is_crowded = fold is not None and any(axis.extent <= TINY for axis in fold.indices)
        self.ganged = _GANG if self.is_heavy and not is_crowded else 1
        self.width = _width(kernel, self.hot, isa) * self.ganged
        self.unrolled = self._unrolled()
        self.cases = {} if self.hot.reduction else cases_of(kernel)
        self.phases = _phases(kernel)
        self._profiles: dict[tuple[Nest, Index | None], tuple[Profile, float]] = {}

    def _unrolled(self) -> dict[Index, int]:
        """Small reductions are written out, innermost first, while the code stays small."""
        small = [each for each in self.kernel.parts if isinstance(each, Reduce) and not is_long(each)]
        unrolled: dict[Index, int] = {}
        for each in small:
            more = unrolled | {index: index.extent for index in each.over}
            size = sum(_arithmetic(part) * points(more.keys() & part.indices) for part in self.kernel.parts)
            unrolled = more if size <= _MAX_UNROLLED else unrolled
        return unrolled

    def _lane_choices(self, nest: Nest) -> list[Index]:
        fold = nest.reduction
        ordered = fold.over[:-1] if fold and fold.op in SEARCHES else ()
        small = {
            index
            for each in self.kernel.parts
            if isinstance(each, Reduce) and not is_long(each)
            for index in each.over
        }
        return [
            index
            for index in reversed(nest.loops)
            if index not in ordered and index not in small and index not in self.cases
        ]

    def vector_choices(self) -> Iterator[list[Index]]:
        """Each choice for the busiest nest, with the best that it leaves for the others."""
        for first in self._lane_choices(self.hot):
            chosen = [first]
            for number, nest in enumerate(self.nests):
                taken = {
                    index
                    for each in self.nests
                    if not set(chosen).isdisjoint(each.loops)
                    for index in each.loops
                }
                free = [index for index in self._lane_choices(nest) if index not in taken]
                if number and free and set(chosen).isdisjoint(nest.loops):
                    chosen.append(min(free, key=lambda index: self._cycles(nest, index, {}, {})))
            yield chosen
        if not self._lane_choices(self.hot) or any(each.base for each in self.kernel.stores):
            yield []

    def _access(self, load: Expr, along: Index | None, is_copied: bool = False) -> float:
        step: int | None = int(along in load.indices)
        if along and step and isinstance(load, Load) and not is_copied:
            step = step_along(load.subscripts[0], along, self.width)
        if step in (0, 1):
            return _VECTOR_LOAD if step else 1
        return min(2 * abs(step) + 1, 2 * self.width) if step else 3 * self.width

    def _profile(self, nest: Nest, along: Index | None) -> tuple[Profile, float]:
        """The work at each point, and the cycles of copying operands beforehand."""
        if (nest, along) in self._profiles:
            return self._profiles[nest, along]
        operands = nest.operands if nest is self.hot else []
        copied = [
            e for e in operands if e not in self.packed and is_worth_copying(e, nest, along, self.width)
        ]
        leaves = frozenset([*copied, *self.packed]) if nest is self.hot else frozenset()
        profile: Profile = defaultdict(_Work)
        loops = frozenset(nest.loops)
        for part in nest.parts(leaves):
            work, repeats = profile[part.indices & loops], float(points(part.indices - loops))
            if nest.reduction and nest.reduction.over[-1] not in part.indices and not part.indices - loops:
                repeats /= nest.reduction.over[-1].extent
            if part in leaves or isinstance(part, Load):
                work.memory += repeats * self._access(part, along, part in leaves)
                work.values += repeats >= 1
            elif not is_long(part) and not is_free_padding(part, nest, along):
                work.arithmetic += (
                    repeats * _arithmetic(part) * (points(part.over) if isinstance(part, Reduce) else 1)
                )
        if nest.reduction:
            profile[loops].arithmetic += _arithmetic(nest.reduction)
        else:
            profile[loops].memory += sum(2 * self._access(each.target, along) for each in self.kernel.stores)
        if nest.reduction and along in nest.reduction.over:  # neither side's vectors stay near
            for work in profile.values():
                work.memory *= _LONG_VECTORS
        copying = sum(
            min(points(each.indices), 2 * max(t.size for t in self.kernel.reads)) for each in copied
        )
        return self._profiles.setdefault((nest, along), (profile, _COPY * copying))

    def _cycles(
        self, nest: Nest, along: Index | None, blocks: dict[Index, int], extents: dict[Index, int]
    ) -> float:
        profile, copying = self._profile(nest, along)
        steps = {index: extents.get(index, index.extent) for index in nest.loops}
        if along:
            steps[along] = ceil_div(steps[along], self.width)
        tiled = [index for index in nest.loops if index in blocks]
        others = math.prod(count for index, count in steps.items() if index not in blocks)
        total = 0.0
        for shape in itertools.product(*(_tiles(steps[index], blocks[index]) for index in tiled)):
            sides = {index: side for index, (_, side) in zip(tiled, shape)}
            arithmetic, memory = _instructions(profile, sides)
            cycles = (
                max(arithmetic / 2, memory / 2, _LATENCY if nest.reduction else 0)
                + (arithmetic + memory) / 40
                + 0.5
            )
            # Long chains of dependent instructions overlap only with those of the same tile.
            chains = sum(work.arithmetic for work in profile.values())
            total += math.prod(count for count, _ in shape) * (cycles + chains / 8)
        if along and along.extent % (self.width // self.ganged):
            total *= 1 + 0.5 / steps[along] / self.ganged
        if (
            along
            and not (nest.reduction and along in nest.reduction.over)
            and profile[frozenset(nest.loops)].values
        ):
            total *= 1 + _NEW_STREAM * math.prod(blocks[index] for index in tiled if index is not along)
        if nest.reduction and along in nest.reduction.over:
            copying += points(nest.reduction.indices) * (_ACROSS_LANES + blocks.get(along, 1))
        if along:  # the last vector takes only the registers that it fills
            total *= -(-along.extent * self.ganged // self.width) / steps[along]
        return total * others + copying

    def _fits(self, along: Index | None, blocks: dict[Index, int]) -> bool:
        """Whether the tile's code is short, and its results and shared operands are in registers."""
        profile, _ = self._profile(self.hot, along)
        if (
            math.prod(blocks.values()) > self.isa.registers
            or max(_instructions(profile, blocks)) * self.ganged**2 > _MAX_TILE
        ):
            return False
        fold = self.hot.reduction
        size = math.prod(blocks.values())
        if fold is None:
            has_sums = any(isinstance(each, Reduce) for each in self.kernel.parts)
            return size * self.ganged <= (self.isa.registers * 3 // 4 if has_sums else 4)
        results = sum(
            (1 + (each.reduction.op in SEARCHES)) * math.prod(blocks.get(index, 1) for index in each.loops)
            for each in self.nests
            if each.reduction and each.reduction.over == fold.over
        )
        sides = [
            math.prod(blocks.get(index, 1) for index in indices)
            for indices, work in profile.items()
            if work.values
        ]
        shared = sorted(side for side in sides if side < size)
        spare = 11 if self.is_heavy else 3 if profile[frozenset(self.hot.loops)].arithmetic > 1 else 1
        return (results + sum(shared[:-1]) + spare) * self.ganged <= self.isa.registers

    def _sides(self, along: Index | None) -> tuple[list[list[Index]], dict[Index, int]]:
        """The runs of indices that a tile may span, and the tiny axes that it takes whole."""
        profile, _ = self._profile(self.hot, along)
        over = self.hot.reduction.over if self.hot.reduction else ()
        busy = [indices for indices, work in profile.items() if work.values or work.arithmetic]
        runs: dict[tuple[bool, ...], list[Index]] = {}
        for index in self.hot.loops:
            if index is not along and index not in over and index not in self.unrolled:
                runs.setdefault((*(index in each for each in busy), index in self.kernel.axes), []).append(
                    index
                )
        # Rows that share nothing still overlap their latencies, which a long row does by itself.
        is_short = self.hot.reduction and not (
            along in over and along and along.extent >= 8 * self.width // self.ganged
        )
        has_sums = any(isinstance(each, Reduce) for each in self.kernel.parts)
        sides = [run for uses, run in runs.items() if not all(uses[:-1]) or is_short] if has_sums else []
        tiny = [
            run[0] for run in sides if len(run) == 1 and run[0].extent <= TINY and run[0] in self.kernel.axes
        ]
        whole = {index: index.extent for index in [*tiny[-1:], *self.phases] if index is not along}
        return [run for run in sides if run[0] not in whole], whole

    def hope(self, vectors: list[Index]) -> float:
        """The cycles that some lanes would take if registers were plenty."""
        sides, whole = self._sides(vectors[0] if vectors else None)
        blocks = whole | dict.fromkeys([*vectors[:1], *(run[-1] for run in sides[-2:])], 4)
        return self._costed(vectors, blocks, []).cycles

    def tilings(self, vectors: list[Index]) -> Iterator[Schedule]:
        if self.cases:
            yield self._costed(vectors, self.cases, [])
            return
        along = vectors[0] if vectors else None
        sides, whole = self._sides(along)
        options = [[(run, count) for count in _ROW_COUNTS if count <= points(run)] for run in sides[-2:]]
        if along:
            counts = _VECTOR_COUNTS if self.hot.reduction else _VECTOR_COUNTS[:-1]
            options.append([([along], count) for count in counts if (count - 1) * self.width < along.extent])
        else:
            options.append(
                [
                    ([axis], TINY)
                    for axis in self.kernel.axes[-1:]
                    if axis.extent > TINY and not self.hot.reduction
                ]
            )
        singles = [(each,) for option in options for each in option]
        pairs = [pair for a, b in itertools.combinations(options, 2) for pair in itertools.product(a, b)]
        for choice in [(), *singles, *pairs]:
            blocks = whole | {run[-1]: count for run, count in choice}
            if not choice or self._fits(along, blocks):
                yield self._costed(vectors, blocks, self._joined(choice))

    def _joined(self, choice: Sequence[tuple[list[Index], int]]) -> list[Index]:
        """Rows are joined so that tiles come out whole, where a reduction's loop hides the divisions."""
        for run, count in choice:
            if self.hot.reduction and len(run) > 1 and run[-1].extent % count and run[-1] in self.kernel.axes:
                return run
        return []

    def _costed(self, vectors: list[Index], blocks: dict[Index, int], joined: list[Index]) -> Schedule:
        extents = dict.fromkeys(joined, 1) | dict.fromkeys(joined[-1:], points(joined))
        # The other nests have no tiles to choose, but overlap a few vectors if they have lanes of their own.
        blocks = (
            dict.fromkeys(vectors[1:], max((2 if math.prod(blocks.values()) > 1 else 4) // self.ganged, 1))
            | blocks
        )
        cycles = 0.0
        for nest in self.nests:
            along = next((index for index in vectors if index in nest.loops), None)
            cycles += self._cycles(nest, along, blocks, extents)
        counts = tuple(sorted((index.number, count) for index, count in (self.unrolled | blocks).items()))
        numbers = tuple(index.number for index in vectors)
        return Schedule(self.width, numbers, counts, tuple(index.number for index in joined), cycles=cycles)


def _tiles(steps: int, block: int) -> list[tuple[int, int]]:
    """How many tiles there are of each size."""
    return [(count, side) for count, side in ((steps // block, block), (1, steps % block)) if count and side]


def _instructions(profile: Profile, sides: dict[Index, int]) -> tuple[float, float]:
    arithmetic = memory = 0.0
    for indices, work in profile.items():
        copies = math.prod([side for index, side in sides.items() if index in indices])
        arithmetic, memory = arithmetic + copies * work.arithmetic, memory + copies * work.memory
    return arithmetic, memory
