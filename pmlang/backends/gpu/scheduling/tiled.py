"""The recipe for contractions.

A workgroup computes a tile from operands in its memory, and each thread a block of that in registers. A tile
that is nested in folds along its rows is folded at once, and dropped.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.codegen.folds import WORD
from pmlang.backends.gpu.scheduling.threads import (
    Grid,
    Team,
    all_reduce,
    at_point,
    below,
    cleared,
    guarded,
    point_at,
    unravel,
    unrolled,
)
from pmlang.backends.kernel.contraction import Contraction, Nested, online_weight
from pmlang.backends.kernel.form import Kernel, stride
from pmlang.backends.loops.nest import (
    Barrier,
    For,
    Let,
    LoopIndex,
    Memory,
    Node,
    allocate,
    assign,
    block,
    when,
)
from pmlang.ir import Affine, Apply, Expr, Index, Load, Reduce, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import FALSE, TRUE, as_value
from pmlang.ir.dtypes import BOOL, FLOAT32, HALF_FLOATS, INT32, is_float
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import loads, replace_parts, substitute

_PADDING = 4  # between rows that are written a column at a time, so that they start in different banks
_KEYS_UNROLLED = 8


@dataclass(frozen=True)
class Tiled:
    rows: int
    columns: int
    depth: int  # terms to a tile
    thread_rows: int
    thread_columns: int
    parts: int = 1  # workgroups to a tile of the result; a second kernel joins their results
    copies: int = 1  # of each operand's tile; with 2, one barrier a tile is enough

    @property
    def lanes(self) -> int:
        """The threads along a row."""
        return self.columns // self.thread_columns

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.lanes

    def padded_width(self, nested: Nested) -> int:
        """That of the weighted sums, in whole vectors for each thread of a row."""
        return ceil_div(points(nested.width), 4 * self.lanes) * 4 * self.lanes if nested.weighted else 0

    def staged_bytes(self, contraction: Contraction) -> int:
        """The most workgroup memory that the operands' tiles take."""
        sides = [(contraction.row_operands, self.rows), (contraction.column_operands, self.columns)]
        one_copy = sum(tile_bytes(operand, length, self.depth) for own, length in sides for operand in own)
        return self.copies * one_copy

    def __str__(self) -> str:
        text = (
            f"tile {self.rows}×{self.columns}×{self.depth}, {self.thread_rows}×{self.thread_columns} a thread"
        )
        return text + ", double-buffered" * (self.copies == 2) + f", {self.parts} parts" * (self.parts > 1)


class Access(NamedTuple):
    """How threads read an operand so that neighbours read neighbouring addresses."""

    along_terms: bool
    width: int


@heuristic
def access(operand: Expr, side: Sequence[Index], over: Sequence[Index]) -> Access:
    load = max(loads(operand), key=lambda load: (points(load.indices), load.tensor.size), default=None)
    if load is None:
        return Access(False, 1)
    for along_terms, indices in ((False, side), (True, over)):
        last = indices[-1]
        may_overrun = len(indices) == 1 and not along_terms and not operand.can_fail
        is_whole = last.extent % 4 == 0 or may_overrun
        if stride(load, last) == 1 and is_whole and (load.subscripts[0] - affine(last)) % 4 is affine(0):
            return Access(along_terms, 4)
    steps = [abs(stride(load, indices[-1]) or load.tensor.size) for indices in (side, over)]
    return Access(steps[1] < steps[0] and steps[0] > 2 and (over[-1].extent >= 8 or steps[0] > 8), 1)


def tile_bytes(operand: Expr, length: int, depth: int) -> int:
    """The most workgroup memory that one tile takes."""
    return (length + _PADDING) * depth * max(operand.dtype.itemsize, 4)


def risks(contraction: Contraction) -> list[float] | None:
    """For a min or a max whose terms can be NaN only if an operand is NaN or one of some infinities, those.

    A tile without them needs no test for NaN in the inner loop, which would cost more than the work.
    """
    op, body = contraction.reduction.op, contraction.body
    operands = {*contraction.row_operands, *contraction.column_operands}
    is_one_type = all(operand.dtype == body.dtype for operand in operands)
    if op not in ("min", "max") or not is_float(body.dtype) or not is_one_type:
        return None
    while isinstance(body, Apply) and body.op in ("abs", "neg") and body not in operands:
        body = body.operands[0]
    if not isinstance(body, Apply) or not operands.issuperset(body.operands):
        return None
    # A sum is NaN only for opposite infinities, and the one that stands for "no path" is common.
    both, other = [math.inf, -math.inf], [-math.inf if op == "min" else math.inf]
    return {"add": other, "sub": both, "mul": both, "min": [], "max": []}.get(body.op)


class _Side(NamedTuple):
    """The rows or the columns of a workgroup's tile, and the one that `own` picks in a thread's block.

    One that is past the edge repeats the last.
    """

    indices: tuple[Index, ...]
    first: Affine
    length: int
    own: LoopIndex
    place: Affine  # in the tile
    position: Affine  # along the whole side
    is_inside: Expr

    @property
    def point(self) -> dict[Index, Affine]:
        return point_at(self.indices, self.position)


class _Tile(NamedTuple):
    """Elements [term, place] in workgroup memory, which may be held as vectors."""

    tensor: Tensor
    row: int

    def at(self, term: Affine, place: Affine) -> Load:
        position = term * self.row + place
        return Load(self.tensor, (position // 4, position % 4) if self.tensor.shape[1:] else (position,))


class _Staged:
    """Brings `depth` terms of an operand into workgroup memory, by way of registers."""

    def __init__(
        self, tiling: _Tiling, operand: Expr, side: _Side, over: Sequence[Index], depth: int, copies: int = 1
    ) -> None:
        self._tiling, self._operand, self._side, self._over, self._depth = tiling, operand, side, over, depth
        grid, capabilities = tiling.grid, tiling.capabilities
        self._access = along_terms, width = access(operand, side.indices, over)
        fits_vectors = side.own.extent % 4 == 0 and capabilities.register(operand.dtype) != "pair"
        is_vector = fits_vectors and (capabilities.writes_components or self._access == Access(False, 4))
        row = side.length + _PADDING * along_terms
        shape = (copies * depth * row // 4, 4) if is_vector else (copies * depth * row,)
        self.tile = _Tile(grid.shared("tile", shape, operand.dtype), row)

        threads = tiling.schedule.threads
        minor, major = (depth // width, side.length) if along_terms else (side.length // width, depth)
        lanes = max(
            math.gcd(minor, threads, 16 // width * along_terms), math.gcd(max(threads // major, 1), minor)
        )
        rows = math.gcd(threads // lanes, major)
        self._loops = [grid.index("piece", count) for count in (major // rows, minor // lanes, width)]
        down, across, within = map(affine, self._loops)
        pair: tuple[Affine, Affine] = (
            (across * lanes + grid.thread % lanes) * width + within,
            down * rows + grid.thread // lanes % rows,
        )
        self._term, self._place = pair if along_terms else pair[::-1]
        # Only the loads are fetched ahead: arithmetic on them would wait for them to arrive.
        ahead = [own for own in loads(operand) if own.indices <= operand.indices and own.indices & set(over)]
        counts = [loop.extent for loop in self._loops]
        self._fetched: dict[Expr, Load] = {
            leaf: build.load(grid.tensor("fetched", counts, leaf.dtype), self._loops)
            for leaf in ([operand] if operand.can_fail else ahead)
        }
        self.registers = [element.tensor for element in self._fetched.values()]

    def _at(self, expr: Expr, tile: Affine) -> Expr:
        """Past an edge, a thread takes the last elements again, and nothing comes of them."""
        grid, side, (along_terms, width) = self._tiling.grid, self._side, self._access
        term = grid.clamp(tile * self._depth + self._term, points(self._over), width if along_terms else 1)
        place = grid.clamp(side.first + self._place, points(side.indices), 1 if along_terms else width)
        point = self._tiling.batch | point_at(side.indices, place) | point_at(self._over, term)
        return as_value(substitute(expr, point))

    def fetch(self, tile: Affine) -> Node:
        store = self._tiling.grid.store
        return unrolled(
            self._loops, *(store([to], [self._at(leaf, tile)]) for leaf, to in self._fetched.items())
        )

    def commit(self, tile: Affine, copy: Affine, pads: bool = False) -> Node:
        """Finish the operand from what was fetched, and write it. If it `pads`, terms past the last are 0."""
        value = self._at(replace_parts(self._operand, self._fetched), tile)
        if pads:
            is_inside = below(tile * self._depth + self._term, points(self._over))
            value = build.where(is_inside, value, build.constant(0, value.dtype))
        target = self.tile.at(copy * self._depth + self._term, self._place)
        return unrolled(self._loops, self._tiling.grid.store([target], [value]))

    def look_for(self, infinities: Sequence[float], tile: Affine, is_found: Load) -> Node:
        """Note whether what was fetched makes a NaN or one of the infinities."""
        value = self._at(replace_parts(self._operand, self._fetched), tile)
        tests = [build.apply("eq", value, build.constant(bad, value.dtype)) for bad in infinities]
        tests.append(build.apply("isnan", value))
        return unrolled(self._loops, *(self._tiling.grid.store([is_found], [test], "max") for test in tests))


class _Totals(NamedTuple):
    """The registers of a reduction, with an element for each point of a thread's block."""

    reduction: Reduce
    state: tuple[Load, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(part.tensor for part in self.state)

    @property
    def results(self) -> dict[Expr, Expr]:
        """A search has found the extreme too."""
        own = self.reduction
        extreme = Reduce(SEARCHES.get(own.op, own.op), own.over, own.body)
        return {extreme: build.cast(self.state[0], extreme.dtype), own: build.cast(self.state[-1], own.dtype)}


def tiled_nest(
    kernel: Kernel,
    found: Contraction | Nested,
    schedule: Tiled,
    capabilities: Capabilities,
    part: Index | None,
) -> Node:
    """`found` is the structure of the whole kernel, of which `kernel` may be the first half of a split."""
    tiling = _Tiling(found, schedule, capabilities, part)
    body = tiling.nested(kernel, found) if isinstance(found, Nested) else tiling.plain(kernel, found)
    return tiling.grid.nest(body)


class _Tiling:
    def __init__(
        self, found: Contraction | Nested, schedule: Tiled, capabilities: Capabilities, part: Index | None
    ) -> None:
        self.schedule, self.capabilities, is_nested = schedule, capabilities, isinstance(found, Nested)
        batches, rows, columns, _ = found.sizes
        tiles = [ceil_div(rows, schedule.rows), 1 if is_nested else ceil_div(columns, schedule.columns)]
        self.grid = grid = Grid(schedule.parts * batches * math.prod(tiles), schedule.threads)
        # Neighbouring workgroups share the tile of the longer side, while the shorter side stays in cache.
        order = -1 if hint(tiles[0]) < hint(tiles[1]) else 1
        self._part, batch, *numbers = unravel(grid.group, [schedule.parts, batches, *tiles[::order]])
        row_tile, self._column_tile = numbers[::order]
        self.batch = point_at(found.batch, batch) | ({part: self._part} if part else {})

        thread, height, width = grid.thread, schedule.threads // schedule.lanes, schedule.lanes
        down, across = thread // width, thread % width
        if width > 8 and height % 4 == 0 and not is_nested:
            # 32 threads that cover 4×8 blocks read the fewest distinct words of workgroup memory.
            down = thread // (4 * width) * 4 + thread // 8 % 4
            across = thread // 32 % (width // 8) * 8 + thread % 8
        self._lane = grid.let(across, width)
        self._rows = self._side(
            found.rows, row_tile, schedule.rows, schedule.thread_rows, grid.let(down, height)
        )

    def _side(
        self, indices: tuple[Index, ...], tile: Affine, length: int, count: int, thread: Affine
    ) -> _Side:
        """A thread has `count` places, in runs of four that neighbouring threads continue."""
        own, run, extent = self.grid.index("own", count), min(count, 4), points(indices)
        place = (thread + affine(own) // run * (length // count)) * run + affine(own) % run
        position, unit = tile * length + place, 4 if extent % 4 == 0 and count % 4 == 0 else 1
        is_inside = below(position // unit, extent // unit)
        return _Side(
            indices, tile * length, length, own, place, self.grid.clamp(position, extent, unit), is_inside
        )

    def _columns(self, indices: tuple[Index, ...], tile: Affine) -> _Side:
        return self._side(indices, tile, self.schedule.columns, self.schedule.thread_columns, self._lane)

    def _share(self, index: LoopIndex, body: Node) -> For:
        """A loop over this part's tiles."""
        count = ceil_div(index.extent, self.schedule.parts)
        stop = as_value(self._part * count + count) if self.schedule.parts > 1 else None
        return For(index, body, start=as_value(self._part * count), stop=stop)

    def _totals(self, reduction: Reduce, *sides: _Side) -> _Totals:
        dtype, loops = reduction.body.dtype, [side.own for side in sides]
        dtypes = [FLOAT32 if dtype in HALF_FLOATS else dtype, *[INT32] * (reduction.op in SEARCHES)]
        tensors = [self.grid.tensor("total", [loop.extent for loop in loops], own) for own in dtypes]
        return _Totals(reduction, tuple(build.load(tensor, loops) for tensor in tensors))

    def _step(
        self, totals: _Totals, term: Expr, position: Affine, fold: str = "", guard: Expr = TRUE
    ) -> Node:
        """A thread meets its terms in order of position."""
        op = totals.reduction.op
        values = [build.cast(value, part.dtype) for value, part in zip((term, position), totals.state)]
        return self.grid.store(totals.state, values, fold or f"{op}{'_in_order' * (op in SEARCHES)}", guard)

    def _write(
        self, kernel: Kernel, results: Mapping[Expr, Expr], sides: Sequence[_Side], guard: Expr = TRUE
    ) -> Node:
        point = self.batch | {index: at for side in sides for index, at in side.point.items()}
        nest = self.grid.compute(Kernel((), at_point(kernel.replaced(results), point).stores))
        is_due = build.all_of([*(side.is_inside for side in sides), guard])
        return unrolled([side.own for side in sides], guarded(nest, is_due, kernel.writes))

    def plain(self, kernel: Kernel, contraction: Contraction) -> Node:
        columns = self._columns(contraction.columns, self._column_tile)
        totals, contracting = self._contract(contraction, columns, is_shared=True)
        writing = self._write(kernel, totals.results, [self._rows, columns])
        return allocate(totals.tensors, Memory.REGISTER, contracting, writing)

    def _contract(self, contraction: Contraction, columns: _Side, is_shared: bool) -> tuple[_Totals, Node]:
        """A thread's block of a contraction: of all its terms, or if it `is_shared`, this part's."""
        grid, depth, copies = self.grid, self.schedule.depth, self.schedule.copies
        over, terms = contraction.reduction.over, points(contraction.reduction.over)
        sides = dict.fromkeys(contraction.row_operands, self._rows)
        sides |= dict.fromkeys(contraction.column_operands, columns)
        staged = {
            operand: _Staged(self, operand, side, over, depth, copies) for operand, side in sides.items()
        }
        totals, index = (
            self._totals(contraction.reduction, self._rows, columns),
            grid.index("tile", ceil_div(terms, depth)),
        )
        tile, term, following = affine(index), grid.index("term", depth), grid.index("next", index.extent)

        position, held = tile * depth + affine(term), tile % copies * depth + affine(term)
        body = replace_parts(
            contraction.body, {key: own.tile.at(held, sides[key].place) for key, own in staged.items()}
        )
        point = self.batch | self._rows.point | columns.point | point_at(over, grid.clamp(position, terms))
        step = partial(self._step, totals, as_value(substitute(body, point)), position)
        block_loops, starts, checks = [self._rows.own, columns.own], list[Node](), list[Node]()

        # A whole tile without risky values is written out, with no tests for NaN. Any other gets a loop.
        is_plain, plain_fold = below(tile, terms // depth), ""
        verdicts: list[Tensor] = []
        reading: list[Node] = []
        if (infinities := risks(contraction)) is not None:
            flag = build.load(grid.shared("is_risky", (1,), WORD), [0])
            is_risky, zero = Load(grid.tensor("is_risky", (), BOOL), ()), build.constant(0, WORD)
            starts = [assign(flag, zero, guard=below(grid.thread, 1)), Barrier()]
            checks = [
                assign(is_risky, FALSE),
                *(own.look_for(infinities, tile, is_risky) for own in staged.values()),
            ]
            checks.append(assign(flag, build.constant(1, WORD), "max", is_risky))
            verdicts, reading = [is_risky.tensor], [assign(is_risky, build.apply("ne", flag, zero))]
            is_plain, plain_fold = (
                build.all_of([is_plain, build.negate(is_risky)]),
                f"{totals.reduction.op}_of_numbers",
            )
        written_out = when(is_plain, unrolled([term, *block_loops], step(plain_fold)))
        looped = when(
            build.negate(is_plain),
            For(term, unrolled(block_loops, step()), stop=as_value(terms - tile * depth)),
        )

        loop = self._share(index, block()) if is_shared else For(index, block())
        has_more = build.all_of(
            [below(tile + 1, index.extent), build.apply("lt", tile + 1, loop.stop or affine(index.extent))]
        )
        ahead = Let(
            following, as_value(tile + 1), block(*(own.fetch(affine(following)) for own in staged.values()))
        )
        commits = [own.commit(tile, tile % copies) for own in staged.values()]
        turn = *commits, *checks, Barrier(), when(has_more, ahead), *reading, written_out, looped
        loop_node = loop.rebuilt([allocate(verdicts, Memory.REGISTER, *turn, *[Barrier()] * (copies == 1))])
        first = [own.fetch(build.as_affine(loop.start) or affine(0)) for own in staged.values()]
        registers = [tensor for own in staged.values() for tensor in own.registers]
        nodes = *starts, *first, cleared(totals.tensors, totals.reduction.op), loop_node
        return totals, allocate(
            registers, Memory.REGISTER, *nodes, *[Barrier()] * (copies > 1 and not is_shared)
        )

    def nested(self, kernel: Kernel, nested: Nested) -> Node:
        """Go along the rows a tile of columns at a time. Each thread folds its own, and teams join those."""
        grid, schedule, rows = self.grid, self.schedule, self._rows
        team, index = (
            Team(self._lane, schedule.lanes),
            grid.index("keys", ceil_div(nested.sizes[2], schedule.columns)),
        )
        columns = self._columns(nested.columns, affine(index))
        inner = [self._contract(contraction, columns, is_shared=False) for contraction in nested.contractions]
        known = {key: value for totals, _ in inner for key, value in totals.results.items()}
        registers, steps = (
            [tensor for totals, _ in inner for tensor in totals.tensors],
            [nest for _, nest in inner],
        )

        def here(expr: Expr) -> Expr:
            return as_value(substitute(replace_parts(expr, known), self.batch | rows.point | columns.point))

        count = schedule.padded_width(nested) // schedule.lanes
        width = self._side(nested.width, affine(0), count * schedule.lanes, count or 1, self._lane)
        folds = {
            fold: self._totals(
                fold, rows, *[width] * (nested.weighted is not None and fold is nested.weighted.total)
            )
            for fold in nested.folds
        }
        results = {key: value for totals in folds.values() for key, value in totals.results.items()}
        if (peak := nested.peak) is not None:
            raised = build.load(
                grid.tensor("raised", (rows.own.extent, columns.own.extent), FLOAT32), [rows.own, columns.own]
            )
            rescaled = [folds[fold] for fold in nested.rescaled]
            fold = "max" if nested.is_peak_used else "max_of_numbers"  # a NaN spoils its row by its weight
            steps.append(
                self._raise(
                    here(peak.body), raised, folds[peak], fold, rescaled, [rows, columns, width], team
                )
            )
            known[online_weight(peak)], registers = raised, [*registers, raised.tensor]
            # A row that is all masked has the weights exp(-inf + inf). Joining parts gives that by itself.
            is_empty = build.apply("eq", folds[peak].state[0], build.constant(-math.inf, FLOAT32))
            for total in nested.rescaled if schedule.parts == 1 else ():
                results[total] = build.where(is_empty, build.constant(math.nan, FLOAT32), results[total])

        along = [
            totals
            for fold, totals in folds.items()
            if len(totals.state[0].subscripts) == 1 and fold is not peak
        ]
        folding = [
            self._step(own, here(own.reduction.body), columns.position, guard=columns.is_inside)
            for own in along
        ]
        steps.append(unrolled([columns.own, rows.own], *folding))
        if nested.weighted is not None:
            total, weight, value = nested.weighted
            values = _Staged(self, value, width, nested.columns, schedule.columns)
            staging = values.fetch(affine(index)), values.commit(affine(index), affine(0), pads=True)
            steps = [allocate(values.registers, Memory.REGISTER, *staging), *steps]
            steps.append(self._add_weighted(folds[total], here(weight), values.tile, columns, width))

        wide = tuple(store for store in kernel.stores if not store.target.indices.isdisjoint(nested.width))
        narrow = tuple(store for store in kernel.stores if store not in wide)
        return allocate(
            [tensor for totals in folds.values() for tensor in totals.tensors],
            Memory.REGISTER,
            *(cleared(totals.tensors, fold.op) for fold, totals in folds.items()),
            self._share(index, allocate(registers, Memory.REGISTER, *steps)),
            all_reduce(((totals.reduction.op, totals.tensors) for totals in along), team),
            self._write(Kernel((), wide), results, [rows, width]),
            self._write(Kernel((), narrow), results, [rows], below(team.lane, 1)),
        )

    def _raise(
        self,
        score: Expr,
        raised: Load,
        peak: _Totals,
        fold: str,
        sums: Sequence[_Totals],
        sides: Sequence[_Side],
        team: Team,
    ) -> Node:
        """Online softmax: `raised` becomes exp(score - the peak so far), and earlier sums shrink to match."""
        (rows, columns, width), (highest,) = sides, peak.state
        lowest, zero = build.constant(-math.inf, FLOAT32), build.constant(0, FLOAT32)
        scale = build.load(self.grid.tensor("scale", (rows.own.extent,), FLOAT32), [rows.own])
        shift = build.where(build.apply("eq", highest, lowest), zero, highest)  # all masked so far

        def lowered(element: Load) -> Node:
            return assign(element, build.apply("exp", build.apply("sub", element, shift)))

        score = build.where(columns.is_inside, build.cast(score, FLOAT32), lowest)
        shrinking = [
            unrolled(
                [rows.own, width.own][: len(total.subscripts)],
                assign(total, build.apply("mul", total, scale)),
            )
            for (_, (total,)) in sums
        ]
        return allocate(
            [scale.tensor],
            Memory.REGISTER,
            unrolled([rows.own, columns.own], self.grid.store([raised], [score])),
            unrolled(
                [rows.own], assign(scale, highest), unrolled([columns.own], assign(highest, raised, fold))
            ),
            all_reduce([(fold, peak.tensors)], team),
            unrolled([rows.own], lowered(scale), unrolled([columns.own], lowered(raised))),
            *shrinking,
        )

    def _add_weighted(self, sums: _Totals, weight: Expr, values: _Tile, columns: _Side, width: _Side) -> Node:
        """A second product, of the tile's weights, which threads exchange through workgroup memory."""
        grid, rows, row = self.grid, self._rows, self._rows.length + _PADDING
        weights = _Tile(grid.shared("weights", (columns.length * row // 4, 4), weight.dtype), row)
        weight = build.where(columns.is_inside, weight, build.constant(0, weight.dtype))
        turn, within = (
            grid.index("round", columns.length // _KEYS_UNROLLED),
            grid.index("key", _KEYS_UNROLLED),
        )
        key = affine(turn) * _KEYS_UNROLLED + affine(within)
        term = build.apply("mul", weights.at(key, rows.place), values.at(key, width.place))
        return block(
            unrolled([columns.own, rows.own], grid.store([weights.at(columns.place, rows.place)], [weight])),
            Barrier(),
            For(turn, unrolled([within, rows.own, width.own], self._step(sums, term, key))),
            Barrier(),
        )
