"""The iteration spaces of a kernel, which the cost model prices: its axes', and each long reduction's."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

from pmlang.backends.kernel.form import SMALL_REDUCTION, Kernel, is_small
from pmlang.ir import Affine, Apply, Checked, Const, Expr, Index, Load, Reduce
from pmlang.ir.affine import points
from pmlang.ir.guards import conjuncts, facts
from pmlang.ir.primitives import FUNCTIONS
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import in_order, loads, postorder

MAX_GROWTH = 8  # of a copy over what it is made from
TINY = 4  # the extent of an axis that a tile takes whole
_SHORTEST_LOOP = 8


@dataclass(frozen=True, eq=False)
class Space:
    reduction: Reduce | None
    loops: tuple[Index, ...]
    roots: tuple[Expr, ...]

    def parts(self, leaves: frozenset[Expr] = frozenset()) -> list[Expr]:
        """What its innermost loop computes, without looking inside `leaves` or other spaces."""
        found: dict[Expr, None] = {}
        pending = list(self.roots)
        while pending:
            expr = pending.pop()
            if expr in found or not self.moves(expr):
                continue
            found[expr] = None
            if expr not in leaves and not is_long(expr):
                pending += expr.operands
        return list(found)

    def moves(self, expr: Expr) -> bool:
        """Whether an expression changes as the space's own loops run."""
        if self.reduction is None:
            return bool(expr.indices)
        return not expr.indices.isdisjoint(self.reduction.over) or not expr.indices <= set(self.loops)

    @cached_property
    def loads(self) -> list[Load]:
        return [part for part in self.parts() if isinstance(part, Load)]

    def reuse(self, expr: Expr) -> int:
        """How many of its points share one value of an expression."""
        return points(index for index in self.loops if index not in expr.indices)

    @cached_property
    def operands(self) -> list[Expr]:
        """The largest parts of a reduction that several points share, and that may be computed anywhere."""
        found: dict[Expr, None] = {}
        seen: set[tuple[Expr, bool]] = set()
        reductions = (
            [self.reduction] if self.reduction else [e for e in self.parts() if isinstance(e, Reduce)]
        )
        pending = [
            (reduction.body, False)
            for reduction in reductions
            if not is_long(reduction) or reduction is self.reduction
        ]
        while pending:
            expr, is_guarded = entry = pending.pop()
            if entry in seen or not self.moves(expr) or is_long(expr) or isinstance(expr, Affine | Checked):
                continue
            seen.add(entry)
            if self.reduction and expr.indices.isdisjoint(self.reduction.over):
                continue
            if hint(self.reuse(expr)) > 1 and _can_be_tabulated(expr, is_guarded):
                found[expr] = None
            elif not isinstance(expr, Load):
                is_choice = isinstance(expr, Apply) and expr.op == "where"
                pending += [
                    (operand, is_guarded or (is_choice and k > 0)) for k, operand in enumerate(expr.operands)
                ]
        return list(found)


@heuristic
def is_long(expr: Expr) -> bool:
    """Whether it is a reduction that is worth a loop."""
    return isinstance(expr, Reduce) and (
        not is_small(expr) or any(index.extent >= _SHORTEST_LOOP for index in expr.over)
    )


def ungated(reduction: Reduce) -> Expr:
    """Its term, without a test that the recipe takes out of the innermost loop."""
    match reduction:
        case Reduce("add", over, Apply("where", (gate, Apply() as term, Const(0)))) if is_long(reduction):
            return term if over[-1] not in gate.indices else reduction.body
    return reduction.body


def unmasked(reduction: Reduce) -> Expr:
    """Its term, without a mask that the recipe makes the bounds of its innermost loop."""
    match reduction.body:
        case Apply("where", (mask, term, Const())) if not term.can_fail and all(map(is_inside, loads(term))):
            margins = facts([(mask, True)])
            is_bound = all(own.is_linear and reduction.over[-1] in own.indices for own in margins)
            is_deep = any(hint(own.low) < -SMALL_REDUCTION for own in margins)
            return term if is_bound and is_deep and len(margins) == len(conjuncts(mask)) else reduction.body
    return reduction.body


def is_heavy(expr: Expr) -> bool:
    """Whether it is a function that takes a long chain of instructions."""
    return isinstance(expr, Apply) and expr.op in FUNCTIONS


def is_inside(load: Load) -> bool:
    return load.subscripts[0].is_within(load.tensor.size)


@heuristic
def _can_be_tabulated(expr: Expr, is_guarded: bool) -> bool:
    read = loads(expr)
    if (
        not read
        or (expr.can_fail and is_guarded)
        or any(isinstance(part, Reduce) for part in postorder(expr))
    ):
        return False
    room = MAX_GROWTH * sum(tensor.size for tensor in {load.tensor for load in read})
    is_table = any(load.indices == expr.indices for load in read) or points(expr.indices) <= room
    return is_table and (not is_guarded or all(map(is_inside, read)))


@lru_cache(64)
def spaces_of(kernel: Kernel) -> tuple[Space, ...]:
    """The one with the most points comes first."""
    spaces = [
        Space(reduction, (*in_order(reduction.indices), *reduction.over), (unmasked(reduction),))
        for reduction in kernel.all_reductions
        if is_long(reduction)
    ]
    spaces.append(Space(None, kernel.axes, kernel.expressions))
    return tuple(sorted(spaces, key=lambda space: -hint(points(space.loops))))
