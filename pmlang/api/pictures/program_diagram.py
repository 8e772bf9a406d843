"""The diagram of a Program."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from pmlang.api.pictures.diagram import (
    Box,
    Diagram,
    by_group,
    format_shape,
    tally,
)
from pmlang.api.pictures.wording import counted
from pmlang.ir import Program, Role, Statement, Tensor
from pmlang.ir.counting import count_points, executions
from pmlang.ir.printer import format_step
from pmlang.ir.program import Step
from pmlang.ir.traverse import loads
from pmlang.passes.lowering.expand import estimate_rows

_ROLES = {Role.DATA: "input", Role.STATE: "state", Role.WEIGHT: "state", Role.SCALAR: "parameter"}


def program_diagram(program: Program) -> Diagram:
    """A box for each statement, and for each Loop's start and end. Weights have none."""
    inputs = {tensor: role for tensor, role in program.inputs.items() if role is not Role.WEIGHT}
    boxes = [Box(_ROLES[role], tensor.name, [format_shape(tensor.shape)]) for tensor, role in inputs.items()]
    places = {tensor: at for at, tensor in enumerate(inputs)}

    def add(
        step: Step, text: str, operation: str, reads: Iterable[Tensor], results: Iterable[Tensor]
    ) -> None:
        # The printer sets the ranges and the shared parts off with two spaces.
        title, *details = re.split(r"\s{2,}", text)[:4]
        sources = [places[tensor] for tensor in reads if tensor in places]
        layer = step.label.layer.name if step.label.layer else ""
        places.update(dict.fromkeys(results, len(boxes)))
        boxes.append(
            Box("operation", title, details, sources, layer, Counter([operation]), step.results[0].name)
        )

    def add_all(steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Statement):
                add(step, format_step(step), _operation(step), step.reads, step.results)
                continue
            initials, currents, _, _ = zip(*step.carried)
            head = format_step(replace(step, carried=(), body=(), exit=None))
            add(step, head, "loop", [*(load.tensor for load in loads(step.trips)), *initials], currents)
            add_all(step.body)
            add(step, f"end {head.split()[1]}", "loop_end", step.trip_results, step.results)

    add_all(program.steps)
    for name, tensor in program.outputs.items():
        boxes.append(
            Box("output", name, [format_shape(tensor.shape)], [places[tensor]] if tensor in places else [])
        )
    return Diagram(program.name, boxes)


def estimated_diagram(program: Program) -> Diagram:
    """For a graph that is too large to lower: a box for each layer, with about how many scalars it has."""
    statements = list(executions(program.steps))
    counts = [estimate_rows(statement) * count_points(loops) for statement, loops in statements]
    boxes = program_diagram(program).boxes
    plain = (box for box in boxes if box.kind == "operation" and not {"loop", "loop_end"} & box.counts.keys())
    for box, (statement, _), count in zip(plain, statements, counts):
        box.title, box.counts = statement.out.name, +Counter({_operation(statement): count})
        box.details = [tally(box.counts)]
    title = f"{program.name}: about {counted(sum(counts), 'operation')}"
    return Diagram(title, by_group(boxes), "Too large to lower: each box stands for a layer.")


def _operation(statement: Statement) -> str:
    return getattr(statement.body, "op", "copy")
