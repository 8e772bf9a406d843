"""Substituting elementwise statements into their readers, so that their values are never stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from pmlang.ir.affine import points
from pmlang.ir.definitions import by_stretches
from pmlang.ir.expr import Apply, Checked, Expr, Load, Reduce, Tensor
from pmlang.ir.program import Program, Statement
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import postorder, rewrite, substitute

# Expressions stay shallow enough for evaluators and renderers to recurse over them.
MAX_DEPTH = 48
_WORTH_RECOMPUTING = 8
_SMALL = 512  # elements of sources, below which storing any result of theirs costs little

# (producer, reader, the load, the number of distinct loads of the producer in the program)
Policy = Callable[[Statement, Statement, Load, int], bool]


def is_elementwise(statement: Statement) -> bool:
    return statement.write is None and not isinstance(statement.body, Reduce)


def value_at(producer: Statement, load: Load) -> Expr:
    """What a load of an elementwise statement's result would give."""
    return substitute(producer.body, dict(zip(producer.axes, load.subscripts)))


@heuristic
def saves_work(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
    """Inline views, values that are read once, and values far larger than what they are made from."""
    if not isinstance(producer.body, Apply):
        return True
    if uses == 1 and points(load.indices.difference(reader.counters)) <= producer.out.size:
        return True
    return expands(producer)


def expands(statement: Statement) -> bool:
    """Whether its result is far larger than what it is made from."""
    share = hint(statement.out.size) / _WORTH_RECOMPUTING
    return share > _SMALL and share > sum(hint(tensor.size) for tensor in statement.reads)


@by_stretches
def inline(program: Program, policy: Policy = saves_work) -> Program:
    uses = Counter(load.tensor for statement in program.statements for load in statement.loads)
    uses.update(program.outputs.values())
    candidates: dict[Tensor, Statement] = {}

    def expand(reader: Statement, expr: Expr) -> Expr | None:
        if not isinstance(expr, Load) or (producer := candidates.get(expr.tensor)) is None:
            return None
        if producer.body.depth + reader.body.depth > MAX_DEPTH:
            return None
        if not policy(producer, reader, expr, uses[expr.tensor]):
            return None
        value = value_at(producer, expr)
        # A gather from a broadcast value would lose its range check.
        return None if expr.can_fail and not _checks(expr) <= _checks(value) else value

    statements = []
    for statement in program.statements:
        if any(tensor in candidates for tensor in statement.reads):
            statement = statement.map(partial(rewrite, rule=partial(expand, statement)))
        if program.in_loop and statement.write:  # a later read of its base would force a copy
            base = statement.write.base
            candidates = {out: producer for out, producer in candidates.items() if base not in producer.reads}
        if is_elementwise(statement) and statement.out.size:
            candidates[statement.out] = statement
        statements.append(statement)
    return program.with_statements(statements).pruned()


def _checks(root: Expr) -> set[Checked]:
    return {expr for expr in postorder(root) if isinstance(expr, Checked)}
