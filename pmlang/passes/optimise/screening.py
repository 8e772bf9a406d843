"""Quick tests of whether any rule could pay for a region, so that egglog is seldom loaded."""

from __future__ import annotations

from pmlang.passes.optimise.terms import LAUNCH, Costs, Term, parts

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
