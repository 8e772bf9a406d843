"""The rewrite rules in egglog's language, and a quick test of whether any could pay.

Rules that regroup data bring the moved operand to magnitude 1 and undo that last, so that each partial
result has the magnitude of one that the formula as written computes.
"""

from __future__ import annotations

from collections.abc import Iterator

from pmlang.passes.optimise.terms import LAUNCH, Costs, Term, parts

ARITIES = {"Dot": 2, "Add": 2, "Div": 2, "Restore": 2, "Sum": 1, "Shrink": 1, "Grow": 1, "Level": 1}
FOLDING_RULES = frozenset(["fold scale", "merge biases"])

# Folding a scale into a smaller result doesn't repay loading egglog.
_MIN_FOLDED = 1 << 10


def _analysis(op: str, arity: int) -> str:
    last = "b" if arity == 2 else "a"
    term = f"({op} J a b)" if arity == 2 else f"({op} J a)"
    free = "(| p q)" if op in ("Shrink", "Level") else "(& (| p q) (not-i64 J))"
    return f"""
    (rule ((= e {term}) (= p (free a)) (= q (free {last}))) ((set (free e) {free})) :ruleset facts)
    (rule ((= e {term}) (fixed a) (fixed {last})) ((fixed e)) :ruleset facts)"""


def _rule(name: str, ruleset: str, pattern: str, result: str) -> str:
    return f'(rule ({pattern}) ((union e {result}) (fired "{name}" e)) :ruleset {ruleset})'


def _folds(scale: str) -> Iterator[str]:
    """Rules that move `scale`, a product with g or a division by it, into the weights."""
    weighted = "(!= J 0) (weight w) (fixed g)"
    folded = f"(Dot J x ({scale} w g))"
    yield _rule("fold scale", "folds", f"(= e ({scale} (Dot J x w) g)) {weighted}", folded)
    yield _rule("fold scale", "folds", f"(= e (Dot J ({scale} x g) w)) {weighted}", folded)
    # Distributing is safe only over a sum, which has already been rounded at the addend's magnitude.
    pattern = f"(= e ({scale} (Add 0 (Dot J x w) s) g)) {weighted}"
    yield _rule("fold scale", "folds", pattern, f"(Add 0 {folded} ({scale} s g))")


_APART = "(= p (free a)) (= inner (& J (not-i64 p))) (!= inner 0) (= outer (& J p))"
_RULES = [
    *_folds("Dot 0"),
    *_folds("Div 0"),
    _rule(
        "merge biases",
        "folds",
        "(= e (Add 0 (Add 0 d s) t)) (= d (Dot J x w)) (!= J 0) (weight w)",
        "(Add 0 d (Add 0 s t))",
    ),
    _rule(
        "reorder chain",
        "sums",
        f"(= e (Dot J (Dot K a b) c)) {_APART}",
        "(Restore J (Dot (| K outer) a (Dot inner b (Level J c))) c)",
    ),
    _rule(
        "hoist factor",
        "sums",
        f"(= e (Dot J a b)) {_APART}",
        "(Grow inner (Dot outer a (Sum inner (Shrink inner b))))",
    ),
    _rule(
        "hoist factor",
        "sums",
        f"(= e (Sum J (Dot K a b))) {_APART}",
        "(Grow inner (Dot (| K outer) a (Sum inner (Shrink inner b))))",
    ),
    _rule(
        "hoist factor",
        "sums",
        "(= e (Sum J (Div 0 b a))) (= p (free a)) (= 0 (& J p))",
        "(Grow J (Div 0 (Sum J (Shrink J b)) a))",
    ),
]

PROGRAM = f"""
(datatype Term (Leaf i64 i64 i64) {" ".join(f"({op} i64{' Term' * n})" for op, n in ARITIES.items())})
(function free (Term) i64 :merge (| old new))
(relation fixed (Term))
(relation weight (Term))
(relation fired (String Term))
(ruleset facts) (ruleset folds) (ruleset sums)
(rule ((= e (Leaf number p f))) ((set (free e) p)) :ruleset facts)
(rule ((= e (Leaf number p 1))) ((fixed e)) :ruleset facts)
(rule ((fixed e) (= p (free e)) (!= p 0)) ((weight e)) :ruleset facts)
{"".join(_analysis(op, arity) for op, arity in ARITIES.items())}
(rewrite (Dot J a b) (Dot J b a) :ruleset facts)
(rewrite (Sum J (Shrink J (Dot 0 a b))) (Dot J a (Shrink J b)) :ruleset facts)
{"".join(_RULES)}
"""

SUM_ROUNDS, FOLD_ROUNDS = 4, 6


def _is_weighted(term: Term) -> bool:
    return term.op == "Dot" and term.over != 0 and any(each.is_fixed and each.free for each in term.operands)


def _is_scaled(term: Term) -> bool:
    operands = term.operands if term.op == "Dot" else term.operands[1:] if term.op == "Div" else ()
    return not term.over and any(each.is_fixed for each in operands)


def may_fold(root: Term, costs: Costs) -> bool:
    for term in parts(root):
        for inner in term.operands:
            biased = inner.operands[0] if inner.op == "Add" else inner
            is_after = _is_weighted(biased) and (_is_scaled(term) or term.op == inner.op == "Add")
            if (is_after or (_is_weighted(term) and _is_scaled(inner))) and costs.size(
                inner.free
            ) >= _MIN_FOLDED:
                return True
    return False


def may_regroup(root: Term, costs: Costs) -> bool:
    """Whether some sum has a factor that lacks one of its indices, and that would pay to take out."""
    for term in parts(root):
        if term.op not in ("Dot", "Sum") or not term.over or costs.total(term) < 4 * LAUNCH:
            continue
        points = term.free | term.over
        for inner, other in zip(term.operands, term.operands[::-1]):
            if term.op == "Dot" and term.over & ~inner.free and (other.op == "Dot" or points != other.free):
                return True
            if inner.op not in ("Dot", "Div"):
                continue
            before = costs.size(points) + costs.size(inner.free | inner.over)
            for a, b in (inner.operands, inner.operands[::-1]):
                if apart := term.over & ~a.free:
                    moved = b.free | apart | (other.free if term.op == "Dot" else 0)
                    is_ahead = b.is_fixed and other.is_fixed
                    after = costs.size(moved) * (not is_ahead) + costs.size(a.free | moved & ~apart)
                    if after < 0.9 * before:
                        return True
    return False
