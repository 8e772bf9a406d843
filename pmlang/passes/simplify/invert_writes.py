"""Leaving a Write only where a statement really scatters."""

from __future__ import annotations

from dataclasses import replace

from pmlang.ir import Program, Role, Statement, Tensor, box, build
from pmlang.ir.affine import points
from pmlang.ir.definitions import Definitions
from pmlang.ir.dense_write import dense_body
from pmlang.ir.sizes import heuristic

_LARGE = 1 << 17  # bytes, below which a copy is as quick as noting what changed
_FEW = 16  # elements of the state for each that is written


@heuristic
def small_updates(program: Program) -> dict[Tensor, list[Statement]]:
    """The large states of which a call writes little, each with those writes."""
    found = {}
    for state in (tensor for tensor, role in program.inputs.items() if role is Role.STATE):
        chain, last = [], program.outputs.get(state.name)
        while (
            (writer := last and program.producers.get(last))
            and writer.write
            and isinstance(writer.write.base, Tensor)
        ):
            chain.append(writer)
            last = writer.write.base
        is_small = _FEW * sum(points(writer.axes) for writer in chain) <= state.size
        if chain and last is state and is_small and state.size * state.dtype.itemsize >= _LARGE:
            found[state] = chain
    return found


def invert_writes(program: Program) -> Program:
    """y[2*i + 1] = x[i] -> y[j] = where(j % 2 == 1, x[j // 2], base[j]); y[i + k] += ... -> a sum over k.

    A Write stays if a subscript is loaded, if it collides without combining, or if gathering would
    take many times the work. In a Loop, or on a little of a large state, it stays too, to be made in place,
    unless it has no points.
    """
    definitions = Definitions.rewriting(program)
    small = [statement for chain in small_updates(program).values() for statement in chain]
    for statement in program.statements:
        definitions.serve(statement)
        out, write = statement.out, statement.write
        body = None
        if write and not ((program.in_loop or statement in small) and statement.points):
            body = dense_body(out.shape, statement.axes, statement.body, write, definitions)
        if body is not None:
            label = replace(statement.label, index_names=())
            statement = Statement(out, box(out.shape), build.as_value(body), None, label)
        definitions.add(statement)
    return program.with_statements(definitions)
