"""Finding the maxima that only keep exponentials in range, as in a softmax or a log-sum-exp.

A loss would be the same with any other value in their place, so their gradient is zero, and working it out
would take a search and two more passes over the terms. The proof follows what adding d to the maximum does
to each later value, until nothing is left that changes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pmlang.ir.affine import Affine, affine
from pmlang.ir.dtypes import kind_of
from pmlang.ir.expr import Apply, Const, Expr, Load, Reduce, Tensor
from pmlang.ir.program import Statement, Step
from pmlang.ir.traverse import postorder, substitute, to_affine

_SIGNS = {"add": 1, "sub": -1, "mul": 1, "truediv": -1}  # of the second operand


class _Change(NamedTuple):
    """A value gains rate * d[at], or if it `scales` is multiplied by the exponential of that."""

    scales: bool
    rate: int
    at: tuple[Affine, ...]


class _UnknownChangeError(Exception):
    pass


def stabilisers(steps: Sequence[Step], loss: Tensor, stopped: Collection[Tensor]) -> set[Tensor]:
    """The maxima and minima on whose values the loss doesn't depend."""
    last_use = {tensor: place for place, step in enumerate(steps) for tensor in step.reads}

    def cancels(peak: Statement, place: int) -> bool:
        changes = {peak.out: (peak, _Change(False, 1, tuple(map(affine, peak.axes))))}
        end = last_use.get(peak.out, place)
        while (place := place + 1) <= end:
            if changes.keys().isdisjoint((step := steps[place]).reads):
                continue
            if not isinstance(step, Statement) or step.write or step.out in stopped:
                return False
            try:
                change = _change_of(step.body, changes)
            except _UnknownChangeError:
                return False
            if change:
                changes[step.out], end = (step, change), max(end, last_use.get(step.out, place))
        return loss not in changes

    return {
        step.out
        for place, step in enumerate(steps)
        if isinstance(step, Statement) and isinstance(step.body, Reduce) and step.body.op in ("max", "min")
        if not step.write and cancels(step, place)
    }


def _change_of(root: Expr, changes: Mapping[Tensor, tuple[Statement, _Change]]) -> _Change | None:
    found: dict[Expr, _Change | None] = {}
    for expr in postorder(root):
        operands = [found[operand] for operand in expr.operands]
        if any(operands):
            found[expr] = _passed_on(expr, operands)
        elif isinstance(expr, Load) and expr.tensor in changes:
            producer, change = changes[expr.tensor]
            point = dict(zip(producer.axes, expr.subscripts))
            found[expr] = change._replace(at=tuple(to_affine(substitute(at, point)) for at in change.at))
        else:
            found[expr] = None
    return found[root]


def _passed_on(expr: Expr, operands: Sequence[_Change | None]) -> _Change | None:
    """The change in an operation, of whose operands some change."""
    change, *others = filter(None, operands)
    if any((other.scales, other.at) != (change.scales, change.at) for other in others):
        raise _UnknownChangeError
    rates = [operand.rate if operand else 0 for operand in operands]
    match expr, change.scales:
        case (Apply("add" | "sub" as op), False) | (Apply("mul" | "truediv" as op), True):
            rate = rates[0] + _SIGNS[op] * rates[1]
            return change._replace(rate=rate) if rate else None
        case Apply("add" | "sub"), True if rates[0] == rates[1]:
            return change
        case (Apply("exp"), False) | (Apply("log"), True):
            return change._replace(scales=not change.scales)
        case Apply("neg"), _:
            return change if change.scales else change._replace(rate=-change.rate)
        case Apply("cast"), _ if kind_of(expr.dtype) in "fO":
            return change
        case Apply("where", (_, *branches)), _ if not rates[0]:
            unmoved = [0] if change.scales else [math.inf, -math.inf]
            if all(
                rate == change.rate or (isinstance(branch, Const) and branch.value in unmoved)
                for rate, branch in zip(rates[1:], branches)
            ):
                return change
        case (Reduce("add"), True) | (Reduce("max" | "min"), _):
            if all(at.indices.isdisjoint(expr.over) for at in change.at):
                return change
    raise _UnknownChangeError
