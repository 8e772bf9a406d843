"""Bringing a Program's writes and outputs into the few forms that kernels can carry out, in place if safe."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from pmlang.backends.kernel.form import Store, as_positions, flat_position, position_in, table_over
from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Label,
    Load,
    Program,
    Reduce,
    Statement,
    Tensor,
    Write,
    box,
    build,
)
from pmlang.ir.affine import points
from pmlang.ir.build import TRUE
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import FLOAT32, INT32, INT64, DType, is_half
from pmlang.ir.guards import Guard, facts, is_in_range, paths_to
from pmlang.ir.inline import is_elementwise, value_at
from pmlang.ir.sizes import hint, most
from pmlang.ir.traverse import in_order, loads, postorder, replace_parts, rewrite
from pmlang.passes.loops.dependence import Access, may_meet

_MANY_TERMS = 1 << 13  # equal ones, added one by one in float32, are then off by nearly 1e-4
_FEW = 4  # points for each element that is copied


def lower_writes(
    program: Program, max_buffers: int, widest_float: DType = FLOAT32, dead: Collection[Tensor] = ()
) -> tuple[Program, set[Tensor]]:
    """An equal program, and the results of those of its writes whose points may collide.

    A Write's base is a tensor that nothing else uses, its body is no
    reduction if it has a guard, and it has a `combine` if its points may collide. A statement touches at
    most `max_buffers` tensors. The last statement may also have a base that is `dead` after it, and load it.
    """
    lowering = _Lowering(program, max_buffers, widest_float, dead)
    for statement in program.statements:
        lowering.add(statement)
    return program.with_statements(lowering.definitions), lowering.colliding


def with_defined_outputs(program: Program) -> Program:
    """Each output that is an input or a constant is a copy of it."""
    definitions, outputs = Definitions.rewriting(program), dict(program.outputs)
    for name, tensor in outputs.items():
        if tensor in program.inputs or tensor in program.constants:
            definitions.label = Label(tensor.name)
            outputs[name] = definitions.tabulate(tensor.shape, build.load(tensor, box(tensor.shape)), ".copy")
    return replace(program.with_statements([*program.steps, *definitions]), outputs=outputs)


def is_injective(statement: Statement, program: Program) -> bool:
    """Whether the points of a write provably reach distinct elements."""
    assert statement.write is not None
    separated: set[Index] = set()
    for subscript in statement.write.subscripts * 2:  # one may be shifted by an index that another tells
        reach = 0
        moving = [term for term in _unshifted(subscript, program).terms if term[0].indices - separated]
        for index, by in sorted(moving, key=lambda term: abs(term[1])):
            if not isinstance(index, Index) or abs(by) <= reach:
                break
            reach += abs(by) * index.high
        else:
            separated |= subscript.indices
    return all(index in separated or index.extent <= 1 for index in statement.axes)


def _unshifted(subscript: Affine, program: Program) -> Affine:
    """i, for a checked i + n where n is from data. Its points meet only if the check fails."""
    match subscript:
        case Affine(((Checked(value), 1),)):
            if isinstance(value, Load) and (producer := program.producers.get(value.tensor)):
                value = value_at(producer, value) if is_elementwise(producer) else value
            terms = value.operands if isinstance(value, Apply) and value.op == "add" else (value, value)
            for moving, shift in (terms, terms[::-1]):
                if not shift.indices and (positions := as_positions(moving)):
                    return positions
    return subscript


class _Lowering:
    def __init__(
        self, program: Program, max_buffers: int, widest_float: DType, dead: Collection[Tensor]
    ) -> None:
        self.widest_float, self.dead = widest_float, dead
        self.program, self.definitions = program, Definitions.rewriting(program)
        self.results = set(program.outputs.values())
        self.max_reads = max_buffers - 2  # one for the result, and one for the error word
        self.colliding: set[Tensor] = set()

    def copy(self, source: Tensor | Const, shape: tuple[int, ...]) -> Tensor:
        body = source if isinstance(source, Const) else build.load(source, box(shape))
        return self.definitions.tabulate(shape, body, ".copy")

    def add(self, statement: Statement) -> None:
        self.definitions.serve(statement)
        statement = self._with_few_reads(statement)
        write = statement.write
        if write is None:
            self.definitions.add(statement)
            return
        if isinstance(body := statement.body, Reduce) and write.guard is not build.TRUE:
            term = build.where(write.guard, body.body, build.constant(0, body.body.dtype))
            guarded = Reduce(body.op, body.over, term)
            statement = replace(statement, body=self._stored_apart(statement, guarded))
        if not self._is_private(write.base, statement):
            write = replace(write, base=self.copy(write.base, statement.out.shape))
        if is_injective(statement, self.program):
            self.definitions.add(replace(statement, write=write))
        elif write.combine is None:
            self.definitions.add(replace(statement, write=self._last_wins(statement, write)))
        elif (dtype := self._combining_type(statement, write)) != statement.out.dtype:
            self._combine_in(dtype, statement, write)
        else:
            self.colliding.add(statement.out)
            self.definitions.add(replace(statement, write=write))

    def _is_private(self, base: Tensor | Const, statement: Statement) -> bool:
        if base in self.dead:
            return True
        if not isinstance(base, Tensor) or base not in self.program.producers or base in self.results:
            return False
        return len(self.program.consumers[base]) == 1 and all(
            load.tensor is not base for load in statement.loads
        )

    def _stored_apart(self, statement: Statement, reduction: Expr) -> Load:
        """The reduction's value at each point of the statement."""
        shape = tuple(index.extent for index in statement.axes)
        values = self.definitions.define(shape, statement.axes, reduction, note=".sum")
        return build.load(values, statement.axes)

    def _last_wins(self, statement: Statement, write: Write) -> Write:
        """First find the last point that reaches each element; then only that point writes."""
        dtype, shape = INT32 if most(points(statement.axes)) < 2**31 else INT64, statement.out.shape
        point = build.cast(position_in(statement.axes), dtype)
        search = Write(write.subscripts, self.copy(build.constant(0, dtype), shape), "max", write.guard)
        winners = self.definitions.define(shape, statement.axes, point, search, note=".last")
        self.colliding.add(winners)
        wins = build.apply("eq", Load(winners, write.subscripts), point)
        return replace(write, guard=build.where(write.guard, wins, build.FALSE))

    def _combining_type(self, statement: Statement, write: Write) -> DType:
        """No device has atomic operations on 16 bits, and a long sum taken in order loses its small terms."""
        dtype, apart = (
            statement.out.dtype,
            [at.indices for at in write.subscripts if at.is_linear and len(at.terms) == 1],
        )
        terms = most(points(set(statement.axes).difference(*apart)))
        if not any(at.can_fail for at in write.subscripts):
            terms = min(
                terms, most(4 * points(statement.axes) // max(statement.out.size, 1))
            )  # about evenly spread
        is_long = dtype == FLOAT32 and write.combine == "add" and terms > _MANY_TERMS
        return self.widest_float if is_long else FLOAT32 if is_half(dtype) else dtype

    def _combine_in(self, dtype: DType, statement: Statement, write: Write) -> None:
        assert isinstance(write.base, Tensor)
        shape, body = statement.out.shape, statement.body
        body = build.cast(self._stored_apart(statement, body) if isinstance(body, Reduce) else body, dtype)
        start = build.cast(build.load(write.base, box(shape)), dtype)
        write = replace(write, base=self.definitions.tabulate(shape, start, ".wide"))
        wide = self.definitions.define(shape, statement.axes, body, write, ".wide")
        self.colliding.add(wide)
        narrowed = build.cast(build.load(wide, box(shape)), statement.out.dtype)
        self.definitions.add(Statement(statement.out, box(shape), narrowed, None, statement.label))

    def _with_few_reads(self, statement: Statement) -> Statement:
        """Where a statement reads too many tensors, the smallest of each type are first copied into one."""
        if len(statement.reads) < self.max_reads:
            return statement
        tensors = sorted(
            dict.fromkeys(load.tensor for load in statement.loads), key=lambda tensor: tensor.size
        )
        excess = len(tensors) + bool(statement.write) - self.max_reads  # a write may read its winners
        places: dict[Tensor, tuple[Tensor, int]] = {}
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            group = [tensor for tensor in tensors if tensor.dtype == dtype][: max(excess + 1, 0)]
            if len(group) > 1:
                places |= self._pooled(group)
                excess -= len(group) - 1

        def redirect(expr: Expr) -> Expr | None:
            if not isinstance(expr, Load) or expr.tensor not in places:
                return None
            pool, offset = places[expr.tensor]
            return Load(pool, (flat_position(expr) + offset,))

        return statement.map(partial(rewrite, rule=redirect))

    def _pooled(self, tensors: list[Tensor]) -> dict[Tensor, tuple[Tensor, int]]:
        shape = (sum(tensor.size for tensor in tensors),)
        pool, offsets = self.copy(build.constant(0, tensors[0].dtype), shape), [0]
        for tensor in tensors:
            axes = box(tensor.shape)
            write = Write((position_in(axes) + offsets[-1],), pool)
            pool = self.definitions.define(shape, axes, build.load(tensor, axes), write, note=".pool")
            offsets.append(offsets[-1] + tensor.size)
        return {tensor: (pool, offset) for tensor, offset in zip(tensors, offsets)}


def without_hazards(
    store: Store, axes: Sequence[Index], base: Tensor
) -> list[tuple[tuple[Index, ...], Store]]:
    """Stores, each with its axes, in none of which a point loads an element that another may overwrite.

    The first ones keep such elements if they are few, and else whatever is computed from the base.
    Tensors aren't yet flat.
    """
    reads = paths_to(base, [store.value, *store.target.subscripts], store.guard)
    hazards = list(dict.fromkeys(load for load, guards in reads if _may_meet(store, load, guards or ())))
    if not hazards:
        return [(tuple(axes), store)]
    is_few = hint(_FEW * sum(points(load.indices) for load in hazards) - points(axes)) <= 0
    if all(map(is_in_range, hazards)) and is_few:
        names = (f"{store.target.tensor.name}\0old{number}" for number in itertools.count())
        tables = [table_over(in_order(load.indices), name, load.dtype) for load, name in zip(hazards, names)]
        copies = [(tuple(in_order(load.indices)), Store(table, load)) for table, load in zip(tables, hazards)]
        return [*copies, (tuple(axes), store.map(partial(replace_parts, values=dict(zip(hazards, tables)))))]
    checks = [atom for at in store.target.subscripts for atom, _ in at.terms if isinstance(atom, Checked)]
    kept: dict[Expr, Expr] = {}
    first = []
    for part in dict.fromkeys([store.guard, store.value, *(check.value for check in checks)]):
        if any(load.tensor is base for load in loads(part)):
            kept[part] = table = table_over(axes, f"{store.target.tensor.name}\0kept{len(kept)}", part.dtype)
            first.append(Store(table, part, TRUE if part is store.guard else store.guard))
    return [(tuple(axes), own) for own in (*first, store.map(partial(replace_parts, values=kept)))]


def _may_meet(store: Store, load: Load, guards: Sequence[Guard]) -> bool:
    """Whether one point may load what another stores."""
    if (
        not store.collides
        and store.target.subscripts == load.subscripts
        and not store.target.indices - {atom for at in store.target.subscripts for atom, _ in at.terms}
    ):
        return False
    writing = Access(store.target, tuple(facts([(store.guard, True)])))
    reading = Access(load, tuple(facts(guards)))
    parts = postorder(store.target, load, *writing.known, *reading.known)
    return may_meet(writing, reading, frozenset(part for part in parts if not part.indices))
