"""Putting a Program in the form in which each statement shows its operands."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pmlang.ir import Index, Load, Program, Reduce, Statement, Tensor, affine, box
from pmlang.ir.build import as_value, load
from pmlang.ir.dtypes import is_float
from pmlang.ir.inline import inline
from pmlang.ir.padding import padded_product, product_of_views, viewed
from pmlang.ir.traverse import replace_parts, substitute
from pmlang.passes.quantize.operands import has_one_use, is_aligned, is_one_to_one, is_view


def exposed(program: Program) -> Program:
    """Views are written into their readers, and the terms of a reduction into the reduction."""

    def policy(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        view = viewed(reader.body.body) if uses == 1 and isinstance(reader.body, Reduce) else None
        is_term = (
            view is not None
            and view.element is load
            and (not view.paddings or product_of_views(producer.body) is not None)
        )
        is_product = (
            product_of_views(producer.body) is not None or getattr(producer.body, "op", "") == "square"
        )
        return is_term and (is_product or _expands(producer))

    def is_free(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        is_negation = getattr(producer.body, "op", "") == "neg" and is_float(producer.out.dtype)
        is_choice = getattr(reader.body, "op", "") == "where" and not is_aligned(load, reader)
        return is_view(producer) or (is_negation and is_choice)  # as in a rotation's other half

    flattened = inline(_aligned(program), is_free)
    summed = inline(flattened, policy)
    return _aligned(summed.with_statements(map(_with_guard_on_a_factor, summed.statements)))


def _with_guard_on_a_factor(statement: Statement) -> Statement:
    body = statement.body
    if isinstance(body, Reduce) and body.op == "add" and (term := padded_product(body.body)):
        return replace(statement, body=Reduce("add", body.over, term))
    return statement


def _aligned(program: Program) -> Program:
    """Give a result that is read once, and whole, the axes of its reader. A copy of it then is it."""
    statements = dict(program.producers)
    for out in reversed(list(statements)):
        if (reader := statements.get(out)) is None:
            continue
        while isinstance(reader.body, Load) and _can_align(reader.body, reader, program):
            reader = _on_axes(statements.pop(reader.body.tensor), reader.body, reader.axes, reader.out)
        for access in reader.loads:
            if not is_aligned(access, reader) and _can_align(access, reader, program):
                moved = Tensor(access.tensor.name, reader.out.shape, access.dtype)
                statements[access.tensor] = _on_axes(statements[access.tensor], access, reader.axes, moved)
                reader = reader.map(partial(replace_parts, values={access: load(moved, reader.axes)}))
        statements[out] = reader
    return program.with_statements(statements.values())


def _can_align(element: Load, reader: Statement, program: Program) -> bool:
    producer = program.producers.get(element.tensor)
    if not producer or producer.write or reader.write or isinstance(reader.body, Reduce):
        return False
    most = 1 if is_view(reader) else len(reader.axes)  # a view that cuts an axis up would leave lanes idle
    if not all(subscript.is_linear and len(subscript.terms) <= most for subscript in element.subscripts):
        return False
    is_inside = all(
        subscript.low == 0 and subscript.high == n - 1
        for subscript, n in zip(element.subscripts, element.tensor.shape)
    )
    is_whole = is_inside and is_one_to_one(element.subscripts, element.tensor.shape, reader)
    return is_whole and has_one_use(element.tensor, program)


def _on_axes(producer: Statement, element: Load, axes: tuple[Index, ...], out: Tensor) -> Statement:
    body, values = producer.body, dict(zip(producer.axes, element.subscripts))
    if isinstance(body, Reduce):
        over = box([index.extent for index in body.over], len(axes))
        values |= zip(body.over, map(affine, over))
        body = Reduce(body.op, over, as_value(substitute(body.body, values)))
    else:
        body = as_value(substitute(body, values))
    names = dict(zip(producer.loops, producer.label.index_names))
    own = {
        value.terms[0][0]: names.get(index, "") for index, value in values.items() if len(value.terms) == 1
    }
    moved = Statement(out, axes, body)
    return replace(
        moved, label=replace(producer.label, index_names=tuple(own.get(index, "") for index in moved.loops))
    )


def _expands(statement: Statement) -> bool:
    return all(statement.out.size > tensor.size for tensor in statement.reads)
