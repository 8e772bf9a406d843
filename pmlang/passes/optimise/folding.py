"""From a rewritten term back to statements, with tests of whether they can stand for the written ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from pmlang.ir import Expr, Index, Label, Load, Program, Reduce, Statement, Tensor, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.build import apply, constant, negate
from pmlang.ir.definitions import Definitions, renamed
from pmlang.ir.derivatives import Value
from pmlang.ir.dtypes import Array, float_limits
from pmlang.ir.traverse import postorder, substitute
from pmlang.passes.optimise.regions import Places, Region, Term, members, parts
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
    least = constant(float(float_limits(value.dtype).tiny), value.dtype)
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
        numbered = {
            t: Tensor(f"\0{number}/{t.name}", t.shape, t.dtype) for t in (*part.constants, *part.producers)
        }
        tests = [numbered[tensor] for tensor in part.outputs.values()]
        joined = Program(
            name,
            {**joined.inputs, **part.inputs},
            (*joined.steps, *(renamed(statement, numbered) for statement in part.statements)),
            {**joined.outputs, **{tensor.name: tensor for tensor in tests}},
            {**joined.constants, **{numbered[tensor]: values for tensor, values in part.constants.items()}},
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


_PRIMITIVES = {"Add": "add", "Div": "truediv", "Dot": "mul"}


class _Array(NamedTuple):
    """A leaf or a stored result, and the region's indices that it varies along, in the order of its axes."""

    source: Expr | Tensor
    axes: Sequence[Index]

    def at(self, places: Places) -> Expr:
        if isinstance(self.source, Tensor):
            return Load(self.source, tuple([places[index] for index in self.axes]))
        return substitute(self.source, places)


class _Step(NamedTuple):
    """An elementwise function of some arrays, which `fold` then reduces over some indices, if any."""

    function: Callable[..., Expr]
    operands: Sequence[_Array]
    over: Sequence[Index] = ()
    fold: str = "add"

    @property
    def axes(self) -> list[Index]:
        """Those of its result. One that is elementwise keeps the order of its largest operand."""
        if self.over:
            kept = {index for operand in self.operands for index in operand.axes}.difference(self.over)
            return sorted(kept, key=lambda index: index.number)
        largest_first = sorted(self.operands, key=lambda statement: -points(statement.axes))
        return list(dict.fromkeys([index for candidate in largest_first for index in candidate.axes]))

    def body(self, axes: Sequence[Index]) -> Expr:
        """For a statement whose axes stand for these indices of the region."""
        loops = [*axes, *self.over]
        indices = box([index.extent for index in loops])
        places = dict(zip(loops, map(affine, indices)))
        value = self.function(*[operand.at(places) for operand in self.operands])
        return Reduce(self.fold, indices[len(axes) :], value) if self.over else value


def _spread(value: Expr) -> Expr:
    """How many times larger or smaller than 1 it is. An exact zero counts as 1."""
    number = Value(value, value.dtype)
    size = number.apply("eq", 0).choose(1, number.apply("abs"))
    return size.apply("max", Value(build.constant(1, value.dtype), value.dtype) / size).expr


class RegionWriter:
    """`fold_tests` collects booleans that are true if the folded weights and biases can be used.

    With `hoists`, some scale has left a sum, and so the scales are tested too.
    """

    def __init__(self, region: Region, definitions: Definitions, hoists: bool) -> None:
        self._region, self._definitions = region, definitions
        self._arrays: dict[Term, _Array] = {}
        self._hoists = hoists
        self.fold_tests: list[Tensor] = []

    def write(self, term: Term) -> None:
        """Add statements that give the region's result its value from `term`."""
        root = self._region.root
        # The new statements stand for the layer that did most of the work.
        busiest = max(
            self._region.statements,
            key=lambda statement: (statement.points, isinstance(statement.body, Reduce)),
        )
        self._definitions.serve(busiest)
        body = self._step(term).body(root.axes)
        self._definitions.add(Statement(root.out, root.axes, body, None, replace(root.label, index_names=())))

    def safety_tests(self, term: Term) -> list[Tensor]:
        """Booleans that hold if no order of its products and quotients can leave the normal numbers."""
        leaves = [self._array(part) for part in parts(term) if part.op == "Leaf"]
        spreads = [self._store(_Step(_spread, [leaf], leaf.axes, "max")).at({}) for leaf in leaves]
        greatest = reduce(partial(build.apply, "mul"), spreads)
        least = build.apply("truediv", build.constant(1, greatest.dtype), greatest)
        divisors = [self._array(part.operands[1]) for part in parts(term) if part.op == "Div"]
        tests = [is_normal(least), *(_Step(is_normal, [by], by.axes, "min").body(()) for by in divisors)]
        return [self._definitions.tabulate((), test, ".is_safe") for test in tests]

    def _indices(self, mask: int) -> list[Index]:
        return [self._region.indices[number] for number in members(mask)]

    def _store(self, step: _Step) -> _Array:
        axes = step.axes
        shape = tuple([index.extent for index in axes])
        return _Array(self._definitions.tabulate(shape, step.body(axes), ".step"), axes)

    def _array(self, term: Term, is_addend: bool = False) -> _Array:
        if term.op == "Leaf":
            leaf = self._region.leaves[term.over]
            return _Array(leaf, [part for part in postorder(leaf) if isinstance(part, Index)])
        if term not in self._arrays:
            step = self._step(term, is_addend)
            self._arrays[term] = self._store(step)
            if term.is_fixed and term.op in _PRIMITIVES and not term.over:
                arrays = [self._arrays[term], *step.operands]
                self._test(stays_finite if is_addend else keeps_its_digits, arrays, "min")
                if term.op == "Add":
                    self._test(does_not_cancel, arrays, "max")
        return self._arrays[term]

    def _test(self, test: Callable[..., Expr], arrays: Sequence[_Array], fold: str) -> None:
        """Require that a test holds everywhere, with the fold "min", or somewhere, with "max"."""
        folded = _Step(test, arrays, arrays[0].axes, fold)
        self.fold_tests.append(self._definitions.tabulate((), folded.body(()), ".is_foldable"))

    def _step(self, term: Term, is_addend: bool = False) -> _Step:
        over = self._indices(term.over)
        operands = [
            self._array(operand, term.op == "Add" or (is_addend and not over)) for operand in term.operands
        ]
        if term.op == "Sum":
            return _Step(lambda value: value, operands, over)
        if self._hoists and term.op != "Add" and not over and not term.is_fixed:
            for operand, array in zip(term.operands, operands):
                if operand.is_fixed:
                    self._test(is_normal, [array], "min")
        return _Step(partial(build.apply, _PRIMITIVES[term.op]), operands, over)
