"""Asking early for the memory that the processor wouldn't guess a kernel is about to read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pmlang.backends.cpu.assembler import BYTE, Value
from pmlang.backends.cpu.convention import CACHE_LINE
from pmlang.backends.cpu.tasks import Stream
from pmlang.ir import Affine, Apply, Checked, Expr, Load, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import INT64

if TYPE_CHECKING:
    from pmlang.backends.cpu.evaluator import Evaluator

_CACHED_BYTES = 1 << 20
_LOOK_AHEAD = 16  # rows


class Prefetcher:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._stream: tuple[Stream, Value] | None = None

    def follow(self, stream: Stream, turn: Value) -> None:
        """`turn` is that of the tile in hand, among those that share the stream."""
        self._stream = stream, turn

    def look_ahead(self, load: Load, start: Affine, lanes: int) -> None:
        """Called for each load of neighbouring elements, the first of which is at `start`."""
        if load.can_fail and load.tensor.size * load.dtype.itemsize > _CACHED_BYTES:
            self._gathered_row(load, start, lanes)
        if self._stream and load.tensor is self._stream[0].tensor:
            self._next_run(load, start, lanes, *self._stream)

    def _next_run(self, load: Load, start: Affine, lanes: int, stream: Stream, turn: Value) -> None:
        """As the innermost loop walks a run of the operand, walk one turn's part of the next task's."""
        evaluator, counter = self._evaluator, self._evaluator.innermost
        if counter and (by := start.coefficient(counter)) > 0 and start.offset % by == 0:
            pace = ceil_div(by * load.dtype.itemsize, stream.turns)
            run = evaluator.address(load, start - affine(counter) * by + stream.distance)
            first = run.offset(turn * (by * load.dtype.itemsize * counter.extent // stream.turns), BYTE)
            evaluator.code.prefetch(first.offset(evaluator.counters[counter] * pace, BYTE))

    def _gathered_row(self, load: Load, start: Affine, lanes: int) -> None:
        evaluator, counter = self._evaluator, self._evaluator.innermost
        (check, by), *others = [(atom, by) for atom, by in start.terms if atom.can_fail]
        ids = _row_number(check)
        if others or counter is None or ids is None or not (step := ids.subscripts[0].coefficient(counter)):
            return
        # From a short loop, the same place in its next run.
        steps = counter.extent if _LOOK_AHEAD <= counter.extent <= 4 * _LOOK_AHEAD else _LOOK_AHEAD
        row = evaluator.value(Load(ids.tensor, (ids.subscripts[0] + steps * step,))).to(INT64)
        pointer = evaluator.address(load, start - affine(check) * by).offset(row * by, load.dtype)
        _lines(pointer, load, start, lanes)


def _row_number(subscript: Expr) -> Load | None:
    """The load that a gather's subscript comes from, if its later values can be read ahead."""
    match subscript:
        case Checked(Load() as ids) | Checked(Apply("where", (_, Load() as ids, _))):
            return ids if ids.subscripts[0].is_linear else None
    return None


def _lines(pointer: Value, load: Load, start: Affine, lanes: int) -> None:
    size = load.dtype.itemsize
    for offset in range(-start.offset * size % CACHE_LINE, lanes * size, CACHE_LINE):
        pointer.code.prefetch(pointer.offset(offset, BYTE))
