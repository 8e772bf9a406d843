"""Running a Loop backwards: each trip saves what it overwrites, so that it can be undone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pmlang.errors import LimitError
from pmlang.ir import build
from pmlang.ir.affine import Affine, affine, box, box_shape, points, ravel, renumbered, unravel
from pmlang.ir.definitions import StepDefinitions, renamed
from pmlang.ir.dtypes import INT64
from pmlang.ir.expr import Checked, Counter, Expr, Index, Load, Site, Tensor
from pmlang.ir.guards import conjuncts
from pmlang.ir.program import Carry, Loop, Statement, Step, Write, needed_steps
from pmlang.ir.traverse import has_loads, own_indices, substitute, to_affine

# A tape has a row for each trip up to the cap. One that is higher than this is no real cap.
_MAX_TRIPS = 1 << 30
_SAVED = Site("a saved position", 0)

# The value of each enclosing counter on the trip that is being undone.
Trip = Mapping[Index, Affine]


class UncappedLoopError(LimitError):
    """A Loop for whose trips no tape can be made."""


@dataclass
class _Tape:
    """An array with one entry for each value of some counters, and each point of a box."""

    counters: tuple[Counter, ...]
    first: Tensor  # its version before the outermost step that it has been threaded through
    last: Tensor  # and after

    def at(self, trip: Trip, axes: Sequence[Index] = ()) -> Load:
        return build.load(self.last, [*(trip[counter] for counter in self.counters), *axes])


@dataclass
class _Overwrite:
    """What a Write replaced. Where the data chose its elements, their positions are saved too."""

    result: Tensor
    axes: tuple[Index, ...]
    subscripts: tuple[Affine, ...]
    guard: Expr
    values: _Tape
    positions: _Tape | None

    def undo(self, array: Tensor, trip: Trip, into: StepDefinitions) -> Tensor:
        guard = substitute(self.guard, trip)
        subscripts = tuple(to_affine(substitute(subscript, trip)) for subscript in self.subscripts)
        if self.positions:
            position = self.positions.at(trip, self.axes)
            guard = build.all_of([guard, build.apply("ge", position, affine(0))])
            subscripts = unravel(affine(Checked(position, array.size, _SAVED)), array.shape)
        write = Write(subscripts, array, None, guard)
        return into.define(array.shape, self.axes, self.values.at(trip, self.axes), write, ".undone")


@dataclass
class _InnerLoop:
    """What the trips of a Loop in the body replaced."""

    result: Tensor
    loop: Loop
    count: _Tape | None  # how many there were, unless that is affine
    links: Sequence[Link]

    def undo(self, array: Tensor, trip: Trip, into: StepDefinitions) -> Tensor:
        trips = self.count.at(trip) if self.count else build.as_value(substitute(self.loop.trips, trip))
        counter, body = into.new_counter(self.loop.counter.extent), into.for_body()
        inner = {**trip, self.loop.counter: mirrored(counter, trips)}
        updated = current = into.like(array, ".undoing")
        for link in reversed(self.links):
            updated = link.undo(updated, inner, body)
        carry = Carry(array, current, updated, into.like(array, ".undone"))
        into.add_step(Loop(counter, trips, (carry,), tuple(body.steps_for([updated])), None, into.label))
        return carry.final


Link = _Overwrite | _InnerLoop


def mirrored(counter: Counter, trips: Expr) -> Affine:
    """The trip that a reversed Loop is at."""
    position = build.apply("sub", trips, affine(counter) + 1)
    return build.as_affine(position) or affine(Checked(position, counter.extent, _SAVED))


def _chain(loop: Loop, carry: Carry) -> list[tuple[Step, Tensor]] | None:
    """The steps that update a carried tensor in place, each with its result, unless one replaces it whole."""
    producers = {tensor: step for step in loop.body for tensor in step.results}
    chain, tensor = [], carry.updated
    while tensor is not carry.current:
        chain.append((step := producers.get(tensor), tensor))
        if isinstance(step, Loop) and _chain(step, inner := _carry_of(step, tensor)):
            tensor = inner.initial
        elif isinstance(step, Statement) and step.write and isinstance(step.write.base, Tensor):
            tensor = step.write.base
        else:
            return None
    return chain[::-1]  # type: ignore[return-value]


def _carry_of(loop: Loop, final: Tensor) -> Carry:
    return loop.carried[loop.results.index(final)]


def _overwritten(loop: Loop, carry: Carry) -> int:
    """At most how many elements of a carried tensor one trip replaces."""
    if (chain := _chain(loop, carry)) is None:
        return carry.current.size
    return sum(
        step.counter.extent * _overwritten(step, _carry_of(step, tensor))
        if isinstance(step, Loop)
        else points(own_indices(*step.expressions[1:]))
        for step, tensor in chain
    )


def _is_counted(loop: Loop) -> bool:
    """Whether the number of trips must be saved."""
    return loop.exit is not None or has_loads(loop.trips) or build.as_affine(loop.trips) is None


@dataclass
class _Recording:
    """The steps and tapes to add to one Loop's body."""

    loop: Loop
    counters: tuple[Counter, ...]  # its own, last
    names: StepDefinitions
    before: dict[Step | None, list[Statement]] = field(default_factory=dict)  # None is the body's start
    inner: dict[Loop, _Recording] = field(default_factory=dict)
    tapes: list[_Tape] = field(default_factory=list)

    def save(
        self, value: Expr, axes: tuple[Index, ...] = (), guard: Expr = build.TRUE, before: Step | None = None
    ) -> _Tape:
        if (cap := points(self.counters)) > _MAX_TRIPS:
            raise UncappedLoopError(
                f"a gradient keeps a record of each trip, and this loop may make {cap:,}; limit a bound that"
                " comes from data, as in pm.minimum(count, 1000)",
                self.loop.label.source,
            )
        return self._tape(".tape", self.counters, value, axes, guard, before)

    def count(self) -> _Tape:
        """The number of trips, for each value of the outer counters."""
        return self._tape(".trips", self.counters[:-1], build.as_value(affine(self.counters[-1]) + 1))

    def _tape(
        self,
        note: str,
        counters: tuple[Counter, ...],
        value: Expr,
        axes: tuple[Index, ...] = (),
        guard: Expr = build.TRUE,
        before: Step | None = None,
    ) -> _Tape:
        stem, indices = self.names.label.name + note, (*counters, *axes)
        first, last = (
            Tensor(self.names.unused_name(stem), box_shape(indices), value.dtype) for _ in range(2)
        )
        write = Write(tuple(map(affine, indices)), first, None, guard)
        self.before.setdefault(before, []).append(Statement(last, axes, value, write, self.names.label))
        self.tapes.append(_Tape(counters, first, last))
        return self.tapes[-1]

    def links(self, carry: Carry) -> list[Link]:
        return [
            self._inner_loop(step, tensor) if isinstance(step, Loop) else self._overwrite(step)
            for step, tensor in _chain(self.loop, carry) or ()
        ]

    def _inner_loop(self, loop: Loop, final: Tensor) -> _InnerLoop:
        inner = self.inner.setdefault(loop, _Recording(loop, (*self.counters, loop.counter), self.names))
        return _InnerLoop(
            final, loop, inner.count() if _is_counted(loop) else None, inner.links(_carry_of(loop, final))
        )

    def _overwrite(self, statement: Statement) -> _Overwrite:
        axes, compact = renumbered(own_indices(*statement.expressions[1:]))
        write = statement.map(lambda expr: substitute(expr, compact)).write
        assert write is not None and isinstance(write.base, Tensor)
        guard = write.guard if statement.points else build.FALSE
        values = self.save(Load(write.base, write.subscripts), axes, guard, statement)
        if not any(map(has_loads, (guard, *write.subscripts))):
            return _Overwrite(statement.out, axes, write.subscripts, guard, values, None)
        known = build.all_of([test for test in conjuncts(guard) if not has_loads(test)])
        position = build.where(guard, ravel(write.subscripts, statement.out.shape), build.constant(-1, INT64))
        return _Overwrite(statement.out, axes, (), known, values, self.save(position, axes, known, statement))

    def recorded(self) -> Loop:
        """The Loop with its tapes as further carried tensors."""
        body: list[Step] = [*self.before.get(None, ())]
        for step in self.loop.body:
            body += self.before.get(step, ())
            inner = self.inner.get(step) if isinstance(step, Loop) else None
            body.append(inner.recorded() if inner else step)
            self.tapes += inner.tapes if inner else []
        carried = list(self.loop.carried)
        for tape in self.tapes:
            current, updated = tape.first, tape.last
            tape.first, tape.last = self.names.like(current, ""), self.names.like(updated, "")
            carried.append(Carry(tape.first, current, updated, tape.last))
        return replace(self.loop, carried=tuple(carried), body=tuple(body))


class Reversal:
    """A Loop's trips from last to first, with each carried tensor as that trip found it.

    The Loop in `definitions` is given the tapes for this. Those that nothing reads are pruned later.
    """

    def __init__(self, loop: Loop, definitions: StepDefinitions) -> None:
        whole = definitions.loops[loop.results[0]]
        recording = _Recording(whole, (whole.counter,), definitions)
        count = recording.count() if _is_counted(loop) else None
        self._links: dict[Carry, list[Link]] = {}
        copies: dict[Carry, _Tape] = {}
        for carry in loop.carried:
            if _overwritten(whole, carry) < carry.current.size:
                self._links[carry] = recording.links(carry)
            else:
                copies[carry] = recording.save(build.whole(carry.current), box(carry.current.shape))
        taped = recording.recorded()
        for tape in recording.tapes:
            definitions.add_zeros(tape.first)
        definitions.add_step(taped)

        self.trips = count.at({}) if count else loop.trips
        self.counter, self.body = definitions.new_counter(loop.counter.extent), definitions.for_body()
        self.trip: Trip = {loop.counter: mirrored(self.counter, self.trips)}
        self.tensors: dict[Tensor, Tensor] = {}  # what stands for each of the Loop's own
        self._currents = {carry: definitions.like(carry.current, ".later") for carry in self._links}
        for carry, tape in copies.items():
            shape = carry.current.shape
            self.tensors[carry.current] = self.body.tabulate(shape, tape.at(self.trip, box(shape)), ".saved")
        for carry, links in self._links.items():
            self.tensors[carry.current] = self._undone(self._currents[carry], links, self.body)

    def _undone(self, array: Tensor, links: Sequence[Link], into: StepDefinitions) -> Tensor:
        for link in reversed(links):
            array = link.undo(array, self.trip, into)
        return array

    def finished(
        self, results: Sequence[Tensor], restored: dict[Tensor, Tensor]
    ) -> tuple[list[Step], list[Carry]]:
        """The body that gives some results, and the carried tensors that it winds back.

        Where the body has made some of the trip's writes again, they are undone as earlier versions are read,
        so that one array serves for all. `restored` has what the final of each such Carry equals.
        """
        starts = [self.tensors[carry.current] for carry in self._links]
        steps = needed_steps(self.body.steps_for([*results, *starts]), {*results, *starts})
        carried = []
        for carry, links in self._links.items():
            versions = [self.tensors[tensor] for tensor in (carry.current, *(link.result for link in links))]
            body, level, array = self.body.for_body(), 0, versions[0]
            for step in steps:
                wanted = max(
                    (k for k, version in enumerate(versions) if version in step.reads), default=len(versions)
                )
                if wanted <= level:
                    array, level = self._undone(array, links[wanted:level], body), wanted
                    step = renamed(step, {versions[level]: array})
                body.add_step(step)
                for result in step.results:
                    if result in versions:
                        array, level = result, versions.index(result)
                    elif level and restored.get(result) is versions[level - 1]:
                        array, level = result, level - 1
            array = self._undone(array, links[:level], body)
            steps = tuple(body.steps_for(body.order))
            carried.append(
                Carry(carry.final, self._currents[carry], array, body.like(carry.current, ".rewound"))
            )
            restored[carried[-1].final] = carry.initial
        return list(steps), carried
