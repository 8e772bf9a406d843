"""Building a Program from array values: types, alignment by index, and one statement per operation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np

from pmlang.errors import DTypeError, GraphError, LimitError, ShapeError
from pmlang.ir import (
    Affine,
    Apply,
    Const,
    Expr,
    Index,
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
from pmlang.ir.checks import drop_proved_checks
from pmlang.ir.definitions import StepDefinitions
from pmlang.ir.dense_write import dense_body
from pmlang.ir.derivatives import all_hold
from pmlang.ir.dtypes import (
    BOOL,
    FLOAT32,
    HALF_FLOATS,
    INT32,
    INT64,
    OPEN,
    Array,
    DType,
    ValueType,
    is_float,
    is_numeric,
    is_python_number,
    promote,
    python_dtype,
    require_64_bits,
    type_for_misfit,
    type_like,
    widened_type,
)
from pmlang.ir.guards import facts, has_data_bounds, split_guard
from pmlang.ir.inline import value_at
from pmlang.ir.primitives import COMPARISONS, PRIMITIVES, Typing, identity
from pmlang.ir.program import needed_steps
from pmlang.ir.ranges import range_of_type
from pmlang.ir.traverse import loads, own_indices, postorder, rewrite, substitute, to_affine
from pmlang.lang.feeds import as_array
from pmlang.lang.meaning.placement import Nesting, refuse_faults
from pmlang.lang.meaning.types import Integers, known_type, result_type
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
_MAY_WRAP = (Typing.ARITHMETIC, Typing.SAME, Typing.BITS, Typing.SHIFT)


@dataclass(frozen=True, slots=True)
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
        is_whole = isinstance(expr, Load) and expr.tensor.shape == self.shape and expr is whole(expr.tensor)
        return expr.tensor if isinstance(expr, Load) and is_whole else None

    def at(self, subscripts: Sequence[Affine]) -> Expr:
        return substitute(self.expr, dict(zip(box(self.shape), subscripts)))


def positions(shape: Sequence[int]) -> tuple[Affine, ...]:
    return tuple(map(affine, box(shape)))


def whole(tensor: Tensor) -> Load:
    return Load(tensor, positions(tensor.shape))


def extents_of(terms: Sequence[Term]) -> dict[Node, int]:
    """The extent of each index in the terms' domains, in order of first appearance."""
    return {index: extent for term in terms for index, extent in zip(term.domain, term.shape)}


def align(terms: Sequence[Term], name_at: Callable[[int], str]) -> list[Term]:
    """The terms over one box: by index if any has a domain, else by NumPy's broadcasting."""
    if all(term.shape == terms[0].shape and not term.domain for term in terms):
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
    if all(own is other for own, other in zip(term.domain, domain)):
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


class ProgramBuilder(StepDefinitions):
    """Collects inputs, constants and statements.

    With `is_open`, types are left to the data: tensors are OPEN, and no cast is added. `known_types`
    then has those that declarations settle, and `opcodes` names the rows of statements that choose a type.
    With `real`, every floating-point variable has that type. A value on its way to one may be wider.
    """

    def __init__(self, reserved: Iterable[str], is_open: bool = False, real: DType | None = None) -> None:
        super().__init__(reserved, is_open)
        self.real = real
        self.inputs: dict[Tensor, Role] = {}
        self.constants: dict[Tensor, Array] = {}
        self.guarded: set[Tensor] = set()  # those that a `where` took in
        self.integers = Integers(self.statements)
        self.known_types: dict[Tensor, ValueType | None] = {}
        self.opcodes: dict[Tensor, str] = {}
        self.nesting = Nesting(self)
        self.ragged: set[Tensor] = set()  # the results of the statements that dependent bounds guard
        self.bounds: dict[Node, Term] = {}  # for a dependent index, whether each point of its box is in range
        self._fallible: dict[Tensor, int] = {}  # how many statements back the checked subscript is
        self._distant_copies: Counter[Tensor] = Counter()
        self._converted: dict[tuple[Tensor, DType], Tensor] = {}

    def working(self, dtype: DType) -> DType:
        """As `storage`, for a value that is on its way to a result, and so needs at least float32."""
        stored = self.storage(dtype)
        return FLOAT32 if stored in HALF_FLOATS and stored != dtype else stored

    def storage(self, dtype: DType, variable: Node | None = None) -> DType:
        """The type that holds values of `dtype`. A variable marked `wide` never narrows to 16 bits."""
        if variable is not None and variable.kwargs.get("wide"):
            return self.working(dtype)
        if self.is_open:
            return OPEN
        return self.real if self.real is not None and is_float(dtype) else dtype

    def input(self, name: str, shape: tuple[int, ...], dtype: DType, role: Role, variable: Node) -> Term:
        weak = role is Role.SCALAR
        tensor = Tensor(name, shape, dtype if weak and not self.is_open else self.storage(dtype, variable))
        self.inputs[tensor] = role
        return Term(shape, whole(tensor), (), weak)

    def constant(self, value: Any) -> Term:
        """A Python scalar, or anything that NumPy takes as an array of numbers."""
        if is_python_number(value):
            require_64_bits(value)
            return Term((), Const(value, python_dtype(value)), (), weak=True)
        array = as_array(value, "a constant")
        if not is_numeric(array.dtype):
            raise DTypeError(f"{value!r} is not a number or an array of numbers")
        array = array.astype(
            array.dtype.newbyteorder("=") if self.is_open else self.storage(array.dtype), copy=False
        )
        if array.size == 1:
            return Term(array.shape, Const(array.item(), array.dtype))
        tensor = Tensor(
            self.unused_name(f"{self.label.name}.constant"), array.shape, self.storage(array.dtype)
        )
        self.constants[tensor], self.known_types[tensor] = array, ValueType(array.dtype)
        return Term(array.shape, whole(tensor))

    def add(self, statement: Statement) -> None:
        statement = self.nesting.with_large_operands_inlined(statement)
        self.nesting.note(statement)
        if self.is_open:
            self.known_types[statement.out] = result_type(statement, self.known_types)
        super().add(statement)

    def store(self, term: Term, note: str = "", is_forced: bool = False) -> Term:
        """Give a term a statement of its own. A later `where` may still guard its subscripts.

        A ragged term has one only if that is forced or it has grown deep, since its box may be vast.
        """
        body = self.operand(term) if self.is_open else term.expr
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
        return [*facts([(guard, True)]), *self.nesting.facts(guard, *roots)]

    def operand(self, term: Term, dtype: DType = OPEN) -> Expr:
        """A term's expression, converted for an operation in `dtype`."""
        expr = term.expr
        if self.is_open:
            return build.cast(expr, OPEN) if term.weak else expr
        is_plain = isinstance(expr, Load) and not (
            expr.tensor in self._fallible or expr.tensor in self.nesting.varying
        )
        if term.weak and expr.dtype != dtype and isinstance(expr, Load) and is_plain:
            # A statement of its own lets the host narrow a Python number before a device sees it.
            source = expr.tensor
            if (source, dtype) not in self._converted:
                body = build.cast(whole(source), dtype)
                self._converted[source, dtype] = self.tabulate(source.shape, body, f".{dtype}")
            return Load(self._converted[source, dtype], expr.subscripts)
        return build.cast(expr, dtype)

    def common_type(self, terms: Sequence[Term], op: str | None = None) -> ValueType:
        """The type in which terms meet, for a primitive or for a choice between them."""
        if self.is_open:
            return ValueType(OPEN)
        types = [term.type for term in terms]
        dtype, weak = PRIMITIVES[op].operand_type(types) if op else promote(types)
        for term in terms:
            if not term.weak or term.expr.dtype.kind not in "iu" or dtype.kind not in "iu":
                continue
            if term.expr.dtype != dtype and not self.integers.stays_within(term.expr, range_of_type(dtype)):
                dtype = type_for_misfit(dtype, term.expr.dtype, op in COMPARISONS)
        is_given = any(not term.weak and term.expr.dtype == dtype for term in terms)
        return ValueType(dtype if weak or is_given else self.storage(dtype), weak)

    def apply(self, op: str, terms: Sequence[Term]) -> Term:
        """A primitive on aligned terms, without a statement."""
        first = terms[0]
        if self.is_open and all(term.weak and term.expr.dtype != OPEN for term in terms):
            dtype, weak = PRIMITIVES[op].operand_type([term.type for term in terms])
            return Term(
                first.shape, build.apply(op, *(build.cast(t.expr, dtype) for t in terms)), first.domain, weak
            )
        if self.is_open and op in ("and_", "or_") and (decided := self._decided(op, terms)):
            return decided
        if self.is_open and len(terms) == 2 and PRIMITIVES[op].typing in _MAY_WRAP:
            terms = self._widened_alike(terms)
        dtype, weak = self.common_type(terms, op)
        operands = tuple(self.operand(term, dtype) for term in terms)
        expr = Apply(op, operands, OPEN) if self.is_open else build.apply(op, *operands)
        return Term(first.shape, expr, first.domain, weak)

    def _decided(self, op: str, terms: Sequence[Term]) -> Term | None:
        """`test & False` or `test | True`, which doesn't read a gather in the test once types are known."""
        for constant, test in (terms, terms[::-1]):
            producer = self.statements.get(test.expr.tensor) if isinstance(test.expr, Load) else None
            if constant.expr is Const(op == "or_", BOOL) and producer and producer.out in self._fallible:
                primitive = PRIMITIVES.get(producer.body.op) if isinstance(producer.body, Apply) else None
                if primitive and primitive.typing is Typing.TEST:
                    return replace(constant, weak=False)
        return None

    def cast(self, term: Term, dtype: DType, is_working: bool = False) -> Term:
        if self.is_open:
            return Term(term.shape, Apply("cast", (self.operand(term),), dtype), term.domain)
        stored = self.working(dtype) if is_working else self.storage(dtype)
        return Term(term.shape, self.operand(term, stored), term.domain)

    def type_of(self, term: Term) -> ValueType | None:
        """None if it follows data that is still to come."""
        return known_type(self.operand(term), self.known_types) if self.is_open else term.type

    def converted(self, term: Term, wanted: ValueType) -> Term:
        """A term in the type of an array, which takes a statement unless it has that type already."""
        stored = wanted if self.is_open else ValueType(self.working(wanted.dtype))
        if wanted.weak or self.type_of(term) == stored:
            return term
        return self.store(self.cast(term, wanted.dtype, is_working=True))

    def widened(self, term: Term, only_real: bool = False) -> Term:
        """A term in its `widened_type`."""
        if (own := self.type_of(term)) is None:
            return self._converted_later("widened_if_real" if only_real else "widened", term)
        wanted = widened_type(own, only_real)
        return term if only_real and wanted == own else self.converted(term, wanted)

    def cast_like(self, term: Term, models: Sequence[Term]) -> Term:
        """A term in the `type_like` that in which the models meet."""
        types = [found for model in models if (found := self.type_of(model)) is not None]
        if term.weak or not models:
            return term
        if len(types) < len(models):
            return self._converted_later("cast_like", term, reduce(self.promoted, map(self._sample, models)))
        own = self.type_of(term) or ValueType(OPEN)
        wanted = type_like(own, promote(types))
        return term if wanted == own else self.converted(term, wanted)

    def promoted(self, term: Term, other: Term) -> Term:
        """A term in the type in which it would meet another."""
        if not self.is_open:
            return self.converted(term, self.common_type([term, other]))
        choice = Apply("where", (build.TRUE, self.operand(term), self.operand(other)), OPEN)
        wanted = known_type(choice, self.known_types)
        return (
            self._converted_later("promoted", term, other) if wanted is None else self.converted(term, wanted)
        )

    def lowest_of(self, model: Term) -> Term:
        """The least value of a term's type."""
        if (own := self.type_of(model)) is None:
            return self._converted_later("lowest_of", self.constant(-math.inf), model)
        return Term((), build.constant(identity("max", own.dtype), own.dtype), (), own.weak)

    def _converted_later(self, opcode: str, term: Term, model: Term | None = None) -> Term:
        """A conversion that a lowered graph makes when it has the data. To all else, it is a copy."""
        if model is not None and not model.size:
            return term
        sample = self.operand(self._sample(model or self.constant(False)))
        choice = Apply("where", (build.TRUE, self.bounded(term, self.operand(term)), sample), OPEN)
        result = self.store(Term(term.shape, choice, (), term.weak))
        out = self.tensor_of(result)
        self.opcodes[out], self.known_types[out] = opcode, None
        return replace(result, domain=term.domain)

    def _sample(self, term: Term) -> Term:
        """A scalar of a term's type."""
        if isinstance(term.expr, Const) or not term.size:
            return Term((), term.expr if term.size else build.FALSE, (), term.weak or not term.size)
        if isinstance(term.expr, Load):
            tensor = term.expr.tensor
        else:
            tensor = self.tensor_of(Term(term.shape, self.bounded(term, term.expr), (), term.weak))
        return Term((), build.load(tensor, [0] * len(tensor.shape)), (), term.weak)

    def _widened_alike(self, terms: Sequence[Term]) -> Sequence[Term]:
        """If one value of an index doesn't fit an array, all widen it. A row would see only its own."""
        for position, (integers, array) in enumerate((terms, terms[::-1])):
            if integers.weak and integers.expr.dtype == INT64 and integers.expr.indices and not array.weak:
                low, high = self.integers.range_of(integers.expr)
                if low < 0 or high > np.iinfo(np.int8).max:
                    extreme = self.constant(high if low >= 0 else min(low, ~high))
                    widened = self.promoted(array, extreme)
                    return (widened, integers) if position else (integers, widened)
        return terms

    def where(self, condition: Term, chosen: Term, other: Term) -> Term:
        """A choice between aligned terms, which takes in whatever could fail in its branches."""
        test = condition.expr if condition.expr.dtype == OPEN else build.cast(condition.expr, BOOL)
        dtype, weak = self.common_type([chosen, other])
        branches = [self.operand(chosen, dtype), self.operand(other, dtype)]
        if self._fallible:
            settled = self._fallible_sources(test)
            guards = [all_hold([self.inside(chosen), side]) for side in (test, build.negate(test))]
            branches = [self._under(guard, branch, settled) for guard, branch in zip(guards, branches)]
        expr = build.where(test, *branches)
        if self.is_open and isinstance(expr, Apply) and expr.op == "where":
            expr = Apply("where", expr.operands, OPEN)
        expr = drop_proved_checks(expr, self.facts(self.inside(chosen), expr)) if expr.can_fail else expr
        return Term(chosen.shape, expr, chosen.domain, weak)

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
        shape = tuple(index.extent for index in used)
        guarded = build.where(guard, value, build.constant(0, value.dtype))
        body = drop_proved_checks(substitute(guarded, dict(zip(used, positions(shape)))))
        return self.store(Term(shape, body), ".guarded").at(list(map(affine, used)))

    def _guarded_reduction(self, guard: Expr, producer: Statement, load: Load, settled: set[Tensor]) -> Expr:
        """A reduction whose terms are read only for the results that are chosen. Each is computed once."""
        reduction, out = producer.body, producer.out
        assert isinstance(reduction, Reduce)
        used = own_indices(guard, load)
        axes = box([index.extent for index in used])
        compact = dict(zip(used, map(affine, axes)))
        guard, subscripts = (
            substitute(guard, compact),
            [to_affine(substitute(at, compact)) for at in load.subscripts],
        )
        shape, place = tuple(index.extent for index in axes), tuple(map(affine, used))
        if math.prod(shape) > out.size and (chosen := self._chosen(out, subscripts, axes, guard)):
            guard, shape, subscripts, place = chosen, out.shape, list(positions(out.shape)), load.subscripts
        inner = box([index.extent for index in reduction.over], len(shape))
        moved = dict(zip(producer.axes, subscripts)) | dict(zip(reduction.over, map(affine, inner)))
        body = self._under(guard, substitute(reduction.body, moved), settled)
        unread = build.constant(identity("add", body.dtype), body.dtype)
        guarded = drop_proved_checks(build.where(guard, body, unread))
        return self.store(Term(shape, Reduce(reduction.op, inner, guarded)), ".guarded").at(place)

    def _chosen(
        self, tensor: Tensor, subscripts: Sequence[Affine], axes: tuple[Index, ...], guard: Expr
    ) -> Expr | None:
        """Whether the guard holds at any of the points that read an element, if that is cheap to tell."""
        zero, one = (build.constant(count, self.storage(INT32)) for count in (0, 1))
        inside = build.all_of(list(map(build.within, subscripts, tensor.shape)))
        write = Write(tuple(subscripts), zero, "add", inside)
        reads = dense_body(tensor.shape, axes, build.where(guard, one, zero), write, self)
        return reads and build.apply("ne", self.store(Term(tensor.shape, reads), ".reads").expr, zero)

    def program(self, name: str, outputs: Mapping[str, Tensor]) -> Program:
        """The statements that the outputs need. Raises if one has a subscript that must go out of range."""
        for tensor in outputs.values():
            self.nesting.require_fixed(tensor)
        steps = self.steps_for(outputs.values(), lambda tensor: tensor not in self.constants)
        needed = set(outputs.values())
        kept = needed_steps(steps, needed)
        known = needed.intersection(self.constants).difference(*(step.results for step in kept))
        constants = {tensor: self.constants[tensor] for tensor in sorted(known, key=attrgetter("name"))}
        refuse_faults(kept)
        inputs = {tensor: role for tensor, role in self.inputs.items() if tensor in needed}
        return Program(name, inputs, kept, dict(outputs), constants)
