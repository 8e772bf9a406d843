"""Evaluating expressions over a block of loop indices at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pmlang.ir import Affine, Apply, Checked, Const, Counter, Expr, Index, Load, Quotient, Remainder, ravel
from pmlang.ir.build import TRUE
from pmlang.ir.checks import reached_checks
from pmlang.ir.dtypes import INT64, Array, convert
from pmlang.ir.primitives import PRIMITIVES
from pmlang.ir.program import counters_in

# The array of each Tensor, and the number of each Counter.
Scope = Mapping[Any, Any]


class Block:
    """A range for each index of a statement.

    A value is an array with one axis per index, of length 1 where it doesn't depend on that index.
    Both branches of a `where` are computed, so a load that is not chosen may give any number.
    In a Loop, `tensors` also has the number that each counter stands at.
    """

    def __init__(self, ranges: Sequence[range], tensors: Scope) -> None:
        self.ranges = ranges
        self.shape = tuple(map(len, ranges))
        self._tensors = tensors
        self._values: dict[Expr, Array] = {}

    def value(self, expr: Expr) -> Array:
        """With each checked subscript clamped."""
        if expr not in self._values:
            self._values[expr] = np.asarray(self._compute(expr))
        return self._values[expr]

    def checked_value(self, expr: Expr, guard: Expr = TRUE) -> Array:
        """Raises if a subscript is out of range at a point where the guard holds and `expr` needs it."""
        checks = reached_checks(expr, guard) if expr.can_fail else {}
        for check in sorted(checks, key=lambda term: term.depth):  # an inner fault can cause an outer one
            position = self.value(check.value)
            outside = (position < 0) | (position >= check.extent)
            if outside.any() and (reached := outside & self.value(checks[check])).any():
                raise check.error(int(np.broadcast_to(position, reached.shape)[reached][0]))
        return self.value(expr)

    def _number(self, value: object, dtype: np.dtype) -> Array:
        return np.array(value, dtype, ndmin=len(self.ranges))

    def _compute(self, expr: Expr) -> Array:
        match expr:
            case Load():
                return self._load(expr)
            case Apply(op, operands, dtype):
                values = list(map(self.value, operands))
                if op == "cast":
                    return convert(values[0], dtype)
                return np.where(*values) if op == "where" else PRIMITIVES[op].compute(*values)
            case Const(value, dtype):
                return self._number(value, dtype)
            case Counter():
                return self._number(self._tensors[expr], INT64)
            case Index(number):
                steps = self.ranges[number]
                shape = [-1 if axis == number else 1 for axis in range(len(self.ranges))]
                return np.arange(steps.start, steps.stop, dtype=INT64).reshape(shape)
            case Affine(terms, offset):
                return sum((self.value(atom) * by for atom, by in terms), self._number(offset, INT64))
            case Quotient(dividend, divisor):
                return self.value(dividend) // divisor
            case Remainder(dividend, divisor):
                return self.value(dividend) % divisor
        assert isinstance(expr, Checked), expr
        return np.clip(self.value(expr.value).astype(INT64, copy=False), 0, expr.high)

    def _load(self, load: Load) -> Array:
        array = self._tensors[load.tensor]
        if array.size <= 1:
            return self._number(array.item() if array.size else 0, array.dtype)
        if (view := self._direct_view(array, load.subscripts)) is not None:
            return view
        position = ravel(load.subscripts, array.shape)
        flat = array.reshape(-1)
        if position.is_linear and not counters_in(position):
            # A margin on each side lets a padded read be a view as well.
            before, after = max(-position.low, 0), max(position.high + 1 - flat.size, 0)
            if before + after <= flat.size:
                padded = np.pad(flat, (before, after)) if before + after else flat
                view = self._direct_view(padded, [position + before])
                assert view is not None
                return view
        return flat.take(self.value(position), mode="clip")

    def _direct_view(self, array: Array, subscripts: Sequence[Affine]) -> Array | None:
        """The load as a strided view, if its subscripts are linear and stay in the array."""
        shape, strides, corner = [1] * len(self.ranges), [0] * len(self.ranges), []
        for subscript, extent, stride in zip(subscripts, array.shape, array.strides):
            first, below, above = subscript.offset, 0, 0
            for index, by in subscript.terms:
                if not isinstance(index, Index):
                    return None
                if isinstance(index, Counter):
                    first += by * self._tensors[index]
                    continue
                shape[index.number] = self.shape[index.number]
                reach = by * max(self.shape[index.number] - 1, 0)
                below, above = below + min(reach, 0), above + max(reach, 0)
                strides[index.number] += by * stride
                first += by * self.ranges[index.number].start
            if first + below < 0 or first + above >= extent:
                return None
            corner.append(slice(first, None))
        if not any(strides):
            return array[tuple(slice(at.start, at.start + 1) for at in corner)].reshape([1] * len(shape))
        return as_strided(array[tuple(corner)], shape, strides, writeable=False)
