"""What a loop nest means: one element at a time, and strictly.

It refuses a load that is out of range or of an element that was never stored, and a store to a full
scratchpad. Independent loops run backwards, so that one which only claims to be gives other values.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.loops.nest import (
    Allocate,
    AllReduce,
    Barrier,
    Binding,
    Block,
    Copy,
    For,
    If,
    Let,
    Node,
    Scratchpad,
    Store,
    next_state,
)
from pmlang.ir import Affine, Apply, Checked, Const, Expr, Index, Load, Quotient, Remainder, Tensor, affine
from pmlang.ir.dtypes import INT64, Array, convert
from pmlang.ir.expr import Clamped, SizeTerm, Symbol
from pmlang.ir.primitives import KERNEL_PRIMITIVES
from pmlang.ir.sizes import current
from pmlang.ir.traverse import loads


class Accesses(NamedTuple):
    """How many elements of each tensor the stores have loaded, and have stored."""

    reads: Counter[Tensor]
    writes: Counter[Tensor]


class _Storage(NamedTuple):
    """Arrays, or for a scratchpad, dicts by position."""

    values: Any
    is_stored: Any
    scratchpad: Scratchpad | None = None


class _Machine(NamedTuple):
    accesses: Accesses
    used_bits: Counter[tuple[str, tuple[int, ...]]]  # of each instance of each scratchpad

    def store(self, storage: _Storage, at: tuple[int, ...], value: Any) -> None:
        if (memory := storage.scratchpad) and at not in storage.values:
            self.used_bits[instance := (memory.name, at[: memory.instance_axes])] += memory.element_bits
            assert self.used_bits[instance] <= memory.size, f"{memory.name} overflows its {memory.size} bits"
        storage.values[at], storage.is_stored[at] = value, True


# A barrier or an all-reduce, and the tensors that one thread sees there.
_Wait = tuple[Node, Mapping[Tensor, _Storage]]


def interpret(
    nest: Node, arrays: Mapping[Tensor, Array], sizes: Mapping[Index, int] | None = None
) -> Accesses:
    """Changes the arrays in place."""
    storage = {tensor: _Storage(values, np.ones(tensor.shape, bool)) for tensor, values in arrays.items()}
    machine = _Machine(Accesses(Counter(), Counter()), Counter())
    with np.errstate(all="ignore"):
        for _ in _run(nest, storage, {**(sizes or {})}, machine):
            raise AssertionError("a barrier is outside any loop over threads")
    return machine.accesses


def _run(
    node: Node, storage: Mapping[Tensor, _Storage], indices: Mapping[Index, int], machine: _Machine
) -> Iterator[_Wait]:
    """Yields wherever a thread waits for the others."""
    point = _Point(storage, indices)
    match node:
        case For(index, body, is_independent, binding, start, stop, _, until):
            end = index.extent if stop is None else min(int(point.value(stop)), index.extent)
            steps = range(int(point.value(start)), end)[:: -1 if is_independent else 1]
            runs = (_run(body, storage, {**indices, index: step}, machine) for step in steps)
            if binding is Binding.THREAD:
                for waits in zip(*runs, strict=True):  # in step, from barrier to barrier
                    if isinstance(team := waits[0][0], AllReduce):
                        _all_reduce(team, {step: seen for step, (_, seen) in zip(steps, waits)}, machine)
            else:
                for run in runs:
                    yield from run
                    if until and _Point(storage, indices).value(until):
                        break
        case Let(index, value, body):
            number = int(point.value(value))
            assert 0 <= number < index.extent, f"{index} is given {number}"
            yield from _run(body, storage, {**indices, index: number}, machine)
        case Allocate(tensor, Scratchpad() as memory, body):
            tile = _Storage({}, defaultdict(bool), memory)
            yield from _run(body, {**storage, tensor: tile}, indices, machine)
            for at in tile.values:
                machine.used_bits[memory.name, at[: memory.instance_axes]] -= memory.element_bits
        case Copy((target,), (Load() as source,)):
            machine.accesses.reads[source.tensor] += 1
            machine.accesses.writes[target.tensor] += 1
            if point.is_inside(source) and point.is_inside(target):
                held, at = storage[source.tensor], point.position(source)
                if held.is_stored[at]:
                    machine.store(storage[target.tensor], point.position(target), held.values[at])
        case Allocate(tensor, _, body):
            fresh = _Storage(np.zeros(tensor.shape, tensor.dtype), np.zeros(tensor.shape, bool))
            yield from _run(body, {**storage, tensor: fresh}, indices, machine)
        case Store(targets, values, fold, guard) if point.value(guard):
            results = [
                point.value(value) for value in (next_state(fold, targets, values) if fold else values)
            ]
            for target, at, result in zip(targets, [point.position(target) for target in targets], results):
                machine.store(storage[target.tensor], at, result)
                machine.accesses.writes[target.tensor] += 1
            for load in loads(*values):
                machine.accesses.reads[load.tensor] += 1
        case If(condition, body) if point.value(condition):
            yield from _run(body, storage, indices, machine)
        case Block(nodes):
            for child in nodes:
                yield from _run(child, storage, indices, machine)
        case Barrier() | AllReduce():
            yield node, storage


def _all_reduce(node: AllReduce, threads: Mapping[int, Mapping[Tensor, _Storage]], machine: _Machine) -> None:
    for first in (thread for thread in threads if thread // node.stride % node.size == 0):
        leader, *others = (threads[first + lane * node.stride] for lane in range(node.size))
        for fold, tensors in node.states:
            theirs = [Tensor(f"other {tensor.name}", tensor.shape, tensor.dtype) for tensor in tensors]
            for at, other in itertools.product(np.ndindex(tensors[0].shape), others):
                subscripts = tuple(map(affine, at))
                state, values = (
                    tuple(Load(tensor, subscripts) for tensor in side) for side in (tensors, theirs)
                )
                both = {**leader, **{name: other[tensor] for name, tensor in zip(theirs, tensors)}}
                assert not list(_run(Store(state, values, fold), both, {}, machine))
        for tensor, other in itertools.product(node.writes, others):
            other[tensor].values[...] = leader[tensor].values


class _Point:
    """Expressions at one value of each index. `where` evaluates only the branch that it chooses."""

    def __init__(self, storage: Mapping[Tensor, _Storage], indices: Mapping[Index, int]) -> None:
        self._storage, self._indices, self._values = storage, indices, dict[Expr, Any]()

    def is_inside(self, load: Load) -> bool:
        return all(0 <= self.value(at) < extent for at, extent in zip(load.subscripts, load.tensor.shape))

    def position(self, load: Load) -> tuple[int, ...]:
        at = tuple(int(self.value(subscript)) for subscript in load.subscripts)
        assert all(0 <= position < extent for position, extent in zip(at, load.tensor.shape)), (
            f"{load} reaches {at}"
        )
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
                return np.asarray(
                    offset + sum(int(self.value(atom)) * current(by) for atom, by in terms), INT64
                )
            case Symbol(load):
                return self.value(load)
            case Quotient(dividend, divisor):
                return self.value(dividend) // current(divisor)
            case Remainder(dividend, divisor):
                return self.value(dividend) % current(divisor)
            case SizeTerm(size):
                return size.value
            case Clamped(free, limit):
                return min(int(self.value(free)), current(limit))
            case Load(tensor):
                (values, is_stored, memory), at = self._storage[tensor], self.position(expr)
                if memory and memory.cleared_to and not is_stored[at]:
                    return self.value(memory.cleared_to)
                assert is_stored[at], f"{expr} is loaded before it is stored"
                return np.asarray(values[at])
            case Apply("where", (condition, chosen, other)):
                return self.value(chosen if self.value(condition) else other)
            case Apply("cast", (operand,), dtype):
                return convert(self.value(operand), dtype)
            case Apply(op, operands):
                return np.asarray(KERNEL_PRIMITIVES[op].compute(*map(self.value, operands)))
        assert isinstance(expr, Checked), expr
        if not 0 <= (position := int(self.value(expr.value))) < expr.extent:
            raise expr.error(position)
        return position
