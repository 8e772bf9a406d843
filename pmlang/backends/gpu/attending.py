"""Attention in one pass: a tile of scores updates a running peak, total and weighted sum, and is dropped."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from pmlang.backends.gpu import folds
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.emitter import Point
from pmlang.backends.gpu.folds import Team
from pmlang.backends.gpu.grid import power_of_two_above
from pmlang.backends.gpu.shader import Value, Variables
from pmlang.backends.gpu.staging import Side, StagedOperand
from pmlang.backends.gpu.stores import write_stores
from pmlang.backends.gpu.tiled import Line, Tiled, Tiling
from pmlang.backends.kernel.attention import Attention
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.contraction import Contraction
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import Affine, Index, Reduce, affine
from pmlang.ir.affine import points
from pmlang.ir.dtypes import FLOAT32

LANES = 8  # threads to a row, in every tiling
_UNROLL = 8  # keys


@dataclass(frozen=True)
class Attending(Tiled):
    """The columns of its tile are keys."""

    def __str__(self) -> str:
        return f"online softmax, {super().__str__()}"


def padded_width(attention: Attention) -> int:
    return max(power_of_two_above(points(attention.width)), 4 * LANES)


def render_attending(
    kernel: Kernel,
    attention: Attention,
    scores: Contraction,
    schedule: Attending,
    capabilities: Capabilities,
    part: Index | None,
) -> Code:
    return _AttentionTiling(kernel, scores, schedule, capabilities, part).attend(attention)


class _AttentionTiling(Tiling):
    def attend(self, attention: Attention) -> Code:
        emitter, schedule, height = self.emitter, self.schedule, self.schedule.thread_rows
        self.team = Team(LANES, 1, schedule.threads, self.grid.thread)
        width = padded_width(attention)
        axes = tuple(axis for axis in emitter.kernel.axes if axis in attention.width)
        side = Side(axes, width, width // LANES, affine(0))
        places = [(self.team.lane + at // 4 * LANES) * 4 + at % 4 for at in range(side.per_thread)]
        values = StagedOperand(
            emitter, attention.value, side, attention.peak.over, schedule.columns, 1, self.grid.thread
        )

        zero = emitter.math.constant(0, FLOAT32)
        peaks = Variables(self.shader, [emitter.math.constant(-math.inf, FLOAT32)] * height)
        totals = Variables(self.shader, [zero] * height)  # of the thread's own keys
        sums = Variables(self.shader, [zero] * (height * len(places)))
        first, stop = self.share(self.column_tiles)
        with self.shader.loop(emitter.word(first), stop) as counter:
            tile = emitter.variable(counter, self.column_tiles)
            # Past the last key the weights are 0, which would make a repeated infinity NaN.
            values.commit(self.batch, tile, affine(0), values.fetch(self.batch, tile), zero)
            scales = self._weigh(attention, tile, peaks, totals)
            rescaled = [
                emitter.math.apply("mul", FLOAT32, each, scales[at // len(places)])
                for at, each in enumerate(sums.read())
            ]
            self.shader.barrier()
            sums.assign(self._add_values(values, places, rescaled))
            self.shader.barrier()
        lines, joined = self.lines(side, places), self._joined(attention.total, totals.read())
        self._finish(attention, lines, peaks.read(), joined, sums.read())
        return self.grid.code(schedule)

    def _joined(self, reduction: Reduce, values: Sequence[Value]) -> list[Value]:
        states = folds.join_team(
            self.emitter, self.team, [reduction] * len(values), [(each,) for each in values]
        )
        return [each[0] for each in states]

    def _weigh(self, attention: Attention, tile: Affine, peaks: Variables, totals: Variables) -> list[Value]:
        """Put a tile's weights in workgroup memory. Returns how much each row's earlier weights shrink."""
        arithmetic, rows = self.emitter.math, self._scores(attention, tile)
        lowest, zero = arithmetic.constant(-math.inf, FLOAT32), arithmetic.constant(0, FLOAT32)

        def apply(op: str, *operands: Value) -> Value:
            return arithmetic.apply(op, FLOAT32, *operands)

        def folded(op: str, table: Sequence[Sequence[Value]], starts: Sequence[Value]) -> list[Value]:
            return [
                reduce(partial(arithmetic.fold, op, FLOAT32), row, start) for row, start in zip(table, starts)
            ]

        with arithmetic.assuming_numbers():  # a NaN score spoils its row through its weight
            highest = self._joined(attention.peak, folded("max", rows, peaks.read()))
        # A row that is all masked so far has nothing to subtract.
        shifts = [arithmetic.select(apply("eq", each, lowest), zero, each) for each in highest]
        scales = [apply("exp", apply("sub", peak, shift)) for peak, shift in zip(peaks.read(), shifts)]
        weights = [
            [apply("exp", apply("sub", each, shift)) for each in row] for row, shift in zip(rows, shifts)
        ]
        kept = [apply("mul", total, scale) for total, scale in zip(totals.read(), scales)]
        totals.assign(folded("add", weights, kept))
        peaks.assign(highest)
        self._share_weights(weights)
        return scales

    def _scores(self, attention: Attention, tile: Affine) -> list[list[Value]]:
        """A thread's block of them, by rows. Past the last key they are minus infinity."""
        arithmetic, columns, count = self.emitter.math, self.columns(tile), self.schedule.thread_columns
        block, _ = self.give(columns, self.contract_whole(columns))
        scores = [self.emitter.value(attention.peak.body, point) for point in block]
        lowest = arithmetic.constant(-math.inf, FLOAT32)
        scores = [
            each if key.is_inside is None else arithmetic.select(key.is_inside, each, lowest)
            for each, key in zip(scores, itertools.cycle(self.lines(columns, self.column_places)))
        ]
        return [scores[at : at + count] for at in range(0, len(scores), count)]

    def _share_weights(self, weights: Sequence[Sequence[Value]]) -> None:
        vectors = self.schedule.columns * (self.schedule.rows // 4 + 1)
        self.emitter.workgroup_memory["weights"] = f"array<vec4f, {vectors}>"
        for (column, key), row in itertools.product(enumerate(self.column_places), range(0, len(weights), 4)):
            run = ", ".join(each[column].text for each in weights[row : row + 4])
            self.shader.line(f"{self._weights_at(key, row)} = vec4f({run});")

    def _weights_at(self, key: Affine, row: int) -> str:
        return (
            f"weights[{self.emitter.word(key * (self.schedule.rows // 4 + 1) + self.row_places[row] // 4)}]"
        )

    def _add_values(
        self, values: StagedOperand, places: Sequence[Affine], sums: Sequence[Value]
    ) -> list[Value]:
        emitter, rounds = self.emitter, self.schedule.columns // _UNROLL
        variables = Variables(self.shader, sums)
        with self.shader.loop(0, rounds) as counter:
            sums = variables.read()
            for key in (emitter.variable(counter, rounds) * _UNROLL + at for at in range(_UNROLL)):
                runs = [
                    self.shader.fresh(self._weights_at(key, row), "f32")
                    for row in range(0, self.schedule.thread_rows, 4)
                ]
                weights = [run._replace(text=f"{run}.{component}") for run in runs for component in "xyzw"]
                pairs = itertools.product(
                    weights, [values.read(key * values.row + place) for place in places]
                )
                sums = [
                    emitter.math.multiply_add(*pair, total) for pair, total in zip(pairs, sums, strict=True)
                ]
            variables.assign(sums)
        return variables.read()

    def _finish(
        self,
        attention: Attention,
        columns: Sequence[Line],
        peaks: Sequence[Value],
        totals: Sequence[Value],
        sums: Sequence[Value],
    ) -> None:
        emitter, arithmetic, remaining = self.emitter, self.emitter.math, iter(sums)

        def whole(value: Value) -> Value:
            undefined = arithmetic.constant(math.nan, FLOAT32)
            return arithmetic.select(is_empty, undefined, value) if self.schedule.parts == 1 else value

        block: list[Point] = []
        conditions = []
        for row, peak, total in zip(self.lines(self.rows, self.row_places), peaks, totals):
            # A row that is all masked has the weights exp(-inf + inf). Joining parts gives that by itself.
            is_empty = arithmetic.apply("eq", FLOAT32, peak, arithmetic.constant(-math.inf, FLOAT32))
            for column in columns:
                block.append({**self.batch, **row.point, **column.point})
                conditions.append(arithmetic.both(row.is_inside, column.is_inside))
                emitter.give(attention.weighted, block[-1], whole(next(remaining)))
            emitter.give(attention.peak, block[-1], peak)
            emitter.give(attention.total, block[-1], whole(total))
        write_stores(emitter, block, conditions)
