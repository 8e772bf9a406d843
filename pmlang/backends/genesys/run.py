"""Running a compiled program's blocks, with the host's steps between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pmlang.backends.genesys.blocks import block_length
from pmlang.backends.genesys.codelet import Codelet
from pmlang.backends.genesys.compiled import Compiled
from pmlang.backends.genesys.host import HostStep, Kind
from pmlang.backends.genesys.isa import ProgramError
from pmlang.backends.genesys.machine import Machine
from pmlang.backends.genesys.memories import Memory
from pmlang.errors import MissingValueError, advice
from pmlang.ir import Role, Statement, Tensor
from pmlang.ir.dtypes import Array
from pmlang.passes.quantize.network import compute


class Run:
    """DRAM and the host's arrays during one run. It starts with the weights, margins and words in place."""

    def __init__(self, compiled: Compiled, arrays: Mapping[str, Array]) -> None:
        self.compiled, self.arrays = compiled, arrays
        self.values: dict[Tensor, Array] = {}
        weights = compiled.weights(arrays)
        self.memory = Memory(compiled.plan.size)
        self.memory.write(compiled.entry, np.array(compiled.words, "<u4"))
        for layout in compiled.plan.layouts:
            layout.clear(self.memory)
        self._provide(weights)
        self.machine = Machine(compiled.config, self.memory, compiled.entry, block_length(compiled.words))

    def _provide(self, values: Mapping[Tensor, Array]) -> None:
        self.values |= values
        for tensor, value in values.items():
            for item in self.compiled.uploads.get(tensor, ()):
                self.compiled.plan.write(self.memory, item, value)

    def _fetch(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        produced = self.compiled.placing.produced
        return {
            each: produced[each].read(self.memory) if each in produced else self.values[each]
            for each in tensors
        }

    def feed(self) -> None:
        """Write the inputs, after any conversion."""
        compiled = self.compiled
        given = {**compiled.network.defaults, **self.arrays}
        inputs = [tensor for tensor in compiled.program.inputs if tensor not in compiled.placing.static]
        if missing := [tensor.name for tensor in inputs if tensor.name not in given]:
            raise MissingValueError(
                f"'{missing[0]}' has no value: give it {advice('in the feeds', 'with --input')}"
            )
        self._provide({tensor: given[tensor.name] for tensor in inputs})
        for step in compiled.work:
            if isinstance(step, HostStep) and step.kind is Kind.INPUT:
                self._provide(self._on_host(step.statements))

    def finish(self) -> dict[str, Array]:
        for each in self.compiled.work:
            if isinstance(each, Codelet):
                self._execute(each)
            elif each.kind is not Kind.INPUT:
                self._provide(self._on_host(each.statements))
        outputs = self.compiled.program.outputs
        values = self._fetch(outputs.values())
        return {name: np.array(values[tensor]) for name, tensor in outputs.items()}

    def _on_host(self, statements: Sequence[Statement]) -> dict[Tensor, Array]:
        results = dict.fromkeys(statement.out for statement in statements)
        sources = self._fetch({each: None for one in statements for each in one.reads if each not in results})
        inputs = dict.fromkeys(sources, Role.DATA)
        program = replace(self.compiled.program, inputs=inputs, statements=tuple(statements), constants={})
        return compute(program, results, {tensor.name: value for tensor, value in sources.items()})

    def _execute(self, codelet: Codelet) -> None:
        overflowed = False
        for _ in self.compiled.blocks[codelet]:
            self.machine.run_block()
            overflowed |= self.machine.overflowed
        if overflowed and not self._has_right_result(codelet):
            raise ProgramError(
                f"a value in the layer '{codelet.name}' overflows the {self.compiled.config.accumulator_bits}"
                "-bit lanes, so the hardware's result would differ from the graph's",
                codelet.label.source,
            )

    def _has_right_result(self, codelet: Codelet) -> bool:
        """An overflow does no harm in an unused lane, a branch that isn't chosen, or under a clamp."""
        reads = [tensor for statement in codelet.statements for tensor in statement.reads]
        self.values |= self.compiled.static_values(reads, self.arrays)
        layout = codelet.result.layout
        return np.array_equal(layout.read(self.memory), self._on_host(codelet.statements)[layout.tensor])
