"""Bounds on how often a thread's loops go round.

Mesa's software driver ends them silently past 65,535, and a system resets a GPU that stays in them too long.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from pmlang.backends.gpu import library
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.sweeps import group_length
from pmlang.backends.kernel.form import is_small
from pmlang.ir import Apply, Expr, Reduce
from pmlang.ir.affine import points


def trips(roots: Iterable[Expr], capabilities: Capabilities, ready: Collection[Expr] = ()) -> int:
    """For one evaluation of some expressions by one thread, where those that are `ready` cost nothing."""
    total, seen, pending = 0, set(ready), list(roots)
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Reduce):
            rounds = 0 if is_small(expr) else points(expr.over) // group_length(expr.over) + 1
            total += rounds + points(expr.over) * trips([expr.body], capabilities, ready)
            continue
        pending += expr.operands
        if isinstance(expr, Apply):
            name = f"{expr.op}_{capabilities.register(expr.operands[0].dtype)}"
            called = library.needed_by(f"{name}(") if name in library.functions() else []
            total += sum(library.LOOP_TRIPS.get(each, 0) for each in called)
    return total
