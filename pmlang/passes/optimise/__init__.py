"""The optimiser: the plain passes, then equality saturation over sums and products."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from pmlang.ir import Program, Role, Tensor
from pmlang.ir.definitions import Definitions
from pmlang.lang.structure import uncollected
from pmlang.passes.optimise.regions import Region, regions
from pmlang.passes.optimise.report import Report, Rewrite
from pmlang.passes.optimise.rules import may_fold, may_regroup
from pmlang.passes.optimise.statement_order import finish_early
from pmlang.passes.optimise.statements import emit
from pmlang.passes.optimise.terms import Costs, Term
from pmlang.passes.simplify import simplify, without_dead_code

if TYPE_CHECKING:
    from pmlang.passes.optimise.saturation import Choice

__all__ = ["Report", "Rewrite", "optimise"]


@uncollected()
def optimise(program: Program) -> tuple[Program, Report]:
    """A program with the same inputs and outputs that does less work per call. Rounding may differ.

    Work on weights and constants alone counts as free, so the result is meant for `precompute.split`.
    Folding a scale into weights is right only if the folded weights are finite: whoever computes them
    and finds otherwise must optimise again, with the weights in the role of data.
    """
    start = time.perf_counter()
    simple = simplify(program)
    has_weights = Role.WEIGHT in program.inputs.values()
    groups: dict[tuple[bool, bool], list[Region]] = {}
    for region in regions(simple):
        costs = Costs(region.extents)
        regroup, fold = may_regroup(region.term, costs), has_weights and may_fold(region.term, costs)
        if regroup or fold:
            groups.setdefault((regroup, fold), []).append(region)
    chosen: dict[Tensor, tuple[Region, Choice]] = {}
    classes = nodes = 0
    for (regroup, fold), members in groups.items():
        from pmlang.passes.optimise.saturation import Saturated  # egglog is slow to load

        graph = Saturated(list(dict.fromkeys(each.term for each in members)), regroup, fold)
        classes, nodes = classes + graph.classes, nodes + graph.nodes
        found: dict[tuple[Term, tuple[int, ...]], Choice] = {}
        for region in members:
            if (key := (region.term, region.extents)) not in found:
                found[key] = graph.cheapest(region.term, Costs(region.extents))
            if found[key].rules:
                chosen[region.root.out] = region, found[key]
    result, rewrites = _rewritten(simple, chosen) if chosen else (simple, ())
    result = finish_early(result)
    seconds = time.perf_counter() - start
    return result, Report(len(program.statements), len(result.statements), rewrites, classes, nodes, seconds)


def _rewritten(
    program: Program, chosen: dict[Tensor, tuple[Region, Choice]]
) -> tuple[Program, tuple[Rewrite, ...]]:
    definitions, rewrites = Definitions.rewriting(program), []
    for statement in program.statements:
        if statement.out not in chosen:
            definitions.add(statement)
            continue
        region, choice = chosen[statement.out]
        emit(region, choice.term, definitions)
        before = Costs(region.extents).total(region.term)
        rewrites.append(
            Rewrite(statement.out.name, tuple(sorted(choice.rules)), int(before), int(choice.cost))
        )
    return without_dead_code(program.with_statements(definitions)), tuple(rewrites)
