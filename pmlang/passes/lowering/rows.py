"""Adding rows to a table, a whole array of them at a time, and the trees that gather, search and scatter."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.ir.dtypes import INT64, Array, python_dtype, require_64_bits
from pmlang.ir.primitives import SEARCHES, identity
from pmlang.ir.scalars import CODES, NOTHING, Elements, Scalars, Segment, Variable, compact, to_words
from pmlang.reference.scalars import Values

# An array of elements: references to rows and constants, or numbers that are known already.
Operand = Array | Values


def known(value: Any) -> Values:
    """A Python number, which is weak, or NumPy's numbers."""
    if isinstance(value, np.ndarray | np.generic):
        return Values(np.asarray(value))
    require_64_bits(value)
    return Values(np.asarray(value, python_dtype(value)), weak=True)


class RowBuilder:
    def __init__(self) -> None:
        self.count = 0
        self._opcodes: list[tuple[int, int]] = []  # (code, rows)
        self._operands: list[Sequence[Array]] = []
        self._segments: list[Segment] = []
        self._stems: set[tuple[str, str, bool]] = set()
        self._constant_types: list[Array] = []
        self._constant_words: list[Array] = []
        self._constant_count = 0
        self._single_constants: dict[tuple[int, int], int] = {}
        self.references(known(False))

    def references(self, operand: Operand) -> Array:
        if not isinstance(operand, Values):
            return operand
        code, words = operand.type_code, to_words(operand.array)
        if words.size == 1:
            key = code, words.item()
            if key not in self._single_constants:
                self._single_constants[key] = ~self._add_constants(code, words.reshape(1))
            return np.full(words.shape, self._single_constants[key], np.int32)
        distinct, positions = np.unique(words, return_inverse=True)
        return ~(self._add_constants(code, distinct) + positions.reshape(words.shape)).astype(np.int32)

    def _add_constants(self, code: int, words: Array) -> int:
        self._constant_types.append(np.full(len(words), code, np.uint8))
        self._constant_words.append(words)
        self._constant_count += len(words)
        return self._constant_count - len(words)

    def append(self, opcode: str, columns: Sequence[Array], segment: Segment) -> Array:
        """Add the rows that `segment` names. Each column is flat, or has one reference for all rows."""
        start, count = self.count, len(segment)
        if count:
            while (segment.stem, segment.suffix, bool(segment.shape)) in self._stems:
                segment = replace(segment, stem=segment.stem + "_")
            self._stems.add((segment.stem, segment.suffix, bool(segment.shape)))
            self._opcodes.append((CODES[opcode], count))
            self._operands.append(columns)
            self._segments.append(segment)
            self.count += count
        return np.arange(start, self.count, dtype=np.int32)

    def add(
        self, opcode: str, operands: Sequence[Operand], name: Segment, needed: Array | None = None
    ) -> Array:
        """One row for each element of the broadcast operands, or for each that is `needed`.

        `name.shape` is the shape that coordinates refer to, and has as many elements.
        """
        columns = [self.references(operand) for operand in operands]
        shapes = {column.shape for column in columns}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        count = math.prod(shape)
        flat = [
            (part if part.size in (1, count) else np.broadcast_to(part, shape)).reshape(-1)
            for part in columns
        ]
        if needed is None:
            return self.append(
                opcode, flat, name if count == 1 else replace(name, firsts=range(count))
            ).reshape(shape)
        unused = tuple(axis for axis, extent in enumerate(shape) if extent == 1)
        chosen = np.flatnonzero(np.broadcast_to(needed.any(axis=unused, keepdims=True), shape))
        result = np.full(count, NOTHING, np.int32)
        picked = [item if item.size == 1 else item[chosen] for item in flat]
        result[chosen] = self.append(opcode, picked, replace(name, firsts=compact(chosen)))
        return result.reshape(shape)

    def table(self, variables: Mapping[str, Variable], arrays: Mapping[str, Elements]) -> Scalars:
        codes, counts = np.array(self._opcodes, np.int64).reshape(-1, 2).T
        operands = np.full((3, self.count), NOTHING, np.int32)
        start = 0
        for count, columns in zip(counts.tolist(), self._operands):
            for position, column in enumerate(columns):
                operands[position, start : start + count] = column
            start += count
        return Scalars(
            np.repeat(codes.astype(np.uint8), counts),
            operands,
            np.concatenate(self._constant_types),
            np.concatenate(self._constant_words),
            tuple(self._segments),
            variables,
            arrays,
        )


Step = Callable[[str, Sequence[Operand]], Array]


def select(step: Step, candidates: Array, selector: Array) -> Array:
    """Pick along the last axis with a tree of `where`s, one level for each bit of the selector."""
    bit = 1
    candidates = np.repeat(candidates, 2, axis=-1) if candidates.shape[-1] == 1 else candidates
    while (count := candidates.shape[-1]) > 1:
        is_odd = step("and_", [selector, known(bit)])
        pairs = step("where", [is_odd, candidates[..., 1::2], candidates[..., : count - 1 : 2]])
        spare = np.broadcast_to(candidates[..., count - count % 2 :], (*pairs.shape[:-1], count % 2))
        candidates, bit = np.concatenate([pairs, spare], axis=-1), 2 * bit
    return candidates[..., 0]


def search(step: Step, op: str, values: Array, places: Array) -> Array:
    """A tournament between neighbours, which the earlier one wins on a tie or if it is NaN."""
    places = np.broadcast_to(places, values.shape)
    if values.shape[1] == 1:  # it is still read, so that a bad subscript in it fails
        return step("where", [values, places, places])[:, 0]
    while (count := values.shape[1]) > 1:
        left, right, spare = np.s_[:, : count - 1 : 2], np.s_[:, 1::2], np.s_[:, count - count % 2 :]
        ahead = step("ge" if op == "argmax" else "le", [values[left], values[right]])
        stays = step("or_", [ahead, step("isnan", [values[left]])])
        winners = step("where", [stays, places[left], places[right]])
        places = np.concatenate([winners, places[spare]], axis=1)
        best = step(SEARCHES[op], [values[left], values[right]]) if count > 2 else winners
        values = np.concatenate([best, values[spare]], axis=1)
    return places[:, 0]


def accumulate(
    step: Step, op: str, elements: Array, targets: Array, values: Array, hits: Array | None
) -> None:
    """Fold values into the elements at `targets`, which are in order, pair by pair."""
    if hits is not None:
        # The type isn't known, and so neither is its least or greatest value. The element itself will do.
        missed = elements[targets] if op in ("max", "min") else known(identity(op, INT64))
        values = step("where", [hits, values, missed])
    op = "dot" if op == "add" else op  # the addition that keeps float16 wide between steps
    while len(pairs := np.flatnonzero((targets[1:] == targets[:-1]) & (_ranks(targets)[:-1] % 2 == 0))):
        values[pairs] = step(op, [values[pairs], values[pairs + 1]])
        values, targets = np.delete(values, pairs + 1), np.delete(targets, pairs + 1)
    elements[targets] = step(op, [elements[targets], values])


def overwrite(step: Step, elements: Array, targets: Array, values: Array, hits: Array | None) -> None:
    """Send values to the elements at `targets`, which are in order. The last that hits wins."""
    if hits is None:
        elements[targets] = values
        return
    ranks = _ranks(targets)
    order = np.argsort(ranks, kind="stable")
    for turn in np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1):
        elements[targets[turn]] = step("where", [hits[turn], values[turn], elements[targets[turn]]])


def _ranks(ordered: Array) -> Array:
    """How many equal entries come before each."""
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
