"""Collecting the statements of a new Program, each under a name of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from pmlang.ir import build
from pmlang.ir.affine import box
from pmlang.ir.dtypes import OPEN
from pmlang.ir.expr import Counter, Expr, Index, Tensor
from pmlang.ir.program import Label, Loop, Program, Statement, Step, Write


class Definitions:
    """Statements in order. Those that `define` adds get `label`, and are named after it.

    With `is_open`, their types are left to the data.
    """

    def __init__(self, taken: Iterable[str], is_open: bool = False) -> None:
        self.is_open = is_open
        self.label = Label()
        self.statements: dict[Tensor, Statement] = {}
        self._last_suffix = dict.fromkeys(taken, 0)

    @staticmethod
    def rewriting(program: Program) -> Definitions:
        """For the statements that will replace a program's, among which some of its own may stay."""
        return Definitions(tensor.name for tensor in program.tensors)

    def __iter__(self) -> Iterator[Statement]:
        return iter(self.statements.values())

    def add(self, statement: Statement) -> None:
        """Append a statement that already has its name."""
        self.statements[statement.out] = statement

    def serve(self, statement: Statement) -> None:
        """Label what is defined next as a step of this statement."""
        self.label = replace(statement.label, name=statement.out.name, index_names=())

    def unused_name(self, stem: str) -> str:
        name = stem
        while name in self._last_suffix:
            self._last_suffix[stem] += 1
            name = f"{stem}.{self._last_suffix[stem]}"
        self._last_suffix[name] = 0
        return name

    def define(
        self,
        shape: tuple[int, ...],
        axes: tuple[Index, ...],
        body: Expr,
        write: Write | None = None,
        note: str = "",
    ) -> Tensor:
        """Add a statement. `note` marks one that is a step of the labelled operation, not its result."""
        out = Tensor(self.unused_name(self.label.name + note), shape, OPEN if self.is_open else body.dtype)
        label = Label(self.label.name, self.label.layer, (), self.label.source) if note else self.label
        self.add(Statement(out, axes, build.as_value(body), write, label))
        return out

    def tabulate(self, shape: tuple[int, ...], body: Expr, note: str = "") -> Tensor:
        """Add a dense statement, whose body is its element at `box(shape)`."""
        return self.define(shape, box(shape), body, note=note)

    def test(self, program: Program, conditions: Sequence[Tensor]) -> Program | None:
        """The part of a rewritten program that tells whether some boolean scalars all hold.

        It has no labels, so that it can be cached. With nothing to test there is none.
        """
        if not conditions:
            return None
        part = Definitions.rewriting(program.with_statements(self))
        verdict, *others = conditions
        for other in others:
            verdict = part.tabulate(
                (), build.all_of([build.load(verdict, ()), build.load(other, ())]), "passes"
            )
        statements = tuple(replace(statement, label=Label()) for statement in (*self, *part))
        return replace(program, steps=statements, outputs={"passes": verdict}, has_fallback=False).pruned()


class StepDefinitions(Definitions):
    """Definitions among which there may be Loops."""

    def __init__(self, taken: Iterable[str], is_open: bool = False) -> None:
        super().__init__(taken, is_open)
        self.loops: dict[Tensor, Loop] = {}  # by each of its results
        self.counters: dict[Counter, Label] = {}
        self.order: dict[Tensor, int] = {}

    def for_body(self) -> StepDefinitions:
        """Another list of steps, whose names and counters differ from all of these."""
        body = StepDefinitions((), self.is_open)
        body._last_suffix, body.counters, body.label = self._last_suffix, self.counters, self.label
        return body

    def new_counter(self, cap: int) -> Counter:
        counter = Counter(~len(self.counters), cap)
        self.counters[counter] = self.label
        return counter

    def like(self, tensor: Tensor, note: str) -> Tensor:
        """A tensor of the same form and a new name, which is yet to be defined."""
        return Tensor(self.unused_name(tensor.name + note), tensor.shape, tensor.dtype)

    def add(self, statement: Statement) -> None:
        self.order[statement.out] = len(self.order)
        super().add(statement)

    def add_step(self, step: Step) -> None:
        """Append a step. A Loop that has the results of an earlier one takes its place."""
        if isinstance(step, Statement):
            self.add(step)
            return
        place = self.order.get(step.results[0], len(self.order))
        self.order |= dict.fromkeys(step.results, place)
        self.loops |= dict.fromkeys(step.results, step)

    def add_zeros(self, tensor: Tensor) -> Tensor:
        """Define a tensor ahead of every other step."""
        self.add(Statement(tensor, box(tensor.shape), build.constant(0, tensor.dtype), None, self.label))
        self.order[tensor] = -len(self.order)
        return tensor

    def steps_for(self, results: Iterable[Tensor], is_wanted: Callable[[Tensor], bool] = bool) -> list[Step]:
        """The steps that some tensors need, in order, through those that are wanted."""
        pending = list(results)
        seen, found = set(pending), dict[Step, None]()
        while pending:
            if (tensor := pending.pop()) in self.order and is_wanted(tensor):
                step = self.loops.get(tensor) or self.statements[tensor]
                found[step] = None
                pending += [read for read in step.reads if read not in seen]
                seen.update(step.reads)
        return sorted(found, key=lambda step: self.order[step.results[0]])
