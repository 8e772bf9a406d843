"""The recipe for contractions that are nested in folds, as flash attention's scores are.

A workgroup goes along its rows a tile of columns at a time, and folds each tile as it is made. Each thread
folds its own columns, and the threads of a row join their results at the end. Weighted sums too wide for that
are a second product, in which each thread has a share of the width.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.scheduling.threads import (
    Team,
    all_reduce,
    below,
    cleared,
    unrolled,
)
from pmlang.backends.gpu.scheduling.tiled import (
    PADDING,
    Side,
    Staged,
    Tile,
    Tiled,
    Tiling,
    access,
    tile_bytes,
)
from pmlang.backends.kernel.contraction import Nested, Weighted, online_weight
from pmlang.backends.kernel.form import Kernel
from pmlang.backends.loops.nest import (
    Barrier,
    For,
    Memory,
    Node,
    allocate,
    assign,
    block,
    when,
)
from pmlang.ir import Expr, Index, Load, Reduce, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import TRUE, as_value
from pmlang.ir.dtypes import FLOAT32
from pmlang.ir.traverse import replace_parts, substitute

_KEYS_UNROLLED = 8
_MOST_HELD = 48  # words of weighted sums, beside a block's 32 scores and their 32 weights


def holds_width(schedule: Tiled, nested: Nested) -> bool:
    """Whether each thread has registers for the whole width of the weighted sums."""
    return schedule.thread_rows * points(nested.width) * len(nested.weighted) <= _MOST_HELD


def thread_width(schedule: Tiled, nested: Nested) -> int:
    """How much of a weighted sum's width a thread has: all of it, or its share in whole vectors."""
    width = points(nested.width)
    return width if holds_width(schedule, nested) else ceil_div(width, 4 * schedule.lanes) * 4


def weighted_bytes(schedule: Tiled, nested: Nested) -> int:
    """The most workgroup memory that the weighted sums take."""
    width = thread_width(schedule, nested)
    if holds_width(schedule, nested):
        return len(nested.weighted) * tile_bytes(FLOAT32, schedule.columns, width)
    layouts = {access(total.value, nested.width, nested.columns) for total in nested.weighted}
    lengths = [schedule.rows, *[width * schedule.lanes] * len(layouts)]  # values read alike share a tile
    return sum(tile_bytes(FLOAT32, length, schedule.columns // schedule.slices) for length in lengths)


def nested_nest(
    kernel: Kernel, nested: Nested, schedule: Tiled, capabilities: Capabilities, part: Index | None
) -> Node:
    """`nested` is the structure of the whole kernel, of which `kernel` may be the first half of a split."""
    return _NestedTiling(nested, schedule, capabilities, part).nest(kernel)


class _NestedTiling(Tiling):
    def __init__(
        self, nested: Nested, schedule: Tiled, capabilities: Capabilities, part: Index | None
    ) -> None:
        super().__init__(nested, schedule, capabilities, part)
        self._nested, self._team = nested, Team(self.lane, schedule.lanes)
        self._tile = self.grid.index("keys", ceil_div(nested.sizes[2], schedule.columns))
        self._columns = self.columns(nested.columns, affine(self._tile))
        self._holds_width, count = holds_width(schedule, nested), thread_width(schedule, nested)
        if self._holds_width:
            place = affine(index := self.grid.index("width", count))
            self._width = Side(nested.width, affine(0), count, index, place, place, TRUE)
        else:
            self._width = self.side(nested.width, affine(0), count * schedule.lanes, count, self.lane)
        self._wide = [weighted.total for weighted in nested.weighted]
        self._folds = {
            fold: self.totals(fold, self.rows, *[self._width] * (fold in self._wide)) for fold in nested.folds
        }
        self._known: dict[Expr, Expr] = {}  # the parts of a term that are in registers

    def nest(self, kernel: Kernel) -> Node:
        nested, folds, rows = self._nested, self._folds, self.rows
        results = {key: value for totals in folds.values() for key, value in totals.results.items()}
        if nested.peak is not None and self.schedule.parts == 1:
            # A row that is all masked has the weights exp(-inf + inf). Joining parts gives that by itself.
            is_empty = build.apply("eq", folds[nested.peak].state[0], build.constant(-math.inf, FLOAT32))
            for total in nested.rescaled:
                results[total] = build.where(is_empty, build.constant(math.nan, FLOAT32), results[total])
        complete = [nested.peak, *([] if self._holds_width else self._wide)]
        joined = [(fold.op, totals.tensors) for fold, totals in folds.items() if fold not in complete]
        wide = tuple(store for store in kernel.stores if not store.target.indices.isdisjoint(nested.width))
        narrow = tuple(store for store in kernel.stores if store not in wide)
        is_first = below(self.lane, 1)
        body = allocate(
            [tensor for totals in folds.values() for tensor in totals.tensors],
            Memory.REGISTER,
            *(cleared(totals.tensors, fold.op) for fold, totals in folds.items()),
            self.share(self._tile, self._fold_tile()),
            all_reduce(joined, self._team),
            self.write(
                Kernel((), wide), results, [rows, self._width], is_first if self._holds_width else TRUE
            ),
            self.write(Kernel((), narrow), results, [rows], is_first),
        )
        return self.grid.nest(body)

    def _here(self, expr: Expr) -> Expr:
        point = self.batch | self.rows.point | self._columns.point
        return as_value(substitute(replace_parts(expr, self._known), point))

    def _fold_tile(self) -> Node:
        nested, rows, columns = self._nested, self.rows, self._columns
        registers, steps = list[Tensor](), list[Node]()
        for contraction in nested.contractions:
            totals, contracting = self.contract(contraction, columns, is_shared=False)
            self._known |= totals.results
            registers += totals.tensors
            steps.append(contracting)
        if (peak := nested.peak) is not None:
            block_shape = rows.slot.extent, columns.slot.extent
            raised = build.load(self.grid.tensor("raised", block_shape, FLOAT32), [rows.slot, columns.slot])
            steps.append(self._raise(peak, raised))
            self._known[online_weight(peak)] = raised
            registers.append(raised.tensor)
        folding = [
            self.step(totals, self._here(fold.body), columns.position, guard=columns.is_inside)
            for fold, totals in self._folds.items()
            if fold is not peak and fold not in self._wide
        ]
        steps.append(unrolled([columns.slot, rows.slot], *folding))
        if nested.weighted:
            first_staging, *products = self._held_sums() if self._holds_width else self._shared_sums()
            steps = [first_staging, *steps, *products]
        return allocate(registers, Memory.REGISTER, *steps)

    def _raise(self, peak: Reduce, raised: Load) -> Node:
        """Online softmax: `raised` becomes exp(score - the peak so far), and earlier sums shrink to match."""
        rows, columns, (highest,) = self.rows, self._columns, self._folds[peak].state
        fold = "max" if self._nested.is_peak_used else "max_of_numbers"  # a NaN spoils its row by its weight
        lowest, zero = build.constant(-math.inf, FLOAT32), build.constant(0, FLOAT32)
        scale = build.load(self.grid.tensor("scale", (rows.slot.extent,), FLOAT32), [rows.slot])
        shift = build.where(build.apply("eq", highest, lowest), zero, highest)  # all masked so far

        def lowered(element: Load) -> Node:
            return assign(element, build.apply("exp", build.apply("sub", element, shift)))

        def shrunk(total: Load) -> Node:
            loops = [rows.slot, self._width.slot][: len(total.subscripts)]
            return unrolled(loops, assign(total, build.apply("mul", total, scale)))

        score = build.where(columns.is_inside, build.cast(self._here(peak.body), FLOAT32), lowest)
        return allocate(
            [scale.tensor],
            Memory.REGISTER,
            unrolled([rows.slot, columns.slot], self.grid.store([raised], [score])),
            unrolled(
                [rows.slot], assign(scale, highest), unrolled([columns.slot], assign(highest, raised, fold))
            ),
            all_reduce([(fold, (highest.tensor,))], self._team),
            unrolled([rows.slot], lowered(scale), unrolled([columns.slot], lowered(raised))),
            *(shrunk(self._folds[total].state[0]) for total in self._nested.rescaled),
        )

    def _weight(self, weighted: Weighted) -> Expr:
        return build.where(self._columns.is_inside, self._here(weighted.weight), build.constant(0, FLOAT32))

    def _held_sums(self) -> list[Node]:
        """The staging of all values, and then each thread's sums of its own columns."""
        columns, width, shared = self._columns, self._width, partial(self.grid.shared, "values")
        stagings, steps = [], []
        for weighted in self._nested.weighted:
            values = Staged(self, weighted.value, columns, width.indices, width.length, shared)
            term = build.apply("mul", self._weight(weighted), values.tile.at(width.place, columns.place))
            stagings.append(values.padded(affine(0)))
            steps.append(self.step(self._folds[weighted.total], term, columns.position))
        adding = unrolled([width.slot, columns.slot, self.rows.slot], *steps)
        return [block(*stagings), Barrier(), adding, Barrier()]

    def _shared_sums(self) -> Iterator[Node]:
        """For each sum and each slice of the columns, the staging of the values and then their product.

        The threads of a row exchange their weights through workgroup memory.
        """
        grid, rows, columns, width, slices = (
            self.grid,
            self.rows,
            self._columns,
            self._width,
            self.schedule.slices,
        )
        length, row, count = columns.length // slices, rows.length + PADDING, columns.slot.extent // slices
        weights = Tile(grid.shared("weights", (length * row // 4, 4), FLOAT32), row)
        turn, within = grid.index("round", length // _KEYS_UNROLLED), grid.index("key", _KEYS_UNROLLED)
        key, shared = affine(turn) * _KEYS_UNROLLED + affine(within), cache(partial(grid.shared, "values"))
        for weighted in self._nested.weighted:
            values = Staged(self, weighted.value, width, columns.indices, length, shared)
            exchange = grid.store([weights.at(columns.place % length, rows.place)], [self._weight(weighted)])
            term = build.apply("mul", weights.at(key, rows.place), values.tile.at(key, width.place))
            adding = unrolled(
                [within, rows.slot, width.slot], self.step(self._folds[weighted.total], term, key)
            )
            for number in range(slices):
                in_slice = build.within(affine(columns.slot) - number * count, count)
                exchanging = unrolled([columns.slot, rows.slot], when(in_slice, exchange))
                yield values.padded(affine(self._tile) * slices + number)
                yield block(exchanging, Barrier(), For(turn, adding), Barrier())
