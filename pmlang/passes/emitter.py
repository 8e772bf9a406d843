"""Collecting the statements of a rewritten Program."""

from __future__ import annotations

from pmlang.ir import Expr, Index, Label, Program, Statement, Tensor, Write, build


class Emitter:
    """New statements get unused names, and the label of the statement `serving`."""

    serving: Statement

    def __init__(self, program: Program) -> None:
        self.statements: list[Statement] = []
        self._taken = {each.name for each in (*program.inputs, *program.constants, *program.producers)}

    def define(
        self,
        shape: tuple[int, ...],
        axes: tuple[Index, ...],
        body: Expr,
        write: Write | None = None,
        note: str = "",
    ) -> Tensor:
        name = stem = self.serving.out.name + note
        count = 0
        while name in self._taken:
            count += 1
            name = f"{stem}.{count}"
        self._taken.add(name)
        out, label = Tensor(name, shape, body.dtype), self.serving.label
        self.statements.append(
            Statement(out, axes, build.as_value(body), write, Label(name, label.layer, (), label.source))
        )
        return out
