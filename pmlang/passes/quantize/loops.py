"""Loops as straight lines: a body's statements stand once among the others, between marks of its edges.

Passes then see one trip, with the counter free in it. What varies with a counter or with a carried array is
in that loop, until it crosses an edge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

from pmlang.ir import Const, Expr, Label, Load, Loop, Program, Statement, Tensor, Write, affine, box
from pmlang.ir.affine import Affine
from pmlang.ir.build import FALSE, as_value, constant, load
from pmlang.ir.definitions import Definitions, copy_of
from pmlang.ir.dense_write import dense_body
from pmlang.ir.dtypes import INT64
from pmlang.ir.expr import Counter
from pmlang.ir.program import Carry, Step, counters_in
from pmlang.ir.traverse import rewrite
from pmlang.passes.quantize.operands import Names, element_of, is_aligned

Item = TypeVar("Item")
_LONGEST_LAG = 8  # in trips. Each is one more carried array, which each trip copies.


@dataclass(frozen=True, kw_only=True)
class Edge(Write):
    """Makes a statement a copy of `base` that passes leave alone: by itself, of the last trip's value."""

    counter: Counter


@dataclass(frozen=True, kw_only=True)
class Entry(Edge):
    """A carried array: `base` on the first trip, and after that what `again` was on the trip before."""

    again: Tensor


@dataclass(frozen=True, kw_only=True)
class Return(Edge):
    """What the next trip has as `current`. It is among the program's outputs, so that it isn't pruned."""

    current: Tensor


def edge(kind: type[Edge], out: Tensor, base: Tensor, label: Label, **fields: Tensor | Counter) -> Statement:
    write = kind((affine(0),) * len(out.shape), base, None, FALSE, **fields)  # type: ignore[arg-type]
    return Statement(out, (), constant(0, out.dtype), write, label)


def stacking(out: Tensor, row: Expr, counter: Counter, label: Label) -> Statement:
    """out[trip] = row, which is read only after the loop."""
    axes = box(out.shape[1:])
    return Statement(
        out, axes, row, Write(tuple(map(affine, (counter, *axes))), constant(0, out.dtype)), label
    )


def is_stacking(statement: Statement) -> bool:
    return bool(statement.write and statement.counters)


def crosses(statement: Statement) -> bool:
    """Whether it takes a value into a loop, round it or out of it."""
    return isinstance(statement.write, Edge) or is_stacking(statement)


def results_of(program: Program) -> dict[str, Tensor]:
    """The outputs that the user sees."""
    returned = {statement.out for statement in program.statements if isinstance(statement.write, Return)}
    return {name: tensor for name, tensor in program.outputs.items() if tensor not in returned}


class Trip(NamedTuple):
    counter: Counter
    number: int

    @property
    def is_last(self) -> bool:
        return self.number + 1 == self.counter.extent


class Scopes(dict[Tensor, Counter]):
    """The loop of each tensor that is defined anew on each trip."""

    def note(self, statement: Statement) -> Counter | None:
        """The loop in which the next statement runs."""
        write = statement.write
        if isinstance(write, Edge):
            counter: Counter | None = write.counter
        else:
            counter = next(iter(statement.counters), None) or next(
                filter(None, map(self.get, statement.reads)), None
            )
        if counter and (isinstance(write, Entry) or not crosses(statement)):
            self[statement.out] = counter
        return counter


def in_stretches(
    items: Sequence[Item], loop_of: Callable[[Item], Counter | None]
) -> list[tuple[Counter | None, list[Item]]]:
    """The items of each loop together, after all that lies among them and that no trip changes."""
    loops = list(map(loop_of, items))
    last = {counter: place for place, counter in enumerate(loops) if counter}
    order = sorted(range(len(items)), key=lambda place: last.get(loops[place], place))  # type: ignore[arg-type]
    return [(counter, [items[at] for at in places]) for counter, places in groupby(order, loops.__getitem__)]


def in_turns(stretches: Iterable[tuple[Counter | None, list[Item]]]) -> Iterator[tuple[Item, Trip | None]]:
    """Each item, as often as it runs."""
    for counter, items in stretches:
        for number in range(counter.extent if counter else 1):
            yield from ((item, Trip(counter, number) if counter else None) for item in items)


class _IrregularError(Exception):
    """The trips differ in more than the places that they read and write."""


def opened_loops(program: Program) -> Program | None:
    """None if a loop has an exit or an inner loop, or scatters into what it reads."""
    opening = _Opening(program)
    try:
        for step in program.steps:
            opening.add(step)
    except _IrregularError:
        return None
    outputs = {name: opening.original(tensor) for name, tensor in opening.outputs.items()}
    return replace(program, steps=tuple(opening.definitions), outputs=outputs)


class _Rows(NamedTuple):
    """A carried array of which each trip writes within one row, at `position` along `axis`."""

    carry: Carry
    axis: int
    position: Affine
    history: list[Tensor]  # this trip's row, and then those of the trips before it


class _Opening:
    def __init__(self, program: Program) -> None:
        self.definitions, self.outputs = Definitions.rewriting(program), dict(program.outputs)
        self.names = Names(program, self.definitions)

    def add(self, step: Step) -> None:
        if isinstance(step, Statement):
            self.definitions.add(step)
            return
        self.counter, self.label = step.counter, step.label
        body = {inner.out: inner for inner in step.body if isinstance(inner, Statement)}
        is_counted = step.trips is Const(step.counter.extent, INT64) and step.counter.extent > 1
        if step.exit or len(body) < len(step.body) or not is_counted:
            raise _IrregularError
        self.hoisted: dict[Tensor, Tensor] = {}  # with an axis for the trips
        self.varying: set[Tensor] = set()
        self.rows: dict[Tensor, _Rows] = {}  # by the array before the trip's write, and after it
        self.returns: list[tuple[Tensor, Tensor, Tensor]] = []  # again, its source, and current
        for carry in step.carried:
            if (write := body[carry.updated].write) and counters_in(*write.subscripts):
                self.rows[carry.current] = self.rows[carry.updated] = self._written_rows(carry, write)
            else:
                self._carry(carry.current, carry.initial, carry.updated)
        for statement in body.values():
            self._add_to_body(statement)
        self._leave(step.carried)

    def _written_rows(self, carry: Carry, write: Write) -> _Rows:
        axis, *others = (axis for axis, position in enumerate(write.subscripts) if counters_in(position))
        position, shape = write.subscripts[axis], carry.current.shape
        is_stepping = position.is_linear and len(position.terms) == 1
        if (
            others
            or write.base is not carry.current
            or not is_stepping
            or not position.is_within(shape[axis])
        ):
            raise _IrregularError
        row = self.names.tensor(
            f"{carry.updated.name}.row", shape[:axis] + shape[axis + 1 :], carry.current.dtype
        )
        return _Rows(carry, axis, position, [row])

    def _carry(self, current: Tensor, initial: Tensor, updated: Tensor) -> None:
        again = self.names.tensor(f"{current.name}.again", current.shape, current.dtype)
        self.definitions.add(
            edge(Entry, current, self.original(initial), self.label, counter=self.counter, again=again)
        )
        self.varying.add(current)
        self.returns.append((again, updated, current))

    def original(self, tensor: Tensor) -> Tensor:
        """Past any plain copies."""
        while (copy := self.definitions.statements.get(tensor)) and not copy.write:
            if not isinstance(copy.body, Load) or not is_aligned(copy.body, copy):
                break
            tensor = copy.body.tensor
        return tensor

    def _initial_row(self, rows: _Rows, position: Affine) -> Expr:
        axes, initial = box(rows.history[0].shape), rows.carry.initial
        if not position.is_within(initial.shape[rows.axis]):
            return constant(0, initial.dtype)  # which only a guarded load reaches
        return load(initial, (*axes[: rows.axis], position, *axes[rows.axis :]))

    def _reading(self, expr: Expr) -> Expr | None:
        """y[t - 1] -> the row that the trip before wrote, which becomes a carried array of its own."""
        if not isinstance(expr, Load):
            return None
        if expr.tensor in self.hoisted:
            return load(self.hoisted[expr.tensor], (self.counter, *expr.subscripts))
        if (rows := self.rows.get(expr.tensor)) is None:
            return None
        distance, stride = rows.position - expr.subscripts[rows.axis], rows.position.coefficient(self.counter)
        lag, rest = divmod(distance.offset, stride)
        if distance.terms or lag > _LONGEST_LAG:
            raise _IrregularError
        if rest or lag < (expr.tensor is rows.carry.current):
            return Load(rows.carry.initial, expr.subscripts)
        while len(rows.history) <= lag:
            newer = rows.history[-1]
            first = self._initial_row(rows, affine(rows.position.offset - stride * len(rows.history)))
            rows.history.append(self.names.tensor(f"{expr.tensor.name}.earlier", newer.shape, newer.dtype))
            self._carry(rows.history[-1], self.definitions.tabulate(newer.shape, first, ".first"), newer)
        place = expr.subscripts[: rows.axis] + expr.subscripts[rows.axis + 1 :]
        return self._reading(element := Load(rows.history[lag], place)) or element

    def _add_to_body(self, statement: Statement) -> None:
        self.definitions.serve(statement)
        out, write, rows = statement.out, statement.write, self.rows.get(statement.out)
        if write:
            known = len(self.definitions.statements)
            if rows:
                out, axis = rows.history[0], rows.axis
                base = self.definitions.tabulate(out.shape, self._initial_row(rows, rows.position), ".kept")
                write = replace(
                    write, subscripts=write.subscripts[:axis] + write.subscripts[axis + 1 :], base=base
                )
            body = dense_body(out.shape, statement.axes, statement.body, write, self.definitions)
            if body is None:
                raise _IrregularError
            parts = list(self.definitions.statements)[known:]
            for part in list(map(self.definitions.statements.pop, parts)):
                self._add_dense(part)
            statement = Statement(
                out, box(out.shape), as_value(body), None, replace(statement.label, index_names=())
            )
        self._add_dense(statement)

    def _add_dense(self, statement: Statement) -> None:
        """What needs no earlier trip is computed for all of them at once, before the loop."""
        statement = statement.map(partial(rewrite, rule=self._reading))
        if not self.varying.isdisjoint(statement.reads):
            self.varying.add(statement.out)
        elif statement.counters:
            label, out = replace(statement.label, index_names=()), statement.out
            statement, _ = self.names.tabulate(
                f"{out.name}.trips", statement.body, (self.counter, *statement.axes), label
            )
            self.hoisted[out] = statement.out
        self.definitions.add(statement)

    def _whole(self, tensor: Tensor) -> Expr:
        element = element_of(tensor)
        return self._reading(element) or element

    def _leave(self, carried: Sequence[Carry]) -> None:
        definitions, counter, label = self.definitions, self.counter, self.label
        sources = {source: self.original(source) for _, source, _ in self.returns}
        for source in [source for source in sources if source in self.hoisted]:
            sources[source] = definitions.tabulate(source.shape, self._whole(source), ".slice")
        after = []
        for carry in carried:
            if (rows := self.rows.get(carry.current)) is None:
                definitions.add(edge(Edge, carry.final, sources[carry.updated], label, counter=counter))
                continue
            row = rows.history[0]
            if (stack := self.hoisted.get(row)) is None:
                stack = self.names.tensor(f"{carry.final.name}.rows", (counter.extent, *row.shape), row.dtype)
                definitions.add(stacking(stack, self._whole(row), counter, label))
            trip, *axes = box(stack.shape)
            position = affine(trip) * rows.position.coefficient(counter) + rows.position.offset
            place = (*map(affine, axes[: rows.axis]), position, *map(affine, axes[rows.axis :]))
            write = Write(place, carry.initial)
            body = dense_body(carry.final.shape, box(stack.shape), element_of(stack), write, definitions)
            assert body is not None
            after.append(Statement(carry.final, box(carry.final.shape), as_value(body), None, label))
        for again, source, current in self.returns:
            definitions.add(edge(Return, again, sources[source], label, counter=counter, current=current))
            self.outputs[again.name] = again
        for statement in after:
            definitions.add(statement)


def closed_loops(program: Program) -> Program:
    """With Loops again."""
    names, steps = Names(program), list[Step]()
    for counter, statements in in_stretches(program.statements, Scopes().note):
        if counter is None:
            steps += statements
            continue
        carried, body = [], list[Statement]()
        for statement in statements:
            out, write = statement.out, statement.write
            first, second, third = (names.tensor(out.name, out.shape, out.dtype) for _ in range(3))
            if isinstance(write, Entry):
                carried.append(Carry(statement.reads[0], out, write.again, first))
            elif isinstance(write, Return):
                body.append(copy_of(statement.reads[0], out, statement.label))
            elif write and crosses(statement):
                steps.append(Statement(first, box(out.shape), constant(0, out.dtype)))
                carried.append(Carry(first, second, third, out))
                stacked = replace(statement, out=third, write=replace(write, base=second))
                body.append(
                    stacked if is_stacking(statement) else copy_of(statement.reads[0], third, statement.label)
                )
            else:
                body.append(statement)
        steps.append(Loop(counter, Const(counter.extent, INT64), tuple(carried), tuple(body)))
    return replace(program, steps=tuple(steps), outputs=results_of(program))
