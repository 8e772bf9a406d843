"""Passes that reorder the trips of Loops, where the dependences between them allow it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from pmlang.ir import Affine, Counter, Expr, Load, Loop, Program, Role, Statement, Tensor
from pmlang.ir.definitions import map_stretches
from pmlang.ir.inline import inline, value_at
from pmlang.ir.program import Step
from pmlang.ir.traverse import rewrite
from pmlang.passes.loops.arrays import Arrays, Transform, depth_of, mapped, margins, transformed
from pmlang.passes.loops.blocking import (
    with_bounded_sums,
    with_earlier_terms_hoisted,
    with_lines_delayed,
    with_updates_delayed,
)
from pmlang.passes.loops.dependence import Dependences, without_settled_tests
from pmlang.passes.loops.locality import in_strips, in_time_tiles, turned, with_swapped_buffers
from pmlang.passes.loops.vectorising import (
    is_tiny_triangle,
    skewed,
    skewed_in_cache,
    split_at_a_crossing,
    vectorised,
    with_joined_reductions,
    with_masked_exits,
)
from pmlang.passes.simplify import simplify


def parallelised(program: Program, keeps_tiny_triangles: bool = False) -> Program:
    """With indices and reductions for as many of its Loops as can have them, innermost first.

    On a CPU, a triangle of a few points is faster as scalars than as masked vectors.
    """

    def unless_tiny(
        transform: Transform, loop: Loop, known: Sequence[Affine], arrays: Arrays
    ) -> Sequence[Step] | None:
        return None if keeps_tiny_triangles and is_tiny_triangle(loop) else transform(loop, known, arrays)

    if not program.loops:
        return program
    program = map_stretches(
        _without_views_of_weights(program),
        lambda stretch: inline(simplify(stretch)) if stretch.in_loop else stretch,
    )
    program = program.with_statements(without_settled_tests(program.steps))
    for depth in reversed(range(depth_of(program.steps))):
        for transform in (vectorised, split_at_a_crossing):
            if (changed := transformed(program, [partial(unless_tiny, transform)], depth)) is not program:
                program = map_stretches(changed, _tidied)
    return program


def _without_views_of_weights(program: Program) -> Program:
    """A Loop reads a weight itself, which can be packed, and not a reshaped copy that each call makes."""
    weights = {
        *program.constants,
        *(tensor for tensor, role in program.inputs.items() if role is Role.WEIGHT),
    }
    views: dict[Tensor, Statement] = {}

    def through_view(expr: Expr) -> Expr | None:
        is_view = isinstance(expr, Load) and expr.tensor in views and not expr.can_fail
        return value_at(views[expr.tensor], expr) if isinstance(expr, Load) and is_view else None

    def direct(statement: Statement) -> list[Statement]:
        if not views.keys().isdisjoint(statement.reads):
            statement = statement.map(partial(rewrite, rule=through_view))
        load = statement.body
        if isinstance(load, Load) and load.tensor in weights and not (statement.write or statement.counters):
            views.update({statement.out: statement} if all(at.is_linear for at in load.subscripts) else {})
        return [statement]

    return program.with_statements(new for step in program.steps for new in mapped(step, direct))


def _tidied(stretch: Program) -> Program:
    stretch = with_joined_reductions(stretch)
    return inline(stretch) if stretch.in_loop else stretch


def by_wavefronts(program: Program) -> Program:
    """With as wide an index as each nest of short dependences can have."""
    for depth in reversed(range(depth_of(program.steps))):
        program = transformed(program, [skewed], depth)
    return program


def tiled(program: Program) -> Program:
    """With its Loops and their arrays arranged for a processor's caches, vectors and threads."""
    if not program.loops:
        return program
    blocks = [with_updates_delayed, with_earlier_terms_hoisted, with_lines_delayed]
    for depth in reversed(range(depth_of(program.steps))):
        program = transformed(program, [skewed_in_cache, with_masked_exits, *blocks], depth)
    program = transformed(program, [turned], 0)
    for depth in range(depth_of(program.steps)):
        program = transformed(
            program, [in_strips, with_swapped_buffers, in_time_tiles, with_bounded_sums], depth
        )
    return program.with_statements(without_settled_tests(program.steps))


def independent_counters(program: Program) -> set[Counter]:
    """Those of the outermost Loops whose trips may be made in any order, or at once."""
    arrays, found = Arrays(program), set[Counter]()
    pending: list[tuple[Step, list[Affine]]] = [(arrays.imperative(loop), []) for loop in program.loops]
    for step, known in pending:
        if isinstance(step, Loop):
            if not step.exit and Dependences(step, known).has_independent_trips:
                found.add(step.counter)
            else:
                pending += [(inner, known + margins(step)) for inner in step.body]
    return found
