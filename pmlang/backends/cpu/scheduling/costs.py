"""The cycles that a kernel takes with given vectors and tiles, from the instructions that it would run."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

from pmlang.backends.cpu.codegen.vectors import SQUARE, can_transpose, step_along
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.scheduling.operands import is_free_padding, is_worth_copying
from pmlang.backends.cpu.scheduling.spaces import TINY, Space, is_heavy, is_long, spaces_of, ungated, unmasked
from pmlang.backends.kernel.form import Kernel, stride
from pmlang.ir import Apply, Checked, Expr, Index, Load, Reduce
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import is_float, is_half
from pmlang.ir.primitives import DOT_PRODUCTS, SEARCHES
from pmlang.ir.traverse import postorder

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
_GANG = 4
_SQUARE_ELEMENT = 0.5  # instructions to load and transpose one
_LINE = 16  # elements
_CACHE_WAY = 4096  # bytes; lanes that lie multiples of it apart evict each other from the first cache
_EVICTED = 10  # instructions that each such lane is worth
_LIGHT = 8  # instructions for each point, which may be written out for a whole line

Sides = dict[Index, int]  # how many values, or vectors, of each index


@dataclass
class _Work:
    """The instructions of a space that depend on one set of its indices."""

    arithmetic: float = 0
    memory: float = 0
    values: int = 0  # loaded


@dataclass
class _Profile:
    """The work at each point of a space, and the cycles of copying its operands beforehand."""

    works: dict[frozenset[Index], _Work]
    copying: float

    def instructions(self, tile: Sides) -> tuple[float, float]:
        """Those of arithmetic, and those of memory."""
        arithmetic = memory = 0.0
        for indices, work in self.works.items():
            copies = _copies(indices, tile)
            arithmetic, memory = arithmetic + copies * work.arithmetic, memory + copies * work.memory
        return arithmetic, memory

    def cycles(self, tile: Sides, latency: int) -> float:
        arithmetic, memory = self.instructions(tile)
        # Long chains of dependent instructions overlap only with those of the same tile.
        chains = sum(work.arithmetic for work in self.works.values())
        return max(arithmetic / 2, memory / 2, latency) + (arithmetic + memory) / 40 + 0.5 + chains / 8

    def streams(self, space: Space, along: Index, tile: Sides) -> int:
        """The rows of a tile that have vectors of their own to load."""
        rows = {index: side for index, side in tile.items() if index is not along}
        if self.works[frozenset(space.loops)].values:
            return math.prod(rows.values())
        loaded = [indices for indices, work in self.works.items() if work.values and along in indices]
        return max((_copies(indices, rows) - 1 for indices in loaded), default=0)


def _width(kernel: Kernel, space: Space, isa: InstructionSet) -> int:
    values: list[Expr] = [load for load in space.loads if is_float(load.dtype)]
    if space.reduction:
        values.append(space.reduction.body)
    values = values or [store.value for store in kernel.stores]
    size = max(4 if is_half(value.dtype) else value.dtype.itemsize for value in values)
    return min(isa.vector_bytes // size, 16)


def _arithmetic(expr: Expr) -> float:
    if isinstance(expr, Reduce):
        term = ungated(expr) if unmasked(expr) is expr.body else unmasked(expr)
        is_fused = (
            expr.op == "add" and isinstance(term, Apply) and term.op in ("mul", "square", *DOT_PRODUCTS)
        )
        return 0 if is_fused else _OPERATIONS.get(expr.op, 1)
    if not isinstance(expr, Apply):
        return 2 * isinstance(expr, Checked)
    return _OPERATIONS.get(expr.op, _ELEMENTARY if is_heavy(expr) else 1)


class CostModel:
    """`hot` is the kernel's busiest space, and a vector of `width` lanes takes `ganged` registers."""

    def __init__(self, kernel: Kernel, isa: InstructionSet, packed: Collection[Expr]) -> None:
        self.kernel, self.isa, self.packed = kernel, isa, packed
        self.spaces = spaces_of(kernel)
        self.hot = self.spaces[0]
        self.has_folds = bool(kernel.all_reductions)
        busy = [space for space in self.spaces if 2 * points(space.loops) > points(self.hot.loops)]
        self.is_heavy = any(is_heavy(part) for space in busy for part in space.parts())
        # A long formula runs on several registers at once, so that their instructions alternate,
        # unless each point has several results to keep.
        fold = self.hot.reduction
        tiny = [axis for axis in (fold.indices if fold else ()) if axis.extent <= TINY]
        is_crowded = any(axis not in load.indices for axis in tiny for load in self.hot.loads)
        is_crowded |= any(
            SQUARE <= axis.extent <= _LINE and stride(kernel.stores[0].target, axis) == 1
            for axis in kernel.axes
        )
        self.ganged = _GANG if self.is_heavy and not is_crowded else 1
        self.width = _width(kernel, self.hot, isa) * self.ganged
        self.unrolled = self._unrolled()
        self._profile, self.crosswise = cache(self._profiled), cache(self._crosswise)

    def _unrolled(self) -> Sides:
        """Small reductions are written out, innermost first, while the code stays small."""
        folds = self.kernel.all_reductions
        unrolled: Sides = {}
        for fold in (fold for fold in folds if not any(map(is_long, postorder(fold)))):
            more = unrolled | {index: index.extent for index in fold.over}
            size = sum(_arithmetic(part) * points(more.keys() & part.indices) for part in self.kernel.parts)
            unrolled = more if size <= _MAX_UNROLLED else unrolled
        return unrolled

    def dependences(self, along: Index | None) -> list[frozenset[Index]]:
        """The sets of indices on which some of the busiest space's work depends."""
        works = self._profile(self.hot, along).works
        return [indices for indices, work in works.items() if work.values or work.arithmetic]

    def _step(self, load: Expr, along: Index | None) -> int | None:
        """From lane to lane. What isn't a load will be one from a table made for the purpose."""
        if along is None or along not in load.indices:
            return 0
        return step_along(load.subscripts[0], along, self.width) if isinstance(load, Load) else 1

    def _crosswise(self, along: Index | None) -> Sides:
        """The sides that let a tile move squares of elements, where its lanes lie in different rows."""
        kernel, sides = self.kernel, dict[Index, int]()
        is_light = sum(map(_arithmetic, kernel.parts)) <= _LIGHT
        is_transposing = not self.hot.reduction and self._step(kernel.stores[0].target, along) == 1
        innermost = [fold.over[-1] for fold in kernel.all_reductions]
        for access in [*kernel.loads, *(store.target for store in kernel.stores)]:
            if not can_transpose(step := self._step(access, along), SQUARE):
                continue
            for index in (index for index in (*kernel.axes, *innermost) if stride(access, index) == 1):
                if index.extent == step and index.extent <= _LINE:  # short rows without gaps
                    sides[index] = index.extent
                elif index.extent >= _LINE and index in kernel.axes and is_transposing:
                    sides[index] = _LINE if is_light else SQUARE
        return sides if _copies(kernel.axes, sides) <= _LINE else {}

    def _access(self, access: Expr, along: Index | None, is_table: bool = False) -> float:
        step = int(along in access.indices) if is_table else self._step(access, along)
        if step in (0, 1):
            return _VECTOR_LOAD if step else 1
        is_far = isinstance(access, Load) and can_transpose(step, SQUARE)
        if is_far and any(self._step(access, index) == 1 for index in self.crosswise(along)):
            return _SQUARE_ELEMENT * self.width / self.ganged
        if step and abs(step) * access.dtype.itemsize % _CACHE_WAY == 0:
            return _EVICTED * self.width
        return min(2 * abs(step) + 1, 2 * self.width) if step else 3 * self.width

    def _is_copied(self, operand: Expr, along: Index | None) -> bool:
        """One that is widened from packed parts lies as any schedule wants it."""
        is_packed = any(part in self.packed for part in postorder(operand))
        return is_worth_copying(operand, self.hot, None if is_packed else along, self.width, is_packed)

    def _profiled(self, space: Space, along: Index | None) -> _Profile:
        fold, loops = space.reduction, frozenset(space.loops)
        operands = space.operands if space is self.hot else []
        copied = [own for own in operands if own not in self.packed and self._is_copied(own, along)]
        tables = frozenset([*copied, *self.packed] if space.loops == self.hot.loops else [])
        works: dict[frozenset[Index], _Work] = defaultdict(_Work)
        inner = fold and (along if along in fold.over else fold.over[-1])
        for part in space.parts(tables):
            work, repeats = works[part.indices & loops], float(points(part.indices - loops))
            if inner and inner not in part.indices and part.indices <= loops:
                repeats /= ceil_div(inner.extent, self.width if inner is along else 1)
            if part in tables or isinstance(part, Load):
                work.memory += repeats * self._access(part, along, part in tables)
                work.values += repeats >= 1
            elif fold and part is fold.body and ungated(fold) is not part:
                continue
            elif not is_long(part) and not is_free_padding(part, space, along):
                work.arithmetic += (
                    repeats * _arithmetic(part) * (points(part.over) if isinstance(part, Reduce) else 1)
                )
        if fold:
            works[loops].arithmetic += _arithmetic(fold)
        else:
            works[loops].memory += sum(2 * self._access(store.target, along) for store in self.kernel.stores)
        if fold and along in fold.over:  # neither side's vectors stay near
            for work in works.values():
                work.memory *= _LONG_VECTORS
        copying = sum(
            min(points(operand.indices), 2 * max(tensor.size for tensor in self.kernel.reads))
            for operand in copied
        )
        return _Profile(works, _COPY * copying)

    def cycles(self, space: Space, along: Index | None, tile: Sides, extents: Mapping[Index, int]) -> float:
        """Those of a whole space. `extents` replaces the extents of indices that are joined."""
        profile, fold = self._profile(space, along), space.reduction
        steps = {index: extents.get(index, index.extent) for index in space.loops}
        if along:
            steps[along] = ceil_div(steps[along], self.width)
        tile = {index: tile[index] for index in space.loops if index in tile}
        total = math.prod(count for index, count in steps.items() if index not in tile) * sum(
            math.prod(count for count, _ in shape)
            * profile.cycles({index: side for index, (_, side) in zip(tile, shape)}, _LATENCY if fold else 0)
            for shape in itertools.product(*(_tiles(steps[index], side) for index, side in tile.items()))
        )
        if along is None:
            return total + profile.copying
        if along.extent % (self.width // self.ganged):
            total *= 1 + 0.5 / steps[along] / self.ganged
        # The last vector takes only the registers that it fills.
        total *= ceil_div(along.extent * self.ganged, self.width) / steps[along]
        if fold and along in fold.over:
            return total + profile.copying + points(fold.indices) * (_ACROSS_LANES + tile.get(along, 1))
        return total * (1 + _NEW_STREAM * profile.streams(space, along, tile)) + profile.copying

    def fits(self, along: Index | None, tile: Sides) -> bool:
        """Whether the tile's code is short, and its results and shared operands are in registers."""
        profile, fold, size = self._profile(self.hot, along), self.hot.reduction, math.prod(tile.values())
        if size > self.isa.registers or max(profile.instructions(tile)) * self.ganged**2 > _MAX_TILE:
            return False
        if fold is None:
            return size * self.ganged <= (self.isa.registers * 3 // 4 if self.has_folds else 4)
        results = sum(
            (1 + (space.reduction.op in SEARCHES)) * _copies(space.loops, tile)
            for space in self.spaces
            if space.reduction and space.reduction.over == fold.over
        )
        sides = [_copies(indices, tile) for indices, work in profile.works.items() if work.values]
        shared = sorted(side for side in sides if side < size)
        spare = 11 if self.is_heavy else 3 if profile.works[frozenset(self.hot.loops)].arithmetic > 1 else 1
        # Without VNNI, the products of pairs wait in a register to be added.
        spare += getattr(fold.body, "op", "") == "dot_pairs" and not self.isa.byte_lanes
        return (results + sum(shared[:-1]) + spare) * self.ganged <= self.isa.registers


def _tiles(steps: int, block: int) -> list[tuple[int, int]]:
    """How many tiles there are of each size."""
    return [(count, side) for count, side in ((steps // block, block), (1, steps % block)) if count and side]


def _copies(indices: Collection[Index], tile: Sides) -> int:
    """How often a tile has something that depends on these indices."""
    return math.prod([side for index, side in tile.items() if index in indices])
