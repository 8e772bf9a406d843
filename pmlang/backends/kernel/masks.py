"""Masks carried back from where a tensor is read to the sums that define it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pmlang.backends.kernel.form import SMALL_REDUCTION, is_small
from pmlang.ir import Apply, Expr, Load, Program, Reduce, Statement, Tensor, affine, build
from pmlang.ir.guards import conjuncts, facts, paths_to
from pmlang.ir.sizes import heuristic
from pmlang.ir.traverse import has_loads, postorder, substitute

Masks = Mapping[Tensor, list[Expr]]  # tests on a tensor's axes, which hold at every element that is read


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
