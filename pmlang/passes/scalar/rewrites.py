"""Rewrites of a table that change no value and no type, whatever is fed."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pmlang.ir.dtypes import Array
from pmlang.ir.scalars import CODES, LEAVES, REDUCTION_STEPS, Scalars
from pmlang.passes.scalar.columns import (
    GONE,
    Rewritten,
    heaviest_paths,
    is_operation,
    looked_up,
    through_writes,
    value_operands,
    without_rows,
)
from pmlang.reference.scalars import ScalarRun

# Not min and max, whose operands' order decides the sign of a zero.
_COMMUTATIVE = [CODES[name] for name in ("add", "mul", *REDUCTION_STEPS, "and_", "or_", "xor", "eq", "ne")]


def fold_constants(table: Scalars) -> Rewritten:
    """Operations that no feed reaches become constants. A check that would fail stays."""
    rows = np.arange(len(table), dtype=np.int32)
    is_fed = (table.opcodes <= CODES["state"]) | (table.opcodes == CODES["result"])
    is_known = heaviest_paths(table, is_fed) == 0
    if not (is_known & is_operation(table)).any():
        return without_rows(table, rows)
    bare = replace(table, operands=value_operands(table), variables={}, arrays={})
    known = without_rows(bare, np.where(is_known, rows, GONE))
    run = ScalarRun(known.table)
    run.advance(len(known.table))
    # A failed check is left, with all that follows it, to fail if its value is ever needed.
    checks = known.moved[is_known & (table.opcodes == CODES["check"])]
    failing = np.zeros(len(known.table), bool)
    if run.cause(checks) is not None:
        failing[[row for row in checks.tolist() if run.cause(np.array([row])) is not None]] = True
    folded = np.flatnonzero(is_operation(known.table) & (heaviest_paths(known.table, failing) == 0))
    distinct, positions = np.unique(np.stack(run.stored(folded)), axis=1, return_inverse=True)
    rows[np.flatnonzero(is_known)[folded]] = ~(len(table.constant_types) + positions.reshape(-1))
    types = np.append(table.constant_types, distinct[0].astype(np.uint8))
    words = np.append(table.constant_words, distinct[1])
    return without_rows(replace(table, constant_types=types, constant_words=words), rows)


def first_equal(columns: Array) -> Array:
    """For each column, the position of the first that equals it."""
    order = np.lexsort(columns)
    ordered = columns[:, order]
    is_new = np.append(True, (ordered[:, 1:] != ordered[:, :-1]).any(axis=0))
    firsts = np.empty_like(order)
    firsts[order] = order[is_new][np.cumsum(is_new) - 1]
    return firsts


def share_subexpressions(table: Scalars) -> Rewritten:
    """Of the operations with one opcode and equal operands, the first stands for all."""
    constants = ~first_equal(np.stack([table.constant_types, table.constant_words]))
    # Constants go last and backwards, where their negative references find them.
    same = np.append(np.arange(len(table)), constants[::-1]).astype(np.int32)
    operands = looked_up(through_writes(table), table.operands)
    commutes = np.isin(table.opcodes, _COMMUTATIVE)
    # Equal operations are equally deep, and their operands are less so.
    levels = heaviest_paths(table, is_operation(table))
    candidates = np.flatnonzero(is_operation(table))
    candidates = candidates[np.bincount(levels[candidates])[levels[candidates]] > 1]
    candidates = candidates[np.argsort(levels[candidates], kind="stable")]
    for rows in (
        np.split(candidates, np.flatnonzero(np.diff(levels[candidates])) + 1) if len(candidates) else ()
    ):
        a, b, c = same[operands[:, rows]].astype(np.int64)
        swapped = commutes[rows] & (a > b)
        pair = (np.where(swapped, b, a) << 32) + np.where(swapped, a, b)
        same[rows] = rows[first_equal(np.stack([pair, (c << 8) + table.opcodes[rows]]))]
    return without_rows(table, same[: len(table)])


def remove_dead(table: Scalars, needed: Array) -> Rewritten:
    """Keep the variables' elements, the references `needed`, and whatever those read."""
    reads = np.concatenate([table.operands.reshape(-1), needed, np.flatnonzero(table.opcodes < len(LEAVES))])
    uses = np.bincount(reads[reads >= 0], minlength=len(table))
    dead = np.flatnonzero(uses == 0)
    while len(dead):
        operands = table.operands[:, dead]
        read, counts = np.unique(operands[operands >= 0], return_counts=True)
        uses[read] -= counts
        dead = read[uses[read] == 0]
    return without_rows(table, np.where(uses > 0, np.arange(len(table), dtype=np.int32), GONE))


def bypass_writes(table: Scalars) -> Rewritten:
    """Pure dataflow: a write that converts becomes a cast, and the readers of any other read its source."""
    converts = table.opcodes == CODES["write_as"]
    operands = table.operands.copy()
    operands[1:, converts] = operands[2, converts], np.full(converts.sum(), -1)
    opcodes = np.where(converts, CODES["cast"], table.opcodes).astype(np.uint8)
    return without_rows(replace(table, opcodes=opcodes, operands=operands), through_writes(table))


def fuse_single_products(table: Scalars) -> Rewritten:
    """A sum of one product becomes one operation."""
    sums = np.flatnonzero((table.opcodes == CODES["accumulated"]) & (table.operands[0] >= 0))
    sums = sums[table.opcodes[table.operands[0, sums]] == CODES["mul"]]
    opcodes, operands = table.opcodes.copy(), table.operands.copy()
    opcodes[sums], operands[:, sums] = CODES["mul_accumulated"], table.operands[:, table.operands[0, sums]]
    return without_rows(
        replace(table, opcodes=opcodes, operands=operands), np.arange(len(table), dtype=np.int32)
    )
