"""A compiled program: its words, its memory plan, and running the two with the host's steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from pmlang.backends.genesys.blocks import Block, read_blocks
from pmlang.backends.genesys.codegen import assemble
from pmlang.backends.genesys.codelet import Codelet, Operand, Packed
from pmlang.backends.genesys.host import HostStep
from pmlang.backends.genesys.isa import ProgramError
from pmlang.backends.genesys.layout import Layout
from pmlang.backends.genesys.machine import Execution, Memory
from pmlang.backends.genesys.memory_plan import MemoryPlan
from pmlang.backends.genesys.placing import Placing
from pmlang.errors import FeedError
from pmlang.ir import Role, Tensor
from pmlang.ir.dtypes import Array
from pmlang.passes.quantize.network import Network, compute


class Compiled:
    def __init__(self, network: Network, placing: Placing, work: list[Codelet | HostStep]) -> None:
        self.network, self.placing, self.work, self.config = network, placing, work, placing.config
        self.program = network.integer_program(self.config.data_bits)
        self.codelets = [each for each in work if isinstance(each, Codelet)]
        statements = (
            statement for each in work if isinstance(each, HostStep) for statement in each.statements
        )
        # What the host reads.
        self.fetched = [
            *(tensor for each in statements for tensor in each.reads),
            *self.program.outputs.values(),
        ]
        self.plan = MemoryPlan(
            self.codelets, placing.static, placing.produced.keys() - self.fetched, self.config
        )
        self.layer_words, self.entry = assemble(self.codelets, self.plan)
        self.words = [word for layer in self.layer_words for word in layer]
        self._weights: dict[Tensor, Array] | None = None

    @cached_property
    def blocks(self) -> dict[Codelet, list[Block]]:
        """As the machine reads them from the words."""
        return {
            codelet: list(read_blocks(words, self.config))
            for codelet, words in zip(self.codelets, self.layer_words)
        }

    @cached_property
    def uploads(self) -> dict[Tensor, list[Layout | Packed]]:
        """Where the host writes each tensor that it provides."""
        uploads: dict[Tensor, list[Layout | Packed]] = {}
        items = (
            each.layout if isinstance(each, Operand) else each
            for codelet in self.codelets
            for each in codelet.inputs
        )
        for item in dict.fromkeys(items):
            if item.tensor not in self.placing.produced:
                uploads.setdefault(item.tensor, []).append(item)
        return uploads

    def host_steps(self) -> list[dict[str, str | int]]:
        """Each step between layers, with the number of layers that run before it."""
        steps: list[dict[str, str | int]] = []
        done = 0
        for each in self.work:
            if isinstance(each, Codelet):
                done += 1
            elif each.kind == "step":
                steps.append({"name": each.name, "operation": each.operation, "after_instance_id": done})
        return steps

    def static_values(self, arrays: Mapping[str, Array]) -> dict[Tensor, Array]:
        is_own = not self.network.replaces_weights(arrays)
        if is_own and self._weights is not None:
            return self._weights
        wanted = [each for each in (*self.uploads, *self.fetched) if each in self.placing.static]
        program = self.program.with_statements([*self.program.statements, *self.placing.tables])
        values = compute(program, wanted, self.network.weights(self.config.data_bits, arrays))
        self._weights = values if is_own else self._weights
        return values


class Run:
    """DRAM and the host's arrays during one run. It starts with the weights, margins and words in place."""

    def __init__(self, compiled: Compiled, arrays: Mapping[str, Array]) -> None:
        self.compiled, self.arrays = compiled, arrays
        self.values: dict[Tensor, Array] = {}
        weights = compiled.static_values(arrays)
        self.memory = Memory(compiled.plan.size)
        self.memory.write(compiled.entry, np.array(compiled.words, "<u4"))
        for layout in compiled.plan.layouts:
            layout.clear(self.memory)
        self._provide(weights)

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
            raise FeedError(f"'{missing[0]}' has no value: give it in the feeds")
        self._provide({tensor: given[tensor.name] for tensor in inputs})
        for step in compiled.work:
            if isinstance(step, HostStep) and step.kind == "input":
                self._host(step)

    def finish(self) -> dict[str, Array]:
        for each in self.compiled.work:
            if isinstance(each, Codelet):
                self._execute(each)
            elif each.kind != "input":
                self._host(each)
        outputs = self.compiled.program.outputs
        values = self._fetch(outputs.values())
        return {name: np.array(values[tensor]) for name, tensor in outputs.items()}

    def _host(self, step: HostStep) -> None:
        results = dict.fromkeys(statement.out for statement in step.statements)
        sources = self._fetch(
            {each: None for statement in step.statements for each in statement.reads if each not in results}
        )
        program = replace(
            self.compiled.program,
            inputs=dict.fromkeys(sources, Role.DATA),
            statements=step.statements,
            constants={},
        )
        self._provide(compute(program, results, {tensor.name: value for tensor, value in sources.items()}))

    def _execute(self, codelet: Codelet) -> None:
        config = self.compiled.config
        for block in self.compiled.blocks[codelet]:
            execution = Execution(block, config, self.memory)
            execution.run()
            if execution.overflowed:
                message = (
                    f"a value in the layer '{codelet.name}' overflows the {config.accumulator_bits}-bit lanes"
                )
                raise ProgramError(
                    f"{message}, so the hardware's result would differ from the graph's", codelet.label.source
                )
