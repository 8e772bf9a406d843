"""Making an array that is too large to store a slice of rows at a time, in a Loop with all that reads it.

    t[i, j] = ...                   for each slice of i:
    a[i] = max([j], t[i, j])            t[i, j] = ...
    b[j] = sum([i], t[i, j])            a[first + i] = max([j], t[i, j])
                                        b[j] += sum([i], t[i, j])

The rows may lie along any axis. The last slice is filled up with the first rows again, and those are masked.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from pmlang.ir import Affine, Const, Counter, Expr, Index, Load, Reduce, Tensor, affine, box, build
from pmlang.ir.affine import ceil_div
from pmlang.ir.definitions import Definitions, renamed
from pmlang.ir.dtypes import INT64
from pmlang.ir.inline import inline, saves_work
from pmlang.ir.primitives import FOLDS, identity
from pmlang.ir.program import Carry, Loop, Program, Statement, Step, Write, needed_steps, walk
from pmlang.ir.sizes import as_extent, current
from pmlang.ir.traverse import replace_parts, substitute

_LEAST_SLICES = 8  # so that filling up the last adds little work

Access = tuple[Tensor, tuple[Affine, ...]]


def in_slices(program: Program, stored: Collection[Tensor], max_bytes: int) -> Program | None:
    """With the `stored` arrays of over `max_bytes` in slices, as far as possible; None if none can be."""
    if not (names := {tensor.name for tensor in stored if _bytes(tensor) > max_bytes}):
        return None

    def is_inlined(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        return producer.out.name not in names and saves_work(producer, reader, load, uses)

    program = whole = inline(program, is_inlined)
    for step in whole.steps:
        if step.results[0].name in names and step in program.steps:
            program = _sliced(program, step.results[0], names, max_bytes) or program
    return None if program is whole else program


def _bytes(tensor: Tensor) -> int:
    return current(tensor.size) * tensor.dtype.itemsize


def _sliced(program: Program, table: Tensor, names: Collection[str], max_bytes: int) -> Program | None:
    region = _region(program.steps, table, max_bytes)
    members = [step for step in region if isinstance(step, Statement)]
    others = [step for step in program.steps if step not in region]
    needed = set(program.outputs.values()).union(*(step.reads for step in others))
    if len(members) < len(region) or any(m.out in needed and _bytes(m.out) > max_bytes for m in members):
        return None
    largest = max(_bytes(member.out) for member in members if member.out.name in names)
    for axis, rows in enumerate(table.shape):
        row_bytes = ceil_div(largest, current(rows))
        if row_bytes <= max_bytes and (found := _rows(members, table, axis)):
            height = 1 << max((max_bytes // _LEAST_SLICES // row_bytes).bit_length() - 1, 0)
            writer = _LoopWriter(program, found[1], rows, height)
            for member in members:
                writer.add(member, found[0][member], member.out in needed)
            earlier = needed_steps(others, {tensor for member in members for tensor in member.reads})
            made = {tensor for step in earlier for tensor in step.results}
            before = [step for step in others if not made.isdisjoint(step.results)]
            after = [step for step in others if made.isdisjoint(step.results)]
            return program.with_statements([*before, *writer.steps(), *after]).pruned()
    return None


def _region(steps: Sequence[Step], table: Tensor, max_bytes: int) -> list[Step]:
    """The steps that touch a table or the large arrays that adjoin it, and those on the ways between them."""
    defined = {tensor for step in steps for tensor in step.results}
    large, found = {table}, set[Step]()
    while new := {s for s in steps if s not in found and not large.isdisjoint((*s.reads, *s.results))}:
        found |= new
        touched = {tensor for step in new for tensor in (*step.reads, *step.results)}
        large |= {tensor for tensor in touched & defined if _bytes(tensor) > max_bytes}
    later, results = [], set[Tensor]()
    for step in steps:
        if step in found or not results.isdisjoint(step.reads):
            later.append(step)
            results.update(step.results)
    region, reads = [], set[Tensor]()
    for step in reversed(later):
        if step in found or not reads.isdisjoint(step.results):
            region.append(step)
            reads.update(step.reads)
    return region[::-1]


def _target(statement: Statement) -> tuple[Affine, ...]:
    return statement.write.subscripts if statement.write else tuple(map(affine, statement.axes))


def _sources(statement: Statement) -> Iterator[Access]:
    yield from ((load.tensor, load.subscripts) for load in statement.loads)
    if statement.write and isinstance(statement.write.base, Tensor):
        yield statement.write.base, statement.write.subscripts


def _rows(
    members: Sequence[Statement], table: Tensor, axis: int
) -> tuple[dict[Statement, Index], dict[Tensor, int]] | None:
    """The index by which each statement goes through the rows, and the axis of each result that has rows.

    None if one row needs another, or a fold of them all.
    """
    count, own = table.shape[axis], {member.out for member in members}
    indices, axes, pending = dict[Statement, Index](), {table: axis}, list(members)
    while pending:
        known = len(indices)
        for member in pending:
            sources = [access for access in _sources(member) if access[0] in own]
            accesses = [(member.out, _target(member)), *sources]
            if not (given := [at[axes[tensor]] for tensor, at in accesses if tensor in axes]):
                continue
            row = next((i for i in member.loops if affine(i) is given[0] and i.extent == count), None)
            if row is None:
                return None
            indices[member] = row
            for tensor, at in accesses:
                places = [p for p, size in enumerate(tensor.shape) if at[p] is given[0] and size == count]
                if places and axes.setdefault(tensor, places[0]) in places:
                    continue
                if tensor is not member.out or tensor in axes or _fold(member) not in FOLDS:
                    return None
        if len(indices) == known:
            return None
        pending = [member for member in pending if member not in indices]
    totals = {m.out for m in members if affine(indices[m]) not in _target(m)} | (own - axes.keys())
    return (indices, axes) if all(totals.isdisjoint(member.reads) for member in members) else None


def _fold(statement: Statement) -> str | None:
    if statement.write:
        return statement.write.combine
    return statement.body.op if isinstance(statement.body, Reduce) else None


class _LoopWriter:
    def __init__(self, program: Program, axes: dict[Tensor, int], rows: int, height: int) -> None:
        self._axes, self._rows, self._height = axes, rows, height
        self._names = Definitions.rewriting(program)
        numbers = [step.counter.number for step in walk(program.steps) if isinstance(step, Loop)]
        self._counter = Counter(min(numbers, default=0) - 1, as_extent(ceil_div(rows, height)))
        self._slices: dict[Tensor, Tensor] = {}
        self._before: list[Step] = []
        self._body: list[Statement] = []
        self._carried: list[Carry] = []

    def steps(self) -> list[Step]:
        trips, label = build.count(self._counter.extent, INT64), self._body[0].label
        return [
            *self._before,
            Loop(self._counter, trips, tuple(self._carried), tuple(self._body), None, label),
        ]

    def add(self, statement: Statement, row: Index, is_needed: bool) -> None:
        """Append its share of a trip. A result that `is_needed` outside the Loop is put together."""
        out, write, share = statement.out, statement.write, self._share(statement, row)
        if out in self._axes:
            if write and isinstance(write.base, Tensor):
                share = renamed(share, {write.base: self._slice_of(write.base, statement)})
            self._slices[out] = part = self._like(out, ".slice", self._axes[out])
            self._body.append(replace(share, out=part))
            if is_needed:
                axes, at, is_inside = self._placed(part, self._axes[out])
                placing = Write(at, build.constant(0, out.dtype), None, is_inside)
                self._carry(Statement(out, axes, build.whole(part), placing, statement.label))
            return
        is_inside = build.within(self._position(Index(row.number, self._height)), self._rows)
        if share.write:
            guard = build.where(is_inside, share.write.guard, build.FALSE)
            self._carry(replace(share, write=replace(share.write, guard=guard)))
            return
        fold, part = share.body, self._like(out, ".slice")
        assert isinstance(fold, Reduce)
        start = build.constant(identity(fold.op, out.dtype), out.dtype)
        masked = Reduce(fold.op, fold.over, build.where(is_inside, fold.body, start))
        self._body.append(replace(share, out=part, body=masked))
        self._carry(replace(share, body=build.whole(part), write=Write(_target(share), start, fold.op)))

    def _position(self, within: Index) -> Affine:
        return affine(self._counter) * self._height + affine(within)

    def _like(self, tensor: Tensor, note: str, axis: int | None = None) -> Tensor:
        shape = tuple(self._height if place == axis else size for place, size in enumerate(tensor.shape))
        return Tensor(self._names.unused_name(tensor.name + note), shape, tensor.dtype)

    def _placed(self, part: Tensor, axis: int) -> tuple[tuple[Index, ...], tuple[Affine, ...], Expr]:
        """A slice's indices, their subscripts in the whole, and whether those lie inside it."""
        axes = box(part.shape)
        at = tuple(self._position(index) if index is axes[axis] else affine(index) for index in axes)
        return axes, at, build.within(at[axis], self._rows)

    def _slice_of(self, base: Tensor, statement: Statement) -> Tensor:
        if base in self._slices:
            return self._slices[base]
        part = self._like(base, ".slice", axis := self._axes[statement.out])
        axes, at, _ = self._placed(part, axis)
        wrapped = (*at[:axis], at[axis] % self._rows, *at[axis + 1 :])
        self._body.append(Statement(part, axes, Load(base, wrapped), None, statement.label))
        return part

    def _share(self, statement: Statement, row: Index) -> Statement:
        """The statement for the rows of one slice, which it reads from the slices so far."""
        within, stand_in = Index(row.number, self._height), Index(len(statement.loops), self._height)

        def narrowed(indices: Sequence[Index]) -> tuple[Index, ...]:
            return tuple(within if index is row else index for index in indices)

        def in_slice(tensor: Tensor, at: Sequence[Affine]) -> tuple[Affine, ...]:
            return tuple(affine(stand_in) if p == self._axes.get(tensor) else s for p, s in enumerate(at))

        def moved(expr: Expr) -> Expr:
            if isinstance(expr, Reduce):
                return Reduce(expr.op, narrowed(expr.over), build.as_value(moved(expr.body)))
            return substitute(replace_parts(expr, parts, again=True), values)

        parts: dict[Expr, Expr] = {
            load: Load(self._slices[load.tensor], in_slice(load.tensor, load.subscripts))
            for load in statement.loads
            if load.tensor in self._slices
        }
        values = {row: self._position(within) % self._rows, stand_in: affine(within)}
        if write := statement.write:
            write = replace(write, subscripts=in_slice(statement.out, write.subscripts))
        return replace(statement, axes=narrowed(statement.axes), write=write).map(moved)

    def _carry(self, statement: Statement) -> None:
        """Append a Write whose result, once every trip has made it, is the Loop's."""
        out, write = statement.out, statement.write
        assert write is not None
        if isinstance(initial := write.base, Const):
            fill, initial = initial, self._like(out, ".initial")
            self._before.append(Statement(initial, box(out.shape), fill, None, statement.label))
        carry = Carry(initial, self._like(out, ".current"), self._like(out, ".next"), out)
        self._carried.append(carry)
        self._body.append(replace(statement, out=carry.updated, write=replace(write, base=carry.current)))
