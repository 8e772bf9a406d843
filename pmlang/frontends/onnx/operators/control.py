"""Control flow that is decided at import: a branch is chosen, and a loop is unrolled."""

from __future__ import annotations

import itertools

from pmlang.errors import LimitError, UnsupportedError
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.ir.dtypes import BOOL, INT64
from pmlang.lang.sizes import as_axis
from pmlang.ops.recurrent import MAX_STEPS


@translates("If")
def _if(op: Operator) -> list[Value]:
    return op.run_subgraph(op.attributes["then_branch" if op.numbers(0, "cond")[0] else "else_branch"], [])


def _require_few(steps: int) -> None:
    if steps > MAX_STEPS:
        raise LimitError(f"a loop unrolls to at most {MAX_STEPS} steps")


def _stacked(op: Operator, rows: list[list[Value]], first: int) -> list[Value]:
    """What each step gave, joined into the outputs from `first` on."""
    count = len(op.results) - first
    if count and not rows:
        raise UnsupportedError("it makes no step, so the shapes of its outputs are unknown")
    axes, backwards = (op.get(f"scan_output_{name}", [0] * count) for name in ("axes", "directions"))
    return [
        op.stack(column[:: -1 if backwards[k] else 1], as_axis(axes[k], column[0].rank + 1), first + k)
        for k, column in enumerate(zip(*rows))
    ]


@translates("Loop")
def _loop(op: Operator) -> list[Value]:
    (limit,), has_condition = op.numbers(0, "M", [None]), op.optional(1) is not None
    condition = op.optional(1) or op.constant(True, BOOL)
    carried, rows = op.inputs(2), []
    for step in itertools.count() if limit is None else range(limit):
        if has_condition and not op.builder.array(condition, "its condition").all():
            break
        _require_few(step + 1)
        condition, *results = op.run_subgraph(
            op.attributes["body"], [op.constant(step, INT64), condition, *carried]
        )
        rows.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *_stacked(op, rows, len(carried))]


@translates("Scan")
def _scan(op: Operator) -> list[Value]:
    if op.opset < 9:
        raise UnsupportedError("pmlang has Scan from opset 9")
    count, operands = op.attributes["num_scan_inputs"], op.inputs()
    carried, scanned, rows = operands[:-count], operands[-count:], []
    axes = [as_axis(axis, x.rank) for axis, x in zip(op.get("scan_input_axes", [0] * count), scanned)]
    steps = op.length(scanned[0].dims[axes[0]], "its number of steps")
    _require_few(steps)
    for step in range(steps):
        places = [steps - 1 - step if back else step for back in op.get("scan_input_directions", [0] * count)]
        results = op.run_subgraph(op.attributes["body"], [*carried, *map(op.pick, scanned, axes, places)])
        rows.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *_stacked(op, rows, len(carried))]
