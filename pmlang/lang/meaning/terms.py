"""Terms, which are arrays as expressions, and where their statements go.

Statements are made in one flat list. Each varies with the counters that it uses and with those of what it
reads, and goes into the innermost of their Loops. So what no trip changes is computed once, outside.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter, is_

from pmlang.errors import GraphError, LimitError, ShapeError
from pmlang.ir import (
    Affine,
    Apply,
    Const,
    Counter,
    Expr,
    Index,
    Load,
    Reduce,
    Statement,
    Tensor,
    Write,
    affine,
    box,
    build,
)
from pmlang.ir.affine import box_shape, positions, renumbered
from pmlang.ir.build import whole
from pmlang.ir.checks import drop_proved_checks, refuse_certain_faults
from pmlang.ir.definitions import StepDefinitions
from pmlang.ir.dense_write import dense_body
from pmlang.ir.derivatives import all_hold
from pmlang.ir.dtypes import (
    BOOL,
    INT32,
    OPEN,
    ValueType,
)
from pmlang.ir.guards import facts, has_data_bounds, split_guard
from pmlang.ir.inline import MAX_DEPTH, expands, is_elementwise, value_at
from pmlang.ir.primitives import identity
from pmlang.ir.program import Step, counters_in
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import loads, own_indices, postorder, rewrite, substitute, to_affine
from pmlang.lang.loops import escape_error
from pmlang.lang.node import Node
from pmlang.lang.sizes import broadcast_shape

# A `where` guards a subscript by copying the statements between them. These limits keep that work linear.
GUARD_REACH = 16  # statements; but of the elementwise ones, which are cheap to copy, only the first few count
_COUNTED_ELEMENTWISE = 12
_MAX_DISTANT_COPIES = 4  # of a statement, by the `where`s that are more than GUARD_REACH after it
_MAX_GUARDED_DEPTH = 32
_PIECE_DEPTH = 24  # a long copy is cut into statements that an enclosing `where` can still take in
# How many values a bound from data may span when nothing says less. Every device counts to this in int32.
MAX_EXTENT = 2**31 - 2


@dataclass(slots=True)  # never changed, but a frozen one is slow to make
class Term:
    """An array, as the expression for its element at `box(shape)`.

    With a domain, each axis belongs to one of the user's indices. Without, it is a whole array.
    """

    shape: tuple[int, ...]
    expr: Expr
    domain: tuple[Node, ...] = ()
    weak: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> ValueType:
        return ValueType(self.expr.dtype, self.weak)

    @property
    def tensor(self) -> Tensor | None:
        """The tensor that it is exactly, if there is one."""
        expr = self.expr
        if (
            isinstance(expr, Load)
            and expr.tensor.shape == self.shape
            and expr.subscripts == positions(self.shape)
        ):
            return expr.tensor
        return None

    @property
    def open_expr(self) -> Expr:
        """In a Program whose types are left to the data, where a weak value must yield to what it meets."""
        return build.cast(self.expr, OPEN) if self.weak else self.expr

    @property
    def test(self) -> Expr:
        """As a condition."""
        return self.expr if self.expr.dtype == OPEN else build.cast(self.expr, BOOL)

    def at(self, subscripts: Sequence[Affine]) -> Expr:
        return substitute(self.expr, dict(zip(box(self.shape), subscripts))) if self.shape else self.expr


def extents_of(terms: Sequence[Term]) -> dict[Node, int]:
    """The extent of each index in the terms' domains, in order of first appearance."""
    return {index: extent for term in terms for index, extent in zip(term.domain, term.shape)}


def align(terms: Sequence[Term], name_at: Callable[[int], str]) -> list[Term]:
    """The terms over one box: by index if any has a domain, else by NumPy's broadcasting."""
    if len({term.shape for term in terms}) == 1 and not any(term.domain for term in terms):
        return list(terms)
    extents = extents_of(terms)
    if not extents:
        shape = broadcast_shape(*(term.shape for term in terms))
        return [broadcast(term, shape) for term in terms]
    for position, term in enumerate(terms):
        if not term.domain and term.size != 1:
            raise ShapeError(
                f"{name_at(position)} has shape {term.shape}, so it needs subscripts beside indices"
            )
    return [over(term, extents) for term in terms]


def over(term: Term, extents: Mapping[Node, int]) -> Term:
    """A scalar or a term with a domain, over a domain that includes its own."""
    domain, shape = tuple(extents), tuple(extents.values())
    if all(map(is_, term.domain, domain)):
        return Term(shape, term.expr, domain, term.weak)
    axes = dict(zip(domain, positions(shape)))
    return Term(shape, term.at([axes[index] for index in term.domain]), domain, term.weak)


def broadcast(term: Term, shape: tuple[int, ...]) -> Term:
    if term.shape == shape:
        return term
    return Term(shape, term.at(positions(shape)[len(shape) - len(term.shape) :]), (), term.weak)


def _is_elementwise(body: Expr) -> bool:
    """Whether it has neither a reduction nor a choice."""
    return not any(
        isinstance(part, Reduce) or (isinstance(part, Apply) and part.op == "where")
        for part in postorder(body)
    )


class StatementBuilder(StepDefinitions):
    """Gives Terms their statements: in the right Loop, within bounds, and under their guards."""

    def __init__(self, reserved: Iterable[str], is_open: bool) -> None:
        super().__init__(reserved, is_open)
        self.nesting = Nesting(self)
        self.bounds: dict[Node, Term] = {}  # for a dependent index, whether each point of its box is in range
        self.ragged: set[Tensor] = set()  # the results of the statements that dependent bounds guard
        self.guarded: set[Tensor] = set()  # those that a `where` took in
        self._fallible: dict[Tensor, int] = {}  # how many statements back the checked subscript is
        self._distant_copies = collections.Counter[Tensor]()

    def add(self, statement: Statement) -> None:
        statement = self.nesting.with_large_operands_inlined(statement)
        self.nesting.note(statement)
        super().add(statement)

    def store(self, term: Term, note: str = "", is_forced: bool = False) -> Term:
        """Give a term a statement of its own. A later `where` may still guard its subscripts.

        A ragged term has one only if that is forced or it has grown deep, since its box may be vast.
        """
        body = term.open_expr if self.is_open else term.expr
        if not isinstance(body, Reduce) and self.inside(term) is not build.TRUE:
            if body.depth <= _PIECE_DEPTH and not is_forced:
                return term
            body = self.bounded(term, body)
        if term.domain and MAX_EXTENT in term.shape:
            raise LimitError(
                f"this needs an array over the index '{term.domain[term.shape.index(MAX_EXTENT)].name}',"
                " whose bounds come from data; limit them, as in pm.minimum(last[i], n - 1)"
            )
        out = self.tabulate(term.shape, body, note)
        if (body.can_fail or self._fallible) and not has_data_bounds(split_guard(self.statements[out])[0]):
            reaches = [
                self._fallible[tensor] for tensor in self.statements[out].reads if tensor in self._fallible
            ]
            reach = 0 if body.can_fail else min(reaches, default=GUARD_REACH + 1)
            reach += not body.can_fail and (reach < _COUNTED_ELEMENTWISE or not _is_elementwise(body))
            if reach <= GUARD_REACH and body.depth <= _MAX_GUARDED_DEPTH:
                self._fallible[out] = reach
        return Term(term.shape, whole(out), term.domain, term.weak)

    def tensor_of(self, term: Term) -> Tensor:
        self.require_dense(term)
        tensor = term.tensor or self.store(term, ".value").tensor
        assert tensor is not None
        return tensor

    def inside(self, term: Term) -> Expr:
        """Whether a point of a term's box is within the bounds of its indices. Elsewhere it has no value."""
        if not self.bounds:
            return build.TRUE
        extents = dict(zip(term.domain, term.shape))
        return build.all_of([over(self.bounds[i], extents).expr for i in term.domain if i in self.bounds])

    def require_dense(self, term: Term) -> None:
        if self.inside(term) is not build.TRUE:
            name = next(index.name for index in term.domain if index in self.bounds)
            raise GraphError(
                f"this expression is ragged, since the bounds of its index '{name}' vary, so it can't be"
                " fetched or used as an array; reduce it, or write it through the index"
            )

    def bounded(self, term: Term, value: Expr, other: Const | None = None) -> Expr:
        """`value` at the points of a term that are within bounds, and elsewhere `other` or zero."""
        if (guard := self.inside(term)) is build.TRUE:
            return value
        return build.where(guard, self.under(guard, value), other or build.constant(0, value.dtype))

    def under(self, guard: Expr, value: Expr) -> Expr:
        """A value that will be evaluated only where a guard holds, with what could fail in it taken in."""
        value = self._under(guard, value, self._fallible_sources(guard)) if self._fallible else value
        return drop_proved_checks(value, self.facts(guard, value))

    def facts(self, guard: Expr, *roots: Expr) -> list[Affine]:
        """What is at least 0 where some expressions are evaluated under a guard."""
        return (facts([(guard, True)]) if guard is not build.TRUE else []) + self.nesting.facts(guard, *roots)

    def guarded_choice(self, place: Term, test: Expr, chosen: Expr, other: Expr) -> Expr:
        """A `where` at the points of a term, which takes in whatever could fail in its branches."""
        if self._fallible:
            settled = self._fallible_sources(test)
            chosen = self._under(all_hold([self.inside(place), test]), chosen, settled)
            other = self._under(all_hold([self.inside(place), build.negate(test)]), other, settled)
        expr = build.where(test, chosen, other)
        if self.is_open and isinstance(expr, Apply) and expr.op == "where":
            expr = Apply("where", expr.operands, OPEN)
        return drop_proved_checks(expr, self.facts(self.inside(place), expr)) if expr.can_fail else expr

    def _fallible_sources(self, expr: Expr) -> set[Tensor]:
        found: set[Tensor] = set()
        pending = [load.tensor for load in loads(expr)]
        while pending and len(found) < 4 * GUARD_REACH:
            if (tensor := pending.pop()) in self._fallible and tensor not in found:
                found.add(tensor)
                pending += self.statements[tensor].reads
        return found

    def _under(self, guard: Expr, branch: Expr, settled: set[Tensor]) -> Expr:
        """A branch in which nothing that can fail is computed unless the guard holds.

        What the condition itself needs, `settled`, is computed anyway.
        """
        taken: dict[Expr, Expr] = {}
        distant: set[Tensor] = set()

        def untaken(expr: Expr, distance: int) -> list[tuple[Load, int]]:
            return [
                (load, distance)
                for load in loads(expr)
                if load.tensor in self._fallible
                and not (load.can_fail or load in taken or load.tensor in settled)
                and (distance <= GUARD_REACH or self._distant_copies[load.tensor] < _MAX_DISTANT_COPIES)
            ]

        pending = untaken(branch, 0) if branch.depth <= _MAX_GUARDED_DEPTH else []
        while pending:
            load, distance = pending.pop()
            if load in taken:
                continue
            producer = self.statements[load.tensor]
            if isinstance(producer.body, Reduce):
                taken[load] = self._guarded_reduction(guard, producer, load, settled)
            elif earlier := untaken(value := value_at(producer, load), distance + 1):
                pending += [(load, distance), *earlier]
                continue
            else:
                taken[load] = self._cut(guard, rewrite(value, taken.get))
            self.guarded.add(load.tensor)
            if distance > GUARD_REACH:
                distant.add(load.tensor)
        self._distant_copies.update(distant)
        return rewrite(branch, taken.get)

    def _cut(self, guard: Expr, value: Expr) -> Expr:
        """An expression that has grown deep, as a statement that computes it where the guard holds."""
        if value.depth <= (_PIECE_DEPTH if _is_elementwise(value) else _MAX_GUARDED_DEPTH):
            return value
        used = own_indices(guard, value)
        guarded = build.where(guard, value, build.constant(0, value.dtype))
        body = drop_proved_checks(substitute(guarded, renumbered(used)[1]))
        return self.store(Term(box_shape(used), body), ".guarded").at(list(map(affine, used)))

    def _guarded_reduction(self, guard: Expr, producer: Statement, load: Load, settled: set[Tensor]) -> Expr:
        """A reduction whose terms are read only for the results that are chosen. Each is computed once."""
        reduction, out = producer.body, producer.out
        assert isinstance(reduction, Reduce)
        used = own_indices(guard, load)
        axes, compact = renumbered(used)
        guard, shape, place = substitute(guard, compact), box_shape(axes), tuple(map(affine, used))
        subscripts = [to_affine(substitute(at, compact)) for at in load.subscripts]
        if math.prod(shape) > out.size and (chosen := self._chosen(out, subscripts, axes, guard)):
            guard, shape, subscripts, place = chosen, out.shape, list(positions(out.shape)), load.subscripts
        inner, moved = renumbered(reduction.over, len(shape))
        moved |= zip(producer.axes, subscripts)
        body = self._under(guard, substitute(reduction.body, moved), settled)
        unread = build.constant(identity("add", body.dtype), body.dtype)
        guarded = drop_proved_checks(build.where(guard, body, unread))
        return self.store(Term(shape, Reduce(reduction.op, inner, guarded)), ".guarded").at(place)

    def _chosen(
        self, tensor: Tensor, subscripts: Sequence[Affine], axes: tuple[Index, ...], guard: Expr
    ) -> Expr | None:
        """Whether the guard holds at any of the points that read an element, if that is cheap to tell."""
        zero, one = (build.constant(count, OPEN if self.is_open else INT32) for count in (0, 1))
        inside = build.all_of(list(map(build.within, subscripts, tensor.shape)))
        write = Write(tuple(subscripts), zero, "add", inside)
        reads = dense_body(tensor.shape, axes, build.where(guard, one, zero), write, self)
        return reads and build.apply("ne", self.store(Term(tensor.shape, reads), ".reads").expr, zero)


_NONE: frozenset[Counter] = frozenset()


class Nesting:
    def __init__(self, definitions: StepDefinitions) -> None:
        self.varying: dict[Tensor, frozenset[Counter]] = {}
        self._statements, self._order = definitions.statements, definitions.order
        self._labels = definitions.counters
        self._facts: dict[Counter, Sequence[Affine]] = {}
        self._large: set[Tensor] = set()  # far larger than what they are made from, as a product's terms are

    def assume(self, counter: Counter, margins: Sequence[Affine]) -> None:
        """Note expressions that are at least 0 on each trip."""
        self._facts[counter] = [*margins, *self.facts(*margins)]

    def facts(self, *roots: Expr) -> list[Affine]:
        """What holds of the counters that some expressions use, and so wherever those are evaluated."""
        if not self._labels:
            return []
        return list(
            dict.fromkeys(fact for counter in counters_in(*roots) for fact in self._facts.get(counter, ()))
        )

    def counters_of(self, expr: Expr) -> frozenset[Counter]:
        return (
            self._joined(counters_in(expr), (load.tensor for load in loads(expr))) if self._labels else _NONE
        )

    def _joined(self, counters: Iterable[Counter], reads: Iterable[Tensor]) -> frozenset[Counter]:
        return frozenset(counters).union(*(self.varying.get(tensor, _NONE) for tensor in reads))

    def note(self, step: Step) -> None:
        if self._labels and (counters := self._joined(step.counters, step.reads)):
            self.varying |= dict.fromkeys(step.results, counters)
        if not isinstance(step, Statement) or not step.out.shape or not is_elementwise(step):
            return
        if expands(step) or any(
            read in self._large and hint(read.size) <= hint(step.out.size) for read in step.reads
        ):
            self._large.add(step.out)

    def with_large_operands_inlined(self, statement: Statement) -> Statement:
        """A large value from outside a statement's loop would have to be stored, so it is computed inside."""
        if not self._labels or self._large.isdisjoint(statement.reads):
            return statement
        counters = self._joined(statement.counters, statement.reads)

        def inlined(expr: Expr) -> Expr | None:
            if not isinstance(expr, Load) or expr.tensor not in self._large or expr.can_fail:
                return None
            is_outside = self.varying.get(expr.tensor, _NONE) < counters
            return value_at(self._statements[expr.tensor], expr) if is_outside else None

        while statement.body.depth < MAX_DEPTH // 2:
            expanded = statement.map(lambda root: rewrite(root, inlined))
            if expanded.expressions == statement.expressions:
                break
            statement = expanded
        return statement

    def defines(self, tensor: Tensor, counter: Counter) -> bool:
        """Whether a step in a counter's Loop does."""
        return tensor in self._order and counter in self.varying.get(tensor, _NONE)

    def require_fixed(self, tensor: Tensor) -> None:
        """Refuse a value that is wanted outside its loop."""
        if counters := self.varying.get(tensor):
            loop = self._labels[min(counters, key=attrgetter("number"))]
            label = self._statements[tensor].label if tensor in self._statements else loop
            raise escape_error(f"'{label.name}'", loop.source, label.source)


def refuse_faults(steps: Iterable[Step]) -> None:
    """Raise if a subscript must go out of range."""
    for statement in _certain(steps):
        guard = statement.write.guard if statement.write else build.TRUE
        for expr in statement.expressions if guard is build.TRUE else (guard,):
            if expr.can_fail and statement.points:
                refuse_certain_faults(expr)


def _certain(steps: Iterable[Step]) -> Iterator[Statement]:
    """The statements that run for every value of their counters."""
    for step in steps:
        if isinstance(step, Statement):
            yield step
        elif step.exit is None and isinstance(step.trips, Const):
            yield from _certain(step.body)
