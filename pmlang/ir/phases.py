"""Sums that skip terms by a stride, as a transposed convolution does, taken one phase at a time."""

from __future__ import annotations

from dataclasses import replace

from pmlang.ir import build
from pmlang.ir.affine import affine, renumbered
from pmlang.ir.definitions import Definitions, by_stretches
from pmlang.ir.dense_write import dense_body
from pmlang.ir.expr import Apply, Const, Expr, Index, Reduce, Remainder
from pmlang.ir.guards import bounds, conjuncts, facts, multiples
from pmlang.ir.inline import inline
from pmlang.ir.program import Program, Statement, Write, counters_in
from pmlang.ir.sizes import is_at_most, is_open
from pmlang.ir.traverse import has_loads, substitute, to_affine


@by_stretches
def with_phased_sums(program: Program) -> Program:
    """sum(k, where((y - k) % s == 0, x[(y - k) // s] * w[k], 0)) -> out[s * i + k] += x[i] * w[k], inverted.

    Each position then visits only the taps that reach it, which are one in s.
    """
    if not any(_strided_products(statement.body) for statement in program.statements):
        return program
    program = inline(
        program,
        lambda terms, total, _, uses: bool(
            uses == 1 and terms.out.size == total.points and _strided_products(terms.body)
        ),
    )
    definitions = Definitions.rewriting(program)
    for statement in program.statements:
        definitions.serve(statement)
        if (scatter := as_scatter(statement)) and scatter.write:
            body = dense_body(scatter.out.shape, scatter.axes, scatter.body, scatter.write, definitions)
            statement = statement if body is None else replace(statement, body=build.as_value(body))
        definitions.add(statement)
    return program.with_statements(definitions)


def _strided_products(body: Expr) -> list[Remainder]:
    """If it is a guarded product, or a sum of such, the remainders that the guard wants to be 0."""
    match body.body if isinstance(body, Reduce) and body.op == "add" else body:
        case Apply("where", (guard, Apply("mul"), Const(0))) if not body.can_fail and not has_loads(guard):
            return [found for found in multiples([(guard, True)]) if not is_open(found.divisor)]
    return []


def as_scatter(statement: Statement) -> Statement | None:
    """If it is such a sum, the statement that adds each product to its place instead."""
    total, axes = statement.body, statement.axes
    if statement.write or not isinstance(total, Reduce) or counters_in(total) or not _strided_products(total):
        return None
    guard, product, zero = total.body.operands
    loops, places = [*axes, *total.over], {axis: affine(axis) for axis in axes}
    for remainder in _strided_products(total):
        dividend, stride = remainder.dividend, remainder.divisor
        match [axis for axis in axes if axis in dividend.indices]:
            case [axis] if dividend.is_linear and dividend.coefficient(axis) == 1 and axis in loops:
                first, last = bounds(dividend // stride, facts([(guard, True)]))
            case _:
                return None
        if not is_at_most(first, last):
            return None
        loops[loops.index(axis)] = step = Index(len(axes) + len(total.over) + axis.number, last - first + 1)
        places[axis] = (affine(step) + first) * stride - (dividend - affine(axis))
    tests = [build.within(places[axis], axis.extent) for axis in axes if axis not in loops]
    numbered, moved = renumbered(loops)
    guard, product, *subscripts = (
        substitute(part, moved)
        for part in (
            build.all_of([*tests, *conjuncts(substitute(guard, places))]),
            substitute(product, places),
            *places.values(),
        )
    )
    assert isinstance(zero, Const)
    write = Write(tuple(map(to_affine, subscripts)), zero, "add", guard)
    return Statement(statement.out, numbered, product, write, replace(statement.label, index_names=()))
