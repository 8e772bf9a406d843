"""The rewrite rules in egglog's language.

The `folds` move only weights and constants, whose values can be tested ahead. The `factors` regroup the terms
of one sum, which needs a test of the data at each call. The `chains` regroup a sum of sums. That changes what
cancels, so they need `fast_math`.
"""

from __future__ import annotations

from collections.abc import Iterator

ARITIES = {"Dot": 2, "Add": 2, "Div": 2, "Sum": 1}
FOLDING_RULES = frozenset(["fold scale", "hoist scale", "merge biases"])


def _analysis(op: str, arity: int) -> str:
    last = "b" if arity == 2 else "a"
    term = f"({op} J a b)" if arity == 2 else f"({op} J a)"
    free = "(& (| p q) (not-i64 J))"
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
_STEADY = "(fixed g) (!= J 0) (= 0 (& J (free g)))"


def _regroupings(ruleset: str, within: str) -> Iterator[str]:
    """Rules that take a apart from b in a sum's operand, which is itself summed over the indices `within`."""
    product, kept = f"(Dot {within} a b)", f"(| {within} outer)"
    name = "hoist factor" if within == "0" else "reorder chain"
    yield _rule(name, ruleset, f"(= e (Dot J {product} c)) {_APART}", f"(Dot {kept} a (Dot inner b c))")
    yield _rule("hoist factor", ruleset, f"(= e (Sum J {product})) {_APART}", f"(Dot {kept} a (Sum inner b))")


_RULES = [
    _rule("hoist scale", "folds", f"(= e (Dot J (Dot 0 a b) g)) {_STEADY}", "(Dot 0 (Dot J a b) g)"),
    _rule("hoist scale", "folds", f"(= e (Sum J (Div 0 (Dot 0 a b) g))) {_STEADY}", "(Div 0 (Dot J a b) g)"),
    *_folds("Dot 0"),
    *_folds("Div 0"),
    _rule(
        "merge biases",
        "folds",
        "(= e (Add 0 (Add 0 d s) t)) (= d (Dot J x w)) (!= J 0) (weight w)",
        "(Add 0 d (Add 0 s t))",
    ),
    *_regroupings("factors", "0"),
    *_regroupings("chains", "K"),
    _rule("hoist factor", "factors", f"(= e (Dot J a b)) {_APART}", "(Dot outer a (Sum inner b))"),
    _rule("hoist factor", "factors", "(= e (Sum J (Div 0 b a))) (= 0 (& J (free a)))", "(Div 0 (Sum J b) a)"),
]

PROGRAM = f"""
(datatype Term (Leaf i64 i64 i64) {" ".join(f"({op} i64{' Term' * n})" for op, n in ARITIES.items())})
(function free (Term) i64 :merge (| old new))
(relation fixed (Term))
(relation weight (Term))
(relation fired (String Term))
(ruleset facts) (ruleset folds) (ruleset factors) (ruleset chains)
(rule ((= e (Leaf number p f))) ((set (free e) p)) :ruleset facts)
(rule ((= e (Leaf number p 1))) ((fixed e)) :ruleset facts)
(rule ((fixed e) (= p (free e)) (!= p 0)) ((weight e)) :ruleset facts)
{"".join(_analysis(op, arity) for op, arity in ARITIES.items())}
(rewrite (Dot J a b) (Dot J b a) :ruleset facts)
(rewrite (Sum J (Dot 0 a b)) (Dot J a b) :ruleset facts)
{"".join(_RULES)}
"""

SUM_ROUNDS, FOLD_ROUNDS = 4, 6
