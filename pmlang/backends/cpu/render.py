"""Rendering one task of a kernel: the loops over its tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from pmlang.backends.cpu.assembler import Value
from pmlang.backends.cpu.elementary import at_most
from pmlang.backends.cpu.evaluator import Evaluator
from pmlang.backends.cpu.folds import evaluate_reductions
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.tasks import Tasks
from pmlang.backends.cpu.tiles import interior, pieces, substitution, vectors
from pmlang.backends.kernel.form import Kernel, Store, points, replace_parts
from pmlang.ir import Affine, Expr, Index, Reduce, affine, build
from pmlang.ir.dtypes import BOOL, UINT64
from pmlang.ir.primitives import SEARCHES

_WORTH_TWO_VERSIONS = 1 << 12  # points

# The stores of a tile, each with the number of points that it serves.
Tile = list[tuple[Store, int]]


class Renderer:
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
        self.firsts: dict[Index, Value] = {}  # each axis's first tile in this task
        remaining = evaluator.task.to(UINT64)
        for axis, count in reversed(tasks.counts.items()):
            if count > 1:
                self.firsts[axis] = (remaining % count * tasks.chunks[axis]).to(evaluator.task.dtype)
                remaining = remaining / count

    def render(self) -> None:
        self._nest(self.tasks.loops, [(each, 1) for each in self.kernel.stores], is_fresh=True)

    def _nest(self, loops: Sequence[Index], tile: Tile, is_fresh: bool, is_whole: bool = True) -> None:
        """A tile `is_fresh` until one of its reductions has been rendered."""
        if not loops:
            if not (is_fresh and is_whole and self._in_two_versions(tile)):
                self._finish(tile)
            return
        axis, *inner = loops
        if self.part not in loops:
            is_fresh &= not evaluate_reductions(self.evaluator, self.schedule, _roots(tile))
        if axis is self.part:
            self._shares(axis, tile, lambda shared: self._nest(inner, shared, is_fresh))
            return
        for piece in pieces(axis.extent, self.schedule.tile(axis)):

            def body(number: Affine, first: int = piece.first, size: int = piece.size) -> None:
                placed = [
                    (store, max(lanes, own))
                    for at, lanes in vectors(number * size + first, size, self.schedule.lanes(axis))
                    for store, own in _moved(tile, {axis: at})
                ]
                self._nest(inner, placed, is_fresh, is_whole and not first)

            self._repeat(axis, piece.first // self.schedule.tile(axis), piece.count, body)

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
                shares = {each: _share(each, number * size + first, size) for each in self.kernel.reductions}
                shared = [(store.map(lambda expr: replace_parts(expr, shares)), own) for store, own in tile]
                inside(_moved(shared, {part: affine(part.extent - 1) if first else number}))

            self._repeat(part, part.extent - 1 if piece.first else 0, piece.count, body)

    def _in_two_versions(self, tile: Tile) -> bool:
        """Away from the edges, a tile runs without its tests for padding."""
        ranges = interior(_roots(tile)) if points(self.kernel.axes) >= _WORTH_TWO_VERSIONS else {}
        if not ranges or math.prod(len(span) / counter.extent for counter, span in ranges.items()) < 0.25:
            return False
        evaluator, code = self.evaluator, self.code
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
    return -(-cut.extent // (schedule.parts * schedule.tile(cut))) * schedule.tile(cut)


def _share(reduction: Reduce, start: Affine, size: int) -> Expr:
    cut, *others = reduction.over
    own = Index(cut.number, size)
    shared = build.reduce(
        reduction.op, (own, *others), substitution({cut: start + affine(own)})(reduction.body)
    )
    return build.apply("add", shared, start * points(others)) if reduction.op in SEARCHES else shared


def _moved(tile: Tile, values: Mapping[Index, Affine]) -> Tile:
    move = substitution(values)
    return [(store.map(move), lanes) for store, lanes in tile]


def _roots(tile: Tile) -> list[Expr]:
    return [part for store, _ in tile for part in (store.value, store.guard, store.position)]
