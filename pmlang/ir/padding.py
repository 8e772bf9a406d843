"""Moving a guard from a product onto one factor, which makes a guarded sum a plain matrix product.

where(p, a * b, 0) and where(p, a, 0) * b are equal only where b is finite, so whoever uses the second
form must test for that.
"""

from __future__ import annotations

import math
from dataclasses import replace

from pmlang.ir import build
from pmlang.ir.affine import affine, box
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import kind_of
from pmlang.ir.expr import Apply, Const, Expr, Load, Reduce, Tensor
from pmlang.ir.guards import bounds, conjuncts, facts, operand_guards
from pmlang.ir.program import Program, Statement, counters_in
from pmlang.ir.traverse import has_loads, in_order, substitute


def padded_product(term: Expr) -> Expr | None:
    """where(p, a * b, 0) -> where(p, a, 0) * b, if each factor has an index of its own, and p only a's."""
    match term:
        case Apply("where", (guard, Apply("mul", (a, b)), Const(0) as zero)) if not has_loads(guard):
            if term.can_fail or counters_in(term) or a.indices <= b.indices or b.indices <= a.indices:
                return None
            for padded, plain in ((a, b), (b, a)):
                own = build.all_of([test for test in conjuncts(guard) if test.indices <= plain.indices])
                plain = build.where(own, plain, zero)
                if guard.indices <= padded.indices and _stays_in_range(plain):
                    return build.apply("mul", build.where(guard, padded, zero), plain)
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
    padded = program.with_statements(statement for statement in definitions if statement.out not in tests)
    return padded, definitions.test(program, tests)


def _is_summed(statement: Statement, program: Program) -> bool:
    """Whether it is a sum, or the terms of one."""
    if isinstance(statement.body, Reduce) or statement.write:
        return isinstance(statement.body, Reduce) and statement.body.op == "add" and not statement.write
    readers = program.consumers.get(statement.out, [])
    is_read_by_sums = all(isinstance(reader.body, Reduce) and reader.body.op == "add" for reader in readers)
    return is_read_by_sums and statement.out not in program.outputs.values()


def _is_finite_everywhere(factor: Expr) -> Expr:
    indices = in_order(factor.indices)
    over = box([index.extent for index in indices])
    size = build.apply("abs", substitute(factor, dict(zip(indices, map(affine, over)))))
    return build.reduce("min", over, build.apply("lt", size, build.constant(math.inf, size.dtype)))
