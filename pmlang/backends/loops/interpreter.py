"""What a loop nest means: one element at a time, and strictly.

It refuses a load that is out of range or of an element that was never stored. Independent loops run
backwards, so that one which only claims to be gives other values.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.loops.folds import next_state
from pmlang.backends.loops.nest import Allocate, Barrier, Binding, Block, For, If, Let, Node, Store
from pmlang.ir import Affine, Apply, Checked, Const, Expr, Index, Load, Quotient, Remainder, Tensor
from pmlang.ir.dtypes import INT64, Array, convert
from pmlang.ir.primitives import PRIMITIVES


class _Storage(NamedTuple):
    values: Array
    is_stored: Array


def interpret(nest: Node, arrays: Mapping[Tensor, Array], sizes: Mapping[Index, int] | None = None) -> None:
    """Changes the arrays in place."""
    storage = {tensor: _Storage(values, np.ones(tensor.shape, bool)) for tensor, values in arrays.items()}
    with np.errstate(all="ignore"):
        for _ in _run(nest, storage, {**(sizes or {})}):
            raise AssertionError("a barrier is outside any loop over threads")


def _run(node: Node, storage: Mapping[Tensor, _Storage], indices: Mapping[Index, int]) -> Iterator[None]:
    """Yields at each barrier."""
    point = _Point(storage, indices)
    match node:
        case For(index, body, is_independent, binding, start, stop):
            end = index.extent if stop is None else min(int(point.value(stop)), index.extent)
            steps = range(int(point.value(start)), end)[:: -1 if is_independent else 1]
            runs = (_run(body, storage, {**indices, index: step}) for step in steps)
            if binding is Binding.THREAD:
                for _ in zip(*runs, strict=True):  # in step, from barrier to barrier
                    pass
            else:
                for run in runs:
                    yield from run
        case Let(index, value, body):
            number = int(point.value(value))
            assert 0 <= number < index.extent, f"{index} is given {number}"
            yield from _run(body, storage, {**indices, index: number})
        case Allocate(tensor, _, body):
            fresh = _Storage(np.zeros(tensor.shape, tensor.dtype), np.zeros(tensor.shape, bool))
            yield from _run(body, {**storage, tensor: fresh}, indices)
        case Store(targets, values, fold, guard) if point.value(guard):
            results = [
                point.value(value) for value in (next_state(fold, targets, values) if fold else values)
            ]
            for target, at, result in zip(targets, [point.position(own) for own in targets], results):
                storage[target.tensor].values[at], storage[target.tensor].is_stored[at] = result, True
        case If(condition, body) if point.value(condition):
            yield from _run(body, storage, indices)
        case Block(nodes):
            for child in nodes:
                yield from _run(child, storage, indices)
        case Barrier():
            yield


class _Point:
    """Expressions at one value of each index. `where` evaluates only the branch that it chooses."""

    def __init__(self, storage: Mapping[Tensor, _Storage], indices: Mapping[Index, int]) -> None:
        self._storage, self._indices, self._values = storage, indices, dict[Expr, Any]()

    def position(self, load: Load) -> tuple[int, ...]:
        at = tuple(int(self.value(subscript)) for subscript in load.subscripts)
        assert all(0 <= own < extent for own, extent in zip(at, load.tensor.shape)), f"{load} reaches {at}"
        return at

    def value(self, expr: Expr) -> Any:
        if expr not in self._values:
            self._values[expr] = self._compute(expr)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Any:
        match expr:
            case Const(number, dtype):
                return np.asarray(number, dtype)
            case Index():
                return self._indices[expr]
            case Affine(terms, offset):
                return np.asarray(offset + sum(int(self.value(atom)) * by for atom, by in terms), INT64)
            case Quotient(dividend, divisor):
                return self.value(dividend) // divisor
            case Remainder(dividend, divisor):
                return self.value(dividend) % divisor
            case Load(tensor):
                (values, is_stored), at = self._storage[tensor], self.position(expr)
                assert is_stored[at], f"{expr} is loaded before it is stored"
                return np.asarray(values[at])
            case Apply("where", (condition, chosen, other)):
                return self.value(chosen if self.value(condition) else other)
            case Apply("cast", (operand,), dtype):
                return convert(self.value(operand), dtype)
            case Apply(op, operands):
                return np.asarray(PRIMITIVES[op].compute(*map(self.value, operands)))
        assert isinstance(expr, Checked), expr
        if not 0 <= (position := int(self.value(expr.value))) < expr.extent:
            raise expr.error(position)
        return position
