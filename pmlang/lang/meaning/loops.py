"""Loops: their counters, their exits, and the variables that they carry."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pmlang.errors import LimitError, ShapeError, UnsupportedError
from pmlang.ir import Affine, Carry, Checked, Const, Counter, Expr, Load, Loop, Site, Tensor, affine, build
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import BOOL, INT64, OPEN, ValueType, promote
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.loops import MAX_LOOP_NESTING, break_if, loop, loop_end, place_of, trip_start
from pmlang.lang.meaning import bounds
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.printer import mention
from pmlang.lang.terms import MAX_EXTENT, Term, whole
from pmlang.lang.variables import Writable, output, temp


class Head(NamedTuple):
    counter: Counter
    trips: Expr


class Form(NamedTuple):
    """The shape and the type in which a variable is carried."""

    shape: tuple[int, ...]
    type: ValueType


@dataclass
class Progress:
    """What an elaboration knows of its loops and dependent indices.

    A carried variable takes the type in which its first value and each trip's meet, so the body is worked
    out again until that stays the same.
    """

    heads: dict[Node, Head] = field(default_factory=dict)
    forms: dict[Node, Form] = field(default_factory=dict)  # of each trip_start, as far as is known
    firsts: dict[Node, Term] = field(default_factory=dict)  # the first value of each dependent index
    axes: dict[Any, list[Any]] | None = None  # the sizes of the axes that each subscript is used on

    def is_blank(self, version: Node) -> bool:
        """Whether it stands for the zeros of a variable that nothing has written, which have no type yet."""
        while isinstance(version, trip_start) and version not in self.forms:
            version = version.args[2]
        return isinstance(version, output | temp)

    def is_running(self, node: Node, parts: Sequence[Expr], run: Elaboration) -> Expr:
        """Whether a read or a write is reached, on the trips of the loops that some of its parts vary with.

        It may be computed outside the other loops, so if a part can fail, those must have a trip.
        """
        if (place := place_of(node)) is None:
            return build.TRUE
        can_fail, is_held = any(part.can_fail for part in parts), False
        counters = frozenset().union(*map(run.builder.nesting.counters_of, parts))
        tests = []
        while place is not None:
            if isinstance(place, break_if):
                tests += [] if is_held else [build.negate(run.term(place).expr)]
                is_held = True  # an exit includes those before it
            elif can_fail and self.heads[place].counter not in counters:
                tests.append(build.apply("gt", self.heads[place].trips, affine(0)))
                is_held = False
            else:
                is_held = True  # a loop has no trips after an exit of the one around it
            place = place_of(place)
        return build.all_of(tests)

    def if_running(self, node: Node, load: Load, run: Elaboration) -> Expr:
        """A load that fails only if the read is reached."""
        guard = self.is_running(node, [load], run) if load.can_fail else build.TRUE
        return build.where(guard, load, build.constant(0, load.dtype))


def counter_value(node: loop, run: Elaboration) -> Term:
    if len(run.variation.of(node)) > MAX_LOOP_NESTING:  # as only a file's can
        raise LimitError(f"loops nest more than {MAX_LOOP_NESTING} deep")
    stride, nesting = bounds.stride_of(node, run), run.builder.nesting
    sign, (inward, outward) = (1, ("max", "min")) if stride > 0 else (-1, ("min", "max"))
    starts, ends = (
        bounds.limits(bound, op, {}, run, _is_open(bound, run))
        for bound, op in zip(node.args, (inward, outward))
    )
    first = bounds.extreme(inward, starts)
    spans = [build.apply("sub", *(end, first)[::sign]) for end in ends]
    counts = [
        build.apply("floordiv", span, affine(abs(stride))) if abs(stride) > 1 else span for span in spans
    ]
    trips = bounds.extreme("min", [build.apply("add", count, affine(1)) for count in counts])
    cap = _cap(node, starts, ends, spans, stride, run)
    if build.as_affine(trips) is None and not any(map(build.as_affine, spans)):
        message = f"the bounds of the loop '{node.name}' are out of range: it can make at most {cap:,} trips"
        trips = affine(
            Checked(build.apply("max", trips, affine(0)), cap + 1, Site(message, None, node.source))
        )
    trips = build.where(run.loops.is_running(node, [trips], run), trips, build.constant(0, INT64))
    counter = run.builder.new_counter(cap)
    margins = [
        span - affine(counter) * abs(stride) for span in map(build.as_affine, spans) if span is not None
    ]
    nesting.assume(counter, margins)
    run.loops.heads[node] = Head(counter, trips)
    run.data_dependent.add(node)
    value = build.apply("add", first, affine(counter) * stride)
    low, high = _reach(starts, ends, stride, run)
    if build.as_affine(value) is None and high - low < MAX_EXTENT:  # this only tells inner bounds its range
        value = build.apply("min", build.apply("max", value, affine(low)), affine(high))
    return Term((), value, (), weak=True)


def _reach(starts: Sequence[Expr], ends: Sequence[Expr], stride: int, run: Elaboration) -> tuple[int, int]:
    """The least and the greatest value that a counter may have."""
    known = run.builder.nesting.facts(*starts, *ends)
    lower, upper = (starts, ends) if stride > 0 else (ends, starts)
    low = max(bounds.range_of(limit, known, run)[0] for limit in lower)
    return low, min(bounds.range_of(limit, known, run)[1] for limit in upper)


def _is_open(bound: Any, run: Elaboration) -> bool:
    """Whether a bound is left to the run. Data is, unless the Program is made for one call."""
    if bounds.is_dependent(bound, run):
        return True
    if not isinstance(bound, Node) or not run.compiling or run.builds_in_integers:
        return False
    try:
        run.value(bound)
    except UnsupportedError:  # Python code gives it
        return False
    return bound in run.data_dependent


def _cap(
    node: loop,
    starts: Sequence[Expr],
    ends: Sequence[Expr],
    spans: Sequence[Expr],
    stride: int,
    run: Elaboration,
) -> int:
    """The most trips that a loop can make."""
    known: list[Affine] = run.builder.nesting.facts(*starts, *ends)
    most = min(bounds.range_of(span, known, run)[1] for span in spans) // abs(stride) + 1
    if not any(map(build.as_affine, spans)):
        low, high = _reach(starts, ends, stride, run)
        most = min(most, (high - low) // abs(stride) + 1, MAX_EXTENT)
        if most == MAX_EXTENT and run.variation.of(node) != {node}:  # it can't be built in for a gradient
            longest = bounds.longest_axis(node, run)
            most = most if longest is None else ceil_div(longest, abs(stride))
    return max(most, 0)


def has_stopped(node: break_if, run: Elaboration) -> Term:
    builder, condition = run.builder, run.term(node.args[0])
    if condition.size != 1:
        raise ShapeError(
            f"pm.break_if needs one value, but {mention(node.args[0])} has shape {condition.shape}"
        )
    test = condition.expr if condition.expr.dtype == OPEN else build.cast(condition.expr, BOOL)
    if isinstance(earlier := place_of(node), break_if):
        test = build.where(run.term(earlier).expr, build.TRUE, test)
    return Term((), whole(builder.tabulate((), test)))


def current_value(node: trip_start, run: Elaboration) -> Term:
    builder, initial = run.builder, run.term(node.args[2])
    form = Form(initial.shape, ValueType(OPEN) if builder.is_open else initial.type)
    if node in run.loops.forms:
        form = _joined(form, run.loops.forms[node], node.variable, run.loops.is_blank(node.args[2]), run)
    current = Tensor(builder.unused_name(builder.label.name), form.shape, form.type.dtype)
    builder.nesting.varying[current] = frozenset([run.loops.heads[node.args[0]].counter])
    if node not in run.loops.forms and initial.type == (INT64, True):
        builder.integers.assume(current, initial.expr)  # for the first trial, which only finds types
    return Term(form.shape, whole(current), (), form.type.weak)


def _joined(before: Form, after: Form, variable: Writable, is_blank: bool, run: Elaboration) -> Form:
    """The form that holds a variable both before and after a trip."""
    if run.builder.is_open:
        dtype, weak = ValueType(OPEN)
    else:
        dtype, weak = after.type if is_blank else promote([before.type, after.type])
    shapes = sorted([before.shape, after.shape], key=len)
    if shapes[0] != shapes[1] and not (shapes[0] == () and (is_blank or shapes[1] in (before.shape, (1,)))):
        message = f"'{variable.name}' has shape {before.shape} before a trip, and {after.shape} after it"
        raise ShapeError(f"{message}; give it a shape=")
    return Form(shapes[1], ValueType(dtype if weak else run.builder.storage(dtype, variable), weak))


def needs_of_end(node: loop_end, run: Elaboration) -> Iterator[Node]:
    """The body in the order that it was written, as often as it takes to settle the carried types."""
    head, starts, lasts, steps = node.args
    yield head
    yield from (start.args[2] for start in starts)
    while True:
        yield from nodes_in([starts, steps, lasts])
        found = {}
        for start, last in zip(starts, lasts):
            before, after = (Form(term.shape, term.type) for term in (run.term(start), run.term(last)))
            form = _joined(before, after, start.variable, run.loops.is_blank(start), run)
            if form != before or (start not in run.loops.forms and before.type == (INT64, True)):
                found[start] = form
        if not found:
            return
        run.loops.forms |= found
        run.forget(head)


def final_values(node: loop_end, run: Elaboration) -> tuple[Term, ...]:
    head, starts, lasts, steps = node.args
    builder, (counter, trips) = run.builder, run.loops.heads[head]
    taken: set[Tensor] = set()

    def like(term: Term, current: Term) -> Term:
        return Term(current.shape, builder.operand(term, current.expr.dtype), (), current.weak)

    def in_body(term: Term) -> Tensor:
        tensor = term.tensor
        if tensor is None or tensor in taken or not builder.nesting.defines(tensor, counter):
            tensor = builder.tabulate(term.shape, term.expr, ".next")
            builder.nesting.varying[tensor] = builder.nesting.counters_of(term.expr) | {counter}
        taken.add(tensor)
        return tensor

    currents = list(map(run.term, starts))
    initials = [like(run.term(start.args[2]), current) for start, current in zip(starts, currents)]
    if counter.extent == 0 or not starts or (isinstance(trips, Const) and trips.value <= 0):
        return tuple(initials)
    carried = []
    for start, last, initial, current in zip(starts, lasts, initials, currents):
        final = Tensor(
            builder.unused_name(f"{run.path(start.variable)}.final"), current.shape, current.expr.dtype
        )
        updated = in_body(like(run.term(last), current))
        carried.append(Carry(builder.tensor_of(initial), builder.tensor_of(current), updated, final))
    exits = [in_body(run.term(step)) for step in steps[::-1] if isinstance(step, break_if)][:1]
    results = [*(carry.updated for carry in carried), *exits]
    body = builder.steps_for(results, lambda tensor: builder.nesting.defines(tensor, counter))
    made = Loop(counter, trips, tuple(carried), tuple(body), next(iter(exits), None), builder.label)
    builder.nesting.note(made)
    builder.add_step(made)
    return tuple(
        Term(term.shape, whole(carry.final), (), term.weak) for carry, term in zip(carried, currents)
    )
