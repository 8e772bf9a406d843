"""Reducing a matrix along each row, and then down its columns, in one pass over it.

    out[j] = sum(i, x[i, j] * f(sum(k, x[i, k] * w[k])))

A back end that has a template for it calls `join_two_way`, and meets it again through `is_two_way`.
"""

from __future__ import annotations

from dataclasses import replace

from pmlang.backends.kernel.form import Kernel, is_small, outer_reductions
from pmlang.backends.kernel.joining import reductions_of_data, with_joined
from pmlang.ir import Expr, Index, Load, Program, Reduce, Statement, affine, build
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import value_at
from pmlang.ir.traverse import loads, postorder, rewrite, substitute

_LEAST_ROWS, _LEAST_ELEMENTS = 512, 1 << 17
_MAX_STATEMENTS = 16
_ALONG = 1000  # the number of the index along a row, far from any statement's own


def join_two_way(program: Program, max_width: int) -> Program:
    """Each such pair over a large matrix of at most `max_width` columns becomes one statement."""
    joined = {}
    for statement in reductions_of_data(program):
        if len(statement.axes) != 1 or len(statement.loops) != 2:
            continue
        width, rows = (index.extent for index in statement.loops)
        is_large = rows >= _LEAST_ROWS and rows * width >= _LEAST_ELEMENTS
        if is_large and width <= max_width and (whole := _expanded(program, statement)):
            joined[statement] = replace(statement, body=whole)
    return with_joined(program, joined)


def _expanded(program: Program, statement: Statement) -> Expr | None:
    """Its body with all that it needs of each row, if that reads the same matrix and has no other use."""
    column, row = statement.loops
    along, results = Index(_ALONG, column.extent), set(program.outputs.values())
    taken = {statement.out}

    def can_take(producer: Statement, load: Load) -> bool:
        if producer.write or producer.out in results or len(taken) >= _MAX_STATEMENTS:
            return False
        if len(program.consumers[producer.out]) > 1 and producer.out.size >= statement.points:
            return False
        body = producer.body
        if isinstance(body, Reduce):
            return load.indices == {row} and [each.extent for each in body.over] == [along.extent]
        return not any(isinstance(each, Reduce) for each in postorder(body))

    def expand(load: Expr) -> Expr | None:
        if not isinstance(load, Load) or row not in load.indices or not is_in_range(load):
            return None
        producer = program.producers.get(load.tensor)
        if producer is None or not can_take(producer, load):
            return None
        taken.add(producer.out)
        if not isinstance(body := producer.body, Reduce):
            return rewrite(value_at(producer, load), expand)
        moved = dict(zip(producer.axes, load.subscripts)) | {body.over[0]: affine(along)}
        return build.reduce(body.op, [along], rewrite(substitute(body.body, moved), expand))

    whole = rewrite(statement.body, expand)
    if any(each.out not in taken for tensor in taken - {statement.out} for each in program.consumers[tensor]):
        return None
    inner = [each for each in postorder(*whole.operands) if isinstance(each, Reduce) and not is_small(each)]
    again = {
        substitute(load, {along: affine(column)})
        for load in loads(*inner)
        if load.subscripts[-1:] == (affine(along),) and row in load.indices
    }
    return None if again.isdisjoint(loads(whole)) else whole


def is_two_way(kernel: Kernel) -> bool:
    reductions = kernel.reductions
    if len(kernel.axes) != 1 or len(reductions) != 1 or not reductions[0].indices:
        return False
    inner = outer_reductions([reductions[0].body], (*kernel.axes, *reductions[0].over))
    rows = [each for each in inner if not is_small(each)]
    extents = [kernel.axes[0].extent]
    return bool(rows) and all(
        each.indices == {*reductions[0].over} and [index.extent for index in each.over] == extents
        for each in rows
    )
