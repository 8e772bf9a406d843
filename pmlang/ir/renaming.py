"""Steps with other tensors and counters in the place of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from pmlang.ir import build
from pmlang.ir.affine import Affine, affine
from pmlang.ir.definitions import StepDefinitions
from pmlang.ir.expr import Counter, Expr, Index, Load, Tensor
from pmlang.ir.program import Carry, Loop, Program, Statement, Step, walk
from pmlang.ir.sizes import current, current_shape
from pmlang.ir.traverse import closed, rewrite, substitute

AnyStep = TypeVar("AnyStep", bound=Step)


def renamed(
    step: AnyStep,
    tensors: Mapping[Tensor, Tensor],
    values: Mapping[Index, Affine] | None = None,
    counters: Mapping[Counter, Counter] | None = None,
) -> AnyStep:
    """`values` are for the counters in expressions, and `counters` for those of the Loops themselves."""
    change = partial(with_tensors, tensors=tensors, values=values)
    if isinstance(step, Loop):
        return replace(
            step,
            counter=(counters or {}).get(step.counter, step.counter),
            trips=build.as_value(change(step.trips)),
            carried=tuple(
                Carry(*(tensors.get(tensor, tensor) for tensor in carry)) for carry in step.carried
            ),
            body=tuple(renamed(inner, tensors, values, counters) for inner in step.body),
            exit=step.exit and tensors.get(step.exit, step.exit),
        )
    assert isinstance(step, Statement)
    statement = step.map(change) if values or not tensors.keys().isdisjoint(step.reads) else step
    write = statement.write
    if write and isinstance(write.base, Tensor):
        write = replace(write, base=tensors.get(write.base, write.base))
    return replace(statement, out=tensors.get(step.out, step.out), write=write)  # type: ignore[return-value]


def for_call(program: Program) -> Program:
    """With each open size's value for the call in hand."""
    change = partial(closed, value_of=current)

    def tensor(own: Tensor) -> Tensor:
        return Tensor(own.name, current_shape(own.shape), own.dtype)

    def step(own: Step) -> Step:
        if isinstance(own, Loop):
            carried = tuple(Carry(*map(tensor, carry)) for carry in own.carried)
            counter, trips = Counter(own.counter.number, current(own.counter.extent)), change(own.trips)
            return Loop(
                counter, build.as_value(trips), carried, tuple(map(step, own.body)), own.exit, own.label
            )
        own = own.map(change)
        write = own.write
        if write and isinstance(write.base, Tensor):
            write = replace(write, base=tensor(write.base))
        axes = tuple(Index(axis.number, current(axis.extent)) for axis in own.axes)
        return replace(own, out=tensor(own.out), axes=axes, write=write)

    inputs = {tensor(own): role for own, role in program.inputs.items()}
    outputs = {name: tensor(own) for name, own in program.outputs.items()}
    return replace(program, inputs=inputs, steps=tuple(map(step, program.steps)), outputs=outputs)


def with_tensors(
    root: Expr, tensors: Mapping[Tensor, Tensor], values: Mapping[Index, Affine] | None = None
) -> Expr:
    def moved(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.tensor in tensors:
            return Load(tensors[expr.tensor], expr.subscripts)
        return None

    return substitute(rewrite(root, moved), values or {})


def copied(
    steps: Sequence[Step],
    tensors: dict[Tensor, Tensor],
    values: Mapping[Index, Affine],
    definitions: StepDefinitions,
    note: str,
) -> list[Step]:
    """Steps that do the same under new names, which are added to `tensors`."""
    counters = {}
    for step in walk(steps):
        currents = [carry.current for carry in step.carried] if isinstance(step, Loop) else []
        tensors |= {tensor: definitions.like(tensor, note) for tensor in (*step.results, *currents)}
        if isinstance(step, Loop):
            counters[step.counter] = definitions.new_counter(step.counter.extent)
    moved: dict[Index, Affine] = {**values, **{old: affine(new) for old, new in counters.items()}}
    return [renamed(step, tensors, moved, counters) for step in steps]
