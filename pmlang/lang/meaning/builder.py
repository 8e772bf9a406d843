"""Typed operations on Terms, which add up to a Program."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np

from pmlang.errors import DTypeError
from pmlang.ir import (
    Apply,
    Const,
    Expr,
    Load,
    Program,
    Role,
    Statement,
    Tensor,
    build,
)
from pmlang.ir.build import whole
from pmlang.ir.dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    OPEN,
    Array,
    DType,
    ValueType,
    is_float,
    is_half,
    is_numeric,
    is_python_number,
    promote,
    python_dtype,
    range_of_type,
    require_64_bits,
    type_for_misfit,
    type_like,
    widened_type,
)
from pmlang.ir.primitives import COMPARISONS, PRIMITIVES, Typing, identity, meeting_type
from pmlang.ir.program import needed_steps
from pmlang.lang.feeds import as_array
from pmlang.lang.meaning.terms import StatementBuilder, Term, refuse_faults
from pmlang.lang.meaning.types import Integers, known_type, result_type
from pmlang.lang.node import Node

_MAY_WRAP = (Typing.ARITHMETIC, Typing.SAME, Typing.BITS, Typing.SHIFT)


class ProgramBuilder(StatementBuilder):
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
        self.integers = Integers(self.statements)
        self.author: Node | None = None  # the node in hand
        self.authors: dict[Tensor, Node] = {}  # with `is_open`, that for which each statement was made
        self.known_types: dict[Tensor, ValueType | None] = {}
        self.opcodes: dict[Tensor, str] = {}
        self._converted: dict[tuple[Tensor, DType], Tensor] = {}

    def working(self, dtype: DType) -> DType:
        """As `storage`, for a value that is on its way to a result, and so needs at least float32."""
        stored = self.storage(dtype)
        return FLOAT32 if is_half(stored) and stored != dtype else stored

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
        super().add(statement)
        if self.is_open:
            self.known_types[statement.out] = result_type(statement, self.known_types)
            if self.author is not None:
                self.authors[statement.out] = self.author

    def operand(self, term: Term, dtype: DType = OPEN) -> Expr:
        """A term's expression, converted for an operation in `dtype`."""
        if self.is_open:
            return term.open_expr
        if (expr := term.expr).dtype == dtype:
            return build.as_value(expr)
        if (
            term.weak
            and isinstance(expr, Load)
            and not (expr.tensor in self._fallible or expr.tensor in self.nesting.varying)
        ):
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
        dtype, weak = meeting_type([term.type for term in terms], op)
        for term in terms:
            if not term.weak or term.expr.dtype.kind not in "iu" or dtype.kind not in "iu":
                continue
            if term.expr.dtype != dtype and not self.integers.stays_within(term.expr, range_of_type(dtype)):
                dtype = type_for_misfit(dtype, term.expr.dtype, op in COMPARISONS)
        is_given = any(not term.weak and term.expr.dtype == dtype for term in terms)
        return ValueType(dtype if weak or is_given else self.storage(dtype), weak)

    def apply(self, op: str, terms: Sequence[Term]) -> Term:
        """A primitive on aligned terms, without a statement."""
        if self.is_open:
            return self._applied_later(op, terms)
        dtype, weak = self.common_type(terms, op)
        expr = build.apply(op, *[self.operand(term, dtype) for term in terms])
        return Term(terms[0].shape, expr, terms[0].domain, weak)

    def _applied_later(self, op: str, terms: Sequence[Term]) -> Term:
        """As `apply`, with types left to the data. Python's numbers and indices have theirs already."""
        shape, domain = terms[0].shape, terms[0].domain
        if any(are_known := [term.weak and term.expr.dtype != OPEN for term in terms]):
            if all(are_known):
                dtype, weak = meeting_type([term.type for term in terms], op)
                return Term(
                    shape, build.apply(op, *(build.cast(term.expr, dtype) for term in terms)), domain, weak
                )
            if len(terms) == 2 and PRIMITIVES[op].typing in _MAY_WRAP:
                terms = self._widened_alike(terms)
        if op in ("and_", "or_") and (decided := self._decided(op, terms)):
            return decided
        return Term(shape, Apply(op, tuple([term.open_expr for term in terms]), OPEN), domain)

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
        if (given := self.type_of(term)) is None:
            return self._converted_later("widened_if_real" if only_real else "widened", term)
        wanted = widened_type(given, only_real)
        return term if only_real and wanted == given else self.converted(term, wanted)

    def cast_like(self, term: Term, models: Sequence[Term]) -> Term:
        """A term in the `type_like` that in which the models meet."""
        types = [found for model in models if (found := self.type_of(model)) is not None]
        if term.weak or not models:
            return term
        if len(types) < len(models):
            return self._converted_later("cast_like", term, reduce(self.promoted, map(self._sample, models)))
        given = self.type_of(term) or ValueType(OPEN)
        wanted = type_like(given, promote(types))
        return term if wanted == given else self.converted(term, wanted)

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
        if (given := self.type_of(model)) is None:
            return self._converted_later("lowest_of", self.constant(-math.inf), model)
        return Term((), build.constant(identity("max", given.dtype), given.dtype), (), given.weak)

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
        """A choice between aligned terms."""
        dtype, weak = self.common_type([chosen, other])
        expr = self.guarded_choice(
            chosen, condition.test, self.operand(chosen, dtype), self.operand(other, dtype)
        )
        return Term(chosen.shape, expr, chosen.domain, weak)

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
