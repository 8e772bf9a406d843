"""Gathering the statements of a growing Program into Loops.

Statements are made in one flat list. Each varies with the counters that it uses and with those of what it
reads, and goes into the innermost of their Loops. So what no trip changes is computed once, outside.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from pmlang.ir import Affine, Const, Counter, Expr, Load, Statement, Tensor, build
from pmlang.ir.checks import refuse_certain_faults
from pmlang.ir.definitions import StepDefinitions
from pmlang.ir.inline import MAX_DEPTH, expands, is_elementwise, value_at
from pmlang.ir.program import Step, counters_in
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import loads, rewrite
from pmlang.lang.loops import escape_error

_NONE: frozenset[Counter] = frozenset()


class Nesting:
    def __init__(self, definitions: StepDefinitions) -> None:
        self.varying: dict[Tensor, frozenset[Counter]] = {}
        self._statements, self._order, self._labels = (
            definitions.statements,
            definitions.order,
            definitions.counters,
        )
        self._facts: dict[Counter, Sequence[Affine]] = {}
        self._large: set[Tensor] = set()  # far larger than what they are made from, as a product's terms are

    def assume(self, counter: Counter, margins: Sequence[Affine]) -> None:
        """Note expressions that are at least 0 on each trip."""
        self._facts[counter] = [*margins, *self.facts(*margins)]

    def facts(self, *roots: Expr) -> list[Affine]:
        """What holds of the counters that some expressions use, and so wherever those are evaluated."""
        counters = counters_in(*roots) if self._labels else ()
        return list(dict.fromkeys(fact for counter in counters for fact in self._facts.get(counter, ())))

    def counters_of(self, expr: Expr) -> frozenset[Counter]:
        return (
            self._joined(counters_in(expr), (load.tensor for load in loads(expr))) if self._labels else _NONE
        )

    def _joined(self, counters: Iterable[Counter], reads: Iterable[Tensor]) -> frozenset[Counter]:
        return frozenset(counters).union(*(self.varying.get(tensor, _NONE) for tensor in reads))

    def note(self, step: Step) -> None:
        if self._labels and (counters := self._joined(step.counters, step.reads)):
            self.varying |= dict.fromkeys(step.results, counters)
        if not isinstance(step, Statement) or not is_elementwise(step):
            return
        if expands(step) or any(
            read in self._large and hint(read.size) <= hint(step.out.size) for read in step.reads
        ):
            self._large.add(step.out)

    def with_large_operands_inlined(self, statement: Statement) -> Statement:
        """A large value from outside a statement's loop would have to be stored, so it is computed inside."""
        if not self._labels or self._large.isdisjoint(statement.reads):
            return statement
        counters = self._joined(statement.counters, statement.reads)

        def inlined(expr: Expr) -> Expr | None:
            if not isinstance(expr, Load) or expr.tensor not in self._large or expr.can_fail:
                return None
            is_outside = self.varying.get(expr.tensor, _NONE) < counters
            return value_at(self._statements[expr.tensor], expr) if is_outside else None

        while statement.body.depth < MAX_DEPTH // 2:
            expanded = statement.map(lambda root: rewrite(root, inlined))
            if expanded.expressions == statement.expressions:
                break
            statement = expanded
        return statement

    def defines(self, tensor: Tensor, counter: Counter) -> bool:
        """Whether a step in a counter's Loop does."""
        return tensor in self._order and counter in self.varying.get(tensor, _NONE)

    def require_fixed(self, tensor: Tensor) -> None:
        """Refuse a value that is wanted outside its loop."""
        if counters := self.varying.get(tensor):
            loop = self._labels[min(counters, key=attrgetter("number"))]
            label = self._statements[tensor].label if tensor in self._statements else loop
            raise escape_error(f"'{label.name}'", loop.source, label.source)


def refuse_faults(steps: Iterable[Step]) -> None:
    """Raise if a subscript must go out of range."""
    for statement in _certain(steps):
        guard = statement.write.guard if statement.write else build.TRUE
        for expr in statement.expressions if guard is build.TRUE else (guard,):
            if expr.can_fail and statement.points:
                refuse_certain_faults(expr)


def _certain(steps: Iterable[Step]) -> Iterator[Statement]:
    """The statements that run for every value of their counters."""
    for step in steps:
        if isinstance(step, Statement):
            yield step
        elif step.exit is None and isinstance(step.trips, Const):
            yield from _certain(step.body)
