"""What `attention` and `two_way` share: each joins several statements into one whose reductions nest.

That breaks a Program's rule of one reduction to a statement, so only fusion may be given the result.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from pmlang.ir import Program, Reduce, Role, Statement
from pmlang.ir.traverse import postorder
from pmlang.passes.precompute import static_tensors
from pmlang.passes.simplify import without_dead_code


def reductions_of_data(program: Program) -> list[Statement]:
    """The dense reductions that depend on what each call is given, which the host never computes."""
    fixed = static_tensors(program, [each for each, role in program.inputs.items() if role is not Role.DATA])
    return [
        each
        for each in program.statements
        if isinstance(each.body, Reduce) and not each.write and each.out not in fixed
    ]


def with_joined(program: Program, joined: Mapping[Statement, Statement]) -> Program:
    """With some statements replaced, and without those that they took in."""
    if not joined:
        return program
    return without_dead_code(program.with_statements(joined.get(each, each) for each in program.statements))


@lru_cache(maxsize=64)  # fusion asks about a reader once for each of its loads
def is_joined(statement: Statement) -> bool:
    body = statement.body
    return body.depth > 3 and any(isinstance(each, Reduce) for each in postorder(*body.operands))
