"""Keeping the elements that later steps read of an array, so that a write can be made where it lies."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from pmlang.ir import Expr, Load, Statement, Tensor, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.build import TRUE
from pmlang.ir.definitions import Definitions, copy_of, renamed
from pmlang.ir.guards import is_in_range, paths_to
from pmlang.ir.program import Step
from pmlang.ir.traverse import loads, own_indices, replace_parts, substitute


def successors(step: Step) -> dict[Tensor, Tensor]:
    """What each tensor that a step could overwrite would become."""
    if isinstance(step, Statement):
        return {step.write.base: step.out} if step.write and isinstance(step.write.base, Tensor) else {}
    return {carry.initial: carry.final for carry in reversed(step.carried) if carry.initial not in step.free}


def spared(
    tensor: Tensor, writer: Step, later: Sequence[Step], names: Definitions
) -> tuple[list[Statement], list[Step]]:
    """Copies, to go before a tensor's writer, of what later steps need of it; and those reading them."""
    unready = {result for step in (writer, *later) for result in step.results}
    steps: list[Step] = []
    whole: Tensor | None = None
    names.statements.clear()
    for step in later:
        if tensor in step.reads:
            sliced = None
            if isinstance(step, Statement) and not (step.write and step.write.base is tensor):
                names.serve(step)
                sliced = _with_snapshot(step, tensor, unready, names)
            if sliced is None and whole is None:
                whole = Tensor(names.unused_name(f"{tensor.name}.old"), tensor.shape, tensor.dtype)
                names.add(copy_of(tensor, whole, step.label))
            step = sliced or renamed(step, {tensor: whole or tensor})
        steps.append(step)
    return list(names), steps


def _with_snapshot(
    statement: Statement, tensor: Tensor, unready: Collection[Tensor], definitions: Definitions
) -> Statement | None:
    """The statement reading copies of just the elements that it needs of a tensor, which are defined now.

    None if they can't be told without some `unready` tensors, or are as many as the whole.
    """
    guard = statement.write.guard if statement.write else TRUE
    conditions: dict[Load, Expr] = {}
    for load, guards in paths_to(
        tensor, [statement.body, *(statement.write.subscripts if statement.write else ())], guard
    ):
        if guards is None:
            return None
        reached: Expr = TRUE
        for test, outcome in () if is_in_range(load) else reversed(guards):
            passes = test if outcome else build.negate(test)
            reached = passes if reached is TRUE else build.where(passes, reached, build.FALSE)
        conditions[load] = build.apply("or_", conditions.get(load, build.FALSE), reached)
    values = {load: build.where(own, load, build.constant(0, load.dtype)) for load, own in conditions.items()}
    is_ready = not any(load.tensor in unready for load in loads(*values.values()))
    if not is_ready or sum(points(own_indices(value)) for value in values.values()) >= tensor.size:
        return None
    copies: dict[Expr, Expr] = {}
    for load, value in values.items():
        indices = own_indices(value)
        shape = tuple(index.extent for index in indices)
        body = substitute(value, dict(zip(indices, map(affine, box(shape)))))
        copies[load] = build.load(definitions.tabulate(shape, body, ".old"), indices)
    return statement.map(partial(replace_parts, values=copies))
