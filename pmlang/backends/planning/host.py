"""The parts of a plan that the host computes: from weights when they change, and from Python numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from pmlang.backends.planning.device import Feed
from pmlang.backends.planning.plan import Plan
from pmlang.ir import Program
from pmlang.ir.dtypes import Array
from pmlang.passes.optimise import require_foldable
from pmlang.passes.precompute import static_tensors
from pmlang.reference import evaluate


class HostStages:
    """`prepare` runs the programs that transform weights."""

    def __init__(
        self, plan: Plan, prepare: Callable[[Program, Mapping[str, Array]], dict[str, Array]] = evaluate
    ) -> None:
        self._plan, self._prepare = plan, prepare
        self._values: dict[str, Array] = {}  # the weights, and what a later stage reads of an earlier one
        self._is_started = False
        self._numbers: list[bytes] | None = None
        self._from_numbers: dict[str, Array] = {}

    def held(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The plan's held inputs that these weights change: the first time, all of them."""
        plan, tests = self._plan, self._plan.report.fold_tests
        changed = dict(weights)
        if not self._is_started:
            changed |= plan.constants
        self._values |= changed
        require_foldable(self._affected(tests, changed), self._shaped(tests))
        for stage in plan.from_weights:
            results = self._prepare(self._affected(stage, changed), self._shaped(stage))
            changed |= results
            self._values |= results
        self._is_started = True
        kept = {tensor.name for stage in (tests, *plan.from_weights) for tensor in stage.inputs}
        self._values = {name: values for name, values in self._values.items() if name in kept}
        return {tensor.name: changed[tensor.name] for tensor in plan.held if tensor.name in changed}

    def _shaped(self, stage: Program) -> dict[str, Array]:
        return {tensor.name: self._values[tensor.name].reshape(tensor.shape) for tensor in stage.inputs}

    def _affected(self, stage: Program, changed: Mapping[str, Array]) -> Program:
        if not self._is_started:
            return stage
        same = static_tensors(stage, [tensor for tensor in stage.inputs if tensor.name not in changed])
        return replace(
            stage, outputs={name: tensor for name, tensor in stage.outputs.items() if tensor not in same}
        ).pruned()

    def fed(self, feeds: Mapping[str, Feed]) -> Mapping[str, Feed]:
        """The feeds, with what is computed from their Python numbers.

        While the numbers stay the same, so do the arrays made from them, which are read-only.
        """
        stage = self._plan.from_numbers
        if not stage.outputs:
            return feeds
        numbers = [np.asarray(feeds[tensor.name]).tobytes() for tensor in stage.inputs]
        if numbers != self._numbers:
            self._from_numbers, self._numbers = evaluate(stage, feeds), numbers
        return {**feeds, **self._from_numbers}
