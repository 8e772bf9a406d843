"""Grouping statements into layers: a reduction, the work on its terms, and the work that follows it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pmlang.ir import Apply, Expr, Label, Load, Program, Reduce, Statement, Tensor, affine, box
from pmlang.ir.affine import points
from pmlang.ir.build import as_value, load
from pmlang.ir.dtypes import INT64
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import inline, value_at
from pmlang.ir.padding import summed_factors
from pmlang.ir.traverse import loads, replace_parts
from pmlang.passes.quantize.loops import Scopes
from pmlang.passes.quantize.operands import Static, is_aligned, is_linear, is_one_to_one, on_axes

# Work of up to this many instructions is cheaper to do again for another reader than to store and load.
_WORTH_REPEATING = 4
LOAD_INSTRUCTIONS = 2  # a load has as many words as this many instructions


@dataclass(frozen=True)
class Group:
    """`last` defines the layer's result. It may read `reduction`, whose own result is never stored.

    The reduction has the axes of `last`, and after them any that `last` reads at fixed places: its passes.
    """

    last: Statement
    reduction: Statement | None
    labels: tuple[Label, ...]
    lane_axis: int | None = None  # of the result, if that is decided

    @property
    def statements(self) -> tuple[Statement, ...]:
        return (self.reduction, self.last) if self.reduction else (self.last,)

    def with_fold(self, fold: Expr) -> Group:
        """With another body for its reduction."""
        source = replace(self.statements[0], body=fold)
        return replace(self, reduction=source) if self.reduction else replace(self, last=source)


@dataclass(eq=False)
class Fusion:
    """A group, as the statements before its last are taken in."""

    last: Statement
    size: int
    awaited: Tensor | None  # the reduction that it finishes
    members: list[Statement]  # the last first
    parts: dict[Expr, Expr] = field(default_factory=dict)
    reduction: Statement | None = None

    def group(self) -> Group:
        def whole(statement: Statement) -> Statement:
            return replace(statement, body=as_value(replace_parts(statement.body, self.parts, again=True)))

        labels = tuple(member.label for member in reversed(self.members))
        return Group(whole(self.last), self.reduction and whole(self.reduction), labels)


class _Use(NamedTuple):
    """A load in whose place the value could be computed, and the group's statement that it lies in."""

    reader: Fusion
    element: Load
    scope: Statement


def with_whole_products(program: Program) -> Program:
    """A 64-bit product is never stored, so it must stay in one statement with the shift that follows it.

    So must the mask on a shift's amount.
    """

    def is_inner(producer: Statement, reader: Statement, element: Load, uses: int) -> bool:
        body = producer.body
        is_wide = producer.out.dtype == INT64 and isinstance(body, Apply) and not body.can_fail
        is_widening = is_wide and getattr(body, "op", "") == "cast" and body.operands[0].dtype.kind == "i"
        is_amount = getattr(body, "op", "") == "and_" and getattr(body.operands[1], "value", 0) == 31
        is_private = uses == 1 and is_aligned(element, reader) and body.depth < 8
        return is_widening or is_amount or (is_wide and is_private)

    has_shift = any(
        getattr(statement.body, "op", "") == "rshift" and statement.out.dtype == INT64
        for statement in program.statements
    )
    return inline(program, is_inner) if has_shift else program


def groups(
    program: Program, static: Static, sizes: Mapping[Tensor, int], limit: int
) -> list[Fusion | Statement]:
    """The work that depends on data, in order. A statement with no size, in instructions, is the host's."""
    carried = _carried(program, sizes)
    uses: dict[Tensor, dict[_Use, None]] = defaultdict(dict)
    stored, scopes = set(program.outputs.values()), Scopes()
    for statement in program.statements:
        if scopes.note(statement):  # what no trip changes isn't done again on each
            stored.update(tensor for tensor in statement.reads if tensor not in scopes)
    work: list[Fusion | Statement] = []

    def note(expr: Expr, reader: Fusion, scope: Statement) -> None:
        is_operand = summed_factors(expr) is not None
        for element in loads(expr):
            if is_operand or not is_in_range(element) or not is_linear(element.subscripts):
                stored.add(element.tensor)
            uses[element.tensor][_Use(reader, element, scope)] = None

    for statement in reversed(program.statements):
        out = statement.out
        if out in static:
            continue
        readers = list(uses[out])
        is_private = out not in stored and out in sizes and not statement.write
        if is_private and isinstance(statement.body, Reduce) and (reduction := _absorbed(statement, readers)):
            reader = readers[0].reader
            reader.reduction = reduction
            reader.members.append(statement)
            note(reduction.body, reader, reduction)
        elif is_private and _can_inline(statement, readers, carried.get(out), sizes[out], limit, static):
            for reader, element, scope in readers:
                reader.parts[element] = value = value_at(statement, element)
                reader.size += sizes[out] - LOAD_INSTRUCTIONS
                reader.awaited = carried.get(out, reader.awaited)
                reader.members.append(statement)
                note(value, reader, scope)
        elif out in sizes:
            work.append(reader := Fusion(statement, sizes[out], carried.get(out), [statement]))
            note(statement.body, reader, statement)
            stored.update(element.tensor for element in loads(*statement.expressions[1:]))
        else:
            work.append(statement)
            stored.update(statement.reads)
    return work[::-1]


def _carried(program: Program, sizes: Mapping[Tensor, int]) -> dict[Tensor, Tensor]:
    """For each statement that only finishes a reduction's results, that reduction."""
    carried: dict[Tensor, Tensor] = {}
    passed_on: dict[Tensor, int] = {}  # the order in which they were made
    for number, statement in enumerate(program.statements):
        out, readers = statement.out, program.consumers.get(statement.out, [])
        if out not in sizes:
            continue
        # Sums that have been narrowed to bytes are cheap to store, so wider work starts a new layer.
        sources = [
            tensor
            for tensor in statement.reads
            if tensor in passed_on and not tensor.dtype.itemsize == 1 < out.dtype.itemsize
        ]
        if isinstance(statement.body, Reduce):
            carried[out] = out
        elif sources:
            source = max(sources, key=lambda tensor: (tensor.dtype.itemsize > 1, passed_on[carried[tensor]]))
            carried[out] = carried[source]
        if out in carried and all(
            reader.out in sizes and not isinstance(reader.body, Reduce) and reader.points <= out.size
            for reader in readers
        ):
            passed_on[out] = number
    return carried


def _can_inline(
    statement: Statement,
    readers: list[_Use],
    reduction: Tensor | None,
    size: int,
    limit: int,
    static: Static,
) -> bool:
    out = statement.out
    if isinstance(statement.body, Reduce) or any(
        reader.size + size - LOAD_INSTRUCTIONS > limit for reader, _, _ in readers
    ):
        return False
    if reduction:
        (reader, element, scope), *others = readers
        is_free = reader.awaited in (None, reduction) and not isinstance(scope.body, Reduce)
        is_wider = (
            out.dtype.itemsize == 1 < reader.last.out.dtype.itemsize and reader.awaited is not reduction
        )
        is_whole = is_one_to_one(element.subscripts, out.shape, reader.last)
        return not others and is_free and not is_wider and is_whole
    large = [tensor for tensor in static.varying(statement) if tensor.size >= out.size]
    is_light = size <= _WORTH_REPEATING + LOAD_INSTRUCTIONS * len(statement.loads) and len(large) == 1
    is_repeatable = is_light and len(readers) <= 3 and large[0].dtype.itemsize <= out.dtype.itemsize
    if len(readers) > 1 and not is_repeatable:
        return False
    # What is broadcast would be computed again for each copy, but for the two halves of a split.
    return all(
        points(element.indices) <= out.size and scope.points <= 2 * points(element.indices)
        for _, element, scope in readers
    )


def _absorbed(statement: Statement, readers: list[_Use]) -> Statement | None:
    """A reduction on the axes of the one group that finishes it, if there is one."""
    (reader, element, _), reduction = readers[0], statement.body
    assert isinstance(reduction, Reduce)
    if reader.awaited is not statement.out or any(use.scope is not reader.last for use in readers):
        return None
    rank = len(element.subscripts)
    while any(other.subscripts[:rank] != element.subscripts[:rank] for _, other, _ in readers):
        rank -= 1
    is_fixed = not any(at.terms for _, other, _ in readers for at in other.subscripts[rank:])
    if not is_fixed or not is_one_to_one(element.subscripts[:rank], statement.out.shape[:rank], reader.last):
        return None
    if len(readers) != points(statement.axes[rank:]):
        return None
    kept = reader.last.axes
    passes = box(statement.out.shape[rank:], len(kept))
    places = dict(zip(statement.axes, (*element.subscripts[:rank], *map(affine, passes))))
    out = Tensor(statement.out.name, tuple(index.extent for index in kept + passes), statement.out.dtype)
    is_moved = statement.axes != kept
    label = replace(statement.label, index_names=()) if is_moved else statement.label
    for _, other, _ in readers:
        if (moved := load(out, (*kept, *other.subscripts[rank:]))) is not other:
            reader.parts[other] = moved
    return Statement(out, kept + passes, on_axes(reduction, places, len(out.shape)), label=label)
