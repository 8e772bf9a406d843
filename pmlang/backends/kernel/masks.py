"""Masks, which compare indices, carried back to the work that they make needless.

One may also compare them with a scalar from data, such as the number of positions in a cache. Written as
index arithmetic, that frontier becomes the bounds of loops, and what lies beyond it is never computed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pmlang.backends.kernel.form import SMALL_REDUCTION, Kernel, Store, as_positions, is_small, position_in
from pmlang.backends.kernel.grouping import guarded_loads
from pmlang.ir import Affine, Apply, Expr, Index, Load, Program, Reduce, Statement, Tensor, affine, build
from pmlang.ir.dtypes import INT64, is_float
from pmlang.ir.expr import Symbol
from pmlang.ir.guards import conjuncts, facts, paths_to
from pmlang.ir.inline import inline
from pmlang.ir.primitives import ORDERINGS
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import has_loads, in_order, loads, postorder, rewrite, substitute, to_affine

Masks = Mapping[Tensor, list[Expr]]  # tests on a tensor's axes, which hold at every element that is read
_REACH = 1 << 28  # of either side, so that their difference fits 32 bits
_LONG = 64  # values of an index, below which its loop gains nothing from bounds


def with_masked_sums(program: Program) -> Program:
    """where(j <= i, s[i, j], c) -> s[i, j] = sum(k, where(j <= i, term, 0)), if nothing else reads s."""
    parts = postorder(*(statement.body for statement in program.statements))
    if not any(isinstance(part, Apply) and _is_mask(part) for part in parts):
        return program
    masks: dict[Tensor, list[Expr]] = {}
    results, statements = set(program.outputs.values()), []
    for statement in reversed(program.statements):
        if not statement.write and statement.out not in results and not statement.body.can_fail:
            first, *others = [*_tests_at_each_read(statement, program, masks)] or [[]]
            masks[statement.out] = [test for test in first if all(test in tests for tests in others)]
        match statement.body:
            case Reduce("add", over, term) as fold if not is_small(fold):
                if (tests := masks.get(statement.out)) and _is_product(term, program):
                    gated = build.where(build.all_of(tests), term, build.constant(0, term.dtype))
                    statement = replace(statement, body=Reduce("add", over, gated))
        statements.append(statement)
    return program.with_statements(reversed(statements))


def _is_product(term: Expr, program: Program) -> bool:
    producer = program.producers.get(term.tensor) if isinstance(term, Load) else None
    value = producer.body if producer else term
    return isinstance(value, Apply) and value.op == "mul"


@heuristic
def _is_mask(test: Expr) -> bool:
    """Whether it compares indices, and cuts away more than the edge that padding would."""
    margins = facts([(test, True)])
    is_deep = any(margin.is_linear and margin.low < -SMALL_REDUCTION < 0 < margin.high for margin in margins)
    return is_deep and not has_loads(test)


def _tests_at_each_read(source: Statement, program: Program, masks: Masks) -> Iterator[list[Expr]]:
    for reader in program.consumers.get(source.out, ()):
        if reader.write:
            yield []
            continue
        for load, guards in paths_to(source.out, [reader.body], build.TRUE):
            axes = {
                index: affine(axis)
                for axis, position in zip(source.axes, load.subscripts)
                for index in position.indices
                if position is affine(index)
            }
            tests = [*masks.get(reader.out, ())]
            for condition, outcome in guards or ():
                tests += conjuncts(condition if outcome else build.negate(condition))
            yield [substitute(test, axes) for test in tests if test.indices <= {*axes} and _is_mask(test)]


def _positions(expr: Expr) -> Affine | None:
    """The index arithmetic that an operand is, if it runs a long way."""
    source = as_positions(expr)
    is_long = any(hint(index.extent) >= _LONG for index in expr.indices)
    return source if source and is_long and source.low > -_REACH and source.high < _REACH else None


def _scalar_side(test: Expr) -> Expr | None:
    """Of a comparison between index arithmetic and a scalar from data, the scalar."""
    if isinstance(test, Apply) and test.op in ORDERINGS and test.operands[0].dtype.kind == "i":
        for scalar, other in (test.operands, test.operands[::-1]):
            if not scalar.indices and not scalar.can_fail and has_loads(scalar) and _positions(other):
                return scalar
    return None


def with_frontiers_inlined(program: Program) -> Program:
    """So that fusion won't store them as tables."""
    masks = set[Tensor]()
    for statement in program.statements:
        is_joint = getattr(statement.body, "op", "") == "and_" and not masks.isdisjoint(statement.reads)
        masks.update([statement.out] if is_joint or _scalar_side(statement.body) else [])
    return inline(program, lambda producer, *_: producer.out in masks) if masks else program


def with_frontiers(kernels: Sequence[Kernel], results: Collection[Tensor]) -> list[Kernel]:
    """Each scalar gets a kernel that brings it within reach, and is a Symbol from then on."""
    symbols: dict[Expr, Affine] = {}
    made: list[Kernel] = []

    def as_arithmetic(kernel: Kernel, test: Expr) -> Expr | None:
        if not isinstance(test, Apply) or (scalar := _scalar_side(test)) is None:
            return None
        if scalar not in symbols:
            target = build.load(Tensor(f"{kernel.writes[0].name}\0frontier{len(symbols)}", (1,), INT64), [0])
            near = build.apply("max", build.cast(scalar, INT64), affine(-_REACH))
            value = build.apply("add", build.apply("min", near, affine(_REACH)), affine(_REACH))
            own = Kernel((), (Store(target, value),), kernel.label)
            sources = (
                at for at, earlier in enumerate(made, 1) if not {*own.reads}.isdisjoint(earlier.writes)
            )
            made.insert(max(sources, default=0), own)
            symbols[scalar] = affine(Symbol(target, 2 * _REACH + 1)) - _REACH
        return build.apply(test.op, *(_positions(own) or symbols[scalar] for own in test.operands))

    for kernel in kernels:
        is_masked = type(kernel) is Kernel and any(map(_scalar_side, kernel.parts))
        own = kernel.map(partial(rewrite, rule=partial(as_arithmetic, kernel))) if is_masked else kernel
        made.append(own)
    return within_frontiers(made, results) if symbols else made


def within_frontiers(kernels: Sequence[Kernel], results: Collection[Tensor]) -> list[Kernel]:
    """A store is guarded by the masks under which all its readers read. Its other elements hold anything."""
    kept = {*results, *(store.base for kernel in kernels for store in kernel.stores)}
    reads: dict[Tensor, list[tuple[Load, Sequence[Affine]]]] = {}
    guarded, later = [], set[Tensor]()
    for kernel in reversed(kernels):
        # Anything may then be computed for an element that isn't stored, so nothing may be checked.
        is_plain = type(kernel) is Kernel and len(kernel.stores) == 1 and not kernel.checks
        store = kernel.stores[0]
        if (
            is_plain
            and not store.base
            and store.guard is build.TRUE
            and is_float(store.target.dtype)
            and kernel.writes[0] not in kept
        ):
            first, *others = [_carried(store, *read) for read in reads.get(kernel.writes[0], ())] or [[]]
            ready = [margin for margin in first if all(load.tensor not in later for load in loads(margin))]
            if shared := [margin for margin in ready if all(margin in margins for margins in others)]:
                guard = build.all_of([build.apply("ge", margin, affine(0)) for margin in shared])
                kernel = replace(kernel, stores=(replace(store, guard=guard),))
        own = facts([(kernel.stores[0].guard, True)]) if is_plain else []
        for load, known in guarded_loads(kernel):
            reads.setdefault(load.tensor, []).append((load, [*own, *known]))
        guarded.append(kernel)
        later.update(kernel.writes)
    return guarded[::-1]


def _carried(store: Store, load: Load, known: Sequence[Affine]) -> list[Affine]:
    """What some facts about a load's indices say of the point that stored its element."""
    (position,), axes = load.subscripts, dict[Index, Affine]()
    steps = [(atom, step) for atom, step in store.position.terms if isinstance(atom, Index)]
    if position is store.position:
        axes = {index: affine(index) for index in position.indices}
    elif store.position is position_in([axis for axis, _ in sorted(steps, key=lambda term: -hint(term[1]))]):
        for axis, step in steps:
            value = position // step % axis.extent
            axes |= {index: affine(axis) for index in value.indices if value is affine(index)}
    carried = []
    for margin in known:
        longest = max(in_order(margin.indices), key=lambda index: hint(index.extent), default=None)
        if margin.is_linear and longest in axes and any(isinstance(atom, Symbol) for atom, _ in margin.terms):
            free = Affine(tuple(term for term in margin.terms if not term[0].indices <= axes.keys()), 0)
            carried.append(to_affine(substitute(margin - free + free.high, axes)))
    return list(dict.fromkeys(carried))
