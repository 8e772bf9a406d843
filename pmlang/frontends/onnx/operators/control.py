"""Control flow that is decided at import: a branch is chosen, and a loop is unrolled."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import onnx

from pmlang.errors import LimitError, UnsupportedError
from pmlang.frontends.onnx.limits import MAX_LENGTH, MAX_STEPS, MAX_UNROLLED_BYTES, require_at_most
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.ir.dtypes import BOOL, INT64
from pmlang.lang.node import is_concrete
from pmlang.lang.sizes import as_axis


@translates("If")
def _if(op: Operator) -> list[Value]:
    return op.run_subgraph(op.attributes["then_branch" if op.numbers(0, "cond")[0] else "else_branch"], [])


class _Steps:
    """Runs the steps of a loop, and refuses it as soon as it is sure to take too many."""

    def __init__(self, op: Operator) -> None:
        self._op, self._body, self._budget = op, op.attributes["body"], op.builder.expanded
        self._bytes = self._body.ByteSize()
        self._done = self._least_cost = 0

    def run(self, inputs: Sequence[Value], total: int) -> list[Value]:
        """The next step, of a loop that is known to have at least `total`."""
        if total > MAX_STEPS:
            raise LimitError(f"a loop unrolls to at most {MAX_STEPS} steps")
        require_at_most(total * self._bytes, MAX_UNROLLED_BYTES, "the bytes of its unrolled body")
        if self._done > 1:  # a first step is often unlike the rest
            self._budget.foresee((total - self._done) * self._least_cost)
        before = self._budget.spent
        results = self._op.run_subgraph(self._body, inputs)
        cost = self._budget.spent - before
        self._done, self._least_cost = self._done + 1, min(self._least_cost or cost, cost)
        return results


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


def _keeps_condition(body: onnx.GraphProto) -> bool:
    """Whether a loop's body hands its condition on unchanged, as that of a `for` loop does."""
    copies = [
        node.output[0]
        for node in body.node
        if node.op_type == "Identity" and node.input == [body.input[1].name]
    ]
    return body.output[0].name in (body.input[1].name, *copies)


@translates("Loop")
def _loop(op: Operator) -> list[Value]:
    (limit,), has_condition = op.numbers(0, "M", [None]), op.optional(1) is not None
    condition = op.optional(1) or op.constant(True, BOOL)
    carried, rows, steps = op.inputs(2), [], _Steps(op)
    is_counted = not has_condition or _keeps_condition(op.attributes["body"])
    for step in itertools.count() if limit is None else range(limit):
        if has_condition and not op.builder.array(condition, "its condition").all():
            break
        total = step + 1 if not is_counted else MAX_STEPS + 1 if limit is None else limit
        condition, *results = steps.run([op.constant(step, INT64), condition, *carried], total)
        rows.append(results[len(carried) :])
        carried = results[: len(carried)]
        if not is_counted:
            carried = [_settled(op, value) for value in carried]
    return [*carried, *_stacked(op, rows, len(carried))]


def _settled(op: Operator, value: Value) -> Value:
    """A short constant as its elements, so that the next condition isn't computed from the first step."""
    is_short = value.items is None and is_concrete(value.dims) and math.prod(value.dims) <= MAX_LENGTH
    if value.known is not None or value.unavailable or not (value.is_constant and is_short):
        return value
    return op.builder.constant(op.builder.fresh(value.name), op.builder.array(value, "a carried value"))


@translates("Scan")
def _scan(op: Operator) -> list[Value]:
    if op.opset < 9:
        raise UnsupportedError("pmlang has Scan from opset 9")
    count, operands = op.attributes["num_scan_inputs"], op.inputs()
    carried, scanned, rows = operands[:-count], operands[-count:], []
    axes = [as_axis(axis, x.rank) for axis, x in zip(op.get("scan_input_axes", [0] * count), scanned)]
    steps = op.length(scanned[0].dims[axes[0]], "its number of steps")
    body = _Steps(op)
    for step in range(steps):
        places = [steps - 1 - step if back else step for back in op.get("scan_input_directions", [0] * count)]
        results = body.run([*carried, *map(op.pick, scanned, axes, places)], steps)
        rows.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *_stacked(op, rows, len(carried))]
