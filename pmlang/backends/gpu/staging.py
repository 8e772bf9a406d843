"""Bringing a tile of one operand of a contraction into workgroup memory, by way of registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.emitter import Emitter, Point, is_aligned
from pmlang.backends.gpu.shader import Value, type_name
from pmlang.backends.kernel.form import stride
from pmlang.ir import Affine, Expr, Index, Tensor, affine
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import FALSE
from pmlang.ir.dtypes import BOOL
from pmlang.ir.traverse import loads

_PADDING = 4  # between rows that are written a column at a time, so that they start in different banks


class Access(NamedTuple):
    """How threads read an operand so that neighbours read neighbouring addresses."""

    along_terms: bool
    width: int


def access(operand: Expr, side: Sequence[Index], over: Sequence[Index]) -> Access:
    load = max(loads(operand), key=lambda each: (points(each.indices), each.tensor.size), default=None)
    if load is None:
        return Access(False, 1)
    for along_terms, indices in ((False, side), (True, over)):
        last = indices[-1]
        may_overrun = len(indices) == 1 and not along_terms and not operand.can_fail
        is_whole = last.extent % 4 == 0 or may_overrun
        rest = load.subscripts[0] - affine(last)
        if stride(load, last) == 1 and is_whole and is_aligned(rest) and rest.offset % 4 == 0:
            return Access(along_terms, 4)
    steps = [abs(stride(load, each[-1]) or load.tensor.size) for each in (side, over)]
    return Access(steps[1] < steps[0] and steps[0] > 2 and (over[-1].extent >= 8 or steps[0] > 8), 1)


def tile_bytes(operand: Expr, length: int, depth: int) -> int:
    """The most workgroup memory that one tile takes."""
    return (length + _PADDING) * depth * max(operand.dtype.itemsize, 4)


class Side(NamedTuple):
    """The rows or the columns of a workgroup's tile."""

    indices: tuple[Index, ...]
    length: int
    per_thread: int
    tile: Affine  # its number along this side


class _Piece(NamedTuple):
    """What a thread brings in with one load."""

    term: Affine
    place: Affine  # along the side


class StagedOperand:
    """Holds operand[term, place] for `depth` terms, once or twice over."""

    def __init__(
        self,
        emitter: Emitter,
        operand: Expr,
        side: Side,
        over: Sequence[Index],
        depth: int,
        copies: int,
        thread: Affine,
    ) -> None:
        self._emitter, self._operand, self._side = emitter, operand, side
        self._over, self._depth = over, depth
        self._access = access(operand, side.indices, over)
        self._register = emitter.capabilities.register(operand.dtype)
        self._is_vector = _holds_vectors(emitter.capabilities, self._register, side, self._access)
        self.row = side.length + _PADDING * self._access.along_terms
        self.tensor = Tensor(f"tile{len(emitter.readers)}", (copies * depth * self.row,), operand.dtype)
        self._element = "u32" if operand.dtype == BOOL else type_name(self._register)
        kind, count = (f"vec4<{self._element}>", 4) if self._is_vector else (self._element, 1)
        emitter.workgroup_memory[self.tensor.name] = f"array<{kind}, {self.tensor.size // count}>"
        emitter.readers[self.tensor] = self.read
        self._pieces = self._deal(thread)
        # Only the loads are fetched ahead: arithmetic on them would wait for them to arrive.
        streamed = [each for each in loads(operand) if not each.indices.isdisjoint(over)]
        ahead = [each for each in streamed if each.indices <= operand.indices]
        self._leaves: Sequence[Expr] = [operand] if operand.can_fail else ahead

    def _deal(self, thread: Affine) -> list[_Piece]:
        (along_terms, width), threads = self._access, thread.high + 1
        minor, major = (self._depth, self._side.length) if along_terms else (self._side.length, self._depth)
        lanes = min(minor // width, threads, 16 // width if along_terms else threads)
        lanes = max(lanes, min(threads // major, minor // width))
        rows = min(threads // lanes, major)
        pairs = [
            ((thread % lanes + first) * width, thread // lanes % rows + row)
            for row in range(0, major, rows)
            for first in range(0, minor // width, lanes)
        ]
        return [_Piece(a, b) if along_terms else _Piece(b, a) for a, b in pairs]

    def _points(self, batch: Point, tile: Affine) -> list[Point]:
        """Past an edge, a thread loads the last elements again, and nothing comes of them."""
        emitter, side, (along_terms, width) = self._emitter, self._side, self._access
        term_unit, place_unit = (width, 1) if along_terms else (1, width)
        found: list[Point] = []
        for piece in self._pieces:
            term = self._bounded(tile * self._depth + piece.term, points(self._over), term_unit)
            place = self._bounded(side.tile * side.length + piece.place, points(side.indices), place_unit)
            for at in range(width):
                own = emitter.point(side.indices, place + at * (not along_terms))
                found.append({**batch, **own, **emitter.point(self._over, term + at * along_terms)})
        return found

    def _bounded(self, position: Affine, extent: int, unit: int) -> Affine:
        return self._emitter.bounded(position // unit, ceil_div(extent, unit)) * unit

    def fetch(self, batch: Point, tile: Affine) -> list[Value]:
        value, wide = self._emitter.value, self._emitter.math.wide
        return [wide(value(leaf, point)) for point in self._points(batch, tile) for leaf in self._leaves]

    def commit(
        self, batch: Point, tile: Affine, copy: Affine, fetched: Sequence[Value], filler: Value | None = None
    ) -> list[Value]:
        """Finish the operand from what `fetch` gave for this tile, and write it. Returns what it wrote.

        A `filler` takes the place of the terms past the last.
        """
        emitter, (along_terms, width), name = self._emitter, self._access, self.tensor.name
        remaining, values = iter(fetched), []
        for point in self._points(batch, tile):
            for leaf in self._leaves:
                emitter.give(leaf, point, next(remaining))
            # `fetch` has reported its faults.
            values.append(emitter.math.wide(emitter.value(self._operand, point, guard=FALSE)))
        for at, value in enumerate(values):
            term = tile * self._depth + self._pieces[at // width].term
            if filler is not None and (inside := emitter.below(term, points(self._over))) is not None:
                values[at] = emitter.math.select(inside, value, filler)
        texts = [f"u32({each})" if each.register == "bool" else each.text for each in values]
        for number, piece in enumerate(self._pieces):
            first = (copy * self._depth + piece.term) * self.row + piece.place
            own = texts[number * width : (number + 1) * width]
            if self._is_vector and width == 4 and not along_terms:
                emitter.shader.line(
                    f"{name}[{emitter.word(first // 4)}] = vec4<{self._element}>({', '.join(own)});"
                )
                continue
            for at, text in enumerate(own):
                position = first + at * (self.row if along_terms else 1)
                parts = [position // 4, position % 4] if self._is_vector else [position]
                emitter.shader.line(
                    name + "".join(f"[{emitter.word(each)}]" for each in parts) + f" = {text};"
                )
        return values

    def read(self, position: Affine) -> Value:
        emitter, shader = self._emitter, self._emitter.shader
        word = emitter.word(position // 4 if self._is_vector else position)
        value = shader.let(f"{self.tensor.name}[{word}]", self._register, [], shader.level)
        if self._is_vector:
            value = value._replace(text=f"{value}.{'xyzw'[position.offset % 4]}")
        return shader.let(f"{value} != 0u", "bool", [value]) if self._register == "bool" else value


def _holds_vectors(capabilities: Capabilities, register: str, side: Side, how: Access) -> bool:
    if side.per_thread % 4 or register == "pair":
        return False
    return capabilities.writes_components or how == Access(False, 4)
