"""Random programs with loops, exits and dependent bounds.

Each is a tree of tuples, which is both built as a graph and run one element at a time by Python's own loops.
"""

import itertools
import math
import operator
import random
from dataclasses import dataclass

import numpy as np

import pmlang as pm

RANKS = {"a": 1, "b": 2, "s": 0, "y": 1, "x": 1, "m": 2}
WRITTEN = ("a", "b", "s", "y")
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "%": operator.mod, ">": operator.gt}


@dataclass
class RandomLoops:
    graph: pm.Node
    feeds: dict
    expected: dict


def random_loops(seed, data_bounds=True):
    size = 1 + seed % 5
    return _case(seed, size, _Maker(random.Random(seed), size, data_bounds).block((), 0))


def random_nests(seed):
    """Mostly scalar statements with affine subscripts, which a compiler can often reorder."""
    size = 7 + seed % 6
    return _case(seed, size, _NestMaker(random.Random(seed), size).block((), 0))


def random_factorisations(seed):
    """An elimination, a substitution, an orthogonalisation or a stencil, with a few things moved."""
    rng, size, last = random.Random(seed), 9 + seed % 6, ("-", "n", 2)

    def near(name):
        return rng.choice([name] * 14 + [("+", name, 1), ("-", name, 1)])

    def read(array, *names):
        return "read", array, *(near(rng.choice([name] * 20 + ["k"])) for name in names)

    def span(name, usual):
        spans = {">": (("+", "k", 1), last), ">=": ("k", last), "<": (1, ("-", "k", 1)), "": (1, last)}
        return name, *spans[rng.choice([usual] * 12 + list(spans))], 1

    def update(array, spans, at, term):
        target = ("read", array, *at)
        return "=", array, spans, at, (rng.choice(["-", "+", "maximum"]), target, ("*", 0.25, ("sin", term)))

    def dot(usual, first, second):
        return "sum", span("l", usual), ("*", first, second)

    later, (i, j) = rng.choice([">", ">", "<", ""]), "ij"
    column = update("b", [span(i, later)], [i, near("k")], read("b", "k", "k"))
    grid = [span(i, ""), span(j, "")]
    around = [("read", array, ("-", i, 1), near(j)) for array in "bm"] + [("read", "b", ("+", i, 1), j)]
    body = rng.choice(
        [
            [
                column,
                update(
                    "b", [span(i, later), span(j, later)], [i, j], ("*", read("b", i, "k"), read("b", "k", j))
                ),
            ],
            [
                update("b", [span(i, ">")], [i, near("k")], dot("<", read("b", i, "l"), read("b", "k", "l"))),
                column,
            ],
            [update("y", [], [near("k")], dot(rng.choice("<>"), read("m", "k", "l"), read("y", "l")))],
            [
                ("=", "a", [span(i, "")], [i], ("sin", read("b", i, "k"))),
                ("=", "y", [span(j, ">")], [j], dot("", read("a", "l"), read("b", "l", j))),
                (
                    "=",
                    "b",
                    [span(i, ""), span(j, ">")],
                    [i, j],
                    ("sin", ("-", read("b", i, j), ("*", read("a", i), read("y", j)))),
                ),
            ],
            [
                update("b", grid, [i, j], ("-", *rng.sample(around, 2))),
                update("a", grid[:1], [i], read("b", i, i)),
            ],
        ]
    )
    return _case(seed, size, [("loop", ("k", *rng.choice([(1, last, 1)] * 3 + [(last, 1, -1)])), body)])


def _case(seed, size, body):
    rng = np.random.default_rng(seed)
    feeds = {name: rng.uniform(-1, 1, (size,) * rank) for name, rank in RANKS.items() if name != "y"}
    feeds["ids"] = rng.integers(0, size, size)
    with pm.Node(name=f"loops{seed}") as graph:
        n = pm.parameter("n")
        kinds = {"y": pm.output, "x": pm.input, "m": pm.input}
        names = {name: kinds.get(name, pm.state)(name, shape=(n,) * rank) for name, rank in RANKS.items()}
        names["y"].write(0.0)
        _Builder().run(body, names | {"n": n, "ids": pm.input("ids", shape=n)})
    arrays = {name: np.array(value) for name, value in feeds.items()} | {"y": np.zeros(size), "n": size}
    _Interpreter().run(body, arrays)
    return RandomLoops(graph, feeds, {name: arrays[name] for name in WRITTEN})


class _Maker:
    """Every counter and index stays from 0 to n - 1."""

    def __init__(self, rng, size, data_bounds):
        self.rng, self.size, self.data_bounds, self.names = rng, size, data_bounds, itertools.count()
        self.held = []

    def span(self, known, is_limited=True):
        lows, highs = [0, 1], [("-", "n", 1), ("-", "n", 2)]
        for name in known:
            lows += [name, ("+", name, 1), ("maximum", ("-", name, 1), 0)]
            highs += [name, ("-", name, 1), ("minimum", ("+", name, 1), ("-", "n", 1))]
            read = ("read", "ids", name)
            lows += [("maximum", read, 0) if is_limited else read] * self.data_bounds
            highs += [("minimum", read, ("-", "n", 1)) if is_limited else read] * self.data_bounds
        low, high, stride = map(self.rng.choice, (lows, highs, [1, 1, 1, 2, -1, -2]))
        return f"v{next(self.names)}", *((low, high) if stride > 0 else (high, low)), stride

    def subscript(self, known):
        if not known or self.rng.random() < 0.1:
            return self.rng.randrange(self.size)
        name = self.rng.choice(known)
        mirrored, rotated = ("-", ("-", "n", 1), name), ("%", ("+", name, 1), "n")
        return self.rng.choice([name, name, name, mirrored, rotated, ("read", "ids", name)])

    def read(self, known):
        name = self.rng.choice(list(RANKS))
        return "read", name, *(self.subscript(known) for _ in range(RANKS[name]))

    def value(self, known, depth=2):
        kind = self.rng.randrange(8) if depth else 0
        if kind < 2:
            return self.rng.choice(self.held) if self.held and self.rng.random() < 0.3 else self.read(known)
        if kind < 5:
            return self.rng.choice("+-*"), self.value(known, depth - 1), self.value(known, depth - 1)
        if kind == 5 and known:
            name = self.rng.choice(known)
            before = ("read", self.rng.choice("ayx"), ("-", name, 1))
            return "where", (">", name, 0), ("sin", before), ("*", name, 0.25)
        span = self.span(known, is_limited=False)
        term = ("*", ("read", self.rng.choice("ayx"), span[0]), self.value((*known, span[0]), depth - 1))
        fold = self.rng.choice(["sum", "sum", "max"])
        return ("sum", span, term) if fold == "sum" else ("maximum", ("max", span, term), -0.75)

    def write(self, counters):
        name, spans, known = self.rng.choice(WRITTEN), [], counters
        op = self.rng.choice(["=", "=", "+="])
        for _ in range(self.rng.randint(0, RANKS[name])):
            spans.append(self.span(known))
            known = (*known, spans[-1][0])
        subscripts = [span[0] if op == "=" else self.subscript(span[:1]) for span in spans]
        subscripts = [span[0] if isinstance(at, int) else at for at, span in zip(subscripts, spans)]
        subscripts += [self.subscript(counters) for _ in range(RANKS[name] - len(spans))]
        self.rng.shuffle(subscripts)
        return op, name, spans, subscripts, ("sin", self.value(known))

    def block(self, counters, depth):
        steps, outer = [], list(self.held)
        for _ in range(self.rng.randint(1, 3) + (depth == 0)):
            kind = self.rng.random()
            if kind < [0.6, 0.3, 0.15, 0][depth]:
                span = self.span(counters)
                steps.append(("loop", span, self.block((*counters, span[0]), depth + 1)))
                continue
            if kind > 0.85 and counters:
                steps.append(("break", (">", self.value(counters, 1), 0.3)))
            elif kind > 0.7:
                steps.append(("hold", f"h{next(self.names)}", self.read(counters)))
                self.held.append(steps[-1][1])
            steps.append(self.write(counters))
        self.held = outer
        return steps


class _NestMaker(_Maker):
    """Every counter and index stays from 1 to n - 2, so that its neighbours are in range."""

    def __init__(self, rng, size):
        super().__init__(rng, size, data_bounds=False)
        self.exit_rate = rng.choice([0, 0, 0.02, 0.5])

    def span(self, known, is_limited=True):
        low, high = 1, ("-", "n", 2)
        if known and self.rng.random() < 0.4:
            name = self.rng.choice(known)
            bounds = [(name, high), (("+", name, 1), high), (low, name), (low, ("-", name, 1))]
            low, high = self.rng.choice(bounds)
        stride = self.rng.choice([1, 1, 1, 1, 1, -1, -1, 2])
        return f"v{next(self.names)}", *((low, high) if stride > 0 else (high, low)), stride

    def subscript(self, known):
        if not known or self.rng.random() < 0.05:
            return self.rng.randrange(self.size)
        name = self.rng.choice(known)
        rare = [("+", name, 1), ("-", name, 1), ("-", ("-", "n", 1), name), ("read", "ids", name)]
        return self.rng.choice([name] * 20 + rare)

    def read(self, known):
        name = self.rng.choice("bbbmmaxys")
        return "read", name, *(self.subscript(known) for _ in range(RANKS[name]))

    def term(self, known, target):
        """Like a product's, a factorisation's, a stencil's or any."""
        kind, (_, name, *at) = self.rng.randrange(5), target
        if kind < 2 and len(at) == 2 and (others := [own for own in known if own not in at]):
            k, factors = self.rng.choice(others), self.rng.choices("bbm", k=2)
            second = self.rng.choice([(k, at[1]), (k, at[1]), (at[1], k)])
            return "*", ("read", factors[0], at[0], k), ("read", factors[1], *second)
        if kind < 4 and all(isinstance(own, str) for own in at):
            near = [[("+", own, self.rng.randint(-1, 1)) for own in at] for _ in range(2)]
            return "-", *(("read", self.rng.choice([name, name, "sxm"[len(at)]]), *own) for own in near)
        return self.value(known)

    def write(self, counters):
        if self.rng.random() < 0.1:
            return super().write(counters)
        name = self.rng.choice("bbbbays")
        at = [self.subscript(counters) for _ in range(RANKS[name])]
        if len(counters) >= len(at) and self.rng.random() < 0.8:
            at = self.rng.choice([self.rng.sample(counters, len(at)), counters[len(counters) - len(at) :]])
        target = ("read", name, *at)
        term = ("*", 0.25, ("sin", self.term(counters, target)))
        fold = self.rng.choice([None, None, "+", "+", "-", "maximum"])
        return "=", name, [], at, (fold, target, term) if fold else term

    def block(self, counters, depth):
        steps, outer = [], list(self.held)
        for _ in range(self.rng.choice([1, 1, 1, 2, 2, 3])):
            if self.rng.random() < [1, 0.8, 0.55, 0][depth]:
                span = self.span(counters)
                steps.append(("loop", span, self.block((*counters, span[0]), depth + 1)))
                continue
            if self.rng.random() < self.exit_rate:
                steps.append(("break", (">", self.value(counters, 1), 0.3)))
            elif self.rng.random() < 0.1:
                steps.append(("hold", f"h{next(self.names)}", self.read(counters)))
                self.held.append(steps[-1][1])
            steps.append(self.write(counters))
        self.held = outer
        return steps


class _Evaluator:
    def value(self, tree, names):
        if not isinstance(tree, tuple):
            return names[tree] if isinstance(tree, str) else tree
        op, *parts = tree
        if op in ("sum", "max", "where"):
            return getattr(self, "where" if op == "where" else "fold")(op, *parts, names)
        operands = [self.value(part, names) for part in parts]
        if op == "read":
            return self.read(operands[0], tuple(operands[1:]))
        return (ARITHMETIC.get(op) or getattr(self.library, op))(*operands)

    def bounds(self, span, names):
        return [self.value(part, names) for part in span[1:]]


class _Builder(_Evaluator):
    library = pm

    def read(self, array, subscripts):
        return array[subscripts] if subscripts else +array

    def where(self, _, condition, chosen, other, names):
        return pm.where(*(self.value(part, names) for part in (condition, chosen, other)))

    def fold(self, op, span, term, names):
        index = pm.index(*self.bounds(span, names))
        return getattr(pm, op)([index], self.value(term, names | {span[0]: index}))

    def run(self, steps, names):
        for op, *parts in steps:
            if op == "loop":
                with pm.loop(*self.bounds(parts[0], names)) as counter:
                    self.run(parts[1], names | {parts[0][0]: counter})
            elif op == "break":
                pm.break_if(self.value(parts[0], names))
            elif op == "hold":
                names = names | {parts[0]: self.value(parts[1], names)}
            else:
                (name, spans, subscripts, value), own = parts, dict(names)
                for span in spans:
                    own[span[0]] = pm.index(*self.bounds(span, own))
                at, value = tuple(self.value(part, own) for part in subscripts), self.value(value, own)
                if op == "=":
                    names[name][at] = value
                else:
                    names[name][at] += value


class _Interpreter(_Evaluator):
    library = np

    def read(self, array, subscripts):
        assert all(position >= 0 for position in subscripts)
        return array[subscripts].item()

    def where(self, _, condition, chosen, other, names):
        return self.value(chosen if self.value(condition, names) else other, names)

    def points(self, spans, names):
        if not spans:
            yield names
            return
        first, last, stride = self.bounds(spans[0], names)
        for value in range(first, last + (1 if stride > 0 else -1), stride):
            yield from self.points(spans[1:], names | {spans[0][0]: value})

    def fold(self, op, span, term, names):
        terms = [self.value(term, point) for point in self.points([span], names)]
        return sum(terms) if op == "sum" else max(terms, default=-math.inf)

    def run(self, steps, names):
        """Returns whether it met an exit."""
        for op, *parts in steps:
            if op == "loop":
                any(self.run(parts[1], point) for point in self.points(parts[:1], names))
            elif op == "break" and self.value(parts[0], names):
                return True
            elif op == "hold":
                names = names | {parts[0]: self.value(parts[1], names)}
            elif op != "break":
                name, spans, subscripts, value = parts
                updates = [
                    (tuple(self.value(part, point) for part in subscripts), self.value(value, point))
                    for point in self.points(spans, names)
                ]
                for at, update in updates:
                    names[name][at] = update + (names[name][at] if op == "+=" else 0)
        return False
