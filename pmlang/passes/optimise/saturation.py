"""Equality saturation in egglog, and extraction with costs that know the extents."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from egglog import bindings

from pmlang.passes.optimise import rules
from pmlang.passes.optimise.terms import Costs, Term, make


class Choice(NamedTuple):
    cost: float
    term: Term
    rules: frozenset[str] = frozenset()


class _Node(NamedTuple):
    op: str
    over: int
    operands: tuple[int, ...]  # their classes


def _text(term: Term) -> str:
    if term.op == "Leaf":
        return f"(Leaf {term.over} {term.free} {int(term.is_fixed)})"
    return f"({term.op} {term.over} {' '.join(map(_text, term.operands))})"


class Saturated:
    """Some terms, with all that the chosen rules make of them in a bounded number of rounds."""

    def __init__(self, terms: Sequence[Term], regroup: bool, fold: bool) -> None:
        rounds = [f"(repeat {rules.SUM_ROUNDS} (saturate facts) sums)"] * regroup
        rounds += [f"(repeat {rules.FOLD_ROUNDS} (saturate facts) folds)"] * fold
        graph = bindings.EGraph()
        schedule = f"(run-schedule {' '.join(rounds)} (saturate facts))"
        graph.run_program(*graph.parse_program("\n".join([rules.PROGRAM, *map(_text, terms), schedule])))
        self._read(graph)

    def _read(self, graph: bindings.EGraph) -> None:
        tables, integer = graph.freeze().functions, graph.value_to_i64
        numbers: dict[Hashable, int] = {}

        def number(value: Hashable) -> int:
            return numbers.setdefault(value, len(numbers))

        self._leaves: dict[int, Term] = {}
        for row in tables["Leaf"].rows:
            position, free, is_fixed = map(integer, row.inputs)
            self._leaves[number(row.output)] = Term("Leaf", position, (), free, bool(is_fixed))
        self._nodes: dict[int, list[_Node]] = {}
        self._classes: dict[_Node | Term, int] = {leaf: each for each, leaf in self._leaves.items()}
        for op in rules.ARITIES:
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
        node = _Node(term.op, term.over, tuple(self._find(each, nodes) for each in term.operands))
        nodes.add(node)
        return self._classes[node]

    def cheapest(self, term: Term, costs: Costs) -> Choice:
        written: set[_Node] = set()
        root = self._find(term, written)
        best = {each: Choice(0, leaf) for each, leaf in self._leaves.items()}
        # No rule makes a term part of itself, so one pass with operands first is enough.
        stack, entered = [root], set()
        while stack:
            current = stack[-1]
            if current in best:
                stack.pop()
            elif current not in entered:
                entered.add(current)
                stack += [k for node in self._nodes[current] for k in node.operands if k not in best]
            else:
                best[current] = self._choose(current, best, written, costs)
        chosen: set[_Node] = set()
        self._find(best[root].term, chosen)
        fired = [self._fired.get(self._classes[node], ()) for node in written ^ chosen]
        return best[root]._replace(rules=frozenset().union(*fired))

    def _choose(self, current: int, best: dict[int, Choice], written: set[_Node], costs: Costs) -> Choice:
        options = []
        for node in self._nodes[current]:
            if node.op == "Dot" and node.operands[0] > node.operands[1] and node not in written:
                continue  # the class also has it with the operands swapped
            operands = [best[each] for each in node.operands]
            if node.op == "Dot" and node not in written:  # an order that doesn't depend on the numbering
                operands.sort(key=lambda each: (each.term.is_fixed, each.term))
            term = make(node.op, node.over, *(each.term for each in operands))
            paid = operands[:1] if node.op == "Restore" else operands  # its Level pays for the other
            cost = costs.own(term) + sum(each.cost for each in paid)
            options.append((cost, node not in written, term))
        cost, _, term = min(options)
        return Choice(cost, term)
