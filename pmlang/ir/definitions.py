"""Making one Program from another: naming new statements, renaming old ones, and passing over Loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from itertools import filterfalse, groupby
from typing import Concatenate, ParamSpec, TypeVar

from pmlang.ir import build
from pmlang.ir.affine import Affine, affine, box
from pmlang.ir.dtypes import OPEN
from pmlang.ir.expr import Counter, Expr, Index, Load, Tensor
from pmlang.ir.program import Carry, Label, Loop, Program, Role, Statement, Step, Write, walk
from pmlang.ir.sizes import current, current_shape
from pmlang.ir.traverse import closed, rewrite, substitute


class Definitions:
    """Statements in order. Those that `define` adds get `label`, and are named after it.

    With `is_open`, their types are left to the data.
    """

    def __init__(self, taken: Iterable[str], is_open: bool = False) -> None:
        self.is_open = is_open
        self.label = Label()
        self.statements: dict[Tensor, Statement] = {}
        self._last_suffix = dict.fromkeys(taken, 0)

    @staticmethod
    def rewriting(program: Program) -> Definitions:
        """For the statements that will replace a program's, among which some of its own may stay."""
        return Definitions(tensor.name for tensor in program.tensors)

    def __iter__(self) -> Iterator[Statement]:
        return iter(self.statements.values())

    def add(self, statement: Statement) -> None:
        """Append a statement that already has its name."""
        self.statements[statement.out] = statement

    def serve(self, statement: Statement) -> None:
        """Label what is defined next as a step of this statement."""
        self.label = replace(statement.label, name=statement.out.name, index_names=())

    def unused_name(self, stem: str) -> str:
        name = stem
        while name in self._last_suffix:
            self._last_suffix[stem] += 1
            name = f"{stem}.{self._last_suffix[stem]}"
        self._last_suffix[name] = 0
        return name

    def define(
        self,
        shape: tuple[int, ...],
        axes: tuple[Index, ...],
        body: Expr,
        write: Write | None = None,
        note: str = "",
    ) -> Tensor:
        """Add a statement. `note` marks one that is a step of the labelled operation, not its result."""
        out = Tensor(self.unused_name(self.label.name + note), shape, OPEN if self.is_open else body.dtype)
        label = Label(self.label.name, self.label.layer, (), self.label.source) if note else self.label
        self.add(Statement(out, axes, build.as_value(body), write, label))
        return out

    def tabulate(self, shape: tuple[int, ...], body: Expr, note: str = "") -> Tensor:
        """Add a dense statement, whose body is its element at `box(shape)`."""
        return self.define(shape, box(shape), body, note=note)

    def test(self, program: Program, conditions: Sequence[Tensor]) -> Program | None:
        """The part of a rewritten program that tells whether some boolean scalars all hold.

        It has no labels, so that it can be cached. With nothing to test there is none.
        """
        if not conditions:
            return None
        part = Definitions.rewriting(program.with_statements(self))
        verdict, *others = conditions
        for other in others:
            verdict = part.tabulate((), build.all_of([build.whole(verdict), build.whole(other)]), "passes")
        statements = tuple(replace(statement, label=Label()) for statement in (*self, *part))
        return replace(program, steps=statements, outputs={"passes": verdict}, has_fallback=False).pruned()


class StepDefinitions(Definitions):
    """Definitions among which there may be Loops."""

    def __init__(self, taken: Iterable[str], is_open: bool = False) -> None:
        super().__init__(taken, is_open)
        self.loops: dict[Tensor, Loop] = {}  # by each of its results
        self.counters: dict[Counter, Label] = {}
        self.order: dict[Tensor, int] = {}

    def for_body(self) -> StepDefinitions:
        """Another list of steps, whose names and counters differ from all of these."""
        body = StepDefinitions((), self.is_open)
        body._last_suffix, body.counters, body.label = self._last_suffix, self.counters, self.label
        return body

    def new_counter(self, cap: int) -> Counter:
        counter = Counter(~len(self.counters), cap)
        self.counters[counter] = self.label
        return counter

    def like(self, tensor: Tensor, note: str) -> Tensor:
        """A tensor of the same form and a new name, which is yet to be defined."""
        return Tensor(self.unused_name(tensor.name + note), tensor.shape, tensor.dtype)

    def add(self, statement: Statement) -> None:
        self.order[statement.out] = len(self.order)
        super().add(statement)

    def add_step(self, step: Step) -> None:
        """Append a step. A Loop that has the results of an earlier one takes its place."""
        if isinstance(step, Statement):
            self.add(step)
            return
        place = self.order.get(step.results[0], len(self.order))
        self.order |= dict.fromkeys(step.results, place)
        self.loops |= dict.fromkeys(step.results, step)

    def add_zeros(self, tensor: Tensor) -> Tensor:
        """Define a tensor ahead of every other step."""
        self.add(Statement(tensor, box(tensor.shape), build.constant(0, tensor.dtype), None, self.label))
        self.order[tensor] = -len(self.order)
        return tensor

    def steps_for(self, results: Iterable[Tensor], is_wanted: Callable[[Tensor], bool] = bool) -> list[Step]:
        """The steps that some tensors need, in order, through those that are wanted."""
        pending = list(results)
        seen, found = set(pending), dict[Step, None]()
        while pending:
            if (tensor := pending.pop()) in self.order and is_wanted(tensor):
                step = self.loops.get(tensor) or self.statements[tensor]
                found[step] = None
                pending += filterfalse(seen.__contains__, step.reads)
                seen.update(step.reads)
        return sorted(found, key=lambda step: self.order[step.results[0]])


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
    return _with_ends(statement, lambda tensor: tensors.get(tensor, tensor))  # type: ignore[return-value]


def for_call(program: Program) -> Program:
    """With each open size's value for the call in hand."""
    change = partial(closed, value_of=current)

    def sized(tensor: Tensor) -> Tensor:
        return Tensor(tensor.name, current_shape(tensor.shape), tensor.dtype)

    def sized_step(step: Step) -> Step:
        if isinstance(step, Loop):
            carried = tuple(Carry(*map(sized, carry)) for carry in step.carried)
            counter = Counter(step.counter.number, current(step.counter.extent))
            trips, body = build.as_value(change(step.trips)), tuple(map(sized_step, step.body))
            return Loop(counter, trips, carried, body, step.exit, step.label)
        axes = tuple(Index(axis.number, current(axis.extent)) for axis in step.axes)
        return replace(_with_ends(step.map(change), sized), axes=axes)

    inputs = {sized(tensor): role for tensor, role in program.inputs.items()}
    outputs = {name: sized(tensor) for name, tensor in program.outputs.items()}
    return replace(program, inputs=inputs, steps=tuple(map(sized_step, program.steps)), outputs=outputs)


def _with_ends(statement: Statement, change: Callable[[Tensor], Tensor]) -> Statement:
    """With a change to the tensor that it defines, and to the one that it starts from."""
    write = statement.write
    if write and isinstance(write.base, Tensor):
        write = replace(write, base=change(write.base))
    return Statement(change(statement.out), statement.axes, statement.body, write, statement.label)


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
        defined = {statement.out for statement in statements}
        taken = dict.fromkeys(
            read for statement in statements for read in statement.reads if read not in defined
        )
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
            if is_displaced or (tensor not in defined and tensor not in constants):
                moved[tensor] = Tensor(self._names.unused_name(tensor.name), tensor.shape, tensor.dtype)
        for statement in kept:  # which spares a copy
            source = result.outputs[statement.out.name]
            if source in result.producers and source.name not in outputs and moved.get(source) not in defined:
                moved[source] = statement.out
        self.constants |= {moved.get(tensor, tensor): array for tensor, array in result.constants.items()}
        steps: list[Step] = [renamed(statement, moved) for statement in result.statements]
        for statement in kept:
            source = result.outputs[statement.out.name]
            if moved.get(source, source) is not statement.out:
                steps.append(copy_of(moved.get(source, source), statement.out, statement.label))
        return steps
