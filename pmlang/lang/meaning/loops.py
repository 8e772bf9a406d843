"""The values of indices and counters, and a loop's exits and carried variables.

An index whose bounds vary has a box that holds all its values, and a condition that says which points count.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

from pmlang.errors import GraphError, LimitError, ShapeError, UnsupportedError
from pmlang.ir import Affine, Carry, Checked, Const, Counter, Expr, Loop, Site, Tensor, affine, build
from pmlang.ir.affine import ceil_div, positions
from pmlang.ir.build import whole
from pmlang.ir.dtypes import INT64, OPEN, Range, ValueType, promote
from pmlang.ir.guards import bounds
from pmlang.ir.sizes import as_extent
from pmlang.lang.expressions import Operation, func_op, index, var_index
from pmlang.lang.loops import MAX_LOOP_NESTING, break_if, loop, loop_end, loop_of, place_of, trip_start
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.meaning.subscripts import index_operand, integer_error
from pmlang.lang.meaning.terms import MAX_EXTENT, Term, extents_of, over
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.printer import mention
from pmlang.lang.structure import reachable
from pmlang.lang.variables import Writable, output, temp, write

# A range that reaches past this is taken to be that of a type, which says nothing of the data.
_TELLING = 2**14


def is_dependent(bound: Any, run: Elaboration) -> bool:
    return isinstance(bound, Node) and bool(bound.domain or run.variation.of(bound))


def _stride_of(node: Node, run: Elaboration) -> int:
    if run.variation.of(node.kwargs["stride"]):
        raise GraphError(f"the stride of '{node.name}' can't change with the trips of a loop")
    if (stride := int(run.size(node.kwargs["stride"]))) == 0:
        raise GraphError(f"the {node.op_name} '{node.name}' has a stride of 0")
    return stride


def index_values(node: index, run: Elaboration) -> Term:
    stride = _stride_of(node, run)
    if not any(is_dependent(bound, run) for bound in node.args):
        first, last = map(run.size, node.args)
        shape = (as_extent(max((last - first) // stride + 1, 0)),)
        return Term(shape, build.as_value(positions(shape)[0] * stride + first), (node,), weak=True)
    run.data_dependent.add(node)
    return _Range(node, stride, run).term()


def limits(bound: Any, op: str, extents: Mapping[Node, int], run: Elaboration, is_open: bool) -> list[Expr]:
    """Integers whose `op`, "min" or "max", is a bound. Unless it `is_open`, it is a size and is built in."""
    if not is_open:
        return [affine(run.size(bound))]
    applied = bound.op if isinstance(bound, Operation | func_op) and bound not in run.feeds else ""
    parts = [partial(limits, part, op, extents, run, _is_open(part, run)) for part in bound.args if applied]
    if applied == op:
        return [*parts[0](), *parts[1]()]
    if applied in ("add", "sub") and not _is_open(bound.args[1], run) and _is_integer(bound, run):
        return [build.apply(applied, limit, *parts[1]()) for limit in parts[0]()]  # in 64 bits, so none wraps
    term = index_operand(bound, run)
    if not _is_integer(bound, run):
        raise integer_error("a bound", bound, term.expr.dtype, run)
    if not term.domain and term.size != 1:
        raise ShapeError(f"{mention(bound)} has shape {term.shape}, so it needs a subscript to be a bound")
    return [build.cast(over(term, extents).expr, INT64)]


def _is_open(part: Any, run: Elaboration) -> bool:
    return is_dependent(part, run) or (isinstance(part, Node) and part in run.data_dependent)


def _is_integer(bound: Node, run: Elaboration) -> bool:
    return run.term(bound).expr.dtype.kind in "iuO"


def extreme(op: str, values: Sequence[Expr]) -> Expr:
    return build.as_value(reduce(partial(build.apply, op), values))


def range_of(limit: Expr, known: Sequence[Affine], run: Elaboration) -> tuple[int, int]:
    position = build.as_affine(limit)
    return run.builder.integers.range_of(limit) if position is None else bounds(position, known)


def _reach(lower: Sequence[Expr], upper: Sequence[Expr], run: Elaboration, guard: Expr = build.TRUE) -> Range:
    """The least and the greatest value that lies within some limits, where a guard holds."""
    known = run.builder.facts(guard, *lower, *upper)
    low = max(range_of(limit, known, run)[0] for limit in lower)
    return low, min(range_of(limit, known, run)[1] for limit in upper)


def _longest_axis(node: Node, run: Elaboration) -> int | None:
    """The longest of the axes on which an index or a counter is the subscript, less any number added to it.

    A loop with an exit has none, since its bounds needn't be reached.
    """
    if run.loops.axes is None:
        run.loops.axes, nodes = {}, reachable(run.graph)
        for access in (access for access in nodes if isinstance(access, var_index | write)):
            array = access.variable if isinstance(access, write) else access.args[0]
            sizes = array.dims if isinstance(array, Node) and not array.domain else ()
            for subscript, size in zip(access.args[1], sizes):
                shifted, offset = _as_shift(subscript)
                run.loops.axes.setdefault(shifted, []).append((size, offset))
        for stop in (stop for stop in nodes if isinstance(stop, break_if)):
            run.loops.axes.pop(loop_of(stop), None)
    return max((run.size(size) - offset for size, offset in run.loops.axes.get(node, ())), default=None)


def _as_shift(subscript: Any) -> tuple[Any, int]:
    if isinstance(subscript, Operation | func_op) and subscript.op in ("add", "sub"):
        shifted, offset = subscript.args
        if isinstance(offset, int):
            return shifted, offset if subscript.op == "add" else -offset
    return subscript, 0


class _Range:
    """A dependent index. It has its own value at each point of its box, so that guards compare it plainly."""

    def __init__(self, node: index, stride: int, run: Elaboration) -> None:
        self._node, self._stride, self._run = node, stride, run
        self._extents = extents_of([run.term(parent) for parent in node.domain[:-1]])
        self._parents = Term(tuple(self._extents.values()), build.TRUE, tuple(self._extents))
        self._within_parents = run.builder.inside(self._parents)
        self._lower, self._upper = (
            limits(bound, op, self._extents, run, is_dependent(bound, run))
            for bound, op in zip(node.args if stride > 0 else node.args[::-1], ("max", "min"))
        )

    def term(self) -> Term:
        node, stride, run = self._node, self._stride, self._run
        starts = self._lower if stride > 0 else self._upper
        first = extreme("max" if stride > 0 else "min", starts)
        run.loops.firsts[node] = Term(self._parents.shape, first, self._parents.domain, weak=True)
        run.builder.bounds.pop(node, None)
        start, ends = build.as_affine(first), [build.as_affine(end) for end in (*self._lower, *self._upper)]
        if start is not None and len(ends) == 2 and ends[0] and ends[1] and not (ends[1] - ends[0]).varying:
            window = (ends[1] - ends[0]).constant
            return self._over(start, window // abs(stride) + 1, stride)
        if not self._parents.size:
            return self._over(affine(0), 0, stride)
        low, high = self._box()
        lower, upper = self._as_affine(low, high)
        if start is not None and not start.varying:
            count = ((high if stride > 0 else low) - start.constant) // stride + 1
            values, tests = self._over(start, count, stride), []
        else:
            values = self._over(affine(low if stride > 0 else high), high - low + 1, 1 if stride > 0 else -1)
            origin = first if all(map(build.as_affine, starts)) else (lower if stride > 0 else upper)[0]
            phase = build.apply("mod", build.apply("sub", values.expr, origin), affine(abs(stride)))
            tests = [build.apply("eq", phase, affine(0))] if abs(stride) > 1 else []
        tests += [build.apply("ge", values.expr, limit) for limit in lower]
        tests += [build.apply("le", values.expr, limit) for limit in upper]
        if (inside := build.all_of(tests)) is not build.TRUE:
            run.builder.bounds[node] = Term(values.shape, inside, node.domain)
        return values

    def _over(self, start: Affine, count: int, stride: int) -> Term:
        shape = (*self._parents.shape, as_extent(max(count, 0)))
        return Term(
            shape, build.as_value(positions(shape)[-1] * stride + start), self._node.domain, weak=True
        )

    def _box(self) -> tuple[int, int]:
        """The least and the greatest value. Where the data decides, those of the axes that it goes over."""
        low, high = _reach(self._lower, self._upper, self._run, self._within_parents)
        if low < -_TELLING and not any(map(build.as_affine, self._lower)):
            low = 0
        if high > _TELLING and not any(map(build.as_affine, self._upper)):
            longest = _longest_axis(self._node, self._run)
            high = min(high, low + MAX_EXTENT - 1 if longest is None else longest - 1)
        return low, max(high, low - 1)

    def _as_affine(self, low: int, high: int) -> tuple[list[Affine], list[Affine]]:
        """The limits of each side. If one isn't affine, the whole bound is checked, and comes first."""
        node, count = self._node, high - low + 1
        least, greatest = extreme("max", self._lower), extreme("min", self._upper)
        has_points = build.apply("le", least, greatest)
        sides = []
        for sign, given, bound in ((1, self._lower, least), (-1, self._upper, greatest)):
            side = [limit for limit in map(build.as_affine, given) if limit is not None]
            if len(side) < len(given):
                written = node.args[sign * self._stride < 0]
                message = f"the bound {mention(written)} of the index '{node.name}' is out of range"
                site = Site(f"{message}: the index must stay from {low} to {high}", None, node.source)
                empty = build.count(count if sign > 0 else 0, INT64)
                offset = build.apply("sub", bound, affine(low - (sign < 0)))
                offset = build.where(self._within_parents, build.where(has_points, offset, empty), empty)
                side.insert(0, build.subscript(offset, count + 1, site) + (low - (sign < 0)))
            sides.append(side)
        return sides[0], sides[1]


class Head(NamedTuple):
    counter: Counter
    trips: Expr


class Form(NamedTuple):
    """The shape and the type in which a variable is carried."""

    shape: tuple[int, ...]
    type: ValueType


@dataclass
class LoopProgress:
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


def counter_value(node: loop, run: Elaboration) -> Term:
    if len(run.variation.of(node)) > MAX_LOOP_NESTING:  # as only a file's can
        raise LimitError(f"loops nest more than {MAX_LOOP_NESTING} deep")
    stride, nesting = _stride_of(node, run), run.builder.nesting
    sign, (inward, outward) = (1, ("max", "min")) if stride > 0 else (-1, ("min", "max"))
    starts, ends = (
        limits(bound, op, {}, run, _is_left_to_run(bound, run))
        for bound, op in zip(node.args, (inward, outward))
    )
    first = extreme(inward, starts)
    spans = [build.apply("sub", *(end, first)[::sign]) for end in ends]
    counts = [
        build.apply("floordiv", span, affine(abs(stride))) if abs(stride) > 1 else span for span in spans
    ]
    trips = extreme("min", [build.apply("add", count, affine(1)) for count in counts])
    low, high = _reach(starts, ends, run) if stride > 0 else _reach(ends, starts, run)
    cap = _cap(node, spans, (low, high), abs(stride), run)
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
    if build.as_affine(value) is None and high - low < MAX_EXTENT:  # this only tells inner bounds its range
        value = build.apply("min", build.apply("max", value, affine(low)), affine(high))
    return Term((), value, (), weak=True)


def _is_left_to_run(bound: Any, run: Elaboration) -> bool:
    """Whether a bound is left to the run. Data is, unless the Program is made for one call."""
    if is_dependent(bound, run):
        return True
    if not isinstance(bound, Node) or not run.compiling or run.builds_in_integers:
        return False
    try:
        run.value(bound)
    except UnsupportedError:  # Python code gives it
        return False
    return bound in run.data_dependent


def _cap(node: loop, spans: Sequence[Expr], reach: Range, step: int, run: Elaboration) -> int:
    """The most trips that a loop can make. `spans` are the distances from its first value to its limits."""
    known = run.builder.nesting.facts(*spans)
    most = min(range_of(span, known, run)[1] for span in spans) // step + 1
    if not any(map(build.as_affine, spans)):
        most = min(most, (reach[1] - reach[0]) // step + 1, MAX_EXTENT)
        if most == MAX_EXTENT and run.variation.of(node) != {node}:  # it can't be built in for a gradient
            longest = _longest_axis(node, run)
            most = most if longest is None else ceil_div(longest, step)
    return max(most, 0)


def has_stopped(node: break_if, run: Elaboration) -> Term:
    builder, condition = run.builder, run.term(node.args[0])
    if condition.size != 1:
        raise ShapeError(
            f"pm.break_if needs one value, but {mention(node.args[0])} has shape {condition.shape}"
        )
    test = condition.test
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
