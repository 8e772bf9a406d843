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
from pmlang.ir.dtypes import FLOAT32
from pmlang.ir.expr import Apply, Const, Expr, Load, Reduce, Tensor
from pmlang.ir.guards import bounds, conjuncts, facts, operand_guards
from pmlang.ir.program import Program, Statement
from pmlang.ir.traverse import has_loads, in_order, substitute

# The output of `with_padding` that is 0 if the other outputs are right.
SPOILT = "\0spoilt"


def padded_product(term: Expr) -> Expr | None:
    """where(p, a * b, 0) -> where(p, a, 0) * b, if each factor has an index of its own, and p only a's."""
    match term:
        case Apply("where", (guard, Apply("mul", (a, b)), Const(0) as zero)) if not has_loads(guard):
            if term.can_fail or a.indices <= b.indices or b.indices <= a.indices:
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


def with_padding(program: Program) -> Program:
    """The program with every guarded product padded, and with the output SPOILT if that can change a value.

    It can't for integers, and with `fast_math` it is allowed to.
    """
    definitions = Definitions.rewriting(program)
    tested: set[Expr] = set()
    spoilt: Tensor | None = None
    for statement in program.statements:
        body = statement.body
        product = padded_product(body.body if isinstance(body, Reduce) else body)
        if product is None or not _is_summed(statement, program):
            definitions.add(statement)
            continue
        body = Reduce("add", body.over, product) if isinstance(body, Reduce) else product
        definitions.add(replace(statement, body=body))
        factor = product.operands[1]
        if factor.dtype.kind in "fc" and not program.fast_math and factor not in tested:
            tested.add(factor)
            definitions.serve(statement)
            spoilt = _spoilt_by(factor, spoilt, definitions)
    outputs = {**program.outputs, SPOILT: spoilt} if spoilt else program.outputs
    return replace(program, statements=tuple(definitions), outputs=outputs)


def _is_summed(statement: Statement, program: Program) -> bool:
    """Whether it is a sum, or the terms of one."""
    if isinstance(statement.body, Reduce) or statement.write:
        return isinstance(statement.body, Reduce) and statement.body.op == "add" and not statement.write
    readers = program.consumers.get(statement.out, [])
    is_read_by_sums = all(isinstance(reader.body, Reduce) and reader.body.op == "add" for reader in readers)
    return is_read_by_sums and statement.out not in program.outputs.values()


def _spoilt_by(factor: Expr, earlier: Tensor | None, definitions: Definitions) -> Tensor:
    """How many of the factor's elements aren't finite, added to the earlier count."""
    indices = in_order(factor.indices)
    over = box([index.extent for index in indices])
    element = substitute(factor, dict(zip(indices, map(affine, over))))
    is_finite = build.apply("lt", build.apply("abs", element), build.constant(math.inf, element.dtype))
    count = build.where(is_finite, build.constant(0, FLOAT32), build.constant(1, FLOAT32))
    total = definitions.tabulate((), build.reduce("add", over, count), ".spoilt")
    if earlier is None:
        return total
    return definitions.tabulate((), build.apply("add", Load(earlier, ()), Load(total, ())), ".spoilt")
