"""What is known of types before the data comes.

A compiled Program takes a fed integer as an input, though its value decides the type of `x + p`. So each
such decision leaves a range that the value must stay in, and for a value outside it the graph is bound again.
In a Program whose types are left to the data, the graph's declarations settle some anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pmlang.ir import Apply, Const, Expr, Load, Reduce, Statement, Tensor, build
from pmlang.ir.dtypes import (
    BOOL,
    INT64,
    OPEN,
    Range,
    ValueType,
    holds,
    is_float,
    promote,
    python_dtype,
    range_of_type,
)
from pmlang.ir.primitives import PRIMITIVES, SEARCHES, accumulator_dtype, meeting_type
from pmlang.ir.ranges import Ranges, contains
from pmlang.ir.traverse import loads

ANY_INTEGER = range_of_type(INT64)


class NeedsIntegers(Exception):
    """No range settles what the Program computes, so it must be made again with fed integers built in."""


class Calculation(NamedTuple):
    """A Python operator on integers. Each operand is one, or the tensor that stands for one."""

    function: Callable[..., Any]
    operands: Sequence[Tensor | int]

    def result(self, values: Mapping[Tensor, Any]) -> int | None:
        """None where Python has no integer for it, as for a division by zero."""
        try:
            result = self.function(*(values[a] if isinstance(a, Tensor) else a for a in self.operands))
        except (ArithmeticError, TypeError, ValueError):
            return None
        return result if isinstance(result, int) else None


@dataclass
class IntegerGuards:
    """The ranges of fed integers, and of Python's arithmetic on them, for which a Program is right."""

    values: dict[Tensor, int | None] = field(default_factory=dict)  # those that it was made for
    calculations: dict[Tensor, Calculation] = field(default_factory=dict)
    ranges: dict[Tensor, Range] = field(default_factory=dict)

    def hold_for(self, fed: Mapping[Tensor, Any]) -> bool:
        values = {**self.values, **fed}
        for tensor, (low, high) in self.ranges.items():  # in order of definition
            if tensor in self.calculations:
                values[tensor] = self.calculations[tensor].result(values)
            if values[tensor] is not None and not low <= values[tensor] <= high:
                return False
        return True


class Integers:
    """Knows the range of each weak integer in a growing Program."""

    def __init__(self, statements: Mapping[Tensor, Statement]) -> None:
        self.guards = IntegerGuards()
        self._statements = statements
        self._ranges = Ranges()

    def note_input(self, tensor: Tensor, value: int | None) -> None:
        if value is not None and not contains(ANY_INTEGER, (value, value)):
            raise NeedsIntegers
        self.guards.values[tensor], self.guards.ranges[tensor] = value, ANY_INTEGER

    def note_result(self, tensor: Tensor, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        """Follow an operator, if its operands are Python's integers or tensors that stand for some."""
        if all(a in self.guards.values if isinstance(a, Tensor) else isinstance(a, int) for a in operands):
            calculation = self.guards.calculations[tensor] = Calculation(function, operands)
            self.note_input(tensor, calculation.result(self.guards.values))

    def assume(self, tensor: Tensor, like: Expr) -> None:
        """Take it that a tensor which no statement defines has the range of an expression."""
        self._ranges.tensors[tensor] = self.range_of(like)

    def is_followed(self, expr: Expr) -> bool:
        return isinstance(expr, Load) and expr.tensor in self.guards.values

    def stays_within(self, expr: Expr, limits: Range) -> bool:
        """Whether all the values of a weak integer expression do, under the guards."""
        if isinstance(expr, Load) and self.is_followed(expr):
            value, (low, high) = self.guards.values[expr.tensor], limits
            fits = value is None or low <= value <= high
            above = value is not None and value > high
            outside = (high + 1, ANY_INTEGER[1]) if above else (ANY_INTEGER[0], low - 1)
            self._restrict(expr.tensor, limits if fits else outside)
            return fits
        fits = contains(limits, self.range_of(expr))
        if not fits and self.guards.values and build.as_affine(expr) is None:
            raise NeedsIntegers  # their own values may yet fit
        return fits

    def range_of(self, expr: Expr) -> Range:
        known, pending = self._ranges.tensors, [load.tensor for load in loads(expr)]
        while pending:
            tensor = pending.pop()
            if tensor in known or tensor.dtype != INT64:
                continue
            if tensor in self.guards.values:
                known[tensor] = self._restrict(tensor, _same_magnitude(self.guards.values[tensor] or 0))
            elif (statement := self._statements.get(tensor)) is not None:
                unknown = [read for read in statement.reads if read not in known and read.dtype == INT64]
                pending += [tensor, *unknown] if unknown else []
                if not unknown:
                    known[tensor] = self._range_of_result(statement)
            else:
                known[tensor] = ANY_INTEGER
        return self._ranges.of(expr)

    def _range_of_result(self, statement: Statement) -> Range:
        low, high = self._ranges.of(statement.body)
        if (write := statement.write) is None:
            return low, high
        base = write.base
        old_low, old_high = (
            self._ranges.of_tensor(base) if isinstance(base, Tensor) else self._ranges.of(base)
        )
        if write.combine == "add":
            return old_low + min(low, 0) * statement.points, old_high + max(high, 0) * statement.points
        return ANY_INTEGER if write.combine == "mul" else (min(low, old_low), max(high, old_high))

    def _restrict(self, tensor: Tensor, limits: Range) -> Range:
        low, high = self.guards.ranges[tensor]
        self.guards.ranges[tensor] = max(low, limits[0]), min(high, limits[1])
        return self.guards.ranges[tensor]


def _same_magnitude(value: int) -> Range:
    """A range that a counter leaves only each time it doubles."""
    top = 1 << value.bit_length()
    return (0, top - 1) if value >= 0 else (-top, -1)


# A tensor whose type isn't known has None, or no entry.
Types = Mapping[Tensor, ValueType | None]


def known_type(expr: Expr, tensors: Types) -> ValueType | None:
    if expr.dtype != OPEN:
        return ValueType(expr.dtype)
    match expr:
        case Load():
            return tensors.get(expr.tensor)
        case Const(value):
            return ValueType(python_dtype(value), weak=True)
        case Apply(op="cast"):  # of index arithmetic
            return ValueType(expr.operands[0].dtype, weak=True)
        case Apply(op="where"):
            return _common_type(expr.operands[1:], tensors)
        case Apply(op, operands):
            if (common := _common_type(operands, tensors, op)) is not None:
                return ValueType(PRIMITIVES[op].result_dtype(common.dtype), common.weak)
        case Reduce(op, _, body) if op not in SEARCHES and (term := known_type(body, tensors)) is not None:
            is_kept = is_float(term.dtype) or (isinstance(body, Apply) and body.dtype != OPEN)
            return term if is_kept else ValueType(accumulator_dtype(op, term.dtype), term.weak)
    return None


def result_type(statement: Statement, tensors: Types) -> ValueType | None:
    """After a write to part of an array, it is known only if the new elements and the old agree."""
    new = known_type(statement.body, tensors)
    if statement.write is None or new is None:
        return new
    base = statement.write.base
    old = tensors.get(base) if isinstance(base, Tensor) else known_type(base, tensors)
    if old is None or (statement.write.combine and new.dtype == BOOL):
        return None
    common = promote([new, old])
    return common if all(part.weak or part == common for part in (new, old)) else None


def _common_type(operands: Sequence[Expr], tensors: Types, op: str | None = None) -> ValueType | None:
    types = []
    for operand in operands:
        if (found := known_type(operand, tensors)) is None:
            return None
        types.append(found)
    common = meeting_type(types, op)
    if common.dtype.kind not in "iu":
        return common
    if op == "pow" and types[1].weak and not isinstance(operands[1], Const):
        return None  # a negative exponent gives a float
    integers = [operand for operand, found in zip(operands, types) if found == (INT64, True)]
    if common.dtype != INT64 and not all(isinstance(operand, Const) for operand in integers):
        return None  # one that doesn't fit widens the operation
    values = [operand.value for operand in integers if isinstance(operand, Const)]
    return common if all(holds(common.dtype, value, value) for value in values) else ValueType(INT64)
