"""Reducing a matrix along each row, and then down its columns, in one pass over it.

    out[j] = sum(i, x[i, j] * f(sum(k, x[i, k] * w[k])))

A back end that has a template for it calls `join_two_way`, and meets it again through `is_two_way`.
"""

from __future__ import annotations

from dataclasses import replace

from pmlang.backends.kernel.form import Kernel, is_small, outer_reductions, points
from pmlang.ir import Expr, Index, Load, Program, Reduce, Role, Statement, Tensor, affine, build
from pmlang.ir.dense_write import is_in_range
from pmlang.ir.inline import value_at
from pmlang.ir.traverse import loads, postorder, rewrite, substitute
from pmlang.passes.staging import static_tensors

_LEAST_ROWS, _LEAST_ELEMENTS = 512, 1 << 17
_MAX_STATEMENTS = 16
_ALONG = 1000  # the number of the index along a row, far from any statement's own


def join_two_way(program: Program, max_width: int) -> Program:
    """Each such pair becomes one statement whose reductions nest, which only fusion may be given."""
    fixed = static_tensors(program, [each for each, role in program.inputs.items() if role is not Role.DATA])
    joined = {}
    for statement in program.statements:
        body = statement.body
        if (
            not isinstance(body, Reduce)
            or statement.write
            or statement.out in fixed
            or len(statement.loops) != 2
        ):
            continue
        if (
            points(body.over) >= _LEAST_ROWS
            and statement.out.size <= max_width
            and statement.points >= _LEAST_ELEMENTS
        ):
            joined[statement] = _joined(program, statement)
    if not any(joined.values()):
        return program
    result = program.with_statements(joined.get(each) or each for each in program.statements)
    return replace(result.pruned(), inputs=program.inputs)


def _joined(program: Program, statement: Statement) -> Statement | None:
    if len(statement.axes) != 1:
        return None
    column, row = statement.loops
    along, results = Index(_ALONG, column.extent), set(program.outputs.values())
    taken: dict[Tensor, Statement] = {statement.out: statement}

    def expand(expr: Expr) -> Expr | None:
        producer = (
            program.producers.get(expr.tensor) if isinstance(expr, Load) and row in expr.indices else None
        )
        if producer is None or producer.write or producer.out in results or len(taken) >= _MAX_STATEMENTS:
            return None
        assert isinstance(expr, Load)
        body = producer.body
        is_row = (
            isinstance(body, Reduce)
            and expr.indices == {row}
            and [each.extent for each in body.over] == [along.extent]
        )
        is_shared = len(program.consumers[producer.out]) > 1 and producer.out.size >= statement.points
        if (
            not is_in_range(expr)
            or is_shared
            or not (is_row or not any(isinstance(each, Reduce) for each in postorder(body)))
        ):
            return None
        taken[producer.out] = producer
        if not isinstance(body, Reduce):
            return rewrite(value_at(producer, expr), expand)
        moved = dict(zip(producer.axes, expr.subscripts)) | {body.over[0]: affine(along)}
        return build.reduce(body.op, [along], rewrite(substitute(body.body, moved), expand))

    whole = rewrite(statement.body, expand)
    readers = [
        reader for tensor in taken if tensor is not statement.out for reader in program.consumers[tensor]
    ]
    if any(reader.out not in taken for reader in readers):
        return None
    inner = [each for each in postorder(*whole.operands) if isinstance(each, Reduce) and not is_small(each)]
    again = {
        substitute(load, {along: affine(column)})
        for load in loads(*inner)
        if load.subscripts[-1:] == (affine(along),) and row in load.indices
    }
    return replace(statement, body=whole) if again.intersection(loads(whole)) else None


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
