"""Kernel: what one dispatch computes, as stores at each point of a box of indices.

It reuses the Program's expressions, with these differences:

- Tensors are flat, so a Load has one subscript, whose coefficients are strides.
- A Reduce may stand anywhere, and nest. It may be evaluated as soon as its free indices have values, even
  outside a `where` that holds it. One that is inside another, but doesn't depend on the outer one's
  indices, may bind those same indices again: change bound indices only with `Kernel.reindexed`.
- As in a Program, a Load under a `where` or a store's guard may be out of range where it isn't chosen.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations

from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Label,
    Load,
    Reduce,
    Statement,
    Tensor,
    Write,
    affine,
    ravel,
)
from pmlang.ir.affine import points
from pmlang.ir.build import TRUE, as_value
from pmlang.ir.dtypes import DType, holds
from pmlang.ir.guards import facts
from pmlang.ir.printer import format_statement
from pmlang.ir.sizes import SizeScope, hint, is_open, scope_of
from pmlang.ir.traverse import closed, has_loads, loads, postorder, replace_parts, rewrite, with_operands

# A reduction of at most this many terms is written out, and counts as elementwise work.
SMALL_REDUCTION = 16
_SHORTEST_PRODUCT = 12  # terms, from which a product of matrices is too dear to compute wherever it is read

Aliases = tuple[
    tuple[Tensor, Tensor], ...
]  # a tensor that is read, and the written one whose buffer it shares


@dataclass(frozen=True)
class Store:
    """target = value where `guard` holds; with `combine`, the value is folded into what is there.

    With a `base`, the target's buffer starts as that tensor's, and other elements are left alone.
    Only if it `collides` may two points reach one element, and then it has a `combine`.
    """

    target: Load
    value: Expr
    guard: Expr = TRUE
    combine: str | None = None
    collides: bool = False
    base: Tensor | None = None

    @property
    def position(self) -> Affine:
        return self.target.subscripts[0]

    def map(self, change: Callable[[Expr], Expr]) -> Store:
        target = change(self.target)
        assert isinstance(target, Load)
        return replace(self, target=target, value=as_value(change(self.value)), guard=change(self.guard))


@dataclass(frozen=True)
class Kernel:
    """The points of `axes` are independent, and no kernel loads a tensor that it stores."""

    axes: tuple[Index, ...]
    stores: tuple[Store, ...]
    label: Label = field(default=Label(), compare=False)
    # These are given to a Stage's kernel just before rendering, and no rewrite keeps them.
    aliases: Aliases = field(default=(), compare=False, kw_only=True)

    @cached_property
    def expressions(self) -> tuple[Expr, ...]:
        """What is evaluated at each point."""
        return tuple(
            part for store in self.stores for part in (store.value, store.guard, *store.target.subscripts)
        )

    @cached_property
    def parts(self) -> list[Expr]:
        return list(postorder(*self.expressions))

    @cached_property
    def loads(self) -> list[Load]:
        return [part for part in self.parts if isinstance(part, Load)]

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(load.tensor for load in self.loads))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(store.target.tensor for store in self.stores))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Its arguments, in order."""
        return self.reads + self.writes

    @cached_property
    def scope(self) -> SizeScope | None:
        """That of its open sizes, if it has any."""
        own = scope_of(*[axis.extent for axis in self.axes], *[tensor.size for tensor in self.writes])
        return own or next((root.scope for root in self.expressions if root.scope), None)

    @cached_property
    def typical(self) -> Kernel:
        """A stand-in without open sizes, by which to choose a schedule."""
        if not self.scope:
            return self
        axes = tuple(Index(axis.number, _typical_size(axis.extent)) for axis in self.axes)
        return replace(self.map(typical), axes=axes)

    @property
    def checks(self) -> list[Checked]:
        return [part for part in self.parts if isinstance(part, Checked)]

    @cached_property
    def all_reductions(self) -> list[Reduce]:
        """The short and the nested ones too."""
        return [part for part in self.parts if isinstance(part, Reduce)]

    @cached_property
    def reductions(self) -> list[Reduce]:
        """The long reductions that depend on nothing but the axes, each after those that it needs."""
        return [
            reduction
            for reduction in outer_reductions(self.expressions, self.axes)
            if not is_small(reduction)
        ]

    @property
    def operations(self) -> int:
        """The arithmetic that it takes, if nothing is computed twice."""

        def visits(expr: Expr) -> int:  # a schedule's loops have no numbers, and only say where a block lies
            return points(index for index in expr.indices if index.number >= 0)

        folded = sum(visits(reduction) * points(reduction.over) for reduction in self.all_reductions)
        return folded + sum(visits(part) for part in self.parts if is_arithmetic(part))

    def __str__(self) -> str:
        lines = []
        for store in self.stores:
            out = store.target.tensor
            write = Write(store.target.subscripts, store.base or out, store.combine, store.guard)
            lines.append(
                format_statement(Statement(out, self.axes, store.value, write)).replace(
                    f"  else {out.name}", ""
                )
            )
        return "\n".join(lines)

    def map(self, change: Callable[[Expr], Expr]) -> Kernel:
        return Kernel(self.axes, tuple(store.map(change) for store in self.stores), self.label)

    def replaced(self, values: Mapping[Expr, Expr]) -> Kernel:
        """With some expressions replaced, outermost first."""
        return self.map(partial(replace_parts, values=values))

    def reindexed(self, values: Mapping[Index, Affine], loops: Mapping[Index, Sequence[Index]]) -> Kernel:
        """With indices replaced by `values`, and in the axes and each reduction's box by `loops`."""

        def renamed(indices: Iterable[Index]) -> tuple[Index, ...]:
            return tuple(new for index in indices for new in loops.get(index, [index]))

        done: dict[Expr, Expr] = {}
        for expr in postorder(*self.expressions, *(store.target for store in self.stores)):
            operands = tuple(done[operand] for operand in expr.operands)
            if isinstance(expr, Index):
                done[expr] = values.get(expr, expr)
            elif isinstance(expr, Reduce):
                done[expr] = Reduce(expr.op, renamed(expr.over), as_value(operands[0]))
            else:
                done[expr] = expr if operands == expr.operands else with_operands(expr, operands)
        return Kernel(
            renamed(self.axes), tuple(store.map(done.__getitem__) for store in self.stores), self.label
        )

    def renamed(self, tensors: Mapping[Tensor, Tensor]) -> Kernel:
        def rename(expr: Expr) -> Expr | None:
            return Load(tensors[expr.tensor], expr.subscripts) if isinstance(expr, Load) else None

        stores = [store.map(partial(rewrite, rule=rename)) for store in self.stores]
        # A base has the buffer of its target, so the code needn't tell them apart.
        stores = [replace(store, base=store.base and store.target.tensor) for store in stores]
        return Kernel(self.axes, tuple(stores), self.label)

    def neutral_names(self) -> dict[Tensor, Tensor]:
        """The renaming that makes kernels equal if they differ only in the names of their tensors."""
        return {
            tensor: Tensor(f"t{place}", tensor.shape, tensor.dtype)
            for place, tensor in enumerate(self.tensors)
        }

    def unused_number(self) -> int:
        """An index number above all of its own."""
        bound = [index for reduction in self.all_reductions for index in reduction.over]
        return 1 + max((index.number for index in (*self.axes, *bound)), default=-1)


def _typical_size(size: int) -> int:
    """No open extent is written out."""
    return max(hint(size), SMALL_REDUCTION + 1) if is_open(size) and hint(size) >= 0 else hint(size)


def typical(expr: Expr) -> Expr:
    return closed(expr, _typical_size)


def position_in(indices: Sequence[Index]) -> Affine:
    """The row-major position of a point in a box."""
    return ravel([affine(index) for index in indices], [index.extent for index in indices])


def table_over(axes: Sequence[Index], name: str, dtype: DType) -> Load:
    """A point's element in a new tensor that has one for each point of `axes`."""
    return Load(Tensor(name, (points(axes),), dtype), (position_in(axes),))


def is_small(reduction: Reduce) -> bool:
    if is_open(terms := points(reduction.over)) or terms > SMALL_REDUCTION:
        return False
    return terms < _SHORTEST_PRODUCT or len(reduction.over) > 1 or not _is_matrix_product(reduction)


def _is_matrix_product(reduction: Reduce) -> bool:
    """Whether each of two operands has many rows that the other lacks."""
    spans = [load.indices for load in loads(reduction.body) if reduction.over[0] in load.indices]
    return any(
        min(hint(points(a - b)), hint(points(b - a))) >= SMALL_REDUCTION for a, b in combinations(spans, 2)
    )


def is_arithmetic(expr: Expr) -> bool:
    """Whether it is an operation on data, as opposed to a choice, a conversion or a test of indices."""
    if not isinstance(expr, Apply) or expr.op in ("where", "cast"):
        return False
    return has_loads(expr)


def padding_test(expr: Expr) -> Expr | None:
    """c, if it is where(c, x[...], 0)."""
    match expr:
        case Apply("where", (condition, Load(), Const(0) as zero)) if math.copysign(1, zero.value) > 0:
            return condition
    return None


def range_margins(kernel: Kernel) -> list[Affine]:
    """What the guards of its stores and of its reductions' terms say of the ranges of long indices."""
    guards = [store.guard for store in kernel.stores]
    for reduction in kernel.all_reductions:
        match reduction.body:
            case Apply("where", (guard, _, Const())):
                guards.append(guard)
    margins = facts([(guard, True) for guard in guards])
    # A margin that barely goes below 0 is padding, which only trims the edges.
    return [margin for margin in margins if hint(margin.low) < -SMALL_REDUCTION and margin.indices]


def ragged_indices(kernel: Kernel) -> set[Index]:
    """Those whose bounds are read from arrays, and those by which the bounds are read."""
    read = [
        own for own in range_margins(kernel) if any(atom.can_fail and atom.indices for atom, _ in own.terms)
    ]
    return {index for margin in read for index in margin.indices}


def outer_reductions(roots: Iterable[Expr], known: Iterable[Index]) -> list[Reduce]:
    """The reductions that can be evaluated when `known` have values, each after those that it needs."""
    found: dict[Reduce, None] = {}
    seen: set[tuple[Expr, frozenset[Index]]] = set()

    def visit(expr: Expr, free: frozenset[Index]) -> None:
        if expr.operands and (expr, free) not in seen:
            seen.add((expr, free))
            for operand in expr.operands:
                visit(operand, free.difference(expr.over) if isinstance(expr, Reduce) else free)
            if isinstance(expr, Reduce) and expr.indices <= free:
                found[expr] = None

    for root in roots:
        visit(root, frozenset(known))
    return list(found)


def flat(tensor: Tensor) -> Tensor:
    return Tensor(tensor.name, (tensor.size,), tensor.dtype)


def flat_position(load: Load) -> Affine:
    if load.tensor.size == 0:  # a stride of 0 would drop the checks
        return sum(load.subscripts, affine(0))
    return ravel(load.subscripts, load.tensor.shape)


def flat_load(expr: Expr) -> Expr | None:
    """A Load of the flat tensor; a rule for `rewrite`."""
    return Load(flat(expr.tensor), (flat_position(expr),)) if isinstance(expr, Load) else None


def unclamped(expr: Expr) -> Affine | None:
    """The index arithmetic that it is, wherever its clamps to constants have no effect."""
    match expr:
        case Affine(terms, offset) if expr.can_fail:
            parts = [(unclamped(atom) or affine(atom)) * by for atom, by in terms]
            return sum(parts, affine(offset))
        case Affine():
            return expr
        case Checked(Apply("min" | "max") as value):
            return unclamped(value)
        case Apply("min" | "max", (value, Const()) | (Const(), value)):
            return unclamped(value)
    return None


def as_positions(expr: Expr) -> Affine | None:
    """The linear index arithmetic that it is, perhaps in a narrower type that holds it."""
    source = expr.operands[0] if isinstance(expr, Apply) and expr.op == "cast" else expr
    if not isinstance(source, Affine) or not source.is_linear or expr.dtype.kind not in "iu":
        return None
    return source if holds(expr.dtype, source.low, source.high) else None


def stride(load: Load, index: Index) -> int | None:
    """How far a flat load moves when an index grows by 1, or None if that varies."""
    (position,) = load.subscripts
    if any(index in atom.indices for atom, _ in position.terms if atom is not index):
        return None
    return position.coefficient(index)
