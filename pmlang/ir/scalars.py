"""Scalars: a dataflow graph of single operations, held as columns with one row for each.

The names of rows are computed and parsed, never stored one by one.
"""

from __future__ import annotations

import bisect
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from pmlang.errors import UnsupportedError
from pmlang.ir.dtypes import REAL_NAMES, Array, DType, ValueType, convert, dtype_named, is_float, is_half
from pmlang.ir.primitives import PRIMITIVES

_ELEMENT = re.compile(
    r"(.*)\(((?:0|[1-9]\d{0,17})(?:,|(?:, (?:0|[1-9]\d{0,17}))+))\)(\d*)", re.DOTALL | re.ASCII
)
ONE = range(1)


@dataclass(eq=False, slots=True)  # never changed, but a frozen one is slow to make
class Segment:
    """Names consecutive rows `stem(coordinates)suffix`, or one row `stem` if `shape` is empty.

    Rows come in runs of `run`, with consecutive positions in `shape`. `firsts` has each run's first
    position, in increasing order.
    """

    stem: str
    shape: tuple[int, ...] = ()
    firsts: Array | range = ONE
    run: int = 1
    suffix: str = ""

    def __len__(self) -> int:
        return len(self.firsts) * self.run

    def name(self, offset: int) -> str:
        if not self.shape:
            return self.stem
        position, coordinates = int(self.firsts[offset // self.run]) + offset % self.run, []
        for extent in reversed(self.shape):
            position, coordinate = divmod(position, extent)
            coordinates.append(coordinate)
        return f"{self.stem}{tuple(reversed(coordinates))}{self.suffix}"

    def offset(self, coordinates: Sequence[int]) -> int | None:
        position = position_in(self.shape, coordinates)
        if position is None:
            return None
        if isinstance(self.firsts, range):
            group = min((position - self.firsts.start) // self.firsts.step, len(self.firsts) - 1)
        else:
            group = int(np.searchsorted(self.firsts, position, side="right")) - 1
        within = position - int(self.firsts[group]) if group >= 0 else self.run
        return group * self.run + within if within < self.run else None


def element_stem(path: str, name: str) -> str:
    """What stands before the coordinates in the name of an element: its array is its parent."""
    return f"{path}/{name}"


def split_name(name: str) -> tuple[str, tuple[int, ...], str] | None:
    """The stem, coordinates and suffix of an element's name."""
    match = _ELEMENT.fullmatch(name)
    return match and (match[1], tuple(int(number) for number in match[2].rstrip(",").split(",")), match[3])


def array_of(stem: str) -> str | None:
    """The path of the array whose elements have this stem: "layer/t" for "layer/t/t"."""
    for cut in (at for at, letter in enumerate(stem) if letter == "/"):
        if stem[:cut] == stem[cut + 1 :] or stem[:cut].endswith(stem[cut:]):
            return stem[:cut]
    return None


def position_in(shape: Sequence[int], coordinates: Sequence[int]) -> int | None:
    if len(shape) != len(coordinates) or any(at >= extent for at, extent in zip(coordinates, shape)):
        return None
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(coordinates))


class RowNames:
    """Both directions between rows and their names."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._starts = [0, *itertools.accumulate(map(len, segments))]
        self._numbers = {
            (segment.stem, segment.suffix, bool(segment.shape)): k for k, segment in enumerate(segments)
        }

    def __iter__(self) -> Iterator[str]:
        return (segment.name(offset) for segment in self._segments for offset in range(len(segment)))

    def name(self, row: int) -> str:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._segments[number].name(row - self._starts[number])

    def row(self, name: str) -> int | None:
        if (number := self._numbers.get((name, "", False))) is not None:
            return self._starts[number]
        parts = split_name(name)
        if parts is None or (number := self._numbers.get((parts[0], parts[2], True))) is None:
            return None
        offset = self._segments[number].offset(parts[1])
        return None if offset is None else self._starts[number] + offset

    def rows_of(self, stem: str, suffix: str = "") -> range:
        """The rows of the segment with this stem, or the one row with this name."""
        number = self._numbers.get((stem, suffix, True), self._numbers.get((stem, suffix, False)))
        return range(0) if number is None else range(self._starts[number], self._starts[number + 1])


class Opcode(NamedTuple):
    name: str
    arity: int
    op_name: str  # as its node shows it


# `result` is an element that a node kept whole computes.
LEAVES = ("placeholder", "parameter", "input", "state", "output", "temp", "result")

OPCODES = (
    *(Opcode(name, 0, "write" if name == "result" else name) for name in LEAVES),
    Opcode("write", 2, "write"),  # the source, and the version before
    Opcode("write_as", 3, "write"),  # those, and a constant of the variable's declared type
    Opcode("cast", 2, "cast"),  # a value, and a constant of the type wanted
    Opcode("where", 3, "where"),
    Opcode("check", 2, "check"),  # a subscript and an extent; whatever needs it fails if it is out of range
    Opcode("sum", 2, "add"),  # a step of a reduction, which widens its operands
    Opcode("prod", 2, "mul"),
    Opcode("dot", 2, "add"),  # a step of a matrix product, which widens only float16
    Opcode("widened", 1, "widened"),
    Opcode("widened_if_real", 1, "widened_if_real"),
    Opcode("accumulated", 1, "accumulated"),  # a sum or a product of one value, which widens integers
    Opcode("mul_accumulated", 2, "mul"),  # that of a product, in one step
    Opcode("cast_like", 2, "cast_like"),  # a value, and another whose type it takes, if that is a float
    Opcode("promoted", 2, "promoted"),  # a value, in the type in which it would meet another
    Opcode("lowest_of", 2, "lowest_of"),  # minus infinity, as the least value of another's type
    *(Opcode(name, row.arity, name) for name, row in PRIMITIVES.items()),
)
REDUCTION_STEPS = ("sum", "prod", "dot")
# They are made only where a type follows the data, and read nothing but the type of a second operand.
CONVERSIONS = ("widened", "widened_if_real", "accumulated", "cast_like", "promoted", "lowest_of")
CODES = {opcode.name: code for code, opcode in enumerate(OPCODES)}
ARITIES = np.array([opcode.arity for opcode in OPCODES], np.uint8)

# A type's code is its place here. Each has a name, and is weak or not.
TYPES = (
    *((name, True) for name in ("bool", "int64", "uint64", "float64")),
    *((name, False) for name in REAL_NAMES),
)

# A reference is a row number or, if negative, the constant at ~reference. Constant 0 is False,
# which also fills the operands that a row doesn't have.
NOTHING = -1
References = Array | range


@cache
def coded_type(code: int) -> ValueType:
    name, weak = TYPES[code]
    return ValueType(dtype_named(name), weak)


@cache
def type_code(given: ValueType) -> int:
    if (entry := (given.dtype.name, given.weak)) not in TYPES:
        raise UnsupportedError(f"a lowered graph computes with real numbers, not {given.dtype}")
    return TYPES.index(entry)


def as_array(references: References) -> Array:
    if isinstance(references, range):
        return np.arange(references.start, references.stop, references.step, dtype=np.int32)
    return references


def compact(numbers: Array) -> References:
    """A flat array of integers, as a range if it is one."""
    if numbers.size < 2:
        first = numbers.item() if numbers.size else 0
        return range(first, first + numbers.size)
    numbers = numbers.reshape(-1)
    first, step = int(numbers[0]), max(int(numbers[1]) - int(numbers[0]), 1)
    steps = range(first, first + step * len(numbers), step)
    return (
        steps if steps[-1] == numbers[-1] and (np.diff(numbers) == step).all() else numbers.astype(np.int32)
    )


def to_words(values: Array) -> Array:
    """Numbers of any type as 64-bit words: floats as float64, and the rest as integers."""
    return values.astype(np.float64 if is_float(values.dtype) else np.int64, copy=False).view(np.int64)


def from_words(words: Array, dtype: DType) -> Array:
    if is_half(dtype):  # the word of a sum may be too large for it
        return convert(words.view(np.float64), dtype)
    return (words.view(np.float64) if is_float(dtype) else words).astype(dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Variable:
    """A variable of the graph. `rows` are its leaves, and are empty if only whole nodes use it."""

    kind: str
    shape: tuple[int, ...]
    rows: References
    dtype: DType | None = None
    default: Any = None
    fixed: Any = None  # a value that was built in, as a size's is
    is_written: bool = False


@dataclass(frozen=True, eq=False)
class Elements:
    """The value of an array, element by element. For a variable, that is its last version."""

    shape: tuple[int, ...]
    references: References
    has_coordinates: bool = True  # whether "t/t(0, 1)" means an element; a reduction's numbers don't


@dataclass(frozen=True, eq=False)
class Scalars:
    """Rows in order of definition. Types follow the data that is fed, by NumPy's promotion."""

    opcodes: Array  # uint8, positions in OPCODES
    operands: Array  # int32 references, of shape (3, rows)
    constant_types: Array  # uint8, positions in TYPES
    constant_words: Array  # int64
    segments: tuple[Segment, ...]  # they name the rows, in order
    variables: Mapping[str, Variable]
    arrays: Mapping[str, Elements]

    def __len__(self) -> int:
        return len(self.opcodes)

    def __repr__(self) -> str:
        return f"Scalars({len(self)} rows, {self.digest})"

    @property
    def operation_count(self) -> int:
        """The rows that compute something: all but variables and writes."""
        return int(np.count_nonzero(self.opcodes > CODES["write_as"]))

    def constant(self, reference: int) -> Any:
        """A Python number if it is weak, else a NumPy scalar."""
        dtype, weak = coded_type(self.constant_types[~reference])
        value = from_words(self.constant_words[~reference:][:1], dtype)[0]
        return value.item() if weak else value

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for column in (self.opcodes, self.operands, self.constant_types, self.constant_words):
            digest.update(np.ascontiguousarray(column).data)
        for segment in self.segments:
            digest.update(repr((segment.stem, segment.shape, segment.suffix, segment.run)).encode())
            digest.update(as_array(segment.firsts).data)
        return digest.hexdigest()

    @cached_property
    def batches(self) -> list[slice | Array]:
        """Groups of rows, such that each row's operands are all in earlier groups."""
        latest = self.operands.max(axis=0, initial=NOTHING)
        groups: list[slice | Array] = []
        done = start = 0
        for segment in self.segments:
            stop = start + len(segment)
            if segment.run > 1 and len(segment.firsts) > 1:
                # Many trees of one shape: take the same nodes of all of them together.
                roots = np.arange(start, stop, segment.run, dtype=np.int32)[:, None]
                block = latest[start:stop].reshape(-1, segment.run)
                if not ((block >= start) & (block < roots)).any():
                    groups += _independent_runs(latest[done:start], done)
                    for columns in _independent_runs((block - roots).max(axis=0), 0):
                        groups.append(
                            (roots + np.arange(columns.start, columns.stop, dtype=np.int32)).reshape(-1)
                        )
                    done = stop
            start = stop
        return groups + list(_independent_runs(latest[done:], done))


def _independent_runs(latest_operand: Array, first: int) -> Iterator[slice]:
    """Cut consecutive rows, numbered from `first`, wherever one reads a row of the run that it would join."""
    reach = np.maximum.accumulate(latest_operand)
    start = first
    while start < first + len(reach):
        stop = first + int(reach.searchsorted(reach.dtype.type(start)))
        yield slice(start, stop)
        start = stop
