"""A layer on its way to instructions: its loops, its operands, and what a tile of each takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pmlang.backends.genesys.layout import Layout
from pmlang.ir import Affine, Index, Label, Statement, Tensor

# The length of a tile along each loop, in rows for a loop across the lanes. The tile search gives an
# array of lengths for each loop, and so measures many tiles at once.
Tile = Mapping[Index, Any]
Order = tuple[Index, ...]  # of the loops over tiles, outermost first


class Span(NamedTuple):
    """One axis of a tile in a scratchpad. It steps along `axis` of the layout by `step` elements."""

    terms: tuple[tuple[Index, int], ...]
    axis: int = 0
    step: int = 0
    least: int = 1

    def length(self, tile: Tile) -> Any:
        return self.least + sum(by * (tile[loop] - 1) for loop, by in self.terms)


@dataclass(eq=False)
class Buffer:
    """The rows that a tile of some value takes in a scratchpad."""

    memory: str
    spans: tuple[Span, ...]

    @classmethod
    def dense(cls, memory: str, loops: Sequence[Index]) -> Buffer:
        return cls(memory, tuple(Span(((loop, 1),)) for loop in loops))

    @property
    def loops(self) -> tuple[Index, ...]:
        return tuple(dict.fromkeys(loop for span in self.spans for loop, _ in span.terms))

    @property
    def is_dense(self) -> bool:
        return len(self.spans) == len(self.loops) and all(len(span.terms) == 1 for span in self.spans)

    def rows(self, tile: Tile) -> Any:
        return math.prod(span.length(tile) for span in self.spans)

    def row_strides(self, tile: Tile) -> dict[Index, int]:
        strides: dict[Index, int] = {}
        pitch = 1
        for span in reversed(self.spans):
            for loop, by in span.terms:
                strides[loop] = strides.get(loop, 0) + by * pitch
            pitch *= span.length(tile)
        return strides


@dataclass(eq=False)
class Operand:
    """A tensor in a layout, the place in it that each point of the loops uses, and its buffer."""

    name: str
    layout: Layout
    place: tuple[Affine, ...]
    buffer: Buffer

    @property
    def tensor(self) -> Tensor:
        return self.layout.tensor

    @property
    def bits(self) -> int:
        return self.layout.bits


@dataclass(eq=False)
class Packed:
    """Weights or biases: a table over some loops, which the host lays out tile by tile."""

    name: str
    tensor: Tensor
    loops: tuple[Index, ...]
    buffer: Buffer
    bits: int


class Rows(NamedTuple):
    """A SIMD instruction's operand. Stacked tables take turns, row by row, in one buffer."""

    buffer: Buffer
    first: int = 0


class Instruction(NamedTuple):
    mnemonic: str
    loops: tuple[Index, ...]
    target: Rows
    sources: tuple[Rows | int, ...]
    shift: int = 0


@dataclass(eq=False)
class ArrayPart:
    data: Operand
    weight: Packed
    bias: Packed
    sums: Buffer
    input_lane: Index


class Cut(NamedTuple):
    """Equal tiles along a loop."""

    start: int
    trips: int
    length: int


Region = dict[Index, Cut]


@dataclass(eq=False)
class Codelet:
    """One layer: an optional contraction on the array, then SIMD instructions, then one store."""

    name: str
    operation: str
    label: Label
    statements: tuple[Statement, ...]  # what it computes
    loops: tuple[Index, ...]  # the result's, in the order it is stored; then the reduced ones
    names: dict[Index, str]
    reduced: tuple[Index, ...]
    lane: Index
    array: ArrayPart | None
    loads: list[Operand]
    instructions: list[Instruction]
    buffers: list[Buffer]  # all those in the two VMEMs
    result: Operand
    macs: int
    instance_id: int = 0
    # What the compilation steps decide.
    extents: dict[Index, int] = field(default_factory=dict)
    tile: dict[Index, int] = field(default_factory=dict)
    order: Order = ()
    is_hoisted: bool = False

    @property
    def op_name(self) -> str:
        """The name by which steps written for the Codelets compiler know it."""
        return self.operation

    @property
    def lane_loops(self) -> tuple[Index, ...]:
        return (self.lane, self.array.input_lane) if self.array else (self.lane,)

    @property
    def kept(self) -> tuple[Index, ...]:
        """The loops that aren't reduced."""
        return self.loops[: len(self.loops) - len(self.reduced)]

    @property
    def inputs(self) -> list[Operand | Packed]:
        array = self.array
        return [*((array.data, array.weight, array.bias) if array else ()), *self.loads]

    @property
    def outputs(self) -> list[Operand]:
        return [self.result]

    @property
    def operands(self) -> list[Operand | Packed]:
        return [*self.inputs, self.result]

    def regions(self) -> Iterator[Region]:
        """The whole tiles, then each combination of remainders. Each becomes a block."""
        cuts = []
        for loop in self.order:
            trips, rest = divmod(self.extents[loop], length := self.tile[loop])
            cuts.append([Cut(0, trips, length), Cut(trips * length, 1, rest)][: 2 if rest else 1])
        return (dict(zip(self.order, each)) for each in itertools.product(*cuts))

    def __repr__(self) -> str:
        loops = ", ".join(f"{self.names[loop]}={loop.extent}" for loop in self.loops)
        return f"<Codelet {self.instance_id} {self.operation} '{self.name}': {loops}>"


def spans_of(place: Sequence[Affine], lane: Index, lanes: int) -> tuple[Span, ...]:
    """The least that holds a tile of a load. Loops that slide over one another share a span."""
    spans = []
    for axis, position in enumerate(place):
        terms = [(atom, by) for atom, by in position.terms if isinstance(atom, Index) and atom is not lane]
        step = math.gcd(*(by for _, by in terms))
        reach, points = sum(by * atom.high for atom, by in terms), math.prod(atom.extent for atom, _ in terms)
        overlaps = len(terms) > 1 and reach // step + 1 < points
        if overlaps and all(by > 0 for _, by in terms):
            spans.append(Span(tuple((atom, by // step) for atom, by in terms), axis, step))
        else:
            spans += [Span(((atom, 1),), axis, by) for atom, by in sorted(terms, key=lambda term: -term[1])]
    return (*spans, Span(((lane, 1),), len(place) - 1, lanes))
