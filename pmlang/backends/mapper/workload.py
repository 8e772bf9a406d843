"""A model cut into layers: its statements fused, and its masked products covered by boxes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from pmlang.backends.kernel.masks import with_masked_sums
from pmlang.backends.mapper.hardware import Bits
from pmlang.backends.mapper.layers import (
    MAX_LOOPS,
    MAX_OPERANDS,
    Layer,
    as_layer,
    costs_work,
    multiplies_data,
)
from pmlang.errors import UnsupportedError
from pmlang.ir import (
    Affine,
    Apply,
    Expr,
    Index,
    Load,
    Program,
    Reduce,
    Remainder,
    Role,
    Statement,
    Tensor,
    affine,
)
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.checks import with_needed_checks
from pmlang.ir.counting import count_points, executions
from pmlang.ir.definitions import map_stretches
from pmlang.ir.dtypes import is_float
from pmlang.ir.guards import facts
from pmlang.ir.inline import inline, saves_work
from pmlang.ir.program import Loop, walk
from pmlang.ir.traverse import loads, postorder
from pmlang.lang import Node
from pmlang.lang.binding import to_program
from pmlang.lang.meaning.terms import MAX_EXTENT
from pmlang.lang.structure import uncollected
from pmlang.passes.lowering import as_ordinary
from pmlang.passes.precompute import split

_VAST = 8  # an operand that is this many times its sources is computed where it is used, and never stored
_MAX_PHASES = 64  # of a layer, each of which takes a search
_STRIPS = (2, 4, 8)  # a triangle in eight strips has an eighth more points than it needs
_SHALLOW = 8  # a bound that cuts no deeper than this into a box is padding


class Workload:
    """The part of mapping that doesn't depend on the design, so that a sweep can share it."""

    @uncollected()
    def __init__(
        self, graph: Node, shapes: Mapping[str, Any] | None = None, examples: Mapping[Any, Any] | None = None
    ) -> None:
        self.graph, outputs = as_ordinary(graph)
        self.binding = to_program(self.graph, outputs, examples, shapes)
        program = with_needed_checks(self.binding.program)
        self.ahead, program = split(program, _with_role(program, Role.WEIGHT))
        self.program = _fused(program)
        self.weights = {*_with_role(program, Role.WEIGHT), *program.constants}
        self.has_reals = any(is_float(tensor.dtype) for tensor in program.inputs)
        self.loops = dict(executions(self.program.steps))  # those around each statement
        for loop in (step for step in walk(self.program.steps) if isinstance(step, Loop)):
            if loop.counter.extent >= MAX_EXTENT:
                message = "this loop's bounds come from data, so it has no cost: limit them with pm.minimum"
                raise UnsupportedError(message, loop.label.source)
        self.trips = {loops: count_points(loops) for loops in set(self.loops.values())}
        self.layers = {
            statement: as_layer(statement, self.weights, self.is_in_place(statement))
            for statement, loops in self.loops.items()
            if statement.out.size and self.trips[loops] and not only_renames(statement)
        }
        self.coverings = {layer: list(coverings(layer)) for layer in self.layers.values() if layer}

    def width(self, tensor: Tensor, bits: Bits) -> int:
        """Positions and the like keep their own width."""
        if tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 8 and self.has_reals:
            return 64
        return bits.weights if tensor in self.weights else bits.activations

    def is_in_place(self, statement: Statement) -> bool:
        """Whether it updates a state, or an array of a loop, and so moves only what it writes."""
        base = statement.write and statement.write.base
        return isinstance(base, Tensor) and (
            bool(self.loops[statement]) or self.program.inputs.get(base) is Role.STATE
        )


def _with_role(program: Program, role: Role) -> list[Tensor]:
    return [tensor for tensor, given in program.inputs.items() if given is role]


def _is_view(expr: Expr) -> bool:
    """Whether it only picks, pads or converts an element."""
    works = any(isinstance(part, Apply) and costs_work(part) for part in postorder(expr))
    return not works and len(loads(expr)) <= 1 and not expr.can_fail


def _fused(program: Program) -> Program:
    """Views join their readers, and elementwise work joins what follows, unless that spoils a product."""

    def is_view(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        return _is_view(producer.body)

    def is_term(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        is_sum = isinstance(reader.body, Reduce) and _is_view(reader.body.body)
        return is_sum and multiplies_data(producer.body) and saves_work(producer, reader, load, uses)

    def is_gain(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        if len(producer.loads) + len(reader.loads) > MAX_OPERANDS:
            return False
        if isinstance(reader.body, Reduce) and reader.body.op == "add" and multiplies_data(reader.body.body):
            return producer.out.size > _VAST * sum(tensor.size for tensor in producer.reads)
        is_outer = multiplies_data(producer.body) and all(
            source.size < producer.out.size for source in producer.reads
        )
        is_kept = is_outer and not isinstance(reader.body, Reduce) and not _is_view(reader.body)
        return not is_kept and saves_work(producer, reader, load, uses)

    program = map_stretches(program, with_masked_sums)
    for policy in (is_view, is_term, is_gain):
        program = inline(program, policy)
    return program


def only_renames(statement: Statement) -> bool:
    """Whether it gives a tensor another name or shape, which costs nothing since layouts aren't modelled."""
    body = statement.body
    if not isinstance(body, Load) or body.can_fail or statement.write or statement.counters:
        return False
    return body.tensor.size == statement.out.size == points(body.indices)


def coverings(layer: Layer) -> Iterator[list[Layer]]:
    """Ever tighter ways to compute a layer, as pieces that between them write each result once."""
    if not layer.is_product:
        yield [layer]
        return
    pieces = [layer]
    for _ in _strided_tests(layer):
        phases = [phase for piece in pieces for phase in _phases(piece)]
        pieces = phases if len(phases) <= _MAX_PHASES else pieces
    yield [part for piece in pieces for part in _trimmed(piece)]
    deep = [margin for margin in _margins(layer) if margin.low < -_SHALLOW and len(margin.terms) > 1]
    rows = [index for index in layer.kept if any(index in margin.indices for margin in deep)]
    if rows and pieces == [layer]:
        values = range((row := max(rows, key=lambda index: index.extent)).extent)
        for size in (ceil_div(row.extent, count) for count in _STRIPS):
            strips = (_part(layer, row, values[start : start + size]) for start in values[::size])
            yield [part for strip in strips for part in _trimmed(strip)]


def _margins(layer: Layer) -> list[Affine]:
    return [margin for margin in facts([(layer.mask, True)]) if margin.is_linear]


def _part(layer: Layer, index: Index, values: range, shift: Index | None = None) -> Layer:
    """With a loop over some of its values, to which another loop may be added."""
    shorter = Index(index.number, len(values))
    position = affine(shorter) * values.step + values.start + affine(shift or 0)
    return layer.reindexed(index, position, [shorter, *filter(None, [shift])])


def _trimmed(layer: Layer) -> list[Layer]:
    """With each loop over only what the mask's bounds allow. The results beyond them are pieces of zeros."""
    zeros = []
    for index in layer.indices:
        first, last = 0, index.extent - 1
        for margin in _margins(layer):
            if by := margin.coefficient(index):
                most = (margin - affine(index) * by).high
                first, last = (max(first, -(most // by)), last) if by > 0 else (first, min(last, most // -by))
        if index in layer.indices and 0 < last + 1 - first < index.extent:
            outside = filter(None, [range(first), range(last + 1, index.extent)] * (index in layer.kept))
            zeros += [_part(layer, index, values) for values in outside]
            layer = _part(layer, index, range(first, last + 1))
    return [layer, *zeros]


def _strided_tests(layer: Layer) -> list[Remainder]:
    """Those of one of the result's loops, and perhaps of one that is summed over."""
    return [
        test
        for test in postorder(layer.mask)
        if isinstance(test, Remainder) and test.dividend.is_linear and test.divisor <= _MAX_PHASES
        if len(test.indices.intersection(layer.kept)) == 1 and len(test.indices) <= 2
    ]


def _phases(layer: Layer) -> list[Layer]:
    """Where (y - k) % s must be 0, each y % s has taps k of its own, as in a transposed convolution.

    Neighbouring phases whose taps are neighbours too stay one piece, so that they share their inputs.
    """
    if not (tests := _strided_tests(layer)) or len(layer.indices) == MAX_LOOPS:
        return [layer]
    stride, used = tests[0].divisor, [index for index in layer.indices if index in tests[0].indices]
    place, *taps = sorted(used, key=lambda index: index not in layer.kept)
    tap = taps[0] if taps else None

    def piece(phase: int, first_tap: int | None, shift: Index | None = None) -> Layer:
        part = _part(layer, place, range(phase, place.extent, stride), shift)
        if tap is None or first_tap is None or tap not in part.indices:
            return part
        return _part(part, tap, range(first_tap, tap.extent, stride), shift)

    def form(phase: int) -> tuple[Hashable, int | None]:
        """What phases that stay together have in common, and how far their first taps are ahead of them."""
        count, starts = len(range(phase, place.extent, stride)), range(tap.extent if tap else 0)
        live = [start for start in starts[:stride] if piece(phase, start).is_product]
        if len(live) == 1:
            return (count, len(starts[live[0] :: stride])), live[0] - phase
        return ((count, "zeros"), -phase) if tap and not live else (phase, None)

    pieces, number = [], max(index.number for index in layer.indices) + 1
    for (_, lead), run in itertools.groupby(range(min(stride, place.extent)), form):
        first, *others = run
        pieces.append(piece(first, None if lead is None else first + lead, Index(number, 1 + len(others))))
    return pieces
