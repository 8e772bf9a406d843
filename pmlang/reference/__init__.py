"""The meaning of a Program, in NumPy. That of Scalars is in `scalars`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from pmlang.errors import LimitError
from pmlang.ir import (
    Apply,
    Const,
    Expr,
    Index,
    Load,
    Loop,
    Program,
    Reduce,
    Statement,
    Tensor,
    Write,
    build,
    ravel,
)
from pmlang.ir.build import TRUE
from pmlang.ir.checks import with_needed_checks
from pmlang.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, DType, float_limits, is_float, kind_of
from pmlang.ir.guards import has_data_bounds, split_guard
from pmlang.ir.inline import inline
from pmlang.ir.padding import padded_product
from pmlang.ir.primitives import PRIMITIVES, SEARCHES, identity
from pmlang.ir.program import Step
from pmlang.ir.traverse import postorder
from pmlang.reference.block import Block, Bounds, Scope, element_function

__all__ = ["evaluate", "evaluator", "run_statements"]


# The most elements in one temporary. Elementwise work is fastest in cache, and BLAS on large blocks.
_ELEMENTWISE_BLOCK = 1 << 17
_CONTRACTION_BLOCK = 1 << 23
MAX_POINTS = 1 << 46  # of one statement: a product of two 41,000 × 41,000 matrices


def evaluate(program: Program, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """A program's outputs, given an array of the right shape and type for each input."""
    return run_statements(inline(with_needed_checks(program)), feeds)


def evaluator(program: Program) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """`evaluate` for one program that is run many times."""
    program = inline(with_needed_checks(program))
    return partial(_run, program, _prepared(program.steps, (), program.outputs.values(), in_loop=True))


def run_statements(program: Program, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """As `evaluate`, but with no inlining: each statement's result is stored until its last use."""
    return _run(program, _prepared(program.steps, (), program.outputs.values(), in_loop=False), feeds)


def _run(
    program: Program, runs: Sequence[_StatementRun | _LoopRun], feeds: Mapping[str, Array]
) -> dict[str, Array]:
    values = {tensor: np.asarray(feeds[tensor.name]) for tensor in program.inputs} | dict(program.constants)
    with np.errstate(all="ignore"):
        for run in runs:
            run(values)
    outputs, unclaimed = {}, set(program.outputs.values()).difference(program.inputs, program.constants)
    for name, tensor in program.outputs.items():  # each is the caller's own to change
        outputs[name] = values[tensor] if tensor in unclaimed else values[tensor].copy()
        unclaimed.discard(tensor)
    return outputs


def run_steps(steps: Sequence[Step], values: dict[Any, Any]) -> None:
    """Adds their results to `values`, which has what they read, and each open Loop's counter."""
    with np.errstate(all="ignore"):
        for run in _prepared(steps, (), [tensor for step in steps for tensor in step.results], in_loop=False):
            run(values)


def _prepared(
    steps: Sequence[Step], owned: Iterable[Tensor], results: Collection[Tensor], in_loop: bool
) -> list[_StatementRun | _LoopRun]:
    """What runs each step. One that is the last to read an array of this block may overwrite it."""
    last_reader = {tensor: step for step in steps for tensor in step.reads}
    local = set(owned).union(*(step.results for step in steps)).difference(results)
    runs: list[_StatementRun | _LoopRun] = []
    for step in steps:
        dying = [tensor for tensor in step.reads if tensor in local and last_reader[tensor] is step]
        runs.append(_LoopRun(step, dying) if isinstance(step, Loop) else _StatementRun(step, dying, in_loop))
    return runs


class _LoopRun:
    def __init__(self, loop: Loop, dying: Sequence[Tensor]) -> None:
        self._loop, self._dying = loop, dying
        currents, initials = [carry.current for carry in loop.carried], [c.initial for c in loop.carried]
        self._taken = {t for t in dying if t not in loop.free and initials.count(t) == 1}
        self._body = _prepared(loop.body, currents, loop.trip_results, in_loop=True)

    def __call__(self, values: dict[Any, Any]) -> None:
        loop = self._loop
        trips = int(Block((), values).checked_value(loop.trips))
        for initial, current, _, _ in loop.carried:
            values[current] = values[initial] if initial in self._taken else values[initial].copy()
        for trip in range(trips):
            values[loop.counter] = trip
            for run in self._body:
                run(values)
            for _, current, updated, _ in loop.carried:
                values[current] = values.pop(updated)
            if loop.exit is not None and values[loop.exit]:
                break
        for _, current, _, final in loop.carried:
            values[final] = values.pop(current)
        for tensor in self._dying:
            del values[tensor]


class _StatementRun:
    def __init__(self, statement: Statement, dying: Sequence[Tensor], in_loop: bool) -> None:
        self._statement, self._dying = statement, dying
        self._bounds: Bounds | None = None
        self._zero = build.constant(0, statement.out.dtype)
        self._element = element_function(statement)
        guard, value, other = split_guard(statement)
        body, work = statement.body, statement.points
        is_neutral = not isinstance(body, Reduce) or (
            other is not None
            and other is build.constant(identity(SEARCHES.get(body.op, body.op), value.dtype), value.dtype)
        )
        if guard is not TRUE and is_neutral and (in_loop or has_data_bounds(guard)):
            self._bounds, work = Bounds(statement, guard), 0
            self._guard, self._value = self._bounds.remaining, value
            if other is not None:
                self._other, self._value = other.value, build.where(self._guard, value, other)
        if (work := max(work, statement.out.size)) > MAX_POINTS:
            message = f"'{statement.out.name}' takes {work:,} operations, and the limit is {MAX_POINTS:,}"
            raise LimitError(message, statement.label.source)

    def __call__(self, values: dict[Any, Any]) -> None:
        out, write = self._statement.out, self._statement.write
        try:
            values[out] = self._written(write, values) if write else self._dense(values)
        except MemoryError:
            message = f"there isn't enough memory for '{out.name}', of shape {out.shape}"
            raise LimitError(message, self._statement.label.source) from None
        for tensor in self._dying:
            del values[tensor]

    def _written(self, write: Write, scope: Scope) -> Array:
        statement, out = self._statement, self._statement.out
        if write.base in self._dying:
            result: Array = scope[write.base]
        else:
            result = np.empty(out.shape, out.dtype)
            result[...] = write.base.value if isinstance(write.base, Const) else scope[write.base]
        if self._element:
            self._element(scope, result)
            return result
        if self._bounds:
            updates = [
                self._updates(write, self._guard, ranges, scope) for ranges in self._bounds.boxes(scope)
            ]
        else:
            updates = [self._updates(write, write.guard, _whole(statement.loops), scope)]
        if not updates:
            return result
        positions, values = updates[0] if len(updates) == 1 else map(np.concatenate, zip(*updates))
        if write.combine:
            _fold_into(result.reshape(-1), write.combine, positions, values)
        else:
            result.reshape(-1)[positions] = values  # with one 1-D index array, the last write wins
        return result

    def _updates(
        self, write: Write, guard: Expr, ranges: Sequence[range], scope: Scope
    ) -> tuple[Array, Array]:
        """The flat positions that the points of a box write, and their values."""
        statement, rank = self._statement, len(self._statement.axes)
        for subscript in write.subscripts if statement.out.size == 0 else ():
            _tabulate(subscript, ranges, rank, scope, guard)  # an empty axis would cancel their checks
        values = _tabulate(statement.body, ranges, rank, scope, guard).reshape(-1)
        positions = _tabulate(self._position, ranges, rank, scope, guard).reshape(-1)
        if guard is TRUE:
            return positions, values
        chosen = _tabulate(guard, ranges, rank, scope).reshape(-1)
        return positions[chosen], values[chosen]

    @cached_property
    def _position(self) -> Expr:
        assert self._statement.write is not None
        return ravel(self._statement.write.subscripts, self._statement.out.shape)

    def _dense(self, scope: Scope) -> Array:
        statement = self._statement
        body, out, rank = statement.body, statement.out, len(statement.axes)
        if self._element:
            result = np.empty(out.shape, out.dtype)
            self._element(scope, result)
            return result
        if body is self._zero:
            return np.zeros(out.shape, out.dtype)  # whose pages cost nothing until they are written
        if self._bounds is None:
            return _whole_table(statement, scope)
        if isinstance(body, Reduce) and body.op in SEARCHES:
            return self._searched(body, self._bounds, scope)
        is_fold = isinstance(body, Reduce)
        result = np.full(
            out.shape, self._other, _wide(body.op, out.dtype) if isinstance(body, Reduce) else out.dtype
        )
        part = Reduce(body.op, body.over, self._value) if isinstance(body, Reduce) else self._value
        for ranges in self._bounds.boxes(scope):
            place, table = _slices(ranges[:rank]), _tabulate(part, ranges, rank, scope)
            result[place] = PRIMITIVES[body.op].compute(result[place], table) if is_fold else table  # type: ignore[attr-defined]
        return result.astype(out.dtype, copy=False)

    def _searched(self, search: Reduce, bounds: Bounds, scope: Scope) -> Array:
        """The points outside the bounds hold the worst value, so position 0 wins unless another is better."""
        out, rank = self._statement.out, len(self._statement.axes)
        found, best = np.zeros(out.shape, out.dtype), np.full(out.shape, self._other, self._value.dtype)
        for ranges in bounds.boxes(scope):
            place, spans = _slices(ranges[:rank]), ranges[rank:]
            extreme, position = (
                _tabulate(Reduce(op, search.over, self._value), ranges, rank, scope)
                for op in (SEARCHES[search.op], search.op)
            )
            within = np.unravel_index(position, [len(span) for span in spans])
            at = tuple(steps + span.start for steps, span in zip(within, spans))
            is_better = getattr(np, search.op)(np.stack([best[place], extreme]), axis=0) == 1
            position = np.ravel_multi_index(at, [index.extent for index in search.over])
            found[place] = np.where(is_better, position, found[place])
            best[place] = np.where(is_better, extreme, best[place])
        return found


def _fold_into(flat: Array, op: str, positions: Array, values: Array) -> None:
    fold: np.ufunc = PRIMITIVES[op].compute  # type: ignore[assignment]
    wide = _wide(op, flat.dtype)
    if wide == flat.dtype:
        fold.at(flat, positions, values)
        return
    touched: Any = slice(None)
    if len(positions) < flat.size // 8:  # sorting them is then cheaper than widening every element
        touched, positions = np.unique(positions, return_inverse=True)
    totals = flat[touched].astype(wide)
    fold.at(totals, positions, values.astype(wide))
    flat[touched] = totals


def _whole(indices: Sequence[Index]) -> list[range]:
    return [range(index.extent) for index in indices]


def _slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(steps.start, steps.stop) for steps in ranges)


def _whole_table(statement: Statement, scope: Scope) -> Array:
    body, ranges, rank = statement.body, _whole(statement.loops), len(statement.axes)
    if isinstance(body, Reduce) and body.op == "add" and (padded := padded_product(body.body)):
        result = _tabulate(Reduce("add", body.over, padded), ranges, rank, scope)
        if not np.isnan(result).any():  # as there would be, had the padding met an infinity
            return result
    return _tabulate(body, ranges, rank, scope)


def _tabulate(expr: Expr, ranges: Sequence[range], rank: int, scope: Scope, guard: Expr = TRUE) -> Array:
    """An expression's value at every point of the first `rank` ranges. A reduction goes over the others."""
    if not isinstance(expr, Reduce):
        return _by_blocks(expr, [expr], ranges[:rank], rank, scope, guard)
    try:
        return _by_blocks(expr, factors(expr), ranges, rank, scope, guard)
    except OrderMattersError:
        return _by_blocks(expr, expr.operands[0].operands, ranges, rank, scope, guard)


def _by_blocks(
    expr: Expr, parts: Sequence[Expr], ranges: Sequence[range], rank: int, scope: Scope, guard: Expr
) -> Array:
    """`parts` are the factors of a reduction's terms, or else the expression itself."""
    extents = list(map(len, ranges))
    result = np.empty(extents[:rank], expr.dtype)
    if result.size == 0:
        return result
    steps = _block_shape(expr, parts, extents, rank)
    for outer in _blocks(ranges[:rank], steps[:rank]):
        place = tuple(
            slice(cut.start - whole.start, cut.stop - whole.start) for cut, whole in zip(outer, ranges)
        )
        if isinstance(expr, Reduce):
            blocks = (Block(outer + inner, scope) for inner in _blocks(ranges[rank:], steps[rank:]))
            totals = (_reduce(expr, parts, block, rank, guard) for block in blocks)
            total = next(totals)
            for subtotal in totals:
                total = PRIMITIVES[expr.op].compute(total, subtotal, dtype=_wide(expr.op, expr.dtype))
            result[place] = total
        else:
            result[place] = Block(outer, scope).checked_value(expr, guard)
    return result


def _blocks(ranges: Sequence[range], steps: Sequence[int]) -> Iterator[tuple[range, ...]]:
    cuts = [
        [whole[at : at + step] for at in range(0, len(whole), step)] for whole, step in zip(ranges, steps)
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
            numbers = sorted(index.number for index in part.indices if index.number >= 0)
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
    return FLOAT64 if fold in ("add", "mul") and is_float(dtype) else dtype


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
    limits = float_limits(operands[0].dtype)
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
