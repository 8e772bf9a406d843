"""Sparing states their copies, in two ways that both let a failed call leave them as they were.

A state of which a call writes little has two buffers, and the older is mended where the last call wrote.
One that is written whole, after the last step that may fail, can be overwritten.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pmlang.backends.kernel.form import Kernel, Store, flat, table_over
from pmlang.ir import (
    Affine,
    Index,
    Label,
    Load,
    Loop,
    Program,
    Role,
    Statement,
    Tensor,
    Write,
    affine,
    build,
    ravel,
)
from pmlang.ir.affine import points
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import INT64
from pmlang.ir.program import Step
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import in_order, loads
from pmlang.passes.loops.arrays import is_regular, successors
from pmlang.passes.simplify import few_writes, small_updates

_SOME_TRIPS = 8


class Journal(NamedTuple):
    """The positions at which one write has changed a state. Other entries hold any number, which is harmless.

    In a loop it has a row for each of the first trips, and `trips` tells how many were made.
    """

    positions: Tensor
    trips: Tensor | None = None


class Update(NamedTuple):
    """The result `name` starts as the input of that name, and kernels change it only at some positions."""

    name: str
    journals: tuple[Journal, ...]

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for journal in self.journals for tensor in journal if tensor))


def written_states(program: Program) -> dict[Tensor, Tensor]:
    """The result that is each one's new value."""
    states = (tensor for tensor, role in program.inputs.items() if role is Role.STATE)
    return {state: program.outputs[state.name] for state in states if state.name in program.outputs}


def without_state_copies(kernels: Sequence[Kernel], program: Program) -> tuple[list[Kernel], list[Update]]:
    """The kernels, less those that copy a state before its writes, and with some that note the positions."""
    writers = {kernel.writes[0]: kernel for kernel in kernels}
    instead: dict[Kernel, list[Kernel]] = {}
    updates = []
    small = small_updates(program)
    for state, result in written_states(program).items():
        chain, first = [], writers.get(flat(result)) if result in small else None
        while first and (base := first.stores[0].base):
            chain.append(first)
            first = writers.get(base)
        if not chain or not first or not _copies(first, flat(state)):
            continue
        notes = [_noting_positions(kernel) for kernel in chain]
        # A reduction that was taken twice, in different orders, might give another position.
        if not any(note.all_reductions for note in notes):
            instead |= {first: [], **{kernel: [note, kernel] for note, kernel in zip(notes, chain)}}
            updates.append(Update(state.name, tuple(Journal(note.writes[0]) for note in notes)))
    return [own for kernel in kernels for own in instead.get(kernel, [kernel])], updates


def _copies(kernel: Kernel, source: Tensor) -> bool:
    (store,) = kernel.stores
    return store.value is Load(source, store.target.subscripts)


def _noting_positions(kernel: Kernel) -> Kernel:
    """A point that stores nothing gives 0, which does no harm to copy."""
    (store,) = kernel.stores
    position = build.where(store.guard, build.as_value(store.position), build.constant(0, INT64))
    axes = tuple(in_order(position.indices))
    table = table_over(axes, f"{store.target.tensor.name}\0positions", INT64)
    return Kernel(axes, (Store(table, position),), kernel.label)


class LoopJournals:
    """The states of a Program with Loops that are written where they lie, and the steps that note where.

    A journal has room for as many trips of an outermost Loop as cost less than a copy.
    """

    def __init__(self, program: Program, names: Definitions) -> None:
        self._names = names
        self.tensors: set[Tensor] = set()  # the journals' own
        self._trips: Tensor | None = None  # of the outermost Loop in hand
        self._rows: dict[Tensor, int] = {}  # of each state's journals in that Loop
        self._journals: dict[Tensor, list[Journal]] = {}
        self._state_of: dict[Tensor, Tensor] = {}  # for each of its versions
        for state, result in written_states(program).items():
            writers = _writers(program.steps, state, result) or []
            is_shown = any(version in program.outputs.values() for _, version in writers[:-1])
            least = sum(_points_written(step, version) * _least_trips(step) for step, version in writers)
            if writers and not is_shown and 0 < least <= few_writes(state):
                self._journals[state], self._state_of[state] = [], state

    def __contains__(self, version: Tensor) -> bool:
        return version in self._state_of

    @property
    def updates(self) -> list[Update]:
        return [Update(state.name, tuple(journals)) for state, journals in self._journals.items()]

    def entering(
        self, loop: Loop, overwritten: Sequence[Tensor], is_outermost: bool
    ) -> tuple[list[Statement], Loop]:
        """What goes before a Loop, and the Loop. One or the other notes the trips that are made."""
        finals = [final for base, final in successors(loop).items() if base in self and base in overwritten]
        carried = [carry for carry in loop.carried if carry.final in finals]
        for initial, current, _, final in carried:
            self._state_of[current] = self._state_of[final] = self._state_of[initial]
        if not carried or not is_outermost:
            return [], loop
        self._trips = self._tensor("trips", ())
        self._rows = {
            self._state_of[final]: few_writes(final) // max(_points_written(loop, final), 1)
            for final in finals
        }
        made = affine(loop.counter) + 1 if loop.exit else loop.trips
        note = Statement(
            self._trips, (), build.cast(build.as_value(made), INT64), None, Label(loop.label.name)
        )
        return ([], replace(loop, body=(note, *loop.body))) if loop.exit else ([note], loop)

    def noting(self, statement: Statement, counters: Mapping[Index, Affine]) -> Statement:
        """What notes the positions of a write to a state, inside Loops whose counters have these values."""
        write = statement.write
        assert write and isinstance(write.base, Tensor)
        state = self._state_of[statement.out] = self._state_of[write.base]
        shape = [index.extent for index in (*counters, *statement.axes)]
        subscripts, guard = (*counters.values(), *map(affine, statement.axes)), write.guard
        if counters:
            shape[0] = min(hint(shape[0]), self._rows[state])
            guard = build.where(build.within(subscripts[0], shape[0]), guard, build.FALSE)
        journal = Journal(self._tensor("positions", shape), self._trips if counters else None)
        self._journals[state].append(journal)
        position = build.as_value(ravel(write.subscripts, state.shape))
        entry = Write(subscripts, self._tensor("unwritten", shape), None, guard)
        return Statement(journal.positions, statement.axes, position, entry, statement.label)

    def _tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        self.tensors.add(tensor := Tensor(self._names.unused_name(name), tuple(shape), INT64))
        return tensor


def _writers(steps: Sequence[Step], first: Tensor, last: Tensor) -> list[tuple[Step, Tensor]] | None:
    """The steps that make one version of an array from another in place, each with the version it makes."""
    found = []
    for step in steps:
        if first is not last and (following := successors(step).get(first)):
            found.append((step, first := following))
    return found if first is last else None


def _points_written(step: Step, version: Tensor) -> int:
    """At most, by a statement or by one trip of a Loop, in making a version of an array."""
    if isinstance(step, Statement):
        return hint(points(step.axes))
    (carry,) = (carry for carry in step.carried if carry.final is version)
    if (writers := _writers(step.body, carry.current, carry.updated)) is None:
        return hint(version.size)
    trips = (hint(inner.counter.extent) if isinstance(inner, Loop) else 1 for inner, _ in writers)
    return sum(count * _points_written(*writer) for count, writer in zip(trips, writers))


def _least_trips(step: Step) -> int:
    """For a Loop that data may end, enough that it is worth noting its writes."""
    if isinstance(step, Statement):
        return 1
    most = hint(step.counter.extent)
    return most if is_regular(step) else min(most, _SOME_TRIPS)


def with_late_overwrites(kernels: Sequence[Kernel], program: Program) -> list[Kernel]:
    """Where it can be, a large state's new value is stored after the last read of its old one."""
    old_of = {flat(new): flat(old) for old, new in written_states(program).items() if few_writes(old)}
    ordered = list(kernels)
    for place in reversed(range(len(ordered))):
        kernel = ordered[place]
        if not (olds := {old_of[tensor] for tensor in kernel.writes if tensor in old_of}):
            continue
        last = place
        for later, other in enumerate(ordered[place + 1 :], place + 1):
            if any(store.base in kernel.tensors for store in other.stores) or set(kernel.writes) & set(
                other.reads
            ):
                break
            last = last if olds.isdisjoint(other.reads) else later
        stores = sorted(
            kernel.stores, key=lambda store: -len(olds & {load.tensor for load in loads(store.value)})
        )
        ordered[place : last + 1] = [*ordered[place + 1 : last + 1], replace(kernel, stores=tuple(stores))]
    return ordered
