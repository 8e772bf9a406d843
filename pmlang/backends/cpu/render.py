"""Rendering one task of a kernel: the loops over its tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from pmlang.backends.cpu.assembler import Function, Value
from pmlang.backends.cpu.elementary import at_most
from pmlang.backends.cpu.evaluator import Checks, Evaluator
from pmlang.backends.cpu.folds import evaluate_reductions
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.tasks import Tasks, divide
from pmlang.backends.cpu.tiles import interior, pieces, substitution, vectors
from pmlang.backends.kernel.form import Kernel, Store, points
from pmlang.ir import Affine, Expr, Index, Reduce, affine, build
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import BOOL, UINT64
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.traverse import replace_parts

_WORTH_TWO_VERSIONS = 1 << 12  # points

# The stores of a tile, each with the number of points that it serves.
Tile = list[tuple[Store, int]]
# For some axes, their positions in a tile, each with its number of lanes.
Places = dict[Index, list[tuple[Affine, int]]]


def render_function(
    name: str,
    kernel: Kernel,
    schedule: Schedule,
    isa: InstructionSet,
    checks: Checks,
    part: Index | None = None,
    is_shared: bool = True,
) -> tuple[Function, int]:
    """The function of one task, and the number of tasks. Unless it `is_shared`, one thread runs all."""
    tasks = divide(kernel, schedule, part, is_shared)
    evaluator = Evaluator(name, kernel, isa, checks)
    _Renderer(evaluator, kernel, schedule, tasks, part).render()
    return evaluator.code, tasks.count


class _Renderer:
    """With `part`, each value of that axis takes its own share of the terms of the kernel's reductions."""

    def __init__(
        self,
        evaluator: Evaluator,
        kernel: Kernel,
        schedule: Schedule,
        tasks: Tasks,
        part: Index | None = None,
    ) -> None:
        self.evaluator, self.code = evaluator, evaluator.code
        self.kernel, self.schedule, self.tasks, self.part = kernel, schedule, tasks, part
        self.reductions = [each for each in kernel.parts if isinstance(each, Reduce)]
        self.firsts: dict[Index, Value] = {}  # each axis's first tile in this task
        remaining = evaluator.task.to(UINT64)
        for axis, count in reversed(tasks.counts.items()):
            if count > 1:
                self.firsts[axis] = (remaining % count * tasks.chunks[axis]).to(evaluator.task.dtype)
                remaining = remaining / count

    def render(self) -> None:
        self._nest(self.tasks.loops, [(each, 1) for each in self.kernel.stores], {}, may_fork=True)

    def _nest(self, loops: Sequence[Index], tile: Tile, places: Places, may_fork: bool) -> None:
        """`places` are yet to be put into the tile. It may fork until a reduction has been rendered."""
        if not loops:
            tile = _placed(tile, places)
            if not (may_fork and self._in_two_versions(tile)):
                self._finish(tile)
            return
        axis, *inner = loops
        if axis is self.part:
            self._shares(axis, tile, lambda shared: self._nest(inner, shared, places, may_fork))
            return
        if any(each.indices <= set(self.kernel.axes) - set(loops) for each in self.reductions):
            tile, places, may_fork = _placed(tile, places), {}, False
            evaluate_reductions(self.evaluator, self.schedule, _roots(tile))
        for piece in pieces(axis.extent, self.schedule.tile(axis)):

            def body(number: Affine, first: int = piece.first, size: int = piece.size) -> None:
                if self.tasks.stream and axis is self.tasks.stream.rows:
                    turn = self.evaluator.value(number + first // self.schedule.tile(axis))
                    self.evaluator.stream = self.tasks.stream, turn
                own = list(vectors(number * size + first, size, self.schedule.lanes(axis)))
                self._nest(inner, tile, places | {axis: own}, may_fork and not first)

            self._repeat(axis, piece.first // self.schedule.tile(axis), piece.tiles, body)

    def _repeat(self, axis: Index, first: int, count: int, body: Callable[[Affine], None]) -> None:
        """Render `body` for those of an axis's tiles from `first` that are in this task, numbered from 0."""
        code, start, chunk = self.code, self.firsts.get(axis), self.tasks.chunks[axis]
        if start is None and count == 1:
            body(affine(0))
        elif start is None:
            with code.loop(0, count) as loop:
                body(affine(self.evaluator.counter(loop.counter, count)))
        elif count == 1:
            with code.when(start.equals(first // chunk * chunk)):
                body(affine(0))
        else:
            with code.when(start < count), code.loop(start, at_most(start + chunk, count)) as loop:
                body(affine(self.evaluator.counter(loop.counter, count)))

    def _shares(self, part: Index, tile: Tile, inside: Callable[[Tile], None]) -> None:
        cut = self.kernel.reductions[0].over[0]
        for piece in pieces(cut.extent, share_of(cut, self.schedule)):

            def body(number: Affine, first: int = piece.first, size: int = piece.size) -> None:
                shares: dict[Expr, Expr] = {
                    each: _share(each, number * size + first, size) for each in self.kernel.reductions
                }
                shared = [(store.map(lambda expr: replace_parts(expr, shares)), own) for store, own in tile]
                inside(_moved(shared, {part: affine(part.extent - 1) if first else number}))

            self._repeat(part, part.extent - 1 if piece.first else 0, piece.tiles, body)

    def _in_two_versions(self, tile: Tile) -> bool:
        """Away from the edges, a tile runs without its tests for padding."""
        ranges = interior(_roots(tile)) if points(self.kernel.axes) >= _WORTH_TWO_VERSIONS else {}
        if not ranges or math.prod(len(span) / counter.extent for counter, span in ranges.items()) < 0.25:
            return False
        evaluator, code = self.evaluator, self.code
        if max(ranges, key=lambda counter: counter.number) is not next(reversed(evaluator.counters)):
            return False  # the tests are outside the innermost loop
        offsets = {counter: evaluator.counters[counter] - span.start for counter, span in ranges.items()}
        is_inside = code.constant(1, BOOL)
        for counter, span in ranges.items():
            is_inside &= offsets[counter].to(UINT64) < len(span)
        with code.when(is_inside):
            inner = {
                counter: affine(evaluator.counter(code.pinned(offsets[counter]), len(span))) + span.start
                for counter, span in ranges.items()
            }
            self._finish(_moved(tile, inner))
        with code.when(~is_inside):
            self._finish(tile)
        return True

    def _finish(self, tile: Tile) -> None:
        evaluate_reductions(self.evaluator, self.schedule, _roots(tile))
        self.evaluator.store(tile)


def share_of(cut: Index, schedule: Schedule) -> int:
    """How many values of a reduced index each part takes, in whole tiles."""
    return ceil_div(cut.extent, schedule.parts * schedule.tile(cut)) * schedule.tile(cut)


def _share(reduction: Reduce, start: Affine, size: int) -> Expr:
    cut, *others = reduction.over
    own = Index(cut.number, size)
    shared = build.reduce(
        reduction.op, (own, *others), substitution({cut: start + affine(own)})(reduction.body)
    )
    return build.apply("add", shared, start * points(others)) if reduction.op in SEARCHES else shared


def _placed(tile: Tile, places: Places) -> Tile:
    """The axes with one position go first, while there is least to rewrite."""
    single = {axis: own[0] for axis, own in places.items() if len(own) == 1}
    lanes = max((count for _, count in single.values()), default=1)
    tile = [
        (store, max(own, lanes))
        for store, own in _moved(tile, {axis: at for axis, (at, _) in single.items()})
    ]
    # What the shorter side loads stays in registers while the longer side passes by.
    for axis in sorted((axis for axis in places if axis not in single), key=lambda axis: len(places[axis])):
        tile = [
            (store, max(own, lanes)) for at, lanes in places[axis] for store, own in _moved(tile, {axis: at})
        ]
    return tile


def _moved(tile: Tile, values: Mapping[Index, Affine]) -> Tile:
    move = substitution(values)
    return [(store.map(move), lanes) for store, lanes in tile]


def _roots(tile: Tile) -> list[Expr]:
    return [part for store, _ in tile for part in (store.value, store.guard, store.position)]
