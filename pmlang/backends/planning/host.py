"""The parts of a plan that the host computes: from weights when they change, and from Python numbers."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from pmlang.backends.planning.device import Feed
from pmlang.backends.planning.plan import Plan
from pmlang.ir import Program, Tensor
from pmlang.ir.dtypes import Array
from pmlang.ir.program import needed_steps
from pmlang.passes.optimise import require_foldable
from pmlang.passes.precompute import static_tensors
from pmlang.reference import evaluate, evaluator

# What some plan holds of transformed weights, by how each was made. Plans for other sizes take it too.
_PREPARED: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()


class _Memory:
    """Equal for the same elements of one weight, which never changes. It keeps their address from reuse."""

    def __init__(self, values: Array) -> None:
        self._values, self._place = values, (values.ctypes.data, values.shape, values.strides, values.dtype)

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Memory) and self._place == other._place


def _digest(values: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).digest()


def _recipe(stage: Program, result: Tensor, sources: Mapping[Tensor, Hashable]) -> Hashable:
    needed = {result}
    *earlier, last = needed_steps(stage.steps, needed)
    steps = [(step.axes, step.body, step.write) for step in (*earlier, last)]  # type: ignore[union-attr]
    names = tuple(step.results for step in earlier)
    return (
        result.shape,
        names,
        tuple(steps),
        frozenset((own, sources[own]) for own in needed if own in sources),
    )


class HostStages:
    """`prepare` runs the programs that transform weights."""

    def __init__(
        self, plan: Plan, prepare: Callable[[Program, Mapping[str, Array]], dict[str, Array]] = evaluate
    ) -> None:
        self._plan, self._prepare = plan, prepare
        self._values: dict[str, Array] = {}  # the weights, and what a later stage reads of an earlier one
        # A constant may be the user's own array, so it goes by its contents.
        packed = {tensor.name for stage in plan.from_weights for tensor in stage.inputs}
        self._digests = {name: _digest(values) for name, values in plan.constants.items() if name in packed}
        self._is_started = False
        self._evaluate_numbers = evaluator(plan.from_numbers)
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
            results = self._prepared(self._affected(stage, changed))
            changed |= results
            self._values |= results
        self._is_started = True
        kept = {tensor.name for stage in (tests, *plan.from_weights) for tensor in stage.inputs}
        self._values = {name: values for name, values in self._values.items() if name in kept}
        return {tensor.name: changed[tensor.name] for tensor in plan.held if tensor.name in changed}

    def _prepared(self, stage: Program) -> dict[str, Array]:
        inputs = self._shaped(stage)
        if self._is_started:  # replaced weights may come with every call
            return self._prepare(stage, inputs)
        sources: dict[Tensor, Hashable] = {
            **{tensor: _digest(values) for tensor, values in stage.constants.items()},
            **{
                tensor: self._digests.get(tensor.name) or _Memory(inputs[tensor.name])
                for tensor in stage.inputs
            },
        }
        recipes = {name: _recipe(stage, tensor, sources) for name, tensor in stage.outputs.items()}
        results = {name: found for name in recipes if (found := _PREPARED.get(recipes[name])) is not None}
        missing = {name: tensor for name, tensor in stage.outputs.items() if name not in results}
        rest = replace(stage, outputs=missing).pruned()
        results |= self._prepare(rest, self._shaped(rest))
        _PREPARED.update((recipes[name], results[name]) for name in missing)
        return results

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
            self._from_numbers, self._numbers = self._evaluate_numbers(feeds), numbers
        return {**feeds, **self._from_numbers}
