"""Expanding one statement into rows, by index arithmetic on whole arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Reduce,
    Statement,
    Tensor,
    Write,
    affine,
    ravel,
)
from pmlang.ir.affine import box_shape, points, positions
from pmlang.ir.dtypes import BOOL, INT64, OPEN, Array, ValueType
from pmlang.ir.guards import split_guard
from pmlang.ir.primitives import SEARCHES, identity
from pmlang.ir.scalars import ARITIES, CODES, CONVERSIONS, Segment, compact
from pmlang.ir.traverse import has_loads, postorder, replace_parts
from pmlang.lang.meaning.types import Types, known_type
from pmlang.passes.lowering.rows import Operand, RowBuilder, accumulate, known, overwrite, search, select
from pmlang.reference.block import Block
from pmlang.reference.scalars import Values, compute

_WIDENING = {"add": "sum", "mul": "prod"}


@dataclass(slots=True)
class Naming:
    """How a statement's rows are named: its own by `path` and `stem`, and its steps after them."""

    path: str
    stem: str
    suffix: str = ""

    def segment(self, shape: tuple[int, ...]) -> Segment:
        if shape in ((), (1,)):
            return Segment(self.path)
        return Segment(self.stem, shape, suffix=self.suffix)


def estimate_rows(statement: Statement) -> int:
    """About how many rows a statement takes."""
    match statement.body:
        case Reduce(op) if op in SEARCHES:
            rows = 5 * statement.points
        case Apply("where", (condition, _, _)) if not has_loads(condition):
            rows = 0  # a choice that the indices settle, such as padding
        case _:
            rows = statement.points
    for expr in postorder(*statement.expressions) if statement.body.depth > 3 or statement.write else ():
        count = points(expr.indices)
        if isinstance(expr, Load) and expr.can_fail:
            rows += count * math.prod(check.extent for check in _checks(expr.subscripts) if has_loads(check))
        elif isinstance(expr, Apply) and expr is not statement.body and has_loads(expr):
            rows += count
    if statement.write and (checks := _checks(statement.write.subscripts)):
        rows += 3 * statement.points * math.prod(check.extent for check in checks)
    return rows


def _checks(subscripts: Sequence[Expr]) -> list[Checked]:
    """The checked atoms of some subscripts, without those inside them."""
    found: dict[Checked, None] = {}
    pending = list(reversed(subscripts))
    while pending:
        if isinstance(part := pending.pop(), Checked):
            found[part] = None
        elif part.can_fail:
            pending += reversed(part.operands)
    return list(found)


def _array(operand: Operand) -> Array:
    return operand.array if isinstance(operand, Values) else operand


def _like(operand: Operand, array: Array) -> Operand:
    return Values(array, operand.weak) if isinstance(operand, Values) else array


def _are_known(operands: Sequence[Operand]) -> bool:
    return set(map(type, operands)) == {Values}


class Expansion:
    """The rows of one statement. Each array has one axis per loop, of length 1 if it is constant along it.

    `needed` marks the points at which the `where`s that the indices settle choose an expression.
    """

    def __init__(
        self,
        statement: Statement,
        naming: Naming,
        tensors: Mapping[Tensor, Operand],
        types: Types,
        rows: RowBuilder,
        is_ragged: bool = False,
    ):
        self._statement, self._naming, self._tensors, self._rows = statement, naming, tensors, rows
        self._types, self._is_ragged = types, is_ragged
        self._shape = box_shape(statement.loops)
        self._done: dict[tuple[Expr, int], tuple[Operand, Array | None]] = {}
        self._steps = 0

    def result(self, opcode: str | None = None) -> Operand:
        """The statement's tensor. `opcode` is that of its rows, if the expression doesn't tell it."""
        statement = self._statement
        if statement.write:
            return self._scatter(statement.body, statement.write)[0]
        if statement.out.size == 0:
            return np.zeros(statement.out.shape, np.int32)
        if opcode in CONVERSIONS:
            return self._convert(opcode, *statement.body.operands[1:])
        if opcode is not None and isinstance(statement.body, Reduce):
            return self._reduce(statement.body, statement.out.shape, opcode)
        return self._dense(statement.body, is_named=True)

    def _convert(self, opcode: str, value: Expr, model: Expr) -> Array:
        whole = self._tensors[model.tensor] if isinstance(model, Load) else self._value(model, None)
        candidates = self._rows.references(whole).reshape(-1)
        sample = candidates[np.argmax(candidates >= 0)][None]  # a constant among them may be padding
        elements = np.broadcast_to(self._rows.references(self._value(value, None)), self._shape)
        operands = [elements, sample.reshape((1,) * len(self._shape))][: ARITIES[CODES[opcode]]]
        return self._rows.add(opcode, operands, self._naming.segment(self._shape))

    def new_version(self, previous: Array) -> Array:
        """The tensor of a statement that writes to a variable, with a row for each element that it writes."""
        out, body, write = self._statement.out, self._statement.body, self._statement.write
        if write is None and out.size == 0:
            return np.zeros(out.shape, np.int32)
        declared = body.dtype if isinstance(body, Apply) and body.op == "cast" else OPEN
        body = body if declared == OPEN else body.operands[0]
        if write is None and known_type(body, self._types) == ValueType(declared):
            declared = OPEN  # what has the declared type already needn't be converted
        elements, positions = self._scatter(body, write) if write else (self._dense(body, False), slice(None))
        flat = self._rows.references(elements).reshape(-1)
        columns = [flat[positions], previous.reshape(-1)[positions]]
        columns += [] if declared == OPEN else [self._rows.references(known(np.zeros(1, declared)))]
        firsts = range(flat.size) if isinstance(positions, slice) else compact(positions)
        name = replace(self._naming.segment(out.shape), firsts=firsts)
        version = flat.copy()
        version[positions] = self._rows.append("write" if declared == OPEN else "write_as", columns, name)
        return version.reshape(out.shape)

    def _dense(self, body: Expr, is_named: bool) -> Operand:
        shape = self._shape[: len(self._statement.axes)]
        if isinstance(body, Reduce):
            return self._reduce(body, shape)
        if is_named and isinstance(body, Apply):
            value = self._apply(body, None, self._naming.segment(shape))
        else:
            value = self._value(body, None)
        return value if _array(value).shape == shape else _like(value, np.broadcast_to(_array(value), shape))

    def _step(self, opcode: str, operands: Sequence[Operand], needed: Array | None = None) -> Operand:
        """An operation that has no name in the graph."""
        if opcode != "check" and _are_known(operands):
            return compute(opcode, operands)  # type: ignore[arg-type]
        self._steps += 1
        count = math.prod(np.broadcast_shapes(*(_array(operand).shape for operand in operands)))
        return self._rows.add(
            opcode, operands, Segment(f"{self._naming.stem}.{self._steps}", (count,)), needed
        )

    def _row_step(self, opcode: str, operands: Sequence[Operand]) -> Array:
        return self._rows.references(self._step(opcode, operands))

    def _value(self, expr: Expr, needed: Array | None) -> Operand:
        key = expr, id(needed)
        if key not in self._done:
            self._done[key] = self._compute(expr, needed), needed  # kept, so that its id isn't reused
        return self._done[key][0]

    def _compute(self, expr: Expr, needed: Array | None) -> Operand:
        rank = len(self._shape)
        match expr:
            case Const(value, dtype):
                number = known(value if dtype == OPEN else dtype.type(value))
                return Values(number.array.reshape((1,) * rank), number.weak)
            case Load():
                return self._load(expr, needed)
            case Apply():
                return self._apply(expr, needed, None)
            case Checked(value, extent):
                position = self._value(value, needed)
                if isinstance(position, Values):
                    outside = (position.array < 0) | (position.array >= extent)
                    if not (outside if needed is None else outside & needed).any():
                        return Values(position.array.astype(INT64))
                return self._step("check", [position, known(extent)], needed)
        if not expr.can_fail:
            return Values(self._block.value(expr))
        assert isinstance(expr, Affine) and expr.offset == 0 and len(expr.terms) == 1, expr
        return self._value(expr.operands[0], needed)

    def _apply(self, expr: Apply, needed: Array | None, name: Segment | None) -> Operand:
        operands = [self._value(expr.operands[0], needed)]
        if expr.op == "cast" and expr.dtype == OPEN:
            return Values(operands[0].array, weak=True) if isinstance(operands[0], Values) else operands[0]
        if expr.op == "where" and isinstance(operands[0], Values):
            return self._choose(operands[0].array.astype(BOOL), expr, needed)
        operands += [self._value(operand, needed) for operand in expr.operands[1:]]
        operands += [known(np.zeros((), expr.dtype))] if expr.op == "cast" else []
        if name is None or _are_known(operands):
            return self._step(expr.op, operands, needed)
        if _array(operands[0]).shape != self._shape:  # every element has a node, even if some are alike
            operands[0] = np.broadcast_to(self._rows.references(operands[0]), self._shape)
        return self._rows.add(expr.op, operands, name)

    def _choose(self, condition: Array, choice: Apply, needed: Array | None) -> Operand:
        """A `where` that the indices settle, as in padding. It has no rows to give its branches one type."""
        masks = [test if needed is None else test & needed for test in (condition, ~condition)]
        branches = [self._value(branch, mask) for branch, mask in zip(choice.operands[1:], masks)]
        if _are_known(branches):
            return compute("where", [Values(condition), *branches])  # type: ignore[list-item]
        common = known_type(choice, self._types)
        for position, (branch, mask) in enumerate(zip(choice.operands[1:], masks)):
            if common is not None and not common.weak and known_type(branch, self._types) != common:
                branches[position] = self._step(
                    "cast", [branches[position], known(common.dtype.type(0))], mask
                )
        return np.where(condition, *map(self._rows.references, branches))

    def _positions(
        self, subscripts: Sequence[Affine], shape: Sequence[int], needed: Array | None
    ) -> tuple[Array, list[Array]]:
        """The flat positions that subscripts may reach, with one more axis for each that the data decides.

        Those subscripts come back too, as the rows that check them.
        """
        position = ravel(subscripts, shape)
        checks = _checks(subscripts)
        if not checks:
            return self._block.value(position), []
        values = [self._value(check, needed) for check in checks]
        open_checks = [check for check, value in zip(checks, values) if not isinstance(value, Values)]
        rank, extra = len(self._shape), (1,) * len(open_checks)
        stand_ins: dict[Expr, Expr] = {}
        tables: dict[Tensor, Array] = {}
        for check, value in zip(checks, values):
            if isinstance(value, Values):
                table = Tensor(f"subscript{len(tables)}", self._shape, INT64)
                tables[table] = np.broadcast_to(
                    np.clip(value.array, 0, max(check.extent - 1, 0)), self._shape
                )
                settled = Load(table, positions(self._shape))
                stand_ins[check] = affine(Checked(settled, max(check.extent, 1), check.site))
            else:
                stand_ins[check] = affine(Index(rank + open_checks.index(check), check.extent))
        reach = self._shape + tuple(max(check.extent, 1) for check in open_checks)
        reached = Block([range(extent) for extent in reach], tables).value(replace_parts(position, stand_ins))
        reached = np.broadcast_to(reached, reached.shape[:rank] + reach[rank:])
        return reached, [
            value.reshape(value.shape + extra) for value in values if not isinstance(value, Values)
        ]

    def _load(self, load: Load, needed: Array | None) -> Operand:
        source = self._tensors[load.tensor]
        array = _array(source)
        if not load.can_fail and array.shape == self._shape and load.subscripts == positions(self._shape):
            return source
        places, selectors = self._positions(load.subscripts, array.shape, needed)
        flat = array.reshape(-1) if array.size else np.full(1, -1, array.dtype)
        candidates = _like(source, np.asarray(flat.take(places, mode="clip")))
        for number in reversed(range(len(selectors))):
            selector = selectors[number].reshape(selectors[number].shape[: len(self._shape) + number + 1])
            candidates = select(self._row_step, self._rows.references(candidates), selector)
        return candidates

    @cached_property
    def _block(self) -> Block:
        return Block([range(extent) for extent in self._shape], {})

    def _reduce(self, reduction: Reduce, shape: tuple[int, ...], opcode: str | None = None) -> Operand:
        results, count = math.prod(shape), math.prod(self._shape[len(shape) :])
        if count == 0:
            empty = known(identity(reduction.op, np.dtype(float)))
            return Values(np.broadcast_to(empty.array, shape), weak=True)
        if self._is_ragged:
            return self._reduce_within_bounds(reduction, results).reshape(shape)
        body = self._rows.references(self._value(reduction.body, None))
        terms = np.broadcast_to(body, self._shape).reshape(results, count)
        if reduction.op in SEARCHES:
            places = self._rows.references(known(np.arange(count)))
            return search(self._row_step, reduction.op, terms, places).reshape(shape)
        if count == 1:
            given = known_type(reduction.body, self._types)
            may_widen = given is None or given != known_type(reduction, self._types)
            if may_widen and opcode is None and reduction.op in _WIDENING:
                terms = self._row_step("accumulated", [terms])
            return terms.reshape(shape)
        # A queue: each new node combines its first two entries, and joins its end.
        nodes = np.arange(self._rows.count, self._rows.count + results * (count - 1), dtype=np.int32)
        queue = np.concatenate([terms, nodes.reshape(results, count - 1)], axis=1)
        firsts = np.cumsum(_first_seen(terms)) + np.arange(results) * (count - 1)
        name = Segment(self._naming.stem, (results * 2 * count,), compact(firsts), run=count - 1)
        is_typed = isinstance(reduction.body, Apply) and reduction.body.dtype != OPEN
        opcode = opcode or (reduction.op if is_typed else _WIDENING.get(reduction.op, reduction.op))
        self._rows.append(opcode, [queue[:, :-1:2].reshape(-1), queue[:, 1::2].reshape(-1)], name)
        return queue[:, -1].reshape(shape).copy()

    def _reduce_within_bounds(self, reduction: Reduce, results: int) -> Array:
        """Results with the same number of terms are folded together, pair by pair."""
        guard, term, _ = split_guard(self._statement)
        inside = np.broadcast_to(self._block.value(guard), self._shape)
        terms = np.broadcast_to(self._rows.references(self._value(term, inside)), self._shape).reshape(
            results, -1
        )
        inside, op = inside.reshape(results, -1), reduction.op
        total = known_type(reduction, self._types)
        dtype = total.dtype if total else np.dtype(float)
        empty = 0 if op in SEARCHES else identity(op, dtype)
        found = np.full(
            results,
            self._rows.references(known(np.array(empty, dtype) if total and not total.weak else empty)),
        )
        is_typed = isinstance(term, Apply) and term.dtype != OPEN
        counts = inside.sum(axis=1)
        for count in np.unique(counts[counts > 0]):
            chosen = counts == count
            values = terms[chosen][inside[chosen]].reshape(-1, count)
            if op in SEARCHES:
                places = self._rows.references(known(np.nonzero(inside[chosen])[1].reshape(-1, count)))
                found[chosen] = search(self._row_step, op, values, places)
                continue
            if count == 1 and op in _WIDENING and not is_typed:
                values = self._row_step("accumulated", [values])
            while (width := values.shape[1]) > 1:
                pairs = [values[:, : width - 1 : 2], values[:, 1::2]]
                folded = self._row_step(op if is_typed else _WIDENING.get(op, op), pairs)
                values = np.concatenate([folded, values[:, width - width % 2 :]], axis=1)
            found[chosen] = values[:, 0]
        return found

    def _scatter(self, body: Expr, write: Write) -> tuple[Array, Array]:
        """The elements after a write, and the positions that it may change."""
        out, rank = self._statement.out, len(self._statement.axes)
        base = self._tensors[write.base] if isinstance(write.base, Tensor) else self._value(write.base, None)
        flat = self._rows.references(base).reshape(-1)
        elements = np.broadcast_to(flat, out.size).copy()
        if not math.prod(self._shape[:rank]):
            return elements.reshape(out.shape), np.zeros(0, np.int64)
        guard = self._value(write.guard, None)
        needed = guard.array.astype(BOOL) if isinstance(guard, Values) and not guard.array.all() else None
        if isinstance(body, Reduce):
            totals = self._rows.references(self._reduce(body, self._shape[:rank]))
            values = totals.reshape(totals.shape + (1,) * len(body.over))
        else:
            values = self._rows.references(self._value(body, needed))
        positions, selectors = self._positions(write.subscripts, out.shape, needed)
        extra, hits = (1,) * len(selectors), self._hits(guard, positions, selectors)
        loops = self._shape[:rank] + (1,) * (len(self._shape) - rank)
        box = loops + positions.shape[len(self._shape) :]
        lands = (positions >= 0) & (positions < out.size)  # a guard that the data decides refuses the others
        lands = lands if needed is None else lands & needed.reshape(needed.shape + extra)
        chosen = np.flatnonzero(np.broadcast_to(lands, box))
        targets = np.broadcast_to(positions, box).reshape(-1)[chosen]
        order = np.argsort(targets, kind="stable")
        targets, chosen = targets[order], chosen[order]
        values = np.broadcast_to(values.reshape(values.shape + extra), box).reshape(-1)[chosen]
        hits = None if hits is None else np.broadcast_to(hits, box).reshape(-1)[chosen]
        if write.combine:
            accumulate(self._row_step, write.combine, elements, targets, values, hits)
        else:
            overwrite(self._row_step, elements, targets, values, hits)
        return elements.reshape(out.shape), np.unique(targets)

    def _hits(self, guard: Operand, positions: Array, selectors: list[Array]) -> Array | None:
        """The rows that say whether a value lands on each position that it may reach, if the data decides."""
        extra = (1,) * len(selectors)
        hits = None if isinstance(guard, Values) else guard.reshape(guard.shape + extra)
        for number, selector in enumerate(selectors):
            axis = len(self._shape) + number
            candidates = np.arange(positions.shape[axis]).reshape(-1, *extra[number + 1 :])
            hit = self._row_step("eq", [selector, known(candidates)])
            hits = hit if hits is None else self._row_step("where", [hits, hit, known(False)])
        return hits


def _first_seen(terms: Array) -> Array:
    """For each result of a reduction, how many of its operands no earlier place has."""
    flat = terms.reshape(-1)
    rows = np.flatnonzero(flat >= 0)
    if not len(rows):
        return np.full(len(terms), terms.shape[1])
    offsets = flat[rows] - flat[rows].min()
    earliest = np.empty(offsets.max() + 1, np.int64)
    earliest[offsets[::-1]] = rows[::-1]
    repeats = rows[earliest[offsets] != rows]
    return terms.shape[1] - np.bincount(repeats // terms.shape[1], minlength=len(terms))
