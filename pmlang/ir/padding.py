"""Recognising padded loads and their products, and making guarded sums into such products."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from pmlang.ir import build
from pmlang.ir.affine import renumbered
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import kind_of
from pmlang.ir.expr import Apply, Const, Expr, Load, Reduce, Tensor
from pmlang.ir.guards import axis_margins, bounds, conjuncts, facts, operand_guards, tests_of
from pmlang.ir.program import Program, Statement, counters_in
from pmlang.ir.traverse import has_loads, in_order, substitute

_ALWAYS_EXACT = {("f", "f"), ("b", "i")}


def uncast(expr: Expr) -> Expr:
    """Without the outer casts that keep an integer's value, or go from one float to another."""
    while isinstance(expr, Apply) and expr.op == "cast":
        source, target = expr.operands[0].dtype, expr.dtype
        widens = source.kind in "iu" and target.kind == "i" and target.itemsize > source.itemsize
        if not widens and (kind_of(source), kind_of(target)) not in _ALWAYS_EXACT:
            break
        expr = expr.operands[0]
    return expr


class Padding(NamedTuple):
    condition: Expr  # of indices alone
    outcome: bool  # the one that leads to the value
    fill: Const


class View(NamedTuple):
    element: Load
    paddings: list[Padding]


def unpadded(expr: Expr, any_cast: bool = False) -> tuple[Expr, list[Padding]]:
    """What lies under an expression's paddings and exact casts, and the paddings from the outermost in."""
    paddings: list[Padding] = []
    while True:
        match expr := uncast(expr):
            case Apply("cast", (inner,)) if any_cast:
                expr = inner
            case Apply("where", (condition, chosen, Const() as fill)) if not has_loads(condition):
                paddings.append(Padding(condition, True, fill))
                expr = chosen
            case Apply("where", (condition, Const() as fill, other)) if not has_loads(condition):
                paddings.append(Padding(condition, False, fill))
                expr = other
            case _:
                return expr, paddings


def chosen_if(condition: Expr, outcome: bool, value: Expr, other: Expr) -> Expr:
    return build.where(condition, value, other) if outcome else build.where(condition, other, value)


def padded(value: Expr, paddings: list[Padding], fill: float = 0) -> Expr:
    for condition, outcome, _ in reversed(paddings):
        value = chosen_if(condition, outcome, value, build.constant(fill, value.dtype))
    return value


def viewed(expr: Expr) -> View | None:
    """The parts of an expression that only moves or pads a tensor."""
    element, paddings = unpadded(expr)
    return View(element, paddings) if isinstance(element, Load) and not element.can_fail else None


def product_of_views(term: Expr) -> tuple[Expr, Expr] | None:
    match uncast(term):
        case Apply("mul", (first, second)) if viewed(first) and viewed(second):
            return first, second
    return None


def summed_factors(body: Expr) -> tuple[Expr, Expr] | None:
    """The two views, if it is a sum of their products, as a convolution and a matrix product are."""
    return product_of_views(body.body) if isinstance(body, Reduce) and body.op == "add" else None


def padded_load(expr: Expr) -> tuple[Load, Const | None] | None:
    """If `expr` is a load that gives one value outside its tensor and no other: the load and that value."""
    if (view := viewed(expr)) is None:
        return None
    element, guards = view
    if not guards:
        return element, None
    tests = [test for condition, outcome, _ in guards for test in tests_of([(condition, outcome)])]
    if len({fill.value for _, _, fill in guards}) > 1 or any(len(facts([test])) != 1 for test in tests):
        return None
    if any(isinstance(test, Apply) and test.op in ("eq", "ne") for test, _ in tests):
        return None
    margins, subscripts, shape = facts(tests), list(element.subscripts), element.tensor.shape
    for margin in margins:
        if bounds(margin, axis_margins(subscripts, shape))[0] < 0:
            # On an axis of one element the subscript is 0, and only the guard says what it was.
            spare = [axis for axis, size in enumerate(shape) if size == 1 and not subscripts[axis].terms]
            if not spare or not (margin.high == 0 or -margin in margins):
                return None
            subscripts[spare[-1]] = margin
    return Load(element.tensor, tuple(subscripts)), guards[0].fill


def padded_product(term: Expr) -> Expr | None:
    """where(p, a * b, 0) -> where(p, a, 0) * b, if each factor has an index of its own, and p only a's.

    The two are equal only where b is finite, so whoever uses the second form must test for that.
    """
    match term:
        case Apply("where", (guard, Apply("mul", (a, b)), Const(0) as zero)) if not has_loads(guard):
            if term.can_fail or counters_in(term) or a.indices <= b.indices or b.indices <= a.indices:
                return None
            for guarded, plain in ((a, b), (b, a)):
                shared = build.all_of([test for test in conjuncts(guard) if test.indices <= plain.indices])
                plain = build.where(shared, plain, zero)
                if guard.indices <= guarded.indices and _stays_in_range(plain):
                    return build.apply("mul", build.where(guard, guarded, zero), plain)
    return None


def _stays_in_range(root: Expr) -> bool:
    pending: list[tuple[Expr, tuple[tuple[Expr, bool], ...]]] = [(root, ())]
    for expr, guards in pending:
        if isinstance(expr, Load):
            spans = [bounds(position, facts(guards)) for position in expr.subscripts]
            if any(low < 0 or high >= extent for (low, high), extent in zip(spans, expr.tensor.shape)):
                return False
        elif isinstance(expr, Apply):
            pending += [
                path for path in zip(expr.operands, operand_guards(expr, guards)) if path not in pending
            ]
    return True


def with_padding(program: Program) -> tuple[Program, Program | None]:
    """The program with every guarded product padded, and one that tests whether that keeps its values.

    Integers need no test, and nor does anything with `fast_math`.
    """
    if program.loops:  # a test would have to run them
        return program, None
    definitions = Definitions.rewriting(program)
    is_finite: dict[Expr, Tensor] = {}
    for statement in program.statements:
        body = statement.body
        product = padded_product(body.body if isinstance(body, Reduce) else body)
        if product is None or not _is_summed(statement, program):
            definitions.add(statement)
            continue
        body = Reduce("add", body.over, product) if isinstance(body, Reduce) else product
        definitions.add(replace(statement, body=body))
        factor = product.operands[1]
        if kind_of(factor.dtype) in "fc" and not program.fast_math and factor not in is_finite:
            definitions.serve(statement)
            is_finite[factor] = definitions.tabulate((), _is_finite_everywhere(factor), ".is_finite")
    tests = list(is_finite.values())
    rewritten = program.with_statements(statement for statement in definitions if statement.out not in tests)
    return rewritten, definitions.test(program, tests)


def _is_summed(statement: Statement, program: Program) -> bool:
    """Whether it is a sum, or the terms of one."""
    if isinstance(statement.body, Reduce) or statement.write:
        return isinstance(statement.body, Reduce) and statement.body.op == "add" and not statement.write
    readers = program.consumers.get(statement.out, [])
    is_read_by_sums = all(isinstance(reader.body, Reduce) and reader.body.op == "add" for reader in readers)
    return is_read_by_sums and statement.out not in program.outputs.values()


def _is_finite_everywhere(factor: Expr) -> Expr:
    over, moved = renumbered(in_order(factor.indices))
    size = build.apply("abs", substitute(factor, moved))
    return build.reduce("min", over, build.apply("lt", size, build.constant(math.inf, size.dtype)))
