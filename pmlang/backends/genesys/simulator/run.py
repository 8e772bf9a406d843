"""Running a compiled program's blocks, with the host's steps between them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from pmlang.backends.genesys.codegen import Compiled
from pmlang.backends.genesys.isa import ProgramError, halves
from pmlang.backends.genesys.mapping.codelet import Codelet
from pmlang.backends.genesys.mapping.host import HostStep
from pmlang.backends.genesys.simulator.blocks import block_length
from pmlang.backends.genesys.simulator.machine import Machine
from pmlang.backends.genesys.simulator.memories import Memory
from pmlang.errors import FeedError
from pmlang.ir import Role, Statement, Tensor
from pmlang.ir.definitions import renamed
from pmlang.ir.dtypes import Array, is_float
from pmlang.lang.feeds import values_of
from pmlang.passes.quantize.calibration import Feeds, advance
from pmlang.passes.quantize.loops import Trip, is_stacking

_MOST_CLIPPED = 0.5  # of an input's norm; less than this simply saturates


def memory_with_words(compiled: Compiled) -> Memory:
    memory = Memory(compiled.plan.size)
    memory.write(compiled.entry, np.array(compiled.words, "<u4"))
    return memory


class Run:
    """DRAM and the host's arrays during one run. It starts with the weights, margins and words in place."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self.values: dict[Tensor, Array] = {}
        self.has_started = False  # later values carry the layers' own errors, so they only saturate
        self._work = deque(compiled.turns)
        weights = compiled.weights
        self.memory = memory_with_words(compiled)
        for layout in compiled.plan.layouts:
            layout.clear(self.memory)
        self._provide(weights)
        self.machine = Machine(compiled.config, self.memory, compiled.entry, block_length(compiled.words))

    def _provide(self, values: Mapping[Tensor, Array]) -> None:
        self.values |= values
        for tensor, value in values.items():
            for item in self.compiled.uploads.get(tensor, ()):
                self.compiled.plan.write(self.memory, item, value)
            for word, half, base, stride in self.compiled.patches.get(tensor, ()):
                part = halves(base + stride * int(value))[half]
                self.memory.write(self.compiled.entry + 4 * word, np.array(part, "<u2"))

    def _fetch(self, tensors: Iterable[Tensor], trip: Trip | None = None) -> dict[Tensor, Array]:
        placing = self.compiled.placing

        def value(tensor: Tensor) -> Array:
            layout = next(iter(placing.layouts(tensor)), None)
            is_on_chip = layout and (layout.twin or tensor in placing.produced)
            return layout.on(trip).read(self.memory) if layout and is_on_chip else self.values[tensor]

        return {tensor: value(tensor) for tensor in tensors}

    def feed(self, feeds: Feeds) -> None:
        """Do all the host's work before the first block."""
        compiled = self.compiled
        given = {**compiled.network.defaults, **compiled.network.arrays(feeds)}
        inputs = [tensor for tensor in compiled.program.inputs if tensor not in compiled.placing.static]
        self._provide(values_of(inputs, given))
        while self._work and isinstance(step := self._work[0][0], HostStep):
            self._host_step(step, self._work.popleft()[1])

    def finish(self) -> dict[str, Array]:
        self.has_started = True
        for item, trip in self._work:
            if isinstance(item, Codelet):
                self._execute(item, trip)
            else:
                self._host_step(item, trip)
        outputs = self.compiled.results
        values = self._fetch(outputs.values())
        return {name: np.array(values[tensor]) for name, tensor in outputs.items()}

    def _host_step(self, step: HostStep, trip: Trip | None) -> None:
        if step.is_carry:
            old = self._fetch(step.sources, trip)
            self._provide({statement.out: old[statement.reads[0]] for statement in step.statements})
            return
        results = self._on_host(step.statements, trip)
        self.values |= results
        for statement in step.statements:
            if statement.out.dtype.kind in "iu" and statement.out in self._fed_to_layers:
                for real in (tensor for tensor in statement.reads if is_float(tensor.dtype)):
                    self._check_rounding(statement, real, self.values[real])
        self._provide({tensor: results[tensor] for tensor in step.finished(trip) if tensor in results})

    @cached_property
    def _fed_to_layers(self) -> set[Tensor]:
        """The tensors that the host writes for layers, or rounds on the way there."""
        found = set(self.compiled.uploads)
        steps = (item for item in reversed(self.compiled.work) if isinstance(item, HostStep))
        for statement in (statement for step in steps for statement in reversed(step.statements)):
            if statement.out in found and statement.out.dtype.kind in "iu":
                found.update(tensor for tensor in statement.reads if tensor.dtype.kind in "iu")
        return found

    def _check_rounding(self, statement: Statement, real: Tensor, values: Array) -> None:
        """Refuse what no integer stands for: a NaN, or values of quite another size than the samples have."""
        if np.isnan(values).any():
            raise FeedError(f"'{real.name}' holds a NaN, which GeneSys's integers can't stand for")
        conversion = self.compiled.quantized.conversions.get(statement.out)
        if conversion is None or self.has_started:
            return
        (low, high), largest = conversion.span, float(np.abs(values).max())
        seen = f"the samples set its scale for up to {high:.3g}" if high else "it is 0 throughout the samples"
        is_data = self.compiled.program.inputs.get(real) is Role.DATA
        if low == -np.inf:  # a mask's
            values = values[values > low]
            if values.size and values.min() < values.max() < -high / 2:
                raise FeedError(
                    f"'{real.name}' lies wholly below {-high / 2:.0f}, where exponents are all alike"
                )
        elif is_data and high and 0 < largest < conversion.fixed.scale / 2:
            message = f"'{real.name}' reaches only {largest:.3g}, but {seen}, so all of it would round to 0"
            raise FeedError(f"{message}: calibrate on data like this")
        if values.size and not low <= values.min() <= values.max() <= high:
            values = values.astype(np.float64)
            if not np.linalg.norm(values - values.clip(low, high)) < _MOST_CLIPPED * np.linalg.norm(values):
                message = f"'{real.name}' reaches {largest:.3g}, but {seen}, so most of it would be lost"
                raise FeedError(f"{message}: calibrate on data like this")

    def _on_host(self, statements: Sequence[Statement], trip: Trip | None) -> dict[Tensor, Array]:
        results = [statement.out for statement in statements]
        reads = (tensor for statement in statements for tensor in statement.reads)
        sources = dict.fromkeys(tensor for tensor in reads if tensor not in results)
        values = self._fetch(sources, trip) | {out: self.values[out] for out in results if out in self.values}
        for statement in statements:
            advance(statement, trip, values)
        return {tensor: values[tensor] for tensor in results}

    def _execute(self, codelet: Codelet, trip: Trip | None) -> None:
        overflowed = False
        for _ in self.compiled.assembly.places[codelet, trip]:
            self.machine.run_block()
            overflowed |= self.machine.overflowed
        for part in codelet.parts if overflowed else ():
            if not self._has_right_result(part, trip):
                width = self.compiled.config.accumulator_bits
                message = f"a value in the layer '{part.name}' overflows the {width}-bit lanes"
                raise ProgramError(
                    f"{message}, so the hardware's result would differ from the graph's", part.label.source
                )

    def _has_right_result(self, codelet: Codelet, trip: Trip | None) -> bool:
        """An overflow does no harm in an unused lane, a branch that isn't chosen, or under a clamp."""
        statements = [renamed(statement, codelet.renaming) for statement in codelet.statements]
        reads = [tensor for statement in statements for tensor in statement.reads]
        self.values |= self.compiled.static_values(reads)
        layout = codelet.result.layout
        expected = self._on_host(statements, trip)[layout.tensor]
        if trip and is_stacking(statements[-1]):
            layout, expected = layout.row(trip.number), expected[trip.number, None]
        return np.array_equal(layout.on(trip).read(self.memory), expected)
