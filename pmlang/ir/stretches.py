"""Running a pass that knows only straight-line Programs on each loop-free stretch of one that has Loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import wraps
from itertools import groupby
from typing import Concatenate, ParamSpec

from pmlang.ir import build
from pmlang.ir.affine import box
from pmlang.ir.definitions import Definitions
from pmlang.ir.expr import Tensor
from pmlang.ir.program import Label, Loop, Program, Role, Statement, Step
from pmlang.ir.renaming import renamed

Settings = ParamSpec("Settings")


def map_stretches(program: Program, transform: Callable[[Program], Program]) -> Program:
    """The program with each run of statements between, around and inside its Loops transformed.

    A stretch is a Program whose inputs are the tensors that it takes from outside, and whose outputs, by
    their own names, are those that are needed later. The transform may add constants, and no inputs.
    """
    if not program.loops:
        return transform(program)
    mapper = _Mapper(program.pruned(), transform)
    steps = mapper.block(mapper.program.steps, program.outputs.values(), in_loop=False)
    return replace(replace(program, steps=steps, constants=mapper.constants).pruned(), inputs=program.inputs)


def by_stretches(
    transform: Callable[Concatenate[Program, Settings], Program],
) -> Callable[Concatenate[Program, Settings], Program]:
    """Decorates a pass, so that it takes Programs with Loops."""

    @wraps(transform)
    def mapped(program: Program, /, *args: Settings.args, **kwargs: Settings.kwargs) -> Program:
        return map_stretches(program, lambda stretch: transform(stretch, *args, **kwargs))

    return mapped


def copy_of(source: Tensor, out: Tensor, label: Label) -> Statement:
    axes = box(out.shape)
    return Statement(out, axes, build.load(source, axes), None, replace(label, index_names=()))


class _Mapper:
    def __init__(self, program: Program, transform: Callable[[Program], Program]) -> None:
        self.program, self.constants = program, dict(program.constants)
        self._transform, self._names = transform, Definitions.rewriting(program)

    def block(self, steps: Sequence[Step], results: Collection[Tensor], in_loop: bool) -> tuple[Step, ...]:
        last_use = {tensor: position for position, step in enumerate(steps) for tensor in step.reads}
        last_use |= dict.fromkeys(results, len(steps))
        mapped: list[Step] = []
        end = 0
        for _, group in groupby(steps, type):
            run = list(group)
            end += len(run)
            mapped += [
                replace(loop, body=self.block(loop.body, loop.trip_results, in_loop=True))
                for loop in run
                if isinstance(loop, Loop)
            ]
            if statements := [step for step in run if isinstance(step, Statement)]:
                kept = [statement for statement in statements if last_use.get(statement.out, 0) >= end]
                mapped += self._stretch(statements, kept, in_loop)
        return tuple(mapped)

    def _stretch(
        self, statements: Sequence[Statement], kept: Sequence[Statement], in_loop: bool
    ) -> list[Step]:
        own = {statement.out for statement in statements}
        taken = dict.fromkeys(read for statement in statements for read in statement.reads if read not in own)
        constants = {tensor: self.constants[tensor] for tensor in taken if tensor in self.constants}
        roles = {t: self.program.inputs.get(t, Role.DATA) for t in taken if t not in constants}
        outputs = {statement.out.name: statement.out for statement in kept}
        stretch = replace(self.program, inputs=roles, steps=tuple(statements), constants=constants)
        result = self._transform(replace(stretch, outputs=outputs, in_loop=in_loop))

        # A new name may be another stretch's. A result that was merged or folded is defined here again.
        moved: dict[Tensor, Tensor] = {}
        for tensor in (*result.constants, *result.producers):
            is_displaced = tensor.name in outputs and (
                tensor in result.constants or result.outputs[tensor.name] is not tensor
            )
            if is_displaced or (tensor not in own and tensor not in constants):
                moved[tensor] = Tensor(self._names.unused_name(tensor.name), tensor.shape, tensor.dtype)
        for statement in kept:  # which spares a copy
            source = result.outputs[statement.out.name]
            if source in result.producers and source.name not in outputs and moved.get(source) not in own:
                moved[source] = statement.out
        self.constants |= {moved.get(tensor, tensor): array for tensor, array in result.constants.items()}
        steps: list[Step] = [renamed(statement, moved) for statement in result.statements]
        for statement in kept:
            source = result.outputs[statement.out.name]
            if moved.get(source, source) is not statement.out:
                steps.append(copy_of(moved.get(source, source), statement.out, statement.label))
        return steps
