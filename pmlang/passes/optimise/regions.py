"""Regions: the trees of sums and products whose inner results nothing else reads, and what they cost.

A region is a Term, in which a set of indices is a bit mask. Terms hold no extents, so layers of one form
share one e-graph. `may_fold` and `may_regroup` screen them, so that egglog is seldom loaded.

    Leaf      an expression that the rules don't look into
    Dot       the sum of a * b over some indices; over none, the product
    Sum       the sum of a
    Add, Div  elementwise
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from pmlang.ir import (
    Affine,
    Apply,
    Expr,
    Index,
    Load,
    Program,
    Reduce,
    Statement,
    Tensor,
    affine,
    build,
)
from pmlang.ir.dtypes import FLOAT32, FLOAT64
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import loads, substitute
from pmlang.passes.precompute import MAX_GROWTH, from_weights

# In multiply-adds: starting a reduction, and bringing in one element of its operands.
LAUNCH = 1 << 15
_FETCH = 4


class Term(NamedTuple):
    op: str
    over: int  # the indices that it sums along; for a Leaf, its number
    operands: tuple[Term, ...]
    free: int
    is_fixed: bool  # whether it depends on weights and constants alone


def make(op: str, over: int, *operands: Term) -> Term:
    free = (operands[0].free | operands[-1].free) & ~over
    return Term(op, over, operands, free, operands[0].is_fixed and operands[-1].is_fixed)


def parts(term: Term) -> Iterator[Term]:
    pending = [term]
    while pending:
        yield (term := pending.pop())
        pending += term.operands


@lru_cache(maxsize=4096)
def members(mask: int) -> tuple[int, ...]:
    return tuple(number for number in range(mask.bit_length()) if mask >> number & 1)


class Costs:
    """The work of terms at each call, given the extent of each index."""

    def __init__(self, extents: tuple[int, ...]) -> None:
        self.extents = extents
        self.size = cache(self._size)

    def _size(self, mask: int) -> int:
        return math.prod([self.extents[number] for number in members(mask)])

    def of_operation(self, term: Term) -> float:
        """The cost of a term's last operation."""
        if term.op == "Leaf":
            return 0
        size, fetched = self.size(term.free), sum([self.size(operand.free) for operand in term.operands])
        if term.is_fixed:  # done once, if its result is small enough to keep
            return 1 if size <= MAX_GROWTH * fetched else math.inf
        if term.op in ("Dot", "Sum") and term.over:
            return LAUNCH + self.size(term.free | term.over) + _FETCH * fetched
        return size

    def of_checking(self, term: Term) -> float:
        """The cost of one more pass over each operand that changes with the call."""
        leaves = {part for part in parts(term) if part.op == "Leaf" and not part.is_fixed}
        return sum(LAUNCH + 2 * _FETCH * self.size(leaf.free) for leaf in leaves)

    def total(self, term: Term) -> float:
        return sum(map(self.of_operation, parts(term)))


# Saturation grows quickly with a region's size, and masks are 64-bit integers.
_MAX_OPERATIONS = 16
_MAX_REDUCTIONS = 5
_MAX_INDICES = 62

Places = Mapping[Index, Affine]


def regions_of(program: Program) -> Iterator[Region]:
    """The regions that hold a sum, from the last to the first."""
    fixed = from_weights(program)
    uses = Counter(load.tensor for statement in program.statements for load in statement.loads)
    uses.update(program.outputs.values())
    uses.update(statement.write.base for statement in program.statements if statement.write)  # type: ignore[misc]
    algebraic = {
        statement.out: statement for statement in program.statements if _is_algebraic(statement, fixed)
    }
    private = {tensor: statement for tensor, statement in algebraic.items() if uses[tensor] == 1}
    near_a_sum: set[Tensor] = set()
    for tensor, statement in algebraic.items():
        if isinstance(statement.body, Reduce) or any(
            t in near_a_sum and t in private for t in statement.reads
        ):
            near_a_sum.add(tensor)
    for tensor in reversed(algebraic):
        if tensor in near_a_sum:
            region = Region(algebraic[tensor], private, fixed)
            near_a_sum.difference_update(statement.out for statement in region.statements)
            yield region


def _is_algebraic(statement: Statement, fixed: set[Tensor]) -> bool:
    body = statement.body
    if statement.write or statement.out in fixed or body.can_fail or body.dtype not in (FLOAT32, FLOAT64):
        return False
    if statement.points == 0 or len(statement.loops) > _MAX_INDICES:
        return False
    match body:
        case Apply("add" | "sub"):
            return not fixed.isdisjoint(statement.reads) or any(
                not operand.operands for operand in body.operands
            )
        case Reduce("add") | Apply("mul" | "truediv") | Load():
            return True
    return False


class Region:
    """A statement and its private producers as one term, over indices that are numbered across them all."""

    def __init__(self, root: Statement, private: Mapping[Tensor, Statement], fixed: set[Tensor]) -> None:
        self.root = root
        self.statements = [root]
        self.indices = list(root.axes)
        self.leaves: list[Expr] = []
        self._private, self._fixed = private, fixed
        self._operations = self._reductions = 0
        self.term = self._translate(root.body, {})
        self.costs = Costs(tuple(hint(index.extent) for index in self.indices))

    def _is_fixed(self, expr: Expr) -> bool:
        reads = [expr] if isinstance(expr, Load) else loads(expr)
        return not expr.scope and all(load.tensor in self._fixed for load in reads)

    def _leaf(self, expr: Expr) -> Term:
        self.leaves.append(expr)
        free = sum(1 << index.number for index in expr.indices)
        return Term("Leaf", len(self.leaves) - 1, (), free, self._is_fixed(expr))

    def _translate(self, expr: Expr, places: Places) -> Term:
        if isinstance(expr, Reduce):
            return self._sum(expr, places)
        self._operations += bool(expr.operands) and not isinstance(expr, Load)
        if self._operations > _MAX_OPERATIONS or self._is_fixed(expr):
            return self._leaf(substitute(expr, places))
        match expr:
            case Apply("mul" | "truediv" as op, (a, b)) if a is not b:
                operands = self._translate(a, places), self._translate(b, places)
                return make("Dot" if op == "mul" else "Div", 0, *operands)
            case Apply("add" | "sub" as op, (a, b)) if self._is_fixed(b):
                addend = substitute(b if op == "add" else build.apply("neg", b), places)
                return make("Add", 0, self._translate(a, places), self._leaf(addend))
            case Apply("add", (a, b)) if self._is_fixed(a):
                return make("Add", 0, self._translate(b, places), self._leaf(substitute(a, places)))
        expr = substitute(expr, places)
        if isinstance(expr, Load) and (producer := self._taken_in(expr)):
            self.statements.append(producer)
            self._operations += isinstance(producer.body, Load)
            return self._translate(producer.body, dict(zip(producer.axes, expr.subscripts)))
        return self._leaf(expr)

    def _taken_in(self, load: Load) -> Statement | None:
        """The load's producer, if each of its elements is read through a different value of the indices."""
        producer = self._private.get(load.tensor)
        if producer is None or producer in self.statements:
            return None
        if isinstance(producer.body, Reduce) and (
            self._reductions == _MAX_REDUCTIONS or len(self.indices) + len(producer.body.over) > _MAX_INDICES
        ):
            return None
        spanned = [
            (subscript, extent) for subscript, extent in zip(load.subscripts, load.tensor.shape) if extent > 1
        ]
        is_plain = all(
            any(subscript is affine(i) and i.extent == n for i in subscript.indices)
            for subscript, n in spanned
        )
        return producer if is_plain and len(spanned) == len(load.indices) else None

    def _sum(self, reduction: Reduce, places: Places) -> Term:
        self._reductions += 1
        inner, over = dict(places), 0
        for index in reduction.over:
            over |= 1 << len(self.indices)
            self.indices.append(Index(len(self.indices), index.extent))
            inner[index] = affine(self.indices[-1])
        body = self._translate(reduction.body, inner)
        is_product = body.op == "Dot" and not body.over
        return make("Dot", over, *body.operands) if is_product else make("Sum", over, body)


# Folding a scale into a smaller result doesn't repay loading egglog.
_MIN_FOLDED = 1 << 10


def _is_weighted(term: Term) -> bool:
    return (
        term.op == "Dot"
        and term.over != 0
        and any(operand.is_fixed and operand.free for operand in term.operands)
    )


def _is_scaled(term: Term) -> bool:
    operands = term.operands if term.op == "Dot" else term.operands[1:] if term.op == "Div" else ()
    return not term.over and any(operand.is_fixed for operand in operands)


def _is_scaled_inside(term: Term) -> bool:
    """Whether it would be a matrix product, but for a fixed scale on each of its terms."""
    scaled = term.operands[0] if term.op == "Sum" else term
    if not term.over or scaled.op != ("Div" if term.op == "Sum" else "Dot"):
        return False
    return any(
        scale.is_fixed
        and not scale.free & term.over
        and product.op == "Dot"
        and not product.over
        and all(factor.free != product.free for factor in product.operands)
        for product, scale in (scaled.operands, scaled.operands[::-1])
    )


def may_fold(root: Term, costs: Costs) -> bool:
    for term in parts(root):
        if _is_scaled_inside(term) and costs.total(term) >= 4 * LAUNCH:
            return True
        for inner in term.operands:
            biased = inner.operands[0] if inner.op == "Add" else inner
            is_after = _is_weighted(biased) and (_is_scaled(term) or term.op == inner.op == "Add")
            is_before = _is_weighted(term) and _is_scaled(inner)
            if (is_after or is_before) and costs.size(inner.free) >= _MIN_FOLDED:
                return True
    return False


def may_regroup(root: Term, costs: Costs, fast_math: bool) -> bool:
    """Whether some sum has a factor that lacks one of its indices, and that would pay to take out."""
    sums = (term for term in parts(root) if term.op in ("Dot", "Sum") and term.over)
    return any(
        costs.total(term) >= 4 * LAUNCH and _may_take_apart(term, inner, other, costs, fast_math)
        for term in sums
        for inner, other in zip(term.operands, term.operands[::-1])
    )


def _may_take_apart(term: Term, inner: Term, other: Term, costs: Costs, fast_math: bool) -> bool:
    """Whether the operand `inner` of a sum, or one of its own factors, may be worth moving out."""
    points = term.free | term.over
    if term.op == "Dot" and term.over & ~inner.free and (other.op == "Dot" or points != other.free):
        return True
    if inner.op not in ("Dot", "Div") or (inner.over and not fast_math):
        return False
    before = costs.size(points) + costs.size(inner.free | inner.over)
    for a, b in (inner.operands, inner.operands[::-1]):
        if apart := term.over & ~a.free:
            moved = b.free | apart | (other.free if term.op == "Dot" else 0)
            is_ahead = b.is_fixed and other.is_fixed
            after = costs.size(moved) * (not is_ahead) + costs.size(a.free | moved & ~apart)
            if after < 0.9 * before:
                return True
    return False
