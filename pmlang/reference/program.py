"""The meaning of a Program."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pmlang.ir import Apply, Const, Expr, Load, Program, Reduce, Statement, Tensor, ravel
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import FLOAT64, Array
from pmlang.ir.inline import inline
from pmlang.ir.primitives import PRIMITIVES, SEARCHES
from pmlang.ir.traverse import postorder
from pmlang.reference.block import Block
from pmlang.reference.contraction import contract, factors

# The most elements in one temporary. Elementwise work is fastest in cache, and BLAS on large blocks.
_ELEMENTWISE_BLOCK = 1 << 17
_CONTRACTION_BLOCK = 1 << 23


def evaluate(program: Program, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """A program's outputs, given an array of the right shape and type for each input."""
    return run_statements(inline(program), feeds)


def run_statements(program: Program, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """As `evaluate`, but with no inlining: each statement's result is stored until its last use."""
    values = {tensor: np.asarray(feeds[tensor.name]) for tensor in program.inputs} | dict(program.constants)
    results = set(program.outputs.values())
    with np.errstate(all="ignore"):
        for statement in program.statements:
            values[statement.out] = _run(statement, values)
            for tensor in statement.reads:
                if program.consumers[tensor][-1] is statement and tensor not in results:
                    del values[tensor]
    outputs, unclaimed = {}, results & program.producers.keys()
    for name, tensor in program.outputs.items():  # each is the caller's own to change
        outputs[name] = values[tensor] if tensor in unclaimed else values[tensor].copy()
        unclaimed.discard(tensor)
    return outputs


def _run(statement: Statement, tensors: Mapping[Tensor, Array]) -> Array:
    write, out = statement.write, statement.out
    if write is None:
        return _tabulate(statement, statement.body, tensors)
    result = np.empty(out.shape, out.dtype)
    result[...] = write.base.value if isinstance(write.base, Const) else tensors[write.base]
    for subscript in write.subscripts if out.size == 0 else ():
        _tabulate(statement, subscript, tensors, write.guard)  # an empty axis would cancel their checks
    values = _tabulate(statement, statement.body, tensors, write.guard).reshape(-1)
    positions = _tabulate(statement, ravel(write.subscripts, out.shape), tensors, write.guard).reshape(-1)
    if write.guard is not TRUE:
        chosen = _tabulate(statement, write.guard, tensors).reshape(-1)
        values, positions = values[chosen], positions[chosen]
    if write.combine:
        fold: np.ufunc = PRIMITIVES[write.combine].compute  # type: ignore[assignment]
        fold.at(result.reshape(-1), positions, values)
    else:
        result.reshape(-1)[positions] = values  # with one 1-D index array, the last write wins
    return result


def _tabulate(statement: Statement, expr: Expr, tensors: Mapping[Tensor, Array], guard: Expr = TRUE) -> Array:
    """An expression's value at every point of a statement's axes."""
    rank = len(statement.axes)
    extents = [index.extent for index in (statement.loops if isinstance(expr, Reduce) else statement.axes)]
    result = np.empty(extents[:rank], expr.dtype)
    if result.size == 0:
        return result
    steps = _block_shape(expr, extents, rank)
    for ranges in _blocks(extents[:rank], steps[:rank]):
        place = tuple(slice(each.start, each.stop) for each in ranges)
        if isinstance(expr, Reduce):
            blocks = (Block(ranges + inner, tensors) for inner in _blocks(extents[rank:], steps[rank:]))
            parts = (_reduce(expr, block, rank, guard) for block in blocks)
            total = next(parts)
            for part in parts:
                total = PRIMITIVES[expr.op].compute(total, part)
            result[place] = total
        else:
            result[place] = Block(ranges, tensors).checked_value(expr, guard)
    return result


def _blocks(extents: Sequence[int], steps: Sequence[int]) -> Iterator[tuple[range, ...]]:
    cuts = [
        [range(at, min(at + step, end)) for at in range(0, end, step)] for end, step in zip(extents, steps)
    ]
    return itertools.product(*cuts)


def _block_shape(expr: Expr, extents: Sequence[int], rank: int) -> list[int]:
    """Block lengths that bound each temporary, found by cutting the outer indices first."""
    steps = list(extents)
    if math.prod(extents) <= _ELEMENTWISE_BLOCK:
        return steps
    parts = factors(expr) if isinstance(expr, Reduce) else [expr]
    budget = _CONTRACTION_BLOCK if len(parts) > 1 else _ELEMENTWISE_BLOCK
    cuttable = rank if isinstance(expr, Reduce) and expr.op in SEARCHES else len(extents)
    for part in postorder(*parts):
        if isinstance(part, Apply) or part in parts or (isinstance(part, Load) and part.can_fail):
            numbers = sorted(index.number for index in part.indices)
            if len(parts) > 1 and isinstance(part, Load) and _size(extents, numbers) <= part.tensor.size:
                continue  # a plain operand of BLAS: no larger than what is already stored
            for number in (number for number in numbers if number < cuttable):
                steps[number] = max(min(steps[number] * budget // _size(steps, numbers), steps[number]), 1)
    return steps


def _size(extents: Sequence[int], numbers: Sequence[int]) -> int:
    return math.prod(extents[number] for number in numbers)


def _reduce(reduction: Reduce, block: Block, rank: int, guard: Expr) -> Array:
    axes = tuple(range(rank, len(block.shape)))
    operands = [block.checked_value(factor, guard) for factor in factors(reduction)]
    if len(operands) > 1:
        unread = [axis for axis in axes if all(operand.shape[axis] == 1 for operand in operands)]
        repeats = np.asarray(math.prod(block.shape[axis] for axis in unread)).astype(reduction.dtype)
        total = contract(operands, axes).squeeze(axes)
        return total if repeats == 1 else total * repeats
    terms = np.broadcast_to(operands[0], operands[0].shape[:rank] + block.shape[rank:])
    if reduction.op in SEARCHES:
        return getattr(np, reduction.op)(terms.reshape(*terms.shape[:rank], -1), axis=-1)
    # NumPy adds pairwise only along a contiguous axis; float64 keeps the other orders as accurate.
    wide = FLOAT64 if reduction.op == "add" and terms.dtype.kind == "f" else terms.dtype
    fold: np.ufunc = PRIMITIVES[reduction.op].compute  # type: ignore[assignment]
    return fold.reduce(terms, axis=axes, dtype=wide)
