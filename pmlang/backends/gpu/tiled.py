"""Contractions: a workgroup computes a tile from operands in its memory, and each thread a block of that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pmlang.backends.gpu import folds
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.emitter import Emitter, Point
from pmlang.backends.gpu.folds import State, Team
from pmlang.backends.gpu.grid import Grid
from pmlang.backends.gpu.shader import Value, Variables
from pmlang.backends.gpu.staging import Side, StagedOperand, tile_bytes
from pmlang.backends.gpu.stores import when, write_stores
from pmlang.backends.gpu.sweeps import flatten, regroup, serial
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.contraction import Contraction
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import Affine, Apply, Expr, Index, Load, affine
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.traverse import replace_parts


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
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    def staged_bytes(self, contraction: Contraction) -> int:
        """The most workgroup memory that the operands' tiles take."""
        sides = [(contraction.row_operands, self.rows), (contraction.column_operands, self.columns)]
        one_copy = sum(tile_bytes(each, length, self.depth) for own, length in sides for each in own)
        return self.copies * one_copy

    def __str__(self) -> str:
        text = (
            f"tile {self.rows}×{self.columns}×{self.depth}, {self.thread_rows}×{self.thread_columns} a thread"
        )
        return text + ", double-buffered" * (self.copies == 2) + f", {self.parts} parts" * (self.parts > 1)


def render_tiled(
    kernel: Kernel,
    contraction: Contraction,
    schedule: Tiled,
    capabilities: Capabilities,
    part: Index | None = None,
) -> Code:
    return Tiling(kernel, contraction, schedule, capabilities, part).render()


# Where a thread's term, row and column lie in workgroup memory. No kernel has indices with these numbers.
_TERM, _ROW, _COLUMN = (Index(number, 2**16) for number in (10**6, 10**6 + 1, 10**6 + 2))


class Line(NamedTuple):
    """A row or a column of a thread's block. One that is past the edge repeats the last."""

    point: Point
    position: Affine  # along the whole side
    is_inside: Value | None


class Tiling:
    def __init__(
        self,
        kernel: Kernel,
        contraction: Contraction,
        schedule: Tiled,
        capabilities: Capabilities,
        part: Index | None,
    ) -> None:
        self.contraction, self.schedule = contraction, schedule
        self.emitter = emitter = Emitter(kernel, capabilities, serial)
        self.shader = emitter.shader
        batches, rows, columns, self.terms = contraction.sizes
        row_tiles, self.column_tiles = ceil_div(rows, schedule.rows), ceil_div(columns, schedule.columns)
        tiles = [row_tiles, 1 if contraction.folds else self.column_tiles]
        self.grid = Grid(emitter, schedule.parts * batches * math.prod(tiles), schedule.threads)
        # Neighbouring workgroups share the tile of the longer side, while the shorter side stays in cache.
        order = -1 if tiles[0] < tiles[1] else 1
        self.part, batch, *numbers = emitter.unravel(
            self.grid.group, [schedule.parts, batches, *tiles[::order]]
        )
        row_tile, self.column_tile = numbers[::order]
        self.batch: Point = emitter.point(contraction.batch, batch) | ({part: self.part} if part else {})
        self.rows = Side(contraction.rows, schedule.rows, schedule.thread_rows, row_tile)
        self.row_places, self.column_places = self._thread_places()

    def _thread_places(self) -> tuple[list[Affine], list[Affine]]:
        """The rows and columns of a thread's block, in runs of four that neighbouring threads continue."""
        schedule, emitter, thread = self.schedule, self.emitter, self.grid.thread
        height, width = schedule.rows // schedule.thread_rows, schedule.columns // schedule.thread_columns
        down, across = thread // width, thread % width
        if width > 8 and height % 4 == 0 and not self.contraction.folds:
            # 32 threads that cover 4×8 blocks read the fewest distinct words of workgroup memory.
            down = thread // (4 * width) * 4 + thread // 8 % 4
            across = thread // 32 % (width // 8) * 8 + thread % 8
        places = []
        for number, count, own in (
            (down, height, schedule.thread_rows),
            (across, width, schedule.thread_columns),
        ):
            first, run = emitter.variable(emitter.word(number), count), min(own, 4)
            places.append([(first + at // run * count) * run + at % run for at in range(own)])
        return places[0], places[1]

    def columns(self, tile: Affine) -> Side:
        return Side(self.contraction.columns, self.schedule.columns, self.schedule.thread_columns, tile)

    def lines(self, side: Side, places: Sequence[Affine]) -> list[Line]:
        emitter, extent = self.emitter, points(side.indices)
        unit = 4 if extent % 4 == 0 and len(places) % 4 == 0 else 1
        found: list[Line] = []
        for place in places:
            position = side.tile * side.length + place
            inside = emitter.below(position // unit, extent // unit)
            position = emitter.bounded(position // unit, extent // unit) * unit + position % unit
            found.append(Line(emitter.point(side.indices, position), position, inside))
        return found

    def share(self, tiles: int) -> tuple[Affine, Value]:
        """This part's first tile, and the one after its last."""
        emitter, each = self.emitter, ceil_div(tiles, self.schedule.parts)
        return self.part * each, emitter.word(emitter.bounded(self.part * each + each, tiles + 1))

    def render(self) -> Code:
        if self.contraction.folds:
            self._fold_columns()
        else:
            tiles = ceil_div(self.terms, self.schedule.depth)
            columns = self.columns(self.column_tile)
            block, inside = self.give(columns, self._contract(columns, *self.share(tiles)))
            write_stores(self.emitter, block, inside)
        return self.grid.code(self.schedule)

    def give(self, columns: Side, states: Sequence[State]) -> tuple[list[Point], list[Value | None]]:
        """Make a thread's results the reduction's values. Returns their points, and which are inside."""
        emitter, reduction = self.emitter, self.contraction.reduction
        pairs = itertools.product(
            self.lines(self.rows, self.row_places), self.lines(columns, self.column_places)
        )
        block: list[Point] = []
        conditions = []
        for (row, column), state in zip(pairs, states, strict=True):
            block.append({**self.batch, **row.point, **column.point})
            conditions.append(emitter.math.both(row.is_inside, column.is_inside))
            folds.give(emitter, reduction, block[-1], state)
        return block, conditions

    def _fold_columns(self) -> None:
        """Reduce each tile along its rows as soon as it is made, so that no tile is ever stored."""
        emitter, schedule = self.emitter, self.schedule
        jobs = list(itertools.product(range(schedule.thread_rows), self.contraction.folds))
        states = starts = [folds.start(emitter, fold) for _, fold in jobs]
        variables = Variables(self.shader, flatten(starts))
        first, stop = self.share(self.column_tiles)
        with self.shader.loop(emitter.word(first), stop) as counter:
            columns = self.columns(emitter.variable(counter, self.column_tiles))
            block, _ = self.give(columns, self.contract_whole(columns))
            states = regroup(variables.read(), starts)
            for column, (_, position, inside) in enumerate(self.lines(columns, self.column_places)):
                for number, (row, fold) in enumerate(jobs):
                    point = block[row * schedule.thread_columns + column]
                    stepped = folds.step(emitter, fold, states[number], fold.body, point, position)
                    states[number] = folds.choose(emitter, inside, stepped, states[number])
            variables.assign(flatten(states))
        team = Team(schedule.columns // schedule.thread_columns, 1, schedule.threads, self.grid.thread)
        states = folds.join_team(emitter, team, [fold for _, fold in jobs], regroup(variables.read(), starts))
        rows = self.lines(self.rows, self.row_places)
        block = [{**self.batch, **row.point} for row in rows]
        for (row, fold), state in zip(jobs, states):
            folds.give(emitter, fold, block[row], state)
        is_first = emitter.below(team.lane, 1)
        write_stores(emitter, block, [emitter.math.both(row.is_inside, is_first) for row in rows])

    def contract_whole(self, columns: Side) -> list[State]:
        return self._contract(
            columns, affine(0), self.emitter.word(affine(ceil_div(self.terms, self.schedule.depth)))
        )

    def _contract(self, columns: Side, first: Affine, stop: Value) -> list[State]:
        """A thread's block of the reduction over some tiles of terms."""
        emitter, shader, schedule, contraction = self.emitter, self.shader, self.schedule, self.contraction
        operands, body = self._staged(columns)
        block = self._block(columns, body)
        tiles, risky = ceil_div(self.terms, schedule.depth), risks(contraction)
        if risky is not None:
            emitter.workgroup_memory["is_risky"] = "atomic<u32>"
            when(emitter, emitter.below(self.grid.thread, 1), ["atomicStore(&is_risky, 0u);"])
            shader.barrier()
        fetched = [Variables(shader, each.fetch(self.batch, first)) for each in operands]
        starts = [folds.start(emitter, contraction.reduction)] * len(block)
        totals = Variables(shader, flatten(starts))

        def take_in(terms: Sequence[Affine]) -> None:
            states = regroup(totals.read(), starts)
            for term in terms:
                states = self._with_term(states, body, block, tile, term)
            totals.assign(flatten(states))

        with shader.loop(emitter.word(first), stop) as counter:
            tile = emitter.variable(counter, tiles)
            with shader.block(""):
                values: list[Value] = []
                for operand, own in zip(operands, fetched):
                    values += operand.commit(self.batch, tile, tile % schedule.copies, own.read())
                if risky is not None:
                    self._note_risks(values, risky)
            shader.barrier()
            with shader.block(f"if ({counter} + 1u < {stop})"):
                following = emitter.variable(shader.fresh(f"{counter} + 1u", "u32"), tiles)
                for operand, own in zip(operands, fetched):
                    own.assign(operand.fetch(self.batch, following))
            self._go_through_tile(counter, take_in, notes_risks=risky is not None)
            if schedule.copies == 1:
                shader.barrier()
        if schedule.copies > 1 and contraction.folds:
            shader.barrier()
        return regroup(totals.read(), starts)

    def _go_through_tile(
        self, number: Value, take_in: Callable[[Sequence[Affine]], None], notes_risks: bool
    ) -> None:
        """A whole tile without risky values is written out, with no tests for NaN. Any other gets a loop."""
        shader, depth = self.shader, self.schedule.depth
        tests = [f"{number} < {self.terms // depth}u"] if self.terms % depth else []
        tests += ["atomicLoad(&is_risky) == 0u"] if notes_risks else []
        header = f"if ({' && '.join(tests)})" if tests else ""
        with shader.block(header), self.emitter.math.assuming_numbers(notes_risks):
            take_in([affine(term) for term in range(depth)])
        if tests:
            count = f"min({self.terms}u - {number} * {depth}u, {depth}u)"
            with shader.block("else"), shader.loop(0, count) as term:
                take_in([self.emitter.variable(term, depth)])

    def _with_term(
        self, states: Sequence[State], body: Expr, block: Sequence[Point], tile: Affine, term: Affine
    ) -> list[State]:
        emitter, depth, reduction = self.emitter, self.schedule.depth, self.contraction.reduction
        position, own = tile * depth + term, {_TERM: tile % self.schedule.copies * depth + term}
        if not body.indices.isdisjoint(reduction.over):
            own |= emitter.point(reduction.over, emitter.bounded(position, self.terms))
        return [
            folds.step(emitter, reduction, state, body, {**point, **own}, position)
            for state, point in zip(states, block)
        ]

    def _staged(self, columns: Side) -> tuple[list[StagedOperand], Expr]:
        """The operands in workgroup memory, and the body that reads them from there."""
        contraction, depth, copies = self.contraction, self.schedule.depth, self.schedule.copies
        operands = [(each, self.rows, _ROW) for each in contraction.row_operands]
        operands += [(each, columns, _COLUMN) for each in contraction.column_operands]
        staged, over = [], contraction.reduction.over
        reads: dict[Expr, Expr] = {}
        for operand, side, place in operands:
            own = StagedOperand(self.emitter, operand, side, over, depth, copies, self.grid.thread)
            staged.append(own)
            reads[operand] = Load(own.tensor, (affine(_TERM) * own.row + affine(place),))
        return staged, replace_parts(contraction.body, reads)

    def _block(self, columns: Side, body: Expr) -> list[dict[Index, Affine]]:
        """The points of a thread's block, with the kernel's own indices only if the body needs them."""
        sides = []
        for side, places, index in (
            (self.rows, self.row_places, _ROW),
            (columns, self.column_places, _COLUMN),
        ):
            sides.append([{index: place} for place in places])
            if not body.indices.isdisjoint(side.indices):
                for point, line in zip(sides[-1], self.lines(side, places)):
                    point |= line.point
        return [{**self.batch, **row, **column} for row, column in itertools.product(*sides)]

    def _note_risks(self, values: Sequence[Value], infinities: Sequence[float]) -> None:
        math, dtype = self.emitter.math, self.contraction.body.dtype
        tests = [math.apply("isnan", dtype, each) for each in values]
        tests += [
            math.apply("eq", dtype, each, math.constant(bad, dtype)) for each in values for bad in infinities
        ]
        self.shader.line(f"if ({' | '.join(map(str, tests))}) {{ atomicStore(&is_risky, 1u); }}")


def risks(contraction: Contraction) -> list[float] | None:
    """For a min or a max whose terms can be NaN only if an operand is NaN or one of some infinities, those.

    A tile without them needs no test for NaN in the inner loop, which would cost more than the work.
    """
    op, body = contraction.reduction.op, contraction.body
    operands = {*contraction.row_operands, *contraction.column_operands}
    is_one_type = all(each.dtype == body.dtype for each in operands)
    if op not in ("min", "max") or body.dtype.kind != "f" or not is_one_type:
        return None
    while isinstance(body, Apply) and body.op in ("abs", "neg") and body not in operands:
        body = body.operands[0]
    if not isinstance(body, Apply) or not operands.issuperset(body.operands):
        return None
    # A sum is NaN only for opposite infinities, and the one that stands for "no path" is common.
    both, other = [math.inf, -math.inf], [-math.inf if op == "min" else math.inf]
    return {"add": other, "sub": both, "mul": both, "min": [], "max": []}.get(body.op)
