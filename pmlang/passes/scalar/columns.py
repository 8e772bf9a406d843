"""What the scalar passes share: following operands through a table, and taking rows out of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pmlang.ir.dtypes import Array
from pmlang.ir.scalar_names import Segment
from pmlang.ir.scalars import CODES, References, Scalars, as_array, compact

GONE = np.iinfo(np.int32).min
_NARROW = 16  # rows a batch, below which a Python loop is quicker than NumPy's calls


class Rewritten(NamedTuple):
    table: Scalars
    kept: Array  # whether each row of the table before is still there
    moved: Array  # the reference that now holds each of those rows' values, or GONE


def is_operation(table: Scalars) -> Array:
    return table.opcodes > CODES["write_as"]


def is_write(table: Scalars) -> Array:
    return (table.opcodes == CODES["write"]) | (table.opcodes == CODES["write_as"])


def value_operands(table: Scalars) -> Array:
    """The operands, less the version that a write replaces, on which its value doesn't depend."""
    operands = table.operands.copy()
    operands[1, is_write(table)] = -1
    return operands


def looked_up(by_row: Array, references: References) -> Array:
    """The entry of each row among some references. Constants stay as they are."""
    found = np.array(as_array(references))
    is_row = found >= 0
    found[is_row] = by_row[found[is_row]]
    return found


def heaviest_paths(table: Scalars, weights: Array) -> Array:
    """For each row, the greatest sum of weights along a chain of operands that ends in it."""
    operands = np.maximum(value_operands(table), -1)
    totals = np.append(weights.astype(np.int32), np.int32(0))  # constants find the last entry
    if len(table.batches) * _NARROW > len(table):
        listed = totals.tolist()
        for row, (a, b, c) in enumerate(zip(*operands.tolist())):
            listed[row] += max(listed[a], listed[b], listed[c])
        return np.array(listed[:-1], np.int32)
    for rows in table.batches:
        totals[rows] += totals.take(operands[:, rows]).max(axis=0)
    return totals[:-1]


def chain_ends(links: Array) -> Array:
    """Where each chain of links ends: at a negative entry, or at one that links to itself."""
    while not np.array_equal(further := looked_up(links, links), links):
        links = further
    return links


def through_writes(table: Scalars) -> Array:
    """For each row, the reference whose value it has. A write that converts nothing has its source's."""
    rows = np.arange(len(table), dtype=np.int32)
    return chain_ends(np.where(table.opcodes == CODES["write"], table.operands[0], rows))


def without_rows(table: Scalars, stand_ins: Array) -> Rewritten:
    """A table of the rows that stand for themselves. The others give a kept row, a constant or GONE."""
    kept = stand_ins == np.arange(len(table))
    if kept.all():
        return Rewritten(table, kept, stand_ins)
    moved = looked_up(np.cumsum(kept, dtype=np.int32) - 1, stand_ins)
    arrays = {name: looked_up(moved, array.references) for name, array in table.arrays.items()}
    smaller = replace(
        table,
        opcodes=table.opcodes[kept],
        operands=np.ascontiguousarray(looked_up(moved, table.operands[:, kept])),
        segments=tuple(_segments(table, kept)),
        variables={
            name: replace(variable, rows=compact(looked_up(moved, variable.rows)))
            for name, variable in table.variables.items()
        },
        arrays={
            name: replace(table.arrays[name], references=compact(references))
            for name, references in arrays.items()
            if GONE not in references
        },
    )
    return Rewritten(smaller, kept, moved)


def _segments(table: Scalars, kept: Array) -> Iterator[Segment]:
    """The names of the rows that are kept, which don't change."""
    start = 0
    for segment in table.segments:
        own, start = kept[start : start + len(segment)], start + len(segment)
        if own.all():
            yield segment
        elif own.any():
            runs, firsts = own.reshape(-1, segment.run), as_array(segment.firsts)
            if (runs == runs[:, :1]).all():
                yield replace(segment, firsts=compact(firsts[runs[:, 0]]))
            else:
                yield replace(
                    segment, firsts=compact((firsts[:, None] + np.arange(segment.run))[runs]), run=1
                )
