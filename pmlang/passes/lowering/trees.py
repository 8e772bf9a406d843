"""Networks of two-operand rows that stand for a gather, a search or a scatter.

Each takes references, and a `step` that adds one row for each element of its operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from pmlang.ir.dtypes import INT64, Array
from pmlang.ir.primitives import SEARCHES, identity
from pmlang.passes.lowering.rows import Operand, known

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
