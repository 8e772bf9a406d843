"""Sums that are weighted by the softmax of a contraction, which one pass can compute without the scores.

    sum(j, exp(s - max(j, s)) * v) / sum(j, exp(s - max(j, s)))      where s holds sum(d, q * k)

A back end that has a template for it calls `join_attention`, and meets it again through `find_attention`.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pmlang.backends.kernel.contraction import MIN_SIDE, Contraction, contraction_between
from pmlang.backends.kernel.form import Kernel, Store, is_small, table_over
from pmlang.backends.kernel.joining import reductions_of_data, with_joined
from pmlang.backends.kernel.partials import Split
from pmlang.ir import (
    Apply,
    Const,
    Expr,
    Index,
    Load,
    Program,
    Reduce,
    Statement,
    Tensor,
    affine,
    box,
    build,
)
from pmlang.ir.affine import points
from pmlang.ir.dtypes import FLOAT32
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import is_elementwise, value_at
from pmlang.ir.traverse import loads, postorder, replace_parts, rewrite, substitute

_MAX_STATEMENTS = 24
_KEY, _DEPTH = 1000, 2000  # the numbers of the bound indices, far from any statement's own


@dataclass(frozen=True)
class Attention:
    weighted: Reduce  # the sum of exp(score - peak) * value
    total: Reduce
    peak: Reduce
    value: Expr
    scores: Reduce  # the contraction within the peak's body
    rows: frozenset[Index]

    @property
    def width(self) -> frozenset[Index]:
        """The axes along which the weights are reused."""
        return self.weighted.indices - self.total.indices


def _match(roots: Sequence[Expr]) -> Attention | None:
    reductions = [each for each in postorder(*roots) if isinstance(each, Reduce)]
    if len(reductions) != 4 or any(each.can_fail or each.dtype != FLOAT32 for each in reductions):
        return None
    scores, peak, *sums = reductions
    if scores.op != "add" or peak.op != "max" or is_small(peak) or not scores.indices.issuperset(peak.over):
        return None
    raised = build.apply("exp", build.apply("sub", peak.body, peak))
    total = Reduce("add", peak.over, raised)
    weighted = next(each for each in sums if each is not total)
    match weighted:
        case Reduce("add", peak.over, Apply("mul", factors)) if total in sums and raised in factors:
            value = factors[1] if factors[0] is raised else factors[0]
        case _:
            return None
    stand_ins: dict[Expr, Expr] = dict.fromkeys((weighted, total), build.load(Tensor("", (), FLOAT32), ()))
    outside = [value, *(replace_parts(root, stand_ins) for root in roots)]
    if any(isinstance(each, Reduce) for each in postorder(*outside)):
        return None
    keys = [each for each in loads(scores) if not each.indices.isdisjoint(peak.over)]
    rows = (scores.indices & total.indices).difference(value.indices, *(each.indices for each in keys))
    found = Attention(weighted, total, peak, value, scores, rows)
    return found if points(rows) >= MIN_SIDE and found.width else None


def find_attention(kernel: Kernel) -> tuple[Attention, Contraction] | None:
    """The Contraction is that of the scores, with the keys as its columns."""
    found = _match(kernel.expressions) if len(kernel.reductions) == 3 else None
    if found is None or found.weighted.indices != frozenset(kernel.axes):
        return None
    axes = [*(axis for axis in kernel.axes if axis not in found.width), *found.peak.over]
    scores = contraction_between(found.scores, axes, found.rows, frozenset(found.peak.over), (found.peak,))
    return None if scores is None else (found, scores)


def split_attention(kernel: Kernel, attention: Attention, parts: int) -> Split:
    """Each part has a peak of its own, so its sums are rescaled when they are joined."""
    part = Index(kernel.unused_number(), parts)
    stores: list[Store] = []
    for each in (attention.weighted, attention.total, attention.peak):
        axes = (part, *(axis for axis in kernel.axes if axis in each.indices))
        stores.append(Store(table_over(axes, f"\0part{len(stores)}", FLOAT32), each))
    peak = stores[-1].target
    scale = build.apply("exp", build.apply("sub", peak, Reduce("max", (part,), peak)))
    joined: dict[Expr, Expr] = {
        each.value: Reduce("add", (part,), build.apply("mul", each.target, scale)) for each in stores[:2]
    }
    return Split(part, Kernel((part, *kernel.axes), tuple(stores), kernel.label), kernel.replaced(joined))


def join_attention(program: Program, max_width: int) -> Program:
    """Each attention whose values are at most `max_width` wide becomes one statement."""
    order = {each: number for number, each in enumerate(program.statements)}
    joined: dict[Statement, Statement] = {}
    for statement in reductions_of_data(program):
        group = _group(program, statement, order)
        whole = _expanded(program, group) if group and joined.keys().isdisjoint(group) else None
        if whole and (found := _match([whole])) and points(found.width) <= max_width:
            joined[group[-1]] = replace(group[-1], body=whole)
    return with_joined(program, joined)


def _group(program: Program, first: Statement, order: dict[Statement, int]) -> list[Statement]:
    """The statements that follow from `first`, up to one that alone carries on after four reductions."""
    group: list[Statement] = []
    pending, results = [order[first]], set(program.outputs.values())
    while pending and len(group) < _MAX_STATEMENTS:
        statement = program.statements[heapq.heappop(pending)]
        if statement.write:
            break
        group.append(statement)
        ops = [each.body.op for each in group if isinstance(each.body, Reduce)]
        if not pending and len(ops) >= 4:
            return _with_view(program, group) if ops[:2] == ["add", "max"] else []
        if statement.out in results:
            break
        for reader in program.consumers.get(statement.out, ()):
            if order[reader] not in pending:
                heapq.heappush(pending, order[reader])
    return []


def _with_view(program: Program, group: list[Statement]) -> list[Statement]:
    """If the result is only ever seen with its axes in another order, it may as well be written so."""
    out = group[-1].out
    readers = program.consumers.get(out, [])
    if len(readers) != 1 or readers[0].write or out in program.outputs.values():
        return group
    view = readers[0].body
    is_plain = isinstance(view, Load) and all(each.is_linear for each in view.subscripts)
    is_whole = readers[0].out.size == points(view.indices) == out.size
    return [*group, *readers] if is_plain and is_whole else group


def _expanded(program: Program, group: Sequence[Statement]) -> Expr | None:
    """The last statement's body, with the others substituted and the division moved out of the sum."""
    values: dict[Tensor, Expr] = {}
    is_sound = True

    def expand(expr: Expr) -> Expr | None:
        nonlocal is_sound
        if not isinstance(expr, Load) or expr.tensor not in values:
            return _normalised_last(expr)
        value, moved = values[expr.tensor], dict(zip(box(expr.tensor.shape), expr.subscripts))
        # A reduction over the keys must not capture the key of another.
        keyed = {axis for axis, at in moved.items() if any(index.number == _KEY for index in at.indices)}
        inner = [
            each for each in postorder(value) if isinstance(each, Reduce) and each.over[0].number == _KEY
        ]
        is_sound &= is_in_range(expr) and all(keyed.isdisjoint(each.indices) for each in inner)
        return substitute(value, moved)

    for statement in group:
        body = statement.body
        if isinstance(body, Reduce):
            is_first = statement is group[0]
            is_sound &= is_first or len(body.over) == 1
            over = box([index.extent for index in body.over], _DEPTH if is_first else _KEY)
            term = rewrite(body.body, partial(_term, program, statement)) if is_first else body.body
            body = Reduce(body.op, over, substitute(term, dict(zip(body.over, map(affine, over)))))
        values[statement.out] = rewrite(body, expand)
    return values[group[-1].out] if is_sound else None


def _term(program: Program, contraction: Statement, expr: Expr) -> Expr | None:
    """The products that a contraction sums, in place of the loads that stand for them."""
    producer = program.producers.get(expr.tensor) if isinstance(expr, Load) and is_in_range(expr) else None
    if producer is None or not is_elementwise(producer) or producer.out.size < contraction.points:
        return None
    assert isinstance(expr, Load)
    return rewrite(value_at(producer, expr), partial(_term, program, contraction))


def _normalised_last(expr: Expr) -> Expr | None:
    """sum(e / total * v) -> sum(e * v) / total."""
    match expr:
        case Reduce("add", over, Apply("mul", factors)):
            for weight, value in (factors, factors[::-1]):
                if share := _as_share(weight):
                    raised, total = share
                    weighted = Reduce("add", over, build.apply("mul", raised, value))
                    return build.apply("truediv", weighted, total)
    return None


def _as_share(weight: Expr) -> tuple[Expr, Reduce] | None:
    """(e, total) if it is e / total or e * (1 / total)."""
    match weight:
        case Apply("truediv", (raised, Reduce() as total)):
            return raised, total
        case Apply("mul", (raised, Apply("truediv", (Const(1), Reduce() as total)))):
            return raised, total
    return None
