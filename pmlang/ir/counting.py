"""How many points a statement has, over all the trips of its Loops and within the bounds of its indices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pmlang.errors import LimitError
from pmlang.ir import build
from pmlang.ir.affine import Affine, affine, box_shape, points
from pmlang.ir.dtypes import Array
from pmlang.ir.expr import Apply, Expr, Index, Quotient, Reduce, Remainder
from pmlang.ir.guards import facts
from pmlang.ir.program import Loop, Statement, Step
from pmlang.ir.traverse import has_loads, own_indices, postorder

_CHUNK = 1 << 20  # points that are listed at once
_MAX_LISTED = 1 << 30


def executions(
    steps: Iterable[Step], loops: tuple[Loop, ...] = ()
) -> Iterator[tuple[Statement, tuple[Loop, ...]]]:
    """Each statement, with the Loops around it."""
    for step in steps:
        if isinstance(step, Loop):
            yield from executions(step.body, (*loops, step))
        else:
            yield step, loops


def count_points(loops: Sequence[Loop], indices: Sequence[Index] = (), guard: Expr = build.TRUE) -> int:
    """The points of some indices at which a guard's comparisons hold, over all trips. No exit is taken."""
    variables = [*(loop.counter for loop in loops), *indices]
    margins = [limit - affine(loop.counter) - 1 for loop in loops for limit in _limits(loop.trips)]
    margins += facts([(guard, True)])
    margins = [margin for margin in margins if not margin.can_fail and margin.indices <= set(variables)]
    if any(margin.high < 0 for margin in margins):
        return 0
    margins = [margin for margin in margins if margin.low < 0]
    last = {margin: max(margin.indices, key=variables.index) for margin in margins}
    # An index whose bounds are plain, and on which no other's depend, only multiplies by its length.
    rests = {margin: margin - affine(index) * margin.coefficient(index) for margin, index in last.items()}
    listed = [index for index in variables if any(index in rest.indices for rest in rests.values())]
    shape = box_shape(listed)
    if math.prod(shape) > _MAX_LISTED:
        raise LimitError(
            f"counting the points of these loops takes more than {_MAX_LISTED:,} steps",
            loops[0].label.source if loops else None,
        )
    bounded = [index for index in variables if index in last.values() and index not in listed]
    total = 0
    for start in range(0, math.prod(shape), _CHUNK):
        flat = np.arange(start, min(start + _CHUNK, math.prod(shape)))
        at = dict(zip(listed, np.unravel_index(flat, shape))) if listed else {}
        counts = np.ones(len(flat), np.int64)
        for margin in margins:
            counts *= _value(margin, at) >= 0 if last[margin] in at else 1
        for index in bounded:
            low, high = 0, index.extent - 1
            for margin in (margin for margin in margins if last[margin] is index):
                by, rest = margin.coefficient(index), _value(rests[margin], at)
                low, high = (
                    (np.maximum(low, -(rest // by)), high) if by > 0 else (low, np.minimum(high, rest // -by))
                )
            counts *= np.maximum(high - low + 1, 0)
        total += int(counts.sum())
    return total * math.prod(index.extent for index in variables if index not in (*listed, *bounded))


def data_operations(root: Expr) -> list[Apply]:
    """The parts that take work on data. Casts are free, and so is what the indices alone decide."""
    return [
        part for part in postorder(root) if isinstance(part, Apply) and part.op != "cast" and has_loads(part)
    ]


def count_operations(statement: Statement) -> int:
    """Those on data in one run, each counted once for every value of the indices that it depends on."""
    folds = isinstance(statement.body, Reduce) + bool(statement.write and statement.write.combine)
    return folds * statement.points + sum(
        points(own_indices(part)) for part in data_operations(statement.body)
    )


def _limits(trips: Expr) -> list[Affine]:
    """Affine expressions that the number of trips doesn't exceed."""
    match trips:
        case Apply("min", operands):
            return [limit for operand in operands for limit in _limits(operand)]
        case Apply("where", (_, running, _)):
            return _limits(running)
    return list(filter(None, [build.as_affine(trips)]))


def _value(expr: Expr, at: dict[Index, Array]) -> Array:
    match expr:
        case Affine(terms, offset):
            return sum((_value(atom, at) * by for atom, by in terms), np.array(offset))
        case Quotient(dividend, divisor):
            return _value(dividend, at) // divisor
        case Remainder(dividend, divisor):
            return _value(dividend, at) % divisor
    assert isinstance(expr, Index)
    return at[expr]
