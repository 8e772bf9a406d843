"""Checked subscripts: where one counts, which are sure to pass or to fail, and which are needed at all.

A gather that is stored is checked in full. So gathers are narrowed to the elements that are used: otherwise
whether one that is read only in part fails would depend on how each evaluator happened to inline it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from pmlang.ir import build, guards
from pmlang.ir.affine import Affine, box, box_shape, points, ravel, renumbered
from pmlang.ir.definitions import Definitions, by_stretches
from pmlang.ir.dense_write import dense_body
from pmlang.ir.expr import Checked, Expr, Load, Reduce, Tensor
from pmlang.ir.guards import Guard, axis_margins, facts, is_in_range, operand_guards, tests_of
from pmlang.ir.inline import inline, is_elementwise
from pmlang.ir.program import Program, Statement
from pmlang.ir.sizes import hint, is_at_most, rank
from pmlang.ir.traverse import in_order, postorder, replace_parts, substitute, to_affine, with_operands


@lru_cache(maxsize=256)
def reached_checks(root: Expr, guard: Expr) -> Mapping[Checked, Expr]:
    """For each check outside reductions, the condition on which `root` needs it, given that `guard` holds.

    The paths to a shared part are joined there, since there may be exponentially many. A condition may
    hold checked subscripts itself, and is right whatever they are clamped to.
    """
    conditions = {root: guard}
    for expr in reversed(postorder(root)):
        if expr not in conditions or isinstance(expr, Reduce):
            continue
        for operand, tests in zip(expr.operands, operand_guards(expr, ())):
            if operand.can_fail:
                taken = [test if outcome else build.negate(test) for test, outcome in tests]
                path = build.all_of([conditions[expr], *taken])
                other = conditions.get(operand, path)
                conditions[operand] = path if other is path else build.apply("or_", other, path)
    return {expr: condition for expr, condition in conditions.items() if isinstance(expr, Checked)}


def drop_proved_checks(root: Expr, given: Iterable[Affine] = ()) -> Expr:
    """where(i >= 1, x[checked(i - 1)], 0) -> where(i >= 1, x[i - 1], 0). What is `given` is at least 0."""
    if not root.can_fail:
        return root
    provable: set[Expr] = set()
    for expr in postorder(root):
        if _checked_position(expr) is not None or not provable.isdisjoint(expr.operands):
            provable.add(expr)
    done: dict[tuple[Expr, frozenset[Affine]], Expr] = {}

    def visit(expr: Expr, known: frozenset[Affine]) -> Expr:
        if expr not in provable:
            return expr
        if (expr, known) not in done:
            done[expr, known] = proved(expr, known) or rebuilt(expr, known)
        return done[expr, known]

    def proved(expr: Expr, known: frozenset[Affine]) -> Expr | None:
        if not isinstance(expr, Checked) or (position := _checked_position(expr)) is None:
            return None
        return guards.proved(position, expr.extent, sorted(known, key=lambda fact: fact.order))

    def rebuilt(expr: Expr, known: frozenset[Affine]) -> Expr:
        paths = [
            _strongest([*known, *facts(tests)]) if tests else known for tests in operand_guards(expr, ())
        ]
        operands = tuple(map(visit, expr.operands, paths))
        return expr if operands == expr.operands else with_operands(expr, operands)

    return visit(root, _strongest(given))


def _checked_position(expr: Expr) -> Affine | None:
    return expr.value if isinstance(expr, Checked) and isinstance(expr.value, Affine) else None


def _strongest(known: Iterable[Affine]) -> frozenset[Affine]:
    """Of the facts that differ only by a constant, the one that implies the rest, so that paths rejoin."""
    return frozenset({fact.terms: fact for fact in sorted(known, key=lambda fact: -fact.offset)}.values())


def refuse_certain_faults(root: Expr) -> None:
    """Raise the error of a subscript that leaves its axis whatever the data."""
    unguarded = [root]
    for expr in unguarded:
        if isinstance(expr, Checked) and (position := _checked_position(expr)) and position.is_linear:
            raise expr.error(position.low if position.low < 0 else position.high)
        operands = zip(expr.operands, operand_guards(expr, ()))
        unguarded += [
            part for part, tests in operands if part.can_fail and not tests and part not in unguarded
        ]


_MAX_PARTS = 96  # of an inlined gather, so that a chain of stencils on one doesn't grow without bound


@by_stretches
def with_needed_checks(program: Program) -> Program:
    if program.in_loop:  # only elementwise steps are narrowed there, so that writes stay in place
        return _with_partial_gathers_inlined(program)
    if not any(statement.body.can_fail for statement in program.statements):
        return program
    program = _with_partial_gathers_inlined(_with_overwrites_as_choices(program))
    narrowed = _with_partial_reductions_narrowed(program)
    return program if narrowed is program else _with_partial_gathers_inlined(narrowed)


def _near_a_gather(program: Program) -> set[Tensor]:
    """The gathers, and what is made from them by elementwise steps and at most one reduction."""
    direct: set[Tensor] = set()
    reduced: set[Tensor] = set()
    for statement in program.statements:
        if statement.body.can_fail or not direct.isdisjoint(statement.reads):
            (reduced if isinstance(statement.body, Reduce) else direct).add(statement.out)
        elif is_elementwise(statement) and not reduced.isdisjoint(statement.reads):
            reduced.add(statement.out)
    return direct | reduced


def _partly_read(program: Program) -> set[Tensor]:
    """Those near a gather that may have unused elements. A reduction or a write uses all that it reads."""
    unused = _near_a_gather(program).difference(program.outputs.values())
    for statement in reversed(program.statements):
        if not unused.isdisjoint(statement.reads) and not (
            statement.out in unused and is_elementwise(statement)
        ):
            unused.difference_update(_read_in_full(statement))
    return unused


def _with_overwrites_as_choices(program: Program) -> Program:
    near, definitions = _near_a_gather(program), Definitions.rewriting(program)
    for statement in program.statements:
        out, write = statement.out, statement.write
        base = program.producers.get(write.base) if write and isinstance(write.base, Tensor) else None
        body = None
        if write and not write.combine and base and base.out in near and is_elementwise(base):
            body = dense_body(out.shape, statement.axes, statement.body, write, definitions)
        if body is not None:
            label = replace(statement.label, index_names=())
            statement = Statement(out, box(out.shape), build.as_value(body), None, label)
        definitions.add(statement)
    return program.with_statements(definitions)


def _with_partial_gathers_inlined(program: Program) -> Program:
    partial_gathers = _partly_read(program)

    def is_inlined(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        return producer.out in partial_gathers and len(postorder(producer.body)) <= _MAX_PARTS

    return replace(inline(program, is_inlined), inputs=program.inputs) if partial_gathers else program


def _with_partial_reductions_narrowed(program: Program) -> Program:
    """A reduction of which only a slice is read is computed for that slice alone."""
    definitions, unused = Definitions.rewriting(program), _partly_read(program)
    slices: dict[Expr, Expr] = {}
    for statement in program.statements:
        body, out = statement.body, statement.out
        if any(load in slices for load in statement.loads):
            statement = statement.map(partial(replace_parts, values=slices))
        reads = [load for reader in program.consumers.get(out, ()) if out in unused for load in reader.loads]
        reads = list(dict.fromkeys(load for load in reads if load.tensor is out))
        is_sliced = (
            reads
            and all(map(is_in_range, reads))
            and hint(sum(points(load.indices) for load in reads)) < hint(out.size)
        )
        if not isinstance(body, Reduce) or statement.write or not is_sliced:
            definitions.add(statement)
            continue
        definitions.serve(statement)
        for load in reads:
            slices[load] = _slice_of(statement, load, definitions)
    return program.with_statements(definitions) if slices else program


def _slice_of(producer: Statement, load: Load, definitions: Definitions) -> Load:
    reduction = producer.body
    assert isinstance(reduction, Reduce)
    used = in_order(load.indices)
    (_, compact), (over, moved) = renumbered(used), renumbered(reduction.over, len(used))
    moved |= zip(producer.axes, map(to_affine, substitute(load, compact).operands))
    body = Reduce(reduction.op, over, build.as_value(substitute(reduction.body, moved)))
    return build.load(definitions.tabulate(box_shape(used), body, ".slice"), used)


def _read_in_full(statement: Statement) -> Iterator[Tensor]:
    """The tensors of which it reads every element, under no guards but those that keep it in range."""
    write = statement.write
    if write and isinstance(write.base, Tensor):
        yield write.base
    seen: set[Expr] = set()
    pending: list[tuple[Expr, tuple[Guard, ...]]] = [(root, ()) for root in statement.expressions]
    while pending:
        expr, guards = pending.pop()
        if isinstance(expr, Load) and _covers(expr, guards):
            yield expr.tensor
        if expr not in seen:
            seen.add(expr)
            pending += zip(expr.operands, operand_guards(expr, guards))


def _covers(load: Load, guards: Sequence[Guard]) -> bool:
    if load.can_fail and hint(points(load.indices)) > hint(load.tensor.size):
        return True  # no target computes a value anew for each of many gathers
    return _reach_all(load.subscripts, load.tensor.shape, tuple(guards))


@lru_cache(1 << 10)  # layers repeat their subscripts
def _reach_all(subscripts: tuple[Affine, ...], shape: tuple[int, ...], guards: tuple[Guard, ...]) -> bool:
    margins = set(axis_margins(subscripts, shape))
    if any(not (known := facts([test])) or not margins.issuperset(known) for test in tests_of(guards)):
        return False
    used = [index for at in subscripts for index in at.indices]
    return (len(used) == len(set(used)) and all(map(_fills, subscripts, shape))) or (
        not guards and _fills(ravel(subscripts, shape), math.prod(shape))
    )


def _fills(position: Affine, extent: int) -> bool:
    """Whether it takes every value from 0 to `extent - 1`."""
    reach = 0
    for atom, by in sorted(position.varying, key=lambda term: rank(abs(term[1]))):
        if not is_at_most(abs(by), reach + 1) or atom.can_fail:
            return False
        reach += abs(by) * (atom.high - atom.low)
    return is_at_most(position.low, 0) and is_at_most(extent - 1, position.high)
