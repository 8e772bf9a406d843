"""A layer on its way to instructions: its loops, its operands, and what a tile of each takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.isa import interleaved_rows
from pmlang.backends.genesys.mapping.layout import Layout
from pmlang.ir import Affine, Index, Label, Statement, Tensor, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.expr import Counter
from pmlang.ir.traverse import own_indices, substitute, to_affine
from pmlang.passes.quantize.loops import Trip

# The length of a tile along each loop, in rows for a loop across the lanes. The tile search gives an
# array of lengths for each loop, and so measures many tiles at once.
Tile = Mapping[Index, Any]
Order = tuple[Index, ...]  # of the loops over tiles, outermost first


class Span(NamedTuple):
    """One axis of a tile in a scratchpad. It steps along `axis` of the layout by `step` elements.

    Without an axis it follows its one loop. A transposition has `fill` rows for every `per` points.
    """

    terms: tuple[tuple[Index, int], ...]
    axis: int | None = None
    step: int = 0
    least: int = 1
    per: int = 1
    fill: int = 1

    def length(self, tile: Tile) -> Any:
        length = self.least
        for loop, by in self.terms:
            length = length + by * (tile[loop] - 1)
        return length if self.per == self.fill == 1 else ceil_div(length, self.per) * self.fill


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
        return len(self.spans) == len(self.loops) and all(
            len(span.terms) == span.fill == 1 for span in self.spans
        )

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
    across: tuple[Index, ...]  # the loops that it counts in rows
    transposed: Buffer | None = None  # where the SIMD unit turns it to, if its rows don't run along the lanes
    is_result: bool = False  # it may have taken over the buffer of a load, and with it that layout's axes
    moved: tuple[Tensor, int] | None = None  # a position that the host adds to the address, and its axis

    def steps(self, loops: Iterable[Index]) -> dict[Index, Any]:
        """The bytes from one point of each loop to the next."""
        steps = dict.fromkeys(loops, 0)
        for position, stride in zip(self.place, self.layout.strides):
            for loop, by in (term for term in position.terms if term[0] in steps):
                steps[loop] += by * stride * (self.layout.lanes if loop in self.across else 1)  # type: ignore[index]
        return steps

    def span_strides(self, loops: Iterable[Index]) -> list[Any]:
        """The bytes from one row to the next along each span of its buffer."""
        steps, strides = self.steps(loops), self.layout.strides
        return [
            span.step * strides[span.axis]
            if span.axis is not None and not self.is_result
            else steps[span.terms[0][0]] * span.per / span.fill
            for span in self.buffer.spans
        ]

    @property
    def reach(self) -> tuple[Affine, ...]:
        """The places that its transfers touch, where they run on to the end of a row or of a square."""
        lanes = self.layout.lanes
        whole = {
            loop: affine(Index(loop.number, ceil_div(loop.extent, lanes) * lanes)) for loop in self.across
        }
        return tuple(to_affine(substitute(position, whole)) for position in self.place)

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

    @property
    def reads_sums(self) -> bool:
        return any(isinstance(source, Rows) and source.buffer.memory == "OBUF" for source in self.sources)


@dataclass(eq=False)
class ArrayPart:
    data: Operand
    weight: Packed | Operand
    bias: Packed | None
    sums: Buffer
    input_lane: Index
    order: str = "WBUF"  # in which the weights' bytes arrive
    first_row: int = 0  # of WBUF; the rows before it keep the weights of other layers
    is_resident: bool = False  # whether its weights are one tile that stays there
    is_loaded: bool = False  # whether another layer has put them there

    @property
    def operands(self) -> list[Operand | Packed]:
        return [self.data, self.weight, *([self.bias] if self.bias else [])]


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
    statements: tuple[Statement, ...]  # what it computes, once `renaming` is applied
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
    whole: tuple[Index, ...] = ()  # the loops that no tile may cut
    renaming: Mapping[Tensor, Tensor] = field(default_factory=dict)  # from the equal layer that it follows
    counter: Counter | None = None  # of the loop on each of whose trips it runs
    instance_id: int = 0
    # What the compilation steps decide.
    extents: dict[Index, int] = field(default_factory=dict)
    tile: dict[Index, int] = field(default_factory=dict)
    order: Order = ()
    is_hoisted: bool = False
    rider: Codelet | None = None  # a layer of the SIMD unit that runs in its passes

    @property
    def parts(self) -> list[Codelet]:
        return [self, self.rider] if self.rider else [self]

    @property
    def op_name(self) -> str:
        """The name by which steps written for the Codelets compiler know it."""
        return self.operation

    @property
    def trips(self) -> int:
        return self.counter.extent if self.counter else 1

    def has_weights(self, trip: Trip | None) -> bool:
        """Whether it finds them in WBUF."""
        array = self.array
        return bool(array and (array.is_loaded or (array.is_resident and trip and trip.number)))

    @property
    def lane_loops(self) -> tuple[Index, ...]:
        return (self.lane, self.array.input_lane) if self.array else (self.lane,)

    @property
    def kept(self) -> tuple[Index, ...]:
        """The loops that aren't reduced."""
        return self.loops[: len(self.loops) - len(self.reduced)]

    @property
    def inputs(self) -> list[Operand | Packed]:
        return [*(self.array.operands if self.array else ()), *self.loads]

    @property
    def needs(self) -> list[Tensor]:
        """What must be ready before it starts."""
        return [*(operand.tensor for operand in self.inputs), *(self.result.moved or ())[:1]]

    @property
    def outputs(self) -> list[Operand]:
        return [self.result]

    @property
    def operands(self) -> list[Operand | Packed]:
        return [*self.inputs, self.result]

    def in_rows(self, lanes: int) -> dict[Index, int]:
        """Each loop's steps, of which one across the lanes takes a row."""
        return {
            loop: ceil_div(loop.extent, lanes) if loop in self.lane_loops else loop.extent
            for loop in self.loops
        }

    def regions(self) -> Iterator[Region]:
        """The whole tiles, then each combination of remainders. Each becomes a block."""
        cuts = []
        for loop in self.order:
            trips, rest = divmod(self.extents[loop], length := self.tile[loop])
            cuts.append([Cut(0, trips, length), Cut(trips * length, 1, rest)][: 2 if rest else 1])
        return (dict(zip(self.order, pieces)) for pieces in itertools.product(*cuts))

    def __repr__(self) -> str:
        loops = ", ".join(f"{self.names[loop]}={loop.extent}" for loop in self.loops)
        return f"<Codelet {self.instance_id} {self.operation} '{self.name}': {loops}>"


def spans_of(place: Sequence[Affine], lane: Index, lanes: int) -> tuple[Span, ...]:
    """The least that holds a tile of a load. Loops that slide over one another share a span."""
    spans = []
    for axis, position in enumerate(place):
        terms = [(loop, position.coefficient(loop)) for loop in own_indices(position) if loop is not lane]
        step = math.gcd(*(by for _, by in terms))
        reach, points = sum(by * atom.high for atom, by in terms), math.prod(atom.extent for atom, _ in terms)
        overlaps = len(terms) > 1 and reach // step + 1 < points
        if overlaps and all(by > 0 for _, by in terms):
            spans.append(Span(tuple((atom, by // step) for atom, by in terms), axis, step))
        else:
            spans += [Span(((atom, 1),), axis, by) for atom, by in sorted(terms, key=lambda term: -term[1])]
    return (*spans, Span(((lane, 1),), len(place) - 1, lanes))


def transposed_spans(
    place: Sequence[Affine], lane: Index, lanes: int
) -> tuple[tuple[Span, ...], tuple[Span, ...]]:
    """For a load whose rows don't run along `lane`: its tile as it is loaded, and once it is turned."""
    *others, last = place
    elsewhere = {lane, *own_indices(*others)}
    steps = [loop for loop in own_indices(last) if last.coefficient(loop) == 1 and loop not in elsewhere]
    along = max(steps, key=lambda loop: loop.extent, default=None)
    used = own_indices(*place)
    outer = [Span(((loop, 1),)) for loop in used if loop is not along and loop is not lane]
    squares = [Span(((lane, 1),))] if lane in used else []
    row = Span(((along, 1),) if along else (), len(place) - 1, lanes, per=lanes)
    loaded = (*outer, *(span._replace(fill=lanes) for span in squares), row)
    return loaded, (*outer, *squares, row._replace(fill=lanes))


def rows_of(operand: Operand | Packed, tile: Tile, config: Config) -> Any:
    rows, group = operand.buffer.rows(tile), interleaved_rows(config)
    is_interleaved = operand.buffer.memory == "WBUF" and isinstance(operand, Packed)
    return ceil_div(rows, group) * group if is_interleaved else rows


def bytes_of(operand: Operand | Packed, tile: Tile, config: Config) -> Any:
    row = config.banks(operand.buffer.memory) * operand.bits // 8
    return rows_of(operand, tile, config) * row


def bytes_of_sums(array: ArrayPart, tile: Tile, config: Config) -> Any:
    return array.sums.rows(tile) * (config.lanes * config.accumulator_bits // 8)


def occupancy(codelet: Codelet, tile: Tile, config: Config) -> dict[str, Any]:
    """The rows that a tile takes in each scratchpad."""
    rows: dict[str, Any] = {}
    if array := codelet.array:
        rows = {operand.buffer.memory: rows_of(operand, tile, config) for operand in array.operands}
        rows["WBUF"] = rows["WBUF"] + array.first_row
        rows["OBUF"] = array.sums.rows(tile)
    for buffer in codelet.buffers:
        rows[buffer.memory] = rows.get(buffer.memory, 0) + buffer.rows(tile)
    return rows
