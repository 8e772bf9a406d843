"""The rewrite rules, their equality saturation in egglog, and extraction with costs that know the extents.

The `folds` move only weights and constants, whose values can be tested ahead. The `factors` regroup the terms
of one sum, which needs a test of the data at each call. The `chains` regroup a sum of sums. That changes what
cancels, so they need `fast_math`.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from pmlang.passes.optimise.regions import Costs, Term, make


def _engine() -> Any:
    """egglog's compiled module alone. Its Python interface takes a quarter of a second to import."""
    package: Any = importlib.util.find_spec("egglog")
    spec: Any = PathFinder.find_spec("egglog.bindings", package.submodule_search_locations)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules.pop(spec.name, None)  # or a later import of the package would lack it as an attribute
    return module


bindings = sys.modules.get("egglog.bindings") or _engine()

ARITIES = {"Dot": 2, "Add": 2, "Div": 2, "Sum": 1}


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


class Choice(NamedTuple):
    cost: float
    term: Term
    rules: frozenset[str]


class _Node(NamedTuple):
    op: str
    over: int
    operands: tuple[int, ...]  # their classes


class _Option(NamedTuple):
    node: _Node
    example: Term


class _Candidates(NamedTuple):
    """The forms of one term, whatever the extents."""

    root: int
    written: set[_Node]
    options: dict[int, list[_Option]]  # by class, operands first


def _text(term: Term) -> str:
    if term.op == "Leaf":
        return f"(Leaf {term.over} {term.free} {int(term.is_fixed)})"
    return f"({term.op} {term.over} {' '.join(map(_text, term.operands))})"


class Saturated:
    """Some terms, with all that the chosen rules make of them in a bounded number of rounds."""

    def __init__(self, terms: Sequence[Term], regroup: bool, fast_math: bool) -> None:
        rounds = [f"(repeat {SUM_ROUNDS} (saturate facts) factors{' chains' * fast_math})"] * regroup
        rounds += [f"(repeat {FOLD_ROUNDS} (saturate facts) folds)"]
        graph = bindings.EGraph()
        schedule = f"(run-schedule {' '.join(rounds)} (saturate facts))"
        graph.run_program(*graph.parse_program("\n".join([PROGRAM, *map(_text, terms), schedule])))
        self._read(graph)
        self._known: dict[Term, _Candidates] = {}

    def _read(self, graph: Any) -> None:
        tables, integer = graph.freeze().functions, graph.value_to_i64
        numbers: dict[Hashable, int] = {}

        def number(value: Hashable) -> int:
            return numbers.setdefault(value, len(numbers))

        self._leaves: dict[int, Term] = {}
        for row in tables["Leaf"].rows:
            position, free, is_fixed = map(integer, row.inputs)
            self._leaves[number(row.output)] = Term("Leaf", position, (), free, bool(is_fixed))
        self._nodes: dict[int, list[_Node]] = {}
        self._classes: dict[_Node | Term, int] = {leaf: expr for expr, leaf in self._leaves.items()}
        for op in ARITIES:
            for row in tables[op].rows:
                over, *operands = row.inputs
                node = _Node(op, integer(over), tuple(map(number, operands)))
                self._classes[node] = number(row.output)
                self._nodes.setdefault(self._classes[node], []).append(node)
        self._fired: dict[int, set[str]] = {}
        for row in tables["fired"].rows:
            name, changed = row.inputs
            self._fired.setdefault(number(changed), set()).add(graph.value_to_string(name))
        self.classes, self.nodes = len(numbers), len(self._classes)

    def _find(self, term: Term, nodes: set[_Node]) -> int:
        """The class of a term. Its nodes are added to `nodes`."""
        if term.op == "Leaf":
            return self._classes[term]
        node = _Node(term.op, term.over, tuple(self._find(operand, nodes) for operand in term.operands))
        nodes.add(node)
        return self._classes[node]

    def _candidates(self, term: Term) -> _Candidates:
        written: set[_Node] = set()
        root = self._find(term, written)
        options: dict[int, list[_Option]] = {}
        examples = dict(self._leaves)  # the members of a class agree in all that a cost depends on

        def visit(current: int) -> Term:  # no rule makes a term part of itself
            if current not in examples:
                nodes = [node for node in self._nodes[current] if node in written or not _is_mirrored(node)]
                terms = [make(node.op, node.over, *map(visit, node.operands)) for node in nodes]
                options[current], examples[current] = list(map(_Option, nodes, terms)), terms[0]
            return examples[current]

        visit(root)
        return _Candidates(root, written, options)

    def cheapest(self, term: Term, costs: Costs) -> Choice:
        if term not in self._known:
            self._known[term] = self._candidates(term)
        root, written, options = self._known[term]
        least: dict[int, float] = dict.fromkeys(self._leaves, 0)
        prices: dict[int, list[float]] = {}
        for current, listed in options.items():
            prices[current] = [
                costs.of_operation(example) + sum(least[operand] for operand in node.operands)
                for node, example in listed
            ]
            least[current] = min(prices[current])

        @cache
        def best(current: int) -> Term:
            if current in self._leaves:
                return self._leaves[current]
            tied = [o.node for o, price in zip(options[current], prices[current]) if price == least[current]]
            tied = [node for node in tied if node in written] or tied
            return min(_term(node, map(best, node.operands), written) for node in tied)

        chosen: set[_Node] = set()
        self._find(best(root), chosen)
        fired = [self._fired.get(self._classes[node], ()) for node in written ^ chosen]
        return Choice(least[root], best(root), frozenset().union(*fired))


def _is_mirrored(node: _Node) -> bool:
    """Whether it is the second of a product's two orders, which are both in its class."""
    return node.op == "Dot" and node.operands[0] > node.operands[1]


def _term(node: _Node, operands: Iterable[Term], written: set[_Node]) -> Term:
    if node.op == "Dot" and node not in written:  # an order that doesn't depend on the numbering
        operands = sorted(operands, key=lambda term: (term.is_fixed, term))
    return make(node.op, node.over, *operands)
