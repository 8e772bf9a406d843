"""A Program's Loops as repeated runs of kernels, with each carried array in one buffer throughout."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pmlang.backends.kernel.form import Kernel, flat, flat_load
from pmlang.backends.kernel.states import LoopJournals, Update
from pmlang.ir import (
    Affine,
    Expr,
    Index,
    Label,
    Load,
    Program,
    Reduce,
    Role,
    Statement,
    Tensor,
    Write,
    affine,
    box,
    build,
)
from pmlang.ir.affine import points
from pmlang.ir.definitions import Definitions, copy_of, renamed
from pmlang.ir.dtypes import INT64
from pmlang.ir.expr import Symbol
from pmlang.ir.program import Loop, Step
from pmlang.ir.traverse import rewrite, substitute
from pmlang.passes.loops import independent_counters
from pmlang.passes.loops.arrays import spared, successors


class Repeat(NamedTuple):
    """A Loop whose body is kernels. They read its counter from a tensor of its own. Tensors are flat."""

    counter: Symbol
    trips: Expr
    exit: Load | None
    body: list[Kernel | Repeat]
    label: Label
    is_independent: bool = False  # whether no trip touches an element that another writes


def kernels_in(work: Sequence[Kernel | Repeat]) -> Iterator[Kernel]:
    for item in work:
        yield from kernels_in(item.body) if isinstance(item, Repeat) else [item]


# The kernels of a loop-free Program, whose last statement may overwrite the given bases.
Compile = Callable[[Program, Collection[Tensor]], list[Kernel]]


def sequenced(
    program: Program, compile_stretch: Compile, updates_states: bool
) -> tuple[list[Kernel | Repeat], list[tuple[Tensor, Tensor]], list[Update]]:
    """Its work in order, pairs of flat tensors of which the second takes over the first's buffer, and the
    states that its Loops write where they lie.
    """
    if not program.loops:
        return [*compile_stretch(program, ())], [], []
    sequencer = _Sequencer(program, compile_stretch, updates_states)
    return sequencer.work, sequencer.same_buffer, sequencer.journals.updates


class _Sequencer:
    def __init__(self, program: Program, compile_stretch: Compile, updates_states: bool) -> None:
        self._program, self._compile = program, compile_stretch
        self._names = Definitions.rewriting(program)
        self._independent = independent_counters(program)
        self.journals = LoopJournals(program if updates_states else replace(program, inputs={}), self._names)
        self.same_buffer: list[tuple[Tensor, Tensor]] = []
        states = {tensor for tensor in program.inputs if tensor in self.journals}
        self.work = self._block(list(program.steps), set(program.outputs.values()), states, {})

    def _fresh(self, like: Tensor, note: str) -> Tensor:
        return Tensor(self._names.unused_name(like.name + note), like.shape, like.dtype)

    def _block(
        self, steps: list[Step], results: set[Tensor], owned: set[Tensor], counters: Mapping[Index, Affine]
    ) -> list[Kernel | Repeat]:
        """`owned` are the tensors from outside that it may overwrite."""
        steps = [
            step.map(partial(substitute, values=counters)) if isinstance(step, Statement) else step
            for step in steps
        ]
        owned = owned.union(*(step.results for step in steps)) - results
        work: list[Kernel | Repeat] = []
        stretch: list[Statement] = []
        while steps:
            step, *steps = steps
            overwritten = self._overwritten(step, owned, in_loop=bool(counters))
            if isinstance(step, Loop):
                before, step = self.journals.entering(step, overwritten, is_outermost=not counters)
                stretch += before
            elif any(base in self.journals for base in overwritten):
                steps.insert(0, note := self.journals.noting(step, counters))
                owned.update(successors(note))
            for tensor in overwritten:
                copies, steps = spared(tensor, step, steps, self._names)
                stretch += copies
            if isinstance(step, Statement):
                stretch.append(step)
                self.same_buffer += [(flat(base), flat(step.out)) for base in overwritten]
            else:
                step = self._with_own_initials(step, overwritten, stretch)
            if overwritten or isinstance(step, Loop) or not steps:
                later = [*steps, *([step] if isinstance(step, Loop) else [])]
                needed = results.union(self.journals.tensors, *(own.reads for own in later))
                work += self._stretch(stretch, needed, overwritten if isinstance(step, Statement) else [])
                stretch = []
            if isinstance(step, Loop):
                work.append(self._repeat(step, counters))
        return work

    def _overwritten(self, step: Step, owned: Collection[Tensor], in_loop: bool) -> list[Tensor]:
        """Outside loops, a write is better fused with its neighbours, unless that would copy a state."""
        is_wanted = in_loop or isinstance(step, Loop) or step.out in self.journals.tensors
        return [base for base in successors(step) if base in owned and (is_wanted or base in self.journals)]

    def _stretch(self, statements: list[Statement], needed: set[Tensor], dead: list[Tensor]) -> list[Kernel]:
        own = {statement.out for statement in statements}
        inputs = {read: Role.DATA for statement in statements for read in statement.reads if read not in own}
        needed = needed | {  # inside a write to the array that it folds, it would force a copy of the results
            fold.out
            for fold in statements
            if isinstance(fold.body, Reduce) and any(base in fold.reads for base in dead)
            if points(fold.axes) < points(statements[-1].axes)
        }
        outputs = {statement.out.name: statement.out for statement in statements if statement.out in needed}
        return self._compile(Program(self._program.name, inputs, tuple(statements), outputs).pruned(), dead)

    def _with_own_initials(self, loop: Loop, overwritten: list[Tensor], stretch: list[Statement]) -> Loop:
        carried, unclaimed = [], set(overwritten)
        for carry in loop.carried:
            if carry.initial in unclaimed:
                unclaimed.remove(carry.initial)
            else:
                stretch.append(copy_of(carry.initial, self._fresh(carry.initial, ".copy"), loop.label))
                carry = carry._replace(initial=stretch[-1].out)
            carried.append(carry)
        return replace(loop, carried=tuple(carried))

    def _repeat(self, loop: Loop, counters: Mapping[Index, Affine]) -> Repeat:
        counter = Symbol(
            build.load(Tensor(self._names.unused_name("counter"), (1,), INT64), [0]), loop.counter.extent
        )
        body, results = _ending_in_place(loop, self._fresh)
        for carry in loop.carried:
            self.same_buffer += [(flat(carry.initial), flat(own)) for own in (carry.current, carry.final)]
        done = None
        if loop.exit:
            body.append(copy_of(loop.exit, flag := self._fresh(loop.exit, ".exit"), loop.label))
            results, done = {*results, flag}, build.load(flat(flag), [0])
        inside = {**counters, loop.counter: affine(counter)}
        work = self._block(body, results, {carry.current for carry in loop.carried}, inside)
        return Repeat(
            counter,
            rewrite(substitute(loop.trips, counters), flat_load),
            done,
            work,
            loop.label,
            loop.counter in self._independent,
        )


def _ending_in_place(loop: Loop, fresh: Callable[[Tensor, str], Tensor]) -> tuple[list[Step], set[Tensor]]:
    """A body that leaves each carried array in the buffer where it found it, and those arrays."""
    body, results = list(loop.body), set[Tensor]()
    following = {base: out for step in reversed(body) for base, out in successors(step).items()}
    for carry in loop.carried:
        last = carry.current
        while last is not carry.updated and last in following:
            last = following[last]
        if last is carry.updated:
            results.add(last)
            continue
        home, axes = fresh(carry.updated, ".carried"), box(last.shape)
        copy = Statement(
            home, axes, build.load(carry.updated, axes), Write(tuple(map(affine, axes)), last), loop.label
        )
        results.add(home)
        made = {tensor: place for place, step in enumerate(body) for tensor in step.results}
        if carry.updated not in following.values() and made.get(last, -1) < made[carry.updated]:
            # Straight after the value is made, fusion may spare the copy.
            after = 1 + made[carry.updated]
            body[after:] = [copy, *(renamed(step, {carry.updated: home}) for step in body[after:])]
        else:
            body.append(copy)
    return body, results
