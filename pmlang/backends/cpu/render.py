"""Rendering one task of a kernel: the loops over its tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from pmlang.backends.cpu.assembler import Function, Value
from pmlang.backends.cpu.convention import Check
from pmlang.backends.cpu.elementary import at_most
from pmlang.backends.cpu.evaluator import Evaluator
from pmlang.backends.cpu.folds import evaluate_reductions
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.stores import Tile, write_tile
from pmlang.backends.cpu.tasks import Tasks, divide
from pmlang.backends.cpu.tiles import interior, pieces, substitution, vectors
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import Affine, Expr, Index, Reduce, affine, build
from pmlang.ir.affine import points
from pmlang.ir.dtypes import BOOL, INT64, UINT64
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.traverse import replace_parts

_WORTH_TWO_VERSIONS = 1 << 12  # points

# For some axes, their positions in a tile, each with its number of lanes.
Places = dict[Index, list[tuple[Affine, int]]]


def render_function(
    name: str,
    kernel: Kernel,
    schedule: Schedule,
    isa: InstructionSet,
    checks: list[Check],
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
        part: Index | None,
    ) -> None:
        self.evaluator, self.code = evaluator, evaluator.code
        self.kernel, self.schedule, self.tasks, self.part = kernel, schedule, tasks, part
        self.reductions = kernel.all_reductions
        self.firsts: dict[Index, Value] = {}  # each axis's first tile in this task

    def render(self) -> None:
        with self._each_block() as remaining:
            for axis, count in reversed(self.tasks.counts.items()):
                if count > 1:
                    self.firsts[axis] = (remaining % count * self.tasks.chunks[axis]).to(INT64)
                    remaining = remaining / count
            self._nest(self.tasks.loops, [(each, 1) for each in self.kernel.stores], {}, may_branch=True)

    @contextmanager
    def _each_block(self) -> Iterator[Value]:
        """Gives the task's number, and repeats what is written inside for its blocks of rows, if any.

        Each block has tasks of its own, unless blocks collide. Then a task takes its part of all in turn.
        """
        evaluator, repetition, task = self.evaluator, self.kernel.repetition, self.evaluator.task.to(UINT64)
        if repetition is None:
            yield task
            return
        blocks, first = evaluator.value(repetition.blocks).to(INT64), (task / self.tasks.count).to(INT64)
        stop = blocks if repetition.collides else first + 1
        with self.code.when(first < blocks), self.code.loop(first, stop) as loop:
            evaluator.move_tensors(loop.counter, repetition.strides)
            yield task

    def _nest(self, loops: Sequence[Index], tile: Tile, places: Places, may_branch: bool) -> None:
        """`places` are yet to be put into the tile. It may get two versions until a reduction is rendered."""
        if not loops:
            tile = _placed(tile, places)
            if not (may_branch and self._in_two_versions(tile)):
                self._finish(tile)
            return
        axis, *inner = loops
        if axis is self.part:
            self._shares(axis, tile, lambda shared: self._nest(inner, shared, places, may_branch))
            return
        if any(each.indices <= set(self.kernel.axes) - set(loops) for each in self.reductions):
            tile, places, may_branch = _placed(tile, places), {}, False
            evaluate_reductions(self.evaluator, self.schedule, _roots(tile))
        for piece in pieces(axis.extent, self.schedule.tile(axis)):

            def body(number: Affine, first: int = piece.first, size: int = piece.size) -> None:
                if self.tasks.stream and axis is self.tasks.stream.rows:
                    turn = self.evaluator.value(number + first // self.schedule.tile(axis))
                    self.evaluator.prefetcher.follow(self.tasks.stream, turn)
                own = list(vectors(number * size + first, size, self.schedule.lanes(axis)))
                self._nest(inner, tile, places | {axis: own}, may_branch and not first)

            self._repeat(axis, piece.first // self.schedule.tile(axis), piece.tiles, body)

    def _repeat(self, axis: Index, first: int, count: int, body: Callable[[Affine], None]) -> None:
        """Render `body` for those of an axis's tiles from `first` that are in this task, numbered from 0."""
        code, start, chunk = self.code, self.firsts.get(axis), self.tasks.chunks[axis]
        if count == 1:
            with nullcontext() if start is None else code.when(start.equals(first // chunk * chunk)):
                body(affine(0))
            return
        bounds = (0, count) if start is None else (start, at_most(start + chunk, count))
        with nullcontext() if start is None else code.when(start < count), code.loop(*bounds) as loop:
            # Pinning hides the counter from LLVM's strength reduction, which is slow and gains nothing here.
            body(affine(self.evaluator.counter(code.pinned(loop.counter), count)))

    def _shares(self, part: Index, tile: Tile, inside: Callable[[Tile], None]) -> None:
        cut = self.kernel.reductions[0].over[0]
        for piece in pieces(cut.extent, self.schedule.share(cut)):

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
        if max(ranges, key=lambda counter: counter.number) is not evaluator.innermost:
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
        write_tile(self.evaluator, tile)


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
