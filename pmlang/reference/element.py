"""Statements with one point, as closures over NumPy's scalars, which cost a tenth of what a Block does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pmlang.ir import Affine, Apply, Checked, Const, Counter, Expr, Load, Quotient, Remainder, Statement
from pmlang.ir.dtypes import INT64, Array, convert
from pmlang.ir.primitives import PRIMITIVES
from pmlang.reference.block import Scope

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
