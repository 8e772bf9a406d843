"""Quantisation: from floats to 8-bit data and 32-bit sums, with explicit multiply, shift and clamp."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.errors import FeedError
from pmlang.ir import Program, Role, Tensor
from pmlang.ir.dtypes import Array, is_float
from pmlang.ir.padding import summed_factors, with_padding
from pmlang.ir.program import counters_in
from pmlang.lang import Node, to_graph, to_program
from pmlang.lang.feeds import arrays_for
from pmlang.lang.structure import uncollected
from pmlang.passes.lowering import as_ordinary
from pmlang.passes.quantize.accuracy import TOLERANCE, Quantized, Quantizer
from pmlang.passes.quantize.calibration import (
    Feeds,
    Observations,
    StaticValues,
    observe,
    require_values,
    single_samples,
)
from pmlang.passes.quantize.loops import closed_loops, opened_loops
from pmlang.passes.quantize.operands import Static, fixed_inputs
from pmlang.passes.quantize.placement import Placement
from pmlang.passes.quantize.preparing import (
    exposed,
    with_added_masks,
    with_clamps,
    with_factors_outside,
    with_finite_divisors,
    with_one_function_each,
    without_zero_points,
)
from pmlang.passes.simplify import simplify
from pmlang.passes.size_binding import straight_program
from pmlang.progress import working
from pmlang.reference import evaluate


def compute(program: Program, wanted: Iterable[Tensor], values: Mapping[str, Array]) -> dict[Tensor, Array]:
    """Some of a program's tensors, by the reference evaluator."""
    part = replace(program, outputs={tensor.name: tensor for tensor in wanted}).pruned()
    require_values(part.inputs, values)
    return {part.outputs[name]: value for name, value in evaluate(part, values).items()}


def _exposed(program: Program) -> Program | None:
    """The steps that need no values. None if a loop must be unrolled first."""
    program = simplify(with_padding(replace(program, fast_math=True))[0])  # every number will be finite
    if has_loops := bool(program.loops):
        if (straight := opened_loops(program)) is None:
            return None
        program, _ = with_padding(straight)
    program = with_clamps(with_one_function_each(with_finite_divisors(with_added_masks(exposed(program)))))
    return None if has_loops and _changes_weights(program) else program


def _changes_weights(program: Program) -> bool:
    """Whether each trip of a loop multiplies by other weights, which are then packed for it alone."""
    static = Static.of(program)
    return any(
        static.covers(factor) and counters_in(factor)
        for statement in program.statements
        for factor in summed_factors(statement.body) or ()
    )


class Network:
    """The part of compiling that doesn't depend on a machine's sizes, so that a sweep can share it."""

    @uncollected()
    def __init__(
        self,
        graph: Node,
        shapes: Mapping[str, Any] | None = None,
        samples: Sequence[Feeds] | None = None,
        tolerance: float = TOLERANCE,
    ) -> None:
        if not isinstance(tolerance, int | float | np.floating) or not tolerance > 0:
            raise FeedError(f"the tolerance is a relative error above 0, such as 0.1, and not {tolerance!r}")
        self.tolerance = float(tolerance)
        self.graph, outputs = as_ordinary(graph)
        given = single_samples(self.graph, samples, shapes or {})
        feeds = given[0] if given else None
        binding = to_program(self.graph, outputs, feeds, shapes)
        if (program := _exposed(binding.program)) is None:
            binding = straight_program(self.graph, outputs, feeds, shapes)
            program = _exposed(binding.program)
        assert program
        self._exposed = program
        self._bound = binding.program
        self.samples = [self.arrays(sample) for sample in given]
        self.defaults = {**binding.defaults, **(self._weights_in(self.samples[0]) if given else {})}
        self._prepare()

    @uncollected()
    def _prepare(self) -> None:
        """The steps that depend on the weights' values."""
        statics = StaticValues(self._exposed, self.defaults)
        self.program = with_factors_outside(without_zero_points(self._exposed, statics))
        self._quantized: dict[int, Quantized] = {}
        self._seen: Observations | None = None

    def arrays(self, feeds: Feeds) -> dict[str, Array]:
        """A user's feeds under the names, types and shapes of the program's inputs."""
        return arrays_for(self.graph, self._bound, feeds)

    def _weights_in(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        names = (tensor.name for tensor in fixed_inputs(self._exposed))
        return {name: arrays[name] for name in names if name in arrays}

    def with_weights(self, arrays: Mapping[str, Array]) -> Network:
        """This network or, if `arrays` has other weights than it, one with those."""
        weights = self._weights_in(arrays)
        known = self.defaults
        if all(name in known and np.array_equal(value, known[name]) for name, value in weights.items()):
            return self
        other = copy.copy(self)
        other.defaults = self.defaults | weights
        other._prepare()
        return other

    @uncollected()
    def quantized(self, bits: int) -> Quantized:
        """For an array of `bits`-bit data. Without samples it has the statements, but no values."""
        if bits not in self._quantized:
            quantizer = Quantizer(self.program, bits, self._weights_in(self.defaults), self._observations())
            self._quantized[bits] = quantizer.best(self.tolerance)
        return self._quantized[bits]

    def _observations(self) -> Observations | None:
        if self.samples and self._seen is None and (placement := Placement(self.program)).chosen:
            weights = self._weights_in(self.defaults)
            samples = [self.defaults | sample | weights for sample in self.samples]
            data = [tensor for tensor, role in self.program.inputs.items() if role is Role.DATA]
            require_values(data, samples[0])
            reals = [
                tensor for tensor in data if is_float(tensor.dtype) and tensor not in placement.exponents
            ]
            for tensor in reals:
                if any(np.isnan(sample.get(tensor.name, 0)).any() for sample in samples):
                    raise FeedError(f"'{tensor.name}' is infinite or NaN on a sample, so no scale fits it")
            is_blank = not any(np.any(sample.get(tensor.name, 1)) for tensor in data for sample in samples)
            if reals and is_blank and not placement.is_quantized:
                raise FeedError(
                    f"'{reals[0].name}' is 0 throughout the samples, which show no scale: use real data"
                )
            varying = {*self.program.inputs, *self.program.producers} - placement.static
            self._seen = observe(self.program, samples, varying, placement.channels)
        return self._seen


@working("Quantizing")
def quantize(
    graph: Node,
    samples: Sequence[Feeds],
    shapes: Mapping[str, Any] | None = None,
    tolerance: float = TOLERANCE,
) -> Node:
    """A graph with the same inputs and outputs that computes in integers, at scales found from `samples`.

    If its outputs come out badly on the samples, the layers at fault are widened. An `AccuracyError` names
    them if the relative error still exceeds `tolerance`.
    """
    network = Network(graph, shapes, samples, tolerance)
    if not network.samples:
        raise FeedError("quantize needs at least one sample: a dict with a value for each input")
    quantized = network.quantized(8)
    return to_graph(closed_loops(quantized.program), {**network.defaults, **quantized.weights})
