"""Program: a pure function from named arrays to named arrays, as a list of statements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any

from pmlang.errors import Source
from pmlang.ir.affine import Affine, points
from pmlang.ir.build import TRUE, as_value
from pmlang.ir.dtypes import Array
from pmlang.ir.expr import Const, Expr, Index, Load, Reduce, Tensor
from pmlang.ir.traverse import loads, to_affine


@dataclass(frozen=True, eq=False)
class Layer:
    """The outermost template that a statement came from."""

    name: str
    op_name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    operands: tuple[str, ...] = ()


@dataclass(frozen=True)
class Label:
    """Where a statement came from, for output and errors. Nothing may be decided by it."""

    name: str = ""
    layer: Layer | None = None
    index_names: tuple[str, ...] = ()  # by index number; may stop short
    source: Source | None = None


@dataclass(frozen=True)
class Write:
    """Sends the value at each point of a statement's box to `subscripts`, where `guard` holds.

    Other elements keep `base`. With `combine`, a fold, every value that lands on an element is folded
    into the base's; without, the last in row-major order wins. The body and the subscripts are
    evaluated only under the guard.
    """

    subscripts: tuple[Affine, ...]
    base: Tensor | Const
    combine: str | None = None
    guard: Expr = TRUE


@dataclass(frozen=True, eq=False)
class Statement:
    """out[axes] = body, or with a Write, out[write.subscripts] = body, at each point of the box `axes`."""

    out: Tensor
    axes: tuple[Index, ...]
    body: Expr
    write: Write | None = None
    label: Label = Label()

    @property
    def loops(self) -> tuple[Index, ...]:
        """The axes, then the reduced indices."""
        return self.axes + self.body.over if isinstance(self.body, Reduce) else self.axes

    @property
    def points(self) -> int:
        return points(self.loops)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.body, self.write.guard, *self.write.subscripts) if self.write else (self.body,)

    @cached_property
    def loads(self) -> list[Load]:
        return loads(*self.expressions)

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        """The distinct tensors that it loads or starts from."""
        base = [self.write.base] if self.write and isinstance(self.write.base, Tensor) else []
        return tuple(dict.fromkeys([each.tensor for each in self.loads] + base))

    def map(self, change: Callable[[Expr], Expr]) -> Statement:
        """The statement with `change` applied to each of its expressions."""
        write = self.write
        if write:
            subscripts = tuple(to_affine(change(each)) for each in write.subscripts)
            write = replace(write, subscripts=subscripts, guard=change(write.guard))
        return Statement(self.out, self.axes, as_value(change(self.body)), write, self.label)


class Role(Enum):
    """How an input's value arrives. It says what is worth computing ahead, and never changes a result."""

    DATA = "given with each call"
    STATE = "carried from the output of the same name in the call before"
    WEIGHT = "seldom replaced, so it may be folded and packed"
    SCALAR = "a Python number: 64 bits wide, and read only by statements that the host can run"


@dataclass(frozen=True, eq=False)
class Program:
    """Statements in order of definition, with every size bound and every cast explicit.

    An input is fed under its tensor's name. An output may be any tensor, an input too. With `fast_math`,
    passes and back ends may use the algebra of real numbers, which floating point doesn't always obey. With
    `has_fallback`, the optimiser may too, since the caller first runs the `call_test` in its report.
    """

    name: str
    inputs: Mapping[Tensor, Role]
    statements: tuple[Statement, ...]
    outputs: Mapping[str, Tensor]
    constants: Mapping[Tensor, Array] = field(default_factory=dict)
    fast_math: bool = False
    has_fallback: bool = False

    @cached_property
    def producers(self) -> Mapping[Tensor, Statement]:
        return {statement.out: statement for statement in self.statements}

    @cached_property
    def consumers(self) -> Mapping[Tensor, list[Statement]]:
        """The statements that read each tensor, for the tensors that are read."""
        readers: dict[Tensor, list[Statement]] = {}
        for statement in self.statements:
            for tensor in statement.reads:
                readers.setdefault(tensor, []).append(statement)
        return readers

    def with_statements(self, statements: Iterable[Statement]) -> Program:
        return replace(self, statements=tuple(statements))

    def pruned(self) -> Program:
        """Without the statements, inputs and constants that no output needs."""
        needed = set(self.outputs.values())
        kept = []
        for statement in reversed(self.statements):
            if statement.out in needed:
                kept.append(statement)
                needed.update(statement.reads)
        inputs = {tensor: role for tensor, role in self.inputs.items() if tensor in needed}
        constants = {tensor: value for tensor, value in self.constants.items() if tensor in needed}
        return replace(self, inputs=inputs, statements=tuple(reversed(kept)), constants=constants)
