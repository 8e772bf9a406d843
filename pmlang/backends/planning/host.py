"""The parts of a plan that the host computes: from weights when they change, and from Python numbers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from pmlang.backends.planning.device import Feed
from pmlang.backends.planning.plan import Plan, representatives
from pmlang.ir import Program, Statement, Tensor
from pmlang.ir.dtypes import Array
from pmlang.passes.optimise import require_foldable
from pmlang.passes.precompute import static_tensors
from pmlang.reference import evaluator, run_statements

Evaluate = Callable[[Program, Mapping[str, Array]], dict[str, Array]]

# What some plan holds of transformed weights, by how each was made. Plans for other sizes take it too.
_PREPARED: WeakValueDictionary[tuple[Hashable, ...], Array] = WeakValueDictionary()


class _Memory:
    """Equal for the same elements of one weight, which never changes. It keeps their address from reuse."""

    def __init__(self, values: Array) -> None:
        self._values, self._place = values, (values.ctypes.data, values.shape, values.strides, values.dtype)

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Memory) and self._place == other._place


def independent_parts(stage: Program) -> Iterator[Program]:
    """Programs that share only inputs and constants, and between them give all its outputs."""
    made = stage.producers
    heads = representatives(((out, read) for out in made for read in made[out].reads if read in made), ())
    parts: dict[Tensor, list[Statement]] = {}
    for out, statement in made.items():
        parts.setdefault(heads.get(out, out), []).append(statement)
    for steps in parts.values():
        reads = [tensor for step in steps for tensor in step.reads]
        yield Program(
            stage.name,
            {tensor: stage.inputs[tensor] for tensor in reads if tensor in stage.inputs},
            tuple(steps),
            {step.out.name: step.out for step in steps if step.out.name in stage.outputs},
            {tensor: stage.constants[tensor] for tensor in reads if tensor in stage.constants},
        )


def _formulas(plan: Plan) -> Iterator[tuple[str, tuple[Hashable, list[str]]]]:
    """For each transformed weight, what is equal in any plan that makes it alike, and its sources."""
    for part in independent_parts(plan.from_weights):
        steps = [(step.out.shape, step.axes, step.body, step.write) for step in part.statements]
        places = {tensor: place for place, tensor in enumerate(part.producers)}
        reads = [
            places.get(tensor, plan.digests.get(tensor.name))
            for step in part.statements
            for tensor in step.reads
        ]
        weights = [tensor.name for tensor in part.inputs if tensor.name not in plan.digests]
        for name, tensor in part.outputs.items():
            yield name, (frozenset([(*steps, *reads, places[tensor])]), weights)  # a set keeps its hash


class HostStages:
    """`prepare` transforms the first weights. NumPy transforms those that replace them."""

    def __init__(self, plan: Plan, prepare: Evaluate = run_statements) -> None:
        self._plan, self._prepare = plan, prepare
        self._evaluate_numbers = evaluator(plan.from_numbers)
        self._weights: dict[str, Array] = {}  # those that the stages read
        self._is_started = False
        self._formulas = dict(_formulas(plan))
        # The plan that this one supersedes may go before the weights are known.
        wanted = {formula for formula, _ in self._formulas.values()}
        self._reserved = [held() for held in _PREPARED.valuerefs() if held.key[0] in wanted]
        self._numbers: list[bytes] | None = None
        self._from_numbers: dict[str, Array] = {}

    def held(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The plan's held inputs that these weights change: the first time, all of them."""
        plan, tests, stage = self._plan, self._plan.report.fold_tests, self._plan.from_weights
        weights = weights if self._is_started else {**weights, **plan.constants}
        read = {tensor.name for tensor in (*tests.inputs, *stage.inputs)}
        self._weights |= {name: weights[name] for name in weights if name in read}
        if self._is_started:
            tests, stage = _affected(tests, weights), _affected(stage, weights)
        require_foldable(tests, self._shaped(tests))
        prepared = run_statements(stage, self._shaped(stage)) if self._is_started else self._shared(stage)
        changed, self._is_started = {**weights, **prepared}, True
        return {tensor.name: changed[tensor.name] for tensor in plan.held if tensor.name in changed}

    def identity(self, name: str, values: Array) -> Hashable:
        """Equal for the held inputs, of any plans, that one copy on a device can serve."""
        return self._plan.digests.get(name) or _Memory(values)

    def _shared(self, stage: Program) -> dict[str, Array]:
        """Its outputs, of which only those that no other plan holds are computed."""
        recipes = {
            name: (formula, *[_Memory(self._weights[weight]) for weight in weights])
            for name, (formula, weights) in self._formulas.items()
        }
        results = {name: found for name in recipes if (found := _PREPARED.get(recipes[name])) is not None}
        missing = {name: tensor for name, tensor in stage.outputs.items() if name not in results}
        rest = replace(stage, outputs=missing).pruned()
        results |= self._prepare(rest, self._shaped(rest))
        _PREPARED.update((recipes[name], results[name]) for name in missing)
        self._reserved = []
        return results

    def _shaped(self, stage: Program) -> dict[str, Array]:
        return {tensor.name: self._weights[tensor.name].reshape(tensor.shape) for tensor in stage.inputs}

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


def _affected(stage: Program, changed: Collection[str]) -> Program:
    same = static_tensors(stage, [tensor for tensor in stage.inputs if tensor.name not in changed])
    outputs = {name: tensor for name, tensor in stage.outputs.items() if tensor not in same}
    return replace(stage, outputs=outputs).pruned()
