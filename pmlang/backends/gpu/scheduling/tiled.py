"""The recipe for contractions.

A workgroup computes a tile from operands in its memory, and each thread a block of that in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.codegen.folds import WORD
from pmlang.backends.gpu.scheduling.threads import (
    Grid,
    at_point,
    below,
    cleared,
    guarded,
    point_at,
    unravel,
    unrolled,
)
from pmlang.backends.kernel.contraction import Contraction, Nested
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
from pmlang.ir.dtypes import BOOL, FLOAT32, INT32, DType, is_float, is_half
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import loads, replace_parts, substitute

PADDING = 4  # between rows that are written a column at a time, so that they start in different banks


@dataclass(frozen=True)
class Tiled:
    rows: int
    columns: int
    depth: int  # terms to a tile
    thread_rows: int
    thread_columns: int
    parts: int = 1  # workgroups to a tile of the result; a second kernel joins their results
    copies: int = 1  # of each operand's tile; with 2, one barrier a tile is enough
    slices: int = 1  # of a nested tile's columns, which take turns in workgroup memory for the weighted sums

    @property
    def lanes(self) -> int:
        """The threads along a row."""
        return self.columns // self.thread_columns

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.lanes

    def staged_bytes(self, contraction: Contraction) -> int:
        """The most workgroup memory that the operands' tiles take."""
        sides = [(contraction.row_operands, self.rows), (contraction.column_operands, self.columns)]
        return self.copies * sum(
            tile_bytes(operand.dtype, length, self.depth)
            for operands, length in sides
            for operand in operands
        )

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


def tile_bytes(dtype: DType, length: int, depth: int) -> int:
    """The most workgroup memory that one tile takes."""
    return (length + PADDING) * depth * max(dtype.itemsize, 4)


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


class Side(NamedTuple):
    """The rows or the columns of a workgroup's tile, and the one that `slot` picks in a thread's block.

    One that is past the edge repeats the last.
    """

    indices: tuple[Index, ...]
    first: Affine
    length: int
    slot: LoopIndex
    place: Affine  # in the tile
    position: Affine  # along the whole side
    is_inside: Expr

    @property
    def point(self) -> dict[Index, Affine]:
        return point_at(self.indices, self.position)


class Tile(NamedTuple):
    """Elements [term, place] in workgroup memory, which may be held as vectors."""

    tensor: Tensor
    row: int

    def at(self, term: Affine, place: Affine) -> Load:
        position = term * self.row + place
        return Load(self.tensor, (position // 4, position % 4) if self.tensor.shape[1:] else (position,))


class Staged:
    """Brings `depth` terms of an operand, by way of registers, into workgroup memory from `shared`."""

    def __init__(
        self,
        tiling: Tiling,
        operand: Expr,
        side: Side,
        over: Sequence[Index],
        depth: int,
        shared: Callable[[tuple[int, ...], DType], Tensor],
        copies: int = 1,
    ) -> None:
        self._tiling, self._operand, self._side, self._over, self._depth = tiling, operand, side, over, depth
        grid, capabilities = tiling.grid, tiling.capabilities
        self._access = along_terms, width = access(operand, side.indices, over)
        fits_vectors = side.slot.extent % 4 == 0 and capabilities.register(operand.dtype) != "pair"
        is_vector = fits_vectors and (capabilities.writes_components or self._access == Access(False, 4))
        row = side.length + PADDING * along_terms
        shape = (copies * depth * row // 4, 4) if is_vector else (copies * depth * row,)
        self.tile = Tile(shared(shape, operand.dtype), row)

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
        ahead = [
            load for load in loads(operand) if load.indices <= operand.indices and load.indices & set(over)
        ]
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
        """Finish the operand from what was fetched, and write it. If it `pads`, it is 0 past an edge."""
        value = self._at(replace_parts(self._operand, self._fetched), tile)
        if pads:
            is_term = below(tile * self._depth + self._term, points(self._over))
            is_place = below(self._side.first + self._place, points(self._side.indices))
            value = build.where(build.all_of([is_term, is_place]), value, build.constant(0, value.dtype))
        target = self.tile.at(copy * self._depth + self._term, self._place)
        return unrolled(self._loops, self._tiling.grid.store([target], [value]))

    def padded(self, tile: Affine) -> Node:
        """Fetch a tile and write it at once, with 0 past the edges."""
        return allocate(
            self.registers, Memory.REGISTER, self.fetch(tile), self.commit(tile, affine(0), pads=True)
        )

    def look_for(self, infinities: Sequence[float], tile: Affine, is_found: Load) -> Node:
        """Note whether what was fetched makes a NaN or one of the infinities."""
        value = self._at(replace_parts(self._operand, self._fetched), tile)
        tests = [build.apply("eq", value, build.constant(bad, value.dtype)) for bad in infinities]
        tests.append(build.apply("isnan", value))
        return unrolled(self._loops, *(self._tiling.grid.store([is_found], [test], "max") for test in tests))


class Totals(NamedTuple):
    """The registers of a reduction, with an element for each point of a thread's block."""

    reduction: Reduce
    state: tuple[Load, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(part.tensor for part in self.state)

    @property
    def results(self) -> dict[Expr, Expr]:
        """A search has found the extreme too."""
        fold = self.reduction
        extreme = Reduce(SEARCHES.get(fold.op, fold.op), fold.over, fold.body)
        return {
            extreme: build.cast(self.state[0], extreme.dtype),
            fold: build.cast(self.state[-1], fold.dtype),
        }


def tiled_nest(
    kernel: Kernel, contraction: Contraction, schedule: Tiled, capabilities: Capabilities, part: Index | None
) -> Node:
    """`contraction` is that of the whole kernel, of which `kernel` may be the first half of a split."""
    tiling = Tiling(contraction, schedule, capabilities, part)
    columns = tiling.columns(contraction.columns, tiling.column_tile)
    totals, contracting = tiling.contract(contraction, columns, is_shared=True)
    writing = tiling.write(kernel, totals.results, [tiling.rows, columns])
    return tiling.grid.nest(allocate(totals.tensors, Memory.REGISTER, contracting, writing))


class Tiling:
    """The grid of a tiled kernel, a thread's place in its tile, and the steps that recipes are made of."""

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
        row_tile, self.column_tile = numbers[::order]
        self.batch = point_at(found.batch, batch) | ({part: self._part} if part else {})

        thread, height, width = grid.thread, schedule.threads // schedule.lanes, schedule.lanes
        down, across = thread // width, thread % width
        if width > 8 and height % 4 == 0 and not is_nested:
            # 32 threads that cover 4×8 blocks read the fewest distinct words of workgroup memory.
            down = thread // (4 * width) * 4 + thread // 8 % 4
            across = thread // 32 % (width // 8) * 8 + thread % 8
        self.lane = grid.let(across, width)
        self.rows = self.side(
            found.rows, row_tile, schedule.rows, schedule.thread_rows, grid.let(down, height)
        )

    def side(self, indices: tuple[Index, ...], tile: Affine, length: int, count: int, thread: Affine) -> Side:
        """A thread has `count` places, in runs of four that neighbouring threads continue."""
        slot, run, extent = self.grid.index("slot", count), min(count, 4), points(indices)
        place = (thread + affine(slot) // run * (length // count)) * run + affine(slot) % run
        position, unit = tile * length + place, 4 if extent % 4 == 0 and count % 4 == 0 else 1
        is_inside = below(position // unit, extent // unit)
        return Side(
            indices, tile * length, length, slot, place, self.grid.clamp(position, extent, unit), is_inside
        )

    def columns(self, indices: tuple[Index, ...], tile: Affine) -> Side:
        return self.side(indices, tile, self.schedule.columns, self.schedule.thread_columns, self.lane)

    def share(self, index: LoopIndex, body: Node) -> For:
        """A loop over this part's tiles."""
        count = ceil_div(index.extent, self.schedule.parts)
        stop = as_value(self._part * count + count) if self.schedule.parts > 1 else None
        return For(index, body, start=as_value(self._part * count), stop=stop)

    def totals(self, reduction: Reduce, *sides: Side) -> Totals:
        dtype, loops = reduction.body.dtype, [side.slot for side in sides]
        dtypes = [FLOAT32 if is_half(dtype) else dtype, *[INT32] * (reduction.op in SEARCHES)]
        tensors = [self.grid.tensor("total", [loop.extent for loop in loops], held) for held in dtypes]
        return Totals(reduction, tuple(build.load(tensor, loops) for tensor in tensors))

    def step(self, totals: Totals, term: Expr, position: Affine, fold: str = "", guard: Expr = TRUE) -> Node:
        """A thread meets its terms in order of position."""
        op = totals.reduction.op
        values = [build.cast(value, part.dtype) for value, part in zip((term, position), totals.state)]
        return self.grid.store(totals.state, values, fold or f"{op}{'_in_order' * (op in SEARCHES)}", guard)

    def write(
        self, kernel: Kernel, results: Mapping[Expr, Expr], sides: Sequence[Side], guard: Expr = TRUE
    ) -> Node:
        point = self.batch | {index: at for side in sides for index, at in side.point.items()}
        nest = self.grid.compute(Kernel((), at_point(kernel.replaced(results), point).stores))
        is_due = build.all_of([*(side.is_inside for side in sides), guard])
        return unrolled([side.slot for side in sides], guarded(nest, is_due, kernel.writes))

    def contract(self, contraction: Contraction, columns: Side, is_shared: bool) -> tuple[Totals, Node]:
        """A thread's block of a contraction: of all its terms, or if it `is_shared`, this part's."""
        grid, depth, copies = self.grid, self.schedule.depth, self.schedule.copies
        over, terms = contraction.reduction.over, points(contraction.reduction.over)
        sides = dict.fromkeys(contraction.row_operands, self.rows)
        sides |= dict.fromkeys(contraction.column_operands, columns)
        staged = {
            operand: Staged(self, operand, side, over, depth, partial(grid.shared, "tile"), copies)
            for operand, side in sides.items()
        }
        totals, index = (
            self.totals(contraction.reduction, self.rows, columns),
            grid.index("tile", ceil_div(terms, depth)),
        )
        tile, term, following = affine(index), grid.index("term", depth), grid.index("next", index.extent)

        position, held = tile * depth + affine(term), tile % copies * depth + affine(term)
        body = replace_parts(
            contraction.body, {key: stage.tile.at(held, sides[key].place) for key, stage in staged.items()}
        )
        point = self.batch | self.rows.point | columns.point | point_at(over, grid.clamp(position, terms))
        step = partial(self.step, totals, as_value(substitute(body, point)), position)
        block_loops, starts, checks = [self.rows.slot, columns.slot], list[Node](), list[Node]()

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
                *(stage.look_for(infinities, tile, is_risky) for stage in staged.values()),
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

        loop = self.share(index, block()) if is_shared else For(index, block())
        has_more = build.all_of(
            [below(tile + 1, index.extent), build.apply("lt", tile + 1, loop.stop or affine(index.extent))]
        )
        ahead = Let(
            following,
            as_value(tile + 1),
            block(*(stage.fetch(affine(following)) for stage in staged.values())),
        )
        commits = [stage.commit(tile, tile % copies) for stage in staged.values()]
        turn = *commits, *checks, Barrier(), when(has_more, ahead), *reading, written_out, looped
        loop_node = loop.rebuilt([allocate(verdicts, Memory.REGISTER, *turn, *[Barrier()] * (copies == 1))])
        first = [stage.fetch(build.as_affine(loop.start) or affine(0)) for stage in staged.values()]
        registers = [tensor for stage in staged.values() for tensor in stage.registers]
        nodes = *starts, *first, cleared(totals.tensors, totals.reduction.op), loop_node
        return totals, allocate(
            registers, Memory.REGISTER, *nodes, *[Barrier()] * (copies > 1 and not is_shared)
        )
