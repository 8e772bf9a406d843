"""The optimiser: the plain passes, then equality saturation over sums and products."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pmlang.ir import Program, Role, Tensor
from pmlang.ir.definitions import Definitions, map_stretches
from pmlang.ir.inline import is_elementwise
from pmlang.ir.program import walk
from pmlang.ir.traverse import loads
from pmlang.lang.structure import uncollected
from pmlang.passes.optimise.folding import (
    RegionWriter,
    UnfoldableError,
    joined_tests,
    program_of_tests,
    require_foldable,
)
from pmlang.passes.optimise.regions import Region, Term, may_fold, may_regroup, regions_of
from pmlang.passes.optimise.rewrites import finish_early, with_checked_products, with_hoisted_scales
from pmlang.passes.precompute import from_weights
from pmlang.passes.simplify import simplify, without_dead_code
from pmlang.reference import evaluate


@dataclass(frozen=True)
class Rewrite:
    """One region's rewriting. Costs are estimated multiply-adds per call."""

    statement: str
    rules: tuple[str, ...]
    before: int
    after: int


@dataclass(frozen=True)
class Report:
    statements_before: int
    statements_after: int
    rewrites: tuple[Rewrite, ...]
    classes: int  # in the e-graphs; 0 if no rule could apply
    nodes: int
    seconds: float
    fold_tests: Program = field(repr=False, compare=False)  # for `require_foldable`
    call_test: Program | None = field(default=None, repr=False, compare=False)  # see `Program.has_fallback`

    @property
    def saved(self) -> dict[tuple[str, ...], int]:
        """The cost that each combination of rules took away."""
        totals: dict[tuple[str, ...], int] = {}
        for rewrite in self.rewrites:
            totals[rewrite.rules] = totals.get(rewrite.rules, 0) + rewrite.before - rewrite.after
        return totals

    def __str__(self) -> str:
        lines = [
            f"{self.statements_before} statements became {self.statements_after} "
            f"in {self.seconds * 1e3:.1f} ms ({self.classes} e-classes, {self.nodes} e-nodes)"
        ]
        for rules, saved in self.saved.items():
            count = sum(rewrite.rules == rules for rewrite in self.rewrites)
            lines.append(f"  {' + '.join(rules)}: {count} rewritten, {saved:,} multiply-adds saved per call")
        return "\n".join(lines)


if TYPE_CHECKING:
    from pmlang.passes.optimise.saturation import Choice

__all__ = ["Report", "Rewrite", "UnfoldableError", "optimise", "require_foldable"]

FOLDING_RULES = frozenset(["fold scale", "hoist scale", "merge biases"])
_WORTH_CHECKING = 0.75  # of the written cost; a form that can fall back must save more than a little


@uncollected()
def optimise(program: Program, fast_math: bool = False) -> tuple[Program, Report]:
    """A program with the same inputs and outputs that does less work per call. Rounding may differ.

    Work on weights and constants alone counts as free, so the result is meant for `precompute.split`.
    It is right only for weights that pass `require_foldable(report.fold_tests, weights)`.
    Data is regrouped only with `fast_math`, given here or by the program, or else if it `has_fallback`.
    """
    start = time.perf_counter()
    if program.loops:
        return _optimised_around_loops(replace(program, fast_math=program.fast_math or fast_math), start)
    plain = simplify(replace(program, fast_math=True) if fast_math else program)
    search = _Search(plain)
    result, tests, call_test = _rewritten(plain, search.chosen)
    if tests.outputs and Role.WEIGHT not in program.inputs.values():  # no later compilation could mend these
        if not all(evaluate(tests, {}).values()):
            result, call_test, search.chosen = plain, None, {}
        tests = program_of_tests(plain, [])
    result, tests = _with_scales_hoisted(result, tests)
    result = finish_early(result if result.fast_math else with_checked_products(result))
    rewrites = [
        search.rewrite_of(statement.out) for statement in program.statements if statement.out in search.chosen
    ]
    counts = len(program.statements), len(result.statements)
    seconds = time.perf_counter() - start
    return result, Report(*counts, tuple(rewrites), search.classes, search.nodes, seconds, tests, call_test)


def _with_scales_hoisted(program: Program, tests: Program) -> tuple[Program, Program]:
    hoisted, flags = with_hoisted_scales(program)
    if hoisted is program:
        return program, tests
    added = program_of_tests(hoisted, flags)
    if not added.inputs and not all(evaluate(added, {}).values()):
        return program, tests
    return without_dead_code(hoisted), joined_tests(program.name, [tests, added]) if added.inputs else tests


def _optimised_around_loops(program: Program, start: float) -> tuple[Program, Report]:
    """Bodies get the plain passes. No stretch has a fallback, since its test would have to run the Loops."""
    reports: list[Report] = []

    def optimised(stretch: Program) -> Program:
        if stretch.in_loop:
            return simplify(stretch) if stretch.fast_math else with_checked_products(simplify(stretch))
        result, report = optimise(replace(stretch, has_fallback=False))
        reports.append(report)
        return result

    result = map_stretches(program, optimised)
    before, after = (len(list(walk(version.steps))) for version in (program, result))
    rewrites = tuple(rewrite for report in reports for rewrite in report.rewrites)
    classes, nodes = sum(report.classes for report in reports), sum(report.nodes for report in reports)
    tests = joined_tests(program.name, [report.fold_tests for report in reports])
    return result, Report(before, after, rewrites, classes, nodes, time.perf_counter() - start, tests)


class _Search:
    """The cheapest form of each region, where that isn't the written one."""

    def __init__(self, program: Program) -> None:
        self.chosen: dict[Tensor, tuple[Region, Choice]] = {}
        self.classes = self.nodes = 0
        self._program = program
        found, may_move_data = list(regions_of(program)), program.fast_math or program.has_fallback
        self._saturate(
            [
                region
                for region in found
                if may_move_data and may_regroup(region.term, region.costs, program.fast_math)
            ],
            True,
        )
        rest = [region for region in found if region.root.out not in self.chosen]
        self._saturate([region for region in rest if may_fold(region.term, region.costs)], False)

    def _saturate(self, members: list[Region], regroup: bool) -> None:
        if not members:
            return
        from pmlang.passes.optimise.saturation import Saturated  # which loads egglog

        graph = Saturated(
            list(dict.fromkeys(region.term for region in members)), regroup, self._program.fast_math
        )
        self.classes, self.nodes = self.classes + graph.classes, self.nodes + graph.nodes
        found: dict[tuple[Term, tuple[int, ...]], Choice] = {}
        for region in members:
            if (key := (region.term, region.costs.extents)) not in found:
                found[key] = graph.cheapest(region.term, region.costs)
            choice, costs = found[key], region.costs
            if _needs_test(choice, self._program):
                choice = choice._replace(cost=choice.cost + _cost_of_testing(region, self._program))
                if choice.cost > _WORTH_CHECKING * costs.total(region.term):
                    continue
            if choice.rules:
                self.chosen[region.root.out] = region, choice

    def rewrite_of(self, tensor: Tensor) -> Rewrite:
        region, choice = self.chosen[tensor]
        before = region.costs.total(region.term)
        return Rewrite(tensor.name, tuple(sorted(choice.rules)), int(before), int(choice.cost))


def _rewritten(
    program: Program, chosen: dict[Tensor, tuple[Region, Choice]]
) -> tuple[Program, Program, Program | None]:
    """The program with its regions in their chosen forms, the tests of its weights, and that of each call."""
    if not chosen:
        return program, program_of_tests(program, []), None
    definitions, of_weights, of_calls = Definitions.rewriting(program), [], []
    for statement in program.statements:
        if statement.out in chosen:
            region, choice = chosen[statement.out]
            writer = RegionWriter(region, definitions, "hoist scale" in choice.rules)
            writer.write(choice.term)
            of_weights += [] if FOLDING_RULES.isdisjoint(choice.rules) else writer.fold_tests
            of_calls += writer.safety_tests(choice.term) if _needs_test(choice, program) else []
        else:
            definitions.add(statement)
    result = program.with_statements(definitions)
    return (
        without_dead_code(result),
        program_of_tests(result, of_weights),
        definitions.test(program, of_calls),
    )


def _needs_test(choice: Choice, program: Program) -> bool:
    return not program.fast_math and not choice.rules <= FOLDING_RULES


def _cost_of_testing(region: Region, program: Program) -> float:
    """A test runs before the call, so it computes the region's operands for itself."""
    operands = {load.tensor.name: load.tensor for load in loads(*region.leaves)}
    fixed, earlier = from_weights(program), replace(program, outputs=operands).pruned().statements
    sums = (
        statement for statement in earlier if statement.out not in fixed and not is_elementwise(statement)
    )
    return region.costs.of_checking(region.term) + sum(statement.points for statement in sums)
