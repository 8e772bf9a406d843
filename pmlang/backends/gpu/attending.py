"""Attention in one pass: a tile of scores updates a running peak, total and weighted sum, and is dropped."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pmlang.backends.gpu import folds
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.cost import Problem, microseconds
from pmlang.backends.gpu.emitter import Point
from pmlang.backends.gpu.folds import EXCHANGE_BYTES, Team
from pmlang.backends.gpu.grid import power_of_two_above
from pmlang.backends.gpu.shader import Value, Variables
from pmlang.backends.gpu.staging import Side, Stage, bytes_of
from pmlang.backends.gpu.stores import write_stores
from pmlang.backends.gpu.tiled import Position, Tiled, Tiling
from pmlang.backends.gpu.trips import trips
from pmlang.backends.kernel.attention import Attention
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.contraction import Contraction
from pmlang.backends.kernel.form import Kernel, points
from pmlang.ir import Affine, Index, Reduce, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import FLOAT32

_LANES = 8  # threads to a row, in every tiling
_UNROLL = 8  # keys
_MAX_TOTALS = 64  # to a thread


@dataclass(frozen=True)
class Attending(Tiled):
    """The columns of its tile are keys."""

    def __str__(self) -> str:
        return f"online softmax, {super().__str__()}"


_TILINGS = [
    Attending(128, 32, 16, 8, 4),
    Attending(64, 64, 16, 4, 8),
    Attending(64, 32, 16, 4, 4),
    Attending(32, 32, 32, 4, 4),
    Attending(32, 32, 8, 4, 4),
]


def max_width(capabilities: Capabilities) -> int:
    """The widest value that the smallest tiling has room for."""
    return 128 if capabilities.workgroup_bytes >= 32 << 10 else 32


def _padded_width(attention: Attention) -> int:
    return max(power_of_two_above(points(attention.width)), 4 * _LANES)


def attending_schedules(
    kernel: Kernel, attention: Attention, scores: Contraction, capabilities: Capabilities
) -> list[Attending]:
    (batches, rows, keys, depth), width = scores.sizes, _padded_width(attention)
    problem = Problem(batches, rows, keys, depth + width, folds=width)
    if trips(
        [*kernel.expressions, attention.peak.body, attention.value, scores.body],
        capabilities,
        [*kernel.reductions, attention.scores],
    ):
        return []
    found = set()
    for tiling in _TILINGS:
        sides = [(scores.row_operands, tiling.rows), (scores.column_operands, tiling.columns)]
        memory = sum(bytes_of(each, length, tiling.depth) for own, length in sides for each in own)
        memory += sum(bytes_of(attention.value, length, tiling.columns) for length in (tiling.rows, width))
        memory += EXCHANGE_BYTES // 2 * tiling.threads * (capabilities.subgroup < _LANES)
        if memory > capabilities.workgroup_bytes or tiling.thread_rows * width // _LANES > _MAX_TOTALS:
            continue
        tiles = ceil_div(keys, tiling.columns)
        for each in (ceil_div(tiles, wanted) for wanted in (1, 2, 3, 4, 6, 8, 16, 64)):
            parts = ceil_div(tiles, each)
            is_stored = parts == 1 or 4 * parts * batches * rows * width <= capabilities.max_binding_bytes
            if is_stored and each * (depth + 2 * tiling.depth + tiling.columns) <= capabilities.max_trips:
                found.add(replace(tiling, parts=parts))
    return sorted(found, key=lambda each: (microseconds(problem, each, capabilities.cores), str(each)))


def render_attending(
    kernel: Kernel,
    attention: Attention,
    scores: Contraction,
    schedule: Attending,
    capabilities: Capabilities,
    part: Index | None,
) -> Code:
    return _Attending(kernel, scores, schedule, capabilities, part).attend(attention)


class _Attending(Tiling):
    def attend(self, attention: Attention) -> Code:
        emitter, schedule, height = self.emitter, self.schedule, self.schedule.thread_rows
        self.team = Team(_LANES, 1, schedule.threads, self.grid.thread)
        width = _padded_width(attention)
        side = Side(
            tuple(axis for axis in emitter.kernel.axes if axis in attention.width),
            width,
            width // _LANES,
            affine(0),
        )
        places = [(self.team.lane + at // 4 * _LANES) * 4 + at % 4 for at in range(side.per_thread)]
        values = Stage(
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
        self._finish(
            attention,
            self.positions(side, places),
            peaks.read(),
            self._joined(attention.total, totals.read()),
            sums.read(),
        )
        return self.grid.code(schedule)

    def _joined(self, reduction: Reduce, values: Sequence[Value]) -> list[Value]:
        states = folds.join_team(
            self.emitter, self.team, [reduction] * len(values), [(each,) for each in values]
        )
        return [each[0] for each in states]

    def _weigh(self, attention: Attention, tile: Affine, peaks: Variables, totals: Variables) -> list[Value]:
        """Put a tile's weights in workgroup memory. Returns how much each row's earlier weights shrink."""
        emitter, schedule, count = self.emitter, self.schedule, self.schedule.thread_columns
        arithmetic, columns = emitter.math, self.columns(tile)

        def apply(op: str, *operands: Value) -> Value:
            return arithmetic.apply(op, FLOAT32, *operands)

        lowest, zero = arithmetic.constant(-math.inf, FLOAT32), arithmetic.constant(0, FLOAT32)
        block, _ = self.give(columns, self.contract_whole(columns))
        scores = [emitter.value(attention.peak.body, point) for point in block]
        inside = itertools.cycle(each for *_, each in self.positions(columns, self.column_places))
        scores = [
            each if test is None else arithmetic.select(test, each, lowest)
            for each, test in zip(scores, inside)
        ]
        rows = [scores[at : at + count] for at in range(0, len(scores), count)]

        arithmetic.assumes_numbers = True  # a NaN score spoils its row through its weight
        highest = [
            functools.reduce(functools.partial(apply, "max"), row, peak)
            for row, peak in zip(rows, peaks.read())
        ]
        highest = self._joined(attention.peak, highest)
        arithmetic.assumes_numbers = False
        shifts = [
            arithmetic.select(apply("eq", each, lowest), zero, each) for each in highest
        ]  # if all is masked so far
        scales = [apply("exp", apply("sub", peak, shift)) for peak, shift in zip(peaks.read(), shifts)]
        weights = [
            [apply("exp", apply("sub", each, shift)) for each in row] for row, shift in zip(rows, shifts)
        ]
        kept = [apply("mul", total, scale) for total, scale in zip(totals.read(), scales)]
        totals.assign(
            [
                functools.reduce(functools.partial(apply, "add"), row, total)
                for row, total in zip(weights, kept)
            ]
        )
        peaks.assign(highest)

        emitter.workgroup_memory["weights"] = f"array<vec4f, {schedule.columns * (schedule.rows // 4 + 1)}>"
        for (column, key), row in itertools.product(enumerate(self.column_places), range(0, len(rows), 4)):
            run = ", ".join(each[column].text for each in weights[row : row + 4])
            self.shader.line(f"{self._weights_at(key, row)} = vec4f({run});")
        return scales

    def _weights_at(self, key: Affine, row: int) -> str:
        return (
            f"weights[{self.emitter.word(key * (self.schedule.rows // 4 + 1) + self.row_places[row] // 4)}]"
        )

    def _add_values(self, values: Stage, places: Sequence[Affine], sums: Sequence[Value]) -> list[Value]:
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
        columns: Sequence[Position],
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
        for (row, _, row_inside), peak, total in zip(
            self.positions(self.rows, self.row_places), peaks, totals
        ):
            # A row that is all masked has the weights exp(-inf + inf). Joining parts gives that by itself.
            is_empty = arithmetic.apply("eq", FLOAT32, peak, arithmetic.constant(-math.inf, FLOAT32))
            for column, _, column_inside in columns:
                block.append({**self.batch, **row, **column})
                conditions.append(emitter.math.both(row_inside, column_inside))
                emitter.give(attention.weighted, block[-1], whole(next(remaining)))
            emitter.give(attention.peak, block[-1], peak)
            emitter.give(attention.total, block[-1], whole(total))
        write_stores(emitter, block, conditions)
