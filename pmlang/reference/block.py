"""Evaluating expressions: over a block of indices, at one point, and within the bounds that a guard gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Counter,
    Expr,
    Index,
    Load,
    Quotient,
    Remainder,
    Statement,
    affine,
    build,
    ravel,
)
from pmlang.ir.affine import points
from pmlang.ir.build import TRUE
from pmlang.ir.checks import reached_checks
from pmlang.ir.dtypes import INT64, Array, convert
from pmlang.ir.guards import conjuncts, facts, first_of_lazy_and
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


Function = Callable[[Scope], Any]

# A shared part is computed at each of its uses, so an expression with more uses than this goes to a Block.
_MAX_PARTS = 400


class _UnsuitedError(Exception):
    """An expression that is too large, or that has an index or a reduction."""


def element_function(statement: Statement) -> Callable[[Scope, Array], None] | None:
    """What stores a statement's one value in an array, unless it has other points."""
    write, closures = statement.write, _Closures()
    if statement.points != 1 or not statement.out.size:
        return None
    try:
        value = closures.value(statement.body)
        guard = closures.value(write.guard) if write else None
        subscripts = [closures.position(at) for at in write.subscripts] if write else []
    except _UnsuitedError:
        return None
    fold = PRIMITIVES[write.combine].compute if write and write.combine else None

    def store(scope: Scope, array: Array) -> None:
        if guard is None or guard(scope):
            place = tuple([subscript(scope) for subscript in subscripts])
            array[place] = fold(array[place], value(scope)) if fold else value(scope)

    return store


class _Closures:
    def __init__(self) -> None:
        self._parts = 0

    def value(self, expr: Expr) -> Function:
        """A function that gives a NumPy scalar of the expression's type."""
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise _UnsuitedError
        match expr:
            case Const(value, dtype):
                number = dtype.type(value)
                return lambda scope: number
            case Load(tensor, subscripts) if tensor.size:
                positions = list(map(self.position, subscripts))
                return lambda scope: scope[tensor][tuple([position(scope) for position in positions])]
            case Affine():
                position = self.position(expr)
                return lambda scope: INT64.type(position(scope))
            case Apply(op, operands, dtype):
                functions: list[Function] = [*map(self.value, operands), _absent, _absent]
                a, b, c = functions[:3]
                if op == "where":
                    return lambda scope: b(scope) if a(scope) else c(scope)
                if op == "cast":
                    return lambda scope: convert(np.asarray(a(scope)), dtype)[()]
                compute = PRIMITIVES[op].compute
                if b is _absent:
                    return lambda scope: compute(a(scope))
                return lambda scope: compute(a(scope), b(scope))
        raise _UnsuitedError

    def position(self, expr: Expr) -> Function:
        """A function that gives index arithmetic as Python's integer."""
        match expr:
            case Affine(((Counter() as counter, 1),), offset):
                return lambda scope: scope[counter] + offset
            case Affine(terms, offset):
                parts = [(self.position(atom), by) for atom, by in terms]
                return lambda scope: sum([part(scope) * by for part, by in parts], offset)
            case Counter():
                return lambda scope: scope[expr]
            case Quotient(dividend, divisor):
                whole = self.position(dividend)
                return lambda scope: whole(scope) // divisor
            case Remainder(dividend, divisor):
                whole = self.position(dividend)
                return lambda scope: whole(scope) % divisor
            case Checked(value, extent):
                unchecked = self.value(value)

                def checked(scope: Scope) -> int:
                    if not 0 <= (position := int(unchecked(scope))) < extent:
                        raise expr.error(position)
                    return position

                return checked
        raise _UnsuitedError


def _absent(scope: Scope) -> None:
    """Stands for an operand that a primitive doesn't have."""


# Rows whose bounds differ share a block of this many points, which is about what a NumPy call costs.
_RAGGED_BLOCK = 1 << 13


class _Bound(NamedTuple):
    """index * by + rest >= 0, where `rest` has no later index."""

    by: int
    rest: Affine


class Bounds:
    """A guard, sorted into conditions on the whole statement, bounds on its indices, and what remains."""

    def __init__(self, statement: Statement, guard: Expr) -> None:
        self._loops, indices = statement.loops, frozenset(statement.loops)
        self._conditions: list[Expr] = []
        self._bounds: list[list[_Bound]] = [[] for _ in statement.loops]
        self._ragged: set[Index] = set()  # the indices that another's bounds depend on
        remaining = []
        for test in conjuncts(guard):
            if indices.isdisjoint(test.indices):
                self._conditions.append(test)
                continue
            if (lazy := first_of_lazy_and(test)) is not None:
                for margin in facts([(lazy, True)]):
                    self._add(margin, indices)
            is_order = getattr(test, "op", "") in ("lt", "le", "gt", "ge", "eq")
            margins = facts([(test, True)]) if is_order else []
            is_kept = [not self._add(margin, indices) for margin in margins]
            if not margins or any(is_kept):
                remaining.append(test)
        self.remaining = build.all_of(remaining)

    def _add(self, margin: Affine, indices: frozenset[Index]) -> bool:
        """Note the bound that a margin gives. Returns whether the ranges then make it true everywhere."""
        if not (used := margin.indices & indices):
            return False
        last = max(used, key=lambda index: index.number)
        rest = margin - affine(last) * margin.coefficient(last)
        if last in rest.indices:
            return False
        self._bounds[last.number].append(_Bound(margin.coefficient(last), rest))
        self._ragged |= used - {last}
        return len(used) == 1

    def boxes(self, scope: Scope) -> Iterator[Sequence[range]]:
        """Boxes that hold every point where the guard holds, in row-major order."""
        if not points(self._loops):
            return
        if self._conditions and not all(map(Block((), scope).checked_value, self._conditions)):
            return
        pending = [[range(index.extent) for index in self._loops]]
        while pending:
            ranges = pending.pop()
            if (axis := self._narrow(ranges, scope)) is not None:
                middle = len(ranges[axis]) // 2
                halves = (ranges[axis][middle:], ranges[axis][:middle])
                pending += [[*ranges[:axis], half, *ranges[axis + 1 :]] for half in halves]
            elif all(ranges):
                yield ranges

    def _narrow(self, ranges: list[range], scope: Scope) -> int | None:
        """Shrink each range to what some point needs. Returns the axis to cut, if the box is still loose."""
        for number, bounds in enumerate(self._bounds):
            if not all(ranges[:number]):
                return None
            if any(rest.can_fail for _, rest in bounds) and (axis := self._cut(ranges[:number])) is not None:
                return axis
            start, stop = ranges[number].start, ranges[number].stop
            for by, rest in bounds:
                most = int(Block(ranges, scope).checked_value(rest).max())
                start, stop = (
                    (max(start, -(most // by)), stop) if by > 0 else (start, min(stop, most // -by + 1))
                )
            ranges[number] = range(start, stop)
        return self._cut(ranges)

    def _cut(self, ranges: Sequence[range]) -> int | None:
        long = [number for number, steps in enumerate(ranges) if len(steps) > 1]
        is_ragged = any(self._loops[number] in self._ragged for number in long)
        return long[0] if is_ragged and math.prod(map(len, ranges)) > _RAGGED_BLOCK else None
