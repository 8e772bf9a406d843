"""Leaving a Write only where a statement really scatters."""

from __future__ import annotations

from dataclasses import replace

from pmlang.ir import Program, Statement, box, build
from pmlang.ir.definitions import Definitions
from pmlang.ir.dense_write import dense_body


def invert_writes(program: Program) -> Program:
    """y[2*i + 1] = x[i] -> y[j] = where(j % 2 == 1, x[j // 2], base[j]); y[i + k] += ... -> a sum over k.

    A Write stays if a subscript is loaded, if it collides without combining, or if gathering would
    take many times the work. In a Loop it stays too, to be made in place, unless it has no points.
    """
    definitions = Definitions.rewriting(program)
    for statement in program.statements:
        definitions.serve(statement)
        out, write = statement.out, statement.write
        body = None
        if write and not (program.in_loop and statement.points):
            body = dense_body(out.shape, statement.axes, statement.body, write, definitions)
        if body is not None:
            label = replace(statement.label, index_names=())
            statement = Statement(out, box(out.shape), build.as_value(body), None, label)
        definitions.add(statement)
    return program.with_statements(definitions)
