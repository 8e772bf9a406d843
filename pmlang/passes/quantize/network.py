"""A graph bound to sizes, with its integer programs and their weights made on demand."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.errors import FeedError, MissingValueError, ShapeError, advice
from pmlang.ir import Program, Tensor
from pmlang.ir.dtypes import Array
from pmlang.ir.padding import with_padding
from pmlang.lang import Node, placeholder, to_program
from pmlang.lang.feeds import conform, find, resolve
from pmlang.lang.structure import uncollected
from pmlang.passes.lowering import as_ordinary
from pmlang.passes.quantize.clamps import with_clamps
from pmlang.passes.quantize.exposing import exposed
from pmlang.passes.quantize.forms import Calibration, Widths
from pmlang.passes.quantize.operands import fixed_inputs
from pmlang.passes.quantize.rewriting import Rewriting
from pmlang.passes.simplify import simplify
from pmlang.reference import evaluate

Feeds = Mapping[Any, Any]


def compute(program: Program, wanted: Iterable[Tensor], values: Mapping[str, Array]) -> dict[Tensor, Array]:
    """Some of a program's tensors, by the reference evaluator."""
    part = replace(program, outputs={tensor.name: tensor for tensor in wanted}).pruned()
    if missing := [tensor.name for tensor in part.inputs if tensor.name not in values]:
        others = f", and {len(missing) - 1} more," if len(missing) > 1 else ""
        raise MissingValueError(
            f"'{missing[0]}'{others} has no value: give it "
            + advice("in the feeds and samples", "with --input and --calibrate")
        )
    return {part.outputs[name]: value for name, value in evaluate(part, values).items()}


class Network:
    """The part of compiling that doesn't depend on a machine's sizes, so that a sweep can share it."""

    def __init__(
        self, graph: Node, shapes: Mapping[str, Any] | None = None, samples: Sequence[Feeds] | None = None
    ) -> None:
        self.graph, outputs = as_ordinary(graph)
        given = [samples] if isinstance(samples, Mapping) else list(samples if samples is not None else ())
        if not all(isinstance(sample, Mapping) for sample in given):
            raise FeedError("each sample must be a dict from the names of inputs to arrays")
        with uncollected():
            binding = to_program(self.graph, outputs, given[0] if given else None, shapes)
            padded, _ = with_padding(replace(binding.program, fast_math=True))  # every number will be finite
            self.program = with_clamps(exposed(simplify(padded)))
        self._inputs = {find(self.graph, tensor.name): tensor for tensor in binding.program.inputs}
        self.samples = [self.arrays(sample) for sample in given]
        self.defaults = {**binding.defaults, **(self._weights_in(self.samples[0]) if given else {})}
        self._integer: dict[int, tuple[Program, Rewriting]] = {}
        self._calibrations: dict[int, Calibration] = {}

    def arrays(self, feeds: Feeds) -> dict[str, Array]:
        """A user's feeds under the names, types and shapes of the program's inputs."""
        arrays = {}
        for node, value in resolve(self.graph, feeds).items():
            if (tensor := self._inputs.get(node)) is not None:
                array = conform(value, tensor.dtype, tensor.name)
                if array.shape != tensor.shape and not array.size == tensor.size == 1:
                    message = f"'{tensor.name}' was compiled with shape {tensor.shape}"
                    raise ShapeError(f"{message}, and is given an array of shape {array.shape}")
                arrays[tensor.name] = array.reshape(tensor.shape)
            elif not isinstance(node, placeholder):
                raise FeedError(f"'{node.name}' is computed by the program, so it can't be fed")
        return arrays

    def _weights_in(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {each.name: arrays[each.name] for each in fixed_inputs(self.program) if each.name in arrays}

    def replaces_weights(self, arrays: Mapping[str, Array]) -> bool:
        return any(
            name not in self.defaults or not np.array_equal(value, self.defaults[name])
            for name, value in self._weights_in(arrays).items()
        )

    def integer_program(self, bits: int) -> Program:
        """The same for any samples, or none."""
        if bits not in self._integer:
            rewriting = Rewriting(self.program, Widths(bits))
            self._integer[bits] = rewriting.run(), rewriting
        return self._integer[bits][0]

    def weights(self, bits: int, arrays: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """The values of the integer program's weights, where `arrays` may replace the graph's own."""
        if arrays and self.replaces_weights(arrays):
            return self._calibrate(bits, self._weights_in(arrays)).parameters
        return self._calibration(bits).parameters

    def scales(self, bits: int) -> dict[str, tuple[float, int]]:
        """The scale and the zero of each integer tensor that meets a real one: real = scale * (it - zero)."""
        scales = self._calibration(bits).scales
        return {
            each.tensor.name: (scales[each.owner], each.zero) for each in self._integer[bits][1].converted
        }

    def _calibration(self, bits: int) -> Calibration:
        if bits not in self._calibrations:
            self._calibrations[bits] = self._calibrate(bits, {})
        return self._calibrations[bits]

    def _calibrate(self, bits: int, replaced: Mapping[str, Array]) -> Calibration:
        self.integer_program(bits)
        parameters = self._integer[bits][1].parameters
        weights = {**self._weights_in(self.defaults), **replaced}
        known = Calibration(dict.fromkeys(parameters.watched, 0.0), {}, {}, dict(weights))
        if not parameters.recipes:
            return known
        if not self.samples:
            how = advice("samples=[{input: array}]", "--calibrate FILE")
            raise FeedError(
                f"'{self.program.name}' computes in floating point, so its values need int8 scales: supply "
                f"calibration samples with {how}. Timing needs none"
            )
        probing = self.program.with_statements([*self.program.statements, *parameters.probes])
        known.tables = compute(probing, [probe.out for probe in parameters.probes], weights)
        for sample in self.samples:
            values = compute(probing, parameters.watched, self.defaults | sample | weights)
            for tensor, value in values.items():
                known.magnitudes[tensor] = float(np.abs(value).max(initial=known.magnitudes[tensor]))
        for recipe in parameters.recipes:
            recipe(known)
        known.tables = {}
        return known
