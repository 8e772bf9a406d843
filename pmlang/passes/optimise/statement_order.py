"""Ordering statements so that fewer values are alive at once."""

from __future__ import annotations

from pmlang.ir import Program, Tensor
from pmlang.ir.inline import is_elementwise


def finish_early(program: Program) -> Program:
    """Move the elementwise statements that end a program up to the last other statement that they need.

    A step of training lists its updates last. A back end that fuses each with the sum that gives its
    gradient would otherwise keep every layer's activations and gradients to the end.
    """
    tail: set[Tensor] = set()
    for statement in reversed(program.statements):
        readers = program.consumers.get(statement.out, ())
        if is_elementwise(statement) and all(reader.out in tail for reader in readers):
            tail.add(statement.out)
    times: dict[Tensor, int] = {}
    for position, statement in enumerate(program.statements):
        ready = max((times.get(tensor, -1) for tensor in statement.reads), default=-1)
        times[statement.out] = ready if statement.out in tail else position
    for statement in reversed(program.statements):  # and no sooner than its first reader wants it
        if statement.out in tail and statement.out in program.consumers:
            times[statement.out] = min(times[reader.out] for reader in program.consumers[statement.out])
    return program.with_statements(
        sorted(program.statements, key=lambda step: (times[step.out], step.out in tail))
    )
