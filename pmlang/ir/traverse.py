"""Walking and rewriting expressions. Shared parts are visited once, in a fixed order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from pmlang.ir import build
from pmlang.ir.affine import Affine, affine, linear
from pmlang.ir.expr import (
    Apply,
    Atom,
    Checked,
    Clamped,
    Const,
    Counter,
    Expr,
    Index,
    Load,
    Quotient,
    Reduce,
    Remainder,
    SizeTerm,
    Symbol,
    Tensor,
)
from pmlang.ir.sizes import is_at_most


def postorder(*roots: Expr) -> Sequence[Expr]:
    """Every distinct part, each after its operands."""
    if len(roots) != 1:
        return tuple(dict.fromkeys(part for root in roots for part in postorder(root)))
    (root,) = roots
    if root.below is None:
        found: dict[Expr, None] = {}
        for operand in root.operands:
            _collect(operand, found)
        root.below = tuple(found)
    return (*root.below, root)


def _collect(expr: Expr, found: dict[Expr, None]) -> None:
    if expr.below is None:
        for operand in expr.operands:
            if operand not in found:
                _collect(operand, found)
    elif expr.below:
        found.update(dict.fromkeys(expr.below))
    found[expr] = None


def loads(*roots: Expr) -> list[Load]:
    return [expr for expr in postorder(*roots) if isinstance(expr, Load)]


def has_loads(expr: Expr) -> bool:
    return any(isinstance(part, Load) for part in postorder(expr))


def in_order(indices: frozenset[Index]) -> list[Index]:
    return sorted(indices, key=lambda index: index.order)


def own_indices(*roots: Expr) -> list[Index]:
    """The free indices that aren't counters, in order."""
    used = in_order(frozenset().union(*(root.indices for root in roots)))
    return [index for index in used if not isinstance(index, Counter)]


def varying_terms(position: Affine) -> Affine:
    """Without what is the same at every point of a statement, such as a counter or a pivot's row."""
    return linear(term for term in position.terms if own_indices(term[0]))


def to_affine(expr: Expr) -> Affine:
    """An expression that is known to be index arithmetic."""
    result = affine(expr) if isinstance(expr, Atom) else build.as_affine(expr)
    assert result is not None, f"{expr} is not affine"
    return result


def with_operands(expr: Expr, operands: Sequence[Expr]) -> Expr:
    """The same operation on other operands, simplified. An atom may come back as an Affine."""
    return _with_operands(expr, *operands)


@lru_cache(1 << 14)  # layers repeat their index arithmetic
def _with_operands(expr: Expr, *operands: Expr) -> Expr:
    match expr:
        case Apply("where"):
            return build.where(*operands)
        case Apply("cast", _, dtype):
            return build.cast(operands[0], dtype)
        case Apply(op):
            return build.apply(op, *operands)
        case Load(tensor):
            return Load(tensor, tuple(map(to_affine, operands)))
        case Affine(terms, offset):
            parts = [to_affine(operand) * by for operand, (_, by) in zip(operands, terms)]
            offset += sum(part.offset for part in parts)
            return linear([term for part in parts for term in part.terms], offset)
        case Quotient(_, divisor):
            return to_affine(operands[0]) // divisor
        case Remainder(_, divisor):
            return to_affine(operands[0]) % divisor
        case Clamped(_, limit):
            position = to_affine(operands[0])
            return position if is_at_most(position.high, limit) else affine(Clamped(position, limit))
        case Checked(_, extent, site):
            return build.subscript(operands[0], extent, site)
        case Symbol(_, extent) if isinstance(operands[0], Load):
            return Symbol(operands[0], extent)
        case Reduce(op, over):
            return build.reduce(op, over, operands[0])
    return expr


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Apply a rule once to each part, operands first. The rule returns None to decline."""
    done: dict[Expr, Expr] = {}
    for expr in postorder(root):
        operands = tuple(map(done.__getitem__, expr.operands))
        rebuilt = expr if operands == expr.operands else with_operands(expr, operands)
        # It may simplify to an operand, which has had the rule.
        replaced = None if rebuilt in operands else rule(rebuilt)
        done[expr] = rebuilt if replaced is None else replaced
    return done[root]


def closed(root: Expr, value_of: Callable[[int], int]) -> Expr:
    """With a number in place of each open size."""

    def index(old: Index) -> Index:
        return type(old)(getattr(old, old.__match_args__[0]), value_of(old.extent))

    def close(expr: Expr, operands: Sequence[Expr]) -> Expr:
        match expr:
            case Index():
                return index(expr)
            case SizeTerm(size):
                return affine(value_of(size))
            case Affine(terms, offset):
                return sum(
                    [to_affine(part) * value_of(by) for part, (_, by) in zip(operands, terms)], affine(offset)
                )
            case Load(tensor):
                shape = tuple(map(value_of, tensor.shape))
                return Load(Tensor(tensor.name, shape, tensor.dtype), tuple(map(to_affine, operands)))
            case Quotient(_, divisor) | Remainder(_, divisor):
                dividend, divisor = to_affine(operands[0]), max(value_of(divisor), 1)
                return dividend // divisor if isinstance(expr, Quotient) else dividend % divisor
            case Checked(_, extent, site):
                return build.subscript(operands[0], value_of(extent), site)
            case Symbol(load, extent):
                return Symbol(load, value_of(extent))
            case Reduce(op, over):
                return Reduce(op, tuple(map(index, over)), build.as_value(operands[0]))
        return with_operands(expr, operands)

    done: dict[Expr, Expr] = {}
    for expr in postorder(root):
        done[expr] = close(expr, [done[operand] for operand in expr.operands]) if expr.scope else expr
    return done[root]


def substitute(root: Expr, values: Mapping[Index, Affine]) -> Expr:
    """Replace free indices, all at once. The values must not use an index that a Reduce in `root` binds."""
    return substitution(values)(root) if root.indices else root


def substitution(values: Mapping[Index, Affine]) -> Callable[[Expr], Expr]:
    """`substitute` as a function, which remembers the parts that it has met."""
    done: dict[Expr, Expr] = {index: value for index, value in values.items() if value is not affine(index)}
    indices = frozenset(done)

    def visit(expr: Expr) -> Expr:
        if indices.isdisjoint(expr.indices):
            return expr
        if (found := done.get(expr)) is None:
            found = done[expr] = rebuilt(expr)
        return found

    def rebuilt(expr: Expr) -> Expr:
        if isinstance(expr, Reduce) and not indices.isdisjoint(expr.over):
            free = {index: value for index, value in values.items() if index not in expr.over}
            return with_operands(expr, [substitute(expr.body, free)])
        if (
            isinstance(expr, Apply)
            and expr.op == "where"
            and isinstance(test := visit(expr.operands[0]), Const)
        ):
            return build.as_value(visit(expr.operands[1 if test.value else 2]))
        return with_operands(expr, [visit(operand) for operand in expr.operands])

    return visit


def replace_parts(root: Expr, values: Mapping[Expr, Expr], again: bool = False) -> Expr:
    """Replace parts of an expression, outermost first, and with `again` within the replacements too."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            if expr in values:
                done[expr] = visit(values[expr]) if again else values[expr]
            else:
                operands = tuple(map(visit, expr.operands))
                done[expr] = expr if operands == expr.operands else with_operands(expr, operands)
        return done[expr]

    return visit(root)
