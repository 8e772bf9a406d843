"""Making an array that is too large to store a slice of rows at a time, in a Loop with all that reads it.

    t[i, j] = ...                   for each slice of i:
    a[i] = max([j], t[i, j])            t[i, j] = ...
    b[j] = sum([i], t[i, j])            a[first + i] = max([j], t[i, j])
                                        b[j] += sum([i], t[i, j])

The rows may lie along any axis. The last slice is filled up with the first rows again, and those are masked.
A fold of all rows that the rows then need gets a Loop of its own, which makes the slices once more.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pmlang.ir import Affine, Const, Counter, Expr, Index, Load, Quotient, Reduce, Tensor, affine, box, build
from pmlang.ir.affine import box_shape, ceil_div, divides, positions, ravel, unravel
from pmlang.ir.definitions import Definitions, renamed
from pmlang.ir.dtypes import INT64
from pmlang.ir.inline import inline, saves_work
from pmlang.ir.primitives import FOLDS, identity
from pmlang.ir.program import Carry, Loop, Program, Statement, Step, Write, needed_steps, walk
from pmlang.ir.sizes import as_extent, current
from pmlang.ir.traverse import replace_parts, rewrite, substitute, substitution

_LEAST_SLICES = 8  # so that filling up the last adds little work
_MOST_PASSES = 5

Access = tuple[Tensor, tuple[Affine, ...]]


class _Rows(NamedTuple):
    extent: int
    indices: dict[Statement, Index]  # by which each statement goes through them
    axes: dict[Tensor, int]  # along which they lie
    awaited: list[Statement]  # the folds of them all that other statements need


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
    large = {member.out for member in members if _bytes(member.out) > max_bytes}
    if len(members) < len(region) or not large.isdisjoint(needed):
        return None
    largest = max(_bytes(tensor) for tensor in large if tensor.name in names)
    choices = [
        rows
        for axis, count in enumerate(table.shape)
        if largest <= max_bytes * current(count) and (rows := _rows(members, table, axis))
        if large <= rows.axes.keys() and len(rows.awaited) < _MOST_PASSES
    ]
    if not choices:
        apart = _with_rows_apart(program, members, max_bytes)
        tables = [tensor for tensor in apart.tensors if tensor.name == table.name] if apart else []
        return apart and _sliced(apart, tables[0], names, max_bytes)

    rows = min(choices, key=lambda rows: len(rows.awaited))
    fitting = max_bytes * current(rows.extent) // (_LEAST_SLICES * largest)
    writer = _LoopWriter(program, rows, 1 << max(fitting.bit_length() - 1, 0))
    if rows.awaited:
        total = rows.awaited[0]
        passing = writer.steps(needed_steps(members, {total.out}), {total.out})
        steps = [new for step in program.steps for new in (passing if step is total else [step])]
        return _sliced(program.with_statements(steps).pruned(), table, names, max_bytes)
    earlier = needed_steps(others, {tensor for member in members for tensor in member.reads})
    made = {tensor for step in earlier for tensor in step.results}
    before = [step for step in others if not made.isdisjoint(step.results)]
    after = [step for step in others if made.isdisjoint(step.results)]
    return program.with_statements([*before, *writer.steps(members, needed), *after]).pruned()


def _with_rows_apart(program: Program, members: Sequence[Statement], max_bytes: int) -> Program | None:
    """If a reshape has joined two axes, such as batch and time, the members get both back."""
    own, names = {member.out for member in members}, Definitions.rewriting(program)
    subscripts = [at for m in members for load in m.loads if load.tensor in own for at in load.subscripts]
    joined = [
        (index.extent, atom.divisor)
        for at in subscripts
        for atom in at.operands
        if isinstance(atom, Quotient)
        for index in atom.indices
        if atom.dividend is affine(index) and divides(atom.divisor, index.extent)
    ]
    if not joined:
        return None
    count, length = joined[0]

    def extents(shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(n for size in shape for n in ((count // length, length) if size == count else (size,)))

    def apart(tensor: Tensor, subscripts: Sequence[Affine]) -> tuple[Affine, ...]:
        pairs = zip(subscripts, tensor.shape)
        return tuple(part for at, size in pairs for part in unravel(at, extents([size])))

    def together(shape: Sequence[int]) -> list[Affine]:
        places = iter(positions(extents(shape)))
        return [ravel([next(places) for _ in extents([size])], extents([size])) for size in shape]

    def from_new(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.tensor in own:
            return Load(reshaped[expr.tensor], apart(expr.tensor, expr.subscripts))
        return None

    def rewritten(member: Statement) -> Iterator[Statement]:
        out, write, label = member.out, member.write, member.label
        shape = box_shape(member.loops)
        loops, rank = box(extents(shape)), len(extents(box_shape(member.axes)))
        if write and isinstance(base := write.base, Tensor) and base not in own:
            reshaped[base] = view = Tensor(names.unused_name(base.name), extents(base.shape), base.dtype)
            yield Statement(view, box(view.shape), build.load(base, together(base.shape)), None, label)
        if write:
            start = reshaped[write.base] if isinstance(write.base, Tensor) else write.base
            write = replace(write, subscripts=apart(out, write.subscripts), base=start)
        fold = member.body if isinstance(member.body, Reduce) else None
        new = Statement(reshaped[out], loops[:rank], fold.body if fold else member.body, write, label)
        new = new.map(partial(rewrite, rule=from_new))
        new = new.map(substitution(dict(zip(member.loops, together(shape)))))
        yield replace(new, body=Reduce(fold.op, loops[rank:], new.body)) if fold else new
        if new.out is not out:
            yield Statement(out, box(out.shape), Load(new.out, apart(out, positions(out.shape))), None, label)

    # A large array keeps its name, since nothing outside the region reads it.
    reshaped = {
        m.out: Tensor(name, extents(m.out.shape), m.out.dtype)
        for m in members
        for name in [names.unused_name(m.out.name) if _bytes(m.out) <= max_bytes else m.out.name]
    }
    replacements: dict[Step, list[Statement]] = {member: list(rewritten(member)) for member in members}
    steps = [new for step in program.steps for new in replacements.get(step, [step])]
    return program.with_statements(steps).pruned()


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


def _rows(members: Sequence[Statement], table: Tensor, axis: int) -> _Rows | None:
    """What follows from slicing a table along an axis; None if one row needs another."""
    count, own = table.shape[axis], {member.out for member in members}
    indices, axes, whole = dict[Statement, Index](), {table: axis}, set[Tensor]()
    known = -1
    while known < (known := len(indices)):
        for member in [member for member in members if member not in indices]:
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
                if not places or axes.setdefault(tensor, places[0]) not in places:
                    whole.add(tensor)
    totals = [member for member in members if member in indices and member.out in whole]
    if not whole.isdisjoint(axes) or any(_fold(total) not in FOLDS for total in totals):
        return None
    read = {tensor for member in members for tensor in member.reads}
    return _Rows(count, indices, axes, [total for total in totals if total.out in read])


def _fold(statement: Statement) -> str | None:
    if statement.write:
        return statement.write.combine
    return statement.body.op if isinstance(statement.body, Reduce) else None


class _LoopWriter:
    def __init__(self, program: Program, rows: _Rows, height: int) -> None:
        self._indices, self._axes, self._rows, self._height = rows.indices, rows.axes, rows.extent, height
        self._names = Definitions.rewriting(program)
        numbers = [step.counter.number for step in walk(program.steps) if isinstance(step, Loop)]
        self._counter = Counter(min(numbers, default=0) - 1, as_extent(ceil_div(rows.extent, height)))
        self._slices: dict[Tensor, Tensor] = {}
        self._before: list[Step] = []
        self._body: list[Statement] = []
        self._carried: list[Carry] = []

    def steps(self, members: Sequence[Step], needed: Collection[Tensor]) -> list[Step]:
        """The Loop, and what it starts from. Of the results with rows, those `needed` are put together."""
        for member in members:
            assert isinstance(member, Statement)
            self._add(member, self._indices[member], member.out in needed)
        trips, label = build.count(self._counter.extent, INT64), self._body[0].label
        return [
            *self._before,
            Loop(self._counter, trips, tuple(self._carried), tuple(self._body), None, label),
        ]

    def _add(self, statement: Statement, row: Index, is_needed: bool) -> None:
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
