"""What the weights and the samples show about a program's real values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pmlang.errors import FeedError, ShapeError, advice
from pmlang.ir import Const, Expr, Index, Label, Load, Program, Role, Statement, Tensor, affine
from pmlang.ir.dtypes import Array, is_float
from pmlang.ir.inline import inline
from pmlang.ir.traverse import substitute
from pmlang.lang import Node
from pmlang.lang.binding import shape_feeds
from pmlang.lang.feeds import infer_sizes, resolve, shape_of, values_of
from pmlang.lang.variables import input as input_node
from pmlang.passes.quantize.loops import Edge, Entry, Scopes, Trip, in_stretches, in_turns, is_stacking
from pmlang.passes.quantize.operands import Names
from pmlang.reference import run_statements

Feeds = Mapping[Any, Any]
Arrays = Mapping[str, Array]

# Errors are estimated from about this many elements of each tensor, on this many samples.
_SKETCH_ELEMENTS, _CHECKED_SAMPLES = 4096, 3
_SCATTER = np.arange(_SKETCH_ELEMENTS) * ((5**0.5 - 1) / 2) % 1  # the golden ratio is in step with no axis
# A tensor of more elements is never stored whole if it is far larger than what it is made from.
_MAX_STORED = 1 << 24
MASKED = -5e3  # an exponent below this is as good as any other; the mildest mask in use is -10,000


def require_values(tensors: Iterable[Tensor], values: Arrays) -> dict[Tensor, Array]:
    return values_of(tensors, values, advice("in the feeds and samples", "with --input and --calibrate"))


def result_of(statement: Statement, values: Mapping[Tensor, Array]) -> Array:
    inputs = dict.fromkeys(statement.reads, Role.DATA)
    alone = Program("", inputs, (statement,), {"": statement.out})
    return run_statements(alone, {tensor.name: values[tensor] for tensor in inputs})[""]


def advance(statement: Statement, trip: Trip | None, values: dict[Tensor, Array]) -> bool:
    """Add a statement's result on one trip to `values`, and say whether it is complete."""
    out, write = statement.out, statement.write
    if trip and statement.counters:
        at_trip = partial(substitute, values={trip.counter: affine(trip.number)})
        if is_stacking(statement):
            row = Statement(Tensor("", out.shape[1:], out.dtype), statement.axes, statement.body)
            values[out] = values[out] if out in values else np.zeros(out.shape, out.dtype)
            values[out][trip.number] = result_of(row.map(at_trip), values)
            return trip.is_last
        statement = statement.map(at_trip)
    if isinstance(write, Entry) and trip and trip.number:
        values[out] = values[write.again]
    else:
        values[out] = values[statement.reads[0]] if isinstance(write, Edge) else result_of(statement, values)
    return True


def traced(program: Program, arrays: Arrays) -> Iterator[tuple[Tensor, Array]]:
    """The value of each input, and then of each statement, on each trip of its loop."""

    def is_too_large(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        return producer.out.size > max(_MAX_STORED, 8 * sum(tensor.size for tensor in producer.reads))

    program = inline(program, is_too_large)
    values = require_values(program.inputs, arrays)
    yield from values.items()
    values |= program.constants
    stretches = in_stretches(program.statements, Scopes().note)
    last_reader = {
        tensor: reader for _, readers in stretches for reader in readers for tensor in reader.reads
    }
    for statement, trip in in_turns(stretches):
        if advance(statement, trip, values):
            yield statement.out, values[statement.out]
        for tensor in () if trip else statement.reads:
            if last_reader[tensor] is statement:
                del values[tensor]


def sketch(values: Array) -> Array:
    """The same scattered elements of any array of this size."""
    is_small = values.size <= _SKETCH_ELEMENTS
    chosen = values.reshape(-1) if is_small else values.flat[(_SCATTER * values.size).astype(int)]
    return chosen.astype(np.float64)


class StaticValues:
    """The tensors that follow from the weights, each computed when it is first asked for."""

    def __init__(self, program: Program, weights: Arrays) -> None:
        self.program, self.weights, self._names = program, weights, Names(program)
        self._values = dict(program.constants)

    def define(self, tensor: Tensor, values: Array) -> None:
        self._values[tensor] = values

    def of(self, wanted: Tensor) -> Array:
        pending = [wanted]
        while pending:
            tensor = pending[-1]
            producer = self.program.producers.get(tensor)
            if tensor in self._values:
                pending.pop()
            elif producer is None:
                self._values |= require_values([tensor], self.weights)
            elif waiting := [operand for operand in producer.reads if operand not in self._values]:
                pending += waiting
            else:
                self._values[tensor] = result_of(producer, self._values)
        return self._values[wanted]

    def table(self, expr: Expr, indices: Sequence[Index] = ()) -> Array:
        """An expression's value, with an axis for each index."""
        if isinstance(expr, Const):
            return np.full([index.extent for index in indices], expr.value)
        statement, _ = self._names.tabulate("table", expr, indices, Label())
        return result_of(statement, {tensor: self.of(tensor) for tensor in statement.reads})


def single_samples(graph: Node, samples: Sequence[Feeds] | None, shapes: Mapping[str, Any]) -> list[Feeds]:
    """A sample that stacks several runs' inputs along its first axis is taken apart."""
    given = [samples] if isinstance(samples, Mapping) else list(samples if samples is not None else ())
    if not all(isinstance(sample, Mapping) for sample in given):
        raise FeedError("each sample must be a dict from the names of inputs to arrays")
    sizes = shape_feeds(graph, shapes) if given else {}
    sizes |= infer_sizes(sizes)
    return [run for sample in given for run in _runs(resolve(graph, sample), sizes)]


def _runs(sample: dict[Node, Any], sizes: Mapping[Node, Any]) -> list[Feeds]:
    stacks = {}
    for node, value in sample.items():
        if not isinstance(node, input_node) or (shape := _wanted_shape(node, value, sizes)) is None:
            continue
        if (found := shape_of(value, node.name)) == shape or math.prod(found + shape) == 1:
            continue
        is_joined = (
            len(found) == len(shape) and found[1:] == shape[1:] and shape[0] and found[0] % shape[0] == 0
        )
        if not (is_joined or found[1:] == shape) or not found[0]:
            raise ShapeError(
                f"a sample of '{node.name}' has shape {found}, but the model is compiled for {shape}; "
                "give it in that shape, or several such stacked along the first axis"
            )
        stacks[node] = np.reshape(value, (-1, *shape))
    counts = {len(stack) for stack in stacks.values()} or {1}
    if len(counts) > 1:
        listed = ", ".join(f"{len(stack)} of '{node.name}'" for node, stack in stacks.items())
        raise ShapeError(f"a stack of samples needs as many of each input, and this has {listed}")
    return [sample | {node: stack[run] for node, stack in stacks.items()} for run in range(counts.pop())]


def _wanted_shape(node: Node, value: Any, sizes: Mapping[Node, Any]) -> tuple[int, ...] | None:
    """That of an input in one run. Sizes that nothing else decides are the sample's own."""
    if node in sizes:
        return shape_of(sizes[node], node.name) or None
    found = shape_of(value, node.name)
    if not node.dims or len(found) not in (len(node.dims), len(node.dims) + 1):
        return None
    known = [sizes.get(size) if isinstance(size, Node) else size for size in node.dims]
    return tuple(int(fed if size is None else size) for size, fed in zip(known, found[-len(known) :]))


@dataclass
class Observations:
    """The real tensors' ranges over all samples, and their values on those that errors are measured on.

    A sketch is of a loop's last trip.
    """

    largest: dict[Tensor, float] = field(default_factory=dict)  # NaN or infinite if a value is
    least: dict[Tensor, float] = field(default_factory=dict)  # of the magnitudes that aren't 0
    unmasked: dict[Tensor, float] = field(default_factory=dict)  # the largest, but for what lies below MASKED
    channel_peaks: dict[Tensor, Array] = field(default_factory=dict)  # with the tensor's rank
    checked: list[Arrays] = field(default_factory=list)
    sketches: list[dict[Tensor, Array]] = field(default_factory=list)
    results: list[dict[Tensor, Array]] = field(default_factory=list)

    def channel_gains(self, tensor: Tensor) -> Array:
        """The share of an even scale that each channel needs, as in SmoothQuant.

        The root leaves half of the differences to the weights, and room for inputs that weren't samples.
        """
        peaks = self.channel_peaks[tensor].astype(np.float64)
        return np.sqrt(np.maximum(peaks, np.median(peaks[peaks > 0])) / peaks.max())


def observe(
    program: Program,
    samples: Sequence[Arrays],
    varying: set[Tensor],
    channels: Mapping[Tensor, tuple[int, ...]],
) -> Observations:
    seen, outputs = Observations(), set(program.outputs.values())
    checked = np.linspace(0, len(samples) - 1, _CHECKED_SAMPLES).round()
    for number, sample in enumerate(samples):
        sketches, results = {}, {}
        for tensor, value in traced(program, sample):
            if not is_float(tensor.dtype) or tensor not in varying:
                continue
            magnitudes = np.abs(value)
            largest = float(magnitudes.max(initial=0))
            seen.largest[tensor] = float(np.maximum(largest, seen.largest.get(tensor, 0)))
            least = float(magnitudes.min(initial=np.inf)) or float(
                magnitudes[magnitudes > 0].min(initial=np.inf)
            )
            seen.least[tensor] = min(least, seen.least.get(tensor, np.inf))
            unmasked = largest if largest < -MASKED else float(magnitudes[~(value <= MASKED)].max(initial=0))
            seen.unmasked[tensor] = max(unmasked, seen.unmasked.get(tensor, 0))
            if tensor in channels:
                others = tuple(axis for axis in range(value.ndim) if axis not in channels[tensor])
                peaks = magnitudes.max(others, keepdims=True)
                seen.channel_peaks[tensor] = np.maximum(peaks, seen.channel_peaks.get(tensor, 0))
            sketches[tensor] = sketch(value)
            if tensor in outputs:
                results[tensor] = value
        if number in checked:
            seen.checked.append(sample)
            seen.sketches.append(sketches)
            seen.results.append(results)
    return seen
