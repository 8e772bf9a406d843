"""Whether folded weights can stand for the written ones, which is known only once they have values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pmlang.ir import Expr, Label, Program, Tensor
from pmlang.ir.build import apply, constant, negate
from pmlang.ir.dtypes import Array
from pmlang.passes.optimise.scaling import least_normal
from pmlang.reference import evaluate


class UnfoldableError(Exception):
    """Folding doesn't suit these values. Compile again with `weights` as data or, if none is named, all."""

    def __init__(self, weights: frozenset[str]) -> None:
        super().__init__(sorted(weights))
        self.weights = weights


def _is_finite(value: Expr) -> Expr:
    return apply("lt", apply("abs", value), constant(math.inf, value.dtype))


def stays_finite(result: Expr, a: Expr, b: Expr) -> Expr:
    """The test for a folded bias. One that is a mask may be infinite, as it was before."""
    return apply("or_", _is_finite(result), negate(apply("and_", _is_finite(a), _is_finite(b))))


def keeps_its_digits(result: Expr, a: Expr, b: Expr) -> Expr:
    """The test for a folded weight: it is a normal number, or a zero that was one before."""
    zero = constant(0, result.dtype)
    was_zero = apply("or_", apply("eq", a, zero), apply("eq", b, zero))
    is_normal = apply("ge", apply("abs", result), least_normal(result))
    return apply("and_", _is_finite(result), apply("or_", is_normal, was_zero))


def program_of_tests(program: Program, tests: Sequence[Tensor]) -> Program:
    """The part of a program that gives these booleans. It has no labels, so that it can be cached."""
    part = replace(program, outputs={each.name: each for each in tests}).pruned()
    return part.with_statements(replace(each, label=Label()) for each in part.statements)


def require_foldable(tests: Program, weights: Mapping[str, Array]) -> None:
    """Raise UnfoldableError unless every output of `tests` is true for these weights."""
    failed = [tests.outputs[name] for name, passed in evaluate(tests, weights).items() if not passed]
    if failed:
        raise UnfoldableError(frozenset(name for each in failed for name in _scales_behind(each, tests)))


def _scales_behind(test: Tensor, tests: Program) -> list[str]:
    """The weights that a test reads. The largest of several is left out, so that it can still be packed."""
    weights = sorted(program_of_tests(tests, [test]).inputs, key=lambda each: each.size)
    return [each.name for each in weights[:-1] or weights]
