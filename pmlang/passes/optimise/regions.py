"""Cutting a Program into regions: trees of sums and products whose inner results nothing else reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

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
from pmlang.passes.optimise.terms import Costs, Term, make
from pmlang.passes.precompute import from_weights

# Saturation grows quickly with a region's size, and masks are 64-bit integers.
_MAX_OPERATIONS = 16
_MAX_REDUCTIONS = 5
_MAX_INDICES = 62

Places = Mapping[Index, Affine]


def regions(program: Program) -> Iterator[Region]:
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
        return all(tensor.tensor in self._fixed for tensor in reads)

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
