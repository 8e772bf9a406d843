"""The diagram of a Program."""

from __future__ import annotations

import re
from collections import Counter

from pmlang.api.pictures.diagram import (
    Box,
    Diagram,
    by_group,
    format_shape,
    tally,
)
from pmlang.api.pictures.wording import counted
from pmlang.ir import Program, Role, Statement
from pmlang.ir.printer import format_statement
from pmlang.passes.lowering.expand import estimate_rows

_ROLES = {Role.DATA: "input", Role.STATE: "state", Role.WEIGHT: "state", Role.SCALAR: "parameter"}


def program_diagram(program: Program) -> Diagram:
    """A box for each statement. Weights appear only in the statements that read them."""
    inputs = {tensor: role for tensor, role in program.inputs.items() if role is not Role.WEIGHT}
    boxes = [Box(_ROLES[role], tensor.name, [format_shape(tensor.shape)]) for tensor, role in inputs.items()]
    places = {tensor: at for at, tensor in enumerate([*inputs, *program.producers])}
    for statement in program.statements:
        # The printer sets the ranges and the shared parts off with two spaces.
        title, *details = re.split(r"\s{2,}", format_statement(statement))[:4]
        reads = [places[tensor] for tensor in statement.reads if tensor in places]
        layer = statement.label.layer.name if statement.label.layer else ""
        counts = Counter([_operation(statement)])
        boxes.append(Box("operation", title, details, reads, layer, counts, statement.out.name))
    for name, tensor in program.outputs.items():
        boxes.append(
            Box("output", name, [format_shape(tensor.shape)], [places[tensor]] if tensor in places else [])
        )
    return Diagram(program.name, boxes)


def estimated_diagram(program: Program) -> Diagram:
    """For a graph that is too large to lower: a box for each layer, with about how many scalars it has."""
    counts = [estimate_rows(statement) for statement in program.statements]
    boxes = program_diagram(program).boxes
    for box, statement, count in zip((b for b in boxes if b.kind == "operation"), program.statements, counts):
        box.title, box.counts = statement.out.name, +Counter({_operation(statement): count})
        box.details = [tally(box.counts)]
    title = f"{program.name}: about {counted(sum(counts), 'operation')}"
    return Diagram(title, by_group(boxes), "Too large to lower: each box stands for a layer.")


def _operation(statement: Statement) -> str:
    return getattr(statement.body, "op", "copy")
