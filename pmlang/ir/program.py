"""Program: a pure function from named arrays to named arrays, as a list of statements and Loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from pmlang.errors import Source, UnsupportedError
from pmlang.ir.affine import Affine, points
from pmlang.ir.build import TRUE, as_value
from pmlang.ir.dtypes import Array
from pmlang.ir.expr import Const, Counter, Expr, Index, Load, Reduce, Tensor
from pmlang.ir.sizes import SizeScope, scope_of
from pmlang.ir.traverse import in_order, loads, to_affine


@dataclass(frozen=True, eq=False)
class Layer:
    """The outermost template that a statement came from."""

    name: str
    op_name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    operands: tuple[str, ...] = ()


@dataclass(frozen=True)
class Label:
    """Where a statement came from, for output and errors. Nothing may be decided by it."""

    name: str = ""
    layer: Layer | None = None
    index_names: tuple[str, ...] = ()  # by index number; may stop short
    source: Source | None = None


@dataclass(frozen=True)
class Write:
    """Sends the value at each point of a statement's box to `subscripts`, where `guard` holds.

    Other elements keep `base`. With `combine`, a fold, every value that lands on an element is folded
    into the base's; without, the last in row-major order wins. The body and the subscripts are
    evaluated only under the guard.
    """

    subscripts: tuple[Affine, ...]
    base: Tensor | Const
    combine: str | None = None
    guard: Expr = TRUE


@dataclass(frozen=True, eq=False)
class Statement:
    """out[axes] = body, or with a Write, out[write.subscripts] = body, at each point of the box `axes`."""

    out: Tensor
    axes: tuple[Index, ...]
    body: Expr
    write: Write | None = None
    label: Label = Label()

    @property
    def loops(self) -> tuple[Index, ...]:
        """The axes, then the reduced indices."""
        return self.axes + self.body.over if isinstance(self.body, Reduce) else self.axes

    @property
    def points(self) -> int:
        return points(self.loops)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.body, self.write.guard, *self.write.subscripts) if self.write else (self.body,)

    @cached_property
    def loads(self) -> list[Load]:
        return loads(*self.expressions)

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        """The distinct tensors that it loads or starts from."""
        base = [self.write.base] if self.write and isinstance(self.write.base, Tensor) else []
        return tuple(dict.fromkeys([load.tensor for load in self.loads] + base))

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.out,)

    @property
    def scope(self) -> SizeScope | None:
        """That of its open sizes, if it has any."""
        in_box = scope_of(*self.out.shape, *[axis.extent for axis in self.axes])
        return in_box or next((root.scope for root in self.expressions if root.scope), None)

    @cached_property
    def counters(self) -> tuple[Counter, ...]:
        """Those of the enclosing Loops that it uses, innermost first."""
        return counters_in(*self.expressions)

    def map(self, change: Callable[[Expr], Expr]) -> Statement:
        """The statement with `change` applied to each of its expressions."""
        write = self.write
        if write:
            subscripts = tuple(to_affine(change(subscript)) for subscript in write.subscripts)
            write = replace(write, subscripts=subscripts, guard=change(write.guard))
        return Statement(self.out, self.axes, as_value(change(self.body)), write, self.label)


def counters_in(*roots: Expr) -> tuple[Counter, ...]:
    used = frozenset(index for root in roots for index in root.indices if isinstance(index, Counter))
    return tuple(in_order(used))  # type: ignore[arg-type]


class Carry(NamedTuple):
    """An array that passes from each trip of a Loop to the next, as four tensors of one shape and type."""

    initial: Tensor  # defined before the Loop
    current: Tensor  # what the body reads: `initial` on the first trip, and then the last trip's `updated`
    updated: Tensor  # defined by the body itself, and by no other Carry
    final: Tensor  # defined by the Loop: the last trip's `updated`, or with no trips `initial`


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` for counter = 0, 1, ... while counter < trips, and until a trip leaves `exit` true.

    `trips` is an int64 that is evaluated once, and is at most the counter's extent. The body may read any
    earlier tensor, and its subscripts are in range on the trips that run. Only the finals outlive it.
    A trip always runs to its end, so what must not happen after an exit has a guard.
    """

    counter: Counter
    trips: Expr
    carried: tuple[Carry, ...]
    body: tuple[Statement | Loop, ...]
    exit: Tensor | None = None  # a boolean scalar that the body defines
    label: Label = Label()

    @property
    def results(self) -> tuple[Tensor, ...]:
        return tuple(carry.final for carry in self.carried)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.trips,)

    @property
    def scope(self) -> SizeScope | None:
        return self.counter.scope or self.trips.scope

    @property
    def trip_results(self) -> tuple[Tensor, ...]:
        """The tensors of the body that are needed when a trip ends."""
        return (*(carry.updated for carry in self.carried), *filter(None, [self.exit]))

    @cached_property
    def free(self) -> tuple[Tensor, ...]:
        """The tensors from outside that the body reads."""
        inner = {carry.current for carry in self.carried}.union(*(step.results for step in self.body))
        return tuple(dict.fromkeys(read for step in self.body for read in step.reads if read not in inner))

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        initials = [carry.initial for carry in self.carried]
        return tuple(dict.fromkeys([*(load.tensor for load in loads(self.trips)), *initials, *self.free]))

    @cached_property
    def counters(self) -> tuple[Counter, ...]:
        """Those of the enclosing Loops that it uses, innermost first."""
        inner = {counter for step in self.body for counter in step.counters} - {self.counter}
        return counters_in(self.trips, *inner)

    def pruned(self, needed: set[Tensor]) -> Loop:
        """Without the work that none of the `needed` finals depends on."""
        wanted = {carry for carry in self.carried if carry.final in needed}
        while True:
            live = {*(carry.updated for carry in wanted), *filter(None, [self.exit])}
            body = needed_steps(self.body, live)
            read = {carry for carry in self.carried if carry.current in live}
            if read <= wanted:
                return replace(self, carried=tuple(filter(wanted.__contains__, self.carried)), body=body)
            wanted |= read


Step = Statement | Loop


def needed_steps(steps: Sequence[Step], needed: set[Tensor]) -> tuple[Step, ...]:
    """The steps that some tensors depend on. What they read is added to `needed`."""
    kept = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.results):
            kept.append(step.pruned(needed) if isinstance(step, Loop) else step)
            needed.update(kept[-1].reads)
    return tuple(reversed(kept))


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step in order, with each Loop before its body."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from walk(step.body)


class Role(Enum):
    """How an input's value arrives. It says what is worth computing ahead, and never changes a result."""

    DATA = "given with each call"
    STATE = "carried from the output of the same name in the call before"
    WEIGHT = "seldom replaced, so it may be folded and packed"
    SCALAR = "a Python number: 64 bits wide, and read only by statements that the host can run"


@dataclass(frozen=True, eq=False)
class Program:
    """Steps in order of definition, with every size bound and every cast explicit.

    An input is fed under its tensor's name. An output may be any tensor, an input too. With `fast_math`,
    passes and back ends may use the algebra of real numbers, which floating point doesn't always obey. With
    `has_fallback`, the optimiser may too, since the caller first runs the `call_test` in its report.
    With `in_loop`, it is a stretch of a Loop's body: counters are free in it, and its Writes are in place.
    """

    name: str
    inputs: Mapping[Tensor, Role]
    steps: tuple[Step, ...]
    outputs: Mapping[str, Tensor]
    constants: Mapping[Tensor, Array] = field(default_factory=dict)
    fast_math: bool = False
    has_fallback: bool = False
    in_loop: bool = False

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        """The outermost ones."""
        return tuple(step for step in self.steps if isinstance(step, Loop))

    @cached_property
    def scope(self) -> SizeScope | None:
        """That of its open sizes, if it has any."""
        fed = scope_of(*(size for tensor in self.inputs for size in tensor.shape))
        return fed or next(filter(None, (step.scope for step in walk(self.steps))), None)

    @property
    def statements(self) -> tuple[Statement, ...]:
        """The steps, for whatever can't take a Loop."""
        if self.loops:
            raise UnsupportedError("this target or pass can't take a loop", self.loops[0].label.source)
        return self.steps  # type: ignore[return-value]

    @property
    def tensors(self) -> Iterator[Tensor]:
        """All that it takes or defines, at any depth."""
        yield from (*self.inputs, *self.constants)
        for step in walk(self.steps):
            yield from step.results
            if isinstance(step, Loop):
                yield from (carry.current for carry in step.carried)

    @cached_property
    def producers(self) -> Mapping[Tensor, Statement]:
        return {statement.out: statement for statement in self.statements}

    @cached_property
    def consumers(self) -> Mapping[Tensor, list[Statement]]:
        """The statements that read each tensor, for the tensors that are read."""
        readers: dict[Tensor, list[Statement]] = {}
        for statement in self.statements:
            for tensor in statement.reads:
                readers.setdefault(tensor, []).append(statement)
        return readers

    def with_statements(self, steps: Iterable[Step]) -> Program:
        return replace(self, steps=tuple(steps))

    def pruned(self) -> Program:
        """Without the steps, inputs and constants that no output needs."""
        needed = set(self.outputs.values())
        steps = needed_steps(self.steps, needed)
        inputs = {tensor: role for tensor, role in self.inputs.items() if tensor in needed}
        constants = {tensor: value for tensor, value in self.constants.items() if tensor in needed}
        return replace(self, inputs=inputs, steps=steps, constants=constants)
