"""Sums of products, computed by matrix multiplication without forming the products."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from pmlang.ir import Apply, Expr, Reduce
from pmlang.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, kind_of

# BLAS adds float32 terms one after another, which past this many can be off by 1e-4.
_LONGEST_SUM = 8192


class OrderMattersError(Exception):
    """Factors that must be multiplied in the written order."""


def factors(reduction: Reduce) -> list[Expr]:
    """The factors of a sum's body, split until none is a product of operands with different indices."""
    if reduction.op != "add" or not (isinstance(reduction.body, Apply) and reduction.body.op == "mul"):
        return [reduction.body]
    found, pending = [], list(reversed(reduction.body.operands))
    while pending:
        factor = pending.pop()
        if _is_outer_product(factor):
            pending += reversed(factor.operands)
        else:
            found.append(factor)
    return found


def _is_outer_product(expr: Expr) -> bool:
    match expr:
        case Apply("mul", (a, b)) if a is not b:
            widest = [operand for operand in (a, b) if operand.indices == expr.indices]
            return not widest or (len(widest) == 1 and _is_outer_product(widest[0]))
    return False


def contract(operands: Sequence[Array], summed: Sequence[int]) -> Array:
    """The sum over some axes of the product of arrays that broadcast. Summed axes keep length 1."""
    pending = list(operands)
    if len(pending) > 2 and kind_of(pending[0].dtype) in "fc" and not _commute(pending):
        raise OrderMattersError
    while len(pending) > 1:
        pairs = [(a, b) for b in range(len(pending)) for a in range(b)]
        first, second = min(pairs, key=lambda pair: _size_of_result(pending, pair, summed))
        axes = _finished_axes(pending, (first, second), summed)
        right = pending.pop(second)
        pending[first] = _contract_pair(pending[first], right, axes)
    return pending[0]


def _commute(operands: Sequence[Array]) -> bool:
    """Whether every product of some of the operands is a normal number or an exact zero."""
    least = greatest = 1.0
    for operand in operands:
        sizes = np.abs(operand[tuple(slice(None if step else 1) for step in operand.strides)])
        least *= float(sizes.min(where=sizes > 0, initial=1))
        greatest *= float(sizes.max(initial=1))
    limits = ml_dtypes.finfo(operands[0].dtype)
    return least >= float(limits.tiny) and greatest <= float(limits.max)


def _finished_axes(operands: Sequence[Array], pair: tuple[int, int], summed: Sequence[int]) -> list[int]:
    others = [operand for position, operand in enumerate(operands) if position not in pair]
    return [axis for axis in summed if all(other.shape[axis] == 1 for other in others)]


def _size_of_result(operands: Sequence[Array], pair: tuple[int, int], summed: Sequence[int]) -> int:
    finished = _finished_axes(operands, pair, summed)
    shape = np.broadcast_shapes(*(operands[position].shape for position in pair))
    return math.prod(extent for axis, extent in enumerate(shape) if axis not in finished)


def _contract_pair(a: Array, b: Array, summed: Sequence[int]) -> Array:
    shape = np.broadcast_shapes(a.shape, b.shape)
    inner = [axis for axis in summed if shape[axis] > 1]
    if not inner:
        return a * b
    kept = [axis for axis, extent in enumerate(shape) if extent > 1 and axis not in inner]
    batch = [axis for axis in kept if a.shape[axis] == b.shape[axis]]
    rows = [axis for axis in kept if b.shape[axis] == 1]
    columns = [axis for axis in kept if a.shape[axis] == 1]

    def as_matrices(operand: Array, *groups: list[int]) -> Array:
        order = [axis for group in groups for axis in group]
        full = np.broadcast_to(operand, [extent if axis in order else 1 for axis, extent in enumerate(shape)])
        sizes = [math.prod(shape[axis] for axis in group) for group in groups]
        return np.moveaxis(full, order, range(len(order))).reshape(sizes)

    product = _matmul(as_matrices(a, batch, rows, inner), as_matrices(b, batch, inner, columns))
    order = batch + rows + columns
    unfolded = product.reshape([shape[axis] for axis in order] + [1] * (len(shape) - len(order)))
    return np.moveaxis(unfolded, range(len(order)), order)


def _matmul(a: Array, b: Array) -> Array:
    if a.dtype.kind in "iu" and min(a.shape[1], b.shape[2]) > 8:
        # BLAS has no integers, but float64 is exact while every partial sum stays below 2**53.
        largest = math.prod(max(-int(operand.min()), int(operand.max())) for operand in (a, b))
        if largest * a.shape[2] < 2**53:
            return np.matmul(a.astype(FLOAT64), b.astype(FLOAT64)).astype(INT64).astype(a.dtype)
    if a.dtype == FLOAT32 and a.shape[2] > _LONGEST_SUM:
        runs = (slice(start, start + _LONGEST_SUM) for start in range(0, a.shape[2], _LONGEST_SUM))
        return sum((np.matmul(a[:, :, run], b[:, run]) for run in runs), FLOAT64.type(0)).astype(FLOAT32)
    return np.matmul(a, b)
