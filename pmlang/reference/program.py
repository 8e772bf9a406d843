"""The meaning of a Program."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pmlang.errors import LimitError
from pmlang.ir import Apply, Const, Expr, Load, Program, Reduce, Statement, Tensor, ravel
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import FLOAT64, Array, DType
from pmlang.ir.inline import inline
from pmlang.ir.needed_checks import with_needed_checks
from pmlang.ir.padding import padded_product
from pmlang.ir.primitives import PRIMITIVES, SEARCHES
from pmlang.ir.traverse import postorder
from pmlang.reference.block import Block
from pmlang.reference.contraction import OrderMattersError, contract, factors

# The most elements in one temporary. Elementwise work is fastest in cache, and BLAS on large blocks.
_ELEMENTWISE_BLOCK = 1 << 17
_CONTRACTION_BLOCK = 1 << 23
MAX_POINTS = 1 << 46  # of one statement: a product of two 41,000 × 41,000 matrices


def evaluate(program: Program, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """A program's outputs, given an array of the right shape and type for each input."""
    return run_statements(inline(with_needed_checks(program)), feeds)


def run_statements(program: Program, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """As `evaluate`, but with no inlining: each statement's result is stored until its last use."""
    values = {tensor: np.asarray(feeds[tensor.name]) for tensor in program.inputs} | dict(program.constants)
    results = set(program.outputs.values())
    with np.errstate(all="ignore"):
        for statement in program.statements:
            values[statement.out] = _run_within_limits(statement, values)
            for tensor in statement.reads:
                if program.consumers[tensor][-1] is statement and tensor not in results:
                    del values[tensor]
    outputs, unclaimed = {}, results & program.producers.keys()
    for name, tensor in program.outputs.items():  # each is the caller's own to change
        outputs[name] = values[tensor] if tensor in unclaimed else values[tensor].copy()
        unclaimed.discard(tensor)
    return outputs


def _run_within_limits(statement: Statement, tensors: Mapping[Tensor, Array]) -> Array:
    out, source = statement.out, statement.label.source
    if (work := max(statement.points, out.size)) > MAX_POINTS:
        raise LimitError(f"'{out.name}' takes {work:,} operations, and the limit is {MAX_POINTS:,}", source)
    try:
        return _run(statement, tensors)
    except MemoryError:
        raise LimitError(
            f"there isn't enough memory for '{out.name}', of shape {out.shape}", source
        ) from None


def _run(statement: Statement, tensors: Mapping[Tensor, Array]) -> Array:
    write, out = statement.write, statement.out
    if write is None:
        return _dense(statement, tensors)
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
        wide = result.astype(_wide(write.combine, out.dtype), copy=False)
        fold.at(wide.reshape(-1), positions, values.astype(wide.dtype, copy=False))
        result = wide.astype(out.dtype, copy=False)
    else:
        result.reshape(-1)[positions] = values  # with one 1-D index array, the last write wins
    return result


def _dense(statement: Statement, tensors: Mapping[Tensor, Array]) -> Array:
    body = statement.body
    if isinstance(body, Reduce) and body.op == "add" and (padded := padded_product(body.body)):
        result = _tabulate(statement, Reduce("add", body.over, padded), tensors)
        if not np.isnan(result).any():  # as there would be, had the padding met an infinity
            return result
    return _tabulate(statement, body, tensors)


def _tabulate(statement: Statement, expr: Expr, tensors: Mapping[Tensor, Array], guard: Expr = TRUE) -> Array:
    """An expression's value at every point of a statement's axes."""
    parts = factors(expr) if isinstance(expr, Reduce) else [expr]
    try:
        return _by_blocks(statement, expr, parts, tensors, guard)
    except OrderMattersError:
        return _by_blocks(statement, expr, expr.operands[0].operands, tensors, guard)


def _by_blocks(
    statement: Statement, expr: Expr, parts: Sequence[Expr], tensors: Mapping[Tensor, Array], guard: Expr
) -> Array:
    """`parts` are the factors of a reduction's terms, or else the expression itself."""
    rank = len(statement.axes)
    extents = [index.extent for index in (statement.loops if isinstance(expr, Reduce) else statement.axes)]
    result = np.empty(extents[:rank], expr.dtype)
    if result.size == 0:
        return result
    steps = _block_shape(expr, parts, extents, rank)
    for ranges in _blocks(extents[:rank], steps[:rank]):
        place = tuple(slice(each.start, each.stop) for each in ranges)
        if isinstance(expr, Reduce):
            blocks = (Block(ranges + inner, tensors) for inner in _blocks(extents[rank:], steps[rank:]))
            totals = (_reduce(expr, parts, block, rank, guard) for block in blocks)
            total = next(totals)
            for subtotal in totals:
                total = PRIMITIVES[expr.op].compute(total, subtotal, dtype=_wide(expr.op, expr.dtype))
            result[place] = total
        else:
            result[place] = Block(ranges, tensors).checked_value(expr, guard)
    return result


def _blocks(extents: Sequence[int], steps: Sequence[int]) -> Iterator[tuple[range, ...]]:
    cuts = [
        [range(at, min(at + step, end)) for at in range(0, end, step)] for end, step in zip(extents, steps)
    ]
    return itertools.product(*cuts)


def _block_shape(expr: Expr, parts: Sequence[Expr], extents: Sequence[int], rank: int) -> list[int]:
    """Block lengths that bound each temporary, found by cutting the outer indices first."""
    steps = list(extents)
    if math.prod(extents) <= _ELEMENTWISE_BLOCK:
        return steps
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


def _reduce(reduction: Reduce, parts: Sequence[Expr], block: Block, rank: int, guard: Expr) -> Array:
    axes = tuple(range(rank, len(block.shape)))
    operands = [block.checked_value(factor, guard) for factor in parts]
    if len(operands) > 1:
        unread = [axis for axis in axes if all(operand.shape[axis] == 1 for operand in operands)]
        repeats = np.asarray(math.prod(block.shape[axis] for axis in unread)).astype(reduction.dtype)
        total = contract(operands, axes).squeeze(axes)
        return total if repeats == 1 else total * repeats
    terms = np.broadcast_to(operands[0], operands[0].shape[:rank] + block.shape[rank:])
    if reduction.op in SEARCHES:
        return getattr(np, reduction.op)(terms.reshape(*terms.shape[:rank], -1), axis=-1)
    fold: np.ufunc = PRIMITIVES[reduction.op].compute  # type: ignore[assignment]
    return fold.reduce(terms, axis=axes, dtype=_wide(reduction.op, terms.dtype))


def _wide(fold: str, dtype: DType) -> DType:
    """NumPy adds pairwise only along a contiguous axis; float64 keeps the other orders as accurate."""
    return FLOAT64 if fold in ("add", "mul") and dtype.kind == "f" else dtype
