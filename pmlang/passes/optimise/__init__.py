"""The optimiser: the plain passes, then equality saturation over sums and products."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from pmlang.ir import Program, Role, Tensor
from pmlang.ir.definitions import Definitions
from pmlang.lang.structure import uncollected
from pmlang.passes.optimise.folding import UnfoldableError, program_of_tests, require_foldable
from pmlang.passes.optimise.products import with_checked_products
from pmlang.passes.optimise.regions import Region, regions
from pmlang.passes.optimise.report import Report, Rewrite
from pmlang.passes.optimise.rules import FOLDING_RULES
from pmlang.passes.optimise.screening import may_fold, may_regroup
from pmlang.passes.optimise.statement_order import finish_early
from pmlang.passes.optimise.statements import RegionWriter
from pmlang.passes.optimise.terms import Term
from pmlang.passes.simplify import simplify, without_dead_code
from pmlang.reference import evaluate

if TYPE_CHECKING:
    from pmlang.passes.optimise.saturation import Choice

__all__ = ["Report", "Rewrite", "UnfoldableError", "optimise", "require_foldable"]

_NO_TESTS = Program("", {}, (), {})


@uncollected()
def optimise(program: Program, fast_math: bool = False) -> tuple[Program, Report]:
    """A program with the same inputs and outputs that does less work per call. Rounding may differ.

    Work on weights and constants alone counts as free, so the result is meant for `precompute.split`.
    It is right only for weights that pass `require_foldable(report.fold_tests, weights)`.
    Sums of data are regrouped only with `fast_math`, given here or by the program.
    """
    start = time.perf_counter()
    result, tests = simplify(replace(program, fast_math=True) if fast_math else program), _NO_TESTS
    search = _Search(result)
    if search.chosen:
        rewritten, tests = _rewritten(result, search.chosen)
        if Role.WEIGHT in program.inputs.values():
            result = rewritten
        elif all(evaluate(tests, {}).values()):  # of constants alone, so no later compilation could mend them
            result, tests = rewritten, _NO_TESTS
        else:
            search.chosen, tests = {}, _NO_TESTS
    result = finish_early(result if result.fast_math else with_checked_products(result))
    rewrites = [search.rewrite_of(each.out) for each in program.statements if each.out in search.chosen]
    counts = len(program.statements), len(result.statements)
    seconds = time.perf_counter() - start
    return result, Report(*counts, tuple(rewrites), search.classes, search.nodes, seconds, tests)


class _Search:
    """The cheapest form of each region, where that isn't the written one."""

    def __init__(self, program: Program) -> None:
        self.chosen: dict[Tensor, tuple[Region, Choice]] = {}
        self.classes = self.nodes = 0
        groups: dict[tuple[bool, bool], list[Region]] = {}
        for region in regions(program):
            regroup = program.fast_math and may_regroup(region.term, region.costs)
            fold = may_fold(region.term, region.costs)
            if regroup or fold:
                groups.setdefault((regroup, fold), []).append(region)
        for (regroup, fold), members in groups.items():
            self._saturate(members, regroup, fold)

    def _saturate(self, members: list[Region], regroup: bool, fold: bool) -> None:
        from pmlang.passes.optimise.saturation import Saturated  # egglog is slow to load

        graph = Saturated(list(dict.fromkeys(each.term for each in members)), regroup, fold)
        self.classes, self.nodes = self.classes + graph.classes, self.nodes + graph.nodes
        found: dict[tuple[Term, tuple[int, ...]], Choice] = {}
        for region in members:
            if (key := (region.term, region.costs.extents)) not in found:
                found[key] = graph.cheapest(region.term, region.costs)
            if found[key].rules:
                self.chosen[region.root.out] = region, found[key]

    def rewrite_of(self, tensor: Tensor) -> Rewrite:
        region, choice = self.chosen[tensor]
        before = region.costs.total(region.term)
        return Rewrite(tensor.name, tuple(sorted(choice.rules)), int(before), int(choice.cost))


def _rewritten(program: Program, chosen: dict[Tensor, tuple[Region, Choice]]) -> tuple[Program, Program]:
    """The program with its regions in their chosen forms, and the tests of its folded weights."""
    definitions, tests = Definitions.rewriting(program), []
    for statement in program.statements:
        if statement.out in chosen:
            region, choice = chosen[statement.out]
            writer = RegionWriter(region, definitions, "hoist scale" in choice.rules)
            writer.write(choice.term)
            tests += [] if FOLDING_RULES.isdisjoint(choice.rules) else writer.fold_tests
        else:
            definitions.add(statement)
    program = program.with_statements(definitions)
    return without_dead_code(program), program_of_tests(program, tests)
