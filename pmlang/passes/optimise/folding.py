"""Whether folded weights can stand for the written ones, which is known only once they have values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import ml_dtypes

from pmlang.ir import Expr, Label, Program, Tensor
from pmlang.ir.build import apply, constant, negate
from pmlang.ir.definitions import renamed
from pmlang.ir.dtypes import Array
from pmlang.reference import evaluate

# Rounding to float32 at this many times a value's magnitude moves it by less than 1e-4.
_MAX_CANCELLATION = 512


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


def is_normal(value: Expr) -> Expr:
    """The test for a scale that leaves a sum. An infinite one would have met each term's own sign."""
    least = constant(float(ml_dtypes.finfo(value.dtype).tiny), value.dtype)
    return apply("and_", _is_finite(value), apply("ge", apply("abs", value), least))


def keeps_its_digits(result: Expr, a: Expr, b: Expr) -> Expr:
    """The test for a folded weight: it is a normal number, or a zero that was one before."""
    result_is_zero, a_is_zero, b_is_zero = (
        apply("eq", value, constant(0, value.dtype)) for value in (result, a, b)
    )
    return apply("or_", is_normal(result), apply("and_", result_is_zero, apply("or_", a_is_zero, b_is_zero)))


def does_not_cancel(result: Expr, a: Expr, b: Expr) -> Expr:
    """The test that a merged bias must pass somewhere. (x + c) - c is how a formula rounds x on purpose."""
    bound = apply("mul", apply("abs", result), constant(_MAX_CANCELLATION, result.dtype))
    return negate(apply("gt", apply("abs", a), bound))


def program_of_tests(program: Program, tests: Sequence[Tensor]) -> Program:
    """The part of a program that gives these booleans. It has no labels, so that it can be cached."""
    part = replace(program, outputs={test.name: test for test in tests}).pruned()
    return part.with_statements(replace(statement, label=Label()) for statement in part.statements)


def joined_tests(name: str, parts: Sequence[Program]) -> Program:
    """One program of tests from several, which share only their inputs."""
    joined = Program(name, {}, (), {})
    for number, part in enumerate(parts):
        own = {
            t: Tensor(f"\0{number}/{t.name}", t.shape, t.dtype) for t in (*part.constants, *part.producers)
        }
        tests = [own[tensor] for tensor in part.outputs.values()]
        joined = Program(
            name,
            {**joined.inputs, **part.inputs},
            (*joined.steps, *(renamed(statement, own) for statement in part.statements)),
            {**joined.outputs, **{tensor.name: tensor for tensor in tests}},
            {**joined.constants, **{own[tensor]: values for tensor, values in part.constants.items()}},
        )
    return joined


def require_foldable(tests: Program, weights: Mapping[str, Array]) -> None:
    """Raise UnfoldableError unless every output of `tests` is true for these weights."""
    failed = [tests.outputs[name] for name, passed in evaluate(tests, weights).items() if not passed]
    if failed:
        raise UnfoldableError(frozenset(name for test in failed for name in _scales_behind(test, tests)))


def _scales_behind(test: Tensor, tests: Program) -> list[str]:
    """The weights that a test reads. The largest of several is left out, so that it can still be packed."""
    weights = sorted(program_of_tests(tests, [test]).inputs, key=lambda tensor: tensor.size)
    return [weight.name for weight in weights[:-1] or weights]
